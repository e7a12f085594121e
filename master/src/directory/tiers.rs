//! Nodes' disks. The master says what moves between memory and disk; the node says what its disk has lost.

use kvferry_wire::{Done, Lost, Move, NodeId};

use super::Directory;
use super::catalog::{Demand, Reach};
use super::jobs::{SlicedJob, at_once};
use super::misses::Fate;

/// Takes the copies that a node's disk has lost out of the catalog.
pub(super) fn forgetting(Lost { node, epoch, keys, versions }: Lost) -> impl SlicedJob {
    let mut done = 0;
    move |directory: &mut Directory| {
        let slot = match directory.hear_in(epoch, node) {
            Ok(slot) => slot,
            Err(error) => return Some(at_once(&error)),
        };
        let is_done = directory.visit(&keys, &mut done, |directory, at, key| {
            let listed = directory.catalog.find(key);
            if let Some(entry) =
                listed.filter(|entry| directory.catalog.entry(*entry).value.version == versions[at])
            {
                directory.evict_copy(entry, slot);
            }
        });
        is_done.then(|| at_once(Done { count: 0 }))
    }
}

impl Directory {
    /// Whether a value must stay in memory for good, since it may leave only for a disk that would not take it.
    pub(super) fn is_too_large_to_spill(&self, slot: usize, size: u64) -> bool {
        let tier = &self.members[slot].tier;
        self.policy.requires_spill && tier.disk != NodeId::NONE && size > tier.largest_bytes
    }

    pub(super) fn has_disk(&self, slot: usize) -> bool {
        self.members[slot].tier.disk != NodeId::NONE && self.members[slot].takes_values()
    }

    /// Whether an entry would outlast its eviction from memory.
    pub(super) fn reaches_disk(&self, entry: u32) -> bool {
        self.catalog.is_on_any_disk(entry) || self.catalog.sources(entry).any(|slot| self.has_disk(slot))
    }

    /// Takes an entry out of every node's memory.
    pub(super) fn evict(&mut self, entry: u32) {
        let (value, tag) = (self.catalog.entry(entry).value, self.catalog.entry(entry).tag);
        let reaches_disk = self.reaches_disk(entry);
        if self.catalog.in_memory(entry).next().is_none() || (self.policy.requires_spill && !reaches_disk) {
            return;
        }
        self.catalog.note_eviction(entry);
        if !reaches_disk {
            return self.discard_as(entry, Fate::Evicted);
        }
        self.totals.spilled.add(value.size);
        for slot in self.catalog.in_memory(entry).collect::<Vec<_>>() {
            if self.has_disk(slot) && !self.catalog.is_arriving(entry, value.version, slot) {
                self.catalog.move_copy(entry, slot, true, self.now);
                self.members.order(slot, Move::Spill, value.version, tag);
            } else {
                self.evict_copy(entry, slot);
            }
        }
    }

    pub(super) fn evict_copy(&mut self, entry: u32, slot: usize) {
        let (value, tag) = (self.catalog.entry(entry).value, self.catalog.entry(entry).tag);
        // Even a node that has reported the value lost is told to drop it, since it may have spilled it again.
        if self.catalog.forget_copy(entry, slot) {
            self.members.order_drop(slot, value.version, tag);
        }
        if self.catalog.sources(entry).next().is_none() {
            self.discard_as(entry, Fate::Evicted);
        }
    }

    /// Call it for a check that is likely to be followed by a get. The node begins to read the value from its disk.
    pub(super) fn prefetch(&mut self, entry: u32) {
        let Some(slot) = self.disk_to_load_from(entry) else { return };
        let (version, tag) = (self.catalog.entry(entry).value.version, self.catalog.entry(entry).tag);
        if self.members[slot].drops.last_for(tag).is_none() {
            self.members.order(slot, Move::Prefetch, version, tag);
        }
    }

    /// A node whose disk has an entry that is in no node's memory.
    #[inline]
    fn disk_to_load_from(&self, entry: u32) -> Option<usize> {
        if !self.catalog.is_on_any_disk(entry) || self.catalog.in_memory(entry).next().is_some() {
            return None;
        }
        self.present_sources(entry).next().filter(|slot| self.has_disk(*slot))
    }

    /// Call it for a get. A value goes back into memory if, had it been there since its last get, it still would be.
    /// So a scan over the disk displaces nothing.
    pub(super) fn promote_if_hot(&mut self, entry: u32) {
        let Some(slot) = self.disk_to_load_from(entry) else { return };
        let (rank, needed) = (self.catalog.rank(entry, self.now), self.catalog.charge(entry));
        self.catalog.note_read_from_disk(entry);
        let demand =
            Demand { tenant: self.catalog.tenant_of(entry), bytes: needed, reach: Reach::Unprotected };
        let is_hot = self.shortage(slot, needed) == 0
            || self.in_line(slot, demand).next().is_some_and(|(_, next)| next < rank);
        let Some(victims) = is_hot.then(|| self.victims_for(slot, demand).ok()).flatten() else { return };
        self.evict_from(slot, victims, drop);
        let (value, tag) = (self.catalog.entry(entry).value, self.catalog.entry(entry).tag);
        self.catalog.move_copy(entry, slot, false, self.now);
        self.members.order(slot, Move::Promote, value.version, tag);
        self.totals.promoted.add(value.size);
    }
}
