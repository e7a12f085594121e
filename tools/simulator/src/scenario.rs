//! The kind of world that a seed stands for: its cluster, its faults, and what it promises.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;

use crate::layout::{MASTERS, Pid, host_of};
use crate::weather::Climate;

pub const LEASE: Duration = Duration::from_secs(5);
/// Three hosts with a node each, and two or three hosts of which some have two.
const NODE_LAYOUTS: [&[Pid]; 4] = [&[10, 12, 14], &[10, 11, 12], &[10, 11, 12, 13], &[10, 11, 12, 14]];

/// In all of them no byte is wrong, nothing comes back, no call is late, and all works once the faults stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Theme {
    /// Masters are killed, frozen and cut off from the election. No key is ever missing.
    LostMasters,
    /// Nodes drain, one at a time. No key is ever missing, and no get fails.
    Drains,
    /// Nodes and whole hosts are killed, frozen and cut off, one at a time. No replicated key is ever missing.
    LostNodes,
    /// Nodes with pool files are killed or stopped, one at a time, while keys are upserted. No key is missing afterwards.
    Takeovers,
    /// Disks are slow, stall and lack descriptors. No key that has reached one is ever missing.
    SlowDisks,
    /// All masters and nodes stop and start again and again, in any order, and the state file may be lost.
    Restarts,
    /// Everything at once, in a pool that is full.
    Chaos,
    /// Engines read and write each other's memory while they are killed, frozen and cut off. There is no store.
    Engines,
    /// Prefill and decode servers hand caches to each other under the same faults.
    Handoffs,
}

impl Theme {
    pub fn has_store(self) -> bool {
        !matches!(self, Self::Engines | Self::Handoffs)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disks {
    None,
    /// They fill up, and may break.
    Small,
    /// They never fill up, so an ordinary restart must keep all their values.
    Large,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub theme: Theme,
    /// More than one are elected.
    pub masters: Range<Pid>,
    pub nodes: &'static [Pid],
    pub node_bytes: usize,
    pub disks: Disks,
    /// A host whose nodes have no disk, while the others have.
    pub diskless_host: Option<u8>,
    /// Whether the nodes keep their memory in pool files.
    pub has_pool_files: bool,
    /// Whether a value leaves memory only for a disk.
    pub requires_spill: bool,
    /// Of the keys that must never be missing.
    pub replicas: u64,
    pub most_value_bytes: usize,
    /// Between two calls of a client's thread.
    pub most_pause_ms: u64,
    pub climate: Climate,
    /// Decides the hand-offs, on which the two ends must agree.
    pub requests_seed: u64,
}

pub fn among<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        use Theme::{
            Chaos, Drains, Engines, Handoffs, LostMasters, LostNodes, Restarts, SlowDisks, Takeovers,
        };
        let theme = among(
            random,
            &[
                LostMasters,
                Drains,
                LostNodes,
                Takeovers,
                SlowDisks,
                Restarts,
                Restarts,
                Chaos,
                Chaos,
                Chaos,
                Chaos,
                Engines,
                Handoffs,
            ],
        );
        let is_lossy = theme == Chaos || !theme.has_store();
        // The large values are cut into stripes.
        let scale = match theme {
            Chaos if random.u8(..100) == 0 => 64,
            Engines | Handoffs => 32,
            _ => 1,
        };
        let climate = Climate {
            most_delay_micros: among(random, &[100, 2000, 20_000]),
            lost: if is_lossy { among(random, &[0, 2, 30]) } else { 0 },
            reset: if is_lossy { among(random, &[0, 2, 20]) } else { 0 },
            window_bytes: scale * among(random, &[2 << 10, 8 << 10, 64 << 10]),
        };
        let (node_bytes, disks) = match theme {
            LostMasters | Drains | LostNodes | Takeovers | Engines | Handoffs => (1 << 20, Disks::None),
            SlowDisks | Restarts => (16 << 10, Disks::Large),
            Chaos => (
                scale * among(random, &[16 << 10, 16 << 10, 64 << 10]),
                among(random, &[Disks::None, Disks::Small, Disks::Large]),
            ),
        };
        let (masters, nodes) = if theme.has_store() {
            (among(random, &[1, 1, 1, 2, 2, 3]), among(random, &NODE_LAYOUTS))
        } else {
            (0, &[][..])
        };
        Self {
            theme,
            masters: MASTERS.start..MASTERS.start + masters,
            nodes,
            node_bytes,
            disks,
            diskless_host: (theme == Chaos && random.u8(..3) == 0).then(|| host_of(nodes[0])),
            has_pool_files: theme == Takeovers
                || (matches!(theme, Restarts | Chaos | LostNodes) && random.bool()),
            requires_spill: theme == SlowDisks && random.bool(),
            replicas: match theme {
                LostNodes => 2,
                Drains => random.u64(1..=2),
                _ => 1,
            },
            most_value_bytes: scale * (12 << 10),
            most_pause_ms: among(random, &[400, 1500, 1500, 3000, 3000]),
            climate,
            requests_seed: random.u64(..),
        }
    }

    pub fn is_elected(&self) -> bool {
        self.masters.len() > 1
    }

    /// Whether some keys must never be missing.
    pub fn keeps_keys(&self) -> bool {
        !matches!(self.theme, Theme::Restarts | Theme::Chaos)
    }

    /// Whether the pool is so large that nothing is evicted.
    pub fn has_room(&self) -> bool {
        matches!(self.theme, Theme::LostMasters | Theme::Drains | Theme::LostNodes | Theme::Takeovers)
    }

    pub fn disk_bytes(&self) -> Option<u64> {
        match self.disks {
            Disks::None => None,
            Disks::Small => Some(5 * self.node_bytes as u64),
            Disks::Large => Some(4096 * self.node_bytes as u64),
        }
    }

    /// The masters and the nodes.
    pub fn servers(&self) -> impl Iterator<Item = Pid> + use<> {
        self.masters.clone().chain(self.nodes.iter().copied())
    }

    pub fn nodes_on(&self, host: u8) -> impl Iterator<Item = Pid> + use<> {
        self.nodes.iter().copied().filter(move |pid| host_of(*pid) == host)
    }

    /// Its window is wide, since the audit moves whole pools and would take most of the time.
    pub fn calm(&self) -> Climate {
        Climate { lost: 0, reset: 0, window_bytes: self.node_bytes, ..self.climate }
    }
}
