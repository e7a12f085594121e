//! Posting the chunks of transfers on the rails, and ending the transfers.
#![allow(unsafe_code)]

use std::time::Instant;

use super::GroupState;
use crate::nic::Side;
use crate::port_set::PortSet;
use crate::progress::{AccessGrant, Stop, TransferProgress};
use crate::rail::{Rail, Stage, WrContext};
use crate::schedule::{RailLoad, choose};
use crate::topology::OUT_OF_REACH;

/// One pass stops after this many transfers in a row whose rails are full. The rest get their turn later.
const MOST_BLOCKED: usize = 16;

impl GroupState {
    /// # Safety
    /// The local memory must stay valid until the transfer's reply has been sent or dropped, or until it has been
    /// abandoned and the rails that [`cancel_abandoned`](Self::cancel_abandoned) closes are no longer closing.
    pub(crate) unsafe fn add_transfer(&mut self, transfer: TransferProgress) {
        if let Some(least) = self.rails.iter().filter_map(|rail| rail.rate.slowdown()).reduce(f64::min) {
            self.rails.iter_mut().for_each(|rail| rail.rate.assume(least));
        }
        let key = self.transfers.insert(transfer);
        self.requeue(key);
    }

    /// Stops the transfers whose futures have been dropped. A posted chunk cannot be withdrawn, so this closes
    /// the rails that carry one.
    pub(crate) fn cancel_abandoned(&mut self) {
        let abandoned = self.transfers.iter().filter(|(_, transfer)| transfer.is_abandoned());
        for key in abandoned.map(|(key, _)| key).collect::<Vec<_>>() {
            let is_its = |context: &WrContext| matches!(*context, WrContext::Chunk { transfer, .. } if transfer == key);
            self.transfers[key].stop(Stop::Cancelled);
            while let Some(rail) = self.rails.iter().find(|rail| rail.contexts().any(is_its)) {
                self.close(rail.id);
            }
            self.requeue(key);
        }
    }

    /// Sends the outcomes of the transfers that are over.
    pub(crate) fn finish_transfers(&mut self) {
        for key in self.finished.drain(..) {
            let Some(transfer) = self.transfers.try_remove(key) else { continue };
            if transfer.is_queued {
                self.ready.retain(|other| *other != key);
            }
            transfer.finish();
        }
    }

    /// Puts a transfer that has changed in the queue that it now belongs to, if any.
    pub(super) fn requeue(&mut self, key: usize) {
        let transfer = &mut self.transfers[key];
        if transfer.is_over() {
            self.finished.push(key);
        } else if transfer.has_work() && !std::mem::replace(&mut transfer.is_queued, true) {
            self.ready.push_back(key);
        }
    }

    pub(super) fn post_chunks(&mut self, now: Instant) -> bool {
        let (mut has_worked, mut blocked) = (false, 0);
        while blocked < self.ready.len().min(MOST_BLOCKED)
            && let Some(key) = self.ready.pop_front()
        {
            self.transfers[key].is_queued = false;
            let has_moved = self.post_chunk(key, now);
            (has_worked, blocked) = (has_worked | has_moved, if has_moved { 0 } else { blocked + 1 });
            self.requeue(key);
        }
        has_worked
    }

    /// Returns false if the transfer has to wait.
    fn post_chunk(&mut self, key: usize, now: Instant) -> bool {
        let (latest, needs_fence) = (self.generations.theirs, self.needs_fence());
        let transfer = &mut self.transfers[key];
        let Some((slices, bytes)) = transfer.next_chunk() else { return true };
        let (generation, exposed) = match &transfer.grant {
            AccessGrant::Keys(generation) => (Some(*generation), None),
            AccessGrant::Descriptor(rails) => (None, Some(rails)),
        };
        // A descriptor shows that its rails are proven, even if their `Proven` message has not arrived yet.
        let may_use =
            |rail: &Rail| exposed.map_or(rail.stage == Stage::Open, |rails| rails.contains(&rail.id));
        let (gpus, (here, there)) = (transfer.plan.gpus(slices.start), transfer.plan.distances(slices.start));
        let excluded = (self.our_exclusions.ports(gpus.0, now), self.their_exclusions.ports(gpus.1, now));
        let remote_distance = |rail: &Rail| distance(there, excluded.1, rail.slot.ports.1);
        let load = |(index, rail): (usize, &Rail)| RailLoad {
            rail: index,
            distance: distance(here, excluded.0, rail.slot.ports.0).saturating_add(remote_distance(rail)),
            queued_bytes: rail.queued_bytes,
            rate: rail.rate,
            is_on_another_shard: rail.qp.queue.is_on_another_shard(),
        };
        let usable = self.rails.iter().enumerate().filter(|(_, rail)| may_use(rail));
        let chosen = choose(usable.clone().map(load), bytes);
        let is_invalidated = generation.is_some_and(|generation| generation != latest);
        let Some(index) = chosen.filter(|_| !is_invalidated) else {
            let why = match usable.map(|(_, rail)| remote_distance(rail)).min() {
                _ if is_invalidated => Stop::Invalidated,
                None => Stop::NoRail,
                Some(OUT_OF_REACH) => Stop::OutOfReach(Side::Remote),
                Some(_) => Stop::OutOfReach(Side::Local),
            };
            transfer.stop(why);
            return true;
        };
        let rail = &mut self.rails[index];
        if !rail.takes_chunk() || needs_fence {
            return false;
        }
        transfer.posted(&slices);
        let context = WrContext::Chunk { transfer: key, first_slice: slices.start, generation };
        // SAFETY: the caller of `add_transfer` vouches for the memory until this chunk completes or its rail closes.
        unsafe { rail.post_chunk(&transfer.plan, (slices, bytes), context, now) };
        true
    }
}

fn distance(distances: &[u8], excluded: PortSet, port: u8) -> u8 {
    distances.get(usize::from(port)).copied().filter(|_| !excluded.contains(port)).unwrap_or(OUT_OF_REACH)
}
