//! A stripe to or from a neighbour. Only its owner may copy into memory, since only it knows when to stop.

use std::ops;

use kvferry_link::{self as link, Answer, Connection};
use kvferry_memory::{Parcel, within};
use kvferry_shard::{Sink, Source};
use kvferry_wire::{Declined, Done, Extents, Hold, Message, Pull, Range, Result};

use crate::initiator::Batch;

/// The inner error means that the bytes must go as a payload.
type Copied = Result<Result<(), Declined>>;

/// What one request moves.
struct Portion {
    /// Of the batch.
    bytes: ops::Range<u64>,
    remote: Vec<Range>,
}

/// Where a target has the bytes: in a parcel, or else in place.
struct Held(Option<Vec<Range>>);

impl TryFrom<Message> for Held {
    type Error = Message;

    fn try_from(message: Message) -> Result<Self, Message> {
        match message {
            Message::Extents(Extents { extents, .. }) => Ok(Self(Some(extents))),
            other => Done::try_from(other).map(|_| Self(None)),
        }
    }
}

impl Batch {
    pub(crate) async fn write_near(
        &self,
        stripe: ops::Range<u64>,
        sources: &[Source<'_>],
        connection: &mut Connection,
    ) -> Copied {
        let is_packed = Parcel::suits(sources.len(), stripe.end - stripe.start);
        for (number, portion) in self.portions(stripe, is_packed).into_iter().enumerate() {
            let (sources, _) = self.pieces(portion.bytes.clone());
            let parcel = is_packed.then(|| Parcel::pack(&sources)).flatten();
            let sources = match &parcel {
                Some(parcel) => vec![parcel.range()],
                None => link::Local::From(&sources).ranges().collect(),
            };
            let (ranges, ops::Range { start, end }) = self.describe(&portion, number);
            let request = Pull { ranges, start, end, sources };
            if let Answer::<Done>(Err(declined)) = connection.ask(&request.into(), &[]).await? {
                return Ok(Err(declined));
            }
            parcel.into_iter().for_each(Parcel::recycle);
        }
        Ok(Ok(()))
    }

    pub(crate) async fn read_near(&self, stripe: ops::Range<u64>, connection: &mut Connection) -> Copied {
        let pieces = within(self.remote.iter().copied(), stripe.clone()).count();
        let packed = Parcel::suits(pieces, stripe.end - stripe.start);
        for (number, portion) in self.portions(stripe, packed).into_iter().enumerate() {
            let (ranges, ops::Range { start, end }) = self.describe(&portion, number);
            let from = match connection.ask(&Hold { ranges, start, end, packed }.into(), &[]).await? {
                Answer(Ok(Held(parcel))) => parcel.unwrap_or(portion.remote),
                Answer(Err(declined)) => return Ok(Err(declined)),
            };
            if let Err(declined) = copy_held(&from, &self.pieces(portion.bytes).1, connection).await? {
                return Ok(Err(declined));
            }
        }
        Ok(Ok(()))
    }

    fn portions(&self, stripe: ops::Range<u64>, is_packed: bool) -> Vec<Portion> {
        let most_bytes = if is_packed { Parcel::MOST_BYTES } else { u64::MAX };
        let (mut portions, mut at) = (Vec::<Portion>::new(), stripe.start);
        for mut range in within(self.remote.iter().copied(), stripe) {
            while range.length > 0 {
                if portions.last().is_none_or(|last| at - last.bytes.start == most_bytes) {
                    portions.push(Portion { bytes: at..at, remote: Vec::new() });
                }
                let last = portions.last_mut().expect("one was just made");
                let length = range.length.min(most_bytes - (at - last.bytes.start));
                last.remote.push(Range { length, ..range });
                range = Range { address: range.address + length, length: range.length - length };
                at += length;
                last.bytes.end = at;
            }
        }
        portions
    }

    /// A stripe's first request carries all of the batch's ranges, so that one bad range stops them all.
    fn describe(&self, portion: &Portion, number: usize) -> (Vec<Range>, ops::Range<u64>) {
        match number {
            0 => (self.remote.clone(), portion.bytes.clone()),
            _ => (portion.remote.clone(), 0..portion.bytes.end - portion.bytes.start),
        }
    }
}

async fn copy_held(from: &[Range], into: &[Sink<'_>], connection: &mut Connection) -> Copied {
    let mut copied = Ok(());
    let copy = async |connection: &Connection| {
        copied = connection.neighbour()?.read(from, into).await;
        Ok(())
    };
    connection.release_after::<Done>(copy).await?;
    Ok(copied)
}
