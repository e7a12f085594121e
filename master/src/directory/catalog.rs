//! The committed values: their keys, and the nodes that hold them.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use hashbrown::HashTable;
use kvferry_memory::footprint;
use kvferry_wire::Value;
use slab::Slab;

use super::Millis;
use super::groups::Groups;
use super::queues::{Copy, Lane, NONE, Queues};

/// A table that grows rehashes only its own share: 2,500 of ten million keys.
const TABLES: usize = 4096;

/// The `pinned_until` of a hard pin.
pub(super) const FOREVER: Millis = Millis::MAX;

/// A key with its hash.
#[derive(Clone, Copy)]
pub(super) struct Key<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) hash: u64,
}

pub(super) struct Entry {
    pub(super) key: Box<[u8]>,
    pub(super) hash: u64,
    pub(super) value: Value,
    /// A count of uses, not a time, so that no two entries tie.
    last_use: u64,
    leased_until: Millis,
    pinned_until: Millis,
    first_copy: u32,
}

impl Entry {
    pub(super) fn is_leased(&self, now: Millis) -> bool {
        now < self.leased_until
    }

    pub(super) fn is_plain(&self, now: Millis) -> bool {
        matches!(self.lane(now), Lane::Plain)
    }

    fn lane(&self, now: Millis) -> Lane {
        match (now < self.pinned_until, self.is_leased(now)) {
            _ if self.pinned_until == FOREVER => Lane::HardPinned,
            (false, false) => Lane::Plain,
            (false, true) => Lane::Leased,
            (true, false) => Lane::SoftPinned,
            (true, true) => Lane::SoftPinnedLeased,
        }
    }

    /// Lower goes first.
    fn rank(&self, now: Millis) -> Rank {
        (now < self.pinned_until, self.last_use)
    }
}

pub(super) type Rank = (bool, u64);

pub(super) struct Catalog {
    hasher: FixedState,
    tables: Box<[HashTable<u32>]>,
    entries: Slab<Entry>,
    copies: Slab<Copy>,
    /// By the member's slot.
    queues: Vec<Queues>,
    uses: u64,
    pub(super) groups: Groups,
}

impl Catalog {
    pub(super) fn new(seed: u64) -> Self {
        let tables = (0..TABLES).map(|_| HashTable::new()).collect();
        let (entries, copies, queues, groups) = Default::default();
        Self { hasher: FixedState::with_seed(seed), tables, entries, copies, queues, uses: 0, groups }
    }

    pub(super) fn key<'a>(&self, bytes: &'a [u8]) -> Key<'a> {
        Key { bytes, hash: self.hasher.hash_one(bytes) }
    }

    pub(super) fn find(&self, key: Key<'_>) -> Option<u32> {
        self.tables[table_of(key.hash)].find(key.hash, |index| *self.entry(*index).key == *key.bytes).copied()
    }

    pub(super) fn entry(&self, index: u32) -> &Entry {
        &self.entries[index as usize]
    }

    /// For sweeps. Every entry has an index below [`span`](Self::span), and keeps it.
    pub(super) fn entry_at(&self, index: u32) -> Option<&Entry> {
        self.entries.get(index as usize)
    }

    pub(super) fn span(&self) -> u32 {
        self.entries.capacity() as u32
    }

    /// The slots of the members that hold an entry.
    pub(super) fn holders(&self, entry: u32) -> impl Iterator<Item = usize> {
        self.copies_of(entry).map(|copy| self.copies[copy as usize].node as usize)
    }

    pub(super) fn used_bytes(&self, node: usize) -> u64 {
        self.queues.get(node).map_or(0, |queues| queues.used_bytes)
    }

    /// The key must be absent. Give the entry a copy next.
    pub(super) fn insert(&mut self, key: Box<[u8]>, hash: u64, value: Value, pinned_until: Millis) -> u32 {
        self.uses += 1;
        let entry =
            Entry { key, hash, value, last_use: self.uses, leased_until: 0, pinned_until, first_copy: NONE };
        let index = self.entries.insert(entry) as u32;
        self.tables[table_of(hash)].insert_unique(hash, index, |index| self.entries[*index as usize].hash);
        index
    }

    pub(super) fn add_copy(&mut self, index: u32, node: usize, now: Millis) {
        if self.queues.len() <= node {
            self.queues.resize_with(node + 1, Queues::default);
        }
        let entry = &mut self.entries[index as usize];
        entry.first_copy = self.copies.insert(Copy::new(index, entry.first_copy, node as u32)) as u32;
        self.queues[node].push(&mut self.copies, entry.first_copy, entry.lane(now));
        self.queues[node].used_bytes += footprint(entry.value.size);
    }

    /// Makes an entry and its group the most recently used, and leases them if `until` is given.
    pub(super) fn touch(&mut self, index: u32, now: Millis, until: Option<Millis>) {
        // With this very lease it got its group's too. So a batch that names all members visits each twice.
        if until != Some(self.entry(index).leased_until) {
            self.groups.mates(index).into_iter().for_each(|mate| self.touch_one(mate, now, until));
        }
        self.touch_one(index, now, until);
    }

    fn touch_one(&mut self, index: u32, now: Millis, until: Option<Millis>) {
        let entry = &mut self.entries[index as usize];
        match until {
            Some(until) => entry.leased_until = until,
            // Moving it would break its lane's order of expiry, and it is recent enough.
            None if entry.is_leased(now) => return,
            None => {}
        }
        self.uses += 1;
        entry.last_use = self.uses;
        let mut copy = entry.first_copy;
        while copy != NONE {
            let queues = &mut self.queues[self.copies[copy as usize].node as usize];
            queues.unlink(&mut self.copies, copy);
            queues.push(&mut self.copies, copy, entry.lane(now));
            copy = self.copies[copy as usize].sibling;
        }
    }

    pub(super) fn remove(&mut self, index: u32) {
        while self.entry(index).first_copy != NONE {
            self.remove_copy(self.entry(index).first_copy);
        }
        self.groups.leave(index);
        let hash = self.entries.remove(index as usize).hash;
        self.tables[table_of(hash)].find_entry(hash, |other| *other == index).expect("it is listed").remove();
    }

    /// Forgets one of a departed node's copies, and its entry if that was the last. False if none is left.
    pub(super) fn forget_a_copy_on(&mut self, node: usize) -> bool {
        let Some(copy) = self.queues.get(node).and_then(Queues::any) else { return false };
        let entry = self.copies[copy as usize].entry;
        self.remove_copy(copy);
        if self.entry(entry).first_copy == NONE {
            self.remove(entry);
        }
        true
    }

    /// The entries that may be evicted from a node, in order, each with its rank.
    pub(super) fn victims(&self, node: usize, now: Millis) -> impl Iterator<Item = (u32, Rank)> {
        let mut heads = self.queues.get(node).map_or([NONE; 4], Queues::evictable_heads);
        std::iter::from_fn(move || {
            let entry_of = |head: u32| self.entry(self.copies[head as usize].entry);
            let candidates =
                heads.iter_mut().filter(|head| **head != NONE && !entry_of(**head).is_leased(now));
            let head = candidates.min_by_key(|head| entry_of(**head).rank(now))?;
            let copy = &self.copies[*head as usize];
            *head = copy.newer();
            Some((copy.entry, self.entry(copy.entry).rank(now)))
        })
    }

    fn copies_of(&self, entry: u32) -> impl Iterator<Item = u32> {
        let present = |copy: u32| (copy != NONE).then_some(copy);
        let first = present(self.entry(entry).first_copy);
        std::iter::successors(first, move |copy| present(self.copies[*copy as usize].sibling))
    }

    fn remove_copy(&mut self, index: u32) {
        let Copy { entry, sibling, node, .. } = self.copies[index as usize];
        let before = self.copies_of(entry).find(|copy| self.copies[*copy as usize].sibling == index);
        match before {
            Some(before) => self.copies[before as usize].sibling = sibling,
            None => self.entries[entry as usize].first_copy = sibling,
        }
        let queues = &mut self.queues[node as usize];
        queues.unlink(&mut self.copies, index);
        queues.used_bytes -= footprint(self.entries[entry as usize].value.size);
        self.copies.remove(index as usize);
    }
}

/// The tables themselves use the lowest and the highest bits.
fn table_of(hash: u64) -> usize {
    (hash >> 32) as usize % TABLES
}
