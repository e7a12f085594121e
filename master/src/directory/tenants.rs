//! How much memory each tenant uses, and how far that is above its share.
//!
//! A tenant's **share** is its quota. Quotas that add up to more than the pool shrink in proportion. The tenants with
//! no quota have equal shares of what the quotas leave. A tenant's **excess** is its use less its share.

use std::collections::{BTreeMap, BTreeSet};

use kvferry_wire::tenant_of;
use slab::Slab;

/// Bytes above a share. It is negative for a tenant below its share.
pub(super) type Excess = i128;

pub(super) struct Tenant {
    pub(super) name: Box<[u8]>,
    pub(super) keys: u64,
    /// The room that its copies take in the nodes' memory.
    pub(super) used_bytes: u64,
    /// The room that is reserved for its puts under way.
    pub(super) claimed_bytes: u64,
    /// Its quota, shrunk to fit the pool.
    quota_bytes: Option<u64>,
    /// How many claims and queues refer to it. It is forgotten with the last.
    references: u64,
    /// Its key in `with_quota` or `without_quota`.
    sort_key: Excess,
}

/// The tenants that have values or claims.
#[derive(Default)]
pub(super) struct Tenants {
    tenants: Slab<Tenant>,
    by_name: BTreeMap<Box<[u8]>, u32>,
    /// The tenant that was named last. A batch has one tenant, so this saves nearly every search.
    recent: u32,
    /// By excess. Neither set is kept up to date while there is only one tenant.
    with_quota: BTreeSet<(Excess, u32)>,
    /// By use. That is also by excess, and does not change when their common share does.
    without_quota: BTreeSet<(Excess, u32)>,
    quotas: BTreeMap<String, u64>,
    quota_sum: u128,
    capacity_bytes: u64,
}

impl Tenants {
    /// Whether tenants compete for room.
    #[inline]
    pub(super) fn are_several(&self) -> bool {
        self.tenants.len() > 1
    }

    /// Returns the key's tenant, which is remembered until the matching [`release`](Self::release).
    #[inline]
    pub(super) fn acquire_for(&mut self, key: &[u8]) -> u32 {
        let name = tenant_of(key);
        if self.tenants.get(self.recent as usize).is_none_or(|recent| *recent.name != *name) {
            self.recent = self.find(name).unwrap_or_else(|| self.add(name));
        }
        self.acquire(self.recent);
        self.recent
    }

    #[inline]
    pub(super) fn acquire(&mut self, id: u32) {
        self[id].references += 1;
    }

    #[inline]
    pub(super) fn release(&mut self, id: u32) {
        self[id].references -= 1;
        if self[id].references == 0 {
            let entry = (self[id].sort_key, id);
            self.order_of(id).remove(&entry);
            self.by_name.remove(&self.tenants.remove(id as usize).name);
        }
    }

    pub(super) fn find(&self, name: &[u8]) -> Option<u32> {
        self.by_name.get(name).copied()
    }

    fn add(&mut self, name: &[u8]) -> u32 {
        if let Some(&only) = self.by_name.values().next().filter(|_| !self.are_several()) {
            self.reorder(only);
        }
        let tenant = Tenant {
            name: name.into(),
            keys: 0,
            used_bytes: 0,
            claimed_bytes: 0,
            quota_bytes: str::from_utf8(name).ok().and_then(|name| self.fitted_quota(name)),
            references: 0,
            sort_key: 0,
        };
        let id = self.tenants.insert(tenant) as u32;
        self.by_name.insert(name.into(), id);
        self.reorder(id);
        id
    }

    #[inline]
    pub(super) fn change_use(&mut self, id: u32, bytes: i64) {
        self[id].used_bytes = self[id].used_bytes.wrapping_add_signed(bytes);
        if self.are_several() {
            self.reorder(id);
        }
    }

    fn reorder(&mut self, id: u32) {
        let key = Excess::from(self[id].used_bytes) - Excess::from(self[id].quota_bytes.unwrap_or(0));
        let old_key = std::mem::replace(&mut self[id].sort_key, key);
        let order = self.order_of(id);
        order.remove(&(old_key, id));
        order.insert((key, id));
    }

    fn order_of(&mut self, id: u32) -> &mut BTreeSet<(Excess, u32)> {
        if self.has_quota(id) { &mut self.with_quota } else { &mut self.without_quota }
    }

    /// Takes time in proportion to the quotas, which are few.
    pub(super) fn set_quotas(&mut self, quotas: BTreeMap<String, u64>) {
        self.quota_sum = quotas.values().map(|bytes| u128::from(*bytes)).sum();
        self.quotas = quotas;
        self.fit_quotas();
    }

    /// What all nodes lend together.
    pub(super) fn capacity_bytes(&self) -> u64 {
        self.capacity_bytes
    }

    pub(super) fn set_capacity(&mut self, bytes: u64) {
        let before = std::mem::replace(&mut self.capacity_bytes, bytes);
        if before != bytes && u128::from(before.min(bytes)) < self.quota_sum {
            self.fit_quotas();
        }
    }

    fn fit_quotas(&mut self) {
        let named = self.quotas.keys().filter_map(|name| self.find(name.as_bytes()));
        let affected: Vec<_> = named.chain(self.with_quota.iter().map(|(_, id)| *id)).collect();
        for id in affected {
            let entry = (self[id].sort_key, id);
            self.order_of(id).remove(&entry);
            self[id].quota_bytes =
                str::from_utf8(&self[id].name).ok().and_then(|name| self.fitted_quota(name));
            self.reorder(id);
        }
    }

    pub(super) fn quotas(&self) -> &BTreeMap<String, u64> {
        &self.quotas
    }

    pub(super) fn fitted_quota(&self, name: &str) -> Option<u64> {
        let (quota, capacity) = (u128::from(*self.quotas.get(name)?), u128::from(self.capacity_bytes));
        Some(if self.quota_sum > capacity { quota * capacity / self.quota_sum } else { quota } as u64)
    }

    /// The share of each tenant that has no quota.
    pub(super) fn fair_share(&self) -> u64 {
        let left = u128::from(self.capacity_bytes).saturating_sub(self.quota_sum) as u64;
        left / self.without_quota.len().max(1) as u64
    }

    pub(super) fn has_quota(&self, id: u32) -> bool {
        self[id].quota_bytes.is_some()
    }

    pub(super) fn excess(&self, id: u32) -> Excess {
        let share = self[id].quota_bytes.unwrap_or_else(|| self.fair_share());
        Excess::from(self[id].used_bytes) - Excess::from(share)
    }

    /// The tenants that no quota protects, the greatest excess first.
    pub(super) fn unprotected(&self) -> impl Iterator<Item = (Excess, u32)> {
        let share = Excess::from(self.fair_share());
        let mut above_quota = self.with_quota.range((1, 0)..).rev().copied().peekable();
        let mut others =
            self.without_quota.iter().rev().map(move |(used, id)| (used - share, *id)).peekable();
        std::iter::from_fn(move || {
            if above_quota.peek() > others.peek() { above_quota.next() } else { others.next() }
        })
    }

    /// The tenants with no quota, the largest first.
    pub(super) fn without_quota(&self) -> impl Iterator<Item = &Tenant> {
        self.without_quota.iter().rev().map(|(_, id)| &self[*id])
    }
}

impl std::ops::Index<u32> for Tenants {
    type Output = Tenant;

    fn index(&self, id: u32) -> &Tenant {
        &self.tenants[id as usize]
    }
}

impl std::ops::IndexMut<u32> for Tenants {
    fn index_mut(&mut self, id: u32) -> &mut Tenant {
        &mut self.tenants[id as usize]
    }
}
