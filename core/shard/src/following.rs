//! Serving a short stripe on the core that it comes from, if its sender is in another container of this host.
//!
//! The two ends of a stripe take turns, and the stripes of a call run side by side. So each pair should share a core
//! and its cache. Left alone, Linux often has three of four such threads on one core until the call is over.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::thread::sched_getcpu;
use socket2::Socket;

use crate::nearness::is_within_host;
use crate::{cores, now};

/// Fewer bytes are no stripe, and more last until the scheduler has evened out the load.
const SHORT_STRIPE_BYTES: Range<u64> = 256 << 10..4 << 20;
/// It bounds the cost where a shard's callers are on several cores.
const LEAST_STAY: Duration = Duration::from_millis(2);

thread_local!(static NEXT_LOOK: Cell<Option<Instant>> = const { Cell::new(None) });

pub(crate) fn follow(socket: &Socket, bytes: u64) {
    if SHORT_STRIPE_BYTES.contains(&bytes)
        && NEXT_LOOK.get().is_none_or(|due| now() >= due)
        && let Ok(theirs) = socket.cpu_affinity()
        && theirs != sched_getcpu()
    {
        NEXT_LOOK.set(Some(now() + LEAST_STAY));
        // Otherwise that core serves a NIC's interrupts, and has enough to do.
        if is_within_host(socket) {
            cores::move_among(|core| core == theirs);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use rustix::thread::sched_getaffinity;

    use super::*;

    #[test]
    fn a_thread_goes_to_the_core_that_a_short_stripe_came_from_and_stays_free() {
        let (allowed, listener) =
            (sched_getaffinity(None).unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let mut ours = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut theirs, _) = listener.accept().unwrap();
        theirs.write_all(b"?").and_then(|()| ours.read_exact(&mut [0])).unwrap();
        let socket = Socket::from(ours);
        let (core, can_stray) = (socket.cpu_affinity().unwrap(), allowed.count() > 1);
        // The scheduler may move it at any time, but hardly most times.
        let mostly_arrives = |bytes: u64| {
            let arrives = |_: &u8| {
                cores::move_among(|other| other != core);
                NEXT_LOOK.take();
                follow(&socket, bytes);
                sched_getcpu() == core
            };
            (0..20).filter(arrives).count() > 10
        };
        assert_eq!(mostly_arrives(SHORT_STRIPE_BYTES.start), is_within_host(&socket) || !can_stray);
        assert_eq!(mostly_arrives(SHORT_STRIPE_BYTES.start - 1), !can_stray);
        assert_eq!(mostly_arrives(SHORT_STRIPE_BYTES.end), !can_stray);
        assert!(sched_getaffinity(None).unwrap() == allowed);
    }
}
