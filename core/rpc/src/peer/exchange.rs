//! One request to a peer: waiting for a connection, dialling, and trying again.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use kvferry_shard::{now, sleep, timeout};
use kvferry_wire::{Done, Error, ErrorKind, Hello, Incarnation, Result, Retire, Role};

use super::{ConnectionGroup, Link, Peer};
use crate::alternates::Alternates;
use crate::{Backoff, Connection, RequestOptions, Stream, handshake, naming};

/// Long enough for a lost SYN to be sent again, and then once more.
const DIAL_TIMEOUT: Duration = Duration::from_millis(3500);
/// A connection that rested for less is not worth a system call to see whether it is still open.
const TRUSTED_IDLE: Duration = Duration::from_millis(1);
/// A failure gives the peer up if no request at all was answered for this long. A prompt one costs the queue no time.
const LEAST_SILENCE: Duration = Duration::from_millis(750);
/// A peer that keeps accepting connections and then breaking them will not get better.
const MOST_BREAKS: u32 = 3;

pub(super) struct Exchange<'a> {
    pub(super) peer: &'a Peer,
    pub(super) lane: &'a ConnectionGroup,
    pub(super) options: RequestOptions<'a>,
    pub(super) link: Option<Link>,
    pub(super) doing: &'static str,
}

impl Exchange<'_> {
    pub(super) async fn run<T>(
        &mut self,
        mut talk: impl AsyncFnMut(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let _slot = self.peer.queue.admit(&self.lane.limits, &self.options).await?;
        let mut backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(100));
        let mut breaks = 0;
        loop {
            let (peer, began) = (self.peer, now());
            let before = peer.congestion.load(Relaxed);
            // A failure on a congested link says nothing about the peer, so only the deadline ends such attempts.
            let is_congested = || peer.congestion.load(Relaxed) != before && !peer.refuses();
            let (error, may_retry) = match self.connect(began).await {
                Err(error) if is_silence(&error) && is_congested() => {
                    sleep(backoff.next_pause()).await;
                    continue;
                }
                Err(error) => {
                    // The window runs from the start of the outage, so that later calls do not each wait it out.
                    let down_since = *peer.down_since.lock().get_or_insert_with(now);
                    (error, now() - down_since < self.options.reconnect_window)
                }
                Ok(()) => match (self.attempt(&mut talk).await, self.release()) {
                    (Err(error), false) if is_congested() => (error, true),
                    (Err(error), false) => {
                        breaks += 1;
                        (error, breaks <= MOST_BREAKS)
                    }
                    (outcome, _) => return outcome,
                },
            };
            if !may_retry || error.kind() != ErrorKind::Unreachable {
                let silent_for = now() - began.max(*peer.answered.lock());
                if is_silence(&error) && !is_congested() && silent_for >= LEAST_SILENCE {
                    peer.queue.give_up(&error, &self.options);
                }
                return Err(error);
            }
            sleep(backoff.next_pause()).await;
        }
    }

    async fn connect(&mut self, began: Instant) -> Result<()> {
        let current = match &self.peer.name {
            Some(name) => Some(Box::pin(name.current()).await),
            None => None,
        };
        let is_usable = |link: &Link| {
            current.as_ref().is_none_or(|current| current.contains(&link.dialled))
                && (began - link.used < TRUSTED_IDLE || link.connection.stream().is_open())
        };
        self.link = std::iter::from_fn(|| self.lane.idle(self.options.priority).lock().pop()).find(is_usable);
        if self.link.is_none() {
            let tcp = Box::pin(self.dial()).await?;
            let link = Box::pin(self.prefer_local(tcp)).await?;
            *self.peer.is_local.lock() = Some(link.connection.is_local());
            self.link = Some(link);
            *self.peer.down_since.lock() = None;
        }
        Ok(())
    }

    pub(super) async fn dial(&mut self) -> Result<Link> {
        let peer = self.peer;
        self.doing = "connecting";
        let Some(name) = &peer.name else { return self.dial_at(&peer.address.resolve().await?).await };
        loop {
            let addresses = name.to_dial().await?;
            let moved = async {
                name.moved_from(&addresses).await;
                None
            };
            if let Some(outcome) = or(async { Some(self.dial_at(&addresses).await) }, moved).await {
                return outcome;
            }
        }
    }

    async fn dial_at(&mut self, addresses: &[SocketAddr]) -> Result<Link> {
        self.doing = "connecting";
        let known = self.peer.alternates.lock().clone();
        let (stream, dialled) =
            self.open_stream(addresses, known.as_ref().and_then(|known| known.1.as_deref())).await?;
        let is_alternate = stream.peer_address() != dialled;
        let (connection, theirs) = self.shake_hands(stream).await?;
        let alternates = match known.filter(|known| known.0 == theirs.incarnation) {
            Some((_, alternates)) => alternates,
            // Only its own address says which process is meant.
            None if is_alternate => {
                *self.peer.alternates.lock() = None;
                return Box::pin(self.dial_at(addresses)).await;
            }
            None => {
                let reached = connection.stream().peer_address();
                let alternates = Alternates::learn(&theirs, reached, &self.peer.network.transport);
                self.peer.alternates.lock().insert((theirs.incarnation, alternates)).1.clone()
            }
        };
        Ok(Link { connection, theirs, alternates, dialled, used: now() })
    }

    async fn shake_hands(&mut self, stream: Box<dyn Stream>) -> Result<(Connection, Hello)> {
        let mut connection = Connection::new(stream);
        connection.watchdog.idle_timeout = self.options.idle_timeout;
        connection.watchdog.congestion = Some(self.peer.congestion.clone());
        self.doing = "waiting for its hello";
        let ours = handshake::dialler_hello(self.peer.ours, self.lane.number);
        let admission = &self.peer.network.admission;
        let theirs = handshake::dial(&mut connection, ours, admission).await.map_err(|error| match error
            .kind()
        {
            ErrorKind::Protocol | ErrorKind::Denied => handshake::with_own_token(error, admission),
            kind => Error::new(kind, format!("no hello came: {error}; is it a kvferry {}?", self.peer.role)),
        })?;
        handshake::check_listener(&theirs, self.peer.role)?;
        connection.greeted();
        Ok((connection, theirs))
    }

    /// Swaps a new link for one within the host, if its peer is here.
    async fn prefer_local(&mut self, tcp: Link) -> Result<Link> {
        let name = tcp.theirs.incarnation;
        // A node's pool has every tenant's values, so it is never shared with one of them.
        let is_kept_out = self.peer.role == Role::Node && self.peer.network.admission.tenant().is_some();
        let may_try = |_: &_| !is_kept_out && *self.peer.local_disabled.lock() != Some(name);
        let Some(local) = self.peer.network.local.as_ref().filter(may_try) else { return Ok(tcp) };
        let disable = |why: &Error| self.peer.disable_local(name, &why.to_string());
        let local_stream = local.connect(name, tcp.connection.stream()).inspect_err(disable);
        let Ok(Some(local_stream)) = local_stream else { return Ok(tcp) };
        let (connection, theirs) = self.shake_hands(local_stream).await?;
        Ok(Link { connection, theirs, alternates: None, dialled: tcp.dialled, used: now() })
    }

    /// Also returns the address that it dialled. At an alternate address, the stream's peer has another.
    async fn open_stream(
        &self,
        addresses: &[SocketAddr],
        alternates: Option<&Alternates>,
    ) -> Result<(Box<dyn Stream>, SocketAddr)> {
        let limit = self.options.longest_silence().min(DIAL_TIMEOUT);
        let mut cause = String::from("it has no address");
        for &address in addresses {
            let connect = match alternates.filter(|alternates| alternates.include(address)) {
                Some(alternates) => Box::pin(alternates.connect(address)),
                None => self.peer.network.transport.connect(address),
            };
            let outcome = timeout(limit, connect).await;
            let is_refusal =
                matches!(&outcome, Some(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused);
            self.peer.refuses.store(is_refusal, SeqCst);
            cause = match outcome {
                Some(Ok(stream)) => return Ok((stream, address)),
                Some(Err(cause)) => cause.to_string(),
                None => format!("no answer in {limit:.1?}"),
            };
        }
        let remedy = "check that it is running at that address and that no firewall is in between";
        Err(Error::new(ErrorKind::Unreachable, format!("cannot connect: {cause}; {remedy}")))
    }

    async fn attempt<T>(&mut self, talk: &mut impl AsyncFnMut(&mut Connection) -> Result<T>) -> Result<T> {
        let Link { connection, theirs, alternates, dialled, .. } =
            self.link.as_mut().expect("it has just connected");
        let expected = self.options.incarnation.map(|cell| *cell.get_or_init(|| theirs.incarnation));
        if expected.is_some_and(|expected| expected != theirs.incarnation) {
            let message = "it restarted during the call, so its memory is no longer the same";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        connection.watchdog.idle_timeout = self.options.idle_timeout;
        connection.watchdog.alternates = alternates.clone().map(|alternates| (alternates, self.options.held));
        let (peer, old, held) = (self.peer, (theirs.incarnation, *dialled), self.options.held);
        let replaced = async {
            let Some(name) = &peer.name else { return std::future::pending().await };
            sleep(naming::CHECK_INTERVAL).await;
            Box::pin(peer.await_successor(name, old, held)).await
        };
        let outcome = {
            let talking = pin!(async {
                if peer.any_abandoned.load(SeqCst) {
                    Box::pin(retire_abandoned(peer, connection, old.0)).await?;
                }
                talk(connection).await
            });
            or(async { Ok(talking.await) }, async { Err(replaced.await) }).await
        };
        outcome.unwrap_or_else(|replaced| {
            // It was dropped half-way, so the connection is out of step.
            connection.doing.get_or_insert("waiting for its reply");
            Err(replaced)
        })
    }

    /// Keeps the connection for the next exchange if it is in step, and says whether it was.
    fn release(&mut self) -> bool {
        let Some(mut link) = self.link.take() else { return false };
        if link.connection.doing.is_none() && link.connection.unread_bytes() == 0 {
            if let Some(why) = &link.connection.local_disabled {
                self.peer.disable_local(link.theirs.incarnation, why);
                return true;
            }
            link.used = now();
            *self.peer.answered.lock() = link.used;
            self.lane.idle(self.options.priority).lock().push(link);
            return true;
        }
        link.connection.stream().reset();
        // Whatever broke this one has probably broken those beside it.
        self.lane.idle.iter().for_each(|idle| idle.lock().clear());
        if link.connection.payload_in_flight {
            let mut abandoned = self.peer.abandoned.lock();
            abandoned.push(link.theirs);
            self.peer.any_abandoned.store(true, SeqCst);
        }
        false
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

fn is_silence(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout)
}

/// Makes sure that no abandoned write can land on top of what comes next.
async fn retire_abandoned(peer: &Peer, connection: &mut Connection, theirs: Incarnation) -> Result<()> {
    let known = peer.abandoned.lock().clone();
    // Those to another incarnation died with it.
    let connections =
        known.iter().filter(|old| old.incarnation == theirs).map(|old| old.connection).collect();
    connection.ask::<Done>(&Retire { connections }, &[]).await?;
    let mut abandoned = peer.abandoned.lock();
    abandoned.retain(|old| !known.contains(old));
    peer.any_abandoned.store(!abandoned.is_empty(), SeqCst);
    Ok(())
}
