//! Frames on a stream.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use kvferry_memory::Pipeline;
use kvferry_metrics::Path;
use kvferry_shard::{Cursor, Pipe, Sink, Source, sleep};
use kvferry_wire::{Body, Error, FrameDecoder, FrameError, Message, Progress, Reply, Result, encode, limits};

use crate::limiter::{ConnectionState, Limiter, Permit};
use crate::watchdog::Watchdog;
use crate::{Stream, Tenant};

/// A peer that is at work on a request says so this often.
pub const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// The most that one system call moves, so that a shard's other connections get their turn.
const WINDOW_BYTES: usize = 512 << 10;
const DISCARD_BYTES: u64 = 256 << 10;
/// A peer that stalls in the middle of a request holds memory that others wait for. It will dial again.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Each direction is a header and then its payload. If a step fails or is dropped half-way, the
/// connection is out of step and must not be used again.
///
/// A payload's pieces may be in host or GPU memory.
pub struct Connection {
    stream: Box<dyn Stream>,
    decoder: FrameDecoder,
    unread_bytes: u64,
    /// What it is in the middle of, for error messages. `None` when it is in step.
    pub(crate) doing: Option<&'static str>,
    pub(crate) watchdog: Watchdog,
    /// Why the peer's bytes were no frame.
    pub(crate) foreign: Option<FrameError>,
    /// Whether a payload went out that no frame has answered since.
    pub(crate) payload_in_flight: bool,
    /// Whether the payload that is arriving is spliced.
    is_spliced: bool,
    /// Whether the kernel may still read one that this end sent.
    pub(crate) has_pages_out: bool,
    /// Why the peer, though on this host, is better reached over TCP.
    pub(crate) local_disabled: Option<String>,
    /// At a server: where its large headers are counted.
    pub(crate) headers: Option<(Arc<Limiter>, Arc<ConnectionState>)>,
    /// That of the request that is arriving or being served.
    pub(crate) header_permit: Option<Permit>,
    pub(crate) tenant: Option<Tenant>,
}

impl Connection {
    pub(crate) fn new(stream: Box<dyn Stream>) -> Self {
        let decoder = FrameDecoder::new(limits::HELLO_BYTES);
        Self {
            stream,
            decoder,
            unread_bytes: 0,
            doing: None,
            watchdog: Watchdog::default(),
            foreign: None,
            payload_in_flight: false,
            is_spliced: false,
            has_pages_out: false,
            local_disabled: None,
            headers: None,
            header_permit: None,
            tenant: None,
        }
    }

    pub(crate) fn greeted(&mut self) {
        self.decoder = FrameDecoder::new(limits::HEADER_BYTES);
    }

    pub fn stream(&self) -> &dyn Stream {
        &*self.stream
    }

    /// At a server: the tenant whose token the peer has shown, unless it has the cluster's.
    pub fn tenant(&self) -> Option<&Tenant> {
        self.tenant.as_ref()
    }

    pub(crate) fn is_mid_frame(&self) -> bool {
        self.decoder.is_mid_frame()
    }

    pub fn is_local(&self) -> bool {
        self.stream.is_local()
    }

    /// What carries its payloads.
    pub fn path(&self) -> Path {
        if self.is_local() { Path::Local } else { Path::Tcp }
    }

    /// Has later requests to this peer use TCP although it is on this host, and gives the reason for the log.
    pub fn disable_local(&mut self, reason: String) {
        self.local_disabled = Some(reason);
    }

    /// Notes that the next request makes the peer write, as a payload does. If it is given up, it is fenced.
    pub fn expect_write(&mut self) {
        self.payload_in_flight = true;
    }

    /// Returns the idle timeout that it had.
    pub fn replace_idle_timeout(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        std::mem::replace(&mut self.watchdog.idle_timeout, timeout)
    }

    /// Runs a step between two frames. If that fails or is dropped, the connection is out of step.
    pub async fn between_frames<T>(
        &mut self,
        doing: &'static str,
        step: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        self.doing = Some(doing);
        step(self).await.inspect(|_| self.doing = None)
    }

    /// Puts other I/O on its stream under the idle timeout.
    pub async fn watch<T>(&self, io: impl Future<Output = io::Result<T>>) -> Result<T> {
        self.watchdog.step(&*self.stream, io).await
    }

    /// Runs `work`, and meanwhile keeps the peer from taking this end for frozen.
    pub async fn with_progress<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match select(work.as_mut(), sleep(PROGRESS_INTERVAL)).await {
                Either::Left((output, _)) => return Ok(output),
                Either::Right(_) => self.send(&Progress {}, &[]).await?,
            }
        }
    }

    /// Sends the reply that `work` returns, and reports progress until then.
    pub async fn answer(&mut self, work: impl Future<Output = Result<impl Body>>) -> Result<()> {
        let reply = self.with_progress(work).await??;
        self.send(&reply, &[]).await
    }

    /// What is left of the payload of the last frame received.
    pub fn unread_bytes(&self) -> u64 {
        self.unread_bytes
    }

    pub async fn send(&mut self, message: &dyn Body, payload: &[Source<'_>]) -> Result<()> {
        let payload_bytes = payload.iter().map(Source::length).sum();
        self.payload_in_flight |= payload_bytes > 0;
        let head = encode(message, payload_bytes);
        match Pipeline::new(payload) {
            None => self.send_bytes(&head, payload).await,
            Some(pipeline) => Box::pin(self.send_staged(&head, pipeline)).await,
        }
    }

    pub(crate) async fn send_bytes(&mut self, head: &[u8], payload: &[Source<'_>]) -> Result<()> {
        self.send_through(None, head, payload).await
    }

    pub(crate) async fn send_through(
        &mut self,
        mut pipe: Option<&mut Pipe>,
        head: &[u8],
        payload: &[Source<'_>],
    ) -> Result<()> {
        self.doing = Some("sending");
        let (mut head, mut payload, mut window) = (head, Cursor::new(payload), Vec::new());
        let mut since = None;
        while !head.is_empty() || !payload.is_done() {
            window.clear();
            window.extend((!head.is_empty()).then(|| Source::from(head)));
            payload.peek_into(&mut window, WINDOW_BYTES);
            let sending = match pipe.as_mut().zip(self.stream.socket()) {
                Some((pipe, socket)) => pipe.send(socket, &window).boxed_local(),
                None => self.stream.send(&window),
            };
            let sent = self.watchdog.step(&*self.stream, moved(sending)).await?;
            payload.advance(sent.saturating_sub(head.len()));
            head = &head[sent.min(head.len())..];
            if !payload.is_done() {
                self.watchdog.note_partial_payload(&mut since);
            }
        }
        self.doing = None;
        Ok(())
    }

    /// The next message. If its header was bad, the connection is still in step once the payload is read.
    pub async fn receive(&mut self) -> Result<Message> {
        assert_eq!(self.unread_bytes, 0, "the last payload was not read");
        self.doing = Some("waiting for its reply");
        loop {
            let spare = [Sink::from(self.decoder.spare())];
            let received = self.watchdog.step(&*self.stream, moved(self.stream.receive(&spare))).await?;
            match self.decoder.advance(received) {
                Ok(None) if self.headers.is_none() => {}
                Ok(None) => Box::pin(self.await_rest_of_header()).await,
                Ok(Some(frame)) => {
                    (self.doing, self.unread_bytes) = (None, frame.payload_bytes);
                    // A peer that reports progress has not finished writing.
                    self.payload_in_flight &= matches!(frame.message, Ok(Message::Progress(_)));
                    self.is_spliced = frame.is_spliced;
                    return frame.message;
                }
                Err(cause) => return Err(Error::protocol(self.foreign.insert(cause).to_string())),
            }
        }
    }

    async fn await_rest_of_header(&mut self) {
        let Some((limiter, state)) = &self.headers else { return };
        self.watchdog.idle_timeout = Some(STALL_TIMEOUT);
        match (self.decoder.large_bytes(), &self.header_permit) {
            (None, _) => {}
            (Some(bytes), Some(permit)) => permit.grow(state, bytes).await,
            (Some(bytes), None) => self.header_permit = Some(limiter.enter(state, bytes).await),
        }
    }

    /// Sends a request and receives the header of its reply. A [`Message::Failure`] becomes an error.
    pub async fn ask<R: Reply>(&mut self, request: &dyn Body, payload: &[Source<'_>]) -> Result<R> {
        self.send(request, payload).await?;
        self.reply(request.name()).await
    }

    /// The second half of [`ask`](Self::ask). `asked` names the request in errors.
    pub async fn reply<R: Reply>(&mut self, asked: &str) -> Result<R> {
        let mut reply = self.receive().await?;
        while matches!(reply, Message::Progress(_)) {
            reply = self.receive().await?;
        }
        R::try_from(reply).map_err(|other| match other {
            Message::Failure(failure) => Error::new(failure.kind, printable(&failure.message)),
            other => self.out_of_step(format!("it answered {asked} with {}", other.name())),
        })
    }

    /// What came may belong to an earlier request, and the next one would then take this one's reply for its own.
    fn out_of_step(&mut self, why: String) -> Error {
        self.doing = Some("waiting for its reply");
        Error::protocol(why)
    }

    /// Receives the next bytes of the payload. None of it may be relied on until all of it has been received.
    pub async fn receive_payload(&mut self, sinks: &[Sink<'_>]) -> Result<()> {
        let wanted: u64 = sinks.iter().map(Sink::length).sum();
        if wanted > self.unread_bytes {
            return Err(self.out_of_step(format!("it sent {} bytes instead of {wanted}", self.unread_bytes)));
        }
        match Pipeline::new(sinks) {
            None => self.receive_bytes(sinks).await,
            Some(pipeline) => Box::pin(self.receive_staged(pipeline)).await,
        }
    }

    pub(crate) async fn receive_bytes(&mut self, sinks: &[Sink<'_>]) -> Result<()> {
        self.doing = Some("receiving");
        let (mut sinks, mut window) = (Cursor::new(sinks), Vec::new());
        let mut since = None;
        while !sinks.is_done() {
            window.clear();
            sinks.peek_into(&mut window, WINDOW_BYTES);
            let received = self.watchdog.step(&*self.stream, moved(self.stream.receive(&window))).await?;
            sinks.advance(received);
            self.unread_bytes -= received as u64;
            if !sinks.is_done() {
                self.watchdog.note_partial_payload(&mut since);
            }
        }
        if self.unread_bytes == 0 && std::mem::take(&mut self.is_spliced) {
            Box::pin(self.await_vouching()).await?;
        }
        self.doing = None;
        Ok(())
    }

    /// Receives the next bytes of the payload and throws them away.
    pub async fn discard(&mut self, mut bytes: u64) -> Result<()> {
        let mut scratch = vec![0; bytes.min(DISCARD_BYTES) as usize];
        while bytes > 0 {
            let some = bytes.min(DISCARD_BYTES);
            self.receive_payload(&[Sink::from(&mut scratch[..some as usize])]).await?;
            bytes -= some;
        }
        Ok(())
    }
}

async fn moved(io: impl Future<Output = io::Result<usize>>) -> io::Result<usize> {
    match io.await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        bytes => Ok(bytes),
    }
}

/// A peer's words end up in our logs, so they must not be able to forge lines there.
pub fn printable(text: &str) -> String {
    text.chars().take(1000).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
