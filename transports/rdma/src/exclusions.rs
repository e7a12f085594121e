//! The ports that registered a GPU's memory, and then failed to reach it. Each further try would destroy a rail.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use crate::port_set::PortSet;

/// The port is tried again after this long, because memory that was freed while registered gives the same error.
const EXCLUSION: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Exclusions {
    /// Spares the shards the lock on a host that has had no such fault.
    has_any: AtomicBool,
    /// When each ends, by the GPU's number and the port.
    ends: RwLock<BTreeMap<(u8, u8), Instant>>,
}

impl Exclusions {
    /// Returns false if the port was already excluded for that GPU.
    pub(crate) fn add(&self, gpu: u8, port: u8, now: Instant) -> bool {
        let before = self.ends.write().insert((gpu, port), now + EXCLUSION);
        self.has_any.store(true, Release);
        before.is_none_or(|end| end <= now)
    }

    pub(crate) fn ports(&self, gpu: u8, now: Instant) -> PortSet {
        if gpu == 0 || !self.has_any.load(Acquire) {
            return PortSet::default();
        }
        let ends = self.ends.read();
        ends.range((gpu, 0)..=(gpu, u8::MAX))
            .filter(|(_, end)| now < **end)
            .map(|((_, port), _)| *port)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_excluded_for_one_gpu_and_for_a_while() {
        let (exclusions, start) = (Exclusions::default(), Instant::now());
        assert!(exclusions.add(1, 3, start) && !exclusions.add(1, 3, start));
        let ports = |gpu, time| Vec::from_iter(exclusions.ports(gpu, time).iter());
        assert_eq!(
            [ports(1, start), ports(2, start), ports(1, start + EXCLUSION)],
            [vec![3], vec![], vec![]]
        );
    }
}
