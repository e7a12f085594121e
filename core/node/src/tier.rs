//! A node's use of its disk: loading values for reads, promoting them, saving them when it leaves, and telling the master of losses.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_channel::mpsc::UnboundedReceiver;
use futures_lite::StreamExt;
use futures_lite::future::yield_now;
use kvferry_rpc::Call;
use kvferry_shard::{now, sleep, sleep_until, timeout};
use kvferry_wire::{Access, ErrorKind, Keys, Lost, Status, Version};

use crate::disk::{Disk, Found, Loaded};
use crate::service::{NodeState, REPORT_PAUSE, ROOM_TIMEOUT};
use crate::table::{Held, Object, SLICE};

/// How long a request that needs memory waits for a healthy disk to take what was evicted for it.
const SPILL_TIMEOUT: Duration = Duration::from_millis(300);
const SHED_INTERVAL: Duration = Duration::from_millis(20);
/// One request loads this share of the memory for transit at most, so that others can too.
const REQUEST_DIVISOR: u64 = 4;
/// How long a request waits for that memory and for the disk. The rest is `Busy`, so that the client can try a replica.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1);
/// Keeps a client that retries at once from spinning on loads that fail at once, as they do without descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(2);
const PROMOTIONS_AT_ONCE: usize = 16;

impl NodeState {
    /// Waits until `release` completes, or the request that began waiting at `since` should look again.
    pub(crate) async fn wait_for_room(&self, bytes: u64, since: Instant, release: impl Future<Output = ()>) {
        let limit = match &self.disk {
            Some(disk) => {
                disk.shed_backlog(bytes, now() - since >= SPILL_TIMEOUT);
                SHED_INTERVAL
            }
            None => (since + ROOM_TIMEOUT).saturating_duration_since(now()),
        };
        timeout(limit, release).await;
    }

    /// The disk, if it is worth looking there for some of these values.
    pub(crate) fn disk_for(&self, values: &[Held]) -> Option<&Disk> {
        self.disk.as_ref().filter(|_| values.iter().any(Held::is_err) && !self.has_left.load(SeqCst))
    }

    /// Fills in the missing values that are on the disk. Those that must wait for a later request are `Busy`.
    pub(crate) async fn load(&self, disk: &Disk, request: &Access, values: &mut [Held]) {
        let started = now();
        let wanted: Vec<_> = (0..values.len()).filter(|index| values[*index].is_err()).collect();
        let begin = || self.begin_loads(disk, request, &wanted);
        for (index, loaded) in self.with_room(disk, started + LOAD_TIMEOUT, begin).await {
            // The master orders a promotion once and its own load may have failed, so a read promotes too.
            values[index] = self.promote(disk, loaded, started + LOAD_TIMEOUT).await.ok_or(Status::Missing);
        }
        for (index, held) in values.iter_mut().enumerate().filter(|(_, held)| held.is_err()) {
            // Under this lock a value does not move between the table and the disk.
            let (table, key, value) = (self.table.lock(), request.keys.get(index), request.values[index]);
            *held = match table.read(key, value) {
                Some(object) => Ok(object),
                None if disk.has(key, value) => Err(Status::Busy),
                None => Err(Status::Missing),
            };
        }
        if values.iter().all(Held::is_err) && values.iter().any(|held| matches!(held, Err(Status::Busy))) {
            sleep_until(started + RETRY_PAUSE).await;
        }
    }

    /// Waits for a load, and keeps its value in memory if the master has ordered that.
    async fn promote(&self, disk: &Disk, loaded: Loaded, deadline: Instant) -> Option<Arc<Object>> {
        let version = loaded.version;
        disk.wait_for(loaded, deadline).await.inspect(|it| self.table.lock().promote(version, it.clone()))
    }

    /// Begins to load as many `wanted` values as one request may. Returns `None` if there is no memory for any.
    fn begin_loads(&self, disk: &Disk, request: &Access, wanted: &[usize]) -> Option<Vec<(usize, Loaded)>> {
        let (mut loads, mut budget, mut lacks_room) =
            (Vec::new(), disk.transit_bytes / REQUEST_DIVISOR, false);
        for &index in wanted {
            let value = request.values[index];
            let may_load = !lacks_room && (loads.is_empty() || value.size <= budget);
            match disk.find(&self.pool, Some(request.keys.get(index)), value.version, may_load) {
                Found::Loaded(loaded) if loaded.object.memory.size() == value.size => {
                    budget = budget.saturating_sub(value.size);
                    loads.push((index, loaded));
                }
                Found::NoRoom => lacks_room = true,
                _ => {}
            }
        }
        (!lacks_room || !loads.is_empty()).then_some(loads)
    }

    /// Repeats `begin` whenever memory is freed, until it gives loads or time is up. A read drops no value to make room.
    async fn with_room<T: Default>(
        &self,
        disk: &Disk,
        deadline: Instant,
        begin: impl Fn() -> Option<T>,
    ) -> T {
        loop {
            let release = self.pool.next_release();
            match begin() {
                None if now() < deadline => {
                    disk.expire_loads();
                    timeout(SHED_INTERVAL, release).await;
                }
                loads => return loads.unwrap_or_default(),
            }
        }
    }

    /// Carries out the orders to promote. A value that cannot be promoted now is promoted by its next read.
    pub(crate) async fn promote_all(self: Arc<Self>, mut orders: UnboundedReceiver<Vec<Version>>) {
        let disk = self.disk.as_ref().expect("only a node with a disk promotes");
        while let Some(versions) = orders.next().await {
            for some in versions.chunks(PROMOTIONS_AT_ONCE) {
                let (mut loads, deadline) = (Vec::new(), now() + LOAD_TIMEOUT);
                for &version in some.iter().filter(|version| self.table.lock().is_promoting(**version)) {
                    let begin = || match disk.find(&self.pool, None, version, true) {
                        Found::Loaded(loaded) => Some(vec![loaded]),
                        Found::Missing => Some(vec![]),
                        Found::NoRoom => None,
                    };
                    loads.extend(self.with_room(disk, deadline, begin).await);
                }
                for loaded in loads {
                    self.promote(disk, loaded, now() + LOAD_TIMEOUT).await;
                }
            }
        }
    }

    /// Hands every value to the disk, which writes them while it closes. They also stay in a pool file, but that may be
    /// about to go with its host or its pod.
    pub(crate) async fn spill_all(&self) {
        let Some(disk) = self.disk.as_ref().filter(|_| !self.is_drained.load(SeqCst)) else { return };
        // The table stays locked, so that an order to drop a value finds it in memory or on the disk too.
        let spill_slice = |after| {
            let table = self.table.lock();
            table.sealed_after(after).take(SLICE).fold(None, |_, (version, object)| {
                disk.spill(version, object.clone());
                Some(version)
            })
        };
        let mut after = None;
        while let Some(last) = spill_slice(after) {
            after = Some(last);
            yield_now().await;
        }
    }

    /// Waits for a limited time until the disk has written most of what waits, so that other nodes' values leave memory
    /// for this node's own.
    pub(crate) async fn await_short_backlog(&self) {
        let (Some(disk), give_up) = (&self.disk, now() + BACKLOG_TIMEOUT) else { return };
        while disk.backlog_bytes() > disk.transit_bytes / REQUEST_DIVISOR && now() < give_up {
            timeout(SHED_INTERVAL, self.pool.next_release()).await;
        }
    }

    pub(crate) async fn report_losses(self: Arc<Self>, call: Call) {
        let disk = self.disk.as_ref().expect("only a node with a disk loses values");
        loop {
            let lost = disk.take_lost().await;
            while !self.report_lost(&lost, &call).await {
                sleep(REPORT_PAUSE).await;
            }
        }
    }

    /// Reports lost values. Returns false if the master may not have heard.
    async fn report_lost(&self, lost: &[(Version, Box<[u8]>)], call: &Call) -> bool {
        // This waits for any inventory that is on its way, since that may still list the lost values.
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
        let outcome = self.report(call, report).await;
        // A master that does not know the node will get an inventory without them.
        !outcome.is_err_and(|error| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout))
    }
}
