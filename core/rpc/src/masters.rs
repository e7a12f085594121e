//! Requests to a store's master, whether it has one address or is elected.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use kvferry_shard::{now, sleep};
use kvferry_wire::{Body, Error, ErrorKind, Incarnation, NodeInfo, Reply, Result, Role};
use parking_lot::Mutex;

use crate::{Address, Call, Election, Leader, Network, Peer, Peers, RequestOptions, Scope};

/// Calls ride out a restart of the master this long. After that they fail at once until it is back.
const RESTART_WINDOW: Duration = Duration::from_secs(2);
/// Calls ride out a failover for the leader's lease plus this.
const FAILOVER_WINDOW: Duration = Duration::from_secs(3);
/// A leader that has been silent for this long may be frozen, and replaced.
const SUSPECT_AFTER: Duration = Duration::from_millis(500);
/// All calls of an endpoint together ask who leads no more often than this.
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub enum MasterAddress {
    Fixed(Address),
    Elected(Arc<dyn Election>),
}

impl From<Address> for MasterAddress {
    fn from(address: Address) -> Self {
        Self::Fixed(address)
    }
}

impl From<SocketAddr> for MasterAddress {
    fn from(address: SocketAddr) -> Self {
        Self::Fixed(address.into())
    }
}

impl fmt::Display for MasterAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(address) => address.fmt(f),
            Self::Elected(election) => election.fmt(f),
        }
    }
}

pub struct Masters {
    peers: Arc<Peers>,
    target: Target,
}

enum Target {
    Fixed(Arc<Peer>),
    Elected(Arc<LeaderTracker>),
}

impl Masters {
    pub fn new(network: &Network, address: MasterAddress, scope: &Scope) -> Self {
        let peers = Peers::new(network, Role::Master, scope);
        let target = match address {
            MasterAddress::Fixed(address) => Target::Fixed(peers.get(&address)),
            MasterAddress::Elected(election) => {
                let (peers, scope) = (peers.clone(), scope.clone());
                let (known, refreshed) = Default::default();
                Target::Elected(Arc::new(LeaderTracker { election, peers, scope, known, refreshed }))
            }
        };
        Self { peers, target }
    }

    /// Waits up to `wait` for the master to answer, and gives this host's address on the route to it.
    pub async fn greet(&self, call: &Call, wait: Duration) -> Result<IpAddr> {
        match &self.target {
            Target::Fixed(master) => master.greet(call, wait).await,
            Target::Elected(tracker) => {
                let once = RequestOptions::with_idle_timeout(wait);
                let options = RequestOptions { reconnect_window: wait, ..once };
                tracker.follow(call, options, async |leader| leader.ping(call, once).await).await
            }
        }
    }

    pub async fn ask<R: Reply>(
        &self,
        call: &Call,
        options: RequestOptions<'_>,
        request: impl Body,
    ) -> Result<R> {
        let ask = async |master: &Peer, options| {
            master.exchange(call, options, async |connection| connection.ask(&request, &[]).await).await
        };
        match &self.target {
            Target::Fixed(master) => ask(master, options).await,
            Target::Elected(tracker) => {
                let once = RequestOptions { reconnect_window: Duration::ZERO, ..options };
                Box::pin(tracker.follow(call, options, async |leader| ask(leader, once).await)).await
            }
        }
    }

    /// The options of a call that waits while the master is replaced.
    pub fn patiently(&self) -> RequestOptions<'static> {
        let reconnect_window = match &self.target {
            Target::Fixed(_) => RESTART_WINDOW,
            Target::Elected(tracker) => tracker.lease() + FAILOVER_WINDOW,
        };
        RequestOptions { reconnect_window, ..RequestOptions::default() }
    }

    /// Where this host finds a node that the master has described.
    pub fn address_of(&self, node: &NodeInfo) -> Result<Address> {
        let mut address = Address::parse_peer(&node.address, 0)?;
        match &self.target {
            _ if !node.beside_master => {}
            Target::Fixed(master) => address.host.clone_from(&master.address().host),
            Target::Elected(tracker) => {
                if let Some((leader, _)) = &tracker.known.lock().last {
                    address.host.clone_from(&leader.address.host);
                }
            }
        }
        Ok(address)
    }

    /// What the masters know this endpoint's connections by.
    pub fn incarnation(&self) -> Incarnation {
        self.peers.incarnation()
    }

    /// Whether the last dial found nothing listening at the only address that a master can have.
    pub fn refuses(&self) -> bool {
        matches!(&self.target, Target::Fixed(master) if master.refuses())
    }

    /// Closes every connection that is not in use.
    pub fn disconnect(&self) {
        self.peers.disconnect();
    }
}

/// Follows the leader of an election as it changes.
struct LeaderTracker {
    election: Arc<dyn Election>,
    peers: Arc<Peers>,
    scope: Scope,
    known: Mutex<Known>,
    /// When the election was last asked, and its failure if any. It is locked during the asking.
    refreshed: futures_util::lock::Mutex<Option<(Instant, Result<()>)>>,
}

#[derive(Default)]
struct Known {
    last: Option<(Leader, Arc<Peer>)>,
    /// Whether `last` was still the leader in the latest answer.
    leads: bool,
    down_since: Option<Instant>,
    is_refreshing: bool,
}

impl LeaderTracker {
    fn leader(&self) -> Option<(Leader, Arc<Peer>)> {
        let known = self.known.lock();
        known.last.clone().filter(|_| known.leads)
    }

    fn lease(&self) -> Duration {
        self.known.lock().last.as_ref().map_or(Duration::ZERO, |(last, _)| last.lease)
    }

    fn is_led_by(&self, leader: &Leader) -> bool {
        self.leader().is_some_and(|(current, _)| current.term == leader.term)
    }

    /// Runs `attempt` with the leader, and again with each that follows it. The election is asked only in doubt.
    async fn follow<T>(
        self: &Arc<Self>,
        call: &Call,
        options: RequestOptions<'_>,
        attempt: impl AsyncFn(&Peer) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.retry_with_leader(call, options, attempt).await;
        // Calls with short deadlines end before the doubt does, so they would never find the next leader.
        if outcome.is_err() && !std::mem::replace(&mut self.known.lock().is_refreshing, true) {
            let tracker = self.clone();
            self.scope.spawn(0, async move || {
                _ = tracker.refresh().await;
                tracker.known.lock().is_refreshing = false;
            });
        }
        outcome
    }

    async fn retry_with_leader<T>(
        &self,
        call: &Call,
        options: RequestOptions<'_>,
        attempt: impl AsyncFn(&Peer) -> Result<T>,
    ) -> Result<T> {
        let mut cause = None;
        loop {
            let (tried, mut failure) = (self.leader(), None);
            if let Some((leader, peer)) = &tried {
                match or(attempt(peer), self.leadership_lost(leader, options.held)).await {
                    Err(error) if is_the_leaders_fault(&error, call) => failure = Some(error),
                    outcome => {
                        self.known.lock().down_since.take_if(|_| call.check().is_ok());
                        return outcome;
                    }
                }
            }
            let down_since = *self.known.lock().down_since.get_or_insert_with(now);
            let refreshed = call.bound(self.refresh()).await;
            let refreshed =
                refreshed.map_err(|ended| self.while_waiting(&ended, failure.as_ref().or(cause.as_ref())))?;
            if self.leader().is_some() && tried.is_none_or(|(tried, _)| !self.is_led_by(&tried)) {
                continue;
            }
            let remedy = "no master leads; start `kvferry-master --etcd` with the same members and cluster";
            let leaderless =
                || Error::new(ErrorKind::Unreachable, format!("master {}: {remedy}", self.election));
            let error = failure.or(refreshed.err()).unwrap_or_else(leaderless);
            if now() - down_since >= options.reconnect_window {
                return Err(error);
            }
            call.pause(REFRESH_INTERVAL).await.map_err(|ended| self.while_waiting(&ended, Some(&error)))?;
            cause = Some(error);
        }
    }

    /// Returns once the election says that this one no longer leads.
    async fn leadership_lost<T>(&self, leader: &Leader, held: Duration) -> Result<T> {
        sleep(held.max(SUSPECT_AFTER)).await;
        while self.refresh().await.is_err() || self.is_led_by(leader) {
            sleep(REFRESH_INTERVAL).await;
        }
        let message = format!("master {} has gone silent and lost its lease", leader.address);
        Err(Error::new(ErrorKind::Unreachable, message))
    }

    /// While the election is down, the last leader is still tried.
    async fn refresh(&self) -> Result<()> {
        let mut refreshed = self.refreshed.lock().await;
        if let Some((_, outcome)) = refreshed.as_ref().filter(|(when, _)| now() - *when < REFRESH_INTERVAL) {
            return outcome.clone();
        }
        let outcome = self.election.leader().await.map(|leader| {
            let leader = leader.map(|leader| (leader.clone(), self.peers.get(&leader.address)));
            let mut known = self.known.lock();
            known.leads = leader.is_some();
            known.last = leader.or(known.last.take());
        });
        refreshed.insert((now(), outcome)).1.clone()
    }

    fn while_waiting(&self, ended: &Error, cause: Option<&Error>) -> Error {
        let cause = cause.map_or_else(|| format!("{} has not answered", self.election), Error::to_string);
        Error::new(ended.kind(), format!("{ended} while waiting for a leader: {cause}"))
    }
}

fn is_the_leaders_fault(error: &Error, call: &Call) -> bool {
    matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout) && call.check().is_ok()
}
