//! The schedule of faults for a scenario.

use std::time::Duration;

use fastrand::Rng;

use crate::arbiter::ARBITER;
use crate::scenario::{CLIENTS, Scenario, Theme};
use crate::weather::Host;

pub const FAULTY_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Host(Host),
    /// Whichever master leads when the fault strikes.
    Leader,
}

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// Its peers see its connections close. It restarts afterwards.
    Kill,
    /// As a kill, but its peers hear nothing.
    PowerLoss,
    Freeze,
    /// A node is asked to leave, and starts again when it has.
    Drain,
    Isolate,
    /// From one other host, and perhaps only in the direction to it.
    Cut {
        from: Host,
        is_one_way: bool,
    },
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
    let mut faults = planner.series(0..15_000, Planner::against_a_client);
    faults.extend(match scenario.theme {
        Theme::LostMasters => planner.series(0..12_000, Planner::against_a_master),
        Theme::Drains => planner.series(5000..10_000, |planner| (planner.node(), Harm::Drain)),
        // Time to expel the node, and to make its replicas again.
        Theme::LostNodes => planner.series(25_000..28_000, Planner::against_a_node),
        Theme::Chaos => [
            planner.series(0..10_000, Planner::against_a_master),
            planner.series(0..10_000, Planner::against_a_node),
            planner.series(0..20_000, |planner| (planner.node(), Harm::Drain)),
            planner.series(0..10_000, Planner::against_a_way),
        ]
        .concat(),
    });
    faults.retain(|fault| !matches!(fault.victim, Victim::Host(host) if Some(host) == scenario.witness()));
    faults
}

impl Planner<'_> {
    /// Faults whose starts are so many milliseconds apart.
    fn series(&mut self, gap: std::ops::Range<u64>, choose: fn(&mut Self) -> (Victim, Harm)) -> Vec<Fault> {
        let (mut faults, mut start) = (Vec::new(), Duration::from_millis(self.random.u64(..5000)));
        while start < FAULTY_TIME {
            // Well within a beat, within a lease, about a lease or a TTL, and beyond all.
            let longest = [300, 3000, 12_000, 18_000][self.random.usize(..4)];
            let (victim, harm) = choose(self);
            let length = if matches!(harm, Harm::Drain) { 0 } else { self.random.u64(longest / 4..longest) };
            faults.push(Fault { start, length: Duration::from_millis(length), victim, harm });
            start += Duration::from_millis(self.random.u64(gap.clone()));
        }
        faults
    }

    fn node(&mut self) -> Victim {
        Victim::Host(self.random.u8(self.scenario.nodes.clone()))
    }

    fn one_of(&mut self, harms: &[Harm]) -> Harm {
        harms[self.random.usize(..harms.len())]
    }

    fn against_a_client(&mut self) -> (Victim, Harm) {
        let cut =
            Harm::Cut { from: self.random.u8(self.scenario.nodes.clone()), is_one_way: self.random.bool() };
        let harms = [Harm::Kill, Harm::Freeze, Harm::PowerLoss, Harm::Isolate, cut];
        // A frozen client's get may pass its deadline, which is no fault of the drain's.
        let count = if self.scenario.theme == Theme::Drains { 1 } else { harms.len() };
        (Victim::Host(self.random.u8(CLIENTS)), self.one_of(&harms[..count]))
    }

    fn against_a_node(&mut self) -> (Victim, Harm) {
        let cut =
            Harm::Cut { from: self.random.u8(self.scenario.masters.clone()), is_one_way: self.random.bool() };
        (self.node(), self.one_of(&[Harm::Kill, Harm::Freeze, Harm::PowerLoss, Harm::Isolate, cut]))
    }

    fn against_a_master(&mut self) -> (Victim, Harm) {
        let cut = Harm::Cut { from: ARBITER, is_one_way: self.random.bool() };
        let harms = [Harm::Kill, Harm::Freeze, Harm::PowerLoss, cut, Harm::Isolate];
        let count = match (self.scenario.is_elected(), self.scenario.theme) {
            (false, _) => 2,
            // The keys of a node that cannot reach a new leader are missing until it does.
            (true, Theme::LostMasters) => 4,
            (true, _) => harms.len(),
        };
        (Victim::Leader, self.one_of(&harms[..count]))
    }

    fn against_a_way(&mut self) -> (Victim, Harm) {
        let hosts =
            self.scenario.masters.clone().chain(self.scenario.nodes.clone()).chain(CLIENTS).chain([ARBITER]);
        let pair = self.random.choose_multiple(hosts, 2);
        (Victim::Host(pair[0]), Harm::Cut { from: pair[1], is_one_way: self.random.bool() })
    }
}
