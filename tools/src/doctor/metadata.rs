//! The metadata server, which engines need and a store does not.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::time::Duration;

use kvferry_admin::digest;
use kvferry_config::settings::{METADATA_CLUSTER_ID, METADATA_SERVER};
use kvferry_config::{Scheme, Server};
use kvferry_etcd::{explain, http_agent};
use kvferry_rpc::{Address, Admission, HOW_TO_SET};
use kvferry_shard::block_on;
use serde_json::Value;
use ureq::Agent;

use super::addresses::route;
use super::finding::{Check, Finding, Level};
use super::runner::Runner;
use super::subject::Subject;

const REPLY_BYTES: u64 = 64 << 10;

pub(super) fn examine(runner: &mut Runner, subject: &Subject) {
    let Some(server) = subject.metadata_server() else { return };
    let (place, is_needed) = (subject.place(&METADATA_SERVER), subject.is_pipe());
    for member in server.members.clone() {
        // The other members of an etcd stand in for this one.
        let level = Level::fault_if(is_needed && server.members.len() == 1);
        let (server, place) = (Server { members: vec![member.clone()], ..server.clone() }, place.clone());
        let name = format!("metadata server {server}");
        let about = format!("{name}{}", if is_needed { "" } else { " of a store" });
        runner.start(Check::Metadata, about, move |notes| {
            if let Err(finding) = route(&member, &place, level) {
                return notes.add(finding);
            }
            let Err(cause) = get(&server, &member, "kvferry/doctor", notes.time(0.5)) else {
                return notes.add(Check::Metadata.ok(format!("{name} answers")));
            };
            let start = how_to_start(&server, member.port);
            let remedy = match is_needed {
                true => format!("{start}, or correct {place}"),
                false => format!("a store works without it: set {place} to P2PHANDSHAKE, or {start}"),
            };
            notes.add(Finding::new(level, Check::Metadata, format!("{name}: {cause}"), remedy));
        });
    }
    if is_needed && server.members.len() > 1 {
        runner.start(Check::Metadata, format!("metadata server {server}"), move |notes| {
            let timeout = notes.time(0.9) / server.members.len() as u32;
            if server.members.iter().all(|member| get(&server, member, "kvferry/doctor", timeout).is_err()) {
                let message = format!("no member of metadata server {server} answers");
                let remedy = format!("start them, or correct {place}");
                notes.add(Check::Metadata.fault(message, remedy));
            }
        });
    }
}

fn how_to_start(server: &Server, port: u16) -> String {
    match server.scheme {
        Some(Scheme::Etcd) => "run etcd there".into(),
        Some(Scheme::Redis) => "run Redis there".into(),
        _ => format!("run `mooncake_http_metadata_server --port {port}` on that host"),
    }
}

/// Where the engine of that name has told the server that it listens.
pub(super) fn engine_named(
    subject: &Subject,
    server: &Server,
    name: &Address,
    timeout: Duration,
) -> Option<Address> {
    let cluster = subject.config.text(&METADATA_CLUSTER_ID).map(|id| format!("{}/", id.trim_matches('/')));
    let key = format!("mooncake/{}rpc_meta/{name}", cluster.unwrap_or_default());
    let timeout = timeout / server.members.len() as u32;
    let record = server.members.iter().find_map(|member| get(server, member, &key, timeout).ok())??;
    let record: Value = serde_json::from_slice(&record).ok()?;
    Address::parse_peer(record["ip_or_host_name"].as_str()?, record["rpc_port"].as_u64()?.try_into().ok()?)
        .ok()
}

/// Redis and HTTPS are only seen to answer, and never give a value.
fn get(server: &Server, member: &Address, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>, String> {
    match server.scheme {
        Some(Scheme::Https) => member.connect(timeout).map(|_| None).map_err(|it| it.to_string()),
        Some(Scheme::Redis) => ping_redis(member, timeout).map(|()| None),
        Some(Scheme::Http) => get_from_http(&http_agent(timeout, timeout), member, &server.path, key),
        _ => {
            let etcd = kvferry_etcd::Client::new(vec![member.clone()], timeout);
            etcd.and_then(|etcd| block_on(etcd.get(key))?).map_err(|error| error.to_string())
        }
    }
}

fn get_from_http(agent: &Agent, member: &Address, path: &str, key: &str) -> Result<Option<Vec<u8>>, String> {
    let escaped: String = key.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let target = format!("/{}?key={escaped}", if path.is_empty() { "metadata" } else { path });
    let request = || agent.get(format!("http://{member}{target}"));
    let mut response = request().call().map_err(explain)?;
    let challenge = response.headers().get("WWW-Authenticate").and_then(|it| it.to_str().ok());
    if let Some(challenge) = challenge.filter(|challenge| digest::is_ours(challenge))
        && let Ok(Admission::Token(token)) = Admission::from_env()
    {
        let proof = digest::answer(token.secret(), "GET", &target, challenge);
        response = request().header("Authorization", proof).call().map_err(explain)?;
    }
    match response.status().as_u16() {
        401 => Err(format!("it refuses this process, so {HOW_TO_SET}")),
        404 => Ok(None),
        200 => response.body_mut().with_config().limit(REPLY_BYTES).read_to_vec().map(Some).map_err(explain),
        status => Err(format!("it answered with status {status}")),
    }
}

fn ping_redis(member: &Address, timeout: Duration) -> Result<(), String> {
    let mut stream = member.connect(timeout / 2).map_err(|cause| cause.to_string())?;
    let mut line = String::new();
    let mut ask = || -> io::Result<usize> {
        stream.set_read_timeout(Some(timeout / 2))?;
        stream.write_all(b"PING\r\n")?;
        BufReader::new((&stream).take(REPLY_BYTES)).read_line(&mut line)
    };
    ask().map_err(|cause| format!("no answer to PING: {cause}"))?;
    let is_redis = line.starts_with("+PONG") || line.starts_with("-NOAUTH");
    if is_redis { Ok(()) } else { Err("what answers there is not Redis".into()) }
}
