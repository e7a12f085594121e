//! Memory that costs nothing until it is used.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::ptr;
use std::sync::atomic::AtomicU64;

use kvferry_shard::{Piece, Process};
use kvferry_wire::limits::MIB;
use kvferry_wire::{Error, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::{ByteSize, spare_bytes};

pub(crate) const HUGE_PAGE_BYTES: u64 = 2 * MIB;
/// From Linux 6.1. It gives a file huge pages even where the host's default for shared memory is none.
const MADV_COLLAPSE: libc::c_int = 25;

/// Memory on huge pages where the system allows them. A forked child does not inherit it.
pub struct Mapping {
    address: u64,
    length: u64,
    /// The address space that it was cut from.
    reserved: Range<u64>,
    is_shared: bool,
    process: Process,
}

impl Mapping {
    /// Zeroed memory of this process alone.
    pub fn new(length: u64) -> Result<Self> {
        Self::reserve(length, ProtFlags::READ | ProtFlags::WRITE).map(Self::advised)
    }

    /// Committed memory of the kind that a client maps from a node, for finding out whether a driver can lock that.
    pub fn like_pool(length: u64) -> Result<Self> {
        let mapping = Self::of_file(crate::memfd::Memfd::new(length)?.as_fd(), length)?;
        mapping.commit(0..length);
        Ok(mapping)
    }

    /// Refuses `bytes` that are about to be touched, if the kernel would have to kill something for them.
    pub fn check_affordable(bytes: u64) -> Result<()> {
        let spare = spare_bytes(Path::new("/"));
        if bytes > spare {
            let (needed, spare) = (ByteSize(bytes), ByteSize(spare));
            return Err(Error::invalid(format!(
                "it needs {needed} of memory, and its machine or cgroup has {spare} to spare"
            )));
        }
        Ok(())
    }

    /// All of a file in memory, which must never shrink.
    pub(crate) fn of_file(file: BorrowedFd<'_>, length: u64) -> Result<Self> {
        Self::of_file_with(file, length, MapFlags::empty())
    }

    /// The same for a file of which little is used. On hugetlbfs no pages are reserved, so allocate each before its use.
    pub(crate) fn of_sparse_file(file: BorrowedFd<'_>, length: u64) -> Result<Self> {
        Self::of_file_with(file, length, MapFlags::NORESERVE)
    }

    fn of_file_with(file: BorrowedFd<'_>, length: u64, flags: MapFlags) -> Result<Self> {
        // A huge page of the file can be mapped as one only at an address that is aligned alike.
        let page_bytes =
            rustix::fs::fstat(file).map_err(|cause| unmappable(length, cause))?.st_blksize as u64;
        let alignment = page_bytes.max(HUGE_PAGE_BYTES);
        let mut mapping = Self::reserve(length.saturating_add(alignment), ProtFlags::empty())?;
        mapping.address = mapping.address.next_multiple_of(alignment);
        (mapping.length, mapping.is_shared) = (length, true);
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, flags | MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces a part of the address space that was just reserved.
        unsafe { mmap(mapping.pointer(0), length as usize, access, flags, file, 0) }
            .map_err(|cause| unmappable(length, cause))?;
        mapping.advise(0..length, Advice::LinuxDontDump);
        Ok(mapping.advised())
    }

    fn reserve(length: u64, access: ProtFlags) -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length as usize, access, flags) };
        let address = start.map_err(|cause| unmappable(length, cause))?.expose_provenance() as u64;
        let reserved = address..address + length;
        Ok(Self { address, length, reserved, is_shared: false, process: Process::current() })
    }

    fn advised(self) -> Self {
        self.advise(0..self.length, Advice::LinuxHugepage);
        self.advise(0..self.length, Advice::LinuxDontFork);
        self
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub(crate) fn is_of_this_process(&self) -> bool {
        self.process.is_current()
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.process.is_current(), "the mapping belongs to the parent process");
        assert!(!self.is_shared, "another process could change the slice");
        // SAFETY: the bytes are mapped and initialised, and every piece borrows from `self`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(0).cast(), self.length as usize) }
    }

    /// Words of a file's mapping, counted from its start. Other processes may use them at the same time.
    pub(crate) fn words(&self, range: Range<usize>) -> &[AtomicU64] {
        assert!(self.is_shared && self.process.is_current());
        assert!(range.start <= range.end && range.end as u64 <= self.length / 8);
        // SAFETY: the words are mapped and aligned while `self` is borrowed, and a shared mapping gives no other slices.
        unsafe { std::slice::from_raw_parts(self.pointer(8 * range.start as u64).cast(), range.len()) }
    }

    pub(crate) fn piece<Access>(&self, offset: u64, length: u64) -> Piece<'_, Access> {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.length));
        // SAFETY: the range is mapped while `self` is borrowed, and a slice of it would need `&mut self`.
        unsafe { Piece::from_raw(self.address + offset, length) }
    }

    /// Backs a page-aligned range with real memory, so that writing it takes no page faults.
    pub(crate) fn commit(&self, range: Range<u64>) {
        if self.is_shared && range.end - range.start == HUGE_PAGE_BYTES {
            // The kernel collapses only a range that has a page.
            self.advise(range.start..range.start + 1, Advice::LinuxPopulateWrite);
            // SAFETY: the range is ours, and keeps its contents.
            unsafe { libc::madvise(self.pointer(range.start), HUGE_PAGE_BYTES as usize, MADV_COLLAPSE) };
        }
        self.advise(range, Advice::LinuxPopulateWrite);
    }

    /// Maps a page-aligned range that another process has committed, at once instead of fault by fault.
    pub(crate) fn populate(&self, range: Range<u64>) {
        self.advise(range, Advice::LinuxPopulateRead);
    }

    /// The advice only helps speed, so a kernel that lacks it does no harm.
    fn advise(&self, range: Range<u64>, advice: Advice) {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is ours, and none of the advice given in this file changes its contents.
        let _ = unsafe { madvise(self.pointer(range.start), (range.end - range.start) as usize, advice) };
    }

    fn pointer(&self, offset: u64) -> *mut c_void {
        ptr::with_exposed_provenance_mut((self.address + offset) as usize)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.process.is_current() {
            let start = ptr::with_exposed_provenance_mut(self.reserved.start as usize);
            // SAFETY: the mapping is ours, and nothing borrows from it any more.
            let _ = unsafe { munmap(start, (self.reserved.end - self.reserved.start) as usize) };
        }
    }
}

fn unmappable(length: u64, cause: rustix::io::Errno) -> Error {
    Error::system(&format!("map {} of memory", ByteSize(length)), cause)
}
