//! The index of a pool file: a record for each sealed value, and a stamp for all of them.
//!
//! A record is a chain of slots. Its checksum is written last and erased first, each by one store. So whenever the process
//! is killed, a record is whole or absent.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use kvferry_shard::warn_throttled;
use kvferry_wire::{Error, Result};
use parking_lot::Mutex;
use twox_hash::XxHash3_64;

use super::open::MemoryFile;
use super::{FORMAT, FORMAT_WORD, INDEX_MAGIC, MAGIC_WORD, NONCE_WORD};
use crate::{Allocation, Extent, Extents, Mapping};

const SLOT_WORDS: usize = 32;
const SLOT_BYTES: u64 = 8 * SLOT_WORDS as u64;
/// What follows a slot's checksum and its link.
const PAYLOAD_BYTES: usize = 8 * (SLOT_WORDS - 2);
/// The index grows by at least this.
const GROWTH_BYTES: u64 = 64 << 10;

// Slot 0 is the header.
const NAME_WORD: usize = 3;
const EPOCH_WORD: usize = 4;
/// How many slots have their pages.
const SLOTS_WORD: usize = 5;

pub struct PoolIndex {
    file: MemoryFile,
    mapping: Mapping,
    nonce: u64,
    free_slots: Mutex<Vec<u32>>,
    is_closed: AtomicBool,
}

/// A value's record. Dropping it erases the record, which must happen before the value's memory is freed.
pub struct Record {
    index: Arc<PoolIndex>,
    slot: u32,
}

/// What a record says.
pub(crate) struct Entry {
    pub(crate) record: Record,
    pub(crate) size: u64,
    pub(crate) extents: Extents,
    pub(crate) label: Vec<u8>,
}

impl PoolIndex {
    /// An index that belongs to other values is emptied.
    pub(super) fn open(file: MemoryFile, nonce: u64, pool_bytes: u64) -> Result<Arc<Self>> {
        // The master charges small values for their keys, so their records take less than twice the pool.
        let wanted = (2 * pool_bytes + GROWTH_BYTES).min(SLOT_BYTES << 31).next_multiple_of(file.page_bytes);
        let length = wanted.max(file.length()?);
        file.set_length(length)?;
        file.allocate(0, file.page_bytes)?;
        let mapping = Mapping::of_sparse_file(file.file.as_fd(), length)?;
        let header = mapping.words(0..SLOT_WORDS);
        header[MAGIC_WORD].store(u64::from_le_bytes(INDEX_MAGIC), SeqCst);
        header[FORMAT_WORD].store(FORMAT, SeqCst);
        if header[NONCE_WORD].load(SeqCst) != nonce || header[SLOTS_WORD].load(SeqCst) > length / SLOT_BYTES {
            header[NAME_WORD..].iter().for_each(|word| word.store(0, SeqCst));
            header[NONCE_WORD].store(nonce, SeqCst);
        }
        Ok(Arc::new(Self { file, mapping, nonce, free_slots: Mutex::default(), is_closed: false.into() }))
    }

    /// Reads every intact record. Call it once, before any is added.
    pub(crate) fn recover(self: &Arc<Self>) -> Vec<Entry> {
        let count = self.slot(0)[SLOTS_WORD].load(SeqCst) as u32;
        let (mut is_used, mut entries) = (vec![false; count as usize], Vec::new());
        for slot in (1..count).filter(|slot| self.slot(*slot)[0].load(Relaxed) != 0) {
            match self.read(slot, count).as_deref().and_then(parse) {
                Some((size, extents, label)) => {
                    self.chain(slot).for_each(|slot| is_used[slot as usize] = true);
                    entries.push(Entry {
                        record: Record { index: self.clone(), slot },
                        size,
                        extents,
                        label,
                    });
                }
                None => self.slot(slot)[0].store(0, SeqCst),
            }
        }
        *self.free_slots.lock() = (1..count).rev().filter(|slot| !is_used[*slot as usize]).collect();
        entries
    }

    /// The name under which the values last caught up with a master, and that master's epoch.
    pub fn stamp(&self) -> Option<(u64, u64)> {
        let [name, epoch] = [NAME_WORD, EPOCH_WORD].map(|word| self.slot(0)[word].load(SeqCst));
        (name != 0 && epoch != 0).then_some((name, epoch))
    }

    /// The name changes first. With the older epoch, a master only trusts the values less.
    pub fn set_stamp(&self, stamp: Option<(u64, u64)>) {
        let (name, epoch) = stamp.unwrap_or_default();
        self.slot(0)[NAME_WORD].store(name, SeqCst);
        self.slot(0)[EPOCH_WORD].store(epoch, SeqCst);
    }

    /// Records a value whose bytes are all in `memory`. Returns `None` if the index cannot grow.
    pub fn add(self: &Arc<Self>, label: &[&[u8]], memory: &Allocation) -> Option<Record> {
        let mut bytes = Vec::with_capacity(PAYLOAD_BYTES);
        bytes.extend([memory.size(), memory.extents().count() as u64].map(u64::to_le_bytes).as_flattened());
        memory
            .extents()
            .for_each(|it| bytes.extend([it.offset, it.length].map(u64::to_le_bytes).as_flattened()));
        label.iter().for_each(|part| bytes.extend_from_slice(part));
        let (length, needed, mut free) =
            (bytes.len(), bytes.len().div_ceil(PAYLOAD_BYTES), self.free_slots.lock());
        while free.len() < needed {
            if let Err(error) = self.grow(&mut free) {
                warn_throttled!(
                    "some values will not outlast this process: the pool file's index is full: {error}"
                );
                return None;
            }
        }
        bytes.resize(length.next_multiple_of(8), 0);
        let mut next = 0;
        for payload in bytes.chunks(PAYLOAD_BYTES).rev() {
            let slot = free.pop().expect("they were counted");
            let words = payload.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
            let words = [(length as u64) << 32 | u64::from(next)].into_iter().chain(words);
            self.slot(slot)[1..].iter().zip(words).for_each(|(word, it)| word.store(it, Relaxed));
            next = slot;
        }
        self.slot(next)[0].store(self.checksum(&bytes[..length], next), SeqCst);
        Some(Record { index: self.clone(), slot: next })
    }

    /// From now on a dropped [`Record`] stays in the file, for the next process. The pool must then allocate nothing more.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    fn grow(&self, free: &mut Vec<u32>) -> Result<()> {
        let (start, step) = (self.slot(0)[SLOTS_WORD].load(SeqCst), GROWTH_BYTES.max(self.file.page_bytes));
        let end = (start + step / SLOT_BYTES).min(self.mapping.length() / SLOT_BYTES);
        if end == start {
            return Err(Error::invalid("it has reached its length"));
        }
        self.file.allocate(start * SLOT_BYTES, (end - start) * SLOT_BYTES)?;
        let new = start.max(1) as u32..end as u32;
        // An index that was emptied still has its old records there.
        new.clone().for_each(|slot| self.slot(slot)[0].store(0, Relaxed));
        self.slot(0)[SLOTS_WORD].store(end, SeqCst);
        free.extend(new.rev());
        Ok(())
    }

    /// Returns a record's bytes, if they have its checksum.
    fn read(&self, first: u32, count: u32) -> Option<Vec<u8>> {
        let length = (self.slot(first)[1].load(Relaxed) >> 32) as usize;
        let (mut bytes, mut slot) = (Vec::new(), first);
        for _ in 0..length.div_ceil(PAYLOAD_BYTES).min(count as usize) {
            let words = (1..count).contains(&slot).then(|| self.slot(slot))?;
            words[2..].iter().for_each(|word| bytes.extend(word.load(Relaxed).to_le_bytes()));
            slot = words[1].load(Relaxed) as u32;
        }
        bytes.truncate(length);
        (slot == 0 && self.checksum(&bytes, first) == self.slot(first)[0].load(Relaxed)).then_some(bytes)
    }

    fn chain(&self, first: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(first), |slot| {
            Some(self.slot(*slot)[1].load(Relaxed) as u32).filter(|it| *it != 0)
        })
    }

    fn checksum(&self, bytes: &[u8], slot: u32) -> u64 {
        XxHash3_64::oneshot_with_seed(self.nonce ^ u64::from(slot), bytes).max(1)
    }

    fn slot(&self, slot: u32) -> &[AtomicU64] {
        self.mapping.words(slot as usize * SLOT_WORDS..(slot as usize + 1) * SLOT_WORDS)
    }
}

/// Returns a record's size, extents and label.
fn parse(bytes: &[u8]) -> Option<(u64, Extents, Vec<u8>)> {
    let (words, _) = bytes.as_chunks();
    let number = |position: usize| words.get(position).copied().map(u64::from_le_bytes);
    let (size, count) = (number(0)?, number(1)?.min(words.len() as u64) as usize);
    let extent = |at| Some(Extent { offset: number(2 + 2 * at)?, length: number(3 + 2 * at)? });
    Some((size, (0..count).map(extent).collect::<Option<_>>()?, bytes[16 + 16 * count..].to_vec()))
}

impl Drop for Record {
    fn drop(&mut self) {
        if !self.index.is_closed.load(SeqCst) && self.index.mapping.is_of_this_process() {
            self.index.slot(self.slot)[0].store(0, SeqCst);
            self.index.free_slots.lock().extend(self.index.chain(self.slot));
        }
    }
}
