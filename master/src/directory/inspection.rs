//! What operators see of the directory. Looking changes nothing.

use std::collections::VecDeque;

use kvferry_rpc::Tenant;
use kvferry_wire::{KeyList, Keys, ListKeys, NodeId, Poll, Result, Version};

use super::members::{Member, MemberState};
use super::membership::no_member;
use super::selection::Selection;
use super::{Directory, Millis, SLICE};
use crate::overview::{Fault, NodeOverview, Overview};

const MOST_FAULTS: usize = 32;
/// Rates are averaged over this time. A shorter window would make them jump.
const RATE_WINDOW_MS: Millis = 1000;

/// Recent faults, the latest first, each with its count and its last time.
#[derive(Default)]
pub(super) struct Faults(VecDeque<(String, u64, Millis)>);

impl Faults {
    pub(super) fn note(&mut self, text: &str, now: Millis) {
        let known = self.0.iter().position(|(known, ..)| known == text).and_then(|at| self.0.remove(at));
        let (text, count, _) = known.unwrap_or_else(|| (text.into(), 0, 0));
        self.0.push_front((text, count + 1, now));
        self.0.truncate(MOST_FAULTS);
    }
}

/// A node's bytes sent and received.
#[derive(Default)]
pub(super) struct Throughput {
    sample: Option<(Millis, [u64; 2])>,
    per_second: [u64; 2],
}

impl Throughput {
    pub(super) fn note(&mut self, poll: &Poll, now: Millis) {
        let bytes = [poll.sent_bytes, poll.received_bytes];
        let (since, before) = *self.sample.get_or_insert((now, bytes));
        if now >= since + RATE_WINDOW_MS {
            let rate =
                |way: usize| bytes[way].saturating_sub(before[way]).saturating_mul(1000) / (now - since);
            (self.sample, self.per_second) = (Some((now, bytes)), [rate(0), rate(1)]);
        }
    }
}

impl Directory {
    pub fn overview(&self) -> Overview {
        let fault = |(text, count, time): &(String, u64, Millis)| Fault {
            text: text.clone(),
            count: *count,
            age_seconds: self.now.saturating_sub(*time) / 1000,
        };
        Overview {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.now / 1000,
            keys: self.catalog.count(),
            totals: self.totals.clone(),
            nodes: self.members.present().map(|(slot, member)| self.describe(slot, member)).collect(),
            tenants: self.describe_tenants(),
            prompts: self.prompts.describe(),
            faults: self.faults.0.iter().map(fault).collect(),
        }
    }

    fn describe(&self, slot: usize, member: &Member) -> NodeOverview {
        let state = match member.state {
            _ if self.is_late(slot) => "silent",
            _ if member.drain.is_some() => "leaving",
            MemberState::Joining => "joining",
            _ => "serving",
        };
        let [sent_bytes_per_second, received_bytes_per_second] =
            if self.is_late(slot) { [0; 2] } else { member.throughput.per_second };
        NodeOverview {
            address: member.info.address.clone(),
            name: member.info.name.clone(),
            version: member.version.clone(),
            state: state.into(),
            capacity_bytes: member.capacity_bytes,
            used_bytes: self.catalog.used_bytes(slot),
            disk_bytes: self.catalog.disk_bytes(slot),
            sent_bytes_per_second,
            received_bytes_per_second,
        }
    }

    /// A slice of the keys, and the cursor for the next if there is one. The first cursor is zero.
    pub fn keys_from(&self, cursor: u32) -> (impl Iterator<Item = &[u8]>, Option<u32>) {
        let end = self.catalog.span().min(cursor.saturating_add(SLICE as u32));
        let keys = (cursor..end).filter_map(|index| Some(self.catalog.key_of(self.catalog.entry_at(index)?)));
        (keys, (end < self.catalog.span()).then_some(end))
    }

    /// Lists the matching keys among a slice of the entries.
    pub(super) fn list_keys(&self, ListKeys { prefix, pattern, cursor }: ListKeys) -> Result<KeyList> {
        let skipped = prefix.len();
        let selection =
            if pattern.is_empty() { Selection::all(prefix) } else { Selection::matching(prefix, &pattern)? };
        let end =
            self.catalog.span().min(cursor.saturating_add((4 * SLICE).div_ceil(selection.cost()) as u32));
        let mut list = KeyList {
            keys: Keys::default(),
            sizes: Vec::new(),
            next: if end < self.catalog.span() { end } else { 0 },
        };
        for (index, entry) in (cursor..end).filter_map(|index| Some((index, self.catalog.entry_at(index)?))) {
            let key = self.catalog.key_of(entry);
            if selection.has(key) && self.present_sources(index).next().is_some() {
                list.keys.push(&[], &key[skipped..]);
                list.sizes.push(entry.value.size);
            }
        }
        Ok(list)
    }

    /// Whether a version is that of an open claim on one of the tenant's keys.
    pub(crate) fn is_claimed_by(&self, version: Version, tenant: &Tenant) -> bool {
        self.claims.get(version).is_some_and(|claim| tenant.owns(self.catalog.keys.get(claim.key)))
    }

    /// A value's size and the addresses of its holders.
    pub fn whereabouts(&self, key: &[u8]) -> Option<(u64, Vec<String>)> {
        let entry = self.readable(self.catalog.key(key))?;
        let addresses = self.present_sources(entry).map(|slot| self.members[slot].info.address.clone());
        Some((self.catalog.entry(entry).value.size, addresses.collect()))
    }

    pub fn address_of(&self, node: NodeId) -> Result<String> {
        Ok(self.members[self.members.slot_of(node).ok_or_else(no_member)?].info.address.clone())
    }

    pub fn note_fault(&mut self, text: &str) {
        self.faults.note(text, self.now);
    }

    /// Clients name the nodes that have failed them when they claim.
    pub(super) fn note_avoided(&mut self, nodes: &[NodeId]) {
        for slot in nodes.iter().take(MOST_FAULTS / 4).filter_map(|node| self.members.slot_of(*node)) {
            let text = format!("a client gets no answer from node {}", self.members[slot].info.address);
            self.faults.note(&text, self.now);
        }
    }
}
