//! Copying between host memory and a node's pool on several threads, for one request.
//!
//! Each thread takes the next share until none is left, so the call never waits for a shard that is busy or slow to
//! wake. The shares shrink, so that the threads finish together.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures_channel::{mpsc, oneshot};
use futures_lite::StreamExt;
use futures_lite::future::yield_now;
use kvferry_dataplane::{Payload, Plan};
use kvferry_memory::PoolView;
use kvferry_rpc::Network;
use kvferry_wire::limits::KIB;
use kvferry_wire::{Descriptor, Range, Result};
use parking_lot::RwLock;

const LEAST_SHARE_BYTES: u64 = 64 * KIB;

/// The shards that help this thread with one copy.
pub(crate) struct ParallelCopy(Vec<oneshot::Sender<Arc<Shares>>>);

impl ParallelCopy {
    /// Call it before asking the node, so that the shards wake meanwhile.
    pub(crate) fn start(network: &Network, bytes: u64) -> Self {
        let start = |index| {
            let (helper, shares) = oneshot::channel::<Arc<Shares>>();
            network.shards.spawn(network.home_shard() + index, async || {
                if let Ok(shares) = shares.await {
                    shares.work().await;
                }
            });
            helper
        };
        Self((1..Plan::on_every_shard(network).width(bytes)).map(start).collect())
    }

    /// Once this has ended or is dropped, no thread touches either side.
    pub(crate) async fn run(
        self,
        (payload, local): (&Arc<Payload>, Vec<Range>),
        (pool, extents): (&Arc<PoolView>, &[Range]),
    ) -> Result<()> {
        if self.0.is_empty() {
            return pool_copy(payload, local, pool, extents).await;
        }
        let local = Descriptor::from(local);
        let mut bytes = local.total_bytes();
        pool.check(extents, bytes)?;
        let (copied, mut outcomes) = mpsc::unbounded();
        let shares = Arc::new(Shares {
            sides: RwLock::new(Some((payload.clone(), pool.clone()))),
            local,
            extents: extents.to_vec().into(),
            taken_bytes: AtomicU64::new(0),
            threads: self.0.len() as u64 + 1,
            copied,
        });
        // It waits out the shares that are being copied, since the buffers and the extents then get other uses.
        scopeguard::defer!(drop(shares.sides.write().take()));
        self.0.into_iter().for_each(|helper| _ = helper.send(shares.clone()));
        shares.work().await;
        while bytes > 0 {
            bytes -= outcomes.next().await.expect("the shares have a sender")?;
        }
        Ok(())
    }
}

/// Copies between a payload's `local` bytes, in host or GPU memory, and a pool's extents, on this thread.
pub async fn pool_copy(
    payload: &Payload,
    local: Vec<Range>,
    pool: &PoolView,
    extents: &[Range],
) -> Result<()> {
    let pieces = payload.pieces_at(local.into_iter());
    match payload {
        Payload::Send(_) => pool.write(&pieces.sources, extents).await,
        Payload::Receive(_) => pool.read(extents, &pieces.sinks).await,
    }
}

struct Shares {
    /// Read-locked while a share is copied, and `None` once the call is over.
    sides: RwLock<Option<(Arc<Payload>, Arc<PoolView>)>>,
    /// Offsets into the payload.
    local: Descriptor,
    extents: Descriptor,
    taken_bytes: AtomicU64,
    threads: u64,
    /// The bytes of each share.
    copied: mpsc::UnboundedSender<Result<u64>>,
}

impl Shares {
    async fn work(&self) {
        let mut turn_bytes = 0;
        while let Some(outcome) = self.copy_share() {
            turn_bytes += outcome.as_ref().map_or(0, |bytes| *bytes);
            let has_failed = outcome.is_err();
            if self.copied.unbounded_send(outcome).is_err() || has_failed {
                return;
            }
            if turn_bytes >= PoolView::TURN_BYTES {
                turn_bytes = 0;
                yield_now().await;
            }
        }
    }

    fn copy_share(&self) -> Option<Result<u64>> {
        let sides = self.sides.read();
        let ((payload, pool), total) = (sides.as_ref()?, self.local.total_bytes());
        let end_of = |start: u64| {
            let even = ((total - start) / (2 * self.threads)).next_multiple_of(LEAST_SHARE_BYTES);
            total.min(start + even.clamp(LEAST_SHARE_BYTES, PoolView::TURN_BYTES))
        };
        let start =
            self.taken_bytes.fetch_update(Relaxed, Relaxed, |at| (at < total).then(|| end_of(at))).ok()?;
        let share = start..end_of(start);
        let extents: Vec<_> = self.extents.ranges(share.clone()).collect();
        let pieces = payload.pieces_at(self.local.ranges(share.clone()));
        let outcome = match **payload {
            Payload::Send(_) => pool.write_turn(&pieces.sources, &extents),
            Payload::Receive(_) => pool.read_turn(&extents, &pieces.sinks),
        };
        Some(outcome.map(|()| share.end - share.start))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use futures_lite::future::{block_on, poll_once};
    use kvferry_memory::{Pool, Scratch};
    use kvferry_shard::Source;
    use kvferry_wire::ErrorKind;

    use super::*;

    const BYTES: u64 = 3 << 20;

    /// A pool whose extents hold the bytes, out of order.
    fn filled() -> (Arc<PoolView>, [Range; 2], Vec<u8>) {
        let pool = Arc::new(
            PoolView::new(Pool::new(2 * BYTES, true, drop).unwrap().share().unwrap().as_fd()).unwrap(),
        );
        let extents = [Range { address: BYTES, length: BYTES - 777 }, Range { address: 64, length: 777 }];
        let bytes: Vec<u8> = (1..=251).cycle().take(BYTES as usize).collect();
        block_on(pool.write(&[Source::from(&bytes[..])], &extents)).unwrap();
        (pool, extents, bytes)
    }

    fn helpers_for(helpers: usize) -> (ParallelCopy, Vec<oneshot::Receiver<Arc<Shares>>>) {
        let (senders, receivers) = (0..helpers).map(|_| oneshot::channel()).unzip();
        (ParallelCopy(senders), receivers)
    }

    async fn read(
        copy: ParallelCopy,
        scratch: &Scratch,
        pool: &Arc<PoolView>,
        extents: &[Range],
    ) -> Result<()> {
        let local =
            (0..BYTES).step_by(10_007).map(|address| Range { address, length: 10_007.min(BYTES - address) });
        copy.run((&Arc::new(Payload::Receive(scratch.buffers())), local.collect()), (pool, extents)).await
    }

    #[test]
    fn every_byte_arrives_however_many_helpers_wake() {
        let (pool, extents, bytes) = filled();
        for awake in 0..=3 {
            let ((copy, mut helpers), scratch) = (helpers_for(3), Scratch::new(BYTES));
            std::thread::scope(|scope| {
                for job in helpers.drain(..awake) {
                    scope.spawn(|| block_on(async { job.await.unwrap().work().await }));
                }
                block_on(read(copy, &scratch, &pool, &extents)).unwrap();
            });
            assert!(scratch.into_bytes() == bytes);
        }
    }

    #[test]
    fn a_helper_copies_nothing_once_the_call_is_over() {
        let ((pool, extents, _), (copy, mut helpers), scratch) =
            (filled(), helpers_for(1), Scratch::new(BYTES));
        assert!(block_on(poll_once(read(copy, &scratch, &pool, &extents))).is_none());
        block_on(async { helpers.remove(0).await.unwrap().work().await });
        let copied = scratch.into_bytes().iter().filter(|byte| **byte != 0).count();
        assert_eq!(copied as u64, PoolView::TURN_BYTES);
    }

    #[test]
    fn extents_that_are_too_short_or_outside_the_pool_are_refused() {
        let (pool, ..) = filled();
        for (address, length) in [(0, BYTES - 1), (2 * BYTES, BYTES), (u64::MAX, BYTES)] {
            let outcome =
                block_on(read(helpers_for(1).0, &Scratch::new(BYTES), &pool, &[Range { address, length }]));
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
