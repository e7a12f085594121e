//! Which core a thread runs on.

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

    /// Moves this thread off it, if it shares it with that one and has another. It is then as free to move as before.
    ///
    /// While no core is idle, Linux wakes a thread on its waker's, even if the others only poll.
    pub fn leave(self) {
        let is_shared = sched_getcpu() == self.number && thread::current().id() != self.thread;
        if is_shared {
            move_on();
        }
    }
}

/// Moves this thread to another of its cores, if it has one.
pub(crate) fn move_on() {
    let core = sched_getcpu();
    let Some(allowed) = sched_getaffinity(None).ok().filter(|_| core < CpuSet::MAX_CPU) else { return };
    let mut others = allowed;
    others.unset(core);
    if others.count() > 0 && sched_setaffinity(None, &others).is_ok() {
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
