//! `kvferry config`.

use std::io::Write;
use std::path::PathBuf;

use kvferry_config::{Config, Environment};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// JSON or `export` files, of which a later wins [default: the one that MOONCAKE_CONFIG_PATH names]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let config = Config::load(Vec::new(), &Environment::current(), &arguments.files);
    for warning in config.problems().iter().filter(|problem| !problem.is_error) {
        eprintln!("warning: {warning}");
    }
    config.check()?;
    let text = if arguments.json { format!("{:#}\n", config.to_json()) } else { config.to_table() };
    // A reader that has seen enough may close the pipe.
    let _ = std::io::stdout().write_all(text.as_bytes());
    Ok(())
}
