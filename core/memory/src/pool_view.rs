//! A node's pool as a client on the same host sees it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};

use kvferry_shard::{Cursor, Piece, Sink, Source};
use kvferry_wire::limits::KIB;
use kvferry_wire::{Error, ErrorKind, Range, Result};
use rustix::fs::{self, SealFlags};

use crate::gather::{TURN_BYTES, copy_in_turns, copy_one_turn};
use crate::mapping::{HUGE_PAGE_BYTES, Mapping};
use crate::pool_lock::PoolLock;
use crate::{DeviceAccess, Ordinal, Pipeline, Window, WriteLock, pool_file, streaming};

/// Fewer bytes are left in the CPU's caches, where their reader finds them.
const LEAST_BULK_BYTES: u64 = 256 * KIB;

/// The client may touch only the extents that the node holds for it.
pub struct PoolView {
    mapping: Arc<Mapping>,
    /// Whether it is a pool file, which another process may take over at any time.
    is_named: bool,
    /// The most that the node has said is committed.
    committed_bytes: AtomicU64,
    lock: OnceLock<PoolLock>,
    /// A bit for each huge page's worth that is in this process's page tables.
    populated: Box<[AtomicU64]>,
}

impl PoolView {
    /// The most that `read_turn` and `write_turn` copy.
    pub const TURN_BYTES: u64 = TURN_BYTES;

    pub fn new(file: BorrowedFd<'_>) -> Result<Self> {
        // Touching what was cut off a file would kill this process. No node ever shortens a pool file.
        let is_named = !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if is_named && !(pool_file::is_in_memory(file) && fs::fstat(file).is_ok_and(|it| it.st_nlink > 0)) {
            return Err(Error::protocol("what it shared is neither a sealed memfd nor a pool file"));
        }
        let length = fs::fstat(file).map_err(|cause| Error::system("size a pool", cause))?.st_size as u64;
        let mapping = Mapping::of_file(file, length)?;
        let populated = (0..length.div_ceil(64 * HUGE_PAGE_BYTES)).map(|_| AtomicU64::new(0)).collect();
        Ok(Self {
            mapping: Arc::new(mapping),
            is_named,
            committed_bytes: AtomicU64::new(0),
            lock: OnceLock::new(),
            populated,
        })
    }

    /// Read it before the node is asked for extents. It is `None` unless the pool is a pool file.
    pub fn generation(&self) -> Option<u64> {
        self.is_named.then(|| pool_file::generation(&self.mapping))
    }

    /// Fails if another process has taken the pool over since `generation`, and so may have reused the extents.
    pub fn check_generation(&self, generation: Option<u64>) -> Result<()> {
        if self.generation() != generation {
            return Err(Error::new(ErrorKind::Unreachable, "it has restarted during the copy"));
        }
        Ok(())
    }

    /// Keeps a process that takes the pool over from reusing the extents. `file` is the descriptor of one connection.
    pub fn lock_for_write<'a>(
        &self,
        file: BorrowedFd<'a>,
        generation: Option<u64>,
        extents: &[Range],
    ) -> Result<Option<WriteLock<'a>>> {
        let lock = generation.map(|it| pool_file::lock_for_write(file, it, extents)).transpose()?;
        self.check_generation(generation).map(|()| lock)
    }

    pub fn committed_bytes(&self) -> u64 {
        self.committed_bytes.load(SeqCst)
    }

    pub fn note_committed(&self, bytes: u64) {
        let bytes = bytes.min(self.mapping.length());
        if self.committed_bytes.fetch_max(bytes, SeqCst) < bytes {
            self.lock.get().into_iter().for_each(|lock| lock.extend_to(bytes));
        }
    }

    /// Starts to page-lock the committed part in the background, and to follow it as it grows.
    pub fn start_locking(&self, gpu: Ordinal) {
        self.lock
            .get_or_init(|| PoolLock::start(self.mapping.clone(), gpu))
            .extend_to(self.committed_bytes());
    }

    /// So many bytes from the pool's start are page-locked, and stay so while this lives.
    pub fn locked_bytes(&self) -> u64 {
        self.lock.get().map_or(0, PoolLock::locked_bytes)
    }

    /// Returns where extents that have passed [`check`](Self::check) are in this process.
    pub fn window(&self, extents: &[Range]) -> Window {
        let mapped = |extent: &Range| Range { address: self.mapping.address() + extent.address, ..*extent };
        Vec::from_iter(extents.iter().map(mapped)).into()
    }

    /// Copies the extents, whose addresses are offsets into the pool, to host or GPU memory.
    pub async fn read(&self, extents: &[Range], into: &[Sink<'_>]) -> Result<()> {
        let is_bulk = into.iter().map(Sink::length).sum::<u64>() >= LEAST_BULK_BYTES;
        self.copy(extents, into, |from, into| streaming::scatter(self.populated(from), into, is_bulk)).await
    }

    /// The reverse of [`read`](Self::read).
    pub async fn write(&self, from: &[Source<'_>], extents: &[Range]) -> Result<()> {
        self.copy(extents, from, |into, from| streaming::gather(from, self.populated(into), true)).await
    }

    /// As [`read`](Self::read), for one turn of a bulk copy to host memory.
    pub fn read_turn(&self, extents: &[Range], into: &[Sink<'_>]) -> Result<()> {
        self.copy_turn(extents, into, |from, into| streaming::scatter(self.populated(from), into, true))
    }

    /// The reverse of [`read_turn`](Self::read_turn).
    pub fn write_turn(&self, from: &[Source<'_>], extents: &[Range]) -> Result<()> {
        self.copy_turn(extents, from, |into, from| streaming::gather(from, self.populated(into), true))
    }

    /// Refuses a node's extents unless they are so many bytes of its pool.
    pub fn check(&self, extents: &[Range], bytes: u64) -> Result<()> {
        let is_inside =
            |extent: &Range| extent.address.saturating_add(extent.length) <= self.mapping.length();
        let total = extents.iter().fold(0, |total: u64, extent| total.saturating_add(extent.length));
        if !extents.iter().all(is_inside) || total != bytes {
            return Err(Error::protocol("its extents lie outside its pool, or do not match the values"));
        }
        Ok(())
    }

    fn pieces<A, B>(&self, extents: &[Range], other: &[Piece<'_, B>]) -> Result<Vec<Piece<'_, A>>> {
        self.check(extents, other.iter().map(Piece::length).sum())?;
        Ok(extents.iter().map(|extent| self.mapping.piece(extent.address, extent.length)).collect())
    }

    async fn copy<A: DeviceAccess>(
        &self,
        extents: &[Range],
        scattered: &[Piece<'_, A>],
        copy: impl Fn(Piece<'_, A::Opposite>, &[Piece<'_, A>]) -> Result<()>,
    ) -> Result<()> {
        let flat = self.pieces(extents, scattered)?;
        let mut flat = Cursor::new(&flat);
        let mut step = async |pieces: &[Piece<'_, A>]| copy_in_turns(&mut flat, pieces, &copy).await;
        match Pipeline::new(scattered) {
            None => step(scattered).await,
            Some(pipeline) => pipeline.run(step).await,
        }
    }

    fn copy_turn<A, B>(
        &self,
        extents: &[Range],
        scattered: &[Piece<'_, B>],
        copy: impl Fn(Piece<'_, A>, &[Piece<'_, B>]) -> Result<()>,
    ) -> Result<()> {
        let flat = self.pieces(extents, scattered)?;
        let is_done = copy_one_turn(&mut Cursor::new(&flat), &mut Cursor::new(scattered), copy)?;
        assert!(is_done, "that is more than one turn");
        Ok(())
    }

    /// Brings a piece of the pool into this process's page tables, which costs less than a fault for each page.
    fn populated<'a, A>(&self, piece: Piece<'a, A>) -> (&Mapping, Piece<'a, A>) {
        let (offset, length) = (piece.address() - self.mapping.address(), piece.length());
        for page in offset / HUGE_PAGE_BYTES..(offset + length).div_ceil(HUGE_PAGE_BYTES) {
            let (word, bit) = (&self.populated[(page / 64) as usize], 1 << (page % 64));
            if word.load(Relaxed) & bit == 0 {
                let start = page * HUGE_PAGE_BYTES;
                self.mapping.populate(start..self.mapping.length().min(start + HUGE_PAGE_BYTES));
                word.fetch_or(bit, Relaxed);
            }
        }
        (&self.mapping, piece)
    }
}
