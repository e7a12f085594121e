//! Making lost replicas again, and moving values off the nodes that are leaving.
//!
//! A **pass** visits every entry, a slice at a time, and orders copies of those that too few staying nodes hold,
//! or whose replicas share a host while another has none. It pauses while the nodes are busy with their replication tasks. A store with neither replicas nor leavers makes none.

use std::cmp::{Ordering, Reverse};

use kvferry_wire::{Draining, NodeId, Pin, Result, limits};
use smallvec::SmallVec;

use super::catalog::{Demand, Rank, Reach};
use super::hosts::Spread;
use super::members::MemberState;
use super::placement::Slots;
use super::room::Victims;
use super::{Directory, Millis, SLICE};

/// Passes that leave work undone come ever more rarely, since room or nodes may be lacking for good.
const LONGEST_PAUSE_MS: Millis = 60_000;

#[derive(Default)]
pub(super) struct Repairs {
    has_replicas: bool,
    /// The members have changed since the last pass began.
    is_urgent: bool,
    is_short: bool,
    pause: Millis,
    rests_until: Millis,
    pass: Option<Pass>,
}

#[derive(Default)]
struct Pass {
    cursor: u32,
    is_paused: bool,
    ordered: u64,
    /// The spread of the members when the pass began.
    spread: Spread,
}

/// How far a leaving node's values have been moved.
#[derive(Default)]
pub(super) struct Drain {
    /// What the pass under way has found, if that began after the node asked to leave.
    tally: Option<Tally>,
    stranded: Option<u64>,
}

#[derive(Default)]
struct Tally {
    moving: u64,
    stranded: u64,
}

impl Repairs {
    pub(super) fn note_value(&mut self, wanted: u8, copies: usize) {
        self.has_replicas |= wanted > 1;
        self.is_short |= copies < wanted.into();
    }

    pub(super) fn note_shortfall(&mut self) {
        self.is_short = true;
    }

    pub(super) fn note_change_of_members(&mut self) {
        self.is_urgent |= self.has_replicas;
        self.resume();
    }

    pub(super) fn resume(&mut self) {
        self.pass.iter_mut().for_each(|pass| pass.is_paused = false);
    }

    pub(super) fn has_work(&self) -> bool {
        self.pass.as_ref().is_some_and(|pass| !pass.is_paused)
    }
}

/// Which values a copy may evict.
#[derive(Clone, Copy)]
enum Displacing {
    /// Values that would be evicted before it anyway. A leaving node's value evicts them only if it is pinned, but it may
    /// evict any value where all go to a disk.
    Older,
    Unpinned,
    /// For a copy that only spreads replicas. Otherwise a small new host would evict each copy for the next.
    Unreplicated,
}

enum Target {
    Found(usize),
    /// There is a target, but its next replication task is full.
    Busy,
    None,
}

impl Directory {
    pub(super) fn drain(&mut self, node: NodeId) -> Result<Draining> {
        let slot = self.hear_from(node)?;
        if self.members[slot].drain.is_none() {
            tracing::info!("node {:?} is leaving, and its values are moved", self.members[slot].info.address);
            // Other leaving nodes may have counted on this one to keep their values.
            self.members.drains().for_each(|drain| *drain = Drain::default());
        }
        let stranded = self.members[slot].drain.get_or_insert_default().stranded;
        self.begin_pass();
        Ok(Draining { is_done: stranded.is_some(), stranded: stranded.unwrap_or(0) })
    }

    pub(super) fn begin_pass(&mut self) {
        if self.repairs.pass.is_some()
            || !self.startup_grace.is_over()
            || self.members.next_departed().is_some()
        {
            return;
        }
        let is_calm = self.members.present().all(|(slot, member)| {
            (member.replication.is_idle() && member.state != MemberState::Joining) || self.is_late(slot)
        });
        let is_awaited = |drain: &Option<Drain>| drain.as_ref().is_some_and(|drain| drain.stranded.is_none());
        let for_drain = self.members.present().any(|(_, member)| is_awaited(&member.drain));
        let repairs = &mut self.repairs;
        let is_due = repairs.is_urgent || (repairs.is_short && self.now >= repairs.rests_until);
        if !is_calm || !(for_drain || (is_due && !self.recovery.is_open())) {
            return;
        }
        if !self.recovery.is_open() {
            repairs.pause = if repairs.is_urgent { 0 } else { repairs.pause };
            (repairs.is_urgent, repairs.is_short) = (false, false);
        }
        self.repairs.pass = Some(Pass { spread: self.spread_of_members(), ..Pass::default() });
        self.members.drains().for_each(|drain| drain.tally = Some(Tally::default()));
    }

    /// Does a slice of the pass under way.
    pub(super) fn repair(&mut self) {
        let Some(mut pass) = self.repairs.pass.take_if(|pass| !pass.is_paused) else { return };
        // Choosing a node for a copy looks at them all.
        let (mut work, work_per_copy) = (0, 1 + self.members.count() / 4);
        while pass.cursor < self.catalog.span() && work < SLICE && !pass.is_paused {
            let (changes, entry) = (self.catalog.changes(), pass.cursor);
            let distance = self.catalog.entry_at(entry).and_then(|_| self.lacking_copy(entry, pass.spread));
            let is_short = distance.is_some();
            match distance.map_or(Target::None, |least| self.target_for(entry, least, &mut work)) {
                Target::Found(slot) => {
                    self.order_copy(entry, slot);
                    pass.ordered += 1;
                }
                Target::Busy => pass.is_paused = true,
                Target::None => {
                    self.repairs.is_short |= is_short;
                    self.tally(entry);
                    pass.cursor += 1;
                }
            }
            work += 1 + usize::from(is_short) * work_per_copy + self.catalog.changes() - changes;
        }
        match pass.cursor < self.catalog.span() {
            true => self.repairs.pass = Some(pass),
            false => self.end_pass(&pass),
        }
    }

    fn end_pass(&mut self, pass: &Pass) {
        if pass.ordered > 0 {
            tracing::info!(
                "{} values are copied to make up for nodes that are lost or leaving",
                pass.ordered
            );
        }
        self.repairs.pause = (2 * self.repairs.pause).clamp(self.policy.beat_ms(), LONGEST_PAUSE_MS);
        self.repairs.rests_until = self.now + self.repairs.pause;
        for drain in self.members.drains() {
            drain.stranded = drain.tally.take().filter(|tally| tally.moving == 0).map(|tally| tally.stranded);
        }
    }

    fn stays(&self, slot: usize) -> bool {
        self.members.is_present(slot) && self.members[slot].drain.is_none()
    }

    /// The holders that will stay. It leaves out a late node that has yet to fetch the value.
    fn staying(&self, entry: u32) -> Slots {
        let is_sure = |slot| !self.is_late(slot) || self.catalog.sources(entry).any(|source| source == slot);
        self.catalog.holders(entry).filter(|slot| self.stays(*slot) && is_sure(*slot)).collect()
    }

    /// The least distance from its holders at which an entry needs a further copy, if it does.
    ///
    /// Until every node has had time to come back, only what the leaving ones hold is copied. What has been
    /// evicted to a disk is not worth another's memory.
    fn lacking_copy(&self, entry: u32, possible: Spread) -> Option<usize> {
        let (holders, staying) = (|| self.catalog.holders(entry), self.staying(entry));
        let distance = match staying.len().cmp(&self.catalog.wanted(entry).into()) {
            Ordering::Less => 0,
            Ordering::Equal if staying.len() > 1 => self.lacking_distance(&staying, possible)?,
            _ => return None,
        };
        let may_copy = !self.catalog.is_on_any_disk(entry)
            && (holders().count() as u64) < limits::REPLICAS
            && self.present_sources(entry).next().is_some()
            && (!self.recovery.is_open() || holders().any(|slot| self.members[slot].drain.is_some()));
        may_copy.then_some(distance)
    }

    /// Call it when a copy has arrived. If there is now one too many, it drops the one nearest to another.
    pub(super) fn drop_surplus(&mut self, entry: u32) {
        let whole: Slots = self.catalog.sources(entry).filter(|slot| self.stays(*slot)).collect();
        // A leaving node is left with what has found no room, which it then has the time to write to its disk.
        if whole.len() >= self.catalog.wanted(entry).into() {
            let is_done = |slot: &usize| {
                let member = &self.members[*slot];
                self.members.is_present(*slot) && member.drain.is_some() && member.tier.disk != NodeId::NONE
            };
            let leavers: Slots = self.catalog.in_memory(entry).filter(is_done).collect();
            leavers.into_iter().for_each(|slot| self.evict_copy(entry, slot));
        }
        let keep = |slot: &usize| {
            let others = whole.iter().copied().filter(|other| other != slot);
            (!self.is_late(*slot), self.distance(*slot, others))
        };
        let has_surplus =
            whole.len() > self.catalog.wanted(entry).into() && !self.catalog.is_on_any_disk(entry);
        if let Some(slot) = whole.iter().copied().min_by_key(keep).filter(|_| has_surplus) {
            self.evict_copy(entry, slot);
        }
    }

    /// Notes what has become of an entry, for each leaving node that holds it.
    fn tally(&mut self, entry: u32) {
        if self.catalog.entry_at(entry).is_none()
            || self.catalog.is_on_any_disk(entry)
            || self.catalog.holders(entry).all(|slot| self.stays(slot))
        {
            return;
        }
        let safe = self.catalog.sources(entry).filter(|slot| self.stays(*slot)).count();
        // A late node is waited for if it is the value's only hope.
        let staying = match safe {
            0 => self.catalog.holders(entry).filter(|slot| self.stays(*slot)).count(),
            _ => self.staying(entry).len(),
        };
        for slot in self.catalog.sources(entry) {
            if let Some(Drain { tally: Some(tally), .. }) = &mut self.members[slot].drain {
                tally.moving += u64::from(safe < staying);
                tally.stranded += u64::from(staying == 0);
            }
        }
    }

    fn target_for(&mut self, entry: u32, least_distance: usize, work: &mut usize) -> Target {
        let (needed, staying) = (self.catalog.charge(entry), self.staying(entry));
        let candidates = self.members.present().filter(|(slot, member)| {
            member.takes_values()
                && !self.is_late(*slot)
                && self.catalog.holders(entry).all(|holder| holder != *slot)
        });
        let mut ranked: SmallVec<[_; 16]> = candidates
            .filter_map(|(slot, member)| {
                let (queue, free) = (&member.replication, self.free_bytes(slot));
                let is_doubted = self.now < queue.doubted_until;
                let distance = self.distance(slot, staying.iter().copied());
                let rank = (is_doubted, Reverse(distance), free < needed, !queue.has_room(), Reverse(free));
                (distance >= least_distance).then_some((rank, slot))
            })
            .collect();
        ranked.sort_unstable();
        let allowed = if least_distance > 0 { Displacing::Unreplicated } else { Displacing::Older };
        let mut first_with_room = |beyond: Option<usize>, allowed| {
            let mut farther =
                ranked.iter().filter(|((_, Reverse(distance), ..), _)| Some(*distance) > beyond);
            farther.find_map(|&((_, Reverse(distance), _, is_busy, _), slot)| {
                Some((slot, distance, is_busy, self.displaced_by(entry, slot, needed, allowed, work)?))
            })
        };
        let mut found = first_with_room(None, allowed);
        // As at a put, it evicts on another host rather than share one.
        if let Some((_, distance, ..)) = found.as_ref().filter(|_| least_distance == 0) {
            found = first_with_room(Some(*distance), Displacing::Unpinned).or(found);
        }
        let Some((slot, _, is_busy, victims)) = found else { return Target::None };
        if is_busy {
            return Target::Busy;
        }
        self.evict_from(slot, victims, drop);
        // The entry itself may have been evicted with a victim's group.
        let is_evicted = self.catalog.entry_at(entry).is_none() || self.catalog.is_on_any_disk(entry);
        if is_evicted { Target::None } else { Target::Found(slot) }
    }

    /// Returns the values that must be evicted from a node for a copy, or `None` if too few may be.
    fn displaced_by(
        &self,
        index: u32,
        slot: usize,
        needed: u64,
        allowed: Displacing,
        work: &mut usize,
    ) -> Option<Victims> {
        let (entry, own_rank) = (self.catalog.entry(index), self.catalog.rank(index, self.now));
        let is_moving = self.catalog.holders(index).any(|holder| self.members[holder].drain.is_some());
        let may_evict = !is_moving || entry.pin(self.now) != Pin::None;
        let makes_way = |&(victim, rank): &(u32, Rank)| match allowed {
            Displacing::Older => (is_moving && self.policy.requires_spill) || (may_evict && rank < own_rank),
            Displacing::Unpinned => !rank.0,
            Displacing::Unreplicated => !rank.0 && self.catalog.wanted(victim) == 1,
        };
        let (mut short, mut victims) = (self.shortage(slot, needed), Victims::new());
        let reach = if is_moving { Reach::Moving } else { Reach::Unprotected };
        let demand = Demand { tenant: self.catalog.tenant_of(index), bytes: needed, reach };
        let mut in_line = self.in_line(slot, demand).take(SLICE);
        while short > 0 {
            let (victim, _) = in_line.next().filter(makes_way)?;
            short = short.saturating_sub(self.catalog.charge(victim));
            victims.push(victim);
            *work += 1;
        }
        Some(victims)
    }
}
