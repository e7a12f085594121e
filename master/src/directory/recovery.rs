//! What may come back from the time of an earlier master. Nothing that was removed may.
//!
//! A node must drop its values if it was expelled, or if it never caught up with a master that removed something.
//! Those two facts are the **fencing state**. A removal is answered only once its fencing state has reached the election or the state
//! file. That record also lists the masters that it accounts for. Values from any other master are dropped, unless
//! their node is **continuous**: it saw that no master served between its last one and this.
//!
//! Nodes are told the fencing state too, and tell the next master. That covers a record that is out of date, as after a move
//! to another host and back.

use std::collections::VecDeque;

use kvferry_rpc::LeaderState;
use kvferry_wire::{Join, NodeId, limits};

use super::catalog::Key;
use super::tombstones::{Removal, Removals, Spared};
use super::{Millis, Past};
use crate::epochs::{is_accounted_for, start_of};

/// For one TTL after its start, and while any inventory is arriving, the master remembers what it removes
/// and keeps that out of the inventories. A node that comes later than that may keep its values only if
/// nothing has been removed that the master no longer remembers.
#[derive(Default)]
pub(super) struct Recovery {
    epoch: u64,
    /// The epochs that the persisted state lists, including this master's own.
    epochs: Vec<u64>,
    open_until: Millis,
    /// All that this master has removed, for as long as it remembers that.
    removals: Option<Removals>,
    has_removed: bool,
    /// The last of the earlier masters that is known to have removed anything.
    earlier_removal_epoch: u64,
    /// The latest expulsions.
    expelled: VecDeque<NodeId>,
    fencing: u64,
    persists_state: bool,
    durable_fencing: u64,
}

impl Recovery {
    pub(super) fn new(epoch: u64, past: &Past, ttl: Millis) -> Self {
        let mut recovery = Self {
            epoch,
            open_until: if past.is_awaited() { ttl } else { 0 },
            removals: Some(Removals::default()),
            ..Self::default()
        };
        if let Past::Recorded(leader_state) | Past::Stored { leader_state, .. } = past {
            recovery.persists_state = true;
            recovery.epochs = leader_state.epochs.clone();
            recovery.learn_of_removals(leader_state.removal_epoch);
            leader_state.expelled.iter().for_each(|node| recovery.note_expelled(*node));
            recovery.durable_fencing = recovery.fencing;
        }
        recovery
    }

    pub(super) fn extend(&mut self, gap: Millis) {
        if self.is_open() {
            self.open_until += gap;
        }
    }

    pub(super) fn advance(&mut self, now: Millis, any_joining: bool) {
        if now >= self.open_until && !any_joining {
            self.removals = None;
        }
    }

    /// Whether replicas that are not listed may be about to come back.
    pub(super) fn is_open(&self) -> bool {
        self.removals.is_some()
    }

    /// Whether a node may bring values from an earlier master. If so, removals are remembered until it has.
    pub(super) fn welcomes(&mut self, node: &Join, came_from: u64) -> bool {
        let may_be_expelled = node.has_lapsed && self.may_have_forgotten_expulsion(came_from);
        let is_welcome = (self.is_open() || !self.has_removed)
            && !self.expelled.contains(&node.node.id)
            && !self.has_missed_removals(came_from)
            && (node.is_continuous || (!may_be_expelled && self.vouches_for(came_from)));
        if is_welcome {
            self.removals.get_or_insert_default();
        }
        is_welcome
    }

    /// Whether a disk that this master has not seen may return. It last caught up with the master `came_from`.
    pub(super) fn has_nothing_against(&self, disk: NodeId, came_from: u64) -> bool {
        came_from != self.epoch
            && !self.may_have_forgotten_expulsion(came_from)
            && !self.expelled.contains(&disk)
            && self.vouches_for(came_from)
    }

    /// Whether a name that matters may have been pushed off the list.
    fn may_have_forgotten_expulsion(&self, came_from: u64) -> bool {
        self.expelled.len() as u64 == limits::EXPULSIONS
            && start_of(came_from) <= start_of(self.earlier_removal_epoch)
    }

    /// Whether it is known that no master between that one and this has removed anything.
    pub(super) fn vouches_for(&self, came_from: u64) -> bool {
        is_accounted_for(came_from, &self.epochs) && !self.has_missed_removals(came_from)
    }

    pub(super) fn has_missed_removals(&self, came_from: u64) -> bool {
        start_of(came_from) < start_of(self.earlier_removal_epoch)
    }

    /// Notes that the master of `epoch` removed something. Returns true if that was not known.
    pub(super) fn learn_of_removals(&mut self, epoch: u64) -> bool {
        // An epoch greater than this master's is from before the record was lost and the clock was set back.
        let epoch = if epoch == self.epoch { 0 } else { epoch.min(self.epoch - 1) };
        let is_new = start_of(epoch) > start_of(self.earlier_removal_epoch);
        if is_new {
            (self.earlier_removal_epoch, self.fencing) = (epoch, self.fencing + 1);
        }
        is_new
    }

    pub(super) fn note_removed(&mut self, removal: Removal<'_>, spared: Spared) {
        self.fencing += u64::from(!std::mem::replace(&mut self.has_removed, true));
        self.removals.iter_mut().for_each(|removals| removals.add(removal, spared));
    }

    /// Quotas are persisted together with the fencing state.
    pub(super) fn note_quotas_changed(&mut self) {
        self.fencing += 1;
    }

    pub(super) fn was_removed(&self, key: Key<'_>, sequence: Option<u64>) -> bool {
        self.removals.as_ref().is_some_and(|removals| removals.has(key, sequence))
    }

    pub(super) fn note_expelled(&mut self, node: NodeId) {
        if !self.expelled.contains(&node) {
            if self.expelled.len() as u64 == limits::EXPULSIONS {
                self.expelled.pop_front();
            }
            self.expelled.push_back(node);
            self.fencing += 1;
        }
    }

    /// Merges a node's list, which may lag behind this one. The names before the first that both lists have never push
    /// others off this list, and neither does a full list that shares none.
    pub(super) fn learn_of_expulsions(&mut self, theirs: &[NodeId]) {
        let unrelated = if theirs.len() as u64 == limits::EXPULSIONS { theirs.len() } else { 0 };
        let first_shared = theirs.iter().position(|node| self.expelled.contains(node));
        let (older, newer) = theirs.split_at(first_shared.unwrap_or(unrelated));
        let newer: Vec<_> = newer.iter().copied().filter(|node| !self.expelled.contains(node)).collect();
        for node in older.iter().rev() {
            if (self.expelled.len() as u64) < limits::EXPULSIONS && !self.expelled.contains(node) {
                self.expelled.push_front(*node);
                // This step makes every node that knows less get the whole list.
                self.fencing += self.expelled.len() as u64;
            }
        }
        newer.into_iter().for_each(|node| self.note_expelled(node));
    }

    /// The number of the fencing state, which counts the changes to the [`leader_state`](Self::leader_state).
    pub(super) fn fencing(&self) -> u64 {
        self.fencing
    }

    pub(super) fn removal_epoch(&self) -> u64 {
        if self.has_removed { self.epoch } else { self.earlier_removal_epoch }
    }

    /// At least the expulsions that are not in the first `known` changes to the fencing state.
    pub(super) fn expelled_since(&self, known: u64) -> Vec<NodeId> {
        let fencing = self.fencing.saturating_sub(known) as usize;
        self.expelled.iter().skip(self.expelled.len().saturating_sub(fencing)).copied().collect()
    }

    pub(super) fn leader_state(&self) -> LeaderState {
        LeaderState {
            epoch: self.epoch,
            removal_epoch: self.removal_epoch(),
            expelled: self.expelled_since(0),
            epochs: self.epochs.clone(),
            ..LeaderState::default()
        }
    }

    pub(super) fn note_witnessed(&mut self, fencing: u64) {
        if !self.persists_state {
            self.note_persisted(fencing);
        }
    }

    pub(super) fn note_persisted(&mut self, fencing: u64) {
        self.durable_fencing = self.durable_fencing.max(fencing);
    }

    pub(super) fn awaits_persistence(&self) -> bool {
        self.persists_state && self.durable_fencing < self.fencing
    }

    /// With no persisted state and no node to tell, there is nothing to wait for.
    pub(super) fn is_durable(&self, fencing: u64, has_witnesses: impl FnOnce() -> bool) -> bool {
        self.durable_fencing >= fencing || !(self.persists_state || has_witnesses())
    }
}
