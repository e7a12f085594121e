//! Telling a node which values to fetch from others, and hearing how that went. A node runs one replication task at a time.

use std::mem::take;

use foldhash::{HashMap, HashSet};
use kvferry_wire::limits::MIB;
use kvferry_wire::{Copied, Keys, Move, ReplicationTask, Result, Version};

use super::{Directory, Millis, SLICE};

/// A task is small enough that clients' transfers hardly notice it, and large enough to fill a fast link.
const TASK_BYTES: u64 = 64 * MIB;
/// Puts do not wait for a node whose task has taken longer than this.
const PROMPT_MS: Millis = 300;

#[derive(Default)]
pub(super) struct ReplicationQueue {
    /// The number of the task under way, or else of the last one.
    number: u64,
    /// The entries of the task under way, each with the version that it had.
    under_way: Vec<(u32, Version)>,
    next: Vec<(u32, Version)>,
    next_bytes: u64,
    /// When it last ended a task, or got one after being idle.
    busy_since: Millis,
    /// Until then other nodes are tried first, because this one may be unable to reach the sources.
    pub(super) doubted_until: Millis,
}

impl ReplicationQueue {
    pub(super) fn has_room(&self) -> bool {
        self.next.len() < SLICE && self.next_bytes < TASK_BYTES
    }

    /// Values for its disk pass through its memory for transit, which has at least a whole task's bytes.
    pub(super) fn has_room_for_offload(&self) -> bool {
        self.has_room() && self.next_bytes < TASK_BYTES / 4
    }

    pub(super) fn is_prompt(&self, now: Millis) -> bool {
        self.is_idle() || now < self.busy_since + PROMPT_MS
    }

    pub(super) fn is_idle(&self) -> bool {
        self.under_way.is_empty() && self.next.is_empty()
    }

    /// Whether there is a task that the node has not taken on, given the number of the last that it has.
    pub(super) fn is_ahead_of(&self, taken: u64) -> bool {
        if self.under_way.is_empty() { !self.next.is_empty() } else { self.number > taken }
    }
}

impl Directory {
    pub(super) fn order_copy(&mut self, entry: u32, slot: usize) {
        self.catalog.expect_copy(entry, slot, self.now);
        let value = self.catalog.entry(entry).value;
        let queue = &mut self.members[slot].replication;
        if queue.is_idle() {
            queue.busy_since = self.now;
        }
        queue.next.push((entry, value.version));
        queue.next_bytes += value.size;
        self.members.mark_due(slot);
    }

    /// Builds the node's task anew for each poll, so that it never has a value that earlier drops took away.
    pub(super) fn replication_task_for(&mut self, slot: usize, taken: u64) -> Option<ReplicationTask> {
        let queue = &mut self.members[slot].replication;
        if !queue.is_ahead_of(taken) {
            return None;
        }
        if queue.under_way.is_empty() {
            (queue.under_way, queue.next_bytes) = (take(&mut queue.next), 0);
            queue.number += 1;
        }
        let (number, wanted) = (queue.number, queue.under_way.clone());
        let (values, pins, replicas, sources, nodes, moves) = Default::default();
        let mut task =
            ReplicationTask { number, keys: Keys::default(), values, pins, replicas, sources, nodes, moves };
        let mut positions = HashMap::default();
        for (index, _) in
            wanted.into_iter().filter(|(index, version)| self.catalog.is_arriving(*index, *version, slot))
        {
            // The choice changes from one task to the next, in case a source cannot be reached.
            let preference = |source: &usize| {
                (self.is_late(*source), self.members[*source].info.id.0.wrapping_mul(self.now | 1))
            };
            let Some(source) = self.present_sources(index).min_by_key(preference) else { continue };
            task.sources.push(*positions.entry(source).or_insert_with(|| {
                task.nodes.push(self.members[source].info.clone());
                task.nodes.len() as u32 - 1
            }));
            let entry = self.catalog.entry(index);
            task.keys.push(&[], self.catalog.key_of(entry));
            task.values.push(entry.value);
            task.pins.push(entry.pin(self.now));
            task.replicas.push(self.catalog.wanted(index));
            task.moves.push(if self.catalog.is_on_disk_of(index, slot) {
                Move::Spill
            } else {
                Move::Promote
            });
        }
        Some(task)
    }

    pub(super) fn copied(&mut self, report: &Copied) -> Result<()> {
        let slot = self.hear_in(report.epoch, report.node)?;
        let queue = &mut self.members[slot].replication;
        queue.busy_since = self.now;
        let wanted = if queue.number == report.replication { take(&mut queue.under_way) } else { Vec::new() };
        let (landed, mut has_failed): (HashSet<_>, _) = (report.versions.iter().collect(), false);
        for (entry, version) in wanted {
            if !self.catalog.is_arriving(entry, version, slot) {
                continue;
            }
            if landed.contains(&version) {
                self.catalog.note_arrived(entry, slot);
                self.totals.copied.add(self.catalog.entry(entry).value.size);
                self.drop_surplus(entry);
            } else {
                self.evict_copy(entry, slot);
                has_failed = true;
            }
        }
        if has_failed {
            self.members[slot].replication.doubted_until = self.now + self.policy.ttl_ms();
            self.repairs.note_shortfall();
            let address = &self.members[slot].info.address;
            self.faults.note(&format!("node {address} could not copy some values from others"), self.now);
        }
        self.repairs.resume();
        self.members.mark_due(slot);
        Ok(())
    }
}
