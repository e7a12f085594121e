//! The handle by which any thread reaches the rails to one peer.
//!
//! A [`Driver`] on one shard runs the rails. The handle sends it messages, and reads the [`Status`]
//! that it publishes. The driver publishes before it replies, so whoever has a reply sees its effect.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use async_lock::Semaphore;
use event_listener::Event;
use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_channel::oneshot;
use kvferry_rpc::Scope;
use kvferry_shard::{Process, now, timeout};
use kvferry_wire::Incarnation;
use parking_lot::RwLock;

use crate::driver::{BLOCKED_POLL, Driver, Message};
use crate::exclusions::Exclusions;
use crate::group_state::{GroupState, Status};
use crate::rkeys::RkeyCache;

/// A peer that has not dropped its keys within this time loses its rails. It lets a request that took a cut rail be repeated.
const INVALIDATION_TIMEOUT: Duration = Duration::from_secs(2);
/// The limit for one peer, so that a frozen one cannot hold all of an endpoint's bounce buffers.
const BOUNCE_BUFFERS: usize = 4;

pub(crate) struct RailGroup {
    pub(crate) peer: Incarnation,
    /// The driver's shard.
    pub(crate) shard: usize,
    /// For each of our ports, the shard that owns its queue pairs.
    pub(crate) shards_of_ports: Vec<usize>,
    pub(crate) rkeys: RkeyCache,
    pub(crate) bounces: Semaphore,
    /// The ports that have failed to reach a GPU, at this end and at the peer.
    pub(crate) our_exclusions: Arc<Exclusions>,
    pub(crate) their_exclusions: Arc<Exclusions>,
    mailbox: UnboundedSender<Message>,
    status: RwLock<Arc<Status>>,
    published: Event,
    process: Process,
}

impl RailGroup {
    /// Starts the driver on a shard. It runs until the scope closes, or it is idle and `may_end` agrees.
    pub(crate) fn start(
        peer: Incarnation,
        scope: &Scope,
        (shard, shards_of_ports): (usize, Vec<usize>),
        our_exclusions: Arc<Exclusions>,
        may_end: impl Fn(&Arc<Self>) -> bool + Send + 'static,
    ) -> Arc<Self> {
        let (mailbox, inbox) = unbounded();
        let (rkeys, their_exclusions, status, published) = Default::default();
        let (bounces, process) = (Semaphore::new(BOUNCE_BUFFERS), scope.process());
        let group = Arc::new(Self {
            peer,
            shard,
            shards_of_ports,
            rkeys,
            bounces,
            our_exclusions,
            their_exclusions,
            mailbox,
            status,
            published,
            process,
        });
        let driven = group.clone();
        scope.spawn(shard, move || Driver::run(driven, inbox, may_end));
        group
    }

    pub(crate) fn status(&self) -> Arc<Status> {
        self.status.read().clone()
    }

    pub(crate) fn publish(&self, status: Status) {
        *self.status.write() = Arc::new(status);
        self.published.notify(usize::MAX);
    }

    /// Waits for a status for which `find` returns something.
    pub(crate) async fn until<T>(&self, find: impl Fn(&Status) -> Option<T>) -> T {
        loop {
            let published = self.published.listen();
            if let Some(found) = find(&self.status()) {
                return found;
            }
            published.await;
        }
    }

    /// Has the shard make a change, and does not wait for it. Changes are made in the order of sending.
    pub(crate) fn tell(&self, change: impl FnOnce(&mut GroupState) + Send + 'static) {
        // A driver that has ended has closed its rails, so a message that it no longer takes is simply dropped.
        let _ = self.mailbox.unbounded_send(Box::new(change));
    }

    /// Returns a function that has the driver poll its rails. It does not keep the group from ending.
    pub(crate) fn waker(&self) -> impl Fn() + Send + use<> {
        let mailbox = self.mailbox.clone();
        move || _ = mailbox.unbounded_send(Box::new(|_| {}))
    }

    /// Has the shard make a change, and returns its result, or the default if the driver has ended.
    pub(crate) async fn ask<T: Default + Send + 'static>(
        &self,
        change: impl FnOnce(&mut GroupState) -> T + Send + 'static,
    ) -> T {
        let (sender, receiver) = oneshot::channel();
        self.tell(|state| {
            let output = change(state);
            state.replies.push(Box::new(|| drop(sender.send(output))));
        });
        receiver.await.unwrap_or_default()
    }

    /// Has the shard make a change, and blocks the thread until it has. Drops use this to stop DMA.
    ///
    /// A shard that waits here keeps reading the messages of its own groups, so it may wait for itself, and
    /// two shards may wait for each other.
    pub(crate) fn ask_blocking(&self, change: impl FnOnce(&mut GroupState) + Send + 'static) {
        let (sender, receiver) = mpsc::channel::<()>();
        self.tell(|state| {
            change(state);
            state.replies.push(Box::new(|| drop(sender)));
        });
        // A forked child has no shards, and none of its memory is in use by a device.
        while self.process.is_current() {
            Driver::serve_this_thread();
            if receiver.recv_timeout(BLOCKED_POLL) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    pub(crate) fn renew_lease(&self) {
        self.tell(|state| state.renew_lease(now()));
    }

    /// Returns when the peer can no longer use any of our keys from before this generation.
    pub(crate) async fn invalidate(&self, generation: u64) {
        self.ask(move |state| state.invalidate(generation)).await;
        let answered = self.until(|status| (status.invalidated >= generation).then_some(()));
        if timeout(INVALIDATION_TIMEOUT, answered).await.is_none() {
            self.ask(GroupState::close_all).await;
        }
    }
}
