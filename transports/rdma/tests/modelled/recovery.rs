//! Faults that pass: a set-up that fails once, a pause of the network, and a device that is reset.

use std::io;

use super::gpu_hosts::{Cluster, round_trip};
use super::*;

/// The MTU of each open queue.
fn mtus(switch: &Switch) -> Vec<u16> {
    let (queues, state) = (switch.queue_numbers(), switch.0.lock());
    queues.iter().filter_map(|queue| Some(state.connections.get(queue)?.0)).collect()
}

fn connected_despite(errors: Vec<io::ErrorKind>) -> (Cluster, [Engine; 2]) {
    let cluster = Cluster::new(true);
    cluster.switch.0.lock().connect_errors.insert((1, 0), errors);
    let [near, far] = [1, 2].map(|host| Engine::start(&cluster.host(host, 1), loopback()).unwrap());
    eventually(|| near.is_direct(far.address()).wait().unwrap());
    (cluster, [near, far])
}

#[test]
fn a_neighbour_look_up_that_times_out_does_not_lower_the_mtu() {
    let (cluster, _engines) = connected_despite(vec![io::ErrorKind::TimedOut; 2]);
    assert_eq!(mtus(&cluster.switch), [4096; 2]);
}

#[test]
fn a_rail_that_settled_for_a_lower_mtu_is_replaced() {
    let (cluster, _engines) = connected_despite(vec![io::ErrorKind::HostUnreachable]);
    assert!(mtus(&cluster.switch).contains(&1024));
    eventually(|| mtus(&cluster.switch) == [4096; 2]);
}

#[test]
fn a_longer_timeout_keeps_the_rails_through_a_pause() {
    let switch = Arc::<Switch>::default();
    let settings = Settings { timeout: Some(Duration::from_secs(60)), ..Settings::default() };
    let start = |host| Rdma::new(&switch.host(host, 1), settings.clone()).unwrap().add_to(tcp());
    let [near, far] = [1, 2].map(|host| Engine::start(&start(host), loopback()).unwrap());
    let engines = Engines { switch: switch.clone(), near, far, local: Memory::new(), remote: Memory::new() };
    engines.far.register(engines.remote.region()).unwrap();
    eventually(|| engines.near.is_direct(engines.far.address()).wait().unwrap());
    let queues = switch.queue_numbers();
    switch.set(0, Cable::Stuck);
    let _write = engines.write(1).start(|| {}).unwrap();
    eventually(|| !switch.0.lock().held.is_empty());
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(switch.queue_numbers(), queues);
}

#[test]
fn a_device_that_is_removed_and_added_again_carries_bytes_with_new_keys() {
    for (host, is_registered) in [(1, true), (2, true), (1, false)] {
        let mut engines = Engines::new(is_registered);
        engines.switch.0.lock().absent.insert((host, 1));
        engines.switch.reset((host, 1));
        round_trip(&engines, 1);
        // Memory can be registered while the device is away, and the device gets that too.
        engines.far.unregister(&[engines.remote.0.address()]).unwrap();
        engines.remote = Memory::new();
        engines.far.register(engines.remote.region()).unwrap();
        round_trip(&engines, 3);
        engines.switch.0.lock().absent.clear();
        every_cable_carries(&engines.switch, || round_trip(&engines, 5));
    }
}
