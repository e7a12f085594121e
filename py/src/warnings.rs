//! Warnings from the Python packages, in the same log as the core's.

use std::collections::BTreeMap;

use kvferry_shard::log::Throttle;
use parking_lot::Mutex;
use pyo3::prelude::*;

/// Only locked with the GIL held, so a fork never finds it locked.
static THROTTLES: Mutex<BTreeMap<String, Throttle>> = Mutex::new(BTreeMap::new());

/// Each class of error has a throttle of its own, so that one that repeats hides no other. Texts share one.
#[pyfunction]
#[pyo3(signature = (cause, *, throttled=true))]
pub(crate) fn warn(cause: &Bound<'_, PyAny>, throttled: bool) -> PyResult<()> {
    crate::runtime::start_logging();
    let class = cause.get_type().name()?.to_string();
    let admitted =
        if throttled { THROTTLES.lock().entry(class).or_insert(Throttle::new()).admit() } else { Some(0) };
    let Some(left_out) = admitted else { return Ok(()) };
    let message = cause.str()?.to_string_lossy().replace(char::is_control, " ");
    tracing::warn!(left_out = (left_out > 0).then_some(left_out), "{message}");
    Ok(())
}
