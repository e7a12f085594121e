use std::collections::HashMap;

use kvferry_link::Address;
use kvferry_memory::RemoteAccess;
use kvferry_wire::{Range, Result, limits};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::buffers::{Memory, placed_at, unsigned};
use crate::errors::OrRaise;
use crate::operation::Operation;
use crate::runtime::network;

#[pyclass(frozen)]
pub(crate) struct Engine {
    // Fields are dropped in order, so the engine stops before its regions' owners are let go.
    inner: kvferry_engine::Engine,
    /// By the region's address. Only locked with the GIL held, and never while an object is dropped.
    owners: Mutex<HashMap<u64, Py<Memory>>>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, address: &str) -> PyResult<Self> {
        let (network, address) = (network(py)?, Address::parse(address, 0).or_raise()?);
        let inner = py.detach(|| kvferry_engine::Engine::start(&network, address)).or_raise()?;
        Ok(Self { inner, owners: Mutex::default() })
    }

    #[getter]
    fn address(&self) -> String {
        self.inner.address().to_string()
    }

    fn register(&self, py: Python<'_>, memory: Py<Memory>, readable: bool, writable: bool) -> PyResult<()> {
        let access = match (readable, writable) {
            (false, _) => RemoteAccess::None,
            (true, false) => RemoteAccess::Read,
            (true, true) => RemoteAccess::ReadWrite,
        };
        self.inner.register(memory.get().regions(access).or_raise()?).or_raise()?;
        for piece in memory.get().pieces() {
            let before = self.owners.lock().insert(piece.address, memory.clone_ref(py));
            drop(before);
        }
        Ok(())
    }

    fn unregister(&self, py: Python<'_>, addresses: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let addresses = addresses.iter().map(unsigned).collect::<PyResult<Vec<_>>>()?;
        let owner = |address: &u64| Some((*address, self.owners.lock().get(address)?.clone_ref(py)));
        let owners: Vec<_> = addresses.iter().filter_map(owner).collect();
        py.detach(|| self.inner.unregister(&addresses)).or_raise()?;
        for (address, owner) in &owners {
            let mut table = self.owners.lock();
            // Another thread may have registered the address again meanwhile.
            if table.get(address).is_some_and(|current| current.is(owner)) {
                table.remove(address);
            }
        }
        Ok(())
    }

    fn write(&self, peer: &str, memory: Py<Memory>, remote: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (peer, remote) =
            (Address::parse_peer(peer, 0).or_raise()?, placed_at(memory.get().pieces(), remote)?);
        let operation = self.inner.write(&peer, memory.get().readable().or_raise()?, remote);
        Ok(without_result(operation, Some(memory)))
    }

    fn read(&self, peer: &str, memory: Py<Memory>, remote: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (peer, remote) =
            (Address::parse_peer(peer, 0).or_raise()?, placed_at(memory.get().pieces(), remote)?);
        let operation = self.inner.read(&peer, memory.get().writable().or_raise()?, remote);
        Ok(without_result(operation, Some(memory)))
    }

    /// A write or read whose addresses and lengths are packed as 64-bit integers, which spares an object for each.
    fn transfer_packed(
        &self,
        py: Python<'_>,
        write: bool,
        peer: &str,
        local: &[u8],
        remote: &[u8],
        lengths: &[u8],
    ) -> PyResult<Operation> {
        let (peer, remote) = (Address::parse_peer(peer, 0).or_raise()?, unpack(remote, lengths).or_raise()?);
        let memory = Memory::for_pieces(unpack(local, lengths).or_raise()?);
        let operation = match write {
            true => self.inner.write(&peer, memory.readable().or_raise()?, remote),
            false => self.inner.read(&peer, memory.writable().or_raise()?, remote),
        };
        Ok(without_result(operation, Some(Py::new(py, memory)?)))
    }

    fn probe(&self, peer: &str) -> PyResult<Operation> {
        Ok(without_result(self.inner.probe(&Address::parse_peer(peer, 0).or_raise()?), None))
    }

    fn first_region(&self, peer: &str) -> PyResult<Operation> {
        Ok(Operation::plain(self.inner.first_region(&Address::parse_peer(peer, 0).or_raise()?), None))
    }

    fn notify(&self, peer: &str, name: String, text: String) -> PyResult<Operation> {
        let operation = self.inner.notify(&Address::parse_peer(peer, 0).or_raise()?, name, text);
        Ok(without_result(operation.or_raise()?, None))
    }

    fn take_notes(&self) -> PyResult<Vec<(String, String)>> {
        self.inner.take_notes().or_raise()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.inner.close());
        let owners = std::mem::take(&mut *self.owners.lock());
        drop(owners);
    }
}

fn without_result(operation: kvferry_link::Operation<()>, memory: Option<Py<Memory>>) -> Operation {
    Operation::new(operation, memory, |py, (), _| Ok(py.None().into_bound(py)))
}

fn unpack(addresses: &[u8], lengths: &[u8]) -> Result<Vec<Range>> {
    let (addresses, lengths) = (addresses.as_chunks().0, lengths.as_chunks().0);
    limits::same_length(("addresses", addresses.len()), ("lengths", lengths.len()))?;
    limits::within(lengths.len() as u64, limits::BATCH_PIECES, "pieces in a batch")?;
    let range = |(address, length): (&[u8; 8], &[u8; 8])| Range {
        address: u64::from_ne_bytes(*address),
        length: u64::from_ne_bytes(*length),
    };
    Ok(addresses.iter().zip(lengths).map(range).collect())
}
