//! A pool as an unnamed file in memory, which clients on the same host can map.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use kvferry_shard::{CloseOnFork, Process};
use kvferry_wire::{Error, Result};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};

/// Past that limit, the kernel kills a process that lengthens a file, instead of failing the call.
pub(crate) fn exceeds_file_size_limit(length: u64) -> bool {
    getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < length)
}

pub(crate) struct Memfd {
    file: CloseOnFork<OwnedFd>,
    length: u64,
    process: Process,
}

impl Memfd {
    pub(crate) fn new(length: u64) -> Result<Self> {
        let failed = |cause: &dyn std::fmt::Display| Error::system("make a memfd", cause);
        if exceeds_file_size_limit(length) {
            return Err(failed(&"it is larger than `ulimit -f` allows"));
        }
        let make = || {
            let file = fs::memfd_create("kvferry-pool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            let file = CloseOnFork::new(file);
            fs::ftruncate(&*file, length)?;
            fs::fcntl_add_seals(&*file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(file)
        };
        Ok(Self { file: make().map_err(|cause| failed(&cause))?, length, process: Process::current() })
    }

    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Memfd {
    /// Frees the memory, which a frozen client's mapping would keep. A client that is still copying finds out
    /// when its release cannot be sent.
    fn drop(&mut self) {
        if self.process.is_current() {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // Failing that, it is freed with the last mapping.
            let _ = fs::fallocate(self.as_fd(), flags, 0, self.length);
        }
    }
}
