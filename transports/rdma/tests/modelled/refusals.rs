//! Calls that a peer refuses or never answers, and what they cost the others.

use kvferry_shard::Latch;

use super::*;

/// The first has been refused a call to the second, whose cables have been mended since.
fn refused_engines(switch: &Arc<Switch>) -> [Engine; 2] {
    let [near, far] = [1, 2].map(|host| strict_engine(switch, host));
    set_all(switch, Cable::Cut);
    assert!(near.is_direct(far.address()).wait().unwrap_err().to_string().contains("no rail works"));
    // Long enough for the pauses between its own tries to outlast a test.
    std::thread::sleep(Duration::from_secs(16));
    set_all(switch, Cable::Whole);
    [near, far]
}

#[test]
fn a_refused_call_has_the_rails_tried_again() {
    let switch = Arc::default();
    let [near, far] = refused_engines(&switch);
    let mended = Instant::now();
    eventually(|| near.is_direct(far.address()).wait() == Ok(true));
    assert!(mended.elapsed() < Duration::from_secs(4));
}

fn tcp_serves_once_the_cables_are_cut(switch: &Switch, near: &Engine, far: &Engine) {
    let (local, remote) = (Memory::new(), Memory::new());
    far.register(remote.region()).unwrap();
    set_all(switch, Cable::Cut);
    let write = || near.write(far.address(), local.whole(), remote.ranges()).wait();
    // Its shard may have yet to publish the rail. No new one can be made, so only that one can end the refusal.
    eventually(|| write().is_ok());
    (0..2).for_each(|_| write().unwrap());
}

#[test]
fn rails_that_the_peer_has_made_end_a_refusal() {
    let switch = Arc::default();
    let [near, far] = refused_engines(&switch);
    assert_eq!(far.is_direct(near.address()).wait(), Ok(true));
    eventually(|| switch.0.lock().heard > 0);
    tcp_serves_once_the_cables_are_cut(&switch, &near, &far);
}

#[test]
fn a_rail_that_is_lost_within_its_round_of_tries_ends_a_refusal() {
    let switch = Arc::default();
    let [near, far] = [1, 2].map(|host| strict_engine(&switch, host));
    set_all(&switch, Cable::Cut);
    near.is_direct(far.address()).wait().unwrap_err();
    // The next round waits on the first cable, while the second has its rail.
    switch.set(0, Cable::Stuck);
    switch.set(1, Cable::Whole);
    eventually(|| near.is_direct(far.address()).wait() == Ok(true));
    tcp_serves_once_the_cables_are_cut(&switch, &near, &far);
}

#[test]
fn a_frozen_node_is_waited_for_once_however_many_stripes_it_has() {
    let (store, memory, thaw) = (Store::new(), Memory::new(), Arc::<Latch>::default());
    let frozen_host = network(&store.switch, 3);
    let [_sound, frozen] = [&store.far, &frozen_host].map(|host| store.node(host, loopback(), 130 * SIZE));
    let options = PutOptions { prefer: vec![frozen.address().to_string()], ..PutOptions::default() };
    let put = |name: &str, count: usize| {
        let keys = (0..count).map(|n| format!("{name}/{n}")).collect();
        let buffers = Buffers::of(&memory.0, std::iter::repeat_n(Range { address: 0, length: SIZE }, count));
        store.client.put(keys, vec![SIZE; count], buffers.unwrap(), options.clone())
    };
    put("warm", 1).wait().unwrap();
    for shard in 0..frozen_host.shards.count() {
        let thaw = thaw.clone();
        frozen_host.shards.spawn(shard, async move || eventually(|| thaw.is_set()));
    }
    store.switch.0.lock().moved.clear();
    let (began, put) = (Instant::now(), put("large", 128).start(|| {}).unwrap());
    eventually(|| store.switch.0.lock().moved.values().sum::<u64>() > SIZE || put.is_done());
    let waited = began.elapsed();
    put.cancel();
    thaw.set();
    assert!(waited < Duration::from_secs(8), "{waited:?}");
}

#[test]
fn a_nodes_refusal_leaves_its_rails_open() {
    let (store, memory) = (Store::new(), Memory::new());
    store.client.register(memory.region()).unwrap();
    let keys = || Keys::from_iter(["key".to_owned()]);
    let options = PutOptions { replace: true, ..PutOptions::default() };
    let put = || drop(store.client.put(keys(), vec![SIZE], memory.whole(), options.clone()).wait().unwrap());
    let node = store.node(&store.far, loopback(), 3 * SIZE);
    put();
    let stale = store.client.locate(keys(), Intent::Probe).wait().unwrap().remove(0).unwrap().unwrap();
    let address = node.address().clone();
    drop(node);
    let _restarted = store.node(&store.far, address, 3 * SIZE);
    every_cable_carries(&store.switch, put);
    let (queues, wanted) = (store.switch.queue_numbers(), vec![Wanted::Whole { capacity: SIZE }]);
    let get = store.client.get(keys(), wanted, memory.whole(), Intent::Use, Some(vec![stale]));
    assert_eq!(get.wait().unwrap(), [Ok(Some(SIZE))]);
    assert_eq!(store.switch.queue_numbers(), queues);
}
