//! Which nodes get a batch's values, and what is evicted for them.

use std::cmp::Reverse;

use foldhash::HashMap;
use kvferry_memory::footprint;
use kvferry_wire::{Claim, NodeId, NodeInfo, Status};
use smallvec::SmallVec;

use super::Directory;
use super::catalog::Rank;
use super::ranking::Ranking;
use super::room::Lack;

pub(super) type Slots = SmallVec<[usize; 2]>;

/// Why a value has no place.
pub(super) enum Unplaced {
    Refused(Status),
    /// Its eviction goes on in the next slice. The room made so far is set aside until then.
    Paused(Aside),
}

/// Bytes on each node, the last being the one that evicts. They count as claimed until they are given to [`Directory::give_back`].
pub(super) type Aside = Vec<(NodeId, u64)>;

/// The nodes in the order that one batch tries them. It is fixed for the batch, which so lands on few.
pub(super) struct Plan {
    /// Its slots hold until the next of these.
    departures: u64,
    /// Preferred first, then the emptiest.
    by_room: Ranking<(usize, Reverse<u64>)>,
    /// The others, in order of their slots. No value of the batch fits there until something is evicted.
    full: Vec<usize>,
    /// Preferred first, then the one whose next victim has been unused for longest. It is made when needed.
    by_age: Option<Ranking<(usize, Rank)>>,
    /// By slot, the least footprint that it was found to have no room for, and the verdict on that.
    refused: HashMap<usize, (u64, Status)>,
    /// What this batch has claimed. What others have will be evictable once they commit.
    claimed_bytes: SmallVec<[(NodeId, u64); 2]>,
}

impl Plan {
    pub(super) fn has_nodes(&self) -> bool {
        self.by_room.len() + self.full.len() > 0
    }

    pub(super) fn has_choice(&self) -> bool {
        self.by_room.len() + self.full.len() > 1
    }

    fn claimed_on(&mut self, node: NodeId) -> &mut u64 {
        let known = self.claimed_bytes.iter().rposition(|(id, _)| *id == node);
        let position = known.unwrap_or_else(|| {
            self.claimed_bytes.push((node, 0));
            self.claimed_bytes.len() - 1
        });
        &mut self.claimed_bytes[position].1
    }

    fn note_room_on(&mut self, slot: usize) {
        if let Ok(position) = self.full.binary_search(&slot) {
            self.by_room.push((UNPREFERRED, Reverse(0)), self.full.remove(position));
        }
    }
}

const UNPREFERRED: usize = usize::MAX;

impl Directory {
    pub(super) fn plan(&self, request: &Claim) -> Plan {
        let least = request.sizes.iter().min().map_or(0, |size| footprint(*size));
        let (mut roomy, mut full) = (Vec::with_capacity(self.members.count()), Vec::new());
        let ready = || self.members.present().filter(|(_, member)| member.takes_values());
        for (slot, member) in ready() {
            if self.is_late(slot) || request.avoid.contains(&member.info.id) {
                continue;
            }
            match (preference(request, &member.info), self.free_bytes(slot)) {
                (UNPREFERRED, free) if free < least => full.push(slot),
                (preference, free) => roomy.push(((preference, Reverse(free)), slot)),
            }
        }
        if roomy.is_empty() && full.is_empty() {
            let least_doubtful = ready().max_by_key(|(_, member)| member.last_heard);
            roomy.extend(least_doubtful.map(|(slot, _)| ((UNPREFERRED, Reverse(0)), slot)));
        }
        let (by_age, refused, claimed_bytes) = Default::default();
        let (departures, by_room) = (self.members.departures(), Ranking::new(roomy));
        Plan { departures, by_room, full, by_age, refused, claimed_bytes }
    }

    /// Plans again if a node has departed since the batch's last slice.
    pub(super) fn revise(&self, plan: &mut Plan, request: &Claim) {
        if plan.departures != self.members.departures() {
            *plan = Plan { claimed_bytes: std::mem::take(&mut plan.claimed_bytes), ..self.plan(request) };
        }
    }

    /// Sets room aside on as many nodes as were asked for, or as have any. Nothing is evicted while some
    /// other node has room. Nor unless the value then fits, if one slice of victims can show that.
    /// `paused_on` has begun to evict for this value.
    pub(super) fn place(
        &mut self,
        plan: &mut Plan,
        request: &Claim,
        size: u64,
        paused_on: Option<NodeId>,
    ) -> Result<Slots, Unplaced> {
        let (needed, replicas) = (footprint(size), request.replicas.into());
        let by_room = (0..).map_while(|position| plan.by_room.get(position));
        let mut slots = Slots::new();
        by_room
            .filter(|slot| self.free_bytes(*slot) >= needed)
            .take(replicas)
            .for_each(|slot| slots.push(slot));
        let (mut verdict, mut position) = (Status::NoSpace, 0);
        while slots.len() < replicas
            && let Some(slot) = self.by_age(plan, request).get(position)
        {
            position += 1;
            if slots.contains(&slot) {
                continue;
            }
            match self.make_room(plan, slot, needed) {
                Ok(true) => slots.push(slot),
                Ok(false) => {
                    slots.push(slot);
                    return Err(Unplaced::Paused(self.set_aside(&slots, needed)));
                }
                Err(status) => {
                    verdict = if status == Status::Busy { status } else { verdict };
                    // Its victims have gone in vain, as those of the other nodes might.
                    if paused_on == Some(self.members[slot].info.id) {
                        break;
                    }
                }
            }
        }
        for &slot in &slots {
            self.members[slot].claimed_bytes += needed;
            *plan.claimed_on(self.members[slot].info.id) += needed;
        }
        if slots.is_empty() { Err(Unplaced::Refused(verdict)) } else { Ok(slots) }
    }

    fn set_aside(&mut self, slots: &[usize], most: u64) -> Aside {
        let take = |&slot: &usize| {
            let bytes = self.free_bytes(slot).min(most);
            self.members[slot].claimed_bytes += bytes;
            (self.members[slot].info.id, bytes)
        };
        slots.iter().map(take).collect()
    }

    pub(super) fn give_back(&mut self, aside: Aside) {
        for (node, bytes) in aside {
            if let Some(slot) = self.members.slot_of(node) {
                self.members[slot].claimed_bytes -= bytes;
            }
        }
    }

    fn by_age<'a>(&self, plan: &'a mut Plan, request: &Claim) -> &'a mut Ranking<(usize, Rank)> {
        plan.by_age.get_or_insert_with(|| {
            let ranked = |slot: usize| {
                let rank = self
                    .catalog
                    .next_rank(slot, self.members[slot].capacity_bytes, self.now)
                    .unwrap_or((true, u64::MAX));
                ((preference(request, &self.members[slot].info), rank), slot)
            };
            Ranking::new(plan.by_room.unordered().chain(plan.full.iter().copied()).map(ranked).collect())
        })
    }

    /// Says whether it has made all of it.
    fn make_room(&mut self, plan: &mut Plan, slot: usize, needed: u64) -> Result<bool, Status> {
        if needed > self.members[slot].capacity_bytes {
            return Err(Status::NoSpace);
        }
        if let Some((_, verdict)) = plan.refused.get(&slot).filter(|(least, _)| needed >= *least) {
            return Err(*verdict);
        }
        let (victims, is_enough) = match self.victims_for(slot, needed) {
            Ok(victims) => (victims, true),
            Err(Lack::Time(victims)) => (victims, false),
            Err(Lack::Bytes(short)) => {
                let member = &self.members[slot];
                let foreign_claims = member.claimed_bytes.saturating_sub(*plan.claimed_on(member.info.id));
                let verdict = if short <= foreign_claims { Status::Busy } else { Status::NoSpace };
                plan.refused.insert(slot, (needed, verdict));
                return Err(verdict);
            }
        };
        self.evict_from(slot, victims, |slot| plan.note_room_on(slot));
        Ok(is_enough)
    }

    pub(super) fn free_bytes(&self, slot: usize) -> u64 {
        let member = &self.members[slot];
        member.capacity_bytes.saturating_sub(self.catalog.used_bytes(slot) + member.claimed_bytes)
    }
}

fn preference(request: &Claim, node: &NodeInfo) -> usize {
    request.prefer.iter().position(|name| is_called(node, name)).unwrap_or(UNPREFERRED)
}

fn is_called(node: &NodeInfo, name: &str) -> bool {
    let host = node.address.rsplit_once(':').map(|(host, _)| host.trim_matches(['[', ']']));
    node.address == name || host == Some(name)
}
