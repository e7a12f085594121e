//! The master's decisions. Requests and the time go in, and replies come out.
//!
//! - [`catalog`] has the keys and which nodes hold them, and [`queues`] the order of their eviction.
//! - [`groups`] ties keys together, and [`selection`] picks keys for a removal in bulk.
//! - [`claims`] has the puts under way, and [`members`] the nodes and the orders on their way to them.
//! - [`lookup`], [`put`], [`removal`] and [`membership`] serve the requests.
//! - [`recovery`] decides which values from before this master may come back.

mod catalog;
mod claims;
mod groups;
mod lookup;
mod members;
mod membership;
mod placement;
mod put;
mod queues;
mod recovery;
mod removal;
mod reply;
mod selection;

use std::collections::VecDeque;
use std::time::Duration;

use kvferry_link::unserved;
use kvferry_wire::{Error, Message, Nodes, Result, Role};

use self::catalog::Catalog;
use self::claims::Claims;
use self::members::Members;
use self::recovery::Recovery;
use self::removal::{HeldReply, Sweep};
use self::selection::Selection;

/// Milliseconds since the directory was made.
pub type Millis = u64;

/// Pairs a reply with its request. Every request gets exactly one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub usize);

/// Entries that one slice of background work visits: about a millisecond.
const SLICE: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub lease: Duration,
    pub soft_pin: Duration,
    /// A node that is silent for this long is expelled.
    pub node_ttl: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        let [lease, soft_pin, node_ttl] = [10, 30 * 60, 10].map(Duration::from_secs);
        Self { lease, soft_pin, node_ttl }
    }
}

impl Policy {
    pub(crate) fn check(&self) -> Result<()> {
        let year = Duration::from_secs(365 * 24 * 3600);
        if self.lease.max(self.soft_pin).max(self.node_ttl) > year {
            return Err(Error::invalid("a lease, a soft pin and a node's TTL can last a year at most"));
        }
        if self.node_ttl < Duration::from_millis(100) {
            return Err(Error::invalid("a node's TTL must be at least 100ms"));
        }
        Ok(())
    }

    fn ttl_ms(&self) -> Millis {
        self.node_ttl.as_millis() as Millis
    }

    /// The longest that a node's poll is held, and so the gap between its heartbeats.
    fn beat_ms(&self) -> Millis {
        (self.ttl_ms() / 10).min(1000)
    }
}

pub struct Directory {
    policy: Policy,
    now: Millis,
    next_tick: Millis,
    catalog: Catalog,
    claims: Claims,
    members: Members,
    recovery: Recovery,
    sweeps: VecDeque<Sweep>,
    held: Vec<HeldReply>,
    replies: VecDeque<(Ticket, Message)>,
}

impl Directory {
    /// `epoch` must differ from that of every earlier master, and should be greater.
    pub fn new(epoch: u64, policy: Policy) -> Self {
        Self {
            policy,
            now: 0,
            next_tick: 0,
            catalog: Catalog::new(epoch),
            claims: Claims::new(epoch),
            members: Members::default(),
            recovery: Recovery::new(policy.ttl_ms()),
            sweeps: VecDeque::new(),
            held: Vec::new(),
            replies: VecDeque::new(),
        }
    }

    /// Call [`advance`](Self::advance) afterwards.
    pub fn handle(&mut self, now: Millis, ticket: Ticket, request: Message) {
        self.set_clock(now);
        let outcome = match request {
            Message::Lookup(lookup) => Ok(Some(self.lookup(&lookup))),
            Message::Claim(claim) => self.claim(&claim).map(Some),
            Message::Commit(commit) => Ok(self.commit(ticket, &commit)),
            Message::Remove(remove) => Ok(self.remove(ticket, &remove)),
            Message::RemoveAll(request) => {
                Ok(self.remove_all(ticket, Selection::all(request.prefix), request.force))
            }
            Message::RemoveMatching(request) => Selection::matching(request.prefix, &request.pattern)
                .map(|selection| self.remove_all(ticket, selection, request.force)),
            Message::ListNodes(_) => {
                let nodes = self.members.present().map(|(_, member)| member.info.clone()).collect();
                Ok(Some(Nodes { nodes }.into()))
            }
            Message::Join(join) => self.join(join).map(Some),
            Message::Inventory(inventory) => self.take_inventory(&inventory).map(Some),
            Message::Poll(poll) => self.poll(ticket, &poll).map(|()| None),
            Message::Leave(leave) => Ok(Some(self.leave(leave.node))),
            other => Err(unserved(&other, Role::Master)),
        };
        let reply = outcome.unwrap_or_else(|error| Some(Message::from(&error)));
        self.replies.extend(reply.map(|reply| (ticket, reply)));
    }

    /// Does what is due, and one slice of the work that is too large to do at once.
    pub fn advance(&mut self, now: Millis) {
        self.set_clock(now);
        if now >= self.next_tick {
            self.next_tick = now + self.policy.beat_ms() / 2;
            self.expel_the_silent();
            self.expire_claims();
            self.recovery.advance(now, self.members.any_joining());
            self.members.hurry_all();
        }
        self.clear_departed();
        self.sweep();
        self.answer_polls();
        self.release_replies();
    }

    /// When [`advance`](Self::advance) must be called if no request comes.
    pub fn next_wake(&self) -> Millis {
        if self.sweeps.is_empty() && self.members.next_departed().is_none() {
            self.next_tick
        } else {
            self.now
        }
    }

    pub fn poll_reply(&mut self) -> Option<(Ticket, Message)> {
        self.replies.pop_front()
    }

    fn set_clock(&mut self, now: Millis) {
        // If the master itself was paused, the nodes' heartbeats are waiting to be read.
        if now > self.now + 2 * self.policy.beat_ms() {
            self.members.excuse_silence(now - self.now);
            self.recovery.extend(now - self.now);
        }
        self.now = now;
    }
}
