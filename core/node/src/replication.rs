//! Fetching values from other nodes, for memory or for the disk, when the master says so.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc;
use futures_lite::StreamExt;
use futures_util::future::join_all;
use kvferry_dataplane::{Payload, Span, Values};
use kvferry_memory::{Allocation, Buffers};
use kvferry_rpc::{Call, Priority, RequestOptions};
use kvferry_shard::{now, sleep, timeout, warn_throttled};
use kvferry_wire::{Copied, ErrorKind, Move, NodeId, NodeInfo, ReplicationTask, Result, Status, Version};

use crate::service::{NodeState, REPORT_PAUSE, ROOM_TIMEOUT};
use crate::table::{Object, PutOptions};

/// The master then tries another source, or another node.
const SOURCE_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Time for the largest value on a slow link.
const FETCH_TIMEOUT: Duration = Duration::from_secs(3600);

/// A replication task, with the membership in which it was given.
pub(crate) struct Assignment {
    pub(crate) node: NodeId,
    pub(crate) epoch: u64,
    pub(crate) replication: ReplicationTask,
}

impl NodeState {
    /// A master gives the next only when it has the last one's report, unless it is a new master.
    pub(crate) async fn replicate_all(
        self: Arc<Self>,
        call: Call,
        mut assignments: mpsc::UnboundedReceiver<Assignment>,
    ) {
        let mut next = assignments.next().await;
        while let Some(assignment) = next {
            let done = async {
                self.replicate(&call, assignment).await;
                std::future::pending().await
            };
            next = futures_lite::future::or(assignments.next(), done).await;
        }
    }

    async fn replicate(&self, call: &Call, Assignment { node, epoch, replication }: Assignment) {
        if replication.moves.contains(&Move::Spill) {
            self.await_short_backlog().await;
        }
        let fetches = (0..).zip(&replication.nodes).map(async |(source, info)| {
            let rooms = self.allocate(&replication, source).await;
            self.fetch(call, &replication, rooms, info).await.unwrap_or_else(|error| {
                warn_throttled!("cannot copy values here: {error}");
                Vec::new()
            })
        });
        let versions = join_all(fetches).await.concat();
        let report = Copied { node, epoch, replication: replication.number, versions };
        while self.report(call, report.clone()).await.is_err_and(|it| it.kind() != ErrorKind::NotFound) {
            sleep(REPORT_PAUSE).await;
        }
    }

    /// Gives the versions that the node now has.
    async fn fetch(
        &self,
        call: &Call,
        replication: &ReplicationTask,
        (indexes, rooms): (Vec<usize>, Vec<Allocation>),
        source: &NodeInfo,
    ) -> Result<Vec<Version>> {
        let mut values = Values::to_read(source.id);
        for &index in &indexes {
            let value = replication.values[index];
            let span = Span { offset: 0, length: value.size, local: values.bytes() };
            values.add((&[], replication.keys.get(index)), value, [span]);
        }
        let (rooms, peer) = (Arc::new(rooms), self.nodes.get(&self.masters.address_of(source)?));
        let options = RequestOptions::with_idle_timeout(SOURCE_IDLE_TIMEOUT);
        let transfers = vec![(peer, RequestOptions { priority: Priority::Background, ..options }, values)];
        let call = call.renewed(FETCH_TIMEOUT);
        let payload = Arc::new(Payload::Receive(Buffers::of_allocations(&rooms)?));
        // A new master's task replaces this one, whose stripes on other shards must then free their room.
        let _cancel = call.cancel_on_drop();
        let moved = self.dataplane.move_values(&call, &payload, transfers).await;
        drop(payload);
        let statuses = moved.into_iter().flatten().collect::<Result<Vec<_>>>()?;
        let rooms = Arc::into_inner(rooms).expect("the transfer has ended");

        let (mut table, mut adopted) = (self.table.lock(), Vec::new());
        for ((index, memory), status) in indexes.into_iter().zip(rooms).zip(statuses) {
            let (key, version) = (replication.keys.get(index).into(), replication.values[index].version);
            let options = PutOptions { pin: replication.pins[index], replicas: replication.replicas[index] };
            if status == Status::Ok && table.adopt(version, Object { key, options, memory }) {
                adopted.push(version);
                if let Some(disk) = self.disk.as_ref().filter(|_| replication.moves[index] == Move::Spill) {
                    table.spill(version).into_iter().for_each(|object| disk.spill(version, object));
                }
            }
        }
        Ok(adopted)
    }

    /// Returns the indexes of one source's values, and room for each. Leaves out those whose room readers still hold.
    async fn allocate(&self, replication: &ReplicationTask, source: u32) -> (Vec<usize>, Vec<Allocation>) {
        let (give_up, mut rooms) = (now() + ROOM_TIMEOUT, Vec::new());
        for index in (0..replication.values.len()).filter(|index| replication.sources[*index] == source) {
            loop {
                let release = self.pool.next_release();
                if let Some(room) = self.pool.allocate(replication.values[index].size) {
                    rooms.push((index, room));
                    break;
                }
                if timeout(give_up.saturating_duration_since(now()), release).await.is_none() {
                    break;
                }
            }
        }
        rooms.into_iter().unzip()
    }
}
