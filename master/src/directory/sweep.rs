//! Removal in bulk, a slice at a time: first the claims that were open at its start, and then the entries.

use std::ops::Range;

use kvferry_wire::{Done, Version};

use super::catalog::AHEAD;
use super::claims::OpenClaim;
use super::members::DROPS_PER_ORDER;
use super::misses::Fate;
use super::removal::Awaited;
use super::selection::Selection;
use super::tombstones::Removal;
use super::{Directory, SLICE, Ticket};

/// Sweeps pause while a node has this many unconfirmed drops, which bounds what is queued for the node.
const MOST_UNCONFIRMED: usize = 2 * DROPS_PER_ORDER;

pub(super) struct Sweep {
    ticket: Ticket,
    selection: Selection,
    force: bool,
    /// Values claimed since it began are spared.
    began: Version,
    /// The claims that have yet to be visited. A claim that is committed first is found among the entries.
    claims: Range<u64>,
    cursor: u32,
    removed: u64,
}

impl Directory {
    pub(super) fn remove_all(&mut self, ticket: Ticket, selection: Selection, force: bool) {
        self.note_removed(Removal::Bulk(&selection), 0);
        let (began, claims) = (self.claims.next(), self.claims.sequences());
        self.sweeps.push_back(Sweep { ticket, selection, force, began, claims, cursor: 0, removed: 0 });
    }

    pub(super) fn can_sweep(&self) -> bool {
        !self.sweeps.is_empty()
            && self.members.present().all(|(_, member)| member.drops.unconfirmed().len() < MOST_UNCONFIRMED)
    }

    pub(super) fn sweep(&mut self) {
        if !self.can_sweep() {
            return;
        }
        let mut sweep = self.sweeps.pop_front().expect("there is one");
        let count = SLICE.div_ceil(sweep.selection.cost());
        let is_selected = |claim: &OpenClaim| sweep.selection.has(self.catalog.keys.get(claim.key));
        self.revoke(self.claims.pick(&mut sweep.claims, count, is_selected));
        if sweep.claims.is_empty() {
            self.sweep_entries(&mut sweep, count as u32);
        }
        if !sweep.claims.is_empty() || sweep.cursor < self.catalog.span() {
            return self.sweeps.push_back(sweep);
        }
        let mut awaited = Awaited::default();
        awaited.add(&self.members, |drops| Some(drops.position()));
        self.reply_when_gone(sweep.ticket, Done { count: sweep.removed }.into(), awaited);
    }

    fn sweep_entries(&mut self, sweep: &mut Sweep, count: u32) {
        let end = self.catalog.span().min(sweep.cursor.saturating_add(count));
        for index in std::mem::replace(&mut sweep.cursor, end)..end {
            if (index as usize).is_multiple_of(AHEAD) {
                self.catalog.prefetch_entries(index..index.saturating_add(AHEAD as u32));
            }
            let Some(entry) = self.catalog.entry_at(index) else { continue };
            let is_new = entry.value.version.epoch == sweep.began.epoch && entry.value.version >= sweep.began;
            let is_spared = is_new || (!sweep.force && entry.is_leased(self.now));
            if !is_spared && sweep.selection.has(self.catalog.key_of(entry)) {
                sweep.removed += u64::from(self.present_sources(index).next().is_some());
                self.discard_as(index, Fate::Removed);
            }
        }
    }
}
