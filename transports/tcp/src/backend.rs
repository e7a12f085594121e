//! The backend that sends bytes as the payloads of requests and replies. It serves any memory and any peer.

use std::ops::Range;
use std::time::Duration;

use kvferry_dataplane::{Backend, Outcome, Plan, Remote, Serving, Target, Transfer, ValueStripe, Work, done};
use kvferry_memory::is_on_host;
use kvferry_rpc::{Call, Connection, Peer};
use kvferry_shard::{Pipe, Source, is_simulated, timeout};
use kvferry_wire::limits::{KIB, MIB};
use kvferry_wire::{self as wire, Access, Body, Done, Message, Result, Served, Status};

/// Fewer bytes are copied sooner than the further round trip of a splice would take.
const LEAST_SPLICED_REPLY_BYTES: u64 = 512 * KIB;
/// A request's sender then still has its reply to wait for.
const LEAST_SPLICED_REQUEST_BYTES: u64 = 2 * MIB;
/// Shorter pieces cost more to pin and describe than to copy. Those of 8 KiB, which mostly touch three pages, were a
/// tenth slower when spliced.
const LEAST_SPLICED_PIECE_BYTES: u64 = 16 * KIB;
/// Together with a node's wait for room, this is below the second after which a client takes the node for frozen.
const COMMIT_TIMEOUT: Duration = Duration::from_millis(200);
/// A smaller write takes its few page faults sooner than it would wait for the pool to commit its memory.
const LEAST_AWAITED_BYTES: u64 = 64 * KIB;

pub struct TcpBackend;

impl Backend for TcpBackend {
    fn plan<'a>(&'a self, transfer: &'a Transfer) -> Work<'a, Option<Plan>> {
        done(Some(Plan::on_every_shard(transfer.peer.network())))
    }

    fn transfer<'a>(&'a self, transfer: &'a Transfer, stripe: Range<u64>) -> Work<'a, Outcome> {
        match &transfer.remote {
            Remote::Values(values) => Box::pin(async move {
                let values = values.stripe(&stripe);
                transfer
                    .exchange(&stripe, async |connection| move_values(transfer, &values, connection).await)
                    .await
            }),
            Remote::Regions(regions) => Box::pin(async move {
                let (remote, Range { start, end }) = regions.describe(stripe.clone());
                let request = wire::Transfer { write: transfer.payload.is_sent(), remote, start, end };
                // An engine's write is visible as it arrives, and so cannot be spliced.
                let talk = async |connection: &mut Connection| {
                    let pieces = transfer.payload.pieces(stripe.clone());
                    connection.ask::<Done>(&request, &pieces.sources).await?;
                    connection.receive_payload(&pieces.sinks).await?;
                    Ok(Outcome::Moved { path: connection.path(), statuses: Vec::new() })
                };
                transfer.exchange(&stripe, talk).await
            }),
        }
    }

    fn fence<'a>(&'a self, call: &'a Call, peer: &'a Peer) -> Work<'a, ()> {
        Box::pin(peer.fence(call))
    }

    fn expose<'a>(
        &'a self,
        request: &'a Message,
        target: Target<'a>,
        connection: &'a mut Connection,
    ) -> Serving<'a> {
        Some(match request {
            Message::Access(access) if access.mapped || access.offer.is_some() => return None,
            Message::Access(access) if access.write => Box::pin(receive_values(access, target, connection)),
            Message::Access(access) => Box::pin(send_values(access, target, connection)),
            Message::Transfer(transfer) => Box::pin(expose_regions(transfer, target, connection)),
            _ => return None,
        })
    }
}

async fn move_values(
    transfer: &Transfer,
    stripe: &ValueStripe<'_>,
    connection: &mut Connection,
) -> Result<Outcome> {
    let (request, mut pieces) = (&*stripe.request, stripe.pieces(&transfer.payload));
    send_in_place(connection, request, &pieces.sources, LEAST_SPLICED_REQUEST_BYTES).await?;
    let Served { statuses } = connection.reply(request.name()).await?;
    stripe.check(&statuses)?;
    if !request.write && statuses.iter().any(|status| *status != Status::Ok) {
        pieces = transfer.payload.pieces_at(stripe.present(&statuses));
    }
    connection.receive_payload(&pieces.sinks).await?;
    Ok(Outcome::Moved { path: connection.path(), statuses })
}

async fn send_values(request: &Access, target: Target<'_>, connection: &mut Connection) -> Result<()> {
    let values = connection.with_progress(target.hold_values(request)).await??;
    let mut sources = Vec::with_capacity(request.parts.len());
    values.parts().flatten().for_each(|(memory, bytes)| memory.select(bytes, &mut sources));
    let reply = Served { statuses: values.held.statuses() };
    send_in_place(connection, &reply, &sources, LEAST_SPLICED_REPLY_BYTES).await?;
    values.finish(connection.path()).map(drop)
}

async fn receive_values(request: &Access, target: Target<'_>, connection: &mut Connection) -> Result<()> {
    let values = target.hold_values(request).await?;
    // The pool's committer is a real thread, which a simulated world cannot wait for.
    if connection.unread_bytes() >= LEAST_AWAITED_BYTES && !is_simulated() {
        timeout(COMMIT_TIMEOUT, values.committed()).await;
    }
    // A part that has arrived before is left as it is. Another stripe may seal its value at any time, and a spliced
    // repeat can be of memory that has another use by now.
    let destinations =
        values.parts().zip(values.held.awaited()).map(|(part, is_awaited)| part.filter(|_| is_awaited));
    let mut sinks = Vec::with_capacity(request.parts.len());
    for (part, destination) in request.parts.iter().zip(destinations) {
        match destination {
            Some((memory, bytes)) => memory.select(bytes, &mut sinks),
            None => {
                connection.receive_payload(&std::mem::take(&mut sinks)).await?;
                connection.discard(part.length).await?;
            }
        }
    }
    connection.receive_payload(&sinks).await?;
    let statuses = values.finish(connection.path())?;
    connection.send(&Served { statuses }, &[]).await
}

async fn expose_regions(
    request: &wire::Transfer,
    target: Target<'_>,
    connection: &mut Connection,
) -> Result<()> {
    let (stripe, done) = (request.start..request.end, Done { count: request.end - request.start });
    let serve = target.with_regions(&request.remote, request.write, async |held| {
        if request.write {
            connection.receive_payload(&held.sinks(stripe)).await?;
            connection.send(&done, &[]).await
        } else {
            send_in_place(connection, &done, &held.sources(stripe), LEAST_SPLICED_REPLY_BYTES).await
        }
    });
    serve.await?;
    target.note_moved(connection.path(), request.write, done.count);
    Ok(())
}

/// Sends a message, and splices its payload if that has at least `least_bytes` in large pieces of host memory.
async fn send_in_place(
    connection: &mut Connection,
    message: &dyn Body,
    payload: &[Source<'_>],
    least_bytes: u64,
) -> Result<()> {
    let bytes: u64 = payload.iter().map(Source::length).sum();
    let can_splice = bytes >= least_bytes.max(payload.len() as u64 * LEAST_SPLICED_PIECE_BYTES)
        && connection.stream().socket().is_some()
        // A receiver on this host could leave the pages unread until they hold another tenant's value.
        && connection.tenant().is_none()
        && is_on_host(payload);
    match can_splice.then(Pipe::open).flatten() {
        Some(pipe) => Box::pin(connection.splice(message, payload, pipe)).await,
        None => connection.send(message, payload).await,
    }
}
