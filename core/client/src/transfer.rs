//! Moving a batch's bytes to or from its nodes, for puts and gets alike.

use std::ops::Range;
use std::sync::Arc;

use kvferry_link::{Call, Connection, Peer, Terms};
use kvferry_memory::Buffers;
use kvferry_shard::{Readable, Writable};
use kvferry_wire::{Access, ErrorKind, Keys, NodeInfo, Part, Pin, Result, Status, Statuses, Value};

use crate::Session;
use crate::batch::{Batch, check_answers};
use crate::health::PATIENCE;

/// The caller's side of the bytes.
pub(crate) enum Payload {
    Put(Buffers<Readable>, Pin),
    Get(Buffers<Writable>),
}

/// Some bytes of a value, and where they are in the caller's buffers.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub(crate) local: u64,
}

/// One key's value on one node.
struct Leg {
    key: usize,
    value: Value,
}

/// The legs that go to one node.
struct Route {
    node: Arc<NodeInfo>,
    /// Whether every one of its keys has somewhere else to go.
    has_choice: bool,
    /// Each with the index of its leg.
    spans: Vec<(usize, Span)>,
    bytes: u64,
}

/// One step of a batch: all of its legs, moved side by side.
#[derive(Default)]
pub(crate) struct Transfer {
    legs: Vec<Leg>,
    routes: Vec<Route>,
}

impl Transfer {
    pub(crate) fn add(
        &mut self,
        key: usize,
        value: Value,
        node: &Arc<NodeInfo>,
        has_choice: bool,
        spans: impl IntoIterator<Item = Span>,
    ) {
        let index = self.routes.iter().rposition(|route| route.node.id == node.id).unwrap_or_else(|| {
            self.routes.push(Route { node: node.clone(), has_choice: true, spans: Vec::new(), bytes: 0 });
            self.routes.len() - 1
        });
        let route = &mut self.routes[index];
        route.has_choice &= has_choice;
        for span in spans.into_iter().filter(|span| span.length > 0) {
            route.spans.push((self.legs.len(), span));
            route.bytes += span.length;
        }
        self.legs.push(Leg { key, value });
    }

    /// Gives the outcome of each leg, in the order of their adding. A leg is `Ok` only if all its parts are.
    pub(crate) async fn run<T>(
        self,
        session: &Session,
        call: &Call,
        batch: &Batch<'_, T>,
        payload: &Arc<Payload>,
    ) -> Result<Vec<Result<Status>>> {
        let (mut stripes, mut carried) = (Vec::new(), Vec::new());
        for route in self.routes.iter().filter(|route| route.bytes > 0) {
            let peer = session.node(&route.node)?;
            let mut spans = route.spans.iter().copied();
            let mut rest = None;
            for bytes in session.network.stripes(route.bytes) {
                let mut stripe = Stripe::new(call, &peer, route, payload);
                let legs = stripe.fill(bytes.end - bytes.start, &mut rest, &mut spans);
                for leg in legs.iter().map(|leg| &self.legs[*leg]) {
                    batch.push_qualified(leg.key, &mut stripe.request.keys);
                    stripe.request.values.push(leg.value);
                }
                stripes.push(stripe);
                carried.push((route.node.id, peer.clone(), legs));
            }
        }
        let bytes = self.routes.iter().map(|route| route.bytes).sum();
        let replies = session.network.spread(bytes, stripes.into_iter().map(|stripe| || stripe.run())).await;

        let mut outcomes = vec![Ok(Status::Ok); self.legs.len()];
        for ((node, peer, legs), reply) in carried.into_iter().zip(replies) {
            if let Err(error) = &reply
                && is_the_nodes_fault(error.kind())
                && call.check().is_ok()
            {
                session.health.report(&session.scope, call, node, peer, error);
            }
            for (position, leg) in legs.into_iter().enumerate() {
                if matches!(outcomes[leg], Ok(Status::Ok)) {
                    outcomes[leg] = reply.as_ref().map(|statuses| statuses[position]).map_err(Clone::clone);
                }
            }
        }
        Ok(outcomes)
    }
}

/// Whether another node might do better.
pub(crate) fn is_the_nodes_fault(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Timeout | ErrorKind::Unreachable | ErrorKind::Protocol)
}

/// One message to one node.
struct Stripe {
    call: Call,
    peer: Arc<Peer>,
    has_choice: bool,
    payload: Arc<Payload>,
    request: Access,
    /// For each part, its bytes in the caller's buffers.
    local: Vec<Range<u64>>,
}

impl Stripe {
    fn new(call: &Call, peer: &Arc<Peer>, route: &Route, payload: &Arc<Payload>) -> Self {
        let (write, pin) =
            if let Payload::Put(_, pin) = **payload { (true, pin) } else { (false, Pin::None) };
        let (values, parts, local) = Default::default();
        let request = Access { node: route.node.id, write, pin, keys: Keys::default(), values, parts };
        let (call, peer, payload) = (call.clone(), peer.clone(), payload.clone());
        Self { call, peer, has_choice: route.has_choice, payload, request, local }
    }

    /// Takes `bytes` of the spans, and gives the legs that they belong to. `rest` carries what is left of a
    /// span that was cut over to the next stripe.
    fn fill(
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

    async fn run(self) -> Result<Vec<Status>> {
        let Self { call, peer, has_choice, payload, request, local } = self;
        let (count, parts) = (request.values.len(), request.parts.clone());
        let (request, mut sources) = (request.into(), Vec::new());
        if let Payload::Put(buffers, _) = &*payload {
            local.iter().for_each(|bytes| buffers.select(bytes.clone(), &mut sources));
        }
        let talk = async |connection: &mut Connection| {
            let Statuses { statuses } = connection.ask(&request, &sources).await?;
            check_answers(count, statuses.len())?;
            if let Payload::Get(buffers) = &*payload {
                let mut sinks = Vec::with_capacity(local.len());
                let present =
                    parts.iter().zip(&local).filter(|(part, _)| statuses[part.value as usize] == Status::Ok);
                present.for_each(|(_, bytes)| buffers.select(bytes.clone(), &mut sinks));
                connection.receive_payload(&sinks).await?;
            }
            Ok(statuses)
        };
        peer.exchange(&call, Terms { patience: has_choice.then_some(PATIENCE), ..Terms::default() }, talk)
            .await
    }
}
