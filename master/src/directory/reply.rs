//! Building a reply that names nodes.

use std::mem::take;

use foldhash::HashMap;
use kvferry_wire::{Message, NodeId, NodeInfo, Placement, Placements, Status, Value};

use super::members::Members;

/// Describes each node once, however many of the keys it holds.
#[derive(Default)]
pub(super) struct PlacementsBuilder {
    placements: Vec<Placement>,
    holders: Vec<u32>,
    nodes: Vec<NodeInfo>,
    /// Where all but the first are in `nodes`. Most replies name only one.
    positions: HashMap<NodeId, u32>,
}

impl PlacementsBuilder {
    pub(super) fn new(keys: usize) -> Self {
        Self { placements: Vec::with_capacity(keys), holders: Vec::with_capacity(keys), ..Self::default() }
    }

    pub(super) fn nowhere(&mut self, status: Status) {
        self.placements.push(Placement::nowhere(status));
    }

    pub(super) fn on(&mut self, value: Value, slots: &[usize], members: &Members) {
        self.placements.push(Placement { status: Status::Ok, value, holders: slots.len() as u16 });
        for node in slots.iter().map(|slot| &members[*slot].info) {
            let position = match self.nodes.first() {
                Some(first) if first.id != node.id => {
                    *self.positions.entry(node.id).or_insert(self.nodes.len() as u32)
                }
                _ => 0,
            };
            if position as usize == self.nodes.len() {
                self.nodes.push(node.clone());
            }
            self.holders.push(position);
        }
    }

    /// Each placement's holders keep their order.
    pub(super) fn reverse(&mut self) {
        self.placements.reverse();
        self.holders.reverse();
        let mut rest = &mut self.holders[..];
        for placement in &self.placements {
            rest.split_off_mut(..usize::from(placement.holders)).expect("they were counted").reverse();
        }
    }

    pub(super) fn finish(&mut self, has_choice: bool) -> Message {
        let (nodes, placements, holders) =
            (take(&mut self.nodes), take(&mut self.placements), take(&mut self.holders));
        Placements { nodes, placements, holders, has_choice }.into()
    }
}
