//! Which nodes get a batch's values, and what is evicted for them.

use std::cmp::Reverse;

use foldhash::HashMap;
use kvferry_memory::footprint;
use kvferry_wire::{Claim, NodeId, NodeInfo, Status, limits};
use smallvec::SmallVec;

use super::Directory;
use super::catalog::{Demand, Rank, Reach};
use super::hosts::{FARTHEST, host_of};
use super::members::Member;
use super::ranking::Ranking;
use super::room::Lack;
use crate::Placement;

pub(super) type Slots = SmallVec<[usize; 2]>;

/// Why a value has no place.
pub(super) enum Unplaced {
    Refused(Status),
    /// The value's eviction goes on in the next slice. The room made so far is reserved until then.
    Paused(Reservation),
}

/// Bytes on each node, the evicting one last. They count as claimed until [`Directory::release`] gets them.
pub(super) type Reservation = Vec<(NodeId, u64)>;

/// A node's preference, the position of its next victim's tenant, and that victim's rank.
type Age = (usize, (u8, Rank));

/// The order in which one batch tries the nodes. It is fixed, so that the batch lands on few nodes.
pub(super) struct Plan {
    /// The count of departures when the plan was made. Its slots are valid until the next departure.
    departures: u64,
    /// The nodes that may have room: the preferred ones first, and then the emptiest.
    by_room: Ranking<(usize, Reverse<u64>)>,
    /// The others, in order of their slots. No value of the batch fits there until something is evicted.
    full: Vec<usize>,
    /// Preferred first, then those with victims of the tenant that is furthest above its share, and of those the one
    /// whose next victim has been unused for longest. It is made when needed.
    by_age: Option<Ranking<Age>>,
    /// The nodes that are late or have failed the writer, the least doubtful first. They are the last resort.
    doubtful: Vec<usize>,
    /// By slot and reach, the smallest footprint that the node had no room for, and the status that it was refused with.
    refused: HashMap<(usize, Reach), (u64, Status)>,
    /// What this batch has claimed on each node. Other batches' claims become evictable once they commit.
    claimed_bytes: SmallVec<[(NodeId, u64); 2]>,
    /// The room of the values that this batch replaces, which comes back with its commit.
    pub(super) replaced_bytes: u64,
    /// Whether some node's disk takes the values of others.
    has_disks: bool,
}

impl Plan {
    pub(super) fn node_count(&self) -> usize {
        self.by_room.len() + self.full.len() + self.doubtful.len()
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

/// The nodes found so far for one value.
struct Search {
    tenant: u32,
    needed: u64,
    paused_on: Option<NodeId>,
    slots: Slots,
    /// Why the other nodes did not take the value.
    verdict: Status,
}

impl Search {
    fn demand(&self, reach: Reach) -> Demand {
        Demand { tenant: self.tenant, bytes: self.needed, reach }
    }
}

const UNPREFERRED: usize = usize::MAX;
/// An upsert evicts for one value, or for as many as take this share of the node. The rest of its batch waits for
/// the room of the values that those replace.
const UPSERT_DIVISOR: u64 = 256;

impl Directory {
    pub(super) fn plan(&self, request: &Claim) -> Plan {
        let least = request.sizes.iter().min().map_or(0, |size| footprint(*size));
        let (mut roomy, mut full, mut doubtful) =
            (Vec::with_capacity(self.members.count()), Vec::new(), Vec::new());
        let mut has_disks = false;
        for (slot, member) in
            self.members.present().filter(|(_, member)| member.takes_values() && member.capacity_bytes > 0)
        {
            has_disks = has_disks || self.takes_offloads(slot);
            if self.is_late(slot) || request.avoid.contains(&member.info.id) {
                doubtful.push(slot);
                continue;
            }
            match (self.preference(request, member), self.free_bytes(slot)) {
                (UNPREFERRED, free) if free < least => full.push(slot),
                (preference, free) => roomy.push(((preference, Reverse(free)), slot)),
            }
        }
        doubtful.sort_by_cached_key(|slot| {
            let member = &self.members[*slot];
            let avoided = request.avoid.iter().position(|id| *id == member.info.id);
            (avoided.map(Reverse), Reverse(member.last_heard))
        });
        let (by_age, refused, claimed_bytes) = Default::default();
        let (departures, by_room) = (self.members.departures(), Ranking::new(roomy));
        Plan {
            departures,
            by_room,
            full,
            by_age,
            doubtful,
            refused,
            claimed_bytes,
            replaced_bytes: 0,
            has_disks,
        }
    }

    /// Plans again if a node has departed since the batch's last slice.
    pub(super) fn revise(&self, plan: &mut Plan, request: &Claim) {
        if plan.departures != self.members.departures() {
            let (claimed_bytes, replaced_bytes) =
                (std::mem::take(&mut plan.claimed_bytes), plan.replaced_bytes);
            *plan = Plan { claimed_bytes, replaced_bytes, ..self.plan(request) };
        }
    }

    /// Reserves room on as many nodes as were asked for or have any, as far apart as possible. Nothing is evicted while
    /// another node that is as far away has room, or if one slice of victims shows that the value would still not fit.
    /// `paused_on` is the node that has begun to evict for this value.
    pub(super) fn place(
        &mut self,
        plan: &mut Plan,
        request: &Claim,
        tenant: u32,
        needed: u64,
        replaced: Option<u32>,
        paused_on: Option<NodeId>,
    ) -> Result<Slots, Unplaced> {
        let mut search = Search { tenant, needed, paused_on, slots: Slots::new(), verdict: Status::NoSpace };
        let replicas = usize::from(request.replicas);
        // Staying with the value that it replaces leaves each node's free room as it was, for the next upsert.
        if let Some(old) =
            replaced.filter(|_| request.prefer.is_empty() && self.policy.placement == Placement::Spread)
        {
            let is_fit = |slot: &usize| {
                self.members[*slot].takes_values()
                    && !plan.doubtful.contains(slot)
                    && self.free_bytes(*slot) >= needed
            };
            search.slots.extend(self.catalog.in_memory(old).find(is_fit));
        }
        'distances: for distance in (0..=FARTHEST).rev() {
            if search.slots.len() == replicas {
                break;
            }
            for slot in (0..).map_while(|position| plan.by_room.get(position)) {
                if self.free_bytes(slot) >= needed && self.is_apart(slot, &search.slots, distance) {
                    search.slots.push(slot);
                    if search.slots.len() == replicas {
                        break 'distances;
                    }
                }
            }
            for &reach in self.reaches() {
                let mut position = 0;
                while let Some(slot) = self.by_age(plan, request, search.demand(reach)).get(position) {
                    position += 1;
                    let is_named =
                        || request.prefer.iter().any(|name| is_called(&self.members[slot].info, name));
                    let reach = if reach == Reach::Excess && is_named() { Reach::Unprotected } else { reach };
                    if self.is_apart(slot, &search.slots, distance)
                        && (!self.evict_for(plan, slot, reach, &mut search)?
                            || search.slots.len() == replicas)
                    {
                        break 'distances;
                    }
                }
            }
            if search.slots.is_empty() {
                break;
            }
        }
        // A node that was left out may have room once the values that this batch replaces are gone.
        if plan.replaced_bytes > 0 && search.slots.len() < replicas.min(plan.by_room.len() + plan.full.len())
        {
            return Err(Unplaced::Refused(Status::Busy));
        }
        let mut position = 0;
        while search.slots.is_empty()
            && search.verdict == Status::NoSpace
            && let Some(&slot) = plan.doubtful.get(position)
            && self.evict_for(plan, slot, Reach::Unprotected, &mut search)?
        {
            position += 1;
        }
        let Search { slots, verdict, .. } = search;
        if slots.len() > 1 && !plan.doubtful.is_empty() {
            self.repairs.note_shortfall();
        }
        for &slot in &slots {
            self.members[slot].claimed_bytes += needed;
            *plan.claimed_on(self.members[slot].info.id) += needed;
            if plan.has_disks {
                self.offload_ahead(slot, Demand { tenant, bytes: needed, reach: Reach::Unprotected });
            }
        }
        match slots.is_empty() {
            // A node that is still listing its values may have room.
            true if self.members.any_joining() => Err(Unplaced::Refused(Status::Busy)),
            true => Err(Unplaced::Refused(verdict)),
            false => Ok(slots),
        }
    }

    /// A tenant within its share makes way only if no node has victims of one above it, or on a node that the put names.
    fn reaches(&self) -> &'static [Reach] {
        if self.catalog.tenants.are_several() {
            &[Reach::Excess, Reach::Unprotected]
        } else {
            &[Reach::Unprotected]
        }
    }

    fn is_apart(&self, slot: usize, chosen: &[usize], distance: usize) -> bool {
        chosen.is_empty()
            || (!chosen.contains(&slot) && self.distance(slot, chosen.iter().copied()) >= distance)
    }

    /// Adds the node to the search if it can make the room. Returns false if no other node should try.
    fn evict_for(
        &mut self,
        plan: &mut Plan,
        slot: usize,
        reach: Reach,
        search: &mut Search,
    ) -> Result<bool, Unplaced> {
        let is_under_way = search.paused_on == Some(self.members[slot].info.id);
        let awaits_commit = plan.replaced_bytes > 0
            && !is_under_way
            && plan.replaced_bytes + search.needed > self.members[slot].capacity_bytes / UPSERT_DIVISOR;
        if awaits_commit && self.shortage(slot, search.needed) > 0 {
            return Err(Unplaced::Refused(Status::Busy));
        }
        let reach = if is_under_way { Reach::Unprotected } else { reach };
        match self.make_room(plan, slot, search.demand(reach)) {
            Ok(is_enough) => {
                search.slots.push(slot);
                if is_enough {
                    Ok(true)
                } else {
                    Err(Unplaced::Paused(self.reserve(&search.slots, search.needed)))
                }
            }
            // The node is tried again with the wider reach.
            Err(Status::NoSpace) if reach == Reach::Excess => Ok(true),
            Err(status) => {
                search.verdict = if status == Status::Busy { status } else { search.verdict };
                // A replica may now come closer to another than it need be.
                if !search.slots.is_empty() {
                    self.repairs.note_shortfall();
                }
                // If this node has already evicted in vain, the others might too, so the search stops.
                Ok(!is_under_way)
            }
        }
    }

    fn reserve(&mut self, slots: &[usize], most: u64) -> Reservation {
        let take = |&slot: &usize| {
            let bytes = self.free_bytes(slot).min(most);
            self.members[slot].claimed_bytes += bytes;
            (self.members[slot].info.id, bytes)
        };
        slots.iter().map(take).collect()
    }

    pub(super) fn release(&mut self, reservation: Reservation) {
        for (node, bytes) in reservation {
            if let Some(slot) = self.members.slot_of(node) {
                self.members[slot].claimed_bytes -= bytes;
            }
        }
    }

    fn by_age<'a>(&self, plan: &'a mut Plan, request: &Claim, demand: Demand) -> &'a mut Ranking<Age> {
        plan.by_age.get_or_insert_with(|| {
            let leaders = self.catalog.leaders(demand);
            let ranked = |slot: usize| {
                let rank = self
                    .catalog
                    .next_rank_among(&leaders, slot, self.members[slot].capacity_bytes, self.now)
                    .unwrap_or((u8::MAX, (true, u64::MAX)));
                ((self.preference(request, &self.members[slot]), rank), slot)
            };
            Ranking::new(plan.by_room.unordered().chain(plan.full.iter().copied()).map(ranked).collect())
        })
    }

    /// Evicts for a demand. Returns whether that is done, or must go on in the next slice.
    fn make_room(&mut self, plan: &mut Plan, slot: usize, demand: Demand) -> Result<bool, Status> {
        let (needed, attempt) = (demand.bytes, (slot, demand.reach));
        if needed > self.members[slot].capacity_bytes {
            return Err(Status::NoSpace);
        }
        if let Some((_, verdict)) = plan.refused.get(&attempt).filter(|(least, _)| needed >= *least) {
            return Err(*verdict);
        }
        let (victims, is_enough) = match self.victims_for(slot, demand) {
            Ok(victims) if plan.has_disks && self.awaits_offloads(slot, demand, &victims) => {
                plan.refused.insert(attempt, (needed, Status::Busy));
                return Err(Status::Busy);
            }
            Ok(victims) => (victims, true),
            Err(Lack::Time(victims)) => (victims, false),
            Err(Lack::Bytes(short)) => {
                let member = &self.members[slot];
                let foreign_claims = member.claimed_bytes.saturating_sub(*plan.claimed_on(member.info.id));
                let verdict = if short <= foreign_claims { Status::Busy } else { Status::NoSpace };
                plan.refused.insert(attempt, (needed, verdict));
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

    /// Ranks a node by the writer's preference. A lower rank is tried first.
    fn preference(&self, request: &Claim, member: &Member) -> usize {
        let named = request.prefer.iter().position(|name| is_called(&member.info, name));
        let near =
            || member.host.steps_from(request).filter(|_| self.policy.placement == Placement::LocalFirst);
        named.or_else(|| Some(limits::PREFERRED_NODES as usize + near()?)).unwrap_or(UNPREFERRED)
    }
}

fn is_called(node: &NodeInfo, name: &str) -> bool {
    !name.is_empty() && (node.name == name || node.address == name || host_of(node) == Some(name))
}
