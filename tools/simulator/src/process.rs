//! Masters, nodes, clients and engines as they are shipped, each on a simulated shard.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use event_listener::Event;
use fastrand::Rng;
use futures_util::future::join;
use kvferry_client::{Client, ClientConfig};
use kvferry_dataplane::Stack;
use kvferry_master::{Candidacy, Master, Persistence, Policy};
use kvferry_node::disk_medium::Backing;
use kvferry_node::{Node, NodeConfig, Storage};
use kvferry_rpc::{Admission, Election, MasterAddress, Network};
use kvferry_shard::{Latch, SimulatedShard, now, sleep, sleep_until};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::drive::Drive;
use crate::election::{Ledger, Remote};
use crate::engine::{self, Target};
use crate::history::History;
use crate::layout::{Pid, address_of, host_of};
use crate::network::{Plug, Switch};
use crate::scenario::{Disks, LEASE, Scenario, among};
use crate::state::State;
use crate::user::User;
use crate::{audit, handoff, workload};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// A master's calendar is off by up to this.
const MOST_CLOCK_ERROR: Duration = Duration::from_secs(3600);

// What the calendar of the master that is starting says.
thread_local!(static CALENDAR: Cell<u64> = const { Cell::new(0) });

/// What the processes of one world have in common.
pub struct Stage {
    pub scenario: Scenario,
    pub switch: Arc<Switch>,
    pub ledger: Arc<Mutex<Ledger>>,
    pub state: Arc<State>,
    pub drives: Vec<Arc<Drive>>,
    /// A folder on tmpfs for the pool files, which are real.
    pub pool_folder: Option<TempDir>,
    /// How often a master with no standby has started.
    pub starts: AtomicU64,
    /// The nodes that have joined, and have not been told to stop or been killed since.
    pub serving: Mutex<BTreeSet<Pid>>,
    pub targets: Mutex<BTreeMap<Pid, Target>>,
    pub history: Mutex<History>,
    pub stop_working: Latch,
}

impl Stage {
    pub fn with_target<T>(&self, pid: Pid, visit: impl FnOnce(&mut Target) -> T) -> T {
        visit(self.targets.lock().entry(pid).or_default())
    }

    pub fn pool_file(&self, pid: Pid) -> Option<PathBuf> {
        Some(self.pool_folder.as_ref()?.path().join(pid.to_string()))
    }

    /// How many masters have led so far.
    pub fn reign(&self) -> u64 {
        self.starts.load(Relaxed) + self.ledger.lock().terms
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Program {
    Master,
    Node,
    Engine,
    Handoff,
    Prepare,
    Work,
    Audit,
    AuditAfterRestart,
}

pub struct Process {
    pub shard: SimulatedShard,
    pub signals: Arc<Signals>,
}

#[derive(Default)]
pub struct Signals {
    /// How often it has been frozen. No call can end meanwhile.
    pub freezes: AtomicU64,
    /// What a node was last told: whether to drain, and when to start again.
    stop: Mutex<Option<(bool, Instant)>>,
    stopping: Event,
    pub has_ended: Latch,
}

impl Signals {
    pub fn stop(&self, drains: bool, until: Instant) {
        *self.stop.lock() = Some((drains, until));
        self.stopping.notify(1);
    }
}

pub struct Context {
    pub stage: Arc<Stage>,
    pub pid: Pid,
    pub network: Stack,
    pub signals: Arc<Signals>,
}

impl Process {
    pub fn start(stage: &Arc<Stage>, pid: Pid, program: Program, random: Rng) -> Self {
        let (shard, signals) =
            (SimulatedShard::new().expect("there are descriptors"), Arc::<Signals>::default());
        let network = Network::new(
            shard.shards().clone(),
            Arc::new(Plug { switch: stage.switch.clone(), pid }),
            Admission::Open,
        );
        let network = Stack::new(network).with(|_| Arc::new(kvferry_tcp::TcpBackend));
        let context = Context { stage: stage.clone(), pid, network, signals: signals.clone() };
        shard.shards().spawn(0, async move || {
            if let Err(violation) = context.run(program, random).await {
                context.stage.history.lock().fail(violation);
            }
            context.signals.has_ended.set();
        });
        Self { shard, signals }
    }
}

impl Context {
    async fn run(&self, program: Program, mut random: Rng) -> Result<(), String> {
        match program {
            Program::Master => self.lead(random).await,
            Program::Node => self.lend(random).await,
            Program::Engine => self.linger(engine::run(self, random).await?).await,
            Program::Handoff => self.linger(handoff::run(self, random).await?).await,
            Program::Prepare => workload::prepare(&self.user()).await?,
            Program::Work => {
                let user = self.user();
                join(workload::work(&user, random.fork()), workload::work(&user, random)).await;
            }
            Program::Audit => {
                let user = self.user();
                audit::audit(&user, random).await?;
                if self.stage.scenario.disks == Disks::Large {
                    audit::note_values_on_disks(&user).await?;
                }
            }
            Program::AuditAfterRestart => audit::check_values_on_disks(&self.user()).await?,
        }
        Ok(())
    }

    /// Reports that the program has ended, but keeps what its peers still use.
    async fn linger<T>(&self, _kept: T) {
        self.signals.has_ended.set();
        pending().await
    }

    async fn lead(&self, mut random: Rng) {
        let address = address_of(self.pid);
        let (persistence, clock): (_, fn() -> u64) = match self.election() {
            // Elected masters must not depend on their calendars.
            Some(election) => {
                (Persistence::Elected(Candidacy { election, address: address.into(), lease: LEASE }), || 1)
            }
            None => {
                self.stage.starts.fetch_add(1, Relaxed);
                let time = now() - crate::world::origin();
                CALENDAR.set(time.as_nanos() as u64 + random.u64(1..MOST_CLOCK_ERROR.as_nanos() as u64));
                (Persistence::Stored(self.stage.state.clone()), || CALENDAR.get())
            }
        };
        let policy = Policy { requires_spill: self.stage.scenario.requires_spill, ..Policy::default() };
        let _master =
            Master::start_as(&self.network, address, policy, persistence, clock).expect("its port is free");
        pending().await
    }

    /// As under a supervisor that starts it again whenever it ends.
    async fn lend(&self, mut random: Rng) {
        let config = NodeConfig {
            master: self.master(),
            address: address_of(self.pid).into(),
            capacity_bytes: self.stage.scenario.node_bytes as u64,
            connect_timeout: CONNECT_TIMEOUT,
        };
        loop {
            let in_file = |rest: Storage| match self.stage.pool_file(self.pid) {
                Some(path) => Storage::InFile(path, rest.into()),
                None => rest,
            };
            if let Some(storage) = self.storage(&mut random).map(in_file)
                && let Ok(node) = Node::start_simulated(&self.network, config.clone(), storage).await
            {
                let until = self.serve(node).await;
                sleep_until(until).await;
            }
            sleep(RESTART_PAUSE).await;
        }
    }

    /// Any of its host's drives that is free, as ranks that share a directory take any part. `None` if there is none yet.
    fn storage(&self, random: &mut Rng) -> Option<Storage> {
        if self.stage.drives.iter().all(|drive| drive.host != host_of(self.pid)) {
            return Some(Storage::Memory);
        }
        let is_free = |drive: &&Arc<Drive>| drive.host == host_of(self.pid) && drive.user().is_none();
        let free: Vec<_> = self.stage.drives.iter().filter(is_free).collect();
        (!free.is_empty())
            .then(|| Storage::WithMedium(Backing::Model(among(random, &free).mount(self.pid)), None))
    }

    /// Runs until the node is told to stop. Returns when it is to start again.
    async fn serve(&self, node: Node) -> Instant {
        self.stage.serving.lock().insert(self.pid);
        self.signals.stopping.listen().await;
        self.stage.serving.lock().remove(&self.pid);
        let (drains, until) = self.signals.stop.lock().take().expect("it was told");
        if drains {
            let drained = node.drain().timeout(DRAIN_TIMEOUT).run().await;
            tracing::info!("node {} has drained with {drained:?}", node.address());
        }
        let left = node.leave().run().await;
        tracing::info!("node {} has left with {left:?}", node.address());
        until
    }

    fn user(&self) -> User {
        let config =
            ClientConfig { master: self.master(), tenant: String::new(), connect_timeout: CONNECT_TIMEOUT };
        let client = Client::new(&self.network, config).expect("the tenant's name is short");
        User {
            client,
            pid: self.pid,
            stage: self.stage.clone(),
            signals: self.signals.clone(),
            spare: Mutex::default(),
        }
    }

    fn master(&self) -> MasterAddress {
        self.election().map_or(address_of(self.stage.scenario.masters.start).into(), MasterAddress::Elected)
    }

    fn election(&self) -> Option<Arc<dyn Election>> {
        let (ledger, weather) = (self.stage.ledger.clone(), self.stage.switch.weather.clone());
        self.stage.scenario.is_elected().then(|| Arc::new(Remote { ledger, weather, pid: self.pid }) as _)
    }
}
