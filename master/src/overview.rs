//! The state of a store at one moment. As JSON it is public, so fields are only ever added.

use std::str::FromStr;

use kvferry_wire::{Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// The master's version of kvferry.
    pub version: String,
    /// How long this master has led. The totals began then.
    pub uptime_seconds: u64,
    pub keys: u64,
    pub totals: Totals,
    pub nodes: Vec<NodeOverview>,
    /// The tenants with a quota and the 1,024 largest without one, in order of their names.
    #[serde(default)]
    pub tenants: Vec<TenantOverview>,
    /// What became of the prompts, in order of tenant and model.
    #[serde(default)]
    pub prompts: Vec<PromptOverview>,
    /// Recent faults, the latest first.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    /// Lookups that ask only whether keys are there.
    pub checks: Hits,
    /// Lookups that ask where keys are, as every get does.
    pub gets: Hits,
    pub stored: Amount,
    pub duplicates: Amount,
    /// Puts that were refused for lack of room.
    pub refused: Amount,
    /// Values that were evicted from the store, out of memory or off a disk.
    pub evicted: Amount,
    /// Values that moved from memory to a disk.
    pub spilled: Amount,
    pub promoted: Amount,
    /// Values that were removed, or replaced by an upsert.
    pub removed: Amount,
    /// Values that were lost with the last node that had them.
    pub lost: Amount,
    /// Values that were copied from node to node.
    pub copied: Amount,
    pub expulsions: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Hits {
    pub hits: Amount,
    pub misses: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Amount {
    pub keys: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeOverview {
    pub address: String,
    /// The node's name, which is empty if it was given none.
    pub name: String,
    pub version: String,
    /// `joining`, `serving`, `silent` or `leaving`.
    pub state: String,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    /// The size of the values that are only on the node's disk.
    pub disk_bytes: u64,
    pub sent_bytes_per_second: u64,
    pub received_bytes_per_second: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TenantOverview {
    pub name: String,
    /// Its keys, in memory or on a disk.
    pub keys: u64,
    /// The room that its values take in memory, with all their replicas.
    pub used_bytes: u64,
    /// Its quota, shrunk if the quotas exceed the pool. With no quota, an equal part of what the quotas leave.
    pub share_bytes: u64,
    pub quota_bytes: Option<u64>,
    /// `file` or `command`.
    pub quota_from: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PromptOverview {
    pub tenant: String,
    /// With a model, the counts are the tokens that its engines have reported. With none, they are the blocks that other
    /// clients have checked.
    pub model: Option<String>,
    #[serde(flatten)]
    pub counts: PromptCounts,
}

/// Each token or block of a prompt is in exactly one of these.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PromptCounts {
    /// Loaded from the store.
    pub served: u64,
    /// Found in the engine's own cache.
    pub in_engine: u64,
    pub never_stored: u64,
    /// Twice the memory would still have had these.
    pub evicted_recently: u64,
    pub evicted_earlier: u64,
    /// Lost with a node.
    pub lost: u64,
    pub removed: u64,
    /// Stored, but behind a block that was not.
    pub after_gap: u64,
    /// Stored, but computed because the store was slower or the load failed.
    pub too_slow: u64,
}

impl PromptCounts {
    /// Each count with its field's name.
    pub fn named(&self) -> [(&'static str, u64); 9] {
        [
            ("served", self.served),
            ("in_engine", self.in_engine),
            ("never_stored", self.never_stored),
            ("evicted_recently", self.evicted_recently),
            ("evicted_earlier", self.evicted_earlier),
            ("lost", self.lost),
            ("removed", self.removed),
            ("after_gap", self.after_gap),
            ("too_slow", self.too_slow),
        ]
    }

    pub fn total(&self) -> u64 {
        self.named().iter().map(|(_, count)| count).sum()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Fault {
    pub text: String,
    pub count: u64,
    /// The time since the fault last happened.
    pub age_seconds: u64,
}

impl Overview {
    pub fn sum(&self, of: impl Fn(&NodeOverview) -> u64) -> u64 {
        self.nodes.iter().map(of).fold(0, u64::saturating_add)
    }
}

impl FromStr for Overview {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json)
            .map_err(|cause| Error::protocol(format!("the master's report is garbled: {cause}")))
    }
}

impl Amount {
    pub(crate) fn add(&mut self, bytes: u64) {
        (self.keys, self.bytes) = (self.keys + 1, self.bytes.wrapping_add(bytes));
    }
}

impl Hits {
    pub fn lookups(&self) -> u64 {
        self.hits.keys + self.misses
    }
}
