//! Committing a whole pool at its start, on several threads. NICs deliver bytes far faster than pages are cleared.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use kvferry_wire as wire;
use kvferry_wire::limits::MIB;

use super::{CHUNK_BYTES, Pool, SKEW_BYTES};
use crate::{Mapping, NumaNode, interleaved_node};

/// The pool doubles with each step, within these sizes. Early puts then wait little, and a large pool has few regions.
const LEAST_STEP_BYTES: u64 = 64 * MIB;
const MOST_STEP_BYTES: u64 = 1024 * MIB;
const MOST_THREADS_PER_NODE: usize = 8;

impl Pool {
    /// Has all of the pool committed and prepared in the background, instead of as it is used. Its pages are
    /// [interleaved](interleaved_node) over the `nodes`, if there are any.
    pub fn prefault(&self, nodes: Vec<NumaNode>) {
        self.prefault_nodes.get_or_init(|| nodes);
        // A pool without a committer has nothing to commit, or takes its page faults as it is written.
        let _ = self.wake_committer.send(());
    }

    /// Commits the next part of the pool while it prepares the last one. Returns whether there was a next.
    pub(super) fn prefault_step(
        &self,
        mapping: &Mapping,
        nodes: &[NumaNode],
        prepare: impl FnOnce(wire::Range),
    ) -> bool {
        let start = self.committed_bytes.load(SeqCst);
        let end = self.open_next_part(start);
        commit(mapping, start..end, nodes, || self.prepare_up_to(start, mapping, prepare));
        self.note_committed(end);
        end > start
    }

    /// Opens the next part of the pool as far as the machine can spare it, and returns where that part ends.
    fn open_next_part(&self, start: u64) -> u64 {
        let wanted = prefault_part_end(start);
        let mut state = self.state.lock();
        if let Some(missing @ 1..) = wanted.checked_sub(SKEW_BYTES + state.opened_bytes) {
            self.grow(&mut state, missing);
        }
        if state.opened_bytes == 0 { start } else { wanted.min(SKEW_BYTES + state.opened_bytes).max(start) }
    }
}

/// Returns where the part of a prefaulted pool ends that starts at this offset.
pub fn prefault_part_end(start: u64) -> u64 {
    (start + start.clamp(LEAST_STEP_BYTES, MOST_STEP_BYTES)).next_multiple_of(CHUNK_BYTES)
}

/// Commits each chunk on a thread of its node, and runs `meanwhile` on this one.
fn commit(mapping: &Mapping, bytes: Range<u64>, nodes: &[NumaNode], meanwhile: impl FnOnce()) {
    if bytes.is_empty() {
        return meanwhile();
    }
    let anywhere = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for place in 0..nodes.len().max(1) {
            let node = nodes.get(place);
            let threads = node.map_or(anywhere, NumaNode::core_count).min(MOST_THREADS_PER_NODE);
            for thread in 0..threads {
                let share = chunks_of(bytes.clone(), place, nodes.len().max(1)).skip(thread).step_by(threads);
                let here = share.clone();
                let work = move || {
                    node.inspect(|node| node.enter());
                    share.for_each(|chunk| mapping.commit(chunk));
                };
                if std::thread::Builder::new().spawn_scoped(scope, work).is_err() {
                    here.for_each(|chunk| mapping.commit(chunk));
                }
            }
        }
        meanwhile();
    });
}

fn chunks_of(bytes: Range<u64>, place: usize, nodes: usize) -> impl Iterator<Item = Range<u64>> + Clone {
    let starts =
        (bytes.start / CHUNK_BYTES..bytes.end.div_ceil(CHUNK_BYTES)).map(|chunk| chunk * CHUNK_BYTES);
    starts
        .filter(move |start| interleaved_node(*start, nodes) == place)
        .map(move |start| start..bytes.end.min(start + CHUNK_BYTES))
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, OnceLock, mpsc};

    use kvferry_shard::block_on;

    use super::*;

    #[test]
    fn each_chunk_belongs_to_one_node() {
        let mebibytes = |place| {
            Vec::from_iter(chunks_of(2 * MIB..11 * MIB, place, 2).map(|it| (it.start / MIB, it.end / MIB)))
        };
        assert_eq!([mebibytes(0), mebibytes(1)], [vec![(4, 6), (8, 10)], vec![(2, 4), (6, 8), (10, 11)]]);
    }

    #[test]
    fn the_whole_pool_is_prepared_in_order_with_no_allocation() {
        let (report, prepared) = mpsc::channel();
        let pool = Pool::within(150 * MIB, true, move |range| _ = report.send(range), || u64::MAX).unwrap();
        pool.prefault(Vec::new());
        block_on(pool.advanced_to(&pool.prepared_bytes, 150 * MIB + SKEW_BYTES)).unwrap();
        let parts = Vec::from_iter(prepared.try_iter());
        assert_eq!(
            Vec::from_iter(parts.iter().map(|it| it.length)),
            [64 * MIB, 64 * MIB, 22 * MIB + SKEW_BYTES]
        );
        assert!(parts.windows(2).all(|pair| pair[0].address + pair[0].length == pair[1].address));
        assert!(pool.allocate(150 * MIB).is_some());
    }

    #[test]
    fn it_takes_no_more_than_the_machine_can_spare() {
        static POOL: OnceLock<Arc<Pool>> = OnceLock::new();
        let spare = || 9 * MIB - POOL.get().map_or(0, |pool| pool.committed_bytes());
        let pool = POOL.get_or_init(|| Pool::within(1024 * MIB, false, |_| {}, spare).unwrap());
        pool.prefault(Vec::new());
        block_on(pool.advanced_to(&pool.prepared_bytes, 8 * MIB)).unwrap();
        assert_eq!((pool.committed_bytes(), pool.capacity_bytes()), (8 * MIB, 8 * MIB - SKEW_BYTES));
    }
}
