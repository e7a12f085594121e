//! Small pieces of GPU memory, which the GPU lays end to end in a bounce buffer before they cross the network.
//!
//! A work request for each piece would bound the rate by the thread that posts them. An engine's target has small
//! pieces too, so it gathers or scatters in a bounce buffer of its own, and moves the bytes as a node does.

use std::ops;

use kvferry_dataplane::{Outcome, Payload, RemoteRegions, Target, Transfer};
use kvferry_memory::Held;
use kvferry_metrics::Path;
use kvferry_rpc::Connection;
use kvferry_wire::limits::{KIB, MIB};
use kvferry_wire::{Descriptor, GatheredTransfer, Moved, Result};

use crate::bounce::BOUNCE_BYTES;
use crate::endpoint::Endpoint;
use crate::session::PeerSession;

/// A 400 Gb/s port takes 3 million of these a second, which one shard can still post.
const LEAST_UNGATHERED_PIECE_BYTES: u64 = 16 * KIB;
/// Fewer are posted sooner than the GPU would have gathered them.
const LEAST_GATHERED_PIECES: usize = 64;

/// Whether the payload is on a GPU, and its pieces or the `remote` ones are small.
pub(crate) fn is_worth_gathering(payload: &Payload, remote: Option<&Descriptor>) -> bool {
    let has_small_pieces = |descriptor: &Descriptor| {
        let sample = descriptor.total_bytes().min(MIB);
        let most = LEAST_GATHERED_PIECES.max((sample / LEAST_UNGATHERED_PIECE_BYTES) as usize);
        descriptor.ranges(0..sample).nth(most).is_some()
    };
    !payload.is_on_host() && remote.into_iter().chain([payload.descriptor()]).any(has_small_pieces)
}

impl PeerSession {
    /// Moves the rest of a stripe through the bounce buffers of both ends, because no rail reaches the engine's GPU.
    /// Returns how many bytes are done.
    pub(crate) async fn stage_at_both_ends(
        &self,
        (transfer, remote): (&Transfer, &RemoteRegions),
        bytes: ops::Range<u64>,
    ) -> Result<u64> {
        for start in bytes.clone().step_by(BOUNCE_BYTES as usize) {
            let part = start..bytes.end.min(start + BOUNCE_BYTES);
            if let Outcome::Declined { .. } = self.transfer_gathered((transfer, remote), &part).await? {
                return Ok(start - bytes.start);
            }
        }
        Ok(bytes.end - bytes.start)
    }

    /// Has an engine move a stripe that fits a bounce buffer.
    pub(crate) async fn transfer_gathered(
        &self,
        (transfer, remote): (&Transfer, &RemoteRegions),
        stripe: &ops::Range<u64>,
    ) -> Result<Outcome> {
        // The target posts these requests, so they do not wait here for the rails that are being closed.
        if self.group.status().needs_fence {
            self.disconnect(&transfer.call).await?;
        }
        self.provide_rails(&transfer.call, &[], stripe.end - stripe.start).await;
        let ask = async |to: &mut Connection| self.ask_engine((transfer, remote), stripe, to).await;
        transfer.exchange(stripe, ask).await
    }

    /// Has an engine move a stripe to or from one of this end's bounce buffers.
    async fn ask_engine(
        &self,
        (Transfer { payload, .. }, remote): (&Transfer, &RemoteRegions),
        stripe: &ops::Range<u64>,
        connection: &mut Connection,
    ) -> Result<Outcome> {
        let (pieces, write) = (payload.pieces(stripe.clone()), payload.is_sent());
        let Some((offer, mut guard)) = self.expose_bounced(&pieces).await? else {
            return Ok(Outcome::DECLINED);
        };
        let (remote, ops::Range { start, end }) = remote.describe(stripe.clone());
        if write {
            // The target may scatter what it has read after the rails have been closed.
            connection.expect_write();
        }
        let request = GatheredTransfer { write, start, end, offer, remote };
        let Moved { closed, declined, .. } = connection.ask(&request, &[]).await?;
        guard.release(&closed);
        if declined {
            return Ok(Outcome::DECLINED);
        }
        if let Some(bounce) = guard.bounce.as_ref().filter(|_| !write) {
            bounce.empty(0, &pieces.sinks).await?;
        }
        Ok(Outcome::Moved { path: Path::Rdma, statuses: Vec::new() })
    }
}

impl Endpoint {
    /// As with a node, any failure only declines the request.
    pub(crate) async fn serve_gathered(&self, request: &GatheredTransfer, target: Target<'_>) -> Moved {
        let serve = target
            .with_regions(&request.remote, request.write, async |held| self.move_held(request, held).await);
        self.answer(&request.offer, (serve.await == Ok(true)).then(Vec::new))
    }

    async fn move_held(&self, request: &GatheredTransfer, held: &Held<'_>) -> Result<bool> {
        let (stripe, bytes) = (request.start..request.end, request.end - request.start);
        let bounce = if bytes <= BOUNCE_BYTES { self.serving_bounces.take(None).await } else { None };
        let Some(bounce) = bounce else { return Ok(false) };
        if !request.write {
            bounce.fill(&held.sources(stripe.clone())).await?;
        }
        let (staged, find_region) = (bounce.pieces(bytes, request.write), |_| Some(bounce.region().clone()));
        let has_moved =
            self.transfer_with(&request.offer, std::slice::from_ref(&(0..bytes)), &staged, find_region).await;
        if has_moved && request.write {
            bounce.empty(0, &held.sinks(stripe)).await?;
        }
        Ok(has_moved)
    }
}
