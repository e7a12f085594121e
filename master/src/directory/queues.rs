//! The order in which one node's copies are evicted. Every step takes constant time.

use std::cell::Cell;

use super::Millis;
use super::catalog::Rank;
use crate::storage::{NONE, Pool};

/// One node's copy of one entry.
pub(super) struct Copy {
    pub(super) entry: u32,
    /// The next copy of the same entry.
    pub(super) sibling: u32,
    /// The member's slot.
    pub(super) node: u32,
    /// How many replicas of the entry were asked for. The entry has no room for it.
    pub(super) wanted: u8,
    /// Its node has been told to fetch it, and has not said that it has.
    pub(super) is_arriving: bool,
    lane: Lane,
    older: u32,
    newer: u32,
}

impl Copy {
    pub(super) fn new(entry: u32, sibling: u32, node: u32, wanted: u8) -> Self {
        Self { entry, sibling, node, wanted, is_arriving: false, lane: Lane::Plain, older: NONE, newer: NONE }
    }

    pub(super) fn older(&self) -> u32 {
        self.older
    }

    pub(super) fn newer(&self) -> u32 {
        self.newer
    }
}

/// Each lane is in order of last use. All leases are equally long, so a leased lane is also in order of
/// expiry: if its oldest copy is still leased, all are, and eviction never has to skip over any.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Plain,
    Leased,
    SoftPinned,
    SoftPinnedLeased,
    HardPinned,
}

#[derive(Clone, Copy)]
struct Ends {
    oldest: u32,
    newest: u32,
}

pub(super) struct Queues {
    lanes: [Ends; 5],
    pub(super) used_bytes: u64,
    /// That of the next victim, as last worked out. It holds until the time given, or until a head changes.
    pub(super) next_rank: Cell<Option<(Option<Rank>, Millis)>>,
}

impl Default for Queues {
    fn default() -> Self {
        Self { lanes: [Ends { oldest: NONE, newest: NONE }; 5], used_bytes: 0, next_rank: Cell::new(None) }
    }
}

impl Queues {
    pub(super) fn push(&mut self, copies: &mut Pool<Copy>, index: u32, lane: Lane) {
        let ends = &mut self.lanes[lane as usize];
        let copy = &mut copies[index];
        (copy.lane, copy.older, copy.newer) = (lane, ends.newest, NONE);
        match ends.newest {
            NONE => (ends.oldest, self.next_rank) = (index, Cell::new(None)),
            newest => copies[newest].newer = index,
        }
        ends.newest = index;
    }

    pub(super) fn unlink(&mut self, copies: &mut Pool<Copy>, index: u32) {
        let Copy { lane, older, newer, .. } = copies[index];
        let ends = &mut self.lanes[lane as usize];
        match older {
            NONE => (ends.oldest, self.next_rank) = (newer, Cell::new(None)),
            older => copies[older].newer = newer,
        }
        match newer {
            NONE => ends.newest = older,
            newer => copies[newer].older = older,
        }
    }

    /// The oldest copy of each lane that may be evicted from.
    pub(super) fn evictable_heads(&self) -> [u32; 4] {
        [Lane::Plain, Lane::Leased, Lane::SoftPinned, Lane::SoftPinnedLeased]
            .map(|lane| self.lanes[lane as usize].oldest)
    }

    pub(super) fn any(&self) -> Option<u32> {
        self.lanes.iter().map(|ends| ends.oldest).find(|oldest| *oldest != NONE)
    }
}
