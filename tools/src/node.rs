//! `kvferry node`.

use std::num::NonZero;
use std::time::Duration;

use kvferry_auto::{Choice, Host};
use kvferry_link::Address;
use kvferry_memory::ByteSize;
use kvferry_node::{Node, NodeConfig};
use kvferry_shard::{ShardConfig, Termination};
use kvferry_wire::MASTER_PORT;

/// One core moves about 20 Gb/s over TCP.
const MOST_SHARDS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The master, as host or host:port
    #[arg(long, value_parser = |text: &str| Address::parse_peer(text, MASTER_PORT))]
    master: Address,
    /// How much memory to lend, such as 64GiB; it is committed as it fills
    #[arg(long)]
    lend: ByteSize,
    /// Where clients find this node [default: this host's address on its route to the master]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on [default: a free one]
    #[arg(long)]
    port: Option<u16>,
    /// How long to wait for the master at the start
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    connect_timeout: Duration,
    /// Threads that move bytes [default: one for each core, up to 8]
    #[arg(long)]
    shards: Option<NonZero<usize>>,
    /// Let the threads move between cores
    #[arg(long)]
    no_pin: bool,
    #[command(flatten)]
    choice: Choice,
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
    let termination = Termination::catch()?;
    let _node = Node::start(&Host::start(&shards)?.network(&arguments.choice)?, config)?;
    termination.wait();
    Ok(())
}
