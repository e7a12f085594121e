//! Spreading a pool over NUMA nodes.
//!
//! A page goes to the node of the thread that first touches it. That needs no privilege, whereas a container may
//! forbid the calls that set or read a memory policy.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::mapping::HUGE_PAGE_BYTES;

/// The nodes take turns after each huge page. The stripes of a call advance side by side, so with longer turns they would
/// all wait for one node's ports at once.
pub const INTERLEAVE_BYTES: u64 = HUGE_PAGE_BYTES;

/// A NUMA node on which this process may run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NumaNode {
    pub number: u32,
    cores: Vec<usize>,
}

impl NumaNode {
    /// Returns `None` if there is no such node, or the process may use none of its cores.
    pub fn find(sysfs: &Path, number: u32) -> Option<Self> {
        let list =
            std::fs::read_to_string(sysfs.join(format!("devices/system/node/node{number}/cpulist"))).ok()?;
        // The calling thread may be pinned, so it is the main thread that counts.
        let allowed = sched_getaffinity(Some(rustix::process::getpid())).ok()?;
        let cores = Vec::from_iter(cores_in(&list).filter(|core| allowed.is_set(*core)));
        (!cores.is_empty()).then_some(Self { number, cores })
    }

    pub(crate) fn core_count(&self) -> usize {
        self.cores.len()
    }

    /// Moves the calling thread to the node. If that fails, the thread and its pages are only further from their ports.
    pub fn enter(&self) {
        let mut cores = CpuSet::new();
        self.cores.iter().for_each(|core| cores.set(*core));
        let _ = sched_setaffinity(None, &cores);
    }
}

/// Returns which of `count` nodes has the byte at this offset of an interleaved pool.
pub fn interleaved_node(offset: u64, count: usize) -> usize {
    (offset / INTERLEAVE_BYTES % count as u64) as usize
}

/// Parses a list such as `0-55,112-167`.
fn cores_in(list: &str) -> impl Iterator<Item = usize> {
    let run = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<usize>().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    list.trim().split(',').filter_map(run).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_runs_and_single_cores_and_may_be_empty() {
        assert_eq!(Vec::from_iter(cores_in("0-2,8,10-11\n")), [0, 1, 2, 8, 10, 11]);
        assert_eq!(cores_in("\n").count(), 0);
    }
}
