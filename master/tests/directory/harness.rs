use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use kvferry_master::{Directory, Eviction, Millis, Past, Policy, Ticket};
use kvferry_wire::*;

pub const TTL: Millis = 10_000;
pub const STARTUP_GRACE: Millis = 500;
pub const BEAT: Millis = 1000;
pub const LEASE: Millis = 10_000;

/// A stand-in that stores what it is given and obeys its orders.
#[derive(Clone, Default)]
pub struct Node {
    pub capacity: u64,
    pub values: BTreeMap<Version, (String, u64)>,
    pub frozen: bool,
    /// Its machine and its network namespace there.
    pub host: (u64, u64),
    pub disk: NodeId,
    pub floor: u64,
    pub expelled: Vec<NodeId>,
    /// The last that it was given. It carries none out.
    pub replication: u64,
    epoch: u64,
    obeyed: u64,
    current_epoch: u64,
    removal_epoch: u64,
    fencing: u64,
    polling: Option<Ticket>,
}

impl Node {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, ..Self::default() }
    }
}

pub struct Harness {
    pub directory: Directory,
    epoch: u64,
    pub now: Millis,
    pub nodes: BTreeMap<u64, Node>,
    tickets: usize,
    replies: HashMap<Ticket, Message>,
}

pub fn keys(names: &[&str]) -> Keys {
    names.iter().collect()
}

pub fn claim(names: &[&str], size: u64) -> Claim {
    Claim::new(keys(names), vec![size; names.len()], 30_000)
}

/// Its values take their sizes and no more.
pub fn policy() -> Policy {
    Policy { charges_keys: false, ..Policy::default() }
}

/// The nodes of each placement.
pub fn holders(reply: &Placements) -> Vec<Vec<u64>> {
    reply
        .iter()
        .map(|(_, holders)| holders.iter().map(|index| reply.nodes[*index as usize].id.0).collect())
        .collect()
}

impl Harness {
    pub fn add(&mut self, id: u64, capacity: u64, host: (u64, u64)) {
        self.nodes.insert(id, Node { host, ..Node::new(capacity) });
        assert!(self.join(id));
    }

    /// The nodes are numbered from 1.
    pub fn new(capacities: &[u64]) -> Self {
        Self::with(Eviction::default(), capacities)
    }

    pub fn with(eviction: Eviction, capacities: &[u64]) -> Self {
        Self::under(Policy { eviction, ..policy() }, capacities)
    }

    pub fn under(policy: Policy, capacities: &[u64]) -> Self {
        Self::after(&Past::None, policy, capacities)
    }

    /// A master that repairs nothing, because a new one waits a TTL before it does and this one's TTL is a day.
    pub fn without_repairs(eviction: Eviction, capacities: &[u64]) -> Self {
        let policy = Policy { eviction, node_ttl: Duration::from_secs(24 * 3600), ..policy() };
        let mut harness = Self::after(&Past::Unknown, policy, capacities);
        harness.pass(STARTUP_GRACE + BEAT);
        harness
    }

    fn after(past: &Past, policy: Policy, capacities: &[u64]) -> Self {
        let (nodes, replies) = Default::default();
        let mut harness =
            Self { directory: Directory::new(1, policy, past), epoch: 1, now: 0, nodes, tickets: 0, replies };
        for (id, &capacity) in (1..).zip(capacities) {
            harness.nodes.insert(id, Node::new(capacity));
            assert!(harness.join(id));
        }
        harness
    }

    /// A new master, which no node has joined yet.
    pub fn restart(&mut self) {
        self.restart_after(&Past::Unknown);
        self.pass(STARTUP_GRACE + BEAT);
    }

    /// A new master that has yet to open.
    pub fn restart_after(&mut self, past: &Past) {
        self.epoch += 1;
        (self.directory, self.now) = (Directory::new(self.epoch, policy(), past), 0);
        self.nodes.values_mut().for_each(|node| (node.frozen, node.polling) = (true, None));
    }

    /// Whether the node was let in with its values.
    pub fn join(&mut self, id: u64) -> bool {
        let Node { capacity, values, expelled, epoch: last_epoch, current_epoch, removal_epoch, .. } =
            self.nodes[&id].clone();
        let node = NodeInfo { id: NodeId(id), address: format!("host{id}:1"), ..Default::default() };
        let ticket = self.send(Join {
            last_epoch,
            expelled,
            current_epoch,
            removal_epoch,
            disk: self.nodes[&id].disk,
            machine: self.nodes[&id].host.0,
            network: self.nodes[&id].host.1,
            ..Join::new(node, capacity)
        });
        let Some(Message::Joined(joined)) = self.reply(ticket) else { return false };
        let inventory = Inventory {
            node: NodeId(id),
            keys: values.values().map(|(key, _)| key).collect(),
            values: values.iter().map(|(&version, &(_, size))| Value { version, size }).collect(),
            pins: vec![Pin::None; values.len()],
            replicas: vec![1; values.len()],
            on_disk: false,
        };
        self.ask::<Done>(inventory);
        let node = self.nodes.get_mut(&id).unwrap();
        (node.epoch, node.obeyed, node.fencing, node.frozen) = (joined.epoch, 0, 0, false);
        self.settle();
        true
    }

    pub fn send(&mut self, request: impl Into<Message>) -> Ticket {
        let ticket = self.submit(request);
        self.settle();
        ticket
    }

    pub fn reply(&mut self, ticket: Ticket) -> Option<Message> {
        self.replies.remove(&ticket)
    }

    pub fn ask<Reply: TryFrom<Message, Error = Message>>(&mut self, request: impl Into<Message>) -> Reply {
        let ticket = self.send(request);
        self.reply(ticket).expect("the reply is held").try_into().unwrap()
    }

    pub fn pass(&mut self, duration: Millis) {
        let end = self.now + duration;
        while self.now < end {
            self.now = self.directory.next_wake().clamp(self.now + 1, end);
            self.settle();
        }
    }

    pub fn freeze(&mut self, id: u64, frozen: bool) {
        self.nodes.get_mut(&id).unwrap().frozen = frozen;
        self.settle();
    }

    /// Claims and writes. Gives the reply to the claim, and the commit that would end it.
    pub fn write(&mut self, claim: Claim) -> (Placements, Commit) {
        let reply: Placements = self.ask(claim.clone());
        let mut commit = Commit { versions: vec![], landed: vec![] };
        for ((placement, nodes), key) in reply.placements.iter().zip(holders(&reply)).zip(claim.keys.iter()) {
            if placement.status != Status::Ok {
                continue;
            }
            let Value { version, size } = placement.value;
            for id in &nodes {
                self.nodes
                    .get_mut(id)
                    .unwrap()
                    .values
                    .insert(version, (String::from_utf8_lossy(key).into(), size));
            }
            commit.versions.push(version);
            commit.landed.push(u16::MAX);
        }
        (reply, commit)
    }

    pub fn put(&mut self, claim: Claim) -> Placements {
        let (reply, commit) = self.write(claim);
        assert!(self.ask::<Statuses>(commit).statuses.iter().all(|status| *status == Status::Ok));
        reply
    }

    pub fn locate(&mut self, names: &[&str], intent: Intent) -> Placements {
        self.ask(Lookup::new(keys(names), intent, true))
    }

    pub fn has(&mut self, name: &str) -> bool {
        self.ask::<Statuses>(Lookup::new(keys(&[name]), Intent::Probe, false)).statuses == [Status::Ok]
    }

    /// Unlike [`send`](Self::send), it does not advance the directory.
    pub fn submit(&mut self, request: impl Into<Message>) -> Ticket {
        self.tickets += 1;
        self.directory.handle(self.now, Ticket(self.tickets), request.into());
        Ticket(self.tickets)
    }

    /// Advances the directory once.
    pub fn turn(&mut self) {
        self.directory.advance(self.now);
        self.replies.extend(std::iter::from_fn(|| self.directory.poll_reply()));
    }

    /// Runs the directory and the nodes until neither has anything to do at this time.
    pub fn settle(&mut self) {
        loop {
            self.turn();
            let ids: Vec<_> = self.nodes.keys().copied().collect();
            if ids.into_iter().filter(|id| self.step_node(*id)).count() == 0
                && self.directory.next_wake() > self.now
            {
                return;
            }
        }
    }

    fn step_node(&mut self, id: u64) -> bool {
        let node = self.nodes.get_mut(&id).unwrap();
        if node.frozen || node.epoch != self.epoch {
            return false;
        }
        match node.polling.map(|ticket| self.replies.remove(&ticket)) {
            None => {}
            Some(None) => return false,
            Some(Some(Message::Orders(orders))) => {
                orders.drops.iter().for_each(|version| drop(node.values.remove(version)));
                (node.obeyed, node.fencing, node.floor) = (orders.position, orders.fencing, orders.floor);
                node.removal_epoch = node.removal_epoch.max(orders.removal_epoch);
                node.current_epoch = if orders.is_current { node.epoch } else { node.current_epoch };
                node.replication =
                    orders.replication.map_or(node.replication, |replication| replication.number);
                node.expelled.extend(orders.expelled);
            }
            Some(Some(_)) => {
                node.frozen = true;
                return false;
            }
        }
        let Node { epoch, capacity, obeyed, fencing, replication, disk, .. } = *node;
        let ticket = self.submit(Poll {
            obeyed,
            fencing,
            replication,
            disk,
            ..Poll::new(NodeId(id), epoch, capacity)
        });
        self.nodes.get_mut(&id).unwrap().polling = Some(ticket);
        true
    }
}
