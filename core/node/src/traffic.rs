//! The bytes that a node has moved for clients.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kvferry_metrics::{Direction, Meters, Path, TrafficMeter};
use kvferry_wire::{Access, Status};

pub(crate) struct Traffic {
    /// It is shared with the process's other nodes.
    meter: TrafficMeter,
    own: [AtomicU64; 2],
}

impl Traffic {
    pub(crate) fn new(meters: &Meters) -> Self {
        Self { meter: TrafficMeter::new(meters, "node"), own: Default::default() }
    }

    pub(crate) fn note(&self, request: &Access, statuses: &[Status], path: Path) {
        let (direction, bytes) = (Direction::sent_if(!request.write), request.bytes_with(statuses));
        self.meter.note(path, direction, bytes);
        self.own[direction as usize].fetch_add(bytes, Relaxed);
    }

    pub(crate) fn bytes(&self, direction: Direction) -> u64 {
        self.own[direction as usize].load(Relaxed)
    }
}
