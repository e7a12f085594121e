//! `kvferry keys`.

use std::time::Duration;

use kvferry_wire::{KeyList, printable_key};
use serde_json::json;

use crate::connect::{Target, print};

/// For each slice of the keys.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Whose keys to list [default: the token's tenant, or the one called default]
    #[arg(long)]
    tenant: Option<String>,
    /// List only the keys in which this regular expression occurs
    #[arg(long = "match", value_name = "REGEX")]
    pattern: Option<String>,
    /// List no more than this many
    #[arg(long)]
    limit: Option<usize>,
}

pub(crate) fn run(Arguments { target, tenant, pattern, limit }: Arguments) -> anyhow::Result<()> {
    let client = target.connect(&tenant.unwrap_or_default())?;
    let list = |cursor| client.list_keys(pattern.clone().unwrap_or_default(), cursor).timeout(TIMEOUT).wait();
    let (mut slice, limit, mut count) = (list(0)?, limit.unwrap_or(usize::MAX), 0);
    print(|out| {
        write!(out, "{}", if target.json { "[" } else { "" })?;
        loop {
            let KeyList { keys, sizes, next } = slice;
            for (key, size) in keys.iter().zip(sizes).take(limit - count) {
                if target.json {
                    let text = str::from_utf8(key).map_or_else(|_| printable_key(key), Into::into);
                    write!(
                        out,
                        "{}{}",
                        if count == 0 { "" } else { ",\n" },
                        json!({"key": text, "bytes": size})
                    )?;
                } else {
                    writeln!(out, "{}", printable_key(key))?;
                }
                count += 1;
            }
            if next == 0 || count == limit {
                return Ok(write!(out, "{}", if target.json { "]\n" } else { "" })?);
            }
            slice = list(next)?;
        }
    })
}
