//! The `kvferry` command.

mod demo;
mod node;
mod status;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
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
    /// Shows a store's nodes, use, hit rate and recent faults
    #[command(after_help = "Example:\n  kvferry status --master cache-master")]
    Status(status::Arguments),
}

/// Gives the exit status. `launcher` is the command line that starts this program again.
pub fn main(arguments: impl IntoIterator<Item = OsString>, launcher: &[OsString]) -> u8 {
    let outcome = match Arguments::parse_from(arguments).command {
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
            status::run(arguments)
        }
    };
    outcome.inspect_err(|error| eprintln!("kvferry: {error:#}")).is_err().into()
}
