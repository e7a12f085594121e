//! Loading values into the pool: the loads that are under way, and waiting for them.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared as SharedFuture;
use kvferry_memory::Pool;
use kvferry_shard::{now, timeout};
use kvferry_wire::{Value, Version};

use super::reader::Load;
use super::{Disk, SLICE};
use crate::table::Object;

/// How long a load goes on after its request was answered `Busy`, so that the client's retry need not begin it again.
const RETRY_TIMEOUT: Duration = Duration::from_secs(2);

type Done = SharedFuture<oneshot::Receiver<()>>;

/// A value in memory, which may be read once [`Disk::wait_for`] has given it.
pub(crate) struct Loaded {
    pub(crate) version: Version,
    pub(crate) object: Arc<Object>,
    /// The load's completion and the number of its reader, unless the value was in memory already.
    done: Option<(Done, usize)>,
}

pub(crate) enum Found {
    Loaded(Loaded),
    NoRoom,
    Missing,
}

#[derive(Default)]
pub(super) struct Loads {
    /// The loads under way, so that the stripes of one get share a load.
    begun: BTreeMap<Version, (Weak<Object>, Done, usize)>,
    /// The loads that are kept for a client's retry or for an expected read, each with its expiry.
    kept: BTreeMap<Version, (Arc<Object>, Instant)>,
    kept_bytes: u64,
    count: usize,
}

impl Loads {
    pub(super) fn expire(&mut self) {
        let time = now();
        self.kept.retain(|_, (_, until)| time < *until);
        self.kept_bytes = self.kept.values().map(|(object, _)| object.memory.size()).sum();
    }

    /// A load of this version that has not failed.
    fn join(&self, version: Version) -> Option<Loaded> {
        let (object, done, reader) = self.begun.get(&version)?;
        let object = object.upgrade().filter(|_| !matches!(done.clone().now_or_never(), Some(Err(_))))?;
        Some(Loaded { version, object, done: Some((done.clone(), *reader)) })
    }

    /// Keeps a load for a retry. Several take at most `most_bytes`, so that a hung disk leaves memory for puts.
    fn keep(&mut self, version: Version, object: Arc<Object>, most_bytes: u64) {
        self.release(version);
        if self.kept.is_empty() || self.kept_bytes + object.memory.size() <= most_bytes {
            self.kept_bytes += object.memory.size();
            self.kept.insert(version, (object, now() + RETRY_TIMEOUT));
        }
    }

    pub(super) fn release(&mut self, version: Version) {
        self.kept_bytes -= self.kept.remove(&version).map_or(0, |(object, _)| object.memory.size());
    }
}

impl Disk {
    pub(crate) fn has(&self, key: &[u8], value: Value) -> bool {
        let ledger = self.shared.ledger.lock();
        ledger.live(value.version).is_some_and(|item| *item.key == *key && item.size == value.size)
    }

    /// Begins to load a value. Unless `may_load` is set, it finds only a value that needs no more memory.
    pub(crate) fn find(
        &self,
        pool: &Arc<Pool>,
        key: Option<&[u8]>,
        version: Version,
        may_load: bool,
    ) -> Found {
        let ledger = self.shared.ledger.lock();
        let Some(item) = ledger.live(version).filter(|item| key.is_none_or(|key| *item.key == *key)) else {
            return Found::Missing;
        };
        let place = match (&item.memory, item.place) {
            (Some(object), _) => {
                return Found::Loaded(Loaded { version, object: object.clone(), done: None });
            }
            (None, None) => return Found::Missing,
            (None, Some(place)) => place,
        };
        let mut loads = self.shared.loads.lock();
        if let Some(loaded) = loads.join(version) {
            return Found::Loaded(loaded);
        }
        let Some(memory) = may_load.then(|| pool.allocate(item.size)).flatten() else { return Found::NoRoom };
        let object = Arc::new(Object { key: item.key.clone(), options: item.options, memory });
        let (sender, done) = oneshot::channel();
        let (done, reader) = (done.shared(), loads.count % self.readers.len());
        loads.count += 1;
        if loads.count.is_multiple_of(loads.begun.len().next_power_of_two().max(SLICE)) {
            loads.begun.retain(|_, (object, ..)| object.strong_count() > 0);
        }
        loads.begun.insert(version, (Arc::downgrade(&object), done.clone(), reader));
        let value = Value { version, size: item.size };
        self.readers[reader].send(Load { value, place, into: Arc::downgrade(&object), done: sender });
        Found::Loaded(Loaded { version, object, done: Some((done, reader)) })
    }

    /// Begins to load values, and keeps them for the reads that are expected. It stops at half of the memory for transit.
    pub(crate) fn prefetch(&self, pool: &Arc<Pool>, versions: &[Version]) {
        let most_bytes = self.transit_bytes / 2;
        self.expire_loads();
        for &version in versions {
            let size = self.shared.ledger.lock().live(version).map_or(0, |item| item.size);
            if self.shared.loads.lock().kept_bytes + size > most_bytes {
                return;
            }
            if let Found::Loaded(Loaded { object, done: Some(_), .. }) = self.find(pool, None, version, true)
            {
                self.shared.loads.lock().keep(version, object, most_bytes);
            }
        }
    }

    /// `None` if the load has failed, or has not ended by `deadline`. The value is only lost if the disk no
    /// longer [`has`](Self::has) it.
    pub(crate) async fn wait_for(&self, loaded: Loaded, deadline: Instant) -> Option<Arc<Object>> {
        let Loaded { version, object, done } = loaded;
        let Some((done, reader)) = done else { return Some(object) };
        if let Some(outcome) = timeout(deadline.saturating_duration_since(now()), done).await {
            self.shared.loads.lock().release(version);
            return outcome.ok().map(|()| object);
        }
        self.shared.loads.lock().keep(version, object, self.transit_bytes / 2);
        if self.readers[reader].note_late_load() {
            self.shared.fail(&io::Error::other("it has not ended a read for a minute"));
        }
        None
    }

    /// Frees the memory of loads whose clients have not come back for them.
    pub(crate) fn expire_loads(&self) {
        self.shared.loads.lock().expire();
    }
}
