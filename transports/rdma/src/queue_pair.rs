//! What the shard that owns a queue pair does with it: building work requests, posting, polling and arming.
#![allow(unsafe_code)]

use std::ops;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::SemaphoreGuardArc;

use crate::nic::{Completion, Queue, Request, failed};
use crate::plan::Plan;
use crate::ports::SCRATCH_BYTES;

/// A queue pair that has work and completes none reports that this often.
pub(crate) const SILENCE_STEP: Duration = Duration::from_millis(200);
/// While chunks complete this close together, a shard polls instead of taking an interrupt for each. A MiB lasts
/// 21 µs at 400 Gb/s.
pub(crate) const POLL_WINDOW: Duration = Duration::from_micros(100);

/// One chain of work requests, with one completion.
pub(crate) enum Work {
    Chunk(Arc<Plan>, ops::Range<usize>),
    Word(u32),
    /// A full packet each way.
    Proof,
    Heartbeat,
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Completed(Completion),
    /// The owner has watched it for another [`SILENCE_STEP`], so a shard that lost its core never blames the network.
    Silent,
}

/// A rail's queue pair as its group sees it, on the group's own shard or on another.
pub(crate) trait RailQueue: Send {
    /// # Safety
    /// A chunk's local memory must stay valid until it has completed, or until `is_closed` has returned true.
    unsafe fn post(&mut self, work: Work, now: Instant);
    fn poll(&mut self, into: &mut Vec<Event>, now: Instant);
    /// Asks for an event at the next completion. Returns true if it must be polled again before waiting.
    fn arm(&mut self) -> bool;
    /// Call it after reading an event. Until then, some devices ignore a request for the next.
    fn disarm(&mut self);
    /// Returns when it must be polled if no event comes first.
    fn due(&self) -> Option<Instant>;
    fn is_on_another_shard(&self) -> bool;
    fn close(&mut self);
    /// After `close`, whether all of its DMA has stopped.
    fn is_closed(&mut self) -> bool;
}

pub(crate) struct QueuePair {
    queue: Box<dyn Queue>,
    /// Our port and the peer's.
    ports: (u8, u8),
    /// A READ of a byte of the peer's scratch page into ours.
    probe: Request,
    chain: Vec<Request>,
    chains_in_flight: usize,
    /// When it will next report silence, while it has chains in flight.
    silent_at: Option<Instant>,
    is_armed: bool,
    /// Whether the device has refused a post. The next poll reports that as the rail's failure.
    is_refused: bool,
    /// It counts against the endpoint's limit on queue pairs until it is destroyed.
    _permit: SemaphoreGuardArc,
}

impl QueuePair {
    pub(crate) fn new(
        queue: Box<dyn Queue>,
        ports: (u8, u8),
        probe: Request,
        permit: SemaphoreGuardArc,
    ) -> Self {
        let (chain, chains_in_flight, silent_at, is_armed, is_refused) = Default::default();
        Self {
            queue,
            ports,
            probe,
            chain,
            chains_in_flight,
            silent_at,
            is_armed,
            is_refused,
            _permit: permit,
        }
    }

    fn chain_chunk(&mut self, plan: &Plan, slices: ops::Range<usize>) {
        self.chain.extend(plan.requests(slices, self.ports));
        // A write's completion says only that the peer's device has the bytes. A READ behind it completes only
        // when they have reached memory, even a GPU's or one with relaxed ordering.
        if let Some(&last) = self.chain.last().filter(|_| plan.write) {
            self.chain.push(Request { remote: last.remote, remote_key: last.remote_key, ..self.probe });
        }
    }
}

impl RailQueue for QueuePair {
    /// A chain counts as posted even if the device refuses it, since it may have taken a part.
    unsafe fn post(&mut self, work: Work, now: Instant) {
        self.chain.clear();
        let page = Request { length: SCRATCH_BYTES, ..self.probe };
        match work {
            Work::Chunk(plan, slices) => self.chain_chunk(&plan, slices),
            Work::Word(word) => self.is_refused |= self.queue.send(word).is_err(),
            Work::Proof => self.chain.extend([Request { write: true, ..page }, page]),
            Work::Heartbeat => self.chain.push(self.probe),
        }
        // SAFETY: the caller vouches for a chunk's memory, and the scratch page outlives every rail.
        self.is_refused |= !self.chain.is_empty() && unsafe { self.queue.post(&self.chain) }.is_err();
        self.chains_in_flight += 1;
        self.silent_at =
            if self.is_refused { Some(now) } else { self.silent_at.or(Some(now + SILENCE_STEP)) };
    }

    fn poll(&mut self, into: &mut Vec<Event>, now: Instant) {
        // The queue is not polled then, because a later chain's completion would pass for the refused one's.
        if self.is_refused {
            return into.push(Event::Completed(failed("the device takes no more requests")));
        }
        let before = self.chains_in_flight;
        self.queue.poll(&mut |completion| {
            self.chains_in_flight -= usize::from(completion == Completion::Done);
            into.push(Event::Completed(completion));
        });
        let has_moved = self.chains_in_flight < before;
        let is_silent = !has_moved && self.silent_at.is_some_and(|time| time <= now);
        into.extend(is_silent.then_some(Event::Silent));
        if has_moved || is_silent {
            self.silent_at = (self.chains_in_flight > 0).then(|| now + SILENCE_STEP);
        }
    }

    /// A completion from before it was armed has no event.
    fn arm(&mut self) -> bool {
        let had_to = !std::mem::replace(&mut self.is_armed, true);
        if had_to {
            self.queue.arm();
        }
        had_to
    }

    fn disarm(&mut self) {
        self.is_armed = false;
    }

    fn due(&self) -> Option<Instant> {
        self.silent_at
    }

    fn is_on_another_shard(&self) -> bool {
        false
    }

    fn close(&mut self) {
        self.queue.close();
    }

    fn is_closed(&mut self) -> bool {
        true
    }
}
