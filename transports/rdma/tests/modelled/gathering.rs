//! Small pieces of a modelled GPU, whose memory the devices can reach in place.

use kvferry_rpc::PROGRESS_INTERVAL;

use super::gpus::SLOW;
use super::*;

const SMALL: u64 = 4 << 10;
const LARGE: u64 = 64 << 10;

/// All of the memory, in pieces of which no two touch.
fn backwards(base: u64, length: u64) -> Vec<Range> {
    (0..SIZE / length).rev().map(|n| Range { address: base + n * length, length }).collect()
}

fn pieces<Access>(memory: &Memory, length: u64) -> Buffers<Access> {
    Buffers::of(&memory.0, backwards(0, length).into_iter()).unwrap()
}

fn engines_on_gpus() -> Engines {
    let mut engines = Engines::new(true);
    (engines.local, engines.remote) = (Memory::on_gpu(0), Memory::on_gpu(0));
    engines.near.register(engines.local.region()).unwrap();
    engines.far.register(engines.remote.region()).unwrap();
    engines
}

/// Checks that the bytes take the rails, in a request for each piece only if the pieces are large.
fn counted(switch: &Switch, length: u64, work: impl FnOnce()) {
    let totals = || {
        let state = switch.0.lock();
        (state.executed, state.moved.values().sum::<u64>())
    };
    let before = totals();
    work();
    let (requests, bytes) = (totals().0 - before.0, totals().1 - before.1);
    assert!(bytes >= SIZE, "{bytes} bytes took the rails");
    assert_eq!(requests >= SIZE / LARGE, length == LARGE, "{requests} requests for pieces of {length}");
}

#[test]
fn an_engines_small_pieces_are_gathered_at_both_ends() {
    let Engines { switch, near, far, local, remote } = &engines_on_gpus();
    for length in [SMALL, LARGE] {
        let there = || backwards(remote.0.address(), length);
        local.fill(length);
        counted(switch, length, || near.write(far.address(), pieces(local, length), there()).wait().unwrap());
        assert!(remote.has(length));
        remote.fill(length + 1);
        counted(switch, length, || near.read(far.address(), pieces(local, length), there()).wait().unwrap());
        assert!(local.has(length + 1));
    }
}

#[test]
fn a_stores_small_pieces_are_gathered() {
    let (store, memory) = (Store::new(), Memory::on_gpu(0));
    let (Store { switch, client, .. }, _node) = (&store, store.node(&store.far, loopback(), 8 * SIZE));
    client.register(memory.region()).unwrap();
    let put = |key: &str, length| {
        let put = client.put(
            [key].into_iter().collect(),
            vec![SIZE],
            pieces(&memory, length),
            PutOptions::default(),
        );
        assert_eq!(put.wait().unwrap(), [Ok(())]);
    };
    every_cable_carries(switch, || {
        put("first", LARGE);
        client.remove_all(true).wait().unwrap();
    });
    for (key, length) in [("small", SMALL), ("large", LARGE)] {
        memory.fill(length);
        counted(switch, length, || put(key, length));
        memory.fill(0);
        let (keys, wanted) = ([key].into_iter().collect(), vec![Wanted::Whole { capacity: SIZE }]);
        let get = client.get(keys, wanted, pieces(&memory, length), Intent::Use, None);
        counted(switch, length, || assert_eq!(get.wait().unwrap(), [Ok(Some(SIZE))]));
        assert!(memory.has(length));
    }
}

#[test]
fn a_bad_range_stops_a_gathered_write_before_any_byte_moves_and_keeps_the_rails() {
    let Engines { switch, near, far, local, remote } = &engines_on_gpus();
    let (mut there, queues) = (backwards(remote.0.address(), SMALL), switch.queue_numbers());
    there.last_mut().unwrap().address = 8;
    local.fill(1);
    remote.fill(2);
    let error = near.write(far.address(), pieces(local, SMALL), there).wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfRange);
    assert!(remote.has(2) && switch.queue_numbers() == queues);
}

#[test]
fn gathered_bytes_are_right_whichever_cables_fail() {
    let Engines { switch, near, far, local, remote } = &engines_on_gpus();
    let there = || backwards(remote.0.address(), SMALL);
    with_cables_failing(switch, 1, |seed| {
        local.fill(seed);
        near.write(far.address(), pieces(local, SMALL), there()).wait().unwrap();
        switch.deliver_late();
        assert!(remote.has(seed));
        remote.fill(seed + 50);
        near.read(far.address(), pieces(local, SMALL), there()).wait().unwrap();
        switch.deliver_late();
        assert!(local.has(seed + 50) && remote.has(seed + 50));
    });
}

#[test]
fn a_gathered_write_that_was_given_up_cannot_land_after_the_next_call() {
    let Engines { near, far, local, remote, .. } = &engines_on_gpus();
    local.fill(1);
    SLOW.lock().0 = remote.0.address()..remote.0.address() + SIZE;
    let write = near.write(far.address(), pieces(local, SMALL), backwards(remote.0.address(), SMALL));
    let write = write.start(|| {}).unwrap();
    eventually(|| SLOW.lock().1 > 0);
    // The target has reported progress by then.
    std::thread::sleep(PROGRESS_INTERVAL * 3 / 2);
    write.cancel();
    local.fill(2);
    near.write(far.address(), local.whole(), remote.ranges()).wait().unwrap();
    eventually(|| matches!(*SLOW.lock(), (_, begun, ended) if begun == ended));
    assert!(remote.has(2));
}
