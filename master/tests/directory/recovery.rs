//! The cache outlives the master, and what was removed never comes back.

use kvferry_master::Past;
use kvferry_rpc::LeaderState;
use kvferry_wire::*;

use crate::harness::{BEAT, Harness, Node, STARTUP_GRACE, TTL, claim, holders, keys};

fn replicated(names: &[&str]) -> Harness {
    let mut master = Harness::new(&[4096, 4096]);
    master.put(Claim { replicas: 2, ..claim(names, 64) });
    master
}

#[test]
fn a_new_master_learns_every_replica_from_the_inventories() {
    let mut master = replicated(&["a", "b"]);
    let before = master.locate(&["a", "b"], Intent::Probe).placements;
    master.restart();
    assert!(master.join(1) && master.join(2));
    assert_eq!(master.locate(&["a", "b"], Intent::Probe).placements, before);
}

#[test]
fn what_is_removed_or_replaced_before_a_node_is_back_stays_so() {
    let mut master = replicated(&["removed", "replaced", "x/cleared", "kept"]);
    master.restart();
    master.join(1);
    master.ask::<Statuses>(Remove { keys: keys(&["removed"]), force: false });
    master.ask::<Done>(RemoveAll { prefix: b"x/".to_vec(), force: false });
    master.put(Claim { replace: true, ..claim(&["replaced"], 64) });
    assert!(master.join(2));
    let listed = master.locate(&["removed", "x/cleared", "replaced", "kept"], Intent::Probe);
    assert_eq!(holders(&listed).iter().map(Vec::len).collect::<Vec<_>>(), [0, 0, 1, 2]);
    assert_eq!(master.nodes[&2].values.len(), 1);
}

#[test]
fn a_pattern_keeps_only_what_it_matches_from_coming_back() {
    let mut master = replicated(&["x/1", "x/a", "y/1"]);
    master.restart();
    master.ask::<Done>(RemoveMatching { prefix: b"x/".to_vec(), pattern: r"^\d".into(), force: false });
    assert!(master.join(1));
    assert_eq!(["x/1", "x/a", "y/1"].map(|key| master.has(key)), [false, true, true]);
}

#[test]
fn a_late_node_keeps_its_values_only_if_nothing_was_removed() {
    for removes in [false, true] {
        let mut master = replicated(&["key"]);
        master.restart();
        master.join(1);
        if removes {
            master.ask::<Statuses>(Remove { keys: keys(&["key"]), force: false });
        }
        master.pass(2 * TTL);
        assert_eq!(master.join(2), !removes);
        assert_eq!(master.has("key"), !removes);
    }
}

#[test]
fn an_expelled_node_cannot_bring_its_values_to_this_master_or_the_next() {
    for witness_first in [true, false] {
        let mut master = replicated(&["key"]);
        master.freeze(2, true);
        master.pass(TTL + 1000);
        master.ask::<Statuses>(Remove { keys: keys(&["key"]), force: false });
        assert!(!master.join(2));
        master.restart();
        for id in if witness_first { [1, 2] } else { [2, 1] } {
            master.join(id);
        }
        assert!(!master.has("key"));
    }
}

#[test]
fn a_list_of_expulsions_that_lags_pushes_no_newer_name_off_a_full_one() {
    let mut master = replicated(&["key"]);
    master.nodes.get_mut(&1).unwrap().expelled = (100..100 + limits::EXPULSIONS).map(NodeId).collect();
    master.restart();
    assert!(master.join(1) && master.join(2));
    master.pass(TTL);
    master.freeze(2, true);
    master.pass(TTL + 1000);
    master.ask::<Statuses>(Remove { keys: keys(&["key"]), force: false });
    master.restart();
    assert!(master.join(1) && !master.join(2));
    assert!(!master.has("key"));
}

#[test]
fn a_drain_does_not_wait_for_a_dead_nodes_expulsion() {
    let mut master = Harness::new(&[4096]);
    master.put(claim(&["key"], 64));
    for (id, capacity) in [(2, 8192), (3, 4096)] {
        master.nodes.insert(id, Node::new(capacity));
        master.join(id);
    }
    master.freeze(2, true);
    master.ask::<Draining>(Drain { node: NodeId(1) });
    assert_eq!(master.nodes[&3].replication, 0);
    master.pass(TTL / 2);
    master.ask::<Draining>(Drain { node: NodeId(1) });
    assert_eq!(master.nodes[&3].replication, 1);
}

#[test]
fn a_drain_waits_for_a_late_node_that_is_its_only_hope() {
    let mut master = Harness::new(&[4096]);
    master.put(claim(&["key"], 64));
    master.nodes.insert(2, Node::new(4096));
    master.join(2);
    master.freeze(2, true);
    for _ in 0..5 {
        assert!(!master.ask::<Draining>(Drain { node: NodeId(1) }).is_done);
        master.pass(TTL / 6);
    }
}

#[test]
fn a_master_that_was_paused_does_not_blame_its_nodes() {
    let mut master = replicated(&["key"]);
    master.now += 5 * TTL;
    assert!(master.has("key"));
    master.pass(2 * TTL);
    assert!(master.has("key"));
}

#[test]
fn a_node_that_missed_a_whole_master_keeps_its_values_only_if_that_one_removed_nothing() {
    for (removes, order) in [(false, [1, 2]), (true, [1, 2]), (true, [2, 1])] {
        let mut master = replicated(&["key"]);
        master.restart();
        master.join(1);
        if removes {
            master.ask::<Statuses>(Remove { keys: keys(&["key"]), force: false });
        }
        master.restart_after(&Past::Unknown);
        master.join(order[0]);
        let early = master.send(Lookup::new(keys(&["key"]), Intent::Probe, true));
        master.join(order[1]);
        master.pass(STARTUP_GRACE);
        let listed = master.reply(early).unwrap().try_into().unwrap();
        assert_eq!(holders(&listed)[0].len(), if removes { 0 } else { 2 });
    }
}

#[test]
fn a_removal_is_answered_only_when_a_node_has_heard_of_it() {
    let mut master = replicated(&["key"]);
    master.restart();
    master.join(1);
    master.freeze(1, true);
    let removal = master.send(Remove { keys: keys(&["elsewhere"]), force: false });
    assert_eq!(master.reply(removal), None);
    master.freeze(1, false);
    assert!(master.reply(removal).is_some());
}

#[test]
fn with_persisted_state_a_removal_waits_for_it_and_then_needs_no_witness() {
    let mut master = replicated(&["key"]);
    master.restart_after(&Past::Recorded(LeaderState::default()));
    let removal = master.send(Remove { keys: keys(&["key"]), force: false });
    master.pass(4 * STARTUP_GRACE);
    assert!(master.reply(removal).is_none() && master.directory.awaits_persistence());
    let (fencing, leader_state) = master.directory.leader_state();
    master.directory.note_persisted(fencing);
    master.settle();
    assert!(master.reply(removal).is_some());
    master.restart_after(&Past::Recorded(leader_state));
    assert!(!master.join(1) && !master.join(2));
}

#[test]
fn a_new_master_that_is_paused_still_gives_its_nodes_time_to_join() {
    for before_the_pause in [0, STARTUP_GRACE * 9 / 10] {
        let mut master = replicated(&["key"]);
        master.restart_after(&Past::Unknown);
        let early = master.send(Lookup::new(keys(&["key"]), Intent::Probe, false));
        master.pass(before_the_pause);
        master.now += 2 * STARTUP_GRACE;
        master.pass(STARTUP_GRACE * 3 / 4);
        master.join(1);
        master.pass(STARTUP_GRACE);
        assert_eq!(master.reply(early), Some(Statuses { statuses: vec![Status::Ok] }.into()));
    }
}

#[test]
fn a_key_removed_just_after_its_holder_left_is_not_brought_back_by_a_copy_on_its_way() {
    let mut master = Harness::new(&[4096]);
    let version = master.put(claim(&["key"], 64)).placements[0].value.version;
    master.nodes.insert(2, Node::new(4096));
    master.join(2);
    master.ask::<Draining>(Drain { node: NodeId(1) });
    assert_eq!(master.nodes[&2].replication, 1);
    master.submit(Leave { node: NodeId(1) });
    master.submit(Remove { keys: keys(&["key"]), force: false });
    master.ask::<Done>(Copied { node: NodeId(2), epoch: 1, replication: 1, versions: vec![version] });
    assert!(!master.has("key"));
}

#[test]
fn a_node_that_may_have_been_pushed_off_the_list_of_the_expelled_is_refused() {
    for has_lapsed in [false, true] {
        let mut master = Harness::new(&[]);
        let expelled = (100..100 + limits::EXPULSIONS).map(NodeId).collect();
        master.restart_after(&Past::Recorded(LeaderState {
            epoch: 1,
            removal_epoch: 1,
            expelled,
            ..Default::default()
        }));
        let node = NodeInfo { id: NodeId(7), address: "host:1".into(), ..Default::default() };
        let ticket =
            master.send(Join { last_epoch: 1, current_epoch: 1, has_lapsed, ..Join::new(node, 4096) });
        assert_eq!(matches!(master.reply(ticket), Some(Message::Joined(_))), !has_lapsed);
    }
}

#[test]
fn a_new_master_gives_no_miss_while_inventories_keep_coming() {
    let mut master = Harness::new(&[]);
    master.restart_after(&Past::Unknown);
    let (node, epoch) = (NodeId(7), 1);
    let info = NodeInfo { id: node, address: "host:1".into(), ..Default::default() };
    master.ask::<Joined>(Join { last_epoch: epoch, current_epoch: epoch, ..Join::new(info, 4096) });
    let early = master.send(Lookup::new(keys(&["key-19"]), Intent::Probe, false));
    for sequence in 0..20 {
        master.pass(STARTUP_GRACE);
        let (keys, values) = (
            keys(&[&format!("key-{sequence}")]),
            vec![Value { version: Version { epoch, sequence }, size: 64 }],
        );
        master.ask::<Done>(Inventory {
            node,
            keys,
            values,
            pins: vec![Pin::None],
            replicas: vec![1],
            on_disk: false,
        });
    }
    master.send(Poll::new(node, epoch + 1, 4096));
    assert_eq!(master.reply(early), Some(Statuses { statuses: vec![Status::Ok] }.into()));
}

#[test]
fn a_master_answers_no_removal_until_a_node_would_have_noticed_it() {
    let mut master = Harness::new(&[]);
    master.restart_after(&Past::Unknown);
    let removal = master.send(Remove { keys: keys(&["key"]), force: false });
    master.pass(STARTUP_GRACE + BEAT - 1);
    assert_eq!(master.reply(removal), None);
    master.pass(1);
    assert!(master.reply(removal).is_some());
}
