//! A thread that reads the devices' asynchronous events, and logs those that an operator must know of.

use std::ffi::{c_int, c_uint};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kvferry_shard::{spawn_thread, warn_throttled};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::device::Device;
use crate::nic::Nic;

const IBV_EVENT_DEVICE_FATAL: c_uint = 8;
const IBV_EVENT_PORT_ACTIVE: c_uint = 9;
const IBV_EVENT_PORT_ERR: c_uint = 10;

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

/// Starts the thread. Without it, the log lacks those lines and a reset goes unnoticed.
pub(super) fn watch(devices: &[Arc<Device>]) {
    let mut devices = devices.to_vec();
    let _ = spawn_thread("kvferry-rdma", move || {
        while !devices.is_empty() {
            let mut waits = Vec::from_iter(devices.iter().map(|device| {
                // SAFETY: a device stays open.
                let descriptor = unsafe { BorrowedFd::borrow_raw((*device.context.raw()).async_fd) };
                PollFd::from_borrowed_fd(descriptor, PollFlags::IN)
            }));
            if poll(&mut waits, None).is_err_and(|cause| cause != Errno::INTR) {
                return;
            }
            let mut is_ready = waits.iter().map(|wait| !wait.revents().is_empty());
            devices.retain(|device| is_ready.next() != Some(true) || report_event(device));
        }
    });
}

/// Reads one event. Returns false if the device will have no more.
fn report_event(device: &Device) -> bool {
    let (name, mut event) = (device.name(), AsyncEvent { element: Element { pointer: 0 }, kind: 0 });
    // SAFETY: the context is open, and each event is acknowledged once. All of the union is initialised.
    let port = unsafe {
        if (device.library.ibv_get_async_event)(device.context.raw(), &mut event) != 0 {
            return false;
        }
        (device.library.ibv_ack_async_event)(&mut event);
        event.element.port
    };
    match event.kind {
        IBV_EVENT_PORT_ERR => {
            warn_throttled!("RDMA port {name}:{port} is down; check its cable and its switch")
        }
        IBV_EVENT_PORT_ACTIVE => tracing::info!("RDMA port {name}:{port} is up"),
        IBV_EVENT_DEVICE_FATAL => {
            tracing::warn!("RDMA device {name} failed or was reset or removed; see the kernel's log");
            device.is_gone.store(true, Relaxed);
        }
        kind => tracing::debug!("RDMA device {name} reports the event {kind}"),
    }
    event.kind != IBV_EVENT_DEVICE_FATAL
}
