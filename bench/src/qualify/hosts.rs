//! Finding the hosts, and asking them.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_util::future::join_all;
use kvferry_rpc::{Address, Call, MasterAddress, Masters, Network, Peers, RequestOptions, Scope, printable};
use kvferry_shard::block_on;
use kvferry_wire::{ListNodes, ListRails, NodeId, NodeInfo, Nodes, Outcome, Rails, Role, Trial, Tried};

use crate::control::{Control, Request};

pub(super) struct Host {
    pub(super) name: String,
    /// Where this process reaches its trials.
    pub(super) address: Address,
    /// Where the other hosts do.
    pub(super) peer: NodeInfo,
    pub(super) ports: Vec<String>,
    /// Why it takes no part, or no more.
    pub(super) fault: Option<String>,
}

impl Host {
    pub(super) fn at(name: &Address, address: Address) -> Self {
        let peer = NodeInfo { id: NodeId(0), address: address.to_string(), ..Default::default() };
        Self { name: name.to_string(), address, peer, ports: Vec::new(), fault: None }
    }

    /// Those with the same share their network cards.
    pub(super) fn machine(&self) -> &str {
        if self.address.is_relative() { "localhost" } else { &self.address.host }
    }
}

pub(super) struct TrialClient {
    network: Network,
    scope: Scope,
    peers: Arc<Peers>,
    /// Only ever renewed.
    call: Call,
    timeout: Duration,
    with_gpus: bool,
}

impl TrialClient {
    pub(super) fn new(network: &Network, timeout: Duration, with_gpus: bool) -> Result<Self> {
        let scope = Scope::new("survey", network.shards.clone());
        let (peers, call) = (Peers::new(network, Role::Node, &scope), scope.call(timeout)?);
        Ok(Self { network: network.clone(), scope, peers, call, timeout, with_gpus })
    }

    pub(super) fn targets(&self, names: &[Address]) -> Result<Vec<Host>> {
        ensure!(names.len() >= 2, "a link needs two hosts, and only one is named");
        if let Some(name) =
            names.iter().find(|name| name.is_relative()).filter(|_| !names.iter().all(Address::is_relative))
        {
            bail!("the other hosts cannot reach {name}; name it by an address that they can");
        }
        let find = |name: &Address| {
            let port = Control::connect_within(name, self.network.admission.token(), self.timeout)
                .and_then(|mut control| control.ask_by(&Request::Trials, Instant::now() + self.timeout));
            match port {
                Ok(port) => Host::at(name, Address { port, ..name.clone() }),
                Err(error) => Host { fault: Some(format!("{error:#}")), ..Host::at(name, name.clone()) },
            }
        };
        let hosts = thread::scope(|scope| {
            let threads: Vec<_> = names.iter().map(|name| scope.spawn(move || find(name))).collect();
            threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
        });
        let (hosts, mut seen) = (block_on(self.list_rails(hosts))?, HashMap::new());
        for host in hosts.iter().filter(|host| host.fault.is_none()) {
            if let Some(first) = seen.insert(host.peer.id, &host.name) {
                bail!("{first} and {} are the same target; name it once", host.name);
            }
        }
        Ok(hosts)
    }

    pub(super) async fn nodes_of(&self, master: &MasterAddress, one_per_host: bool) -> Result<Vec<Host>> {
        let masters = Masters::new(&self.network, master.clone(), &self.scope);
        let Nodes { nodes } =
            masters.ask(&self.call.renewed(2 * self.timeout), self.options(), ListNodes {}).await?;
        let host = |peer: NodeInfo| {
            let address = masters.address_of(&peer)?;
            anyhow::Ok(Host { peer, ..Host::at(&address, address.clone()) })
        };
        let mut hosts = nodes.into_iter().map(host).collect::<Result<Vec<_>>>()?;
        hosts.sort_by_key(|host| (host.address.ip(), host.address.clone()));
        hosts.dedup_by(|host, before| one_per_host && host.machine() == before.machine());
        let (count, what) = (hosts.len(), if one_per_host { "hosts with nodes" } else { "nodes" });
        ensure!(count >= 2, "a link needs two {what}, and master {master} has {count}");
        Ok(self.list_rails(hosts).await)
    }

    /// Learns their RDMA ports and their names in trials.
    async fn list_rails(&self, mut hosts: Vec<Host>) -> Vec<Host> {
        let list_rails = async |host: &mut Host| match self.rails_of(host).await {
            Ok(Rails { id, ports }) => {
                host.peer.id = id;
                host.ports = ports.iter().map(|port| printable(port)).collect();
            }
            Err(fault) => host.fault = Some(fault),
        };
        join_all(hosts.iter_mut().filter(|host| host.fault.is_none()).map(list_rails)).await;
        hosts
    }

    /// The error says why the host does not answer this process.
    pub(super) async fn rails_of(&self, host: &Host) -> Result<Rails, String> {
        let (peer, call) =
            (self.peers.get(&host.address), self.call.renewed(2 * self.timeout + self.driver_start()));
        peer.ask(&call, self.options(), ListRails { with_gpus: self.with_gpus })
            .await
            .map_err(|error| error.to_string())
    }

    /// One outcome for each peer. An error is the sender's own.
    pub(super) async fn trial(
        &self,
        sender: &Host,
        peers: Vec<NodeInfo>,
        port: &str,
        duration: Duration,
    ) -> Result<Vec<Outcome>> {
        let [duration_ms, patience_ms] = [duration, self.timeout].map(|time| time.as_millis() as u64);
        let (count, trial) = (peers.len(), Trial { peers, port: port.into(), duration_ms, patience_ms });
        // The sender gives up sooner by itself, and says meanwhile that it is at work.
        let timeout = self.timeout + kvferry_rpc::PROGRESS_INTERVAL;
        let call = self.call.renewed(2 * duration + 6 * timeout + self.driver_start());
        let options = RequestOptions::with_idle_timeout(timeout);
        let Tried { outcomes } = self.peers.get(&sender.address).ask(&call, options, trial).await?;
        ensure!(outcomes.len() == count, "it answered for {} peers instead of {count}", outcomes.len());
        let clean =
            |it: Outcome| Outcome { failure: printable(&it.failure), path: printable(&it.path), ..it };
        Ok(outcomes.into_iter().map(clean).collect())
    }

    /// Starting NVIDIA's driver or a GPU's context takes seconds on a host with many.
    fn driver_start(&self) -> Duration {
        Duration::from_secs(if self.with_gpus { 30 } else { 0 })
    }

    fn options(&self) -> RequestOptions<'static> {
        RequestOptions::with_idle_timeout(self.timeout)
    }
}
