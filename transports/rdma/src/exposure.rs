//! Opening a store client's buffers to a node for one request. The node then reads or writes them itself.

use std::sync::Arc;

use kvferry_dataplane::{Outcome, Payload, Pieces, ValueStripe};
use kvferry_metrics::Path;
use kvferry_rpc::{Call, Connection};
use kvferry_shard::now;
use kvferry_wire::{Access, Moved, Range, RemoteDescriptor, RemoteMr, Result, limits};

use crate::bounce::{BOUNCE_BYTES, Bounce};
use crate::gathering::is_worth_gathering;
use crate::port_set::PortSet;
use crate::rail_group::RailGroup;
use crate::ranges::Finder;
use crate::regions::{MemoryRegion, Use};
use crate::session::PeerSession;
use crate::topology::OUT_OF_REACH;

type Exposure<'a> = (RemoteDescriptor, ExposureGuard<'a>);

/// Memory that is open to a peer. If it is dropped before the peer has answered, it closes the peer's rails
/// before the drop returns.
pub struct ExposureGuard<'a> {
    group: &'a RailGroup,
    /// The rails on which the peer may still reach the memory.
    rails: Vec<u32>,
    pub(crate) bounce: Option<Bounce<'a>>,
    _regions: Vec<Arc<MemoryRegion>>,
}

impl PeerSession {
    /// Has the node move a stripe of values. Each attempt exposes the memory anew, so a node that gets to an
    /// abandoned attempt later finds its rails closed.
    pub(crate) async fn ask_node(
        &self,
        payload: &Payload,
        stripe: &ValueStripe<'_>,
        connection: &mut Connection,
    ) -> Result<Outcome> {
        let (request, pieces) = (&*stripe.request, stripe.pieces(payload));
        let exposed = match is_worth_gathering(payload, None) {
            true => self.expose_bounced(&pieces).await?,
            false => self.expose(&pieces).await?,
        };
        let Some((remote, mut guard)) = exposed else { return Ok(Outcome::DECLINED) };
        let with_descriptor = Access { offer: Some(remote), ..request.clone() };
        let Moved { statuses, closed, declined } = connection.ask(&with_descriptor, &[]).await?;
        guard.release(&closed);
        if declined {
            return Ok(Outcome::DECLINED);
        }
        stripe.check(&statuses)?;
        if let Some(bounce) = guard.bounce.as_ref().filter(|_| pieces.is_written()) {
            // Each part that the node has written, as its bytes in the bounce buffer and in the payload.
            let parts = Vec::from_iter(
                request.present(&statuses, request.part_bytes()).zip(stripe.present(&statuses)),
            );
            for run in parts.chunk_by(|before, after| before.0.end == after.0.start) {
                bounce.empty(run[0].0.start, &payload.pieces_at(run.iter().map(|part| part.1)).sinks).await?;
            }
        }
        Ok(Outcome::Moved { path: Path::Rdma, statuses })
    }

    pub(crate) fn regions_to_expose(
        &self,
        ranges: impl Iterator<Item = Range>,
        is_written: bool,
    ) -> Option<Vec<Arc<MemoryRegion>>> {
        Finder::new(|address| self.endpoint.regions.find(address, Use { is_written, by_peer: true }))
            .cover(ranges)
    }

    /// Starts the rails that a node needs for so many bytes of these regions, and waits a while for those near GPUs.
    pub(crate) async fn provide_rails_to_pool(&self, call: &Call, regions: &[Arc<MemoryRegion>], bytes: u64) {
        let mut nearest = Vec::new();
        for MemoryRegion { mr, .. } in regions.iter().map(|region| &**region).filter(|it| it.mr.gpu != 0) {
            let ports = PortSet::nearest(&mr.distances, self.group.our_exclusions.ports(mr.gpu, now()));
            if !nearest.contains(&ports) {
                nearest.push(ports);
            }
        }
        let demands =
            Vec::from_iter(nearest.into_iter().flat_map(|it| self.secondaries.ends.read().for_pool(it)));
        self.provide_rails(call, &demands, bytes).await;
    }

    /// Whether each region on a GPU has an open rail whose port reaches it.
    pub(crate) fn reaches(&self, regions: &[Arc<MemoryRegion>]) -> bool {
        regions.iter().filter(|region| region.mr.gpu != 0).all(|region| {
            let (status, excluded) =
                (self.group.status(), self.group.our_exclusions.ports(region.mr.gpu, now()));
            let mut ports = status.open_rails().map(|rail| rail.slot.ports.0);
            ports.any(|port| {
                region.mr.distances[usize::from(port)] != OUT_OF_REACH && !excluded.contains(port)
            })
        })
    }

    /// Describes a region to the peer, without the ports that have failed to reach it.
    fn window(&self, region: &MemoryRegion) -> RemoteMr {
        let mut mr = region.mr.clone();
        if mr.gpu != 0 {
            let excluded = self.group.our_exclusions.ports(mr.gpu, now());
            let distances = mr.distances.iter_mut().zip(0..).filter(|(_, port)| excluded.contains(*port));
            distances.for_each(|(distance, _)| *distance = OUT_OF_REACH);
        }
        mr
    }

    /// Opens the pieces to the peer, in place or through a bounce buffer. `None` leaves them to TCP.
    pub async fn expose<'a>(&'a self, local: &'a Pieces<'_>) -> Result<Option<Exposure<'a>>> {
        match self.regions_to_expose(local.ranges(), local.is_written()).filter(|it| self.reaches(it)) {
            Some(regions) => Ok(self.open(regions, local.ranges().collect(), None)),
            None => self.expose_bounced(local).await,
        }
    }

    /// As [`expose`](Self::expose), but never in place.
    pub(crate) async fn expose_bounced(&self, local: &Pieces<'_>) -> Result<Option<Exposure<'_>>> {
        if local.bytes() > BOUNCE_BYTES || !self.group.status().has_rails() {
            return Ok(None);
        }
        let Some(bounce) = self.endpoint.bounces.take(Some(&self.group)).await else { return Ok(None) };
        if !local.is_written() {
            bounce.fill(&local.sources).await?;
        }
        Ok(self.open(vec![bounce.region().clone()], vec![bounce.range(0, local.bytes())], Some(bounce)))
    }

    fn open<'a>(
        &'a self,
        regions: Vec<Arc<MemoryRegion>>,
        ranges: Vec<Range>,
        bounce: Option<Bounce<'a>>,
    ) -> Option<Exposure<'a>> {
        let rails: Vec<_> = self.group.status().open_rails().map(|rail| rail.id).collect();
        if rails.is_empty() || ranges.len() as u64 > limits::BATCH_PIECES {
            return None;
        }
        let windows = regions.iter().map(|region| self.window(region)).collect();
        let descriptor = RemoteDescriptor { from: self.endpoint.id, rails: rails.clone(), windows, ranges };
        Some((descriptor, ExposureGuard { group: &self.group, rails, bounce, _regions: regions }))
    }
}

impl ExposureGuard<'_> {
    /// Whether the peer sees a bounce buffer, and not the memory itself.
    pub fn is_staged(&self) -> bool {
        self.bounce.is_some()
    }

    /// Records that the peer has answered. The rails that it has `lost` may still have packets in the network,
    /// so they are closed here before this returns.
    pub fn release(&mut self, lost: &[u32]) {
        self.rails.clear();
        if !lost.is_empty() {
            let lost = lost.to_vec();
            self.group.ask_blocking(move |state| state.closed_by_peer(&lost));
        }
    }
}

impl Drop for ExposureGuard<'_> {
    fn drop(&mut self) {
        let rails = std::mem::take(&mut self.rails);
        if !rails.is_empty() {
            self.group.ask_blocking(|state| rails.into_iter().for_each(|id| state.close(id)));
        }
    }
}
