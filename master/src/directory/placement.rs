//! Which nodes get a batch's values, and what is evicted for them.

use std::cmp::Reverse;

use kvferry_memory::footprint;
use kvferry_wire::{Claim, NodeInfo, Status};
use smallvec::SmallVec;

use super::Directory;
use super::members::Standing;

pub(super) type Slots = SmallVec<[usize; 2]>;

/// The nodes in the order that one batch tries them. It is fixed for the batch, which so lands on few.
pub(super) struct Plan {
    /// Preferred first, then the emptiest.
    by_room: Vec<usize>,
    /// Preferred first, then the one whose next victim has been unused for longest.
    by_age: Vec<Candidate>,
    replicas: usize,
    pub(super) has_choice: bool,
}

struct Candidate {
    slot: usize,
    /// What other writers had claimed before this batch. It will be evictable once they commit.
    foreign_claims: u64,
    /// The least footprint that it was found to have no room for, and the verdict on that.
    refused: Option<(u64, Status)>,
}

impl Directory {
    /// `None` if there is no node.
    pub(super) fn plan(&self, request: &Claim) -> Option<Plan> {
        let ready = self.members.present().filter(|(_, member)| member.standing == Standing::Ready);
        let (mut slots, doubtful): (Vec<_>, Vec<_>) = ready
            .map(|(slot, _)| slot)
            .partition(|slot| !self.is_late(*slot) && !request.avoid.contains(&self.members[*slot].info.id));
        let has_choice = slots.len() > 1;
        if slots.is_empty() {
            slots.push(doubtful.into_iter().max_by_key(|slot| self.members[*slot].last_heard)?);
        }
        let preference = |slot: usize| {
            let position = request.prefer.iter().position(|name| is_called(&self.members[slot].info, name));
            position.unwrap_or(usize::MAX)
        };
        slots.sort_by_cached_key(|slot| (preference(*slot), Reverse(self.free_bytes(*slot))));
        let candidate = |&slot: &usize| Candidate {
            slot,
            foreign_claims: self.members[slot].claimed_bytes,
            refused: None,
        };
        let mut by_age: Vec<_> = slots.iter().map(candidate).collect();
        let next_victim = |slot| self.catalog.victims(slot, self.now).next().map(|(_, rank)| rank);
        by_age.sort_by_cached_key(|node| {
            (preference(node.slot), next_victim(node.slot).unwrap_or((true, u64::MAX)))
        });
        Some(Plan { by_room: slots, by_age, replicas: request.replicas.into(), has_choice })
    }

    /// Finds room on as many nodes as were asked for, or as have any. Nothing is evicted while some
    /// other node has room, and nothing unless the value then fits.
    pub(super) fn place(&mut self, plan: &mut Plan, size: u64) -> Result<Slots, Status> {
        let needed = footprint(size);
        let roomy = plan.by_room.iter().copied().filter(|slot| self.free_bytes(*slot) >= needed);
        let mut slots: Slots = roomy.take(plan.replicas).collect();
        let mut verdict = Status::NoSpace;
        for node in &mut plan.by_age {
            if slots.len() == plan.replicas {
                break;
            }
            if slots.contains(&node.slot) {
                continue;
            }
            match self.make_room(node, needed) {
                Ok(()) => slots.push(node.slot),
                Err(Status::Busy) => verdict = Status::Busy,
                Err(_) => {}
            }
        }
        if slots.is_empty() { Err(verdict) } else { Ok(slots) }
    }

    fn make_room(&mut self, node: &mut Candidate, needed: u64) -> Result<(), Status> {
        let member = &self.members[node.slot];
        if needed > member.capacity_bytes {
            return Err(Status::NoSpace);
        }
        if let Some((_, verdict)) = node.refused.filter(|(least, _)| needed >= *least) {
            return Err(verdict);
        }
        let wanted = self.catalog.used_bytes(node.slot) + member.claimed_bytes + needed;
        let mut short = wanted.saturating_sub(member.capacity_bytes);
        let mut victims = SmallVec::<[u32; 4]>::new();
        for (entry, _) in self.catalog.victims(node.slot, self.now) {
            if short == 0 {
                break;
            }
            short = short.saturating_sub(footprint(self.catalog.entry(entry).value.size));
            victims.push(entry);
        }
        if short > 0 {
            let verdict = if short <= node.foreign_claims { Status::Busy } else { Status::NoSpace };
            node.refused = Some((needed, verdict));
            return Err(verdict);
        }
        for entry in victims {
            // It may have gone with the group of an earlier victim.
            if self.catalog.entry_at(entry).is_some() {
                self.evict(entry);
            }
        }
        Ok(())
    }

    fn free_bytes(&self, slot: usize) -> u64 {
        let member = &self.members[slot];
        member.capacity_bytes.saturating_sub(self.catalog.used_bytes(slot) + member.claimed_bytes)
    }
}

fn is_called(node: &NodeInfo, name: &str) -> bool {
    let host = node.address.rsplit_once(':').map(|(host, _)| host.trim_matches(['[', ']']));
    node.address == name || host == Some(name)
}
