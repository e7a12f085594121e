//! The listening end.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvferry_metrics::CallMeter;
use kvferry_shard::{Gate, Pass, Sink, now, sleep, timeout, warn_throttled};
use kvferry_wire::{Body, Done, Error, ErrorKind, FrameError, Hello, Incarnation, Message, Result, Role};
use parking_lot::Mutex;

use crate::connection::STALL_TIMEOUT;
use crate::limiter::{Activity, ConnectionState, Permit};
use crate::{Address, Connection, Listener, Network, Scope, Tenant, alternates, handshake};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// Closing at once would reset the connection and could destroy the explanation on its way.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const HTTP_REFUSAL: &[u8] = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: 48\r\n\r\n\
    This port speaks kvferry's protocol, not HTTP.\r\n";
/// A fatal `handshake_failure` alert.
const TLS_REFUSAL: &[u8] = &[0x15, 0x03, 0x03, 0x00, 0x02, 0x02, 0x28];

pub trait Service: Send + Sync + 'static {
    const ROLE: Role;

    /// Reads the request's payload and sends its reply. After an error, the server reports it to the peer.
    fn serve(&self, request: Message, connection: &mut Connection) -> impl Future<Output = Result<()>>;

    /// A connection from this endpoint has opened, or closed.
    fn note_connection(&self, _peer: Incarnation, _is_open: bool) {}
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
    /// Listens at `bind`, unless the network's settings for [`Listening`](crate::Listening) say otherwise.
    pub fn start<S: Service>(network: &Network, bind: SocketAddr, service: Arc<S>) -> Result<Self> {
        if let Some(name) = network.admission.tenant().filter(|_| S::ROLE != Role::Engine) {
            let (role, admission) = (S::ROLE, &network.admission);
            let why = format!(
                "a {role} needs the cluster token, but {admission}, and that is the tenant {name:?}'s"
            );
            return Err(Error::new(ErrorKind::Denied, why));
        }
        let (listener, address) = network.listen(bind)?;
        network.admission.check_listener(S::ROLE, address)?;
        let scope = Scope::new("server", network.shards.clone());
        let addresses = alternates::to_announce(address);
        let host = Arc::new(Host {
            service,
            scope: scope.clone(),
            network: network.clone(),
            hello: Hello {
                role: Some(S::ROLE),
                addresses,
                ..handshake::dialler_hello(Incarnation::random(), 0)
            },
            accepted: AtomicU64::new(0),
            meter: CallMeter::for_server(&network.meters, S::ROLE),
            open: Mutex::default(),
        });
        let near = network.local.iter().flat_map(|local| local.listen(host.hello.incarnation));
        for listener in near.chain([listener]) {
            let host = host.clone();
            scope.spawn(0, move || host.accept_all(listener, address));
        }
        Ok(Self { address, scope })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// A port that the user has named may be forwarded to the one that is bound.
    pub fn announced_port(&self, named: u16) -> u16 {
        if named == 0 { self.address.port() } else { named }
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
    network: Network,
    hello: Hello,
    accepted: AtomicU64,
    meter: CallMeter,
    /// Each connection by its number, so that it can be retired from another of the same tenant.
    open: Mutex<HashMap<u64, Open>>,
}

#[derive(Clone)]
struct Open {
    gate: Arc<Gate>,
    tenant: Option<Tenant>,
}

/// An accepted connection.
struct Accepted {
    connection: Connection,
    state: Arc<ConnectionState>,
    /// Among the handshakes, and then among the connections.
    permit: Permit,
}

impl<S: Service> Host<S> {
    async fn accept_all(self: Arc<Self>, listener: Box<dyn Listener>, address: SocketAddr) {
        loop {
            match listener.accept().await {
                Ok(stream) => {
                    let state = Arc::<ConnectionState>::default();
                    let pass = state.gate.enter().expect("a new gate is open");
                    let permit = self.network.limiters.handshakes.enter(&state, 1).await;
                    let (host, accepted) =
                        (self.clone(), Accepted { connection: Connection::new(stream), state, permit });
                    self.scope.spawn(0, move || host.handshake(accepted, pass));
                    // Those that were evicted close their sockets before more are accepted.
                    futures_lite::future::yield_now().await;
                }
                Err(cause) => {
                    let role = S::ROLE;
                    warn_throttled!("{role} {address} cannot accept a connection: {cause}; see `ulimit -n`");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn handshake(self: Arc<Self>, mut accepted: Accepted, pass: Pass) {
        let silent = || Err(Error::protocol(format!("it sent no hello in {HELLO_TIMEOUT:?}")));
        let greeting =
            async { timeout(HELLO_TIMEOUT, self.greet(&mut accepted)).await.unwrap_or_else(silent) };
        match pass.stop().interrupt(greeting).await {
            None => {}
            Some(Err(error)) => _ = pass.stop().interrupt(self.reject(accepted.connection, &error)).await,
            Some(Ok((theirs, proof))) => {
                let (host, peer) = (self.clone(), theirs.incarnation);
                let shard = (peer.0 % (1 << 16)) as usize + usize::from(theirs.lane);
                self.scope.spawn(shard, move || host.serve_connection(accepted, pass, peer, proof));
            }
        }
    }

    /// Returns the dialler's hello and this end's proof.
    async fn greet(&self, accepted: &mut Accepted) -> Result<(Hello, Vec<u8>)> {
        let greeted = handshake::answer(&mut accepted.connection, &self.network.admission, S::ROLE).await?;
        accepted.connection.greeted();
        accepted.permit = self.network.limiters.connections.enter(&accepted.state, 1).await;
        let moved = accepted.connection.stream().detach();
        moved.map(|()| greeted).map_err(|cause| Error::system("move a connection to its shard", cause))
    }

    async fn serve_connection(
        self: Arc<Self>,
        accepted: Accepted,
        pass: Pass,
        peer: Incarnation,
        proof: Vec<u8>,
    ) {
        let Accepted { mut connection, state, permit: _permit } = accepted;
        let number = self.accepted.fetch_add(1, Relaxed) + 1;
        self.open.lock().insert(number, Open { gate: state.gate.clone(), tenant: connection.tenant.clone() });
        connection.headers = Some((self.network.limiters.headers.clone(), state.clone()));
        let hello = Hello { connection: number, proof, ..self.hello.clone() };
        self.service.note_connection(peer, true);
        let ended = pass.stop().interrupt(Box::pin(self.serve_all(&mut connection, &state, hello))).await;
        self.service.note_connection(peer, false);
        self.open.lock().remove(&number);
        drop(pass);
        if let Some(Err(error)) = ended {
            Box::pin(self.reject(connection, &error)).await;
        }
    }

    /// Ends with the error that ended the connection, unless it was evicted.
    async fn serve_all(
        &self,
        connection: &mut Connection,
        state: &ConnectionState,
        hello: Hello,
    ) -> Result<()> {
        connection.send(&hello, &[]).await?;
        let at_work = if connection.is_local() { Activity::Holding } else { Activity::Serving };
        while state.begin(Activity::Waiting) {
            (connection.watchdog.idle_timeout, connection.header_permit) = (None, None);
            let request = connection.receive().await;
            connection.watchdog.idle_timeout = Some(STALL_TIMEOUT);
            let served = match request {
                _ if !state.begin(at_work) => break,
                Ok(request) => self.serve(request, connection).await,
                Err(error) => Err(error),
            };
            if let Err(error) = served {
                if connection.doing.is_some() {
                    return Err(error);
                }
                let count = self.meter.note_failures(&error, 1);
                if error.kind() == ErrorKind::Unsupported {
                    let (role, peer) = (S::ROLE, Address::from(connection.stream().peer_address()));
                    warn_throttled!(
                        unknown_messages = count,
                        "{role} refuses a request from {peer}: {error}"
                    );
                }
                connection.discard(connection.unread_bytes()).await?;
                connection.send(&Message::from(&error), &[]).await?;
            }
        }
        Ok(())
    }

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        match request {
            Message::Ping(_) => {}
            Message::Retire(retire) => {
                for number in retire.connections {
                    let open = self.open.lock().get(&number).cloned();
                    let Some(Open { gate, .. }) = open.filter(|open| open.tenant == connection.tenant) else {
                        continue;
                    };
                    gate.abort();
                    gate.drained().await;
                }
            }
            request => {
                let started = is_timed(&request).then(now);
                self.service.serve(request, connection).await?;
                started.into_iter().for_each(|started| self.meter.note_duration(started));
                return Ok(());
            }
        }
        connection.send(&Done { count: 0 }, &[]).await
    }

    /// Says why a connection ends: in the log, and to the peer in its own protocol.
    async fn reject(&self, mut connection: Connection, error: &Error) {
        let is_between_frames = connection.unread_bytes() == 0 && !connection.is_mid_frame();
        let has_left = error.kind() == ErrorKind::Unreachable;
        if has_left && is_between_frames {
            return;
        }
        self.meter.note_failures(error, 1);
        let (role, peer) = (S::ROLE, Address::from(connection.stream().peer_address()));
        let truncated = if has_left { " in the middle of a frame" } else { "" };
        // Only the log says where this end's token is. The peer is a stranger.
        let explained = handshake::with_own_token(error.clone(), &self.network.admission);
        warn_throttled!("{role} drops the connection from {peer}{truncated}: {explained}");
        if !matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Unsupported | ErrorKind::Denied) {
            return;
        }
        let rejection = async {
            let said = match connection.foreign {
                Some(FrameError::Http) => connection.send_bytes(HTTP_REFUSAL, &[]).await,
                Some(FrameError::Tls) => connection.send_bytes(TLS_REFUSAL, &[]).await,
                _ => connection.send(&Message::from(error), &[]).await,
            };
            let mut scratch = vec![0; 4096];
            let scratch = [Sink::from(&mut scratch[..])];
            while said.is_ok() && connection.stream().receive(&scratch).await.is_ok_and(|bytes| bytes > 0) {}
        };
        timeout(REJECTION_TIMEOUT, rejection).await;
    }
}

/// Heartbeats are held on purpose, and would drown what clients wait for.
fn is_timed(request: &Message) -> bool {
    use Message::{Access, Claim, Commit, Hold, Lookup, Pull, Remove, Transfer};
    matches!(
        request,
        Lookup(_) | Claim(_) | Commit(_) | Remove(_) | Access(_) | Transfer(_) | Pull(_) | Hold(_)
    )
}
