//! Adding rails to a group, and closing them.

use std::time::Instant;

use kvferry_wire::limits::{RDMA_PORTS, RDMA_RAILS};

use super::GroupState;
use crate::control::Control;
use crate::pairing::Slot;
use crate::port_set::PortSet;
use crate::rail::{QpResources, Rail, Stage, WrContext};

/// The limit on closed rails that are listed only so that the peer need not find out by its own heartbeat.
const MOST_DISCONNECTING: usize = RDMA_RAILS as usize;

/// A slot that is set aside for a rail whose queue is being made.
pub(super) struct Claim {
    id: u32,
    pub(super) slot: Slot,
    is_ours: bool,
}

/// A rail that is closed here, and perhaps not yet at the peer.
pub(super) struct Disconnecting {
    pub(super) id: u32,
    /// Whether its packets could still change an engine's memory.
    has_writes: bool,
}

impl GroupState {
    /// Sets a slot aside for a rail that this end dials. Returns false if it is in use.
    pub(crate) fn claim(&mut self, id: u32, slot: Slot) -> bool {
        self.set_aside(Claim { id, slot, is_ours: true })
    }

    /// Sets a slot aside for a rail that the peer dials. If both dial at once, the end that `yields` gives way.
    pub(crate) fn admit(&mut self, id: u32, slot: Slot, yields: bool) -> bool {
        self.claims.retain(|claim| !(yields && claim.is_ours && claim.slot.conflicts_with(slot)));
        let is_admitted = self.set_aside(Claim { id, slot, is_ours: false });
        // The peer may have lost its end of the rail that is in the way.
        self.wants_heartbeats |= !is_admitted;
        is_admitted
    }

    fn set_aside(&mut self, claim: Claim) -> bool {
        let rails = self.rails.iter().map(|rail| (rail.id, rail.slot));
        let mut taken = rails.chain(self.claims.iter().map(|claim| (claim.id, claim.slot)));
        // Secondary rails leave room for a primary one on each port.
        let limit = if claim.slot.is_primary() { RDMA_RAILS } else { RDMA_RAILS - RDMA_PORTS };
        let is_free = ((self.rails.len() + self.claims.len()) as u64) < limit
            && !taken.any(|(id, slot)| id == claim.id || slot.conflicts_with(claim.slot));
        self.claims.extend(is_free.then_some(claim));
        is_free
    }

    /// Turns a claim into a rail, and starts its proof if this end dialled. Returns false if the claim is gone.
    pub(crate) fn install(&mut self, id: u32, mut qp: QpResources, is_trial: bool, now: Instant) -> bool {
        let Some(claim) = self.claims.extract_if(.., |claim| claim.id == id).next() else {
            qp.queue.close();
            self.destroy_queue.push(qp);
            return false;
        };
        let stage = if claim.is_ours { Stage::Proving } else { Stage::Awaiting };
        let mut rail = Rail::new(id, claim.slot, stage, qp, now);
        if claim.is_ours {
            rail.post_proof(is_trial, now);
        }
        self.rails.push(rail);
        true
    }

    /// Closes a rail, which touches no local memory once it is no longer [closing](Self::is_closing). Its chunks go to the other rails.
    pub(crate) fn close(&mut self, id: u32) {
        self.has_changed = true;
        self.claims.retain(|claim| claim.id != id);
        let has_writes = self.position(id).is_some_and(|index| self.remove(index));
        if !self.disconnecting.iter().any(|rail| rail.id == id) {
            if self.disconnecting.len() >= MOST_DISCONNECTING {
                self.disconnecting.extract_if(.., |rail| !rail.has_writes).next();
            }
            self.disconnecting.push(Disconnecting { id, has_writes });
        }
        self.repeat_requests();
    }

    pub(crate) fn close_all(&mut self) {
        let ids = self.rails.iter().map(|rail| rail.id).chain(self.claims.iter().map(|claim| claim.id));
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.close(id));
    }

    /// Closes the rails whose port here or at the peer is not among the active ones.
    pub(crate) fn close_inactive(&mut self, ours: PortSet, theirs: PortSet) {
        let is_active = |rail: &Rail| ours.contains(rail.slot.ports.0) && theirs.contains(rail.slot.ports.1);
        while let Some(rail) = self.rails.iter().find(|rail| !is_active(rail)) {
            let failure = format!("{}: one of its ports is down", rail.qp.label);
            self.history.failures.insert(rail.slot.ports.0, failure);
            self.close(rail.id);
        }
    }

    /// Records that the peer has closed its end of these rails, and closes ours.
    pub(crate) fn closed_by_peer(&mut self, ids: &[u32]) {
        self.has_changed = true;
        self.claims.retain(|claim| !ids.contains(&claim.id));
        self.disconnecting.retain(|rail| !ids.contains(&rail.id));
        while let Some(index) = self.rails.iter().position(|rail| ids.contains(&rail.id)) {
            self.remove(index);
            self.repeat_requests();
        }
    }

    /// Whether a write on a closed rail could still land, because the peer has not closed its end.
    pub(super) fn needs_fence(&self) -> bool {
        self.disconnecting.iter().any(|rail| rail.has_writes)
    }

    /// Returns whether the rail had writes to an engine's memory under way.
    fn remove(&mut self, index: usize) -> bool {
        let mut rail = self.rails.remove(index);
        rail.qp.queue.close();
        let mut has_writes = false;
        while let Some(context) = rail.complete() {
            match context {
                WrContext::Chunk { transfer, first_slice, generation } => {
                    has_writes |= generation.is_some() && self.transfers[transfer].plan.write;
                    self.transfers[transfer].lose(first_slice);
                    self.requeue(transfer);
                }
                WrContext::Control(message) if message != Control::Proven => self.queue_control(message),
                _ => {}
            }
        }
        self.destroy_queue.push(rail.qp);
        has_writes
    }

    /// Queues every unanswered request again, since one can be lost with its rail even after it has completed.
    fn repeat_requests(&mut self) {
        self.outbox.retain(|message| !matches!(message, Control::Disconnect(_) | Control::Invalidate(_)));
        self.outbox.extend(self.disconnecting.iter().map(|rail| Control::Disconnect(rail.id)));
        self.outbox.extend(self.unanswered_invalidation());
    }
}
