//! Hosts with 8 GPUs and 8 fast NICs: which ports the bytes take, also where GPUDirect fails.

use kvferry_rdma::TopologyFile;

use super::gpus::Sysfs;
use super::model::Card;
use super::*;

/// Host 1 calls, and host 2 answers.
pub struct Cluster {
    pub switch: Arc<Switch>,
    pub sysfs: Sysfs,
}

impl Cluster {
    pub fn new(is_routed: bool) -> Self {
        let switch = Arc::<Switch>::default();
        switch.0.lock().is_routed = is_routed;
        Self { switch, sysfs: Sysfs::new() }
    }

    pub fn host(&self, host: u8, ports: u8) -> Stack {
        self.rdma(host, ports, self.settings()).add_to(tcp())
    }

    pub fn settings(&self) -> Settings {
        Settings { sysfs: Some(self.sysfs.root()), ..Settings::default() }
    }

    pub fn rdma(&self, host: u8, ports: u8, settings: Settings) -> Rdma {
        let card = |cable| {
            let mut card: Card = self.switch.card(host, cable);
            (card.location, card.megabits, card.mtu) = (Some(self.sysfs.nic(cable)), 400_000, 4096);
            Arc::new(card) as _
        };
        Rdma::new(&Vec::from_iter((0..ports).map(card)), settings).unwrap()
    }

    pub fn engines(&self, local: Memory, remote: Memory) -> Engines {
        self.engines_on([1, 2].map(|host| self.host(host, 8)), local, remote)
    }

    pub fn engines_on(&self, hosts: [Stack; 2], local: Memory, remote: Memory) -> Engines {
        let [near, far] = hosts.map(|host| Engine::start(&host, loopback()).unwrap());
        near.register(local.region()).unwrap();
        far.register(remote.region()).unwrap();
        Engines { switch: self.switch.clone(), near, far, local, remote }
    }

    fn store(&self, node_ports: u8) -> (Store, Node) {
        let store = Store::between(self.host(1, 8), self.host(2, node_ports), self.switch.clone());
        let node = store.node(&store.far, loopback(), 4 * SIZE);
        (store, node)
    }

    /// Returns the cables of host 1 and host 2 between which payload has gone since the last call.
    pub fn take_pairs(&self) -> Vec<(u8, u8)> {
        let paths = std::mem::take(&mut self.switch.0.lock().paths);
        let pairs = paths.into_keys().map(|(a, b)| (a.min(b).1, a.max(b).1));
        Vec::from_iter(std::collections::BTreeSet::from_iter(pairs))
    }

    /// Checks that `work` uses these pairs of cables and no others.
    fn keeps_to(&self, pairs: &[(u8, u8)], mut work: impl FnMut()) {
        from_the_first_call(|| {
            work();
            self.take_pairs() == pairs
        });
    }

    /// Whether at least so many bytes take the rails during `work`.
    pub fn carries(&self, bytes: u64, work: impl FnOnce()) -> bool {
        let moved = || self.switch.0.lock().moved.values().sum::<u64>();
        let before = moved();
        work();
        moved() - before >= bytes
    }
}

pub fn round_trip(engines: &Engines, seed: u64) {
    engines.write(seed).wait().unwrap();
    assert!(engines.remote.has(seed));
    engines.remote.fill(seed + 1);
    engines.read().wait().unwrap();
    assert!(engines.local.has(seed + 1));
}

pub fn put_and_get(Store { client, .. }: &Store, memory: &Memory, seed: u64) {
    let (keys, options) = (Keys::from_iter(["key"]), PutOptions { replace: true, ..PutOptions::default() });
    memory.fill(seed);
    assert_eq!(client.put(keys.clone(), vec![SIZE], memory.whole(), options).wait().unwrap(), [Ok(())]);
    memory.fill(seed + 1);
    let get = client.get(keys, vec![Wanted::Whole { capacity: SIZE }], memory.whole(), Intent::Use, None);
    assert_eq!(get.wait().unwrap(), [Ok(Some(SIZE))]);
    assert!(memory.has(seed));
}

#[test]
fn any_two_gpus_use_their_own_ports_from_the_first_call_on_and_get_two_queue_pairs() {
    for (here, there) in [(0, 4), (3, 3), (6, 1)] {
        let cluster = Cluster::new(true);
        let engines = cluster.engines(Memory::on_gpu(here), Memory::on_gpu(there));
        let registered = cluster.switch.registered(1, Some(engines.local.ranges()[0]));
        assert_eq!(Vec::from_iter(registered), [(here, SIZE)]);
        cluster.keeps_to(&[(here, there)], || round_trip(&engines, 1));
        eventually(|| {
            round_trip(&engines, 1);
            cluster.switch.0.lock().paths.values().any(|queues| queues.len() == 2)
        });
        assert_eq!(cluster.take_pairs(), [(here, there)]);
    }
}

#[test]
fn a_primary_rail_that_is_still_connecting_counts_among_its_ports_queue_pairs() {
    let cluster = Cluster::new(true);
    cluster.switch.0.lock().connect_times.insert((1, 3), Duration::from_millis(500));
    let engines = cluster.engines(Memory::on_gpu(3), Memory::on_gpu(3));
    cluster.keeps_to(&[(3, 3)], || round_trip(&engines, 1));
    eventually(|| {
        round_trip(&engines, 1);
        cluster.switch.0.lock().paths.values().any(|queues| queues.len() >= 2)
    });
    assert_eq!(cluster.switch.queues_on((1, 3)), 2);
}

#[test]
fn a_gpu_reaches_a_node_with_one_port_through_its_own() {
    let (cluster, memory) = (Cluster::new(true), Memory::on_gpu(5));
    let (store, _node) = cluster.store(1);
    store.client.register(memory.region()).unwrap();
    from_the_first_call(|| {
        let is_carried = cluster.carries(2 * SIZE, || put_and_get(&store, &memory, 1));
        cluster.take_pairs() == [(5, 0)] && is_carried
    });
}

#[test]
fn a_pool_is_registered_before_any_put_and_each_part_takes_a_port_of_its_socket() {
    let (cluster, memory) = (Cluster::new(true), Memory::on_gpu(5));
    let (store, _node) = cluster.store(8);
    eventually(|| {
        cluster.switch.registered(2, None).values().filter(|bytes| **bytes > 4 * SIZE).count() == 8
    });
    store.client.register(memory.region()).unwrap();
    cluster.keeps_to(&[(5, 1), (5, 5)], || {
        cluster.switch.0.lock().posted.clear();
        put_and_get(&store, &memory, 1);
    });

    let posted = std::mem::take(&mut cluster.switch.0.lock().posted);
    let start = cluster.switch.largest_region(2).address;
    let is_far =
        |cable: u8, address| kvferry_memory::interleaved_node(address - start, 2) != usize::from(cable / 4);
    assert!(!posted.is_empty() && !posted.iter().any(|((_, cable), request)| is_far(*cable, request.local)));
}

#[test]
fn all_ports_register_a_part_of_a_pool_at_once() {
    let cluster = Cluster::new(true);
    cluster.switch.0.lock().register_barrier.insert(2, Arc::new(std::sync::Barrier::new(8)));
    let store = Store::between(cluster.host(1, 8), cluster.host(2, 8), cluster.switch.clone());
    let _node = store.node(&store.far, loopback(), 8 * SIZE);
    eventually(|| {
        cluster.switch.registered(2, None).values().filter(|bytes| **bytes > 8 * SIZE).count() == 8
    });
}

#[test]
fn a_part_of_a_pool_that_was_refused_is_registered_later() {
    let (cluster, memory) = (Cluster::new(true), Memory::new());
    cluster.switch.0.lock().register_refusals.insert((2, 0), 1);
    let (store, _node) = cluster.store(1);
    store.client.register(memory.region()).unwrap();
    eventually(|| cluster.carries(2 * SIZE, || put_and_get(&store, &memory, 1)));
    assert_eq!(cluster.switch.0.lock().register_refusals[&(2, 0)], 0);
}

#[test]
fn where_rails_are_isolated_the_bytes_are_staged_and_take_the_far_gpus_rail() {
    let cluster = Cluster::new(false);
    let engines = cluster.engines(Memory::on_gpu(0), Memory::on_gpu(4));
    eventually(|| cluster.carries(2 * SIZE, || round_trip(&engines, 1)));
    cluster.take_pairs();
    assert!(cluster.carries(2 * SIZE, || round_trip(&engines, 3)));
    assert_eq!(cluster.take_pairs(), [(4, 4)]);
}

#[test]
fn gpudirect_that_fails_costs_its_rails_once_and_the_bytes_stay_on_rdma() {
    for host in [1, 2] {
        let cluster = Cluster::new(true);
        let engines = cluster.engines(Memory::on_gpu(2), Memory::on_gpu(2));
        let memory = if host == 1 { &engines.local } else { &engines.remote }.ranges()[0];
        cluster.switch.0.lock().unreachable.extend((0..8).map(|cable| ((host, cable), memory)));
        eventually(|| cluster.carries(2 * SIZE, || round_trip(&engines, 1)));
        (0..5).for_each(|seed| assert!(cluster.carries(2 * SIZE, || round_trip(&engines, 2 * seed))));
        // The port has two queue pairs, and both may have had a chunk.
        assert!((1..=2).contains(&cluster.switch.0.lock().memory_faults));
    }
}

#[test]
fn a_client_learns_from_its_node_that_gpudirect_fails() {
    let (cluster, memory) = (Cluster::new(true), Memory::on_gpu(2));
    let (store, _node) = cluster.store(8);
    store.client.register(memory.region()).unwrap();
    cluster.switch.0.lock().unreachable.extend((0..8).map(|cable| ((1, cable), memory.ranges()[0])));
    eventually(|| cluster.carries(2 * SIZE, || put_and_get(&store, &memory, 1)));
    (0..5).for_each(|seed| assert!(cluster.carries(2 * SIZE, || put_and_get(&store, &memory, 2 * seed))));
    // The port has two queue pairs to each of the node's sockets.
    assert!((1..=4).contains(&cluster.switch.0.lock().memory_faults));
}

#[test]
fn a_gpu_that_its_own_port_refuses_takes_the_others_of_its_socket() {
    let cluster = Cluster::new(true);
    cluster.switch.0.lock().register_refusals.insert((1, 0), 1);
    let engines = cluster.engines(Memory::on_gpu(0), Memory::on_gpu(2));
    let registered = cluster.switch.registered(1, Some(engines.local.ranges()[0]));
    assert_eq!(Vec::from_iter(registered.into_keys()), [1, 2, 3]);
    from_the_first_call(|| cluster.carries(2 * SIZE, || round_trip(&engines, 1)));
}

#[test]
fn a_topology_file_chooses_the_ports_where_sysfs_knows_nothing() {
    let cluster = Cluster::new(true);
    let text = r#"{"cuda:0": [["model6"], ["model7"]], "cuda:1": [["model7"], ["model6"]]}"#;
    let topology = Some(TopologyFile::read(&cluster.sysfs.write("topology.json", text)).unwrap());
    let hosts = [1, 2].map(|host| {
        cluster.rdma(host, 8, Settings { topology: topology.clone(), ..Settings::default() }).add_to(tcp())
    });
    let engines = cluster.engines_on(hosts, Memory::on_gpu(0), Memory::on_gpu(1));
    cluster.keeps_to(&[(6, 7)], || round_trip(&engines, 1));
    assert_eq!(Vec::from_iter(cluster.switch.registered(1, None).into_keys()), [6, 7]);
}

#[test]
fn a_rail_takes_its_ports_traffic_class() {
    let cluster = Cluster::new(true);
    cluster.sysfs.write("class/infiniband/model0/tc/1/traffic_class", "Global tclass=106\n");
    let engines = cluster.engines_on([1, 2].map(|host| cluster.host(host, 1)), Memory::new(), Memory::new());
    from_the_first_call(|| engines.near.is_direct(engines.far.address()).wait().unwrap());
    assert_eq!(Vec::from_iter(cluster.switch.0.lock().connections.values().map(|it| it.1)), [106, 106]);
}
