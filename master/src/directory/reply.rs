//! Building a reply that names nodes.

use foldhash::HashMap;
use kvferry_wire::{Message, Placement, Placements, Status, Value};

use super::members::Members;

/// Describes each node once, however many of the keys it holds.
#[derive(Default)]
pub(super) struct PlacementsBuilder {
    placements: Vec<Placement>,
    holders: Vec<u32>,
    slots: Vec<usize>,
    index_of_slot: HashMap<usize, u32>,
}

impl PlacementsBuilder {
    pub(super) fn nowhere(&mut self, status: Status) {
        self.placements.push(Placement::nowhere(status));
    }

    pub(super) fn on(&mut self, value: Value, slots: &[usize]) {
        self.placements.push(Placement { status: Status::Ok, value, holders: slots.len() as u16 });
        for &slot in slots {
            let index = self.index_of_slot.entry(slot).or_insert_with(|| {
                self.slots.push(slot);
                self.slots.len() as u32 - 1
            });
            self.holders.push(*index);
        }
    }

    pub(super) fn finish(self, members: &Members, has_choice: bool) -> Message {
        let nodes = self.slots.iter().map(|slot| members[*slot].info.clone()).collect();
        Placements { nodes, placements: self.placements, holders: self.holders, has_choice }.into()
    }
}
