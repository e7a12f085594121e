//! What ends a step of a connection that makes no progress.
//!
//! A slow link is not silence. One send or receive can wait for seconds while megabytes drain from the socket's buffer,
//! or while the peer's other connections fill the link.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use kvferry_shard::{now, sleep};
use kvferry_wire::{Error, ErrorKind, Result};

use crate::Stream;
use crate::alternates::Alternates;

const EFAULT: i32 = 14;
/// How often within its idle timeout a step that waits looks for signs of progress.
const CHECKS: u32 = 4;
/// How many times its idle timeout a step waits for the sake of other connections. Its own path alone may be cut.
const MOST_TIMEOUTS: u32 = 8;
/// A payload that is still moving after this long shows a link that is slow or full.
const SLOW_PAYLOAD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Watchdog {
    pub(crate) idle_timeout: Option<Duration>,
    /// Other ways to the peer, and how long it may hold a request on purpose.
    pub(crate) alternates: Option<(Arc<Alternates>, Duration)>,
    /// At a dialler: the count of slow progress, which all connections to the peer share.
    pub(crate) congestion: Option<Arc<AtomicU64>>,
}

impl Watchdog {
    pub(crate) async fn step<T>(
        &self,
        stream: &dyn Stream,
        io: impl Future<Output = io::Result<T>>,
    ) -> Result<T> {
        let io = async { io.await.map_err(explain) };
        let watched = async {
            let Some((alternates, held)) = &self.alternates else { return io.await };
            or(io, async { Err(alternates.watch(stream.peer_address(), *held).await) }).await
        };
        let Some(limit) = self.idle_timeout else { return watched.await };
        let silence = async {
            sleep(limit / CHECKS).await;
            Box::pin(self.await_silence(stream, limit)).await;
            let message = format!("it has been silent for {limit:.1?}; it may be frozen or cut off");
            Err(Error::new(ErrorKind::Timeout, message))
        };
        or(watched, silence).await
    }

    /// Call it between the steps of a payload. `since` starts as `None` for each payload.
    pub(crate) fn note_partial_payload(&self, since: &mut Option<Instant>) {
        if self.congestion.is_some() && now() - *since.get_or_insert_with(now) >= SLOW_PAYLOAD {
            self.note_congestion();
        }
    }

    fn note_congestion(&self) {
        if let Some(congestion) = &self.congestion {
            congestion.fetch_add(1, Relaxed);
        }
    }

    /// Starts after the first check's time has passed, so that a step that ends soon makes no system call for this.
    async fn await_silence(&self, stream: &dyn Stream, limit: Duration) {
        let congestion = || self.congestion.as_ref().map(|congestion| congestion.load(Relaxed));
        let mut before = (stream.progress(), congestion());
        // The checks since this connection last moved, and since any did.
        let (mut stalled, mut silent) = (1, 1);
        while silent < CHECKS && stalled < MOST_TIMEOUTS * CHECKS {
            sleep(limit / CHECKS).await;
            let own = stream.progress();
            (stalled, silent) = (stalled + 1, silent + 1);
            if own != before.0 {
                (stalled, silent) = (0, 0);
                self.note_congestion();
            } else if congestion() != before.1 {
                silent = 0;
            }
            before = (own, congestion());
        }
    }
}

fn explain(cause: io::Error) -> Error {
    if let Some(explained) = cause.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
        explained.clone()
    } else if cause.raw_os_error() == Some(EFAULT) {
        Error::invalid("a local buffer is not mapped host memory or CUDA memory, or is read-only")
    } else if cause.kind() == io::ErrorKind::UnexpectedEof {
        Error::new(ErrorKind::Unreachable, "it closed the connection")
    } else {
        Error::new(ErrorKind::Unreachable, format!("the connection broke: {cause}"))
    }
}
