//! Masters, nodes and clients as they are shipped, each on a simulated shard.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use event_listener::Event;
use fastrand::Rng;
use futures_util::future::join;
use kvferry_client::{Client, ClientConfig};
use kvferry_link::{Arbiter, MasterAddress, Network};
use kvferry_master::{Candidacy, Master, Policy};
use kvferry_node::{Node, NodeConfig};
use kvferry_shard::{Latch, SimulatedShard, now, sleep};
use parking_lot::Mutex;

use crate::arbiter::{Ledger, Remote};
use crate::history::History;
use crate::network::{Plug, Switch, address_of};
use crate::scenario::{LEASE, Scenario};
use crate::user::User;
use crate::weather::Host;
use crate::workload;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// What the processes of one world have in common.
pub struct Stage {
    pub scenario: Scenario,
    pub switch: Arc<Switch>,
    pub ledger: Arc<Mutex<Ledger>>,
    pub history: Arc<Mutex<History>>,
    pub stop_working: Latch,
    pub audited: Latch,
}

#[derive(Clone, Copy)]
pub enum Program {
    Master,
    Node,
    Prepare,
    Work { seed: u64 },
    Audit,
}

pub struct Process {
    pub shard: SimulatedShard,
    pub signals: Signals,
}

#[derive(Clone, Default)]
pub struct Signals {
    pub freezes: Arc<AtomicU64>,
    pub terminate: Arc<Event>,
}

struct Context {
    stage: Arc<Stage>,
    host: Host,
    network: Network,
    signals: Signals,
}

impl Process {
    pub fn start(stage: &Arc<Stage>, host: Host, program: Program) -> Self {
        let (shard, signals) = (SimulatedShard::new().expect("there are descriptors"), Signals::default());
        let network =
            Network::new(shard.shards().clone(), Arc::new(Plug { switch: stage.switch.clone(), host }));
        let context = Context { stage: stage.clone(), host, network, signals: signals.clone() };
        shard.shards().spawn(0, async move || context.run(program).await);
        Self { shard, signals }
    }
}

impl Context {
    async fn run(&self, program: Program) {
        let Stage { scenario, stop_working, audited, history, .. } = &*self.stage;
        match program {
            Program::Master => self.lead().await,
            Program::Node => self.lend().await,
            Program::Prepare => workload::prepare(&self.user(), scenario).await,
            Program::Work { seed } => {
                let (user, mut random) = (self.user(), Rng::with_seed(seed));
                let mut thread = || workload::work(&user, scenario, random.fork(), stop_working);
                join(thread(), thread()).await;
            }
            Program::Audit => {
                if let Err(what) = workload::audit(&self.user(), scenario).await {
                    history.lock().fail(format!("no progress: long after the faults, {what}"));
                }
                audited.set();
            }
        }
    }

    async fn lead(&self) {
        let address = address_of(self.host);
        let candidacy =
            self.arbiter().map(|arbiter| Candidacy { arbiter, address: address.into(), lease: LEASE });
        // Elected masters must not depend on their calendars.
        let clock = match candidacy {
            Some(_) => || 1,
            None => || 1 + (now() - crate::world::origin()).as_nanos() as u64,
        };
        let master = Master::start_as(&self.network, address, Policy::default(), candidacy, clock);
        let _master = master.expect("its port is free");
        pending().await
    }

    /// As under a supervisor that starts it again whenever it ends.
    async fn lend(&self) {
        let config = NodeConfig {
            master: self.master(),
            address: address_of(self.host).into(),
            capacity_bytes: self.stage.scenario.node_bytes as u64,
            connect_timeout: CONNECT_TIMEOUT,
        };
        loop {
            if let Ok(node) = Node::start_simulated(&self.network, config.clone()).await {
                self.signals.terminate.listen().await;
                let drained = node.drain().timeout(DRAIN_TIMEOUT).run().await;
                let left = node.leave().run().await;
                tracing::info!("node {} has drained with {drained:?} and left with {left:?}", node.address());
            }
            sleep(RESTART_PAUSE).await;
        }
    }

    fn user(&self) -> User {
        let config =
            ClientConfig { master: self.master(), tenant: String::new(), connect_timeout: CONNECT_TIMEOUT };
        let client = Client::new(&self.network, config).expect("the tenant's name is short");
        User {
            client,
            host: self.host,
            history: self.stage.history.clone(),
            freezes: self.signals.freezes.clone(),
            spare: Mutex::default(),
        }
    }

    fn master(&self) -> MasterAddress {
        self.arbiter().map_or(address_of(self.stage.scenario.masters.start).into(), MasterAddress::Elected)
    }

    fn arbiter(&self) -> Option<Arc<dyn Arbiter>> {
        let (ledger, weather) = (self.stage.ledger.clone(), self.stage.switch.weather.clone());
        self.stage.scenario.is_elected().then(|| Arc::new(Remote { ledger, weather, host: self.host }) as _)
    }
}
