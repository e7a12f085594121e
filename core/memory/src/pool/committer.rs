//! The thread that takes a pool's page faults off the shards, ahead of the memory's use.
//!
//! While the pool is smaller than what was lent, it also looks whether the machine has room again. And it frees what
//! the clients of a pool file's last process have stopped writing.

use std::sync::Weak;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use kvferry_wire as wire;
use kvferry_wire::limits::MIB;

use super::{CHUNK_BYTES, Pool, SKEW_BYTES, State};
use crate::Mapping;

/// The most that is prepared for devices in one go.
const PREPARE_BYTES: u64 = 64 * MIB;
/// On Linux it applies to one thread.
const NICENESS: i32 = 10;
const HEADROOM_CHECK: Duration = Duration::from_millis(500);

impl Pool {
    /// Tells the committer how far to go, after an allocation that ends at `end`. It stops working ahead while
    /// allocations reuse freed memory.
    pub(super) fn set_commit_target(&self, state: &mut State, end: u64, ahead: u64) {
        state.high_water_mark = state.high_water_mark.max(end);
        let (committed, opened) = (self.committed_bytes.load(Relaxed), SKEW_BYTES + state.opened_bytes);
        let is_near = end + ahead + CHUNK_BYTES > committed;
        let due =
            if is_near { opened } else { state.high_water_mark.next_multiple_of(CHUNK_BYTES).min(opened) };
        if due > std::mem::replace(&mut state.commit_target, due).max(committed) {
            // Without the committer, the first write takes the page faults itself.
            let _ = self.wake_committer.send(());
        }
    }

    /// Commits a chunk towards the target, and returns whether more are due.
    fn commit_step(&self, mapping: &Mapping, prepare: impl FnOnce(wire::Range)) -> bool {
        let (start, due) = (self.committed_bytes.load(SeqCst), self.state.lock().commit_target);
        let end = due.clamp(start, (start + 1).next_multiple_of(CHUNK_BYTES));
        if end > start {
            mapping.commit(start..end);
            self.note_committed(end);
        }
        if end >= due || end - self.prepared_bytes.load(SeqCst) >= PREPARE_BYTES {
            self.prepare_up_to(end, mapping, prepare);
        }
        end < due
    }

    pub(super) fn note_committed(&self, end: u64) {
        self.committed_bytes.store(end, SeqCst);
        self.advanced.notify(usize::MAX);
    }

    pub(super) fn prepare_up_to(&self, end: u64, mapping: &Mapping, prepare: impl FnOnce(wire::Range)) {
        let prepared = self.prepared_bytes.load(SeqCst);
        if end > prepared {
            prepare(wire::Range { address: mapping.address() + prepared, length: end - prepared });
            self.prepared_bytes.store(end, SeqCst);
            self.advanced.notify(usize::MAX);
        }
    }
}

pub(super) fn run(
    (pool, mapping): &(Weak<Pool>, Weak<Mapping>),
    wakeups: mpsc::Receiver<()>,
    mut prepare: impl FnMut(wire::Range),
) {
    // Most of this is ahead of need. Failing to step back only costs the transfers some time.
    let _ = rustix::process::nice(NICENESS);
    let mut timeout = Duration::MAX;
    while wakeups.recv_timeout(timeout) != Err(RecvTimeoutError::Disconnected) {
        while let Some((pool, mapping)) = pool.upgrade().zip(mapping.upgrade()) {
            let has_more = match pool.prefault_nodes.get() {
                Some(nodes) => pool.prefault_step(&mapping, nodes, &mut prepare),
                None => pool.commit_step(&mapping, &mut prepare),
            };
            if !has_more {
                break;
            }
        }
        let is_short = pool.upgrade().is_some_and(|pool| pool.regain_capacity() | pool.release_unlocked());
        timeout = if is_short { HEADROOM_CHECK } else { Duration::MAX };
    }
}
