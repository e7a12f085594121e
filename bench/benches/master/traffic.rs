//! Numbered keys of vLLM's form, and requests about them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kvferry_wire::{Claim, Commit, Intent, Keys, Lookup, Placements, Status, Statuses, encode, limits};

use crate::connection::Connection;

/// The first byte says that the tenant has no name.
const TEMPLATE: &[u8; 85] =
    b"\0meta-llama/Llama-4-Maverick-17B-128E-Instruct@tp_rank:0@pcp0@dcp0@pp_rank:0@group:0@";
const RANK_AT: usize = 55;
const RANKS: u64 = 8;
/// With a SHA-256 in hexadecimal.
pub const KEY_BYTES: usize = TEMPLATE.len() + 64;
pub const VALUE_BYTES: u64 = limits::MIB;

pub fn keys(numbers: impl IntoIterator<Item = u64>) -> Keys {
    let (mut keys, mut key) = (Keys::default(), [0; KEY_BYTES]);
    key[..TEMPLATE.len()].copy_from_slice(TEMPLATE);
    for number in numbers {
        renumber(&mut key, number);
        keys.push(&[], &key);
    }
    keys
}

/// Neighbours are one block on each rank, so they differ in a single byte.
fn renumber(key: &mut [u8], number: u64) {
    key[RANK_AT] = b'0' + (number % RANKS) as u8;
    let mut hash = fastrand::Rng::with_seed(number / RANKS);
    for digits in key[TEMPLATE.len()..].chunks_exact_mut(8) {
        let nibbles = hash.u64(..) & 0x0f0f_0f0f_0f0f_0f0f;
        let letters = (nibbles + 0x0606_0606_0606_0606) >> 4 & 0x0101_0101_0101_0101;
        digits.copy_from_slice(&(nibbles + 0x3030_3030_3030_3030 + 39 * letters).to_le_bytes());
    }
}

/// A lookup's frame, whose keys are rewritten in place. Encoding each anew would cost as much as serving it.
pub struct LookupFrame {
    frame: Vec<u8>,
    keys: Range<usize>,
}

impl LookupFrame {
    pub fn new(request: fn(Keys) -> Lookup, count: u64) -> Self {
        let frame = encode(&request(keys(0..count)), 0).to_vec();
        let start = frame.windows(TEMPLATE.len()).position(|bytes| bytes == TEMPLATE).expect("it has keys");
        Self { frame, keys: start..start + count as usize * KEY_BYTES }
    }

    pub fn fill(&mut self, numbers: impl Iterator<Item = u64>) -> &[u8] {
        let keys = self.frame[self.keys.clone()].chunks_exact_mut(KEY_BYTES);
        keys.zip(numbers).for_each(|(key, number)| renumber(key, number));
        &self.frame
    }
}

/// What a scheduler asks: whether keys are there, with a lease.
pub fn exists(keys: Keys) -> Lookup {
    Lookup::new(keys, Intent::Lease, false)
}

/// What a get asks: where keys are.
pub fn locate(keys: Keys) -> Lookup {
    Lookup::new(keys, Intent::Use, true)
}

pub fn claim(keys: Keys, size: u64) -> Claim {
    let sizes = vec![size; keys.len()];
    Claim::new(keys, sizes, 30_000)
}

/// Claims and commits new keys. With `is_grouped`, the keys of each block are a group.
pub fn put(conn: &mut Connection, numbers: Range<u64>, is_grouped: bool) -> Result<()> {
    let blocks = numbers.clone().filter(|_| is_grouped).map(|number| (number / RANKS).to_le_bytes());
    let (groups, keys) = (blocks.collect(), keys(numbers));
    let claimed: Placements = conn.ask(Claim { groups, ..claim(keys, VALUE_BYTES) })?;
    let versions: Vec<_> = claimed.placements.iter().map(|placement| placement.value.version).collect();
    let Statuses { statuses } = conn.ask(Commit { landed: vec![1; versions.len()], versions })?;
    ensure!(statuses.iter().all(|status| *status == Status::Ok), "a put was refused");
    Ok(())
}

/// Takes `step` over and over for `duration`, and gives the microseconds of each, in rising order.
pub fn time_each<T>(
    duration: Duration,
    mut prepare: impl FnMut() -> T,
    mut step: impl FnMut(T) -> Result<()>,
) -> Result<Vec<f64>> {
    let (end, mut times) = (Instant::now() + duration, Vec::new());
    while Instant::now() < end {
        let (input, began) = (prepare(), Instant::now());
        step(input)?;
        times.push(began.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}
