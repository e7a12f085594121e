//! Removing values, and knowing when they are really gone.

use std::collections::BTreeMap;
use std::mem::take;

use kvferry_wire::{Message, NodeId, Remove, Status, Statuses};

use super::catalog::Key;
use super::jobs::SlicedJob;
use super::members::{Drops, Member, Members};
use super::misses::Fate;
use super::tombstones::Removal;
use super::{Directory, Ticket};

/// What makes a removal final.
#[derive(Default)]
pub(super) struct Awaited {
    /// Nodes that must each obey their orders up to a position, or depart.
    drops: BTreeMap<NodeId, u64>,
    /// Whether the reply must also wait until the fencing state is durable.
    is_removal: bool,
}

impl Awaited {
    /// Waits only until the leader state is durable.
    pub(super) fn persistence() -> Self {
        Self { is_removal: true, ..Self::default() }
    }

    /// Adds the drops that are on their way for keys with these tags.
    pub(super) fn add_removal_of(&mut self, tags: &[u32], members: &Members) {
        if !tags.is_empty() {
            self.add(members, |drops| tags.iter().filter_map(|tag| drops.last_for(*tag)).max());
        }
    }

    pub(super) fn add(&mut self, members: &Members, position: impl Fn(&Drops) -> Option<u64>) {
        self.is_removal = true;
        for (_, member) in members.present().filter(|(_, member)| member.drops.unconfirmed().len() > 0) {
            if let Some(position) = position(&member.drops) {
                let awaited = self.drops.entry(member.info.id).or_default();
                *awaited = position.max(*awaited);
            }
        }
    }

    fn are_dropped(&self, members: &Members) -> bool {
        self.drops.iter().all(|(id, position)| {
            members.slot_of(*id).is_none_or(|slot| members[slot].drops.obeyed() >= *position)
        })
    }
}

pub(super) struct HeldReply {
    ticket: Ticket,
    reply: Message,
    awaited: Awaited,
    /// The number of the fencing state when the last of the drops was settled, perhaps by an expulsion.
    fencing: Option<u64>,
}

pub(super) fn removing(Remove { keys, force }: Remove) -> impl SlicedJob {
    let (mut done, mut statuses, mut awaited) = (0, Vec::with_capacity(keys.len()), Awaited::default());
    move |directory: &mut Directory| {
        let mut removed = Vec::new();
        let is_done = directory.visit(&keys, &mut done, |directory, _, key| {
            statuses.push(directory.remove(key, force, &mut removed))
        });
        awaited.add_removal_of(&removed, &directory.members);
        is_done.then(|| (Statuses { statuses: take(&mut statuses) }.into(), take(&mut awaited)))
    }
}

impl Directory {
    fn remove(&mut self, key: Key<'_>, force: bool, removed: &mut Vec<u32>) -> Status {
        let found = self.readable(key);
        if !force && found.is_some_and(|entry| self.catalog.entry(entry).is_leased(self.now)) {
            return Status::Leased;
        }
        // Even a key that is not listed may be on a node: evicted a moment ago, half put, or older than this
        // master.
        self.revoke(self.claims_on(key));
        self.note_removed(Removal::Key(key.hash), 0);
        removed.push(key.tag());
        // An entry whose holders have all departed may still be arriving on another node.
        if let Some(entry) = found.or_else(|| self.catalog.find(key)) {
            self.discard_as(entry, Fate::Removed);
        }
        if found.is_some() { Status::Ok } else { Status::Missing }
    }

    /// Takes an entry out of the catalog, and tells its holders to drop it. Returns its size.
    pub(super) fn discard(&mut self, index: u32) -> u64 {
        let entry = self.catalog.entry(index);
        for slot in self.catalog.holders(index) {
            self.members.order_drop(slot, entry.value.version, entry.tag);
        }
        if entry.value.version.epoch == self.claims.next().epoch {
            self.superseded.note(entry.tag, entry.value.version.sequence);
        }
        let size = entry.value.size;
        self.catalog.remove(index);
        size
    }

    pub(super) fn reply_when_gone(&mut self, ticket: Ticket, reply: Message, awaited: Awaited) {
        let mut held = HeldReply { ticket, reply, awaited, fencing: None };
        match !held.awaited.is_removal || self.is_final(&mut held) {
            true => self.replies.push_back((ticket, held.reply)),
            false => self.held.push(held),
        }
    }

    /// Whether a reply waits for the member to drop something.
    pub(super) fn is_awaited(&self, member: &Member) -> bool {
        let position = |held: &HeldReply| held.awaited.drops.get(&member.info.id).copied();
        self.held.iter().filter_map(position).any(|position| position > member.drops.obeyed())
            || (!self.sweeps.is_empty() && member.drops.unconfirmed().len() > 0)
    }

    pub(super) fn release_replies(&mut self) {
        let mut held = take(&mut self.held);
        let due: Vec<_> = held.extract_if(.., |held| self.is_final(held)).collect();
        self.replies.extend(due.into_iter().map(|held| (held.ticket, held.reply)));
        self.held = held;
    }

    fn is_final(&self, held: &mut HeldReply) -> bool {
        if self.now < self.startup_grace.removals_from() || !held.awaited.are_dropped(&self.members) {
            return false;
        }
        let has_witnesses = || self.members.present().any(|(slot, _)| !self.is_late(slot));
        self.recovery.is_durable(*held.fencing.get_or_insert(self.recovery.fencing()), has_witnesses)
    }
}
