//! The HTTP server, for services that are written in Python, and the cluster token for their clients.
//!
//! Python's own threads take the requests from a queue. The server's threads never call Python, because an
//! interpreter that exits would end them in the middle of Rust code.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use kvferry_admin::{Auth, Options, Request, Response, digest};
use kvferry_rpc::{Address, Admission};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::OrRaise;

const MAX_CONNECTIONS: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(30);

#[pyclass(frozen)]
pub(crate) struct HttpServer {
    inner: Mutex<Option<kvferry_admin::HttpServer>>,
    exchanges: Mutex<Receiver<Exchange>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl HttpServer {
    /// Unless it is public, every path but `/health` needs the cluster token or `bearer`, if there is either.
    #[new]
    fn new(
        py: Python<'_>,
        address: &str,
        is_public: bool,
        bearer: &[u8],
        max_body_bytes: u64,
    ) -> PyResult<Self> {
        crate::runtime::start_logging();
        let (queue, exchanges) = channel();
        let handler = move |request| {
            let (reply, response) = channel();
            _ = queue.send(Exchange { request, reply });
            response.recv().unwrap_or_else(|_| Response::internal_error())
        };
        let start = || {
            let bearer = Some(bearer).filter(|bearer| !bearer.is_empty());
            let auth = (!is_public).then(Admission::from_env).transpose()?;
            let auth = auth.map(|it| Auth::new(|path| path != "/health", it.token(), bearer));
            let options =
                Options { auth, max_connections: MAX_CONNECTIONS, max_body_bytes, timeout: TIMEOUT };
            kvferry_admin::HttpServer::start(Address::parse(address, 0)?.to_bind_exactly()?, options, handler)
        };
        let inner = py.detach(start).or_raise()?;
        let address = Address::from(inner.address()).to_string();
        Ok(Self { inner: Mutex::new(Some(inner)), exchanges: Mutex::new(exchanges), address })
    }

    /// Waits for a request. Returns `None` once the server is closed.
    fn next_exchange(&self, py: Python<'_>) -> Option<Exchange> {
        py.detach(|| self.exchanges.lock().recv().ok())
    }

    fn close(&self, py: Python<'_>) {
        let inner = self.inner.lock().take();
        py.detach(|| drop(inner));
    }
}

/// A request that waits for its response. If it is dropped without one, the client gets status 500.
#[pyclass(frozen)]
pub(crate) struct Exchange {
    request: Request,
    reply: Sender<Response>,
}

#[pymethods]
impl Exchange {
    fn request(&self) -> (&str, &str, &HashMap<String, String>, &[u8]) {
        let Request { method, path, query, body } = &self.request;
        (method, path, query, body)
    }

    fn respond(&self, status: u16, body: &[u8], content_type: &str) {
        _ = self.reply.send(Response::new(status, content_type, body));
    }
}

/// The folder with this process's certificates, if it uses TLS.
#[pyfunction]
pub(crate) fn tls_folder() -> PyResult<Option<std::path::PathBuf>> {
    kvferry_tls::folder_from_variable(kvferry_tls::VARIABLE).or_raise()
}

/// Returns the `Authorization` header that answers a challenge, or `None` if the challenge is not kvferry's.
#[pyfunction]
pub(crate) fn answer_challenge(token: &str, method: &str, target: &str, challenge: &str) -> Option<String> {
    digest::is_ours(challenge).then(|| digest::answer(token, method, target, challenge))
}
