//! The store's master: it knows which nodes hold which version of each key, places new values, and evicts.
//!
//! It never sees a value's bytes, and what it knows is soft state: a new master rebuilds it from the
//! nodes' inventories. Every decision is made by the [`Directory`], a state machine with no socket and no
//! clock. The shards read and write frames side by side, and take turns at that.
//!
//! Around it, `handle` joins connections to the directory, `election` leads while a lease lasts, `state` keeps the
//! record of a master with no standby, `admin` serves the pages, and `events` tells routers of the keys.
//! Below it, `eviction` adapts the order of victims, and `storage` has containers that never pause to grow.

mod admin;
mod authorisation;
pub mod cli;
mod directory;
mod election;
mod epochs;
mod events;
mod eviction;
mod handle;
pub mod overview;
mod persister;
mod policy;
pub mod quota_file;
mod service;
mod state;
mod storage;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use directory::{Change, Changes, Directory, Medium, Millis, Past, Ticket};
pub use election::Candidacy;
pub use eviction::Eviction;
use futures_lite::future::or;
use kvferry_rpc::{LeaderState, Network, Peers, Scope, Server};
use kvferry_shard::{block_on, is_simulated, timeout};
use kvferry_wire::{Result, Role};
pub use policy::{Placement, Policy};
pub use state::{StateFile, StateStore};

use crate::election::Candidate;
use crate::epochs::next_state;
use crate::events::Publisher;
use crate::handle::DirectoryHandle;
use crate::service::MasterService;

/// How long a stopping leader tries to resign. If that fails, the standbys wait for its lease to lapse.
const RESIGN_TIMEOUT: Duration = Duration::from_secs(2);

/// How a master tells the next one what must not come back.
pub enum Persistence {
    /// It keeps no state, so the next master empties the disks that were away in between.
    None,
    Stored(Arc<dyn StateStore>),
    /// The election keeps the state. The master serves only while it leads.
    Elected(Candidacy),
}

/// A running master. Dropping it stops it.
pub struct Master {
    server: Server,
    scope: Scope,
    handle: Arc<DirectoryHandle>,
    candidate: Option<Arc<Candidate>>,
    publisher: Option<Publisher>,
}

impl Master {
    /// A master with no standby and no state.
    pub fn start(network: &Network, bind: SocketAddr, policy: Policy) -> Result<Self> {
        Self::start_as(network, bind, policy, Persistence::None, epoch_by_the_calendar)
    }

    /// `clock` returns the least epoch of a master that starts now, and must grow with time.
    pub fn start_as(
        network: &Network,
        bind: SocketAddr,
        policy: Policy,
        persistence: Persistence,
        clock: fn() -> u64,
    ) -> Result<Self> {
        policy.check()?;
        let handle = Arc::<DirectoryHandle>::default();
        // No node can be waiting for a port that has yet to be chosen.
        let is_awaited = bind.port() != 0;
        let open = |epoch, past| handle.open(Directory::new(epoch, policy.clone(), &past), None);
        match &persistence {
            Persistence::None => {
                let past = if is_awaited { Past::Unknown } else { Past::None };
                open(next_state(LeaderState::default(), clock()).epoch, past);
            }
            Persistence::Stored(store) => {
                let leader_state = store.begin(&|last| next_state(last, clock()))?;
                open(leader_state.epoch, Past::Stored { leader_state, is_awaited });
            }
            Persistence::Elected(candidacy) => candidacy.check()?,
        }
        let scope = Scope::new("master", network.shards.clone());
        let nodes = Peers::new(network, Role::Node, &scope);
        let service = Arc::new(MasterService {
            handle: handle.clone(),
            nodes,
            scope: scope.clone(),
            connections: Default::default(),
        });
        let server = Server::start(network, bind, service.clone()).inspect_err(|_| scope.close())?;
        scope.spawn(0, async move || service.probe_suspects().await);
        let (kept, mut candidate) = (handle.clone(), None);
        match persistence {
            Persistence::None => scope.spawn(0, async move || kept.run().await),
            Persistence::Stored(file) => scope.spawn(0, async move || {
                let store = async |state| file.store(state).await.map(|()| true);
                or(kept.run(), persister::run(&kept, store)).await
            }),
            Persistence::Elected(mut candidacy) => {
                candidacy.address.port = server.announced_port(candidacy.address.port);
                let running =
                    Arc::new(Candidate { candidacy, handle: kept, policy, clock, term: Default::default() });
                candidate = Some(running.clone());
                scope.spawn(0, async move || running.run().await);
            }
        }
        Ok(Self { server, scope, handle, candidate, publisher: None })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address()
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
