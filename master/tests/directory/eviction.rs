//! The order of eviction where it is not plain LRU's. `transfer_bench replay` has the tests of whole workloads.

use kvferry_master::Eviction;
use kvferry_wire::*;

use crate::harness::{Harness, claim, holders};

fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

fn strs(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

fn present(master: &mut Harness, names: &[String]) -> Vec<bool> {
    holders(&master.locate(&strs(names), Intent::Probe)).iter().map(|nodes| !nodes.is_empty()).collect()
}

#[test]
fn a_prompt_loses_its_last_blocks_first_also_if_it_grew_and_is_longer_than_a_slice() {
    for (others, between) in [(0, 1000), (40_000, 1000), (40_000, 1)] {
        [false, true]
            .into_iter()
            .for_each(|was_evicted| grow_and_lose_a_prompt(was_evicted, others, between));
    }
}

fn grow_and_lose_a_prompt(was_evicted: bool, others: usize, between: usize) {
    let (mut master, prompt) = (Harness::new(&[40_000 * 64]), names("prompt", 3000));
    if was_evicted && others > 0 {
        master.put(claim(&strs(&prompt), 64));
    }
    strs(&names("earlier", others)).chunks(1000).for_each(|batch| drop(master.put(claim(batch, 64))));
    master.put(claim(&strs(&prompt[..1500]), 64));
    master.put(claim(&strs(&names("between", between)), 64));
    master.locate(&strs(&prompt), Intent::Use);
    master.put(claim(&strs(&prompt[1500..]), 64));
    let mut lengths = vec![];
    for round in 0..56 {
        master.put(claim(&strs(&names(&format!("other{round}-"), 1000)), 64));
        let present = present(&mut master, &prompt);
        assert!(present.is_sorted_by_key(|is_there| !is_there));
        lengths.push(present.iter().filter(|is_there| **is_there).count());
    }
    assert!(lengths.iter().any(|length| (1..3000).contains(length)) && lengths.contains(&0), "{lengths:?}");
}

#[test]
fn plain_lru_takes_a_batch_in_its_order() {
    let (mut master, batch) = (Harness::with(Eviction::Lru, &[3 * 64]), names("key", 3));
    master.put(claim(&strs(&batch), 64));
    master.put(claim(&["next"], 64));
    assert_eq!(present(&mut master, &batch), [false, true, true]);
}

#[test]
fn of_two_upserts_of_a_key_in_one_batch_the_first_is_committed_first() {
    let mut master = Harness::new(&[4096]);
    let (_, commit) = master.write(Claim { replace: true, ..claim(&["key", "key"], 64) });
    assert_eq!(master.ask::<Statuses>(commit).statuses, [Status::Ok, Status::Revoked]);
}

#[test]
fn a_flood_of_leases_leaves_half_of_the_pool_to_puts_and_the_latest_leases_hold() {
    for eviction in [Eviction::Adaptive, Eviction::Lru] {
        let (mut master, old, new) =
            (Harness::with(eviction, &[100 * 64]), names("old", 100), names("new", 50));
        master.put(claim(&strs(&old), 64));
        old.iter().for_each(|name| drop(master.locate(&[name], Intent::Lease)));
        new.iter().for_each(|name| drop(master.put(claim(&[name], 64))));
        assert!(present(&mut master, &new).iter().filter(|is_there| **is_there).count() >= 45);
        master.put(claim(&strs(&names("more", 100)), 64));
        assert_eq!(present(&mut master, &old), [[false; 50], [true; 50]].concat());
    }
}

#[test]
fn a_large_value_is_not_evicted_for_a_few_small_ones_but_for_a_stream_of_them() {
    let (mut master, later) = (Harness::new(&[300 * 64]), names("later", 250));
    master.put(claim(&["large"], 100 * 64));
    names("small", 210).iter().for_each(|name| drop(master.put(claim(&[name], 64))));
    assert!(master.has("large") && !master.has("small0"));
    later.iter().for_each(|name| drop(master.put(claim(&[name], 64))));
    assert!(!master.has("large"));
    assert_eq!(present(&mut master, &later), [true; 250]);
}
