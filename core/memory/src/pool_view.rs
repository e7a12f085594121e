//! A node's pool as a client on the same host sees it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_lite::future::{yield_now, zip};
use kvferry_shard::{Cursor, Piece, Readable, Sink, Source, Writable};
use kvferry_wire::limits::KIB;
use kvferry_wire::{Error, Range, Result};
use rustix::fs::{self, SealFlags};

use crate::mapping::{HUGE_PAGE_BYTES, Mapping};
use crate::{Hops, Round, Rounds, host_copy, streaming};

/// After this much, the thread's other tasks and the call's deadline get their turn.
const TURN_BYTES: u64 = 512 * KIB;
/// Fewer bytes are left in the CPU's caches, where their reader finds them.
const LEAST_BULK_BYTES: u64 = 256 * KIB;

/// The client may touch only the extents that the node holds for it.
pub struct PoolView {
    mapping: Mapping,
    /// A bit for each huge page's worth that is in this process's page tables.
    populated: Box<[AtomicU64]>,
}

impl PoolView {
    pub fn new(file: BorrowedFd<'_>) -> Result<Self> {
        // Touching what was cut off a file would kill this process.
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(Error::protocol("what it shared is not a sealed memfd"));
        }
        let length = fs::fstat(file).map_err(|cause| Error::system("size a pool", cause))?.st_size as u64;
        let mapping = Mapping::of_file(file, length)?;
        let populated = (0..length.div_ceil(64 * HUGE_PAGE_BYTES)).map(|_| AtomicU64::new(0)).collect();
        Ok(Self { mapping, populated })
    }

    /// Copies the extents, whose addresses are offsets into the pool, to host or GPU memory.
    pub async fn read(&self, extents: &[Range], into: &[Sink<'_>]) -> Result<()> {
        let flat = self.pieces::<Readable, _>(extents, into)?;
        let is_bulk = into.iter().map(Sink::length).sum::<u64>() >= LEAST_BULK_BYTES;
        let copy = |from: Source<'_>, into: &[Sink<'_>]| match streaming::scatter(
            (&self.mapping, from),
            into,
            is_bulk,
        ) {
            true => Ok(()),
            false => host_copy::scatter(from, into),
        };
        let mut flat = Cursor::new(&flat);
        let Some(mut rounds) = Rounds::of(into) else { return self.walk(&mut flat, into, copy).await };
        let (stage, mut due) = (rounds.stage().await?, Hops::default());
        while let Some(Round { pieces, copies }) = rounds.next_to_receive(&stage) {
            let (uploaded, read) = zip(due.run(), self.walk(&mut flat, &pieces, copy)).await;
            uploaded.and(read)?;
            due = copies;
        }
        due.run().await
    }

    /// The reverse of [`read`](Self::read).
    pub async fn write(&self, from: &[Source<'_>], extents: &[Range]) -> Result<()> {
        let flat = self.pieces::<Writable, _>(extents, from)?;
        let copy = |into: Sink<'_>, from: &[Source<'_>]| match streaming::gather(from, (&self.mapping, into))
        {
            true => Ok(()),
            false => host_copy::gather(from, into),
        };
        let mut flat = Cursor::new(&flat);
        let Some(mut rounds) = Rounds::of(from) else { return self.walk(&mut flat, from, copy).await };
        let (stage, mut ready) = (rounds.stage().await?, Vec::new());
        while let Some(Round { pieces, copies }) = rounds.next_to_send(&stage) {
            let (downloaded, written) = zip(copies.run(), self.walk(&mut flat, &ready, copy)).await;
            downloaded.and(written)?;
            ready = pieces;
        }
        self.walk(&mut flat, &ready, copy).await
    }

    fn pieces<A, B>(&self, extents: &[Range], other: &[Piece<'_, B>]) -> Result<Vec<Piece<'_, A>>> {
        let is_inside =
            |extent: &Range| extent.address.saturating_add(extent.length) <= self.mapping.length();
        let bytes = extents.iter().fold(0, |bytes: u64, extent| bytes.saturating_add(extent.length));
        if !extents.iter().all(is_inside) || bytes != other.iter().map(Piece::length).sum::<u64>() {
            return Err(Error::protocol("its extents lie outside its pool, or do not match the values"));
        }
        Ok(extents.iter().map(|extent| self.mapping.piece(extent.address, extent.length)).collect())
    }

    /// Pairs the next bytes of the pool with all of `scattered`.
    async fn walk<A, B>(
        &self,
        flat: &mut Cursor<'_, '_, A>,
        scattered: &[Piece<'_, B>],
        copy: impl Fn(Piece<'_, A>, &[Piece<'_, B>]) -> Result<()>,
    ) -> Result<()> {
        let (mut scattered, mut window, mut room) = (Cursor::new(scattered), Vec::new(), TURN_BYTES);
        while !scattered.is_done() {
            if room == 0 {
                yield_now().await;
                room = TURN_BYTES;
            }
            let next = flat.peek().expect("the two sides are equally long");
            window.clear();
            scattered.peek_into(&mut window, next.length().min(room) as usize);
            let bytes: u64 = window.iter().map(Piece::length).sum();
            self.populate(next.address(), bytes);
            copy(next.within(0, bytes as usize), &window)?;
            flat.advance(bytes as usize);
            scattered.advance(bytes as usize);
            room -= bytes;
        }
        Ok(())
    }

    fn populate(&self, address: u64, length: u64) {
        let offset = address - self.mapping.address();
        for page in offset / HUGE_PAGE_BYTES..(offset + length).div_ceil(HUGE_PAGE_BYTES) {
            let (word, bit) = (&self.populated[(page / 64) as usize], 1 << (page % 64));
            if word.load(Relaxed) & bit == 0 {
                let start = page * HUGE_PAGE_BYTES;
                self.mapping.populate(start..self.mapping.length().min(start + HUGE_PAGE_BYTES));
                word.fetch_or(bit, Relaxed);
            }
        }
    }
}
