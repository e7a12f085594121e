//! Registers a pool's memory with the backends, part by part. It is never open to RDMA peers, since the node drives
//! every transfer itself.

use std::sync::Arc;
use std::time::Duration;

use kvferry_dataplane::Dataplane;
use kvferry_memory::ByteSize;
use kvferry_rpc::{Backoff, Scope};
use kvferry_shard::{sleep, unblock, warn_throttled};
use kvferry_wire::{ErrorKind, Range};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Returns the pool's `prepare`. A part that is refused is tried again in the background.
pub(crate) fn registrar(
    dataplane: Arc<Dataplane>,
    scope: Scope,
    is_interleaved: bool,
) -> impl FnMut(Range) + Send + 'static {
    let mut first_address = None;
    move |part| {
        let origin = is_interleaved.then_some(*first_address.get_or_insert(part.address));
        match dataplane.register_pool(part, origin) {
            Err(error) if error.kind() != ErrorKind::Closed => {
                warn_throttled!(
                    "some of this node's memory is served over TCP until it can be registered: {error}"
                );
                let dataplane = dataplane.clone();
                scope.spawn(0, move || retry(dataplane, part, origin));
            }
            _ => {}
        }
    }
}

async fn retry(dataplane: Arc<Dataplane>, part: Range, origin: Option<u64>) {
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    loop {
        sleep(backoff.next_pause()).await;
        let dataplane = dataplane.clone();
        if unblock(move || dataplane.register_pool(part, origin)).await == Ok(Ok(())) {
            return tracing::info!("another {} of this node's memory is registered", ByteSize(part.length));
        }
    }
}
