//! The store's master: it knows which nodes hold which version of each key, places new values, and evicts.
//!
//! It never sees a value's bytes, and what it knows is soft state: a new master rebuilds it from the
//! nodes' inventories. Every decision is made by the [`Directory`], a state machine with no socket and no
//! clock. The shards read and write frames side by side, and take turns at that.

pub mod cli;
mod directory;
mod service;
mod storage;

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
        let desk = service::Desk::new(Directory::new(epoch, policy));
        let server = Server::start(network, bind, 0..network.shards.count(), desk.clone())?;
        let scope = Scope::new("master", network.shards.clone());
        scope.spawn(0, move || desk.keep());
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
