//! What the clients have done and seen, and the promises that it is held to.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use kvferry_shard::now;

use crate::weather::Host;

/// Orders the starts and ends of calls, also those within one instant.
pub type Tick = u64;

/// Every write has other bytes, which begin with its number.
pub fn value_of(write: u64, size: usize) -> Vec<u8> {
    let mut value = vec![0; size];
    fastrand::Rng::with_seed(write).fill(&mut value);
    value[..8].copy_from_slice(&write.to_le_bytes());
    value
}

struct Write {
    key: String,
    size: usize,
    host: Host,
    /// Whatever its outcome. After that it must not take effect over a later removal.
    ended: Option<Tick>,
}

#[derive(Default)]
pub struct History {
    ticks: Tick,
    writes: Vec<Write>,
    /// For each key, the start and end of every removal or upsert that succeeded.
    barriers: BTreeMap<String, Vec<(Tick, Tick)>>,
    /// Keys whose put succeeded, and which nothing in this world may take away.
    pub kept: Vec<String>,
    pub violation: Option<String>,
    pub hits: u64,
    pub failed_calls: u64,
    trace: DefaultHasher,
}

impl History {
    pub fn tick(&mut self) -> Tick {
        self.ticks += 1;
        self.ticks
    }

    pub fn fail(&mut self, what: String) {
        tracing::error!("{what}");
        self.violation.get_or_insert(what);
    }

    /// Equal for two runs only if every call had the same outcome at the same time.
    pub fn fingerprint(&self) -> u64 {
        self.trace.finish()
    }

    pub fn note(&mut self, outcome: impl Hash + std::fmt::Debug) {
        tracing::debug!("{outcome:?}");
        (now() - crate::world::origin(), outcome).hash(&mut self.trace);
    }

    pub fn begin_write(&mut self, key: &str, size: usize, host: Host) -> u64 {
        self.writes.push(Write { key: key.into(), size, host, ended: None });
        self.writes.len() as u64 - 1
    }

    pub fn end_write(&mut self, write: u64) {
        self.writes[write as usize].ended = Some(self.tick());
    }

    pub fn end_writes_of(&mut self, host: Host) {
        let tick = self.tick();
        self.writes
            .iter_mut()
            .filter(|write| write.host == host)
            .for_each(|write| _ = write.ended.get_or_insert(tick));
    }

    /// Whatever had been written to the key by `started` is gone for good.
    pub fn note_barrier(&mut self, key: &str, started: Tick) {
        let ended = self.tick();
        self.barriers.entry(key.into()).or_default().push((started, ended));
    }

    pub fn check_read(&mut self, key: &str, started: Tick, bytes: &[u8]) {
        self.hits += 1;
        let number = bytes.first_chunk().map_or(u64::MAX, |number| u64::from_le_bytes(*number));
        let write = self.writes.get(number as usize);
        let Some(write) = write.filter(|write| write.key == key && bytes == value_of(number, write.size))
        else {
            return self.fail(format!("wrong bytes: a get of {key} gave what nobody wrote to it"));
        };
        let mut barriers = self.barriers.get(key).into_iter().flatten();
        if barriers.any(|barrier| barrier.1 < started && write.ended.is_some_and(|ended| ended < barrier.0)) {
            self.fail(format!(
                "came back: a get of {key} gave write {number}, which was removed or replaced"
            ));
        }
    }
}
