//! When a thread polls, yields its core or sleeps. Nothing here reads a clock.
//!
//! Waking a thread costs as much as a round trip, so a thread polls before it sleeps. It yields meanwhile, or it
//! would hold up the peer that it waits for when they share a core. While there are small calls, a thread with bulk
//! work yields too, or they would wait for the rest of its time slice.

use std::time::{Duration, Instant};

const BRIEF_POLL: Duration = Duration::from_micros(50);
/// While work keeps coming within this time, it is worth polling for.
const LONG_POLL: Duration = Duration::from_micros(200);
const WORK_BETWEEN_YIELDS: Duration = Duration::from_micros(100);
/// A yield that takes this long has lost the core.
const LOST_CORE: Duration = Duration::from_millis(1);
/// So many losses in the last 16 yields show a thread that never yields back. Fewer are chance.
const MOST_LOSSES: u32 = 4;
/// Yields then stop for so many times what was lost, which bounds the share of the time that they can cost.
const PAUSE_FACTOR: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Pace {
    poll: Duration,
    working_since: Instant,
    yields_from: Instant,
    /// A bit for each recent yield.
    losses: u16,
}

impl Pace {
    pub(crate) fn new(now: Instant) -> Self {
        Self { poll: BRIEF_POLL, working_since: now, yields_from: now, losses: 0 }
    }

    /// Whether a thread that has more to do lets small calls go first.
    pub(crate) fn gives_way(&self, now: Instant) -> bool {
        now >= self.yields_from && now - self.working_since >= WORK_BETWEEN_YIELDS
    }

    /// Whether a thread with nothing to do polls on, or sleeps.
    pub(crate) fn polls(&self, idle_since: Instant, now: Instant) -> bool {
        now >= self.yields_from && now - idle_since < self.poll
    }

    pub(crate) fn yielded(&mut self, from: Instant, until: Instant) {
        self.working_since = until;
        let is_lost = until - from >= LOST_CORE;
        self.losses = self.losses << 1 | u16::from(is_lost);
        if is_lost && self.losses.count_ones() >= MOST_LOSSES {
            self.yields_from = until + (PAUSE_FACTOR * (until - from)).min(LONGEST_PAUSE);
        }
    }

    pub(crate) fn found_work(&mut self, idle_since: Instant, now: Instant) {
        self.poll = if now - idle_since < LONG_POLL { LONG_POLL } else { BRIEF_POLL };
        self.working_since = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_for_long_only_while_work_keeps_coming() {
        let start = Instant::now();
        let (mut pace, later) = (Pace::new(start), start + 2 * BRIEF_POLL);
        assert!(pace.polls(start, start) && !pace.polls(start, later));
        pace.found_work(start, later);
        assert!(pace.polls(start, later));
        pace.found_work(start, start + LONG_POLL);
        assert!(!pace.polls(start, later));
    }

    #[test]
    fn a_thread_that_keeps_the_core_stops_the_yields_for_a_while() {
        let start = Instant::now();
        let (mut pace, back) = (Pace::new(start), start + LOST_CORE);
        assert!(!pace.gives_way(start) && pace.gives_way(back));
        for _ in 0..MOST_LOSSES {
            assert!(pace.polls(back, back));
            pace.yielded(start, back);
        }
        let (soon, later) = (back + LOST_CORE, back + PAUSE_FACTOR * LOST_CORE);
        assert!(!pace.gives_way(soon) && !pace.polls(soon, soon));
        assert!(pace.gives_way(later) && pace.polls(later, later));
    }
}
