//! Keeping rare paths from weighing on the usual one.

use futures_util::future::LocalBoxFuture;

/// Makes and runs a future apart from the one that awaits it.
///
/// `Box::pin` alone keeps that one small, but not its stack frame, each page of which is touched at every poll.
#[inline(never)]
pub fn aside<'a, F: Future + 'a>(make: impl FnOnce() -> F) -> LocalBoxFuture<'a, F::Output> {
    std::hint::black_box(Box::pin(make()))
}
