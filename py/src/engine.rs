use kvferry_link::Address;
use kvferry_memory::RemoteAccess;
use pyo3::prelude::*;

use crate::buffers::{Memory, placed_at};
use crate::errors::OrRaise;
use crate::operation::Operation;
use crate::owners::Owners;
use crate::runtime::{Wish, network};

#[pyclass(frozen)]
pub(crate) struct Engine {
    // Fields are dropped in order, so the engine stops before its regions' owners are let go.
    inner: kvferry_engine::Engine,
    owners: Owners,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, address: &str, wish: Wish) -> PyResult<Self> {
        let (network, address) = (network(py, wish)?, Address::parse(address, 0).or_raise()?);
        let inner = py.detach(|| kvferry_engine::Engine::start(&network, address)).or_raise()?;
        Ok(Self { inner, owners: Owners::default() })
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
        self.owners.register(py, &memory, access, |regions| self.inner.register(regions))
    }

    fn unregister(&self, py: Python<'_>, addresses: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        self.owners.unregister(py, &addresses, |addresses| self.inner.unregister(addresses))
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
        self.owners.clear();
    }
}
