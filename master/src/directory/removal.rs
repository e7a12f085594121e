//! Removing values, and knowing when they are really gone.

use kvferry_wire::{Done, Message, NodeId, Remove, Status, Statuses, Version};

use super::members::Member;
use super::selection::Selection;
use super::{Directory, SLICE, Ticket};

/// A reply that waits until each of these nodes has obeyed its orders up to a position, or has departed.
pub(super) struct HeldReply {
    ticket: Ticket,
    reply: Message,
    awaited: Vec<(NodeId, u64)>,
}

/// A `remove_all` under way.
pub(super) struct Sweep {
    ticket: Ticket,
    selection: Selection,
    force: bool,
    /// Values claimed since it began are spared.
    began: Version,
    cursor: u32,
    removed: u64,
}

impl Directory {
    pub(super) fn remove(&mut self, ticket: Ticket, request: &Remove) -> Option<Message> {
        let mut removed = Vec::new();
        let remove = |key| {
            let key = self.catalog.key(key);
            let found = self.readable(key);
            if !request.force && found.is_some_and(|entry| self.catalog.entry(entry).is_leased(self.now)) {
                return Status::Leased;
            }
            // Even a key that is not listed may be on a node: evicted a moment ago, half put, or older
            // than this master.
            self.revoke_claims_on(key);
            self.recovery.note_removed(key.hash);
            removed.push(key.hash);
            found.map(|entry| self.discard(entry)).map_or(Status::Missing, |()| Status::Ok)
        };
        let statuses = request.keys.iter().map(remove).collect();
        self.reply_when_gone(ticket, &removed, Statuses { statuses }.into())
    }

    pub(super) fn remove_all(
        &mut self,
        ticket: Ticket,
        selection: Selection,
        force: bool,
    ) -> Option<Message> {
        self.revoke(self.claims.matching(|claim| selection.has(&claim.key)));
        self.recovery.note_cleared(&selection);
        self.sweeps.push_back(Sweep {
            ticket,
            selection,
            force,
            began: self.claims.next(),
            cursor: 0,
            removed: 0,
        });
        None
    }

    pub(super) fn sweep(&mut self) {
        let Some(mut sweep) = self.sweeps.pop_front() else { return };
        let end = self.catalog.span().min(sweep.cursor + SLICE as u32);
        for index in sweep.cursor..end {
            let Some(entry) = self.catalog.entry_at(index) else { continue };
            let is_new = entry.value.version.epoch == sweep.began.epoch && entry.value.version >= sweep.began;
            let is_spared = is_new || (!sweep.force && entry.is_leased(self.now));
            if !is_spared && sweep.selection.has(&entry.key) {
                sweep.removed +=
                    u64::from(self.catalog.holders(index).any(|slot| self.members.is_present(slot)));
                self.discard(index);
            }
        }
        sweep.cursor = end;
        if end < self.catalog.span() {
            return self.sweeps.push_back(sweep);
        }
        let awaited = self.awaited(|member| Some(member.drops.position()));
        self.held.push(HeldReply {
            ticket: sweep.ticket,
            reply: Done { count: sweep.removed }.into(),
            awaited,
        });
    }

    /// Discards an entry, with those of its group that are neither leased nor pinned.
    pub(super) fn evict(&mut self, index: u32) {
        for mate in self.catalog.groups.mates(index) {
            if self.catalog.entry(mate).is_plain(self.now) {
                self.discard(mate);
            }
        }
        self.discard(index);
    }

    /// Takes an entry out of the catalog, and tells its holders to drop it.
    pub(super) fn discard(&mut self, index: u32) {
        let entry = self.catalog.entry(index);
        for slot in self.catalog.holders(index) {
            self.members.order_drop(slot, entry.value.version, entry.hash);
        }
        self.catalog.remove(index);
    }

    /// Gives the reply back if no node has yet to drop a value of these keys, and otherwise holds it.
    pub(super) fn reply_when_gone(
        &mut self,
        ticket: Ticket,
        hashes: &[u64],
        reply: Message,
    ) -> Option<Message> {
        if hashes.is_empty() {
            return Some(reply);
        }
        let awaited =
            self.awaited(|member| hashes.iter().filter_map(|hash| member.drops.last_for(*hash)).max());
        self.held.push(HeldReply { ticket, reply, awaited });
        None
    }

    pub(super) fn release_replies(&mut self) {
        let members = &self.members;
        let is_due = |held: &mut HeldReply| {
            let is_behind = |&(id, position): &(NodeId, u64)| {
                members.slot_of(id).is_some_and(|slot| members[slot].drops.obeyed() < position)
            };
            !held.awaited.iter().any(is_behind)
        };
        self.replies.extend(self.held.extract_if(.., is_due).map(|held| (held.ticket, held.reply)));
    }

    fn awaited(&self, position: impl Fn(&Member) -> Option<u64>) -> Vec<(NodeId, u64)> {
        let behind = self.members.present().filter(|(_, member)| member.drops.unconfirmed().len() > 0);
        behind.filter_map(|(_, member)| Some((member.info.id, position(member)?))).collect()
    }
}
