//! Whether keys are there, and where.

use kvferry_wire::{Intent, Lookup, Status, Statuses};
use smallvec::SmallVec;

use super::Directory;
use super::catalog::Key;
use super::jobs::{SlicedJob, at_once};
use super::misses::Fates;
use super::reply::PlacementsBuilder;

/// Finds whether each key is there.
pub(super) fn checking(request: Lookup) -> impl SlicedJob {
    let (mut done, mut statuses) = (0, vec![Status::Missing; request.keys.len()]);
    let mut fates = Fates::default();
    move |directory: &mut Directory| {
        let backwards = directory.goes_backwards();
        let is_done = directory.visit_in_order(&request.keys, &mut done, backwards, |directory, at, key| {
            if directory.consult(key, &request).is_some() {
                statuses[at] = Status::Ok;
            } else if !request.is_reported {
                directory.note_miss(key, &mut fates);
            }
        });
        if is_done && !request.is_reported && !statuses.is_empty() {
            directory.prompts.note_check(request.keys.get(0), &statuses, fates);
        }
        is_done.then(|| at_once(Statuses { statuses: std::mem::take(&mut statuses) }))
    }
}

/// Finds where each key is.
pub(super) fn locating(request: Lookup) -> impl SlicedJob {
    let (mut done, mut reply) = (0, PlacementsBuilder::new(request.keys.len()));
    move |directory: &mut Directory| {
        let backwards = directory.goes_backwards();
        let is_done = directory.visit_in_order(&request.keys, &mut done, backwards, |directory, _, key| {
            let Some(entry) = directory.consult(key, &request) else { return reply.nowhere(Status::Missing) };
            directory.locate(entry, Status::Ok, &mut reply);
        });
        if is_done && backwards {
            reply.reverse();
        }
        is_done.then(|| at_once(reply.finish(false)))
    }
}

impl Directory {
    /// The members that can serve an entry.
    pub(super) fn present_sources(&self, entry: u32) -> impl Iterator<Item = usize> {
        self.catalog.sources(entry).filter(|slot| self.members.is_present(*slot))
    }

    pub(super) fn locate(&self, entry: u32, status: Status, reply: &mut PlacementsBuilder) {
        let mut slots = SmallVec::<[usize; 4]>::new();
        self.present_sources(entry).for_each(|slot| slots.push(slot));
        // Keys with the same holders get the same first choice, which keeps a batch on few nodes.
        slots.sort_by_key(|slot| {
            let member = &self.members[*slot];
            let is_on_disk = self.catalog.is_on_disk_of(entry, *slot);
            let shuffled = member.info.id.0.wrapping_mul(self.now | 1);
            (self.is_late(*slot), is_on_disk, member.drain.is_some(), shuffled)
        });
        reply.on(status, self.catalog.entry(entry).value, &slots, &self.members);
        if self.catalog.is_on_any_disk(entry) {
            reply.note_disks(slots.iter().map(|slot| self.catalog.is_on_disk_of(entry, *slot)));
        }
    }

    /// The key's entry, unless all of its holders have departed and it only waits to be forgotten.
    pub(super) fn readable(&self, key: Key<'_>) -> Option<u32> {
        let is_held = |entry: &u32| self.present_sources(*entry).next().is_some();
        self.catalog.find(key).filter(|entry| !self.members.any_departed() || is_held(entry))
    }

    fn consult(&mut self, key: Key<'_>, request: &Lookup) -> Option<u32> {
        let found = self.readable(key);
        // Asking where a value is, with no intent to read it, is neither a check nor a get.
        if request.locate && request.intent == Intent::Probe {
            return found;
        }
        let totals = if request.locate { &mut self.totals.gets } else { &mut self.totals.checks };
        totals.misses += u64::from(found.is_none());
        let entry = found?;
        totals.hits.add(self.catalog.entry(entry).value.size);
        let lease_end = self.now + self.policy.lease_ms();
        match request.intent {
            Intent::Probe => {}
            Intent::Use => self.catalog.touch(entry, self.now, None),
            Intent::Lease => self.catalog.touch(entry, self.now, Some(lease_end)),
        }
        if request.locate {
            self.promote_if_hot(entry);
        } else if request.intent != Intent::Probe {
            self.prefetch(entry);
        }
        Some(entry)
    }
}
