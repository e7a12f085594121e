//! The listening end.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvferry_shard::{Gate, Sink, sleep, timeout, warn_throttled};
use kvferry_wire::{Done, Error, ErrorKind, FrameError, Hello, Incarnation, Message, Result, Role};
use parking_lot::Mutex;

use crate::{Address, Connection, Direct, Listener, Network, Scope, Stream, detour, handshake};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// A peer that stalls in the middle of a request holds memory that others wait for. It will dial again.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing at once would reset the connection and could destroy the explanation on its way.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const HTTP_REFUSAL: &[u8] = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 48\r\n\r\n\
    This port speaks kvferry's protocol, not HTTP.\r\n";
/// A fatal `handshake_failure` alert.
const TLS_REFUSAL: &[u8] = &[0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x28];

pub trait Service: Send + Sync + 'static {
    const ROLE: Role;

    /// Reads the request's payload and sends its reply. After an error, the server reports it to the peer.
    fn serve(&self, request: Message, connection: &mut Connection) -> impl Future<Output = Result<()>>;
}

/// Serves a request that is not the service's own: one about the direct path, or else none that is known here.
pub async fn serve_other<S: Service>(
    direct: Option<&Arc<dyn Direct>>,
    request: Message,
    connection: &mut Connection,
) -> Result<()> {
    let reply = match direct {
        Some(direct) => direct.serve(request).await,
        None => Err(request),
    };
    connection.send(&reply.map_err(|request| unserved(&request, S::ROLE))??, &[]).await
}

/// The error for a request that is not this service's.
pub fn unserved(request: &Message, role: Role) -> Error {
    Error::protocol(format!("a kvferry {role} does not serve {}", request.name()))
}

/// Listens on one port until it is closed or dropped.
pub struct Server {
    address: SocketAddr,
    scope: Scope,
}

impl Server {
    /// Connections are served on the given shards.
    pub fn start<S: Service>(
        network: &Network,
        bind: SocketAddr,
        shards: Range<usize>,
        service: Arc<S>,
    ) -> Result<Self> {
        let bind = if network.listens_everywhere { detour::widen(bind) } else { bind };
        let (listener, address) = network.transport.listen(bind)?;
        let scope = Scope::new("server", network.shards.clone());
        let host = Arc::new(Host {
            service,
            scope: scope.clone(),
            shards,
            ours: Incarnation::random(),
            addresses: detour::to_announce(address),
            accepted: AtomicU64::new(0),
            open: Mutex::default(),
        });
        let near = network.neighbourhood.iter().flat_map(|neighbourhood| neighbourhood.listen(host.ours));
        for listener in near.chain([listener]) {
            let host = host.clone();
            scope.spawn(host.shards.start, move || host.accept_all(listener, address));
        }
        Ok(Self { address, scope })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns once the port is free and no request is being served.
    pub fn close(&self) {
        self.scope.close();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.close();
    }
}

struct Host<S> {
    service: Arc<S>,
    scope: Scope,
    shards: Range<usize>,
    ours: Incarnation,
    addresses: Vec<String>,
    accepted: AtomicU64,
    /// A gate for each connection by its number, so that it can be retired from another.
    open: Mutex<HashMap<u64, Arc<Gate>>>,
}

impl<S: Service> Host<S> {
    async fn accept_all(self: Arc<Self>, listener: Box<dyn Listener>, address: SocketAddr) {
        loop {
            match listener.accept().await {
                Ok(stream) => {
                    let (host, number) = (self.clone(), self.accepted.fetch_add(1, Relaxed) + 1);
                    self.scope.spawn(self.shards.start, move || host.welcome(stream, number));
                }
                Err(cause) => {
                    let role = S::ROLE;
                    warn_throttled!("{role} {address} cannot accept a connection: {cause}; see `ulimit -n`");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn welcome(self: Arc<Self>, stream: Box<dyn Stream>, number: u64) {
        let mut connection = Connection::new(stream);
        let silent = || Err(Error::protocol(format!("it sent no hello in {HELLO_TIMEOUT:?}")));
        match timeout(HELLO_TIMEOUT, receive_hello(&mut connection)).await.unwrap_or_else(silent) {
            Err(error) => turn_away::<S>(connection, &error).await,
            Ok(hello) => {
                let spread = (hello.incarnation.0 % (1 << 16)) as usize + usize::from(hello.lane);
                let (host, shard) = (self.clone(), self.shards.start + spread % self.shards.len());
                self.scope.spawn(shard, move || host.attend(connection, number));
            }
        }
    }

    async fn attend(self: Arc<Self>, mut connection: Connection, number: u64) {
        let gate = Arc::<Gate>::default();
        let pass = gate.enter().expect("a new gate is open");
        self.open.lock().insert(number, gate);
        let ended = pass.stop().interrupt(self.serve_all(&mut connection, number)).await;
        self.open.lock().remove(&number);
        drop(pass);
        if let Some(Err(error)) = ended {
            turn_away::<S>(connection, &error).await;
        }
    }

    /// Ends only with the error that ended the connection.
    async fn serve_all(&self, connection: &mut Connection, number: u64) -> Result<()> {
        connection.greeted();
        let hello = handshake::from_listener(self.ours, S::ROLE, number, self.addresses.clone());
        connection.send(&hello.into(), &[]).await?;
        loop {
            connection.vigil.patience = None;
            let request = connection.receive().await;
            connection.vigil.patience = Some(STALL_TIMEOUT);
            let served = match request {
                Ok(request) => self.serve(request, connection).await,
                Err(error) => Err(error),
            };
            if let Err(error) = served {
                if connection.doing().is_some() {
                    return Err(error);
                }
                connection.discard(connection.unread_bytes()).await?;
                connection.send(&Message::from(&error), &[]).await?;
            }
        }
    }

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        match request {
            Message::Ping(_) => {}
            Message::Retire(retire) => {
                for number in retire.connections {
                    let Some(gate) = self.open.lock().get(&number).cloned() else { continue };
                    gate.abort();
                    gate.drained().await;
                }
            }
            request => return self.service.serve(request, connection).await,
        }
        connection.send(&Done { count: 0 }.into(), &[]).await
    }
}

async fn receive_hello(connection: &mut Connection) -> Result<Hello> {
    let first = connection.receive().await?;
    let hello = Hello::try_from(first)
        .map_err(|other| Error::protocol(format!("{} came before a hello", other.name())))?;
    handshake::check_version(&hello)?;
    connection.stream().detach().map_err(|cause| Error::system("move a connection to its shard", cause))?;
    Ok(hello)
}

/// Says why a connection ends: in the log, and to the peer in its own protocol.
async fn turn_away<S: Service>(mut connection: Connection, error: &Error) {
    let is_between_frames = connection.unread_bytes() == 0 && !connection.is_mid_frame();
    let has_left = error.kind() == ErrorKind::Unreachable;
    if has_left && is_between_frames {
        return;
    }
    let (role, peer) = (S::ROLE, Address::from(connection.stream().peer_address()));
    let truncated = if has_left { " in the middle of a frame" } else { "" };
    warn_throttled!("{role} drops the connection from {peer}{truncated}: {error}");
    if error.kind() != ErrorKind::Protocol {
        return;
    }
    let farewell = async {
        let said = match connection.foreign {
            Some(FrameError::Http) => connection.send_bytes(HTTP_REFUSAL, &[]).await,
            Some(FrameError::Tls) => connection.send_bytes(TLS_REFUSAL, &[]).await,
            _ => connection.send(&Message::from(error), &[]).await,
        };
        let mut scratch = vec![0; 4096];
        let scratch = [Sink::from(&mut scratch[..])];
        while said.is_ok() && connection.stream().receive(&scratch).await.is_ok_and(|bytes| bytes > 0) {}
    };
    timeout(FAREWELL_TIMEOUT, farewell).await;
}
