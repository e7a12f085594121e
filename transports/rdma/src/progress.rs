//! Which chunks of one transfer have been posted, completed or lost.

use std::ops;
use std::sync::Arc;

use futures_channel::oneshot;

use crate::nic::Side;
use crate::plan::Plan;

/// What lets a transfer touch the peer's memory.
pub(crate) enum AccessGrant {
    /// Keys of this generation, which an engine has granted.
    Keys(u64),
    /// A remote descriptor, which is valid on these rails.
    Descriptor(Vec<u32>),
}

/// Why a transfer ends before all of it is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    NoRail,
    /// Some of the local memory is not registered, so nothing was posted.
    Unregistered,
    Invalidated,
    /// There are rails, but none is near the GPU at this end as well as the memory at the other.
    OutOfReach(Side),
    Refused,
    Cancelled,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Outcome {
    /// How many bytes from the start are done.
    pub(crate) bytes: u64,
    /// Whether the peer acknowledged any of it, from the start or not.
    pub(crate) reached: bool,
    pub(crate) stop: Option<Stop>,
}

impl Outcome {
    pub(crate) fn stopped(why: Stop) -> Self {
        Self { stop: Some(why), ..Self::default() }
    }
}

/// The plan goes back with the outcome, because it may hold the last reference to a region, and deregistering
/// is too slow for a shard.
type Reply = oneshot::Sender<(Outcome, Arc<Plan>)>;

pub(crate) struct TransferProgress {
    pub(crate) plan: Arc<Plan>,
    pub(crate) grant: AccessGrant,
    reply: Reply,
    /// Whether it is in the queue of transfers that have chunks to post.
    pub(crate) is_queued: bool,
    /// The first slice that was never posted.
    next: usize,
    /// The first slices of chunks that were lost with their rails.
    lost: Vec<usize>,
    chunks_out: usize,
    reached: bool,
    stop: Option<Stop>,
}

impl TransferProgress {
    pub(crate) fn new(plan: Plan, grant: AccessGrant, reply: Reply) -> Self {
        let (is_queued, next, lost, chunks_out, reached, stop) = Default::default();
        Self { plan: Arc::new(plan), grant, reply, is_queued, next, lost, chunks_out, reached, stop }
    }

    /// Returns the slices and bytes of the next chunk to post.
    pub(crate) fn next_chunk(&self) -> Option<(ops::Range<usize>, u64)> {
        let start = *self.lost.last().unwrap_or(&self.next);
        self.has_work().then(|| self.plan.chunk(start))
    }

    pub(crate) fn has_work(&self) -> bool {
        self.stop.is_none() && (self.next < self.plan.len() || !self.lost.is_empty())
    }

    pub(crate) fn posted(&mut self, chunk: &ops::Range<usize>) {
        self.lost.pop();
        self.next = self.next.max(chunk.end);
        self.chunks_out += 1;
    }

    pub(crate) fn completed(&mut self) {
        (self.chunks_out, self.reached) = (self.chunks_out - 1, true);
    }

    pub(crate) fn lose(&mut self, first_slice: usize) {
        self.chunks_out -= 1;
        self.lost.push(first_slice);
    }

    pub(crate) fn stop(&mut self, why: Stop) {
        self.stop.get_or_insert(why);
    }

    /// Whether no device has any of it, and none will.
    pub(crate) fn is_over(&self) -> bool {
        self.chunks_out == 0 && !self.has_work()
    }

    /// Whether the caller has dropped its future.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.reply.is_canceled()
    }

    pub(crate) fn finish(self) {
        let done = self.lost.iter().copied().min().unwrap_or(self.next);
        let stop = self.stop.filter(|_| done < self.plan.len());
        let outcome = Outcome { bytes: self.plan.bytes_of(0..done), reached: self.reached, stop };
        let _ = self.reply.send((outcome, self.plan));
    }
}
