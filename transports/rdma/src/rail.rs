//! One rail as its group sees it: the chains of work requests that are in flight, and whether it still answers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::Control;
use crate::nic::{Completion, QUEUE_DEPTH, failed};
use crate::pairing::{Candidate, Slot};
use crate::plan::{CHUNK_SLICES, Plan};
use crate::queue_pair::{Event, RailQueue, Work};
use crate::schedule::RateEstimate;

/// Chunks leave this many places in the send queue free, for control messages and heartbeats.
const RESERVED_REQUESTS: usize = 16;
/// An idle rail is probed this often, so that a dead peer or cable is noticed.
const HEARTBEAT: Duration = Duration::from_secs(5);
const PROOF_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// This end dialled, and its proof is under way.
    Proving,
    /// The peer dialled, and has yet to say that its proof worked.
    Awaiting,
    /// It works, but was made only to test the pair of GIDs.
    Tried,
    Open,
}

/// What a chain of work requests was posted for.
pub(crate) enum WrContext {
    Chunk { transfer: usize, first_slice: usize, generation: Option<u64> },
    Control(Control),
    Proof { is_trial: bool },
    Heartbeat,
}

struct InFlightChain {
    context: WrContext,
    requests: usize,
    bytes: u64,
}

/// A connected queue pair, and what belongs to it.
pub(crate) struct QpResources {
    pub(crate) queue: Box<dyn RailQueue>,
    pub(crate) label: String,
    pub(crate) pair: Arc<Candidate>,
    /// How long its device repeats a packet.
    pub(crate) timeout: Duration,
}

/// What has happened since a rail's last completion.
#[derive(Default)]
pub(crate) struct Silence {
    pub(crate) total: Duration,
    /// The part of it in which other rails of its group answered.
    pub(crate) alone: Duration,
    /// The group's count of completions when this was last brought up to date.
    pub(crate) completions_seen: u64,
}

pub(crate) struct Rail {
    pub(crate) id: u32,
    pub(crate) slot: Slot,
    pub(crate) stage: Stage,
    pub(crate) qp: QpResources,
    pub(crate) rate: RateEstimate,
    pub(crate) queued_bytes: u64,
    /// The time of the last completion, or of the first post after the rail was idle.
    pub(crate) moved: Instant,
    pub(crate) silence: Silence,
    queued_requests: usize,
    in_flight: VecDeque<InFlightChain>,
}

impl Rail {
    pub(crate) fn new(id: u32, slot: Slot, stage: Stage, qp: QpResources, now: Instant) -> Self {
        Self {
            id,
            slot,
            stage,
            rate: RateEstimate::new(qp.pair.megabits()),
            qp,
            queued_bytes: 0,
            moved: now,
            silence: Silence::default(),
            queued_requests: 0,
            in_flight: VecDeque::new(),
        }
    }

    pub(crate) fn contexts(&self) -> impl Iterator<Item = &WrContext> {
        self.in_flight.iter().map(|chain| &chain.context)
    }

    pub(crate) fn takes_heartbeat(&self) -> bool {
        self.stage == Stage::Open && self.in_flight.is_empty()
    }

    pub(crate) fn takes_chunk(&self) -> bool {
        self.queued_bytes < self.rate.window_bytes()
            && self.queued_requests + CHUNK_SLICES + RESERVED_REQUESTS < QUEUE_DEPTH
    }

    pub(crate) fn takes_control(&self) -> bool {
        self.stage == Stage::Open && self.queued_requests < QUEUE_DEPTH
    }

    /// Returns when the rail must be polled or will need a heartbeat, unless an event comes first.
    pub(crate) fn due(&self) -> Option<Instant> {
        match self.stage {
            _ if !self.in_flight.is_empty() => self.qp.queue.due(),
            Stage::Open => Some(self.moved + HEARTBEAT),
            _ => Some(self.moved + PROOF_WAIT),
        }
    }

    /// Whether it has had nothing in flight for as long as its stage allows.
    pub(crate) fn has_idled(&self, now: Instant) -> bool {
        self.in_flight.is_empty() && self.due().is_some_and(|due| due <= now)
    }

    /// # Safety
    /// The plan's local memory must stay valid until the chunk has completed or the queue pair is closed.
    pub(crate) unsafe fn post_chunk(
        &mut self,
        plan: &Arc<Plan>,
        (slices, bytes): (ops::Range<usize>, u64),
        context: WrContext,
        now: Instant,
    ) {
        self.note(context, slices.len() + usize::from(plan.write), bytes, now);
        // SAFETY: the caller's promise.
        unsafe { self.qp.queue.post(Work::Chunk(plan.clone(), slices), now) };
    }

    pub(crate) fn post_control(&mut self, message: Control, now: Instant) {
        self.note(WrContext::Control(message), 1, 0, now);
        // SAFETY: it is no chunk.
        unsafe { self.qp.queue.post(Work::Word(message.to_word()), now) };
    }

    pub(crate) fn post_proof(&mut self, is_trial: bool, now: Instant) {
        self.note(WrContext::Proof { is_trial }, 2, 0, now);
        // SAFETY: it is no chunk.
        unsafe { self.qp.queue.post(Work::Proof, now) };
    }

    pub(crate) fn post_heartbeat(&mut self, now: Instant) {
        self.note(WrContext::Heartbeat, 1, 0, now);
        self.rate.forget();
        // SAFETY: it is no chunk.
        unsafe { self.qp.queue.post(Work::Heartbeat, now) };
    }

    fn note(&mut self, context: WrContext, requests: usize, bytes: u64, now: Instant) {
        if self.in_flight.is_empty() {
            self.moved = now;
        }
        self.queued_requests += requests;
        self.queued_bytes += bytes;
        self.in_flight.push_back(InFlightChain { context, requests, bytes });
    }

    pub(crate) fn poll(&mut self, into: &mut Vec<Event>, now: Instant) {
        self.qp.queue.poll(into, now);
        let done = into.iter().filter(|event| matches!(event, Event::Completed(Completion::Done))).count();
        if done > 0 {
            self.rate
                .observe(self.in_flight.iter().take(done).map(|chain| chain.bytes).sum(), now - self.moved);
            self.moved = now;
        } else if into.is_empty() && self.stage != Stage::Open && self.has_idled(now) {
            into.push(Event::Completed(failed("the peer has not proven it")));
        }
    }

    /// Removes the oldest chain, and returns what it was for.
    pub(crate) fn complete(&mut self) -> Option<WrContext> {
        let InFlightChain { context, requests, bytes } = self.in_flight.pop_front()?;
        self.queued_requests -= requests;
        self.queued_bytes -= bytes;
        Some(context)
    }
}
