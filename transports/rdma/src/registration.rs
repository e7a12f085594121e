//! Registering one range with the ports, and saying why that failed.

use std::io;
use std::sync::Arc;

use kvferry_memory::{ByteSize, DmaBuf, Gpu, RemoteAccess, export_dma_buf, gpu_ordinal_at};
use kvferry_shard::warn_throttled;
use kvferry_wire::limits::MIB;
use kvferry_wire::{Error, ErrorKind, Range, RemoteMr, Result};
use rustix::process::{Resource, getrlimit};

use crate::nic::{Keys, Nic, Registering};
use crate::port::Port;
use crate::ports::Ports;
use crate::topology::{OUT_OF_REACH, gpu_reach};

/// Regions of this size take long enough to register that each device gets a thread.
const PARALLEL_BYTES: u64 = 32 * MIB;

/// One port's keys to some memory.
#[derive(Clone)]
pub(crate) struct Registration {
    pub(crate) keys: Arc<Keys>,
    /// Whether the keys let this end write. Read-only memory is registered without that.
    pub(crate) is_writable: bool,
}

/// For each port, its keys if it has the memory.
pub(crate) type Registered = Vec<Option<Registration>>;

/// Registers host memory with every port, or with none. A device that is gone gets it when it is back.
pub(crate) fn register_host(ports: &Ports, range: Range, access: RemoteAccess) -> Result<Registered> {
    let wanted = Registering { range, access, writable: true, dma_buf: None };
    let on = |port: &Port| match &*port.context().nic {
        nic if nic.is_gone() => Ok(None),
        nic => register(nic, wanted).map(Some).map_err(|cause| refusal(nic, range, &cause)),
    };
    if range.length < PARALLEL_BYTES {
        return ports.all.iter().map(on).collect();
    }
    std::thread::scope(|scope| {
        let start = |port| (port, std::thread::Builder::new().spawn_scoped(scope, move || on(port)));
        let threads = Vec::from_iter(ports.all.iter().map(start));
        let outcomes = threads.into_iter().map(|(port, thread)| match thread {
            Ok(thread) => thread.join().expect("registering does not panic"),
            Err(_) => on(port),
        });
        // Every thread is joined before an error returns, so that a refusal leaves nothing registered.
        Vec::from_iter(outcomes).into_iter().collect()
    })
}

/// Registers GPU memory with the ports near its GPU, since each registration takes long and needs large tables. Further
/// ports are asked only if all of those refuse. Also returns each port's distance.
pub(crate) fn register_gpu(
    ports: &Ports,
    range: Range,
    access: RemoteAccess,
    gpu: &Gpu,
) -> Result<(Registered, Vec<u8>)> {
    let dma_buf = export_dma_buf(range);
    let distances = ports.gpu_distances(&gpu.bus_id, gpu_ordinal_at(range.address));
    let mut registered = Registered::from_iter(ports.all.iter().map(|_| None));
    let (mut untried, mut refusals) = (distances.clone(), Vec::new());
    while registered.iter().all(Option::is_none) && untried.iter().any(|it| *it != OUT_OF_REACH) {
        let reach = gpu_reach(&untried);
        for (index, distance) in untried.iter_mut().enumerate().filter(|(_, distance)| **distance <= reach) {
            *distance = OUT_OF_REACH;
            let wanted = Registering { range, access, writable: true, dma_buf: None };
            match register_either_way(
                &*ports.all[index].context().nic,
                wanted,
                &dma_buf,
                ports.settings.peermem_first,
            ) {
                Ok(keys) => registered[index] = Some(keys),
                Err(causes) => refusals.push((distances[index], causes)),
            }
        }
    }
    let in_use = |(keys, distance): (&Option<_>, u8)| if keys.is_some() { distance } else { OUT_OF_REACH };
    let distances = Vec::from_iter(registered.iter().zip(distances).map(in_use));
    let nearest = distances.iter().copied().min().unwrap_or(OUT_OF_REACH);
    match refusals.into_iter().min() {
        Some((_, causes)) if nearest == OUT_OF_REACH => return Err(Error::new(ErrorKind::System, causes)),
        None if nearest == OUT_OF_REACH => {
            return Err(Error::invalid(format!(
                "MC_CUSTOM_TOPO_JSON gives GPU {} no active port",
                gpu.bus_id
            )));
        }
        Some((distance, causes)) if distance < nearest => {
            warn_throttled!("GPU {} uses an RDMA port that is not its nearest, as {causes}", gpu.bus_id)
        }
        _ => {}
    }
    ports.gpu_port.get_or_init(|| distances.iter().position(|it| *it == nearest).unwrap_or(0));
    Ok((registered, distances))
}

/// Registers memory with a device that has been opened again.
pub(crate) fn register_with(
    ports: &Ports,
    nic: &dyn Nic,
    mr: &RemoteMr,
    access: RemoteAccess,
) -> Result<Registration> {
    let range = Range { address: mr.address, length: mr.length };
    let wanted = Registering { range, access, writable: true, dma_buf: None };
    match mr.gpu {
        0 => register(nic, wanted).map_err(|cause| refusal(nic, range, &cause)),
        _ => register_either_way(nic, wanted, &export_dma_buf(range), ports.settings.peermem_first)
            .map_err(|causes| Error::new(ErrorKind::System, causes)),
    }
}

/// Tries DMA-BUF, and the address, which the module nvidia-peermem takes. The error has the cause for each.
fn register_either_way(
    nic: &dyn Nic,
    wanted: Registering<'_>,
    dma_buf: &Result<DmaBuf>,
    peermem_first: bool,
) -> Result<Registration, String> {
    // It always asks for write access. Linux 6.1 grants a read-only registration even of the inaccessible
    // host pages that reserve a GPU's addresses, and the NIC would then send their zeros.
    let register = |wanted: Registering<'_>| {
        nic.register(&wanted).map(|keys| Registration { keys: Arc::new(keys), is_writable: true })
    };
    let by_dma_buf = || match dma_buf {
        Ok(buffer) => register(Registering { dma_buf: Some(buffer), ..wanted })
            .map_err(|cause| format!("by DMA-BUF ({cause})")),
        Err(error) => Err(format!("by DMA-BUF ({error})")),
    };
    let by_address = || register(wanted).map_err(|cause| format!("by nvidia-peermem ({cause})"));
    let ways: [&dyn Fn() -> _; 2] =
        if peermem_first { [&by_address, &by_dma_buf] } else { [&by_dma_buf, &by_address] };
    ways[0]().or_else(|first| {
        let (name, size) = (nic.name(), ByteSize(wanted.range.length));
        ways[1]().map_err(|second| format!("{name} cannot register {size} {first} or {second}"))
    })
}

/// Registers host memory, without write access if it is read-only.
fn register(nic: &dyn Nic, wanted: Registering<'_>) -> io::Result<Registration> {
    let (keys, is_writable) = match nic.register(&wanted) {
        Err(cause)
            if cause.raw_os_error() == Some(libc::EFAULT) && wanted.access != RemoteAccess::ReadWrite =>
        {
            (nic.register(&Registering { writable: false, ..wanted })?, false)
        }
        outcome => (outcome?, true),
    };
    Ok(Registration { keys: Arc::new(keys), is_writable })
}

fn refusal(nic: &dyn Nic, Range { address, length }: Range, cause: &io::Error) -> Error {
    let failure = format!("{} cannot register {} at {address:#x}: {cause}", nic.name(), ByteSize(length));
    match cause.raw_os_error() {
        Some(libc::EFAULT) => {
            Error::invalid(format!("{failure}; it is not mapped, or is read-only or a file's"))
        }
        _ => Error::new(
            ErrorKind::System,
            format!("{failure}; {}, or set KVFERRY_TRANSPORT=tcp", lock_limit()),
        ),
    }
}

pub(crate) fn lock_limit() -> String {
    match getrlimit(Resource::Memlock).current {
        Some(bytes) => {
            format!(
                "the limit on locked memory is {}, and each port counts; raise `ulimit -l`",
                ByteSize(bytes)
            )
        }
        None => "locked memory has no limit, so the device's own limits or the host's memory have run out"
            .to_owned(),
    }
}
