//! Which ports and GIDs of two endpoints to join, and in what order. It owns no socket and reads no clock.
//!
//! A port has at most one primary rail to a peer. Those are tried in waves, each port taking its best pair that is left.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use kvferry_wire::{GidKind, RailEnd};

/// What passes any Ethernet, whose frames may be limited to 1,500 bytes somewhere on the way.
const SAFE_MTU: u16 = 1024;

/// Why two GIDs may reach each other. The best is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(crate) enum Reason {
    InfiniBand,
    #[strum(to_string = "RoCE v2 in one subnet")]
    SameSubnet,
    #[strum(to_string = "RoCE v2, routed")]
    Routed,
    #[strum(to_string = "RoCE v1, as no RoCE v2 pair works")]
    RoceV1,
    #[strum(to_string = "link-local, as no other pair works")]
    LinkLocal,
}

pub(crate) fn reason(ours: &RailEnd, theirs: &RailEnd) -> Option<Reason> {
    let family = |gid: Ipv6Addr| (gid.to_ipv4_mapped().is_some(), gid.is_unicast_link_local());
    let shared_bits = (ours.gid.to_bits() ^ theirs.gid.to_bits()).leading_zeros();
    let is_same_subnet = shared_bits >= ours.prefix_bits.into();
    match ours.kind {
        kind if kind != theirs.kind => None,
        GidKind::InfiniBand => Some(Reason::InfiniBand),
        _ if family(ours.gid) != family(theirs.gid) => None,
        _ if ours.gid.is_unicast_link_local() => Some(Reason::LinkLocal),
        GidKind::RoceV1 => is_same_subnet.then_some(Reason::RoceV1),
        GidKind::RoceV2 => Some(if is_same_subnet { Reason::SameSubnet } else { Reason::Routed }),
    }
}

/// The peer's port that one of ours would be joined to first. A trial keeps to it, since a turn to another
/// would hide a fault.
pub(crate) fn partner(ours: &[RailEnd], theirs: &[RailEnd], our_place: u8) -> Option<u8> {
    let pairs = ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
    let ranked = pairs.filter_map(|(ours, theirs)| {
        let (is_pinned_away, is_ipv6) =
            (ours.ruled_out || theirs.ruled_out, ours.gid.to_ipv4_mapped().is_none());
        let likeness = (ours.name != theirs.name, theirs.port != our_place);
        Some(((is_pinned_away, reason(ours, theirs)?, is_ipv6, likeness), theirs.port))
    });
    ranked.min().map(|(_, port)| port)
}

#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub(crate) ours: RailEnd,
    pub(crate) theirs: RailEnd,
    pub(crate) rank: Rank,
}

impl Candidate {
    /// The pair that a peer has dialled. It cannot tell whether the peer lowered the MTU.
    pub(crate) fn accepted(ours: RailEnd, theirs: RailEnd) -> Self {
        let rank = (reason(&ours, &theirs).unwrap_or(Reason::LinkLocal), false);
        Self { ours, theirs, rank }
    }

    /// The line rate of the slower port.
    pub(crate) fn megabits(&self) -> u32 {
        self.ours.megabits.min(self.theirs.megabits)
    }

    pub(crate) fn ports(&self) -> (u8, u8) {
        (self.ours.port, self.theirs.port)
    }
}

/// The reason, and whether the MTU was lowered.
pub(crate) type Rank = (Reason, bool);

/// For each of our ports, the rank that has worked. After a cut, a worse one must not win by being tried just
/// as the cable comes back.
pub(crate) type Record = HashMap<u8, Rank>;

/// Whether two rails, each given as our port and the peer's, have a port in common.
fn share_a_port(a: (u8, u8), b: (u8, u8)) -> bool {
    a.0 == b.0 || a.1 == b.1
}

/// The place of a rail in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    /// Our port and the peer's.
    pub(crate) ports: (u8, u8),
    /// Tells apart the rails between those ports. Zero is a primary rail.
    pub(crate) index: u8,
}

impl Slot {
    /// For a rail that only tests a pair of GIDs, beside those in use.
    pub(crate) const TRIAL_INDEX: u8 = u8::MAX;

    pub(crate) fn is_primary(self) -> bool {
        self.index == 0
    }

    /// Whether a group cannot have a rail in both.
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        self == other || (self.is_primary() && other.is_primary() && share_a_port(self.ports, other.ports))
    }
}

/// Returns every pair of GIDs that may work, with each MTU to try. The best is first.
pub(crate) fn candidates(ours: &[RailEnd], theirs: &[RailEnd]) -> Vec<Candidate> {
    Round::new(ours, theirs, &Record::default(), 0).left
}

/// One pass over the pairs.
pub(crate) struct Round {
    /// The best is first.
    left: Vec<Candidate>,
}

impl Round {
    /// `spread` differs between endpoints, so that those with few ports do not all pick a peer's first.
    pub(crate) fn new(ours: &[RailEnd], theirs: &[RailEnd], record: &Record, spread: u64) -> Self {
        let ports = |ends: &[RailEnd]| ends.iter().map(|end| u64::from(end.port) + 1).max().unwrap_or(1);
        let (our_ports, their_ports) = (ports(ours), ports(theirs));
        let shift = if our_ports == their_ports { 0 } else { spread % our_ports.max(their_ports) };
        let mut left = Vec::new();
        for (ours, theirs) in ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs))) {
            let Some(reason) = reason(ours, theirs) else { continue };
            left.push(Candidate { ours: ours.clone(), theirs: theirs.clone(), rank: (reason, false) });
            if reason != Reason::InfiniBand && ours.mtu.min(theirs.mtu) > SAFE_MTU {
                let ours = RailEnd { mtu: SAFE_MTU, ..ours.clone() };
                left.push(Candidate { ours, theirs: theirs.clone(), rank: (reason, true) });
            }
        }
        left.retain(|pair| record.get(&pair.ours.port).is_none_or(|rank| pair.rank <= *rank));
        // Hosts are cabled alike, so ports of one name or place are the likeliest to be on one switch.
        left.sort_by_key(|Candidate { ours, theirs, rank }| {
            let offset = (u64::from(theirs.port) + 64 * their_ports - u64::from(ours.port) + shift)
                % our_ports.max(their_ports);
            (*rank, ours.gid.to_ipv4_mapped().is_none(), ours.name != theirs.name, offset)
        });
        Self { left }
    }

    /// Takes back a pair whose ports were in use for a moment.
    pub(crate) fn again(&mut self, candidate: Candidate) {
        self.left.insert(0, candidate);
    }

    /// The pairs to try side by side, given our port and theirs for each rail there is. None ends the round.
    pub(crate) fn next_wave(&mut self, rails: &[(u8, u8)]) -> Vec<Candidate> {
        self.left.retain(|candidate| !rails.iter().any(|rail| share_a_port(candidate.ports(), *rail)));
        // A port waits for its best pairs rather than settle for a worse one that is free now.
        let (mut our_best, mut their_best) = (HashMap::new(), HashMap::new());
        let mut wave: Vec<Candidate> = Vec::new();
        self.left.retain(|candidate| {
            let ours = *our_best.entry(candidate.ours.port).or_insert(candidate.rank);
            let theirs = *their_best.entry(candidate.theirs.port).or_insert(candidate.rank);
            let is_free = !wave.iter().any(|other| share_a_port(candidate.ports(), other.ports()));
            let is_next = is_free && candidate.rank == ours && candidate.rank == theirs;
            wave.extend(is_next.then(|| candidate.clone()));
            !is_next
        });
        wave
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(port: u8, gid_index: u8, kind: GidKind, gid: &str) -> RailEnd {
        let gid: Ipv6Addr = gid.parse().or_else(|_| format!("::ffff:{gid}").parse()).unwrap();
        let prefix_bits = if gid.to_ipv4_mapped().is_some() { 120 } else { 64 };
        let (name, lid, mtu, reads, megabits) = (format!("mlx5_{port}"), 0, 4096, 16, 400_000);
        RailEnd {
            port,
            name,
            kind,
            gid,
            gid_index,
            prefix_bits,
            lid,
            mtu,
            reads,
            megabits,
            ruled_out: false,
            numa_node: 0,
            queue_pairs: 1,
        }
    }

    /// The table of a ConnectX card: link-local and IPv4, each as RoCE v1 and v2.
    fn card(port: u8, ip: &str) -> Vec<RailEnd> {
        let local = format!("fe80::{}", ip.replace('.', ":"));
        let gids = [
            (GidKind::RoceV1, &*local),
            (GidKind::RoceV2, &local),
            (GidKind::RoceV1, ip),
            (GidKind::RoceV2, ip),
        ];
        gids.iter().zip(0..).map(|((kind, gid), index)| end(port, index, *kind, gid)).collect()
    }

    /// Runs a round. Gives the pairs that worked, and the number of waves.
    fn join(
        ours: &[RailEnd],
        theirs: &[RailEnd],
        record: &Record,
        works: impl Fn(&Candidate) -> bool,
    ) -> (Vec<Candidate>, usize) {
        let (mut round, mut rails) = (Round::new(ours, theirs, record, 0), Vec::<Candidate>::new());
        for waves in 0.. {
            let ports: Vec<_> = rails.iter().map(|rail| (rail.ours.port, rail.theirs.port)).collect();
            let wave = round.next_wave(&ports);
            if wave.is_empty() {
                return (rails, waves);
            }
            rails.extend(wave.into_iter().filter(&works));
        }
        unreachable!()
    }

    fn host(number: u8, subnet: impl Fn(u8) -> u8) -> Vec<RailEnd> {
        (0..8).flat_map(|port| card(port, &format!("10.0.{}.{}", subnet(port), 10 * number + port))).collect()
    }

    #[test]
    fn eight_rails_pair_by_subnet_in_one_wave_however_they_are_numbered() {
        let (rails, waves) =
            join(&host(1, |port| port), &host(2, |port| 7 - port), &Record::default(), |_| true);
        assert_eq!((rails.len(), waves), (8, 1));
        assert!(rails.iter().all(|rail| rail.theirs.port == 7 - rail.ours.port && rail.ours.gid_index == 3));
    }

    #[test]
    fn routed_hosts_use_roce_v2_over_ip_and_ports_of_one_name() {
        let (rails, waves) =
            join(&host(1, |port| port), &host(2, |port| 100 + port), &Record::default(), |_| true);
        assert_eq!((rails.len(), waves), (8, 1));
        assert!(
            rails
                .iter()
                .all(|rail| rail.theirs.port == rail.ours.port && rail.rank == (Reason::Routed, false))
        );
    }

    #[test]
    fn a_port_on_trial_has_the_partner_that_it_has_among_all() {
        let cablings: [fn(u8) -> u8; 3] = [|port| port, |port| 7 - port, |port| 100 + port];
        for subnet in cablings {
            let (ours, theirs) = (host(1, |port| port), host(2, subnet));
            for rail in join(&ours, &theirs, &Record::default(), |_| true).0 {
                let alone: Vec<_> = ours.iter().filter(|end| end.port == rail.ours.port).cloned().collect();
                assert_eq!(partner(&alone, &theirs, rail.ours.port), Some(rail.theirs.port));
            }
        }
    }

    #[test]
    fn each_fallback_is_reached_and_only_when_needed() {
        let (ours, theirs) = (card(0, "10.0.0.1"), card(0, "10.0.0.2"));
        let chosen =
            |works: fn(&Candidate) -> bool| join(&ours, &theirs, &Record::default(), works).0[0].rank;
        assert_eq!(chosen(|pair| pair.ours.mtu == 1024), (Reason::SameSubnet, true));
        assert_eq!(chosen(|pair| pair.ours.gid_index != 3), (Reason::RoceV1, false));
        assert_eq!(chosen(|pair| pair.ours.gid_index == 1), (Reason::LinkLocal, false));
    }

    #[test]
    fn kinds_and_families_do_not_mix() {
        let ends = [
            end(0, 0, GidKind::InfiniBand, "fe80::1"),
            end(0, 0, GidKind::RoceV2, "fe80::1"),
            end(0, 0, GidKind::RoceV2, "2001:db8::1"),
            end(0, 0, GidKind::RoceV2, "10.0.0.1"),
            end(0, 0, GidKind::RoceV1, "10.0.0.1"),
        ];
        for (ours, theirs) in ends.iter().flat_map(|ours| ends.iter().map(move |theirs| (ours, theirs))) {
            assert_eq!(reason(ours, theirs).is_some(), ours == theirs);
        }
    }

    #[test]
    fn a_rail_that_was_cut_does_not_come_back_worse() {
        let (ours, theirs, mut record) = (card(0, "10.0.0.1"), card(0, "10.0.0.2"), Record::default());
        record.insert(0, join(&ours, &theirs, &record, |_| true).0[0].rank);
        assert!(join(&ours, &theirs, &record, |pair| pair.rank != (Reason::SameSubnet, false)).0.is_empty());
    }

    #[test]
    fn endpoints_with_one_port_spread_over_a_peer_s_eight() {
        let ours = [RailEnd { name: "other".to_owned(), ..end(0, 3, GidKind::RoceV2, "10.0.0.200") }];
        let theirs = host(2, |_| 0);
        let first =
            |spread| Round::new(&ours, &theirs, &Record::default(), spread).next_wave(&[])[0].theirs.port;
        assert_eq!((0..8).map(first).collect::<std::collections::BTreeSet<_>>().len(), 8);
    }

    #[test]
    fn any_cabling_ends_with_every_cable_in_use() {
        for seed in 0..20 {
            let mut cables: Vec<u8> = (0..8).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut cables);
            let works = |pair: &Candidate| cables[usize::from(pair.ours.port)] == pair.theirs.port;
            let (rails, _) = join(&host(1, |_| 0), &host(2, |_| 0), &Record::default(), works);
            assert_eq!(rails.len(), 8, "seed {seed}");
            assert!(rails.iter().all(|rail| rail.rank == (Reason::SameSubnet, false)), "seed {seed}");
        }
    }
}
