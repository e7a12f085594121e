//! What is remembered and logged when a rail fails.

use std::time::Instant;

use kvferry_shard::warn_throttled;

use super::GroupState;
use crate::control::Control;
use crate::nic::{Fault, Side};
use crate::progress::Stop;
use crate::rail::{Stage, WrContext};
use crate::regions::gpu_bus_id;

const LIKELY_CAUSES: &str = "The usual causes are PCIe ACS, an IOMMU that is not in passthrough mode, and an \
                             nvidia-peermem that does not match the driver; run `kvferry doctor` on the GPU's host";

impl GroupState {
    /// Records why a rail has failed, and closes it.
    pub(super) fn fail(&mut self, index: usize, fault: Fault, now: Instant) {
        let failure = format!("{}: {fault}", self.rails[index].qp.label);
        let is_gpus = fault.memory.is_some_and(|side| self.on_memory_fault(index, side, &failure, now));
        let rail = &self.rails[index];
        if rail.queued_bytes > 0 && !is_gpus {
            warn_throttled!("an RDMA rail has failed, and its work goes to the others or to TCP: {failure}");
        }
        self.history.failures.insert(rail.slot.ports.0, failure);
        // The same fault may have cut other rails, so they are all checked at once.
        self.wants_heartbeats |= rail.stage == Stage::Open;
        // An exclusion keeps its fault from coming again, so the rail may come back at once.
        self.history.faults += u64::from(rail.stage == Stage::Open && !is_gpus);
        self.close(rail.id);
    }

    /// Excludes the port if the memory is a GPU's, and returns whether it is. Host memory is the same to every port, so
    /// its transfer stops.
    fn on_memory_fault(&mut self, index: usize, side: Side, failure: &str, now: Instant) -> bool {
        let rail = &self.rails[index];
        let Some(&WrContext::Chunk { transfer, first_slice, .. }) = rail.contexts().next() else {
            return false;
        };
        let (gpus, ports) = (self.transfers[transfer].plan.gpus(first_slice), rail.slot.ports);
        let (gpu, port, exclusions) = match side {
            Side::Local => (gpus.0, ports.0, &self.our_exclusions),
            Side::Remote => (gpus.1, ports.1, &self.their_exclusions),
        };
        if gpu == 0 {
            self.transfers[transfer].stop(Stop::Refused);
            return false;
        }
        if exclusions.add(gpu, port, now) {
            let whose = if side == Side::Local { name_of(gpu) } else { "a GPU of the peer".to_owned() };
            tracing::warn!(
                "GPUDirect fails for {whose}, whose memory now takes another port or is staged through the host: \
                 {failure}. {LIKELY_CAUSES}"
            );
            if side == Side::Remote {
                self.queue_control(Control::Exclude { gpu, port });
            }
        }
        true
    }

    /// The peer posts a store's requests, so it is the one to see that our port cannot reach our GPU.
    pub(super) fn on_exclude(&mut self, gpu: u8, port: u8, now: Instant) {
        if self.our_exclusions.add(gpu, port, now) {
            warn_throttled!(
                "a peer reports that GPUDirect fails for {}, whose memory now takes another port or is staged \
                 through the host. {LIKELY_CAUSES}",
                name_of(gpu)
            );
        }
    }
}

fn name_of(gpu: u8) -> String {
    gpu_bus_id(gpu).map_or("a GPU".to_owned(), |bus_id| format!("GPU {bus_id}"))
}
