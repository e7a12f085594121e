//! `kvferry doctor`.
//!
//! | Module | What it checks |
//! |---|---|
//! | `files`, `agreement` | Each file by itself, and the files against each other. Neither uses the network |
//! | `host`, `rdma`, `gpu` | This host's driver, token, memory and devices |
//! | `addresses` | Names, routes and ports |
//! | `metadata`, `pipe`, `store`, `nodes` | The servers and peers that the files name |

mod addresses;
mod agreement;
mod files;
mod finding;
pub(crate) mod gpu;
mod gpudirect;
mod host;
mod metadata;
mod nodes;
mod pipe;
mod prober;
mod rdma;
mod runner;
mod store;
mod subject;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry_auto::Host;
use kvferry_config::settings::MASTER;
use kvferry_config::{Config, Environment, Layer};
use kvferry_shard::{ShardConfig, log, raise_descriptor_limit};
use tracing::Level;

use self::finding::{Check, Finding, Findings};
use self::runner::Runner;
use self::subject::Subject;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// JSON or `export` files, one for each host or process [default: the environment]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The master, as host, host:port or etcd://host:port
    #[arg(long)]
    master: Option<String>,
    /// Judge only the files, and use no network
    #[arg(long)]
    offline: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// How long the checks may take together; each GPU gets five times as long
    #[arg(long, default_value = "4s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub(crate) fn run(arguments: &Arguments, launcher: &[OsString]) -> Result<()> {
    let environment = Environment::current();
    let flag = Layer::of_flag(&MASTER, arguments.master.as_deref().unwrap_or_default());
    let is_about_files = arguments.offline && !arguments.files.is_empty();
    let inherited = if is_about_files { Layer::default() } else { Layer::of_environment(&environment) };
    let read = |path: &PathBuf| (path.display().to_string(), Layer::of_file(path, &environment));
    let mut sources: Vec<_> = Config::files(&arguments.files, &inherited).iter().map(read).collect();
    if sources.is_empty() {
        sources.push(("the environment".into(), Layer::default()));
    }

    let mut findings = Findings::default();
    let (mut subjects, mut alone) = (Vec::new(), Vec::new());
    for (name, file) in sources {
        let subject = Subject::new(name.clone(), [flag.clone(), inherited.clone(), file.clone()]);
        findings.extend(files::examine(&subject, &file));
        // What could not be read would only give rise to false findings.
        if subject.config.check().is_ok() {
            subjects.push(subject);
            alone.push(Subject::new(name, [file]));
        }
    }
    findings.extend(agreement::examine(&alone));
    if !arguments.offline {
        findings.extend(examine_online(subjects, arguments.timeout, launcher));
    }

    let text = if arguments.json { format!("{:#}\n", findings.to_json()) } else { findings.to_text() };
    // A reader that has seen enough may close the pipe.
    let _ = std::io::stdout().write_all(text.as_bytes());
    ensure!(!findings.has_faults(), "the doctor found {}", findings.tally());
    Ok(())
}

fn examine_online(subjects: Vec<Subject>, timeout: Duration, launcher: &[OsString]) -> Vec<Finding> {
    let is_alone = subjects.len() == 1;
    let is_here = |subject: &Subject| is_alone || !subject.is_for_another_host();
    subjects.iter().find(|subject| is_here(subject)).inspect(|subject| subject.config.apply_to_process());
    // The log would repeat the findings. It still tells of RDMA rails.
    log::init(Level::ERROR);
    raise_descriptor_limit();
    let mut runner = Runner::new(timeout);
    let (driver, token) = (host::driver(), host::token());
    // No peer can be asked without it.
    if token.level == finding::Level::Fault {
        return vec![driver, token];
    }
    let host = match ShardConfig::from_env(1).and_then(|shards| Host::start(&shards)) {
        Ok(host) => Arc::new(host),
        Err(error) => {
            return vec![driver, Check::Host.fault(error, "mend that, and run this again")];
        }
    };
    let is_any_here = subjects.iter().any(is_here);
    for subject in subjects.into_iter().map(Arc::new) {
        if is_here(&subject) {
            host::examine(&mut runner, &subject);
            addresses::examine(&mut runner, &subject, &host, is_alone);
        }
        store::examine(&mut runner, &subject, &host);
        metadata::examine(&mut runner, &subject);
        pipe::examine(&mut runner, &subject, &host);
    }
    let gpus = if is_any_here { gpu::examine(launcher, timeout) } else { Vec::new() };
    [driver, token].into_iter().chain(gpus).chain(runner.finish()).collect()
}
