//! One seed's run: a calm start, a minute of faults, time to recover, and an audit.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry_shard::{now, set_simulated_time};

use crate::arbiter::ARBITER;
use crate::faults::{self, Fault, Harm, Victim};
use crate::network::{Switch, address_of};
use crate::process::{Process, Program, Stage};
use crate::scenario::{CLIENTS, Scenario};
use crate::weather::{Host, Weather};
use crate::workload::LONGEST_TIMEOUT;

const VISITOR: Host = 30;
const START_TIME: Duration = Duration::from_secs(2);
const PREPARE_TIME: Duration = Duration::from_secs(10);
/// Beyond the last call's timeout: time for expulsions and repairs.
const RECOVERY_TIME: Duration = Duration::from_secs(15);
const LONGEST_AUDIT: Duration = Duration::from_secs(600);

/// When every world begins.
pub fn origin() -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    *ORIGIN
}

#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    pub violation: Option<String>,
    pub fingerprint: u64,
    pub faults: u64,
    pub hits: u64,
    pub failed_calls: u64,
}

struct World {
    stage: Arc<Stage>,
    random: Rng,
    processes: BTreeMap<Host, Process>,
    /// The faults that have struck and not ended, by their numbers.
    raging: BTreeMap<u64, (Host, Harm)>,
}

pub fn run(seed: u64) -> Report {
    set_simulated_time(origin());
    kvferry_wire::seed_identifiers(seed);
    let mut random = Rng::with_seed(seed);
    let scenario = Scenario::new(&mut random);
    tracing::info!("{scenario:?}");
    let faults = faults::plan(&scenario, &mut random);
    let switch = Switch::new(Weather::new(random.fork(), scenario.calm()));
    scenario
        .witness()
        .into_iter()
        .for_each(|witness| switch.weather.shelter(witness, scenario.masters.start));
    let (ledger, history, stop_working, audited) = Default::default();
    let stage = Arc::new(Stage { scenario, switch, ledger, history, stop_working, audited });
    World { stage: stage.clone(), random, processes: BTreeMap::new(), raging: BTreeMap::new() }.live(&faults);
    let history = stage.history.lock();
    let (violation, hits, failed_calls) = (history.violation.clone(), history.hits, history.failed_calls);
    Report { violation, fingerprint: history.fingerprint(), faults: faults.len() as u64, hits, failed_calls }
}

impl World {
    fn live(&mut self, faults: &[Fault]) {
        let stage = self.stage.clone();
        let (scenario, weather) = (&stage.scenario, &stage.switch.weather);
        scenario.masters.clone().chain(scenario.nodes.clone()).for_each(|host| self.start(host));
        self.run_until(now() + START_TIME);
        self.processes.insert(VISITOR, Process::start(&stage, VISITOR, Program::Prepare));
        self.run_until(now() + PREPARE_TIME);

        CLIENTS.for_each(|host| self.start(host));
        weather.set_climate(scenario.climate);
        let edges = |(number, fault): (u64, &Fault)| {
            [(fault.start, false, number), (fault.start + fault.length, true, number)]
        };
        let (began, mut edges) = (now(), (0..).zip(faults).flat_map(edges).collect::<Vec<_>>());
        edges.sort();
        for (time, is_end, number) in edges {
            self.run_until(began + time);
            if is_end { self.relent(number) } else { self.strike(number, faults[number as usize]) }
        }
        weather.set_climate(scenario.calm());
        stage.stop_working.set();
        self.run_until(now() + LONGEST_TIMEOUT + RECOVERY_TIME);

        self.processes.insert(VISITOR, Process::start(&stage, VISITOR, Program::Audit));
        let give_up = now() + LONGEST_AUDIT;
        while !stage.audited.is_set() && now() < give_up {
            self.run_until(now() + Duration::from_secs(1));
        }
        if !stage.audited.is_set() {
            stage.history.lock().fail("no progress: the audit never ended".into());
        }
    }

    fn start(&mut self, host: Host) {
        let program = match host {
            _ if self.stage.scenario.masters.contains(&host) => Program::Master,
            _ if self.stage.scenario.nodes.contains(&host) => Program::Node,
            _ => Program::Work { seed: self.random.u64(..) },
        };
        self.processes.insert(host, Process::start(&self.stage, host, program));
    }

    fn run_until(&mut self, end: Instant) {
        let frozen =
            |host: &Host| self.raging.values().any(|fault| matches!(fault, (at, Harm::Freeze) if at == host));
        let mut awake: Vec<_> = self.processes.iter_mut().filter(|(host, _)| !frozen(host)).collect();
        while now() < end {
            let timers = awake.iter_mut().filter_map(|(_, process)| process.shard.run());
            let next = timers.fold(end, Instant::min);
            if !self.stage.switch.weather.has_woken.swap(false, Relaxed) {
                set_simulated_time(next);
            }
        }
    }

    fn strike(&mut self, number: u64, Fault { victim, harm, length, .. }: Fault) {
        let (scenario, weather) = (&self.stage.scenario, &self.stage.switch.weather);
        let leader = self.stage.ledger.lock().leader();
        let leads =
            |host: &Host| leader.as_ref().is_some_and(|leader| leader.address == address_of(*host).into());
        let host = match victim {
            Victim::Host(host) => host,
            Victim::Leader => scenario.masters.clone().find(leads).unwrap_or(scenario.masters.start),
        };
        tracing::info!("fault {number}: {harm:?} strikes host {host} for {length:?}");
        self.raging.insert(number, (host, harm));
        if matches!(harm, Harm::Isolate | Harm::PowerLoss) {
            for other in
                scenario.masters.clone().chain(scenario.nodes.clone()).chain(CLIENTS).chain([ARBITER])
            {
                weather.cut(host, other, number);
                weather.cut(other, host, number);
            }
        }
        match (harm, self.processes.get(&host)) {
            (Harm::Kill | Harm::PowerLoss, _) => {
                self.processes.remove(&host);
                self.stage.history.lock().end_writes_of(host);
            }
            (Harm::Freeze, Some(process)) => _ = process.signals.freezes.fetch_add(1, Relaxed),
            (Harm::Drain, Some(process)) => _ = process.signals.terminate.notify(1),
            (Harm::Cut { from, is_one_way }, _) => {
                weather.cut(host, from, number);
                if !is_one_way {
                    weather.cut(from, host, number);
                }
            }
            _ => {}
        }
    }

    fn relent(&mut self, number: u64) {
        let (host, harm) = self.raging.remove(&number).expect("it has struck");
        tracing::info!("fault {number} ends");
        self.stage.switch.weather.heal(number);
        if matches!(harm, Harm::Kill | Harm::PowerLoss) && !self.processes.contains_key(&host) {
            self.start(host);
        }
    }
}
