//! The shards that all of a process's stores and engines share.

use std::time::Duration;

use kvferry_link::Network;
use kvferry_shard::{ShardConfig, log};
use kvferry_wire::Error;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// The cores are the inference server's. Idle shards use none of them.
const MOST_SHARDS: usize = 4;

/// Only locked with the GIL held, so a fork never finds it locked.
static NETWORK: Mutex<Option<Network>> = Mutex::new(None);

pub(crate) fn network(py: Python<'_>) -> PyResult<Network> {
    let is_ours = |network: &Network| network.shards.process().is_current();
    if let Some(network) = NETWORK.lock().clone().filter(is_ours) {
        return Ok(network);
    }
    start_logging();
    kvferry_cuda::install();
    let started = py.detach(|| kvferry_tcp::network(&ShardConfig::from_env(MOST_SHARDS)?)).or_raise()?;
    let mut shared = NETWORK.lock();
    shared.take_if(|network| !is_ours(network));
    Ok(shared.get_or_insert(started).clone())
}

pub(crate) fn start_logging() {
    log::init(tracing::Level::WARN);
}

pub(crate) fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(Error::invalid(format!("a timeout cannot be {seconds} seconds"))).or_raise();
    }
    Ok(Duration::from_secs_f64(seconds.min(u32::MAX.into())))
}
