//! Bounce buffers: staging buffers that are registered with the NICs, for memory that is not, or is in small pieces.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::{Semaphore, SemaphoreGuard};
use futures_util::future::OptionFuture;
use kvferry_dataplane::Pieces;
use kvferry_memory::{RemoteAccess, StagingBuffer, gather, scatter};
use kvferry_shard::{Sink, Source, now, unblock, warn_throttled};
use kvferry_wire::limits::MIB;
use kvferry_wire::{Range, Result};
use parking_lot::Mutex;

use crate::ports::Ports;
use crate::rail_group::RailGroup;
use crate::regions::MemoryRegion;

pub(crate) const BOUNCE_BYTES: u64 = 4 * MIB;
/// The most buffers that one endpoint has. Each is made when a call finds all others in use.
const MOST_BUFFERS: usize = 16;
/// After the NICs have refused to register a buffer, no more are made for this long.
const REFUSAL_PAUSE: Duration = Duration::from_secs(60);

/// The region comes first, so that it is deregistered before the memory can go to another endpoint.
struct Buffer {
    region: Arc<MemoryRegion>,
    memory: StagingBuffer,
    /// The ports' epoch when it was registered. A device that has been reset since has no key to it.
    epoch: u32,
}

pub(crate) struct Bounces {
    ports: Arc<Ports>,
    free: Mutex<Vec<Buffer>>,
    turns: Semaphore,
    refused: Mutex<Option<Instant>>,
}

/// One buffer in use. Dropping it frees the buffer for the next call, so no device may still be able to touch it.
pub(crate) struct Bounce<'a> {
    buffer: Option<Buffer>,
    owner: &'a Bounces,
    _turns: (Option<SemaphoreGuard<'a>>, SemaphoreGuard<'a>),
}

impl Bounces {
    pub(crate) fn new(ports: Arc<Ports>) -> Self {
        Self { ports, free: Mutex::default(), turns: Semaphore::new(MOST_BUFFERS), refused: Mutex::default() }
    }

    /// Waits for a free buffer. Returns `None` if a new one is needed and cannot be registered. One that a peer
    /// could keep in use counts against that peer's `group`.
    pub(crate) async fn take<'a>(&'a self, group: Option<&'a RailGroup>) -> Option<Bounce<'a>> {
        let turns =
            (OptionFuture::from(group.map(|it| it.bounces.acquire())).await, self.turns.acquire().await);
        let free = self.free.lock().pop();
        let buffer = match free.filter(|buffer| buffer.epoch == self.ports.epoch()) {
            Some(buffer) => buffer,
            None => self.make().await?,
        };
        Some(Bounce { buffer: Some(buffer), owner: self, _turns: turns })
    }

    async fn make(&self) -> Option<Buffer> {
        if self.refused.lock().is_some_and(|time| now() - time < REFUSAL_PAUSE) {
            return None;
        }
        let ports = self.ports.clone();
        let make = move || -> Result<Buffer> {
            let (memory, epoch) = (StagingBuffer::new(BOUNCE_BYTES)?, ports.epoch());
            let range = Range { address: memory.address(), length: BOUNCE_BYTES };
            let region = Arc::new(MemoryRegion::new(&ports, range, RemoteAccess::ReadWrite)?);
            Ok(Buffer { region, memory, epoch })
        };
        let refuse = |error: &_| {
            warn_throttled!("buffers that are not registered go over TCP: {error}");
            *self.refused.lock() = Some(now());
        };
        unblock(make).await.and_then(|made| made).inspect_err(refuse).ok()
    }

    pub(crate) fn close(&self) {
        self.free.lock().clear();
    }
}

impl Bounce<'_> {
    fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("it is only taken by the drop")
    }

    pub(crate) fn region(&self) -> &Arc<MemoryRegion> {
        &self.buffer().region
    }

    pub(crate) fn range(&self, offset: u64, length: u64) -> Range {
        assert!(offset + length <= BOUNCE_BYTES);
        Range { address: self.buffer().memory.address() + offset, length }
    }

    /// Its first bytes, as a sink if they are to be written and otherwise as a source.
    pub(crate) fn pieces(&self, length: u64, is_written: bool) -> Pieces<'_> {
        match is_written {
            true => Pieces { sinks: vec![self.buffer().memory.piece(0, length)], ..Pieces::default() },
            false => Pieces { sources: vec![self.buffer().memory.piece(0, length)], ..Pieces::default() },
        }
    }

    /// Copies the pieces to the start of the buffer.
    pub(crate) async fn fill(&self, from: &[Source<'_>]) -> Result<()> {
        self.buffer().memory.page_lock_for(from).await?;
        gather(from, self.buffer().memory.piece(0, BOUNCE_BYTES)).await
    }

    /// Copies from an offset in the buffer to the pieces.
    pub(crate) async fn empty(&self, offset: u64, into: &[Sink<'_>]) -> Result<()> {
        self.buffer().memory.page_lock_for(into).await?;
        scatter(self.buffer().memory.piece(offset, BOUNCE_BYTES - offset), into).await
    }
}

impl Drop for Bounce<'_> {
    fn drop(&mut self) {
        self.owner.free.lock().extend(self.buffer.take());
    }
}
