//! Calls to the JSON gateway that etcd 3.4 and later serve on the client port. It needs no gRPC and no `protoc`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvferry_link::Address;
use kvferry_shard::{block_signals, unblock};
use kvferry_wire::{Error, ErrorKind, Result};
use serde_json::Value;

/// Short enough that a frozen member costs a leader only a part of its lease.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(crate) struct Gateway {
    pub(crate) members: Vec<Address>,
    /// The index of the member to ask first.
    preferred: AtomicUsize,
}

impl Gateway {
    pub(crate) fn new(members: Vec<Address>) -> Self {
        Self { members, preferred: AtomicUsize::new(0) }
    }

    /// Tries each member once. One that fails may still carry the request out.
    pub(crate) async fn call(&self, method: &'static str, request: Value) -> Result<Value> {
        let (first, mut causes) = (self.preferred.load(Relaxed), Vec::new());
        for index in (first..self.members.len()).chain(0..first) {
            let (member, body) = (self.members[index].clone(), request.to_string());
            match unblock(move || post(&member, method, &body)).await? {
                Ok(reply) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(reply);
                }
                Err(cause) => {
                    // The caller may give up before the next member has answered.
                    self.preferred.store((index + 1) % self.members.len(), Relaxed);
                    causes.push(format!("etcd {}: {cause}", self.members[index]));
                }
            }
        }
        let remedy = "check that etcd 3.4 or later runs there with a quorum and enable-grpc-gateway, and without TLS or users";
        Err(Error::new(ErrorKind::Unreachable, format!("{}; {remedy}", causes.join("; "))))
    }
}

fn post(member: &Address, method: &str, body: &str) -> Result<Value, String> {
    block_signals();
    // etcd is inside the cluster, so the environment's proxy is not the way to it.
    let config = ureq::config::Config::builder().proxy(None).max_redirects(0).http_status_as_error(false);
    let agent = config.timeout_global(Some(MEMBER_TIMEOUT)).build().new_agent();
    let sent = agent.post(format!("http://{member}/v3/{method}")).content_type("application/json").send(body);
    let mut response = sent.map_err(|cause| cause.to_string())?;
    let text = response.body_mut().with_config().limit(REPLY_BYTES).read_to_vec();
    let text = text.map_err(|cause| cause.to_string())?;
    crate::records::reply(&text).ok_or_else(|| {
        let start = &text[..text.len().min(200)];
        format!("it answered with status {}: \"{}\"", response.status().as_u16(), start.escape_ascii())
    })
}
