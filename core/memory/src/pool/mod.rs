//! The memory that a node lends.

mod committer;
mod growth;
mod prefault;
mod takeover;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, mpsc};

use event_listener::Event;
use kvferry_shard::{Piece, Source, block_on, is_simulated, spawn_thread};
use kvferry_wire::limits::{KIB, MIB};
use kvferry_wire::{self as wire, Error, Result};
use parking_lot::Mutex;
use smallvec::SmallVec;

pub use self::prefault::prefault_part_end;
use crate::allocator::usable;
use crate::mapping::HUGE_PAGE_BYTES;
use crate::memfd::Memfd;
use crate::pool_file::PoolFile;
use crate::ranges::Run;
use crate::{Allocator, Extent, Mapping, NumaNode, Region, RemoteAccess, footprint, headroom, scatter};

/// The pool grows and is committed in multiples of this.
const CHUNK_BYTES: u64 = HUGE_PAGE_BYTES;
/// The pool's own memory is used from this offset on. Most values would otherwise start at a page, and the kernel's
/// copy from there to a buffer 1 to 31 bytes into a page, as numpy's are, runs at a third of its speed on AMD. A pool
/// file has its header before it.
const SKEW_BYTES: u64 = 2 * KIB;
/// The pool stays ahead of its use by as much as it has in use, up to this.
const MOST_AHEAD_BYTES: u64 = 256 * MIB;

/// It starts as address space only, and grows with its use while the machine has memory to spare.
pub struct Pool {
    memory: Region,
    is_borrowed: bool,
    /// The capacity while the machine has the memory for it.
    lent_bytes: u64,
    backing: Backing,
    /// So many bytes from its start had their pages from an earlier process.
    inherited_bytes: AtomicU64,
    lingering_bytes: AtomicU64,
    state: Mutex<State>,
    freed: Event,
    wake_committer: mpsc::Sender<()>,
    /// Set if all of the pool is committed at its start.
    prefault_nodes: OnceLock<Vec<NumaNode>>,
    committed_bytes: AtomicU64,
    prepared_bytes: AtomicU64,
    /// Notified when `committed_bytes` or `prepared_bytes` has grown.
    advanced: Event,
    spare_bytes: fn() -> u64,
}

/// What other processes map.
enum Backing {
    Memfd(Memfd),
    File(PoolFile),
    /// There is nothing, for this reason.
    None(Error),
}

struct State {
    allocator: Allocator,
    /// How much of the capacity the allocator has been given.
    opened_bytes: u64,
    capacity_bytes: u64,
    /// The furthest end of any allocation so far.
    high_water_mark: u64,
    /// The offset up to which the committer should commit memory.
    commit_target: u64,
    /// What clients of an earlier process may still write, in rising order.
    locked: Vec<wire::Range>,
    /// The free extents within that.
    withheld: Vec<Extent>,
}

/// A simulated world replays from its seed alone, whatever else the real machine does.
fn machine_spare_bytes() -> u64 {
    if is_simulated() { u64::MAX } else { headroom::spare_bytes(Path::new("/")) }
}

fn capacity_of(bytes: u64) -> Result<u64> {
    Some(usable(bytes))
        .filter(|it| *it > 0)
        .ok_or_else(|| Error::invalid(format!("{bytes} bytes are too few to lend")))
}

impl Pool {
    /// `prepare` is given each new part of the pool once that is committed, in order from the pool's start and on a thread
    /// of its own.
    pub fn new(
        bytes: u64,
        is_shared: bool,
        prepare: impl FnMut(wire::Range) + Send + 'static,
    ) -> Result<Arc<Self>> {
        Self::within(bytes, is_shared, prepare, machine_spare_bytes)
    }

    fn within(
        bytes: u64,
        is_shared: bool,
        prepare: impl FnMut(wire::Range) + Send + 'static,
        spare_bytes: fn() -> u64,
    ) -> Result<Arc<Self>> {
        let capacity_bytes = capacity_of(bytes)?;
        let length = capacity_bytes.saturating_add(SKEW_BYTES);
        let (mapping, backing) = match is_shared.then(|| Memfd::new(length)) {
            Some(Ok(file)) => (Mapping::of_file(file.as_fd(), length)?, Backing::Memfd(file)),
            Some(Err(why)) => (Mapping::new(length)?, Backing::None(why)),
            None => (Mapping::new(length)?, Backing::None(Error::invalid("it is private"))),
        };
        Self::start(Arc::new(mapping), capacity_bytes, backing, prepare, spare_bytes)
    }

    fn start(
        mapping: Arc<Mapping>,
        capacity_bytes: u64,
        backing: Backing,
        prepare: impl FnMut(wire::Range) + Send + 'static,
        spare_bytes: fn() -> u64,
    ) -> Result<Arc<Self>> {
        let (wake_committer, wakeups) = mpsc::channel();
        let weak_mapping = Arc::downgrade(&mapping);
        let memory = Region::of(mapping, RemoteAccess::ReadWrite);
        let pool = Arc::new(Self::empty(memory, capacity_bytes, backing, wake_committer, spare_bytes));
        let weak = (Arc::downgrade(&pool), weak_mapping);
        // A real thread would hold a simulated node's pool file for a time that no seed decides.
        if !is_simulated() {
            spawn_thread("kvferry-commit", move || committer::run(&weak, wakeups, prepare))?;
        }
        Ok(pool)
    }

    /// A pool on memory that is there already, such as a GPU's. `prepare` is given all of it at once.
    pub fn on(memory: Region, mut prepare: impl FnMut(wire::Range)) -> Result<Arc<Self>> {
        let range = memory.range();
        if usable(range.length) == 0 || memory.access() != RemoteAccess::ReadWrite {
            return Err(Error::invalid(format!("{} bytes are too few to lend, or read-only", range.length)));
        }
        let ends = [0, range.length - 1].map(|offset| memory.piece(offset, 1));
        block_on(scatter(Source::from(&[0, 0][..]), &ends))??;
        prepare(range);
        let backing = Backing::None(Error::invalid("it is the memory of the node's own program"));
        let mut pool = Self::empty(memory, usable(range.length), backing, mpsc::channel().0, || 0);
        pool.is_borrowed = true;
        let state = pool.state.get_mut();
        state.opened_bytes = state.capacity_bytes;
        state.allocator.free(Extent { offset: 0, length: state.capacity_bytes });
        *pool.committed_bytes.get_mut() = range.length;
        *pool.prepared_bytes.get_mut() = range.length;
        Ok(Arc::new(pool))
    }

    fn empty(
        memory: Region,
        capacity_bytes: u64,
        backing: Backing,
        wake_committer: mpsc::Sender<()>,
        spare_bytes: fn() -> u64,
    ) -> Self {
        Self {
            is_borrowed: false,
            lent_bytes: capacity_bytes,
            memory,
            backing,
            inherited_bytes: AtomicU64::new(0),
            lingering_bytes: AtomicU64::new(0),
            state: Mutex::new(State {
                allocator: Allocator::default(),
                opened_bytes: 0,
                capacity_bytes,
                high_water_mark: 0,
                commit_target: 0,
                locked: Vec::new(),
                withheld: Vec::new(),
            }),
            freed: Event::new(),
            wake_committer,
            prefault_nodes: OnceLock::new(),
            committed_bytes: AtomicU64::new(0),
            prepared_bytes: AtomicU64::new(0),
            advanced: Event::new(),
            spare_bytes,
        }
    }

    /// What it was made with, or less while the machine is short of memory.
    pub fn capacity_bytes(&self) -> u64 {
        self.state.lock().capacity_bytes
    }

    /// So many bytes from its start have their pages.
    pub fn committed_bytes(&self) -> u64 {
        self.committed_bytes.load(SeqCst)
    }

    /// What a [`PoolView`](crate::PoolView) is made of.
    pub fn share(&self) -> Result<OwnedFd> {
        match &self.backing {
            Backing::Memfd(file) => {
                file.as_fd().try_clone_to_owned().map_err(|cause| Error::system("share its pool", cause))
            }
            Backing::File(file) => file.share(),
            Backing::None(why) => Err(why.during("its pool cannot be shared")),
        }
    }

    /// Whether [`share`](Self::share) can ever succeed.
    pub fn is_shared(&self) -> bool {
        !matches!(self.backing, Backing::None(_))
    }

    /// The memory of the allocations that [`linger`](Allocation::linger).
    pub fn lingering_bytes(&self) -> u64 {
        self.lingering_bytes.load(Relaxed)
    }

    pub fn allocate(self: &Arc<Self>, size: u64) -> Option<Allocation> {
        let mut state = self.state.lock();
        if footprint(size) > state.capacity_bytes {
            return None;
        }
        let ahead = (state.opened_bytes - state.allocator.free_bytes()).min(MOST_AHEAD_BYTES);
        if state.allocator.free_bytes() < footprint(size) + ahead / 2 {
            let wanted = footprint(size) + ahead - state.allocator.free_bytes();
            self.grow(&mut state, wanted);
        }
        let extents = state.allocator.allocate(size)?;
        let end = extents.iter().map(|extent| extent.offset + extent.length).max().unwrap_or(0);
        self.set_commit_target(&mut state, end, ahead);
        drop(state);
        Some(Allocation::new(self.clone(), &extents, size))
    }

    /// Completes at the first release after this call, or when the capacity rises.
    pub fn next_release(&self) -> impl Future<Output = ()> + use<> {
        self.freed.listen()
    }

    async fn advanced_to(&self, mark: &AtomicU64, end: u64) {
        let is_passed = || mark.load(SeqCst) >= end;
        while !is_passed() {
            let more = self.advanced.listen();
            if !is_passed() {
                more.await;
            }
        }
    }
}

/// The memory of one value. It returns to the pool when this is dropped, which no piece can outlive.
pub struct Allocation {
    pool: Arc<Pool>,
    /// Their addresses are offsets into the pool.
    runs: SmallVec<[Run; 1]>,
    size: u64,
    lingers: AtomicBool,
}

impl Allocation {
    #[inline]
    fn new(pool: Arc<Pool>, extents: &[Extent], size: u64) -> Self {
        let mut runs = SmallVec::new();
        let ranges = extents.iter().map(|&Extent { offset, length }| wire::Range { address: offset, length });
        Run::of(ranges).for_each(|run| runs.push(run));
        Self { pool, runs, size, lingers: AtomicBool::new(false) }
    }

    /// Notes that its value is gone, and that only transfers still hold it.
    pub fn linger(&self) {
        if !self.lingers.swap(true, Relaxed) {
            self.pool.lingering_bytes.fetch_add(footprint(self.size), Relaxed);
        }
    }

    /// Undoes [`linger`](Self::linger).
    pub fn stay(&self) {
        if self.lingers.swap(false, Relaxed) {
            self.pool.lingering_bytes.fetch_sub(footprint(self.size), Relaxed);
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns once writing it takes no page faults.
    pub async fn committed(&self) {
        self.passed_by(&self.pool.committed_bytes).await;
    }

    /// Returns once the pool's `prepare` has had all of it.
    pub async fn prepared(&self) {
        self.passed_by(&self.pool.prepared_bytes).await;
    }

    async fn passed_by(&self, mark: &AtomicU64) {
        let end = self.extents().map(|extent| extent.offset + extent.length).max().unwrap_or(0);
        self.pool.advanced_to(mark, end).await;
    }

    /// Appends the pieces that make up `bytes` of the value.
    pub fn select<'a, Access>(&'a self, bytes: Range<u64>, into: &mut Vec<Piece<'a, Access>>) {
        into.extend(self.locate(bytes).map(|extent| self.pool.memory.piece(extent.address, extent.length)));
    }

    /// Copies from `offset` of the value. Only for a pool that is not [`on`](Pool::on) other memory.
    pub fn copy_into(&self, offset: u64, into: &mut [u8]) {
        assert!(!self.pool.is_borrowed, "the memory may be a GPU's");
        let mut pieces = Vec::new();
        self.select(offset..offset + into.len() as u64, &mut pieces);
        crate::streaming::gather_own(&pieces, into);
    }

    /// Where in the pool these `bytes` of the value are.
    pub fn locate(&self, bytes: Range<u64>) -> impl Iterator<Item = wire::Range> {
        assert!(bytes.end <= self.size);
        Run::within(&self.runs, bytes)
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        Run::within(&self.runs, 0..footprint(self.size))
            .map(|it| Extent { offset: it.address, length: it.length })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        self.extents().for_each(|extent| self.pool.release(&mut state, extent));
        drop(state);
        if *self.lingers.get_mut() {
            self.pool.lingering_bytes.fetch_sub(footprint(self.size), Relaxed);
        }
        self.pool.freed.notify(usize::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_ready(wait: impl Future<Output = ()>) -> bool {
        block_on(futures_lite::future::poll_once(wait)).unwrap().is_some()
    }

    #[test]
    fn the_whole_capacity_can_be_used_and_used_again() {
        let pool = Pool::within(9 * MIB + 100, true, drop, || u64::MAX).unwrap();
        let values: Vec<_> = std::iter::from_fn(|| pool.allocate(MIB)).collect();
        assert_eq!(values.len(), 9);
        drop(values);
        assert!(pool.allocate(9 * MIB + 64).is_some());
        assert!(pool.allocate(9 * MIB + 65).is_none());
    }

    #[test]
    fn memory_is_committed_before_it_is_prepared_and_in_order() {
        let (proceed, held) = mpsc::channel::<()>();
        let pool = Pool::within(64 * MIB, true, move |_| _ = held.recv(), || u64::MAX).unwrap();
        let first = pool.allocate(MIB).unwrap();
        block_on(first.committed()).unwrap();
        let second = pool.allocate(8 * MIB).unwrap();
        assert!(!is_ready(first.prepared()) && !is_ready(second.committed()));
        drop(proceed);
        block_on(second.prepared()).unwrap();
        assert!(is_ready(second.committed()));
    }

    #[test]
    fn work_ahead_stops_when_freed_memory_is_used_again_and_goes_on_once_that_runs_out() {
        let (proceed, held) = mpsc::channel::<()>();
        let pool = Pool::within(256 * MIB, true, move |_| _ = held.recv(), || u64::MAX).unwrap();
        let first = pool.allocate(32 * MIB).unwrap();
        block_on(first.committed()).unwrap();
        // The committer is held while the pool grows by another 32 MiB.
        let second = pool.allocate(4 * MIB).unwrap();
        let opened = pool.state.lock().opened_bytes;
        drop((first, second));
        let again = pool.allocate(MIB).unwrap();
        drop(proceed);
        block_on(pool.advanced_to(&pool.prepared_bytes, 36 * MIB + SKEW_BYTES)).unwrap();
        assert_eq!(pool.committed_bytes.load(SeqCst), 38 * MIB);
        let rest = pool.allocate(opened - again.size()).unwrap();
        block_on(rest.prepared()).unwrap();
        assert!(pool.committed_bytes.load(SeqCst) > 64 * MIB);
    }

    #[test]
    fn a_machine_short_of_memory_lowers_the_capacity() {
        let pool = Pool::within(1024 * MIB, false, drop, || 5 * MIB).unwrap();
        assert!(pool.allocate(8 * MIB).is_none());
        assert_eq!(pool.capacity_bytes(), 4 * MIB - SKEW_BYTES);
        assert!(pool.allocate(4 * MIB - SKEW_BYTES).is_some());
    }

    #[test]
    fn the_capacity_rises_again_as_far_as_memory_returns() {
        static SPARE: AtomicU64 = AtomicU64::new(5 * MIB);
        let pool = Pool::within(64 * MIB, false, drop, || SPARE.load(SeqCst)).unwrap();
        for (spare, capacity) in [(33 * MIB, 32 * MIB - SKEW_BYTES), (u64::MAX, 64 * MIB)] {
            assert!(pool.allocate(48 * MIB).is_none());
            let risen = pool.next_release();
            SPARE.store(spare, SeqCst);
            block_on(kvferry_shard::timeout(std::time::Duration::from_secs(20), risen)).unwrap();
            assert_eq!(pool.capacity_bytes(), capacity);
        }
        assert!(pool.allocate(64 * MIB).is_some());
    }

    #[test]
    fn values_of_whole_pages_start_far_from_a_page_however_the_pool_grows() {
        let pool = Pool::within(9 * MIB, true, drop, || u64::MAX).unwrap();
        let values: Vec<_> = std::iter::from_fn(|| pool.allocate(16 * KIB)).collect();
        assert!(
            values.iter().all(|value| value.locate(0..1).all(|first| first.address % 4096 == SKEW_BYTES))
        );
    }
}
