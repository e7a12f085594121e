//! The get path: look up, then read from a holder, moving on to the next if that one fails.

use std::sync::Arc;
use std::time::Duration;

use kvferry_dataplane::{Payload, Span, Values};
use kvferry_memory::Buffers;
use kvferry_rpc::{Backoff, Call};
use kvferry_shard::Writable;
use kvferry_wire::{Error, ErrorKind, Intent, Keys, NodeId, Range, Result, Status, limits};
use smallvec::SmallVec;

use crate::batch::{Batch, starts};
use crate::health::is_the_nodes_fault;
use crate::lookup::{Location, locate};
use crate::transfer::Step;
use crate::{Outcomes, Session};

/// What a get wants of one key.
#[derive(Clone, Debug)]
pub enum Wanted {
    /// The whole value, which must fit.
    Whole { capacity: u64 },
    /// These ranges of the value, one after another. Their addresses are offsets into it.
    Ranges(Vec<Range>),
    /// Some layers of a paged cache's block. The value must be a whole block, in which they start at `offset`, or
    /// else only those layers.
    Layers { offset: u64, length: u64, block_bytes: u64 },
}

impl Wanted {
    pub(crate) fn buffer_bytes(&self) -> u64 {
        match self {
            Self::Whole { capacity } => *capacity,
            Self::Layers { length, .. } => *length,
            Self::Ranges(ranges) => ranges.iter().fold(0, |total, range| total.saturating_add(range.length)),
        }
    }

    /// How many bytes a value of this size gives.
    fn bytes_of(&self, size: u64) -> Result<u64> {
        match self {
            Self::Whole { capacity } if *capacity < size => {
                let message = format!("the value has {size} bytes and its buffers only {capacity}");
                Err(Error::new(ErrorKind::BufferTooSmall, message))
            }
            Self::Whole { .. } => Ok(size),
            Self::Layers { length, .. } if size == *length => Ok(size),
            Self::Layers { offset, length, block_bytes } => match size.checked_sub(*offset) {
                Some(rest) if size == *block_bytes && rest >= *length => Ok(*length),
                _ => {
                    Err(Error::invalid(format!("the value has {size} bytes, and a block has {block_bytes}")))
                }
            },
            Self::Ranges(ranges) => {
                match ranges.iter().find(|range| range.address.saturating_add(range.length) > size) {
                    Some(Range { address, length }) => {
                        let message =
                            format!("{length} bytes at offset {address} lie outside a value of {size} bytes");
                        Err(Error::new(ErrorKind::OutOfRange, message))
                    }
                    None => Ok(self.buffer_bytes()),
                }
            }
        }
    }

    fn spans(&self, size: u64, mut local: u64) -> impl Iterator<Item = Span> {
        let (whole, ranges) = match self {
            Self::Whole { .. } => (Some(Range { address: 0, length: size }), &[][..]),
            Self::Layers { offset, length, .. } => {
                (Some(Range { address: if size == *length { 0 } else { *offset }, length: *length }), &[][..])
            }
            Self::Ranges(ranges) => (None, &ranges[..]),
        };
        whole.into_iter().chain(ranges.iter().copied()).map(move |Range { address, length }| {
            local += length;
            Span { offset: address, length, local: local - length }
        })
    }
}

/// The index of a key that was looked up, and the outcome.
type Found = (usize, Result<Option<Location>>);

/// A key on its way through its holders.
struct Search {
    key: usize,
    /// Its holders are those that have not been tried yet.
    location: Location,
    tried: SmallVec<[NodeId; 2]>,
    /// Why a holder that may well have the value did not give it.
    failure: Option<Error>,
}

impl Search {
    /// Gives up the first holder.
    fn pass_on(&mut self, failure: Option<Error>) {
        self.tried.push(self.location.holders.remove(0).id);
        // A holder that was only slow is still worth waiting for.
        let is_slow = self.failure.as_ref().is_some_and(|failure| failure.kind() == ErrorKind::Timeout);
        self.failure = failure.filter(|_| !is_slow).or(self.failure.take());
    }

    /// Goes on to the holders that the same value has by now. Returns false if none is worth asking.
    fn redirect(&mut self, now: Location) -> bool {
        // A silent node may only be slow, and is waited for as long as the master lists it.
        if self.failure.take_if(|failure| failure.kind() == ErrorKind::Timeout).is_some() {
            self.tried.clear();
        }
        self.location = now;
        self.location.holders.retain(|node| !self.tried.contains(&node.id));
        !self.location.holders.is_empty()
    }
}

pub(crate) struct Get<'a> {
    session: &'a Session,
    call: &'a Call,
    batch: Batch<'a, Option<u64>>,
    wanted: &'a [Wanted],
    starts: Vec<u64>,
    payload: Arc<Payload>,
    /// Whether a key that was replaced since its lookup gives its new value, or fails.
    follows: bool,
}

impl<'a> Get<'a> {
    pub(crate) fn new(
        session: &'a Session,
        call: &'a Call,
        keys: &'a Keys,
        wanted: &'a [Wanted],
        buffers: Buffers<Writable>,
        follows: bool,
    ) -> Result<Self> {
        limits::same_length(("keys", keys.len()), ("buffers", wanted.len()))?;
        let pieces =
            wanted.iter().map(|wanted| if let Wanted::Ranges(ranges) = wanted { ranges.len() } else { 1 });
        limits::within(pieces.sum::<usize>() as u64, limits::BATCH_PIECES, "pieces in a batch")?;
        let starts = starts(wanted.iter().map(Wanted::buffer_bytes), buffers.total_bytes())?;
        let (batch, payload) = (Batch::new(session, keys)?, Arc::new(Payload::Receive(buffers)));
        Ok(Self { session, call, batch, wanted, starts, payload, follows })
    }

    pub(crate) async fn run(
        self,
        intent: Intent,
        known: Option<Vec<Location>>,
    ) -> Result<Outcomes<Option<u64>>> {
        let Some(known) = known else {
            let open = self.batch.open();
            let found = locate(self.session, self.call, self.batch.qualified(&open), intent).await?;
            return Ok(self.run_from(open.into_iter().zip(found.into_iter().map(Ok)), intent).await);
        };
        limits::same_length(("keys", self.wanted.len()), ("locations", known.len()))?;
        Ok(self.run_from(known.into_iter().map(|location| Ok(Some(location))).enumerate(), intent).await)
    }

    pub(crate) async fn run_from(
        mut self,
        found: impl ExactSizeIterator<Item = Found>,
        intent: Intent,
    ) -> Outcomes<Option<u64>> {
        let searches = self.begin(found);
        let ending = self.search(searches, intent).await;
        self.batch.finish(ending)
    }

    /// Settles the keys that cannot be read, and gives the others.
    fn begin(&mut self, found: impl ExactSizeIterator<Item = Found>) -> Vec<Search> {
        let mut searches = Vec::with_capacity(found.len());
        for (key, location) in found {
            match location {
                Ok(Some(location)) => match self.wanted[key].bytes_of(location.size()) {
                    Ok(_) => searches.push(Search { key, location, tried: SmallVec::new(), failure: None }),
                    Err(error) => self.batch.settle(key, Err(error)),
                },
                other => self.batch.settle(key, other.map(|_| None)),
            }
        }
        searches
    }

    async fn search(&mut self, mut searches: Vec<Search>, intent: Intent) -> Result<()> {
        let mut backoff = Backoff::new(Duration::from_micros(100), Duration::from_millis(20));
        let mut waits = 0u32;
        while !searches.is_empty() {
            if !self.read(&mut searches).await? {
                waits += 1;
                // A further lookup has the master make room for the values in memory, which a very large one needs.
                if waits.is_power_of_two() {
                    self.locate(&searches, intent).await?;
                }
                let waiting = |ended: Error| {
                    ended.during("waiting for a node's disk, or for the memory that it loads into")
                };
                self.call.pause(backoff.next_pause()).await.map_err(waiting)?;
            }
            let exhausted: Vec<_> =
                searches.extract_if(.., |search| search.location.holders.is_empty()).collect();
            if !exhausted.is_empty() {
                searches.extend(self.look_again(exhausted, intent).await?);
            }
        }
        Ok(())
    }

    async fn locate(&self, searches: &[Search], intent: Intent) -> Result<Vec<Option<Location>>> {
        let keys: Vec<_> = searches.iter().map(|search| search.key).collect();
        locate(self.session, self.call, self.batch.qualified(&keys), intent).await
    }

    /// Asks one holder for each key. Leaves the searches that go on. False if every holder was busy.
    async fn read(&mut self, searches: &mut Vec<Search>) -> Result<bool> {
        let (mut step, sick) = (Step::new(Values::to_read), self.session.sick_nodes());
        for Search { key, location: Location { value, holders, .. }, .. } in &mut *searches {
            if let Some(healthy @ 1..) = holders.iter().position(|node| !sick.contains(&node.id)) {
                holders[..=healthy].rotate_right(1);
            }
            let spans = self.wanted[*key].spans(value.size, self.starts[*key]);
            step.add(self.batch.key(*key), *value, (&holders[0], holders.len() > 1), spans);
        }
        let outcomes = step.run(self.session, self.call, &self.payload).await?;
        let is_busy = outcomes.iter().all(|outcome| matches!(outcome, Ok(Status::Busy)));
        let mut outcomes = outcomes.into_iter();
        searches.retain_mut(|search| {
            let result = match outcomes.next().expect("each search was in the step") {
                Ok(Status::Ok) => self.wanted[search.key].bytes_of(search.location.size()).map(Some),
                // It is on the node's disk, which loads only so much for one request.
                Ok(Status::Busy) => {
                    search.location.holders.rotate_left(usize::from(is_busy));
                    return true;
                }
                Err(error) if !is_the_nodes_fault(&error, self.call) => Err(error),
                other => {
                    search.pass_on(other.err());
                    return true;
                }
            };
            self.batch.settle(search.key, result);
            false
        });
        Ok(!is_busy)
    }

    /// No holder gave these keys. They may have been moved or replaced since the lookup, or lost.
    async fn look_again(&mut self, exhausted: Vec<Search>, intent: Intent) -> Result<Vec<Search>> {
        let found = self.locate(&exhausted, intent).await?;
        let (mut going_on, mut others) = (Vec::new(), Vec::new());
        for (mut search, now) in exhausted.into_iter().zip(found) {
            match now {
                Some(now) if now.value == search.location.value => match search.redirect(now) {
                    true => going_on.push(search),
                    false => others.push((search.key, search.failure.map_or(Ok(None), Err))),
                },
                Some(_) if !self.follows => {
                    let replaced = Error::new(ErrorKind::NotFound, "the value was replaced after its lookup");
                    others.push((search.key, Err(replaced)));
                }
                now => others.push((search.key, Ok(now))),
            }
        }
        going_on.extend(self.begin(others.into_iter()));
        Ok(going_on)
    }
}
