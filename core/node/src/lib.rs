//! A node lends memory to the store, and is the authority on what that memory holds.
//!
//! Clients write and read its values directly, naming each by key and version. The node seals a value
//! only when all of it has arrived, and checks every read, so a stale location costs a retry and never a
//! wrong byte. It asks the master for orders to drop values, and that request is also its heartbeat. A new
//! master gets the node's inventory. The orders may also have it fetch values from other nodes, or move them to
//! and from its disk. With a pool file, the next process takes over the values in memory.

mod announce;
mod continuity;
mod disk;
mod label;
mod membership;
mod registrar;
mod replication;
mod service;
mod table;
mod tier;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub use disk::{DiskConfig, format as disk_format, medium as disk_medium};
use futures_channel::mpsc;
use kvferry_dataplane::{Dataplane, Stack};
use kvferry_memory::{ByteSize, Pool, Region};
use kvferry_rpc::{
    Address, Call, MasterAddress, Masters, Operation, Peers, RequestOptions, Scope, Server, expand_home,
};
use kvferry_shard::{Driver, block_on, is_simulated, now};
use kvferry_wire::{
    Configuration, Configure, Done, Drain, Draining, Error, ErrorKind, Leave, NodeId, NodeInfo, Range,
    Result, Role, limits,
};
use parking_lot::Mutex;

use crate::disk::Disk;
use crate::disk::medium::Backing;
use crate::membership::{Membership, until_served};
use crate::service::NodeState;
use crate::table::Table;

/// If the goodbye is lost, the master only notices later, so the goodbye is not worth a long wait.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a killed process may take to unmap a large pool and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const DRAIN_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub master: MasterAddress,
    /// Where clients find this node. If the host is empty, `localhost` or a wildcard, the node uses the
    /// address of its route to the master.
    pub address: Address,
    pub capacity_bytes: u64,
    /// How long the start waits for the master.
    pub connect_timeout: Duration,
}

impl NodeConfig {
    /// The default wait is 3 seconds.
    pub fn new(master: impl Into<MasterAddress>, address: Address, capacity_bytes: u64) -> Self {
        Self { master: master.into(), address, capacity_bytes, connect_timeout: Duration::from_secs(3) }
    }
}

pub enum Storage {
    /// New memory, and a disk too if the master names one for its nodes.
    Memory,
    /// The program's own memory, which it gets back when the node is closed.
    Borrowed(Region),
    /// New memory, and a disk for the values that are evicted from it.
    WithDisk(DiskConfig),
    /// The same with a disk that is open already, and its limit as in [`DiskConfig`].
    WithMedium(Backing, Option<u64>),
    /// As the other storage, but its memory is in this file on tmpfs or hugetlbfs. The next node with that file takes over
    /// the values.
    InFile(PathBuf, Box<Storage>),
}

/// A running node. Dropping it leaves the store, with its values.
pub struct Node {
    address: Address,
    scope: Scope,
    server: Server,
    /// The first close takes this, which frees the pool.
    state: Mutex<Option<Arc<NodeState>>>,
}

impl Node {
    /// Returns once the master will place values here.
    pub fn start(network: &Stack, config: NodeConfig) -> Result<Self> {
        Self::start_on(network, config, Storage::Memory)
    }

    pub fn start_on(network: &Stack, config: NodeConfig, storage: Storage) -> Result<Self> {
        Self::start_named(network, config, storage, String::new())
    }

    /// Starts a node that puts can prefer by `name`, which is any text.
    pub fn start_named(network: &Stack, config: NodeConfig, storage: Storage, name: String) -> Result<Self> {
        limits::within(name.len() as u64, limits::NAME_BYTES, "bytes in a node's name")?;
        let scope = Scope::new("node", network.shards.clone());
        let masters = Masters::new(network, config.master.clone(), &scope);
        // Making the pool blocks, so that step cannot be a part of either future.
        let state = block_on(Self::configure(&masters, &scope, &config, storage))
            .and_then(|storage| Self::lend(network, &config, storage?, &scope, masters))
            .inspect_err(|_| scope.close())?;
        let dataplane = state.dataplane.clone();
        state.disk.iter().for_each(|disk| disk.adopt_orphans(network, &config));
        block_on(Self::join(network, config, name, scope.clone(), state))?.inspect_err(|_| {
            scope.close();
            dataplane.close();
        })
    }

    /// As [`start_on`](Self::start_on), on a simulated shard.
    pub async fn start_simulated(network: &Stack, config: NodeConfig, storage: Storage) -> Result<Self> {
        let scope = Scope::new("node", network.shards.clone());
        let masters = Masters::new(network, config.master.clone(), &scope);
        let start = async {
            let storage = Self::configure(&masters, &scope, &config, storage).await?;
            let state = Self::lend(network, &config, storage, &scope, masters)?;
            Self::join(network, config, String::new(), scope.clone(), state).await
        };
        start.await.inspect_err(|_| scope.close())
    }

    /// Asks the master whether to use a disk. That comes first, because the pool's size depends on it.
    async fn configure(
        masters: &Masters,
        scope: &Scope,
        config: &NodeConfig,
        storage: Storage,
    ) -> Result<Storage> {
        if let Storage::InFile(path, rest) = storage {
            return Ok(Storage::InFile(
                path,
                Box::pin(Self::configure(masters, scope, config, *rest)).await?.into(),
            ));
        }
        let Storage::Memory = storage else { return Ok(storage) };
        let (call, give_up) = (scope.call(2 * config.connect_timeout)?, now() + config.connect_timeout);
        masters.greet(&call, config.connect_timeout).await?;
        let ask = async || masters.ask(&call, RequestOptions::default(), Configure {}).await;
        let Configuration { disk, disk_bytes } = until_served(&call, give_up, ask).await?;
        if disk.is_empty() {
            return Ok(storage);
        }
        Ok(Storage::WithDisk(DiskConfig {
            folder: disk.into(),
            bytes: (disk_bytes > 0).then_some(disk_bytes),
        }))
    }

    fn lend(
        network: &Stack,
        config: &NodeConfig,
        storage: Storage,
        scope: &Scope,
        masters: Masters,
    ) -> Result<Arc<NodeState>> {
        let disk = Disk::open(&storage, config.capacity_bytes, network.shards.driver() == Driver::IoUring)?;
        let dataplane = Arc::new(Dataplane::new(network, scope, ["node"; 2]));
        let bytes = config.capacity_bytes.saturating_add(disk.as_ref().map_or(0, |disk| disk.transit_bytes));
        let pool_nodes = dataplane.pool_nodes().filter(|_| !matches!(storage, Storage::Borrowed(_)));
        let prepare = registrar::registrar(dataplane.clone(), scope.clone(), pool_nodes.is_some());
        let id = NodeId::random();
        let table = match storage {
            Storage::Borrowed(memory) => Table::new(id, Pool::on(memory, prepare)?),
            Storage::InFile(path, _) => take_over(id, &path, bytes, config.connect_timeout, prepare)
                .map_err(|error| error.during(format_args!("the pool file {path:?}")))?,
            _ => Table::new(id, Pool::new(bytes, network.local.is_some(), prepare)?),
        };
        if let Some(nodes) = pool_nodes {
            table.pool.prefault(nodes);
        }
        Ok(Arc::new(NodeState {
            pool: table.pool.clone(),
            index: table.index.clone(),
            table: Mutex::new(table),
            opens_rdma_to_tenants: network.is_dedicated,
            drain_end: Mutex::default(),
            dataplane,
            disk,
            masters,
            nodes: Peers::new(network, Role::Node, scope),
            serving_until: Mutex::new(now()),
            is_short: false.into(),
            has_left: false.into(),
            is_drained: false.into(),
            listed_in: 0.into(),
        }))
    }

    async fn join(
        network: &Stack,
        config: NodeConfig,
        name: String,
        scope: Scope,
        state: Arc<NodeState>,
    ) -> Result<Self> {
        let call = scope.call(2 * config.connect_timeout)?;
        let give_up = now() + config.connect_timeout;
        let route = state.masters.greet(&call, config.connect_timeout).await?;
        let announcement =
            call.bound(announce::choose(&network.endpoint_name(config.address), route)).await?;
        let server = Server::start(network, announcement.bind, state.clone())?;
        let address =
            Address { host: announcement.host, port: server.announced_port(announcement.bind.port()) };

        let ((assign, assignments), (promote, promotions)) = (mpsc::unbounded(), mpsc::unbounded());
        let (id, beside_master) = (state.table.lock().id(), announcement.beside_master);
        let info = NodeInfo { id, address: address.to_string(), beside_master, name };
        let mut membership = Membership::new(state.clone(), assign, promote, info);
        until_served(&call, give_up, async || membership.enter(&call).await).await?;
        let (replicator, replicator_call) = (state.clone(), call.clone());
        scope.spawn(0, move || replicator.replicate_all(replicator_call, assignments));
        if state.disk.is_some() {
            let (promoter, reporter, call) = (state.clone(), state.clone(), call.clone());
            scope.spawn(0, move || promoter.promote_all(promotions));
            scope.spawn(0, move || reporter.report_losses(call));
        }
        if !beside_master {
            let (node, state, call) = (state.table.lock().id(), state.clone(), call.clone());
            scope.spawn(0, async move || announce::have_checked(node, &state.masters, &call).await);
        }
        scope.spawn(0, move || membership.keep(call));
        tracing::info!(
            "node {address} lends {} to master {}",
            ByteSize(config.capacity_bytes),
            config.master
        );
        Ok(Self { address, scope, server, state: Mutex::new(Some(state)) })
    }

    /// What clients call this node, also when they prefer it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The address that it listens on.
    pub fn bound(&self) -> SocketAddr {
        self.server.address()
    }

    /// Stops taking values, and serves reads while its own are moved to other nodes. Returns how many found no room.
    /// Close the node afterwards, whatever the outcome.
    pub fn drain(&self) -> Operation<u64> {
        self.operation(async |state, call| {
            *state.drain_end.lock() = now().checked_add(call.remaining());
            loop {
                let node = state.table.lock().id();
                match state.masters.ask(&call, state.masters.patiently(), Drain { node }).await {
                    Ok(Draining { is_done: true, stranded }) => {
                        state.is_drained.store(stranded == 0, SeqCst);
                        return Ok(stranded);
                    }
                    // The master may be restarting, and then does not know the node until that has joined.
                    Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Unreachable) => {
                        call.pause(DRAIN_PAUSE).await.map_err(|_| error)?
                    }
                    Err(error) => return Err(error),
                    Ok(_) => {
                        call.pause(DRAIN_PAUSE).await.map_err(|ended| ended.during("moving its values"))?
                    }
                }
            }
        })
    }

    /// Drains for a limited time or until `interrupted`, and logs the outcome.
    pub fn drain_unless(&self, limit: Duration, interrupted: impl FnMut() -> bool) {
        if limit.is_zero() || !self.scope.process().is_current() {
            return;
        }
        let kept = self.state.lock().as_ref().map_or("", |state| match (&state.index, &state.disk) {
            (Some(_), _) => ", which stay in its pool file",
            (None, Some(_)) => ", which go to its disk",
            (None, None) => "",
        });
        let address = &self.address;
        match self.drain().timeout(limit).wait_unless(interrupted) {
            Ok(0) => tracing::info!("node {address} leaves, and other nodes have all of its values"),
            Ok(stranded) => {
                tracing::warn!(
                    "node {address} leaves with {stranded} values that no other has room for{kept}"
                )
            }
            Err(error) => {
                tracing::warn!("node {address} leaves with values that have not been moved{kept}: {error}")
            }
        }
    }

    /// Stops serving, and tells the master. What is only in its memory goes to its disk, if it has one.
    pub fn leave(&self) -> Operation<()> {
        let leave = async |state: Arc<NodeState>, call| {
            state.has_left.store(true, SeqCst);
            let node = state.table.lock().id();
            let told = state.masters.ask::<Done>(&call, RequestOptions::default(), Leave { node }).await;
            state.spill_all().await;
            told.map(drop)
        };
        self.operation(leave).timeout(LEAVE_TIMEOUT)
    }

    pub fn close(&self) {
        if !self.scope.process().is_current() || self.state.lock().is_none() {
            return;
        }
        if let Some(Err(error)) = (!is_simulated()).then(|| self.leave().wait()) {
            tracing::debug!("node {} left without a goodbye: {error}", self.address);
        }
        let state = self.state.lock().take();
        self.server.close();
        self.scope.close();
        let Some(state) = state else { return };
        state.dataplane.close();
        let drain_end = *state.drain_end.lock();
        state.disk.iter().for_each(|disk| disk.close(drain_end));
        state.masters.disconnect();
        state.nodes.disconnect();
    }

    fn operation<T, F>(&self, work: impl FnOnce(Arc<NodeState>, Call) -> F + Send + 'static) -> Operation<T>
    where
        F: Future<Output = Result<T>> + 'static,
    {
        // In a forked child the lock may be held for ever, and the operation fails before it begins.
        let state = self.scope.process().is_current().then(|| self.state.lock().clone()).flatten();
        let closed = || Error::new(ErrorKind::Closed, "the node is closed");
        self.scope.operation(async move |call| work(state.ok_or_else(closed)?, call).await)
    }
}

/// Opens a pool file, and lists the values that the last process left there.
fn take_over(
    id: NodeId,
    path: &Path,
    bytes: u64,
    wait: Duration,
    prepare: impl FnMut(Range) + Send + 'static,
) -> Result<Table> {
    // A simulated node's predecessor cannot run while this one waits.
    let (path, wait) =
        (expand_home(path)?, if is_simulated() { Duration::ZERO } else { wait.max(EXIT_TIMEOUT) });
    let (pool, index, values) = Pool::in_file(&path, bytes, wait, prepare)?;
    tracing::info!("the pool file {path:?} has {} values", values.len());
    Ok(Table::inherit(id, pool, index, values))
}

impl Drop for Node {
    fn drop(&mut self) {
        self.close();
        // Only a forked child still has the state. Its locks may be held by threads that the child lacks.
        std::mem::forget(self.state.get_mut().take());
    }
}
