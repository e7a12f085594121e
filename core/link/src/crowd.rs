//! More large calls at once than there are cores. Further threads and streams would only evict each other's bytes
//! from the caches.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_lock::{Semaphore, SemaphoreGuard};
use kvferry_shard::timeout;

/// One moves bytes while the other waits for a reply.
const STREAMS_PER_CORE: usize = 2;
/// A stripe that takes longer is huge or waits for something else, and must not hold up those behind it.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

/// Counts the large calls whose bytes this process is copying.
#[derive(Default)]
pub struct Crowd(AtomicUsize);

/// One of them, until it is dropped.
pub(crate) struct Member<'a>(&'a Crowd);

impl Crowd {
    pub(crate) fn join(&self) -> Member<'_> {
        self.0.fetch_add(1, Relaxed);
        Member(self)
    }

    pub(crate) fn size(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

/// Shares the cores among the TCP streams to a peer on this host. Each of its shards has an even part.
pub(crate) struct Turns(Box<[Semaphore]>);

impl Turns {
    pub(crate) fn new(shards: usize, cores: usize) -> Self {
        Self((0..shards).map(|_| Semaphore::new((STREAMS_PER_CORE * cores).div_ceil(shards))).collect())
    }

    /// Without a turn, the stream goes ahead all the same.
    pub(crate) async fn take(
        &self,
        shard: usize,
        is_within_host: impl FnOnce() -> bool,
    ) -> Option<SemaphoreGuard<'_>> {
        match self.0[shard].try_acquire() {
            None if is_within_host() => timeout(LONGEST_WAIT, self.0[shard].acquire()).await,
            turn => turn,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::poll_once;
    use kvferry_shard::block_on;

    use super::*;

    #[test]
    fn a_stream_waits_only_within_a_host_and_not_for_a_stalled_one() {
        let turns = Turns::new(STREAMS_PER_CORE, 1);
        let take = |shard, is_within_host| turns.take(shard, move || is_within_host);
        let scenario = async {
            let first = take(0, true).await.unwrap();
            assert!(matches!(poll_once(take(1, true)).await, Some(Some(_))));
            assert!(matches!(poll_once(take(0, false)).await, Some(None)));
            assert!(take(0, true).await.is_none());
            let mut next = pin!(take(0, true));
            assert!(poll_once(&mut next).await.is_none());
            drop(first);
            assert!(next.await.is_some());
        };
        block_on(scenario).unwrap();
    }
}
