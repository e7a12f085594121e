//! A bounded batch of copies between host memory and GPUs.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use kvferry_shard::{Sink, Source};
use kvferry_wire::Result;
use kvferry_wire::limits::MIB;

use crate::copier::Errand;
use crate::device::{Direction, Hop, Ordinal, driver};

/// A call that is given up waits for the batch under way. These two keep that near a millisecond, at a
/// few microseconds for each copy.
pub(crate) const BATCH_BYTES: u64 = MIB;
pub(crate) const BATCH_HOPS: usize = 256;

#[derive(Default)]
pub struct Hops<'a> {
    groups: Vec<((Ordinal, Direction), Vec<Hop>)>,
    borrowed: PhantomData<&'a ()>,
}

impl<'a> Hops<'a> {
    pub(crate) fn push(&mut self, gpu: Ordinal, direction: Direction, from: Source<'a>, into: Sink<'a>) {
        assert_eq!(from.length(), into.length());
        let (host, device) = match direction {
            Direction::ToHost => (into.address(), from.address()),
            Direction::ToDevice => (from.address(), into.address()),
        };
        let hop = Hop { host, device, length: from.length() };
        match self.groups.iter_mut().find(|group| group.0 == (gpu, direction)) {
            Some((_, hops)) => hops.push(hop),
            None => self.groups.push(((gpu, direction), vec![hop])),
        }
    }

    /// Several GPUs copy side by side. Once the future has ended or been dropped, none is copying.
    pub async fn run(self) -> Result<()> {
        let start = |((gpu, direction), hops): (_, Vec<Hop>)| {
            let driver = driver().expect("it has found these pieces on a GPU");
            // SAFETY: the hops were pieces that this future borrows, and it does not outlive its errands.
            Errand::start(gpu, move || unsafe { driver.copy(gpu, direction, &hops) })
        };
        for errand in self.groups.into_iter().map(start).collect::<Result<Vec<_>>>()? {
            errand.finish().await?;
        }
        Ok(())
    }
}
