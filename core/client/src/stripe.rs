//! One message to one node, with its bytes as a payload, as an offer, or through the node's pool.

use std::ops::Range;
use std::sync::Arc;

use kvferry_link::{Call, Connection, Local, Peer, Route, Terms};
use kvferry_memory::{Buffers, PoolView, is_on_host};
use kvferry_metrics::Path;
use kvferry_shard::{Readable, Sink, Source, Writable, note_peers_small_calls};
use kvferry_wire::limits::KIB;
use kvferry_wire::{Access, Extents, Keys, Message, Moved, NodeId, Part, Pin, Result, Served, Status, Value};

use crate::batch::check_answers;
use crate::crew::Crew;
use crate::health::{LAST_PATIENCE, PATIENCE};

/// Fewer bytes pass through the socket sooner than a further round trip would take.
const LEAST_MAPPED_BYTES: u64 = 64 * KIB;

/// The caller's side of the bytes.
pub(crate) enum Payload {
    /// With the number of replicas that was asked for.
    Put(Buffers<Readable>, Pin, u8),
    Get(Buffers<Writable>),
}

/// Some of a payload. One of the two is empty.
#[derive(Default)]
pub(crate) struct Pieces<'a> {
    pub(crate) sources: Vec<Source<'a>>,
    pub(crate) sinks: Vec<Sink<'a>>,
}

impl Payload {
    pub(crate) fn pieces(&self, bytes: impl Iterator<Item = Range<u64>>) -> Pieces<'_> {
        let mut pieces = Pieces::default();
        match self {
            Self::Put(buffers, ..) => bytes.for_each(|bytes| buffers.select(bytes, &mut pieces.sources)),
            Self::Get(buffers) => bytes.for_each(|bytes| buffers.select(bytes, &mut pieces.sinks)),
        }
        pieces
    }
}

impl Pieces<'_> {
    pub(crate) fn is_on_host(&self) -> bool {
        is_on_host(&self.sources) && is_on_host(&self.sinks)
    }

    pub(crate) fn local(&self) -> Local<'_> {
        if self.sinks.is_empty() { Local::From(&self.sources) } else { Local::Into(&self.sinks) }
    }
}

/// Some bytes of a value, and where they are in the caller's buffers.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub(crate) local: u64,
}

impl Span {
    pub(crate) fn local_bytes(&self) -> Range<u64> {
        self.local..self.local + self.length
    }
}

pub(crate) struct Delivery {
    pub(crate) statuses: Vec<Status>,
    pub(crate) path: Path,
    pub(crate) bytes: u64,
}

pub(crate) struct Stripe {
    call: Call,
    peer: Arc<Peer>,
    direct: Option<Arc<dyn Route>>,
    has_choice: bool,
    payload: Arc<Payload>,
    pub(crate) request: Access,
    /// For each part, its bytes in the caller's buffers.
    local: Vec<Range<u64>>,
}

impl Stripe {
    pub(crate) fn new(
        call: &Call,
        peer: &Arc<Peer>,
        direct: Option<Arc<dyn Route>>,
        node: NodeId,
        has_choice: bool,
        payload: &Arc<Payload>,
    ) -> Self {
        let (write, pin, replicas) = match **payload {
            Payload::Put(_, pin, replicas) => (true, pin, replicas),
            Payload::Get(_) => (false, Pin::None, 0),
        };
        let (values, parts, local) = Default::default();
        let request = Access {
            node,
            write,
            pin,
            keys: Keys::default(),
            values,
            parts,
            offer: None,
            mapped: false,
            replicas,
        };
        let (call, peer, payload) = (call.clone(), peer.clone(), payload.clone());
        Self { call, peer, direct, has_choice, payload, request, local }
    }

    /// Adds a whole value, whose bytes are all of the payload.
    pub(crate) fn with_whole(mut self, key: Keys, value: Value) -> Self {
        (self.request.keys, self.request.values) = (key, vec![value]);
        self.request.parts.push(Part { value: 0, offset: 0, length: value.size });
        self.local.push(0..value.size);
        self
    }

    /// Takes `bytes` of the spans, and gives the legs that they belong to. `rest` carries what is left of a
    /// span that was cut over to the next stripe.
    pub(crate) fn fill(
        &mut self,
        mut bytes: u64,
        rest: &mut Option<(usize, Span)>,
        spans: &mut impl Iterator<Item = (usize, Span)>,
    ) -> Vec<usize> {
        let mut legs = Vec::new();
        while bytes > 0 {
            let (leg, span) = rest.take().or_else(|| spans.next()).expect("the stripes add up to the spans");
            let length = span.length.min(bytes);
            if legs.last() != Some(&leg) {
                legs.push(leg);
            }
            self.request.parts.push(Part { value: legs.len() as u32 - 1, offset: span.offset, length });
            self.local.push(span.local..span.local + length);
            bytes -= length;
            if length < span.length {
                let (offset, local) = (span.offset + length, span.local + length);
                *rest = Some((leg, Span { offset, length: span.length - length, local }));
            }
        }
        legs
    }

    pub(crate) async fn run(self) -> Result<Delivery> {
        let Self { call, peer, direct, has_choice, payload, request, local } = self;
        let message = Message::Access(request);
        let Message::Access(request) = &message else { unreachable!("it was just made") };
        let pieces = payload.pieces(local.iter().cloned());
        let bytes: u64 = local.iter().map(|bytes| bytes.end - bytes.start).sum();
        let talk = async |connection: &mut Connection| {
            if let Some(direct) = &direct
                && let Some(statuses) =
                    Box::pin(offer(&**direct, request, pieces.local(), connection)).await?
            {
                return Ok((statuses, Path::Rdma));
            }
            if bytes >= LEAST_MAPPED_BYTES
                && let Some(pool) = connection.pool().await?
            {
                let crew = pieces.is_on_host().then(|| Crew::recruit(peer.network(), bytes)).flatten();
                let copy = copy_through(&pool, crew, request, &payload, &local, connection);
                return Ok((Box::pin(copy).await?, Path::Local));
            }
            let statuses = statuses_of(request, connection.ask_in_place(&message, &pieces.sources).await?)?;
            if statuses.iter().all(|status| *status == Status::Ok) {
                connection.receive_payload(&pieces.sinks).await?;
            } else if !request.write {
                let present = present(request, &statuses, local.iter().cloned());
                connection.receive_payload(&payload.pieces(present).sinks).await?;
            }
            Ok((statuses, connection.path()))
        };
        let patience = has_choice.then_some(PATIENCE).or((!request.write).then_some(LAST_PATIENCE));
        let terms = Terms { bytes, patience, ..Terms::default() };
        let (statuses, path) = peer.exchange(&call, terms, talk).await?;
        Ok(Delivery { bytes: request.bytes_with(&statuses), statuses, path })
    }
}

/// Has the node move the bytes. `None` means that they must go as a payload after all.
///
/// Each attempt has a loan of its own, so a node that gets to an abandoned one later finds it shut.
async fn offer(
    direct: &dyn Route,
    request: &Access,
    local: Local<'_>,
    connection: &mut Connection,
) -> Result<Option<Vec<Status>>> {
    let Some((offer, mut loan)) = direct.lend(local).await? else { return Ok(None) };
    let with_offer = Access { offer: Some(offer), ..request.clone() };
    let Moved { statuses, closed, declined } = connection.ask(&with_offer.into(), &[]).await?;
    loan.answered(&closed);
    if declined {
        return Ok(None);
    }
    check_answers(request.values.len(), statuses.len())?;
    loan.collect(&present(request, &statuses, request.part_bytes()).collect::<Vec<_>>()).await?;
    Ok(Some(statuses))
}

/// Copies the bytes between the caller's buffers and the extents that the node holds meanwhile.
async fn copy_through(
    pool: &Arc<PoolView>,
    crew: Option<Crew>,
    request: &Access,
    payload: &Arc<Payload>,
    local: &[Range<u64>],
    connection: &mut Connection,
) -> Result<Vec<Status>> {
    let mapped = Access { mapped: true, ..request.clone() };
    let Extents { statuses, extents } = connection.ask(&mapped.into(), &[]).await?;
    let copy = async |_: &Connection| {
        check_answers(request.values.len(), statuses.len())?;
        let local = present(request, &statuses, local.iter().cloned());
        if let Some(crew) = crew {
            return crew.copy((payload, local), (pool, &extents)).await;
        }
        let pieces = payload.pieces(local);
        match request.write {
            true => pool.write(&pieces.sources, &extents).await,
            false => pool.read(&extents, &pieces.sinks).await,
        }
    };
    statuses_of(request, connection.release_after(copy).await?)
}

fn statuses_of(request: &Access, Served { statuses, has_small_calls }: Served) -> Result<Vec<Status>> {
    if has_small_calls {
        note_peers_small_calls();
    }
    check_answers(request.values.len(), statuses.len())?;
    Ok(statuses)
}

/// Of one thing for each part, those whose value is there.
fn present<T>(
    request: &Access,
    statuses: &[Status],
    things: impl Iterator<Item = T>,
) -> impl Iterator<Item = T> {
    let is_there = |part: &Part| statuses[part.value as usize] == Status::Ok;
    request.parts.iter().zip(things).filter_map(move |(part, thing)| is_there(part).then_some(thing))
}
