//! The store's master: it knows which nodes hold which version of each key, places new values, and evicts.
//!
//! It never sees a value's bytes, and what it knows is soft state: a new master rebuilds it from the
//! nodes' inventories. Every decision is made by the [`Directory`], a state machine with no socket and no
//! clock. One shard owns that; any others only read and write frames.

pub mod cli;
mod directory;
mod service;

use std::net::SocketAddr;
use std::time::{SystemTime, UNIX_EPOCH};

pub use directory::{Directory, Millis, Policy, Ticket};
use kvferry_link::{Network, Scope, Server};
use kvferry_wire::Result;

/// A running master. Dropping it stops it.
pub struct Master {
    server: Server,
    scope: Scope,
}

impl Master {
    pub fn start(network: &Network, bind: SocketAddr, policy: Policy) -> Result<Self> {
        policy.check()?;
        let epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().max(1) as u64;
        let (front, requests) = service::Front::new();
        let count = network.shards.count();
        let server = Server::start(network, bind, usize::from(count > 1)..count, front)?;
        let scope = Scope::new("master", network.shards.clone());
        scope.spawn(0, move || service::own(Directory::new(epoch, policy), requests));
        Ok(Self { server, scope })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.server.close();
        self.scope.close();
    }
}
