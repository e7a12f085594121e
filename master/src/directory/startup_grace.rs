//! A new master's first moments. Requests wait while the nodes come back, since an answer would be a guess.

use std::collections::VecDeque;

use kvferry_wire::Message;

use super::{Directory, Millis, Past, Policy, Ticket};

/// How many deferred requests are served in one turn. Each does a slice of work.
const REQUESTS_PER_TURN: usize = 4;
/// The last leader may still be holding the nodes' polls. The nodes look for another only after this long.
const DOUBT_MS: Millis = 1000;
/// The clock is read this often during the grace. A longer gap is a pause, in which no node could join.
const STEP_MS: Millis = 25;

#[derive(Default)]
pub(super) struct StartupGrace {
    /// By then every node that is running and reachable has dialled again.
    settled: Millis,
    /// How long that takes, in one stretch.
    dial_time: Millis,
    /// The grace ends at this time even if an inventory has stalled.
    latest: Millis,
    is_over: bool,
    /// How long removals are still held after the grace. A node may never notice a master that was up for less than both
    /// together, and would then vouch for its own values.
    removal_delay: Millis,
    removals_from: Millis,
    waiting: VecDeque<(Ticket, Message)>,
}

impl StartupGrace {
    pub(super) fn new(policy: &Policy, past: &Past) -> Self {
        let doubt = if matches!(past, Past::Recorded(_)) { DOUBT_MS } else { 0 };
        let (settled, latest) = (doubt + policy.beat_ms() / 2, doubt + 5 * policy.beat_ms());
        let removal_delay = policy.beat_ms().saturating_sub(doubt);
        Self {
            settled,
            dial_time: settled,
            latest,
            is_over: !past.is_awaited(),
            removal_delay,
            ..Self::default()
        }
    }

    /// A long pause makes the nodes give up their attempts, so the time before it does not count either.
    pub(super) fn note_gap(&mut self, gap: Millis, now: Millis) {
        let pause = gap.saturating_sub(2 * STEP_MS);
        if pause > 0 {
            self.latest += pause;
            self.settled = (self.settled + pause).max(now + pause.min(self.dial_time)).min(self.latest);
        }
    }

    /// Inventories that keep coming are waited for, since their values would be misses meanwhile.
    pub(super) fn note_inventory(&mut self, until: Millis) {
        self.latest = self.latest.max(until);
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over
    }

    /// No removal is answered before this.
    pub(super) fn removals_from(&self) -> Millis {
        self.removals_from
    }

    /// Keeps the request for later, or gives it back.
    pub(super) fn defer(&mut self, ticket: Ticket, request: Message) -> Option<Message> {
        use Message::{Claim, ListKeys, Lookup, Remove, RemoveAll, RemoveMatching};
        let is_about_keys = matches!(
            request,
            Lookup(_) | Claim(_) | ListKeys(_) | Remove(_) | RemoveAll(_) | RemoveMatching(_)
        );
        if !is_about_keys || self.is_over {
            return Some(request);
        }
        self.waiting.push_back((ticket, request));
        None
    }
}

impl Directory {
    /// When [`advance_startup_grace`](Self::advance_startup_grace) has work next.
    pub(super) fn next_grace_step(&self) -> Option<Millis> {
        match &self.startup_grace {
            StartupGrace { is_over: true, waiting, .. } if !waiting.is_empty() => Some(self.now),
            StartupGrace { is_over: true, removals_from, .. } => {
                Some(*removals_from).filter(|from| *from > self.now)
            }
            StartupGrace { settled, latest, .. } => {
                Some((self.now + STEP_MS).min(if self.members.any_joining() { *latest } else { *settled }))
            }
        }
    }

    pub(super) fn advance_startup_grace(&mut self) {
        if self.next_grace_step().is_some_and(|due| due <= self.now) {
            if !std::mem::replace(&mut self.startup_grace.is_over, true) {
                self.startup_grace.removals_from = self.now + self.startup_grace.removal_delay;
                // A disk is stamped when its node hears that it is current, and that should come before its values.
                let slots: Vec<_> = self.members.present().map(|(slot, _)| slot).collect();
                slots.into_iter().for_each(|slot| self.answer_poll(slot));
            }
            for _ in 0..REQUESTS_PER_TURN {
                let Some((ticket, request)) = self.startup_grace.waiting.pop_front() else { break };
                self.serve(ticket, request);
            }
        }
    }
}
