//! Connecting one queue pair, at the end that dials and at the end that accepts.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_lock::SemaphoreGuardArc;
use kvferry_rpc::Call;
use kvferry_shard::{now, unblock};
use kvferry_wire::{ConnectQp, Error, ErrorKind, QpConnected, QueueEnd, RailEnd, Result};
use scopeguard::{ScopeGuard, guard};

use crate::control::NUMBER_MASK;
use crate::endpoint::Endpoint;
use crate::nic::{Path, Queue, Request};
use crate::pairing::{Candidate, Slot, reason};
use crate::qp_proxy::QpProxy;
use crate::queue_pair::{QueuePair, RailQueue};
use crate::rail::{QpResources, Stage};
use crate::rail_group::RailGroup;
use crate::session::PeerSession;
use crate::survey::describe;

const PACKET_NUMBERS: u32 = 1 << 24;
/// The limit for each request of the set-up.
pub(crate) const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// Connecting looks up the neighbour's link address, which may time out while a whole cluster starts.
const CONNECT_TRIES: u32 = 3;

pub(crate) enum Attempt {
    Works,
    /// Another rail has the slot, or is getting it.
    Busy,
    Fails(String),
}

struct UnconnectedQp {
    queue: Box<dyn Queue>,
    /// The shard that will own it, and what its events carry.
    shard: usize,
    token: u64,
    permit: SemaphoreGuardArc,
    end: QueueEnd,
    local_scratch_key: u32,
}

/// Tries a pair of GIDs, and keeps the rail unless it is a trial. An error comes from TCP, not from the pair.
pub(crate) async fn dial(
    session: &PeerSession,
    call: &Call,
    pair: &Candidate,
    index: u8,
    is_trial: bool,
) -> Result<Attempt> {
    let (group, id) = (&*session.group, fastrand::u32(..=NUMBER_MASK));
    let slot = Slot { ports: pair.ports(), index };
    let close_on_drop = guard(id, |id| group.tell(move |state| state.close(id)));
    if !group.ask(move |state| state.claim(id, slot)).await {
        ScopeGuard::into_inner(close_on_drop);
        return Ok(Attempt::Busy);
    }
    let qp = match negotiate(session, call, pair, id, index).await {
        Ok(Some(qp)) => qp,
        Ok(None) => return Ok(Attempt::Busy),
        Err(error) if error.kind() == ErrorKind::System => {
            return Ok(Attempt::Fails(format!("{}: {error}", label(&pair.ours, &pair.theirs))));
        }
        Err(error) => return Err(error),
    };
    if !group.ask(move |state| state.install(id, qp, is_trial, now())).await {
        return Ok(Attempt::Busy);
    }
    let outcome = group.until(|status| match status.stage(id) {
        Some(Stage::Proving) => None,
        Some(_) => Some(Attempt::Works),
        None => Some(Attempt::Fails(
            status.history.failures.get(&slot.ports.0).map_or("it was closed", |why| why).to_owned(),
        )),
    });
    let outcome = outcome.await;
    if !is_trial {
        ScopeGuard::into_inner(close_on_drop);
    }
    Ok(outcome)
}

async fn negotiate(
    session: &PeerSession,
    call: &Call,
    pair: &Candidate,
    rail: u32,
    index: u8,
) -> Result<Option<QpResources>> {
    let PeerSession { endpoint, group, .. } = session;
    let unconnected = make_queue(endpoint, group, pair.ours.port).await?;
    let closed = group.status().disconnecting.clone();
    let (dialler, listener, queue) = (pair.ours.clone(), pair.theirs.clone(), unconnected.end.clone());
    let request =
        ConnectQp { from: endpoint.id, rail, dialler, listener, queue, closed: closed.clone(), index };
    let QpConnected { queue } = session.ask(call, request).await?;
    group.tell(move |state| state.closed_by_peer(&closed));
    let Some(theirs) = queue else { return Ok(None) };
    group.tell(move |state| state.learn(theirs.generation));
    connect(endpoint, group, unconnected, pair.clone(), theirs).await.map(Some)
}

pub(crate) async fn accept(endpoint: &Endpoint, request: ConnectQp) -> Result<QpConnected> {
    let ConnectQp { from, rail, dialler: theirs, listener: ours, queue, closed, index } = request;
    let is_it = |end: &RailEnd| (end.port, end.gid_index, end.gid) == (ours.port, ours.gid_index, ours.gid);
    if rail > NUMBER_MASK || !endpoint.survey().await?.iter().any(is_it) {
        return Err(Error::system(&format!("use {}", describe(&ours)), "it is no longer there"));
    }
    let group = endpoint.group(from);
    let (slot, yields) = (Slot { ports: (ours.port, theirs.port), index }, endpoint.id > from);
    let close_on_drop = guard(rail, |id| group.tell(move |state| state.close(id)));
    let is_admitted = group.ask(move |state| {
        state.closed_by_peer(&closed);
        state.learn(queue.generation);
        state.admit(rail, slot, yields)
    });
    if !is_admitted.await {
        ScopeGuard::into_inner(close_on_drop);
        return Ok(QpConnected { queue: None });
    }
    let unconnected = make_queue(endpoint, &group, ours.port).await?;
    let end = unconnected.end.clone();
    let qp = connect(endpoint, &group, unconnected, Candidate::accepted(ours, theirs), queue).await?;
    let is_installed = group.ask(move |state| state.install(rail, qp, false, now())).await;
    ScopeGuard::into_inner(close_on_drop);
    Ok(QpConnected { queue: is_installed.then_some(end) })
}

/// The rail must be claimed first, so that an invalidation newer than the generation read here waits for it.
async fn make_queue(endpoint: &Endpoint, group: &RailGroup, port: u8) -> Result<UnconnectedQp> {
    let context = endpoint.ports.all[usize::from(port)].context();
    let shard = group.shards_of_ports[usize::from(port)];
    let (permit, channel) = (endpoint.qp_permit()?, endpoint.channel(shard, port, &context)?);
    let token = if shard == group.shard { group.peer.0 } else { fastrand::u64(..) };
    let port = &endpoint.ports.all[usize::from(port)];
    let (number, partition) = (port.number, endpoint.ports.settings.partition);
    let queue = unblock(move || channel.queue(number, partition, token)).await?;
    let queue =
        queue.map_err(|cause| Error::system(&format!("make a queue pair on {}", port.device), cause))?;
    let end = QueueEnd {
        number: queue.number(),
        first_packet: fastrand::u32(..PACKET_NUMBERS),
        scratch: endpoint.ports.scratch.address(),
        scratch_key: context.scratch_keys.remote,
        generation: endpoint.regions.generation(),
    };
    Ok(UnconnectedQp { queue, shard, token, permit, end, local_scratch_key: context.scratch_keys.local })
}

async fn connect(
    endpoint: &Endpoint,
    group: &RailGroup,
    unconnected: UnconnectedQp,
    pair: Candidate,
    peer: QueueEnd,
) -> Result<QpResources> {
    let UnconnectedQp { mut queue, shard, token, permit, end, local_scratch_key } = unconnected;
    let (ports, timeout) = (endpoint.ports.clone(), endpoint.ports.settings.timeout());
    let (label, pair) = (label(&pair.ours, &pair.theirs), Arc::new(pair));
    let ends = pair.clone();
    let connect = move || -> Result<_> {
        let Candidate { ours, theirs, .. } = &*ends;
        let path = Path {
            ours,
            theirs,
            their_number: peer.number,
            our_first_packet: end.first_packet,
            their_first_packet: peer.first_packet,
            traffic_class: ports.all[usize::from(ours.port)].traffic_class.unwrap_or(0),
            service_level: ports.settings.service_level,
            timeout,
        };
        connect_patiently(&mut *queue, &path).map_err(|cause| Error::system("find a way there", cause))?;
        let probe = Request {
            write: false,
            local: end.scratch,
            remote: peer.scratch,
            length: 1,
            local_key: local_scratch_key,
            remote_key: peer.scratch_key,
        };
        Ok(QueuePair::new(queue, ends.ports(), probe, permit))
    };
    let connected = unblock(connect).await??;
    let queue: Box<dyn RailQueue> = if shard == group.shard {
        Box::new(connected)
    } else {
        let proxy = QpProxy::start((&endpoint.scope, shard), (connected, token), group.waker()).await;
        Box::new(proxy.ok_or_else(|| Error::new(ErrorKind::Closed, "closed"))?)
    };
    Ok(QpResources { queue, label, pair, timeout })
}

fn connect_patiently(queue: &mut dyn Queue, path: &Path<'_>) -> io::Result<()> {
    for _ in 1..CONNECT_TRIES {
        match queue.connect(path) {
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {}
            outcome => return outcome,
        }
    }
    queue.connect(path)
}

fn label(ours: &RailEnd, theirs: &RailEnd) -> String {
    let reason = reason(ours, theirs).map(|reason| format!("{reason}, ")).unwrap_or_default();
    format!("{} to {} [{reason}MTU {}]", describe(ours), describe(theirs), ours.mtu.min(theirs.mtu))
}
