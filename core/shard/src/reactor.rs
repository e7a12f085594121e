//! What a thread waits on: its sockets, its timers and its mailbox.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use crate::mailbox::{Mail, Mailbox};
use crate::readiness::Readiness;
use crate::ring::Ring;
use crate::task::{Task, Tasks};
use crate::time::{Timers, now};

/// Waking a thread costs as much as a round trip, so a thread polls this long before it sleeps. It
/// yields meanwhile, or it would hold up the peer that it waits for when they share a core.
const POLL_BEFORE_SLEEP: Duration = Duration::from_micros(50);

thread_local!(static CURRENT: RefCell<Option<Rc<Reactor>>> = const { RefCell::new(None) });

pub(crate) enum Io {
    Ring(Box<Ring>),
    Readiness(Readiness),
}

pub(crate) struct Reactor {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) io: Io,
    pub(crate) timers: RefCell<Timers>,
    pub(crate) tasks: RefCell<Tasks>,
    spawned: RefCell<Vec<Task>>,
    stopping: Cell<bool>,
}

/// Makes a reactor the thread's own until it is dropped.
pub(crate) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.take();
    }
}

impl Reactor {
    pub(crate) fn new(mailbox: Arc<Mailbox>, io: Io) -> Rc<Self> {
        Rc::new(Self {
            mailbox,
            io,
            timers: RefCell::default(),
            tasks: RefCell::default(),
            spawned: RefCell::default(),
            stopping: Cell::new(false),
        })
    }

    pub(crate) fn enter(self: &Rc<Self>) -> Entered {
        let before = CURRENT.replace(Some(self.clone()));
        assert!(before.is_none(), "a shard or a blocked thread must not block again");
        Entered(())
    }

    pub(crate) fn try_current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    pub(crate) fn current() -> Rc<Self> {
        Self::try_current().expect("kvferry's futures run on a shard or in block_on")
    }

    pub(crate) fn take_spawned(&self) -> Vec<Task> {
        self.spawned.take()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.stopping.get() && self.tasks.borrow().is_empty()
    }

    /// Submits I/O and delivers events. Returns once there is something for the executor to do.
    pub(crate) fn turn(&self) {
        let idle_since = now();
        loop {
            self.wait_for_io(Some(Duration::ZERO));
            self.read_mail();
            let time = now();
            let next_timer = self.timers.borrow_mut().fire(time);
            if self.tasks.borrow().any_runnable() || !self.spawned.borrow().is_empty() || self.is_finished() {
                return;
            }
            if time - idle_since < POLL_BEFORE_SLEEP {
                std::thread::yield_now();
            } else {
                self.mailbox.sleep_if_empty(|| self.wait_for_io(next_timer.map(|due| due - time)));
            }
        }
    }

    fn wait_for_io(&self, timeout: Option<Duration>) {
        let outcome = match &self.io {
            Io::Ring(ring) => ring.wait(&self.mailbox, timeout),
            Io::Readiness(readiness) => readiness.wait(&self.mailbox, timeout),
        };
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                panic!("cannot wait for I/O: {error}")
            }
            _ => {}
        }
    }

    fn read_mail(&self) {
        for mail in self.mailbox.take() {
            match mail {
                Mail::Wake(task) => self.tasks.borrow_mut().wake(task),
                Mail::Spawn(make) => self.spawned.borrow_mut().push(make()),
                Mail::Stop => self.stopping.set(true),
            }
        }
    }
}
