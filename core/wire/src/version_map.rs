//! An ordered map by version.
//!
//! A batch's versions are neighbours, so they are kept in runs. The tree of those is small enough to stay in the
//! caches, and unlike a hash table it never stops to hash everything anew.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};

use slab::Slab;

use crate::Version;

const RUN: u64 = u64::BITS as u64;

pub struct VersionMap<T> {
    /// None is empty. The slab keeps its largest size, which is under a byte for each item of a full run.
    runs: Slab<Run<T>>,
    by_first: BTreeMap<Version, usize>,
    /// The last answer of that tree, which holds for most of a batch.
    recent: Cell<(Version, Option<usize>)>,
}

struct Run<T> {
    /// A bit for each version that has an item.
    present: u64,
    /// They mostly leave in the order that they came.
    items: VecDeque<T>,
}

impl<T> Run<T> {
    /// Where the item of that bit is, or else where it would be.
    fn find(&self, bit: u64) -> Result<usize, usize> {
        let index = (self.present & (bit - 1)).count_ones() as usize;
        if self.present & bit != 0 { Ok(index) } else { Err(index) }
    }
}

/// Its run, and its bit there.
fn place(version: Version) -> (Version, u64) {
    (Version { sequence: version.sequence / RUN * RUN, ..version }, 1 << (version.sequence % RUN))
}

impl<T> Default for VersionMap<T> {
    fn default() -> Self {
        Self { runs: Slab::new(), by_first: BTreeMap::new(), recent: Cell::default() }
    }
}

impl<T> VersionMap<T> {
    pub fn get(&self, version: Version) -> Option<&T> {
        let (first, bit) = place(version);
        let run = &self.runs[self.run_from(first)?];
        run.items.get(run.find(bit).ok()?)
    }

    pub fn get_mut(&mut self, version: Version) -> Option<&mut T> {
        let (first, bit) = place(version);
        let number = self.run_from(first)?;
        let run = &mut self.runs[number];
        run.find(bit).ok().map(|index| &mut run.items[index])
    }

    pub fn insert(&mut self, version: Version, item: T) {
        let (first, bit) = place(version);
        let number = self.run_from(first).unwrap_or_else(|| {
            let number = self.runs.insert(Run { present: 0, items: VecDeque::new() });
            self.by_first.insert(first, number);
            self.recent.set((first, Some(number)));
            number
        });
        let run = &mut self.runs[number];
        match run.find(bit) {
            Ok(index) => run.items[index] = item,
            Err(index) => run.items.insert(index, item),
        }
        run.present |= bit;
    }

    pub fn remove(&mut self, version: Version) -> Option<T> {
        let (first, bit) = place(version);
        let number = self.run_from(first)?;
        let run = &mut self.runs[number];
        let item = run.items.remove(run.find(bit).ok()?);
        run.present ^= bit;
        if run.present == 0 {
            self.runs.remove(number);
            self.by_first.remove(&first);
            self.recent.set((first, None));
        }
        item
    }

    #[inline]
    fn run_from(&self, first: Version) -> Option<usize> {
        if self.recent.get().0 != first {
            self.recent.set((first, self.by_first.get(&first).copied()));
        }
        self.recent.get().1
    }

    /// The least version.
    pub fn first(&self) -> Option<Version> {
        let (first, number) = self.by_first.first_key_value()?;
        let offset = self.runs[*number].present.trailing_zeros();
        Some(Version { sequence: first.sequence + u64::from(offset), ..*first })
    }

    /// Removes the least version, if there is one and it is `wanted`.
    pub fn remove_first_if(&mut self, wanted: impl FnOnce(&Version) -> bool) -> bool {
        self.first().filter(wanted).and_then(|version| self.remove(version)).is_some()
    }

    /// In order, from the first above `last`.
    pub fn after(&self, last: Option<Version>) -> impl Iterator<Item = (Version, &T)> {
        let runs = self.by_first.range(place(last.unwrap_or_default()).0..);
        let all = runs.flat_map(|(first, number)| {
            let run = &self.runs[*number];
            let offsets = (0..RUN).filter(|offset| run.present >> offset & 1 == 1);
            offsets.map(|offset| Version { sequence: first.sequence + offset, ..*first }).zip(&run.items)
        });
        all.skip_while(move |(version, _)| Some(*version) <= last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_tree() {
        let (mut map, mut tree, mut random) =
            (VersionMap::default(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        for step in 0..20_000 {
            let sequence = random.u64(..200).wrapping_sub(70);
            let version = Version { epoch: random.u64(..2), sequence };
            // It fills and empties by turns.
            match random.u8(..4) + if step / 2000 % 2 == 0 { 0 } else { 3 } {
                0..3 => {
                    map.insert(version, step);
                    tree.insert(version, step);
                }
                3..6 => assert_eq!(map.remove(version), tree.remove(&version)),
                _ => {
                    let first = tree.first_entry().filter(|first| *first.key() < version);
                    assert_eq!(
                        map.remove_first_if(|first| *first < version),
                        first.map(|it| it.remove()).is_some()
                    );
                }
            }
            assert_eq!(map.first().as_ref(), tree.keys().next());
            assert_eq!(map.get(version), tree.get(&version));
            assert_eq!(map.get_mut(version), tree.get_mut(&version));
            let last = (step % 8 > 0).then_some(version);
            let later = tree.iter().map(|(version, item)| (*version, item)).filter(|it| Some(it.0) > last);
            assert!(map.after(last).eq(later));
            assert!(map.runs.iter().all(|(_, run)| !run.items.is_empty()));
        }
    }
}
