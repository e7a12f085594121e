//! Loading a put's first bytes into this core's cache, while its thread waits to learn where they go.
//!
//! A copy spends most of its time on loads, which that cache serves soonest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kvferry_shard::{Chore, own_cache_bytes};
use kvferry_wire::limits::KIB;

use crate::payload::Payload;

/// Fewer bytes are copied before much of them could be loaded.
const LEAST_BYTES: u64 = 64 * KIB;
/// A reply waits for the end of a step.
const STEP_BYTES: u64 = 32 * KIB;

/// It goes on from where the last one for this payload has stopped.
pub(crate) fn warm(payload: &Arc<Payload>) -> Option<Chore> {
    let Payload::Put { buffers, .. } = &**payload else { return None };
    // More would push the first bytes out again.
    let end = buffers.total_bytes().min(own_cache_bytes() / 2);
    let payload = (end >= LEAST_BYTES && buffers.is_on_host()).then(|| payload.clone())?;
    Some(Chore::new(move || {
        let Payload::Put { buffers, warm_bytes, .. } = &*payload else { return };
        let start = warm_bytes.load(Relaxed);
        let bytes = start..end.min(start + STEP_BYTES);
        warm_bytes.store(bytes.end, Relaxed);
        buffers.prefetch(bytes);
    }))
}
