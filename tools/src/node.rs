//! `kvferry node`.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use kvferry_admin::serve_metrics;
use kvferry_auto::{Choice, Host};
use kvferry_config::Sources;
use kvferry_config::settings::{CONNECT_TIMEOUT, DRAIN_TIMEOUT};
use kvferry_memory::ByteSize;
use kvferry_node::{DiskConfig, Node, NodeConfig, Storage};
use kvferry_rpc::{Address, MasterAddress, PortRange};
use kvferry_shard::{ShardConfig, Stop, Termination, exit_on_panic, raise_descriptor_limit};

/// One core moves about 20 Gb/s over TCP.
const MOST_SHARDS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The master, as host, host:port or etcd://host:port
    #[arg(long, value_parser = kvferry_etcd::master_address)]
    master: MasterAddress,
    /// How much memory to lend, such as 64GiB; it is committed as it fills
    #[arg(long)]
    lend: ByteSize,
    /// A directory for the values that are evicted from memory; they outlast a restart
    #[arg(long)]
    disk: Option<PathBuf>,
    /// The most that it may hold [default: half of what is free there]
    #[arg(long, requires = "disk")]
    disk_size: Option<ByteSize>,
    /// A file on tmpfs or hugetlbfs for the memory; the next node with it takes over the values, even after a crash
    #[arg(long)]
    pool_file: Option<PathBuf>,
    /// Where clients find this node [default: this host's address on its route to the master]
    #[arg(long)]
    host: Option<String>,
    /// The port at which they find it [default: the one that it listens on]
    #[arg(long)]
    port: Option<u16>,
    /// Where to listen if that is somewhere else, as host, host:port or :port
    #[arg(long, value_parser = |text: &str| Address::parse(text, 0))]
    bind: Option<Address>,
    /// Where to look for a free port, such as 15000-15099 [default: anywhere]
    #[arg(long)]
    ports: Option<PortRange>,
    /// A port for /metrics and /health, on the same interfaces; 0 picks a free one [default: none]
    #[arg(long)]
    admin_port: Option<u16>,
    /// How long to move values to other nodes after SIGTERM; 0s leaves at once
    #[arg(long, default_value = DRAIN_TIMEOUT.default, value_parser = humantime::parse_duration)]
    drain_timeout: Duration,
    /// How long to wait for the master at the start
    #[arg(long, default_value = CONNECT_TIMEOUT.default, value_parser = humantime::parse_duration)]
    connect_timeout: Duration,
    /// Threads that move bytes [default: one for each core, up to 8]
    #[arg(long)]
    shards: Option<NonZero<usize>>,
    /// Let the threads move between cores
    #[arg(long)]
    no_pin: bool,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    sources: Sources,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut shards = ShardConfig::from_env(MOST_SHARDS)?;
    shards.count = arguments.shards.unwrap_or(shards.count);
    shards.pinned = !arguments.no_pin;
    let config = NodeConfig {
        master: arguments.master,
        address: Address::parse(&arguments.host.unwrap_or_default(), arguments.port.unwrap_or(0))?,
        capacity_bytes: arguments.lend.0,
        connect_timeout: arguments.connect_timeout,
    };
    let mut termination = Termination::catch()?;
    raise_descriptor_limit();
    let mut network = Host::start(&shards)?.network(&arguments.choice)?;
    exit_on_panic();
    network.is_dedicated = true;
    network.listening.bind = arguments.bind.or(network.listening.bind.take());
    network.listening.ports = arguments.ports.or(network.listening.ports);
    let disk =
        arguments.disk.map(|folder| DiskConfig { folder, bytes: arguments.disk_size.map(|size| size.0) });
    let mut storage = disk.map_or(Storage::Memory, Storage::WithDisk);
    if let Some(path) = arguments.pool_file {
        storage = Storage::InFile(path, storage.into());
    }
    let node = Node::start_on(&network, config, storage)?;
    let serve = |port| serve_metrics((node.bound().ip(), port).into(), network.meters.clone());
    let pages = arguments.admin_port.map(serve).transpose()?;
    pages.iter().for_each(|pages| tracing::info!("pages at {}", pages.url()));
    if termination.wait() == Stop::Politely {
        node.drain_unless(arguments.drain_timeout, || termination.is_pending());
    }
    Ok(())
}
