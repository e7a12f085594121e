//! What the clients do: before the faults and during them.

use std::time::Duration;

use fastrand::Rng;
use kvferry_client::PutOptions;
use kvferry_shard::{now, sleep};
use kvferry_wire::{Intent, Pin};

use crate::audit::check_replicas;
use crate::layout::address_of;
use crate::scenario::{Disks, Scenario, Theme};
use crate::user::{Limit, User};

/// Few, so that calls collide. The last ones are left alone for long, so that what comes back is seen.
const KEYS: usize = 24;
const BUSY_KEYS: usize = 4;
const FIRST_KEPT_KEYS: usize = 12;
const MOST_KEPT_KEYS: usize = 40;
const REPEATED_KEYS: u8 = 4;
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

pub fn all_keys() -> Vec<String> {
    (0..KEYS).map(|number| format!("key-{number}")).collect()
}

pub async fn prepare(user: &User) -> Result<(), String> {
    let scenario = &user.stage.scenario;
    if scenario.keeps_keys() {
        for number in 0..FIRST_KEPT_KEYS {
            keep(user, scenario, format!("kept-{number}"), 8 + 1000 * number).await;
        }
        let kept = user.stage.history.lock().kept.clone();
        check_replicas(user, &kept).await?;
    }
    if scenario.disks != Disks::None {
        for key in all_keys() {
            user.put(&[(key, 1000)], PutOptions::default(), LONGEST_TIMEOUT.into()).await;
        }
        spill_everything(user, scenario).await;
    }
    Ok(())
}

async fn spill_everything(user: &User, scenario: &Scenario) {
    for node in scenario.nodes {
        let options = PutOptions { prefer: vec![address_of(*node).to_string()], ..PutOptions::default() };
        user.put(&[(format!("evicting-{node}"), scenario.node_bytes)], options, LONGEST_TIMEOUT.into()).await;
    }
}

async fn keep(user: &User, scenario: &Scenario, key: String, size: usize) {
    let options = PutOptions { replicas: scenario.replicas, ..PutOptions::default() };
    if user.put(&[(key.clone(), size)], options, LONGEST_TIMEOUT.into()).await[0].is_ok() {
        user.stage.history.lock().kept.push(key);
    }
}

pub async fn work(user: &User, mut random: Rng) {
    let scenario = &user.stage.scenario;
    while !user.stage.stop_working.is_set() {
        sleep(Duration::from_millis(random.u64(..scenario.most_pause_ms))).await;
        match random.u8(..6) {
            0 | 1 if scenario.keeps_keys() => use_kept_keys(user, scenario, &mut random).await,
            2 if scenario.has_room() => put_and_read_back(user, &mut random).await,
            _ => use_other_keys(user, scenario, &mut random).await,
        }
    }
}

/// Puts a key that is mostly there already, perhaps on a node that has just died.
async fn put_and_read_back(user: &User, random: &mut Rng) {
    let (key, size, started) = (format!("again-{}", random.u8(..REPEATED_KEYS)), 100, now());
    let put = user.put(&[(key.clone(), size)], PutOptions::default(), LONGEST_TIMEOUT.into()).await.remove(0);
    let got = user.get(std::slice::from_ref(&key), size, Intent::Use, LONGEST_TIMEOUT.into()).await.remove(0);
    let mut history = user.stage.history.lock();
    match (put, got) {
        _ if !history.is_undisturbed_since(user.pid, started) => {}
        (Err(error), _) => {
            history.fail(format!("failed put: of {key}, while a healthy node had room: {error}"))
        }
        (Ok(()), Ok(true)) => {}
        (Ok(()), got) => history.fail(format!("unreadable: {key} was put, and a get then gave {got:?}")),
    }
}

async fn use_kept_keys(user: &User, scenario: &Scenario, random: &mut Rng) {
    let kept = user.stage.history.lock().kept.clone();
    let may_add = match scenario.theme {
        // A put that meets a lost node may get one replica only, and then lose that.
        Theme::LostNodes => false,
        // A slow disk does not get all that is evicted.
        Theme::SlowDisks => scenario.requires_spill,
        _ => true,
    };
    if may_add && kept.len() < MOST_KEPT_KEYS && random.u8(..5) == 0 {
        let (key, size) = (format!("kept-{:x}", random.u64(..)), random.usize(8..scenario.most_value_bytes));
        return keep(user, scenario, key, size).await;
    }
    let keys: Vec<_> = random.choose_multiple(kept, 4);
    if scenario.theme == Theme::Takeovers {
        // A key is missing while its node is down, so only the audit looks for these.
        let (options, value) =
            (PutOptions { replace: true, ..PutOptions::default() }, (keys[0].clone(), 100));
        user.put(&[value], options, LONGEST_TIMEOUT.into()).await;
        return drop(user.get(&keys, scenario.most_value_bytes, Intent::Use, LONGEST_TIMEOUT.into()).await);
    }
    let outcomes = user.get(&keys, scenario.most_value_bytes, Intent::Use, LONGEST_TIMEOUT.into()).await;
    for (key, outcome) in keys.iter().zip(outcomes) {
        match outcome {
            Ok(false) => user.stage.history.lock().fail(format!("lost: {key} is missing")),
            Err(error) if scenario.theme == Theme::Drains => {
                user.stage.history.lock().fail(format!("failed read: a get of {key} during a drain: {error}"))
            }
            _ => {}
        }
    }
}

async fn use_other_keys(user: &User, scenario: &Scenario, random: &mut Rng) {
    let limit = Limit::random(random, scenario);
    let (action, count) = (random.u8(..100), random.usize(1..4));
    let among = if action < 50 || random.u8(..4) == 0 { KEYS } else { BUSY_KEYS };
    let keys = random.choose_multiple(all_keys().into_iter().take(among), count);
    match action {
        0..55 => {
            let intent = if random.u8(..20) == 0 { Intent::Lease } else { Intent::Use };
            user.get(&keys, scenario.most_value_bytes, intent, limit).await;
        }
        55..87 => {
            let values: Vec<_> =
                keys.into_iter().map(|key| (key, random.usize(8..=scenario.most_value_bytes))).collect();
            let pin = if random.u8(..10) == 0 { Pin::Soft } else { Pin::None };
            let options = PutOptions {
                replace: random.bool(),
                replicas: random.u64(1..4),
                pin,
                ..PutOptions::default()
            };
            user.put(&values, options, limit).await;
        }
        87..99 => user.remove(&keys, random.bool(), limit).await,
        _ => _ = user.remove_matching("^key-1", &all_keys()[10..20], limit).await,
    }
}
