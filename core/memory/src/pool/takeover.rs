//! Starting a pool on a file, with the values that the last process left there.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvferry_wire::{self as wire, Result};

use super::{Allocation, Backing, CHUNK_BYTES, Pool, SKEW_BYTES, State, capacity_of, machine_spare_bytes};
use crate::allocator::usable;
use crate::pool_file::{Entry, PoolFile};
use crate::{Extent, Inherited, PoolIndex, footprint};

impl Pool {
    /// As [`new`](Self::new), in a file that outlasts the process. It waits up to `wait` for the last process to end.
    pub fn in_file(
        path: &Path,
        bytes: u64,
        wait: Duration,
        prepare: impl FnMut(wire::Range) + Send + 'static,
    ) -> Result<(Arc<Self>, Arc<PoolIndex>, Vec<Inherited>)> {
        let capacity_bytes = capacity_of(bytes)?;
        let file = PoolFile::open(path, capacity_bytes.saturating_add(SKEW_BYTES), wait)?;
        let (mapping, index, locked) = (file.mapping.clone(), file.index.clone(), file.locked_ranges()?);
        let pool = Self::start(mapping, capacity_bytes, Backing::File(file), prepare, machine_spare_bytes)?;
        let mut entries = index.recover();
        let taken =
            extents_in_order(&entries, SKEW_BYTES + capacity_bytes).filter(|_| index.stamp().is_some());
        if taken.is_none() {
            entries.clear();
        }
        pool.open_around(&taken.unwrap_or_default(), locked);
        let inherit = |Entry { record, size, extents, label }| Inherited {
            record,
            label,
            memory: Allocation::new(pool.clone(), &extents, size),
        };
        let inherited = entries.into_iter().map(inherit).collect();
        Ok((pool, index, inherited))
    }

    /// Gives the allocator what lies between the extents that are taken.
    fn open_around(&self, taken: &[Extent], locked: Vec<wire::Range>) {
        let mut state = self.state.lock();
        state.locked = locked;
        let last_end = taken.last().map_or(SKEW_BYTES, |last| last.offset + last.length);
        let end = if taken.is_empty() { SKEW_BYTES } else { last_end.next_multiple_of(CHUNK_BYTES) };
        let (end, mut at) = (end.min(SKEW_BYTES + state.capacity_bytes), SKEW_BYTES);
        for extent in taken.iter().chain([&Extent { offset: end, length: 0 }]) {
            if extent.offset > at {
                self.release(&mut state, Extent { offset: at, length: extent.offset - at });
            }
            at = extent.offset + extent.length;
        }
        state.opened_bytes = end - SKEW_BYTES;
        if !taken.is_empty() {
            self.inherited_bytes.store(end, Relaxed);
            self.set_commit_target(&mut state, end, 0);
        }
        // The committer watches the locks. Without it their bytes only stay unused.
        let _ = self.wake_committer.send(());
    }

    /// Frees an extent, but for the parts that a client of an earlier process may still write. Those linger.
    #[inline]
    pub(super) fn release(&self, state: &mut State, extent: Extent) {
        let (mut at, end) = (extent.offset, extent.offset + extent.length);
        for range in &state.locked {
            let (from, to) =
                (usable(range.address).max(at), footprint(range.address + range.length).min(end));
            if from < to {
                if at < from {
                    state.allocator.free(Extent { offset: at, length: from - at });
                }
                state.withheld.push(Extent { offset: from, length: to - from });
                self.lingering_bytes.fetch_add(to - from, Relaxed);
                at = to;
            }
        }
        if at < end {
            state.allocator.free(Extent { offset: at, length: end - at });
        }
    }

    /// Frees what is locked no longer. Returns whether anything still is.
    pub(super) fn release_unlocked(&self) -> bool {
        let Backing::File(file) = &self.backing else { return false };
        if self.state.lock().locked.is_empty() {
            return false;
        }
        let Ok(locked) = file.locked_ranges() else { return true };
        let mut state = self.state.lock();
        state.locked = locked;
        for extent in std::mem::take(&mut state.withheld) {
            self.lingering_bytes.fetch_sub(extent.length, Relaxed);
            self.release(&mut state, extent);
        }
        self.freed.notify(usize::MAX);
        !state.locked.is_empty()
    }
}

/// Returns `None` if the records contradict each other or the pool's size, as only damage can make them.
fn extents_in_order(entries: &[Entry], pool_end: u64) -> Option<Vec<Extent>> {
    let is_inside = |it: &Extent| {
        it.length > 0
            && usable(it.offset | it.length) == it.offset | it.length
            && it.offset >= SKEW_BYTES
            && it.offset.saturating_add(it.length) <= pool_end
    };
    let is_sound = |entry: &Entry| {
        (1..=pool_end).contains(&entry.size)
            && entry.extents.iter().all(is_inside)
            && entry.extents.iter().map(|it| it.length).sum::<u64>() == footprint(entry.size)
    };
    let mut all: Vec<_> = entries.iter().flat_map(|entry| entry.extents.iter().copied()).collect();
    all.sort_unstable_by_key(|extent| extent.offset);
    let are_apart = || all.windows(2).all(|pair| pair[0].offset + pair[0].length <= pair[1].offset);
    if !entries.iter().all(is_sound) || !are_apart() {
        tracing::warn!("the pool file's index does not fit the pool, so its values are dropped");
        return None;
    }
    Some(all)
}
