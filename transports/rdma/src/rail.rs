//! One queue pair, and the chains of work requests that are in flight on it.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;

use crate::control::Control;
use crate::nic::{Completion, QUEUE_DEPTH, Queue, Request, failed};
use crate::pairing::{Candidate, Slot};
use crate::plan::{CHUNK_SLICES, Plan};
use crate::ports::SCRATCH_BYTES;
use crate::schedule::RateEstimate;

/// Chunks leave this many places in the send queue free, for control messages and heartbeats.
const RESERVED_REQUESTS: usize = 16;
/// A rail has failed if it has no completion for this long after its device should have given up.
const STALL_MARGIN: Duration = Duration::from_millis(1050);
/// The limit for a proof, however long the devices would repeat it.
const PROOF_STALL: Duration = Duration::from_millis(1500);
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
    pub(crate) queue: Box<dyn Queue>,
    /// A READ of a byte of the peer's scratch page into ours.
    pub(crate) probe: Request,
    pub(crate) label: String,
    pub(crate) pair: Arc<Candidate>,
    /// How long its device repeats a packet.
    pub(crate) timeout: Duration,
    /// It counts against the endpoint's limit on queue pairs until it is destroyed.
    pub(crate) _permit: SemaphoreGuardArc,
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
    queued_requests: usize,
    in_flight: VecDeque<InFlightChain>,
    pub(crate) is_armed: bool,
    /// Whether the device has refused a post. The next poll reports that as the rail's failure.
    is_refused: bool,
    chain: Vec<Request>,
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
            queued_requests: 0,
            in_flight: VecDeque::new(),
            is_armed: false,
            is_refused: false,
            chain: Vec::new(),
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

    /// Returns when the rail will have failed or will need a heartbeat, unless something completes first.
    pub(crate) fn due(&self) -> Instant {
        self.moved
            + match self.stage {
                _ if self.is_refused => Duration::ZERO,
                Stage::Proving => PROOF_STALL,
                _ if !self.in_flight.is_empty() => self.qp.timeout + STALL_MARGIN,
                Stage::Open => HEARTBEAT,
                _ => PROOF_WAIT,
            }
    }

    /// The chunk counts as posted even if the device refuses it, since it may have taken a part.
    ///
    /// # Safety
    /// The plan's local memory must stay valid until the chunk has completed or the rail is closed.
    pub(crate) unsafe fn post_chunk(
        &mut self,
        plan: &Plan,
        (slices, bytes): (ops::Range<usize>, u64),
        context: WrContext,
        now: Instant,
    ) {
        self.chain.clear();
        self.chain.extend(plan.requests(slices, self.slot.ports));
        // A write's completion says only that the peer's device has the bytes. A READ behind it completes only
        // when they have reached memory, even a GPU's or one with relaxed ordering.
        if let Some(&last) = self.chain.last().filter(|_| plan.write) {
            self.chain.push(Request { remote: last.remote, remote_key: last.remote_key, ..self.qp.probe });
        }
        self.note(context, self.chain.len(), bytes, now);
        // SAFETY: the caller vouches for the plan's memory, and the scratch page outlives every rail.
        self.is_refused |= unsafe { self.qp.queue.post(&self.chain) }.is_err();
    }

    pub(crate) fn post_control(&mut self, message: Control, now: Instant) {
        self.note(WrContext::Control(message), 1, 0, now);
        self.is_refused |= self.qp.queue.send(message.to_word()).is_err();
    }

    /// Tests the path with a full packet each way.
    pub(crate) fn post_proof(&mut self, is_trial: bool, now: Instant) {
        let read = Request { length: SCRATCH_BYTES, ..self.qp.probe };
        self.note(WrContext::Proof { is_trial }, 2, 0, now);
        // SAFETY: the scratch page outlives every rail.
        self.is_refused |= unsafe { self.qp.queue.post(&[Request { write: true, ..read }, read]) }.is_err();
    }

    pub(crate) fn post_heartbeat(&mut self, now: Instant) {
        self.note(WrContext::Heartbeat, 1, 0, now);
        self.rate.forget();
        // SAFETY: the scratch page outlives every rail.
        self.is_refused |= unsafe { self.qp.queue.post(&[self.qp.probe]) }.is_err();
    }

    fn note(&mut self, context: WrContext, requests: usize, bytes: u64, now: Instant) {
        if self.in_flight.is_empty() {
            self.moved = now;
        }
        self.queued_requests += requests;
        self.queued_bytes += bytes;
        self.in_flight.push_back(InFlightChain { context, requests, bytes });
    }

    /// Collects the completions. A refused post and a stall are reported as failures among them.
    pub(crate) fn poll(&mut self, into: &mut Vec<Completion>, now: Instant) {
        // The queue is not polled then, because a later chain's completion would pass for the refused one's.
        if self.is_refused {
            return into.push(failed("the device takes no more requests"));
        }
        self.qp.queue.poll(into);
        let done = into.iter().filter(|completion| **completion == Completion::Done).count();
        if done > 0 {
            self.rate
                .observe(self.in_flight.iter().take(done).map(|chain| chain.bytes).sum(), now - self.moved);
            self.moved = now;
        } else if into.is_empty() && self.due() <= now && !self.takes_heartbeat() {
            into.push(failed("it has stalled, and the peer does not answer on it"));
        }
    }

    /// Removes the oldest chain, and returns what it was for.
    pub(crate) fn complete(&mut self) -> Option<WrContext> {
        let InFlightChain { context, requests, bytes } = self.in_flight.pop_front()?;
        self.queued_requests -= requests;
        self.queued_bytes -= bytes;
        Some(context)
    }

    /// Arms the completion queue. Returns true if it was not armed, since a completion may then have no event.
    pub(crate) fn arm(&mut self) -> bool {
        let had_to = !std::mem::replace(&mut self.is_armed, true);
        if had_to {
            self.qp.queue.arm();
        }
        had_to
    }
}
