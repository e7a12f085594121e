//! A pool in a named file on tmpfs or hugetlbfs, which the next process takes over in place.
//!
//! The file has a header and the values. A second file has the [`index`]. `docs/restarts.md` gives both formats.
//!
//! Clients of the last process may still be copying. So each process raises the header's **generation** before it
//! reuses a byte. A reader that finds another generation after its copy discards the copy. A writer holds
//! [locks](write_locks) on its bytes, and the next process leaves those alone until the locks are gone.

mod index;
mod open;
mod owner;
mod write_locks;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use kvferry_shard::CloseOnFork;
use kvferry_wire::{Error, Incarnation, Range, Result, limits};

pub(crate) use self::index::Entry;
pub use self::index::{PoolIndex, Record};
pub(crate) use self::open::is_in_memory;
use self::open::{MemoryFile, failed};
use self::owner::Owner;
pub use self::write_locks::WriteLock;
use crate::{Allocation, ByteSize, Mapping};

const VALUES_MAGIC: [u8; 8] = *b"kvferryP";
const INDEX_MAGIC: [u8; 8] = *b"kvferryI";
const FORMAT: u64 = 1;

// The words of the header. The index begins with the same first three.
const MAGIC_WORD: usize = 0;
const FORMAT_WORD: usize = 1;
/// A random number that the two files share, so that no index is applied to other values.
const NONCE_WORD: usize = 2;
const GENERATION_WORD: usize = 3;
const OWNER_WORDS: std::ops::Range<usize> = 4..7;

/// A value that the last process had sealed.
pub struct Inherited {
    pub record: Record,
    /// What was given to [`PoolIndex::add`].
    pub label: Vec<u8>,
    pub memory: Allocation,
}

/// The two files, which no other process can open while this lives.
pub(crate) struct PoolFile {
    values: MemoryFile,
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) index: Arc<PoolIndex>,
    generation: u64,
    /// The index file, which is locked.
    lock: CloseOnFork<File>,
}

impl PoolFile {
    /// Waits up to `wait` for the last process to end.
    pub(crate) fn open(path: &Path, length: u64, wait: Duration) -> Result<Self> {
        limits::within(length, write_locks::MOST_BYTES, "bytes in a pool file")?;
        let (index, mut values) = open::lock_both(path, wait)?;
        let (length, header) = (length.next_multiple_of(values.page_bytes), values.header()?);
        Owner::from_words(&header[OWNER_WORDS]).await_exit(wait)?;
        if values.length()? > length || header[GENERATION_WORD] == write_locks::LAST_GENERATION {
            tracing::warn!(
                "the pool file {path:?} is begun anew, since it was made for more than {}",
                ByteSize(length)
            );
            values = values.replace(path)?;
        }
        values.extend_to(length)?;
        values.allocate(0, values.page_bytes)?;
        let mapping = Arc::new(Mapping::of_file(values.file.as_fd(), length)?);
        let header = mapping.words(0..OWNER_WORDS.end);
        header[MAGIC_WORD].store(u64::from_le_bytes(VALUES_MAGIC), SeqCst);
        header[FORMAT_WORD].store(FORMAT, SeqCst);
        if header[NONCE_WORD].load(SeqCst) == 0 {
            header[NONCE_WORD].store(Incarnation::random().0.max(1), SeqCst);
        }
        header[OWNER_WORDS]
            .iter()
            .zip(Owner::current().to_words())
            .for_each(|(word, it)| word.store(it, SeqCst));
        let generation = header[GENERATION_WORD].fetch_add(1, SeqCst) + 1;
        let lock = CloseOnFork::new(index.file.try_clone().map_err(failed("keep its lock"))?);
        let index = PoolIndex::open(index, header[NONCE_WORD].load(SeqCst), length)?;
        Ok(Self { values, mapping, index, generation, lock })
    }

    /// A descriptor for one client. Its locks are its own, since it is opened anew.
    pub(crate) fn share(&self) -> Result<OwnedFd> {
        self.values.reopen().map(Into::into).map_err(|cause| Error::system("open the pool file again", cause))
    }

    /// The bytes that clients of earlier processes may still write, in rising order.
    pub(crate) fn locked_ranges(&self) -> Result<Vec<Range>> {
        write_locks::held_before(self.values.file.as_fd(), self.generation).map_err(failed("list its locks"))
    }

    /// How much more the pool may commit. `machine` gives what the machine can spare.
    pub(crate) fn spare_bytes(&self, machine: fn() -> u64) -> u64 {
        // Huge pages were reserved by the mapping, and are no part of the machine's free memory.
        if self.values.is_huge { u64::MAX } else { machine().min(self.values.free_bytes()) }
    }
}

impl Drop for PoolFile {
    /// No allocation is left, so nothing in this process writes to the file any more.
    fn drop(&mut self) {
        if self.mapping.is_of_this_process() {
            self.mapping.words(OWNER_WORDS).iter().for_each(|word| word.store(0, SeqCst));
            // The lock otherwise ends with the last mapping of the index.
            let _ = self.lock.unlock();
        }
    }
}

/// Reads the generation in a client's mapping of a pool file.
pub(crate) fn generation(mapping: &Mapping) -> u64 {
    std::sync::atomic::fence(SeqCst);
    mapping.words(0..GENERATION_WORD + 1)[GENERATION_WORD].load(SeqCst)
}

/// Locks what a client is about to write.
pub(crate) fn lock_for_write<'a>(
    file: BorrowedFd<'a>,
    generation: u64,
    extents: &[Range],
) -> Result<WriteLock<'a>> {
    WriteLock::take(file, generation, extents)
        .map_err(|cause| Error::system("lock a part of its pool file", cause))
}
