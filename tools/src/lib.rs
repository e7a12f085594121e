//! The `kvferry` command.
//!
//! Each subcommand is a module that only puts the other crates together.

mod config;
mod connect;
mod demo;
mod doctor;
mod keys;
mod node;
mod remove;
mod status;
mod tenants;
mod token;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use kvferry_config::{Reader, parse_command};
use kvferry_shard::log;
use tracing::Level;

/// Moves and pools the KV cache of LLM servers.
#[derive(Parser)]
#[command(name = "kvferry", version, after_help = "Example:\n  kvferry demo")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stores a KV cache in one process and loads it in another
    #[command(after_help = "Example:\n  kvferry demo --tokens 8192")]
    Demo(demo::Arguments),
    /// Lends this host's memory to a store, until SIGTERM or Ctrl-C
    #[command(after_help = "Example:\n  kvferry node --master cache-master:50051 --lend 64GiB")]
    Node(node::Arguments),
    /// Shows a store's nodes and use, how much of the prompts it serves, and recent faults
    #[command(after_help = "Example:\n  kvferry status --master cache-master")]
    Status(connect::Target),
    /// Lists a tenant's keys
    #[command(
        after_help = "Example:\n  kvferry keys --master cache-master --tenant team-a --match llama --limit 20"
    )]
    Keys(keys::Arguments),
    /// Removes keys, so that no client can read them again
    #[command(after_help = "Example:\n  kvferry remove --master cache-master --tenant team-a --match llama")]
    Remove(remove::Arguments),
    /// Lists each tenant's use of memory and its quota, or changes a quota
    #[command(
        after_help = "Examples:\n  kvferry tenants --master cache-master\n  kvferry tenants set team-a 200GiB --master cache-master"
    )]
    Tenants(tenants::Arguments),
    /// Checks files, this host and the cluster, and says how to mend what is wrong
    #[command(after_help = "Example:\n  kvferry doctor host-a.json host-b.json")]
    Doctor(doctor::Arguments),
    /// Prints each setting's value and where it came from
    #[command(after_help = "Example:\n  kvferry config mooncake.json")]
    Config(config::Arguments),
    /// Prints the cluster token, which is created if there is none, or saves another host's
    #[command(
        after_help = "Examples:\n  kvferry token\n  ssh cache-master kvferry token | kvferry token --set\n  kvferry token --tenant team-a"
    )]
    Token(token::Arguments),
    /// The doctor's check of one GPU
    #[command(hide = true)]
    ProbeGpu { number: usize },
}

/// Gives the exit status. `launcher` is the command line that starts this program again.
pub fn main(arguments: impl IntoIterator<Item = OsString>, launcher: &[OsString]) -> u8 {
    run(arguments, launcher).inspect_err(|error| eprintln!("kvferry: {error:#}")).is_err().into()
}

fn run(words: impl IntoIterator<Item = OsString>, launcher: &[OsString]) -> anyhow::Result<()> {
    let Some(Arguments { command }) = parse_command(Reader::Node, words)? else { return Ok(()) };
    match command {
        Command::Demo(arguments) => {
            log::init(Level::WARN);
            demo::run(&arguments, launcher)
        }
        Command::Node(arguments) => {
            log::init(Level::INFO);
            node::run(arguments)
        }
        Command::Status(arguments) => {
            log::init(Level::ERROR);
            status::run(&arguments)
        }
        Command::Keys(arguments) => {
            log::init(Level::ERROR);
            keys::run(arguments)
        }
        Command::Remove(arguments) => {
            log::init(Level::ERROR);
            remove::run(arguments)
        }
        Command::Tenants(arguments) => {
            log::init(Level::ERROR);
            tenants::run(arguments)
        }
        Command::Doctor(arguments) => doctor::run(&arguments, launcher),
        Command::ProbeGpu { number } => {
            doctor::gpu::probe(number);
            Ok(())
        }
        Command::Config(arguments) => config::run(&arguments),
        Command::Token(arguments) => {
            log::init(Level::WARN);
            token::run(&arguments)
        }
    }
}
