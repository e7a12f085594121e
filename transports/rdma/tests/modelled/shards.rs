//! One peer's rails on several shards.

use std::collections::HashSet;

use super::gpu_hosts::{Cluster, round_trip};
use super::*;

#[test]
fn each_port_is_posted_to_by_one_shard_and_the_sockets_share_none() {
    let cluster = Cluster::new(true);
    let shards = ShardConfig { count: 4.try_into().unwrap(), ..ShardConfig::from_env(1).unwrap() };
    let hosts = [1, 2]
        .map(|host| cluster.rdma(host, 8, cluster.settings()).add_to(kvferry_tcp::network(&shards).unwrap()));
    let mut engines = cluster.engines_on(hosts, Memory::new(), Memory::new());
    for gpu in 0..8 {
        [engines.local, engines.remote] = [gpu; 2].map(Memory::on_gpu);
        engines.near.register(engines.local.region()).unwrap();
        engines.far.register(engines.remote.region()).unwrap();
        from_the_first_call(|| {
            round_trip(&engines, 1);
            cluster.switch.0.lock().posters.contains_key(&(1, gpu))
        });
    }
    let state = cluster.switch.0.lock();
    let threads = |cables: std::ops::Range<u8>| {
        HashSet::<_>::from_iter(cables.flat_map(|cable| &state.posters[&(1, cable)]))
    };
    assert!((0..8).all(|cable| threads(cable..cable + 1).len() == 1));
    assert_eq!([0..4, 4..8, 0..8].map(|cables| threads(cables).len()), [2, 2, 4]);
    assert_eq!(state.foreign_calls, 0);
}

#[test]
fn a_cancelled_call_waits_until_every_shard_has_closed_its_rails() {
    let engines = Engines::new(true);
    set_all(&engines.switch, Cable::Stuck);
    let write = engines.write(1).start(|| {}).unwrap();
    eventually(|| {
        HashSet::<u32>::from_iter(engines.switch.0.lock().held.iter().map(|it| it.0)).len()
            == usize::from(CABLES)
    });
    // The group's own shard has the first and the third cable.
    engines.switch.0.lock().close_times.insert((1, 1), Duration::from_millis(300));
    write.cancel();
    assert!(!engines.switch.may_touch(&engines.local.ranges()[0]));
}
