//! The puts under way.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use kvferry_wire::{NodeId, Pin, Version};
use smallvec::SmallVec;

use super::Millis;
use super::catalog::Key;

/// The right to write one version to some nodes. Its room on them is set aside.
pub(super) struct OpenClaim {
    pub(super) key: Box<[u8]>,
    pub(super) hash: u64,
    pub(super) size: u64,
    pub(super) pin: Pin,
    /// The hash of its group's name.
    pub(super) group: Option<u64>,
    pub(super) replaces: bool,
    /// By id, since a slot may have a new member by the time of the commit.
    pub(super) nodes: SmallVec<[NodeId; 2]>,
    pub(super) made: Millis,
    pub(super) expires: Millis,
}

impl OpenClaim {
    pub(super) fn key(&self) -> Key<'_> {
        Key { bytes: &self.key, hash: self.hash }
    }
}

pub(super) struct Claims {
    next: Version,
    by_sequence: BTreeMap<u64, OpenClaim>,
    /// The key's hash and the claim's sequence. A key has several claims when writers race.
    by_key: BTreeSet<(u64, u64)>,
}

impl Claims {
    pub(super) fn new(epoch: u64) -> Self {
        Self { next: Version { epoch, sequence: 1 }, by_sequence: BTreeMap::new(), by_key: BTreeSet::new() }
    }

    /// The version that the next claim will get.
    pub(super) fn next(&self) -> Version {
        self.next
    }

    /// Every claim below this sequence has ended.
    pub(super) fn floor(&self) -> u64 {
        self.by_sequence.first_key_value().map_or(self.next.sequence, |(sequence, _)| *sequence)
    }

    pub(super) fn open(&mut self, claim: OpenClaim) -> Version {
        let version = self.next;
        self.next.sequence += 1;
        self.by_key.insert((claim.hash, version.sequence));
        self.by_sequence.insert(version.sequence, claim);
        version
    }

    pub(super) fn close(&mut self, version: Version) -> Option<OpenClaim> {
        let claim =
            (version.epoch == self.next.epoch).then(|| self.by_sequence.remove(&version.sequence))??;
        self.by_key.remove(&(claim.hash, version.sequence));
        Some(claim)
    }

    pub(super) fn of(&self, key: Key<'_>) -> impl Iterator<Item = (Version, &OpenClaim)> {
        let same_hash = self.by_key.range((key.hash, 0)..=(key.hash, u64::MAX));
        let claims =
            same_hash.map(|&(_, sequence)| (Version { sequence, ..self.next }, &self.by_sequence[&sequence]));
        claims.filter(move |(_, claim)| *claim.key == *key.bytes)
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
        let mut claims = self.by_sequence.range(sequences.clone());
        let picked = claims.by_ref().take(count).filter(|(_, claim)| wanted(claim));
        let picked = picked.map(|(&sequence, _)| Version { sequence, ..self.next }).collect();
        sequences.start = claims.next().map_or(sequences.end, |(sequence, _)| *sequence);
        picked
    }
}
