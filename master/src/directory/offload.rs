//! Giving the values of a node with no disk to other nodes' disks.
//!
//! A put needs its room at once, and a copy takes time. So the values that are next in line are copied ahead of their
//! eviction, which then drops only the copy in memory. A burst of puts waits briefly for those copies. Puts that keep
//! outrunning the disks are slowed by a twentieth at most, and evict the rest for good.

use kvferry_wire::NodeId;
use kvferry_wire::limits::MIB;

use super::catalog::Demand;
use super::{Directory, Millis, SLICE};

/// The most values that are looked at, from the next victim on.
const MOST_AHEAD: usize = 4 * SLICE;
/// They are looked at again when puts have taken this share of their room.
const STEP_DIVISOR: u64 = 8;
/// Puts to one node may wait for this long together, and then for one part in `WAIT_DIVISOR` of the time.
const BURST_MS: Millis = 2000;
const WAIT_DIVISOR: u64 = 20;
/// A client that is told to wait asks again within this time.
const RETRY_MS: Millis = 20;

/// What is known of one node whose values are copied.
#[derive(Default)]
pub(super) struct Offload {
    /// The claims since its values were last looked at, and their bytes.
    claims: u64,
    claimed_bytes: u64,
    /// By then the waiting of its puts so far is paid for.
    paid_at: Millis,
    last_wait: Millis,
}

/// How many bytes of puts the copies stay ahead of.
fn lead_bytes(capacity_bytes: u64) -> u64 {
    (capacity_bytes / 8).clamp(64 * MIB, 1024 * MIB).min(capacity_bytes / 2)
}

impl Directory {
    /// Whether a node's disk takes the values of others. One that lends nothing only serves what it has.
    pub(super) fn takes_offloads(&self, slot: usize) -> bool {
        self.has_disk(slot)
            && self.members[slot].capacity_bytes > 0
            && !self.is_late(slot)
            && self.now >= self.members[slot].replication.doubted_until
    }

    fn offloads(&self, slot: usize) -> bool {
        self.members[slot].tier.disk == NodeId::NONE && !self.policy.requires_spill
    }

    /// Call it for each value that is placed on a node.
    pub(super) fn offload_ahead(&mut self, slot: usize, demand: Demand) {
        if !self.offloads(slot) {
            return;
        }
        let member = &mut self.members[slot];
        member.offload.claims += 1;
        member.offload.claimed_bytes += demand.bytes;
        if member.offload.claimed_bytes * STEP_DIVISOR >= lead_bytes(member.capacity_bytes)
            || member.offload.claims * STEP_DIVISOR >= MOST_AHEAD as u64
        {
            self.order_offloads(slot, demand);
        }
    }

    /// Whether a put should ask again, because some of its victims are about to reach a disk.
    pub(super) fn awaits_offloads(&mut self, slot: usize, demand: Demand, victims: &[u32]) -> bool {
        if !self.offloads(slot) || self.members[slot].offload.paid_at >= self.now + BURST_MS * WAIT_DIVISOR {
            return false;
        }
        let at_stake = victims.iter().filter(|victim| !self.reaches_disk(**victim));
        let Some(smallest) = at_stake.map(|victim| self.catalog.entry(*victim).value.size).min() else {
            return false;
        };
        let is_worth_waiting = self.members.present().any(|(target, member)| {
            self.takes_offloads(target)
                && smallest <= member.tier.largest_bytes
                && member.replication.is_prompt(self.now)
        });
        if is_worth_waiting {
            if victims.iter().any(|victim| !self.is_bound_for_disk(*victim)) {
                self.order_offloads(slot, demand);
            }
            let offload = &mut self.members[slot].offload;
            let waited = RETRY_MS.min(self.now - std::mem::replace(&mut offload.last_wait, self.now));
            offload.paid_at = offload.paid_at.max(self.now) + waited * WAIT_DIVISOR;
        }
        is_worth_waiting
    }

    fn is_bound_for_disk(&self, entry: u32) -> bool {
        self.catalog
            .holders(entry)
            .any(|slot| self.members.is_present(slot) && self.members[slot].tier.disk != NodeId::NONE)
    }

    fn order_offloads(&mut self, slot: usize, demand: Demand) {
        (self.members[slot].offload.claims, self.members[slot].offload.claimed_bytes) = (0, 0);
        let has_room = |this: &Self, target: usize| this.members[target].replication.has_room_for_offload();
        let slots = self.members.present().map(|(target, _)| target);
        let mut targets: Vec<_> =
            slots.filter(|target| self.takes_offloads(*target) && has_room(self, *target)).collect();
        if targets.is_empty() {
            return;
        }
        // An idle disk comes first, and among those each in turn.
        targets.sort_by_key(|target| {
            let member = &self.members[*target];
            (!member.replication.is_idle(), member.info.id.0.wrapping_mul(self.now | 1))
        });
        let mut ahead = lead_bytes(self.members[slot].capacity_bytes)
            .max(demand.bytes)
            .saturating_sub(self.free_bytes(slot));
        let is_near = |entry: &u32| {
            let is_near = ahead > 0;
            ahead = ahead.saturating_sub(self.catalog.charge(*entry));
            is_near
        };
        let in_line = self.in_line(slot, demand).map(|(entry, _)| entry).take(MOST_AHEAD);
        let due: Vec<_> =
            in_line.take_while(is_near).filter(|entry| !self.is_bound_for_disk(*entry)).collect();
        for entry in due {
            let size = self.catalog.entry(entry).value.size;
            let fits = |target: &&usize| {
                has_room(self, **target) && size <= self.members[**target].tier.largest_bytes
            };
            if let Some(&target) = targets.iter().find(fits).filter(|_| self.has_room_for_holder(entry)) {
                self.order_copy(entry, target);
                self.catalog.move_copy(entry, target, true, self.now);
            }
        }
    }

    fn has_room_for_holder(&self, entry: u32) -> bool {
        (self.catalog.holders(entry).count() as u64) < kvferry_wire::limits::REPLICAS
    }
}
