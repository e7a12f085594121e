//! Between the connections and the directory.
//!
//! A request is served by its connection's own task, under the directory's lock. Handing it to another task
//! would cost more than most requests do. No hold of the lock is longer than a few slices of work.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use futures_lite::future::yield_now;
use kvferry_link::{Connection, Service};
use kvferry_shard::{now, timeout};
use kvferry_wire::{Error, ErrorKind, Message, Result, Role};
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use crate::{Directory, Millis, Ticket};

pub(crate) struct Desk {
    started: Instant,
    state: Mutex<State>,
}

struct State {
    directory: Directory,
    /// By ticket. A request gets a channel only if its reply does not come at once.
    waiting: Slab<Option<oneshot::Sender<Message>>>,
    /// The task that advances the directory, while it sleeps.
    sleeper: Option<Waker>,
    /// Still set if the directory panicked half-way through a change, after which it cannot be trusted.
    is_changing: bool,
}

enum Answer {
    Now(Message),
    Later(oneshot::Receiver<Message>),
}

impl Desk {
    pub(crate) fn new(directory: Directory) -> Arc<Self> {
        let state = State { directory, waiting: Slab::new(), sleeper: None, is_changing: false };
        Arc::new(Self { started: now(), state: Mutex::new(state) })
    }

    /// Does the work that no request waits at the desk for: what is due by the clock, and the further slices.
    pub(crate) async fn keep(self: Arc<Self>) {
        while let Ok(idle) = self.advance() {
            if idle.is_zero() {
                yield_now().await;
            } else {
                timeout(idle, self.work_arrives()).await;
            }
        }
    }

    /// Gives the time until it must be called again.
    fn advance(&self) -> Result<Duration> {
        let (mut state, time) = self.lock()?;
        state.change(|directory| directory.advance(time));
        let idle = state.directory.next_wake().saturating_sub(time);
        // Or the next slice would overtake the requests that other shards are waiting with.
        MutexGuard::unlock_fair(state);
        Ok(Duration::from_millis(idle))
    }

    fn work_arrives(&self) -> impl Future<Output = ()> {
        poll_fn(|context| match self.lock() {
            Ok((mut state, time)) if state.directory.next_wake() > time => {
                state.sleeper = Some(context.waker().clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        })
    }

    fn ask(&self, request: Message) -> Result<Answer> {
        let (mut state, time) = self.lock()?;
        let ticket = Ticket(state.waiting.insert(None));
        let reply = state.change(|directory| directory.handle(time, ticket, request));
        if state.directory.next_wake() <= time {
            state.sleeper.take().into_iter().for_each(Waker::wake);
        }
        Ok(reply.map(Answer::Now).unwrap_or_else(|| {
            let (sender, receiver) = oneshot::channel();
            state.waiting[ticket.0] = Some(sender);
            Answer::Later(receiver)
        }))
    }

    /// The clock is read under the lock, so that the directory never sees it go back.
    fn lock(&self) -> Result<(MutexGuard<'_, State>, Millis)> {
        let mut state = self.state.lock();
        if state.is_changing {
            state.waiting.clear();
            return Err(failed());
        }
        Ok((state, (now() - self.started).as_millis() as Millis))
    }
}

impl State {
    /// Sends the replies to their tasks. The one that has no channel is the caller's own, and is returned.
    fn change(&mut self, change: impl FnOnce(&mut Directory)) -> Option<Message> {
        self.is_changing = true;
        change(&mut self.directory);
        self.is_changing = false;
        let mut own_reply = None;
        while let Some((ticket, reply)) = self.directory.poll_reply() {
            match self.waiting.remove(ticket.0) {
                None => own_reply = Some(reply),
                // The asker may have gone.
                Some(sender) => _ = sender.send(reply),
            }
        }
        own_reply
    }
}

impl Service for Desk {
    const ROLE: Role = Role::Master;

    async fn serve(&self, request: Message, connection: &mut Connection) -> Result<()> {
        connection.discard(connection.unread_bytes()).await?;
        let reply = match self.ask(request)? {
            Answer::Now(reply) => reply,
            Answer::Later(reply) => reply.await.map_err(|_| failed())?,
        };
        connection.send(&reply, &[]).await
    }
}

fn failed() -> Error {
    Error::new(ErrorKind::Unreachable, "its directory has failed; see its log, and restart it")
}
