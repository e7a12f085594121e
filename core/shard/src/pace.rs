//! When a thread polls, yields its core, leaves it or sleeps. Nothing here reads a clock.
//!
//! Waking a thread costs as much as a round trip, so a thread polls before it sleeps. It yields meanwhile, or it
//! would hold up the peer that it waits for when they share a core. While there are small calls, a thread with bulk
//! work yields too, or they would wait for the rest of its time slice.
//!
//! Linux yields only within a cgroup or session. Beside a peer in another, as in another container, polling keeps the
//! core from the very thread that would bring work. A shard that sees signs of that sleeps at once for a while.
//!
//! A shard on its caller's core cannot finish one request while the caller makes the next, and Linux sees no reason to
//! part two threads that are both always ready. So the shard moves on by itself.

use std::time::{Duration, Instant};

const BRIEF_POLL: Duration = Duration::from_micros(50);
/// While work keeps coming within this time, it is worth polling for.
const LONG_POLL: Duration = Duration::from_micros(200);
/// The same while no wait is brief, as between the steps of batches. It spans the copy of 2 MiB.
const BATCH_POLL: Duration = Duration::from_micros(500);
const WORK_BETWEEN_YIELDS: Duration = Duration::from_micros(100);
/// A yield that takes this long has lost the core.
const LOST_CORE: Duration = Duration::from_millis(1);
/// So many losses in the last 16 yields show a thread that never yields back. Fewer are chance.
const MOST_LOSSES: u32 = 4;
/// Yields then stop for so many times what was lost, which bounds the share of the time that they can cost.
const PAUSE_FACTOR: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A yield that takes this long has let another thread run.
const OTHERS_TURN: Duration = Duration::from_micros(10);
/// If work comes this soon after a poll that never let go of the core, the poll has probably held it up.
const SOON_AFTER: Duration = Duration::from_micros(160);
/// Of the last 16 polls. One is chance.
const MOST_HOLDUPS: u32 = 2;
const POLLING_PAUSE: Duration = Duration::from_millis(50);
/// Small calls follow each other sooner. Batches do not, and gain nothing from a move.
const SMALL_CALL_GAP: Duration = Duration::from_micros(120);
/// If so many of the last 16 small calls came just as another thread's turn ended, that thread makes them.
const MOST_HANDOVERS: u32 = 12;
/// It bounds the cost of moving where every core has a caller.
const LEAST_STAY: Duration = Duration::from_millis(10);

/// Whether something happened on each of the last 16 occasions.
#[derive(Default)]
struct History(u16);

impl History {
    fn note(&mut self, has_happened: bool) {
        self.0 = self.0 << 1 | u16::from(has_happened);
    }

    fn times(&self) -> u32 {
        self.0.count_ones()
    }
}

pub(crate) struct Pace {
    poll: Duration,
    brief_waits: History,
    working_since: Instant,
    yields_from: Instant,
    losses: History,
    is_shard: bool,
    polls_from: Instant,
    holdups: History,
    /// The polls in which another thread had the core. Without any, there is nobody to hold up.
    shared: History,
    /// When another thread last had it.
    shared_at: Instant,
    /// The polls that ended with another thread's turn.
    handovers: History,
    moves_from: Instant,
}

impl Pace {
    pub(crate) fn of_shard(now: Instant) -> Self {
        Self::new(now, true)
    }

    /// It looks for no holdups: the reply of a server that slept would pass for one.
    pub(crate) fn of_caller(now: Instant) -> Self {
        Self::new(now, false)
    }

    fn new(now: Instant, is_shard: bool) -> Self {
        let (brief_waits, losses, holdups, shared, handovers) = Default::default();
        Self {
            poll: BRIEF_POLL,
            brief_waits,
            working_since: now,
            yields_from: now,
            losses,
            is_shard,
            polls_from: now,
            holdups,
            shared,
            shared_at: now,
            handovers,
            moves_from: now,
        }
    }

    /// Whether a thread that has more to do lets small calls go first.
    pub(crate) fn gives_way(&self, now: Instant) -> bool {
        now >= self.yields_from && now - self.working_since >= WORK_BETWEEN_YIELDS
    }

    /// Whether a thread with nothing to do polls on, or sleeps.
    pub(crate) fn polls(&self, idle_since: Instant, now: Instant) -> bool {
        now >= self.yields_from.max(self.polls_from) && now - idle_since < self.poll
    }

    pub(crate) fn yielded(&mut self, from: Instant, until: Instant) {
        self.working_since = until;
        if until - from >= OTHERS_TURN {
            self.shared_at = until;
        }
        let is_lost = until - from >= LOST_CORE;
        self.losses.note(is_lost);
        if is_lost && self.losses.times() >= MOST_LOSSES {
            self.yields_from = until + (PAUSE_FACTOR * (until - from)).min(LONGEST_PAUSE);
        }
    }

    pub(crate) fn found_work(&mut self, idle_since: Instant, now: Instant) {
        if self.is_shard && self.polls(idle_since, idle_since) {
            self.judge_poll(idle_since, now);
        }
        self.brief_waits.note(now - idle_since < BRIEF_POLL);
        let longest = if self.brief_waits.times() == 0 { BATCH_POLL } else { LONG_POLL };
        self.poll = if now - idle_since < longest { longest } else { BRIEF_POLL };
        self.working_since = now;
    }

    /// Whether the thread should move to another core, which it is then taken to do.
    pub(crate) fn moves_on(&mut self, now: Instant) -> bool {
        let moves = self.handovers.times() >= MOST_HANDOVERS && now >= self.moves_from;
        if moves {
            (self.handovers, self.moves_from) = (History::default(), now + LEAST_STAY);
        }
        moves
    }

    fn judge_poll(&mut self, idle_since: Instant, now: Instant) {
        let has_shared = self.shared_at > idle_since;
        let was_last_yield = has_shared && self.shared_at == self.working_since;
        self.handovers.note(was_last_yield && now - idle_since < SMALL_CALL_GAP);
        let is_holdup = !has_shared && (self.poll..self.poll + SOON_AFTER).contains(&(now - idle_since));
        self.shared.note(has_shared);
        self.holdups.note(is_holdup);
        if is_holdup && self.holdups.times() >= MOST_HOLDUPS && self.shared.times() > 0 {
            self.polls_from = now + POLLING_PAUSE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_for_long_only_while_work_keeps_coming() {
        let start = Instant::now();
        let (mut pace, later) = (Pace::of_shard(start), start + 2 * BRIEF_POLL);
        assert!(pace.polls(start, start) && !pace.polls(start, later));
        pace.found_work(start, later);
        assert!(pace.polls(start, later));
        pace.found_work(start, start + BATCH_POLL);
        assert!(!pace.polls(start, later));
    }

    #[test]
    fn it_polls_longest_while_no_wait_is_brief() {
        let start = Instant::now();
        let mut pace = Pace::of_shard(start);
        pace.found_work(start, start);
        for longer_waits in 1..=16 {
            pace.found_work(start, start + BRIEF_POLL);
            assert_eq!(pace.polls(start, start + LONG_POLL), longer_waits == 16);
        }
    }

    #[test]
    fn a_thread_that_keeps_the_core_stops_the_yields_for_a_while() {
        let start = Instant::now();
        let (mut pace, back) = (Pace::of_shard(start), start + LOST_CORE);
        assert!(!pace.gives_way(start) && pace.gives_way(back));
        for _ in 0..MOST_LOSSES {
            assert!(pace.polls(back, back));
            pace.yielded(start, back);
        }
        let (soon, later) = (back + LOST_CORE, back + PAUSE_FACTOR * LOST_CORE);
        assert!(!pace.gives_way(soon) && !pace.polls(soon, soon));
        assert!(pace.gives_way(later) && pace.polls(later, later));
    }

    /// Whether it still polls after a poll that shared the core or not, and then these waits for work.
    fn polls_after(make: fn(Instant) -> Pace, shares: bool, waits: &[Duration]) -> bool {
        let mut time = Instant::now();
        let mut pace = make(time);
        pace.yielded(time, time + if shares { OTHERS_TURN } else { Duration::ZERO });
        for wait in [OTHERS_TURN].iter().chain(waits) {
            pace.found_work(time, time + *wait);
            time += *wait;
        }
        assert!(pace.polls(time + POLLING_PAUSE, time + POLLING_PAUSE));
        pace.polls(time, time)
    }

    #[test]
    fn a_shard_stops_polling_a_shared_core_if_work_comes_only_once_it_lets_go() {
        let held_up = [LONG_POLL, BRIEF_POLL].map(|poll| poll + SOON_AFTER / 2);
        assert!(!polls_after(Pace::of_shard, true, &held_up));
        assert!(polls_after(Pace::of_shard, true, &held_up[..1]));
        assert!(polls_after(Pace::of_shard, false, &held_up));
        assert!(polls_after(Pace::of_caller, true, &held_up));
        for other in [BRIEF_POLL, LONG_POLL + SOON_AFTER] {
            assert!(polls_after(Pace::of_shard, true, &[other; 8]));
        }
    }

    /// How often it moves in `spell`, if each piece of work comes after yields of these lengths.
    fn moves_in(spell: Duration, make: fn(Instant) -> Pace, yields: &[Duration]) -> u32 {
        let start = Instant::now();
        let (mut pace, mut time, mut moves) = (make(start), start, 0);
        while time - start < spell {
            let idle_since = time;
            for length in yields {
                pace.yielded(time, time + *length);
                time += *length;
            }
            pace.found_work(idle_since, time);
            moves += u32::from(pace.moves_on(time));
        }
        moves
    }

    #[test]
    fn a_shard_leaves_the_core_that_its_small_calls_come_from_but_not_too_often() {
        let (spell, brief) = (3 * LEAST_STAY, OTHERS_TURN / 10);
        assert_eq!(moves_in(spell, Pace::of_shard, &[brief, OTHERS_TURN]), 3);
        assert_eq!(moves_in(OTHERS_TURN * (MOST_HANDOVERS - 1), Pace::of_shard, &[OTHERS_TURN]), 0);
        assert_eq!(moves_in(spell, Pace::of_caller, &[OTHERS_TURN]), 0);
        for elsewhere_or_large in [&[brief][..], &[OTHERS_TURN, brief], &[SMALL_CALL_GAP]] {
            assert_eq!(moves_in(spell, Pace::of_shard, elsewhere_or_large), 0);
        }
    }
}
