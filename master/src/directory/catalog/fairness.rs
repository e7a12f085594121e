//! Which tenant makes way: the one that is furthest above its share, and never another that is within its quota.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use futures_util::future::Either;
use smallvec::SmallVec;

use super::super::Millis;
use super::super::tenants::Excess;
use super::{Catalog, Rank};

/// The most tenants that are asked for one value's victims, besides the value's own.
const MOST_ASKED: usize = 1024;
/// How many of the tenants with the greatest excess decide which node evicts.
const LEADERS: usize = 8;

/// A need for room.
#[derive(Clone, Copy)]
pub(in super::super) struct Demand {
    pub(in super::super) tenant: u32,
    pub(in super::super) bytes: u64,
    pub(in super::super) reach: Reach,
}

/// Whose values a demand may evict.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in super::super) enum Reach {
    /// Only those of tenants above their shares.
    Excess,
    /// Also its own tenant's, and those of tenants with no quota.
    Unprotected,
    /// As `Unprotected`, for a value that changes nodes. Its tenant gains nothing, so its own excess does not hold it back.
    Moving,
}

/// The tenants that are first to make way, in order.
pub(in super::super) type Leaders = SmallVec<[u32; LEADERS + 1]>;

impl Catalog {
    /// The entries that may be evicted from a node for a demand, in order, each with its rank.
    pub(in super::super) fn victims(
        &self,
        node: usize,
        capacity: u64,
        now: Millis,
        demand: Demand,
    ) -> impl Iterator<Item = (u32, Rank)> {
        let mut walk = match self.tenants.are_several() {
            true => Either::Left(Box::new(self.victims_of_several(node, capacity, now, demand))),
            false => Either::Right(self.cursor(node, demand.tenant, capacity)),
        };
        std::iter::from_fn(move || match &mut walk {
            Either::Left(merged) => merged.next(),
            Either::Right(own) => own.next(self, now),
        })
    }

    /// Each victim comes from the tenant that would have the greatest excess once the victims before it were gone.
    fn victims_of_several(
        &self,
        node: usize,
        capacity: u64,
        now: Millis,
        demand: Demand,
    ) -> impl Iterator<Item = (u32, Rank)> {
        let others = self.tenants.unprotected().filter(move |(_, tenant)| *tenant != demand.tenant);
        let in_reach = move |(excess, _): &(Excess, u32)| *excess > 0 || demand.reach != Reach::Excess;
        let mut others = others.take_while(in_reach).take(MOST_ASKED).peekable();
        // The demand's own tenant has the first cursor, and so makes way first where excesses are equal.
        let mut cursors = vec![(demand.tenant, self.cursor(node, demand.tenant, capacity))];
        let mut turns = BinaryHeap::from([(self.excess_with(demand), Reverse(0))]);
        std::iter::from_fn(move || {
            loop {
                while let Some((excess, tenant)) =
                    others.next_if(|(excess, _)| turns.peek().is_none_or(|(greatest, _)| excess > greatest))
                {
                    if self.queues_of(node, tenant).is_some() {
                        turns.push((excess, Reverse(cursors.len())));
                        cursors.push((tenant, self.cursor(node, tenant, capacity)));
                    }
                }
                let (excess, position) = *turns.peek()?;
                let (tenant, cursor) = &mut cursors[position.0];
                let is_own = *tenant == demand.tenant;
                let may_lose = excess > 0
                    || (demand.reach != Reach::Excess && (is_own || !self.tenants.has_quota(*tenant)));
                let victim = if may_lose { cursor.next(self, now) } else { None };
                // A tenant that is above its share already takes nothing from those with less excess than its own.
                if victim.is_none() && is_own && demand.reach != Reach::Moving && excess > demand.bytes.into()
                {
                    return None;
                }
                turns.pop();
                if let Some((entry, _)) = victim {
                    let freed = self.charge(entry) * self.in_memory(entry).count() as u64;
                    turns.push((excess - Excess::from(freed), position));
                    return victim;
                }
            }
        })
    }

    /// The excess that a demand's tenant will have when its claims and the demand are met.
    fn excess_with(&self, Demand { tenant, bytes, .. }: Demand) -> Excess {
        self.tenants.excess(tenant) + Excess::from(self.tenants[tenant].claimed_bytes) + Excess::from(bytes)
    }

    pub(in super::super) fn leaders(&self, demand: Demand) -> Leaders {
        if !self.tenants.are_several() {
            return Leaders::from_slice(&[demand.tenant]);
        }
        let others = self.tenants.unprotected().filter(|(_, tenant)| *tenant != demand.tenant);
        let mut leaders: SmallVec<[_; LEADERS + 1]> = others.take(LEADERS).collect();
        let own = self.excess_with(demand);
        leaders.insert(leaders.partition_point(|(excess, _)| *excess > own), (own, demand.tenant));
        leaders.into_iter().map(|(_, tenant)| tenant).collect()
    }

    /// The position of the first leader that has a victim on a node, and that victim's rank.
    #[inline]
    pub(in super::super) fn next_rank_among(
        &self,
        leaders: &[u32],
        node: usize,
        capacity: u64,
        now: Millis,
    ) -> Option<(u8, Rank)> {
        let ranked =
            |(position, tenant): (u8, &u32)| Some((position, self.next_rank(node, *tenant, capacity, now)?));
        (0..).zip(leaders).find_map(ranked)
    }
}
