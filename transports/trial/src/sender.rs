//! The end that sends samples and times them.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_lock::Semaphore;
use futures_util::future::join_all;
use kvferry_dataplane::{Backend, Pieces, Plan};
use kvferry_memory::{Buffers, Mapping, RemoteAccess};
use kvferry_rdma::{Endpoint, PeerSession};
use kvferry_rpc::{Address, Call, Connection, Network, Peer, Peers, RequestOptions, Scope};
use kvferry_shard::{Readable, now, timeout, unblock};
use kvferry_wire::limits::{KIB, PROBES_AT_ONCE, SAMPLE_BYTES, SAMPLE_LANES};
use kvferry_wire::{
    Done, Error, ErrorKind, NodeId, NodeInfo, Outcome, Range, Result, Role, Sample, Trial, Tried,
};

use crate::gpus::{self, TrialGpus};
use crate::pattern::{self, PERIOD};

/// The first sample is several packets of any MTU, and soon over on the slowest link. Samples grow while they are quick.
const FIRST_SAMPLE_BYTES: u64 = 64 * KIB;

pub(crate) struct Sender {
    network: Network,
    /// Timed trials take turns, because two would halve each other's rate.
    timed: Arc<Semaphore>,
    probes: Arc<Semaphore>,
}

impl Sender {
    pub(crate) fn new(network: &Network) -> Self {
        // Within a host too, it is the network that is on trial.
        let network = Network { local: None, ..network.clone() };
        let [timed, probes] = [1, PROBES_AT_ONCE as usize].map(|turns| Arc::new(Semaphore::new(turns)));
        Self { network, timed, probes }
    }

    /// Returns an outcome for each peer. The trial stops if the future is dropped.
    pub(crate) async fn run(
        &self,
        trial: Trial,
        rdma: Option<Arc<Endpoint>>,
        gpus: Option<Arc<dyn TrialGpus>>,
    ) -> Result<Tried> {
        let addresses = trial.peers.iter().map(|peer| Address::parse_peer(&peer.address, 0));
        let addresses: Vec<_> = addresses.collect::<Result<_>>()?;
        let asker = Arc::new(());
        let wanted = Arc::downgrade(&asker);
        let turns = if trial.duration_ms == 0 { &self.probes } else { &self.timed };
        let turn = timeout(Duration::from_millis(trial.patience_ms), turns.acquire_arc()).await;
        let busy = || Error::new(ErrorKind::Timeout, "it is busy with someone else's trial; try again later");
        let (turn, network) = (turn.ok_or_else(busy)?, self.network.clone());
        // Opening a port, registering memory and closing a scope all block.
        unblock(move || {
            let (_turn, peers) = (turn, addresses.len());
            run(&network, rdma, gpus.as_deref(), trial, addresses, &wanted)
                .unwrap_or_else(|error| vec![failed(&error); peers])
        })
        .await
        .map(|outcomes| Tried { outcomes })
    }
}

fn failed(error: &Error) -> Outcome {
    Outcome { failure: error.to_string(), ..Outcome::default() }
}

/// Everything is made anew, so that no earlier connection, alternate address or rail stands in for the one on trial.
fn run(
    network: &Network,
    rdma: Option<Arc<Endpoint>>,
    gpus: Option<&dyn TrialGpus>,
    trial: Trial,
    addresses: Vec<Address>,
    wanted: &Weak<()>,
) -> Result<Vec<Outcome>> {
    let scope = Scope::new("trial", network.shards.clone());
    let (port, gpu) = gpus::split(&trial.port);
    let rdma = match rdma {
        _ if trial.port.is_empty() => None,
        Some(rdma) => Some(rdma.isolate(port, &scope)?),
        None => return Err(Error::invalid("it has no RDMA")),
    };
    let [duration, idle_timeout] = [trial.duration_ms, trial.patience_ms].map(Duration::from_millis);
    let mut memory =
        Mapping::new(PERIOD as u64 + if duration.is_zero() { FIRST_SAMPLE_BYTES } else { SAMPLE_BYTES })?;
    pattern::fill(memory.as_mut_slice());
    let all = Range { address: 0, length: memory.length() };
    let source = Arc::new(match gpu {
        Some(gpu) => gpus.ok_or_else(gpus::absent)?.upload(gpu, memory.as_mut_slice())?,
        None => Buffers::of(&Arc::new(memory), [all].into_iter())?,
    });
    let whole = source.descriptor().spans().next().expect("it has one piece");

    let peers = Peers::new(network, Role::Node, &scope);
    let (device, pattern) = (rdma.clone(), source.clone());
    let work = scope.operation(async move |call| {
        let test = async |(info, address): (&NodeInfo, &Address)| {
            let (call, peer, source) = (call.clone(), peers.get(address), pattern.clone());
            let link = Link { call, to: info.id, peer, session: None, source, idle_timeout };
            link.test(device.as_deref(), duration).await.unwrap_or_else(|error| failed(&error))
        };
        Ok(join_all(trial.peers.iter().zip(&addresses).map(test)).await)
    });
    let registered = rdma.iter().try_for_each(|rdma| rdma.register(&[(whole, RemoteAccess::Read)]));
    let work = work.timeout(2 * duration + 3 * idle_timeout);
    let outcomes = registered.and_then(|()| work.wait_unless(|| wanted.strong_count() == 0));
    scope.close();
    rdma.iter().for_each(|rdma| rdma.close());
    outcomes
}

/// The path to one peer, over one rail or else TCP.
struct Link {
    call: Call,
    to: NodeId,
    peer: Arc<Peer>,
    session: Option<Arc<PeerSession>>,
    source: Arc<Buffers<Readable>>,
    idle_timeout: Duration,
}

impl Link {
    /// Times the link for `duration`, or only checks that it works if that is zero.
    async fn test(mut self, rdma: Option<&Endpoint>, duration: Duration) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        let mut lanes = Plan::on_every_shard(self.peer.network()).width(SAMPLE_BYTES) as u64;
        if let Some(rdma) = rdma {
            let session = self.connect(rdma).await?;
            (outcome.path, outcome.megabits) = (session.rail_labels().concat(), session.megabits());
            if !duration.is_zero() {
                session.fill_ports(&self.call).await;
            }
            (self.session, lanes) = (Some(session), SAMPLE_LANES);
        }
        let (link, is_tcp) = (Arc::new(self), rdma.is_none());
        if duration.is_zero() {
            // A rail needs no sample, because connecting it has sent a full packet each way.
            link.send_on_lanes(is_tcp.into(), Duration::ZERO, true, &mut outcome).await?;
            return Ok(outcome);
        }
        // An untimed round makes the connections, and the receiver's memory.
        link.send_on_lanes(lanes, Duration::ZERO, true, &mut outcome).await?;
        // A CPU cannot compare as fast as a device delivers, so a rail is timed first and checked afterwards.
        let started = now();
        outcome.timed_bytes = link.send_on_lanes(lanes, duration, is_tcp, &mut outcome).await?;
        outcome.microseconds = (now() - started).as_micros() as u64;
        if !is_tcp {
            link.send_on_lanes(lanes, duration / 4, true, &mut outcome).await?;
        }
        Ok(outcome)
    }

    async fn connect(&self, rdma: &Endpoint) -> Result<Arc<PeerSession>> {
        let Self { call, peer, idle_timeout: limit, .. } = self;
        let why = format!("{peer}: no rail came up in {limit:.1?}; check the cable, the switch and the GIDs");
        let session = timeout(*limit, rdma.session(call, peer, false)).await.unwrap_or(Ok(None))?;
        session.ok_or_else(|| Error::new(ErrorKind::Unreachable, why))
    }

    /// Sends samples on several lanes at once, and returns how many bytes arrived.
    async fn send_on_lanes(
        self: &Arc<Self>,
        lanes: u64,
        duration: Duration,
        compare: bool,
        outcome: &mut Outcome,
    ) -> Result<u64> {
        let start = |lane| {
            let link = self.clone();
            let send = async move || link.send_for(duration, (lane % SAMPLE_LANES) as u8, compare).await;
            self.peer.network().shards.run(lane as usize, send)
        };
        let mut arrived = 0;
        for sent in join_all((0..lanes).map(start)).await {
            let (bytes, wrong) = sent?;
            arrived += bytes;
            outcome.wrong_bytes += wrong;
        }
        outcome.compared_bytes += if compare { arrived } else { 0 };
        Ok(arrived)
    }

    /// Sends at least one sample. Returns their bytes, and how many of those arrived wrong.
    async fn send_for(&self, duration: Duration, lane: u8, compare: bool) -> Result<(u64, u64)> {
        let (started, mut bytes, mut sent, mut wrong) = (now(), FIRST_SAMPLE_BYTES, 0, 0);
        while sent == 0 || now() - started < duration {
            let (before, start) = (now(), fastrand::u32(..PERIOD as u32));
            wrong +=
                self.send(Sample { to: self.to, start, bytes, lane, compare, offer: None }).await?.min(bytes);
            sent += bytes;
            if now() - before < (duration / 16).min(self.idle_timeout / 16) {
                bytes = SAMPLE_BYTES.min(2 * bytes);
            }
        }
        Ok((sent, wrong))
    }

    async fn send(&self, sample: Sample) -> Result<u64> {
        let (start, mut pieces) = (u64::from(sample.start), Pieces::default());
        self.source.select(start..start + sample.bytes, &mut pieces.sources);
        let talk = async |connection: &mut Connection| {
            let Some(session) = &self.session else {
                return connection.ask(&sample, &pieces.sources).await;
            };
            let lost = || Error::new(ErrorKind::Unreachable, "the rail failed under load");
            let (remote, mut guard) = session.expose(&pieces).await?.ok_or_else(lost)?;
            if guard.is_staged() {
                guard.release(&[]);
                let why = "GPUDirect does not work for this GPU and port; see the sender's log, and run `kvferry doctor` there";
                return Err(Error::new(ErrorKind::Unreachable, why));
            }
            let done: Done = connection.ask(&Sample { offer: Some(remote), ..sample.clone() }, &[]).await?;
            guard.release(&[]);
            Ok(done)
        };
        let idle_timeout = Some(self.idle_timeout);
        let options = RequestOptions { bytes: SAMPLE_BYTES, idle_timeout, ..RequestOptions::default() };
        Ok(self.peer.exchange(&self.call, options, talk).await?.count)
    }
}
