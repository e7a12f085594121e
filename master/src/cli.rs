//! The `kvferry-master` command.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use humantime::parse_duration;
use kvferry_config::settings::LEADER_LEASE;
use kvferry_config::{Reader, Sources, parse_command};
use kvferry_etcd::Etcd;
use kvferry_rpc::{Address, expand_home, ip_towards};
use kvferry_shard::{ShardConfig, Termination, exit_on_panic, log, raise_descriptor_limit};
use kvferry_wire::{MASTER_PORT, Result};

use crate::events::EventOptions;
use crate::{Candidacy, Master, Persistence, Policy, StateFile, epoch_by_the_calendar};

/// One shard is enough until many clients are busy, and the host has other work.
const CORES_PER_SHARD: usize = 8;
const MOST_SHARDS: usize = 4;
const ADMIN_PORT: u16 = 9003;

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
    /// The port for the live page, /metrics and /health; 0 picks a free one [default: 9003, or none with --port 0]
    #[arg(long)]
    admin_port: Option<u16>,
    /// The IP address for that port [default: --host]
    #[arg(long)]
    admin_host: Option<String>,
    /// Have no such port
    #[arg(long, conflicts_with_all = ["admin_port", "admin_host"])]
    no_admin: bool,
    /// Also serve Mooncake's commonest gauges there
    #[arg(long)]
    mooncake_metrics: bool,
    #[command(flatten)]
    policy: Policy,
    /// Tenants' quotas in Mooncake's YAML, as a path or etcd://host:port/KEY
    #[arg(long, value_name = "FILE")]
    quota_file: Option<String>,
    /// Without --etcd: where to keep the small file that the next master needs [default: ~/.local/state/kvferry]
    #[arg(long)]
    state_dir: Option<PathBuf>,
    /// Take turns with the other masters that name this etcd, as host:port,host:port or with /CLUSTER after them
    #[arg(long, value_parser = |text: &str| Etcd::parse(text).map(Arc::new))]
    etcd: Option<Arc<Etcd>>,
    /// How long the leader may be silent before a standby takes over
    #[arg(long, requires = "etcd", default_value = LEADER_LEASE.default, value_parser = parse_duration)]
    leader_lease: Duration,
    /// Where others find this master, as host or host:port [default: --host, or its address on the route to etcd]
    #[arg(long, requires = "etcd", value_parser = |text: &str| Address::parse(text, 0))]
    announce: Option<Address>,
    /// Threads that serve connections [default: one for every 8 cores, up to 4]
    #[arg(long)]
    shards: Option<NonZero<usize>>,
    /// Let the threads move between cores
    #[arg(long)]
    no_pin: bool,
    #[command(flatten)]
    events: EventOptions,
    #[command(flatten)]
    sources: Sources,
}

/// Gives the exit status.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = parse_command(Reader::Master, arguments).and_then(|parsed| parsed.map_or(Ok(()), serve));
    outcome.inspect_err(|error| eprintln!("kvferry-master: {error}")).is_err().into()
}

fn serve(mut arguments: Arguments) -> Result<()> {
    log::init(tracing::Level::INFO);
    let mut termination = Termination::catch()?;
    raise_descriptor_limit();
    if let Some(source) = &arguments.quota_file {
        arguments.policy.quotas = crate::quota_file::read(source)?;
    }
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let mut shards = ShardConfig::from_env((cores / CORES_PER_SHARD).clamp(1, MOST_SHARDS))?;
    shards.count = arguments.shards.unwrap_or(shards.count);
    shards.pinned = !arguments.no_pin;
    let address = Address::parse(&arguments.host.unwrap_or_default(), arguments.port)?;
    let network = kvferry_auto::Host::start(&shards)?.without_devices()?;
    exit_on_panic();
    let candidacy = arguments.etcd.map(|etcd| {
        let mut announced = arguments.announce.unwrap_or_default();
        if announced.host.is_empty() {
            let is_named = !address.host.is_empty() && address.ip().is_none_or(|ip| !ip.is_unspecified());
            announced.host =
                if is_named { address.host.clone() } else { ip_towards(etcd.members()).to_string() };
        }
        Candidacy { election: etcd, address: announced, lease: arguments.leader_lease }
    });
    let persistence = match (candidacy, arguments.state_dir) {
        (Some(candidacy), _) => Persistence::Elected(candidacy),
        (None, Some(directory)) => {
            Persistence::Stored(Arc::new(StateFile::new(&expand_home(&directory)?, arguments.port)))
        }
        (None, None) => StateFile::by_default(arguments.port)?,
    };
    let bind = address.to_bind_exactly()?;
    let event_ports = arguments.events.listen()?;
    let policy = Policy { records_changes: event_ports.is_some(), ..arguments.policy };
    let mut master = Master::start_as(&network, bind, policy, persistence, epoch_by_the_calendar)?;
    master.publisher = event_ports.map(|ports| ports.publish(master.handle.clone())).transpose()?;
    let usual_port = (arguments.port != 0 && !arguments.no_admin).then_some(ADMIN_PORT);
    let pages = arguments.admin_port.or(usual_port).map(|port| {
        let host = arguments.admin_host.as_ref().unwrap_or(&address.host);
        let bind = Address::parse(host, port)?.to_bind_exactly()?;
        master.serve_pages(&network, bind, arguments.mooncake_metrics)
    });
    match &pages {
        Some(Ok(pages)) => tracing::info!("pages at {}", pages.url()),
        Some(Err(error)) if arguments.admin_port.is_some() => return Err(error.clone()),
        // Several masters may share a host.
        Some(Err(error)) => tracing::warn!("serving no pages: {error}; choose another --admin-port"),
        None => {}
    }
    tracing::info!("master listening on {}", Address::from(master.address()));
    termination.wait();
    Ok(())
}
