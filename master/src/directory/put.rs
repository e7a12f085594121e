//! A put's two visits to the master: the claim before it writes, and the commit after.

use std::mem::take;

use foldhash::HashSet;
use kvferry_wire::{
    Claim, Commit, Error, ErrorKind, NodeId, Pin, Result, Status, Statuses, Value, Version, limits,
};
use smallvec::SmallVec;

use super::aborts::client_of;
use super::catalog::{FOREVER, Key};
use super::claims::OpenClaim;
use super::jobs::{SlicedJob, ahead, at_once};
use super::placement::{Plan, Reservation, Slots, Unplaced};
use super::removal::Awaited;
use super::reply::PlacementsBuilder;
use super::tombstones::Removal;
use super::{Directory, Millis, SLICE, Ticket};

/// A duplicate waits this long for the first writer, and then writes too. The first commit wins, so a
/// writer that was only slow loses nothing.
const TAKEOVER_MS: Millis = 2000;
/// The longest that a claim keeps its room reserved, whatever its writer's timeout is.
const LONGEST_CLAIM_MS: Millis = 10 * 60 * 1000;
/// The most upserts of one key in flight. Only one can win, and the index takes at most 3,072 items with one tag.
const MOST_UPSERTS: usize = 4;
/// How many values one slice commits.
const COMMIT_SLICE: usize = SLICE / 2;

/// Grants the claims that have room, and makes that room.
fn claiming(request: Claim, mut plan: Plan) -> impl SlicedJob {
    let (mut touched, mut done, mut reply) = (0, 0, PlacementsBuilder::new(request.keys.len()));
    let unreadable: HashSet<Version> = request.unreadable.iter().copied().collect();
    // This has the next key's hash and the room made for it, while its eviction is under way.
    let mut paused: Option<(u64, Reservation)> = None;
    move |directory: &mut Directory| {
        // An upsert's keys count as just used, so that its own eviction does not take their old values.
        let touch = |directory: &mut Directory, _, key: Key<'_>| {
            if let Some(entry) = directory.catalog.find(key) {
                directory.catalog.touch(entry, directory.now, None);
            }
        };
        if request.replace && !directory.visit(&request.keys, &mut touched, touch) {
            return None;
        }
        let mut paused_on = None;
        if let Some((hash, reservation)) = paused.take() {
            paused_on = reservation.last().map(|(node, _)| *node);
            directory.paused_keys.remove(&hash);
            directory.release(reservation);
        }
        if directory.writers.has_aborted(request.writer) {
            return Some(at_once(&Error::new(ErrorKind::Cancelled, "the put was given up")));
        }
        directory.revise(&mut plan, &request);
        let (mut paused_at, first) = (None, directory.claims.next().sequence);
        directory.visit(&request.keys, &mut done, |directory, at, key| {
            if paused_at.is_some() {
                return;
            }
            let name = (!request.groups.is_empty()).then(|| request.groups.get(at));
            let group = name.filter(|name| !name.is_empty());
            let size = request.sizes[at];
            let listed = directory.readable(key);
            let is_doubted =
                |entry: &u32| unreadable.contains(&directory.catalog.entry(*entry).value.version);
            if let Some(entry) = listed.filter(|entry| !request.replace && !is_doubted(entry)) {
                directory.catalog.touch(entry, directory.now, None);
                directory.totals.duplicates.add(size);
                return directory.locate(entry, Status::Exists, &mut reply);
            }
            let replaced = listed.filter(|_| request.replace).map_or(0, |old| directory.catalog.charge(old));
            match directory.claim_one(&request, &mut plan, key, size, group, paused_on.take()) {
                Ok((version, slots)) => {
                    plan.replaced_bytes += replaced;
                    reply.on(Status::Ok, Value { version, size }, &slots, &directory.members)
                }
                Err(Unplaced::Refused(status)) => reply.nowhere(status),
                Err(Unplaced::Paused(reservation)) => {
                    directory.paused_keys.insert(key.hash);
                    (paused_at, paused) = (Some(at), Some((key.hash, reservation)));
                }
            }
        });
        let granted = first..directory.claims.next().sequence;
        directory.writers.note_granted(request.writer, granted, directory.claims.floor());
        done = paused_at.unwrap_or(done);
        (done == request.keys.len()).then(|| at_once(reply.finish(plan.node_count() > 1)))
    }
}

/// Commits claims. Its reply waits until the values that they replace are gone.
pub(super) fn committing(
    Commit { versions, landed }: Commit,
    directory: &Directory,
) -> impl SlicedJob + use<> {
    // Upserts of one key within a batch must take effect in order.
    let first = versions.iter().find_map(|version| directory.claims.get(*version));
    let backwards = directory.goes_backwards() && !first.is_some_and(|claim| claim.replaces);
    let (mut done, mut statuses, mut awaited) =
        (0, vec![Status::Revoked; versions.len()], Awaited::default());
    // If a block has been here before, so have all that come before it, whether that is remembered or not.
    let mut has_returned = false;
    move |directory: &mut Directory| {
        let (end, mut replaced) = (versions.len().min(done + COMMIT_SLICE), Vec::new());
        while done < end {
            let positions = ahead(done, versions.len(), backwards);
            done += positions.len();
            let claims = positions.clone().filter_map(|at| directory.claims.get(versions[at]));
            directory.catalog.prefetch_insertions(claims.map(|claim| claim.hash));
            for at in positions {
                has_returned &= backwards;
                statuses[at] =
                    directory.commit_one(versions[at], landed[at], &mut has_returned, &mut replaced);
            }
        }
        awaited.add_removal_of(&replaced, &directory.members);
        (done == versions.len())
            .then(|| (Statuses { statuses: take(&mut statuses) }.into(), take(&mut awaited)))
    }
}

impl Directory {
    pub(super) fn claim(&mut self, ticket: Ticket, request: Claim) -> Result<()> {
        let longest = self.policy.longest_soft_pin.as_millis() as Millis;
        limits::within(request.soft_pin_ms, longest, "milliseconds for a soft pin")?;
        let plan = self.plan(&request);
        self.note_avoided(&request.avoid);
        // Nodes that start together with the master have joined within a beat or two.
        if plan.node_count() == 0 && self.now >= 2 * self.policy.beat_ms() && !self.members.any_joining() {
            let message =
                "no node lends memory to this store; start `kvferry node`, or let a client lend some";
            request.sizes.iter().for_each(|size| self.totals.refused.add(*size));
            self.note_fault(message);
            return Err(Error::new(ErrorKind::NoSpace, message));
        }
        self.start(ticket, claiming(request, plan));
        Ok(())
    }

    fn claim_one(
        &mut self,
        request: &Claim,
        plan: &mut Plan,
        key: Key<'_>,
        size: u64,
        group: Option<&[u8]>,
        paused_on: Option<NodeId>,
    ) -> Result<(Version, Slots), Unplaced> {
        if plan.node_count() == 0 {
            return Err(Unplaced::Refused(Status::Busy));
        }
        let others = self.claims.of(key, &self.catalog.keys);
        let rivals = others.filter(|other| self.now < other.made + TAKEOVER_MS).count();
        let most_rivals = if request.replace { MOST_UPSERTS } else { 1 };
        if rivals >= most_rivals || self.paused_keys.contains(&key.hash) {
            return Err(Unplaced::Refused(Status::Busy));
        }
        let charge = self.catalog.charge_for(size, key.bytes.len());
        let replaced = request.replace.then(|| self.readable(key)).flatten();
        let tenant = self.catalog.tenants.acquire_for(key.bytes);
        let placed = self.place(plan, request, tenant, charge, replaced, paused_on);
        if matches!(placed, Err(Unplaced::Refused(Status::NoSpace))) {
            self.totals.refused.add(size);
            self.note_fault(match self.policy.requires_spill {
                true => "a put found no room: values may leave memory only for a disk, and no node with one has room",
                false => "a put found no room: the pool is leased, pinned or within other tenants' shares, or every node is too small",
            });
        }
        let slots = placed.inspect_err(|_| self.catalog.tenants.release(tenant))?;
        self.catalog.tenants[tenant].claimed_bytes += charge * slots.len() as u64;
        let mut nodes = SmallVec::new();
        slots.iter().for_each(|slot| nodes.push(self.members[*slot].info.id));
        let version = self.claims.next();
        self.claims.open(OpenClaim {
            version,
            key: self.catalog.keys.insert(key.bytes),
            hash: key.hash,
            tenant,
            size,
            charge,
            pin: request.pin,
            soft_pin_ms: request.soft_pin_ms,
            group: group.map(|name| self.catalog.key(name).hash),
            group_name: group.filter(|_| self.catalog.has_journal()).map(Box::from).unwrap_or_default(),
            replaces: request.replace,
            replicas: request.replicas,
            nodes,
            client: client_of(request.writer),
            made: self.now,
            expires: self.now + request.timeout_ms.min(LONGEST_CLAIM_MS),
        });
        Ok((version, slots))
    }

    fn commit_one(
        &mut self,
        version: Version,
        landed: u16,
        has_returned: &mut bool,
        replaced: &mut Vec<u32>,
    ) -> Status {
        let Some((claim, slots)) = self.end_claim(version, landed) else { return Status::Revoked };
        let key = Key::new(self.catalog.keys.get(claim.key), claim.hash);
        let older = self.catalog.find(key);
        // Whoever lost the race claims again, so versions only ever grow.
        self.revoke(self.claims_on(key));
        if let Some(older) = older {
            let bytes = self.discard(older);
            self.totals.removed.add(bytes);
        }
        self.totals.stored.add(claim.size);
        if claim.replaces {
            self.note_removed(Removal::Key(claim.hash), version.sequence);
            replaced.push(claim.tag());
        }
        let value = Value { version, size: claim.size };
        *has_returned = *has_returned || self.catalog.was_evicted(claim.hash);
        let is_stuck = slots.iter().any(|slot| self.is_too_large_to_spill(*slot, claim.size));
        let pinned_until = if is_stuck { FOREVER } else { self.pin_end(claim.pin, claim.soft_pin_ms) };
        let entry = self.catalog.insert(claim.key, claim.tag(), value, pinned_until, *has_returned);
        self.repairs.note_value(claim.replicas, slots.len());
        if let Some(group) = claim.group {
            self.catalog.groups.join(entry, group, claim.group_name);
        }
        slots
            .iter()
            .for_each(|slot| self.catalog.add_copy(entry, *slot, claim.tenant, claim.replicas, self.now));
        self.catalog.tenants.release(claim.tenant);
        Status::Ok
    }

    /// Returns when a pin ends. A `soft_ms` of zero means the policy's default.
    pub(super) fn pin_end(&self, pin: Pin, soft_ms: Millis) -> Millis {
        match pin {
            Pin::None => 0,
            Pin::Soft if soft_ms > 0 => self.now + soft_ms,
            Pin::Soft => self.now + self.policy.soft_pin.as_millis() as Millis,
            Pin::Hard => FOREVER,
        }
    }

    pub(super) fn claims_on(&self, key: Key<'_>) -> Vec<Version> {
        self.claims.of(key, &self.catalog.keys).map(|claim| claim.version).collect()
    }

    /// Checks a slice of the claims that are yet to be checked.
    pub(super) fn expire_claims(&mut self) {
        let is_over =
            |claim: &OpenClaim| claim.expires < self.now || self.writers.has_ended(claim.client, self.now);
        let expired = self.claims.pick(&mut self.unchecked_claims, SLICE, is_over);
        if !expired.is_empty() {
            self.note_fault("a put was begun and never finished: its client has died, or timed out");
        }
        self.revoke(expired);
    }

    pub(super) fn revoke(&mut self, versions: Vec<Version>) {
        versions.into_iter().for_each(|version| drop(self.end_claim(version, 0)));
    }

    /// Returns the claim and the members where its value landed, if any. The others are told to drop what they have.
    /// A claim that is returned still holds its key and its tenant.
    fn end_claim(&mut self, version: Version, landed: u16) -> Option<(OpenClaim, Slots)> {
        let claim = self.claims.close(version)?;
        self.catalog.tenants[claim.tenant].claimed_bytes -= claim.charge * claim.nodes.len() as u64;
        let mut slots = Slots::new();
        for (bit, id) in claim.nodes.iter().enumerate() {
            let Some(slot) = self.members.slot_of(*id) else { continue };
            self.members[slot].claimed_bytes -= claim.charge;
            // A node that is leaving may already have been told that nothing is left to move.
            if landed >> bit & 1 == 1 && self.members[slot].drain.is_none() {
                slots.push(slot);
            } else {
                self.members.order_drop(slot, version, claim.tag());
            }
        }
        if slots.is_empty() {
            self.catalog.keys.remove(claim.key);
            self.catalog.tenants.release(claim.tenant);
            return None;
        }
        Some((claim, slots))
    }
}
