//! A node lends memory to the store, and is the authority on what that memory holds.
//!
//! Clients write and read its values directly, naming each by key and version. The node seals a value
//! only when all of it has arrived, and checks every read, so a stale location costs a retry and never a
//! wrong byte. It asks the master for orders to drop values, and that request is also its heartbeat. A new
//! master gets the node's inventory.

mod announce;
mod mapped;
mod membership;
mod offers;
mod service;
mod table;

use std::sync::Arc;
use std::time::Duration;

use kvferry_link::{Address, Direct, Network, Peers, Scope, Server, Terms};
use kvferry_memory::{ByteSize, Pool, Region, RemoteAccess};
use kvferry_shard::block_on;
use kvferry_wire::{Done, ErrorKind, Leave, Range, Result, Role};
use parking_lot::Mutex;

use crate::membership::Membership;
use crate::service::Holdings;

/// Without a goodbye the master only finds out later, so it is not worth a long wait.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub master: Address,
    /// Where clients find this node. If the host is empty, `localhost` or a wildcard, the node uses the
    /// address of its route to the master.
    pub address: Address,
    pub capacity_bytes: u64,
    /// How long the start waits for the master.
    pub connect_timeout: Duration,
}

/// A running node. Dropping it leaves the store, with its values.
pub struct Node {
    address: Address,
    network: Network,
    master: Address,
    peers: Arc<Peers>,
    scope: Scope,
    server: Server,
    /// Taken by the first close, which frees the pool.
    holdings: Mutex<Option<Arc<Holdings>>>,
}

impl Node {
    /// Returns once the master will place values here.
    pub fn start(network: &Network, config: NodeConfig) -> Result<Self> {
        Self::start_on(network, config, None)
    }

    /// Lends the program's own `memory`, if there is any. That is the program's again once the node is closed.
    pub fn start_on(network: &Network, config: NodeConfig, memory: Option<Region>) -> Result<Self> {
        let scope = Scope::new("node", network.shards.clone());
        let direct = network.attach(&scope);
        let pool = match memory {
            Some(memory) => Pool::on(memory, pinner(direct.clone()))?,
            None => {
                Pool::new(config.capacity_bytes, network.neighbourhood.is_some(), pinner(direct.clone()))?
            }
        };
        let holdings = Arc::new(Holdings::new(pool, direct.clone()));
        Self::join(network, config, scope.clone(), holdings).inspect_err(|_| {
            scope.close();
            direct.iter().for_each(|direct| direct.close());
        })
    }

    fn join(network: &Network, config: NodeConfig, scope: Scope, holdings: Arc<Holdings>) -> Result<Self> {
        let peers = Peers::new(network.clone(), Role::Master, &scope);
        let master = peers.get(&config.master);
        let call = scope.call(2 * config.connect_timeout)?;
        let route = block_on(master.greet(&call, config.connect_timeout))??;
        let place = block_on(call.bound(announce::choose(&config.address, route)))??;
        let server = Server::start(network, place.bind, 0..network.shards.count(), holdings.clone())?;
        let address = Address { host: place.host, port: server.address().port() };

        let mut membership =
            Membership::new(holdings.clone(), master, address.to_string(), place.beside_master);
        block_on(membership.enter(&call))??;
        scope.spawn(0, move || membership.keep(call));
        tracing::info!(
            "node {address} lends {} to master {}",
            ByteSize(config.capacity_bytes),
            config.master
        );
        let (network, holdings) = (network.clone(), Mutex::new(Some(holdings)));
        Ok(Self { address, network, master: config.master, peers, scope, server, holdings })
    }

    /// What clients call this node, also when they prefer it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn close(&self) {
        if !self.scope.process().is_current() {
            return;
        }
        let Some(holdings) = self.holdings.lock().take() else { return };
        // It must have stopped serving before it says so: removals will no longer wait for it.
        self.server.close();
        self.scope.close();
        holdings.direct.iter().for_each(|direct| direct.close());
        let (master, node) = (self.peers.get(&self.master), holdings.table.lock().id());
        let leave = async move |call| master.ask::<Done>(&call, Terms::default(), Leave { node }).await;
        let farewell =
            Scope::new("node", self.network.shards.clone()).operation(leave).timeout(LEAVE_TIMEOUT);
        if let Err(error) = farewell.wait() {
            tracing::debug!("node {} left without a goodbye: {error}", self.address);
        }
        self.peers.disconnect();
    }
}

/// The pool is never open to RDMA peers: the node drives every transfer itself.
fn pinner(mut direct: Option<Arc<dyn Direct>>) -> impl FnMut(Range) + Send + 'static {
    move |range| {
        let Some(Err(error)) = direct.as_ref().map(|direct| direct.pin(&[(range, RemoteAccess::None)]))
        else {
            return;
        };
        if error.kind() != ErrorKind::Closed {
            tracing::warn!("the rest of this node's memory is served over TCP: {error}");
        }
        direct = None;
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.close();
        // Only a forked child still has them. Their locks may be held by threads that it lacks.
        std::mem::forget(self.holdings.get_mut().take());
    }
}
