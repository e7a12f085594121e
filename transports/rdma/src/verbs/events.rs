//! A thread that reads the devices' asynchronous events, and logs those that an operator must know of.

use std::ffi::{c_int, c_uint};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use kvferry_shard::{spawn_thread, warn_throttled};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::context::DeviceContext;
use super::device::Device;
use crate::nic::Nic;

const IBV_EVENT_DEVICE_FATAL: c_uint = 8;
const IBV_EVENT_PORT_ACTIVE: c_uint = 9;
const IBV_EVENT_PORT_ERR: c_uint = 10;
const REMOVAL_CHECK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// `struct ibv_async_event`, whose first field is a union of a port's number and of pointers.
#[repr(C)]
pub(super) struct AsyncEvent {
    element: Element,
    kind: c_uint,
}

#[repr(C)]
union Element {
    port: c_int,
    pointer: usize,
}

/// Starts the thread, which ends with the last of the devices. Without it, the log lacks those lines and a reset goes unnoticed.
pub(super) fn watch(devices: &[Arc<Device>]) {
    let mut devices =
        Vec::from_iter(devices.iter().filter_map(|it| Some((Arc::downgrade(it), it.context().ok()?))));
    let _ = spawn_thread("kvferry-rdma", move || {
        while !devices.is_empty() {
            let mut waits = Vec::from_iter(devices.iter().map(|(_, open)| {
                // SAFETY: the context is open.
                let descriptor = unsafe { BorrowedFd::borrow_raw((*open.context.raw()).async_fd) };
                PollFd::from_borrowed_fd(descriptor, PollFlags::IN)
            }));
            if poll(&mut waits, Some(&REMOVAL_CHECK)).is_err_and(|cause| cause != Errno::INTR) {
                return;
            }
            let mut is_ready = waits.iter().map(|wait| !wait.revents().is_empty());
            devices.retain(|(device, open)| {
                let has_event = is_ready.next() == Some(true);
                let Some(device) = device.upgrade() else { return false };
                let has_failed = has_event && !report_event(device.name(), open);
                let is_gone = has_failed || open.is_being_removed();
                if is_gone {
                    tracing::warn!(
                        "RDMA device {} failed or was reset or removed; see the kernel's log",
                        device.name()
                    );
                    device.release();
                }
                !is_gone
            });
        }
    });
}

/// Reads one event. Returns false if the device will have no more.
fn report_event(name: &str, open: &DeviceContext) -> bool {
    let mut event = AsyncEvent { element: Element { pointer: 0 }, kind: 0 };
    // SAFETY: the context is open, and each event is acknowledged once. All of the union is initialised.
    let port = unsafe {
        if (open.library.ibv_get_async_event)(open.context.raw(), &mut event) != 0 {
            return false;
        }
        (open.library.ibv_ack_async_event)(&mut event);
        event.element.port
    };
    match event.kind {
        IBV_EVENT_PORT_ERR => {
            warn_throttled!("RDMA port {name}:{port} is down; check its cable and its switch")
        }
        IBV_EVENT_PORT_ACTIVE => tracing::info!("RDMA port {name}:{port} is up"),
        kind => tracing::debug!("RDMA device {name} reports the event {kind}"),
    }
    event.kind != IBV_EVENT_DEVICE_FATAL
}
