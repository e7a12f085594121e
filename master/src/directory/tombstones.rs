//! What was removed while a disk was away, so that it can come back with everything else. A pool file counts as a disk here.
//!
//! This master can tell that from its **journal** of removals. The next cannot, so a disk that has missed any is
//! also named among the expelled.

use std::collections::{BTreeMap, VecDeque};

use kvferry_wire::{NodeId, limits};

use super::catalog::Key;
use super::selection::Selection;

const MOST_REMOVALS: usize = 1 << 18;
const MOST_SELECTIONS: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Removal<'a> {
    /// The hash of one key. A collision only costs a miss.
    Key(u64),
    Bulk(&'a Selection),
}

/// Which of this master's values a removal leaves alone, by their sequences.
#[derive(Clone, Copy)]
pub(super) struct Spared {
    /// Those that were claimed afterwards.
    pub(super) from: u64,
    /// For an upsert, its own value. Otherwise it is zero.
    pub(super) also: u64,
}

/// Removals that a joining node's inventory is checked against. Of several for one key, the last counts.
#[derive(Default)]
pub(super) struct Removals {
    keys: BTreeMap<u64, Spared>,
    selections: Vec<(Selection, Spared)>,
}

impl Removals {
    pub(super) fn add(&mut self, removal: Removal<'_>, spared: Spared) {
        match removal {
            Removal::Key(hash) => _ = self.keys.insert(hash, spared),
            Removal::Bulk(selection) => {
                self.selections.retain(|(known, _)| known != selection);
                self.selections.push((selection.clone(), spared));
            }
        }
    }

    /// `sequence` is that of the value if this master has granted it, and otherwise `None`.
    pub(super) fn has(&self, key: Key<'_>, sequence: Option<u64>) -> bool {
        let hits = |spared: &Spared| sequence.is_none_or(|it| it < spared.from && it != spared.also);
        self.keys.get(&key.hash).is_some_and(hits)
            || self.selections.iter().any(|(selection, spared)| hits(spared) && selection.has(key.bytes))
    }
}

#[derive(Default)]
pub(super) struct Tombstones {
    /// The hash of each key that was removed, and a zero for each selection.
    journal: VecDeque<(u64, Spared)>,
    /// How many removals have been dropped from the front of the journal.
    forgotten: u64,
    selections: VecDeque<(u64, Selection, Spared)>,
    /// The disks that are away, each with the journal position up to which it had carried out removals.
    absent: VecDeque<(NodeId, u64)>,
    /// The disks that are away and have missed nothing so far.
    up_to_date: Vec<NodeId>,
    /// What each returning disk has missed, by the node that is listing its values.
    returning: BTreeMap<NodeId, Removals>,
}

impl Tombstones {
    pub(super) fn position(&self) -> u64 {
        self.forgotten + self.journal.len() as u64
    }

    /// Returns the absent disks for which this removal is the first that they miss.
    pub(super) fn note(&mut self, removal: Removal<'_>, spared: Spared) -> Vec<NodeId> {
        if let Removal::Bulk(selection) = removal {
            self.selections.retain(|(_, known, _)| known != selection);
            if self.selections.len() == MOST_SELECTIONS {
                self.selections.pop_front().into_iter().for_each(|(at, ..)| self.forget_until(at + 1));
            }
            self.selections.push_back((self.position(), selection.clone(), spared));
        }
        if self.journal.len() == MOST_REMOVALS {
            self.forget_until(self.forgotten + 1);
        }
        self.journal.push_back((if let Removal::Key(hash) = removal { hash } else { 0 }, spared));
        self.returning.values_mut().for_each(|missed| missed.add(removal, spared));
        std::mem::take(&mut self.up_to_date)
    }

    fn forget_until(&mut self, position: u64) {
        self.journal.drain(..position.saturating_sub(self.forgotten) as usize);
        self.forgotten = self.forgotten.max(position);
    }

    /// Notes that a disk has gone away. Returns true if it must be listed among the expelled at once.
    pub(super) fn note_absent(&mut self, disk: NodeId, obeyed: u64) -> bool {
        if self.absent.len() as u64 == limits::EXPULSIONS {
            self.absent.pop_front();
        }
        self.absent.push_back((disk, obeyed));
        let is_outdated = obeyed < self.position() || self.up_to_date.len() as u64 == limits::EXPULSIONS;
        self.up_to_date.extend((!is_outdated).then_some(disk));
        is_outdated
    }

    pub(super) fn absent_since(&self, disk: NodeId) -> Option<u64> {
        self.absent.iter().rfind(|(known, _)| *known == disk).map(|(_, obeyed)| *obeyed)
    }

    /// Whether the journal still has everything from this position on.
    pub(super) fn reaches(&self, position: u64) -> bool {
        position >= self.forgotten
    }

    /// Collects what a node has missed since a position that the journal [`reaches`](Self::reaches).
    pub(super) fn begin_return(&mut self, node: NodeId, since: u64) {
        let skipped = since - self.forgotten;
        let mut keys = BTreeMap::new();
        keys.extend(self.journal.range(skipped as usize..).copied());
        let missed = self.selections.iter().filter(|(at, ..)| *at >= since);
        let selections = missed.map(|(_, selection, spared)| (selection.clone(), *spared)).collect();
        self.returning.insert(node, Removals { keys, selections });
    }

    /// What a node's disk has missed, if the node is returning with one.
    pub(super) fn missed_by(&self, node: NodeId) -> Option<&Removals> {
        self.returning.get(&node)
    }

    pub(super) fn end_return(&mut self, node: NodeId) {
        self.returning.remove(&node);
    }
}
