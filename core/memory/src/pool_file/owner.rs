//! The process that last had a pool file.
//!
//! A killed process loses its lock on the file before the kernel has stopped its NICs, which may still be writing into
//! the pool. So its successor also waits until it has exited. A container's runtime does that before it starts the next.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use kvferry_wire::{Error, ErrorKind, Result};

use super::open::RETRY_PAUSE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner {
    /// Zero if the file was closed in good order.
    pid: u64,
    /// In clock ticks since the boot. It tells the process from a later one with its number.
    started: u64,
    /// The inode of its pid namespace.
    namespace: u64,
}

impl Owner {
    pub(super) fn current() -> Self {
        let pid = std::process::id().into();
        let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino());
        Self { pid, started: start_of_running(pid).unwrap_or(0), namespace }
    }

    pub(super) fn from_words(words: &[u64]) -> Self {
        Self { pid: words[0], started: words[1], namespace: words[2] }
    }

    pub(super) fn to_words(self) -> [u64; 3] {
        [self.pid, self.started, self.namespace]
    }

    pub(super) fn await_exit(self, wait: Duration) -> Result<()> {
        let (current, give_up) = (Self::current(), Instant::now() + wait);
        while self != current
            && self.namespace == current.namespace
            && start_of_running(self.pid) == Some(self.started)
        {
            if Instant::now() >= give_up {
                let message = format!("process {}, which had it, has yet to exit; try again", self.pid);
                return Err(Error::new(ErrorKind::AddressInUse, message));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        Ok(())
    }
}

/// A process's start time, unless it is gone or is a zombie with no other thread left.
fn start_of_running(pid: u64) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = status.rsplit_once(')')?.1.split_whitespace().collect();
    let (state, threads, started) = (*fields.first()?, *fields.get(17)?, fields.get(19)?);
    started.parse().ok().filter(|_| state != "Z" || threads != "1")
}
