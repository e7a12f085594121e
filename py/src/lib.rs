//! `kvferry._native`: the core as Python objects.
//!
//! It is private to the packages `kvferry` and `mooncake`, which give it their own manners. A method that
//! moves or looks up data only builds an operation. Waiting for that releases the GIL, and shards never
//! take it.

mod buffers;
mod copy;
mod cuda_array;
mod engine;
mod errors;
mod etcd;
mod handoff;
mod http;
mod interpreter;
mod items;
mod operation;
mod owners;
mod runtime;
mod store;
mod warnings;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use kvferry_memory::ByteSize;
    use kvferry_rpc::Admission;
    use pyo3::prelude::*;

    use crate::errors::OrRaise;
    #[pymodule_export]
    use crate::{
        buffers::{Layout, Memory, Pointer},
        copy::{copy_from_host, copy_to_host},
        engine::Engine,
        etcd::Etcd,
        handoff::{Claim, Handoffs},
        http::{Exchange, HttpServer, answer_challenge, tls_folder},
        operation::{Inbox, Operation, Pending},
        store::{Client, Location, Master, Node},
        warnings::warn,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HOW_TO_SET_TOKEN: &str = kvferry_rpc::HOW_TO_SET;

    #[pyfunction]
    fn driver(py: Python<'_>) -> PyResult<String> {
        Ok(crate::runtime::host(py)?.shards().driver().to_string())
    }

    /// This process's metrics, in the text format of Prometheus.
    #[pyfunction]
    fn metrics(py: Python<'_>) -> PyResult<String> {
        Ok(crate::runtime::host(py)?.meters().text())
    }

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        Ok(text.parse::<ByteSize>().or_raise()?.0)
    }

    #[pyfunction]
    fn parse_address(text: &str) -> PyResult<(String, u16)> {
        let address = kvferry_rpc::Address::parse(text, 0).or_raise()?;
        Ok((address.host, address.port))
    }

    #[pyfunction]
    fn read_text(path: PathBuf) -> PyResult<String> {
        kvferry_config::read_text(&path).or_raise()
    }

    #[pyfunction]
    fn read_json(path: PathBuf) -> PyResult<Vec<(String, String)>> {
        kvferry_config::read_json(&path).or_raise()
    }

    #[pyfunction]
    fn cluster_token() -> PyResult<Option<String>> {
        crate::runtime::start_logging();
        Ok(Admission::from_env().or_raise()?.token().map(|token| token.secret().to_owned()))
    }

    /// The host of `KVFERRY_BIND`, if that is set.
    #[pyfunction]
    fn bind_host() -> PyResult<Option<String>> {
        Ok(kvferry_rpc::Listening::from_env().or_raise()?.bind.map(|bind| bind.host))
    }

    #[pyfunction]
    fn run_master(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| kvferry_master::cli::main(arguments))
    }

    #[pyfunction]
    fn run_kvferry(py: Python<'_>, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
        py.detach(|| kvferry_tools::main(arguments, &launcher))
    }

    #[pyfunction]
    fn run_transfer_bench(py: Python<'_>, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
        py.detach(|| kvferry_bench::main(arguments, &launcher))
    }
}
