//! Engines and stores on modelled devices, for the faults that a real cable cannot be made to have on cue.
//! `make test-rdma` has the tests on real verbs.

mod cancelling;
mod gathering;
mod gpu_hosts;
mod gpudirect;
mod gpus;
mod model;
mod recovery;
mod refusals;
mod shards;
mod stripes;
mod trials;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use kvferry_client::{Client, ClientConfig, PutOptions, Wanted};
use kvferry_dataplane::Stack;
use kvferry_engine::Engine;
use kvferry_master::{Master, Policy};
use kvferry_memory::{Buffers, Mapping, Region, RemoteAccess, gather, scatter};
use kvferry_node::{Node, NodeConfig};
use kvferry_rdma::{Rdma, Settings};
use kvferry_rpc::{Address, Operation};
use kvferry_shard::{ShardConfig, Sink, Source, block_on};
use kvferry_wire::{ErrorKind, Intent, Keys, Range};
use model::{Cable, Switch};

const CABLES: u8 = 3;
const SIZE: u64 = 6 << 20;

fn tcp() -> Stack {
    kvferry_tcp::network(&ShardConfig::from_env(2).unwrap()).unwrap()
}

fn network(switch: &Arc<Switch>, host: u8) -> Stack {
    let settings = Settings { largest_region: Some(1_000_003), ..Settings::default() };
    let rdma = Rdma::new(&switch.host(host, CABLES), settings).unwrap();
    rdma.add_to(tcp())
}

fn strict_engine(switch: &Arc<Switch>, host: u8) -> Engine {
    let settings = Settings { strict: true, ..Settings::default() };
    let rdma = Rdma::new(&switch.host(host, CABLES), settings).unwrap();
    Engine::start(&rdma.add_to(tcp()), loopback()).unwrap()
}

fn set_all(switch: &Switch, state: Cable) {
    (0..CABLES).for_each(|cable| switch.set(cable, state));
}

fn loopback() -> Address {
    Address::parse("127.0.0.1", 0).unwrap()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(40);
    while !holds() {
        assert!(Instant::now() < give_up, "it never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Like [`eventually`], but only a try that took a second may fail. Calls wait at least that long for their rails, and
/// then rightly take other ports or TCP.
fn from_the_first_call(mut holds: impl FnMut() -> bool) {
    eventually(|| {
        let (began, has_held) = (Instant::now(), holds());
        assert!(has_held || began.elapsed() >= Duration::from_secs(1), "a prompt call took another way");
        has_held
    });
}

fn noise(seed: u64) -> Vec<u8> {
    let mut period = vec![0; 65_521];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    period.repeat(SIZE as usize / period.len() + 1)[..SIZE as usize].to_vec()
}

/// Memory that the test can change while it is registered.
struct Memory(Arc<Mapping>);

impl Memory {
    fn new() -> Self {
        Self(Arc::new(Mapping::new(SIZE).unwrap()))
    }

    fn on_gpu(gpu: u8) -> Self {
        Self(gpus::allocate(gpu, SIZE))
    }

    fn region(&self) -> Vec<Region> {
        vec![Region::of(self.0.clone(), RemoteAccess::ReadWrite)]
    }

    fn whole<Access>(&self) -> Buffers<Access> {
        Buffers::of(&self.0, [Range { address: 0, length: SIZE }].into_iter()).unwrap()
    }

    fn ranges(&self) -> Vec<Range> {
        vec![Range { address: self.0.address(), length: SIZE }]
    }

    fn fill(&self, seed: u64) {
        let (buffers, mut sinks) = (self.whole(), Vec::new());
        buffers.select(0..SIZE, &mut sinks);
        block_on(scatter(Source::from(&noise(seed)[..]), &sinks)).unwrap().unwrap();
    }

    fn has(&self, seed: u64) -> bool {
        let (buffers, mut sources, mut bytes) = (self.whole(), Vec::new(), vec![0; SIZE as usize]);
        buffers.select(0..SIZE, &mut sources);
        block_on(gather(&sources, Sink::from(&mut bytes[..]))).unwrap().unwrap();
        bytes == noise(seed)
    }
}

struct Engines {
    switch: Arc<Switch>,
    near: Engine,
    far: Engine,
    local: Memory,
    remote: Memory,
}

impl Engines {
    fn new(is_registered: bool) -> Self {
        let switch = Arc::default();
        let [near, far] = [1, 2].map(|host| Engine::start(&network(&switch, host), loopback()).unwrap());
        let (local, remote) = (Memory::new(), Memory::new());
        far.register(remote.region()).unwrap();
        if is_registered {
            near.register(local.region()).unwrap();
        }
        let engines = Self { switch, near, far, local, remote };
        every_cable_carries(&engines.switch, || engines.write(0).wait().unwrap());
        engines
    }

    fn write(&self, seed: u64) -> Operation<()> {
        self.local.fill(seed);
        self.near.write(self.far.address(), self.local.whole(), self.remote.ranges())
    }

    fn read(&self) -> Operation<()> {
        self.near.read(self.far.address(), self.local.whole(), self.remote.ranges())
    }
}

/// A client, and a master on another host.
struct Store {
    switch: Arc<Switch>,
    client: Client,
    master: Master,
    far: Stack,
}

impl Store {
    const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

    fn new() -> Self {
        let switch = Arc::default();
        Self::between(network(&switch, 1), network(&switch, 2), switch)
    }

    fn between(near: Stack, far: Stack, switch: Arc<Switch>) -> Self {
        let master = Master::start(&far, loopback().to_bind(), Policy::default()).unwrap();
        let config = ClientConfig {
            master: Address::from(master.address()).into(),
            tenant: String::new(),
            connect_timeout: Self::CONNECT_TIMEOUT,
        };
        Self { switch, client: Client::connect(&near, config).unwrap(), master, far }
    }

    fn node(&self, host: &Stack, address: Address, capacity_bytes: u64) -> Node {
        let (master, connect_timeout) = (Address::from(self.master.address()).into(), Self::CONNECT_TIMEOUT);
        Node::start(host, NodeConfig { master, address, capacity_bytes, connect_timeout }).unwrap()
    }
}

fn every_cable_carries(switch: &Switch, mut work: impl FnMut()) {
    switch.0.lock().moved.clear();
    eventually(|| {
        work();
        switch.0.lock().moved.values().filter(|bytes| **bytes > 100_000).count() == usize::from(CABLES)
    });
}

#[test]
fn packets_of_a_failed_rail_cannot_land_on_a_later_write() {
    for cut in 1..=CABLES {
        let engines = Engines::new(true);
        (0..cut).for_each(|cable| engines.switch.set(cable, Cable::Cut));
        engines.write(1).wait().unwrap();
        assert!(engines.remote.has(1));
        engines.remote.fill(2);
        assert!(engines.switch.deliver_late() > 0);
        assert!(engines.remote.has(2), "with {cut} cut");
    }
}

#[test]
fn a_write_that_was_given_up_cannot_land_after_the_next_call() {
    let engines = Engines::new(true);
    set_all(&engines.switch, Cable::Stuck);
    let write = engines.write(1).start(|| {}).unwrap();
    eventually(|| !engines.switch.0.lock().held.is_empty());
    write.cancel();
    set_all(&engines.switch, Cable::Whole);
    engines.write(2).wait().unwrap();
    assert!(engines.switch.deliver_late() > 0);
    assert!(engines.remote.has(2));
}

#[test]
fn a_chunk_that_the_device_refuses_is_posted_again() {
    let engines = Engines::new(true);
    let before = engines.switch.queue_numbers();
    engines.switch.0.lock().refusals = 1;
    engines.write(1).wait().unwrap();
    assert!(engines.remote.has(1));
    assert!(!engines.switch.queue_numbers().is_superset(&before), "its rail is closed");
}

#[test]
fn a_rail_that_neither_completes_nor_fails_is_given_up() {
    let engines = Engines::new(true);
    engines.switch.set(1, Cable::Stuck);
    engines.write(1).wait().unwrap();
    assert!(engines.remote.has(1));
}

#[test]
fn keys_are_never_stale_while_memory_comes_and_goes() {
    let (engines, is_done) = (Engines::new(true), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                if let Err(error) = engines.read().wait() {
                    assert!(matches!(error.kind(), ErrorKind::OutOfRange), "{error}");
                }
            }
        });
        for _ in 0..50 {
            let before: u64 = engines.switch.0.lock().moved.values().sum();
            eventually(|| engines.switch.0.lock().moved.values().sum::<u64>() > before + 100_000);
            engines.far.unregister(&[engines.remote.0.address()]).unwrap();
            engines.far.register(engines.remote.region()).unwrap();
        }
        is_done.store(true, SeqCst);
    });
    assert_eq!(engines.switch.0.lock().stale_keys, 0);
}

#[test]
fn both_ends_dialling_at_once_share_their_rails() {
    for _ in 0..10 {
        let switch = Arc::default();
        let engines = [1, 2].map(|host| Engine::start(&network(&switch, host), loopback()).unwrap());
        let meet = |from: usize| engines[from].is_direct(engines[1 - from].address()).start(|| {}).unwrap();
        from_the_first_call(|| [meet(0), meet(1)].iter().all(|meeting| meeting.wait().unwrap()));
        eventually(|| switch.queues() == 2 * usize::from(CABLES));
        drop(engines);
        eventually(|| switch.queues() == 0);
    }
}

#[test]
fn an_engine_that_calls_itself_makes_no_rail_and_is_not_refused() {
    let switch = Arc::<Switch>::default();
    let engine = strict_engine(&switch, 1);
    assert_eq!(engine.is_direct(engine.address()).wait(), Ok(false));
    assert_eq!(switch.queues(), 0);
}

/// Cuts and mends cables, as the seed says, while `work` runs with each of a few more.
fn with_cables_failing(switch: &Switch, seed: u64, mut work: impl FnMut(u64)) {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let worker = std::panic::AssertUnwindSafe(|| (0..12).for_each(|step| work(100 * seed + step)));
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(seed);
            while !is_done.load(SeqCst) {
                switch.set(random.u8(..CABLES), if random.u8(..4) == 0 { Cable::Cut } else { Cable::Whole });
                std::thread::sleep(Duration::from_micros(random.u64(..3000)));
            }
        });
        let outcome = std::panic::catch_unwind(worker);
        is_done.store(true, SeqCst);
        assert!(outcome.is_ok(), "seed {seed}");
    });
    assert_eq!(switch.0.lock().foreign_calls, 0);
}

#[test]
fn an_engine_keeps_every_byte_whichever_cables_fail() {
    for seed in 0..6 {
        let engines = Engines::new(seed % 2 == 0);
        with_cables_failing(&engines.switch, seed, |seed| {
            engines.write(seed).wait().unwrap();
            engines.switch.deliver_late();
            assert!(engines.remote.has(seed));
            engines.remote.fill(seed + 50);
            engines.read().wait().unwrap();
            engines.switch.deliver_late();
            assert!(engines.local.has(seed + 50) && engines.remote.has(seed + 50));
        });
    }
}

#[test]
fn a_store_keeps_every_byte_whichever_cables_fail() {
    for seed in 0..6 {
        let (store, memory) = (Store::new(), Memory::new());
        let (Store { switch, client, .. }, _node) = (&store, store.node(&store.far, loopback(), 3 * SIZE));
        if seed % 2 == 0 {
            client.register(memory.region()).unwrap();
        }
        let round_trip = |seed: u64| {
            let keys: Keys = (0..6).map(|n| format!("{seed}/{n}")).collect();
            memory.fill(seed);
            let put = client.put(keys.clone(), vec![SIZE / 6; 6], memory.whole(), PutOptions::default());
            assert!(put.wait().unwrap().iter().all(Result::is_ok));
            memory.fill(seed + 50);
            let get = client.get(
                keys,
                vec![Wanted::Whole { capacity: SIZE / 6 }; 6],
                memory.whole(),
                Intent::Use,
                None,
            );
            assert_eq!(get.wait().unwrap(), vec![Ok(Some(SIZE / 6)); 6]);
            assert!(memory.has(seed));
            memory.fill(seed + 50);
            switch.deliver_late();
            assert!(memory.has(seed + 50));
        };
        every_cable_carries(switch, || round_trip(9999));
        with_cables_failing(switch, seed, round_trip);
    }
}
