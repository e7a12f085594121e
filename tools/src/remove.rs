//! `kvferry remove`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::bail;
use clap::builder::NonEmptyStringValueParser;
use kvferry_wire::printable_key;
use serde_json::json;

use crate::connect::{Target, print};

/// A removal waits for every node that may have a value, and for a silent one until that is expelled.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub(crate) struct Arguments {
    /// The keys to remove
    #[arg(group = "what")]
    keys: Vec<OsString>,
    /// Remove the keys in which this regular expression occurs; `kvferry keys --match` shows them
    #[arg(long = "match", value_name = "REGEX", group = "what", value_parser = NonEmptyStringValueParser::new())]
    pattern: Option<String>,
    /// Remove all of the tenant's keys
    #[arg(long, group = "what")]
    all: bool,
    /// Also remove keys that a reader has leased
    #[arg(long)]
    force: bool,
    /// Whose keys to remove [default: the token's tenant, or the one called default]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Arguments { keys, pattern, all, force, tenant, target }: Arguments) -> anyhow::Result<()> {
    let client = target.connect(&tenant.unwrap_or_default())?;
    let (mut missing, mut failures) = (Vec::new(), Vec::new());
    let removed = if all {
        client.remove_all(force).timeout(TIMEOUT).wait()?
    } else if let Some(pattern) = pattern {
        client.remove_matching(pattern, force).timeout(TIMEOUT).wait()?
    } else {
        let outcomes =
            client.remove(keys.iter().map(|key| key.as_bytes()).collect(), force).timeout(TIMEOUT).wait()?;
        for (key, outcome) in keys.iter().map(|key| printable_key(key.as_bytes())).zip(outcomes) {
            match outcome {
                Ok(true) => {}
                Ok(false) => missing.push(key),
                Err(error) => failures.push(format!("{key}: {error}")),
            }
        }
        (keys.len() - missing.len() - failures.len()) as u64
    };
    print(|out| {
        if target.json {
            return Ok(writeln!(
                out,
                "{}",
                json!({"removed": removed, "missing": missing, "failed": failures})
            )?);
        }
        missing.iter().try_for_each(|key| writeln!(out, "{key} is not in the store"))?;
        let leased = if force || !keys.is_empty() { "" } else { "; leased keys stay without --force" };
        Ok(writeln!(out, "removed {removed} {}{leased}", if removed == 1 { "key" } else { "keys" })?)
    })?;
    if !failures.is_empty() {
        bail!("{}", failures.join("\nkvferry: "));
    }
    Ok(())
}
