//! The listener, and the thread that runs its connections.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use kvferry_rpc::Address;
use kvferry_shard::{CloseOnFork, Process, block_signals, warn_throttled};
use kvferry_tls::Certificates;
use kvferry_wire::{Error, ErrorKind, Result};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::connection::Service;
use crate::{Options, Request, Response};

const THREAD_NAME: &str = "kvferry-http";
/// A connection is not closed for a newer one before it has had this long to make a request.
const MIN_CONNECTION_AGE: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// All ranks of a cluster connect to the metadata server at once.
const BACKLOG: i32 = 1024;

/// Serves until it is dropped. Dropping it closes every socket, and does not wait for running handlers.
pub struct HttpServer {
    address: SocketAddr,
    is_encrypted: bool,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    process: Process,
}

impl HttpServer {
    /// The handler may block, because each call of it has a thread. If the process has certificates, it serves HTTPS.
    pub fn start(
        address: SocketAddr,
        options: Options,
        handler: impl Fn(Request) -> Response + Send + Sync + 'static,
    ) -> Result<Self> {
        let failure = |cause: io::Error| {
            let is_taken = cause.kind() == io::ErrorKind::AddrInUse;
            let kind = if is_taken { ErrorKind::AddressInUse } else { ErrorKind::System };
            Error::new(kind, format!("cannot serve pages on {}: {cause}", Address::from(address)))
        };
        let certificates = Certificates::from_env()?;
        let is_encrypted = certificates.is_some();
        let listener = listen(address, options.timeout).map_err(failure)?;
        let address = listener.local_addr().map_err(failure)?;
        options.auth.iter().try_for_each(|auth| auth.check_listener(address))?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name(THREAD_NAME)
            .build()
            .map_err(failure)?;
        let listener = {
            let _entered = runtime.enter();
            CloseOnFork::new(TcpListener::from_std(listener).map_err(failure)?)
        };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name(THREAD_NAME.into()).spawn(move || {
            // The handlers' threads inherit this mask.
            block_signals();
            runtime.block_on(or(
                async { drop(stopped.await) },
                accept_all(listener, Service::new(options, certificates, handler)),
            ));
            runtime.shutdown_background();
        });
        Ok(Self {
            address,
            is_encrypted,
            running: Some((stop, thread.map_err(failure)?)),
            process: Process::current(),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_encrypted { "https" } else { "http" }, Address::from(self.address))
    }
}

impl Drop for HttpServer {
    fn drop(&mut self) {
        match self.running.take() {
            Some((stop, thread)) if self.process.is_current() => {
                drop(stop);
                drop(thread.join());
            }
            // A forked child has no such thread, and must not wake its parent's.
            running => std::mem::forget(running),
        }
    }
}

fn listen(address: SocketAddr, send_timeout: Duration) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these two. The timeout ends a connection whose client has stopped reading.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_user_timeout(Some(send_timeout))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// At the limit of connections, the oldest is closed for each new one, so that idle clients starve nobody.
async fn accept_all(listener: CloseOnFork<TcpListener>, service: Arc<Service>) {
    let mut open = VecDeque::<(Instant, tokio::task::JoinHandle<()>)>::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => CloseOnFork::new(stream),
            Err(cause) => {
                warn_throttled!("the HTTP server cannot accept a connection: {cause}");
                sleep(RETRY_PAUSE).await;
                continue;
            }
        };
        loop {
            open.retain(|(_, task)| !task.is_finished());
            if open.len() < service.options.max_connections {
                break;
            }
            match open.front() {
                Some((accepted, oldest)) if accepted.elapsed() >= MIN_CONNECTION_AGE => {
                    oldest.abort();
                    tokio::task::yield_now().await;
                }
                _ => sleep(RETRY_PAUSE).await,
            }
        }
        open.push_back((Instant::now(), tokio::spawn(service.clone().serve(stream))));
    }
}
