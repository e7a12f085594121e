//! Calls that may block for long, kept off the shards.

use futures_channel::oneshot;
use kvferry_wire::{Error, Result};

/// Starts `work` on a thread of its own. Dropping the future does not stop it.
pub fn unblock<T, W>(work: W) -> impl Future<Output = Result<T>> + use<T, W>
where
    T: Send + 'static,
    W: FnOnce() -> T + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    let thread = std::thread::Builder::new().name("kvferry-wait".into());
    let started = thread.spawn(move || drop(sender.send(work())));
    async {
        started.map_err(|cause| Error::system("start a thread", cause))?;
        Ok(receiver.await.expect("the thread panicked"))
    }
}
