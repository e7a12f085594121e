//! Devices that move no byte, but take simulated time. Each queue pair, port and link between sockets has a rate, which
//! the queues that use it share with max-min fairness.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvferry_memory::interleaved_node;
use kvferry_wire::Range;
use parking_lot::Mutex;

use crate::nic::{Completion, Path, Queue, Request};

pub const STEP: Duration = Duration::from_micros(4);
/// In bytes a second: 400 Gb/s.
pub const LINE_RATE: f64 = 50e9;
/// What UCX takes one queue pair to read on such a port, in `src/uct/ib/base/ib_iface.c`. Here it bounds writes too.
const QUEUE_RATE: f64 = 38e9;
/// Three UPI 2.0 links of 24 lanes at 16 GT/s, as between two Sapphire Rapids Xeons, with nothing taken off for headers.
const SOCKET_LINK_RATE: f64 = 3.0 * 48e9;
/// An assumption, for GPUDirect that crosses the CPU. NVIDIA's guide says only that it may be very slow.
const FAR_GPU_RATE: f64 = LINE_RATE / 2.0;
/// From a post to its first byte, and from the last byte to the completion.
const ONE_WAY: Duration = Duration::from_micros(4);
/// Mooncake's pull request 855 reports 3.6 s to allocate and touch 500 GB, and 11.7 s to register that with all of a
/// host's NICs at once.
pub const COMMIT_RATE: f64 = 500e9 / 3.557;
pub const REGISTER_RATE: f64 = 500e9 / 11.662;

#[derive(Clone, Copy)]
pub enum Home {
    Gpu(u8),
    /// An interleaved pool.
    Pool,
}

/// Something with a rate. `true` is the host that posts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Port(bool, u8),
    SocketLink(bool),
    FarGpu(bool, u8),
}

impl Resource {
    fn rate(self) -> f64 {
        match self {
            Self::Port(..) => LINE_RATE,
            Self::SocketLink(_) => SOCKET_LINK_RATE,
            Self::FarGpu(..) => FAR_GPU_RATE,
        }
    }
}

struct Chain {
    starts: Duration,
    bytes_left: f64,
    uses: Vec<Resource>,
}

#[derive(Default)]
struct QueueState {
    chains: VecDeque<Chain>,
    /// The times of the completions.
    completions: VecDeque<Duration>,
}

#[derive(Default)]
pub struct Fabric {
    pub time: Duration,
    pub homes: Vec<(Range, Home)>,
    /// Requests that have used a port other than their GPU's own.
    pub far_requests: u64,
    queues: Vec<QueueState>,
}

impl Fabric {
    pub fn step(&mut self) {
        let (time, rates) = (self.time, self.fair_rates());
        self.time += STEP;
        for (number, rate) in rates {
            let (queue, mut seconds) = (&mut self.queues[number], STEP.as_secs_f64());
            while let Some(chain) = queue.chains.front_mut().filter(|it| it.starts <= time && seconds > 0.0) {
                let needed = chain.bytes_left / rate;
                chain.bytes_left -= rate * seconds;
                seconds -= needed;
                if seconds >= 0.0 {
                    queue.chains.pop_front();
                    queue.completions.push_back(self.time + ONE_WAY);
                }
            }
        }
    }

    /// Returns the rate of each queue that has bytes to move. All rates rise together, and each stops rising when
    /// something that it uses is full.
    fn fair_rates(&self) -> Vec<(usize, f64)> {
        let heads =
            self.queues.iter().enumerate().filter_map(|(number, it)| Some((number, it.chains.front()?)));
        let mut rising = Vec::from_iter(heads.filter(|(_, chain)| chain.starts <= self.time));
        let (mut rates, mut taken) = (Vec::new(), BTreeMap::<Resource, f64>::new());
        while !rising.is_empty() {
            let mut users = BTreeMap::<Resource, f64>::new();
            rising.iter().flat_map(|it| &it.1.uses).for_each(|it| *users.entry(*it).or_default() += 1.0);
            let share =
                |(it, users): (Resource, f64)| (it, (it.rate() - taken.get(&it).unwrap_or(&0.0)) / users);
            let shares = BTreeMap::from_iter(users.into_iter().map(share));
            let level = shares.values().copied().fold(QUEUE_RATE, f64::min);
            let is_stopped =
                |chain: &Chain| level == QUEUE_RATE || chain.uses.iter().any(|it| shares[it] == level);
            for (number, chain) in rising.extract_if(.., |it| is_stopped(it.1)) {
                chain.uses.iter().for_each(|it| *taken.entry(*it).or_default() += level);
                rates.push((number, level));
            }
        }
        rates
    }

    /// Returns what the bytes at one end pass on their way to a port, besides the port.
    fn detours(&mut self, is_poster: bool, port: u8, address: u64) -> Vec<Resource> {
        let home = self
            .homes
            .iter()
            .find(|(range, _)| (range.address..range.address + range.length).contains(&address));
        let (socket, far_gpu) = match home {
            Some((_, Home::Gpu(gpu))) => {
                (gpu / 4, (*gpu != port).then_some(Resource::FarGpu(is_poster, *gpu)))
            }
            Some((pool, Home::Pool)) => (interleaved_node(address - pool.address, 2) as u8, None),
            None => return Vec::new(),
        };
        self.far_requests += u64::from(far_gpu.is_some());
        far_gpu.into_iter().chain((socket != port / 4).then_some(Resource::SocketLink(is_poster))).collect()
    }
}

pub struct TimedQueue {
    fabric: Arc<Mutex<Fabric>>,
    number: usize,
    ports: (u8, u8),
}

impl TimedQueue {
    pub fn new(fabric: &Arc<Mutex<Fabric>>, ports: (u8, u8)) -> Self {
        let queues = &mut fabric.lock().queues;
        queues.push(QueueState::default());
        Self { fabric: fabric.clone(), number: queues.len() - 1, ports }
    }

    fn push(&self, requests: &[Request]) {
        let mut fabric = self.fabric.lock();
        let mut uses = vec![Resource::Port(true, self.ports.0), Resource::Port(false, self.ports.1)];
        for request in requests {
            let middle = u64::from(request.length / 2);
            let here = fabric.detours(true, self.ports.0, request.local + middle);
            for resource in
                here.into_iter().chain(fabric.detours(false, self.ports.1, request.remote + middle))
            {
                if !uses.contains(&resource) {
                    uses.push(resource);
                }
            }
        }
        let bytes_left = requests.iter().map(|request| f64::from(request.length)).sum();
        let chain = Chain { starts: fabric.time + ONE_WAY, bytes_left, uses };
        fabric.queues[self.number].chains.push_back(chain);
    }
}

impl Queue for TimedQueue {
    fn number(&self) -> u32 {
        self.number as u32
    }

    fn connect(&mut self, _: &Path<'_>) -> io::Result<()> {
        Ok(())
    }

    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        self.push(requests);
        Ok(())
    }

    fn send(&mut self, _: u32) -> io::Result<()> {
        self.push(&[]);
        Ok(())
    }

    fn poll(&mut self, each: &mut dyn FnMut(Completion)) {
        let Fabric { time, queues, .. } = &mut *self.fabric.lock();
        while queues[self.number].completions.pop_front_if(|at| at <= time).is_some() {
            each(Completion::Done);
        }
    }

    fn arm(&mut self) {}

    fn close(&mut self) {}
}
