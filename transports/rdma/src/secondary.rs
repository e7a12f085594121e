//! Secondary rails, which are made when a transfer needs them: between the ports nearest to its memory, and beside
//! a rail that cannot fill its port alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_lite::future::or;
use kvferry_rpc::Call;
use kvferry_shard::{now, sleep, sleep_until, warn_throttled};
use kvferry_wire::RailEnd;
use kvferry_wire::limits::MIB;
use parking_lot::{Mutex, RwLock};

use crate::connect::{Attempt, STEP_TIMEOUT, dial};
use crate::demand::{Demand, PortEnds};
use crate::group_state::Status;
use crate::pairing::{Candidate, Slot, candidates};
use crate::session::PeerSession;

/// A smaller transfer has too few chunks to gain from more queue pairs.
pub(crate) const LEAST_FILLING_BYTES: u64 = 2 * MIB;
/// How long a transfer waits for the first rail between its nearest ports.
const RAIL_WAIT: Duration = Duration::from_secs(2);
/// A rail that fails under load is made again no more often than this.
const PAUSE_AFTER_SUCCESS: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// The best pair of GIDs with each MTU, and the next best.
const MOST_CANDIDATES: usize = 4;
/// While the peer dials the same rail, its attempt is given time to succeed or fail.
const BUSY_PAUSE: Duration = Duration::from_millis(20);
const MOST_BUSY_TRIES: u32 = 50;

#[derive(Default)]
pub(crate) struct Secondaries {
    /// The connection manager keeps them up to date.
    pub(crate) ends: RwLock<Arc<PortEnds>>,
    attempts: Mutex<HashMap<(u8, u8), PairAttempt>>,
    advanced: Event,
}

/// The last attempt to add rails between two ports.
#[derive(Clone, Copy, Default)]
struct PairAttempt {
    /// When the next may start. `None` while this one is under way.
    next: Option<Instant>,
    /// Until when transfers wait for it. `None` if the ports did not reach each other the last time.
    wait_until: Option<Instant>,
}

impl PeerSession {
    /// Starts the rails that a transfer of so many bytes lacks, and waits a while if none joins its nearest ports.
    /// Without `demands` it may use any rail.
    pub(crate) async fn provide_rails(&self, call: &Call, demands: &[Demand], bytes: u64) {
        let is_large = bytes >= LEAST_FILLING_BYTES;
        if demands.is_empty() && !is_large {
            return;
        }
        let (status, ends) = (self.group.status(), self.secondaries.ends.read().clone());
        let joined = status.joined_ports();
        let pairs = match demands {
            [] => joined.clone(),
            _ => demands.iter().flat_map(|demand| ends.pairs(*demand, &joined)).collect(),
        };
        for &ports in &pairs {
            let wanted = if is_large { ends.queue_pairs(ports) } else { 1 };
            if status.rails_between(ports).count() < wanted {
                self.start_adding(call, ports, wanted);
            }
        }
        let unserved =
            demands.iter().filter(|demand| !joined.iter().any(|ports| demand.is_served_by(*ports)));
        for ports in
            unserved.filter_map(|demand| pairs.iter().copied().find(|ports| demand.is_served_by(*ports)))
        {
            // The next step of a call that has ended reports that.
            let _ = call.bound(self.wait_for_rails(ports, 1)).await;
        }
    }

    /// Makes as many queue pairs as fill the ports that have a rail, and waits a while for them.
    pub async fn fill_ports(&self, call: &Call) {
        self.provide_rails(call, &[], u64::MAX).await;
        let ends = self.secondaries.ends.read().clone();
        for ports in self.group.status().joined_ports() {
            self.wait_for_rails(ports, ends.queue_pairs(ports)).await;
        }
    }

    async fn wait_for_rails(&self, ports: (u8, u8), count: usize) {
        loop {
            let advanced = self.secondaries.advanced.listen();
            let attempt = self.secondaries.attempts.lock().get(&ports).copied();
            let Some(PairAttempt { next: None, wait_until: Some(give_up) }) = attempt else { return };
            if self.group.status().rails_between(ports).count() >= count || now() >= give_up {
                return;
            }
            or(advanced, sleep_until(give_up)).await;
        }
    }

    fn start_adding(&self, call: &Call, ports: (u8, u8), wanted: usize) {
        let mut attempts = self.secondaries.attempts.lock();
        let last = attempts.get(&ports).copied();
        if last.is_some_and(|last| last.next.is_none_or(|next| now() < next)) {
            return;
        }
        let has_failed = last.is_some_and(|last| last.wait_until.is_none());
        attempts
            .insert(ports, PairAttempt { next: None, wait_until: (!has_failed).then(|| now() + RAIL_WAIT) });
        drop(attempts);
        let (session, call) = (self.clone(), call.renewed(STEP_TIMEOUT));
        self.endpoint.scope.spawn(self.group.shard, async move || {
            let outcome = session.add_rails(&call, ports, wanted).await;
            // More rails may be wanted at once. Only the same ones again must wait.
            let is_full = wanted >= session.secondaries.ends.read().queue_pairs(ports);
            let pause = if is_full { PAUSE_AFTER_SUCCESS } else { BUSY_PAUSE };
            let ended = match outcome {
                Ok(()) => PairAttempt { next: Some(now() + pause), wait_until: Some(now()) },
                Err(cause) => {
                    if !has_failed {
                        session.report_missing(ports, &cause);
                    }
                    PairAttempt { next: Some(now() + PAUSE_AFTER_FAILURE), wait_until: None }
                }
            };
            session.secondaries.attempts.lock().insert(ports, ended);
            session.secondaries.advanced.notify(usize::MAX);
        });
    }

    async fn add_rails(&self, call: &Call, ports: (u8, u8), wanted: usize) -> Result<(), String> {
        let ends = self.secondaries.ends.read().clone();
        let mut left = candidates_between(&self.group.status(), &ends, ports).into_iter();
        let mut pair = left.next().ok_or("the two ports have no addresses of one kind")?;
        for _ in 0..MOST_BUSY_TRIES {
            let status = self.group.status();
            let open = Vec::from_iter(status.rails_between(ports).map(|rail| rail.slot.index));
            // A rail that is still being made counts too, but a transfer does not wait for it: it may take seconds to fail.
            let is_missing = open.is_empty() || status.rails_planned_between(ports) < wanted;
            let free = (1..Slot::TRIAL_INDEX).find(|index| !open.contains(index));
            let Some(index) = free.filter(|_| is_missing) else { return Ok(()) };
            match dial(self, &call.renewed(STEP_TIMEOUT), &pair, index, false).await {
                Ok(Attempt::Works) => _ = self.secondaries.advanced.notify(usize::MAX),
                Ok(Attempt::Busy) => sleep(BUSY_PAUSE).await,
                Ok(Attempt::Fails(cause)) => pair = left.next().ok_or(cause)?,
                Err(error) => return Err(error.to_string()),
            }
        }
        Err("the peer takes no such rail".to_owned())
    }

    fn report_missing(&self, ports: (u8, u8), cause: &str) {
        let peer = &self.peer;
        if self.group.status().rails_between(ports).next().is_some() {
            return tracing::debug!("{peer} gets no further queue pair: {cause}");
        }
        warn_throttled!(
            "no RDMA rail to {peer} joins the ports nearest to the memory, so it takes further ports or is staged \
             through the host; the network may keep its rails apart: {cause}"
        );
    }
}

/// Returns the pairs of GIDs to try. A port that has a rail keeps to the GID that works there, and two ports that have one
/// between them to its MTU too.
fn candidates_between(status: &Status, ends: &PortEnds, ports: (u8, u8)) -> Vec<Candidate> {
    if let Some(rail) = status.rails_between(ports).next() {
        return vec![Candidate::clone(&rail.pair)];
    }
    let usable = |all: &[RailEnd], port: u8, end_of: fn(&Candidate) -> &RailEnd| {
        let working = status.open_rails().map(|rail| end_of(&rail.pair)).find(|end| end.port == port);
        let is_usable =
            |end: &&RailEnd| end.port == port && working.is_none_or(|it| it.gid_index == end.gid_index);
        Vec::from_iter(all.iter().filter(is_usable).cloned())
    };
    let (ours, theirs) =
        (usable(&ends.ours, ports.0, |it| &it.ours), usable(&ends.theirs, ports.1, |it| &it.theirs));
    candidates(&ours, &theirs).into_iter().take(MOST_CANDIDATES).collect()
}
