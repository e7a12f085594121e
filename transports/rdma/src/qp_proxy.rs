//! A queue pair that belongs to another shard than its rail group does.
//!
//! The group chooses each chunk's rail, and sends one message for the chunk. The owner does all that costs time for
//! each request, so a peer's ports are not limited by one core.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_channel::oneshot;
use futures_lite::future::yield_now;
use futures_util::StreamExt;
use kvferry_rpc::Scope;
use kvferry_shard::{now, timeout, unblock};

use crate::nic::{Completion, failed};
use crate::queue_pair::{Event, POLL_WINDOW, QueuePair, RailQueue, Work};

const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

enum Command {
    Post(Work),
    /// The completion queue has had an event, or the task has other cause to look at it.
    Poll,
}

thread_local! {
    /// This shard's owners, by the token of their completion queues.
    static OWNERS: RefCell<HashMap<u64, Weak<RefCell<Owner>>>> = RefCell::default();
}

/// The group's end.
pub(crate) struct QpProxy {
    /// Closing it closes the queue pair.
    commands: UnboundedSender<Command>,
    /// The owner hangs up when the queue pair is closed, and no sooner.
    events: mpsc::Receiver<Event>,
}

impl QpProxy {
    /// Hands the queue pair to a shard, which calls `wake_group` when there are events. Returns `None` if the scope is
    /// closed.
    ///
    /// It waits until the owner runs, since a shard that is blocked can serve only the owners that it has.
    pub(crate) async fn start(
        (scope, shard): (&Scope, usize),
        (qp, token): (QueuePair, u64),
        wake_group: impl Fn() + Send + 'static,
    ) -> Option<Self> {
        let ((commands, inbox), (outbox, events)) = (unbounded(), mpsc::channel());
        let ((report, started), mailbox) = (oneshot::channel(), commands.clone());
        let proxy = Self { commands, events };
        scope.spawn(shard, move || {
            let (open, wake_group) = (Some((qp, outbox)), Box::new(wake_group));
            let owner = Owner { open, token, inbox, mailbox, wake_group, events: Vec::new(), worked: now() };
            owner.run(report)
        });
        started.await.ok().map(|()| proxy)
    }
}

impl RailQueue for QpProxy {
    unsafe fn post(&mut self, work: Work, _: Instant) {
        // An owner that has ended has hung up, which the next poll reports.
        let _ = self.commands.unbounded_send(Command::Post(work));
    }

    fn poll(&mut self, into: &mut Vec<Event>, _: Instant) {
        loop {
            match self.events.try_recv() {
                Ok(event) => into.push(event),
                Err(TryRecvError::Empty) => return,
                Err(TryRecvError::Disconnected) => {
                    return into.push(Event::Completed(failed("it was closed")));
                }
            }
        }
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn disarm(&mut self) {}

    fn due(&self) -> Option<Instant> {
        None
    }

    fn is_on_another_shard(&self) -> bool {
        true
    }

    fn close(&mut self) {
        self.commands.close_channel();
    }

    fn is_closed(&mut self) -> bool {
        std::iter::repeat_with(|| self.events.try_recv()).find_map(Result::err)
            == Some(TryRecvError::Disconnected)
    }
}

impl Drop for QpProxy {
    fn drop(&mut self) {
        self.close();
    }
}

/// Passes a completion queue's event to its owner on this shard. Returns false if none has the token.
pub(crate) fn on_event(token: u64) -> bool {
    let owner = OWNERS.with_borrow(|owners| owners.get(&token)?.upgrade());
    owner.inspect(|owner| owner.borrow().poll_soon()).is_some()
}

/// Carries out the commands for every owner on this thread, whose tasks cannot run while it is blocked.
pub(crate) fn serve_this_thread() {
    for owner in OWNERS.with_borrow(|owners| Vec::from_iter(owners.values().filter_map(Weak::upgrade))) {
        let mut owner = owner.borrow_mut();
        if owner.read_commands() {
            owner.poll_soon();
        }
    }
}

/// The task that posts and polls.
struct Owner {
    open: Option<(QueuePair, mpsc::Sender<Event>)>,
    token: u64,
    inbox: UnboundedReceiver<Command>,
    mailbox: UnboundedSender<Command>,
    wake_group: Box<dyn Fn()>,
    events: Vec<Event>,
    /// When it last had a completion or something to post.
    worked: Instant,
}

impl Owner {
    async fn run(self, started: oneshot::Sender<()>) {
        let (token, owner) = (self.token, Rc::new(RefCell::new(self)));
        OWNERS.with_borrow_mut(|owners| owners.insert(token, Rc::downgrade(&owner)));
        let _ = started.send(());
        loop {
            let Some(wait) = owner.borrow_mut().step() else { return };
            if wait.is_zero() {
                yield_now().await;
                continue;
            }
            let command = poll_fn(|context| owner.borrow_mut().inbox.poll_next_unpin(context));
            if let Some(command) = timeout(wait, command).await {
                owner.borrow_mut().carry_out(command);
            }
        }
    }

    /// Returns how long it may sleep, or `None` if the queue pair is closed.
    fn step(&mut self) -> Option<Duration> {
        self.read_commands();
        let ((qp, outbox), time) = (self.open.as_mut()?, now());
        qp.poll(&mut self.events, time);
        if self.events.is_empty() {
            let is_polling = qp.due().is_some() && time - self.worked < POLL_WINDOW;
            let wait = qp.due().map_or(LONGEST_SLEEP, |due| due.saturating_duration_since(time));
            return Some(if is_polling || qp.arm() { Duration::ZERO } else { wait });
        }
        let has_failed =
            self.events.iter().any(|event| matches!(event, Event::Completed(Completion::Failed(_))));
        self.events.drain(..).for_each(|event| _ = outbox.send(event));
        self.worked = time;
        if has_failed {
            self.carry_out(None);
        } else {
            (self.wake_group)();
        }
        Some(Duration::ZERO)
    }

    /// Returns whether there were any.
    fn read_commands(&mut self) -> bool {
        let mut has_any = false;
        while self.open.is_some() {
            match self.inbox.try_recv() {
                Err(cause) if cause.is_empty() => break,
                command => self.carry_out(command.ok()),
            }
            has_any = true;
        }
        has_any
    }

    /// `None` closes the queue pair, which wakes the group.
    fn carry_out(&mut self, command: Option<Command>) {
        let Some((qp, _)) = &mut self.open else { return };
        match command {
            Some(Command::Post(work)) => {
                self.worked = now();
                // SAFETY: the group keeps the memory valid until it has seen the completion or the hang-up.
                unsafe { qp.post(work, self.worked) }
            }
            Some(Command::Poll) => qp.disarm(),
            None => {
                let closed = self.close();
                drop(unblock(move || drop(closed)));
            }
        }
    }

    fn poll_soon(&self) {
        let _ = self.mailbox.unbounded_send(Command::Poll);
    }

    /// Returns the queue pair, since destroying it is slow.
    fn close(&mut self) -> Option<QueuePair> {
        let (mut qp, outbox) = self.open.take()?;
        qp.close();
        // A chunk that was never posted could otherwise keep its memory registered after its call has ended.
        self.inbox.close();
        while self.inbox.try_recv().is_ok() {}
        drop(outbox);
        (self.wake_group)();
        Some(qp)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close();
        // The table may already be gone if the thread is ending.
        let _ = OWNERS.try_with(|owners| owners.borrow_mut().remove(&self.token));
    }
}
