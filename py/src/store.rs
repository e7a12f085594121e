//! The three parts of a store. `kvferry.Store` puts them together.

use std::path::PathBuf;
use std::time::Duration;

use kvferry_client::{ClientConfig, Fetched, PutOptions, Wanted};
use kvferry_master::{Policy, StateFile, epoch_by_the_calendar};
use kvferry_memory::RemoteAccess;
use kvferry_node::{DiskConfig, NodeConfig, Storage};
use kvferry_rpc::{Address, MasterAddress};
use kvferry_wire::{Error, Intent, Keys, Pin, Result, limits};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PySlice, PyString};

use crate::buffers::{Memory, placed_at};
use crate::errors::OrRaise;
use crate::items::{Items, at_most, unsigned};
use crate::operation::{Operation, list_of};
use crate::owners::Owners;
use crate::runtime::{self, NetworkOptions, duration, network};

/// Enough for vLLM's.
const USUAL_KEY_BYTES: usize = 160;

#[pyclass(frozen)]
pub(crate) struct Master {
    inner: Mutex<Option<kvferry_master::Master>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Master {
    #[new]
    fn new(py: Python<'_>, host: String) -> PyResult<Self> {
        let (network, wanted) = (runtime::host(py)?.without_devices().or_raise()?, Address { host, port: 0 });
        let inner = py.detach(|| {
            let (policy, state) = (Policy::default(), StateFile::by_default(0)?);
            kvferry_master::Master::start_as(&network, wanted.to_bind(), policy, state, epoch_by_the_calendar)
        });
        let inner = inner.or_raise()?;
        let host = if wanted.is_unspecific() { kvferry_rpc::primary_ip().to_string() } else { wanted.host };
        let address = Address { host, port: inner.address().port() }.to_string();
        Ok(Self { inner: Mutex::new(Some(inner)), address })
    }

    fn close(&self, py: Python<'_>) {
        let inner = self.inner.lock().take();
        py.detach(|| drop(inner));
    }
}

#[pyclass(frozen)]
pub(crate) struct Node(kvferry_node::Node);

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (master, address, lent, wait, network_options, disk=None, name=String::new()))]
    #[expect(clippy::too_many_arguments)]
    fn new(
        py: Python<'_>,
        master: &str,
        address: &str,
        lent: &Bound<'_, PyAny>,
        wait: f64,
        network_options: NetworkOptions,
        disk: Option<(PathBuf, Option<Bound<'_, PyAny>>)>,
        name: String,
    ) -> PyResult<Self> {
        // Only the `mooncake` package lends its caller's memory, by a pointer that no object owns.
        let regions = lent.cast::<Memory>().ok().map(|memory| memory.get().regions(RemoteAccess::ReadWrite));
        let region = regions.transpose().or_raise()?.and_then(|mut regions| regions.pop());
        let config = NodeConfig {
            master: master_address(master).or_raise()?,
            address: Address::parse(address, 0).or_raise()?,
            capacity_bytes: region
                .as_ref()
                .map_or_else(|| unsigned(lent), |region| Ok(region.range().length))?,
            connect_timeout: duration(wait)?,
        };
        let network = network(py, network_options)?;
        let storage = match (region, disk) {
            (Some(region), _) => Storage::Borrowed(region),
            (None, Some((folder, size))) => {
                Storage::WithDisk(DiskConfig { folder, bytes: size.as_ref().map(unsigned).transpose()? })
            }
            (None, None) => Storage::Memory,
        };
        py.detach(|| kvferry_node::Node::start_named(&network, config, storage, name)).map(Self).or_raise()
    }

    #[getter]
    fn address(&self) -> String {
        self.0.address().to_string()
    }

    /// `interrupted` is asked ten times a second.
    fn drain(&self, py: Python<'_>, seconds: f64, interrupted: Py<PyAny>) -> PyResult<()> {
        let limit = duration(seconds)?;
        let ask = |py: Python<'_>| py.check_signals().and_then(|()| interrupted.call0(py)?.is_truthy(py));
        py.detach(|| self.0.drain_unless(limit, || Python::attach(ask).unwrap_or(true)));
        Ok(())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

/// Where a value is.
#[pyclass(frozen, module = "kvferry")]
pub(crate) struct Location(kvferry_client::Location);

#[pymethods]
impl Location {
    /// The value's length in bytes.
    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    /// The address of each node that has a replica.
    #[getter]
    fn nodes(&self) -> Vec<&str> {
        self.0.nodes().collect()
    }

    /// The name that each of those was given, or else its address.
    #[getter]
    fn names(&self) -> Vec<&str> {
        self.0.names().collect()
    }

    /// Whether each of those has the value only on its disk.
    #[getter]
    fn on_disk(&self) -> Vec<bool> {
        self.0.on_disk().collect()
    }

    fn __repr__(&self) -> String {
        format!("Location(size={}, nodes={:?})", self.size(), self.nodes())
    }
}

#[pyclass(frozen)]
pub(crate) struct Client {
    // Fields are dropped in order, so the client stops before its regions' owners are let go.
    inner: kvferry_client::Client,
    owners: Owners,
}

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        master: &str,
        tenant: String,
        wait: f64,
        network_options: NetworkOptions,
    ) -> PyResult<Self> {
        let config = ClientConfig {
            master: master_address(master).or_raise()?,
            tenant,
            connect_timeout: duration(wait)?,
        };
        let network = network(py, network_options)?;
        let inner = py.detach(|| kvferry_client::Client::connect(&network, config)).or_raise()?;
        Ok(Self { inner, owners: Owners::default() })
    }

    fn register(&self, py: Python<'_>, memory: Py<Memory>) -> PyResult<()> {
        self.owners.register(py, &memory, RemoteAccess::ReadWrite, |regions| self.inner.register(regions))
    }

    fn unregister(&self, py: Python<'_>, addresses: &Bound<'_, PyAny>) -> PyResult<()> {
        self.owners.unregister(py, addresses, |addresses| self.inner.unregister(addresses))
    }

    #[pyo3(signature = (keys, memory, replace, replicas, pin, prefer, groups=None, soft_pin_ms=0))]
    #[expect(clippy::too_many_arguments)]
    fn put(
        &self,
        keys: &Bound<'_, PyAny>,
        memory: Py<Memory>,
        replace: bool,
        replicas: i64,
        pin: Option<&str>,
        prefer: &Bound<'_, PyAny>,
        groups: Option<&Bound<'_, PyAny>>,
        soft_pin_ms: u64,
    ) -> PyResult<Operation> {
        let pin = match pin {
            None => Pin::None,
            Some("soft") => Pin::Soft,
            Some("hard") => Pin::Hard,
            Some(other) => {
                return Err(Error::invalid(format!("pin is \"soft\", \"hard\" or None, not {other:?}")))
                    .or_raise();
            }
        };
        let prefer = at_most(prefer, limits::PREFERRED_NODES, "preferred nodes")?;
        let prefer = prefer.iter().map(|name| name.extract()).collect::<PyResult<_>>()?;
        let groups = groups.map(to_keys).transpose()?.unwrap_or_default();
        let soft_pin = Duration::from_millis(soft_pin_ms);
        let options = PutOptions { replace, replicas: replicas.max(0) as u64, pin, soft_pin, prefer, groups };
        let (sizes, buffers) = (memory.get().sizes(), memory.get().readable().or_raise()?);
        let operation = self.inner.put(to_keys(keys)?, sizes, buffers, options);
        Ok(Operation::new(operation, Some(memory), |py, results, _| {
            list_of(py, results, |_, ()| Ok(py.None().into_bound(py)))
        }))
    }

    /// Without `offsets`, whole values. Otherwise each key has an offset for each of its pieces, or one
    /// for all of them end to end.
    fn get_into(
        &self,
        keys: &Bound<'_, PyAny>,
        memory: Py<Memory>,
        offsets: Option<&Bound<'_, PyAny>>,
        intent: &str,
    ) -> PyResult<Operation> {
        let local = memory.get();
        let wanted = to_wanted(local, offsets)?;
        let operation =
            self.inner.get(to_keys(keys)?, wanted, local.writable().or_raise()?, to_intent(intent), None);
        Ok(Operation::new(operation, Some(memory), |py, results, _| sizes_of(py, results)))
    }

    /// As `get_into`, but only the values that were located. One that was replaced gives `NotFoundError`.
    fn get_located(
        &self,
        keys: &Bound<'_, PyAny>,
        memory: Py<Memory>,
        offsets: Option<&Bound<'_, PyAny>>,
        locations: Vec<PyRef<'_, Location>>,
    ) -> PyResult<Operation> {
        let (wanted, buffers) = (to_wanted(memory.get(), offsets)?, memory.get().writable().or_raise()?);
        let locations = locations.iter().map(|location| location.0.clone()).collect();
        let operation = self.inner.get_located(to_keys(keys)?, wanted, buffers, locations);
        Ok(Operation::new(operation, Some(memory), |py, results, _| sizes_of(py, results)))
    }

    /// Gives small values as `bytes`, and the locations of large ones.
    fn fetch(&self, keys: &Bound<'_, PyAny>, intent: &str) -> PyResult<Operation> {
        Ok(Operation::new(self.inner.fetch(to_keys(keys)?, to_intent(intent)), None, |py, results, _| {
            list_of(py, results, |_, fetched| match fetched {
                Some(Fetched::Value(bytes)) => Ok(PyBytes::new(py, &bytes).into_any()),
                Some(Fetched::Located(location)) => Ok(Bound::new(py, Location(location))?.into_any()),
                None => Ok(py.None().into_bound(py)),
            })
        }))
    }

    /// Reads located values into new `bytes`. One that has grown since gives `BufferTooSmallError`.
    fn fetch_located(
        &self,
        py: Python<'_>,
        keys: &Bound<'_, PyAny>,
        locations: Vec<PyRef<'_, Location>>,
    ) -> PyResult<Operation> {
        let memory = Memory::for_bytes(py, locations.iter().map(|location| location.size()))?;
        let wanted = memory.sizes().into_iter().map(|capacity| Wanted::Whole { capacity }).collect();
        let known = Some(locations.iter().map(|location| location.0.clone()).collect());
        let operation =
            self.inner.get(to_keys(keys)?, wanted, memory.writable().or_raise()?, Intent::Use, known);
        Ok(Operation::new(operation, Some(Py::new(py, memory)?), |py, results, memory| {
            list_of(py, results, |index, size| match size.zip(memory) {
                // A slice of all of it is the object itself. A value that has shrunk is copied.
                Some((size, memory)) => {
                    memory.object(index).bind(py).get_item(PySlice::new(py, 0, size as isize, 1))
                }
                None => Ok(py.None().into_bound(py)),
            })
        }))
    }

    fn exists(&self, keys: &Bound<'_, PyAny>, intent: &str) -> PyResult<Operation> {
        Ok(Operation::per_key(self.inner.exists(to_keys(keys)?, to_intent(intent))))
    }

    fn locate(&self, keys: &Bound<'_, PyAny>, intent: &str) -> PyResult<Operation> {
        let wrap = |found: Result<Option<_>>| found.map(|location| location.map(Location));
        let operation = self.inner.locate(to_keys(keys)?, to_intent(intent));
        Ok(Operation::per_key(operation.map(move |all| all.into_iter().map(wrap).collect())))
    }

    fn remove(&self, keys: &Bound<'_, PyAny>, force: bool) -> PyResult<Operation> {
        Ok(Operation::per_key(self.inner.remove(to_keys(keys)?, force)))
    }

    fn remove_all(&self, force: bool) -> Operation {
        Operation::plain(self.inner.remove_all(force))
    }

    fn remove_matching(&self, pattern: String, force: bool) -> Operation {
        Operation::plain(self.inner.remove_matching(pattern, force))
    }

    fn begin_reporting_prompts(&self) {
        self.inner.begin_reporting_prompts();
    }

    /// `tokens` are those in the engine's own cache, those served, those that were too slow to come, and those missed.
    fn report_prompt(
        &self,
        model: String,
        tokens: [u32; 4],
        keys: &Bound<'_, PyAny>,
        block_tokens: u32,
    ) -> PyResult<Operation> {
        let ([in_engine, served, too_slow, missed], keys) = (tokens, to_keys(keys)?);
        let prompt = kvferry_wire::Prompt {
            prefix: Vec::new(),
            model,
            in_engine,
            served,
            too_slow,
            missed,
            keys,
            block_tokens,
        };
        Ok(Operation::plain(self.inner.report_prompt(prompt)))
    }

    fn nodes(&self) -> Operation {
        Operation::plain(self.inner.nodes())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.inner.close());
        self.owners.clear();
    }
}

/// A batch's values mostly have one size, and then share its object.
fn sizes_of(py: Python<'_>, results: Vec<Result<Option<u64>>>) -> PyResult<Bound<'_, PyAny>> {
    let mut last = (None, py.None().into_bound(py));
    list_of(py, results, |_, size| {
        if size != last.0 {
            last = (size, size.into_bound_py_any(py)?);
        }
        Ok(last.1.clone())
    })
}

fn master_address(text: &str) -> Result<MasterAddress> {
    kvferry_etcd::master_address(text).map_err(|error| error.during("master"))
}

fn to_wanted(local: &Memory, offsets: Option<&Bound<'_, PyAny>>) -> PyResult<Vec<Wanted>> {
    if let Some(selection) = local.selection() {
        let refusal = || Error::invalid("blocks take no offsets; select a range of layers instead");
        return offsets.map_or_else(|| Ok(selection.wanted()), |_| Err(refusal())).or_raise();
    }
    let Some(offsets) = offsets else {
        return Ok(local.sizes().into_iter().map(|capacity| Wanted::Whole { capacity }).collect());
    };
    limits::same_length(("buffers", local.items().len()), ("offsets", offsets.len()?)).or_raise()?;
    let offsets: Vec<Bound<'_, PyAny>> = offsets.extract()?;
    local
        .items()
        .zip(&offsets)
        .map(|(pieces, starts)| placed_at(pieces, starts).map(Wanted::Ranges))
        .collect()
}

fn to_intent(name: &str) -> Intent {
    match name {
        "lease" => Intent::Lease,
        "use" => Intent::Use,
        _ => Intent::Probe,
    }
}

fn to_keys(list: &Bound<'_, PyAny>) -> PyResult<Keys> {
    let list = Items::of_keys(list)?;
    let mut keys = Keys::with_capacity(list.left(), list.left() * USUAL_KEY_BYTES);
    for key in list {
        let key = key?;
        let bytes = if let Ok(text) = key.cast::<PyString>() {
            text.to_str()?.as_bytes()
        } else if let Ok(bytes) = key.cast::<PyBytes>() {
            bytes.as_bytes()
        } else {
            let name = key.get_type().name()?;
            return Err(PyTypeError::new_err(format!("a key is str or bytes, not {name}")));
        };
        let total = keys.total_bytes() + bytes.len() as u64;
        limits::within(total, limits::BATCH_KEY_BYTES, "bytes of keys in a batch").or_raise()?;
        keys.push(&[], bytes);
    }
    Ok(keys)
}
