//! The put path: claim, write, commit, and round again for the keys that did not make it.

use std::sync::Arc;
use std::time::Duration;

use kvferry_link::{Backoff, Call};
use kvferry_memory::{Buffers, ByteSize};
use kvferry_shard::{Readable, warn_throttled};
use kvferry_wire::{
    Claim, Commit, Error, ErrorKind, Keys, NodeId, Pin, Placements, Result, Status, Statuses, check_replicas,
    check_value_size, limits,
};

use crate::batch::{Batch, check_answers, starts};
use crate::lookup::{Location, locations};
use crate::payload::Payload;
use crate::stripe::Span;
use crate::transfer::{Transfer, is_the_nodes_fault};
use crate::warming::warm;
use crate::{Outcomes, Session};

/// How often a node may turn out to have no room, though the master thought so, before that is reported.
const MOST_REFUSALS: u8 = 4;

#[derive(Clone, Debug)]
pub struct PutOptions {
    /// Whether a value that is already there is replaced. Otherwise it stays, and the put succeeds.
    pub replace: bool,
    /// Each goes to a different node. If there are too few nodes, there are fewer replicas.
    pub replicas: u64,
    pub pin: Pin,
    /// Nodes to try first, as `host:port` or `host`. Unknown ones are ignored.
    pub prefer: Vec<String>,
    /// None, or a name for each key. Keys with the same name, unless it is empty, are leased and evicted together.
    pub groups: Keys,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self { replace: false, replicas: 1, pin: Pin::None, prefer: Vec::new(), groups: Keys::default() }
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
    /// The nodes that have failed this call. The master turns to one of them only if it has no other.
    failed: Vec<NodeId>,
    refusals: Vec<u8>,
}

/// Gives for each key whether it was a duplicate.
pub(crate) async fn put(
    session: &Session,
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
    limits::within(longest as u64, limits::ADDRESS_BYTES, "bytes in an address")?;
    check_groups(session, keys, &options.groups)?;
    let starts = starts(sizes.iter().copied(), buffers.total_bytes())?;
    let mut batch = Batch::new(session, keys)?;
    for (key, size) in sizes.iter().enumerate() {
        if let Err(error) = check_value_size(*size) {
            batch.settle(key, Err(error));
        }
    }
    let overruled = if options.replace { batch.overrule_repeats(false) } else { Vec::new() };
    let (pin, replicas, refusals) = (options.pin, options.replicas as u8, vec![0; sizes.len()]);
    let payload = Arc::new(Payload::Put { buffers, pin, replicas, warm_bytes: 0.into() });
    let mut put = Put { session, call, options, batch, sizes, starts, payload, failed: Vec::new(), refusals };
    let ending = put.run().await;
    let mut outcomes = put.batch.finish(ending);
    overruled.into_iter().for_each(|(earlier, last)| outcomes[earlier] = outcomes[last].clone());
    Ok(outcomes)
}

impl Put<'_> {
    async fn run(&mut self) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(20));
        let mut open = self.batch.open();
        while !open.is_empty() {
            let (claims, has_choice) = self.claim(&open).await?;
            if !claims.is_empty() {
                let landed = self.write(&claims, has_choice).await?;
                self.commit(&claims, landed).await?;
            }
            let before = std::mem::replace(&mut open, self.batch.open());
            if open.len() == before.len() {
                let waiting =
                    |error: Error| error.during("waiting for other writers of the same keys, or for room");
                self.call.pause(backoff.next_pause()).await.map_err(waiting)?;
            }
        }
        Ok(())
    }

    /// Gives the keys that this call is to write. Those that another writer is busy with stay open.
    async fn claim(&mut self, open: &[usize]) -> Result<(Vec<(usize, Location)>, bool)> {
        let request = Claim {
            keys: self.batch.qualified(open),
            sizes: open.iter().map(|key| self.sizes[*key]).collect(),
            replace: self.options.replace,
            replicas: self.options.replicas as u8,
            pin: self.options.pin,
            prefer: self.options.prefer.clone(),
            avoid: self.failed.iter().copied().chain(self.session.health.sick()).collect(),
            timeout_ms: self.call.remaining().as_millis() as u64 + 1,
            groups: self.groups(open),
        };
        // A device would read the bytes from memory all the same.
        let warming = self.session.registry.direct.is_none().then(|| warm(&self.payload));
        let reply: Placements = self.session.ask_master(self.call, request).await?;
        drop(warming);
        let (mut claims, has_choice) = (Vec::with_capacity(open.len()), reply.has_choice);
        for (&key, location) in open.iter().zip(locations(reply, open.len())?) {
            match location {
                Ok(location) if location.size() == self.sizes[key] => claims.push((key, location)),
                Ok(_) => return Err(Error::protocol("the master granted a claim of another size")),
                Err(Status::Exists) => self.batch.settle(key, Ok(true)),
                Err(Status::NoSpace) => self.batch.settle(key, Err(no_space(self.sizes[key]))),
                Err(_) => {}
            }
        }
        Ok((claims, has_choice))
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
        let mut transfer = Transfer::with_capacity(claims.len());
        for (key, Location { value, holders }) in claims {
            let span = Span { offset: 0, length: value.size, local: self.starts[*key] };
            holders.iter().for_each(|node| transfer.add(*key, *value, node, has_choice, [span]));
        }
        let mut outcomes =
            transfer.run(self.session, self.call, &self.batch, &self.payload).await?.into_iter();
        let failed_before = self.failed.len();
        let mut masks = Vec::with_capacity(claims.len());
        for (key, location) in claims {
            let (mut landed, mut verdict) = (0, None);
            for (bit, (node, outcome)) in location.holders.iter().zip(&mut outcomes).enumerate() {
                match outcome {
                    Ok(Status::Ok) => landed |= 1 << bit,
                    outcome => verdict = self.judge(*key, node.id, outcome, failed_before).or(verdict),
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
    fn judge(
        &mut self,
        key: usize,
        node: NodeId,
        outcome: Result<Status>,
        failed_before: usize,
    ) -> Option<Error> {
        match outcome {
            Ok(Status::NoSpace) => {
                self.refusals[key] = self.refusals[key].saturating_add(1);
                (self.refusals[key] >= MOST_REFUSALS).then(|| no_space(self.sizes[key]))
            }
            Ok(_) => None,
            Err(error) if self.call.check().is_err() || !is_the_nodes_fault(error.kind()) => Some(error),
            Err(error) => match self.failed.iter().position(|other| *other == node) {
                Some(position) => (position < failed_before).then_some(error),
                None => {
                    self.failed.push(node);
                    None
                }
            },
        }
    }

    async fn commit(&mut self, claims: &[(usize, Location)], landed: Vec<u16>) -> Result<()> {
        let fewest = landed.iter().map(|mask| u64::from(mask.count_ones())).filter(|count| *count > 0).min();
        if let Some(fewest) = fewest.filter(|fewest| *fewest < self.options.replicas) {
            let asked = self.options.replicas;
            warn_throttled!(
                "a value got {fewest} of its {asked} replicas: too few nodes have room and answer"
            );
        }
        let versions = claims.iter().map(|(_, location)| location.value.version).collect();
        let Statuses { statuses } = self.session.ask_master(self.call, Commit { versions, landed }).await?;
        check_answers(claims.len(), statuses.len())?;
        for ((key, location), _) in claims.iter().zip(statuses).filter(|(_, status)| *status == Status::Ok) {
            // What is put in a batch is read in one, whose keys share their lookup.
            if self.sizes.len() == 1 {
                self.session.hunches.remember(self.batch.key(*key), location);
            }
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
    let cause =
        "what could make way is leased, hard-pinned or part of this batch, or every node is too small";
    Error::new(ErrorKind::NoSpace, format!("no node has room for a value of {}: {cause}", ByteSize(size)))
}
