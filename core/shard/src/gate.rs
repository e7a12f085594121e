//! Knowing that work has stopped. Memory is only ever released on that knowledge, never on a timer.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use event_listener::{Event, listener};
use futures_lite::future::or;

/// A flag that is set once, and that tasks on any thread can wait for.
#[derive(Default)]
pub struct Latch {
    is_set: AtomicBool,
    event: Event,
}

impl Latch {
    pub fn set(&self) {
        self.is_set.store(true, SeqCst);
        self.event.notify(usize::MAX);
    }

    pub fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub async fn wait(&self) {
        while !self.is_set() {
            listener!(self.event => changed);
            if !self.is_set() {
                changed.await;
            }
        }
    }

    /// The output of `work`, or `None` if the latch is set first. `work` is dropped before this returns.
    pub async fn interrupt<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let interrupted = async {
            self.wait().await;
            None
        };
        or(interrupted, async { Some(work.await) }).await
    }
}

const CLOSED: usize = 1;
const ONE_PASS: usize = 2;

/// Counts the work that uses something, so that its owner can wait for the last of it.
#[derive(Default)]
pub struct Gate {
    state: AtomicUsize,
    stop: Latch,
    drained: Latch,
}

/// Held by work inside a gate.
pub struct Pass(Arc<Gate>);

impl Gate {
    /// `None` once the gate is closed.
    pub fn enter(self: &Arc<Self>) -> Option<Pass> {
        let admit = |state| (state & CLOSED == 0).then_some(state + ONE_PASS);
        self.state.fetch_update(SeqCst, SeqCst, admit).ok().map(|_| Pass(self.clone()))
    }

    /// Admits nobody else. Those inside may finish.
    pub fn close(&self) {
        if self.state.fetch_or(CLOSED, SeqCst) == 0 {
            self.drained.set();
        }
    }

    /// Closes the gate and asks those inside to stop.
    pub fn abort(&self) {
        self.close();
        self.stop.set();
    }

    /// Returns when the gate is closed and every pass has been dropped.
    pub async fn drained(&self) {
        self.drained.wait().await;
    }
}

impl Pass {
    /// Set when the holder is asked to stop.
    pub fn stop(&self) -> &Latch {
        &self.0.stop
    }
}

impl Clone for Pass {
    fn clone(&self) -> Self {
        self.0.state.fetch_add(ONE_PASS, SeqCst);
        Self(self.0.clone())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(ONE_PASS, SeqCst) == ONE_PASS | CLOSED {
            self.0.drained.set();
        }
    }
}
