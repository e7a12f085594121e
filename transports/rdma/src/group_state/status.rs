//! The snapshot of a rail group that its shard publishes for other threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::GroupState;
use crate::pairing::{Candidate, Slot};
use crate::rail::{Rail, Stage};

#[derive(Default)]
pub(crate) struct Status {
    pub(crate) rails: Vec<RailStatus>,
    /// The slots that are set aside for rails whose queue pairs are being made.
    claimed: Vec<Slot>,
    /// The rails that are closed here, and that the peer has yet to close.
    pub(crate) disconnecting: Vec<u32>,
    /// Whether a write on one of those rails could still land.
    pub(crate) needs_fence: bool,
    pub(crate) their_generation: u64,
    /// The peer can no longer use our keys from before this generation.
    pub(crate) invalidated: u64,
    pub(crate) history: RailHistory,
}

pub(crate) struct RailStatus {
    pub(crate) id: u32,
    pub(crate) slot: Slot,
    pub(crate) pair: Arc<Candidate>,
    pub(crate) label: String,
    stage: Stage,
}

#[derive(Clone, Default)]
pub(crate) struct RailHistory {
    /// Whether a rail has ever been open, however briefly.
    pub(crate) has_had_rails: bool,
    /// How many open rails have failed.
    pub(crate) faults: u64,
    /// How often a rail has been silent for long enough to doubt that the peer is still there.
    pub(crate) silences: u64,
    /// For each of our ports, the last rail that failed there and why.
    pub(crate) failures: BTreeMap<u8, String>,
}

impl Status {
    pub(crate) fn stage(&self, id: u32) -> Option<Stage> {
        self.rails.iter().find(|rail| rail.id == id).map(|rail| rail.stage)
    }

    pub(crate) fn open_rails(&self) -> impl Iterator<Item = &RailStatus> {
        self.rails.iter().filter(|rail| rail.stage == Stage::Open)
    }

    pub(crate) fn primary_rails(&self) -> impl Iterator<Item = &RailStatus> {
        self.open_rails().filter(|rail| rail.slot.is_primary())
    }

    pub(crate) fn rails_between(&self, ports: (u8, u8)) -> impl Iterator<Item = &RailStatus> {
        self.open_rails().filter(move |rail| rail.slot.ports == ports)
    }

    /// Returns how many rails between these ports are open or being made, by either end.
    pub(crate) fn rails_planned_between(&self, ports: (u8, u8)) -> usize {
        let slots = self.rails.iter().map(|rail| &rail.slot).chain(&self.claimed);
        slots.filter(|slot| slot.ports == ports && slot.index != Slot::TRIAL_INDEX).count()
    }

    /// Returns each pair of ports that has an open rail. Those with a primary one come first.
    pub(crate) fn joined_ports(&self) -> Vec<(u8, u8)> {
        let mut joined = Vec::new();
        for rail in self.primary_rails().chain(self.open_rails()) {
            if !joined.contains(&rail.slot.ports) {
                joined.push(rail.slot.ports);
            }
        }
        joined
    }

    pub(crate) fn has_rails(&self) -> bool {
        self.open_rails().next().is_some()
    }
}

impl GroupState {
    pub(crate) fn status(&self) -> Status {
        let describe = |&Rail { id, slot, stage, ref qp, .. }| RailStatus {
            id,
            slot,
            stage,
            pair: qp.pair.clone(),
            label: qp.label.clone(),
        };
        // Without a rail the peer can use no key, and a new rail tells it the current generation.
        let is_cut_off = self.rails.is_empty() && self.claims.is_empty();
        Status {
            rails: self.rails.iter().map(describe).collect(),
            claimed: self.claims.iter().map(|claim| claim.slot).collect(),
            disconnecting: self.disconnecting.iter().map(|rail| rail.id).collect(),
            needs_fence: self.needs_fence(),
            their_generation: self.generations.theirs,
            invalidated: if is_cut_off { u64::MAX } else { self.generations.answered },
            history: self.history.clone(),
        }
    }
}
