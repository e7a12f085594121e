//! Opening and locking a pool's two files, and refusing those that are anything else.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use kvferry_shard::CloseOnFork;
use kvferry_wire::{Error, ErrorKind, Result};
use rustix::fs::{FallocateFlags, StatFs, fallocate, fstatfs, fstatvfs, statfs};
use rustix::process::geteuid;

use super::{FORMAT, FORMAT_WORD, INDEX_MAGIC, MAGIC_WORD, VALUES_MAGIC};
use crate::ByteSize;
use crate::memfd::exceeds_file_size_limit;

const TMPFS: u32 = 0x0102_1994;
const HUGETLBFS: u32 = 0x9584_58f6;
const HEADER_WORDS: usize = 256;
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(5);

pub(crate) fn is_in_memory(file: BorrowedFd<'_>) -> bool {
    fstatfs(file).is_ok_and(is_memory_file_system)
}

fn is_memory_file_system(system: StatFs) -> bool {
    matches!(system.f_type as u32, TMPFS | HUGETLBFS)
}

pub(super) fn failed<E: std::fmt::Display>(step: &'static str) -> impl Fn(E) -> Error {
    move |cause| Error::system(step, cause)
}

/// Returns the index, which is locked, and the values. Neither has been changed.
pub(super) fn lock_both(path: &Path, wait: Duration) -> Result<(MemoryFile, MemoryFile)> {
    let path = std::path::absolute(path).map_err(failed("use that path"))?;
    let nearest = path.ancestors().find_map(|it| statfs(it).ok());
    if !nearest.is_some_and(is_memory_file_system) {
        return Err(Error::invalid("it must be on tmpfs or hugetlbfs, as /dev/shm/kvferry/pool is"));
    }
    let folder = path.parent().ok_or_else(|| Error::invalid("it must name a file"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed("create its folder"))?;
    // A path that is refused gets no index beside it.
    MemoryFile::open(&path, VALUES_MAGIC)?;
    let index = MemoryFile::open(&path.with_added_extension("index"), INDEX_MAGIC);
    let (index, give_up) = (index.map_err(|error| error.during("its index"))?, Instant::now() + wait);
    loop {
        match index.file.try_lock() {
            Ok(()) => return Ok((index, MemoryFile::open(&path, VALUES_MAGIC)?)),
            Err(TryLockError::Error(cause)) => return Err(Error::system("lock it", cause)),
            Err(TryLockError::WouldBlock) if Instant::now() < give_up => std::thread::sleep(RETRY_PAUSE),
            Err(TryLockError::WouldBlock) => {
                let message = "another node has it; stop that one, or give each node a file of its own";
                return Err(Error::new(ErrorKind::AddressInUse, message));
            }
        }
    }
}

pub(super) struct MemoryFile {
    pub(super) file: CloseOnFork<File>,
    /// Its length and what is allocated of it are multiples of this.
    pub(super) page_bytes: u64,
    pub(super) is_huge: bool,
}

impl MemoryFile {
    /// Creates the file if there is none. One that is there must be this user's, and be empty or begin with `magic`.
    fn open(path: &Path, magic: [u8; 8]) -> Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = CloseOnFork::new(options.open(path).map_err(failed("open it"))?);
        let (status, system) =
            (file.metadata().map_err(failed("examine it"))?, fstatfs(&*file).map_err(failed("examine it"))?);
        // Anyone can create a file in /dev/shm, and could then read what is written to it.
        if !status.is_file() || status.uid() != geteuid().as_raw() || status.mode() & 0o007 != 0 {
            return Err(Error::invalid(
                "it must be a file of this user's that others cannot open; delete it",
            ));
        }
        let opened = Self { file, page_bytes: status.blksize(), is_huge: system.f_type as u32 == HUGETLBFS };
        let header = opened.header()?;
        if header[MAGIC_WORD].to_le_bytes() != magic && header.iter().any(|word| *word != 0) {
            return Err(Error::invalid("it holds something else; delete it, or choose another path"));
        }
        if header[FORMAT_WORD] > FORMAT {
            let (format, remedy) = (header[FORMAT_WORD], "upgrade kvferry, or delete it and its index");
            return Err(Error::invalid(format!(
                "it has format {format}, and this version reads {FORMAT}; {remedy}"
            )));
        }
        Ok(opened)
    }

    /// The first words, which are zero where the file is shorter.
    pub(super) fn header(&self) -> Result<[u64; HEADER_WORDS]> {
        let mut words = [[0; 8]; HEADER_WORDS];
        self.file.read_at(words.as_flattened_mut(), 0).map_err(failed("read it"))?;
        Ok(words.map(u64::from_le_bytes))
    }

    pub(super) fn length(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(failed("examine it"))?.len())
    }

    /// Makes the file of values this long, if its file system has room for all of it.
    pub(super) fn extend_to(&self, length: u64) -> Result<()> {
        let has = 512 * self.file.metadata().map_err(failed("examine it"))?.blocks();
        if has.saturating_add(self.free_bytes()) < length {
            let (needed, room) = (ByteSize(length), ByteSize(has + self.free_bytes()));
            let remedy = "lend less, or enlarge it with `mount -o remount,size=SIZE`";
            return Err(Error::invalid(format!(
                "it needs {needed}, and its file system has {room}; {remedy}"
            )));
        }
        self.set_length(length)
    }

    pub(super) fn set_length(&self, length: u64) -> Result<()> {
        if exceeds_file_size_limit(length) {
            return Err(Error::invalid("it would be larger than `ulimit -f` allows"));
        }
        self.file.set_len(length).map_err(failed("set its length"))
    }

    /// Gives a range its pages, so that touching it cannot fail.
    pub(super) fn allocate(&self, offset: u64, length: u64) -> Result<()> {
        let allocate = || fallocate(self.file.as_fd(), FallocateFlags::KEEP_SIZE, offset, length);
        rustix::io::retry_on_intr(allocate).map_err(failed("get memory from its file system"))
    }

    /// A file system with no limit has no count of blocks.
    pub(super) fn free_bytes(&self) -> u64 {
        let space = fstatvfs(self.file.as_fd()).ok().filter(|space| space.f_blocks > 0);
        space.map_or(u64::MAX, |space| space.f_bavail * space.f_frsize)
    }

    /// Puts an empty file in its place. It cannot be shortened instead, since clients may have it mapped.
    pub(super) fn replace(self, path: &Path) -> Result<Self> {
        fs::remove_file(path).map_err(failed("delete it"))?;
        // This also zeroes the generation. If it fails, the memory is freed with the last mapping.
        let _ = fallocate(
            self.file.as_fd(),
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            0,
            self.length()?,
        );
        Self::open(path, VALUES_MAGIC)
    }

    pub(super) fn reopen(&self) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(format!("/proc/self/fd/{}", self.file.as_raw_fd()))
    }
}
