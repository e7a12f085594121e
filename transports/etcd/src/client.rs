//! The etcd client. It calls the JSON gateway that etcd 3.4 and later serve on the client port, and so needs no gRPC.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use kvferry_rpc::{Address, Resolver};
use kvferry_shard::{timeout, unblock};
use kvferry_tls::Files;
use kvferry_wire::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::http::Member;
use crate::login::Login;
use crate::records::bytes;

const PORT: u16 = 2379;
/// How often the members' names are looked up. That happens beside the calls, which use the last good answer.
const NAME_REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// Names the folder with the certificates for etcd, and so turns TLS on.
const TLS_VARIABLE: &str = "KVFERRY_ETCD_TLS_DIR";

#[derive(Debug)]
pub struct Client {
    pub(crate) members: Vec<Address>,
    /// One for each member. A leader must be able to renew its lease while the name server is down.
    resolvers: Vec<Arc<Resolver>>,
    /// The index of the member to ask first.
    preferred: AtomicUsize,
    member_timeout: Duration,
    tls_folder: Option<PathBuf>,
    login: Arc<Login>,
}

impl Client {
    /// A call gives each member `member_timeout` to answer before it tries the next.
    pub fn new(members: Vec<Address>, member_timeout: Duration) -> Result<Self> {
        let resolvers = members.iter().cloned().map(Resolver::new).collect();
        let (tls_folder, login) =
            (kvferry_tls::folder_from_variable(TLS_VARIABLE)?, Arc::new(Login::from_env()?));
        tls_folder.as_deref().map(Files::read).transpose().map_err(|error| error.during(TLS_VARIABLE))?;
        Ok(Self { members, resolvers, preferred: AtomicUsize::new(0), member_timeout, tls_folder, login })
    }

    /// Reads members with commas or semicolons between them. Each may start with `etcd://` or `http://`.
    pub fn parse(text: &str, member_timeout: Duration) -> Result<Self> {
        let bare = without_schemes(text)?;
        let members = bare.split([',', ';']).filter(|member| !member.trim().is_empty());
        let members = members.map(|member| Address::parse_peer(member, PORT)).collect::<Result<Vec<_>>>()?;
        if members.is_empty() {
            return Err(Error::invalid("this names no member of etcd: it has no address"));
        }
        Self::new(members, member_timeout)
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let range = self.call("kv/range", json!({"key": bytes(key)})).await?;
        // The gateway leaves out a value that is empty.
        let value = range["kvs"].get(0).map(|pair| pair["value"].as_str().unwrap_or_default());
        let value = value.map(|value| BASE64_STANDARD.decode(value)).transpose();
        value.map_err(|cause| Error::protocol(format!("{self} sent a bad value for {key:?}: {cause}")))
    }

    pub async fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call("kv/put", json!({"key": bytes(key), "value": BASE64_STANDARD.encode(value)}))
            .await
            .map(drop)
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        self.call("kv/deleterange", json!({"key": bytes(key)})).await.map(drop)
    }

    /// Tries each member once. One that fails may still carry the request out.
    pub(crate) async fn call(&self, method: &'static str, request: Value) -> Result<Value> {
        let (first, mut causes) = (self.preferred.load(Relaxed), Vec::new());
        // The others' addresses must be known before they are needed.
        self.resolvers.iter().for_each(|resolver| drop(resolver.known(NAME_REFRESH_INTERVAL)));
        for index in (first..self.members.len()).chain(0..first) {
            match self.call_member(index, method, request.to_string()).await {
                Ok(reply) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(reply);
                }
                Err(cause) => {
                    // It may have moved.
                    self.resolvers[index].known(Duration::ZERO);
                    // The caller may give up before the next member has answered.
                    self.preferred.store((index + 1) % self.members.len(), Relaxed);
                    causes.push(format!("etcd {}: {cause}", self.members[index]));
                }
            }
        }
        let remedy = format!(
            "check that etcd 3.4 or later runs there with a quorum and enable-grpc-gateway, and that {TLS_VARIABLE} is set exactly if it speaks TLS"
        );
        Err(Error::new(ErrorKind::Unreachable, format!("{}; {remedy}", causes.join("; "))))
    }

    async fn call_member(&self, index: usize, method: &'static str, body: String) -> Result<Value, String> {
        let (resolver, limit) = (&self.resolvers[index], self.member_timeout);
        let mut addresses = resolver.known(NAME_REFRESH_INTERVAL);
        if addresses.is_empty() {
            let answer = timeout(limit, resolver.look_up(Duration::ZERO)).await;
            addresses =
                answer.ok_or("the name server has not answered")?.map_err(|error| error.to_string())?;
        }
        let (name, tls_folder) = (self.members[index].clone(), self.tls_folder.clone());
        let (member, login) =
            (Member { name, addresses, tls_folder, deadline: Instant::now() + limit }, self.login.clone());
        let posted = unblock(move || login.call(&member, method, &body)).await;
        posted.map_err(|error| error.to_string())?
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members: Vec<_> = self.members.iter().map(Address::to_string).collect();
        write!(f, "etcd://{}", members.join(","))
    }
}

pub(crate) fn without_schemes(text: &str) -> Result<String> {
    if text.to_ascii_lowercase().contains("https://") {
        return Err(Error::invalid(format!(
            "for TLS to etcd, write etcd://host:port and set {TLS_VARIABLE}"
        )));
    }
    Ok(text.replace("etcd://", "").replace("http://", ""))
}
