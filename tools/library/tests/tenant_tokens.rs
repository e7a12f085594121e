//! A client that has a tenant's token, and sends requests that the real client never would.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use kvferry::Store;
use kvferry_client::{Client, ClientConfig};
use kvferry_dataplane::Stack;
use kvferry_master::{Master, Policy};
use kvferry_node::{Node, NodeConfig};
use kvferry_rpc::{Address, Admission, Peers, RequestOptions, Scope, Token};
use kvferry_shard::{ShardConfig, block_on};
use kvferry_shm::{ShmBackend, UnixTransport};
use kvferry_wire::*;

const PATIENCE: Duration = Duration::from_secs(20);

fn network(tenant: Option<&str>) -> Stack {
    let token = Token::parse(b"the-cluster-token-0123456789").unwrap();
    let token = tenant.map(|name| token.for_tenant(name).unwrap()).unwrap_or(token);
    let mut stack = kvferry_tcp::network(&ShardConfig::from_env(1).unwrap()).unwrap();
    stack.admission = Admission::Token(Arc::new(token));
    stack.local = Some(Arc::new(UnixTransport::from_env().unwrap()));
    stack.with(|_| Arc::new(ShmBackend))
}

fn ask<R: Reply>(network: &Stack, role: Role, address: SocketAddr, request: impl Body) -> Result<R> {
    let scope = Scope::new("test", network.shards.clone());
    let (peer, call) =
        (Peers::new(network, role, &scope).get(&Address::from(address)), scope.call(PATIENCE)?);
    let outcome = block_on(peer.ask(&call, RequestOptions::default(), request))?;
    drop(call);
    scope.close();
    outcome
}

fn key_of(tenant: &str, key: &str) -> Keys {
    [[tenant_prefix(tenant).unwrap(), key.into()].concat()].iter().collect()
}

struct Cluster {
    admin: Stack,
    mallory: Stack,
    alice: Store,
    node: Node,
    master: Master,
}

impl Cluster {
    /// Alice has one value, under the key "secret".
    fn start() -> Self {
        let (admin, here) = (network(None), SocketAddr::from((Ipv4Addr::LOCALHOST, 0)));
        let master = Master::start(&admin, here, Policy::default()).unwrap();
        let node = Node::start(&admin, NodeConfig::new(master.address(), here.into(), 1 << 20)).unwrap();
        let alice = Client::connect(&network(Some("alice")), ClientConfig::new(master.address())).unwrap();
        let alice = Store::from(alice);
        alice.put("secret", b"value").unwrap();
        Self { admin, mallory: network(Some("mallory")), alice, node, master }
    }

    fn has(&self, key: &str) -> bool {
        self.alice.low_level().exists([key].iter().collect(), Intent::Probe).wait().unwrap() == [Ok(true)]
    }
}

#[test]
fn the_master_refuses_every_request_about_another_tenants_keys() {
    let cluster = Cluster::start();
    let (keys, own) = (key_of("alice", "secret"), key_of("mallory", "key"));
    let mut requests: Vec<Message> = vec![
        Lookup::new(keys.clone(), Intent::Lease, true).into(),
        Remove { keys: keys.clone(), force: true }.into(),
        Claim { replace: true, ..Claim::new(keys.clone(), vec![1], 1000) }.into(),
        Claim { groups: keys.clone(), ..Claim::new(own, vec![1], 1000) }.into(),
        SetQuota { tenant: "alice".into(), bytes: 1 }.into(),
        Join::new(NodeInfo { id: NodeId(9), address: "host:1".into(), ..NodeInfo::default() }, 1 << 30)
            .into(),
        Leave { node: NodeId(9) }.into(),
        Drain { node: NodeId(9) }.into(),
    ];
    // A prefix that stops short of the tenant's name would match every tenant with a name of that length.
    for prefix in [vec![], vec![7], b"\x07mallor".to_vec(), vec![0], tenant_prefix("alice").unwrap()] {
        requests.push(RemoveAll { prefix: prefix.clone(), force: true }.into());
        requests.push(RemoveMatching { prefix: prefix.clone(), pattern: ".".into(), force: true }.into());
        requests.push(ListKeys { prefix, pattern: String::new(), cursor: 0 }.into());
    }
    for request in requests {
        let refusal = ask::<Done>(&cluster.mallory, Role::Master, cluster.master.address(), request.clone());
        assert_eq!(refusal.map_err(|error| error.kind()), Err(ErrorKind::Denied), "{request:?}");
    }
    assert!(cluster.has("secret"));
}

#[test]
fn another_tenants_claim_can_be_neither_committed_nor_given_up() {
    let Cluster { admin, mallory, master, .. } = &Cluster::start();
    let claim = Claim::new(key_of("alice", "next"), vec![1], 20_000);
    let claimed: Placements = ask(admin, Role::Master, master.address(), claim).unwrap();
    let versions = vec![claimed.placements[0].value.version];
    let commit = Commit { versions: versions.clone(), landed: vec![1] };
    for request in [Message::from(commit.clone()), Abort { writer: 0, versions }.into()] {
        let Statuses { statuses } = ask(mallory, Role::Master, master.address(), request).unwrap();
        assert_eq!(statuses, [Status::Revoked]);
    }
    assert_eq!(
        ask(admin, Role::Master, master.address(), commit),
        Ok(Statuses { statuses: vec![Status::Ok] })
    );
}

#[test]
fn a_node_gives_a_tenant_neither_anothers_value_nor_its_pool() {
    let Cluster { admin, mallory, master, node, .. } = &Cluster::start();
    let keys = key_of("alice", "secret");
    let found: Placements =
        ask(admin, Role::Master, master.address(), Lookup::new(keys.clone(), Intent::Probe, true)).unwrap();
    let read = Access::read(found.nodes[0].id, keys, vec![found.placements[0].value]);
    assert_eq!(ask(admin, Role::Node, node.bound(), read.clone()), Ok(Served { statuses: vec![Status::Ok] }));

    let whole = Access { parts: vec![Part { value: 0, offset: 0, length: 5 }], ..read.clone() };
    let under_own_key = Access { keys: key_of("mallory", "secret"), ..read.clone() };
    let mapped = Access { mapped: true, ..under_own_key.clone() };
    for request in [
        Message::from(read),
        whole.into(),
        mapped.into(),
        Share {}.into(),
        ListRails { with_gpus: false }.into(),
    ] {
        let refusal = ask::<Served>(mallory, Role::Node, node.bound(), request.clone());
        assert_eq!(refusal.map_err(|error| error.kind()), Err(ErrorKind::Denied), "{request:?}");
    }
    assert_eq!(
        ask(mallory, Role::Node, node.bound(), under_own_key),
        Ok(Served { statuses: vec![Status::Missing] })
    );
}

#[test]
fn a_token_whose_name_was_changed_opens_nothing() {
    let Cluster { mallory, master, .. } = &Cluster::start();
    let mut forged = mallory.clone();
    let text = mallory.admission.token().unwrap().secret().replace("mallory", "alice");
    forged.admission = Admission::Token(Arc::new(Token::parse(text.as_bytes()).unwrap()));
    let refusal = ask::<Done>(&forged, Role::Master, master.address(), Ping {});
    assert_eq!(refusal.map_err(|error| error.kind()), Err(ErrorKind::Denied));
}
