//! Anonymous memory that costs nothing until it is used.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use kvferry_shard::{Piece, Process};
use kvferry_wire::{Error, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::ByteSize;

/// Zeroed memory on huge pages where the system allows them. A forked child does not inherit it.
pub struct Mapping {
    address: u64,
    length: u64,
    process: Process,
}

impl Mapping {
    pub fn new(length: u64) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length as usize, access, flags) }
            .map_err(|cause| Error::system(&format!("map {} of memory", ByteSize(length)), cause))?;
        let mapping = Self { address: start.expose_provenance() as u64, length, process: Process::current() };
        mapping.advise(0..length, Advice::LinuxHugepage);
        mapping.advise(0..length, Advice::LinuxDontFork);
        Ok(mapping)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        assert!(self.process.is_current(), "the mapping belongs to the parent process");
        // SAFETY: the bytes are mapped and initialised, and every piece borrows from `self`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(0).cast(), self.length as usize) }
    }

    pub(crate) fn piece<Access>(&self, offset: u64, length: u64) -> Piece<'_, Access> {
        assert!(offset.checked_add(length).is_some_and(|end| end <= self.length));
        // SAFETY: the range is mapped while `self` is borrowed, and a slice of it would need `&mut self`.
        unsafe { Piece::from_raw(self.address + offset, length) }
    }

    /// Backs a page-aligned range with real memory, so that writing it takes no page faults.
    pub(crate) fn commit(&self, range: Range<u64>) {
        self.advise(range, Advice::LinuxPopulateWrite);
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
            // SAFETY: the mapping is ours, and nothing borrows from it any more.
            let _ = unsafe { munmap(self.pointer(0), self.length as usize) };
        }
    }
}
