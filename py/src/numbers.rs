//! Reading addresses, sizes and offsets.

use kvferry_wire::Error;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList};

use crate::errors::OrRaise;
use crate::interpreter::plain_number_at;

pub(crate) fn unsigned(number: &Bound<'_, PyAny>) -> PyResult<u64> {
    // PyO3's way to a `u64` is several times as slow.
    if let Some(number) = number.extract::<i64>().ok().and_then(|number| u64::try_from(number).ok()) {
        return Ok(number);
    }
    number.extract().or_else(|error: PyErr| match error.is_instance_of::<PyOverflowError>(number.py()) {
        true => Err(Error::invalid(format!("{number} is no address, size or offset"))).or_raise(),
        false => Err(error),
    })
}

/// Gives no more numbers than the sequence's `len` said, but may give fewer.
pub(crate) struct Numbers<'a, 'py> {
    source: Source<'a, 'py>,
    indexes: std::ops::Range<usize>,
}

enum Source<'a, 'py> {
    /// Its `int`s need no references taken, which is most of the work.
    List(&'a Bound<'py, PyList>),
    Other(Bound<'py, PyIterator>),
}

impl<'a, 'py> Numbers<'a, 'py> {
    #[inline]
    pub(crate) fn of(sequence: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        Ok(match sequence.cast_exact::<PyList>() {
            Ok(list) => Self { indexes: 0..list.len(), source: Source::List(list) },
            Err(_) => Self { indexes: 0..sequence.len()?, source: Source::Other(sequence.try_iter()?) },
        })
    }

    /// The most that are still to come.
    pub(crate) fn left(&self) -> usize {
        self.indexes.len()
    }
}

impl Iterator for Numbers<'_, '_> {
    type Item = PyResult<u64>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let index = self.indexes.next()?;
        Some(match &mut self.source {
            Source::List(list) => match plain_number_at(list, index) {
                Some(number) => Ok(number),
                None => unsigned(&list.get_item(index).ok()?),
            },
            Source::Other(other) => other.next()?.and_then(|number| unsigned(&number)),
        })
    }
}
