//! Loading what is about to be used. Nothing here changes an outcome.
//!
//! A key leads from the index to its entry, on to its bytes and its copy, and on to the copy's neighbours.
//! Each step misses the caches. Taking each for a different key at a time lets those misses overlap.

use kvferry_wire::Keys;

use super::{Catalog, Key};
use crate::storage::NONE;

/// The keys between two steps: enough to outlast a miss.
const GAP: usize = 6;
const STEPS: usize = 4;
const IN_FLIGHT: usize = (STEPS * GAP + 1).next_power_of_two();

/// Gives a batch's keys in order, each ready to be found and touched.
pub(in super::super) struct Foresight<'a> {
    keys: &'a Keys,
    start: usize,
    gap: usize,
    /// The position of the next key to take its first step.
    front: usize,
    /// By position, each key's hash and the entry that is likely to be its own.
    in_flight: [(u64, u32); IN_FLIGHT],
}

impl<'a> Foresight<'a> {
    pub(in super::super) fn new(keys: &'a Keys, start: usize) -> Self {
        let gap = GAP.min((keys.len() - start) / 2);
        Self { keys, start, gap, front: start, in_flight: [(0, NONE); IN_FLIGHT] }
    }

    pub(in super::super) fn next(&mut self, catalog: &Catalog) -> Key<'a> {
        loop {
            if let Some(at) = self.after(0) {
                let key = catalog.key(self.keys.get(at));
                catalog.index.prefetch(key.tag());
                self.in_flight[at % IN_FLIGHT].0 = key.hash;
            }
            if let Some(at) = self.after(1) {
                let (hash, entry) = &mut self.in_flight[at % IN_FLIGHT];
                *entry = catalog.index.with_tag(*hash as u32).next().unwrap_or(NONE);
                catalog.entries.prefetch(*entry);
            }
            if let Some(at) = self.after(2) {
                catalog.foresee_parts(self.in_flight[at % IN_FLIGHT].1);
            }
            if let Some(at) = self.after(3) {
                catalog.foresee_neighbours(self.in_flight[at % IN_FLIGHT].1);
            }
            let ready = self.after(STEPS);
            self.front += 1;
            if let Some(at) = ready {
                return Key { bytes: self.keys.get(at), hash: self.in_flight[at % IN_FLIGHT].0 };
            }
        }
    }

    /// The position of the key that has taken so many steps.
    fn after(&self, steps: usize) -> Option<usize> {
        self.front.checked_sub(steps * self.gap).filter(|at| (self.start..self.keys.len()).contains(at))
    }
}

impl Catalog {
    /// For a sweep that is at `index`.
    pub(in super::super) fn foresee_sweep(&self, index: u32) {
        let [near, far] = [GAP, 2 * GAP].map(|gap| index.saturating_add(gap as u32));
        self.foresee_removal(far);
        self.foresee_neighbours(near);
    }

    /// Call it at each eviction from a node. The victims are a chain, so each call sees one further.
    pub(in super::super) fn foresee_victims(&self, node: usize) {
        let behind = |copy: u32| self.copies.get(self.copies.get(copy)?.newer());
        for head in self.queues[node].evictable_heads() {
            let Some(second) = behind(head) else { continue };
            self.foresee_removal(second.entry);
            if let Some(third) = self.copies.get(second.newer()) {
                self.entries.prefetch(third.entry);
                self.copies.prefetch(third.newer());
            }
        }
    }

    fn foresee_removal(&self, index: u32) {
        self.entry_at(index).into_iter().for_each(|entry| self.index.prefetch(entry.tag));
        self.foresee_parts(index);
    }

    fn foresee_parts(&self, index: u32) {
        if let Some(entry) = self.entry_at(index) {
            self.keys.prefetch(entry.key);
            self.copies.prefetch(entry.first_copy);
            self.groups.foresee_membership(index);
        }
    }

    fn foresee_neighbours(&self, index: u32) {
        if let Some(copy) = self.entry_at(index).map(|entry| &self.copies[entry.first_copy]) {
            self.copies.prefetch(copy.older());
            self.copies.prefetch(copy.newer());
            self.copies.prefetch(copy.sibling);
            self.groups.foresee_group(index);
        }
    }
}
