//! One seed's run: a calm start, faults, time to recover, an audit, and with disks a restart of everything.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry_shard::{now, set_simulated_time};

use crate::drive::Drive;
use crate::faults::{self, Fault, Harm, Victim};
use crate::layout::{CLIENTS, ELECTION, MASTERS, NODES, Pid, VISITOR, address_of, host_of};
use crate::network::Switch;
use crate::process::{Process, Program, Stage};
use crate::scenario::{Disks, Scenario, Theme};
use crate::state::State;
use crate::weather::Weather;

const START_TIME: Duration = Duration::from_secs(2);
/// Time for the last calls, for expulsions, and for repairs, which a new master begins after a TTL.
const RECOVERY_TIME: Duration = Duration::from_secs(22);
/// For how long after its end a fault may still cost a value or fail a call: a TTL, and a little more.
const AFTERMATH: Duration = Duration::from_secs(12);
/// How long after its fault a node may take to start and join.
const REJOIN_TIME: Duration = Duration::from_secs(1);
const LONGEST_VISIT: Duration = Duration::from_secs(600);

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
    pub transfers: u64,
    pub failed_calls: u64,
    /// The values that were found again after the ordinary restart.
    pub restored: u64,
}

struct World {
    stage: Arc<Stage>,
    random: Rng,
    processes: BTreeMap<Pid, Process>,
    /// The faults that have struck and not ended, by their numbers.
    raging: BTreeMap<u64, (Vec<Pid>, Harm)>,
}

pub fn run(seed: u64) -> Report {
    set_simulated_time(origin());
    kvferry_wire::seed_identifiers(seed);
    let mut random = Rng::with_seed(seed);
    let scenario = Scenario::new(&mut random);
    tracing::info!("{scenario:?}");
    let faults = faults::plan(&scenario, &mut random);
    let switch = Switch::new(Weather::new(random.fork(), scenario.calm()));
    let state = State::new(switch.weather.clone());
    let drive = |pid: &Pid| Some(Drive::new(*pid, host_of(*pid), scenario.disk_bytes()?, random.fork()));
    let has_disk = |pid: &&Pid| scenario.diskless_host != Some(host_of(**pid));
    let drives = scenario.nodes.iter().filter(has_disk).filter_map(drive).collect();
    let pool_folder =
        scenario.has_pool_files.then(|| tempfile::tempdir_in("/dev/shm").expect("/dev/shm is writable"));
    let (ledger, starts, serving, targets, history, stop_working) = Default::default();
    let stage = Arc::new(Stage {
        scenario,
        switch,
        ledger,
        state,
        drives,
        pool_folder,
        starts,
        serving,
        targets,
        history,
        stop_working,
    });
    World { stage: stage.clone(), random, processes: BTreeMap::new(), raging: BTreeMap::new() }.live(&faults);
    let history = stage.history.lock();
    Report {
        violation: history.violation.clone(),
        fingerprint: history.fingerprint(),
        faults: faults.len() as u64,
        hits: history.hits,
        transfers: history.transfers,
        failed_calls: history.failed_calls,
        restored: history.on_disks.len() as u64,
    }
}

impl World {
    fn live(&mut self, faults: &[Fault]) {
        let stage = self.stage.clone();
        let scenario = &stage.scenario;
        if !scenario.theme.has_store() {
            self.work_through(faults);
            return CLIENTS.for_each(|pid| self.await_end(pid));
        }
        scenario.servers().for_each(|pid| self.start(pid));
        self.run_until(now() + START_TIME);
        self.visit(Program::Prepare);

        self.work_through(faults);
        self.run_until(now() + RECOVERY_TIME);
        CLIENTS.for_each(|pid| self.kill(pid));
        self.visit(Program::Audit);

        if scenario.disks == Disks::Large {
            tracing::info!("an ordinary restart of everything begins");
            let restart = faults::plan_ordinary_restart(scenario, &mut self.random);
            self.play(&restart);
            self.visit(Program::AuditAfterRestart);
        }
    }

    /// Starts the clients, and tells them to stop once the faults are over.
    fn work_through(&mut self, faults: &[Fault]) {
        CLIENTS.for_each(|pid| self.start(pid));
        self.stage.switch.weather.set_climate(self.stage.scenario.climate);
        self.play(faults);
        self.stage.switch.weather.set_climate(self.stage.scenario.calm());
        self.stage.stop_working.set();
    }

    /// Runs until the last of the faults has ended.
    fn play(&mut self, faults: &[Fault]) {
        let edges = |(number, fault): (u64, &Fault)| {
            [(fault.start, false, number), (fault.start + fault.length, true, number)]
        };
        let (began, mut edges) = (now(), (0..).zip(faults).flat_map(edges).collect::<Vec<_>>());
        edges.sort();
        for (time, is_end, number) in edges {
            self.run_until(began + time);
            if is_end { self.relent(number) } else { self.strike(number, faults[number as usize]) }
        }
    }

    /// Runs a client's program to its end.
    fn visit(&mut self, program: Program) {
        let visitor = Process::start(&self.stage, VISITOR, program, self.random.fork());
        self.processes.insert(VISITOR, visitor);
        self.await_end(VISITOR);
        self.kill(VISITOR);
    }

    fn await_end(&mut self, pid: Pid) {
        let (signals, give_up) = (self.processes[&pid].signals.clone(), now() + LONGEST_VISIT);
        while !signals.has_ended.is_set() && now() < give_up {
            self.run_until(now() + Duration::from_millis(500));
        }
        if !signals.has_ended.is_set() {
            self.stage
                .history
                .lock()
                .fail(format!("no progress: process {pid} has a call or an offer that never ends"));
        }
    }

    fn start(&mut self, pid: Pid) {
        let program = match self.stage.scenario.theme {
            Theme::Engines => Program::Engine,
            Theme::Handoffs => Program::Handoff,
            _ if MASTERS.contains(&pid) => Program::Master,
            _ if NODES.contains(&pid) => Program::Node,
            _ => Program::Work,
        };
        self.processes.insert(pid, Process::start(&self.stage, pid, program, self.random.fork()));
    }

    fn kill(&mut self, pid: Pid) {
        self.processes.remove(&pid);
        self.stage.serving.lock().remove(&pid);
        self.stage.history.lock().end_writes_of(pid);
        self.drives_of(pid).iter().for_each(|drive| drive.unmount());
    }

    fn drives_of(&self, pid: Pid) -> Vec<Arc<Drive>> {
        self.stage.drives.iter().filter(|drive| drive.user() == Some(pid)).cloned().collect()
    }

    fn run_until(&mut self, end: Instant) {
        let is_frozen =
            |pid| self.raging.values().any(|(pids, harm)| *harm == Harm::Freeze && pids.contains(&pid));
        let mut awake: Vec<_> = self.processes.iter_mut().filter(|(pid, _)| !is_frozen(**pid)).collect();
        while now() < end {
            let timers = awake.iter_mut().filter_map(|(_, process)| process.shard.run());
            let next = timers.fold(end, Instant::min);
            if !self.stage.switch.weather.has_woken.swap(false, Relaxed) {
                set_simulated_time(next);
            }
        }
    }

    fn strike(&mut self, number: u64, Fault { victim, harm, length, .. }: Fault) {
        let scenario = &self.stage.scenario;
        let leader = self.stage.ledger.lock().leader();
        let leads =
            |pid: &Pid| leader.as_ref().is_some_and(|leader| leader.address == address_of(*pid).into());
        let pids = match victim {
            Victim::Process(pid) => vec![pid],
            Victim::Host(host) => scenario.nodes_on(host).collect(),
            Victim::Leader => vec![scenario.masters.clone().find(leads).unwrap_or(scenario.masters.start)],
        };
        tracing::info!("fault {number}: {harm:?} strikes {pids:?} for {length:?}");
        pids.iter().for_each(|pid| self.harm(*pid, harm, number, now() + length));
        self.raging.insert(number, (pids, harm));
    }

    fn harm(&mut self, pid: Pid, harm: Harm, number: u64, end: Instant) {
        let (stage, drives) = (self.stage.clone(), self.drives_of(pid));
        let weather = &stage.switch.weather;
        // A node that is dead, or has moved its values, is no excuse for a put that begins afterwards, if another is left.
        let is_over_at_once = NODES.contains(&pid)
            && (harm.is_fatal() || harm == Harm::Stop { drains: true })
            && stage.history.lock().note_node_down(pid, end + REJOIN_TIME) < stage.scenario.nodes.len();
        stage.history.lock().note_disturbed(pid, if is_over_at_once { now() } else { end + AFTERMATH });
        if matches!(harm, Harm::Isolate | Harm::PowerLoss) {
            for other in stage.scenario.servers().chain(CLIENTS).chain([ELECTION]) {
                weather.cut(pid, other, number);
                weather.cut(other, pid, number);
            }
        }
        if harm.is_fatal() {
            self.kill(pid);
        }
        match (harm, self.processes.get(&pid)) {
            (Harm::PowerLoss, _) => {
                drives.iter().for_each(|drive| drive.lose_power());
                // Its index stays, and must not be taken for that of the next file.
                stage.pool_file(pid).into_iter().for_each(|path| _ = std::fs::remove_file(path));
            }
            (Harm::StateLoss, _) => stage.state.lose(),
            (Harm::Freeze, Some(process)) => _ = process.signals.freezes.fetch_add(1, Relaxed),
            (Harm::Stop { drains }, Some(process)) => process.signals.stop(drains, end),
            (Harm::Disk(trouble), _) => drives.iter().for_each(|drive| drive.afflict(trouble, end)),
            (Harm::Cut { from, is_one_way }, _) => {
                weather.cut(pid, from, number);
                if !is_one_way {
                    weather.cut(from, pid, number);
                }
            }
            _ => {}
        }
    }

    fn relent(&mut self, number: u64) {
        let (pids, harm) = self.raging.remove(&number).expect("it has struck");
        tracing::info!("fault {number} ends");
        self.stage.switch.weather.heal(number);
        for pid in pids {
            if harm.is_fatal() && !self.processes.contains_key(&pid) {
                self.start(pid);
            }
        }
    }
}
