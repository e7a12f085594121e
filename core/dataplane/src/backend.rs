//! What a way of moving bytes must implement.

use std::any::Any;
use std::ops::{self, Deref, DerefMut};
use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use kvferry_memory::{NumaNode, RemoteAccess};
use kvferry_metrics::Path;
use kvferry_rpc::{Call, Connection, LARGE_REQUEST_BYTES, Network, Peer, Scope};
use kvferry_wire::{Message, Range, Result, Status};

use crate::{Target, Transfer};

pub type Work<'a, T> = LocalBoxFuture<'a, Result<T>>;
/// `None` leaves a request to the other backends.
pub type Serving<'a> = Option<Work<'a, ()>>;

/// Work that has nothing to wait for.
pub fn done<'a, T: 'a>(value: T) -> Work<'a, T> {
    Box::pin(std::future::ready(Ok(value)))
}

/// One way to move bytes, for one client, node or engine.
///
/// Dropping one of its futures must stop all access to the local memory before the drop returns.
pub trait Backend: Any + Send + Sync {
    /// Says how it wants the transfer cut, or `None` if it does not serve this memory with this peer.
    fn plan<'a>(&'a self, transfer: &'a Transfer) -> Work<'a, Option<Plan>>;

    /// Moves these bytes of a transfer that it has planned. Several stripes run at once, on different threads.
    fn transfer<'a>(&'a self, transfer: &'a Transfer, stripe: ops::Range<u64>) -> Work<'a, Outcome>;

    /// Ends once no write that this backend gave up on can land at the peer any more.
    fn fence<'a>(&'a self, _call: &'a Call, _peer: &'a Peer) -> Work<'a, ()> {
        done(())
    }

    /// Serves a request and sends the reply, if a peer's backend of the same kind has made that request.
    fn expose<'a>(&'a self, _: &'a Message, _: Target<'a>, _: &'a mut Connection) -> Serving<'a> {
        None
    }

    /// Prepares all of the ranges for its devices, or none of them. It may block. The ranges overlap no others, and
    /// stay allocated until they are unregistered.
    fn register(&self, _ranges: &[(Range, RemoteAccess)]) -> Result<()> {
        Ok(())
    }

    /// Returns `Some` if its devices want all of a node's pool ready at the start, with the NUMA nodes to interleave
    /// the pool over.
    fn pool_nodes(&self) -> Option<Vec<NumaNode>> {
        None
    }

    /// As `register`, for a part of a pool that starts at the address `origin` and is interleaved as
    /// [`pool_nodes`](Self::pool_nodes) asks.
    fn register_pool(&self, part: Range, _origin: u64) -> Result<()> {
        self.register(&[(part, RemoteAccess::None)])
    }

    /// Takes back the ranges that start at these addresses. When it ends, no peer can touch them.
    fn unregister<'a>(&'a self, _addresses: &'a [u64]) -> LocalBoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Called once the endpoint's tasks have stopped. On return no device touches any memory.
    fn close(&self) {}

    /// Connects its devices to the peer if it has any, and returns whether they would move the bytes now.
    fn is_direct<'a>(&'a self, _call: &'a Call, _peer: &'a Arc<Peer>) -> Work<'a, bool> {
        done(false)
    }
}

/// How a backend wants a transfer cut into stripes.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The most stripes that run at once.
    pub workers: usize,
    /// A transfer is not cut to keep workers busy if the stripes would be smaller than this.
    pub least_stripe_bytes: u64,
    /// The largest stripe. `None` leaves that to the data plane.
    pub most_stripe_bytes: Option<u64>,
}

impl Plan {
    /// The plan of a backend whose threads copy the bytes: a stripe at a time on each shard.
    pub fn on_every_shard(network: &Network) -> Self {
        // A blocking caller's own thread is one of the workers, so even a lone shard makes two.
        let workers = network.shards.count().max(2);
        Self { workers, least_stripe_bytes: LARGE_REQUEST_BYTES, most_stripe_bytes: None }
    }
}

pub enum Outcome {
    /// `statuses` has one for each value of the stripe, and none for an engine's memory.
    Moved { path: Path, statuses: Vec<Status> },
    /// The next backend gets the stripe, except for so many bytes at its start that this path has moved.
    Declined { moved: Option<(Path, u64)> },
}

impl Outcome {
    pub const DECLINED: Self = Self::Declined { moved: None };
}

type Provider = Arc<dyn Fn(&Scope) -> Arc<dyn Backend> + Send + Sync>;

/// What clients, nodes and engines run on: a network for their requests, and the backends for their bytes.
#[derive(Clone)]
pub struct Stack {
    pub network: Network,
    /// The preferred one is last.
    providers: Vec<Provider>,
}

impl Stack {
    /// A stack with no backend, which can move no bytes yet.
    pub fn new(network: Network) -> Self {
        Self { network, providers: Vec::new() }
    }

    /// Adds a backend, which is preferred to those added before it. `attach` makes it for one endpoint, whose
    /// background tasks run in the scope.
    pub fn with(mut self, attach: impl Fn(&Scope) -> Arc<dyn Backend> + Send + Sync + 'static) -> Self {
        self.providers.push(Arc::new(attach));
        self
    }

    pub(crate) fn attach(&self, scope: &Scope) -> Vec<Arc<dyn Backend>> {
        self.providers.iter().rev().map(|attach| attach(scope)).collect()
    }
}

impl Deref for Stack {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl DerefMut for Stack {
    fn deref_mut(&mut self) -> &mut Network {
        &mut self.network
    }
}
