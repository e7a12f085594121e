//! The task that connects the primary rails to one address, logs the result, and reconnects those that fail.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures_channel::mpsc::{UnboundedReceiver, unbounded};
use futures_lite::future::or;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kvferry_rpc::{Backoff, Call, Peer, RequestOptions, Scope};
use kvferry_shard::{now, sleep, timeout, warn_throttled};
use kvferry_wire::{Error, ErrorKind, ExchangePorts, Ports, RailEnd, Result};

use crate::connect::{Attempt, STEP_TIMEOUT, dial};
use crate::demand::PortEnds;
use crate::endpoint::Endpoint;
use crate::group_state::{GroupState, Status};
use crate::pairing::{Candidate, Record, Round, partner};
use crate::peer_state::{PeerState, Phase};
use crate::session::PeerSession;
use crate::survey::describe;
use crate::upgrade::Upgrades;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Pauses are this much longer where no rail has ever worked, because each round then tries every pair.
const NEVER_WORKED_FACTOR: u32 = 8;
/// While every rail is up, the manager wakes only this often, to renew the rail group's lease.
const RENEWAL: Duration = Duration::from_secs(60);
const IDLE_LIMIT: Duration = Duration::from_secs(300);
/// While the peer dials too, its attempt is given time to succeed or fail.
const BUSY_PAUSE: Duration = Duration::from_millis(50);
const MOST_BUSY_WAVES: u32 = 60;

pub(crate) struct ConnectionManager {
    endpoint: Arc<Endpoint>,
    state: Arc<PeerState>,
    wakeups: UnboundedReceiver<()>,
    call: Call,
    backoff: Backoff,
    history: History,
}

/// What the manager remembers of one peer process.
#[derive(Default)]
struct History {
    record: Record,
    upgrades: Upgrades,
    /// How many rails there can be.
    possible: usize,
    /// How many rails the last log line reported.
    reported: Option<usize>,
    faults: u64,
    silences: u64,
    last_fault: Option<Instant>,
}

/// The result of one pass over the pairs of GIDs.
#[derive(Default)]
struct RoundResult {
    working: Vec<Candidate>,
    first_failure: Option<String>,
    /// Whether the round gave up because the peer's own attempts kept the ports busy.
    is_cut_short: bool,
}

impl ConnectionManager {
    /// Starts the manager for a peer's address, and returns the state that it keeps up to date.
    pub(crate) fn start(
        endpoint: Arc<Endpoint>,
        scope: &Scope,
        peer: &Arc<Peer>,
        call: &Call,
    ) -> Arc<PeerState> {
        let requires_rdma = endpoint.ports.settings.strict || endpoint.ports.settings.gid_index.is_some();
        let (wake, wakeups) = unbounded();
        let state = Arc::new(PeerState::new(peer.clone(), requires_rdma, wake));
        let (backoff, history) = (Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), History::default());
        let manager = Self { endpoint, state: state.clone(), wakeups, call: call.clone(), backoff, history };
        scope.spawn(0, move || manager.run());
        state
    }

    async fn run(mut self) {
        while !self.endpoint.forget_if_idle(&self.state, IDLE_LIMIT) {
            self.state.setup.lock().review_refusal();
            let (session, phase) = self.current();
            session.iter().for_each(|session| session.group.renew_lease());
            let silences = session.as_ref().map_or(0, |session| session.group.status().history.silences);
            let is_sure = std::mem::replace(&mut self.history.silences, silences) == silences
                && phase == Phase::Settled;
            let outcome = match session.filter(|session| is_sure && self.is_whole(session)) {
                Some(session) => self.maintain(&session).await,
                None => self.repair().await,
            };
            if let Err(error) = outcome {
                tracing::debug!("no RDMA rails are made for now: {error}");
                self.state.update(|setup| {
                    setup.phase = Phase::Unreachable;
                    // A forked child can keep a dead process's queue pairs answering, so a refusal closes them.
                    let is_gone = self.state.peer.refuses();
                    let change = if is_gone { GroupState::close_all } else { GroupState::request_heartbeats };
                    setup.session.iter().for_each(|session| session.group.tell(change));
                    setup.session.take_if(|_| is_gone);
                });
            }
            self.wait().await;
        }
    }

    async fn maintain(&mut self, session: &PeerSession) -> Result<()> {
        session.disconnect(&self.step()).await?;
        if self.history.upgrades.try_better(session, &self.call, &mut self.history.record).await? {
            // The new rails are logged, though there are as many as before.
            self.history.reported = None;
            self.repair().await?;
        }
        Ok(())
    }

    fn current(&self) -> (Option<Arc<PeerSession>>, Phase) {
        let setup = self.state.setup.lock();
        (setup.session.clone(), setup.phase)
    }

    fn step(&self) -> Call {
        self.call.renewed(STEP_TIMEOUT)
    }

    fn is_whole(&self, session: &PeerSession) -> bool {
        session.group.status().primary_rails().count() >= self.history.possible
    }

    /// Waits until the next try is due, a rail is lost or silent, the first one is made, or a call asks for a try.
    async fn wait(&mut self) {
        let (session, phase) = self.current();
        let is_watched =
            |session: &Arc<PeerSession>| phase == Phase::Settled || session.group.status().has_rails();
        let Some(session) = session.filter(is_watched) else {
            // A peer that has gone is left alone until it is called again.
            let pause = if phase == Phase::Settled { RENEWAL } else { IDLE_LIMIT };
            return self.pause(pause).await;
        };
        let pause = match self.is_whole(&session) {
            true => self.history.upgrades.pause(&session).map_or(RENEWAL, |pause| pause.min(RENEWAL)),
            false => self.backoff.next_pause(),
        };
        let summary = |status: &Status| (status.primary_rails().count(), status.history.has_had_rails);
        let (had, has_had_any) = summary(&session.group.status());
        let pause = if has_had_any { pause } else { pause * NEVER_WORKED_FACTOR };
        let silences = self.history.silences;
        let differs = |status: &Status| {
            let (has, has_had) = summary(status);
            has < had || has_had != has_had_any || status.history.silences != silences
        };
        let lost =
            async { Some(session.group.until(|now| differs(now).then_some(now.history.faults)).await) };
        let other = async {
            self.pause(pause).await;
            None
        };
        let Some(faults) = or(lost, other).await else { return };
        let is_fault = std::mem::replace(&mut self.history.faults, faults) < faults;
        // Back off from a rail that connects but fails under load, or it would keep stalling calls.
        if is_fault
            && self.history.last_fault.replace(now()).is_some_and(|last| now() - last < 2 * LONGEST_PAUSE)
        {
            let pause = self.backoff.next_pause();
            return self.pause(pause).await;
        }
        self.backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    }

    /// Sleeps, unless a call asks for a try. One try answers all of the calls that have asked so far.
    async fn pause(&mut self, duration: Duration) {
        timeout(duration, self.wakeups.next()).await;
        while self.wakeups.try_recv().is_ok() {}
    }

    async fn repair(&mut self) -> Result<()> {
        let Some((session, mut theirs)) = self.exchange_ports().await? else { return Ok(()) };
        let ours = self.endpoint.survey().await?;
        let [here, there] = [&ours, &theirs].map(|ends| ends.iter().map(|end| end.port).collect());
        session.group.ask(move |state| state.close_inactive(here, there)).await;
        if let Some(place) = self.endpoint.ports.on_trial {
            let partner = partner(&ours, &theirs, place);
            theirs.retain(|end| Some(end.port) == partner);
        }
        let is_pinned = ours.iter().chain(&theirs).any(|end| end.ruled_out);
        let allowed =
            |ends: &[RailEnd]| ends.iter().filter(|end| !end.ruled_out).cloned().collect::<Vec<_>>();
        self.state.update(|setup| setup.requires_rdma = self.endpoint.ports.settings.strict || is_pinned);
        *session.secondaries.ends.write() =
            Arc::new(PortEnds { ours: allowed(&ours), theirs: allowed(&theirs) });
        let mut result = self.round(&session, &allowed(&ours), &allowed(&theirs), false).await?;
        while result.is_cut_short && !session.group.status().has_rails() {
            result = self.round(&session, &allowed(&ours), &allowed(&theirs), false).await?;
        }
        let failure = result
            .first_failure
            .unwrap_or_else(|| "the two ends have no active ports of one kind".to_owned());
        let mut refusal = None;
        if !session.group.status().history.has_had_rails {
            let working = if is_pinned {
                self.round(&session, &ours, &theirs, true).await?.working
            } else {
                Vec::new()
            };
            refusal = self.wrong_gid(&working, &failure).or_else(|| self.required_but(&failure));
        }
        if refusal.is_none() {
            self.report(&session, &failure);
        }
        self.settle(refusal);
        Ok(())
    }

    /// Returns the session and the peer's ports, or `None` if the peer has no RDMA or is this endpoint itself.
    async fn exchange_ports(&mut self) -> Result<Option<(Arc<PeerSession>, Vec<RailEnd>)>> {
        let (peer, process) = (self.state.peer.clone(), OnceLock::new());
        let options = RequestOptions { incarnation: Some(&process), ..RequestOptions::default() };
        let Ports { from, count, ends } =
            match peer.ask(&self.step(), options, ExchangePorts { from: self.endpoint.id }).await {
                Err(error) if error.kind() == ErrorKind::Protocol && process.get().is_some() => {
                    let refusal = self.required_but("it has no RDMA");
                    if self.history.reported.replace(0) != Some(0) && refusal.is_none() {
                        warn_throttled!("{peer} is reached over TCP, as it has no RDMA");
                    }
                    self.state.update(|setup| setup.session = None);
                    self.settle(refusal);
                    return Ok(None);
                }
                answer => answer?,
            };
        if from == self.endpoint.id {
            self.settle(None);
            return Ok(None);
        }
        let same = self.current().0.filter(|session| session.group.peer == from);
        let session = same.unwrap_or_else(|| {
            (self.history, self.backoff) = (History::default(), Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
            let (endpoint, process) = (self.endpoint.clone(), *process.get().expect("it has answered"));
            Arc::new(PeerSession {
                group: endpoint.group(from),
                endpoint,
                peer,
                process,
                secondaries: Arc::default(),
            })
        });
        self.history.possible = self.endpoint.ports.all.len().min(count.into());
        self.state.update(|setup| {
            let before = setup.session.replace(session.clone()).filter(|before| before.group.peer != from);
            before.iter().for_each(|before| before.group.tell(GroupState::close_all));
            if setup.phase != Phase::Settled || before.is_some() {
                (setup.phase, setup.refusal) = (Phase::Connecting(now()), None);
            }
        });
        Ok(Some((session, ends)))
    }

    async fn round(
        &mut self,
        session: &PeerSession,
        ours: &[RailEnd],
        theirs: &[RailEnd],
        is_trial: bool,
    ) -> Result<RoundResult> {
        let mut round = Round::new(ours, theirs, &self.history.record, self.endpoint.id.0);
        let (mut result, mut busy_waves) = (RoundResult::default(), 0);
        while busy_waves < MOST_BUSY_WAVES {
            let mut taken: Vec<_> =
                session.group.status().primary_rails().map(|rail| rail.slot.ports).collect();
            taken.extend(result.working.iter().map(Candidate::ports));
            session.group.renew_lease();
            let call = &self.step();
            let attempt = async |pair| (dial(session, call, &pair, 0, is_trial).await, pair);
            let mut wave: FuturesUnordered<_> = round.next_wave(&taken).into_iter().map(attempt).collect();
            if wave.is_empty() {
                break;
            }
            let (had, mut is_busy, mut broken) = (result.working.len(), false, Ok(()));
            while let Some((outcome, pair)) = wave.next().await {
                match outcome {
                    Ok(Attempt::Works) => result.working.push(pair),
                    Ok(Attempt::Fails(cause)) => _ = result.first_failure.get_or_insert(cause),
                    Ok(Attempt::Busy) => (is_busy, ()) = (true, round.again(pair)),
                    Err(error) => broken = Err(error),
                }
                self.state.update(|_| {});
            }
            if !is_trial && result.working.len() > had {
                self.history.record.extend(result.working.iter().map(|pair| (pair.ours.port, pair.rank)));
                self.report(session, result.first_failure.as_deref().unwrap_or("it was closed"));
            }
            broken?;
            if is_busy {
                busy_waves += 1;
                sleep(BUSY_PAUSE).await;
            }
        }
        Ok(RoundResult { is_cut_short: busy_waves == MOST_BUSY_WAVES, ..result })
    }

    fn settle(&self, refusal: Option<Error>) {
        self.state.update(|setup| {
            // A call may have seen the peer hang up meanwhile, and then the ports must be exchanged again.
            let is_doubted = matches!(setup.phase, Phase::ExchangingPorts(_)) && setup.session.is_some();
            (setup.phase, setup.refusal) = (if is_doubted { setup.phase } else { Phase::Settled }, refusal);
            setup.tried = now();
        });
    }

    /// Logs one line for each change in the number of rails.
    fn report(&mut self, session: &PeerSession, failure: &str) {
        let labels = session.rail_labels();
        let (peer, count, possible) = (&session.peer, labels.len(), self.history.possible);
        match self.history.reported.replace(count) {
            Some(before) if before == count => {}
            _ if self.endpoint.ports.on_trial.is_some() => {}
            _ if count == 0 => {
                warn_throttled!("{peer} is reached over TCP while no RDMA rail works; {failure}")
            }
            Some(before) if before > count => {
                warn_throttled!(
                    "{peer} has {count} of {possible} RDMA rails until the rest work again; {failure}"
                )
            }
            _ => tracing::info!("{peer} has {count} of {possible} RDMA rails: {}", labels.join("; ")),
        }
    }

    fn required_but(&self, failure: &str) -> Option<Error> {
        let message = format!("{}: RDMA is required, but no rail works; {failure}", self.state.peer);
        self.endpoint.ports.settings.strict.then(|| Error::new(ErrorKind::Unreachable, message))
    }

    fn wrong_gid(&self, working: &[Candidate], failure: &str) -> Option<Error> {
        let name =
            |pair: &Candidate| format!("{} here with {} there", describe(&pair.ours), describe(&pair.theirs));
        let (peer, working) = (&self.state.peer, working.iter().map(name).collect::<Vec<_>>().join("; "));
        (!working.is_empty()).then(|| {
            Error::invalid(format!(
                "{peer}: no RDMA rail works with the GID that MC_GID_INDEX pins ({failure}). \
                 Unset it on both hosts, or use GIDs that work: {working}"
            ))
        })
    }
}
