//! Between the connections and the directory.

use std::sync::Arc;
use std::time::Duration;

use futures_channel::{mpsc, oneshot};
use futures_lite::StreamExt;
use futures_lite::future::yield_now;
use kvferry_link::{Connection, Service};
use kvferry_shard::{now, timeout};
use kvferry_wire::{Error, ErrorKind, Message, Result, Role};
use slab::Slab;

use crate::{Directory, Ticket};

type Request = (Message, oneshot::Sender<Message>);

/// Runs on the shards that have connections. Each connection has one request at a time, which bounds the
/// queue.
pub(crate) struct Front(mpsc::UnboundedSender<Request>);

impl Front {
    pub(crate) fn new() -> (Arc<Self>, mpsc::UnboundedReceiver<Request>) {
        let (sender, receiver) = mpsc::unbounded();
        (Arc::new(Self(sender)), receiver)
    }
}

impl Service for Front {
    const ROLE: Role = Role::Master;

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        connection.discard(connection.unread_bytes()).await?;
        let (sender, reply) = oneshot::channel();
        // If the directory is gone, the sender is dropped with the request.
        let _ = self.0.unbounded_send((request, sender));
        let reply = reply.await.map_err(|_| Error::new(ErrorKind::Unreachable, "it is shutting down"))?;
        connection.send(&reply, &[]).await
    }
}

/// Drives the directory, on the shard that owns it.
pub(crate) async fn own(mut directory: Directory, mut requests: mpsc::UnboundedReceiver<Request>) {
    let started = now();
    let clock = || (now() - started).as_millis() as u64;
    let mut waiting = Slab::new();
    loop {
        let idle = Duration::from_millis(directory.next_wake().saturating_sub(clock()));
        match timeout(idle, requests.next()).await {
            Some(Some((request, sender))) => {
                directory.handle(clock(), Ticket(waiting.insert(sender)), request)
            }
            Some(None) => return,
            None => {}
        }
        directory.advance(clock());
        while let Some((ticket, reply)) = directory.poll_reply() {
            // The asker may have gone.
            let _ = waiting.remove(ticket.0).send(reply);
        }
        if idle.is_zero() {
            yield_now().await;
        }
    }
}
