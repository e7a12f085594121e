//! The store's client: one put path and one get path, both batched and scatter/gather.
//!
//! A **put** claims versions and room at the master, writes to the nodes, and commits. A **get** looks the
//! keys up and asks their nodes for those versions. Each step is one message for each peer, or one for each
//! stripe when the bytes are many. A key whose step failed goes round again by itself, so every key has its
//! own result.

mod aborts;
mod batch;
mod confirm;
mod fetch;
mod get;
mod health;
mod lookup;
mod meters;
mod put;
mod transfer;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

pub use fetch::Fetched;
pub use get::Wanted;
use kvferry_dataplane::{Dataplane, Stack};
use kvferry_memory::{Buffers, Region};
use kvferry_rpc::{Call, MasterAddress, Masters, Operation, Peer, Peers, Priority, RequestOptions, Scope};
use kvferry_shard::{HostId, Readable, Writable, now};
use kvferry_wire::{
    Body, DEFAULT_TENANT, Done, Error, ErrorKind, Inspect, Intent, KeyList, Keys, ListKeys, ListNodes,
    Lookup, NodeId, NodeInfo, Nodes, Prompt, Remove, RemoveAll, RemoveMatching, Reply, Report, Result, Role,
    SetQuota, limits,
};
pub use lookup::Location;
use parking_lot::{Mutex, RwLock};
pub use put::PutOptions;

use crate::aborts::Aborts;
use crate::get::Get;
use crate::meters::ClientMeters;

/// One result for each key of a batch, in order.
pub type Outcomes<T> = Vec<Result<T>>;

#[derive(Clone, Debug)]
pub struct ClientConfig {
    pub master: MasterAddress,
    /// Tenants share the pool and see only their own keys. If it is empty, a tenant's token gives the name.
    pub tenant: String,
    /// How long the start waits for the master.
    pub connect_timeout: Duration,
}

impl ClientConfig {
    /// The default tenant, and the default wait of 3 seconds.
    pub fn new(master: impl Into<MasterAddress>) -> Self {
        Self { master: master.into(), tenant: String::new(), connect_timeout: Duration::from_secs(3) }
    }
}

pub struct Client(Arc<Session>);

/// What a client's operations share.
struct Session {
    scope: Scope,
    /// In front of every key.
    prefix: Vec<u8>,
    masters: Masters,
    nodes: Arc<Peers>,
    /// The nodes that are avoided until they answer again.
    sick: Arc<RwLock<BTreeSet<NodeId>>>,
    aborts: Mutex<Aborts>,
    host: HostId,
    /// How many claims it has sent.
    claims: AtomicU32,
    reports_prompts: AtomicBool,
    dataplane: Dataplane,
    meters: ClientMeters,
}

impl Client {
    pub fn connect(network: &Stack, config: ClientConfig) -> Result<Self> {
        let wait = config.connect_timeout;
        let client = Self::new(network, config)?;
        client
            .operation(async move |session, call| session.masters.greet(&call, wait).await)
            .timeout(2 * wait)
            .wait()?;
        Ok(client)
    }

    /// Does not wait for the master.
    pub fn new(network: &Stack, config: ClientConfig) -> Result<Self> {
        let prefix = kvferry_wire::tenant_prefix(tenant_for(&config.tenant, network.admission.tenant())?)?;
        let scope = Scope::new("store", network.shards.clone());
        Ok(Self(Arc::new(Session {
            prefix,
            masters: Masters::new(network, config.master, &scope),
            nodes: Peers::new(network, Role::Node, &scope),
            sick: Arc::default(),
            aborts: Mutex::default(),
            host: HostId::current(),
            claims: AtomicU32::default(),
            reports_prompts: AtomicBool::default(),
            dataplane: Dataplane::new(network, &scope, ["client"; 2]),
            meters: ClientMeters::new(&network.meters),
            scope,
        })))
    }

    /// Lets RDMA move the bytes of these buffers in place, which spares a copy. All of them or none.
    pub fn register(&self, regions: Vec<Region>) -> Result<()> {
        self.0.dataplane.register(regions)
    }

    pub fn unregister(&self, addresses: &[u64]) -> Result<()> {
        self.0.dataplane.unregister(addresses)
    }

    /// Stores values. `buffers` holds them end to end. Once a key's result is `Ok`, every client can read it.
    pub fn put(
        &self,
        keys: Keys,
        sizes: Vec<u64>,
        buffers: Buffers<Readable>,
        options: PutOptions,
    ) -> Operation<Outcomes<()>> {
        self.operation(async move |session, call| {
            let started = now();
            let outcomes = put::put(&session, &call, &keys, &sizes, buffers, &options).await;
            session.meters.put.note(started, keys.len(), &outcomes, |key, existed| (*existed, sizes[key]));
            Ok(outcomes?.into_iter().map(|outcome| outcome.map(drop)).collect())
        })
    }

    /// Loads values, and gives the number of bytes for each key, or `None` if it is absent. `buffers` holds
    /// what is wanted of each key end to end. `known` spares the lookup, if it came from [`locate`] for the
    /// same keys. A key that fails may have changed its own buffers.
    ///
    /// [`locate`]: Self::locate
    pub fn get(
        &self,
        keys: Keys,
        wanted: Vec<Wanted>,
        buffers: Buffers<Writable>,
        intent: Intent,
        known: Option<Vec<Location>>,
    ) -> Operation<Outcomes<Option<u64>>> {
        self.load(keys, wanted, buffers, intent, known, true)
    }

    /// As [`get`](Self::get), but only the very values that were located, so that several calls never mix the
    /// parts of two. A key that has another value by now fails as `NotFound`.
    pub fn get_located(
        &self,
        keys: Keys,
        wanted: Vec<Wanted>,
        buffers: Buffers<Writable>,
        locations: Vec<Location>,
    ) -> Operation<Outcomes<Option<u64>>> {
        self.load(keys, wanted, buffers, Intent::Probe, Some(locations), false)
    }

    /// Loads the values if they are small together, and otherwise only locates them.
    pub fn fetch(&self, keys: Keys, intent: Intent) -> Operation<Outcomes<Option<Fetched>>> {
        self.operation(async move |session, call| {
            let (started, outcomes) = (now(), fetch::fetch(&session, &call, &keys, intent).await);
            fetch::note(&session.meters.get, started, keys.len(), &outcomes);
            outcomes
        })
    }

    pub fn exists(&self, keys: Keys, intent: Intent) -> Operation<Outcomes<bool>> {
        self.operation(async move |session, call| {
            let is_reported = session.reports_prompts.load(Relaxed);
            let request = |keys| Lookup { keys, intent, locate: false, is_reported }.into();
            let (started, outcomes) = (now(), lookup::ask_about(&session, &call, &keys, request).await);
            session.meters.lookup.note(started, keys.len(), &outcomes, |_, found| (*found, 0));
            outcomes
        })
    }

    pub fn locate(&self, keys: Keys, intent: Intent) -> Operation<Outcomes<Option<Location>>> {
        self.operation(async move |session, call| {
            let (started, outcomes) = (now(), lookup::locate_all(&session, &call, &keys, intent).await);
            session.meters.lookup.note(started, keys.len(), &outcomes, |_, found| (found.is_some(), 0));
            outcomes
        })
    }

    /// Gives whether each key was there. Once this ends, no client can read the removed values. Without
    /// `force`, a leased key stays and is an error.
    pub fn remove(&self, keys: Keys, force: bool) -> Operation<Outcomes<bool>> {
        self.operation(async move |session, call| {
            let request = |keys| Remove { keys, force }.into();
            let (started, outcomes) = (now(), lookup::ask_about(&session, &call, &keys, request).await);
            session.meters.remove.note(started, keys.len(), &outcomes, |_, found| (*found, 0));
            outcomes
        })
    }

    /// Removes this tenant's keys, and gives their number. Without `force`, leased keys stay.
    pub fn remove_all(&self, force: bool) -> Operation<u64> {
        self.operation(async move |session, call| {
            let request = RemoveAll { prefix: session.prefix.clone(), force };
            Ok(session.ask_master::<Done>(&call, request).await?.count)
        })
    }

    /// As [`remove_all`](Self::remove_all), for the keys in which a regular expression occurs.
    pub fn remove_matching(&self, pattern: String, force: bool) -> Operation<u64> {
        self.operation(async move |session, call| {
            limits::within(pattern.len() as u64, limits::PATTERN_BYTES, "bytes in a pattern")?;
            let request = RemoveMatching { prefix: session.prefix.clone(), pattern, force };
            Ok(session.ask_master::<Done>(&call, request).await?.count)
        })
    }

    /// Lists some of this tenant's keys in which a regular expression occurs, or of all if that is empty. The first
    /// cursor is zero, and so is the one after the last. Keys that come or go between two calls may be missed.
    pub fn list_keys(&self, pattern: String, cursor: u32) -> Operation<KeyList> {
        self.operation(async move |session, call| {
            limits::within(pattern.len() as u64, limits::PATTERN_BYTES, "bytes in a pattern")?;
            session.ask_master(&call, ListKeys { prefix: session.prefix.clone(), pattern, cursor }).await
        })
    }

    /// Says that this client calls [`report_prompt`](Self::report_prompt), so its checks are not counted as prompts.
    pub fn begin_reporting_prompts(&self) {
        self.0.reports_prompts.store(true, Relaxed);
    }

    /// Tells the master what became of a prompt. The tenant's prefix is added here, also to the keys.
    pub fn report_prompt(&self, prompt: Prompt) -> Operation<()> {
        self.operation(async move |session, call| {
            let batch = batch::Batch::<()>::new(&session, &prompt.keys)?;
            let (prefix, keys) = (session.prefix.clone(), batch.qualified(&batch.open()));
            drop(batch);
            session.ask_master::<Done>(&call, Prompt { prefix, keys, ..prompt }).await.map(drop)
        })
    }

    /// The address of each node that lends memory.
    pub fn nodes(&self) -> Operation<Vec<String>> {
        self.operation(async move |session, call| {
            let Nodes { nodes } = session.ask_master(&call, ListNodes {}).await?;
            Ok(nodes.into_iter().map(|node| node.address).collect())
        })
    }

    /// The master's overview of the store, as JSON.
    pub fn report(&self) -> Operation<String> {
        self.operation(async move |session, call| {
            Ok(session.ask_master::<Report>(&call, Inspect {}).await?.json)
        })
    }

    /// Sets any tenant's quota. `None` leaves it the one in the master's quota file, if there is one.
    pub fn set_quota(&self, tenant: &str, bytes: Option<std::num::NonZero<u64>>) -> Operation<()> {
        let request = SetQuota { tenant: tenant.into(), bytes: bytes.map_or(0, u64::from) };
        self.operation(async move |session, call| session.ask_master::<Done>(&call, request).await.map(drop))
    }

    /// Ends the operations under way. On return no transfer touches any buffer.
    pub fn close(&self) {
        self.0.scope.close();
        self.0.flush_aborts();
        self.0.dataplane.close();
        self.0.masters.disconnect();
        self.0.nodes.disconnect();
    }

    fn load(
        &self,
        keys: Keys,
        wanted: Vec<Wanted>,
        buffers: Buffers<Writable>,
        intent: Intent,
        known: Option<Vec<Location>>,
        follows: bool,
    ) -> Operation<Outcomes<Option<u64>>> {
        self.operation(async move |session, call| {
            let (started, get) = (now(), Get::new(&session, &call, &keys, &wanted, buffers, follows));
            let outcomes = async { get?.run(intent, known).await }.await;
            session.meters.get.note(started, wanted.len(), &outcomes, |key, got| {
                (got.is_some(), got.unwrap_or_else(|| wanted[key].buffer_bytes()))
            });
            outcomes
        })
    }

    fn operation<T, F>(&self, work: impl FnOnce(Arc<Session>, Call) -> F + Send + 'static) -> Operation<T>
    where
        F: Future<Output = Result<T>> + 'static,
    {
        let session = self.0.clone();
        self.0.scope.operation(|call| work(session, call))
    }
}

/// The tenant of a client that was configured with one name and has the token of another, or the cluster's.
fn tenant_for<'a>(configured: &'a str, of_token: Option<&'a str>) -> Result<&'a str> {
    match of_token {
        Some(name) if configured.is_empty() && name != DEFAULT_TENANT => Ok(name),
        Some(name) if !configured.is_empty() && name != configured => {
            let message = format!(
                "the token opens only the keys of the tenant {name:?}, and not those of {configured:?}"
            );
            Err(Error::new(ErrorKind::Denied, message))
        }
        _ => Ok(configured),
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

impl Session {
    async fn ask_master<R: Reply>(&self, call: &Call, request: impl Body) -> Result<R> {
        // A lookup must not wait behind claims and removals, which the master may hold.
        let priority = match request.name() {
            "Lookup" => Priority::Load,
            "Prompt" => Priority::Background,
            _ => Priority::Control,
        };
        self.masters.ask(call, RequestOptions { priority, ..self.masters.patiently() }, request).await
    }

    fn node(&self, info: &NodeInfo) -> Result<Arc<Peer>> {
        Ok(self.nodes.get(&self.masters.address_of(info)?))
    }
}
