//! Values whose bytes a client on the node's host copies itself, through its mapping of the pool.
//!
//! The node holds the extents until the client lets go or its connection ends. A frozen writer may wake at any time and
//! carry on, so no timer may free them.

use std::ops;
use std::os::fd::AsFd;
use std::sync::Arc;

use kvferry_dataplane::{Outcome, Target, Transfer, Values};
use kvferry_memory::{PoolView, joined};
use kvferry_metrics::Path;
use kvferry_rpc::Connection;
use kvferry_shard::CloseOnFork;
use kvferry_wire::limits::KIB;
use kvferry_wire::{Access, Declined, Done, Extents, Range, Result, Served, Share};

use crate::files::{receive_file, send_file};
use crate::gpu_access::ask_to_watch;
use crate::holding::{Answer, accepted, hold_until_released, release_after};
use crate::stream::UnixStream;

/// Fewer bytes pass through the socket sooner than a further message would take.
const LEAST_READ_BYTES: u64 = 16 * KIB;
/// A write also waits for that message's answer.
const LEAST_WRITE_BYTES: u64 = 64 * KIB;

pub fn is_worth_mapping(transfer: &Transfer) -> bool {
    transfer.bytes() >= if transfer.payload.is_sent() { LEAST_WRITE_BYTES } else { LEAST_READ_BYTES }
}

/// What a client copies while the node holds a stripe for it.
pub struct PoolCopy<'a> {
    pub connection: &'a Connection,
    pub pool: &'a Arc<PoolView>,
    /// The bytes' offsets in the payload.
    pub local: Vec<Range>,
    /// Their offsets in the pool.
    pub extents: &'a [Range],
}

/// Has the node hold a stripe's extents while `copy` moves the bytes. `copy` also gets what `prepare` returned before
/// the node was asked.
pub async fn through_pool<T>(
    transfer: &Transfer,
    (values, bytes): (&Values, &ops::Range<u64>),
    prepare: impl Fn() -> T,
    copy: impl AsyncFn(T, PoolCopy<'_>) -> Result<()>,
) -> Result<Outcome> {
    let mut stripe = values.stripe(bytes);
    stripe.request.to_mut().mapped = true;
    let talk = async |connection: &mut Connection| {
        let Some(pool) = map_pool(connection).await? else { return Ok(Outcome::DECLINED) };
        if pool.locked_bytes() > 0 && !transfer.payload.is_on_host() {
            Box::pin(ask_to_watch(connection)).await?;
        }
        let (prepared, generation) = (prepare(), pool.generation());
        let Extents { mut statuses, extents, committed } = connection.ask(&*stripe.request, &[]).await?;
        pool.note_committed(committed);
        let copy = async |connection: &Connection| {
            stripe.check(&statuses)?;
            let local = joined(stripe.present(&statuses)).collect();
            let file = UnixStream::of(connection)?.pool_file.get().filter(|_| stripe.request.write);
            let _lock =
                file.map(|file| pool.lock_for_write(file.as_fd(), generation, &extents)).transpose()?;
            copy(prepared, PoolCopy { connection, pool: &pool, local, extents: &extents }).await?;
            pool.check_generation(generation)
        };
        release_after(connection, copy).await?;
        if stripe.request.write {
            Served { statuses } = connection.reply("Release").await?;
            stripe.check(&statuses)?;
        }
        Ok(Outcome::Moved { path: Path::Local, statuses })
    };
    transfer.exchange(bytes, talk).await
}

/// The pool of the node at the other end, if this process can map it.
pub async fn map_pool(connection: &mut Connection) -> Result<Option<Arc<PoolView>>> {
    let Ok(stream) = UnixStream::of(connection) else { return Ok(None) };
    if let Some(pool) = stream.pool.get() {
        return Ok(Some(pool.clone()));
    }
    let Answer::<Done>(answer) = connection.ask(&Share {}, &[]).await?;
    if accepted(connection, answer).is_none() {
        return Ok(None);
    }
    let file = receive_file(connection).await?;
    let stream = UnixStream::of(connection)?;
    let mapped = file.and_then(|file| {
        let pool = stream.pools.map(&file)?;
        if pool.generation().is_some() {
            _ = stream.pool_file.set(file);
        }
        Ok(stream.pool.get_or_init(|| pool).clone())
    });
    Ok(accepted(connection, mapped.map_err(|why| Declined { reason: why.to_string(), lasting: true })))
}

/// Answers [`Share`].
pub(crate) async fn share_pool(target: Target<'_>, connection: &mut Connection) -> Result<()> {
    UnixStream::of(connection)?;
    let pool = target.pool()?;
    let file = match pool.share() {
        Ok(file) => CloseOnFork::new(file),
        Err(why) => {
            return connection
                .send(&Declined { reason: why.to_string(), lasting: !pool.is_shared() }, &[])
                .await;
        }
    };
    connection.send(&Done { count: 0 }, &[]).await?;
    send_file(connection, file.as_fd()).await
}

pub(crate) async fn expose(request: &Access, target: Target<'_>, connection: &mut Connection) -> Result<()> {
    UnixStream::of(connection)?;
    let values = connection.with_progress(target.hold_values(request)).await??;
    if request.write {
        // Pages that a client touches first are small, and count against its memory limit.
        connection.with_progress(values.committed()).await?;
    }
    let extents = joined(values.parts().flatten().flat_map(|(memory, bytes)| memory.locate(bytes))).collect();
    let committed = target.pool()?.committed_bytes();
    hold_until_released(connection, &Extents { statuses: values.held.statuses(), extents, committed })
        .await?;
    let statuses = values.finish(Path::Local)?;
    if request.write {
        connection.send(&Served { statuses }, &[]).await?;
    }
    Ok(())
}
