//! The bytes of values, by what carried them.

use crate::{Counter, Meters, Metric};

const BYTES: Metric = Metric(
    "kvferry_transport_bytes_total",
    "Payload bytes of the transfers that succeeded.",
    &["role", "transport", "direction"],
);

#[derive(Clone, Copy)]
pub enum Path {
    Tcp,
    Local,
    Rdma,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Sent,
    Received,
}

impl Direction {
    pub fn sent_if(is_sent: bool) -> Self {
        if is_sent { Self::Sent } else { Self::Received }
    }
}

pub struct TrafficMeter([[Counter; 2]; 3]);

impl TrafficMeter {
    pub fn new(meters: &Meters, role: &str) -> Self {
        let both_ways = |path| ["sent", "received"].map(|way| meters.counter(BYTES, &[role, path, way]));
        Self(["tcp", "local", "rdma"].map(both_ways))
    }

    pub fn note(&self, path: Path, direction: Direction, bytes: u64) {
        self.0[path as usize][direction as usize].inc_by(bytes);
    }
}
