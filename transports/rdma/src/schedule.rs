//! Which rail takes the next chunk.

use std::ops::RangeInclusive;
use std::time::Duration;

use kvferry_wire::limits::{KIB, MIB};

use crate::topology::{OUT_OF_REACH, POOL_STEP};

/// Smaller completions are not measured, because their time is mostly the round trip.
const LEAST_SAMPLE_BYTES: u64 = 256 * KIB;
/// A sample counts as at most this many times the estimate. A longer one is often a shard that lost its core, and would
/// leave a sound rail without work.
const MOST_SAMPLE_FACTOR: f64 = 4.0;
/// How much work is posted to a rail at once, as time. It bounds the wait of a small call and a switch's queue.
const WINDOW_SECONDS: f64 = 0.002;
/// The largest window lasts 80 µs at 800 Gb/s, by which time the shard has polled again.
const WINDOW_BYTES: RangeInclusive<u64> = MIB..=8 * MIB;
/// How much slower host memory is taken to be for each end that has it on another NUMA node.
const NUMA_PENALTY: f64 = 0.5;
/// What it is taken to cost to wake another shard for a chunk, and to be woken by it. So a small call stays on one shard.
const HAND_OVER_SECONDS: f64 = 20e-6;

/// How long a rail takes for a byte: by its link's rate at first, and then as measured.
#[derive(Clone, Copy)]
pub(crate) struct RateEstimate {
    nominal: f64,
    seconds: f64,
    is_measured: bool,
}

impl RateEstimate {
    pub(crate) fn new(megabits: u32) -> Self {
        let nominal = 8e-6 / f64::from(megabits.max(1000));
        Self { nominal, seconds: nominal, is_measured: false }
    }

    pub(crate) fn observe(&mut self, bytes: u64, took: Duration) {
        if bytes >= LEAST_SAMPLE_BYTES {
            let sample = (took.as_secs_f64() / bytes as f64).min(MOST_SAMPLE_FACTOR * self.seconds);
            self.seconds += (sample.max(self.nominal) - self.seconds) / 4.0;
            self.is_measured = true;
        }
    }

    pub(crate) fn window_bytes(&self) -> u64 {
        ((WINDOW_SECONDS / self.seconds) as u64).clamp(*WINDOW_BYTES.start(), *WINDOW_BYTES.end())
    }

    /// Returns to the link's rate, or a rail that was slow once would never get the work to be measured again.
    pub(crate) fn forget(&mut self) {
        (self.seconds, self.is_measured) = (self.nominal, false);
    }

    /// Returns how many times slower than its link the rail has been, if it has been measured.
    pub(crate) fn slowdown(&self) -> Option<f64> {
        self.is_measured.then(|| self.seconds / self.nominal)
    }

    /// Takes another rail's slowdown until this one is measured. On a busy host it would otherwise seem so much faster
    /// than the measured rails that it got all of their work.
    pub(crate) fn assume(&mut self, slowdown: f64) {
        if !self.is_measured {
            self.seconds = self.nominal * slowdown;
        }
    }
}

pub(crate) struct RailLoad {
    pub(crate) rail: usize,
    pub(crate) distance: u8,
    pub(crate) queued_bytes: u64,
    pub(crate) rate: RateEstimate,
    pub(crate) is_on_another_shard: bool,
}

/// Returns the rail that would finish these bytes first. A GPU's memory keeps to its nearest rails, because traffic
/// across PCIe roots is slow and takes links that the other GPUs need. So does a node's pool.
pub(crate) fn choose(loads: impl Iterator<Item = RailLoad>, bytes: u64) -> Option<usize> {
    let cost = |load: RailLoad| {
        let slowdown = 1.0 + NUMA_PENALTY * f64::from(load.distance % POOL_STEP);
        let seconds = (load.queued_bytes + bytes) as f64 * load.rate.seconds * slowdown;
        let hand_over = if load.is_on_another_shard { HAND_OVER_SECONDS } else { 0.0 };
        (load.distance / POOL_STEP, seconds + hand_over, load.rail)
    };
    let loads = loads.filter(|load| load.distance != OUT_OF_REACH);
    loads.map(cost).min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|best| best.2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::GPU_STEP;

    fn idle(rail: usize, distance: u8, rate: RateEstimate) -> RailLoad {
        RailLoad { rail, distance, queued_bytes: 0, rate, is_on_another_shard: false }
    }

    /// How many of 60 chunks each rail gets, given its distance and rate.
    fn shares(rails: &[(u8, RateEstimate)]) -> Vec<u64> {
        let mut chunks = vec![0; rails.len()];
        for _ in 0..60 {
            let load = |(rail, &(distance, rate))| RailLoad {
                queued_bytes: chunks[rail] << 20,
                ..idle(rail, distance, rate)
            };
            let rail = choose(rails.iter().enumerate().map(load), 1 << 20).unwrap();
            chunks[rail] += 1;
        }
        chunks
    }

    #[test]
    fn another_shards_rail_gets_a_chunk_only_if_that_gains_more_than_the_hand_over() {
        let rate = RateEstimate::new(400_000);
        let chosen = |queued_bytes| {
            let own = RailLoad { queued_bytes, ..idle(1, 0, rate) };
            choose([RailLoad { is_on_another_shard: true, ..idle(0, 0, rate) }, own].into_iter(), 4 * KIB)
        };
        assert_eq!([0, 64 * KIB, MIB].map(chosen), [Some(1), Some(1), Some(0)]);
    }

    #[test]
    fn rails_share_by_their_rates() {
        assert_eq!(shares(&[(0, RateEstimate::new(400_000)), (0, RateEstimate::new(200_000))]), [40, 20]);
    }

    #[test]
    fn a_rail_that_proves_slow_gets_less_until_that_is_forgotten() {
        let (fast, mut slow) = (RateEstimate::new(400_000), RateEstimate::new(400_000));
        (0..50).for_each(|_| slow.observe(10_000_000, Duration::from_millis(1)));
        assert_eq!(shares(&[(0, fast), (0, slow)]), [50, 10]);
        slow.forget();
        assert_eq!(shares(&[(0, fast), (0, slow)]), [30, 30]);
    }

    #[test]
    fn a_new_rail_shares_evenly_with_one_that_a_busy_host_has_slowed() {
        let (mut old, mut new) = (RateEstimate::new(400_000), RateEstimate::new(400_000));
        (0..50).for_each(|_| old.observe(MIB, Duration::from_millis(50)));
        assert_eq!(shares(&[(0, old), (0, new)]), [0, 60]);
        new.assume(old.slowdown().unwrap());
        assert_eq!(shares(&[(0, old), (0, new)]), [30, 30]);
    }

    #[test]
    fn one_late_poll_does_not_starve_a_rail() {
        let (prompt, mut late) = (RateEstimate::new(400_000), RateEstimate::new(400_000));
        late.observe(MIB, Duration::from_millis(50));
        assert_eq!(shares(&[(0, prompt), (0, late)]), [38, 22]);
    }

    #[test]
    fn host_memory_leans_to_its_numa_node_and_a_gpu_keeps_to_its_nearest() {
        let rate = RateEstimate::new(400_000);
        assert_eq!(shares(&[(0, rate), (2, rate)]), [40, 20]);
        assert_eq!(choose([idle(0, OUT_OF_REACH, rate)].into_iter(), 1), None);
        assert_eq!(shares(&[(GPU_STEP, rate), (1, rate), (3 * GPU_STEP, rate)]), [0, 60, 0]);
        assert_eq!(shares(&[(2 * GPU_STEP, rate), (2 * GPU_STEP, rate), (3 * GPU_STEP, rate)]), [30, 30, 0]);
    }
}
