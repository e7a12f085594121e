//! The task that runs one rail group, and owns those of its queue pairs that are on its shard. It never leaves that.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::mpsc::UnboundedReceiver;
use futures_lite::future::yield_now;
use futures_util::StreamExt;
use kvferry_shard::{now, timeout, unblock};

use crate::group_state::GroupState;
use crate::qp_proxy;
use crate::queue_pair::POLL_WINDOW;
use crate::rail_group::RailGroup;

/// A driver without rails wakes this often to see whether it may end.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// A shard that is blocked on another one reads its own messages this often.
pub(crate) const BLOCKED_POLL: Duration = Duration::from_millis(1);

pub(crate) type Message = Box<dyn FnOnce(&mut GroupState) + Send>;

thread_local!(static DRIVERS: RefCell<Vec<Weak<RefCell<Driver>>>> = const { RefCell::new(Vec::new()) });

pub(crate) struct Driver {
    group: Arc<RailGroup>,
    inbox: UnboundedReceiver<Message>,
    state: GroupState,
    /// When it last had a completion or something to post.
    worked: Instant,
}

impl Driver {
    pub(crate) async fn run(
        group: Arc<RailGroup>,
        inbox: UnboundedReceiver<Message>,
        may_end: impl Fn(&Arc<RailGroup>) -> bool,
    ) {
        let state = GroupState::new(group.our_exclusions.clone(), group.their_exclusions.clone());
        let driver = Rc::new(RefCell::new(Self { group, inbox, state, worked: now() }));
        DRIVERS.with_borrow_mut(|drivers| {
            drivers.retain(|other| other.strong_count() > 0);
            drivers.push(Rc::downgrade(&driver));
        });
        loop {
            if driver.borrow_mut().step() {
                yield_now().await;
            } else if driver.borrow().state.is_empty() && may_end(&driver.borrow().group) {
                return;
            } else {
                let due = driver.borrow().state.due();
                let wait = due.map_or(LONGEST_SLEEP, |due| due.saturating_duration_since(now()));
                let message = poll_fn(|context| driver.borrow_mut().inbox.poll_next_unpin(context));
                if let Some(Some(message)) = timeout(wait, message).await {
                    message(&mut driver.borrow_mut().state);
                }
            }
        }
    }

    /// Handles the messages of every driver and queue pair on this thread, whose tasks cannot run while it is blocked.
    pub(crate) fn serve_this_thread() {
        qp_proxy::serve_this_thread();
        for driver in DRIVERS.with_borrow(Vec::clone).iter().filter_map(Weak::upgrade) {
            let mut driver = driver.borrow_mut();
            driver.read_messages();
            driver.report();
            // The driver's task wakes only for a message, and has yet to post what these asked for.
            driver.group.tell(|_| {});
        }
    }

    /// Returns true if it must be called again before sleeping.
    fn step(&mut self) -> bool {
        self.read_messages();
        let time = now();
        let has_worked = self.state.advance(time);
        self.worked = if has_worked { time } else { self.worked };
        let is_polling = self.state.has_transfers() && time - self.worked < POLL_WINDOW;
        let is_busy = has_worked || is_polling || self.state.arm();
        if self.report() && !self.state.destroy_queue.is_empty() {
            let closed = std::mem::take(&mut self.state.destroy_queue);
            drop(unblock(move || drop(closed)));
        }
        is_busy
    }

    fn read_messages(&mut self) {
        while let Ok(message) = self.inbox.try_recv() {
            message(&mut self.state);
        }
    }

    /// Publishes the status first, because a caller whose transfer has ended reads it to learn which rails
    /// were lost and whether it must fence. Returns false, and reports nothing, while a rail is closing.
    fn report(&mut self) -> bool {
        if self.state.is_closing() {
            return false;
        }
        if std::mem::take(&mut self.state.has_changed) || !self.state.replies.is_empty() {
            self.group.publish(self.state.status());
        }
        self.state.finish_transfers();
        self.state.replies.drain(..).for_each(|reply| reply());
        true
    }
}

impl Drop for Driver {
    /// Callers take a dropped message or reply as proof that DMA has stopped, so the rails close first.
    fn drop(&mut self) {
        self.state.close_all();
        while !self.report() {
            qp_proxy::serve_this_thread();
            std::thread::sleep(BLOCKED_POLL);
        }
    }
}
