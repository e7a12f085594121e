//! How far a pool may grow: to what was lent, as long as the machine has that much to spare.

use std::sync::atomic::Ordering::Relaxed;

use kvferry_shard::warn_throttled;

use super::{Backing, CHUNK_BYTES, Pool, SKEW_BYTES, State};
use crate::{ByteSize, Extent};

impl Pool {
    /// Gives the allocator at least `bytes` more. If the machine cannot spare them, the capacity falls instead.
    pub(super) fn grow(&self, state: &mut State, bytes: u64) {
        if state.opened_bytes == state.capacity_bytes {
            return;
        }
        let start = SKEW_BYTES + state.opened_bytes;
        let mut end = (start + bytes).next_multiple_of(CHUNK_BYTES).min(SKEW_BYTES + state.capacity_bytes);
        let affordable = self.affordable_end();
        if affordable < end {
            end = start.max(affordable);
            if state.capacity_bytes == self.lent_bytes {
                let (has, asked) = (ByteSize(end), ByteSize(self.lent_bytes));
                warn_throttled!(
                    "this node lends {has} instead of {asked}: its machine or cgroup has no more memory to \
                     spare; it will take the rest when there is room"
                );
                // The committer watches for that. Without it the capacity only stays lower.
                let _ = self.wake_committer.send(());
            }
            state.capacity_bytes = end - SKEW_BYTES;
        }
        if end > start {
            self.release(state, Extent { offset: start, length: end - start });
            state.opened_bytes = end - SKEW_BYTES;
        }
    }

    /// Raises a capacity that has fallen, as far as the machine can spare now. Returns whether it is still low.
    pub(super) fn regain_capacity(&self) -> bool {
        if self.capacity_bytes() == self.lent_bytes {
            return false;
        }
        let affordable = self.affordable_end().saturating_sub(SKEW_BYTES).min(self.lent_bytes);
        let mut state = self.state.lock();
        if affordable > state.capacity_bytes {
            state.capacity_bytes = affordable;
            drop(state);
            if affordable == self.lent_bytes {
                tracing::info!("this node lends all of its {} again", ByteSize(affordable));
            }
            self.freed.notify(usize::MAX);
        }
        affordable < self.lent_bytes
    }

    /// The offset up to which the pool's memory could be committed now.
    fn affordable_end(&self) -> u64 {
        let spare = match &self.backing {
            Backing::File(file) => file.spare_bytes(self.spare_bytes),
            _ => (self.spare_bytes)(),
        };
        let end =
            self.committed_bytes.load(Relaxed).max(self.inherited_bytes.load(Relaxed)).saturating_add(spare);
        if end >= SKEW_BYTES + self.lent_bytes { end } else { end - end % CHUNK_BYTES }
    }
}
