//! Reads and writes batches of byte ranges in a peer's memory.
//!
//! Every [`Engine`] is both ends. As a *target* it listens on one port and serves the regions that its
//! program registered; that program makes no call. As an *initiator* it names a peer by `host:port` and
//! gives raw addresses in that peer's memory, which the two programs exchange by their own means.
//!
//! - A write that succeeded is in the target's memory.
//! - The target checks all of a batch's ranges before it touches any.
//! - When an operation ends, for whatever reason, its local buffers are the caller's again.
//! - A write that timed out or was cancelled may still land, until this engine's next call to that peer
//!   succeeds or the target unregisters the region.

mod initiator;
mod target;

use std::sync::Arc;

use kvferry_link::{Address, Network, Operation, Peers, Registry, Scope, Server, primary_ip};
use kvferry_memory::{Buffers, Region};
use kvferry_shard::{Readable, Writable};
use kvferry_wire::{Range, Result, Role};

use crate::initiator::{Batch, Local};
use crate::target::Target;

pub struct Engine {
    address: Address,
    network: Network,
    scope: Scope,
    peers: Arc<Peers>,
    target: Arc<Target>,
    server: Server,
}

impl Engine {
    /// With an IP address it listens there only, and otherwise on every interface.
    pub fn start(network: &Network, address: Address) -> Result<Self> {
        let scope = Scope::new("engine", network.shards.clone());
        let target = Arc::new(Target(Registry::new(network, &scope)));
        let server = Server::start(network, address.to_bind(), 0..network.shards.count(), target.clone())?;
        let host = if address.is_unspecific() { primary_ip().to_string() } else { address.host };
        let address = Address { host, port: server.address().port() };
        let peers = Peers::new(network.clone(), Role::Engine, &scope);
        Ok(Self { address, network: network.clone(), scope, peers, target, server })
    }

    /// What peers call this engine.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Opens all of the regions to peers, or none of them.
    pub fn register(&self, regions: Vec<Region>) -> Result<()> {
        self.target.0.register(regions)
    }

    /// Takes back the regions that start at these addresses. On return no peer can touch them any more.
    pub fn unregister(&self, addresses: &[u64]) -> Result<()> {
        self.target.0.unregister(addresses)
    }

    /// Copies `local` to the `remote` ranges. Each side is taken as its pieces laid end to end.
    pub fn write(&self, peer: &Address, local: Buffers<Readable>, remote: Vec<Range>) -> Operation<()> {
        self.transfer(peer, Local::From(local), remote)
    }

    /// Copies the `remote` ranges to `local`. Each side is taken as its pieces laid end to end.
    pub fn read(&self, peer: &Address, local: Buffers<Writable>, remote: Vec<Range>) -> Operation<()> {
        self.transfer(peer, Local::Into(local), remote)
    }

    /// Whether a device would move the bytes to this peer now, rather than connections.
    pub fn is_direct(&self, peer: &Address) -> Operation<bool> {
        let (direct, peers, peer) = (self.target.0.direct.clone(), self.peers.clone(), peer.clone());
        self.scope.operation(async move |call| match direct {
            Some(direct) => Ok(direct.route(&call, &peers.get(&peer)).await?.is_some()),
            None => Ok(false),
        })
    }

    /// Ends the operations under way. On return the port is free and no transfer touches any memory.
    pub fn close(&self) {
        self.scope.close();
        self.server.close();
        self.target.0.close();
        self.peers.disconnect();
    }

    fn transfer(&self, peer: &Address, local: Local, remote: Vec<Range>) -> Operation<()> {
        let (network, peers, peer) = (self.network.clone(), self.peers.clone(), peer.clone());
        let direct = self.target.0.direct.clone();
        self.scope.operation(async move |call| {
            Batch::new(call, peers.get(&peer), local, remote)?.run(&network, direct).await
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}
