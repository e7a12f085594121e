//! The `kvferry-master` command.

use std::ffi::OsString;
use std::num::NonZero;
use std::time::Duration;

use clap::Parser;
use humantime::parse_duration;
use kvferry_link::Address;
use kvferry_shard::{ShardConfig, Termination, log};
use kvferry_wire::{MASTER_PORT, Result};

use crate::{Master, Policy};

/// One shard is enough until many clients are busy, and the host has other work.
const CORES_PER_SHARD: usize = 8;
const MOST_SHARDS: usize = 4;

/// Runs the master of a kvferry store, until SIGTERM or Ctrl-C.
#[derive(Parser)]
#[command(
    name = "kvferry-master",
    version,
    after_help = "Example:\n  kvferry-master --port 50051 --lease 5s"
)]
struct Arguments {
    /// The IP address to listen on [default: all]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = MASTER_PORT)]
    port: u16,
    /// How long a lookup with a lease keeps a key from eviction [default: 10s]
    #[arg(long, value_parser = parse_duration)]
    lease: Option<Duration>,
    /// How long a soft pin lasts [default: 30m]
    #[arg(long, value_parser = parse_duration)]
    soft_pin: Option<Duration>,
    /// How long a node may be silent before its values are given up [default: 10s]
    #[arg(long, value_parser = parse_duration)]
    node_ttl: Option<Duration>,
    /// Threads that serve connections [default: one for every 8 cores, up to 4]
    #[arg(long)]
    shards: Option<NonZero<usize>>,
    /// Let the threads move between cores
    #[arg(long)]
    no_pin: bool,
}

/// Gives the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = Arguments::parse_from(arguments);
    log::init(tracing::Level::INFO);
    serve(arguments).inspect_err(|error| eprintln!("kvferry-master: {error}")).is_err().into()
}

fn serve(arguments: Arguments) -> Result<()> {
    let termination = Termination::catch()?;
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let mut shards = ShardConfig::from_env((cores / CORES_PER_SHARD).clamp(1, MOST_SHARDS))?;
    shards.count = arguments.shards.unwrap_or(shards.count);
    shards.pinned = !arguments.no_pin;
    let usual = Policy::default();
    let policy = Policy {
        lease: arguments.lease.unwrap_or(usual.lease),
        soft_pin: arguments.soft_pin.unwrap_or(usual.soft_pin),
        node_ttl: arguments.node_ttl.unwrap_or(usual.node_ttl),
    };
    let address = Address::parse(&arguments.host.unwrap_or_default(), arguments.port)?;
    let network = kvferry_auto::Host::start(&shards)?.without_devices()?;
    let master = Master::start(&network, address.to_bind_exactly()?, policy)?;
    tracing::info!("master listening on {}", Address::from(master.address()));
    termination.wait();
    Ok(())
}
