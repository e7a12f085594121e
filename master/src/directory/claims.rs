//! The puts under way.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use kvferry_wire::{NodeId, Pin, Version};
use smallvec::SmallVec;

use super::Millis;
use super::catalog::Key;
use crate::storage::{Index, KeyStore, NONE, Pool, StoredKey};

/// Sequences are listed in runs, since a batch opens and closes neighbours.
const RUN: u64 = 64;

/// The right to write one version to some nodes. Its room on them is set aside.
pub(super) struct OpenClaim {
    pub(super) key: StoredKey,
    pub(super) hash: u64,
    pub(super) size: u64,
    pub(super) pin: Pin,
    /// The hash of its group's name.
    pub(super) group: Option<u64>,
    pub(super) replaces: bool,
    pub(super) replicas: u8,
    /// By id, since a slot may have a new member by the time of the commit.
    pub(super) nodes: SmallVec<[NodeId; 2]>,
    pub(super) made: Millis,
    pub(super) expires: Millis,
}

impl OpenClaim {
    pub(super) fn tag(&self) -> u32 {
        self.hash as u32
    }
}

struct Run {
    /// A bit for each sequence that is open.
    open: u64,
    claims: [u32; RUN as usize],
}

pub(super) struct Claims {
    next: Version,
    /// Each with its sequence.
    claims: Pool<(u64, OpenClaim)>,
    runs: BTreeMap<u64, Box<Run>>,
    /// A key has several claims when writers race.
    by_key: Index,
}

impl Claims {
    pub(super) fn new(epoch: u64) -> Self {
        let (claims, runs, by_key) = Default::default();
        Self { next: Version { epoch, sequence: 1 }, claims, runs, by_key }
    }

    /// The version that the next claim will get.
    pub(super) fn next(&self) -> Version {
        self.next
    }

    /// Every claim below this sequence has ended.
    pub(super) fn floor(&self) -> u64 {
        let first = self.runs.first_key_value();
        first.map_or(self.next.sequence, |(number, run)| number * RUN + u64::from(run.open.trailing_zeros()))
    }

    pub(super) fn open(&mut self, claim: OpenClaim) -> Version {
        let (version, tag) = (self.next, claim.tag());
        self.next.sequence += 1;
        let index = self.claims.insert((version.sequence, claim));
        self.by_key.insert(tag, index);
        let empty = || Box::new(Run { open: 0, claims: [NONE; RUN as usize] });
        let (run, place) =
            (self.runs.entry(version.sequence / RUN).or_insert_with(empty), version.sequence % RUN);
        run.open |= 1 << place;
        run.claims[place as usize] = index;
        version
    }

    pub(super) fn get(&self, version: Version) -> Option<&OpenClaim> {
        let run = self.runs.get(&(version.sequence / RUN)).filter(|_| version.epoch == self.next.epoch)?;
        self.claims.get(run.claims[(version.sequence % RUN) as usize]).map(|(_, claim)| claim)
    }

    /// Its key stays in the store.
    pub(super) fn close(&mut self, version: Version) -> Option<OpenClaim> {
        let Entry::Occupied(mut listed) = self.runs.entry(version.sequence / RUN) else { return None };
        let (run, place) = (listed.get_mut(), version.sequence % RUN);
        if version.epoch != self.next.epoch || run.open >> place & 1 == 0 {
            return None;
        }
        run.open ^= 1 << place;
        let index = std::mem::replace(&mut run.claims[place as usize], NONE);
        if run.open == 0 {
            listed.remove();
        }
        let (_, claim) = self.claims.remove(index);
        self.by_key.remove(claim.tag(), index);
        Some(claim)
    }

    pub(super) fn of(&self, key: Key<'_>, keys: &KeyStore) -> impl Iterator<Item = (Version, &OpenClaim)> {
        let same_tag = self.by_key.with_tag(key.tag()).map(|index| self.claim(index));
        same_tag.filter(move |(_, claim)| keys.get(claim.key) == key.bytes)
    }

    /// The sequences of all that are open now, for [`pick`](Self::pick).
    pub(super) fn sequences(&self) -> Range<u64> {
        self.floor()..self.next.sequence
    }

    /// Takes up to `count` claims off the front of `sequences`, and gives the wanted ones.
    pub(super) fn pick(
        &self,
        sequences: &mut Range<u64>,
        count: usize,
        wanted: impl Fn(&OpenClaim) -> bool,
    ) -> Vec<Version> {
        let listed = self.runs.range(sequences.start / RUN..).flat_map(|(_, run)| &run.claims);
        let open = listed.filter(|index| **index != NONE).map(|index| self.claim(*index));
        let Range { start, end } = *sequences;
        let mut claims = open
            .skip_while(|(version, _)| version.sequence < start)
            .take_while(|(version, _)| version.sequence < end);
        let picked = claims.by_ref().take(count).filter(|(_, claim)| wanted(claim));
        let picked = picked.map(|(version, _)| version).collect();
        sequences.start = claims.next().map_or(end, |(version, _)| version.sequence);
        picked
    }

    fn claim(&self, index: u32) -> (Version, &OpenClaim) {
        let (sequence, claim) = &self.claims[index];
        (Version { sequence: *sequence, ..self.next }, claim)
    }
}
