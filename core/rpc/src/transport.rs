//! What a transport must provide.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::LocalBoxFuture;
use kvferry_metrics::Meters;
use kvferry_shard::{Shards, Sink, Socket, Source};
use kvferry_wire::{Incarnation, Result};

use crate::{Admission, Limiters, Listening};

/// A way to make reliable, ordered streams between endpoints.
pub trait Transport: Send + Sync {
    fn name(&self) -> &'static str;
    /// Binds at once, so that an address is never announced before it is ours. Gives that address.
    fn listen(&self, address: SocketAddr) -> Result<(Box<dyn Listener>, SocketAddr)>;
    /// As [`listen`](Self::listen), but gives `None` at once if the port is taken.
    fn listen_if_free(&self, address: SocketAddr) -> Result<Option<(Box<dyn Listener>, SocketAddr)>>;
    fn connect(&self, address: SocketAddr) -> LocalBoxFuture<'_, io::Result<Box<dyn Stream>>>;
}

/// Makes streams between the processes of one host.
///
/// A dialler first greets its peer over the usual transport, and so learns its incarnation. If something on this host
/// listens under that name, it is the same process, and the dialler moves over.
pub trait LocalTransport: Send + Sync {
    /// Says in the log why it has fewer listeners than it should.
    fn listen(&self, name: Incarnation) -> Vec<Box<dyn Listener>>;

    /// Returns `None` if that process is not on this host, and an error if it is but cannot be reached. The new stream
    /// has the addresses of `tcp`, which leads to the same process.
    fn connect(&self, name: Incarnation, tcp: &dyn Stream) -> Result<Option<Box<dyn Stream>>>;
}

pub trait Listener: Send {
    fn accept(&self) -> LocalBoxFuture<'_, io::Result<Box<dyn Stream>>>;
}

/// Dropping one of its futures must stop all access to the pieces before the drop returns. A failure that has an
/// [`Error`](kvferry_wire::Error) inside reaches the caller as that. A send and a receive are never in flight together.
pub trait Stream: Any + Send {
    fn local_address(&self) -> SocketAddr;
    fn peer_address(&self) -> SocketAddr;
    /// Sends some of the bytes, and gives their number.
    fn send<'a>(&'a self, pieces: &'a [Source<'a>]) -> LocalBoxFuture<'a, io::Result<usize>>;
    /// Receives some bytes, and gives their number. Zero means that the peer has closed.
    fn receive<'a>(&'a self, pieces: &'a [Sink<'a>]) -> LocalBoxFuture<'a, io::Result<usize>>;
    /// Whether an idle stream is still open, as far as is known without waiting.
    fn is_open(&self) -> bool;
    /// Prepares it for use on another thread.
    fn detach(&self) -> io::Result<()>;
    /// Makes the drop discard whatever has not been sent yet.
    fn reset(&self);

    /// A count that changes while bytes cross the link, even if no send or receive has returned yet.
    fn progress(&self) -> u64 {
        0
    }

    /// Its socket, if payloads are to be spliced into that.
    fn socket(&self) -> Option<&Socket> {
        None
    }

    /// Whether a [`LocalTransport`] has made it.
    fn is_local(&self) -> bool {
        false
    }
}

/// What every endpoint runs on.
#[derive(Clone)]
pub struct Network {
    pub shards: Shards,
    pub transport: Arc<dyn Transport>,
    pub local: Option<Arc<dyn LocalTransport>>,
    /// A server that is given one interface's address listens on the others too, so that peers have alternate addresses.
    pub listens_everywhere: bool,
    pub listening: Listening,
    /// With a token, every connection starts with both ends showing that they have it.
    pub admission: Admission,
    /// The process is a node and nothing else, so it has no other memory that a tenant could reach by guessing RDMA's keys.
    pub is_dedicated: bool,
    pub limiters: Arc<Limiters>,
    pub meters: Arc<Meters>,
}

impl Network {
    pub fn new(shards: Shards, transport: Arc<dyn Transport>, admission: Admission) -> Self {
        let (local, listens_everywhere, listening, is_dedicated, limiters, meters) = Default::default();
        Self {
            shards,
            transport,
            local,
            listens_everywhere,
            listening,
            admission,
            is_dedicated,
            limiters,
            meters,
        }
    }

    /// A shard's own number. Any other thread keeps to one shard, whose connections are then warm, and threads differ.
    pub fn home_shard(&self) -> usize {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static HOME: usize = THREADS.fetch_add(1, Relaxed));
        self.shards.current().unwrap_or_else(|| HOME.with(|home| *home) % self.shards.count())
    }
}
