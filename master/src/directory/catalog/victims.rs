//! The order in which a node's entries make way.

use kvferry_memory::footprint;

use super::super::Millis;
use super::super::queues::{Lane, Line};
use super::{Catalog, Entry, FOREVER, Record, USE};

/// So few leases are no flood, however large their values.
const SAFE_LEASES: u64 = 16;

/// Whether it is pinned, and when it seems to have been used. Lower goes first.
pub(in super::super) type Rank = (bool, u64);

/// What an entry's rank is worked out from. Unlike that, it does not change as other entries are used.
#[derive(Clone, Copy)]
pub(in super::super) struct Merit {
    is_pinned: bool,
    last_use: u64,
}

impl Merit {
    fn of(entry: &Entry, now: Millis) -> Self {
        Self { is_pinned: now < entry.pinned_until, last_use: entry.last_use }
    }
}

impl Catalog {
    pub(in super::super) fn rank(&self, entry: u32, now: Millis) -> Rank {
        self.rank_of(Merit::of(self.entry(entry), now))
    }

    /// How long something of this rank seems to have been unused, in uses of others.
    pub(in super::super) fn age(&self, (_, used): Rank) -> u64 {
        self.uses + USE - used
    }

    fn rank_of(&self, Merit { is_pinned, last_use }: Merit) -> Rank {
        // Pinned entries share their lanes, whatever their records.
        let Some(advisor) = self.advisor.as_ref().filter(|_| !is_pinned) else {
            return (is_pinned, last_use);
        };
        let age = self.age((false, last_use));
        let seeming_age = match Record::of(last_use) {
            Record::Fresh => age,
            Record::Glanced => age - age / 9,
            Record::Returned => advisor.stretch().shrink(age + age / 8),
            Record::Proven => advisor.stretch().shrink(age),
        };
        (false, (self.uses + USE).saturating_sub(seeming_age))
    }

    /// The entries that may be evicted from a node, in order, each with its rank.
    ///
    /// Leases hold only for the latest half of what is not hard-pinned, or lookups could keep every put out.
    pub(in super::super) fn victims(
        &self,
        node: usize,
        capacity: u64,
        now: Millis,
    ) -> impl Iterator<Item = (u32, Rank)> {
        let mut lines = self.queues.get(node).map(|queues| queues.evictable());
        let leasable =
            capacity.saturating_sub(self.queues.get(node).map_or(0, |it| it.bytes_in(Lane::HardPinned))) / 2;
        std::iter::from_fn(move || {
            let lines = lines.as_mut()?;
            let head = |line: &Line| self.entry(self.copies[line.oldest].entry);
            let leased = lines.iter().filter(|line| line.count > 0 && head(line).is_leased(now));
            let (count, bytes) =
                leased.fold((0, 0), |(count, bytes), line| (count + line.count, bytes + line.bytes));
            let may_go = |entry: &Entry| {
                !entry.is_leased(now)
                    || (count > SAFE_LEASES && bytes - footprint(entry.value.size) >= leasable)
            };
            let candidates = lines.iter_mut().filter(|line| line.count > 0 && may_go(head(line)));
            let ranked = candidates.map(|line| (self.rank_of(Merit::of(head(line), now)), line));
            let (rank, line) = ranked.min_by_key(|(rank, _)| *rank)?;
            let (copy, size) = (&self.copies[line.oldest], footprint(head(line).value.size));
            (line.oldest, line.count, line.bytes) = (copy.newer(), line.count - 1, line.bytes - size);
            Some((copy.entry, rank))
        })
    }

    /// The rank of the first of [`victims`](Self::victims). Every claim in a full pool asks it of every node.
    pub(in super::super) fn next_rank(&self, node: usize, capacity: u64, now: Millis) -> Option<Rank> {
        let queues = self.queues.get(node)?;
        let known = queues.next_rank.get().filter(|(_, until)| now < *until);
        let (merit, _) = known.unwrap_or_else(|| {
            let heads = queues.evictable().into_iter().filter_map(|line| self.copies.get(line.oldest));
            let lapses = heads
                .map(|head| self.entry(head.entry))
                .flat_map(|head| [head.leased_until, head.pinned_until]);
            let until = lapses.filter(|lapse| *lapse > now).min().unwrap_or(FOREVER);
            let merit =
                self.victims(node, capacity, now).next().map(|(entry, _)| Merit::of(self.entry(entry), now));
            queues.next_rank.set(Some((merit, until)));
            (merit, until)
        });
        merit.map(|merit| self.rank_of(merit))
    }

    pub(in super::super) fn was_evicted(&self, hash: u64) -> bool {
        self.advisor.as_ref().is_some_and(|advisor| advisor.was_evicted(hash))
    }

    pub(in super::super) fn note_eviction(&mut self, entry: u32) {
        let (hash, keys) = (self.key(self.key_of(self.entry(entry))).hash, self.resident_count());
        self.advisor.iter_mut().for_each(|advisor| advisor.note_eviction(hash, keys));
    }
}
