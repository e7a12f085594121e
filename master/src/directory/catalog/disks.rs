//! Copies that are on a node's disk. They take none of its memory, and the node decides when they go.

use super::super::Millis;
use super::super::queues::Lane;
use super::{Catalog, Record, USE};

impl Catalog {
    /// The holders that have the entry in memory and not on a disk.
    pub(in super::super) fn in_memory(&self, entry: u32) -> impl Iterator<Item = usize> {
        self.copies_of(entry).filter(|copy| !self.copies[*copy].is_on_disk()).map(|copy| self.node_of(copy))
    }

    #[inline]
    pub(in super::super) fn is_on_any_disk(&self, entry: u32) -> bool {
        let is_there = |copy| self.copies[copy].is_on_disk() && !self.copies[copy].is_arriving;
        self.disk_copies > 0 && self.copies_of(entry).any(is_there)
    }

    /// Whether a node's copy is on its disk, or is arriving there.
    pub(in super::super) fn is_on_disk_of(&self, entry: u32, node: usize) -> bool {
        self.disk_copies > 0 && self.copy_on(entry, node).is_some_and(|copy| self.copies[copy].is_on_disk())
    }

    pub(in super::super) fn disk_bytes(&self, node: usize) -> u64 {
        self.nodes.get(node).map_or(0, |node| node.disk_bytes)
    }

    /// Moves a node's copy between its memory and its disk. The copy must be in the other place.
    pub(in super::super) fn move_copy(&mut self, index: u32, node: usize, to_disk: bool, now: Millis) {
        let (copy, entry) = (self.copy_on(index, node).expect("the node has a copy"), self.entry(index));
        let (lane, bytes) = (if to_disk { Lane::Disk } else { entry.lane(now) }, self.charge(index));
        self.unlink(copy, bytes);
        self.link(copy, lane, bytes);
        self.disk_copies = if to_disk { self.disk_copies + 1 } else { self.disk_copies - 1 };
        self.changes += 1;
        self.journal_change(index);
    }

    /// Returns false if the node has no copy.
    pub(in super::super) fn forget_copy(&mut self, entry: u32, node: usize) -> bool {
        self.copy_on(entry, node).map(|copy| self.remove_copy(copy)).is_some()
    }

    pub(in super::super) fn note_read_from_disk(&mut self, entry: u32) {
        self.uses += USE;
        self.entries[entry].last_use =
            self.uses | if self.advisor.is_some() { Record::Proven } else { Record::Fresh } as u64;
    }

    /// About how many entries there are in memory.
    pub(super) fn resident_count(&self) -> u64 {
        match self.disk_copies {
            0 => self.count,
            on_disk => self.count * (self.copy_count - on_disk) / self.copy_count,
        }
    }

    pub(super) fn copy_on(&self, entry: u32, node: usize) -> Option<u32> {
        self.copies_of(entry).find(|copy| self.node_of(*copy) == node)
    }
}
