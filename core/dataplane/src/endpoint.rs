//! One endpoint's backends and registered memory.

use std::any::Any;
use std::sync::Arc;

use kvferry_memory::{NumaNode, Region, Regions, RemoteAccess};
use kvferry_metrics::TrafficMeter;
use kvferry_rpc::Scope;
use kvferry_shard::block_on;
use kvferry_wire::{Range, Result};
use parking_lot::Mutex;

use crate::{Backend, Stack};

pub struct Dataplane {
    /// In order of preference.
    pub(crate) backends: Vec<Arc<dyn Backend>>,
    pub(crate) regions: Regions,
    pub(crate) initiated: TrafficMeter,
    /// The bytes that it has moved as the target.
    pub served: TrafficMeter,
    scope: Scope,
    /// Keeps the regions and the backends' copies of them in step.
    changing: Mutex<()>,
}

impl Dataplane {
    /// The two roles label the bytes that it moves as the initiator and as the target.
    pub fn new(stack: &Stack, scope: &Scope, [initiator, target]: [&str; 2]) -> Self {
        Self {
            backends: stack.attach(scope),
            regions: Regions::default(),
            initiated: TrafficMeter::new(&stack.meters, initiator),
            served: TrafficMeter::new(&stack.meters, target),
            scope: scope.clone(),
            changing: Mutex::default(),
        }
    }

    /// Registers all of them or none.
    pub fn register(&self, regions: Vec<Region>) -> Result<()> {
        let (_open, _changing) = (self.scope.enter()?, self.changing.lock());
        let ranges: Vec<_> = regions.iter().map(|region| (region.range(), region.access())).collect();
        self.regions.register(regions)?;
        self.prepare(&starts(&ranges), |backend| backend.register(&ranges)).or_else(|error| {
            block_on(self.regions.unregister(&starts(&ranges)))??;
            Err(error)
        })
    }

    /// See [`Backend::pool_nodes`].
    pub fn pool_nodes(&self) -> Option<Vec<NumaNode>> {
        self.backends.iter().find_map(|backend| backend.pool_nodes())
    }

    /// Registers a part of a node's pool with the backends alone, since peers cannot address it. `origin` is the start of
    /// a pool that is interleaved over the [`pool_nodes`](Self::pool_nodes). The memory must stay allocated until
    /// [`close`](Self::close).
    pub fn register_pool(&self, part: Range, origin: Option<u64>) -> Result<()> {
        self.prepare(&[part.address], |backend| match origin {
            Some(origin) => backend.register_pool(part, origin),
            None => backend.register(&[(part, RemoteAccess::None)]),
        })
    }

    /// Registers the ranges that start at these addresses with every backend, or with none.
    fn prepare(&self, addresses: &[u64], register: impl Fn(&dyn Backend) -> Result<()>) -> Result<()> {
        for (index, backend) in self.backends.iter().enumerate() {
            if let Err(error) = register(&**backend) {
                block_on(unregister_from(&self.backends[..index], addresses))?;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Takes back the regions that start at these addresses. On return no peer can touch them any more.
    pub fn unregister(&self, addresses: &[u64]) -> Result<()> {
        let (_open, _changing) = (self.scope.enter()?, self.changing.lock());
        block_on(async {
            // A region may own its memory, which must outlast the backends' use of it.
            let _regions = self.regions.unregister(addresses).await?;
            unregister_from(&self.backends, addresses).await;
            Ok(())
        })?
    }

    /// Returns its backend of this type, for diagnostics that know one.
    pub fn backend<B: Backend>(&self) -> Option<Arc<B>> {
        self.backends
            .iter()
            .find_map(|backend| (backend.clone() as Arc<dyn Any + Send + Sync>).downcast().ok())
    }

    /// Call it once the scope is closed. On return no device touches any memory.
    pub fn close(&self) {
        if self.scope.process().is_current() {
            self.backends.iter().for_each(|backend| backend.close());
        }
    }
}

async fn unregister_from(backends: &[Arc<dyn Backend>], addresses: &[u64]) {
    for backend in backends {
        backend.unregister(addresses).await;
    }
}

fn starts(ranges: &[(Range, RemoteAccess)]) -> Vec<u64> {
    ranges.iter().map(|(range, _)| range.address).collect()
}
