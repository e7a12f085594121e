//! kvferry's one etcd [`Client`], and the election of a master through it.
//!
//! Under `kvferry/CLUSTER/`, the key `leader` has the leader's address and lives on its lease, whose id is the
//! term. The key `legacy` has the state that each leader persists for the next.

mod client;
mod http;
mod login;
pub mod records;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use kvferry_rpc::{Address, Election, Leader, LeaderState, MasterAddress, Term, check_election};
use kvferry_wire::{Error, MASTER_PORT, Result};
use serde_json::json;

pub use crate::client::Client;
use crate::client::without_schemes;
pub use crate::http::{explain, http_agent};
use crate::records::{bytes, number};

/// Short enough that a frozen member costs a leader only a part of its lease.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(1);
/// Mooncake's, so that a master with its flags and a client without them meet.
const USUAL_CLUSTER: &str = "mooncake_cluster";

/// Reads `host`, `host:port`, or `etcd://` followed by what [`Etcd::parse`] reads.
pub fn master_address(text: &str) -> Result<MasterAddress> {
    match text.trim().split_once("://") {
        None => Address::parse_peer(text, MASTER_PORT).map(MasterAddress::Fixed),
        Some(("etcd", _)) => Ok(MasterAddress::Elected(Arc::new(Etcd::parse(text)?))),
        Some(_) => {
            Err(Error::invalid(format!("{text:?} is a URL, but neither host:port nor etcd://host:port")))
        }
    }
}

#[derive(Debug)]
pub struct Etcd {
    client: Client,
    cluster: String,
}

impl Etcd {
    /// Reads members with commas or semicolons between them, and then `/CLUSTER` if there is one.
    pub fn parse(text: &str) -> Result<Self> {
        let bare = without_schemes(text)?;
        let (members, cluster) = bare.split_once('/').unwrap_or((&bare, ""));
        let client = Client::parse(members, MEMBER_TIMEOUT)?;
        let inherited = kvferry_shard::variable("MC_STORE_CLUSTER_ID").unwrap_or_default();
        let mut names = [cluster, &inherited].into_iter().map(|name| name.trim().trim_end_matches('/'));
        let cluster = names.find(|name| !name.is_empty()).unwrap_or(USUAL_CLUSTER).to_owned();
        check_election(client.members.len(), &cluster)?;
        Ok(Self { client, cluster })
    }

    pub fn members(&self) -> &[Address] {
        &self.client.members
    }

    fn key(&self, name: &str) -> String {
        bytes(&format!("kvferry/{}/{name}", self.cluster))
    }

    fn in_key(&self, name: &'static str) -> impl Fn(Error) -> Error {
        move |error| error.during(format_args!("etcd's key kvferry/{}/{name}", self.cluster))
    }

    /// It names the revision that it replaces. So an earlier write that timed out cannot land on top of it.
    async fn store(&self, term: Term, state: LeaderState) -> Result<bool> {
        let (key, value) = (self.key("legacy"), bytes(&records::encode_leader_state(state)));
        loop {
            let stored = self.client.call("kv/range", json!({"key": key})).await?;
            let revision = number(&stored["kvs"][0]["mod_revision"]).to_string();
            let request = json!({
                "compare": [
                    {"key": self.key("leader"), "target": "LEASE", "result": "EQUAL", "lease": term.0.to_string()},
                    {"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": revision},
                ],
                "success": [{"request_put": {"key": key, "value": value}}],
            });
            let is_stored = self.client.call("kv/txn", request).await?["succeeded"] == true;
            if is_stored || !self.is_led_in(term).await? {
                return Ok(is_stored);
            }
        }
    }

    async fn is_led_in(&self, term: Term) -> Result<bool> {
        Ok(self.leader().await?.is_some_and(|leader| leader.term == term))
    }

    async fn take_over(&self, address: Address, lease: Duration) -> Result<Option<(Term, LeaderState)>> {
        let seconds = lease.as_secs_f64().ceil() as u32;
        let term = Term(number(&self.client.call("lease/grant", json!({"TTL": seconds})).await?["ID"]));
        let value = records::of_leader(&address, seconds);
        let put = json!({"key": self.key("leader"), "value": value, "lease": term.0.to_string()});
        let read = |name| json!({"request_range": {"key": self.key(name)}});
        let request = json!({
            "compare": [{"key": self.key("leader"), "target": "CREATE", "result": "EQUAL", "create_revision": "0"}],
            "success": [{"request_put": put}, read("leader"), read("legacy")],
            // A member that timed out may have done it already.
            "failure": [read("leader"), read("leader"), read("legacy")],
        });
        let reply = self.client.call("kv/txn", request).await?;
        let range = |index: usize| &reply["responses"][index]["response_range"];
        if records::leader(range(1)).map_err(self.in_key("leader"))?.is_none_or(|leader| leader.term != term)
        {
            return Ok(None);
        }
        Ok(Some((term, records::leader_state(range(2)).map_err(self.in_key("legacy"))?)))
    }
}

impl Election for Etcd {
    fn leader(&self) -> LocalBoxFuture<'_, Result<Option<Leader>>> {
        Box::pin(async {
            let range = self.client.call("kv/range", json!({"key": self.key("leader")})).await?;
            records::leader(&range).map_err(self.in_key("leader"))
        })
    }

    fn campaign(
        &self,
        address: Address,
        lease: Duration,
    ) -> LocalBoxFuture<'_, Result<Option<(Term, LeaderState)>>> {
        Box::pin(self.take_over(address, lease))
    }

    fn renew(&self, term: Term) -> LocalBoxFuture<'_, Result<bool>> {
        Box::pin(async move {
            let renewed = self.client.call("lease/keepalive", json!({"ID": term.0.to_string()})).await?;
            // An operator may have deleted the key and left the lease.
            Ok(number(&renewed["TTL"]) > 0 && self.is_led_in(term).await?)
        })
    }

    fn persist(&self, term: Term, state: LeaderState) -> LocalBoxFuture<'_, Result<bool>> {
        Box::pin(self.store(term, state))
    }

    fn resign(&self, term: Term) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(async move {
            self.client.call("lease/revoke", json!({"ID": term.0.to_string()})).await.map(drop)
        })
    }
}

impl fmt::Display for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.client, self.cluster)
    }
}
