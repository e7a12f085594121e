//! Trials of one port, between a node and a host that has none.

use kvferry_memory::Ordinal;
use kvferry_rpc::{Peers, RequestOptions, Scope};
use kvferry_shard::Readable;
use kvferry_trial::{TrialGpus, TrialServer, Trials};
use kvferry_wire::{ListRails, NodeInfo, Rails, Role, Trial, Tried};

use super::gpu_hosts::Cluster;
use super::*;

#[test]
fn a_trial_keeps_to_its_port() {
    let store = Store::new();
    let plain = store.far.network.clone();
    let host = store.far.clone().with(move |scope| Arc::new(Trials::new(&plain, scope)));
    let node = store.node(&host, loopback(), SIZE);
    let server = TrialServer::start(&network(&store.switch, 3), loopback().to_bind(), None).unwrap();
    let receiver = Address { port: server.port(), ..loopback() };

    let scope = Scope::new("asker", host.shards.clone());
    let (peers, call) =
        (Peers::new(&tcp(), Role::Node, &scope), scope.call(Duration::from_secs(100)).unwrap());
    let options = RequestOptions::default();
    let Rails { id, ports } =
        block_on(peers.get(&receiver).ask(&call, options, ListRails { with_gpus: false })).unwrap().unwrap();
    assert_eq!(ports, ["model0", "model1", "model2"]);
    let run = |port: &str| {
        let peer = NodeInfo { id, address: receiver.to_string(), ..Default::default() };
        let trial = Trial { peers: vec![peer], port: port.to_owned(), duration_ms: 20, patience_ms: 20_000 };
        let tried: Tried = block_on(peers.get(node.address()).ask(&call, options, trial)).unwrap().unwrap();
        tried.outcomes[0].clone()
    };

    store.switch.set(0, Cable::Cut);
    assert!(run("model0").failure.contains("no rail works"));
    let outcome = run("model1");
    assert_eq!((&*outcome.failure, outcome.wrong_bytes), ("", 0));
    assert!(outcome.compared_bytes > 0 && outcome.path.starts_with("model1"));
    assert_eq!(Vec::from_iter(store.switch.0.lock().moved.keys().copied()), [1]);
}

struct TwoGpus;

impl TrialGpus for TwoGpus {
    fn bus_ids(&self) -> kvferry_wire::Result<Vec<String>> {
        Ok(vec![gpus::bus_id(0, 0), gpus::bus_id(1, 0)])
    }

    fn upload(&self, gpu: Ordinal, bytes: &[u8]) -> kvferry_wire::Result<Buffers<Readable>> {
        let (memory, mut sinks) = (Memory::on_gpu(gpu.0 as u8), Vec::new());
        let (length, whole) = (bytes.len() as u64, memory.whole());
        whole.select(0..length, &mut sinks);
        block_on(scatter(Source::from(bytes), &sinks))??;
        Buffers::of(&memory.0, [Range { address: 0, length }].into_iter())
    }
}

#[test]
fn a_trial_from_a_gpu_takes_its_nearest_port_and_fails_without_gpudirect() {
    let cluster = Cluster::new(true);
    let start = |host| {
        TrialServer::start(&cluster.host(host, 8), loopback().to_bind(), Some(Arc::new(TwoGpus))).unwrap()
    };
    let (servers, asker) = ([1, 2].map(start), tcp());
    let [sender, receiver] = servers.each_ref().map(|server| Address { port: server.port(), ..loopback() });
    let scope = Scope::new("asker", asker.shards.clone());
    let (peers, call) =
        (Peers::new(&asker, Role::Node, &scope), scope.call(Duration::from_secs(100)).unwrap());
    let options = RequestOptions::default();
    let Rails { id, ports } =
        block_on(peers.get(&receiver).ask(&call, options, ListRails { with_gpus: true })).unwrap().unwrap();
    assert_eq!(ports, ["model0/gpu0", "model1/gpu1"]);
    let run = || {
        let peer = NodeInfo { id, address: receiver.to_string(), ..Default::default() };
        let trial = Trial { peers: vec![peer], port: ports[1].clone(), duration_ms: 20, patience_ms: 20_000 };
        let tried: Tried = block_on(peers.get(&sender).ask(&call, options, trial)).unwrap().unwrap();
        tried.outcomes[0].clone()
    };
    let outcome = run();
    assert_eq!((&*outcome.failure, outcome.wrong_bytes, outcome.megabits), ("", 0, 400_000));
    assert!(outcome.compared_bytes > 0);
    assert_eq!(cluster.take_pairs(), [(1, 1)]);

    cluster.switch.0.lock().register_refusals.insert((1, 1), 1);
    assert!(run().failure.contains("GPUDirect does not work"));
}
