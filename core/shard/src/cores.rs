//! Pins shards to cores, and spreads them over the NUMA nodes, since each node has its own memory and NICs.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

thread_local!(static BEFORE_PINNING: Cell<Option<CpuSet>> = const { Cell::new(None) });

/// Returns the core's NUMA node.
pub(crate) fn pin(shard: usize) -> std::io::Result<Option<u32>> {
    let (allowed, sysfs) = (sched_getaffinity(None)?, Path::new("/sys/devices/system/cpu"));
    let cores = interleaved((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)), sysfs);
    // The offset keeps the servers of one host from all starting at the first core.
    let (core, mut one) = (cores[(std::process::id() as usize + shard) % cores.len()], CpuSet::new());
    one.set(core);
    sched_setaffinity(None, &one)?;
    BEFORE_PINNING.set(Some(allowed));
    Ok(numa_node(core, sysfs))
}

/// Returns a function for a thread that this one starts. If this is a pinned shard, it gives that thread the cores that the
/// shard had before, since a helper on the shard's own core would hold it up.
pub(crate) fn unpinning() -> impl FnOnce() + Send {
    let allowed = BEFORE_PINNING.get();
    // It fails if the process has lost all of those cores, and then the kernel has moved the thread already.
    move || _ = allowed.map(|cores| sched_setaffinity(None, &cores))
}

/// Orders the cores so that the first of every node comes first, then the second of every node, and so on.
fn interleaved(cores: impl Iterator<Item = usize>, sysfs: &Path) -> Vec<usize> {
    let (mut seen, mut ordered) = (BTreeMap::new(), BTreeMap::new());
    for core in cores {
        let node = numa_node(core, sysfs);
        let rank: &mut usize = seen.entry(node).or_default();
        ordered.insert((*rank, node), core);
        *rank += 1;
    }
    ordered.into_values().collect()
}

/// A core's directory has a link named `nodeN`, unless the kernel was built without NUMA.
fn numa_node(core: usize, sysfs: &Path) -> Option<u32> {
    let entries = std::fs::read_dir(sysfs.join(format!("cpu{core}"))).ok()?;
    entries.flatten().find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{block_on, unblock};

    #[test]
    fn a_pinned_threads_helper_may_use_every_core() {
        let cores = || sched_getaffinity(None).unwrap();
        let all = cores();
        let pinned = std::thread::spawn(move || {
            pin(0).unwrap();
            (cores().count(), block_on(unblock(cores)).unwrap().unwrap())
        });
        assert_eq!(pinned.join().unwrap(), (1, all));
    }

    #[test]
    fn neighbouring_shards_get_different_nodes_and_every_allowed_core_is_used() {
        let sysfs = tempfile::tempdir().unwrap();
        for core in 0..8 {
            for entry in ["topology".into(), format!("node{}", core / 4)] {
                std::fs::create_dir_all(sysfs.path().join(format!("cpu{core}/{entry}"))).unwrap();
            }
        }
        assert_eq!(interleaved(0..8, sysfs.path()), [0, 4, 1, 5, 2, 6, 3, 7]);
        assert_eq!(interleaved(1..5, sysfs.path()), [1, 4, 2, 3]);
        assert_eq!(interleaved(0..4, &sysfs.path().join("absent")), [0, 1, 2, 3]);
    }
}
