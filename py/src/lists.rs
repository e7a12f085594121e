//! The items of Python's sequences.
//!
//! A batch's objects are seldom in the CPU's caches. Taking them all in one tight loop, before any is read, lets the
//! CPU fetch many at once.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

pub(crate) fn items_of<'py>(sequence: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let mut items = Vec::new();
    push_items(sequence, &mut items)?;
    Ok(items)
}

/// Takes no more than its `len`, which the caller has checked against a limit.
pub(crate) fn push_items<'py>(
    sequence: &Bound<'py, PyAny>,
    items: &mut Vec<Bound<'py, PyAny>>,
) -> PyResult<()> {
    if let Ok(list) = sequence.cast_exact::<PyList>() {
        items.extend(list.iter());
    } else if let Ok(tuple) = sequence.cast_exact::<PyTuple>() {
        items.extend(tuple.iter());
    } else {
        for item in sequence.try_iter()?.take(sequence.len()?) {
            items.push(item?);
        }
    }
    Ok(())
}
