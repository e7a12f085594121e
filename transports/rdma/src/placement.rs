//! Which shard owns the queue pairs of each port.

use kvferry_memory::NumaNode;
use kvferry_shard::Shards;

use crate::ports::Ports;

/// The NUMA node of each shard and of each port, where that is known.
pub(crate) struct Placement {
    shards: Vec<Option<u32>>,
    ports: Vec<Option<u32>>,
}

impl Placement {
    pub(crate) fn new(shards: &Shards, ports: &Ports) -> Self {
        let node =
            |shard| shards.numa_node(shard).or(confinement(shards, ports, shard).map(|node| node.number));
        Self {
            shards: (0..shards.count()).map(node).collect(),
            ports: ports.all.iter().map(|port| port.place.numa).collect(),
        }
    }

    /// Returns a shard for each port. The ports of a NUMA node take its shards in turn, or all shards if it has none.
    /// Each peer begins at another `turn`.
    pub(crate) fn shards_of_ports(&self, turn: usize) -> Vec<usize> {
        let all = 0..self.shards.len();
        let shard = |(port, node): (usize, &Option<u32>)| {
            let near =
                Vec::from_iter(all.clone().filter(|shard| node.is_some() && self.shards[*shard] == *node));
            let place = turn + self.ports[..port].iter().filter(|other| *other == node).count();
            if near.is_empty() { place % all.end } else { near[place % near.len()] }
        };
        self.ports.iter().enumerate().map(shard).collect()
    }

    /// Returns which of the ports' shards runs a rail group. A rank uses one port, so with the driver on that port's
    /// shard its chunks cross no further thread. Other groups take the shards in turn.
    pub(crate) fn driver_shard(
        &self,
        shards_of_ports: &[usize],
        turn: usize,
        gpu_port: Option<usize>,
    ) -> usize {
        let in_turn = shards_of_ports.iter().position(|shard| *shard == turn % self.shards.len());
        shards_of_ports[gpu_port.or(in_turn).unwrap_or(0)]
    }
}

/// Returns the NUMA node that a shard must keep to once it has a queue pair, unless it is pinned to a core. It may still
/// leave a busy core there. With fewer shards than nodes, each has ports on several and is left free. A trial of one
/// port borrows the shards, and moves none.
pub(crate) fn confinement<'a>(shards: &Shards, ports: &'a Ports, shard: usize) -> Option<&'a NumaNode> {
    let nodes = &ports.numa_nodes;
    let is_confined = ports.on_trial.is_none()
        && shards.numa_node(shard).is_none()
        && (1..=shards.count()).contains(&nodes.len());
    is_confined.then(|| &nodes[shard % nodes.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_two_sockets(shards: &[u32]) -> Placement {
        Placement {
            shards: shards.iter().copied().map(Some).collect(),
            ports: (0..8).map(|port| Some(port / 4)).collect(),
        }
    }

    #[test]
    fn each_port_gets_a_shard_of_its_own_socket_and_peers_differ() {
        let placement = on_two_sockets(&[1, 0, 1, 0, 1, 0, 1, 0]);
        assert_eq!(placement.shards_of_ports(0), [1, 3, 5, 7, 0, 2, 4, 6]);
        assert_eq!(placement.shards_of_ports(1), [3, 5, 7, 1, 2, 4, 6, 0]);
    }

    #[test]
    fn drivers_take_every_shard_in_turn_unless_there_is_a_gpu() {
        let placement = on_two_sockets(&[1, 0, 1, 0, 1, 0, 1, 0]);
        let driver =
            |turn, gpu_port| placement.driver_shard(&placement.shards_of_ports(turn), turn, gpu_port);
        assert_eq!(Vec::from_iter((0..8).map(|turn| driver(turn, None))), Vec::from_iter(0..8));
        assert_eq!([0, 1].map(|turn| driver(turn, Some(5))), [2, 4]);
    }

    #[test]
    fn ports_with_no_near_shard_take_all() {
        assert_eq!(on_two_sockets(&[1, 1, 1]).shards_of_ports(0), [0, 1, 2, 0, 0, 1, 2, 0]);
        let unknown = Placement { shards: vec![None; 2], ports: vec![None; 3] };
        assert_eq!(unknown.shards_of_ports(1), [1, 0, 1]);
    }
}
