//! Lending borrowed memory to the shard that owns the queue pairs, and getting it back.
#![allow(unsafe_code)]

use std::sync::Arc;

use futures_channel::oneshot;
use kvferry_dataplane::Pieces;
use kvferry_wire::{Range, RemoteMr};

use crate::group_state::GroupState;
use crate::plan::Plan;
use crate::ports::Ports;
use crate::progress::{AccessGrant, Outcome, Stop, TransferProgress};
use crate::rail_group::RailGroup;
use crate::regions::MemoryRegion;

impl RailGroup {
    /// Moves bytes between the local pieces and the remote ranges, once `prepare` has seen the plan. Dropping the future
    /// stops all DMA to and from the local memory before the drop returns.
    pub(crate) async fn transfer(
        &self,
        ports: &Ports,
        grant: AccessGrant,
        (local, find_region): (&Pieces<'_>, impl FnMut(u64) -> Option<Arc<MemoryRegion>>),
        (remote, find_mr): (impl Iterator<Item = Range>, impl FnMut(u64) -> Option<Arc<RemoteMr>>),
        prepare: impl AsyncFnOnce(&Plan),
    ) -> Outcome {
        // A group that has published a rail has a running driver, so the drop cannot wait for one to start.
        if self.status().rails.is_empty() {
            return Outcome::stopped(Stop::NoRail);
        }
        let plan = match Plan::new(ports, local, remote, find_region, find_mr) {
            Ok(plan) => plan,
            Err(why) => return Outcome::stopped(why),
        };
        prepare(&plan).await;
        let (reply, ended) = oneshot::channel();
        let progress = TransferProgress::new(plan, grant, reply);
        let mut running = scopeguard::guard(ended, |mut ended| {
            if let Ok(None) = ended.try_recv() {
                ended.close();
                self.ask_blocking(GroupState::cancel_abandoned);
            }
        });
        // SAFETY: the plan names only memory that this future borrows, and `running` keeps the future from
        // ending before the transfer has. If the future is leaked instead, the plan keeps its regions
        // registered, so the device still touches only pages that it has pinned.
        self.tell(|state| unsafe { state.add_transfer(progress) });
        (&mut *running).await.map_or(Outcome::stopped(Stop::NoRail), |(outcome, _plan)| outcome)
    }
}
