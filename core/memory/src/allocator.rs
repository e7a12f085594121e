//! Which bytes of a pool are free.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

/// A cache line, so that two values never share one.
const GRANULE_BYTES: u64 = 64;

/// How much of a pool a value takes. The master and the nodes must agree on this.
pub fn footprint(size: u64) -> u64 {
    size.next_multiple_of(GRANULE_BYTES)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
}

pub type Extents = SmallVec<[Extent; 1]>;

/// A value may be spread over several extents, so any free byte is usable and nothing is ever moved.
#[derive(Default)]
pub struct Allocator {
    /// The length of each gap by its offset. No two gaps touch.
    by_offset: BTreeMap<u64, u64>,
    by_length: BTreeSet<(u64, u64)>,
    /// What the last value left of its gap, and that value's footprint. It is still the best fit for another such,
    /// so it stays out of the trees until something else is asked.
    rest: Option<(Extent, u64)>,
    free_bytes: u64,
}

impl Allocator {
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    /// Takes the smallest gap that fits, or else the largest gaps first. Fails only for lack of bytes.
    pub fn allocate(&mut self, size: u64) -> Option<Extents> {
        let mut needed = footprint(size);
        self.free_bytes = self.free_bytes.checked_sub(needed)?;
        let mut extents = Extents::new();
        while needed > 0 {
            let Extent { offset, length: gap_length } = self.take_gap(needed);
            let length = needed.min(gap_length);
            if length < gap_length {
                self.rest = Some((Extent { offset: offset + length, length: gap_length - length }, length));
            }
            extents.push(Extent { offset, length });
            needed -= length;
        }
        Some(extents)
    }

    /// Gives back an extent, or adds new memory.
    pub fn free(&mut self, Extent { mut offset, mut length }: Extent) {
        assert!(length > 0 && (offset | length).is_multiple_of(GRANULE_BYTES));
        self.list_rest();
        self.free_bytes += length;
        if let Some((&before, &before_length)) = self.by_offset.range(..offset + length).next_back() {
            assert!(before + before_length <= offset, "an extent was freed twice");
            if before + before_length == offset {
                self.remove_gap(before, before_length);
                (offset, length) = (before, length + before_length);
            }
        }
        if let Some(&after_length) = self.by_offset.get(&(offset + length)) {
            self.remove_gap(offset + length, after_length);
            length += after_length;
        }
        self.insert_gap(offset, length);
    }

    fn take_gap(&mut self, needed: u64) -> Extent {
        if let Some((rest, _)) = self.rest.take_if(|(rest, last)| *last == needed && rest.length >= needed) {
            return rest;
        }
        self.list_rest();
        let gap = self.by_length.range((needed, 0)..).next().or(self.by_length.last());
        let (length, offset) = *gap.expect("the gaps add up to the free bytes");
        self.remove_gap(offset, length);
        Extent { offset, length }
    }

    fn list_rest(&mut self) {
        if let Some((Extent { offset, length }, _)) = self.rest.take() {
            self.insert_gap(offset, length);
        }
    }

    fn insert_gap(&mut self, offset: u64, length: u64) {
        self.by_offset.insert(offset, length);
        self.by_length.insert((length, offset));
    }

    fn remove_gap(&mut self, offset: u64, length: u64) {
        self.by_offset.remove(&offset);
        self.by_length.remove(&(length, offset));
    }
}

/// The most of `bytes` that values can use.
pub(crate) fn usable(bytes: u64) -> u64 {
    bytes - bytes % GRANULE_BYTES
}
