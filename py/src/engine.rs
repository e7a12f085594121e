use std::collections::HashMap;

use kvferry_link::Address;
use kvferry_memory::RemoteAccess;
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
        Ok(Operation::new(operation, Some(memory), |py, (), _| Ok(py.None().into_bound(py))))
    }

    fn read(&self, peer: &str, memory: Py<Memory>, remote: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let (peer, remote) =
            (Address::parse_peer(peer, 0).or_raise()?, placed_at(memory.get().pieces(), remote)?);
        let operation = self.inner.read(&peer, memory.get().writable().or_raise()?, remote);
        Ok(Operation::new(operation, Some(memory), |py, (), _| Ok(py.None().into_bound(py))))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.inner.close());
        let owners = std::mem::take(&mut *self.owners.lock());
        drop(owners);
    }
}
