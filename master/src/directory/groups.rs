//! Entries that are leased and evicted together. It is a hint, which the next master does not learn.

use std::collections::BTreeMap;

use smallvec::SmallVec;

/// Bounds the work that one key of a request causes. Engines group one block's keys across their ranks.
const MOST_MEMBERS: usize = 1024;

/// A group is known by the hash of its name. An entry outside of any group costs nothing here.
#[derive(Default)]
pub(super) struct Groups {
    of: BTreeMap<u32, u64>,
    members: BTreeMap<u64, SmallVec<[u32; 4]>>,
}

impl Groups {
    /// An entry that finds its group full stays by itself.
    pub(super) fn join(&mut self, entry: u32, group: u64) {
        let members = self.members.entry(group).or_default();
        if members.len() < MOST_MEMBERS {
            members.push(entry);
            self.of.insert(entry, group);
        }
    }

    pub(super) fn leave(&mut self, entry: u32) {
        let Some(group) = self.of.remove(&entry) else { return };
        let members = self.members.get_mut(&group).expect("it has this member");
        members.retain(|member| *member != entry);
        if members.is_empty() {
            self.members.remove(&group);
        }
    }

    /// The other members of an entry's group.
    pub(super) fn mates(&self, entry: u32) -> SmallVec<[u32; 4]> {
        let members = self.of.get(&entry).into_iter().flat_map(|group| &self.members[group]);
        members.copied().filter(|member| *member != entry).collect()
    }
}
