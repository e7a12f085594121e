//! Whether keys are there, and where.

use kvferry_wire::{Intent, Lookup, Message, Status, Statuses};
use smallvec::SmallVec;

use super::catalog::Key;
use super::reply::PlacementsBuilder;
use super::{Directory, Millis};

impl Directory {
    pub(super) fn lookup(&mut self, request: &Lookup) -> Message {
        let keys = request.keys.iter();
        if !request.locate {
            let status = |key| self.consult(key, request.intent).map_or(Status::Missing, |_| Status::Ok);
            return Statuses { statuses: keys.map(status).collect() }.into();
        }
        let mut reply = PlacementsBuilder::default();
        for key in keys {
            let Some(entry) = self.consult(key, request.intent) else {
                reply.nowhere(Status::Missing);
                continue;
            };
            let present = self.catalog.holders(entry).filter(|slot| self.members.is_present(*slot));
            let mut slots: SmallVec<[usize; 4]> = present.collect();
            // Keys with the same holders get the same first choice, which keeps a batch on few nodes.
            slots.sort_by_key(|slot| {
                (self.is_late(*slot), self.members[*slot].info.id.0.wrapping_mul(self.now | 1))
            });
            reply.on(self.catalog.entry(entry).value, &slots);
        }
        reply.finish(&self.members, false)
    }

    /// The key's entry, unless all of its holders have departed and it only waits to be forgotten.
    pub(super) fn readable(&self, key: Key<'_>) -> Option<u32> {
        let is_held = |entry: &u32| self.catalog.holders(*entry).any(|slot| self.members.is_present(slot));
        self.catalog.find(key).filter(|entry| self.members.next_departed().is_none() || is_held(entry))
    }

    fn consult(&mut self, key: &[u8], intent: Intent) -> Option<u32> {
        let entry = self.readable(self.catalog.key(key))?;
        let lease_end = self.now + self.policy.lease.as_millis() as Millis;
        match intent {
            Intent::Probe => {}
            Intent::Use => self.catalog.touch(entry, self.now, None),
            Intent::Lease => self.catalog.touch(entry, self.now, Some(lease_end)),
        }
        Some(entry)
    }
}
