//! A device, its ports and its registered memory.

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, mem, ptr};

use kvferry_memory::RemoteAccess;
use kvferry_wire::{RailEnd, Range};
use parking_lot::RwLock;

use super::context::DeviceContext;
use super::queue::EventChannel;
use super::sys::*;
use super::{Handle, Library, check, events, library};
use crate::nic::{Channel, Keys, Nic, Registering};
use crate::survey::{self, PortFacts};

const SYSFS: &str = "/sys/class/infiniband";
const LINK_LAYER_ETHERNET: u8 = 2;
/// More READs at once gain nothing, and take the device's resources.
const MOST_READS: i32 = 16;

pub(super) struct Device {
    /// `None` once the device is gone.
    context: RwLock<Option<Arc<DeviceContext>>>,
    name: String,
    port_count: u8,
    largest_region: u64,
    reads: u8,
}

/// Opens every device that can be. The error says why there is none.
pub(crate) fn open_all() -> Result<Vec<Arc<dyn Nic>>, String> {
    open_named(|_| true)
}

fn open_named(is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Arc<dyn Nic>>, String> {
    let (library, mut count) = (library()?, 0);
    // SAFETY: it only writes the count.
    let Ok(list) = Handle::new(unsafe { (library.ibv_get_device_list)(&mut count) }) else {
        return Err("the kernel has no RDMA support loaded".to_owned());
    };
    let (mut devices, mut refusal) = (Vec::new(), None);
    for index in 0..count as usize {
        // SAFETY: the list has that many devices, and each has a name.
        let (device, name) = unsafe {
            let device = *list.raw().add(index);
            (device, CStr::from_ptr((library.ibv_get_device_name)(device)).to_string_lossy().into_owned())
        };
        if !is_wanted(&name) {
            continue;
        }
        // SAFETY: the list is not yet freed.
        match unsafe { Device::open(library, device, name.clone()) } {
            Ok(device) => devices.push(Arc::new(device)),
            Err(cause) => refusal = Some(format!("{name} cannot be opened: {cause}")),
        }
    }
    // SAFETY: devices that were opened outlive their list.
    unsafe { (library.ibv_free_device_list)(list.raw()) };
    devices.sort_by_cached_key(|device| (device.name().len(), device.name().to_owned()));
    if devices.is_empty() {
        let cause = refusal.unwrap_or_else(|| "no RDMA device was found".to_owned());
        return Err(format!("{cause}; a container needs /dev/infiniband and the device's provider library"));
    }
    events::watch(&devices);
    Ok(devices.into_iter().map(|device| device as _).collect())
}

impl Device {
    /// # Safety
    /// `device` must be from a list that has not been freed.
    unsafe fn open(library: &'static Library, device: *mut ibv_device, name: String) -> io::Result<Self> {
        // SAFETY: the caller's promise, and all zeros is a valid set of attributes.
        let (context, attributes) = unsafe {
            let (context, mut attributes) =
                (DeviceContext::open(library, device)?, Roomy::<ibv_device_attr>::zeroed());
            check((library.ibv_query_device)(context.context.raw(), &mut attributes.0))?;
            (context, attributes.0)
        };
        Ok(Self {
            context: RwLock::new(Some(Arc::new(context))),
            name,
            port_count: attributes.phys_port_cnt,
            largest_region: attributes.max_mr_size,
            reads: attributes.max_qp_rd_atom.min(attributes.max_qp_init_rd_atom).clamp(1, MOST_READS) as u8,
        })
    }

    pub(super) fn context(&self) -> io::Result<Arc<DeviceContext>> {
        self.context.read().clone().ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))
    }

    /// Fails its queues, and closes it when they have been destroyed.
    pub(super) fn release(&self) {
        let context = self.context.write().take();
        context.inspect(|context| context.is_gone.store(true, Relaxed));
    }

    fn port(&self, number: u8) -> Option<ibv_port_attr> {
        let open = self.context().ok()?;
        // SAFETY: all zeros is a valid set of attributes, and the call only writes those.
        unsafe {
            let mut attributes = Roomy::<ibv_port_attr>::zeroed();
            check((open.library.ibv_query_port)(open.context.raw(), number, &mut attributes.0)).ok()?;
            Some(attributes.0)
        }
    }
}

/// Leaves room for the fields that later versions of the library add.
#[repr(C)]
struct Roomy<T>(T, [u8; 64]);

impl<T> Roomy<T> {
    /// # Safety
    /// All zeros must be a valid `T`.
    unsafe fn zeroed() -> Self {
        // SAFETY: the caller says so.
        unsafe { mem::zeroed() }
    }
}

impl Nic for Device {
    fn name(&self) -> &str {
        &self.name
    }

    fn location(&self) -> Option<PathBuf> {
        Path::new(SYSFS).join(&self.name).join("device").canonicalize().ok()
    }

    fn port_count(&self) -> u8 {
        self.port_count
    }

    fn largest_region(&self) -> u64 {
        self.largest_region
    }

    fn largest_message(&self) -> u64 {
        let sizes = (1..=self.port_count).filter_map(|number| self.port(number)).map(|port| port.max_msg_sz);
        sizes.filter(|size| *size > 0).min().unwrap_or(u32::MAX).into()
    }

    fn survey(&self, number: u8) -> Vec<RailEnd> {
        let is_active = |port: &ibv_port_attr| port.state == ibv_port_state::IBV_PORT_ACTIVE;
        let Some(port) = self.port(number).filter(is_active) else { return Vec::new() };
        let facts = PortFacts {
            is_ethernet: port.link_layer == LINK_LAYER_ETHERNET,
            lid: port.lid,
            mtu: 128 << port.active_mtu.clamp(1, 5),
            reads: self.reads,
        };
        let folder = Path::new(SYSFS).join(&self.name).join("ports").join(number.to_string());
        survey::ends(&folder, &facts, &survey::subnets())
    }

    fn register(&self, request: &Registering<'_>) -> io::Result<Keys> {
        use ibv_access_flags as flag;
        let bit = |bit: flag, wanted: bool| if wanted { bit.0 } else { 0 };
        let access = bit(flag::IBV_ACCESS_LOCAL_WRITE, request.writable)
            | bit(flag::IBV_ACCESS_REMOTE_READ, request.access >= RemoteAccess::Read)
            | bit(flag::IBV_ACCESS_REMOTE_WRITE, request.access == RemoteAccess::ReadWrite);
        // A device that lacks it ignores it. Every write ends with a READ, which restores the order.
        let relaxed = access | flag::IBV_ACCESS_RELAXED_ORDERING.0;
        let open = self.context()?;
        let (Range { address, length }, library, domain) = (request.range, open.library, open.domain.raw());
        let (start, length) = (ptr::with_exposed_provenance_mut(address as usize), length as usize);
        // SAFETY: the kernel checks the range, and registering changes none of its bytes.
        let made = unsafe {
            match (request.dma_buf, library.ibv_reg_dmabuf_mr, library.ibv_reg_mr_iova2) {
                (Some(buffer), Some(register), _) => {
                    register(domain, buffer.offset, length, address, buffer.fd.as_raw_fd(), relaxed as i32)
                }
                (Some(_), None, _) => return Err(io::ErrorKind::Unsupported.into()),
                (None, _, Some(register)) => register(domain, start, length, address, relaxed),
                (None, _, None) => (library.ibv_reg_mr)(domain, start, length, access as i32),
            }
        };
        let region = Handle::new(made)?;
        // SAFETY: the region has just been registered.
        let (local, remote) = unsafe { ((*region.raw()).lkey, (*region.raw()).rkey) };
        Ok(Keys { local, remote, registration: Box::new(open.keep(region)) })
    }

    fn channel(self: Arc<Self>) -> io::Result<Arc<dyn Channel>> {
        Ok(Arc::new(EventChannel::new(self.context()?)?))
    }

    fn is_gone(&self) -> bool {
        self.context.read().is_none()
    }

    fn reopen(&self) -> io::Result<Arc<dyn Nic>> {
        Ok(open_named(|name| name == self.name).map_err(io::Error::other)?.swap_remove(0))
    }
}
