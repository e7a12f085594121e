//! A node's side of a store request: it reads or writes the memory that its client has exposed.

use std::collections::BTreeMap;
use std::ops;
use std::sync::Arc;

use kvferry_dataplane::{Pieces, Target};
use kvferry_metrics::Path;
use kvferry_wire::{Access, Descriptor, Moved, RemoteDescriptor, Status};

use crate::endpoint::Endpoint;
use crate::progress::AccessGrant;
use crate::ranges::containing;
use crate::regions::{MemoryRegion, Use};

impl Endpoint {
    /// Any failure only declines the request, because an error would make the client close its rails. The client
    /// gets the error when it repeats the request over TCP.
    pub(crate) async fn serve_values(
        &self,
        request: &Access,
        remote: &RemoteDescriptor,
        target: Target<'_>,
    ) -> Moved {
        self.answer(remote, self.move_values(request, remote, target).await)
    }

    /// Without `statuses`, it declines.
    pub(crate) fn answer(&self, remote: &RemoteDescriptor, statuses: Option<Vec<Status>>) -> Moved {
        let status = self.known_group(remote.from).map(|group| group.status()).unwrap_or_default();
        let closed = remote.rails.iter().copied().filter(|id| status.stage(*id).is_none()).collect();
        Moved { declined: statuses.is_none(), statuses: statuses.unwrap_or_default(), closed }
    }

    async fn move_values(
        &self,
        request: &Access,
        remote: &RemoteDescriptor,
        target: Target<'_>,
    ) -> Option<Vec<Status>> {
        let values = target.hold_values(request).await.ok()?;
        let (mut local, mut remote_bytes) = (Pieces::default(), Vec::new());
        for (part, place) in values.parts().zip(request.part_bytes()) {
            let Some((memory, bytes)) = part else { continue };
            memory.prepared().await;
            match request.write {
                true => memory.select(bytes, &mut local.sinks),
                false => memory.select(bytes, &mut local.sources),
            }
            remote_bytes.push(place);
        }
        self.transfer_exposed(remote, &remote_bytes, &local).await.then(|| values.finish(Path::Rdma).ok())?
    }

    /// Moves bytes between `local` and these `bytes` of the memory that a peer has exposed. Returns whether all
    /// of them moved. Dropping the future stops all access to `local` before the drop returns.
    pub async fn transfer_exposed(
        &self,
        remote: &RemoteDescriptor,
        bytes: &[ops::Range<u64>],
        local: &Pieces<'_>,
    ) -> bool {
        let purpose = Use { is_written: local.is_written(), by_peer: false };
        self.transfer_with(remote, bytes, local, |address| self.regions.find(address, purpose)).await
    }

    /// The same for local memory that `find_region` knows.
    pub(crate) async fn transfer_with(
        &self,
        remote: &RemoteDescriptor,
        bytes: &[ops::Range<u64>],
        local: &Pieces<'_>,
        find_region: impl FnMut(u64) -> Option<Arc<MemoryRegion>>,
    ) -> bool {
        let Some(group) = self.known_group(remote.from) else { return false };
        let is_written = local.is_written();
        let open = remote.windows.iter().filter(|mr| mr.writable || is_written);
        let mrs: BTreeMap<_, _> = open.map(|mr| (mr.address, Arc::new(mr.clone()))).collect();
        let exposed = Descriptor::from(remote.ranges.clone());
        let ranges = bytes.iter().flat_map(|bytes| exposed.ranges(bytes.clone()));
        let total: u64 = bytes.iter().map(|bytes| bytes.end - bytes.start).sum();
        let find_mr = |address| containing(&mrs, address).cloned();
        let grant = AccessGrant::Descriptor(remote.rails.clone());
        // Only the rails in the descriptor may be used, so it is the peer that makes more.
        let outcome =
            group.transfer(&self.ports, grant, (local, find_region), (ranges, find_mr), async |_| {});
        outcome.await.bytes == total
    }
}
