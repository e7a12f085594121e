//! A put's two visits to the master: the claim before it writes, and the commit after.

use kvferry_memory::footprint;
use kvferry_wire::{Claim, Commit, Error, ErrorKind, Message, Pin, Result, Status, Statuses, Value, Version};

use super::catalog::{FOREVER, Key};
use super::claims::OpenClaim;
use super::placement::{Plan, Slots};
use super::reply::PlacementsBuilder;
use super::{Directory, Millis, Ticket};

/// A duplicate waits this long for the first writer, and then writes too. The first commit wins, so a
/// writer that was only slow loses nothing.
const TAKEOVER_MS: Millis = 2000;
/// However patient a writer says it is, it cannot keep room set aside for longer.
const LONGEST_CLAIM_MS: Millis = 10 * 60 * 1000;

impl Directory {
    pub(super) fn claim(&mut self, request: &Claim) -> Result<Message> {
        let Some(mut plan) = self.plan(request) else { return self.claim_without_nodes(request) };
        let mut reply = PlacementsBuilder::default();
        let mut groups = request.groups.iter();
        for (key, &size) in request.keys.iter().zip(&request.sizes) {
            let group = groups.next().filter(|name| !name.is_empty()).map(|name| self.catalog.key(name).hash);
            match self.claim_one(request, &mut plan, self.catalog.key(key), size, group) {
                Ok((version, slots)) => reply.on(Value { version, size }, &slots),
                Err(status) => reply.nowhere(status),
            }
        }
        Ok(reply.finish(&self.members, plan.has_choice))
    }

    fn claim_without_nodes(&self, request: &Claim) -> Result<Message> {
        // Nodes that outlived an earlier master are back within a beat or two.
        if self.now < 2 * self.policy.beat_ms() || self.members.any_joining() {
            let mut reply = PlacementsBuilder::default();
            request.sizes.iter().for_each(|_| reply.nowhere(Status::Busy));
            return Ok(reply.finish(&self.members, false));
        }
        let message = "no node lends memory to this store; start `kvferry node`, or let a client lend some";
        Err(Error::new(ErrorKind::NoSpace, message))
    }

    fn claim_one(
        &mut self,
        request: &Claim,
        plan: &mut Plan,
        key: Key<'_>,
        size: u64,
        group: Option<u64>,
    ) -> Result<(Version, Slots), Status> {
        if !request.replace {
            if let Some(entry) = self.readable(key) {
                self.catalog.touch(entry, self.now, None);
                return Err(Status::Exists);
            }
            if self.claims.of(key).any(|(_, other)| self.now < other.made + TAKEOVER_MS) {
                return Err(Status::Busy);
            }
        }
        let slots = self.place(plan, size)?;
        slots.iter().for_each(|slot| self.members[*slot].claimed_bytes += footprint(size));
        let version = self.claims.open(OpenClaim {
            key: key.bytes.into(),
            hash: key.hash,
            size,
            pin: request.pin,
            group,
            replaces: request.replace,
            nodes: slots.iter().map(|slot| self.members[*slot].info.id).collect(),
            made: self.now,
            expires: self.now + request.timeout_ms.min(LONGEST_CLAIM_MS),
        });
        Ok((version, slots))
    }

    /// `None` if the reply must wait until replaced values are gone.
    pub(super) fn commit(&mut self, ticket: Ticket, request: &Commit) -> Option<Message> {
        let mut replaced = Vec::new();
        let claims = request.versions.iter().zip(&request.landed);
        let statuses =
            claims.map(|(version, landed)| self.commit_one(*version, *landed, &mut replaced)).collect();
        self.reply_when_gone(ticket, &replaced, Statuses { statuses }.into())
    }

    fn commit_one(&mut self, version: Version, landed: u16, replaced: &mut Vec<u64>) -> Status {
        let Some((claim, slots)) = self.end_claim(version, landed).filter(|(_, slots)| !slots.is_empty())
        else {
            return Status::Revoked;
        };
        // Whoever lost the race claims again, so versions only ever grow.
        let key = Key { bytes: &claim.key, hash: claim.hash };
        self.revoke_claims_on(key);
        if let Some(older) = self.catalog.find(key) {
            self.discard(older);
        }
        if claim.replaces {
            self.recovery.note_removed(claim.hash);
            replaced.push(claim.hash);
        }
        let value = Value { version, size: claim.size };
        let entry = self.catalog.insert(claim.key, claim.hash, value, self.pin_end(claim.pin));
        if let Some(group) = claim.group {
            self.catalog.groups.join(entry, group);
        }
        slots.into_iter().for_each(|slot| self.catalog.add_copy(entry, slot, self.now));
        Status::Ok
    }

    pub(super) fn pin_end(&self, pin: Pin) -> Millis {
        match pin {
            Pin::None => 0,
            Pin::Soft => self.now + self.policy.soft_pin.as_millis() as Millis,
            Pin::Hard => FOREVER,
        }
    }

    pub(super) fn revoke_claims_on(&mut self, key: Key<'_>) {
        let versions = self.claims.of(key).map(|(version, _)| version).collect();
        self.revoke(versions);
    }

    pub(super) fn expire_claims(&mut self) {
        self.revoke(self.claims.matching(|claim| claim.expires < self.now));
    }

    pub(super) fn revoke(&mut self, versions: Vec<Version>) {
        versions.into_iter().for_each(|version| drop(self.end_claim(version, 0)));
    }

    /// Gives the members where the value landed. The others are told to drop whatever they have of it.
    fn end_claim(&mut self, version: Version, landed: u16) -> Option<(OpenClaim, Slots)> {
        let claim = self.claims.close(version)?;
        let mut slots = Slots::new();
        for (bit, id) in claim.nodes.iter().enumerate() {
            let Some(slot) = self.members.slot_of(*id) else { continue };
            self.members[slot].claimed_bytes -= footprint(claim.size);
            match landed >> bit & 1 {
                0 => self.members.order_drop(slot, version, claim.hash),
                _ => slots.push(slot),
            }
        }
        Some((claim, slots))
    }
}
