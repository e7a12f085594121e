//! Which links to time together.

use std::collections::HashSet;

/// Orders links so that those next to each other share no host. The pairs with one sum are disjoint.
pub(super) fn rank(from: usize, to: usize, hosts: usize) -> impl Ord {
    (from > to, (from + to) % hosts)
}

/// Takes up to `most` of the first links that share no machine.
pub(super) fn take_round<L, M>(waiting: &mut Vec<L>, most: usize, machines: impl Fn(&L) -> [M; 2]) -> Vec<L>
where
    M: Eq + std::hash::Hash,
{
    let (mut busy, mut taken) = (HashSet::new(), 0);
    let fits = |link: &mut L| {
        let is_free = taken < most && machines(link).iter().all(|machine| !busy.contains(machine));
        if is_free {
            busy.extend(machines(link));
            taken += 1;
        }
        is_free
    };
    waiting.extract_if(.., fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(hosts: usize, most: usize) -> Vec<Vec<[usize; 2]>> {
        let pairs = (0..hosts).flat_map(|from| (0..hosts).map(move |to| [from, to]));
        let mut waiting: Vec<_> = pairs.filter(|[from, to]| from != to).collect();
        waiting.sort_by_key(|[from, to]| rank(*from, *to, hosts));
        let next = || Some(take_round(&mut waiting, most, |link| *link)).filter(|round| !round.is_empty());
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_hundred_hosts_take_about_two_hundred_rounds_with_no_host_twice_in_one() {
        let rounds = rounds(100, usize::MAX);
        assert!(rounds.len() <= 220, "{}", rounds.len());
        assert_eq!(rounds.iter().flatten().collect::<HashSet<_>>().len(), 9900);
        for round in rounds {
            assert_eq!(round.iter().flatten().collect::<HashSet<_>>().len(), 2 * round.len());
        }
    }

    #[test]
    fn a_round_keeps_to_its_limit() {
        assert_eq!(rounds(6, 1).len(), 30);
    }
}
