//! The RDMA backend. It needs no settings, and calls survive a rail that fails.
//!
//! A *rail* is one reliable queue pair between a port of each of two endpoints, and a *rail group* is the rails to one
//! peer. The end that calls connects them: it asks for the peer's ports over TCP, tries pairs of GIDs from the best
//! down, and proves each with a small transfer. That gives each port one *primary* rail. *Secondary* rails are
//! added when a transfer needs them. Either end may use all of them.
//!
//! | Modules | What they hold |
//! |---|---|
//! | `nic`, `verbs` | The interface to a device, and its implementation on libibverbs |
//! | `ports`, `port`, `survey`, `port_config`, `topology`, `topology_file`, `settings`, `report` | This host's ports, their addresses and their places |
//! | `connection_manager`, `pairing`, `connect`, `peer_state`, `upgrade` | Connecting the primary rails |
//! | `demand`, `secondary`, `port_set`, `exclusions` | The ports that a transfer needs, and their rails |
//! | `regions`, `registration`, `rkeys`, `bounce`, `ranges`, `plan` | Memory, keys, and cutting a transfer into work requests |
//! | `driver`, `group_state`, `rail`, `progress`, `schedule`, `control` | What a rail group's shard runs |
//! | `queue_pair`, `qp_proxy`, `placement` | Posting and polling, on a shard near each port |
//! | `rail_group`, `transfer` | How other threads reach a rail group's shard |
//! | `backend`, `endpoint`, `session`, `exposure`, `serving` | What the data plane calls |
//!
//! Three rules keep the bytes right:
//!
//! - Whoever gives up on a transfer waits until its rails are closed, before the memory is used for anything else.
//! - Packets of a closed rail may still be in the network, so nothing more is written to that peer until it has
//!   closed its end too.
//! - Memory is unregistered only when each peer has dropped its keys, or has lost its rails.

mod backend;
mod bounce;
mod connect;
mod connection_manager;
mod control;
mod demand;
mod driver;
mod endpoint;
mod exclusions;
mod exposure;
mod gathering;
mod group_state;
pub mod nic;
mod pairing;
mod peer_state;
mod placement;
mod plan;
mod port;
mod port_config;
mod port_set;
mod ports;
mod progress;
mod qp_proxy;
mod queue_pair;
mod rail;
mod rail_group;
mod ranges;
mod regions;
mod registration;
mod report;
mod rkeys;
mod schedule;
mod secondary;
mod serving;
mod session;
mod settings;
mod survey;
mod topology;
mod topology_file;
mod transfer;
mod upgrade;
mod verbs;

// The modelled devices are shared with tests outside the crate, which know it by this name.
#[cfg(test)]
extern crate self as kvferry_rdma;
#[cfg(test)]
#[path = "../tests/timed/mod.rs"]
mod timed;

use std::sync::Arc;

pub use endpoint::Endpoint;
pub use exposure::ExposureGuard;
use kvferry_dataplane::Stack;
use kvferry_wire::Result;
pub use report::GpuPorts;
pub use session::PeerSession;
pub use settings::Settings;
pub use survey::describe;
pub use topology_file::TopologyFile;

use crate::nic::Nic;
use crate::ports::Ports;

/// The ports that a process uses. Endpoints on them share their registered memory.
#[derive(Clone)]
pub struct Rdma(Arc<Ports>);

/// Opens this host's devices. They stay open, so call it once in a process. The error says why there is none.
pub fn open_devices() -> Result<Vec<Arc<dyn Nic>>> {
    verbs::open_all().map_err(ports::unusable)
}

impl Rdma {
    /// An error of the kind `NotFound` means that there is nothing to use. Any other is a wrong setting.
    pub fn new(nics: &[Arc<dyn Nic>], settings: Settings) -> Result<Self> {
        Ok(Self(Arc::new(Ports::choose(nics, settings)?)))
    }

    /// Adds the RDMA backend to a stack.
    pub fn add_to(self, stack: Stack) -> Stack {
        stack.with(move |scope| Endpoint::new(self.0.clone(), scope))
    }
}
