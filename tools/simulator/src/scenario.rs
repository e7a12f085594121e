//! The kind of world that a seed stands for: its cluster, its faults, and what it promises.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::weather::{Climate, Host};

pub const LEASE: Duration = Duration::from_secs(5);
pub const CLIENTS: Range<Host> = 20..23;

/// In all of them no byte is wrong, nothing comes back, no call is late, and all works once the faults stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Theme {
    /// Masters are killed, frozen and cut off from the arbiter. No key is ever missing.
    LostMasters,
    /// Nodes drain, one at a time. No key is ever missing, and no get fails.
    Drains,
    /// Nodes are killed, frozen and cut off, one at a time. No replicated key is ever missing.
    LostNodes,
    /// Everything at once, in a pool that is full.
    Chaos,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub theme: Theme,
    /// More than one are elected.
    pub masters: Range<Host>,
    pub nodes: Range<Host>,
    pub node_bytes: usize,
    pub most_value_bytes: usize,
    pub climate: Climate,
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        let themes = [Theme::LostMasters, Theme::Drains, Theme::LostNodes];
        let theme = themes.get(random.usize(..8)).copied().unwrap_or(Theme::Chaos);
        let is_chaos = theme == Theme::Chaos;
        // The large values are cut into stripes.
        let scale = if is_chaos && random.u8(..40) == 0 { 64 } else { 1 };
        let mut among = |choices: &[u32]| choices[random.usize(..choices.len())];
        let climate = Climate {
            most_delay_micros: among(&[100, 2000, 20_000]).into(),
            lost: if is_chaos { among(&[0, 2, 30]) } else { 0 },
            reset: if is_chaos { among(&[0, 2, 20]) } else { 0 },
            window_bytes: scale * among(&[2 << 10, 8 << 10, 64 << 10]) as usize,
        };
        Self {
            theme,
            masters: 1..1 + among(&[1, 1, 2, 3]) as Host,
            nodes: 10..10 + among(&[3, 4]) as Host,
            node_bytes: if is_chaos { scale * among(&[16 << 10, 64 << 10]) as usize } else { 1 << 20 },
            most_value_bytes: scale * (12 << 10),
            climate,
        }
    }

    pub fn is_elected(&self) -> bool {
        self.masters.len() > 1
    }

    /// Without an arbiter, removals are only promised to last while some node can tell the next master. This
    /// one is spared all faults.
    pub fn witness(&self) -> Option<Host> {
        (self.theme == Theme::Chaos && !self.is_elected()).then_some(self.nodes.start)
    }

    pub fn calm(&self) -> Climate {
        Climate { lost: 0, reset: 0, ..self.climate }
    }
}
