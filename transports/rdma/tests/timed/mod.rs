//! Two modelled hosts of 8 GPUs and 8 ports of 400 Gb/s, in simulated time. `--nocapture` prints the figures.
//!
//! The shipped code registers the memory, pairs the ports, plans the stripes and chooses each chunk's rail. This file
//! stands in for the threads and for TCP, so it is built into the crate's unit tests. The CPU takes no time here.
#![allow(unsafe_code)]

mod fabric;
#[path = "../modelled/gpus.rs"]
mod gpus;
#[path = "../modelled/model.rs"]
mod model;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::Semaphore;
use fabric::{COMMIT_RATE, Fabric, Home, LINE_RATE, REGISTER_RATE, TimedQueue};
use futures_channel::oneshot;
use kvferry_dataplane::{Pieces, STRIPE_BYTES};
use kvferry_memory::{Mapping, RemoteAccess, prefault_part_end};
use kvferry_shard::Piece;
use kvferry_wire::Range;
use kvferry_wire::limits::{KIB, MIB};
use parking_lot::Mutex;

use crate::Settings;
use crate::backend::IN_PLACE;
use crate::demand::{Demand, PortEnds};
use crate::group_state::GroupState;
use crate::nic::Request;
use crate::pairing::{Record, Round, Slot, candidates};
use crate::plan::Plan;
use crate::port_set::PortSet;
use crate::ports::Ports;
use crate::progress::{AccessGrant, Outcome, TransferProgress};
use crate::queue_pair::QueuePair;
use crate::rail::QpResources;
use crate::ranges::containing;
use crate::regions::MemoryRegion;

const BYTES_PER_RANK: u64 = 256 * MIB;
const POOL_BYTES: u64 = 9 * BYTES_PER_RANK;
/// Paged as Llama-3.1-8B's cache is.
const PIECE_BYTES: u64 = 64 * KIB;
/// Between a worker's stripes: planning the next, and for a store the round trip of its request. It is an assumption.
const STRIPE_GAP: Duration = Duration::from_micros(100);

struct Hosts {
    /// Both hosts are alike, so they share it.
    ports: Ports,
    ends: PortEnds,
    fabric: Arc<Mutex<Fabric>>,
    _sysfs: gpus::Sysfs,
}

/// Memory at the end that posts.
#[derive(Default)]
struct Parts {
    regions: BTreeMap<u64, Arc<MemoryRegion>>,
    /// By a part's address, when it has been committed and registered. A GPU's memory is there from the start.
    ready: BTreeMap<u64, Duration>,
}

/// One rank's call, at the end that posts it.
struct Flow {
    group: GroupState,
    local: Arc<Parts>,
    remote: Arc<MemoryRegion>,
    /// The local address of the call's first byte.
    start: u64,
    started_bytes: u64,
    done_bytes: u64,
    workers: Vec<Worker>,
}

enum Worker {
    IdleUntil(Duration),
    Running(oneshot::Receiver<(Outcome, Arc<Plan>)>),
}

impl Hosts {
    fn new(queue_pairs: Option<u8>) -> Self {
        let (switch, sysfs) = (Arc::<model::Switch>::default(), gpus::Sysfs::new());
        let card = |cable| {
            let mut card = switch.card(1, cable);
            (card.location, card.megabits) = (Some(sysfs.nic(cable)), 400_000);
            Arc::new(card) as _
        };
        let settings = Settings { sysfs: Some(sysfs.root()), queue_pairs, ..Settings::default() };
        let mut ports = Ports::choose(&Vec::from_iter((0..8).map(card)), settings).unwrap();
        ports.largest_message = 1 << 30;
        let ends = PortEnds { ours: ports.survey(), theirs: ports.survey() };
        Self { ports, ends, fabric: Arc::default(), _sysfs: sysfs }
    }

    /// The memory is address space only, and stays until the process ends.
    fn map(&self, mapping: Arc<Mapping>, home: Home) -> Range {
        let range = Range { address: mapping.address(), length: mapping.length() };
        std::mem::forget(mapping);
        self.fabric.lock().homes.push((range, home));
        range
    }

    fn register(&self, range: Range) -> MemoryRegion {
        MemoryRegion::new(&self.ports, range, RemoteAccess::ReadWrite).unwrap()
    }

    fn cache(&self, gpu: u8) -> Arc<MemoryRegion> {
        Arc::new(self.register(self.map(gpus::allocate(gpu, BYTES_PER_RANK), Home::Gpu(gpu))))
    }

    /// A node starts at time zero. It commits each part of its pool while it registers the one before.
    fn pool(&self) -> Parts {
        let origin = self.map(Arc::new(Mapping::new(POOL_BYTES).unwrap()), Home::Pool).address;
        let (mut parts, mut start, mut ready) = (Parts::default(), 0, Duration::ZERO);
        let mut last_registration = Duration::ZERO;
        while start < POOL_BYTES {
            let part =
                Range { address: origin + start, length: prefault_part_end(start).min(POOL_BYTES) - start };
            let [commit, registration] =
                [COMMIT_RATE, REGISTER_RATE].map(|rate| Duration::from_secs_f64(part.length as f64 / rate));
            ready += commit.saturating_sub(last_registration) + registration;
            parts.regions.insert(part.address, Arc::new(self.register(part).in_pool(&self.ports, origin)));
            parts.ready.insert(part.address, ready);
            (start, last_registration) = (start + part.length, registration);
        }
        parts
    }

    /// Returns the slots of the primary rails, and of the secondary ones that the dialling end makes for the demands.
    fn slots(&self, demands: &[Demand]) -> Vec<Slot> {
        let primaries = Round::new(&self.ends.ours, &self.ends.theirs, &Record::default(), 0).next_wave(&[]);
        let joined = Vec::from_iter(primaries.iter().map(|pair| pair.ports()));
        let mut slots = Vec::from_iter(joined.iter().map(|&ports| Slot { ports, index: 0 }));
        for ports in demands.iter().flat_map(|demand| self.ends.pairs(*demand, &joined)) {
            let missing = self.ends.queue_pairs(ports) as u8 - u8::from(joined.contains(&ports));
            slots.extend((1..=missing).map(|index| Slot { ports, index }));
        }
        slots
    }

    fn flow(&self, slots: Vec<Slot>, local: Arc<Parts>, remote: Arc<MemoryRegion>, offset: u64) -> Flow {
        let (time, start) = (self.fabric.lock().time, local.regions.keys().next().unwrap() + offset);
        let mut group = GroupState::default();
        for (slot, id) in slots.into_iter().zip(0..) {
            let end = |port| [self.ends.ours[usize::from(port)].clone()];
            let queue = Box::new(TimedQueue::new(&self.fabric, slot.ports));
            let probe = Request { write: false, local: 0, remote: 0, length: 1, local_key: 0, remote_key: 0 };
            let permit = Arc::new(Semaphore::new(1)).try_acquire_arc().unwrap();
            let qp = QpResources {
                queue: Box::new(QueuePair::new(queue, slot.ports, probe, permit)),
                label: String::new(),
                pair: Arc::new(candidates(&end(slot.ports.0), &end(slot.ports.1)).remove(0)),
                timeout: Duration::from_secs(3600),
            };
            assert!(group.claim(id, slot) && group.install(id, qp, false, *START + time));
        }
        // The rails are proven by the time of the first stripe.
        let workers = (0..IN_PLACE.workers).map(|_| Worker::IdleUntil(time + STRIPE_GAP)).collect();
        Flow { group, local, remote, start, started_bytes: 0, done_bytes: 0, workers }
    }

    /// Runs the calls to their end, and returns their share of the line rate.
    fn run(&self, mut flows: Vec<Flow>, write: bool) -> f64 {
        let began = self.fabric.lock().time;
        while flows.iter().any(|flow| flow.done_bytes < BYTES_PER_RANK) {
            let time = self.fabric.lock().time;
            flows.iter_mut().for_each(|flow| flow.advance(&self.ports, write, time));
            self.fabric.lock().step();
        }
        BYTES_PER_RANK as f64 / (self.fabric.lock().time - began).as_secs_f64() / LINE_RATE
    }
}

static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);

impl Flow {
    fn advance(&mut self, ports: &Ports, write: bool, time: Duration) {
        for index in 0..self.workers.len() {
            let last_part =
                self.local.ready.range(..self.start + self.started_bytes + STRIPE_BYTES).next_back();
            let has_stripe =
                self.started_bytes < BYTES_PER_RANK && last_part.is_none_or(|(_, ready)| *ready <= time);
            match &mut self.workers[index] {
                Worker::IdleUntil(due) if *due <= time && has_stripe => {
                    self.workers[index] = self.start_stripe(ports, write);
                }
                Worker::Running(ended) => {
                    if let Some((outcome, _)) = ended.try_recv().unwrap() {
                        assert_eq!(outcome.stop, None);
                        self.done_bytes += outcome.bytes;
                        self.workers[index] = Worker::IdleUntil(time + STRIPE_GAP);
                    }
                }
                Worker::IdleUntil(_) => {}
            }
        }
        self.group.advance(*START + time);
        self.group.finish_transfers();
    }

    fn start_stripe(&mut self, ports: &Ports, write: bool) -> Worker {
        let (address, mut local) = (self.start + self.started_bytes, Pieces::default());
        // SAFETY: the timed queues touch no memory.
        unsafe {
            match write {
                true => local.sources.push(Piece::from_raw(address, STRIPE_BYTES)),
                false => local.sinks.push(Piece::from_raw(address, STRIPE_BYTES)),
            }
        }
        let first = self.remote.mr.address + self.started_bytes;
        let pages = (0..STRIPE_BYTES / PIECE_BYTES).rev();
        let remote = pages.map(|page| Range { address: first + page * PIECE_BYTES, length: PIECE_BYTES });
        let mr = Arc::new(self.remote.mr.clone());
        let find_region = |address| containing(&self.local.regions, address).cloned();
        let plan = Plan::new(ports, &local, remote, find_region, |_| Some(mr.clone())).unwrap();
        let (reply, ended) = oneshot::channel();
        // SAFETY: as above.
        unsafe { self.group.add_transfer(TransferProgress::new(plan, AccessGrant::Keys(0), reply)) };
        self.started_bytes += STRIPE_BYTES;
        Worker::Running(ended)
    }
}

fn nearest(region: &MemoryRegion) -> PortSet {
    PortSet::nearest(&region.mr.distances, PortSet::default())
}

/// Each GPU of one host writes to, or reads from, the GPU `shift` places further in the other.
fn between_gpus(shift: u8, write: bool, queue_pairs: Option<u8>) -> f64 {
    let hosts = Hosts::new(queue_pairs);
    let flow = |gpu| {
        let (local, remote) = (hosts.cache(gpu), hosts.cache((gpu + shift) % 8));
        let slots = hosts.slots(&[Demand { ours: nearest(&local), theirs: nearest(&remote) }]);
        let local = Parts { regions: [(local.mr.address, local)].into(), ..Parts::default() };
        hosts.flow(slots, Arc::new(local), remote, 0)
    };
    let share = hosts.run((0..8).map(flow).collect(), write);
    assert_eq!(hosts.fabric.lock().far_requests, 0);
    share
}

/// The node posts: it reads for a put, and writes for a get. The calls begin when the node has run for `uptime`.
fn ranks_and_a_node(write: bool, has_secondaries: bool, uptime: Duration) -> f64 {
    let hosts = Hosts::new(None);
    let (pool, mut random) = (Arc::new(hosts.pool()), fastrand::Rng::with_seed(1));
    hosts.fabric.lock().time = uptime;
    let flow = |gpu| {
        let cache = hosts.cache(gpu);
        let demands = if has_secondaries { hosts.ends.for_pool(nearest(&cache)) } else { Vec::new() };
        let flipped = |Slot { ports, index }| Slot { ports: (ports.1, ports.0), index };
        let offset = u64::from(gpu) * BYTES_PER_RANK + random.u64(..256) * PIECE_BYTES;
        hosts.flow(hosts.slots(&demands).into_iter().map(flipped).collect(), pool.clone(), cache, offset)
    };
    let share = hosts.run((0..8).map(flow).collect(), write);
    assert_eq!(hosts.fabric.lock().far_requests, 0);
    share
}

fn reported(case: &str, share: f64) -> f64 {
    println!(
        "modelled: {case}: {:.0} GB/s, {:.0}% of the line rate",
        8.0 * share * LINE_RATE / 1e9,
        100.0 * share
    );
    share
}

#[test]
fn any_gpus_fill_their_ports() {
    for (shift, write) in [(0, true), (1, false), (4, true)] {
        let case = format!("GPU i {} GPU i + {shift}", if write { "writes to" } else { "reads from" });
        assert!(reported(&case, between_gpus(shift, write, None)) >= 0.9);
    }
    assert!(reported("the same with one queue pair", between_gpus(4, true, Some(1))) < 0.8);
}

#[test]
fn eight_ranks_fill_a_nodes_ports() {
    let uptime = Duration::from_secs(3600);
    assert!(reported("8 ranks put", ranks_and_a_node(false, true, uptime)) >= 0.9);
    assert!(reported("8 ranks get", ranks_and_a_node(true, true, uptime)) >= 0.9);
    assert!(reported("the same on primary rails alone", ranks_and_a_node(true, false, uptime)) < 0.8);
}

#[test]
fn a_cold_pool_takes_the_line_rate_once_the_node_has_run_for_26_ms_a_gibibyte() {
    let uptime = Duration::from_millis(26).mul_f64(POOL_BYTES as f64 / (1024 * MIB) as f64);
    assert!(
        reported(&format!("the first puts, after {uptime:?}"), ranks_and_a_node(false, true, uptime)) >= 0.9
    );
    let at_once = reported("the same as the node starts", ranks_and_a_node(false, true, Duration::ZERO));
    assert!((0.7..=1.0).contains(&(8.0 * at_once * LINE_RATE / REGISTER_RATE)));
}
