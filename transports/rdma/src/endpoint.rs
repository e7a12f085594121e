//! The RDMA state of one engine, client or node: its registered memory, its peers and its rail groups.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_lock::{Semaphore, SemaphoreGuardArc};
use futures_lite::future::or;
use kvferry_memory::Ordinal;
use kvferry_rpc::{Address, Call, Peer, Scope};
use kvferry_shard::{Interest, Socket, sleep, unblock, warn_throttled};
use kvferry_wire::{Error, Incarnation, RailEnd, Result};
use parking_lot::{Mutex, RwLock};

use crate::bounce::Bounces;
use crate::connection_manager::ConnectionManager;
use crate::group_state::GroupState;
use crate::nic::Channel;
use crate::peer_state::PeerState;
use crate::placement::{Placement, confinement};
use crate::port::{Context, Port};
use crate::ports::Ports;
use crate::rail_group::RailGroup;
use crate::regions::RegionTable;
use crate::session::PeerSession;
use crate::{GpuPorts, Rdma, qp_proxy};

/// The limit on an endpoint's queue pairs, for each of its ports. It lets 1,000 hosts of 8 ranks have four on a port.
const MOST_QUEUES_PER_PORT: usize = 32_768;
/// How soon a completion channel lets go of a device that is gone, whose removal may be waiting for that.
const RELEASE_CHECK: Duration = Duration::from_secs(1);

type ChannelKey = (usize, u8, u32);

/// The RDMA backend.
pub struct Endpoint {
    pub(crate) id: Incarnation,
    pub(crate) ports: Arc<Ports>,
    pub(crate) regions: RegionTable,
    pub(crate) bounces: Bounces,
    /// For peers' requests. Two engines that called each other could otherwise each wait for the other's buffers.
    pub(crate) serving_bounces: Bounces,
    this: Weak<Self>,
    pub(crate) scope: Scope,
    placement: Placement,
    qp_permits: Arc<Semaphore>,
    pub(crate) groups: RwLock<HashMap<Incarnation, Arc<RailGroup>>>,
    pub(crate) peers: RwLock<HashMap<Address, Arc<PeerState>>>,
    /// The completion channel of each shard, port and epoch of that.
    pub(crate) channels: Mutex<HashMap<ChannelKey, Arc<dyn Channel>>>,
}

impl Endpoint {
    pub(crate) fn new(ports: Arc<Ports>, scope: &Scope) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            id: Incarnation::random(),
            regions: RegionTable::new(&ports),
            bounces: Bounces::new(ports.clone()),
            serving_bounces: Bounces::new(ports.clone()),
            placement: Placement::new(scope.shards(), &ports),
            qp_permits: Arc::new(Semaphore::new(MOST_QUEUES_PER_PORT * ports.all.len())),
            ports,
            scope: scope.clone(),
            groups: RwLock::default(),
            peers: RwLock::default(),
            channels: Mutex::default(),
        })
    }

    fn shared(&self) -> Arc<Self> {
        self.this.upgrade().expect("an endpoint is only ever used through its Arc")
    }

    pub fn port_names(&self) -> Vec<String> {
        self.ports.all.iter().map(Port::name).collect()
    }

    pub fn gpu_ports(&self, bus_id: &str, ordinal: Option<Ordinal>) -> GpuPorts {
        Rdma(self.ports.clone()).gpu_ports(bus_id, ordinal)
    }

    /// Makes an endpoint on one port alone, for a trial. It reaches a peer's matching port or fails. It blocks.
    pub fn isolate(&self, port: &str, scope: &Scope) -> Result<Arc<Self>> {
        Ok(Self::new(Arc::new(self.ports.only(port)?), scope))
    }

    /// Returns the session with a peer if it has a rail, and connects at the first call. It fails only if the
    /// settings require RDMA. A caller that `has_choice` of peers does not wait long for a silent one.
    pub async fn session(
        &self,
        call: &Call,
        peer: &Arc<Peer>,
        has_choice: bool,
    ) -> Result<Option<Arc<PeerSession>>> {
        let known = self.peers.read().get(peer.address()).inspect(|known| known.touch()).cloned();
        let start = || ConnectionManager::start(self.shared(), &self.scope, peer, call);
        let insert = || self.peers.write().entry(peer.address().clone()).or_insert_with(start).clone();
        known.unwrap_or_else(insert).usable_session(call, has_choice).await
    }

    pub(crate) fn known_session(&self, peer: &Peer) -> Option<Arc<PeerSession>> {
        self.peers.read().get(peer.address())?.setup.lock().session.clone()
    }

    pub(crate) async fn survey(&self) -> Result<Vec<RailEnd>> {
        let ports = self.ports.clone();
        unblock(move || ports.survey()).await
    }

    pub(crate) fn qp_permit(&self) -> Result<SemaphoreGuardArc> {
        let full = || {
            Error::system(
                "make a queue pair",
                format_args!("it has its limit of {MOST_QUEUES_PER_PORT} for each port"),
            )
        };
        self.qp_permits.try_acquire_arc().ok_or_else(full)
    }

    /// Returns a shard's completion channel for a port. The first call makes it, and the task that reads it.
    pub(crate) fn channel(&self, shard: usize, port: u8, context: &Context) -> Result<Arc<dyn Channel>> {
        let (mut channels, key) = (self.channels.lock(), (shard, port, context.epoch));
        if let Some(channel) = channels.get(&key) {
            return Ok(channel.clone());
        }
        let nic = context.nic.clone();
        let failed = |cause| Error::system(&format!("wait for {}", nic.name()), cause);
        let channel = nic.clone().channel().map_err(failed)?;
        let descriptor = channel.descriptor().try_clone_to_owned().map_err(failed)?;
        // The shard waits on the channel in its own loop, as it does on a socket.
        let descriptor = Socket::new(socket2::Socket::from(descriptor)).map_err(failed)?;
        let (events, this) = (channel.clone(), self.shared());
        self.scope.spawn(shard, async move || {
            confinement(this.scope.shards(), &this.ports, shard).inspect(|node| node.enter());
            let read = async {
                let cause = loop {
                    match descriptor.when_ready(Interest::Read, |_| events.next_event()).await {
                        Ok(token) => this.on_event(token),
                        Err(cause) => break cause,
                    }
                };
                warn_throttled!("{} no longer reports completions: {cause}", nic.name());
            };
            let gone = async {
                while !nic.is_gone() {
                    sleep(RELEASE_CHECK).await;
                }
            };
            or(read, gone).await;
            // The last reference closes the device and deregisters its memory, which is too slow for a shard.
            let last = (this.channels.lock().remove(&key), events, nic);
            drop(unblock(move || drop(last)));
        });
        Ok(channels.entry(key).or_insert(channel).clone())
    }

    /// A queue pair on its group's own shard has the peer's incarnation for a token.
    fn on_event(&self, token: u64) {
        if !qp_proxy::on_event(token) {
            self.known_group(Incarnation(token)).inspect(|group| group.tell(GroupState::disarm));
        }
    }

    pub(crate) fn known_group(&self, peer: Incarnation) -> Option<Arc<RailGroup>> {
        self.groups.read().get(&peer).cloned()
    }

    /// Returns the rail group for a peer, which it starts if there is none, and renews its lease.
    pub(crate) fn group(&self, peer: Incarnation) -> Arc<RailGroup> {
        let mut groups = self.groups.write();
        let (turn, this) = (groups.len(), self.shared());
        let may_end = move |group: &_| this.forget_if_unused(group);
        let start = || {
            let shards = self.placement.shards_of_ports(turn);
            let home = self.placement.driver_shard(&shards, turn, self.ports.gpu_port.get().copied());
            RailGroup::start(peer, &self.scope, (home, shards), self.ports.exclusions.clone(), may_end)
        };
        let group = groups.entry(peer).or_insert_with(start);
        group.renew_lease();
        group.clone()
    }

    fn forget_if_unused(&self, group: &Arc<RailGroup>) -> bool {
        let mut groups = self.groups.write();
        // The table holds one reference, and the group's own driver the other.
        Arc::strong_count(group) <= 2 && groups.remove(&group.peer).is_some()
    }

    pub(crate) fn forget_if_idle(&self, state: &PeerState, limit: Duration) -> bool {
        let mut peers = self.peers.write();
        state.is_idle(limit) && peers.remove(state.peer.address()).is_some()
    }
}
