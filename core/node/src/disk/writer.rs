//! The thread that changes the folder. Nothing else does, so its steps need no order but their own.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvferry_memory::{ByteSize, Mapping};
use kvferry_wire::limits::MIB;
use kvferry_wire::{NodeId, Value, Version};

use super::erasing::fatal;
use super::folder::{INDEX, VALUES, is_full, private, unless_gone};
use super::format::{BLOCK_BYTES, Checksum, Entry, Stamp};
use super::ledger::{Ledger, Place};
use super::{SLICE, Shared};
use crate::table::Object;

pub(super) const BUFFER_BYTES: u64 = 4 * MIB;
/// It is still in the cache when it is checksummed.
const STEP_BYTES: u64 = MIB / 8;
/// The oldest segment goes as a whole, so it must be a small share.
const LEAST_SEGMENTS: u64 = 64;
/// Deleting a larger file would hold up the chores.
const SEGMENT_BYTES: u64 = 1024 * MIB;
/// On Linux it applies to one thread.
const NICENESS: i32 = 10;

pub(super) struct Segment {
    number: u64,
    bytes: u64,
    versions: Vec<Version>,
}

/// The files of the newest segment, and their lengths.
struct Open {
    values: (File, u64),
    index: (File, u64),
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    capacity_bytes: u64,
    used_bytes: u64,
    segments: VecDeque<Segment>,
    open: Option<Open>,
    next_number: u64,
    buffer: Mapping,
}

/// Reads the indexes into the ledger.
pub(super) fn restore(shared: &Shared, ledger: &mut Ledger) -> io::Result<VecDeque<Segment>> {
    let restore = |number| {
        // An index that was skipped could not be erased from, and might be read the next time.
        let mut index = Vec::new();
        // The last process may have been killed between erasing an entry and making that durable.
        let read = |mut file: File| file.read_to_end(&mut index).and_then(|_| file.sync_data());
        unless_gone(File::open(shared.folder.file(number, INDEX)).and_then(read))?;
        let length = fs::metadata(shared.folder.file(number, VALUES)).map_or(0, |file| file.len());
        let mut versions = Vec::new();
        for (position, entry) in Entry::all_in(&index, number) {
            let place = Place::of(&entry, number, position);
            if entry.offset + entry.value.size > length || entry.value.size > shared.largest_bytes {
                ledger.chores.stale.push(place);
            } else {
                versions.push(entry.value.version);
                ledger.restore(entry, place);
            }
        }
        Ok(Segment { number, bytes: length + index.len() as u64, versions })
    };
    shared.folder.segments()?.into_iter().map(restore).collect()
}

impl Writer {
    pub(super) fn new(
        shared: Arc<Shared>,
        bytes: Option<u64>,
        segments: VecDeque<Segment>,
        buffer: Mapping,
    ) -> io::Result<Self> {
        let used_bytes = segments.iter().map(|segment| segment.bytes).sum();
        let capacity_bytes =
            bytes.map_or_else(|| shared.folder.free_bytes().map(|free| (free + used_bytes) / 2), Ok)?;
        let next_number = segments.back().map_or(NodeId::random().0 >> 8, |last| last.number.wrapping_add(1));
        Ok(Self { shared, capacity_bytes, used_bytes, segments, open: None, next_number, buffer })
    }

    pub(super) fn capacity_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    pub(super) fn run(mut self) {
        // Hits come first. Failing to step back only costs them some time.
        let _ = rustix::process::nice(NICENESS);
        if let Err(cause) = self.work() {
            tracing::warn!("{} has failed, so this node goes on with memory alone: {cause}", self.shared);
            self.shared.ledger.lock().give_up(NodeId::NONE);
            self.shared.changed.notify(usize::MAX);
            // If that fails too, the master knows not to take its values back.
            let _ = self.shared.folder.empty();
        }
    }

    fn work(&mut self) -> io::Result<()> {
        self.make_room(0)?;
        while let Some(batch) = self.next_batch() {
            match self.do_chores().and_then(|()| self.write(&batch)) {
                Err(cause) if is_full(&cause) => self.shrink(cause)?,
                outcome => outcome?,
            }
            let mut ledger = self.shared.ledger.lock();
            batch.iter().for_each(|(version, _)| ledger.release(*version));
        }
        Ok(())
    }

    /// Waits for work. `None` once the disk is closing and all is written.
    fn next_batch(&self) -> Option<Vec<(Version, Arc<Object>)>> {
        let mut ledger = self.shared.ledger.lock();
        while ledger.queue.is_empty() && ledger.chores.is_empty() {
            (!ledger.is_closing).then(|| self.shared.has_work.wait(&mut ledger))?;
        }
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BUFFER_BYTES.min(self.segment_bytes())
            && batch.len() < SLICE
            && let Some(version) = ledger.queue.pop_front()
        {
            let object = ledger.live(version).and_then(|item| item.memory.clone());
            bytes += object.as_ref().map_or(0, |object| object.memory.size());
            batch.extend(object.map(|object| (version, object)));
        }
        Some(batch)
    }

    fn segment_bytes(&self) -> u64 {
        (self.capacity_bytes / LEAST_SEGMENTS).clamp(1, SEGMENT_BYTES)
    }

    fn do_chores(&mut self) -> io::Result<()> {
        let mut ledger = self.shared.ledger.lock();
        let (empties, stamp) = (std::mem::take(&mut ledger.chores.empties), ledger.chores.stamp.take());
        drop(ledger);
        if empties {
            (self.open, self.segments, self.used_bytes) = Default::default();
            let empty = || self.shared.folder.empty();
            self.shared.pace.time(0, || self.shared.patiently(empty)).map_err(fatal)?;
            let mut ledger = self.shared.ledger.lock();
            ledger.is_emptying = ledger.chores.empties;
        }
        self.shared.erase_dead()?;
        stamp.map_or(Ok(()), |stamp| self.set_stamp(stamp).map_err(fatal))
    }

    fn set_stamp(&mut self, stamp: Stamp) -> io::Result<()> {
        loop {
            let set = || self.shared.folder.set_stamp(stamp);
            match self.shared.pace.watch(|| self.shared.patiently(set)) {
                Err(cause) if is_full(&cause) => self.shrink(cause)?,
                outcome => return outcome,
            }
        }
    }

    fn write(&mut self, batch: &[(Version, Arc<Object>)]) -> io::Result<()> {
        let bytes: u64 =
            batch.iter().map(|(_, object)| object.memory.size() + object.key.len() as u64 + 64).sum();
        if batch.is_empty() || bytes + BLOCK_BYTES > self.capacity_bytes {
            return Ok(());
        }
        self.make_room(bytes + BLOCK_BYTES)?;
        let mut open = self.open.take().map_or_else(|| self.start_segment(), Ok)?;
        let (before, mut entries) =
            (open.values.1 + open.index.1, self.write_values(&mut open.values, batch)?);

        // One that is dropped from here on is erased by the next chores.
        let ledger = self.shared.ledger.lock();
        entries.retain(|entry| ledger.live(entry.value.version).is_some());
        drop(ledger);
        let (segment, mut index) = (self.segments.back_mut().expect("one is open"), Vec::new());
        let place = |entry: &Entry| {
            let place = Place::of(entry, segment.number, open.index.1 + index.len() as u64);
            entry.append_to(&mut index, segment.number, open.index.1);
            place
        };
        let places: Vec<_> = entries.iter().map(place).collect();
        // Even after a failure, some of these entries may be in the file.
        let written = self.shared.pace.watch(|| open.index.0.write_all_at(&index, open.index.1));
        let mut ledger = self.shared.ledger.lock();
        for (entry, place) in entries.iter().zip(places) {
            let is_emptied = ledger.chores.empties;
            let item = ledger.items.get_mut(&entry.value.version).filter(|_| written.is_ok() && !is_emptied);
            let stale = item.map_or(Some(place), |item| item.place.replace(place));
            ledger.chores.stale.extend(stale);
            segment.versions.push(entry.value.version);
        }
        drop(ledger);
        open.index.1 += index.len() as u64;
        segment.bytes = open.values.1 + open.index.1;
        self.used_bytes += segment.bytes - before;
        let is_full = segment.bytes >= self.segment_bytes();
        self.open = (written.is_ok() && !is_full).then_some(open);
        written
    }

    /// Lays them end to end, and pads the last to a block.
    fn write_values(
        &mut self,
        (file, length): &mut (File, u64),
        batch: &[(Version, Arc<Object>)],
    ) -> io::Result<Vec<Entry>> {
        let (buffer, mut filled, mut entries) = (self.buffer.as_mut_slice(), 0, Vec::new());
        let flush = |bytes: &[u8], length: &mut u64| {
            self.shared.pace.time(bytes.len() as u64, || file.write_all_at(bytes, *length))?;
            *length += bytes.len() as u64;
            io::Result::Ok(())
        };
        for (version, object) in batch {
            let (size, offset) = (object.memory.size(), *length + filled as u64);
            let (mut done, mut checksum) = (0, Checksum::default());
            while done < size {
                let count = (size - done).min(STEP_BYTES).min((buffer.len() - filled) as u64);
                let part = &mut buffer[filled..filled + count as usize];
                object.memory.copy_into(done, part);
                checksum.add(part);
                (done, filled) = (done + count, filled + count as usize);
                if filled == buffer.len() {
                    flush(&buffer[..std::mem::take(&mut filled)], length)?;
                    self.shared.erase_dead()?;
                }
            }
            let (key, value, wish) = (object.key.clone(), Value { version: *version, size }, object.wish);
            entries.push(Entry {
                key,
                value,
                pin: wish.pin,
                replicas: wish.replicas,
                offset,
                checksum: checksum.finish(),
            });
        }
        let padded = filled.next_multiple_of(BLOCK_BYTES as usize);
        buffer[filled..padded].fill(0);
        flush(&buffer[..padded], length).map(|()| entries)
    }

    fn start_segment(&mut self) -> io::Result<Open> {
        let number = self.next_number;
        self.next_number = number.wrapping_add(1);
        self.segments.push_back(Segment { number, bytes: 0, versions: Vec::new() });
        let open = || {
            self.shared.folder.check_in_place()?;
            let values = self.shared.folder.values(number, private().create(true))?;
            let index = private().create_new(true).open(self.shared.folder.file(number, INDEX))?;
            Ok(Open { values: (values, 0), index: (index, 0) })
        };
        self.shared.pace.watch(|| self.shared.patiently(open))
    }

    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        while self.used_bytes + bytes > self.capacity_bytes
            && let Some(oldest) = self.segments.pop_front()
        {
            self.open.take_if(|_| self.segments.is_empty());
            self.shared.pace.time(BUFFER_BYTES, || self.shared.folder.remove_segment(oldest.number))?;
            self.used_bytes -= oldest.bytes;
            for versions in oldest.versions.chunks(SLICE) {
                let mut ledger = self.shared.ledger.lock();
                for version in versions {
                    let Some(item) = ledger.items.get_mut(version) else { continue };
                    if item.place.take_if(|place| place.segment == oldest.number).is_some()
                        && item.memory.is_none()
                    {
                        ledger.kill(*version, true);
                    }
                }
            }
            self.shared.erase_dead()?;
        }
        // Those of the first half that will go, once the disk is full.
        let mut spare =
            (self.capacity_bytes - self.used_bytes.min(self.capacity_bytes)).saturating_sub(bytes);
        let safe = self.segments.iter().find(|segment| {
            spare += segment.bytes;
            spare > self.capacity_bytes / 2
        });
        self.shared.ledger.lock().ageing_below = safe.map_or(self.next_number, |segment| segment.number);
        Ok(())
    }

    /// Something else has filled the file system.
    fn shrink(&mut self, cause: io::Error) -> io::Result<()> {
        let (asked, used) = (self.capacity_bytes, self.used_bytes);
        (self.open, self.capacity_bytes) = (None, used - used / 8);
        if self.capacity_bytes < super::LEAST_BYTES {
            return Err(cause);
        }
        self.shared.full.call_once(|| {
            let (has, asked) = (ByteSize(self.capacity_bytes), ByteSize(asked));
            tracing::warn!(
                "{} is full, so this node keeps {has} there instead of {asked}: {cause}",
                self.shared
            );
        });
        self.make_room(0)
    }
}
