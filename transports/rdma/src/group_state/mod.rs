//! The queue pairs to one peer, and the transfers on them. This state machine owns no socket and reads no clock.
//!
//! [`GroupState::advance`] polls and posts. The other calls only change what it will do, except that a rail
//! starts to close at once. Until it has, [`GroupState::is_closing`], and nobody may be told of it.

mod faults;
mod invalidation;
mod rails;
mod silence;
mod status;
mod transfers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use invalidation::Generations;
use rails::{Claim, Disconnecting};
use slab::Slab;
use status::RailHistory;
pub(crate) use status::Status;

use crate::control::Control;
use crate::exclusions::Exclusions;
use crate::nic::Completion;
use crate::progress::TransferProgress;
use crate::queue_pair::Event;
use crate::rail::{QpResources, Rail, Silence, Stage, WrContext};

/// The rails are closed when neither end has renewed their lease for this long.
const LEASE: Duration = Duration::from_secs(180);

#[derive(Default)]
pub(crate) struct GroupState {
    rails: Vec<Rail>,
    claims: Vec<Claim>,
    disconnecting: Vec<Disconnecting>,
    generations: Generations,
    outbox: VecDeque<Control>,
    transfers: Slab<TransferProgress>,
    /// The transfers with chunks to post. They take turns.
    ready: VecDeque<usize>,
    /// The transfers whose outcomes have yet to be sent. One may be listed twice.
    finished: Vec<usize>,
    events: Vec<Event>,
    /// How many chains have completed on all rails.
    completions: u64,
    wants_heartbeats: bool,
    lease_ends: Option<Instant>,
    history: RailHistory,
    /// The ports that have failed to reach a GPU, at this end and at the peer.
    our_exclusions: Arc<Exclusions>,
    their_exclusions: Arc<Exclusions>,
    /// Queue pairs that are closed or closing. Destroying them is slow, so a helper thread does it.
    pub(crate) destroy_queue: Vec<QpResources>,
    /// Whether the published [`Status`] is out of date.
    pub(crate) has_changed: bool,
    /// Replies wait here until the status has been published. They also make this type neither `Send` nor `Sync`,
    /// so only the shard that made it can touch its queue pairs.
    pub(crate) replies: Vec<Box<dyn FnOnce()>>,
}

impl GroupState {
    pub(crate) fn new(our_exclusions: Arc<Exclusions>, their_exclusions: Arc<Exclusions>) -> Self {
        Self { our_exclusions, their_exclusions, ..Self::default() }
    }

    /// Handles completions, and posts what it can. Returns false if there was nothing to do.
    pub(crate) fn advance(&mut self, now: Instant) -> bool {
        if self.lease_ends.is_some_and(|end| now > end) {
            self.close_all();
        }
        let mut has_worked = false;
        // Handling one rail may close others, and those that are skipped for it are polled the next time.
        for index in 0..self.rails.len() {
            has_worked |= index < self.rails.len() && self.poll(index, now);
        }
        if self.is_closing() {
            return has_worked;
        }
        self.post_heartbeats(now);
        self.answer_invalidation();
        has_worked |= self.post_controls(now);
        has_worked | self.post_chunks(now)
    }

    /// Whether a rail that was closed may still touch memory, because the shard that owns it has yet to stop it.
    pub(crate) fn is_closing(&mut self) -> bool {
        self.destroy_queue.iter_mut().any(|qp| !qp.queue.is_closed())
    }

    /// Asks for an event at the next completion. Returns true if `advance` must be called again before waiting.
    pub(crate) fn arm(&mut self) -> bool {
        self.rails.iter_mut().fold(false, |any, rail| rail.qp.queue.arm() | any)
    }

    /// Call it after reading an event. Until then, some devices ignore a request for the next.
    pub(crate) fn disarm(&mut self) {
        self.rails.iter_mut().for_each(|rail| rail.qp.queue.disarm());
    }

    /// Returns when `advance` must be called if no event comes first.
    pub(crate) fn due(&self) -> Option<Instant> {
        // No heartbeat is posted while a rail closes, and its owner sends a message when it has.
        self.rails.iter().filter_map(Rail::due).min().filter(|_| self.destroy_queue.is_empty())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rails.is_empty()
            && self.claims.is_empty()
            && self.transfers.is_empty()
            && self.destroy_queue.is_empty()
    }

    pub(crate) fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }

    pub(crate) fn renew_lease(&mut self, now: Instant) {
        self.lease_ends = Some(now + LEASE);
    }

    /// Has every idle rail show that it still works.
    pub(crate) fn request_heartbeats(&mut self) {
        self.wants_heartbeats = true;
    }

    fn poll(&mut self, index: usize, now: Instant) -> bool {
        let (id, mut events) = (self.rails[index].id, std::mem::take(&mut self.events));
        self.rails[index].poll(&mut events, now);
        let has_any = !events.is_empty();
        for event in events.drain(..) {
            let Some(index) = self.position(id) else { break };
            match event {
                Event::Completed(Completion::Done) => self.complete(index, now),
                Event::Completed(Completion::Word(word)) => self.on_control(index, word, now),
                Event::Completed(Completion::Failed(fault)) => self.fail(index, fault, now),
                Event::Silent => self.on_silence(index, now),
            }
        }
        self.events = events;
        has_any
    }

    fn complete(&mut self, index: usize, now: Instant) {
        let rail = &mut self.rails[index];
        self.completions += 1;
        rail.silence = Silence { completions_seen: self.completions, ..Silence::default() };
        match rail.complete() {
            Some(WrContext::Chunk { transfer, .. }) => {
                self.transfers[transfer].completed();
                self.requeue(transfer);
            }
            Some(WrContext::Proof { is_trial: true }) => {
                (rail.stage, self.has_changed) = (Stage::Tried, true)
            }
            Some(WrContext::Proof { is_trial: false }) => {
                rail.post_control(Control::Proven, now);
                self.open(index);
            }
            Some(WrContext::Control(_) | WrContext::Heartbeat) | None => {}
        }
    }

    fn on_control(&mut self, index: usize, word: u32, now: Instant) {
        let Some(message) = Control::from_word(word) else { return };
        match message {
            Control::Proven if self.rails[index].stage == Stage::Awaiting => self.open(index),
            Control::Proven => {}
            Control::Disconnect(id) => {
                self.closed_by_peer(&[id]);
                self.queue_control(Control::Disconnected(id));
            }
            Control::Disconnected(id) => self.closed_by_peer(&[id]),
            Control::Invalidate(low) => self.on_invalidate(low),
            Control::Invalidated(low) => self.on_invalidated(low),
            Control::Exclude { gpu, port } => self.on_exclude(gpu, port, now),
        }
    }

    fn open(&mut self, index: usize) {
        (self.rails[index].stage, self.has_changed) = (Stage::Open, true);
        self.history.has_had_rails = true;
    }

    fn post_heartbeats(&mut self, now: Instant) {
        let is_wanted = std::mem::take(&mut self.wants_heartbeats);
        let idle = self.rails.iter_mut().filter(|rail| rail.takes_heartbeat());
        idle.filter(|rail| is_wanted || rail.has_idled(now)).for_each(|rail| rail.post_heartbeat(now));
    }

    fn queue_control(&mut self, message: Control) {
        if !self.outbox.contains(&message) {
            self.outbox.push_back(message);
        }
    }

    fn post_controls(&mut self, now: Instant) -> bool {
        let mut has_posted = false;
        while let Some(&message) = self.outbox.front() {
            let rails = self.rails.iter_mut().filter(|rail| rail.takes_control());
            let Some(rail) = rails.max_by_key(|rail| rail.moved) else { break };
            self.outbox.pop_front();
            has_posted = true;
            rail.post_control(message, now);
        }
        has_posted
    }

    fn position(&self, id: u32) -> Option<usize> {
        self.rails.iter().position(|rail| rail.id == id)
    }
}
