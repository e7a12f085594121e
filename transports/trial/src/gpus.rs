//! Trials from GPU memory. Their rails are named by a port and a GPU, as `mlx5_0/gpu3`.

use kvferry_memory::{Buffers, Ordinal};
use kvferry_rdma::Endpoint;
use kvferry_shard::Readable;
use kvferry_wire::{Error, Result};

const SEPARATOR: &str = "/gpu";

/// The GPUs of a process that may start their driver. Both calls block.
pub trait TrialGpus: Send + Sync {
    /// Returns the bus ID of each GPU, by ordinal.
    fn bus_ids(&self) -> Result<Vec<String>>;
    /// Returns one new piece of a GPU's memory that has these bytes.
    fn upload(&self, gpu: Ordinal, bytes: &[u8]) -> Result<Buffers<Readable>>;
}

pub(crate) fn absent() -> Error {
    Error::invalid("a node makes no trials on GPUs; run `transfer_bench target` there")
}

/// Names each GPU with each of its nearest ports.
pub(crate) fn rails(gpus: &dyn TrialGpus, rdma: &Endpoint) -> Result<Vec<String>> {
    let of_gpu = |(bus_id, number): (String, u32)| {
        let ports = rdma.gpu_ports(&bus_id, Some(Ordinal(number))).names;
        ports.into_iter().map(move |port| format!("{port}{SEPARATOR}{number}"))
    };
    Ok(gpus.bus_ids()?.into_iter().zip(0..).flat_map(of_gpu).collect())
}

/// Returns the port in a rail's name, and the GPU if there is one.
pub(crate) fn split(rail: &str) -> (&str, Option<Ordinal>) {
    let parts =
        rail.rsplit_once(SEPARATOR).and_then(|(port, gpu)| Some((port, Some(Ordinal(gpu.parse().ok()?)))));
    parts.unwrap_or((rail, None))
}
