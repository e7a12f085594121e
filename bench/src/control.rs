//! The initiator's connections to the target's one fixed port: a line of JSON each way.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kvferry_link::Address;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::plain;

const LONGEST_LINE: usize = 4096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Committing a large span takes the target a while.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered by [`Prepared`]. What it starts lasts as long as the connection.
    Prepare { span_bytes: u64 },
    /// Answered by the CPU seconds that the target has used.
    CpuSeconds,
    /// Answered by `()`. The connection then carries the baseline's bytes.
    Plain(plain::Stream),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Prepared {
    pub(crate) engine_port: u16,
    pub(crate) master_port: u16,
    /// Of the engine's registered memory.
    pub(crate) address: u64,
    pub(crate) driver: String,
}

pub(crate) struct Control(pub(crate) TcpStream);

impl Control {
    pub(crate) fn connect(target: &Address) -> Result<Self> {
        let attempt = || -> Result<TcpStream> {
            let addresses = (target.host.as_str(), target.port).to_socket_addrs()?;
            let mut last = anyhow!("it has no address");
            for address in addresses {
                match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
                    Ok(stream) => return Ok(stream),
                    Err(cause) => last = cause.into(),
                }
            }
            Err(last)
        };
        let stream =
            attempt().with_context(|| format!("cannot reach `transfer_bench target` at {target}"))?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
        Self::new(stream)
    }

    pub(crate) fn new(stream: TcpStream) -> Result<Self> {
        // The baseline gets the same settings as kvferry's own sockets.
        stream.set_nodelay(true)?;
        kvferry_tcp::choose_congestion_control(&socket2::SockRef::from(&stream));
        Ok(Self(stream))
    }

    pub(crate) fn ask<Reply: DeserializeOwned>(&mut self, request: &Request) -> Result<Reply> {
        self.send(request)?;
        let reply: Option<Result<Reply, String>> = self.receive()?;
        reply
            .context("the target closed the connection")?
            .map_err(|cause| anyhow!("the target says: {cause}"))
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    /// `None` at the end of the stream. It reads byte by byte, so as not to take what follows the line.
    pub(crate) fn receive<Message: DeserializeOwned>(&mut self) -> Result<Option<Message>> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            match self.0.read_exact(&mut byte) {
                Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => return Ok(None),
                outcome => outcome?,
            }
            line.extend(byte);
            ensure!(line.len() < LONGEST_LINE, "the other end is not transfer_bench");
        }
        serde_json::from_slice(&line).context("the other end is not this version of transfer_bench")
    }
}
