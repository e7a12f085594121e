//! What this crate needs of a device. `verbs` is the real one; tests and benchmarks bring models.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use kvferry_memory::{DmaBuf, RemoteAccess};
use kvferry_wire::{RailEnd, Range};

pub use crate::verbs::WrChain;

/// The number of work requests that a send queue holds.
pub const QUEUE_DEPTH: usize = 512;

pub trait Nic: Send + Sync {
    fn name(&self) -> &str;
    /// Its folder among the host's PCI devices, if it has one.
    fn location(&self) -> Option<PathBuf>;
    fn port_count(&self) -> u8;
    fn largest_region(&self) -> u64;
    fn largest_message(&self) -> u64;
    /// The addresses of a port, counted from 1. There are none while it is down. It blocks.
    fn survey(&self, port: u8) -> Vec<RailEnd>;
    fn register(&self, request: &Registering<'_>) -> io::Result<Keys>;
    fn channel(self: Arc<Self>) -> io::Result<Arc<dyn Channel>>;
    /// Whether the device has been reset or removed since it was opened. Its keys and queues are then void.
    fn is_gone(&self) -> bool;
    /// Opens the device that now has its name. It blocks.
    fn reopen(&self) -> io::Result<Arc<dyn Nic>>;
}

#[derive(Clone, Copy)]
pub struct Registering<'a> {
    pub range: Range,
    pub access: RemoteAccess,
    /// Whether this end's own READs may land there.
    pub writable: bool,
    pub dma_buf: Option<&'a DmaBuf>,
}

/// The keys to memory that one device has registered.
pub struct Keys {
    pub local: u32,
    pub remote: u32,
    /// Dropping it deregisters the memory.
    pub registration: Box<dyn Send + Sync>,
}

/// Tells one shard which of its queues on a device have completions.
pub trait Channel: Send + Sync {
    /// Readable when there is an event.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// Returns the token of a queue that was armed, or `WouldBlock`.
    fn next_event(&self) -> io::Result<u64>;
    /// Makes a queue pair whose events carry this token. It blocks.
    fn queue(self: Arc<Self>, port: u8, partition: u16, token: u64) -> io::Result<Box<dyn Queue>>;
}

/// Everything that it takes to connect a queue.
pub struct Path<'a> {
    pub ours: &'a RailEnd,
    pub theirs: &'a RailEnd,
    pub their_number: u32,
    pub our_first_packet: u32,
    pub their_first_packet: u32,
    pub traffic_class: u8,
    pub service_level: u8,
    /// The least time for which a packet is repeated before the queue fails.
    pub timeout: Duration,
}

/// One READ or WRITE.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub write: bool,
    pub local: u64,
    pub remote: u64,
    pub length: u32,
    pub local_key: u32,
    pub remote_key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// The oldest chain has completed.
    Done,
    /// The peer has sent this word.
    Word(u32),
    /// The queue is of no more use.
    Failed(Fault),
}

/// A failure of the rail itself, which another rail need not have.
pub(crate) fn failed(cause: &'static str) -> Completion {
    Completion::Failed(Fault { cause, memory: None, codes: None })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub cause: &'static str,
    /// The end whose device could not reach the oldest chain's memory, if that was the cause.
    pub memory: Option<Side>,
    /// The status and the vendor's error in the work completion, if there was one.
    pub codes: Option<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Local,
    Remote,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.codes {
            Some((status, vendor)) => write!(f, "{}, status {status}, vendor error {vendor:#x}", self.cause),
            None => f.write_str(self.cause),
        }
    }
}

/// A reliable connected queue pair with its completion queue. It has one owner at a time: a helper thread makes and
/// connects it, one shard uses and closes it, and a helper thread destroys it.
pub trait Queue: Send {
    fn number(&self) -> u32;
    /// It blocks while the peer's link address is looked up.
    fn connect(&mut self, path: &Path<'_>) -> io::Result<()>;
    /// Posts the requests as one chain, with one completion.
    ///
    /// # Safety
    /// Their local memory must stay valid until that completion, or until `close`.
    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()>;
    /// Sends a word as immediate data. It has one completion here, and one at the peer.
    fn send(&mut self, word: u32) -> io::Result<()>;
    fn poll(&mut self, each: &mut dyn FnMut(Completion));
    /// Asks for an event at the next completion.
    fn arm(&mut self);
    /// Stops all of its DMA, for this end and for the peer, before it returns. The drop does the slow rest.
    fn close(&mut self);
}
