//! The put path: claim, write, commit, and round again for the keys that did not make it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvferry_dataplane::{Payload, Span, Values};
use kvferry_memory::{Buffers, ByteSize};
use kvferry_rpc::{Backoff, Call};
use kvferry_shard::{Readable, warn_throttled};
use kvferry_wire::{
    Abort, Claim, Commit, Error, ErrorKind, Keys, NodeId, Pin, Placements, Result, Status, Statuses, Version,
    check_replicas, check_value_size, limits,
};

use crate::batch::{Batch, starts};
use crate::confirm::settle_duplicates;
use crate::health::is_the_nodes_fault;
use crate::lookup::{Location, locations};
use crate::transfer::Step;
use crate::{Outcomes, Session};

/// How often a node may again turn out to have no room, though the master thought so, before that is reported.
const MOST_REFUSALS: u8 = 3;
/// An upsert whose keys wait for each other's room names at least so many in each claim.
const LEAST_WINDOW: usize = 8;

#[derive(Clone, Debug)]
pub struct PutOptions {
    /// Whether a value that is already there is replaced. Otherwise it stays, and the put succeeds.
    pub replace: bool,
    /// Each goes to a different node, on a different host while there are any. If there are too few nodes, there are fewer replicas.
    pub replicas: u64,
    pub pin: Pin,
    /// How long a soft pin lasts. Zero leaves that to the master.
    pub soft_pin: Duration,
    /// Nodes to try first, by name, as `host:port` or as `host`. Unknown ones are ignored.
    pub prefer: Vec<String>,
    /// None, or a name for each key. Keys with the same name, unless it is empty, are leased and evicted together.
    pub groups: Keys,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            replace: false,
            replicas: 1,
            pin: Pin::None,
            soft_pin: Duration::ZERO,
            prefer: Vec::new(),
            groups: Keys::default(),
        }
    }
}

struct Put<'a> {
    session: &'a Session,
    call: &'a Call,
    options: &'a PutOptions,
    batch: Batch<'a, bool>,
    sizes: &'a [u64],
    starts: Vec<u64>,
    payload: Arc<Payload>,
    /// The nodes that have failed this call, the latest first. The master turns to them only if it has no other.
    failed: Vec<Failure>,
    round: u32,
    refusals: Vec<u8>,
    /// Listed values that no holder confirmed.
    unreadable: Vec<Version>,
    /// What gives back the room that this call holds, if it may hold any.
    abort: Option<Abort>,
}

struct Failure {
    node: NodeId,
    /// The one in which it first failed.
    round: u32,
    /// It was slow or short of room, and may yet take the value.
    may_recover: bool,
}

/// Gives for each key whether it was a duplicate.
pub(crate) async fn put(
    session: &Arc<Session>,
    call: &Call,
    keys: &Keys,
    sizes: &[u64],
    buffers: Buffers<Readable>,
    options: &PutOptions,
) -> Result<Outcomes<bool>> {
    limits::same_length(("keys", keys.len()), ("values", sizes.len()))?;
    check_replicas(options.replicas)?;
    limits::within(options.prefer.len() as u64, limits::PREFERRED_NODES, "preferred nodes")?;
    let longest = options.prefer.iter().map(String::len).max().unwrap_or(0);
    limits::within(longest as u64, limits::NAME_BYTES, "bytes in a node's name")?;
    check_groups(session, keys, &options.groups)?;
    let starts = starts(sizes.iter().copied(), buffers.total_bytes())?;
    let mut batch = Batch::new(session, keys)?;
    for (key, size) in sizes.iter().enumerate() {
        if let Err(error) = check_value_size(*size) {
            batch.settle(key, Err(error));
        }
    }
    let overruled = if options.replace { batch.overrule_repeats(false) } else { Vec::new() };
    let refusals = vec![0; sizes.len()];
    let payload = Arc::new(Payload::Send(buffers));
    let (failed, round, unreadable, abort) = Default::default();
    let mut put = Put {
        session,
        call,
        options,
        batch,
        sizes,
        starts,
        payload,
        failed,
        round,
        refusals,
        unreadable,
        abort,
    };
    let ending = put.run().await;
    put.abort.into_iter().for_each(|abort| session.abort(call, abort));
    let mut outcomes = put.batch.finish(ending);
    overruled.into_iter().for_each(|(earlier, last)| outcomes[earlier] = outcomes[last].clone());
    Ok(outcomes)
}

impl Put<'_> {
    async fn run(&mut self) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(20));
        // The next keys are last, so that a round costs no more than its window.
        let (mut open, mut window) = (self.batch.open(), usize::MAX);
        open.reverse();
        // A small value that moves to another node could split the one gap that a large one needs.
        if self.options.replace {
            open.sort_by_key(|key| self.sizes[*key]);
        }
        while !open.is_empty() {
            let mut keys = open.split_off(open.len().saturating_sub(window));
            keys.reverse();
            self.run_round(&keys).await?;
            let named = keys.len();
            keys.retain(|key| self.batch.is_open(*key));
            window = match named - keys.len() {
                settled if settled > 0 && self.options.replace => LEAST_WINDOW.max(2 * settled),
                _ => window.saturating_mul(2),
            };
            open.extend(keys.iter().rev());
            if keys.len() == named {
                let waiting =
                    |error: Error| error.during("waiting for other writers of the same keys, or for room");
                self.call.pause(backoff.next_pause()).await.map_err(waiting)?;
            }
        }
        Ok(())
    }

    async fn run_round(&mut self, keys: &[usize]) -> Result<()> {
        self.round += 1;
        let count = self.session.claims.fetch_add(1, Relaxed);
        let writer = self.session.masters.incarnation().0 >> 32 << 32 | u64::from(count);
        self.abort = Some(Abort { writer, versions: Vec::new() });
        let reply = self.claim(keys, writer).await?;
        let has_choice = reply.has_choice;
        let (mut claims, mut duplicates) = (Vec::with_capacity(keys.len()), Vec::new());
        for (&key, (status, location)) in keys.iter().zip(locations(reply, keys.len())?) {
            match status {
                Status::Ok if location.size() == self.sizes[key] => claims.push((key, location)),
                Status::Ok => return Err(Error::protocol("the master granted a claim of another size")),
                Status::Exists if location.holders.is_empty() => self.batch.settle(key, Ok(true)),
                Status::Exists => duplicates.push((key, location)),
                Status::NoSpace => self.batch.settle(key, Err(no_space(self.sizes[key]))),
                // Another writer is busy with the key, which stays open.
                _ => {}
            }
        }
        if !claims.is_empty() {
            let versions: Vec<_> = claims.iter().map(|(_, location)| location.value.version).collect();
            self.abort = Some(Abort { writer: 0, versions: versions.clone() });
            let landed = self.write(&claims, has_choice).await?;
            self.commit(&claims, Commit { versions, landed }).await?;
        }
        self.abort = None;
        if !duplicates.is_empty() {
            let unreadable =
                Box::pin(settle_duplicates(self.session, self.call, &mut self.batch, duplicates)).await?;
            self.unreadable.extend(unreadable.iter().map(|value| value.version));
            self.unreadable.drain(..self.unreadable.len().saturating_sub(limits::BATCH_KEYS as usize));
        }
        Ok(())
    }

    async fn claim(&self, open: &[usize], writer: u64) -> Result<Placements> {
        let request = Claim {
            keys: self.batch.qualified(open),
            sizes: open.iter().map(|key| self.sizes[*key]).collect(),
            replace: self.options.replace,
            replicas: self.options.replicas as u8,
            pin: self.options.pin,
            prefer: self.options.prefer.clone(),
            avoid: self.failed.iter().map(|failure| failure.node).chain(self.session.sick_nodes()).collect(),
            timeout_ms: self.call.remaining().as_millis() as u64 + 1,
            groups: self.groups(open),
            writer,
            machine: self.session.host.machine,
            network: self.session.host.network,
            unreadable: self.unreadable.clone(),
            soft_pin_ms: self.options.soft_pin.as_millis().try_into().unwrap_or(u64::MAX),
        };
        self.session.ask_master(self.call, request).await
    }

    /// The groups of those keys, as the master knows them.
    fn groups(&self, open: &[usize]) -> Keys {
        let mut groups = Keys::default();
        if !self.options.groups.is_empty() {
            for name in open.iter().map(|key| self.options.groups.get(*key)) {
                groups.push(if name.is_empty() { &[] } else { &self.session.prefix }, name);
            }
        }
        groups
    }

    /// Gives, for each claim, the mask of the holders that now have its value.
    async fn write(&mut self, claims: &[(usize, Location)], has_choice: bool) -> Result<Vec<u16>> {
        let mut step =
            Step::new(|node| Values::to_write(node, self.options.pin, self.options.replicas as u8));
        for (key, Location { value, holders, .. }) in claims {
            let span = Span { offset: 0, length: value.size, local: self.starts[*key] };
            holders
                .iter()
                .for_each(|node| step.add(self.batch.key(*key), *value, (node, has_choice), [span]));
        }
        let mut outcomes = step.run(self.session, self.call, &self.payload).await?.into_iter();
        let mut masks = Vec::with_capacity(claims.len());
        for (key, location) in claims {
            let (mut landed, mut verdict) = (0, None);
            for (bit, (node, outcome)) in location.holders.iter().zip(&mut outcomes).enumerate() {
                match outcome {
                    Ok(Status::Ok) => landed |= 1 << bit,
                    outcome => verdict = self.judge(*key, node.id, outcome).or(verdict),
                }
            }
            // When the call is over there is no time left to commit.
            if let Some(error) = verdict.filter(|_| landed == 0 || self.call.check().is_err()) {
                self.batch.settle(*key, Err(error));
            }
            masks.push(landed);
        }
        Ok(masks)
    }

    /// The error to report for a write that did not land, or `None` if it is worth placing again.
    fn judge(&mut self, key: usize, node: NodeId, outcome: Result<Status>) -> Option<Error> {
        match outcome {
            Ok(Status::NoSpace) => {
                let is_repeat = self.note_failure(node, true);
                self.refusals[key] = self.refusals[key].saturating_add(is_repeat.into());
                (self.refusals[key] >= MOST_REFUSALS).then(|| no_space(self.sizes[key]))
            }
            Ok(Status::Busy) => {
                self.note_failure(node, true);
                None
            }
            Ok(_) => None,
            Err(error) if !is_the_nodes_fault(&error, self.call) => Some(error),
            Err(error) => {
                let is_repeat = self.note_failure(node, error.kind() == ErrorKind::Timeout);
                (is_repeat && !self.failed.iter().any(|failure| failure.may_recover)).then_some(error)
            }
        }
    }

    /// True if the node has failed an earlier round too, so that the master has no better one.
    fn note_failure(&mut self, node: NodeId, may_recover: bool) -> bool {
        let known = self.failed.iter().position(|failure| failure.node == node);
        let round = known.map_or(self.round, |position| self.failed.remove(position).round);
        self.failed.insert(0, Failure { node, round, may_recover });
        round < self.round
    }

    async fn commit(&mut self, claims: &[(usize, Location)], request: Commit) -> Result<()> {
        let fewest =
            request.landed.iter().map(|mask| u64::from(mask.count_ones())).filter(|count| *count > 0).min();
        if let Some(fewest) = fewest.filter(|fewest| *fewest < self.options.replicas) {
            let asked = self.options.replicas;
            warn_throttled!(
                "a value got {fewest} of its {asked} replicas: too few nodes have room and answer"
            );
        }
        let Statuses { statuses } = self.session.ask_master(self.call, request).await?;
        limits::check_answers(claims.len(), statuses.len())?;
        for ((key, _), _) in claims.iter().zip(statuses).filter(|(_, status)| *status == Status::Ok) {
            self.batch.settle(*key, Ok(false));
        }
        Ok(())
    }
}

fn check_groups(session: &Session, keys: &Keys, groups: &Keys) -> Result<()> {
    let Some(longest) = groups.iter().map(<[u8]>::len).max() else { return Ok(()) };
    limits::same_length(("keys", keys.len()), ("groups", groups.len()))?;
    limits::within(longest as u64, limits::KEY_BYTES, "bytes in a group's name")?;
    let bytes = keys.total_bytes() + groups.total_bytes() + (2 * keys.len() * session.prefix.len()) as u64;
    limits::within(bytes, limits::BATCH_KEY_BYTES, "bytes of keys and groups in a batch")
}

fn no_space(size: u64) -> Error {
    let cause = "what could make way is leased, pinned, part of this batch or waiting for a disk (--require-spill), or every node is too small";
    Error::new(ErrorKind::NoSpace, format!("no node has room for a value of {}: {cause}", ByteSize(size)))
}
