//! One stream inside TLS. rustls makes and opens the records, and the inner stream moves them in large batches.

use std::io::{self, BufRead, Write};
use std::net::SocketAddr;
use std::time::Duration;

use async_lock::Mutex;
use futures_util::future::LocalBoxFuture;
use kvferry_memory::{PieceReader, PieceWriter};
use kvferry_rpc::Stream;
use kvferry_shard::{Sink, Source, timeout};
use kvferry_wire::{Error, ErrorKind, Message, encode};
use rustls::Connection;

use crate::{VARIABLE, explain};

/// The most plaintext in one record.
const RECORD_BYTES: usize = 16 << 10;
/// What one system call moves. It stays in a core's cache between the cipher and the kernel.
const BATCH_BYTES: usize = 16 * RECORD_BYTES;
/// All that an idle stream keeps for each direction.
const IDLE_BYTES: usize = 4 << 10;
/// The first byte from any TLS client.
const HANDSHAKE_RECORD: u8 = 0x16;
/// Closing at once would reset the connection, and could destroy the refusal on its way.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct TlsStream {
    inner: Box<dyn Stream>,
    state: Mutex<State>,
}

struct State {
    session: Connection,
    incoming: Vec<u8>,
    /// The part of `incoming` that rustls has yet to read.
    unread: std::ops::Range<usize>,
    outgoing: Vec<u8>,
    /// How much of `outgoing` has been sent.
    sent: usize,
    has_received: bool,
}

impl TlsStream {
    pub(crate) fn new(inner: Box<dyn Stream>, mut session: Connection) -> Self {
        session.set_buffer_limit(None);
        let (incoming, unread, outgoing, sent, has_received) = Default::default();
        Self { inner, state: Mutex::new(State { session, incoming, unread, outgoing, sent, has_received }) }
    }

    async fn shake_hands(&self, state: &mut State) -> io::Result<()> {
        while state.session.is_handshaking() {
            self.flush(state).await?;
            if state.unread.is_empty() && self.fill(state, IDLE_BYTES).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let is_first = !std::mem::replace(&mut state.has_received, true);
            if is_first
                && matches!(state.session, Connection::Server(_))
                && state.incoming[0] != HANDSHAKE_RECORD
            {
                let why = format!("only one end uses TLS; set {VARIABLE} for all processes or none");
                let error = Error::new(ErrorKind::Denied, why);
                state.outgoing.extend_from_slice(&encode(&Message::from(&error), 0));
                return Err(self.refuse(state, io::Error::other(error)).await);
            }
            if let Err(cause) = state.open_some() {
                return Err(self.refuse(state, cause).await);
            }
        }
        self.flush(state).await
    }

    /// Tells the peer why the handshake has failed, and returns that cause.
    async fn refuse(&self, state: &mut State, cause: io::Error) -> io::Error {
        let tell = async {
            self.flush(state).await?;
            while matches!(state.session, Connection::Server(_)) && self.fill(state, IDLE_BYTES).await? > 0 {}
            io::Result::Ok(())
        };
        timeout(LINGER, tell).await;
        cause
    }

    async fn flush(&self, state: &mut State) -> io::Result<()> {
        state.take_records()?;
        while state.sent < state.outgoing.len() {
            match self.inner.send(&[Source::from(&state.outgoing[state.sent..])]).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                bytes => state.sent += bytes,
            }
        }
        state.outgoing.clear();
        state.sent = 0;
        Ok(())
    }

    /// Receives more records in place of the last, with room for at least `bytes`.
    async fn fill(&self, state: &mut State, bytes: usize) -> io::Result<usize> {
        state.unread = 0..0;
        state.incoming.resize(state.incoming.len().max(bytes), 0);
        state.unread.end = self.inner.receive(&[Sink::from(&mut state.incoming[..])]).await?;
        Ok(state.unread.end)
    }

    async fn encrypt(&self, pieces: &[Source<'_>]) -> io::Result<usize> {
        let state = &mut *self.state.lock().await;
        if state.session.is_handshaking() {
            Box::pin(self.shake_hands(state)).await?;
        }
        let total = state.seal_batch(pieces)?;
        self.flush(state).await.map(|()| total)
    }

    async fn decrypt(&self, pieces: &[Sink<'_>]) -> io::Result<usize> {
        let state = &mut *self.state.lock().await;
        if state.session.is_handshaking() {
            Box::pin(self.shake_hands(state)).await?;
        }
        let (wanted, mut writer) =
            (pieces.iter().map(Sink::length).sum::<u64>() as usize, PieceWriter::new(pieces));
        loop {
            if let Some(total) = state.open_into(&mut writer, wanted)? {
                return Ok(total);
            }
            // A small receive is for a header, and may wait for hours.
            if wanted <= IDLE_BYTES {
                state.shrink();
            }
            if self.fill(state, (wanted + RECORD_BYTES / 8).clamp(IDLE_BYTES, BATCH_BYTES)).await? == 0 {
                return Ok(0);
            }
        }
    }
}

impl State {
    /// Encrypts the first of the pieces' bytes, and returns their number.
    fn seal_batch(&mut self, pieces: &[Source<'_>]) -> io::Result<usize> {
        let total = BATCH_BYTES.min(pieces.iter().map(Source::length).sum::<u64>() as usize);
        let (mut reader, mut record) = (PieceReader::new(pieces), vec![0; total.min(RECORD_BYTES)]);
        for start in (0..total).step_by(RECORD_BYTES) {
            let record = &mut record[..RECORD_BYTES.min(total - start)];
            reader.read(record).map_err(io::Error::other)?;
            self.session.writer().write_all(record)?;
            self.take_records()?;
        }
        Ok(total)
    }

    fn take_records(&mut self) -> io::Result<()> {
        while self.session.wants_write() {
            self.session.write_tls(&mut self.outgoing)?;
        }
        Ok(())
    }

    /// Writes up to `wanted` bytes of what has arrived. Returns `None` if there are none yet, and zero at the end.
    fn open_into(&mut self, writer: &mut PieceWriter<'_, '_>, wanted: usize) -> io::Result<Option<usize>> {
        let mut total = 0;
        while total < wanted {
            let mut reader = self.session.reader();
            match reader.fill_buf() {
                Ok([]) => break,
                Ok(plain) => {
                    let bytes = plain.len().min(wanted - total);
                    writer.write(&plain[..bytes]).map_err(io::Error::other)?;
                    reader.consume(bytes);
                    total += bytes;
                }
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
                Err(_) if self.unread.is_empty() => return Ok((total > 0).then_some(total)),
                Err(_) => self.open_some()?,
            }
        }
        Ok(Some(total))
    }

    fn open_some(&mut self) -> io::Result<()> {
        self.unread.start += self.session.read_tls(&mut &self.incoming[self.unread.clone()])?;
        let explained = |cause| match explain(&cause) {
            Some(why) => io::Error::other(Error::new(ErrorKind::Denied, why)),
            None => io::Error::other(format!("TLS failed: {cause}")),
        };
        self.session.process_new_packets().map(drop).map_err(explained)
    }

    /// Call it when nothing is unread.
    fn shrink(&mut self) {
        self.unread = 0..0;
        self.incoming.truncate(IDLE_BYTES);
        self.incoming.shrink_to(IDLE_BYTES);
        self.outgoing.shrink_to(IDLE_BYTES);
    }
}

impl Stream for TlsStream {
    fn local_address(&self) -> SocketAddr {
        self.inner.local_address()
    }

    fn peer_address(&self) -> SocketAddr {
        self.inner.peer_address()
    }

    fn send<'a>(&'a self, pieces: &'a [Source<'a>]) -> LocalBoxFuture<'a, io::Result<usize>> {
        Box::pin(self.encrypt(pieces))
    }

    fn receive<'a>(&'a self, pieces: &'a [Sink<'a>]) -> LocalBoxFuture<'a, io::Result<usize>> {
        Box::pin(self.decrypt(pieces))
    }

    fn is_open(&self) -> bool {
        self.inner.is_open()
    }

    fn detach(&self) -> io::Result<()> {
        self.inner.detach()
    }

    fn reset(&self) {
        self.inner.reset();
    }

    fn progress(&self) -> u64 {
        self.inner.progress()
    }
}
