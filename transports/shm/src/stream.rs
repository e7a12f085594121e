//! A connection to a process on this host.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use kvferry_memory::PoolView;
use kvferry_rpc::{Connection, Stream};
use kvferry_shard::{Sink, Socket, Source};
use kvferry_wire::{Declined, Error, Range, Result};

use crate::files::File;
use crate::memory::Process;
use crate::pools::Pools;

/// Unlike TCP's, this buffer does not grow by itself. The kernel lowers it to `net.core.wmem_max`.
const SEND_BUFFER_BYTES: usize = 1 << 20;

pub(crate) struct UnixStream {
    pub(crate) socket: Socket,
    process: Process,
    /// This end's address and the peer's.
    ends: (SocketAddr, SocketAddr),
    pub(crate) pools: Arc<Pools>,
    /// The peer's pool, which stays mapped while any connection has it.
    pub(crate) pool: OnceCell<Arc<PoolView>>,
    /// If that is a pool file: this connection's own descriptor of it, which holds the locks of its writes.
    pub(crate) pool_file: OnceCell<File>,
    /// At a node: a pidfd of the client's process.
    pub(crate) watched: OnceCell<File>,
    /// At a client: whether the node has one of this process.
    pub(crate) is_watched: Cell<bool>,
}

impl UnixStream {
    /// Fails if the peer is another user's, who must get no access to this process's memory.
    pub(crate) fn new(socket: Socket, ends: (SocketAddr, SocketAddr), pools: Arc<Pools>) -> Result<Self> {
        let failed = |cause| Error::system("set up a Unix socket", cause);
        let (process, theirs) = Process::behind(&socket).map_err(failed)?;
        let ours = rustix::process::geteuid().as_raw();
        if theirs != ours {
            let message =
                format!("it runs as user {theirs} and this process as {ours}; run both as one user");
            return Err(Error::invalid(message));
        }
        socket.set_send_buffer_size(SEND_BUFFER_BYTES).map_err(failed)?;
        let (pool, pool_file, watched, is_watched) = Default::default();
        Ok(Self { socket, process, ends, pools, pool, pool_file, watched, is_watched })
    }

    pub(crate) fn of(connection: &Connection) -> Result<&Self> {
        let stream: &dyn Any = connection.stream();
        stream.downcast_ref().ok_or_else(|| Error::protocol("that request works only within one host"))
    }

    /// Copies these ranges of the peer's memory, while the stream stays open. The ranges are as long as the sinks.
    pub(crate) async fn read(&self, from: &[Range], into: &[Sink<'_>]) -> Result<(), Declined> {
        self.process.read(from, into, || self.is_open()).await
    }

    /// From now on, whatever the peer sends fails at its end.
    pub(crate) fn refuse_input(&self) {
        let outcome = self.socket.shutdown(Shutdown::Read);
        if let Some(cause) = outcome.err().filter(|cause| cause.kind() != io::ErrorKind::NotConnected) {
            tracing::error!("cannot shut a Unix socket: {cause}; allow shutdown in the seccomp profile");
            // Going on would let the peer take other bytes for its value.
            std::process::abort();
        }
    }
}

impl Stream for UnixStream {
    fn local_address(&self) -> SocketAddr {
        self.ends.0
    }

    fn peer_address(&self) -> SocketAddr {
        self.ends.1
    }

    fn send<'a>(&'a self, pieces: &'a [Source<'a>]) -> LocalBoxFuture<'a, io::Result<usize>> {
        Box::pin(self.socket.send(pieces))
    }

    fn receive<'a>(&'a self, pieces: &'a [Sink<'a>]) -> LocalBoxFuture<'a, io::Result<usize>> {
        Box::pin(self.socket.receive(pieces))
    }

    fn is_open(&self) -> bool {
        self.socket.is_quiet()
    }

    fn detach(&self) -> io::Result<()> {
        self.socket.detach()
    }

    /// Closing would not tell the peer while a child that has just been spawned still has the socket.
    fn reset(&self) {
        // It fails only on a socket that is already broken.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn is_local(&self) -> bool {
        true
    }
}
