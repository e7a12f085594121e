//! Building a reply that names nodes.

use std::mem::take;

use kvferry_wire::{Message, NodeInfo, Placement, Placements, Status, Value};

use super::members::Members;

const ON_DISK: u32 = 1 << 31;

/// Describes each node once, however many of the keys it holds.
#[derive(Default)]
pub(super) struct PlacementsBuilder {
    placements: Vec<Placement>,
    /// Positions in `nodes`, with [`ON_DISK`] added where that applies.
    holders: Vec<u32>,
    has_disks: bool,
    nodes: Vec<NodeInfo>,
    /// By slot, where its member may be in `nodes`. It is empty while there is only one.
    positions: Vec<u32>,
}

impl PlacementsBuilder {
    pub(super) fn new(keys: usize) -> Self {
        Self { placements: Vec::with_capacity(keys), holders: Vec::with_capacity(keys), ..Self::default() }
    }

    pub(super) fn nowhere(&mut self, status: Status) {
        self.placements.push(Placement::nowhere(status));
    }

    #[inline]
    pub(super) fn on(&mut self, status: Status, value: Value, slots: &[usize], members: &Members) {
        self.placements.push(Placement { status, value, holders: slots.len() as u16 });
        for &slot in slots {
            let (node, known) = (&members[slot].info, self.positions.get(slot).copied().unwrap_or(0));
            // A slot may have got another member since the last slice.
            let is_listed = self.nodes.get(known as usize).is_some_and(|listed| listed.id == node.id);
            let position = if is_listed { known } else { self.list(slot, node) };
            self.holders.push(position);
        }
    }

    /// Says of each holder of the last placement whether its copy is on its disk.
    pub(super) fn note_disks(&mut self, on_disk: impl ExactSizeIterator<Item = bool>) {
        let first = self.holders.len() - on_disk.len();
        self.holders[first..]
            .iter_mut()
            .zip(on_disk)
            .for_each(|(holder, it)| *holder |= ON_DISK * u32::from(it));
        self.has_disks = true;
    }

    #[cold]
    fn list(&mut self, slot: usize, node: &NodeInfo) -> u32 {
        let position = self.nodes.len() as u32;
        if position > 0 {
            self.positions.resize(self.positions.len().max(slot + 1), 0);
            self.positions[slot] = position;
        }
        self.nodes.push(node.clone());
        position
    }

    /// Reverses the placements. The holders of each keep their order.
    pub(super) fn reverse(&mut self) {
        self.placements.reverse();
        self.holders.reverse();
        let mut rest = &mut self.holders[..];
        for placement in &self.placements {
            rest.split_off_mut(..usize::from(placement.holders)).expect("they were counted").reverse();
        }
    }

    pub(super) fn finish(&mut self, has_choice: bool) -> Message {
        let Self { nodes, placements, mut holders, has_disks, .. } = take(self);
        let mut on_disk = Vec::new();
        if has_disks {
            on_disk.extend((0..holders.len() as u32).filter(|at| holders[*at as usize] & ON_DISK != 0));
            holders.iter_mut().for_each(|holder| *holder &= !ON_DISK);
        }
        Placements { nodes, placements, holders, has_choice, on_disk }.into()
    }
}
