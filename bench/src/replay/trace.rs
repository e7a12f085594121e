//! Reading a trace.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use kvferry_wire::limits;
use serde::Deserialize;

const LINE_BYTES: u64 = 8 << 20;

#[derive(Deserialize)]
#[serde(expecting = "an object with hash_ids")]
struct Line {
    /// Hashes are written with a sign as often as without.
    hash_ids: Vec<i128>,
}

/// Its blocks are numbered from zero.
#[derive(Default)]
pub(super) struct Trace {
    blocks: Vec<u32>,
    /// Where each request ends in `blocks`.
    ends: Vec<usize>,
    numbers: HashMap<i128, u32>,
}

impl Trace {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let (mut file, mut trace) = (BufReader::new(File::open(path)?), Self::default());
        for number in 1u64.. {
            let mut line = Vec::new();
            if file.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            trace.add_line(&line).with_context(|| format!("line {number}"))?;
        }
        ensure!(!trace.blocks.is_empty(), "it has no request with a block");
        Ok(trace)
    }

    fn add_line(&mut self, line: &[u8]) -> Result<()> {
        ensure!((line.len() as u64) < LINE_BYTES, "it is longer than {LINE_BYTES} bytes");
        ensure!(!line.contains(&0), "it is not UTF-8 text; unpack the file, or save it as UTF-8");
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_end();
        if !line.is_empty() {
            let Line { hash_ids } = serde_json::from_slice(line)
                .map_err(|cause| anyhow!("{}", cause.to_string().replace(" at line 1 ", " at ")))?;
            limits::within(hash_ids.len() as u64, limits::BATCH_KEYS, "blocks in a request")?;
            self.add(hash_ids);
        }
        Ok(())
    }

    pub(super) fn add(&mut self, ids: impl IntoIterator<Item = i128>) {
        for id in ids {
            let next = self.distinct();
            self.blocks.push(*self.numbers.entry(id).or_insert(next));
        }
        self.ends.push(self.blocks.len());
    }

    pub(super) fn distinct(&self) -> u32 {
        self.numbers.len() as u32
    }

    /// Those of all requests, end to end.
    pub(super) fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &[u32]> {
        self.ends.iter().scan(0, |start, end| Some(&self.blocks[std::mem::replace(start, *end)..*end]))
    }
}
