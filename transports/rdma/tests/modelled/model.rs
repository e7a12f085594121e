//! Devices that exist in this process only, and complete each request at once.
//!
//! Unlike real ones, their cables can be made to hold packets and deliver them late.
#![allow(unsafe_code, dead_code)]

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Barrier};
use std::thread::{self, ThreadId};
use std::time::Duration;

use kvferry_memory::RemoteAccess;
use kvferry_rdma::nic::*;
use kvferry_wire::{GidKind, RailEnd, Range};
use parking_lot::Mutex;

const NO_ANSWER: Completion = Completion::Failed(Fault { cause: "no answer", memory: None, codes: None });

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Cable {
    #[default]
    Whole,
    /// Senders give up, but their writes are kept for [`Switch::deliver_late`].
    Cut,
    /// Nothing completes, well or badly.
    Stuck,
    /// Work waits in its queue until the cable is whole again, as in a lossless fabric.
    Paused,
}

/// A host and one of its cables.
pub type Device = (u8, u8);

#[derive(Default)]
pub struct Switch(pub Mutex<State>);

#[derive(Default)]
pub struct State {
    pub cables: HashMap<u8, Cable>,
    /// Payload by cable.
    pub moved: HashMap<u8, u64>,
    /// Requests that have been carried out.
    pub executed: u64,
    /// Requests that came with a key to nothing.
    pub stale_keys: u64,
    /// Notices that have been polled. The first on a rail shows that both ends have opened it.
    pub heard: usize,
    /// Calls on a queue from a thread other than the first that used it.
    pub foreign_calls: u64,
    /// How many posts of payload the devices will refuse next.
    pub refusals: u32,
    /// The threads that have posted payload, by device.
    pub posters: HashMap<Device, HashSet<ThreadId>>,
    /// How long a device takes to close a queue.
    pub close_times: HashMap<Device, Duration>,
    /// A host's devices wait for each other here when they register more than a page.
    pub register_barrier: HashMap<u8, Arc<Barrier>>,
    /// Devices whose port is down.
    pub down: HashSet<Device>,
    /// For benchmarks: requests are linked as for a provider, and complete without a look at them.
    pub is_instant: bool,
    /// Writes on their way, each with its queue and its bytes.
    pub held: Vec<(u32, Request, Vec<u8>)>,
    /// Whether ports on different cables reach each other, as through a spine.
    pub is_routed: bool,
    /// Payload by the two devices of its queue pair, the posting one first, and by that queue.
    pub paths: BTreeMap<(Device, Device), BTreeMap<u32, u64>>,
    /// The requests with payload, each with the device that posted it.
    pub posted: Vec<(Device, Request)>,
    /// The MTU and the traffic class of each queue that is connected.
    pub connections: HashMap<u32, (u16, u8)>,
    /// For a device, the errors that its next connections end with.
    pub connect_errors: HashMap<Device, Vec<io::ErrorKind>>,
    /// How long a device takes for its next connection.
    pub connect_times: HashMap<Device, Duration>,
    /// Memory that a device registers and then cannot reach, as with ACS.
    pub unreachable: Vec<(Device, Range)>,
    pub memory_faults: u32,
    /// How many registrations of more than a page a device will refuse next.
    pub register_refusals: HashMap<Device, u32>,
    /// Devices that cannot be opened.
    pub absent: HashSet<Device>,
    /// Registrations by DMA-BUF.
    pub dma_bufs: u32,
    /// The length of every port's subnet prefix, if a cable is not one subnet.
    pub prefix_bits: Option<u8>,
    resets: HashMap<Device, u32>,
    regions: HashMap<u32, (Range, RemoteAccess)>,
    /// The device that gave each key.
    owners: HashMap<u32, Device>,
    queues: HashMap<u32, End>,
    numbers: u32,
}

struct End {
    peer: u32,
    completions: VecDeque<Completion>,
    channel: Arc<Wire>,
    token: u64,
    is_armed: bool,
    /// As on a ConnectX, it cannot be armed until its last event has been read.
    has_unread_event: bool,
    /// The local addresses of requests that have not completed.
    unfinished: Vec<u64>,
}

impl Switch {
    /// A host's devices, one on each cable.
    pub fn host(self: &Arc<Self>, host: u8, cables: u8) -> Vec<Arc<dyn Nic>> {
        (0..cables).map(|cable| Arc::new(self.card(host, cable)) as _).collect()
    }

    /// A slow device with no place in the host.
    pub fn card(self: &Arc<Self>, host: u8, cable: u8) -> Card {
        let (switch, name) = (self.clone(), format!("model{cable}"));
        Card { switch, name, cable, host, resets: 0, location: None, megabits: 1000, mtu: 1024 }
    }

    /// Voids a device's keys and queues.
    pub fn reset(&self, device: Device) {
        let mut state = self.0.lock();
        *state.resets.entry(device).or_default() += 1;
        state.owners.retain(|_, owner| *owner != device);
    }

    /// The bytes of `range` that each of a host's devices has registered, by cable.
    pub fn registered(&self, host: u8, range: Option<Range>) -> BTreeMap<u8, u64> {
        let (state, mut bytes) = (self.0.lock(), BTreeMap::new());
        for (key, (_, cable)) in state.owners.iter().filter(|(_, owner)| owner.0 == host) {
            let region = state.regions[key].0;
            if range.is_none_or(|range| within(&range, region.address, 1)) {
                *bytes.entry(*cable).or_default() += region.length;
            }
        }
        bytes
    }

    pub fn largest_region(&self, host: u8) -> Range {
        let state = self.0.lock();
        let keys = state.owners.iter().filter(|(_, owner)| owner.0 == host);
        keys.map(|(key, _)| state.regions[key].0).max_by_key(|range| range.length).unwrap()
    }

    /// The two cables of each of a host's connected queues.
    pub fn cables_joined(&self, host: u8) -> Vec<(u8, u8)> {
        let state = self.0.lock();
        let ours = state.queues.values().filter(|end| end.channel.card.host == host);
        let cables =
            |end: &End| Some((end.channel.card.cable, state.queues.get(&end.peer)?.channel.card.cable));
        Vec::from_iter(std::collections::BTreeSet::from_iter(ours.filter_map(cables)))
    }

    pub fn set(&self, cable: u8, state: Cable) {
        self.0.lock().cables.insert(cable, state);
    }

    pub fn queues(&self) -> usize {
        self.0.lock().queues.len()
    }

    pub fn queues_on(&self, device: Device) -> usize {
        self.0.lock().queues.values().filter(|end| end.channel.card.device() == device).count()
    }

    pub fn queue_numbers(&self) -> std::collections::BTreeSet<u32> {
        self.0.lock().queues.keys().copied().collect()
    }

    /// Whether an open queue has an unfinished request on this memory.
    pub fn may_touch(&self, range: &Range) -> bool {
        self.0
            .lock()
            .queues
            .values()
            .flat_map(|end| &end.unfinished)
            .any(|address| within(range, *address, 1))
    }

    /// Returns how many writes had been held.
    pub fn deliver_late(&self) -> usize {
        let mut state = self.0.lock();
        let held = std::mem::take(&mut state.held);
        for (queue, request, bytes) in &held {
            if state.queues.contains_key(queue) {
                state.execute(&Request { local: bytes.as_ptr().expose_provenance() as u64, ..*request });
            }
        }
        held.len()
    }
}

impl State {
    fn is_alive(&self, queue: u32) -> bool {
        self.queues.get(&queue).is_some_and(|end| !end.channel.card.is_void(self))
    }

    /// Returns the end that has no key to a request's memory, or cannot reach it.
    fn refusing_side(&mut self, request: &Request, (here, there): (Device, Device)) -> Option<Side> {
        let ends = [
            (Side::Local, here, request.local, request.local_key),
            (Side::Remote, there, request.remote, request.remote_key),
        ];
        ends.into_iter().find_map(|(side, device, address, key)| {
            let is_stale = self.owners.get(&key) != Some(&device);
            let is_blocked =
                self.unreachable.iter().any(|(it, range)| *it == device && within(range, address, 1));
            self.stale_keys += u64::from(is_stale);
            self.memory_faults += u32::from(is_blocked);
            (is_stale || is_blocked).then_some(side)
        })
    }

    fn execute(&mut self, request: &Request) -> bool {
        let needed = if request.write { RemoteAccess::ReadWrite } else { RemoteAccess::Read };
        let is_open = |(range, access): &(Range, RemoteAccess)| {
            *access >= needed && within(range, request.remote, request.length)
        };
        if !self.regions.get(&request.remote_key).is_some_and(is_open) {
            self.stale_keys += 1;
            return false;
        }
        self.executed += 1;
        let (from, to) =
            if request.write { (request.local, request.remote) } else { (request.remote, request.local) };
        // SAFETY: both sides are registered, or are a held copy.
        unsafe { std::ptr::copy(from as *const u8, to as *mut u8, request.length as usize) };
        true
    }

    fn complete(&mut self, queue: u32, completion: Completion) {
        let end = self.queues.get_mut(&queue).expect("it is open");
        end.completions.push_back(completion);
        if std::mem::take(&mut end.is_armed) {
            end.has_unread_event = true;
            (&end.channel.sender)
                .write_all(&[end.token.to_ne_bytes(), u64::from(queue).to_ne_bytes()].concat())
                .unwrap();
        }
    }
}

fn within(range: &Range, address: u64, length: u32) -> bool {
    range.address <= address && address + u64::from(length) <= range.address + range.length
}

#[derive(Clone)]
pub struct Card {
    switch: Arc<Switch>,
    name: String,
    cable: u8,
    host: u8,
    resets: u32,
    pub location: Option<PathBuf>,
    pub megabits: u32,
    pub mtu: u16,
}

impl Card {
    fn device(&self) -> Device {
        (self.host, self.cable)
    }

    fn is_void(&self, state: &State) -> bool {
        self.resets != state.resets.get(&self.device()).copied().unwrap_or(0)
    }
}

impl Nic for Card {
    fn name(&self) -> &str {
        &self.name
    }

    fn location(&self) -> Option<PathBuf> {
        self.location.clone()
    }

    fn port_count(&self) -> u8 {
        1
    }

    fn largest_region(&self) -> u64 {
        1 << 30
    }

    fn largest_message(&self) -> u64 {
        100_000
    }

    fn survey(&self, _: u8) -> Vec<RailEnd> {
        if self.switch.0.lock().down.contains(&self.device()) {
            return Vec::new();
        }
        vec![RailEnd {
            port: 0,
            name: String::new(),
            kind: GidKind::RoceV2,
            gid: Ipv4Addr::new(10, 0, self.cable, self.host).to_ipv6_mapped(),
            gid_index: 3,
            prefix_bits: self.switch.0.lock().prefix_bits.unwrap_or(120),
            lid: 0,
            mtu: self.mtu,
            reads: 16,
            megabits: self.megabits,
            ruled_out: false,
            numa_node: 0,
            queue_pairs: 1,
        }]
    }

    fn register(&self, request: &Registering<'_>) -> io::Result<Keys> {
        let barrier = self.switch.0.lock().register_barrier.get(&self.host).cloned();
        barrier.filter(|_| request.range.length > 4096).map(|barrier| barrier.wait());
        let mut state = self.switch.0.lock();
        if self.is_void(&state) {
            return Err(io::ErrorKind::NotFound.into());
        }
        if let Some(left @ 1..) =
            state.register_refusals.get_mut(&self.device()).filter(|_| request.range.length > 4096)
        {
            *left -= 1;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        state.dma_bufs += u32::from(request.dma_buf.is_some());
        state.numbers += 1;
        let key = state.numbers;
        state.owners.insert(key, self.device());
        state.regions.insert(key, (request.range, request.access));
        Ok(Keys { local: key, remote: key, registration: Box::new(Key(self.switch.clone(), key)) })
    }

    fn channel(self: Arc<Self>) -> io::Result<Arc<dyn Channel>> {
        let (sender, receiver) = UnixStream::pair()?;
        Ok(Arc::new(Wire { card: self, sender, receiver }))
    }

    fn is_gone(&self) -> bool {
        self.is_void(&self.switch.0.lock())
    }

    fn reopen(&self) -> io::Result<Arc<dyn Nic>> {
        let state = self.switch.0.lock();
        if state.absent.contains(&self.device()) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Arc::new(Self { resets: state.resets[&self.device()], ..self.clone() }))
    }
}

struct Key(Arc<Switch>, u32);

impl Drop for Key {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.regions.remove(&self.1);
        state.owners.remove(&self.1);
    }
}

struct Wire {
    card: Arc<Card>,
    sender: UnixStream,
    receiver: UnixStream,
}

impl Channel for Wire {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }

    fn next_event(&self) -> io::Result<u64> {
        let mut event = [[0; 8]; 2];
        (&self.receiver).read_exact(event.as_flattened_mut())?;
        let [token, queue] = event.map(u64::from_ne_bytes);
        if let Some(end) = self.card.switch.0.lock().queues.get_mut(&(queue as u32)) {
            end.has_unread_event = false;
        }
        Ok(token)
    }

    fn queue(self: Arc<Self>, _: u8, _: u16, token: u64) -> io::Result<Box<dyn Queue>> {
        let card = self.card.clone();
        let mut state = card.switch.0.lock();
        state.numbers += 1;
        let number = state.numbers;
        state.queues.insert(
            number,
            End {
                peer: 0,
                completions: VecDeque::new(),
                channel: self,
                token,
                is_armed: false,
                has_unread_event: false,
                unfinished: Vec::new(),
            },
        );
        let (is_broken, owner, paused, chain) = Default::default();
        Ok(Box::new(Pair { card: card.clone(), number, is_broken, owner, paused, chain }))
    }
}

struct Pair {
    card: Arc<Card>,
    number: u32,
    /// What follows a failed request never completes well.
    is_broken: bool,
    owner: Option<ThreadId>,
    paused: VecDeque<Paused>,
    chain: WrChain,
}

enum Paused {
    Chain(Vec<Request>),
    Word(u32),
}

impl Pair {
    fn is_paused(&self) -> bool {
        self.card.switch.0.lock().cables.get(&self.card.cable) == Some(&Cable::Paused)
    }

    fn resume(&mut self) {
        for work in std::mem::take(&mut self.paused) {
            match work {
                // SAFETY: whoever posted it vouches for the memory until it completes.
                Paused::Chain(requests) => unsafe { self.post(&requests) }.unwrap(),
                Paused::Word(word) => self.send(word).unwrap(),
            }
        }
    }

    fn check_thread(&mut self) {
        if *self.owner.get_or_insert(thread::current().id()) != thread::current().id() {
            self.card.switch.0.lock().foreign_calls += 1;
        }
    }

    /// Runs `arrive` with the peer's queue, if packets get there, and `vanish` if they are held.
    fn transmit(
        &mut self,
        arrive: impl FnOnce(&mut State, u32) -> Completion,
        vanish: impl FnOnce(&mut State, u32),
    ) {
        self.check_thread();
        let mut state = self.card.switch.0.lock();
        let (peer, cable) = (state.queues[&self.number].peer, state.cables.get(&self.card.cable).copied());
        let completion = match cable.unwrap_or_default() {
            _ if self.is_broken => None,
            Cable::Whole if [self.number, peer].iter().all(|queue| state.is_alive(*queue)) => {
                Some(arrive(&mut state, peer))
            }
            Cable::Whole => Some(NO_ANSWER),
            cable => {
                vanish(&mut state, peer);
                (cable == Cable::Cut).then_some(NO_ANSWER)
            }
        };
        self.is_broken = completion != Some(Completion::Done);
        completion.into_iter().for_each(|completion| state.complete(self.number, completion));
    }
}

impl Queue for Pair {
    fn number(&self) -> u32 {
        self.number
    }

    fn connect(&mut self, path: &Path<'_>) -> io::Result<()> {
        let connect_time = self.card.switch.0.lock().connect_times.remove(&self.card.device());
        thread::sleep(connect_time.unwrap_or_default());
        let mut state = self.card.switch.0.lock();
        if let Some(error) = state.connect_errors.get_mut(&self.card.device()).and_then(Vec::pop) {
            return Err(error.into());
        }
        state.connections.insert(self.number, (path.ours.mtu.min(path.theirs.mtu), path.traffic_class));
        let is_cabled = state.is_routed || path.ours.gid.octets()[14] == path.theirs.gid.octets()[14];
        state.queues.get_mut(&self.number).expect("it is open").peer =
            if is_cabled { path.their_number } else { 0 };
        Ok(())
    }

    unsafe fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        if self.is_paused() || !self.paused.is_empty() {
            self.paused.push_back(Paused::Chain(requests.to_vec()));
            return Ok(());
        }
        std::hint::black_box(self.chain.link(requests));
        let (cable, mut state) = (self.card.cable, self.card.switch.0.lock());
        if state.refusals > 0 && requests[0].length > 4096 {
            state.refusals -= 1;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        drop(state);
        let (here, number) = (self.card.device(), self.number);
        let arrive = |state: &mut State, peer| {
            let devices = (here, state.queues[&peer].channel.card.device());
            for request in requests.iter().take(if state.is_instant { 0 } else { usize::MAX }) {
                assert!(request.length <= 100_000);
                let refusing = state.refusing_side(request, devices).or_else(|| {
                    assert!(within(&state.regions[&request.local_key].0, request.local, request.length));
                    (!state.execute(request)).then_some(Side::Remote)
                });
                if refusing.is_some() {
                    return Completion::Failed(Fault {
                        cause: "protection error",
                        memory: refusing,
                        codes: Some((4, 0x51)),
                    });
                }
                if request.length > 4096 {
                    *state.paths.entry(devices).or_default().entry(number).or_default() +=
                        u64::from(request.length);
                    state.posted.push((here, *request));
                    state.posters.entry(here).or_default().insert(thread::current().id());
                }
                *state.moved.entry(cable).or_default() += u64::from(request.length);
            }
            Completion::Done
        };
        let hold = |state: &mut State, peer| {
            for request in requests.iter().filter(|request| request.write) {
                // SAFETY: the caller vouches for it.
                let bytes = unsafe {
                    std::slice::from_raw_parts(request.local as *const u8, request.length as usize)
                };
                state.held.push((peer, *request, bytes.to_vec()));
            }
        };
        self.transmit(arrive, hold);
        if self.is_broken {
            let mut state = self.card.switch.0.lock();
            let end = state.queues.get_mut(&self.number).expect("it is open");
            end.unfinished.extend(requests.iter().map(|request| request.local));
        }
        Ok(())
    }

    fn send(&mut self, word: u32) -> io::Result<()> {
        if self.is_paused() || !self.paused.is_empty() {
            self.paused.push_back(Paused::Word(word));
            return Ok(());
        }
        let arrive = |state: &mut State, peer| {
            state.complete(peer, Completion::Word(word));
            Completion::Done
        };
        self.transmit(arrive, |_, _| {});
        Ok(())
    }

    fn poll(&mut self, each: &mut dyn FnMut(Completion)) {
        self.check_thread();
        if !self.paused.is_empty() && !self.is_paused() {
            self.resume();
        }
        let State { queues, heard, .. } = &mut *self.card.switch.0.lock();
        let completions = &mut queues.get_mut(&self.number).expect("it is open").completions;
        *heard += completions.iter().filter(|completion| matches!(completion, Completion::Word(_))).count();
        completions.drain(..).for_each(each);
    }

    fn arm(&mut self) {
        self.check_thread();
        let mut state = self.card.switch.0.lock();
        let end = state.queues.get_mut(&self.number).expect("it is open");
        end.is_armed = !end.has_unread_event;
    }

    fn close(&mut self) {
        self.check_thread();
        let close_time = self.card.switch.0.lock().close_times.get(&self.card.device()).copied();
        thread::sleep(close_time.unwrap_or_default());
        self.card.switch.0.lock().queues.remove(&self.number);
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.card.switch.0.lock().queues.remove(&self.number);
    }
}
