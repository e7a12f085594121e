//! Copies within this process, between host memory and pointers that may be stray or a GPU's.

use kvferry_memory::{Buffers, gather, scatter};
use kvferry_shard::{Piece, block_on};
use kvferry_wire::{Result, limits};
use pyo3::prelude::*;

use crate::buffers::Memory;
use crate::errors::OrRaise;

/// Each side is taken as its pieces laid end to end. `host` must be mapped host memory.
#[pyfunction]
pub(crate) fn copy_to_host(py: Python<'_>, source: &Memory, host: &Memory) -> PyResult<()> {
    let (source, host) = (source.readable().or_raise()?, host.writable().or_raise()?);
    let copy = || pairs(&host, &source)?.try_for_each(|(flat, pieces)| block_on(gather(&pieces, flat))?);
    py.detach(copy).or_raise()
}

/// The reverse of [`copy_to_host`].
#[pyfunction]
pub(crate) fn copy_from_host(py: Python<'_>, host: &Memory, sink: &Memory) -> PyResult<()> {
    let (host, sink) = (host.readable().or_raise()?, sink.writable().or_raise()?);
    let copy = || pairs(&host, &sink)?.try_for_each(|(flat, pieces)| block_on(scatter(flat, &pieces))?);
    py.detach(copy).or_raise()
}

/// Each of the host's pieces, with the pieces of the other side that have the same bytes.
fn pairs<'a, Host: Copy, Other: Copy>(
    host: &'a Buffers<Host>,
    other: &'a Buffers<Other>,
) -> Result<impl Iterator<Item = (Piece<'a, Host>, Vec<Piece<'a, Other>>)>> {
    let bytes = host.total_bytes();
    limits::same_length(
        ("bytes in host memory", bytes as usize),
        ("elsewhere", other.total_bytes() as usize),
    )?;
    let (mut flats, mut at) = (Vec::new(), 0);
    host.select(0..bytes, &mut flats);
    Ok(flats.into_iter().map(move |flat| {
        let mut pieces = Vec::new();
        other.select(at..at + flat.length(), &mut pieces);
        at += flat.length();
        (flat, pieces)
    }))
}
