//! The trait for device memory, and the one implementation that a process has.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use kvferry_shard::Process;
use kvferry_wire::{Error, Range, Result};

use crate::copy_job::CopyJob;
use crate::{Mapping, Window};

/// A GPU by the number that its driver gives it in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ordinal(pub u32);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// As in sysfs: `0000:1b:00.0`.
    pub bus_id: String,
}

#[derive(Debug)]
pub struct DmaBuf {
    pub fd: OwnedFd,
    /// Where the exported range starts within the buffer.
    pub offset: u64,
}

/// Addresses that are all in the same place, for as long as the one that was asked about stays allocated.
#[derive(Clone, Debug)]
pub struct Area {
    pub bytes: ops::Range<u64>,
    /// `None` for host memory, and for addresses that are not mapped.
    pub gpu: Option<Ordinal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    ToHost,
    ToDevice,
    /// From another process's GPU memory, which this GPU has mapped.
    FromPeer,
}

/// What one GPU copies in one batch. Both windows are equally long.
pub struct DeviceCopy {
    pub gpu: Ordinal,
    pub direction: Direction,
    /// Whether its host memory is only a buffer on the way.
    pub is_staged: bool,
    /// The GPU's own memory.
    pub own: Window,
    /// The host's or the peer's.
    pub other: Window,
}

impl DeviceCopy {
    /// Queues it for one of its GPU's threads. Once the future has ended or been dropped, the copy does not run.
    ///
    /// # Safety
    /// Until then both sides must stay allocated, and the destination free to be written.
    pub unsafe fn start(self) -> impl Future<Output = Result<()>> {
        assert_eq!(self.own.length(), self.other.length());
        let driver = driver().expect("it has found this memory on a GPU");
        // SAFETY: the caller's promise, and dropping a job waits for it.
        let job = CopyJob::start(self.gpu, self.direction, move || unsafe { driver.copy(&self) });
        async { job?.finish().await }
    }
}

/// One of the program's streams, by the driver's handle for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream {
    pub handle: u64,
    /// The GPU of the memory that it works on, unless that is the host's. Each GPU has its own default streams.
    pub gpu: Option<Ordinal>,
}

impl Stream {
    /// The handles of the two default streams.
    pub const LEGACY: u64 = 1;
    pub const PER_THREAD: u64 = 2;

    /// The null handle may mean either default stream. The legacy one waits for the other, so it serves for both.
    pub fn new(gpu: Option<Ordinal>, handle: u64) -> Self {
        Self { handle: handle.max(Self::LEGACY), gpu }
    }
}

/// A point in a stream's work. Dropping it does not wait.
pub trait Event: Send {
    /// Whether all the work before it has finished. It does not wait.
    fn is_complete(&mut self) -> Result<bool>;
}

/// Memory stays page-locked until this is dropped.
pub type PageLock = Box<dyn Any + Send + Sync>;

/// A GPU driver. Any thread may call it, and finds its own current device unchanged afterwards.
pub trait DeviceMemory: Send + Sync {
    /// Whether the program has started the driver. It must be cheap, and must not start it. No other
    /// method is called before this has said yes.
    fn is_started(&self) -> bool;
    /// The area that contains `address`.
    fn area_at(&self, address: u64) -> Area;
    fn describe(&self, gpu: Ordinal) -> Gpu;
    /// Blocks until the copy has finished or can no longer run, also when it fails.
    ///
    /// # Safety
    /// Both sides must be allocated, and the destination free to be written.
    unsafe fn copy(&self, copy: &DeviceCopy) -> Result<()>;
    /// An event after the work that is queued on `stream` now, or `None` if there can be no such work. It
    /// fails for a stream that is capturing a graph, and leaves the capture as it is.
    fn record_event(&self, stream: Stream) -> Result<Option<Box<dyn Event>>>;
    fn export_dma_buf(&self, gpu: Ordinal, range: Range) -> Result<DmaBuf>;
    /// Page-locks these bytes of the mapping for all GPUs, through the context of `gpu`.
    fn lock(&self, mapping: &Arc<Mapping>, bytes: ops::Range<u64>, gpu: Ordinal) -> Result<PageLock>;
}

static INSTALLED: OnceLock<&'static dyn DeviceMemory> = OnceLock::new();
/// The process that started the driver. A forked child cannot use it, nor start it again.
static STARTED_IN: OnceLock<Process> = OnceLock::new();

/// Sets the process's GPU driver. Only the first call counts.
pub fn install_device_memory(driver: &'static dyn DeviceMemory) {
    let _ = INSTALLED.set(driver);
}

/// Looks whether the program has started its GPU driver by now. Call it when memory is handed to kvferry:
/// a device pointer cannot be older than its driver, so transfers then need not look.
pub fn notice_devices() {
    if STARTED_IN.get().is_none() && INSTALLED.get().is_some_and(|driver| driver.is_started()) {
        let _ = STARTED_IN.set(Process::current());
    }
}

pub(crate) fn driver() -> Option<&'static dyn DeviceMemory> {
    STARTED_IN.get().filter(|process| process.is_current()).and_then(|_| INSTALLED.get().copied())
}

fn owner_of(address: u64) -> Option<(&'static dyn DeviceMemory, Ordinal)> {
    notice_devices();
    let driver = driver()?;
    Some((driver, driver.area_at(address).gpu?))
}

/// `None` for host memory.
pub fn gpu_at(address: u64) -> Option<Gpu> {
    owner_of(address).map(|(driver, gpu)| driver.describe(gpu))
}

/// `None` for host memory.
pub fn gpu_ordinal_at(address: u64) -> Option<Ordinal> {
    owner_of(address).map(|(_, gpu)| gpu)
}

/// Exports the whole pages around a range of GPU memory. Even if that fails, the range has been prepared
/// for a NIC's direct access, so registering it by its address may be tried next.
pub fn export_dma_buf(range: Range) -> Result<DmaBuf> {
    let (driver, gpu) = owner_of(range.address)
        .ok_or_else(|| Error::invalid(format!("{:#x} is not in GPU memory", range.address)))?;
    driver.export_dma_buf(gpu, range)
}
