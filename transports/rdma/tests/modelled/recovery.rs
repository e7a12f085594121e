//! Faults that pass: a set-up that fails once, a pause of the network, and a device that is reset.

use std::io;

use super::gpu_hosts::{Cluster, put_and_get, round_trip};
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
    let (cluster, _engines) = connected_despite(vec![io::ErrorKind::TimedOut]);
    assert_eq!(mtus(&cluster.switch), [4096; 2]);
}

#[test]
fn two_ports_whose_look_ups_time_out_do_not_pair_crosswise() {
    let cluster = Cluster::new(true);
    cluster.switch.0.lock().prefix_bits = Some(128);
    let errors = [0, 1].map(|cable| ((1, cable), vec![io::ErrorKind::TimedOut]));
    cluster.switch.0.lock().connect_errors.extend(errors);
    let [near, far] = [1, 2].map(|host| Engine::start(&cluster.host(host, 2), loopback()).unwrap());
    eventually(|| near.is_direct(far.address()).wait().unwrap());
    eventually(|| cluster.switch.cables_joined(1).len() == 2);
    assert_eq!(cluster.switch.cables_joined(1), [(0, 0), (1, 1)]);
}

#[test]
fn a_rail_that_settled_for_a_lower_mtu_is_replaced() {
    let (cluster, _engines) = connected_despite(vec![io::ErrorKind::HostUnreachable]);
    assert!(mtus(&cluster.switch).contains(&1024));
    eventually(|| mtus(&cluster.switch) == [4096; 2]);
}

/// Pauses every cable for 2.5 s, while `work` waits. The rails stay as they were, and carry it.
fn through_a_pause(switch: &Arc<Switch>, work: impl FnOnce()) {
    let (cluster, queues) =
        (Cluster { switch: switch.clone(), ..Cluster::new(false) }, switch.queue_numbers());
    set_all(switch, Cable::Paused);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(2500));
            set_all(switch, Cable::Whole);
        });
        assert!(cluster.carries(SIZE, work));
    });
    assert_eq!(switch.queue_numbers(), queues);
}

#[test]
fn an_engines_rails_ride_out_a_pause() {
    let engines = Engines::new(true);
    through_a_pause(&engines.switch, || engines.write(1).wait().unwrap());
    assert!(engines.remote.has(1));
}

#[test]
fn a_stores_rails_ride_out_a_pause() {
    let (store, memory) = (Store::new(), Memory::new());
    let _node = store.node(&store.far, loopback(), 3 * SIZE);
    store.client.register(memory.region()).unwrap();
    every_cable_carries(&store.switch, || put_and_get(&store, &memory, 1));
    through_a_pause(&store.switch, || put_and_get(&store, &memory, 3));
}

/// The devices would repeat their packets for longer than a call may take.
fn patient_engines(cables: u8) -> Engines {
    let switch = Arc::<Switch>::default();
    let settings = Settings { timeout: Some(Duration::from_secs(30)), ..Settings::default() };
    let start = |host| Rdma::new(&switch.host(host, cables), settings.clone()).unwrap().add_to(tcp());
    let [near, far] = [1, 2].map(|host| Engine::start(&start(host), loopback()).unwrap());
    let engines = Engines { switch: switch.clone(), near, far, local: Memory::new(), remote: Memory::new() };
    engines.far.register(engines.remote.region()).unwrap();
    eventually(|| {
        engines.write(0).wait().unwrap();
        switch.0.lock().paths.len() == usize::from(cables)
    });
    engines
}

#[test]
fn a_rail_that_is_silent_alone_is_given_up_before_its_device_does() {
    let engines = patient_engines(2);
    engines.switch.set(1, Cable::Stuck);
    engines.write(1).wait().unwrap();
    assert!(engines.remote.has(1) && !engines.switch.0.lock().held.is_empty());
}

#[test]
fn a_port_that_is_down_at_either_end_is_no_pause() {
    for host in [1, 2] {
        let engines = patient_engines(1);
        engines.switch.set(0, Cable::Stuck);
        engines.switch.0.lock().down.insert((host, 0));
        engines.write(1).wait().unwrap();
        assert!(engines.remote.has(1));
    }
}

#[test]
fn a_peer_that_has_ended_is_no_pause() {
    let engines = patient_engines(1);
    engines.switch.set(0, Cable::Stuck);
    let write = engines.write(1).start(|| {}).unwrap();
    eventually(|| !engines.switch.0.lock().held.is_empty());
    drop(engines.far);
    assert_eq!(write.wait().unwrap_err().kind(), ErrorKind::Unreachable);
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
