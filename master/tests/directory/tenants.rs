//! Tenants that compete for a full pool. `model.rs` checks the order of their eviction step by step.

use kvferry_master::overview::TenantOverview;
use kvferry_master::{Past, Policy};
use kvferry_rpc::LeaderState;
use kvferry_wire::*;

use crate::harness::{Harness, claim, policy};

const BLOCK: u64 = 64;

fn keys_of(tenant: &str, numbers: std::ops::Range<u64>) -> Keys {
    let prefix = tenant_prefix(tenant).unwrap();
    numbers.map(|number| [&prefix, number.to_string().as_bytes()].concat()).collect()
}

fn batch(tenant: &str, numbers: std::ops::Range<u64>) -> Claim {
    let keys = keys_of(tenant, numbers);
    Claim::new(keys.clone(), vec![BLOCK; keys.len()], 30_000)
}

/// Puts one block at a time, and returns how many were refused.
fn flood(master: &mut Harness, tenant: &str, numbers: std::ops::Range<u64>) -> usize {
    let mut put = |number| master.put(batch(tenant, number..number + 1)).placements[0].status;
    numbers.filter(|number| put(*number) != Status::Ok).count()
}

fn described(master: &Harness, tenant: &str) -> Option<TenantOverview> {
    master.directory.overview().tenants.into_iter().find(|listed| listed.name == tenant)
}

fn blocks<const N: usize>(master: &Harness, tenants: [&str; N]) -> [u64; N] {
    tenants.map(|tenant| described(master, tenant).map_or(0, |listed| listed.used_bytes / BLOCK))
}

fn with_quotas(quotas: &[(&str, u64)], nodes: &[u64]) -> Harness {
    let quotas = quotas.iter().map(|(name, blocks)| (name.to_string(), blocks * BLOCK)).collect();
    let capacities: Vec<_> = nodes.iter().map(|blocks| blocks * BLOCK).collect();
    Harness::under(Policy { quotas, ..policy() }, &capacities)
}

#[test]
fn idle_room_is_lent_and_comes_back_when_its_owner_needs_it() {
    for nodes in [&[200][..], &[50; 4]] {
        let mut master = with_quotas(&[("a", 150), ("b", 50)], nodes);
        assert_eq!(flood(&mut master, "a", 0..40) + flood(&mut master, "b", 0..1000), 0);
        assert_eq!(blocks(&master, ["a", "b"]), [40, 160]);
        assert_eq!(flood(&mut master, "a", 40..1000), 0);
        assert_eq!(blocks(&master, ["a", "b"]), [150, 50]);
        assert_eq!(flood(&mut master, "stranger", 0..3), 3);
        assert!(described(&master, "stranger").is_none());
    }
}

#[test]
fn with_no_quotas_floods_end_in_equal_shares_and_spare_a_small_tenant() {
    let mut master = with_quotas(&[], &[70; 3]);
    let refused =
        flood(&mut master, "", 0..10) + flood(&mut master, "a", 0..500) + flood(&mut master, "b", 0..500);
    assert_eq!((refused, blocks(&master, ["default", "a", "b"])), (0, [10, 100, 100]));
}

#[test]
fn a_batch_that_is_larger_than_the_pool_spares_a_small_tenant() {
    for quotas in [&[][..], &[("quiet", 2000)]] {
        let mut master = with_quotas(quotas, &[3000, 3000]);
        master.put(batch("quiet", 0..1000));
        master.put(batch("noisy", 0..10_000));
        master.put(batch("noisy", 10_000..20_000));
        assert_eq!(blocks(&master, ["quiet", "noisy"]), [1000, 5000]);
    }
}

#[test]
fn a_batch_goes_on_to_the_next_node_before_it_takes_from_a_tenant_within_its_share() {
    let mut master = with_quotas(&[], &[100; 3]);
    master.put(batch("quiet", 0..80));
    flood(&mut master, "noisy", 0..220);
    master.put(batch("new", 0..100));
    assert_eq!(blocks(&master, ["quiet", "noisy", "new"]), [80, 120, 100]);
}

#[test]
fn pins_and_leases_do_not_turn_a_flood_on_others() {
    let mut master = with_quotas(&[], &[100]);
    master.put(batch("quiet", 0..30));
    master.put(Claim { pin: Pin::Soft, ..batch("noisy", 0..70) });
    master.ask::<Statuses>(Lookup::new(keys_of("noisy", 0..70), Intent::Lease, false));
    assert_eq!(flood(&mut master, "noisy", 70..200), 0);
    master.put(Claim { pin: Pin::Hard, ..batch("noisy", 200..300) });
    assert_eq!(blocks(&master, ["quiet", "noisy"]), [30, 70]);
}

#[test]
fn a_value_larger_than_a_fair_share_displaces_others_but_not_within_their_quotas() {
    for (quotas, expected) in [(&[][..], [20, 80]), (&[("a", 50)], [100, 0])] {
        let mut master = with_quotas(quotas, &[100]);
        master.put(batch("a", 0..100));
        master.put(claim(&["\x01blarge"], 80 * BLOCK));
        assert_eq!(blocks(&master, ["a", "b"]), expected);
    }
}

#[test]
fn quotas_that_exceed_the_pool_shrink_in_proportion_until_it_grows() {
    let mut master = with_quotas(&[("a", 300), ("b", 100)], &[100]);
    flood(&mut master, "b", 0..200);
    flood(&mut master, "a", 0..200);
    assert_eq!(blocks(&master, ["a", "b"]), [75, 25]);
    master.add(2, 300 * BLOCK, (0, 0));
    assert_eq!(described(&master, "a").unwrap().share_bytes, 300 * BLOCK);
    master.ask::<Done>(Leave { node: NodeId(2) });
    assert_eq!(described(&master, "a").unwrap().share_bytes, 75 * BLOCK);
}

#[test]
fn thousands_of_tenants_share_a_pool_and_are_forgotten_with_their_values() {
    let mut master = with_quotas(&[], &[500; 4]);
    assert!((0..3000).all(|tenant| flood(&mut master, &tenant.to_string(), 0..1) == 0));
    assert_eq!(master.directory.overview().tenants.len(), 1024);
    let (_, commit) = master.write(batch("unfinished", 0..1));
    master.ask::<Statuses>(Commit { landed: vec![0], ..commit });
    master.ask::<Done>(RemoveAll { prefix: Vec::new(), force: true });
    assert!(master.directory.overview().tenants.is_empty());
}

#[test]
fn a_quota_is_answered_once_it_is_persisted_and_the_next_master_keeps_to_it() {
    let mut master = with_quotas(&[], &[100]);
    master.restart_after(&Past::Recorded(LeaderState::default()));
    assert!(master.join(1));
    master.pass(3000);
    master.put(batch("a", 0..90));
    let ticket = master.send(SetQuota { tenant: "a".into(), bytes: 90 * BLOCK });
    assert!(master.reply(ticket).is_none() && master.directory.awaits_persistence());
    let (number, state) = master.directory.leader_state();
    master.directory.note_persisted(number);
    master.settle();
    assert_eq!(master.reply(ticket), Some(Done { count: 0 }.into()));

    master.restart_after(&Past::Recorded(state));
    assert!(master.join(1));
    master.pass(3000);
    assert_eq!((flood(&mut master, "b", 0..200), blocks(&master, ["a", "b"])), (0, [90, 10]));
}

#[test]
fn quotas_are_limited_in_number_and_their_names_are_checked() {
    let mut master = with_quotas(&[], &[]);
    let mut is_set = |tenant: String| {
        let ticket = master.send(SetQuota { tenant, bytes: 1 });
        matches!(master.reply(ticket).unwrap(), Message::Done(_))
    };
    assert!(!is_set("a\nb".into()) && !is_set("a".repeat(256)));
    assert!((0..limits::QUOTAS).all(|tenant| is_set(tenant.to_string())));
    assert!(is_set("0".into()) && !is_set("another".into()));
}
