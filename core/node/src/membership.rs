//! A node's side of its membership: joining, its inventory, heartbeats and orders.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_channel::mpsc::UnboundedSender;
use futures_lite::future::yield_now;
use kvferry_metrics::Direction;
use kvferry_rpc::{Backoff, Call, RequestOptions};
use kvferry_shard::{HostId, now, sleep};
use kvferry_wire::{
    Done, ErrorKind, Inventory, Join, Joined, Leave, Message, Move, NodeId, NodeInfo, Orders, Poll, Reply,
    Result, Version, limits,
};

use crate::continuity::Continuity;
use crate::disk::Disk;
use crate::replication::Assignment;
use crate::service::NodeState;
use crate::table::SLICE;

/// How long a poll waits for the disk to erase what was removed, unless the TTL is too short for that.
const ERASE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const ENTRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Membership {
    state: Arc<NodeState>,
    replicator: UnboundedSender<Assignment>,
    promoter: UnboundedSender<Vec<Version>>,
    /// How the node describes itself. Each join takes the id from the table, since a new table has a new one.
    info: NodeInfo,
    host: HostId,
    /// What its pool file goes by in this membership, or `NONE` if it has none.
    pool_name: NodeId,
    continuity: Continuity,
    /// The epoch of the master that last took this node in, or zero if none has since the node was empty.
    epoch: u64,
    /// The epoch of the last master whose removals have all been carried out here. It is zero when `epoch` is.
    current_epoch: u64,
    is_member: bool,
    ttl: Duration,
    obeyed: u64,
    replication: u64,
    fencing: u64,
    removal_epoch: u64,
    expelled: VecDeque<NodeId>,
    /// When this task last ran. It never waits for more than half a TTL, so a longer gap is a pause.
    last_awake: Instant,
    was_paused: bool,
}

/// Retries a step of a node's start, since a master that answers may still be taking over, or be replaced.
pub(crate) async fn until_served<T>(
    call: &Call,
    give_up: Instant,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    use ErrorKind::{NotFound, Timeout, Unreachable};
    let mut has_waited = false;
    loop {
        match attempt().await {
            Err(error) if matches!(error.kind(), Unreachable | Timeout | NotFound) && now() < give_up => {
                if !std::mem::replace(&mut has_waited, true) {
                    tracing::info!("this node waits to join: {error}");
                }
                call.pause(ENTRY_PAUSE).await.map_err(|_| error)?
            }
            outcome => return outcome,
        }
    }
}

fn new_pool_name(state: &NodeState) -> NodeId {
    if state.index.is_some() { NodeId::random() } else { NodeId::NONE }
}

impl Membership {
    pub(crate) fn new(
        state: Arc<NodeState>,
        replicator: UnboundedSender<Assignment>,
        promoter: UnboundedSender<Vec<Version>>,
        info: NodeInfo,
    ) -> Self {
        Self {
            pool_name: new_pool_name(&state),
            state,
            replicator,
            promoter,
            info,
            host: HostId::current(),
            continuity: Continuity::default(),
            epoch: 0,
            current_epoch: 0,
            is_member: false,
            // The master's answer to the join replaces this.
            ttl: Duration::from_secs(10),
            obeyed: 0,
            replication: 0,
            fencing: 0,
            removal_epoch: 0,
            expelled: VecDeque::new(),
            last_awake: now(),
            was_paused: false,
        }
    }

    /// Stays a member until it leaves, through every outage of the master.
    pub(crate) async fn keep(mut self, call: Call) {
        let mut outage: Option<Backoff> = None;
        while !self.state.has_left.load(SeqCst) {
            let outcome = if self.is_member { self.poll(&call).await } else { self.enter(&call).await };
            match outcome {
                Ok(()) if outage.take().is_some() => {
                    tracing::info!("node {} has its master again", self.info.address)
                }
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Closed => return,
                Err(error) if error.kind() == ErrorKind::NotFound && self.is_member => self.is_member = false,
                Err(error) => {
                    let backoff = outage.get_or_insert_with(|| {
                        tracing::warn!(
                            "node {} keeps its values and waits for its master: {error}",
                            self.info.address
                        );
                        Backoff::new(self.ttl / 1000, self.ttl.min(Duration::from_secs(10)) / 40)
                    });
                    sleep(backoff.next_pause()).await;
                }
            }
        }
    }

    /// Joins, reports what the node holds, and takes the first orders.
    pub(crate) async fn enter(&mut self, call: &Call) -> Result<()> {
        // A node that slept through a whole TTL may have been expelled by a master that is gone by now.
        self.note_awake();
        if self.was_paused {
            self.start_afresh("it was paused for longer than its TTL").await;
        }
        let state = self.state.clone();
        // The master would have to judge this node's memory and its disk from different epochs, which it cannot.
        let is_behind =
            self.inherited_pool().is_some() || state.disk.as_ref().and_then(Disk::inherited).is_some();
        if self.epoch != 0 && is_behind {
            self.start_afresh("it lost its master before its disk or its pool file had caught up").await;
        }
        let mut listed_in = state.listed_in.lock().await;
        while let Err(error) = self.join(call).await {
            let why = "it was out of touch while keys may have been removed";
            match state.disk.as_ref().filter(|disk| disk.inherited().is_some()) {
                _ if error.kind() != ErrorKind::NotFound => return Err(error),
                _ if self.epoch != 0 => self.start_afresh(why).await,
                Some(disk) => disk.give_up(why),
                None => return Err(error),
            }
        }
        *listed_in = self.epoch;
        self.list(call, |after| state.table.lock().inventory(after, SLICE)).await?;
        if let Some(disk) = &state.disk {
            let node = state.table.lock().id();
            self.list(call, |after| disk.inventory(node, after)).await?;
        }
        drop(listed_in);
        self.poll(call).await?;
        self.is_member = true;
        Ok(())
    }

    async fn list(&mut self, call: &Call, next: impl Fn(Option<Version>) -> Inventory) -> Result<()> {
        let mut after = None;
        loop {
            let inventory = next(after);
            let Some(last) = inventory.values.last() else { return Ok(()) };
            after = Some(last.version);
            self.ask::<Done>(call, inventory).await?;
        }
    }

    fn disk_name(&self) -> NodeId {
        self.state.disk.as_ref().map_or(NodeId::NONE, Disk::name)
    }

    /// The pool file's previous name and its epoch, until the file has caught up under its present name.
    fn inherited_pool(&self) -> Option<(NodeId, u64)> {
        let (name, epoch) = self.state.index.as_ref()?.stamp()?;
        (NodeId(name) != self.pool_name).then_some((NodeId(name), epoch))
    }

    async fn join(&mut self, call: &Call) -> Result<()> {
        let id = self.state.table.lock().id();
        let inherited = self.state.disk.as_ref().and_then(Disk::inherited);
        let (inherited_pool, pool_epoch) = self.inherited_pool().unwrap_or_default();
        let request = Join {
            node: NodeInfo { id, ..self.info.clone() },
            capacity: self.state.capacity_bytes(),
            last_epoch: self.epoch,
            expelled: self.expelled.iter().copied().collect(),
            current_epoch: inherited.map_or(self.current_epoch, |stamp| stamp.epoch),
            removal_epoch: self.removal_epoch,
            version: env!("CARGO_PKG_VERSION").into(),
            disk: self.disk_name(),
            inherited_disk: inherited.map_or(NodeId::NONE, |stamp| stamp.disk),
            machine: self.host.machine,
            network: self.host.network,
            is_continuous: self.continuity.is_unbroken(),
            largest_spill: self.state.disk.as_ref().map_or(0, |disk| disk.largest_bytes),
            has_lapsed: now() >= *self.state.serving_until.lock(),
            pool: self.pool_name,
            inherited_pool,
            pool_epoch,
        };
        let Joined { epoch, floor, ttl_ms, needs_continuity, uptime_ms, requires_spill, takes_pool } =
            self.ask(call, request).await?;
        if needs_continuity
            && !self.continuity.reaches(now(), Duration::from_millis(uptime_ms.min(u32::MAX.into())))
        {
            let why = "its master has no record of the time in which it was out of touch";
            // Otherwise the master would take the disk back, as a disk that has only just left it.
            self.state.disk.iter().for_each(|disk| disk.give_up(why));
            self.state.index.iter().for_each(|index| index.set_stamp(None));
            self.start_afresh(why).await;
            self.ask::<Done>(call, Leave { node: id }).await?;
            return Box::pin(self.join(call)).await;
        }
        if inherited_pool != NodeId::NONE && !takes_pool {
            tracing::warn!(
                "node {} empties its pool file: the master cannot tell what was removed meanwhile",
                self.info.address
            );
            self.drop_values().await;
        }
        self.state.disk.iter().for_each(|disk| disk.require_spill(requires_spill));
        if self.epoch == 0 {
            self.current_epoch = epoch;
        }
        if epoch != self.epoch {
            self.continuity.note_joining();
            (self.epoch, self.obeyed, self.replication, self.fencing) = (epoch, 0, 0, 0);
        }
        self.ttl = Duration::from_millis(ttl_ms.min(u32::MAX.into()));
        self.state.table.lock().raise_floor(Version { epoch, sequence: floor });
        Ok(())
    }

    async fn poll(&mut self, call: &Call) -> Result<()> {
        let (node, capacity) = (self.state.table.lock().id(), self.state.capacity_bytes());
        let request = Poll {
            node,
            epoch: self.epoch,
            capacity,
            obeyed: self.obeyed,
            fencing: self.fencing,
            replication: self.replication,
            sent_bytes: self.state.dataplane.served.bytes(Direction::Sent),
            received_bytes: self.state.dataplane.served.bytes(Direction::Received),
            disk: self.disk_name(),
        };
        let asked = now();
        let orders: Orders = self.ask(call, request).await?;
        // An answer may have waited in the socket through a pause.
        let heard = now().min(asked + self.held());
        self.continuity.note_answer(heard, self.held());
        self.apply_orders(&orders).await;
        self.state.table.lock().raise_floor(Version { epoch: self.epoch, sequence: orders.floor });
        (self.obeyed, self.fencing) = (orders.position, orders.fencing);
        self.removal_epoch = self.removal_epoch.max(orders.removal_epoch);
        if orders.is_current {
            self.continuity.note_caught_up(heard, self.held());
            // This master has taken in what the node knew, and its epoch may be less than an earlier one's.
            (self.current_epoch, self.removal_epoch) = (self.epoch, orders.removal_epoch);
            self.state.disk.iter().for_each(|disk| disk.note_caught_up(self.current_epoch));
            self.state.index.iter().for_each(|index| index.set_stamp(Some((self.pool_name.0, self.epoch))));
        }
        if let Some(replication) = orders.replication {
            self.replication = replication.number;
            self.state.table.lock().expect(&replication.values);
            // The replicator only stops together with this task.
            let _ = self.replicator.unbounded_send(Assignment { node, epoch: self.epoch, replication });
        }
        // Orders that waited in the socket through the pause prove nothing.
        self.was_paused &= now() >= *self.state.serving_until.lock();
        for id in orders.expelled {
            self.expelled.retain(|known| *known != id);
            self.expelled.push_back(id);
        }
        self.expelled.drain(..self.expelled.len().saturating_sub(limits::EXPULSIONS as usize));
        Ok(())
    }

    async fn apply_orders(&self, orders: &Orders) {
        let (disk, mut promoted, mut expected) = (self.state.disk.as_ref(), Vec::new(), Vec::new());
        for (versions, moves) in orders.drops.chunks(SLICE).zip(orders.moves.chunks(SLICE)) {
            // The table stays locked, so that a reader finds a value either in memory or on the disk.
            let mut table = self.state.table.lock();
            for (&version, what) in versions.iter().zip(moves) {
                match (what, disk) {
                    (Move::Spill, Some(disk)) => {
                        table.spill(version).into_iter().for_each(|it| disk.spill(version, it))
                    }
                    (Move::Promote, Some(_)) => {
                        table.begin_promotion(version);
                        promoted.push(version);
                    }
                    (Move::Prefetch, _) => expected.push(version),
                    _ => {
                        table.drop_version(version);
                        disk.iter().for_each(|disk| disk.drop_version(version));
                    }
                }
            }
        }
        if !promoted.is_empty() {
            // The promoter only stops together with this task.
            let _ = self.promoter.unbounded_send(promoted);
        }
        if let Some(disk) = disk {
            disk.prefetch(&self.state.pool, &expected);
            disk.await_erasures(ERASE_TIMEOUT.min(self.ttl / 3)).await;
        }
    }

    /// Asks the master. Every answer shows that the node is a member for one TTL from when it asked.
    async fn ask<R: Reply>(&mut self, call: &Call, request: impl Into<Message>) -> Result<R> {
        let (asked, request) = (self.note_awake(), request.into());
        let held = self.held();
        // A master that loses its power closes no connection, and the next may be waiting already.
        let idle_timeout = matches!(request, Message::Poll(_)).then_some(held + POLL_IDLE_TIMEOUT);
        let options = RequestOptions { held, idle_timeout, ..RequestOptions::default() };
        let outcome = self.state.masters.ask(&call.renewed(self.ttl / 2), options, request).await;
        self.note_awake();
        match &outcome {
            Ok(_) => *self.state.serving_until.lock() = asked + self.ttl,
            Err(error) if error.kind() == ErrorKind::Unreachable && self.state.masters.refuses() => {
                self.continuity.note_refusal(now(), held)
            }
            Err(_) => {}
        }
        outcome
    }

    /// The longest that the master holds a poll.
    fn held(&self) -> Duration {
        (self.ttl / 10).min(Duration::from_secs(1))
    }

    fn note_awake(&mut self) -> Instant {
        let before = std::mem::replace(&mut self.last_awake, now());
        self.was_paused |= self.last_awake - before > self.ttl;
        self.last_awake
    }

    /// Ends the membership. The values in memory stay only if a pool file's stamp lets the master judge them.
    async fn start_afresh(&mut self, reason: &str) {
        let is_stamped = self.state.index.as_ref().is_some_and(|index| index.stamp().is_some());
        let loss = if is_stamped { "" } else { "drops the values in its memory and " };
        tracing::warn!("node {} {loss}joins again: {reason}", self.info.address);
        self.state.table.lock().rename(NodeId::random());
        self.pool_name = new_pool_name(&self.state);
        self.state.disk.iter().for_each(Disk::rename);
        if !is_stamped {
            self.drop_values().await;
        }
        (self.epoch, self.current_epoch, self.was_paused, self.last_awake) = (0, 0, false, now());
        self.continuity.note_joining();
    }

    async fn drop_values(&self) {
        self.state.index.iter().for_each(|index| index.set_stamp(None));
        while self.state.table.lock().drop_some(SLICE) {
            yield_now().await;
        }
    }
}
