//! What the clients have done and seen, and the promises that it is held to.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use kvferry_shard::now;

use crate::layout::{CLIENTS, Pid};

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
    pid: Pid,
    started: Tick,
    /// How many masters had led by then.
    reign: u64,
    has_succeeded: bool,
    /// Whatever its outcome. After that it must not take effect over a later removal.
    ended: Option<Tick>,
}

#[derive(Default)]
pub struct History {
    ticks: Tick,
    writes: Vec<Write>,
    /// For each key, the start and end of every removal or upsert that succeeded.
    barriers: BTreeMap<String, Vec<(Tick, Tick)>>,
    /// For each key, the write that a get last gave, and the end of that get.
    reads: BTreeMap<String, (u64, Tick)>,
    /// For each process, until when a fault of it may make a call fail or a value go missing.
    disturbed: BTreeMap<Pid, Instant>,
    /// For each node that was killed or has drained, when it is back.
    down: BTreeMap<Pid, Instant>,
    /// Keys that an ordinary restart must keep.
    pub on_disks: Vec<String>,
    /// Keys whose put succeeded, and which nothing in this world may take away.
    pub kept: Vec<String>,
    pub violation: Option<String>,
    pub hits: u64,
    pub transfers: u64,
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

    /// Notes a call of an engine or a hand-off.
    pub fn note_call<T>(&mut self, call: impl Hash + std::fmt::Debug, outcome: &kvferry_wire::Result<T>) {
        self.note((call, outcome.is_ok()));
        match outcome {
            Ok(_) => self.transfers += 1,
            Err(error) => self.note_failed_call(error),
        }
    }

    pub fn note_failed_call(&mut self, error: &kvferry_wire::Error) {
        tracing::debug!("{error}");
        self.failed_calls += 1;
    }

    pub fn begin_write(&mut self, key: &str, size: usize, pid: Pid, reign: u64) -> u64 {
        let started = self.tick();
        self.writes.push(Write {
            key: key.into(),
            size,
            pid,
            started,
            reign,
            ended: None,
            has_succeeded: false,
        });
        self.writes.len() as u64 - 1
    }

    pub fn end_write(&mut self, write: u64, has_succeeded: bool) {
        self.writes[write as usize].ended = Some(self.tick());
        self.writes[write as usize].has_succeeded = has_succeeded;
    }

    pub fn note_disturbed(&mut self, pid: Pid, until: Instant) {
        self.disturbed.entry(pid).and_modify(|known| *known = until.max(*known)).or_insert(until);
    }

    /// Returns how many nodes are down now.
    pub fn note_node_down(&mut self, pid: Pid, until: Instant) -> usize {
        self.down.insert(pid, until);
        self.down.values().filter(|until| **until > kvferry_shard::now()).count()
    }

    /// Whether no fault of a server or of this client has borne on what the client has done since then.
    pub fn is_undisturbed_since(&self, client: Pid, since: Instant) -> bool {
        self.disturbed.iter().all(|(pid, until)| *until < since || (CLIENTS.contains(pid) && *pid != client))
    }

    pub fn last_read(&self, key: &str) -> u64 {
        self.reads[key].0
    }

    pub fn end_writes_of(&mut self, pid: Pid) {
        let tick = self.tick();
        self.writes
            .iter_mut()
            .filter(|write| write.pid == pid)
            .for_each(|write| _ = write.ended.get_or_insert(tick));
    }

    /// Whatever had been written to the key by `started` is gone for good.
    pub fn note_barrier(&mut self, key: &str, started: Tick) {
        let ended = self.tick();
        self.barriers.entry(key.into()).or_default().push((started, ended));
    }

    pub fn check_read(&mut self, key: &str, started: Tick, bytes: &[u8], reign: u64) {
        self.hits += 1;
        let number = bytes.first_chunk().map_or(u64::MAX, |number| u64::from_le_bytes(*number));
        let write = self.writes.get(number as usize);
        let Some(write) = write.filter(|write| write.key == key && bytes == value_of(number, write.size))
        else {
            return self.fail(format!("wrong bytes: a get of {key} gave what nobody wrote to it"));
        };
        let mut barriers = self.barriers.get(key).into_iter().flatten();
        let is_before = |tick| write.ended.is_some_and(|ended| ended < tick);
        let is_removed = barriers.any(|barrier| barrier.1 < started && is_before(barrier.0));
        // A plain put of a key whose value was out of reach takes that value's place for as long as its master leads.
        let is_superseded = self.reads.get(key).is_some_and(|(later, seen)| {
            let later = &self.writes[*later as usize];
            *seen < started && later.reign == reign && write.has_succeeded && is_before(later.started)
        });
        let ended = self.tick();
        self.reads.insert(key.into(), (number, ended));
        if is_removed || is_superseded {
            let fate = if is_removed { "was removed or replaced" } else { "a later put had superseded" };
            self.fail(format!("came back: a get of {key} gave write {number}, which {fate}"));
        }
    }
}
