//! The store's master: it knows which nodes hold which version of each key, places new values, and evicts.
//!
//! It never sees a value's bytes, and what it knows is soft state: a new master rebuilds it from the
//! nodes' inventories. Every decision is made by the [`Directory`], a state machine with no socket and no
//! clock. The shards read and write frames side by side, and take turns at that.
//!
//! Around it, `desk` joins connections to the directory, `election` leads while a lease lasts, and `admin` serves the
//! pages. Below it, `eviction` adapts the order of victims, and `storage` has containers that never pause to grow.

mod admin;
pub mod cli;
mod desk;
mod directory;
mod election;
mod eviction;
pub mod overview;
mod service;
mod storage;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use directory::{Directory, Millis, Past, Policy, Ticket};
pub use election::Candidacy;
pub use eviction::Eviction;
use kvferry_admin::AdminPort;
use kvferry_link::{Network, Peers, Scope, Server};
use kvferry_shard::{block_on, is_simulated, timeout};
use kvferry_wire::{Result, Role};

use crate::admin::Pages;
use crate::desk::Desk;
use crate::election::Candidate;
use crate::service::Reception;

/// Otherwise the standbys only wait for the lease to lapse.
const RESIGN_TIMEOUT: Duration = Duration::from_secs(2);

/// A running master. Dropping it stops it.
pub struct Master {
    server: Server,
    scope: Scope,
    desk: Arc<Desk>,
    candidate: Option<Arc<Candidate>>,
}

impl Master {
    /// A master with no standby.
    pub fn start(network: &Network, bind: SocketAddr, policy: Policy) -> Result<Self> {
        Self::start_as(network, bind, policy, None, epoch_by_the_calendar)
    }

    /// With a candidacy it serves only while it leads. `clock` gives an epoch, and must grow with time.
    pub fn start_as(
        network: &Network,
        bind: SocketAddr,
        policy: Policy,
        candidacy: Option<Candidacy>,
        clock: fn() -> u64,
    ) -> Result<Self> {
        policy.check()?;
        candidacy.iter().try_for_each(Candidacy::check)?;
        let desk = Arc::<Desk>::default();
        if candidacy.is_none() {
            // No node can be waiting for a port that has yet to be chosen.
            let past = if bind.port() == 0 { Past::None } else { Past::Unknown };
            desk.open(Directory::new(clock(), policy, &past), None);
        }
        let scope = Scope::new("master", network.shards.clone());
        let nodes = Peers::new(network.clone(), Role::Node, &scope);
        let reception = Arc::new(Reception { desk: desk.clone(), nodes, scope: scope.clone() });
        let server = Server::start(network, bind, reception).inspect_err(|_| scope.close())?;
        let candidate = candidacy.map(|mut candidacy| {
            candidacy.address.port = server.announced_port(candidacy.address.port);
            Arc::new(Candidate { candidacy, desk: desk.clone(), policy, clock, term: Default::default() })
        });
        let kept = desk.clone();
        match candidate.clone() {
            Some(candidate) => scope.spawn(0, async move || candidate.run().await),
            None => scope.spawn(0, async move || kept.keep().await),
        }
        Ok(Self { server, scope, desk, candidate })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub fn serve_pages(&self, network: &Network, bind: SocketAddr) -> Result<AdminPort> {
        let arbiter = self.candidate.as_ref().map(|candidate| candidate.candidacy.arbiter.clone());
        let pages = Pages::new(network, self.desk.clone(), arbiter, self.scope.clone());
        AdminPort::start(bind, network.token.clone(), Arc::new(pages))
    }
}

pub fn epoch_by_the_calendar() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().max(1) as u64
}

impl Drop for Master {
    fn drop(&mut self) {
        self.server.close();
        self.scope.close();
        if let Some(candidate) = self.candidate.as_ref().filter(|_| !is_simulated()) {
            let _ = block_on(timeout(RESIGN_TIMEOUT, candidate.resign()));
        }
    }
}
