//! A node's use of its disk: loading values for reads, promoting them, and telling the master of losses.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_channel::mpsc::UnboundedReceiver;
use futures_lite::StreamExt;
use kvferry_link::{Call, Masters, Terms};
use kvferry_shard::{now, sleep, timeout, warn_throttled};
use kvferry_wire::{Access, Done, ErrorKind, Keys, Lost, Status, Version};

use crate::disk::{Disk, Found, Loaded};
use crate::service::{Holdings, Objects, ROOM_TIMEOUT};

/// How long a request that needs memory waits for a healthy disk to take what was evicted for it.
const SPILL_PATIENCE: Duration = Duration::from_millis(300);
const RELIEF_INTERVAL: Duration = Duration::from_millis(20);
/// One request loads this share of the memory for transit at most, so that others can too.
const REQUEST_DIVISOR: u64 = 4;
/// How long a load waits for other readers to let go of that memory.
const LOAD_PATIENCE: Duration = Duration::from_secs(3);
const HANG: Duration = Duration::from_secs(2);
const PROMOTIONS_AT_ONCE: usize = 16;
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
const REPORT_PAUSE: Duration = Duration::from_millis(250);

impl Holdings {
    /// Waits until `release` completes, or the request that began waiting at `since` should look again.
    pub(crate) async fn wait_for_room(&self, bytes: u64, since: Instant, release: impl Future<Output = ()>) {
        let limit = match &self.disk {
            Some(disk) => {
                disk.relieve(bytes, now() - since >= SPILL_PATIENCE);
                RELIEF_INTERVAL
            }
            None => (since + ROOM_TIMEOUT).saturating_duration_since(now()),
        };
        timeout(limit, release).await;
    }

    pub(crate) fn disk_for(&self, statuses: &[Status]) -> Option<&Disk> {
        self.disk.as_ref().filter(|_| statuses.contains(&Status::Missing) && !self.has_left.load(SeqCst))
    }

    /// Fills in the missing values that are on the disk. Those that must wait for a later request are `Busy`.
    pub(crate) async fn load(
        &self,
        disk: &Disk,
        request: &Access,
        objects: &mut Objects,
        statuses: &mut [Status],
    ) {
        let (mut loads, mut budget) = (Vec::new(), disk.transit_bytes / REQUEST_DIVISOR);
        for (index, value) in request.values.iter().enumerate().filter(|(index, _)| objects[*index].is_none())
        {
            let key = Some(request.keys.get(index));
            let found = match loads.is_empty() {
                true => self.find_with_room(disk, key, value.version, value.size).await,
                false => disk.find(&self.pool, key, value.version, value.size <= budget),
            };
            match found {
                Found::Loaded(loaded) if loaded.object.memory.size() == value.size => {
                    budget = budget.saturating_sub(value.size);
                    loads.push((index, loaded));
                }
                // A frozen reader may keep its memory for ever, and a miss costs less than the call's timeout.
                Found::NoRoom if loads.is_empty() => {
                    return warn_throttled!(
                        "values on the disk are misses for now: slow or frozen readers have held the memory \
                         that they pass through for {LOAD_PATIENCE:?}"
                    );
                }
                Found::NoRoom => (statuses[index], budget) = (Status::Busy, 0),
                _ => {}
            }
        }
        for (index, loaded) in loads {
            let started = now();
            match disk.wait_for(loaded).await {
                Some(object) => {
                    // The master orders a promotion once, and its own load may have failed.
                    self.table.lock().promote(request.values[index].version, object.clone());
                    (objects[index], statuses[index]) = (Some(object), Status::Ok);
                }
                // The disk hangs, and the others would each take as long.
                None if now() - started > HANG => {
                    let busy = statuses.iter_mut().filter(|status| **status == Status::Busy);
                    return busy.for_each(|status| *status = Status::Missing);
                }
                None => {}
            }
        }
    }

    async fn find_with_room(&self, disk: &Disk, key: Option<&[u8]>, version: Version, bytes: u64) -> Found {
        let since = now();
        loop {
            let release = self.pool.next_release();
            match disk.find(&self.pool, key, version, true) {
                Found::NoRoom if now() < since + LOAD_PATIENCE => {
                    self.wait_for_room(bytes, since, release).await
                }
                found => return found,
            }
        }
    }

    /// One that cannot be promoted now is promoted by its next read.
    pub(crate) async fn promote_all(self: Arc<Self>, mut orders: UnboundedReceiver<Vec<Version>>) {
        let disk = self.disk.as_ref().expect("only a node with a disk promotes");
        while let Some(versions) = orders.next().await {
            for some in versions.chunks(PROMOTIONS_AT_ONCE) {
                let mut loads: Vec<(Version, Loaded)> = Vec::new();
                for &version in some.iter().filter(|version| self.table.lock().is_promoting(**version)) {
                    if let Found::Loaded(loaded) = self.find_with_room(disk, None, version, 0).await {
                        loads.push((version, loaded));
                    }
                }
                for (version, loaded) in loads {
                    if let Some(object) = disk.wait_for(loaded).await {
                        self.table.lock().promote(version, object);
                    }
                }
            }
        }
    }

    pub(crate) async fn report_losses(self: Arc<Self>, masters: Arc<Masters>, call: Call) {
        let disk = self.disk.as_ref().expect("only a node with a disk loses values");
        loop {
            let lost = disk.take_lost().await;
            while !self.report(&lost, &masters, &call).await {
                sleep(REPORT_PAUSE).await;
            }
        }
    }

    /// False if the master may not have heard.
    async fn report(&self, lost: &[(Version, Box<[u8]>)], masters: &Masters, call: &Call) -> bool {
        // An inventory that is on its way may still list them.
        let epoch = *self.listed_in.lock().await;
        let report = {
            let table = self.table.lock();
            let mut report = Lost { node: table.id(), epoch, keys: Keys::default(), versions: vec![] };
            for (version, key) in lost.iter().filter(|(version, _)| !table.has(*version)) {
                report.keys.push(&[], key);
                report.versions.push(*version);
            }
            report
        };
        let outcome = masters.ask::<Done>(&call.renewed(REPORT_TIMEOUT), Terms::default(), report).await;
        // A master that does not know the node will get an inventory without them.
        !outcome.is_err_and(|error| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout))
    }
}
