//! Serving clients' reads and writes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use kvferry_dataplane::{Dataplane, HeldValues, ValueStore, Work};
use kvferry_memory::{Allocation, Pool, PoolIndex};
use kvferry_rpc::{Call, Connection, Masters, Peers, RequestOptions, Service, Tenant, unserved};
use kvferry_shard::now;
use kvferry_wire::{Access, Body, Done, Error, ErrorKind, Message, Part, Result, Role, Served, Status};
use parking_lot::{Mutex, MutexGuard};

use crate::disk::Disk;
use crate::table::{Held, PutOptions, Table};

/// The master has made room for every write, but its orders to evict may still be on their way. This is
/// well below the second after which a client takes the node for frozen.
pub(crate) const ROOM_TIMEOUT: Duration = Duration::from_millis(500);
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause before a report that the master may not have heard is sent again.
pub(crate) const REPORT_PAUSE: Duration = Duration::from_millis(250);

/// What a node's shards share. Each takes the lock a few times a batch, and never during I/O.
pub(crate) struct NodeState {
    pub(crate) pool: Arc<Pool>,
    /// That of its pool file, if it has one.
    pub(crate) index: Option<Arc<PoolIndex>>,
    pub(crate) dataplane: Arc<Dataplane>,
    /// Whether a caller with a tenant's token may use RDMA.
    pub(crate) opens_rdma_to_tenants: bool,
    pub(crate) masters: Masters,
    /// The other nodes, which it fetches values from.
    pub(crate) nodes: Arc<Peers>,
    pub(crate) table: Mutex<Table>,
    /// After this the master may have expelled the node, and removed keys without telling it.
    pub(crate) serving_until: Mutex<Instant>,
    /// Whether a write has waited in vain for room that the master had made.
    pub(crate) is_short: AtomicBool,
    /// It is about to tell the master so, and removals will then no longer wait for it.
    pub(crate) has_left: AtomicBool,
    /// Other nodes have all of the values in its memory.
    pub(crate) is_drained: AtomicBool,
    /// When the time for its drain is up, once it has begun one.
    pub(crate) drain_end: Mutex<Option<Instant>>,
    pub(crate) disk: Option<Disk>,
    /// The epoch of the last master that the node has joined. It is locked while the node lists its values.
    pub(crate) listed_in: futures_util::lock::Mutex<u64>,
}

impl Drop for NodeState {
    /// The table's values stay in the pool file, for the next process.
    fn drop(&mut self) {
        self.index.iter().for_each(|index| index.close());
    }
}

impl NodeState {
    /// A tenant may move its own values, but never through a mapping of the pool, which has everyone's.
    fn authorise(&self, tenant: &Tenant, request: &Message) -> Result<()> {
        match request {
            Message::Access(access) if !access.mapped => tenant.check_keys(access.keys.iter()),
            Message::ExchangePorts(_) | Message::ConnectQp(_) | Message::Disconnect(_) => {
                // This is the answer of a node that has no RDMA.
                if self.opens_rdma_to_tenants { Ok(()) } else { Err(unserved(request, Role::Node)) }
            }
            other => Err(tenant.refusal(other)),
        }
    }

    /// What the master may fill. A stalled client keeps dropped values in the pool, and others must then make
    /// way in their place.
    pub(crate) fn capacity_bytes(&self) -> u64 {
        let (transit, backlog) =
            self.disk.as_ref().map_or((0, 0), |disk| (disk.transit_bytes, disk.backlog_bytes()));
        let lingering = self.pool.lingering_bytes().saturating_sub(backlog);
        let is_short = self.is_short.fetch_and(lingering > 0, Relaxed);
        self.pool.capacity_bytes().saturating_sub(transit + if is_short { lingering } else { 0 })
    }

    /// Tells the master which values the node has gained or lost.
    pub(crate) async fn report(&self, call: &Call, report: impl Body) -> Result<Done> {
        self.masters.ask(&call.renewed(REPORT_TIMEOUT), RequestOptions::default(), report).await
    }

    fn table_for(&self, request: &Access) -> Result<MutexGuard<'_, Table>> {
        let refuse = |why| Err(Error::new(ErrorKind::Unreachable, why));
        let table = self.table.lock();
        if table.id() != request.node {
            return refuse(
                "another node has its address now; it has restarted, or two nodes announce the same",
            );
        }
        if now() >= *self.serving_until.lock() {
            return refuse("it has lost touch with the master and is not serving");
        }
        Ok(table)
    }

    fn find(&self, request: &Access) -> Result<Vec<Held>> {
        let table = self.table_for(request)?;
        // Missing, and not an error, so that a reader goes on to the value's new holders with no complaint.
        let has_left = self.has_left.load(SeqCst);
        let read =
            |(key, value): (_, &_)| table.read(key, *value).filter(|_| !has_left).ok_or(Status::Missing);
        Ok(request.keys.iter().zip(&request.values).map(read).collect())
    }

    /// Says which values it has, and loads none.
    fn confirm(&self, request: &Access) -> Result<Served> {
        let found = self.find(request)?;
        let disk = self.disk_for(&found);
        let is_on_disk =
            |index| disk.is_some_and(|it| it.has(request.keys.get(index), request.values[index]));
        let status = |index: usize| {
            if found[index].is_ok() || is_on_disk(index) { Status::Ok } else { Status::Missing }
        };
        Ok(Served { statuses: (0..found.len()).map(status).collect() })
    }

    async fn admit(&self, request: &Access) -> Result<Vec<Held>> {
        let is_waiting = |held: &Held| matches!(held, Err(Status::NoSpace));
        let mut values = vec![Err(Status::NoSpace); request.values.len()];
        let (since, options) = (now(), PutOptions { pin: request.pin, replicas: request.replicas });
        loop {
            let release = self.pool.next_release();
            {
                let mut table = self.table_for(request)?;
                for (index, held) in values.iter_mut().enumerate().filter(|(_, held)| is_waiting(held)) {
                    *held = table.admit(request.keys.get(index), request.values[index], options);
                }
            }
            if !values.iter().any(is_waiting) {
                return Ok(values);
            }
            if now() >= since + ROOM_TIMEOUT {
                // The room is on its way while the disk is taking what was evicted.
                if self.disk.as_ref().is_some_and(|disk| disk.backlog_bytes() > 0) {
                    values.iter_mut().filter(|it| is_waiting(it)).for_each(|it| *it = Err(Status::Busy));
                }
                self.is_short.store(true, Relaxed);
                return Ok(values);
            }
            let waiting = request.values.iter().zip(&values).filter(|(_, held)| is_waiting(held));
            self.wait_for_room(waiting.map(|(value, _)| value.size).sum(), since, release).await;
        }
    }
}

impl ValueStore for NodeState {
    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn hold<'a>(&'a self, request: &'a Access) -> Work<'a, Box<dyn HeldValues + 'a>> {
        Box::pin(async move {
            let mut values = if request.write { self.admit(request).await? } else { self.find(request)? };
            if let Some(disk) = self.disk_for(&values).filter(|_| !request.write) {
                Box::pin(self.load(disk, request, &mut values)).await;
            }
            Ok(Box::new(HeldRequest { node: self, request, values }) as _)
        })
    }
}

/// The values of a read or a write, while their bytes move.
struct HeldRequest<'a> {
    node: &'a NodeState,
    request: &'a Access,
    values: Vec<Held>,
}

impl HeldValues for HeldRequest<'_> {
    fn statuses(&self) -> Vec<Status> {
        self.values.iter().map(|held| held.as_ref().map_or_else(|status| *status, |_| Status::Ok)).collect()
    }

    fn memory(&self, value: usize) -> Option<&Allocation> {
        self.values[value].as_ref().ok().map(|object| &object.memory)
    }

    fn awaited(&self) -> Vec<bool> {
        let table = self.node.table.lock();
        let is_awaited = |part: &Part| {
            let version = self.request.values[part.value as usize].version;
            self.values[part.value as usize].as_ref().is_ok_and(|object| table.awaits(version, object, part))
        };
        self.request.parts.iter().map(is_awaited).collect()
    }

    /// For a write, seals each value whose last part this was.
    fn finish(&self) -> Result<Vec<Status>> {
        let mut statuses = self.statuses();
        if !self.request.write {
            return Ok(statuses);
        }
        // A value that was whole already counts as written.
        statuses.iter_mut().filter(|status| **status == Status::Exists).for_each(|it| *it = Status::Ok);
        let mut table = self.node.table_for(self.request)?;
        for part in &self.request.parts {
            let index = part.value as usize;
            if let Ok(object) = &self.values[index] {
                statuses[index] = table.received(self.request.values[index].version, object, part);
            }
        }
        Ok(statuses)
    }
}

impl Service for NodeState {
    const ROLE: Role = Role::Node;

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        connection.tenant().map(|tenant| self.authorise(tenant, &request)).transpose()?;
        match request {
            Message::Access(access) if access.parts.is_empty() && !access.write => {
                connection.send(&self.confirm(&access)?, &[]).await
            }
            Message::Trial(mut trial) => {
                // Only this node knows by which address it reaches the nodes on the master's host.
                for peer in &mut trial.peers {
                    peer.address = self.masters.address_of(peer)?.to_string();
                }
                self.dataplane.serve(trial.into(), Some(self), connection).await
            }
            other => self.dataplane.serve(other, Some(self), connection).await,
        }
    }
}
