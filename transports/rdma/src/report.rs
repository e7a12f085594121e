//! What the transport would choose on this host, for diagnostics.

use kvferry_memory::Ordinal;

use crate::Rdma;
use crate::port_set::PortSet;
use crate::topology::GPU_STEP;

/// The ports that a GPU's memory takes.
#[derive(Debug, PartialEq, Eq)]
pub struct GpuPorts {
    pub names: Vec<String>,
    /// Whether they share a PCIe switch with the GPU, or the topology file says that they are near.
    pub are_near: bool,
}

impl Rdma {
    pub fn gpu_ports(&self, bus_id: &str, ordinal: Option<Ordinal>) -> GpuPorts {
        let distances = self.0.gpu_distances(bus_id, ordinal);
        let nearest = PortSet::nearest(&distances, PortSet::default());
        GpuPorts {
            names: nearest.iter().map(|port| self.0.all[usize::from(port)].name()).collect(),
            are_near: distances.iter().any(|distance| *distance <= GPU_STEP),
        }
    }

    /// Returns the name of each port, with the traffic class that the settings or the host give it.
    pub fn traffic_classes(&self) -> Vec<(String, Option<u8>)> {
        self.0.all.iter().map(|port| (port.name(), port.traffic_class)).collect()
    }
}
