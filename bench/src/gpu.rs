//! What `--gpu` adds: the GPU's memory, the card's plain copies as the baseline, and the path that the bytes took.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use kvferry_cuda::standalone::{Driver, Gpu, GpuMemory, LockedMemory, copied_bytes};
use kvferry_memory::{Buffers, Ordinal};
use kvferry_shard::Readable;
use kvferry_trial::TrialGpus;
use kvferry_wire::{Error, Range};
use serde::Serialize;

use crate::control::{Control, Request};
use crate::workload::{Shape, committed};
use crate::{Direction, Suite};

/// Starts the driver, and waits for the kernel's set-up so that no case is timed beside it.
pub(crate) fn start(number: u32) -> Result<(Gpu, Card)> {
    let gpus = Driver::load().and_then(|driver| driver.gpus()).context("--gpu needs an NVIDIA GPU")?;
    let count = gpus.len();
    let gpu = gpus.into_iter().nth(number as usize);
    let gpu =
        gpu.with_context(|| format!("there is no GPU {number}, since NVIDIA's driver shows {count}"))?;
    let kernel = match gpu.wait_for_kernel() {
        Ok(crossovers) => format!("the kernel copies {crossovers}"),
        Err(why) => format!("no kernel: {why}"),
    };
    let card = Card { name: gpu.to_string(), kernel };
    Ok((gpu, card))
}

/// A target's GPUs, for `qualify --gpu`. The driver starts only when they are asked for.
pub(crate) struct HostGpus;

impl TrialGpus for HostGpus {
    fn bus_ids(&self) -> kvferry_wire::Result<Vec<String>> {
        let gpus = Driver::load()?.gpus()?;
        if gpus.is_empty() {
            return Err(Error::invalid("NVIDIA's driver shows it no GPU"));
        }
        Ok(gpus.iter().map(Gpu::bus_id).collect())
    }

    fn upload(&self, Ordinal(number): Ordinal, bytes: &[u8]) -> kvferry_wire::Result<Buffers<Readable>> {
        let gpu = Driver::load()?.gpus()?.into_iter().nth(number as usize);
        let length = bytes.len() as u64;
        let memory =
            gpu.ok_or_else(|| Error::invalid(format!("it has no GPU {number}")))?.allocate(length)?;
        memory.write(bytes)?;
        memory.buffers([Range { address: 0, length }].into_iter())
    }
}

/// What the report says about an end's GPU.
#[derive(Serialize, serde::Deserialize)]
pub(crate) struct Card {
    pub(crate) name: String,
    pub(crate) kernel: String,
}

/// The initiator's memory with `--gpu`.
pub(crate) struct GpuSpans {
    pub(crate) source: Arc<GpuMemory>,
    pub(crate) back: Arc<GpuMemory>,
    /// The other side of the baseline's copies.
    host: LockedMemory,
    span_bytes: u64,
}

impl GpuSpans {
    pub(crate) fn new(gpu: &Gpu, span_bytes: u64, largest_call_bytes: u64) -> Result<Self> {
        let (source, back) = (gpu.allocate(span_bytes)?, gpu.allocate(span_bytes)?);
        let host = gpu.lock(committed(largest_call_bytes)?).context("the baseline needs locked memory")?;
        Ok(Self { source, back, host, span_bytes })
    }

    /// One of the baseline's calls: the bytes of a case's call, in one piece. Calls cycle through the span.
    pub(crate) fn copy_plainly(&self, copy: PlainCopy, shape: Shape, thread: usize, call: u64) -> Result<()> {
        let (length, turn) = (shape.call_bytes(), call * shape.threads as u64 + thread as u64);
        let piece = Range { address: turn % (self.span_bytes / length) * length, length };
        Ok(match copy {
            PlainCopy::ToHost => self.source.copy_to_host(piece, &self.host),
            PlainCopy::FromHost => self.back.copy_from_host(piece, &self.host),
            PlainCopy::WithinGpu => self.back.copy_from(piece, &self.source),
        }?)
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PlainCopy {
    ToHost,
    FromHost,
    WithinGpu,
}

impl PlainCopy {
    /// The copy that bounds a case. Only engines on one host can keep their bytes off the host's memory.
    pub(crate) fn bounding(suite: Suite, direction: Direction, is_local: bool) -> Self {
        match direction {
            _ if suite == Suite::Engine && is_local => Self::WithinGpu,
            Direction::Write => Self::ToHost,
            Direction::Read => Self::FromHost,
        }
    }
}

/// `kvferry_gpu_bytes_total` by its path, for both ends together.
#[derive(Clone, Serialize)]
pub(crate) struct Copied(BTreeMap<String, u64>);

impl Copied {
    pub(crate) fn so_far(control: &mut Control) -> Result<Self> {
        let theirs: BTreeMap<String, u64> = control.ask(&Request::GpuBytes)?;
        let add = |(path, bytes): (&str, u64)| (path.to_owned(), bytes + theirs.get(path).unwrap_or(&0));
        Ok(Self(copied_bytes().into_iter().map(add).collect()))
    }

    pub(crate) fn since(mut self, earlier: &Self) -> Self {
        self.0.iter_mut().for_each(|(path, bytes)| *bytes -= earlier.0[path]);
        self
    }

    /// Such as `pool` or `pool+staged`. If no GPU has copied a byte, a NIC has reached the memory directly.
    pub(crate) fn path(&self) -> String {
        let taken = Vec::from_iter(self.0.iter().filter(|(_, bytes)| **bytes > 0).map(|(path, _)| &path[..]));
        if taken.is_empty() { "gpudirect".into() } else { taken.join("+") }
    }
}
