//! Work that is too large to do at once, and what happens between its slices.

use kvferry_wire::*;

use crate::harness::{Harness, TTL, claim, holders};

/// Several slices.
const MANY: usize = 5000;

fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

fn claim_all(names: &[String]) -> Claim {
    claim(&names.iter().map(String::as_str).collect::<Vec<_>>(), 64)
}

fn probe(names: &[String], locate: bool) -> Lookup {
    Lookup::new(names.iter().collect(), Intent::Probe, locate)
}

fn found(master: &mut Harness, names: &[String]) -> usize {
    master.ask::<Placements>(probe(names, true)).holders.len()
}

#[test]
fn a_small_request_overtakes_every_kind_of_large_one() {
    let (mut master, old, new) = (Harness::new(&[1 << 30]), names("old", MANY), names("new", MANY));
    master.put(claim_all(&old));
    let (_, commit) = master.write(claim_all(&names("written", MANY)));
    let remove = Remove { keys: old.iter().collect(), force: true };
    let large: [Message; 5] = [
        probe(&old, false).into(),
        probe(&old, true).into(),
        claim_all(&new).into(),
        commit.into(),
        remove.into(),
    ];
    for request in large {
        let (large, small) = (master.submit(request), master.submit(probe(&old[..1], false)));
        master.turn();
        assert!(master.reply(small).is_some() && master.reply(large).is_none());
        master.settle();
        assert!(master.reply(large).is_some());
    }
}

#[test]
fn the_answers_to_a_large_batch_are_in_its_order() {
    let (mut master, all, mut random) =
        (Harness::new(&[1 << 30; 3]), names("", MANY), fastrand::Rng::with_seed(1));
    let homes: Vec<_> = all.iter().map(|_| random.u64(..4)).collect();
    for node in 1..4 {
        let own: Vec<_> =
            all.iter().zip(&homes).filter(|(_, home)| **home == node).map(|(name, _)| name.clone()).collect();
        master.put(Claim { prefer: vec![format!("host{node}")], ..claim_all(&own) });
    }
    let located: Placements = master.ask(probe(&all, true));
    assert!(holders(&located).iter().map(|nodes| nodes.iter().sum::<u64>()).eq(homes.iter().copied()));
    assert_eq!(located.nodes.len(), 3);
    let Statuses { statuses } = master.ask(Remove { keys: all.iter().collect(), force: false });
    assert!(statuses.iter().map(|status| *status == Status::Ok).eq(homes.iter().map(|home| *home > 0)));
    assert!(master.nodes.values().all(|node| node.values.is_empty()));
}

#[test]
fn a_large_batch_stays_on_one_node_and_does_not_wait_for_itself() {
    let on = holders(&Harness::new(&[1 << 30; 2]).put(claim_all(&names("", MANY))));
    assert!(on.iter().all(|nodes| *nodes == on[0]));
    let reply = Harness::new(&[3000 * 64]).put(claim_all(&names("", MANY)));
    assert!(reply.placements[3000..].iter().all(|placement| placement.status == Status::NoSpace));
}

#[test]
fn a_claim_moves_on_when_its_node_departs_and_another_takes_the_slot() {
    let mut master = Harness::new(&[1 << 30, 1 << 20]);
    let ticket = master.submit(claim_all(&names("", MANY)));
    master.nodes.remove(&1);
    master.submit(Leave { node: NodeId(1) });
    master.turn();
    let node = NodeInfo { id: NodeId(3), address: "host3:1".into(), ..Default::default() };
    master.submit(Join::new(node, 1 << 30));
    master.settle();
    let mut on = holders(&master.reply(ticket).unwrap().try_into().unwrap());
    on.dedup();
    assert_eq!(on, [[1], [2]]);
}

#[test]
fn a_large_remove_waits_for_the_drops_of_its_first_slice() {
    let (mut master, all) = (Harness::new(&[4096]), names("", MANY));
    master.put(claim_all(&all[..1]));
    master.freeze(1, true);
    let ticket = master.send(Remove { keys: all.iter().collect(), force: false });
    assert!(master.reply(ticket).is_none());
    master.freeze(1, false);
    assert!(master.reply(ticket).is_some());
}

#[test]
fn many_claims_expire_and_those_between_them_do_not() {
    let mut master = Harness::new(&[1 << 30]);
    master.write(Claim { timeout_ms: 1000, ..claim_all(&names("a", MANY)) });
    let (_, patient) = master.write(claim(&["patient"], 64));
    master.write(Claim { timeout_ms: 1000, ..claim_all(&names("b", MANY)) });
    master.pass(2000);
    assert_eq!(master.nodes[&1].values.len(), 1);
    assert_eq!(master.ask::<Statuses>(patient).statuses, [Status::Ok]);
}

#[test]
fn remove_all_takes_what_was_claimed_before_it_and_spares_the_rest() {
    let mut master = Harness::new(&[1 << 30]);
    let (_, revoked) = master.write(claim_all(&names("a", MANY)));
    let (_, overtaking) = master.write(claim(&["overtaking"], 64));
    master.submit(RemoveAll { prefix: vec![], force: false });
    master.turn();
    let committed = master.submit(overtaking);
    master.put(claim(&["later"], 64));
    assert_eq!(master.reply(committed), Some(Statuses { statuses: vec![Status::Ok] }.into()));
    assert!(master.ask::<Statuses>(revoked).statuses.iter().all(|status| *status == Status::Revoked));
    assert_eq!(["overtaking", "later"].map(|key| master.has(key)), [false, true]);
    assert_eq!(master.nodes[&1].values.len(), 1);
}

#[test]
fn a_sweep_pauses_for_a_node_that_is_behind_until_it_obeys_or_is_expelled() {
    for is_expelled in [false, true] {
        let (mut master, all) = (Harness::new(&[1 << 30]), names("", 20_000));
        master.put(claim_all(&all));
        master.freeze(1, true);
        let ticket = master.send(RemoveAll { prefix: vec![], force: false });
        assert!(master.reply(ticket).is_none() && found(&mut master, &all) > 0);
        match is_expelled {
            true => master.pass(TTL + 1000),
            false => master.freeze(1, false),
        }
        assert!(master.reply(ticket).is_some() && found(&mut master, &all) == 0);
    }
}

#[test]
fn a_large_inventory_is_taken_whole() {
    let (mut master, all) = (Harness::new(&[1 << 30]), names("", MANY));
    master.put(claim_all(&all));
    master.restart();
    assert!(master.join(1));
    assert_eq!(found(&mut master, &all), MANY);
}

#[test]
fn a_value_with_many_victims_evicts_them_in_slices_and_keeps_the_room_that_it_has_made() {
    let (mut master, old) = (Harness::new(&[MANY as u64 * 64; 2]), names("old", MANY));
    master.put(Claim { replicas: 2, ..claim_all(&old) });
    let large = master.submit(Claim { replicas: 2, ..claim(&["large"], 4000 * 64) });
    let small = master.submit(claim(&["small"], 64));
    master.turn();
    assert!(master.reply(small).is_some() && master.reply(large).is_none());
    master.settle();
    assert_eq!(holders(&master.reply(large).unwrap().try_into().unwrap())[0].len(), 2);
    assert_eq!(found(&mut master, &old), 2 * (MANY - 4001));
    // Once both claims have expired, none of that room is still set aside.
    master.pass(4 * TTL);
    master.put(Claim { replicas: 2, ..claim_all(&names("new", 4001)) });
    assert_eq!(found(&mut master, &old), 2 * (MANY - 4001));
}

#[test]
fn a_value_that_would_not_fit_after_many_victims_evicts_none() {
    let (mut master, old) = (Harness::new(&[MANY as u64 * 64]), names("old", MANY - 1));
    master.put(claim_all(&old));
    master.put(Claim { pin: Pin::Hard, ..claim(&["pinned"], 64) });
    let refused: Placements = master.ask(claim(&["large"], MANY as u64 * 64));
    assert_eq!(refused.placements[0].status, Status::NoSpace);
    assert_eq!(found(&mut master, &old), MANY - 1);
}

#[test]
fn a_duplicate_of_a_value_that_is_still_evicting_evicts_nothing() {
    let (mut master, old) = (Harness::new(&[MANY as u64 * 64]), names("old", MANY));
    master.put(claim_all(&old));
    let tickets = [(); 2].map(|()| master.submit(claim(&["large"], 2000 * 64)));
    master.settle();
    let replies = tickets.map(|ticket| Placements::try_from(master.reply(ticket).unwrap()).unwrap());
    assert_eq!(replies.map(|reply| reply.placements[0].status), [Status::Ok, Status::Busy]);
    assert_eq!(found(&mut master, &old), MANY - 2000);
}

#[test]
fn a_value_that_leases_keep_out_evicts_in_vain_on_one_node_at_most() {
    let mut master = Harness::new(&[MANY as u64 * 64; 2]);
    let held = [1, 2].map(|node| {
        let own = names(&format!("{node}-"), MANY);
        master.put(Claim { prefer: vec![format!("host{node}")], ..claim_all(&own) });
        master.ask::<Statuses>(Lookup { intent: Intent::Lease, ..probe(&own[..2400], false) });
        own
    });
    let refused: Placements = master.ask(claim(&["large"], 3000 * 64));
    assert_eq!(refused.placements[0].status, Status::NoSpace);
    assert!(held.iter().any(|own| found(&mut master, own) == MANY));
}

#[test]
fn any_number_of_upserts_of_one_key_take_turns() {
    let mut master = Harness::new(&[1 << 30]);
    let placed: Placements = master.ask(Claim { replace: true, ..claim(&["key"; MANY], 64) });
    assert!(placed.placements[4..].iter().all(|placement| placement.status == Status::Busy));
    master.pass(TTL);
    master.put(Claim { replace: true, ..claim(&["key"], 64) });
    assert!(master.has("key"));
}
