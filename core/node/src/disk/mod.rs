//! The disk tier: a log of large segments, of which the oldest makes way.
//!
//! The [`ledger`] says what is where. One [`writer`] thread changes the node's part of the directory, and [`reader`] threads
//! load values into the pool, from where they are served like any other. No shard ever waits in a call on the disk. In a
//! simulated world both are tasks, and the [`medium`] is a model.

mod erasing;
mod files;
mod folder;
pub mod format;
mod latency;
mod ledger;
mod loads;
mod locks;
pub mod medium;
mod orphans;
mod reader;
mod reads;
mod segments;
mod survey;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once, mpsc};
use std::time::{Duration, Instant};

use event_listener::Event;
use kvferry_memory::ByteSize;
use kvferry_shard::{is_simulated, now, spawn_thread, timeout, warn_throttled};
use kvferry_wire::limits::MIB;
use kvferry_wire::{Error, Inventory, NodeId, Result, Version};
use parking_lot::Mutex;

use self::files::is_shortage;
use self::folder::Folder;
use self::format::{BLOCK_BYTES, Stamp};
use self::latency::Latency;
use self::ledger::Ledger;
use self::loads::Loads;
pub(crate) use self::loads::{Found, Loaded};
use self::medium::Backing;
use self::orphans::Adoption;
use self::reader::Reader;
use self::segments::Segments;
use crate::Storage;
use crate::table::Object;

const LEAST_BYTES: u64 = MIB;
/// How many values are handled under one hold of the ledger's lock.
const SLICE: usize = 1024;
/// A reader with a ring makes many reads at once. A plain reader makes one at a time.
const READERS_WITH_RINGS: usize = 2;
const PLAIN_READERS: usize = 8;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct DiskConfig {
    /// The directory, which nodes may share. A leading `~` is the user's home.
    pub folder: PathBuf,
    /// The limit for all nodes in the folder together. The default is half of its free space plus their values.
    pub bytes: Option<u64>,
}

impl DiskConfig {
    /// Takes a part of the directory.
    fn claim(&self) -> Result<Backing> {
        if self.folder.as_os_str().is_empty() || self.bytes.is_some_and(|bytes| bytes < LEAST_BYTES) {
            let least = ByteSize(LEAST_BYTES);
            return Err(Error::invalid(format!("it needs a directory, and a size of {least} at least")));
        }
        Ok(Backing::Folder(Arc::new(Folder::claim(&self.folder)?)))
    }
}

/// The memory, beyond what is lent, that values pass through on their way to and from the disk.
fn transit_bytes(lent_bytes: u64) -> u64 {
    // A simulated node lends a few kilobytes, and must run short of this memory too.
    if is_simulated() {
        return lent_bytes.next_multiple_of(BLOCK_BYTES);
    }
    (lent_bytes / 8).clamp(64 * MIB, 1024 * MIB).next_multiple_of(MIB)
}

struct Shared {
    medium: Backing,
    ledger: Mutex<Ledger>,
    /// Where both locks are held, the ledger's is taken first.
    loads: Mutex<Loads>,
    has_work: Event,
    /// Notified when erasures have become durable, or values have been lost.
    changed: Event,
    latency: Mutex<Latency>,
    /// Each trouble is logged once.
    full: Once,
    slow: Once,
    damaged: Once,
    crowded: Once,
}

pub(crate) struct Disk {
    shared: Arc<Shared>,
    /// What was asked for, or enough for the largest value that was found, if a node with more memory wrote that.
    pub(crate) transit_bytes: u64,
    /// The size of the largest value that the disk takes. A larger one is lost when it is spilled.
    pub(crate) largest_bytes: u64,
    limit_bytes: Option<u64>,
    readers: Vec<Reader>,
    is_spill_required: AtomicBool,
    adoption: Mutex<Option<Adoption>>,
    /// This channel carries nothing. It closes when the writer has ended.
    writer: Mutex<mpsc::Receiver<()>>,
}

impl Disk {
    /// Opens the storage's disk, if it has one.
    pub(crate) fn open(storage: &Storage, lent_bytes: u64, wants_rings: bool) -> Result<Option<Self>> {
        let (path, medium, limit) = match storage {
            Storage::WithDisk(config) => (&*config.folder, config.claim(), config.bytes),
            Storage::WithMedium(medium, limit) => (medium.path(), Ok(medium.clone()), *limit),
            Storage::InFile(_, rest) => return Self::open(rest, lent_bytes, wants_rings),
            Storage::Memory | Storage::Borrowed(_) => return Ok(None),
        };
        let disk = medium.and_then(|it| Self::start(it, limit, transit_bytes(lent_bytes), wants_rings));
        disk.map(Some).map_err(|error| error.during(format_args!("the disk {path:?}")))
    }

    fn start(medium: Backing, limit: Option<u64>, transit_bytes: u64, wants_rings: bool) -> Result<Self> {
        let stamp = Stamp::parse(&medium.stamp().map_err(|cause| Error::system("read its stamp", cause))?)?;
        let shared = Shared::new(medium, stamp);
        let segments = shared.restore(limit, transit_bytes)?;
        let largest_bytes = transit_bytes.min(segments.limit_bytes / 2);
        let found_bytes = shared.ledger.lock().items.values().map(|item| item.size).max().unwrap_or(0);
        let is_plain = !wants_rings && matches!(shared.medium, Backing::Folder(_));
        let count = if is_plain { PLAIN_READERS } else { READERS_WITH_RINGS };
        let readers = (0..count).map(|_| Reader::start(&shared, wants_rings)).collect::<Result<_>>()?;
        let ended = writer::start(&shared, segments, transit_bytes)?;
        Ok(Self {
            shared,
            transit_bytes: transit_bytes.max(found_bytes.next_multiple_of(BLOCK_BYTES)),
            largest_bytes,
            limit_bytes: limit,
            readers,
            is_spill_required: AtomicBool::new(false),
            adoption: Mutex::default(),
            writer: Mutex::new(ended),
        })
    }

    /// Returns the disk's name, which is `NONE` once the disk has failed.
    pub(crate) fn name(&self) -> NodeId {
        self.shared.ledger.lock().disk
    }

    /// Returns the stamp with the disk's previous name, until the disk has caught up under its present one.
    pub(crate) fn inherited(&self) -> Option<Stamp> {
        let ledger = self.shared.ledger.lock();
        ledger.stamp.filter(|stamp| stamp.disk != ledger.disk)
    }

    pub(crate) fn note_caught_up(&self, epoch: u64) {
        self.shared.change(|ledger| ledger.note_caught_up(epoch));
    }

    /// Renames the disk of a node that joins anew. If it has ever caught up, it keeps its values for the master to judge.
    pub(crate) fn rename(&self) {
        self.shared.change(|ledger| match ledger.stamp {
            _ if ledger.disk == NodeId::NONE => {}
            Some(_) => ledger.disk = NodeId::random(),
            None => ledger.give_up(NodeId::random()),
        });
    }

    pub(crate) fn give_up(&self, why: &str) {
        self.shared.change(|ledger| {
            if !ledger.items.is_empty() {
                tracing::warn!("{} is emptied: {why}", self.shared);
            }
            ledger.give_up(if ledger.disk == NodeId::NONE { NodeId::NONE } else { NodeId::random() })
        });
    }

    pub(crate) fn spill(&self, version: Version, object: Arc<Object>) {
        let fits = object.memory.size() <= self.largest_bytes;
        self.shared.change(|ledger| match fits && !ledger.is_emptying && ledger.disk != NodeId::NONE {
            true => ledger.spill(version, object),
            false => ledger.lost.push_back((version, object.key.clone())),
        });
    }

    pub(crate) fn drop_version(&self, version: Version) {
        self.shared.loads.lock().release(version);
        self.shared.change(|ledger| ledger.drops_requested += u64::from(ledger.kill(version, false)));
    }

    /// Call it for each answer to a poll. Returns once nothing that has been dropped can come back from here, provided that the
    /// master hears the disk's [`name`](Self::name) together with the confirmation of those drops.
    pub(crate) async fn await_erasures(&self, limit: Duration) {
        let drops_requested = {
            let mut ledger = self.shared.ledger.lock();
            if let Some(unstamped) = &mut ledger.unstamped {
                unstamped.is_announced = true;
                return;
            }
            ledger.drops_requested
        };
        let erased = self.shared.until(|ledger| (ledger.drops_durable >= drops_requested).then_some(()));
        if timeout(limit, erased).await.is_none() {
            warn_throttled!(
                "{} has not erased a removed value in {limit:.1?}. It keeps its values, but until it has caught up a \
                 restart would lose them",
                self.shared
            );
            self.shared.change(Ledger::retire_name);
        }
    }

    /// Waits until values have been lost, and returns some of them with their keys.
    pub(crate) async fn take_lost(&self) -> Vec<(Version, Box<[u8]>)> {
        let take =
            |ledger: &mut Ledger| std::iter::from_fn(|| ledger.next_lost()).take(SLICE).collect::<Vec<_>>();
        self.shared.until(|ledger| Some(take(ledger)).filter(|lost| !lost.is_empty())).await
    }

    pub(crate) fn inventory(&self, node: NodeId, after: Option<Version>) -> Inventory {
        self.shared.ledger.lock().inventory(node, after, SLICE)
    }

    pub(crate) fn backlog_bytes(&self) -> u64 {
        self.shared.ledger.lock().backlog_bytes
    }

    /// While this is on, no value that waits to be written is dropped to free its memory. A put waits or is refused instead.
    pub(crate) fn require_spill(&self, is_required: bool) {
        self.is_spill_required.store(is_required, Relaxed);
    }

    /// Frees this much memory of values that wait to be written, if the disk is slow or time is up.
    pub(crate) fn shed_backlog(&self, bytes: u64, is_urgent: bool) {
        self.expire_loads();
        if self.is_spill_required.load(Relaxed) || (!is_urgent && !self.shared.latency.lock().is_slow()) {
            return;
        }
        self.shared.change(|ledger| {
            let enough = ledger.backlog_bytes.saturating_sub(bytes);
            while ledger.backlog_bytes > enough
                && let Some(version) = ledger.queue.pop_front()
            {
                ledger.shed(version);
                self.shared.note_slowness();
            }
        });
    }

    /// Writes what is waiting. After the first seconds it goes on only while it gets further, and unless spilling is
    /// required, only up to `until`. The directory is free once this has been dropped too.
    pub(crate) fn close(&self, until: Option<Instant>) {
        self.shared.change(|ledger| ledger.is_closing = true);
        if let Some(Adoption { stop, ended }) = self.adoption.lock().take() {
            drop(stop);
            // The adopted parts are free once that thread has ended.
            let _ = ended.recv_timeout(CLOSE_TIMEOUT);
        }
        let mut before = u64::MAX;
        while self.writer.lock().recv_timeout(CLOSE_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
            let left = self.backlog_bytes();
            let has_time =
                self.is_spill_required.load(Relaxed) || until.is_some_and(|end| now() + CLOSE_TIMEOUT <= end);
            if !has_time || left >= std::mem::replace(&mut before, left) {
                tracing::warn!("{} closes with {} yet to be written", self.shared, ByteSize(left));
                return;
            }
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shared.change(|ledger| ledger.is_closing = true);
    }
}

impl Shared {
    fn new(medium: Backing, stamp: Option<Stamp>) -> Arc<Self> {
        let ledger = Mutex::new(Ledger::new(stamp));
        let (loads, has_work, changed, latency) = Default::default();
        let [full, slow, damaged, crowded] = [(); 4].map(|()| Once::new());
        Arc::new(Self { medium, ledger, loads, has_work, changed, latency, full, slow, damaged, crowded })
    }

    /// Fills the ledger from the medium.
    fn restore(self: &Arc<Self>, limit_bytes: Option<u64>, transit_bytes: u64) -> Result<Segments> {
        let unreadable = |cause| Error::system("read it", cause);
        let mut ledger = self.ledger.lock();
        if ledger.stamp.is_none() && !self.medium.segments().map_err(unreadable)?.is_empty() {
            tracing::warn!("{self} is emptied: without its stamp, removed values might come back from it");
            self.medium.empty().map_err(|cause| Error::system("empty it", cause))?;
        }
        let found = match segments::restore(self, &mut ledger) {
            Ok(found) => found,
            Err(cause) if is_shortage(&cause) => return Err(unreadable(cause)),
            Err(cause) => {
                tracing::warn!("{self} is emptied: cannot read an index: {cause}");
                *ledger = Ledger::new(None);
                ledger.give_up(NodeId::random());
                Default::default()
            }
        };
        let segments = Segments::new(self.clone(), found, limit_bytes, transit_bytes).map_err(unreadable)?;
        tracing::info!(
            "{self} has {} values, and takes {}",
            ledger.items.len(),
            ByteSize(segments.limit_bytes)
        );
        Ok(segments)
    }

    /// Changes the ledger, and wakes the tasks that then have something to do.
    fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let outcome = change(&mut ledger);
        if ledger.has_work() || ledger.is_closing {
            self.has_work.notify(1);
        }
        // Values that were being written keep their memory until they are taken as lost.
        if ledger.has_losses() {
            self.changed.notify(usize::MAX);
        }
        outcome
    }

    async fn until<T>(&self, mut look: impl FnMut(&mut Ledger) -> Option<T>) -> T {
        loop {
            let changed = self.changed.listen();
            if let Some(seen) = look(&mut self.ledger.lock()) {
                return seen;
            }
            changed.await;
        }
    }

    fn note_slowness(&self) {
        self.slow.call_once(|| tracing::warn!("{self} does not keep up, so some evicted values are misses"));
    }
}

impl fmt::Display for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the disk {:?}", self.medium.path())
    }
}

/// Starts a thread. Returns a channel that carries nothing, and closes when the thread has ended.
fn spawn(work: impl FnOnce() + Send + 'static) -> Result<mpsc::Receiver<()>> {
    let (running, ended) = mpsc::channel();
    let run = || {
        work();
        drop(running);
    };
    spawn_thread("kvferry-disk", run).map(|()| ended)
}
