//! Keys that are leased and evicted together.

use kvferry_master::Eviction;
use kvferry_wire::*;

use crate::harness::{Harness, LEASE, claim, keys};

/// A full node, with `a1` and `a2` in one group and `alone` between them in age.
fn full() -> Harness {
    let mut master = Harness::with(Eviction::Lru, &[192]);
    master.put(Claim { groups: keys(&["a", "", "a"]), ..claim(&["a1", "alone", "a2"], 64) });
    master
}

#[test]
fn a_group_is_evicted_whole() {
    let mut master = full();
    master.put(claim(&["new"], 64));
    assert_eq!(["a1", "a2", "alone"].map(|key| master.has(key)), [false, false, true]);
    assert_eq!(master.nodes[&1].values.len(), 2);
}

#[test]
fn several_victims_may_be_of_one_group() {
    let mut master = full();
    master.put(claim(&["large"], 192));
    assert_eq!(master.nodes[&1].values.len(), 1);
}

#[test]
fn a_lease_on_one_member_covers_the_others() {
    let mut master = full();
    master.locate(&["a2"], Intent::Lease);
    master.put(claim(&["new"], 64));
    assert_eq!(["a1", "a2", "alone"].map(|key| master.has(key)), [true, true, false]);
    let remove = || Remove { keys: keys(&["a1"]), force: false };
    assert_eq!(master.ask::<Statuses>(remove()).statuses, [Status::Leased]);
    master.pass(LEASE);
    assert_eq!(master.ask::<Statuses>(remove()).statuses, [Status::Ok]);
    assert!(master.has("a2"));
}

#[test]
fn a_pinned_member_outlasts_its_group() {
    let mut master = Harness::new(&[128]);
    master.put(Claim { groups: keys(&["a"]), ..claim(&["plain"], 64) });
    master.put(Claim { groups: keys(&["a"]), pin: Pin::Hard, ..claim(&["pinned"], 64) });
    master.put(claim(&["new"], 64));
    assert_eq!(["plain", "pinned"].map(|key| master.has(key)), [false, true]);
}

#[test]
fn a_key_that_takes_a_removed_members_place_is_no_member() {
    let mut master = full();
    master.ask::<Statuses>(Remove { keys: keys(&["a2"]), force: false });
    master.put(claim(&["successor"], 64));
    master.put(claim(&["new"], 64));
    assert_eq!(["a1", "successor"].map(|key| master.has(key)), [false, true]);
}

#[test]
fn keys_beyond_a_full_group_stay_by_themselves() {
    let names: Vec<_> = (0..1026).map(|n| n.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut master = Harness::with(Eviction::Lru, &[1026 * 64]);
    master.put(Claim { groups: keys(&["a"; 1026]), ..claim(&names, 64) });
    master.put(claim(&["new"], 64));
    assert_eq!(["1023", "1024", "1025"].map(|key| master.has(key)), [false, true, true]);
}
