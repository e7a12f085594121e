//! The master's decisions. Requests and the time go in, and replies come out.
//!
//! - [`catalog`] has the keys and which nodes hold them, and [`queues`] the order of their eviction.
//! - [`groups`] ties keys together, and [`selection`] picks keys for a removal in bulk.
//! - [`claims`] has the puts under way, and [`members`] the nodes and the orders on their way to them.
//! - [`aborts`] ends the claims of a writer that has given up.
//! - [`lookup`], [`put`], [`removal`], [`sweep`] and [`membership`] serve the requests, and [`jobs`] cuts the
//!   large ones into slices.
//! - [`placement`] picks the nodes for a put, [`hosts`] keeps its replicas apart, and [`room`] picks what makes way.
//! - [`tenants`] knows how far each tenant is above its share, and [`quotas`] sets those shares.
//! - [`recovery`] decides which values from before this master may come back, and [`startup_grace`] waits for them.
//! - [`repair`] decides what is copied from node to node, and [`replication`] tells the nodes.
//! - [`tiers`] moves values to and from a node's own disk, and [`offload`] to the disks of others.
//! - [`returns`] judges a disk or a pool file that comes back, and [`tombstones`] knows what that has missed.
//!   [`superseded`] knows which keys have had another value meanwhile.
//! - [`prompts`] counts what the cache has served, and [`misses`] says why it has not served the rest.
//! - [`inspection`] describes all of that to operators, and [`changes`] tells routers which keys come and go.

mod aborts;
mod catalog;
mod changes;
mod claims;
mod groups;
mod hosts;
mod inspection;
mod jobs;
mod lookup;
mod members;
mod membership;
mod misses;
mod offload;
mod placement;
mod prompts;
mod put;
mod queues;
mod quotas;
mod ranking;
mod recovery;
mod removal;
mod repair;
mod replication;
mod reply;
mod returns;
mod room;
mod selection;
mod startup_grace;
mod superseded;
mod sweep;
mod tenants;
mod tiers;
mod tombstones;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use kvferry_rpc::{LeaderState, unserved};
use kvferry_wire::{Done, Message, Nodes, Report, Result, Role};

use self::aborts::Writers;
use self::catalog::Catalog;
pub use self::changes::{Change, Changes, Medium};
use self::claims::Claims;
use self::inspection::Faults;
use self::jobs::SlicedJob;
use self::lookup::{checking, locating};
use self::members::Members;
use self::membership::adopting;
use self::misses::Misses;
use self::prompts::{Prompts, reporting};
use self::put::committing;
use self::recovery::Recovery;
use self::removal::{HeldReply, removing};
use self::repair::Repairs;
use self::selection::Selection;
use self::startup_grace::StartupGrace;
use self::superseded::Superseded;
use self::sweep::Sweep;
use self::tiers::forgetting;
use self::tombstones::Tombstones;
use crate::Policy;
use crate::overview::Totals;

/// Milliseconds since the directory was made.
pub type Millis = u64;

/// Pairs a reply with its request. Every request gets exactly one reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub usize);

/// The keys, claims or entries that one slice of work visits: well under a millisecond.
const SLICE: usize = 1024;

/// What is known of the masters before this one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Past {
    /// There were none.
    None,
    /// Nothing was kept, so only the nodes can tell.
    Unknown,
    /// The election has kept the last leader's state, and this master persists its own there.
    Recorded(LeaderState),
    /// A state file has kept it. `is_awaited` says whether running nodes may know this master's address.
    Stored { leader_state: LeaderState, is_awaited: bool },
}

impl Past {
    /// Whether running nodes may be about to bring values.
    fn is_awaited(&self) -> bool {
        !matches!(self, Self::None | Self::Stored { is_awaited: false, .. })
    }
}

pub struct Directory {
    policy: Policy,
    now: Millis,
    next_tick: Millis,
    catalog: Catalog,
    claims: Claims,
    writers: Writers,
    /// The hashes of the keys whose claims are still evicting.
    paused_keys: BTreeSet<u64>,
    members: Members,
    /// The quotas that were set while a master ran. They win over the policy's.
    quota_overrides: BTreeMap<String, u64>,
    recovery: Recovery,
    tombstones: Tombstones,
    superseded: Superseded,
    /// The number of the fencing state that every held poll has been checked against.
    announced_fencing: u64,
    startup_grace: StartupGrace,
    repairs: Repairs,
    /// The sequences of the claims that are due a check for expiry.
    unchecked_claims: Range<u64>,
    jobs: VecDeque<(Ticket, Box<dyn SlicedJob>)>,
    sweeps: VecDeque<Sweep>,
    held: Vec<HeldReply>,
    replies: VecDeque<(Ticket, Message)>,
    totals: Totals,
    prompts: Prompts,
    misses: Misses,
    faults: Faults,
}

impl Directory {
    /// `epoch` must differ from that of every earlier master, and should be greater.
    pub fn new(epoch: u64, policy: Policy, past: &Past) -> Self {
        let mut directory = Self {
            now: 0,
            next_tick: 0,
            catalog: Catalog::new(epoch, &policy),
            claims: Claims::new(epoch),
            writers: Writers::default(),
            paused_keys: BTreeSet::new(),
            members: Members::default(),
            quota_overrides: past.quotas(),
            recovery: Recovery::new(epoch, past, policy.ttl_ms()),
            tombstones: Tombstones::default(),
            superseded: Superseded::default(),
            announced_fencing: 0,
            startup_grace: StartupGrace::new(&policy, past),
            repairs: Repairs::default(),
            unchecked_claims: 0..0,
            jobs: VecDeque::new(),
            sweeps: VecDeque::new(),
            held: Vec::new(),
            replies: VecDeque::new(),
            totals: Totals::default(),
            prompts: Prompts::default(),
            misses: Misses::default(),
            faults: Faults::default(),
            policy,
        };
        directory.apply_quotas();
        directory
    }

    /// Does at most one slice of work. It may leave more, so look at [`next_wake`](Self::next_wake) afterwards.
    pub fn handle(&mut self, now: Millis, ticket: Ticket, request: Message) {
        self.set_clock(now);
        let is_from_node = matches!(request, Message::Join(_) | Message::Poll(_) | Message::Leave(_));
        if let Some(request) = self.startup_grace.defer(ticket, request) {
            self.serve(ticket, request);
        }
        self.answer_polls();
        if is_from_node {
            self.release_replies();
        }
    }

    fn serve(&mut self, ticket: Ticket, request: Message) {
        if let Err(error) = self.dispatch(ticket, request) {
            self.reply(ticket, &error);
        }
    }

    fn dispatch(&mut self, ticket: Ticket, request: Message) -> Result<()> {
        match request {
            Message::Lookup(lookup) if lookup.locate => self.start(ticket, locating(lookup)),
            Message::Lookup(lookup) => self.start(ticket, checking(lookup)),
            Message::Claim(claim) => self.claim(ticket, claim)?,
            Message::Commit(commit) => self.start(ticket, committing(commit, self)),
            Message::Abort(abort) => self.abort(ticket, abort),
            Message::Remove(remove) => self.start(ticket, removing(remove)),
            Message::RemoveAll(request) => {
                self.remove_all(ticket, Selection::all(request.prefix), request.force)
            }
            Message::RemoveMatching(request) => {
                self.remove_all(ticket, Selection::matching(request.prefix, &request.pattern)?, request.force)
            }
            Message::ListKeys(request) => self.list_keys(request).map(|list| self.reply(ticket, list))?,
            Message::Prompt(prompt) => self.start(ticket, reporting(prompt)),
            Message::ListNodes(_) => {
                let nodes = self.members.present().map(|(_, member)| member.info.clone()).collect();
                self.reply(ticket, Nodes { nodes })
            }
            Message::Inspect(_) => {
                let json = serde_json::to_string(&self.overview()).expect("it has only names and numbers");
                self.reply(ticket, Report { json })
            }
            Message::SetQuota(request) => self.set_quota(ticket, &request)?,
            Message::Configure(_) => self.reply(ticket, self.policy.for_nodes()),
            Message::Join(join) => self.join(join).map(|joined| self.reply(ticket, joined))?,
            Message::Inventory(inventory) => self.start(ticket, adopting(inventory)),
            Message::Lost(report) => self.start(ticket, forgetting(report)),
            Message::Poll(poll) => self.poll(ticket, &poll)?,
            Message::Copied(report) => {
                self.copied(&report).map(|()| self.reply(ticket, Done { count: 0 }))?
            }
            Message::Drain(drain) => self.drain(drain.node).map(|draining| self.reply(ticket, draining))?,
            Message::Leave(leave) => {
                let done = self.leave(leave.node);
                self.reply(ticket, done)
            }
            other => return Err(unserved(&other, Role::Master)),
        }
        Ok(())
    }

    /// Does what is due, and a slice of each kind of work that is too large to do at once.
    pub fn advance(&mut self, now: Millis) {
        self.set_clock(now);
        if now >= self.next_tick {
            self.next_tick = now + self.policy.beat_ms() / 2;
            self.expel_the_silent();
            self.members.stop_awaiting(|until, _| now >= until);
            if self.unchecked_claims.is_empty() {
                self.unchecked_claims = self.claims.sequences();
                self.writers.forget_ended(now);
            }
            self.recovery.advance(now, self.members.any_joining());
            self.members.mark_all_due();
            self.repairs.resume();
            self.begin_pass();
        }
        self.advance_startup_grace();
        self.expire_claims();
        self.clear_departed();
        self.sweep();
        self.repair();
        self.continue_jobs();
        self.answer_polls();
        self.release_replies();
    }

    /// When [`advance`](Self::advance) must be called next.
    pub fn next_wake(&self) -> Millis {
        let has_work = !self.jobs.is_empty()
            || !self.unchecked_claims.is_empty()
            || self.members.next_departed().is_some()
            || self.can_sweep()
            || self.repairs.has_work();
        if has_work {
            self.now
        } else {
            self.next_grace_step().map_or(self.next_tick, |due| due.min(self.next_tick))
        }
    }

    /// Whether removals wait until the [`leader_state`](Self::leader_state) is persisted.
    pub fn awaits_persistence(&self) -> bool {
        self.recovery.awaits_persistence()
    }

    /// Returns the state to persist, and its number for [`note_persisted`](Self::note_persisted).
    pub fn leader_state(&self) -> (u64, LeaderState) {
        let quotas = self.quota_overrides.clone();
        (self.recovery.fencing(), LeaderState { quotas, ..self.recovery.leader_state() })
    }

    pub fn note_persisted(&mut self, fencing: u64) {
        self.recovery.note_persisted(fencing);
        self.release_replies();
    }

    pub fn poll_reply(&mut self) -> Option<(Ticket, Message)> {
        self.replies.pop_front()
    }

    fn reply(&mut self, ticket: Ticket, reply: impl Into<Message>) {
        self.replies.push_back((ticket, reply.into()));
    }

    fn set_clock(&mut self, now: Millis) {
        // If the master itself was paused, the nodes' heartbeats are waiting to be read.
        if now > self.now + 2 * self.policy.beat_ms() {
            self.members.excuse_silence(now - self.now);
            self.recovery.extend(now - self.now);
        }
        self.startup_grace.note_gap(now.saturating_sub(self.now), now);
        self.now = now;
    }
}
