//! The schedule of faults for a scenario.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::drive::Trouble;
use crate::layout::{CLIENTS, ELECTION, Pid, host_of, other_client};
use crate::scenario::{Disks, Scenario, Theme, among};

const FAULTY_TIME: Duration = Duration::from_secs(40);
/// In milliseconds: well within a beat, within a lease, about a lease or a TTL, and beyond all.
const LENGTHS: [u64; 4] = [300, 3000, 12_000, 18_000];

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Process(Pid),
    /// Every node on it.
    Host(u8),
    /// Whichever master leads when the fault strikes.
    Leader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    /// Its peers see its connections close. It restarts afterwards.
    Kill,
    /// As a kill, but its peers hear nothing, its disk loses what was not flushed, and its pool file is gone.
    PowerLoss,
    /// As a kill, of a master that comes back without its state file.
    StateLoss,
    Freeze,
    /// A node is asked to leave, with or without moving its values. It starts again when it has, and the fault is over.
    Stop {
        drains: bool,
    },
    Isolate,
    /// From one other process, and perhaps only in the direction to it.
    Cut {
        from: Pid,
        is_one_way: bool,
    },
    Disk(Trouble),
}

impl Harm {
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::PowerLoss | Self::StateLoss)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub start: Duration,
    pub length: Duration,
    pub victim: Victim,
    pub harm: Harm,
}

struct Planner<'a> {
    random: &'a mut Rng,
    scenario: &'a Scenario,
}

pub fn plan(scenario: &Scenario, random: &mut Rng) -> Vec<Fault> {
    let mut planner = Planner { random, scenario };
    let gap = if scenario.theme.has_store() { 0..15_000 } else { 0..8000 };
    let mut faults = planner.series(gap, Planner::against_a_client);
    faults.extend(match scenario.theme {
        Theme::LostMasters => planner.series(0..12_000, Planner::against_a_master),
        Theme::Drains => {
            let drains = planner.series(5000..10_000, Planner::drain);
            drains.into_iter().map(|drain| Fault { length: Duration::ZERO, ..drain }).collect()
        }
        // Time to expel the node, and to make its replicas again.
        Theme::LostNodes => planner.series(25_000..28_000, Planner::against_a_node),
        Theme::Takeovers => planner.series(2000..15_000, Planner::takeover),
        Theme::SlowDisks => planner.series(0..6000, Planner::against_a_disk),
        Theme::Restarts => [planner.restarts(), planner.series(0..20_000, Planner::against_a_disk)].concat(),
        Theme::Engines | Theme::Handoffs => Vec::new(),
        Theme::Chaos => [
            planner.series(0..10_000, Planner::against_a_master),
            planner.series(0..10_000, Planner::against_a_node),
            planner.series(0..20_000, Planner::drain),
            planner.series(0..10_000, Planner::against_a_way),
            planner.series(0..15_000, Planner::against_a_disk),
        ]
        .concat(),
    });
    faults.retain(|fault| scenario.disks != Disks::None || !matches!(fault.harm, Harm::Disk(_)));
    faults
}

/// Every master and node is stopped or killed once, and started again, in any order.
pub fn plan_ordinary_restart(scenario: &Scenario, random: &mut Rng) -> Vec<Fault> {
    Planner { random, scenario }.restart(Duration::ZERO, &[Harm::Kill], &[])
}

impl Planner<'_> {
    /// Faults whose starts are so many milliseconds apart.
    fn series(&mut self, gap: Range<u64>, choose: fn(&mut Self) -> (Victim, Harm)) -> Vec<Fault> {
        let (mut faults, mut start) = (Vec::new(), self.millis(0..5000));
        while start < FAULTY_TIME {
            let longest = among(self.random, &LENGTHS);
            let (victim, harm) = choose(self);
            faults.push(Fault { start, length: self.millis(longest / 4..longest), victim, harm });
            start += self.millis(gap.clone());
        }
        faults
    }

    fn restarts(&mut self) -> Vec<Fault> {
        let (mut faults, mut start) = (Vec::<Fault>::new(), self.millis(3000..10_000));
        let of_masters = [Harm::Kill, Harm::PowerLoss, Harm::StateLoss];
        while start < FAULTY_TIME {
            faults.extend(self.restart(start, &of_masters, &[Harm::PowerLoss, Harm::Isolate, Harm::Freeze]));
            start += self.millis(1000..20_000);
        }
        faults
    }

    /// A fault for each server. Nodes are stopped or killed, or suffer one of `also_of_nodes`.
    fn restart(&mut self, from: Duration, of_masters: &[Harm], also_of_nodes: &[Harm]) -> Vec<Fault> {
        let usual = [Harm::Kill, Harm::Stop { drains: false }, Harm::Stop { drains: true }];
        let (of_nodes, longest) = ([&usual, also_of_nodes].concat(), among(self.random, &LENGTHS[..3]));
        let servers = self.scenario.servers();
        let fault = |pid| {
            let harm =
                among(self.random, if self.scenario.masters.contains(&pid) { of_masters } else { &of_nodes });
            let (start, length) = (from + self.millis(0..longest), self.millis(0..longest));
            Fault { start, length, victim: Victim::Process(pid), harm }
        };
        servers.map(fault).collect()
    }

    fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }

    fn node(&mut self) -> Pid {
        among(self.random, self.scenario.nodes)
    }

    fn drain(&mut self) -> (Victim, Harm) {
        (Victim::Process(self.node()), Harm::Stop { drains: true })
    }

    fn takeover(&mut self) -> (Victim, Harm) {
        let harms =
            [Harm::Kill, Harm::Kill, Harm::Stop { drains: false }, Harm::Stop { drains: true }, Harm::Freeze];
        (Victim::Process(self.node()), among(self.random, &harms))
    }

    fn against_a_client(&mut self) -> (Victim, Harm) {
        let victim = self.random.u8(CLIENTS);
        let from =
            if self.scenario.theme.has_store() { self.node() } else { other_client(victim, self.random) };
        let cut = Harm::Cut { from, is_one_way: self.random.bool() };
        let harms = [Harm::Kill, Harm::Freeze, Harm::PowerLoss, Harm::Isolate, cut];
        // A frozen client's get may pass its deadline, which is no fault of the drain's.
        let count = if self.scenario.theme == Theme::Drains { 1 } else { harms.len() };
        (Victim::Process(victim), among(self.random, &harms[..count]))
    }

    fn against_a_node(&mut self) -> (Victim, Harm) {
        let cut =
            Harm::Cut { from: self.random.u8(self.scenario.masters.clone()), is_one_way: self.random.bool() };
        let harm = among(self.random, &[Harm::Kill, Harm::Freeze, Harm::PowerLoss, Harm::Isolate, cut]);
        let (node, strikes_host) = (self.node(), harm == Harm::PowerLoss || self.random.bool());
        (if strikes_host { Victim::Host(host_of(node)) } else { Victim::Process(node) }, harm)
    }

    fn against_a_disk(&mut self) -> (Victim, Harm) {
        let troubles = [Trouble::Slow, Trouble::Stalled, Trouble::NoDescriptors, Trouble::Broken];
        let count = if self.scenario.disks == Disks::Small { troubles.len() } else { 3 };
        (Victim::Process(self.node()), Harm::Disk(among(self.random, &troubles[..count])))
    }

    fn against_a_master(&mut self) -> (Victim, Harm) {
        let cut = Harm::Cut { from: ELECTION, is_one_way: self.random.bool() };
        let harms: &[Harm] = match (self.scenario.is_elected(), self.scenario.theme) {
            // The keys of a node that cannot reach a new leader are missing until it does.
            (false, Theme::LostMasters) => &[Harm::Kill, Harm::Freeze],
            (true, Theme::LostMasters) => &[Harm::Kill, Harm::Freeze, Harm::PowerLoss, cut],
            (false, _) => &[Harm::Kill, Harm::Freeze, Harm::PowerLoss, Harm::StateLoss, Harm::Isolate],
            (true, _) => &[Harm::Kill, Harm::Freeze, Harm::PowerLoss, cut, Harm::Isolate],
        };
        (Victim::Leader, among(self.random, harms))
    }

    fn against_a_way(&mut self) -> (Victim, Harm) {
        let pair = self.random.choose_multiple(self.scenario.servers().chain(CLIENTS).chain([ELECTION]), 2);
        (Victim::Process(pair[0]), Harm::Cut { from: pair[1], is_one_way: self.random.bool() })
    }
}
