//! Nodes joining, reporting, taking orders and departing.

use kvferry_memory::ByteSize;
use kvferry_wire::{
    Done, Error, ErrorKind, Inventory, Join, Joined, Message, NodeId, NodeInfo, Orders, Poll, Result, Value,
    limits,
};

use super::catalog::{FOREVER, Key};
use super::hosts::Host;
use super::jobs::{SlicedJob, at_once};
use super::members::{DROPS_PER_ORDER, Drops, HeldPoll, Member, MemberState};
use super::misses::Fate;
use super::replication::ReplicationQueue;
use super::{Directory, Millis, SLICE, Ticket};
use crate::epochs::start_of;

/// Adds a node's inventory to the catalog.
pub(super) fn adopting(
    Inventory { node, keys, values, pins, replicas, on_disk }: Inventory,
) -> impl SlicedJob {
    let mut done = 0;
    move |directory: &mut Directory| {
        let slot = match directory.hear_from(node) {
            Ok(slot) => slot,
            Err(error) => return Some(at_once(&error)),
        };
        directory.startup_grace.note_inventory(directory.now + directory.policy.beat_ms());
        // After the first poll, this can only be a delayed repeat.
        let is_done = directory.members[slot].state != MemberState::Joining
            || directory.visit(&keys, &mut done, |directory, at, key| {
                let wanted = replicas[at].max(1);
                directory.adopt(slot, key, values[at], directory.pin_end(pins[at], 0), wanted, on_disk)
            });
        is_done.then(|| at_once(Done { count: 0 }))
    }
}

impl Directory {
    pub(super) fn join(&mut self, mut request: Join) -> Result<Message> {
        request.expelled.retain(|id| *id != NodeId::NONE);
        self.recovery.learn_of_expulsions(&request.expelled);
        for id in &request.expelled {
            let is_meant = |member: &Member| member.info.id == *id || member.tier.unvouched.contains(id);
            self.expel_with_disks(|_, member| is_meant(member), "an earlier master expelled it");
        }
        if self.recovery.learn_of_removals(request.removal_epoch) {
            let is_outdated = |this: &Self, member: &Member| {
                member.came_from.is_some_and(|epoch| this.recovery.has_missed_removals(epoch))
            };
            self.expel_with_disks(is_outdated, "it was out of touch while an earlier master removed keys");
        }
        let (id, next) = (request.node.id, self.claims.next());
        let came_from = Some(request.current_epoch).filter(|epoch| *epoch != 0);
        let has_inherited_disk = request.inherited_disk != NodeId::NONE;
        let needs_continuity = !has_inherited_disk
            && request.last_epoch != next.epoch
            && came_from.is_some_and(|epoch| !self.recovery.vouches_for(epoch));
        let slot = match self.members.slot_of(id) {
            Some(slot) => slot,
            None if request.last_epoch == next.epoch => return Err(no_member()),
            None if !has_inherited_disk
                && came_from.is_some_and(|epoch| !self.recovery.welcomes(&request, epoch)) =>
            {
                return Err(no_member());
            }
            None => {
                let tier = self.admit_inherited(&request).ok_or_else(no_member)?;
                let pool_epoch = (tier.inherited_pool != NodeId::NONE).then_some(request.pool_epoch);
                let came_from = came_from.into_iter().chain(pool_epoch).min_by_key(|epoch| start_of(*epoch));
                tracing::info!("node {:?} joins with {}", request.node.address, ByteSize(request.capacity));
                self.members.admit(Member {
                    host: Host::of(&request),
                    info: request.node,
                    state: MemberState::Joining,
                    capacity_bytes: request.capacity,
                    claimed_bytes: 0,
                    last_heard: self.now,
                    floor: next.sequence,
                    poll: None,
                    drops: Drops::default(),
                    came_from,
                    replication: ReplicationQueue::default(),
                    drain: None,
                    skipped_evictions: 0,
                    tier,
                    offload: Default::default(),
                    version: request.version,
                    throughput: Default::default(),
                })
            }
        };
        self.members[slot].last_heard = self.now;
        self.note_capacity();
        Ok(Joined {
            epoch: next.epoch,
            floor: self.members[slot].floor,
            ttl_ms: self.policy.ttl_ms(),
            needs_continuity,
            uptime_ms: self.now,
            requires_spill: self.policy.requires_spill,
            takes_pool: self.members[slot].tier.inherited_pool != NodeId::NONE,
        }
        .into())
    }

    fn adopt(
        &mut self,
        slot: usize,
        key: Key<'_>,
        value: Value,
        pinned_until: Millis,
        wanted: u8,
        on_disk: bool,
    ) {
        let epoch = self.claims.next().epoch;
        // This master's own versions are the newest even if the clock has been set back.
        let age = |value: Value| (value.version.epoch == epoch, value.version);
        let listed = self.catalog.find(key);
        let known = listed.map(|entry| self.catalog.entry(entry).value);
        let holders = || listed.into_iter().flat_map(|entry| self.catalog.holders(entry));
        if known == Some(value) && holders().any(|holder| holder == slot) {
            return;
        }
        // The writer of a claim that is still open finds that its node has gone, and writes again.
        let is_unwanted = self.claims.get(value.version).is_some()
            || self.was_removed(slot, key, value.version)
            || (known != Some(value) && self.is_superseded(key, value.version))
            || known.is_some_and(|known| age(known) > age(value))
            || self.members[slot].drops.may_concern(key.tag(), value.version)
            || holders().count() as u64 == limits::REPLICAS;
        if is_unwanted {
            return self.members.order_drop(slot, value.version, key.tag());
        }
        let entry = listed.filter(|_| known == Some(value)).unwrap_or_else(|| {
            listed.into_iter().for_each(|older| _ = self.discard(older));
            let stored = self.catalog.keys.insert(key.bytes);
            let is_stuck = self.is_too_large_to_spill(slot, value.size);
            let pinned_until = if is_stuck { FOREVER } else { pinned_until };
            self.catalog.insert(stored, key.tag(), value, pinned_until, false)
        });
        let tenant = self.catalog.tenants.acquire_for(key.bytes);
        self.catalog.add_copy(entry, slot, tenant, wanted, self.now);
        self.catalog.tenants.release(tenant);
        if on_disk {
            self.catalog.move_copy(entry, slot, true, self.now);
        }
        self.repairs.note_value(wanted, 1);
    }

    pub(super) fn poll(&mut self, ticket: Ticket, request: &Poll) -> Result<()> {
        let was_late = self.members.slot_of(request.node).is_some_and(|slot| self.is_late(slot));
        let slot = self.hear_in(request.epoch, request.node)?;
        // Replicas that were put meanwhile may share a host.
        if was_late {
            self.repairs.note_change_of_members();
        }
        self.recovery.note_witnessed(request.fencing);
        self.note_disk(slot, request.disk);
        self.answer_poll(slot);
        if std::mem::replace(&mut self.members[slot].capacity_bytes, request.capacity) != request.capacity {
            self.note_capacity();
        }
        let member = &mut self.members[slot];
        member.throughput.note(request, self.now);
        member.drops.confirm(request.obeyed);
        member.poll = Some(HeldPoll {
            ticket,
            since: self.now,
            fencing: request.fencing,
            replication: request.replication,
        });
        // A node's first poll is answered at once, which tells the node that it is in service.
        if std::mem::replace(&mut member.state, MemberState::Ready) == MemberState::Joining {
            self.repairs.note_change_of_members();
            self.tombstones.end_return(request.node);
            let inherited = self.members[slot].tier.inherited_pool;
            self.members.stop_awaiting(|_, member| member.tier.pool == inherited);
            self.answer_poll(slot);
        }
        self.note_confirmed_orders(slot);
        self.members.mark_due(slot);
        Ok(())
    }

    pub(super) fn answer_polls(&mut self) {
        if std::mem::replace(&mut self.announced_fencing, self.recovery.fencing()) != self.recovery.fencing()
        {
            self.members.mark_all_due();
        }
        while let Some(slot) = self.members.next_due() {
            let member = &self.members[slot];
            let is_due = |poll: &HeldPoll| {
                member.drops.unconfirmed().len() > 0
                    || poll.fencing < self.recovery.fencing()
                    || member.replication.is_ahead_of(poll.replication)
                    || self.now >= poll.since + self.policy.beat_ms() / 2
            };
            if member.poll.as_ref().is_some_and(is_due) {
                self.answer_poll(slot);
            }
        }
    }

    pub(super) fn answer_poll(&mut self, slot: usize) {
        let member = &mut self.members[slot];
        let Some(poll) = member.poll.take() else { return };
        let (drops, moves): (Vec<_>, _) = member.drops.unconfirmed().take(DROPS_PER_ORDER).unzip();
        let position = member.drops.obeyed() + drops.len() as u64;
        let has_all_drops = position == member.drops.position();
        let orders = Orders {
            position,
            drops,
            moves,
            floor: self.claims.floor(),
            expelled: self.recovery.expelled_since(poll.fencing),
            fencing: self.recovery.fencing(),
            removal_epoch: self.recovery.removal_epoch(),
            // Until the start-up grace is over, a witness may yet say that the node has missed something.
            is_current: has_all_drops && self.startup_grace.is_over(),
            replication: has_all_drops.then(|| self.replication_task_for(slot, poll.replication)).flatten(),
        };
        self.replies.push_back((poll.ticket, orders.into()));
    }

    pub(super) fn leave(&mut self, id: NodeId) -> Message {
        if let Some(slot) = self.members.slot_of(id) {
            tracing::info!("node {:?} leaves", self.members[slot].info.address);
            self.depart(slot, self.members[slot].tier.pool != NodeId::NONE);
        }
        Done { count: 0 }.into()
    }

    /// Whether it has missed several heartbeats. It gets no new values then.
    pub(super) fn is_late(&self, slot: usize) -> bool {
        self.now > self.members[slot].last_heard + 3 * self.policy.beat_ms()
    }

    pub(super) fn expel_the_silent(&mut self) {
        let silent =
            self.members.present().filter(|(_, member)| self.now > member.last_heard + self.policy.ttl_ms());
        for id in silent.map(|(_, member)| member.info.id).collect::<Vec<_>>() {
            self.expel(id, "it has been silent for its whole TTL, so it is dead, frozen or cut off");
        }
    }

    /// Returns the late nodes that a removal waits for. It expels those whose address a punctual node has taken.
    pub fn suspects(&mut self) -> Vec<NodeInfo> {
        let is_suspect = |(slot, member): &(usize, &Member)| self.is_late(*slot) && self.is_awaited(member);
        let mut suspects: Vec<_> =
            self.members.present().filter(is_suspect).map(|(_, member)| member.info.clone()).collect();
        suspects.retain(|node| {
            let has_taken =
                |(slot, other): (usize, &Member)| other.info.address == node.address && !self.is_late(slot);
            let is_replaced = self.members.present().any(has_taken);
            if is_replaced {
                self.expel(node.id, "it is silent, and another node has its address");
            }
            !is_replaced
        });
        suspects
    }

    /// Nothing listens at a suspect's address, so removals need not wait for the rest of its TTL.
    pub fn note_refusal(&mut self, node: NodeId) {
        if self.members.slot_of(node).is_some_and(|slot| self.is_late(slot)) {
            self.expel(node, "it is silent, and nothing listens at its address");
        }
    }

    /// Expels nodes for what happened under an earlier master. The journal lacks that, so their disks and pool
    /// files go too.
    fn expel_with_disks(&mut self, is_meant: impl Fn(&Self, &Member) -> bool, reason: &str) {
        let meant = self.members.present().filter(|(_, member)| is_meant(self, member));
        for (slot, id) in meant.map(|(slot, member)| (slot, member.info.id)).collect::<Vec<_>>() {
            self.note_disk(slot, NodeId::NONE);
            let pool = std::mem::take(&mut self.members[slot].tier.pool);
            if pool != NodeId::NONE {
                self.recovery.note_expelled(pool);
            }
            self.expel(id, reason);
        }
    }

    /// Forgets a slice of the copies on departed nodes.
    pub(super) fn clear_departed(&mut self) {
        let Some(slot) = self.members.next_departed() else { return };
        for _ in 0..SLICE {
            let Some(entry) = self.catalog.forget_a_copy_on(slot) else {
                self.members.forget_departed();
                self.repairs.note_change_of_members();
                return self.begin_pass();
            };
            if self.catalog.sources(entry).next().is_none() {
                self.discard_as(entry, Fate::Lost);
            }
        }
    }

    pub(super) fn expel(&mut self, id: NodeId, reason: &str) {
        self.recovery.note_expelled(id);
        if let Some(slot) = self.members.slot_of(id) {
            let address = &self.members[slot].info.address;
            tracing::warn!("node {address:?} is expelled with its values: {reason}");
            self.faults.note(&format!("node {address} was expelled with its values: {reason}"), self.now);
            self.totals.expulsions += 1;
            self.depart(slot, false);
        }
    }

    /// `is_awaited` says that its pool file is likely to be back within a TTL.
    pub(super) fn depart(&mut self, slot: usize, is_awaited: bool) {
        let was_ready = self.members[slot].state == MemberState::Ready;
        self.members.depart(slot, is_awaited.then_some(self.now + self.policy.ttl_ms()));
        self.note_capacity();
        self.note_tier_gone(slot, was_ready);
        let poll = self.members[slot].poll.take();
        self.replies.extend(poll.map(|poll| (poll.ticket, Message::from(&no_member()))));
    }

    pub(super) fn hear_in(&mut self, epoch: u64, id: NodeId) -> Result<usize> {
        if epoch == self.claims.next().epoch { self.hear_from(id) } else { Err(no_member()) }
    }

    pub(super) fn hear_from(&mut self, id: NodeId) -> Result<usize> {
        let slot = self.members.slot_of(id).ok_or_else(no_member)?;
        self.members[slot].last_heard = self.now;
        Ok(slot)
    }
}

pub(super) fn no_member() -> Error {
    Error::new(ErrorKind::NotFound, "the node is not a member")
}
