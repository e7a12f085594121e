//! Erasing entries, which removals wait for. The [`writer`](super::writer) does it between any two of its steps.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use kvferry_shard::warn_throttled;

use super::Shared;
use super::folder::{is_shortage, unless_gone};
use super::format::ERASED;
use super::ledger::Place;

/// For more indexes than this, one flush of the whole file system is quicker.
const MOST_SYNCS: usize = 128;
const SHORTAGE_WAITS: u32 = 600;
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// For a step without which a removed value could come back. The writer goes on after no such error.
pub(super) fn fatal(cause: io::Error) -> io::Error {
    io::Error::other(cause.to_string())
}

impl Shared {
    pub(super) fn erase_dead(&self) -> io::Result<()> {
        let mut ledger = self.ledger.lock();
        let (dead, mut places) =
            (std::mem::take(&mut ledger.chores.dead), std::mem::take(&mut ledger.chores.stale));
        places.extend(dead.iter().filter_map(|(version, _)| ledger.items.get(version)?.place));
        let owed = ledger.owed;
        drop(ledger);
        if !places.is_empty() {
            self.pace.time(0, || self.erase(places)).map_err(fatal)?;
        }
        if !dead.is_empty() {
            let mut ledger = self.ledger.lock();
            for (version, tells_master) in dead {
                if ledger.live(version).is_none() {
                    ledger.bury(version, tells_master);
                }
            }
            ledger.paid = ledger.paid.max(owed);
            self.changed.notify(usize::MAX);
        }
        Ok(())
    }

    fn erase(&self, places: Vec<Place>) -> io::Result<()> {
        let mut by_segment = BTreeMap::<_, Vec<_>>::new();
        places
            .into_iter()
            .for_each(|place| by_segment.entry(place.segment).or_default().push(place.position));
        let are_many = by_segment.len() > MOST_SYNCS;
        by_segment.into_iter().try_for_each(|(segment, positions)| {
            unless_gone(self.patiently(|| self.folder.index(segment)).and_then(|index| {
                positions.into_iter().try_for_each(|position| index.write_all_at(&ERASED, position))?;
                if are_many { Ok(()) } else { index.sync_data() }
            }))
        })?;
        if are_many { self.folder.sync_everything() } else { Ok(()) }
    }

    /// Repeats a step that opens files, since a burst of connections is no reason to lose the tier.
    pub(super) fn patiently<T>(&self, step: impl Fn() -> io::Result<T>) -> io::Result<T> {
        for _ in 0..SHORTAGE_WAITS {
            match step() {
                Err(cause) if is_shortage(&cause) => {
                    warn_throttled!("{self} cannot write for now, and waits: {cause}");
                    std::thread::sleep(SHORTAGE_PAUSE);
                }
                outcome => return outcome,
            }
        }
        step()
    }
}
