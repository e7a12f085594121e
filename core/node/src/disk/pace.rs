//! Whether a disk keeps up well enough for a put to wait for it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LATENCY: Duration = Duration::from_millis(100);
const LEAST_BYTES_PER_SECOND: f64 = 50e6;

#[derive(Default)]
pub(super) struct Pace(Mutex<State>);

#[derive(Default)]
struct State {
    /// When the write under way should have ended.
    due: Option<Instant>,
    was_late: bool,
}

impl Pace {
    pub(super) fn time<T>(&self, bytes: u64, write: impl FnOnce() -> T) -> T {
        let due = Instant::now() + LATENCY + Duration::from_secs_f64(bytes as f64 / LEAST_BYTES_PER_SECOND);
        self.0.lock().due = Some(due);
        let outcome = write();
        *self.0.lock() = State { due: None, was_late: Instant::now() > due };
        outcome
    }

    /// For a step that says nothing of the disk's rate, but may hang.
    pub(super) fn watch<T>(&self, step: impl FnOnce() -> T) -> T {
        let was_late = self.0.lock().was_late;
        let outcome = self.time(0, step);
        self.0.lock().was_late |= was_late;
        outcome
    }

    pub(super) fn is_slow(&self) -> bool {
        let state = self.0.lock();
        state.was_late || state.due.is_some_and(|due| Instant::now() > due)
    }
}
