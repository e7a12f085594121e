//! What is known of each link, and the verdicts on that. It owns no socket and reads no clock.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Result, ensure};
use kvferry_wire::Outcome;
use serde_json::{Value, json};

use super::hosts::Host;
use super::threshold::{Rate, Threshold};

/// The first of the rails.
pub(super) const TCP: usize = 0;
/// Fewer faults than this do not point at one end.
const LEAST_FAULTS_OF_A_SUSPECT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Verdict {
    Corrupt,
    Dead,
    Slow,
    /// One of its hosts is at fault, or TCP between them, over which rails are made.
    Untested,
    Ok,
}

/// One way between two hosts, over one rail of the sender's.
#[derive(Default)]
pub(super) struct Link {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) rail: usize,
    /// The best of its timings.
    pub(super) gb_per_s: Option<f64>,
    /// Of its last trial.
    pub(super) failure: Option<String>,
    pub(super) path: String,
    /// In GB/s, if it is an RDMA rail whose ports give one.
    line_rate: Option<f64>,
    timings: u32,
    compared_bytes: u64,
    wrong_bytes: u64,
}

/// Links are compared with their like.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    is_rdma: bool,
    is_within_host: bool,
}

pub(super) struct Findings {
    pub(super) hosts: Vec<Host>,
    pub(super) rails: Vec<String>,
    pub(super) links: Vec<Link>,
    threshold: Threshold,
    wants_tcp: bool,
    /// Senders and receivers that TCP does not join.
    cut: HashSet<(usize, usize)>,
    medians: BTreeMap<Class, f64>,
}

impl Findings {
    /// No `wanted` rails means all.
    pub(super) fn new(hosts: Vec<Host>, wanted: &[String], threshold: Threshold) -> Result<Self> {
        let ports: BTreeSet<_> = hosts.iter().flat_map(|host| host.ports.clone()).collect();
        let mut rails: Vec<_> = ["tcp".to_owned()].into_iter().chain(ports).collect();
        // A host at fault is reported instead, since it may be the one that has the rail.
        for name in wanted.iter().filter(|_| hosts.iter().all(|host| host.fault.is_none())) {
            ensure!(rails.contains(name), "no host has the rail {name:?}; they have {}", rails.join(", "));
        }
        let is_wanted = |name: &String| wanted.is_empty() || wanted.contains(name);
        let wants_tcp = is_wanted(&rails[TCP]);
        rails.retain(|name| name == "tcp" || is_wanted(name));
        let mut links = Vec::new();
        for (rail, name) in rails.iter().enumerate() {
            for (from, to) in (0..hosts.len()).flat_map(|from| (0..hosts.len()).map(move |to| (from, to))) {
                let has_rail =
                    rail == TCP || (hosts[from].ports.contains(name) && !hosts[to].ports.is_empty());
                links.extend((from != to && has_rail).then(|| Link { from, to, rail, ..Link::default() }));
            }
        }
        let is_moot = !wants_tcp && links.iter().all(|link| link.rail == TCP);
        ensure!(!is_moot || hosts.iter().any(|host| host.fault.is_some()), "only one host has RDMA");
        Ok(Self { hosts, rails, links, threshold, wants_tcp, cut: HashSet::new(), medians: BTreeMap::new() })
    }

    pub(super) fn select(&self, wanted: impl Fn(&Link) -> bool) -> Vec<usize> {
        (0..self.links.len()).filter(|index| wanted(&self.links[*index])).collect()
    }

    pub(super) fn machines(&self, index: usize) -> [&str; 2] {
        [self.links[index].from, self.links[index].to].map(|host| self.hosts[host].machine())
    }

    pub(super) fn has_hosts(&self, index: usize) -> bool {
        self.lost_host(&self.links[index]).is_none()
    }

    pub(super) fn can_try(&self, index: usize) -> bool {
        let link = &self.links[index];
        self.has_hosts(index) && link.failure.is_none() && !self.cut.contains(&(link.from, link.to))
    }

    pub(super) fn record(&mut self, index: usize, outcome: Outcome) {
        let link = &mut self.links[index];
        link.failure = Some(outcome.failure).filter(|failure| !failure.is_empty());
        if link.rail == TCP && link.failure.is_some() {
            self.cut.insert((link.from, link.to));
        } else if link.rail == TCP {
            self.cut.remove(&(link.from, link.to));
        }
        link.compared_bytes = link.compared_bytes.saturating_add(outcome.compared_bytes);
        link.wrong_bytes = link.wrong_bytes.saturating_add(outcome.wrong_bytes);
        if link.failure.is_none() {
            link.path = outcome.path;
            link.line_rate = (outcome.megabits > 0).then(|| f64::from(outcome.megabits) / 8e3);
        }
        if outcome.microseconds > 0 {
            let rate = outcome.timed_bytes as f64 / outcome.microseconds as f64 / 1e3;
            link.gb_per_s = Some(rate.max(link.gb_per_s.unwrap_or(0.0)));
            link.timings += 1;
        }
    }

    /// TCP is probed even if it is not to be timed. Its faults stay.
    pub(super) fn drop_unwanted(&mut self) {
        let is_faulty = |link: &Link| link.failure.is_some() || link.wrong_bytes > 0;
        self.links.retain(|link| link.rail != TCP || self.wants_tcp || is_faulty(link));
    }

    /// Call it after the first timing of all, since later ones have the network to themselves.
    pub(super) fn fix_medians(&mut self) {
        let mut rates = BTreeMap::<_, Vec<_>>::new();
        for (link, rate) in self.links.iter().filter_map(|link| Some((link, link.gb_per_s?))) {
            rates.entry(self.class(link)).or_default().push(rate);
        }
        // The upper of two, so that faults show when they are half of all, as with one slow host of four.
        let median = |mut rates: Vec<f64>| {
            rates.sort_by(f64::total_cmp);
            rates[rates.len() / 2]
        };
        self.medians = rates.into_iter().map(|(class, rates)| (class, median(rates))).collect();
    }

    fn class(&self, link: &Link) -> Class {
        let is_within_host = self.hosts[link.from].machine() == self.hosts[link.to].machine();
        Class { is_rdma: link.rail != TCP, is_within_host }
    }

    pub(super) fn median(&self, link: &Link) -> Option<f64> {
        self.medians.get(&self.class(link)).copied()
    }

    /// Below this it is slow.
    pub(super) fn limit(&self, link: &Link) -> Option<f64> {
        self.median(link).map(|median| self.threshold.given(median, link.line_rate))
    }

    fn lost_host(&self, link: &Link) -> Option<&Host> {
        [link.from, link.to].into_iter().map(|host| &self.hosts[host]).find(|host| host.fault.is_some())
    }

    pub(super) fn verdict(&self, link: &Link) -> Verdict {
        match link.gb_per_s {
            _ if link.wrong_bytes > 0 => Verdict::Corrupt,
            _ if link.failure.is_some() && self.lost_host(link).is_none() => Verdict::Dead,
            Some(rate) if self.limit(link).is_some_and(|limit| rate < limit) => Verdict::Slow,
            Some(_) => Verdict::Ok,
            None => Verdict::Untested,
        }
    }

    fn is_fault(&self, link: &Link) -> bool {
        self.verdict(link) <= Verdict::Slow
    }

    /// The grounds for its verdict.
    pub(super) fn detail(&self, link: &Link) -> String {
        let [rate, median, limit] =
            [link.gb_per_s, self.median(link), self.limit(link)].map(|it| Rate(it.unwrap_or(0.0)));
        match (self.verdict(link), self.lost_host(link)) {
            (Verdict::Corrupt, _) => {
                format!("{} of {} bytes arrived wrong", link.wrong_bytes, link.compared_bytes)
            }
            (Verdict::Dead, _) => link.failure.clone().unwrap_or_default(),
            (Verdict::Slow, _) => format!("{rate} GB/s, where the limit is {limit} and the median {median}"),
            (Verdict::Untested, Some(host)) => format!("{} is at fault", host.name),
            (Verdict::Untested, None) => "rails are made over TCP, which is dead here".into(),
            (Verdict::Ok, _) => format!("{rate} GB/s"),
        }
    }

    pub(super) fn title(&self, link: &Link) -> String {
        format!(
            "{} -> {} over {}",
            self.hosts[link.from].name, self.hosts[link.to].name, self.rails[link.rail]
        )
    }

    /// Each rail that has links, with a row for each sender.
    pub(super) fn matrices(&self) -> impl Iterator<Item = (&str, Vec<Vec<Option<&Link>>>)> {
        self.links.chunk_by(|link, next| link.rail == next.rail).map(|links| {
            let mut rows = vec![vec![None; self.hosts.len()]; self.hosts.len()];
            links.iter().for_each(|link| rows[link.from][link.to] = Some(link));
            (&*self.rails[links[0].rail], rows)
        })
    }

    /// The worst first.
    pub(super) fn faults(&self) -> Vec<&Link> {
        let mut faults: Vec<_> = self.links.iter().filter(|link| self.is_fault(link)).collect();
        faults.sort_by_key(|link| self.verdict(link));
        faults
    }

    pub(super) fn is_well(&self) -> bool {
        self.hosts.iter().all(|host| host.fault.is_none()) && self.faults().is_empty()
    }

    /// What no single link shows.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut counts = BTreeMap::<_, (usize, usize)>::new();
        for link in self.links.iter().filter(|link| self.verdict(link) != Verdict::Untested) {
            for end in [link.from, link.to] {
                let (faults, all) = counts.entry((link.rail, end)).or_default();
                (*faults, *all) = (*faults + usize::from(self.is_fault(link)), *all + 1);
            }
        }
        counts.retain(|_, (faults, all)| *faults >= LEAST_FAULTS_OF_A_SUSPECT && 2 * *faults >= *all);
        // With few hosts, a bad one makes half of each other's links bad too.
        let worst = |rail| counts.iter().filter(|it| it.0.0 == rail).map(|it| it.1.0).max().unwrap_or(0);
        let suspects = counts.iter().filter(|((rail, _), (faults, _))| 2 * *faults > worst(*rail));
        let suspects = suspects.map(|((rail, host), (faults, all))| {
            let (host, rail) = (&self.hosts[*host].name, &self.rails[*rail]);
            format!("{faults} of the {all} links of {host} over {rail} are at fault; check its card, cable and port")
        });
        let answering = || self.hosts.iter().filter(|host| host.fault.is_none());
        let usual = answering().map(|host| host.ports.len()).max().unwrap_or(0);
        let lacking = answering().filter(|host| host.ports.len() < usual).map(|host| {
            format!(
                "{} uses {} RDMA ports, and others {usual}; see `ibv_devinfo`",
                host.name,
                host.ports.len()
            )
        });
        suspects.chain(lacking).collect()
    }

    pub(super) fn summary(&self) -> String {
        let mut counts = BTreeMap::<_, usize>::new();
        self.links.iter().for_each(|link| *counts.entry(self.verdict(link)).or_default() += 1);
        let counts: Vec<_> =
            counts.iter().rev().map(|(verdict, count)| format!("{count} {verdict}")).collect();
        let (hosts, lost) = (self.hosts.len(), self.hosts.iter().filter(|host| host.fault.is_some()).count());
        let lost = if lost == 0 { String::new() } else { format!(", {lost} at fault") };
        let compared = self.links.iter().map(|link| link.compared_bytes as f64).sum::<f64>() / 1e9;
        format!(
            "{hosts} hosts{lost}. {} links: {}. {compared:.2} GB compared.",
            self.links.len(),
            counts.join(", ")
        )
    }

    /// For each class that was timed.
    pub(super) fn median_lines(&self) -> impl Iterator<Item = String> {
        self.medians.iter().map(|(class, median)| {
            let kind = if class.is_rdma { "RDMA" } else { "TCP" };
            let place = if class.is_within_host { " within a host" } else { "" };
            let limit = match self.threshold {
                Threshold::PercentOfLineRate(percent) if class.is_rdma => {
                    format!("{percent}% of the line rate")
                }
                threshold => Rate(threshold.given(*median, None)).to_string(),
            };
            let median = Rate(*median);
            format!("{kind}{place}: the median is {median} GB/s, and below {limit} is slow.")
        })
    }

    pub(super) fn to_json(&self) -> Value {
        let host = |host: &Host| json!({ "name": host.name, "rdma_ports": host.ports, "fault": host.fault });
        let link = |link: &Link| {
            json!({
                "from": self.hosts[link.from].name,
                "to": self.hosts[link.to].name,
                "rail": self.rails[link.rail],
                "verdict": self.verdict(link).to_string(),
                "detail": self.detail(link),
                "path": Some(&link.path).filter(|path| !path.is_empty()),
                "gb_per_s": link.gb_per_s,
                "median_gb_per_s": self.median(link),
                "slow_below_gb_per_s": self.limit(link),
                "timings": link.timings,
                "compared_bytes": link.compared_bytes,
                "wrong_bytes": link.wrong_bytes,
            })
        };
        json!({
            "ok": self.is_well(),
            "hosts": self.hosts.iter().map(host).collect::<Value>(),
            "links": self.links.iter().map(link).collect::<Value>(),
            "notes": self.notes(),
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use kvferry_rpc::Address;

    use super::*;

    /// Each host has these RDMA ports. `rate` gives GB/s, or none for a dead link.
    pub(in crate::qualify) fn timed(
        names: &[&str],
        ports: &[&str],
        rate: impl Fn(&Link) -> Option<u64>,
    ) -> Findings {
        let host = |name: &&str| {
            let address = Address::parse(name, 1).unwrap();
            Host {
                ports: ports.iter().map(|port| port.to_string()).collect(),
                ..Host::at(&address, address.clone())
            }
        };
        let hosts = names.iter().map(host).collect();
        let mut findings = Findings::new(hosts, &[], Threshold::PercentOfMedian(50.0)).unwrap();
        for index in 0..findings.links.len() {
            let outcome = match rate(&findings.links[index]) {
                _ if !findings.can_try(index) => continue,
                Some(rate) => Outcome { timed_bytes: rate * 1000, microseconds: 1, ..Outcome::default() },
                None => Outcome { failure: "no answer".into(), ..Outcome::default() },
            };
            findings.record(index, outcome);
        }
        findings.fix_medians();
        findings
    }

    fn faults(findings: &Findings) -> Vec<String> {
        findings.faults().into_iter().map(|link| findings.title(link)).collect()
    }

    #[test]
    fn one_slow_host_of_four_is_marked_and_named() {
        let findings = timed(&["a", "b", "c", "d"], &[], |link| {
            Some(if link.from == 2 || link.to == 2 { 1 } else { 10 })
        });
        assert_eq!(findings.faults().len(), 6);
        let [note] = &findings.notes()[..] else { panic!("{:?}", findings.notes()) };
        assert!(note.starts_with("6 of the 6 links of c:1 over tcp"));
    }

    #[test]
    fn links_are_compared_with_their_like() {
        let findings = timed(&["a:1", "a:2", "a:3", "a:4", "b"], &["x", "y"], |link| {
            match (link.rail, link.from, link.to) {
                (2, 4, 0) => Some(15),
                (TCP, 4, _) | (TCP, _, 4) => Some(2),
                (TCP, ..) => Some(9),
                _ => Some(40),
            }
        });
        assert_eq!(faults(&findings), ["b:1 -> a:1 over y"]);
    }

    #[test]
    fn a_share_of_the_line_rate_marks_links_that_are_all_slow() {
        let mut findings = timed(&["a", "b"], &["x/gpu0"], |link| Some(if link.from == 0 { 39 } else { 41 }));
        assert!(findings.is_well());
        findings.threshold = Threshold::PercentOfLineRate(80.0);
        for link in findings.select(|link| link.rail != TCP) {
            findings.record(link, Outcome { megabits: 400_000, ..Outcome::default() });
        }
        assert_eq!(faults(&findings), ["a:1 -> b:1 over x/gpu0"]);
    }

    #[test]
    fn rails_are_not_blamed_for_tcp() {
        let findings = timed(&["a", "b"], &["x"], |link| (link.from == 0).then_some(1));
        assert_eq!(faults(&findings), ["b:1 -> a:1 over tcp"]);
        assert!(findings.summary().contains("2 ok, 1 untested, 1 dead"));
    }
}
