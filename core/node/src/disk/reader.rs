//! The threads that load values into the pool, and check them on the way.

use std::collections::VecDeque;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};

use futures_channel::oneshot;
use futures_lite::future::block_on;
use kvferry_memory::scatter;
use kvferry_shard::{Descriptor, Source, warn_throttled};
use kvferry_wire::Value;

use super::Shared;
use super::folder::is_shortage;
use super::format::{BLOCK_BYTES, Checksum};
use super::ledger::Place;
use super::reads::{READ_BYTES, Reads};
use crate::table::Object;

pub(super) struct Load {
    pub(super) value: Value,
    pub(super) place: Place,
    /// A disk that hangs must not keep memory that nobody waits for.
    pub(super) into: Weak<Object>,
    /// Dropped unless the value is whole.
    pub(super) done: oneshot::Sender<()>,
}

/// A load that has begun. The ranges are in its file.
struct Loading {
    load: Load,
    file: Arc<Descriptor<File>>,
    unasked: Range<u64>,
    unread: Range<u64>,
    checksum: Checksum,
    outcome: io::Result<()>,
}

/// While it is idle it does not keep the folder locked.
pub(super) fn run(shared: &Weak<Shared>, mut reads: Reads, loads: &mpsc::Receiver<Load>) {
    let mut under_way = VecDeque::<Loading>::new();
    loop {
        while reads.has_room() {
            if let Some(loading) = under_way.back_mut().filter(|loading| !loading.unasked.is_empty()) {
                let offset = loading.unasked.start;
                reads.begin(loading.file.clone(), offset, take_read(&mut loading.unasked));
                continue;
            }
            match if under_way.is_empty() { loads.recv().ok() } else { loads.try_recv().ok() } {
                Some(load) => under_way
                    .extend(shared.upgrade().and_then(|shared| begin(&shared, load, under_way.back()))),
                None if under_way.is_empty() => return,
                None => break,
            }
        }
        let oldest = under_way.front_mut().expect("a read is under way");
        reads.end(|bytes| oldest.take(bytes));
        if oldest.unread.is_empty() {
            under_way
                .pop_front()
                .zip(shared.upgrade())
                .into_iter()
                .for_each(|(loading, shared)| end(&shared, loading));
        }
    }
}

fn take_read(range: &mut Range<u64>) -> u64 {
    let bytes = READ_BYTES.min(range.end - range.start);
    range.start += bytes;
    bytes
}

fn begin(shared: &Shared, load: Load, last: Option<&Loading>) -> Option<Loading> {
    let Place { segment, offset, .. } = load.into.upgrade().map(|_| load.place)?;
    let open =
        || shared.folder.values(segment, OpenOptions::new().read(true)).map(Descriptor::new).map(Arc::new);
    let file = last
        .filter(|last| last.load.place.segment == segment)
        .map_or_else(open, |last| Ok(last.file.clone()));
    let file = file.inspect_err(|cause| fail(shared, &load, cause)).ok()?;
    let blocks = offset - offset % BLOCK_BYTES..(offset + load.value.size).next_multiple_of(BLOCK_BYTES);
    Some(Loading {
        load,
        file,
        unasked: blocks.clone(),
        unread: blocks,
        checksum: Checksum::default(),
        outcome: Ok(()),
    })
}

impl Loading {
    fn take(&mut self, read: io::Result<&[u8]>) {
        let (start, Load { value, place, into, .. }) = (self.unread.start, &self.load);
        take_read(&mut self.unread);
        let wanted = start.max(place.offset)..self.unread.start.min(place.offset + value.size);
        let copied = read.and_then(|bytes| {
            let bytes = bytes.get((wanted.start - start) as usize..(wanted.end - start) as usize);
            let bytes = bytes.ok_or_else(|| io::Error::other("its file ends early"))?;
            self.checksum.add(bytes);
            let Some(object) = into.upgrade() else { return Ok(()) };
            let mut pieces = Vec::new();
            object.memory.select(wanted.start - place.offset..wanted.end - place.offset, &mut pieces);
            block_on(scatter(Source::from(bytes), &pieces)).map_err(io::Error::other)
        });
        if self.outcome.is_ok() {
            self.outcome = copied;
        }
    }
}

fn end(shared: &Shared, Loading { load, checksum, outcome, .. }: Loading) {
    match outcome {
        Ok(()) if checksum.finish() == load.place.checksum => _ = load.done.send(()),
        Ok(()) => fail(shared, &load, &io::Error::other("its bytes are not those that were written")),
        Err(cause) => fail(shared, &load, &cause),
    }
}

fn fail(shared: &Shared, load: &Load, cause: &io::Error) {
    if is_shortage(cause) {
        return warn_throttled!("{shared} cannot read a value for now, and keeps it: {cause}");
    }
    // Its segment has just been deleted to make room, most likely.
    if cause.kind() != ErrorKind::NotFound {
        shared.damaged.call_once(|| {
            tracing::warn!("{shared} cannot give a value back, and such values are misses: {cause}")
        });
    }
    shared.change(|ledger| {
        let is_same = |item: &super::ledger::Item| item.place == Some(load.place) && item.memory.is_none();
        if ledger.live(load.value.version).is_some_and(is_same) {
            ledger.kill(load.value.version, true);
        }
    });
}
