//! What the clients do: before the faults, during them, and after them.

use std::time::Duration;

use fastrand::Rng;
use kvferry_client::PutOptions;
use kvferry_shard::{Latch, sleep};
use kvferry_wire::{Intent, Pin};

use crate::scenario::{Scenario, Theme};
use crate::user::User;

/// Few, so that calls collide. The last ones are left alone for long, so that what comes back is seen.
const KEYS: usize = 24;
const BUSY_KEYS: usize = 4;
const FIRST_KEPT_KEYS: usize = 12;
const MOST_KEPT_KEYS: usize = 40;
pub const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

fn all_keys() -> Vec<String> {
    (0..KEYS).map(|number| format!("key-{number}")).collect()
}

fn kept_options(scenario: &Scenario) -> PutOptions {
    PutOptions { replicas: if scenario.theme == Theme::LostNodes { 2 } else { 1 }, ..PutOptions::default() }
}

pub async fn prepare(user: &User, scenario: &Scenario) {
    if scenario.theme != Theme::Chaos {
        for number in 0..FIRST_KEPT_KEYS {
            keep(user, scenario, format!("kept-{number}"), 8 + 1000 * number).await;
        }
    }
}

async fn keep(user: &User, scenario: &Scenario, key: String, size: usize) {
    if user.put(&[(key.clone(), size)], kept_options(scenario), LONGEST_TIMEOUT).await[0].is_ok() {
        user.history.lock().kept.push(key);
    }
}

pub async fn work(user: &User, scenario: &Scenario, mut random: Rng, stop: &Latch) {
    while !stop.is_set() {
        sleep(Duration::from_millis(random.u64(..400))).await;
        match scenario.theme != Theme::Chaos && random.u8(..3) == 0 {
            true => use_kept_keys(user, scenario, &mut random).await,
            false => use_other_keys(user, scenario, &mut random).await,
        }
    }
}

async fn use_kept_keys(user: &User, scenario: &Scenario, random: &mut Rng) {
    let kept = user.history.lock().kept.clone();
    // A put that meets a lost node may get one replica only, and then lose that.
    if scenario.theme != Theme::LostNodes && kept.len() < MOST_KEPT_KEYS && random.u8(..5) == 0 {
        let (key, size) = (format!("kept-{:x}", random.u64(..)), random.usize(8..scenario.most_value_bytes));
        return keep(user, scenario, key, size).await;
    }
    let keys: Vec<_> = random.choose_multiple(kept, 4);
    let outcomes = user.get(&keys, scenario.most_value_bytes, Intent::Use, LONGEST_TIMEOUT).await;
    for (key, outcome) in keys.iter().zip(outcomes) {
        match outcome {
            Ok(false) => user.history.lock().fail(format!("lost: {key} is missing")),
            Err(error) if scenario.theme == Theme::Drains => {
                user.history.lock().fail(format!("failed read: a get of {key} during a drain: {error}"))
            }
            _ => {}
        }
    }
}

async fn use_other_keys(user: &User, scenario: &Scenario, random: &mut Rng) {
    let timeout =
        [Duration::from_millis(20), Duration::from_secs(2), LONGEST_TIMEOUT][random.usize(..5).min(2)];
    let (action, count) = (random.u8(..100), random.usize(1..4));
    let among = if action < 50 || random.u8(..4) == 0 { KEYS } else { BUSY_KEYS };
    let keys = random.choose_multiple(all_keys().into_iter().take(among), count);
    match action {
        0..55 => {
            let intent = if random.u8(..20) == 0 { Intent::Lease } else { Intent::Use };
            user.get(&keys, scenario.most_value_bytes, intent, timeout).await;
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
            user.put(&values, options, timeout).await;
        }
        87..99 => user.remove(&keys, random.bool(), timeout).await,
        _ => _ = user.remove_matching("^key-1", &all_keys()[10..20], timeout).await,
    }
}

/// Once the faults are long over, everything must work, and no byte of the pool may have leaked.
pub async fn audit(user: &User, scenario: &Scenario) -> Result<(), String> {
    let (patience, size) = (Duration::from_secs(20), scenario.most_value_bytes);
    let nodes = user.call(user.client.nodes(), patience).await.map_err(|error| error.to_string())?;
    if nodes.len() != scenario.nodes.len() {
        return Err(format!("the members are {nodes:?}"));
    }
    let kept = user.history.lock().kept.clone();
    for key in kept.iter().chain(&all_keys()) {
        let is_there = user.get(std::slice::from_ref(key), size, Intent::Use, patience).await.remove(0);
        if !is_there.map_err(|error| error.to_string())? && kept.contains(key) {
            return Err(format!("{key} is missing"));
        }
    }
    let located = user.call(user.client.locate(kept.iter().collect(), Intent::Probe), patience).await;
    let replicas = located.into_iter().flatten().flatten().flatten().map(|location| location.nodes().count());
    if replicas.filter(|count| *count as u64 >= kept_options(scenario).replicas).count() < kept.len() {
        return Err("a lost replica has not been made again".into());
    }
    for number in scenario.nodes.clone() {
        let (key, options) =
            (format!("whole-{number}"), PutOptions { pin: Pin::Hard, ..PutOptions::default() });
        let put = user.put(&[(key.clone(), scenario.node_bytes)], options, LONGEST_TIMEOUT).await.remove(0);
        put.map_err(|error| format!("a node's memory has leaked: {error}"))?;
        if user.get(&[key], scenario.node_bytes, Intent::Use, LONGEST_TIMEOUT).await != [Ok(true)] {
            return Err("a value that was just put cannot be read".into());
        }
    }
    Ok(())
}
