//! The ports that an endpoint uses.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry_memory::{Mapping, NumaNode, Ordinal};
use kvferry_shard::{now, warn_throttled};
use kvferry_wire::{Error, ErrorKind, RailEnd, Result, limits};
use parking_lot::{Mutex, RwLock};

use crate::exclusions::Exclusions;
use crate::nic::Nic;
use crate::port::{Context, Port};
use crate::regions::SharedTables;
use crate::survey::describe;
use crate::topology::Place;
use crate::{Settings, port_config};

/// The size of the scratch page, which is one packet of the largest MTU.
pub(crate) const SCRATCH_BYTES: u32 = 4096;
/// A survey is reused for this long, because a whole cluster may ask at once and sysfs is slow.
const SURVEY_LIFE: Duration = Duration::from_secs(1);
/// A trial rides out no pause, so that it names a rail's failure well within its own timeout.
const TRIAL_TIMEOUT: Duration = Duration::from_millis(450);

/// The ports that were active at the start, and those that the user named. Their order never changes.
pub(crate) struct Ports {
    pub(crate) all: Vec<Port>,
    pub(crate) settings: Settings,
    pub(crate) largest_region: u64,
    pub(crate) largest_message: u64,
    /// The page that proofs, heartbeats and flushes read and write. Its contents mean nothing.
    pub(crate) scratch: Mapping,
    /// In a trial of one port, the index of that port among all of the host's.
    pub(crate) on_trial: Option<u8>,
    pub(crate) tables: SharedTables,
    /// The ports that have failed to reach a GPU of this process.
    pub(crate) exclusions: Arc<Exclusions>,
    /// The port nearest to the first GPU whose memory this process has registered.
    pub(crate) gpu_port: OnceLock<usize>,
    /// The NUMA nodes that have a port, and on which this process may run.
    pub(crate) numa_nodes: Vec<NumaNode>,
    /// Shared while memory is added to a table, so that a device that is opened again misses none of it.
    pub(crate) registering: RwLock<()>,
    surveyed: Mutex<Option<(Instant, Vec<RailEnd>)>>,
}

impl Ports {
    /// `NotFound` means that there is nothing to use, and `InvalidArgument` that a setting is wrong.
    pub(crate) fn choose(nics: &[Arc<dyn Nic>], settings: Settings) -> Result<Self> {
        let scratch = Mapping::new(SCRATCH_BYTES.into())?;
        let (mut all, mut refusals) = (Vec::new(), Vec::new());
        let current =
            |nic: &Arc<dyn Nic>| nic.is_gone().then(|| nic.reopen().ok()).flatten().unwrap_or(nic.clone());
        let nics = Vec::from_iter(nics.iter().map(current));
        for (nic, number) in wanted(&nics, &settings)?.into_iter().take(limits::RDMA_PORTS as usize) {
            Context::open(nic, number, settings.partition, &scratch).map_or_else(
                |why| refusals.push(why),
                |context| all.push(Port::new(context, number, &settings)),
            );
        }
        match refusals.first() {
            Some(why) if all.is_empty() => return Err(unusable(why.clone())),
            Some(_) => tracing::warn!("some RDMA ports are not used: {}", refusals.join("; ")),
            None => {}
        }
        let least = |limit: fn(&dyn Nic) -> u64| {
            all.iter().map(|port| limit(&*port.context().nic)).min().unwrap_or(0)
        };
        let numbers = BTreeSet::from_iter(all.iter().filter_map(|port| port.place.numa));
        let ports = Self {
            numa_nodes: numbers.into_iter().filter_map(|it| NumaNode::find(settings.sysfs(), it)).collect(),
            exclusions: Arc::default(),
            gpu_port: OnceLock::new(),
            registering: RwLock::default(),
            largest_region: least(|nic| nic.largest_region())
                .min(settings.largest_region.unwrap_or(u64::MAX)),
            largest_message: least(|nic| nic.largest_message()),
            all,
            settings,
            scratch,
            on_trial: None,
            tables: SharedTables::default(),
            surveyed: Mutex::default(),
        };
        ports.check_addresses().map(|()| ports)
    }

    pub(crate) fn only(&self, name: &str) -> Result<Self> {
        let named = self.all.iter().zip(0..).find(|(port, _)| port.name() == name);
        let (port, place) = named.ok_or_else(|| unusable(format!("it uses no RDMA port {name:?}")))?;
        let devices = vec![format!("{}:{}", port.device, port.number)];
        let settings = Settings {
            devices,
            strict: true,
            timeout: self.settings.timeout.or(Some(TRIAL_TIMEOUT)),
            ..self.settings.clone()
        };
        Ok(Self {
            on_trial: Some(place),
            ..Self::choose(std::slice::from_ref(&port.context().nic), settings)?
        })
    }

    /// Returns each port's distance from a GPU, by the topology file if that has the GPU, and else by sysfs.
    pub(crate) fn gpu_distances(&self, bus_id: &str, ordinal: Option<Ordinal>) -> Vec<u8> {
        let (place, given) = (Place::of_gpu(self.settings.sysfs(), bus_id), self.settings.topology.as_ref());
        let distance = |port: &Port| {
            let given = given.and_then(|file| file.gpu_distance(bus_id, ordinal, &port.device));
            given.unwrap_or_else(|| place.gpu_distance(&port.place))
        };
        self.all.iter().map(distance).collect()
    }

    fn check_addresses(&self) -> Result<()> {
        let ends = self.survey();
        if ends.is_empty() {
            return Err(unusable("no RDMA port is active and has an address; see `ibv_devinfo`".to_owned()));
        }
        let Some(index) = self.settings.gid_index else { return Ok(()) };
        let lacks_it = |end: &&RailEnd| ends.iter().all(|other| other.port != end.port || other.ruled_out);
        let others: Vec<_> = ends.iter().filter(lacks_it).map(describe).collect();
        let message =
            format!("MC_GID_INDEX={index} is empty; unset it, or use one of: {}", others.join(", "));
        if others.len() == ends.len() {
            return Err(Error::invalid(message));
        }
        if !others.is_empty() {
            tracing::warn!("some RDMA ports are not used, for on them {message}");
        }
        Ok(())
    }

    /// Returns the addresses of the ports that are active now. It blocks.
    pub(crate) fn survey(&self) -> Vec<RailEnd> {
        let mut surveyed = self.surveyed.lock();
        surveyed.take_if(|(time, _)| now() - *time > SURVEY_LIFE);
        let survey =
            || (now(), self.all.iter().zip(0..).flat_map(|(port, place)| self.ends(port, place)).collect());
        surveyed.get_or_insert_with(survey).1.clone()
    }

    /// Opens a device after its reset. It gets all of the memory back before any rail can use it.
    fn reopen(&self, port: &Port, place: u8) -> Result<(), String> {
        let nic = port.context().nic.reopen().map_err(|cause| cause.to_string())?;
        let context = Context::open(nic, port.number, self.settings.partition, &self.scratch)?;
        let _alone = self.registering.write();
        self.tables.register_again(self, place.into(), &*context.nic).map_err(|error| error.to_string())?;
        port.replace_context(context);
        tracing::info!("RDMA port {} is open again", port.name());
        Ok(())
    }

    /// Returns a number that grows whenever a device is opened again.
    pub(crate) fn epoch(&self) -> u32 {
        self.all.iter().map(|port| port.context().epoch).sum()
    }

    fn ends(&self, port: &Port, place: u8) -> Vec<RailEnd> {
        if port.context().nic.is_gone()
            && let Err(why) = self.reopen(port, place)
        {
            warn_throttled!("RDMA port {} is not used until it can be opened again: {why}", port.name());
            return Vec::new();
        }
        let (name, mut ends) = (port.name(), port.context().nic.survey(port.number));
        for end in &mut ends {
            end.port = place;
            end.name.clone_from(&name);
            end.mtu = end.mtu.min(self.settings.mtu.unwrap_or(u16::MAX));
            end.numa_node = port.place.numa.unwrap_or(0) as u8;
            end.queue_pairs = self.settings.queue_pairs.unwrap_or_else(|| {
                let (sysfs, device) = (self.settings.sysfs(), &port.device);
                port_config::queue_pairs(sysfs, device, port.number, end.gid_index, end.megabits)
            });
            end.ruled_out = self.settings.gid_index.is_some_and(|index| index != end.gid_index);
        }
        ends.sort_by_key(|end| (end.ruled_out, end.gid.is_unicast_link_local()));
        ends.truncate(limits::PORT_GIDS as usize);
        ends
    }
}

fn wanted(nics: &[Arc<dyn Nic>], settings: &Settings) -> Result<Vec<(Arc<dyn Nic>, u8)>> {
    let ports = nics.iter().flat_map(|nic| (1..=nic.port_count()).map(|number| (nic.clone(), number)));
    let ports: Vec<_> =
        ports.filter(|(_, number)| settings.port.is_none_or(|port| port == *number)).collect();
    if let Some(port) = settings.port.filter(|_| ports.is_empty()) {
        return Err(Error::invalid(format!("MC_IB_PORT={port}: no RDMA device has that port")));
    }
    if settings.devices.is_empty() {
        let is_allowed = |name: &str| settings.topology.as_ref().is_none_or(|given| given.allows(name));
        if !nics.iter().any(|nic| is_allowed(nic.name())) {
            return Err(unusable("MC_CUSTOM_TOPO_JSON names none of this host's RDMA devices".to_owned()));
        }
        let is_used =
            |(nic, number): &(Arc<dyn Nic>, u8)| is_allowed(nic.name()) && !nic.survey(*number).is_empty();
        return Ok(ports.into_iter().filter(is_used).collect());
    }
    let names = |name: &String, (nic, number): &(Arc<dyn Nic>, u8)| {
        name == nic.name() || *name == format!("{}:{number}", nic.name())
    };
    let absent: Vec<_> =
        settings.devices.iter().filter(|name| !ports.iter().any(|port| names(name, port))).collect();
    let present: Vec<_> = nics.iter().map(|nic| nic.name()).collect();
    let message = format!("there is no RDMA device {absent:?}; this host has {}", present.join(", "));
    if absent.len() == settings.devices.len() || (settings.strict && !absent.is_empty()) {
        return Err(unusable(message));
    }
    if !absent.is_empty() {
        tracing::warn!("{message}");
    }
    Ok(ports.into_iter().filter(|port| settings.devices.iter().any(|name| names(name, port))).collect())
}

pub(crate) fn unusable(why: String) -> Error {
    Error::new(ErrorKind::NotFound, why)
}
