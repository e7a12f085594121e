//! An open device, with its protection domain and its memory regions.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use kvferry_shard::{CloseOnFork, Process};
use parking_lot::Mutex;
use slab::Slab;

use super::sys::*;
use super::{Handle, Library};

/// It is closed when the device is gone and its last queue has been destroyed. Memory does not keep it open, because
/// some drivers finish a removal only when every process has closed the device.
pub(super) struct DeviceContext {
    pub(super) library: &'static Library,
    pub(super) context: Handle<ibv_context>,
    pub(super) domain: Handle<ibv_pd>,
    /// In a forked child, destroying an object would destroy the parent's.
    pub(super) process: Process,
    pub(super) is_gone: AtomicBool,
    regions: Mutex<Slab<Handle<ibv_mr>>>,
    /// The character device's entry in sysfs, if this process can see that.
    entry: Option<PathBuf>,
    /// Counts completion queues, from a random start so that the processes of a host differ.
    vector_turn: AtomicU32,
    /// A child's copies would keep a dead parent's queues answering.
    descriptors: Option<[CloseOnFork<RawFd>; 2]>,
}

impl DeviceContext {
    /// # Safety
    /// `device` must be from a list that has not been freed.
    pub(super) unsafe fn open(library: &'static Library, device: *mut ibv_device) -> io::Result<Self> {
        // SAFETY: each handle is checked before its use.
        unsafe {
            let context = Handle::new((library.ibv_open_device)(device))?;
            let domain = Handle::new((library.ibv_alloc_pd)(context.raw()))
                .inspect_err(|_| _ = (library.ibv_close_device)(context.raw()))?;
            let descriptors = [(*context.raw()).cmd_fd, (*context.raw()).async_fd];
            Ok(Self {
                library,
                context,
                domain,
                process: Process::current(),
                is_gone: AtomicBool::new(false),
                regions: Mutex::default(),
                entry: sysfs_entry(BorrowedFd::borrow_raw(descriptors[0])),
                vector_turn: AtomicU32::new(fastrand::u32(..)),
                descriptors: Some(descriptors.map(CloseOnFork::new)),
            })
        }
    }

    /// Returns the completion vectors in turn, because each one interrupts one core.
    pub(super) fn next_vector(&self) -> i32 {
        // SAFETY: the context is open.
        let count = unsafe { (*self.context.raw()).num_comp_vectors }.max(1);
        (self.vector_turn.fetch_add(1, Relaxed) % count as u32) as i32
    }

    /// Whether the kernel has begun to remove the device. A driver that waits for its users sends them no event.
    pub(super) fn is_being_removed(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| matches!(entry.try_exists(), Ok(false)))
    }

    /// Takes a region of its domain. Dropping the result deregisters that.
    pub(super) fn keep(self: &Arc<Self>, region: Handle<ibv_mr>) -> Registered {
        Registered { context: Arc::downgrade(self), key: self.regions.lock().insert(region) }
    }
}

fn sysfs_entry(device: BorrowedFd<'_>) -> Option<PathBuf> {
    let number = rustix::fs::fstat(device).ok()?.st_rdev;
    let entry = format!("/sys/dev/char/{}:{}", rustix::fs::major(number), rustix::fs::minor(number));
    Some(PathBuf::from(entry)).filter(|entry| entry.exists())
}

impl Drop for DeviceContext {
    fn drop(&mut self) {
        self.descriptors.take();
        if self.process.is_current() {
            // SAFETY: this is the last use of each, and every queue and channel held on to the context.
            unsafe {
                self.regions
                    .get_mut()
                    .drain()
                    .for_each(|region| _ = (self.library.ibv_dereg_mr)(region.raw()));
                (self.library.ibv_dealloc_pd)(self.domain.raw());
                (self.library.ibv_close_device)(self.context.raw());
            }
        }
    }
}

pub(super) struct Registered {
    context: Weak<DeviceContext>,
    key: usize,
}

impl Drop for Registered {
    fn drop(&mut self) {
        if let Some(context) = self.context.upgrade().filter(|context| context.process.is_current()) {
            let region = context.regions.lock().remove(self.key);
            // SAFETY: this is its last use.
            unsafe { (context.library.ibv_dereg_mr)(region.raw()) };
        }
    }
}
