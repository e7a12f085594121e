//! `transfer_bench qualify`: every link between some hosts, and which of them are slow or dead.
//!
//! This process moves none of the bytes. It finds the [`hosts`], and its [`survey`] asks them for trials in
//! [`rounds`]. The [`findings`] go to the [`terminal`], to JSON or to a [`heat_map`].

mod findings;
mod heat_map;
mod hosts;
mod rounds;
mod survey;
mod terminal;
mod threshold;

use std::fs::File;
use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kvferry_rpc::{Address, MasterAddress};
use kvferry_shard::{ShardConfig, block_on, raise_descriptor_limit};
use kvferry_wire::limits::TRIAL_MS;

use self::findings::Findings;
use self::hosts::TrialClient;
use self::threshold::Threshold;

pub(crate) const AFTER_HELP: &str = "\
The exit status is 0 if all is well, 1 if a link or a host is at fault, and 2 if it could not run.

Examples:
  transfer_bench qualify host-a host-b host-c   # each runs `transfer_bench target`
  transfer_bench qualify --master cache-master --slow-below 100Gb/s --html links.html";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Hosts that run `transfer_bench target`, as host or host:port
    #[arg(value_delimiter = ',', required_unless_present = "master", conflicts_with = "master")]
    #[arg(value_parser = |text: &str| Address::parse_peer(text, crate::DEFAULT_PORT))]
    hosts: Vec<Address>,
    /// Take this master's nodes instead, as host, host:port or etcd://host:port
    #[arg(long, value_parser = kvferry_etcd::master_address)]
    master: Option<MasterAddress>,
    /// Of the nodes on one host, take only the first
    #[arg(long, conflicts_with = "hosts")]
    one_per_host: bool,
    /// The rails to measure, such as tcp,mlx5_0 [default: all]
    #[arg(long, value_delimiter = ',')]
    rails: Vec<String>,
    /// Send from each GPU through each of its nearest RDMA ports, instead of from host memory
    #[arg(long, conflicts_with = "master")]
    gpu: bool,
    /// A link is slow below this share of the median, a share of its line rate such as 80%line (the default with
    /// --gpu), or a rate such as 100Gb/s or 2.5GB/s
    #[arg(long, default_value = "50%", default_value_if("gpu", "true", "80%line"))]
    slow_below: Threshold,
    /// How long to time each link
    #[arg(long, default_value = "300ms", value_parser = trial_time)]
    duration: Duration,
    /// A link or a host that is silent for this long is dead
    #[arg(long, default_value = "3s", value_parser = trial_time)]
    timeout: Duration,
    /// The most links to time at once; no host is ever in two [default: no limit]
    #[arg(long)]
    at_once: Option<NonZero<usize>>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write a heat map to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn trial_time(text: &str) -> Result<Duration> {
    let (time, most) = (humantime::parse_duration(text)?, Duration::from_millis(TRIAL_MS));
    ensure!((Duration::from_millis(1)..=most).contains(&time), "it must be from 1ms to {most:?}");
    Ok(time)
}

/// Gives whether all is well.
pub(crate) fn run(arguments: &Arguments) -> Result<bool> {
    raise_descriptor_limit();
    let network = kvferry_auto::Host::start(&ShardConfig::from_env(1)?)?.without_devices()?;
    let client = TrialClient::new(&network, arguments.timeout, arguments.gpu)?;
    let hosts = match &arguments.master {
        Some(master) => block_on(client.nodes_of(master, arguments.one_per_host))??,
        None => client.targets(&arguments.hosts)?,
    };
    let findings = Findings::new(hosts, &arguments.rails, arguments.slow_below)?;
    // A bad path should not cost the whole survey.
    let create = |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let page = arguments.html.as_ref().map(create).transpose()?;
    let findings = block_on(survey::run(findings, &client, arguments))?;
    if let Some(mut page) = page {
        page.write_all(heat_map::page(&findings).as_bytes()).context("cannot write the heat map")?;
    }
    let text =
        if arguments.json { format!("{:#}\n", findings.to_json()) } else { terminal::report(&findings) };
    std::io::stdout().write_all(text.as_bytes()).context("cannot print the report")?;
    Ok(findings.is_well())
}
