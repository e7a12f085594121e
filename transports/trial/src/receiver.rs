//! The end that takes samples and compares them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_lock::{Mutex, MutexGuardArc};
use kvferry_dataplane::{Backend, Pieces};
use kvferry_memory::{Mapping, RemoteAccess};
use kvferry_rdma::Endpoint;
use kvferry_rpc::{Connection, Scope};
use kvferry_shard::{Sink, now, sleep, unblock};
use kvferry_wire::limits::{KIB, SAMPLE_BYTES, SAMPLE_LANES};
use kvferry_wire::{Done, Error, ErrorKind, NodeId, Range, RemoteDescriptor, Result, Sample};

use crate::pattern::count_wrong;

/// Samples over TCP are received in parts of this size, so that each is compared while it is in the CPU's cache.
const PART_BYTES: u64 = 256 * KIB;
const SLOT_LIFE: Duration = Duration::from_secs(5);

/// Registered memory for one lane's samples. No peer has a key to it.
struct Slot {
    memory: Mapping,
    used: Instant,
}

pub(crate) struct Receiver {
    pub(crate) id: NodeId,
    scope: Scope,
    slots: [Arc<Mutex<Option<Slot>>>; SAMPLE_LANES as usize],
}

impl Receiver {
    pub(crate) fn new(scope: &Scope) -> Self {
        Self { id: NodeId::random(), scope: scope.clone(), slots: Default::default() }
    }

    pub(crate) async fn serve(
        &self,
        sample: Sample,
        rdma: Option<Arc<Endpoint>>,
        connection: &mut Connection,
    ) -> Result<()> {
        if sample.to != self.id {
            let why =
                "another process answers there; it has restarted, or the address differs from host to host";
            return Err(Error::new(ErrorKind::Unreachable, why));
        }
        let Some(offer) = &sample.offer else {
            let count = receive(&sample, connection).await?;
            return connection.send(&Done { count }, &[]).await;
        };
        // A rail may take longer to fail than the sender waits for a silent host, so the sender is told of progress.
        let fetched = self.fetch(&sample, offer, rdma.ok_or_else(|| Error::invalid("it has no RDMA"))?);
        connection.answer(async { Ok(Done { count: fetched.await? }) }).await
    }

    async fn fetch(&self, sample: &Sample, remote: &RemoteDescriptor, rdma: Arc<Endpoint>) -> Result<u64> {
        let mut slot = self.slot(sample.lane, &rdma).await?;
        let Slot { memory, used } = slot.as_mut().expect("it has been filled");
        *used = now();
        let (bytes, all) = (&mut memory.as_mut_slice()[..sample.bytes as usize], 0..sample.bytes);
        let local = Pieces { sinks: vec![Sink::from(&mut *bytes)], ..Pieces::default() };
        if !rdma.transfer_exposed(remote, &[all], &local).await {
            return Err(Error::new(ErrorKind::Unreachable, "the rail failed under load"));
        }
        Ok(if sample.compare { count_wrong(bytes, sample.start.into()) } else { 0 })
    }

    async fn slot(&self, lane: u8, rdma: &Arc<Endpoint>) -> Result<MutexGuardArc<Option<Slot>>> {
        let mut slot = self.slots[usize::from(lane)].lock_arc().await;
        if slot.is_some() {
            return Ok(slot);
        }
        let (rdma, scope) = (rdma.clone(), self.scope.clone());
        // The thread finishes even if the request is dropped, so registered memory always gets its task that frees it.
        let fill = move || {
            let memory = Mapping::new(SAMPLE_BYTES)?;
            let whole = Range { address: memory.address(), length: SAMPLE_BYTES };
            rdma.register(&[(whole, RemoteAccess::None)])?;
            *slot = Some(Slot { memory, used: now() });
            let kept = MutexGuardArc::source(&slot).clone();
            scope.spawn(0, move || free_when_idle(kept, rdma));
            Ok(slot)
        };
        unblock(fill).await?
    }
}

async fn free_when_idle(slot: Arc<Mutex<Option<Slot>>>, rdma: Arc<Endpoint>) {
    loop {
        sleep(SLOT_LIFE).await;
        if let Some(idle) = slot.lock().await.take_if(|slot| now() - slot.used >= SLOT_LIFE) {
            return rdma.unregister(&[idle.memory.address()]).await;
        }
    }
}

async fn receive(sample: &Sample, connection: &mut Connection) -> Result<u64> {
    let (mut buffer, mut wrong) = (vec![0; sample.bytes.min(PART_BYTES) as usize], 0);
    for at in (0..sample.bytes).step_by(PART_BYTES as usize) {
        let bytes = &mut buffer[..PART_BYTES.min(sample.bytes - at) as usize];
        connection.receive_payload(&[Sink::from(&mut *bytes)]).await?;
        wrong += if sample.compare { count_wrong(bytes, u64::from(sample.start) + at) } else { 0 };
    }
    Ok(wrong)
}
