//! Disks and pool files, which outlast their nodes: whether one may return with its values, and what it has missed.

use kvferry_wire::{Join, NodeId, Version};

use super::Directory;
use super::catalog::Key;
use super::tombstones::{Removal, Spared};

/// What a member has that outlasts it. Each name is `NONE` where it has no such thing.
#[derive(Default)]
pub(super) struct Tier {
    pub(super) disk: NodeId,
    pub(super) pool: NodeId,
    /// The earlier name of its pool file, if the values in that have been let in.
    pub(super) inherited_pool: NodeId,
    /// The disk and the pool file that it came with, if only an earlier master could say whether they missed a removal.
    pub(super) unvouched: [NodeId; 2],
    /// The position in the journal of removals up to which the node has carried them out.
    obeyed: u64,
    /// A position in the node's orders, and the later journal position that `obeyed` takes when that is confirmed.
    next: Option<(u64, u64)>,
    /// The size of the largest value that its disk takes.
    pub(super) largest_bytes: u64,
}

impl Directory {
    /// Judges what a joining node has inherited. Returns `None` if it must come without the values on its disk.
    pub(super) fn admit_inherited(&mut self, request: &Join) -> Option<Tier> {
        let (disk, pool) = (request.inherited_disk, request.inherited_pool);
        if let Some(owner) = self.owner_of(pool, |tier| tier.pool) {
            tracing::info!(
                "node {:?} has restarted, and its pool file comes back",
                self.members[owner].info.address
            );
            self.depart(owner, true);
        }
        if let Some(owner) = self.owner_of(disk, |tier| tier.disk) {
            self.expel(self.members[owner].info.id, "it has restarted, and only those on its disk come back");
        }
        let of_disk =
            if disk == NodeId::NONE { None } else { Some(self.judge(disk, request.current_epoch)?) };
        let is_judged = pool != NodeId::NONE && !self.recovery.has_missed_removals(request.pool_epoch);
        let of_pool = is_judged.then(|| self.judge(pool, request.pool_epoch)).flatten();
        if of_pool.is_none() {
            self.members.stop_awaiting(|_, member| member.tier.pool == pool);
        }
        let obeyed = [of_disk, of_pool].into_iter().flatten().map(|(obeyed, _)| obeyed).min();
        obeyed.into_iter().for_each(|since| self.tombstones.begin_return(request.node.id, since));
        Some(Tier {
            disk: request.disk,
            pool: request.pool,
            inherited_pool: if of_pool.is_some() { pool } else { NodeId::NONE },
            unvouched: [of_disk, of_pool].map(|verdict| verdict.unwrap_or_default().1),
            obeyed: obeyed.unwrap_or(0),
            next: None,
            largest_bytes: request.largest_spill,
        })
    }

    fn owner_of(&self, name: NodeId, name_in: fn(&Tier) -> NodeId) -> Option<usize> {
        let has_it = |tier| name != NodeId::NONE && name_in(tier) == name;
        self.members.present().find(|(_, member)| has_it(&member.tier)).map(|(slot, _)| slot)
    }

    /// For what last caught up with the master `epoch` under this name, returns the journal position from which it has
    /// missed removals, and the name again unless this master has seen it. Returns `None` if that cannot be told.
    fn judge(&self, name: NodeId, epoch: u64) -> Option<(u64, NodeId)> {
        let unseen = || self.recovery.has_nothing_against(name, epoch).then_some((0, name));
        let verdict = self.tombstones.absent_since(name).map(|obeyed| (obeyed, NodeId::NONE)).or_else(unseen);
        verdict.filter(|(obeyed, _)| self.tombstones.reaches(*obeyed))
    }

    /// A node names another disk when it could not make sure that the last one had erased something.
    pub(super) fn note_disk(&mut self, slot: usize, disk: NodeId) {
        let before = std::mem::replace(&mut self.members[slot].tier.disk, disk);
        if before != disk && before != NodeId::NONE {
            self.recovery.note_expelled(before);
            self.note_fault(&format!(
                "node {} gave up the values on its disk",
                self.members[slot].info.address
            ));
        }
    }

    /// Call it when a member that has listed its values has confirmed orders.
    pub(super) fn note_confirmed_orders(&mut self, slot: usize) {
        let member = &mut self.members[slot];
        // A sweep has yet to order some of its drops.
        let latest = self.sweeps.is_empty().then(|| (member.drops.position(), self.tombstones.position()));
        for next in [member.tier.next.take(), latest].into_iter().flatten() {
            match next.0 <= member.drops.obeyed() {
                true => member.tier.obeyed = next.1,
                false => member.tier.next = member.tier.next.or(Some(next)),
            }
        }
    }

    pub(super) fn note_tier_gone(&mut self, slot: usize, was_ready: bool) {
        // Removals since its last poll that gave it nothing to drop have not been missed.
        if was_ready {
            self.note_confirmed_orders(slot);
        }
        let Tier { disk, pool, obeyed, .. } = self.members[slot].tier;
        self.tombstones.end_return(self.members[slot].info.id);
        // A node that was still joining may have been about to find that it must drop what is in its memory.
        let names = [disk, if was_ready { pool } else { NodeId::NONE }];
        for name in names.into_iter().filter(|name| *name != NodeId::NONE) {
            if self.tombstones.note_absent(name, obeyed) {
                self.recovery.note_expelled(name);
            }
        }
    }

    /// `upserted` is the sequence of the value that takes the key's place, or zero.
    pub(super) fn note_removed(&mut self, removal: Removal<'_>, upserted: u64) {
        let spared = Spared { from: self.claims.next().sequence, also: upserted };
        self.recovery.note_removed(removal, spared);
        self.tombstones.note(removal, spared).into_iter().for_each(|name| self.recovery.note_expelled(name));
    }

    /// Whether a value that a joining node lists was removed while that node could not be told.
    pub(super) fn was_removed(&self, slot: usize, key: Key<'_>, version: Version) -> bool {
        let missed = self.tombstones.missed_by(self.members[slot].info.id);
        let sequence = (version.epoch == self.claims.next().epoch).then_some(version.sequence);
        missed.is_some_and(|missed| missed.has(key, sequence)) || self.recovery.was_removed(key, sequence)
    }

    /// Whether the key has had a later value than one that a joining node lists.
    pub(super) fn is_superseded(&self, key: Key<'_>, version: Version) -> bool {
        let own = if version.epoch == self.claims.next().epoch { version.sequence } else { 0 };
        self.superseded.is_after(key.tag(), own)
    }
}
