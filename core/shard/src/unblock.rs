//! Threads for work that may block for long, which must stay off the shards.

use futures_channel::oneshot;
use kvferry_wire::{Error, Result};

use crate::{block_signals, cores};

/// Starts a thread that takes none of the host program's signals, and is not bound to the core of a shard that starts it.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let unpin = cores::unpinning();
    let started = std::thread::Builder::new().name(name.into()).spawn(|| {
        unpin();
        block_signals();
        work();
    });
    started.map(drop).map_err(|cause| Error::system(&format!("start the thread {name}"), cause))
}

/// Starts `work` on a thread of its own. Dropping the future does not stop it.
pub fn unblock<T, W>(work: W) -> impl Future<Output = Result<T>> + use<T, W>
where
    T: Send + 'static,
    W: FnOnce() -> T + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    let started = spawn_thread("kvferry-wait", move || drop(sender.send(work())));
    async {
        started?;
        Ok(receiver.await.expect("the thread panicked"))
    }
}
