//! Which core a thread runs on.

use std::sync::LazyLock;
use std::thread::{self, ThreadId};

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// The core that a thread was seen on.
#[derive(Clone, Copy)]
pub struct Core {
    number: usize,
    thread: ThreadId,
}

impl Core {
    pub fn current() -> Self {
        Self { number: sched_getcpu(), thread: thread::current().id() }
    }

    /// Moves this thread off it, if it shares it with that one and has another.
    ///
    /// While no core is idle, Linux wakes a thread on its waker's, even if the others only poll.
    pub fn leave(self) {
        let is_shared = sched_getcpu() == self.number && thread::current().id() != self.thread;
        if is_shared {
            move_on();
        }
    }
}

/// The size of the cache that a core has to itself, or 0 if that is not known.
pub fn own_cache_bytes() -> u64 {
    static BYTES: LazyLock<Option<u64>> = LazyLock::new(|| {
        let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
        Some(size.trim().strip_suffix('K')?.parse::<u64>().ok()? << 10)
    });
    BYTES.unwrap_or(0)
}

/// Moves this thread to another of its cores, if it has one.
pub(crate) fn move_on() {
    let here = sched_getcpu();
    move_among(|core| core != here);
}

/// Moves this thread to one of its cores that is wanted, if there is any. It is then as free to move as before.
pub(crate) fn move_among(is_wanted: impl Fn(usize) -> bool) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut wanted = CpuSet::new();
    let cores = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).take(allowed.count() as usize);
    cores.filter(|core| is_wanted(*core)).for_each(|core| wanted.set(core));
    if wanted.count() > 0 && sched_setaffinity(None, &wanted).is_ok() {
        // It fails only if the cores have been taken from the process meanwhile.
        let _ = sched_setaffinity(None, &allowed);
    }
}

pub(crate) fn pin(shard: usize) -> std::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
    let mut one = CpuSet::new();
    // The offset keeps the servers of one host from all starting at the first core.
    one.set(cores[(std::process::id() as usize + shard) % cores.len()]);
    Ok(sched_setaffinity(None, &one)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_leaves_its_core_is_as_free_as_before_and_a_pinned_one_stays() {
        let allowed = sched_getaffinity(None).unwrap();
        let other = thread::spawn(Core::current).join().unwrap();
        // The scheduler may move it back at any time, but hardly every time.
        let has_left = |_: &u8| {
            let core = Core { number: sched_getcpu(), ..other };
            core.leave();
            sched_getcpu() != core.number
        };
        assert_eq!((0..20).filter(has_left).count() > 10, allowed.count() > 1);
        assert!(sched_getaffinity(None).unwrap() == allowed);
        pin(0).unwrap();
        assert_eq!((0..20).filter(has_left).count(), 0);
    }
}
