//! Memory that the devices have registered.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use kvferry_memory::{INTERLEAVE_BYTES, RemoteAccess, gpu_at, interleaved_node};
use kvferry_shard::warn_throttled;
use kvferry_wire::{Error, ErrorKind, Grants, Range, RemoteMr, Result};
use parking_lot::{Mutex, RwLock};

use crate::nic::Nic;
use crate::ports::Ports;
use crate::ranges::{Finder, Walk, containing};
use crate::registration::{Registered, Registration, register_gpu, register_host, register_with};
use crate::topology::{OUT_OF_REACH, POOL_STEP, Place};

/// A region, or as much of one as the devices take at once, registered with the ports that will use it.
pub(crate) struct MemoryRegion {
    pub(crate) mr: RemoteMr,
    pub(crate) local_keys: Vec<u32>,
    /// The start of the range that the caller registered, of which this may be one part.
    base: u64,
    access: RemoteAccess,
    /// Whether the devices may write to it, as a READ by this end does.
    takes_reads: bool,
    /// Whether a peer may have kept its keys.
    is_granted: AtomicBool,
    interleave: Option<Interleave>,
    registered: Registered,
}

/// Where the pages of a node's pool are.
#[derive(Clone)]
struct Interleave {
    /// The start of the pool.
    origin: u64,
    /// For each NUMA node in turn, the distance of each port.
    distances: Vec<Vec<u8>>,
}

impl Borrow<RemoteMr> for MemoryRegion {
    fn borrow(&self) -> &RemoteMr {
        &self.mr
    }
}

/// What a transfer does to local memory.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub(crate) is_written: bool,
    pub(crate) by_peer: bool,
}

impl MemoryRegion {
    pub(crate) fn new(ports: &Ports, range: Range, access: RemoteAccess) -> Result<Self> {
        let gpu = gpu_at(range.address);
        let (registered, distances) = match &gpu {
            Some(gpu) => register_gpu(ports, range, access, gpu)?,
            None => {
                let (registered, place) =
                    (register_host(ports, range, access)?, Place::of_page(range.address));
                (registered, ports.all.iter().map(|port| place.host_distance(&port.place)).collect())
            }
        };
        let (local_keys, keys) = keys_of(&registered);
        Ok(Self {
            mr: RemoteMr {
                address: range.address,
                length: range.length,
                writable: access == RemoteAccess::ReadWrite,
                gpu: gpu.map_or(0, |gpu| gpu_number(gpu.bus_id)),
                keys,
                distances,
            },
            local_keys,
            base: range.address,
            access,
            takes_reads: registered.iter().flatten().all(|port| port.is_writable),
            is_granted: AtomicBool::new(false),
            interleave: None,
            registered,
        })
    }

    /// Notes that it is a part of a pool that starts at `origin`, and is interleaved over the ports' NUMA nodes.
    pub(crate) fn in_pool(self, ports: &Ports, origin: u64) -> Self {
        let from = |node: u32| {
            let is_far = ports.all.iter().map(|port| port.place.numa.is_some_and(|other| other != node));
            Vec::from_iter(is_far.map(|is_far| POOL_STEP * u8::from(is_far)))
        };
        let distances = Vec::from_iter(ports.numa_nodes.iter().map(|node| from(node.number)));
        Self { interleave: (distances.len() > 1).then_some(Interleave { origin, distances }), ..self }
    }

    pub(crate) fn is_interleaved(&self) -> bool {
        self.interleave.is_some()
    }

    /// Returns how many bytes from this address on are on its NUMA node, if the region is interleaved.
    pub(crate) fn room_on_node(&self, address: u64) -> u64 {
        self.interleave
            .as_ref()
            .map_or(u64::MAX, |it| INTERLEAVE_BYTES - (address - it.origin) % INTERLEAVE_BYTES)
    }

    /// Returns each port's distance from the byte at this address.
    pub(crate) fn distances_at(&self, address: u64) -> &[u8] {
        match &self.interleave {
            Some(Interleave { origin, distances }) => {
                &distances[interleaved_node(address - origin, distances.len())]
            }
            None => &self.mr.distances,
        }
    }

    /// Returns a copy in which one port has new keys.
    fn with_keys(&self, port: usize, registration: Registration) -> Self {
        let mut registered = self.registered.clone();
        registered[port] = Some(registration);
        let (local_keys, keys) = keys_of(&registered);
        Self {
            mr: RemoteMr { keys, ..self.mr.clone() },
            local_keys,
            is_granted: AtomicBool::new(self.is_granted.load(Relaxed)),
            interleave: self.interleave.clone(),
            registered,
            ..*self
        }
    }

    fn suits(&self, purpose: Use) -> bool {
        match (purpose.by_peer, purpose.is_written) {
            (true, true) => self.access == RemoteAccess::ReadWrite,
            (true, false) => self.access >= RemoteAccess::Read,
            (false, is_written) => self.takes_reads || !is_written,
        }
    }
}

/// Returns each port's local and remote key.
fn keys_of(registered: &Registered) -> (Vec<u32>, Vec<u32>) {
    registered.iter().map(|port| port.as_ref().map_or((0, 0), |it| (it.keys.local, it.keys.remote))).unzip()
}

/// The bus IDs of the GPUs whose memory this process has registered. A GPU's number is its place here, from 1.
static GPUS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn gpu_number(bus_id: String) -> u8 {
    let mut known = GPUS.lock();
    if !known.contains(&bus_id) {
        known.push(bus_id.clone());
    }
    known.iter().position(|other| *other == bus_id).map_or(0, |index| index as u8 + 1)
}

pub(crate) fn gpu_bus_id(number: u8) -> Option<String> {
    GPUS.lock().get(usize::from(number.checked_sub(1)?)).cloned()
}

#[derive(Default)]
struct Table {
    regions: BTreeMap<u64, Arc<MemoryRegion>>,
    /// It grows whenever keys that a peer may have are withdrawn.
    generation: u64,
    is_closed: bool,
}

/// The tables of all endpoints on some ports. vLLM registers its cache with the engine, and then uses it with the store.
#[derive(Default)]
pub(crate) struct SharedTables(RwLock<Vec<Weak<RwLock<Table>>>>);

impl SharedTables {
    /// Registers all that a port should have with its device, which has been opened again. A peer learns of the new
    /// generation from its next rail, and so before it can use that port.
    pub(crate) fn register_again(&self, ports: &Ports, port: usize, nic: &dyn Nic) -> Result<()> {
        let tables = Vec::from_iter(self.0.read().iter().filter_map(Weak::upgrade));
        for table in tables {
            let mut regions = Vec::from_iter(table.read().regions.values().cloned());
            regions.retain(|region| region.mr.distances[port] != OUT_OF_REACH);
            let renewed = regions.iter().map(|region| register_with(ports, nic, &region.mr, region.access));
            let renewed = renewed.collect::<Result<Vec<_>>>()?;
            let mut table = table.write();
            for (region, registration) in regions.iter().zip(renewed) {
                // It may have been unregistered meanwhile.
                if let Some(entry) = table.regions.get_mut(&region.mr.address) {
                    *entry = Arc::new(region.with_keys(port, registration));
                }
            }
            table.generation += 1;
        }
        Ok(())
    }
}

/// The memory that one endpoint has registered.
pub(crate) struct RegionTable {
    ports: Arc<Ports>,
    table: Arc<RwLock<Table>>,
}

impl RegionTable {
    pub(crate) fn new(ports: &Arc<Ports>) -> Self {
        let (table, mut others) = (Arc::default(), ports.tables.0.write());
        others.retain(|other| other.strong_count() > 0);
        others.push(Arc::downgrade(&table));
        Self { ports: ports.clone(), table }
    }

    /// `pool_origin` is the start of the interleaved pool that the ranges are in, if any.
    pub(crate) fn add(&self, ranges: &[(Range, RemoteAccess)], pool_origin: Option<u64>) -> Result<()> {
        let (mut regions, _registering) = (Vec::new(), self.ports.registering.read());
        for &(range, access) in ranges {
            let mut walk = Walk::new([range].into_iter());
            let parts = std::iter::from_fn(|| walk.step(self.ports.largest_region));
            let register = |part| {
                let region =
                    MemoryRegion { base: range.address, ..MemoryRegion::new(&self.ports, part, access)? };
                Ok(match pool_origin {
                    Some(origin) => region.in_pool(&self.ports, origin),
                    None => region,
                })
            };
            match parts.map(register).collect::<Result<Vec<_>>>() {
                Ok(parts) => regions.extend(parts),
                Err(error) if gpu_at(range.address).is_some() => {
                    let remedy = "GPUDirect needs NVIDIA's open kernel modules or nvidia-peermem";
                    warn_throttled!("GPU memory is staged through the host, as {error}. {remedy}");
                }
                Err(error) => return Err(error),
            }
        }
        let mut table = self.table.write();
        if table.is_closed {
            return Err(Error::new(ErrorKind::Closed, "closed"));
        }
        table.regions.extend(regions.into_iter().map(|region| (region.mr.address, Arc::new(region))));
        Ok(())
    }

    /// Returns the removed regions, and a new generation if a peer may have their keys.
    pub(crate) fn remove(&self, addresses: &[u64]) -> (Vec<Arc<MemoryRegion>>, Option<u64>) {
        let (mut table, mut removed) = (self.table.write(), Vec::new());
        for &base in addresses {
            while let Some((&start, _)) =
                table.regions.range(base..).next().filter(|(_, region)| region.base == base)
            {
                removed.extend(table.regions.remove(&start));
            }
        }
        let is_known = removed.iter().any(|region| region.is_granted.load(Relaxed));
        table.generation += u64::from(is_known);
        (removed, is_known.then_some(table.generation))
    }

    pub(crate) fn generation(&self) -> u64 {
        self.table.read().generation
    }

    /// Returns the keys to the ranges, if all of them are open to peers.
    pub(crate) fn grant(&self, ranges: &[Range]) -> Grants {
        let table = self.table.read();
        let open = |address| {
            containing(&table.regions, address).filter(|region| region.access > RemoteAccess::None).cloned()
        };
        let regions = Finder::new(open).cover(ranges.iter().copied()).unwrap_or_default();
        regions.iter().for_each(|region| region.is_granted.store(true, Relaxed));
        Grants {
            generation: table.generation,
            windows: regions.iter().map(|region| region.mr.clone()).collect(),
        }
    }

    pub(crate) fn find(&self, address: u64, purpose: Use) -> Option<Arc<MemoryRegion>> {
        let in_table = |table: &RwLock<Table>| {
            containing(&table.read().regions, address).filter(|region| region.suits(purpose)).cloned()
        };
        in_table(&self.table)
            .or_else(|| self.ports.tables.0.read().iter().find_map(|table| in_table(&*table.upgrade()?)))
    }

    pub(crate) fn close(&self) {
        let closed = Table { is_closed: true, ..Table::default() };
        let old = std::mem::replace(&mut *self.table.write(), closed);
        drop(old);
    }
}
