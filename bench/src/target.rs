//! The end that holds memory.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use kvferry_auto::Choice;
use kvferry_cuda::standalone::{GpuMemory, copied_bytes};
use kvferry_dataplane::Stack;
use kvferry_engine::Engine;
use kvferry_master::{Eviction, Master, Policy};
use kvferry_memory::{Region, RemoteAccess};
use kvferry_node::{Node, NodeConfig};
use kvferry_rpc::{Address, HOW_TO_SET};
use kvferry_shard::{raise_descriptor_limit, warn_throttled};
use kvferry_trial::TrialServer;
use parking_lot::Mutex;

use crate::admission::{Limiter, Permit, admit};
use crate::control::{Control, Prepared, Request};
use crate::gpu::HostGpus;
use crate::measure::cpu_seconds;
use crate::workload::{POOL_SPANS, committed};

/// What it prints before its address.
pub(crate) const READY: &str = "target listening on ";

/// The server for `qualify`. It is started when first asked for, on the control port's interfaces.
struct Trials {
    bind: SocketAddr,
    server: Mutex<Option<TrialServer>>,
}

impl Trials {
    fn port(&self, network: &Stack) -> Result<u16> {
        match &mut *self.server.lock() {
            Some(server) => Ok(server.port()),
            none => Ok(none.insert(TrialServer::start(network, self.bind, Some(Arc::new(HostGpus)))?).port()),
        }
    }
}

pub(crate) fn run(listen: &Address, attached: bool, choice: &Choice) -> Result<()> {
    raise_descriptor_limit();
    let network = crate::network(choice)?;
    let listener =
        TcpListener::bind(listen.to_bind_exactly()?).with_context(|| format!("cannot listen on {listen}"))?;
    let bound = listener.local_addr()?;
    network.admission.check_listener("target", bound)?;
    println!("{READY}{}", Address::from(bound));
    if attached {
        thread::spawn(|| std::process::exit(std::io::stdin().read_to_end(&mut Vec::new()).is_err().into()));
    }
    let mut limiter = Limiter::default();
    let trials = Arc::new(Trials { bind: SocketAddr::new(bound.ip(), 0), server: Mutex::default() });
    loop {
        let (network, trials, (stream, peer)) = (network.clone(), trials.clone(), listener.accept()?);
        let permit = network.admission.token().map(|_| limiter.enter(&stream)).transpose()?;
        thread::spawn(move || {
            if let Err(error) = serve(&network, &trials, stream, permit) {
                warn_throttled!("the target drops the connection from {}: {error:#}", Address::from(peer));
            }
        });
    }
}

fn serve(network: &Stack, trials: &Trials, stream: TcpStream, permit: Option<Permit>) -> Result<()> {
    // This is the address that the initiator is known to reach.
    let here = SocketAddr::new(stream.local_addr()?.ip().to_canonical(), 0);
    let mut control = Control::new(stream)?;
    if let Some((token, _permit)) = network.admission.token().zip(permit) {
        admit(&mut control, token)?;
    }
    let mut running = None;
    while let Some(request) = control.receive(None)? {
        match request {
            Request::Prepare { span_bytes, gpu } => {
                drop(running.take());
                let outcome = running.insert(prepare(network, here, span_bytes, gpu));
                control.reply(outcome.as_ref().map(|(prepared, _servers)| prepared))?;
            }
            Request::CpuSeconds => control.reply(Ok(cpu_seconds()))?,
            Request::GpuBytes => control.reply(Ok(copied_bytes()))?,
            Request::Trials => control.reply(trials.port(network).as_ref())?,
            Request::Plain(stream) => return stream.serve(control),
            Request::Hello { .. } => {
                let refusal = anyhow!("it has no cluster token, and this process has one; {HOW_TO_SET}");
                control.reply(Err::<(), _>(&refusal))?;
            }
        }
    }
    Ok(())
}

/// The GPU's memory comes last, so that it is freed on this thread and not on a shard.
type Servers = (Engine, Node, Master, Option<Arc<GpuMemory>>);

fn prepare(
    network: &Stack,
    here: SocketAddr,
    span_bytes: u64,
    gpu: Option<u32>,
) -> Result<(Prepared, Servers)> {
    let (gpu, card) = gpu.map(crate::gpu::start).transpose()?.unzip();
    let on_gpu = gpu.map(|gpu| gpu.allocate(span_bytes)).transpose()?;
    let region = match &on_gpu {
        Some(memory) => memory.region(RemoteAccess::ReadWrite)?,
        None => Region::of(Arc::new(committed(span_bytes)?), RemoteAccess::ReadWrite),
    };
    let (engine, address) = (Engine::start(network, here.into())?, region.address());
    engine.register(vec![region])?;
    // A case reads back its last writes, which only this policy is sure to keep.
    let master = Master::start(network, here, Policy { eviction: Eviction::Lru, ..Policy::default() })?;
    let node = Node::start(network, NodeConfig::new(master.address(), here.into(), POOL_SPANS * span_bytes))?;
    let (engine_port, master_port) = (engine.address().port, master.address().port());
    let prepared = Prepared {
        engine_port,
        master_port,
        address,
        driver: network.shards.driver().to_string(),
        gpu: card,
    };
    Ok((prepared, (engine, node, master, on_gpu)))
}
