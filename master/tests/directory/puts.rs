//! Writers that race, stall and die, and nodes that are slow to obey.

use kvferry_master::Eviction;
use kvferry_wire::*;

use crate::harness::{Harness, LEASE, TTL, claim, holders, keys};

fn status(master: &mut Harness, request: Claim) -> Status {
    master.ask::<Placements>(request).placements[0].status
}

#[test]
fn a_duplicate_waits_for_the_first_writer_and_then_takes_over() {
    let mut master = Harness::new(&[4096]);
    let (_, stalled) = master.write(claim(&["key"], 64));
    assert!(!master.has("key"));
    assert_eq!(status(&mut master, claim(&["key"], 64)), Status::Busy);
    master.pass(2000);
    let winner = master.put(claim(&["key"], 64)).placements[0].value.version;
    assert_eq!(master.ask::<Statuses>(stalled).statuses, [Status::Revoked]);
    assert_eq!(master.nodes[&1].values.keys().collect::<Vec<_>>(), [&winner]);
}

#[test]
fn a_dead_writers_room_is_reclaimed_at_its_deadline() {
    let mut master = Harness::new(&[64]);
    master.write(Claim { timeout_ms: 1000, ..claim(&["dead"], 64) });
    assert_eq!(status(&mut master, claim(&["next"], 64)), Status::Busy);
    master.pass(2000);
    assert!(master.nodes[&1].values.is_empty());
    assert_eq!(status(&mut master, claim(&["next"], 64)), Status::Ok);
}

#[test]
fn a_batch_larger_than_the_pool_keeps_its_first_keys() {
    let statuses =
        Harness::new(&[128]).put(claim(&["a", "b", "c"], 64)).placements.into_iter().map(|p| p.status);
    assert_eq!(statuses.collect::<Vec<_>>(), [Status::Ok, Status::Ok, Status::NoSpace]);
}

#[test]
fn a_replica_that_did_not_land_is_neither_listed_nor_kept() {
    let mut master = Harness::new(&[64, 64]);
    let (reply, commit) = master.write(Claim { replicas: 2, ..claim(&["key"], 64) });
    master.ask::<Statuses>(Commit { landed: vec![0b10], ..commit });
    let [failed, landed] = holders(&reply)[0][..] else { panic!("two replicas were asked for") };
    assert_eq!(holders(&master.locate(&["key"], Intent::Probe)), [[landed]]);
    assert!(master.nodes[&failed].values.is_empty());
}

#[test]
fn a_batch_stays_on_one_node_and_heeds_preference_and_avoidance() {
    let mut master = Harness::new(&[4096, 8192, 2048]);
    assert_eq!(holders(&master.put(claim(&["a", "b", "c"], 64))), [[2], [2], [2]]);
    assert_eq!(
        holders(&master.put(Claim { prefer: vec!["nobody".into(), "host3".into()], ..claim(&["d"], 64) })),
        [[3]]
    );
    assert_eq!(holders(&master.put(Claim { avoid: vec![NodeId(2)], ..claim(&["e"], 64) })), [[1]]);
    master.freeze(2, true);
    master.pass(TTL / 2);
    assert_eq!(holders(&master.put(claim(&["f"], 64))), [[1]]);
}

#[test]
fn a_soft_pin_lapses() {
    let mut master = Harness::new(&[128]);
    master.put(Claim { pin: Pin::Soft, ..claim(&["pinned"], 64) });
    master.put(claim(&["a"], 64));
    master.put(claim(&["b"], 64));
    assert!(master.has("pinned") && !master.has("a"));
    master.pass(30 * 60 * 1000);
    master.put(claim(&["c"], 64));
    assert!(!master.has("pinned") && master.has("b"));
}

#[test]
fn remove_and_upsert_return_only_when_the_old_value_is_gone() {
    let mut master = Harness::new(&[4096, 64]);
    master.put(claim(&["removed", "replaced"], 64));
    master.freeze(1, true);
    let (_, commit) =
        master.write(Claim { replace: true, avoid: vec![NodeId(1)], ..claim(&["replaced"], 64) });
    let tickets = [master.send(Remove { keys: keys(&["removed"]), force: false }), master.send(commit)];
    let unrelated = master.send(Remove { keys: keys(&["other"]), force: false });
    assert!(master.reply(unrelated).is_some());
    master.pass(TTL / 2);
    assert_eq!(tickets.map(|ticket| master.reply(ticket).is_some()), [false; 2]);
    master.freeze(1, false);
    assert_eq!(tickets.map(|ticket| master.reply(ticket).is_some()), [true; 2]);
    assert!(master.nodes[&1].values.is_empty());
}

#[test]
fn a_remove_waits_for_an_eviction_of_its_key_until_the_holder_is_expelled() {
    let mut master = Harness::new(&[64]);
    master.put(claim(&["evicted"], 64));
    master.freeze(1, true);
    master.write(claim(&["next"], 64));
    let ticket = master.send(Remove { keys: keys(&["evicted"]), force: false });
    master.pass(TTL - 1);
    assert_eq!(master.reply(ticket), None);
    master.pass(1000);
    assert_eq!(master.reply(ticket), Some(Statuses { statuses: vec![Status::Missing] }.into()));
}

#[test]
fn work_on_many_keys_is_done_whole_in_slices() {
    let names: Vec<_> = (0..20_000).map(|n| format!("{}{n}", n % 2)).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut master = Harness::new(&[1 << 30]);
    master.put(claim(&names, 1));
    assert_eq!(master.ask::<Done>(RemoveAll { prefix: b"0".to_vec(), force: false }).count, 10_000);
    assert_eq!(master.nodes[&1].values.len(), 10_000);
    master.ask::<Done>(Leave { node: NodeId(1) });
    assert!(master.locate(&names, Intent::Probe).holders.is_empty());
}

#[test]
fn room_that_an_eviction_frees_elsewhere_is_used_before_evicting_more() {
    let mut master = Harness::with(Eviction::Lru, &[128, 128]);
    master.put(Claim { replicas: 2, ..claim(&["old", "young"], 64) });
    assert_eq!(holders(&master.put(claim(&["a", "b"], 64))), [[1], [2]]);
    assert!(master.has("young"));
}

#[test]
fn the_node_with_the_oldest_victim_is_chosen_as_uses_and_leases_change_which_that_is() {
    let mut master = Harness::new(&[64, 64, 64]);
    let put = |master: &mut Harness, name| holders(&master.put(claim(&[name], 64)))[0][0];
    assert_eq!(["a", "b", "c"].map(|name| put(&mut master, name)), [1, 2, 3]);
    master.locate(&["a"], Intent::Lease);
    assert_eq!(put(&mut master, "d"), 2);
    master.locate(&["c"], Intent::Use);
    assert_eq!(put(&mut master, "e"), 2);
    master.pass(LEASE);
    assert_eq!(put(&mut master, "f"), 1);
}

#[test]
fn a_nodes_floor_is_the_oldest_open_claim() {
    let mut master = Harness::new(&[1 << 20]);
    let mut open: Vec<_> = (0..150).map(|number| master.write(claim(&[&number.to_string()], 64)).1).collect();
    let mut random = fastrand::Rng::with_seed(1);
    while open.len() > 1 {
        let commit = open.remove(random.usize(..open.len().min(20)));
        assert_eq!(master.ask::<Statuses>(commit.clone()).statuses, [Status::Ok]);
        assert_eq!(master.ask::<Statuses>(commit).statuses, [Status::Revoked]);
        master.pass(100);
        assert!(master.nodes[&1].floor <= open[0].versions[0].sequence);
    }
    master.pass(1000);
    assert_eq!(master.nodes[&1].floor, open[0].versions[0].sequence);
}
