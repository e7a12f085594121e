//! Why keys are missing. The master remembers what became of a sample of those that it has had.
//!
//! In a small pool the sample has every key. It is thinned as the pool grows, so its memory is bounded, and it reaches back
//! over many times the pool's contents.

use foldhash::{HashMap, HashMapExt};

use super::Directory;
use super::catalog::Key;

/// The sample is thinned until it has no more than this many of the keys in the pool.
const SAMPLED_KEYS: u64 = 8192;
/// Between one and two times this many of the keys that have gone are remembered.
const REMEMBERED: usize = 14 * SAMPLED_KEYS as usize;

/// How a value has left the store.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    Evicted,
    Lost,
    Removed,
}

/// Estimates of how many missing keys have left in each way.
#[derive(Clone, Copy, Default)]
pub(super) struct Fates {
    /// Less than the pool's size has been evicted after these, so twice the memory would still have them.
    pub(super) evicted_recently: u64,
    pub(super) evicted_earlier: u64,
    pub(super) lost: u64,
    pub(super) removed: u64,
}

#[derive(Default)]
pub(super) struct Misses {
    /// One key in two to the power of this is in the sample.
    thinning: u32,
    /// By a key's hash, its fate and the bytes that had been evicted by then. The newer half comes first.
    gone: [HashMap<u64, (Fate, u64)>; 2],
}

impl Misses {
    #[inline]
    fn samples(&self, tag: u32) -> bool {
        tag.leading_zeros() >= self.thinning
    }
}

impl Directory {
    /// Takes an entry out of the store for good, and counts it.
    pub(super) fn discard_as(&mut self, index: u32, fate: Fate) {
        while self.catalog.count() >> self.misses.thinning > SAMPLED_KEYS {
            self.misses.thinning += 1;
        }
        let entry = self.catalog.entry(index);
        if self.misses.samples(entry.tag) {
            let gone = &mut self.misses.gone;
            if gone[0].len() == REMEMBERED {
                gone[1] = std::mem::replace(&mut gone[0], HashMap::with_capacity(REMEMBERED));
            }
            gone[0]
                .insert(self.catalog.key(self.catalog.key_of(entry)).hash, (fate, self.totals.evicted.bytes));
        }
        let bytes = self.discard(index);
        match fate {
            Fate::Evicted => self.totals.evicted.add(bytes),
            Fate::Lost => self.totals.lost.add(bytes),
            Fate::Removed => self.totals.removed.add(bytes),
        }
    }

    /// Adds a key that cannot be read to the estimates.
    #[inline]
    pub(super) fn note_miss(&self, key: Key<'_>, fates: &mut Fates) {
        if !self.misses.samples(key.tag()) {
            return;
        }
        // A key that is listed and cannot be read is on nodes that have departed.
        let is_away = self.members.any_departed() && self.catalog.find(key).is_some();
        let count = match self.misses.gone.iter().find_map(|gone| gone.get(&key.hash)) {
            _ if is_away => &mut fates.lost,
            None => return,
            Some((Fate::Lost, _)) => &mut fates.lost,
            Some((Fate::Removed, _)) => &mut fates.removed,
            Some((Fate::Evicted, then))
                if self.totals.evicted.bytes.wrapping_sub(*then) <= self.catalog.tenants.capacity_bytes() =>
            {
                &mut fates.evicted_recently
            }
            Some((Fate::Evicted, _)) => &mut fates.evicted_earlier,
        };
        *count += 1 << self.misses.thinning;
    }
}
