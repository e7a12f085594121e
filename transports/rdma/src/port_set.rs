//! A set of one endpoint's ports.

use kvferry_wire::limits::RDMA_PORTS;

use crate::topology::OUT_OF_REACH;

const _: () = assert!(RDMA_PORTS <= u32::BITS as u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortSet(u32);

impl PortSet {
    /// Returns the ports that are nearest to some memory, given the distance of each.
    pub(crate) fn nearest(distances: &[u8], excluded: Self) -> Self {
        let usable = (0..RDMA_PORTS as u8).zip(distances.iter().copied());
        let usable = usable.filter(|(port, distance)| *distance != OUT_OF_REACH && !excluded.contains(*port));
        let least = usable.clone().map(|(_, distance)| distance).min();
        usable.filter(|(_, distance)| Some(*distance) == least).map(|(port, _)| port).collect()
    }

    pub(crate) fn contains(self, port: u8) -> bool {
        self.0.checked_shr(port.into()).is_some_and(|bits| bits & 1 == 1)
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = u8> + Clone {
        (0..RDMA_PORTS as u8).filter(move |port| self.contains(*port))
    }
}

impl FromIterator<u8> for PortSet {
    fn from_iter<I: IntoIterator<Item = u8>>(ports: I) -> Self {
        Self(ports.into_iter().fold(0, |bits, port| bits | 1u32.checked_shl(port.into()).unwrap_or(0)))
    }
}
