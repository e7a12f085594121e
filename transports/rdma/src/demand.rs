//! Which pairs of ports a transfer needs rails between. It owns no socket and reads no clock.

use kvferry_wire::RailEnd;

use crate::port_config::MOST_QUEUE_PAIRS;
use crate::port_set::PortSet;

/// The ports that are nearest to a transfer's memory, at this end and at the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Demand {
    pub(crate) ours: PortSet,
    pub(crate) theirs: PortSet,
}

impl Demand {
    pub(crate) fn is_served_by(self, (ours, theirs): (u8, u8)) -> bool {
        self.ours.contains(ours) && self.theirs.contains(theirs)
    }
}

/// The addresses of the ports at both ends.
#[derive(Default)]
pub(crate) struct PortEnds {
    pub(crate) ours: Vec<RailEnd>,
    pub(crate) theirs: Vec<RailEnd>,
}

impl PortEnds {
    /// Returns how many queue pairs fill our port and the peer's.
    pub(crate) fn queue_pairs(&self, (ours, theirs): (u8, u8)) -> usize {
        let most = |ends: &[RailEnd], port| {
            ends.iter().filter(|end| end.port == port).map(|end| end.queue_pairs).max()
        };
        most(&self.ours, ours).max(most(&self.theirs, theirs)).unwrap_or(1).clamp(1, MOST_QUEUE_PAIRS).into()
    }

    /// Returns the demands of memory near `ours` for a node's pool, which has a part on each NUMA node of its ports.
    pub(crate) fn for_pool(&self, ours: PortSet) -> Vec<Demand> {
        let mut nodes = Vec::from_iter(self.theirs.iter().map(|end| end.numa_node));
        nodes.sort_unstable();
        nodes.dedup();
        let on = |node| self.theirs.iter().filter(|end| end.numa_node == node).map(|end| end.port).collect();
        nodes.into_iter().map(|node| Demand { ours, theirs: on(node) }).collect()
    }

    /// Returns the pairs, each as our port and the peer's, that serve a demand. `joined` has those with a rail, the
    /// primary ones first.
    ///
    /// Each port of the end with fewer gets a partner, or several if they are slower. Partners go by the place of the
    /// port's primary rail, so that the ranks of one host choose different ones.
    pub(crate) fn pairs(&self, demand: Demand, joined: &[(u8, u8)]) -> Vec<(u8, u8)> {
        let (ours, theirs) = (rates(&self.ours, demand.ours), rates(&self.theirs, demand.theirs));
        if ours.len() <= theirs.len() {
            return partners(&ours, &theirs, joined);
        }
        let flip = |(a, b): &(u8, u8)| (*b, *a);
        partners(&theirs, &ours, &Vec::from_iter(joined.iter().map(flip))).iter().map(flip).collect()
    }
}

/// Returns each active port of the set, with its megabits a second.
fn rates(ends: &[RailEnd], ports: PortSet) -> Vec<(u8, u32)> {
    let rate = |port| Some((port, ends.iter().find(|end| end.port == port)?.megabits.max(1)));
    ports.iter().filter_map(rate).collect()
}

fn partners(few: &[(u8, u32)], many: &[(u8, u32)], joined: &[(u8, u8)]) -> Vec<(u8, u8)> {
    let mut pairs: Vec<(u8, u8)> = Vec::new();
    for &(port, rate) in few {
        let place = joined.iter().find(|pair| pair.0 == port).map_or(port, |pair| pair.1);
        let mut choices = many.to_vec();
        choices.rotate_left(usize::from(place) % many.len());
        let is_taken = |other: u8| pairs.iter().any(|pair| pair.1 == other);
        choices.sort_by_key(|(other, _)| (!joined.contains(&(port, *other)), is_taken(*other)));
        let mut missing = rate;
        for (other, other_rate) in choices {
            if missing > 0 {
                pairs.push((port, other));
                missing = missing.saturating_sub(other_rate);
            }
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use kvferry_wire::GidKind;

    use super::*;

    fn host(ports: u8, megabits: u32) -> Vec<RailEnd> {
        let end = |port| RailEnd {
            port,
            name: String::new(),
            kind: GidKind::InfiniBand,
            gid: std::net::Ipv6Addr::LOCALHOST,
            gid_index: 0,
            prefix_bits: 64,
            lid: 0,
            mtu: 4096,
            reads: 16,
            megabits,
            ruled_out: false,
            numa_node: port / 4,
            queue_pairs: 2,
        };
        (0..ports).map(end).collect()
    }

    fn pool_pairs(theirs: Vec<RailEnd>, port: u8) -> Vec<(u8, u8)> {
        let joined = Vec::from_iter(theirs.iter().map(|end| (end.port, end.port)));
        let ends = PortEnds { ours: host(8, 400_000), theirs };
        ends.for_pool(PortSet::from_iter([port])).into_iter().flat_map(|it| ends.pairs(it, &joined)).collect()
    }

    #[test]
    fn eight_ranks_load_a_nodes_ports_evenly() {
        for port in 0..8 {
            assert_eq!(pool_pairs(host(8, 400_000), port), [(port, port % 4), (port, 4 + port % 4)]);
            assert_eq!(pool_pairs(host(2, 400_000), port), [(port, port % 2)]);
        }
    }

    #[test]
    fn a_fast_port_gets_several_slow_partners() {
        assert_eq!(pool_pairs(host(4, 200_000), 1), [(1, 1), (1, 2)]);
    }

    #[test]
    fn ports_that_are_down_or_out_of_reach_get_no_pair() {
        let ends = PortEnds { ours: host(2, 1), theirs: host(2, 1) };
        for ours in [PortSet::from_iter([5]), PortSet::default()] {
            assert_eq!(ends.pairs(Demand { ours, theirs: PortSet::from_iter([0]) }, &[]), []);
        }
    }
}
