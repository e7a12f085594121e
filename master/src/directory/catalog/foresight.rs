//! Loading what is about to be used. Nothing here changes an outcome.
//!
//! A key leads from the index to its entry, on to its bytes and its copy, and on to the copy's neighbours.
//! Each step misses the caches. Taking one step for many keys before the next lets those misses overlap.

use std::ops::Range;

use kvferry_wire::Keys;
use smallvec::SmallVec;

use super::{Catalog, Key};

/// About as many loads as a core keeps in flight.
const AHEAD: usize = 32;

type Entries = SmallVec<[u32; AHEAD]>;

impl Catalog {
    /// The next few keys from `start`, ready to be found and touched.
    pub(in super::super) fn foresee_keys<'a>(
        &self,
        keys: &'a Keys,
        start: usize,
    ) -> SmallVec<[Key<'a>; AHEAD]> {
        let next = (start..keys.len().min(start + AHEAD)).map(|at| self.key(keys.get(at)));
        let next: SmallVec<_> = next.inspect(|key| self.index.prefetch(key.tag())).collect();
        let likely = next.iter().filter_map(|key: &Key<'_>| self.index.find(key.tag(), |_| true));
        let entries: Entries = likely.inspect(|entry| self.entries.prefetch(*entry)).collect();
        self.foresee(&entries);
        next
    }

    /// The entries among the next few indexes, ready to be removed.
    pub(in super::super) fn foresee_entries(&self, indexes: &mut Range<u32>) -> Entries {
        let entries: Entries = indexes.take(AHEAD).filter(|index| self.entry_at(*index).is_some()).collect();
        entries.iter().for_each(|entry| self.index.prefetch(self.entry(*entry).tag));
        self.foresee(&entries);
        entries
    }

    fn foresee(&self, entries: &[u32]) {
        for entry in entries.iter().map(|index| self.entry(*index)) {
            self.keys.prefetch(entry.key);
            self.copies.prefetch(entry.first_copy);
        }
        self.groups.foresee(entries);
        for copy in entries.iter().map(|index| &self.copies[self.entry(*index).first_copy]) {
            [copy.older(), copy.newer(), copy.sibling]
                .into_iter()
                .for_each(|next| self.copies.prefetch(next));
        }
    }
}
