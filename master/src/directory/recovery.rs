//! What may come back from the time of an earlier master. Nothing that was removed may.

use std::collections::{BTreeSet, VecDeque};

use kvferry_wire::{NodeId, limits};

use super::Millis;
use super::catalog::Key;
use super::selection::Selection;

/// For one TTL after its start, and while any inventory is arriving, the master remembers what it removes
/// and keeps that out of the inventories. A node that comes later than that may keep its values only if
/// nothing has been removed that the master no longer remembers.
pub(super) struct Recovery {
    open_until: Millis,
    is_remembering: bool,
    /// Hashes of keys. A collision only costs a miss.
    removed: BTreeSet<u64>,
    cleared: Vec<Selection>,
    has_forgotten: bool,
    /// The latest expulsions. Every node is told of them, and tells the next master.
    expelled: VecDeque<NodeId>,
    expulsions: u64,
}

impl Recovery {
    pub(super) fn new(open_until: Millis) -> Self {
        let (removed, cleared, expelled) = Default::default();
        Self {
            open_until,
            is_remembering: true,
            removed,
            cleared,
            has_forgotten: false,
            expelled,
            expulsions: 0,
        }
    }

    pub(super) fn extend(&mut self, gap: Millis) {
        self.open_until += gap;
    }

    pub(super) fn advance(&mut self, now: Millis, any_joining: bool) {
        if now >= self.open_until && !any_joining {
            self.has_forgotten |= !self.removed.is_empty() || !self.cleared.is_empty();
            (self.is_remembering, self.removed, self.cleared) = Default::default();
        }
    }

    /// Whether a node may bring values from an earlier master. If so, removals are remembered until it has.
    pub(super) fn welcomes(&mut self, node: NodeId) -> bool {
        let is_welcome = !self.has_forgotten && !self.expelled.contains(&node);
        self.is_remembering |= is_welcome;
        is_welcome
    }

    pub(super) fn note_removed(&mut self, hash: u64) {
        match self.is_remembering {
            true => _ = self.removed.insert(hash),
            false => self.has_forgotten = true,
        }
    }

    pub(super) fn note_cleared(&mut self, selection: &Selection) {
        match self.is_remembering {
            true if self.cleared.contains(selection) => {}
            true => self.cleared.push(selection.clone()),
            false => self.has_forgotten = true,
        }
    }

    pub(super) fn was_removed(&self, key: Key<'_>) -> bool {
        self.removed.contains(&key.hash) || self.cleared.iter().any(|selection| selection.has(key.bytes))
    }

    pub(super) fn note_expelled(&mut self, node: NodeId) {
        if !self.expelled.contains(&node) {
            if self.expelled.len() as u64 == limits::EXPULSIONS {
                self.expelled.pop_front();
            }
            self.expelled.push_back(node);
            self.expulsions += 1;
        }
    }

    pub(super) fn expulsions(&self) -> u64 {
        self.expulsions
    }

    /// The expulsions after the first `known`.
    pub(super) fn expelled_since(&self, known: u64) -> Vec<NodeId> {
        let news = self.expulsions.saturating_sub(known) as usize;
        self.expelled.iter().skip(self.expelled.len().saturating_sub(news)).copied().collect()
    }
}
