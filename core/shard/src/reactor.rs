//! What a thread waits on: its sockets, its timers and its mailbox.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::chore::Step;
use crate::mailbox::{Mail, Mailbox};
use crate::pace::Pace;
use crate::readiness::Readiness;
use crate::ring::Ring;
use crate::task::{Task, Tasks};
use crate::time::{Timers, now};
use crate::{cores, small_calls};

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
    pub(crate) chore: RefCell<Option<Step>>,
    spawned: RefCell<Vec<Task>>,
    stopping: Cell<bool>,
    pace: RefCell<Pace>,
}

/// Makes a reactor the thread's own until it is dropped.
pub(crate) struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.take();
    }
}

impl Reactor {
    pub(crate) fn new(mailbox: Arc<Mailbox>, io: Io, pace: Pace) -> Rc<Self> {
        Rc::new(Self {
            mailbox,
            io,
            timers: RefCell::default(),
            tasks: RefCell::default(),
            chore: RefCell::default(),
            spawned: RefCell::default(),
            stopping: Cell::new(false),
            pace: RefCell::new(pace),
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
        let (idle_since, mut has_waited) = (now(), false);
        loop {
            self.wait_for_io(Some(Duration::ZERO));
            let time = self.catch_up();
            let Err(next_timer) = self.deliver(time) else {
                return self.resume(idle_since, time, has_waited);
            };
            has_waited = true;
            if self.pace.borrow().polls(idle_since, time) {
                self.give_way(time);
                self.chore.borrow().iter().filter_map(Step::upgrade).for_each(|step| step());
                continue;
            }
            self.mailbox.sleep_if_empty(|| self.wait_for_io(next_timer.map(|due| due - time)));
            let time = self.catch_up();
            if self.deliver(time).is_ok() {
                return self.resume(idle_since, time, has_waited);
            }
        }
    }

    /// Gives the time. The process may have been stopped since it last looked for I/O, and a timer must not then fire
    /// ahead of the reply that came meanwhile.
    fn catch_up(&self) -> Instant {
        let time = now();
        if self.timers.borrow().any_due(time) {
            self.wait_for_io(Some(Duration::ZERO));
        }
        time
    }

    /// Delivers mail and timers. If that leaves nothing to do, it gives the time of the next timer.
    pub(crate) fn deliver(&self, time: Instant) -> Result<(), Option<Instant>> {
        self.read_mail();
        let next_timer = self.timers.borrow_mut().fire(time);
        let has_work = self.tasks.borrow().any_runnable() || !self.spawned.borrow().is_empty();
        if has_work || self.is_finished() { Ok(()) } else { Err(next_timer) }
    }

    fn resume(&self, idle_since: Instant, time: Instant, has_waited: bool) {
        if has_waited {
            let mut pace = self.pace.borrow_mut();
            pace.found_work(idle_since, time);
            if pace.moves_on(time) {
                cores::move_on();
            }
        } else if self.pace.borrow().gives_way(time) && small_calls::are_about(time) {
            self.give_way(time);
        }
    }

    fn give_way(&self, time: Instant) {
        std::thread::yield_now();
        self.pace.borrow_mut().yielded(time, now());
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
