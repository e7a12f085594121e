//! The nodes, and the orders on their way to each.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use kvferry_wire::{Move, NodeId, NodeInfo, Version};
use slab::Slab;

use super::hosts::Host;
use super::inspection::Throughput;
use super::offload::Offload;
use super::repair::Drain;
use super::replication::ReplicationQueue;
use super::returns::Tier;
use super::{Millis, Ticket};

/// The most drops in one answer to a poll.
pub(super) const DROPS_PER_ORDER: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MemberState {
    /// It is still sending its inventory.
    Joining,
    Ready,
    /// It has left or been expelled. It keeps its slot until its copies are forgotten.
    Departed,
}

/// A node's request for orders, held until there are some.
pub(super) struct HeldPoll {
    pub(super) ticket: Ticket,
    pub(super) since: Millis,
    pub(super) fencing: u64,
    pub(super) replication: u64,
}

pub(super) struct Member {
    pub(super) info: NodeInfo,
    pub(super) host: Host,
    pub(super) state: MemberState,
    pub(super) capacity_bytes: u64,
    pub(super) claimed_bytes: u64,
    /// How many times in a row a large value that was due for eviction has been passed over.
    pub(super) skipped_evictions: u32,
    pub(super) last_heard: Millis,
    /// The sequence of the first claim that may be written to it.
    pub(super) floor: u64,
    pub(super) poll: Option<HeldPoll>,
    pub(super) drops: Drops,
    /// The last master that it had caught up with, if it came with values.
    pub(super) came_from: Option<u64>,
    pub(super) replication: ReplicationQueue,
    /// It is set once the node has asked to leave.
    pub(super) drain: Option<Drain>,
    pub(super) tier: Tier,
    pub(super) offload: Offload,
    pub(super) version: String,
    pub(super) throughput: Throughput,
}

impl Member {
    pub(super) fn takes_values(&self) -> bool {
        self.state == MemberState::Ready && self.drain.is_none()
    }
}

/// The versions that a node has been told to drop or move, and has not yet confirmed.
#[derive(Default)]
pub(super) struct Drops {
    /// Each order has its key's tag. Keys that share a tag only cost each other a wait or a miss.
    queue: VecDeque<(Version, u32, Move)>,
    obeyed: u64,
    /// For each tag, the position of its last order, and the greatest version in any of them.
    by_key: HashMap<u32, (u64, Version)>,
}

impl Drops {
    /// How many orders the node has confirmed.
    pub(super) fn obeyed(&self) -> u64 {
        self.obeyed
    }

    /// How many orders it has been given.
    pub(super) fn position(&self) -> u64 {
        self.obeyed + self.queue.len() as u64
    }

    pub(super) fn unconfirmed(&self) -> impl ExactSizeIterator<Item = (Version, Move)> {
        self.queue.iter().map(|(version, _, what)| (*version, *what))
    }

    pub(super) fn last_for(&self, tag: u32) -> Option<u64> {
        self.by_key.get(&tag).map(|(position, _)| *position)
    }

    /// Whether an unconfirmed order may be about this version. One for a key's older value says nothing of its newer one.
    pub(super) fn may_concern(&self, tag: u32, version: Version) -> bool {
        self.by_key.get(&tag).is_some_and(|(_, greatest)| version <= *greatest)
    }

    pub(super) fn confirm(&mut self, position: u64) {
        while self.obeyed < position
            && let Some((_, tag, _)) = self.queue.pop_front()
        {
            self.obeyed += 1;
            if self.last_for(tag) == Some(self.obeyed) {
                self.by_key.remove(&tag);
            }
        }
        if self.queue.is_empty() && self.queue.capacity() > DROPS_PER_ORDER {
            *self = Self { obeyed: self.obeyed, ..Self::default() };
        }
    }
}

#[derive(Default)]
pub(super) struct Members {
    slots: Slab<Member>,
    /// The slots of the members that have not departed.
    by_id: HashMap<NodeId, usize>,
    /// The members whose held poll may be due an answer.
    due: BTreeSet<usize>,
    departed: Vec<usize>,
    /// Departed members whose pool file is expected back, each with how long. Their copies are forgotten only after that,
    /// so that the entries keep their place in line and do not count as lost.
    awaited: Vec<(usize, Millis)>,
    departures: u64,
}

impl Members {
    pub(super) fn admit(&mut self, member: Member) -> usize {
        let (id, slot) = (member.info.id, self.slots.insert(member));
        self.by_id.insert(id, slot);
        slot
    }

    pub(super) fn slot_of(&self, id: NodeId) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    pub(super) fn is_present(&self, slot: usize) -> bool {
        self[slot].state != MemberState::Departed
    }

    pub(super) fn present(&self) -> impl Iterator<Item = (usize, &Member)> {
        self.slots.iter().filter(|(_, member)| member.state != MemberState::Departed)
    }

    pub(super) fn drains(&mut self) -> impl Iterator<Item = &mut Drain> {
        self.slots.iter_mut().filter_map(|(_, member)| member.drain.as_mut())
    }

    pub(super) fn count(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn any_joining(&self) -> bool {
        self.present().any(|(_, member)| member.state == MemberState::Joining)
    }

    pub(super) fn order_drop(&mut self, slot: usize, version: Version, tag: u32) {
        self.order(slot, Move::Drop, version, tag);
    }

    pub(super) fn order(&mut self, slot: usize, what: Move, version: Version, tag: u32) {
        if self.is_present(slot) {
            let drops = &mut self.slots[slot].drops;
            drops.queue.push_back((version, tag, what));
            let position = drops.position();
            let last = drops.by_key.entry(tag).or_default();
            *last = (position, version.max(last.1));
            self.mark_due(slot);
        }
    }

    pub(super) fn mark_due(&mut self, slot: usize) {
        self.due.insert(slot);
    }

    pub(super) fn mark_all_due(&mut self) {
        self.due.extend(self.by_id.values());
    }

    pub(super) fn next_due(&mut self) -> Option<usize> {
        self.due.pop_first()
    }

    pub(super) fn excuse_silence(&mut self, gap: Millis) {
        self.slots.iter_mut().for_each(|(_, member)| member.last_heard += gap);
    }

    pub(super) fn depart(&mut self, slot: usize, awaited_until: Option<Millis>) {
        self.slots[slot].state = MemberState::Departed;
        self.by_id.remove(&self.slots[slot].info.id);
        self.due.remove(&slot);
        match awaited_until {
            Some(until) => self.awaited.push((slot, until)),
            None => self.departed.push(slot),
        }
        self.departures += 1;
    }

    /// `is_over` gets an awaited member and the end of its time.
    pub(super) fn stop_awaiting(&mut self, is_over: impl Fn(Millis, &Member) -> bool) {
        let ended = self.awaited.extract_if(.., |(slot, until)| is_over(*until, &self.slots[*slot]));
        self.departed.extend(ended.map(|(slot, _)| slot));
    }

    /// Whether the catalog may list copies on members that have departed.
    pub(super) fn any_departed(&self) -> bool {
        !self.departed.is_empty() || !self.awaited.is_empty()
    }

    /// Counts the departures. While it stays the same, no slot that was present has changed its member.
    pub(super) fn departures(&self) -> u64 {
        self.departures
    }

    pub(super) fn next_departed(&self) -> Option<usize> {
        self.departed.last().copied()
    }

    /// Frees the slot that [`next_departed`](Self::next_departed) gave.
    pub(super) fn forget_departed(&mut self) {
        self.slots.remove(self.departed.pop().expect("one has departed"));
    }
}

impl std::ops::Index<usize> for Members {
    type Output = Member;

    fn index(&self, slot: usize) -> &Member {
        &self.slots[slot]
    }
}

impl std::ops::IndexMut<usize> for Members {
    fn index_mut(&mut self, slot: usize) -> &mut Member {
        &mut self.slots[slot]
    }
}
