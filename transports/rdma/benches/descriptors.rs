//! The shards' cost for each descriptor, against a modelled device that completes at once and moves no byte.
//!
//! It times all that an engine does from a started call to its result: checking the ranges, finding the keys,
//! slicing, choosing rails, building libibverbs' work requests and polling. What a provider does with those is not in it.
#![allow(unsafe_code)]

#[path = "../tests/modelled/model.rs"]
mod model;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kvferry_engine::Engine;
use kvferry_memory::{Buffers, Mapping, Region, RemoteAccess};
use kvferry_rdma::{Rdma, Settings};
use kvferry_rpc::Address;
use kvferry_shard::ShardConfig;
use kvferry_wire::Range;
use model::Switch;

const RAILS: u8 = 8;
/// A region for each layer of a large model.
const LAYERS: u64 = 80;
const LAYER_BYTES: u64 = 1 << 30;
const PIECE_BYTES: u64 = 16 << 10;
const ROUNDS: usize = 31;
/// Of a 400 Gb/s port. Eight ranks have a shard and a port each.
const PORT_BYTES_PER_SECOND: f64 = 50e9;

struct Counting(AtomicU64);

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATIONS: Counting = Counting(AtomicU64::new(0));

/// Its cache is address space only.
fn engine(switch: &Arc<Switch>, host: u8, shards: usize) -> (Engine, Mapping) {
    let shards = ShardConfig { count: shards.try_into().unwrap(), ..ShardConfig::from_env(1).unwrap() };
    let rdma = Rdma::new(&switch.host(host, RAILS), Settings::default()).unwrap();
    let network = rdma.add_to(kvferry_tcp::network(&shards).unwrap());
    let engine = Engine::start(&network, Address::parse("127.0.0.1", 0).unwrap()).unwrap();
    let cache = Mapping::new(LAYERS * LAYER_BYTES).unwrap();
    let layer = |n| Range { address: cache.address() + n * LAYER_BYTES, length: LAYER_BYTES };
    // SAFETY: the engine is dropped before its cache.
    let regions =
        (0..LAYERS).map(|n| unsafe { Region::from_raw(layer(n), RemoteAccess::ReadWrite) }.unwrap());
    engine.register(regions.collect()).unwrap();
    (engine, cache)
}

/// Scattered blocks, each with a piece in every layer.
fn pieces(cache: &Mapping, count: u64) -> Vec<Range> {
    let offset = |n| n % LAYERS * LAYER_BYTES + fastrand::u64(..LAYER_BYTES / PIECE_BYTES) * PIECE_BYTES;
    (0..count).map(|n| Range { address: cache.address() + offset(n), length: PIECE_BYTES }).collect()
}

fn main() {
    let cores = std::thread::available_parallelism().unwrap().get();
    [1, 2, 4, 8].into_iter().filter(|shards| *shards <= cores).for_each(measure);
}

fn measure(shards: usize) {
    let switch = Arc::<Switch>::default();
    switch.0.lock().is_instant = true;
    let (near, far) = (engine(&switch, 1, shards), engine(&switch, 2, 1));
    assert!(near.0.is_direct(far.0.address()).wait().unwrap());
    while switch.queues() < 2 * usize::from(RAILS) {
        std::thread::sleep(Duration::from_millis(10));
    }
    println!(
        "modelled device, {RAILS} rails, shards: {shards}, writes of 16 KiB over {LAYERS} regions; medians of {ROUNDS}"
    );
    println!(
        "{:>12} {:>16} {:>22} {:>28}",
        "descriptors", "million a second", "allocations in a call", "KiB to fill a port a shard"
    );
    for count in [1_000, 41_000, 1_000_000] {
        let (local, remote) = (pieces(&near.1, count), pieces(&far.1, count));
        let round = |_| {
            // SAFETY: the pieces are in the cache.
            let buffers = unsafe { Buffers::from_raw(local.iter().copied()) }.unwrap();
            let write = near.0.write(far.0.address(), buffers, remote.clone());
            let (started, before) = (Instant::now(), ALLOCATIONS.0.load(Relaxed));
            write.start(|| {}).unwrap().wait().unwrap();
            (started.elapsed(), ALLOCATIONS.0.load(Relaxed) - before)
        };
        let (mut times, mut allocations): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
        times.sort();
        allocations.sort();
        let rate = count as f64 / times[ROUNDS / 2].as_secs_f64() / 1e6;
        let filling = shards as f64 * PORT_BYTES_PER_SECOND / (rate * 1e6) / 1024.0;
        println!("{count:>12} {rate:>16.1} {:>22} {filling:>28.1}", allocations[ROUNDS / 2]);
    }
}
