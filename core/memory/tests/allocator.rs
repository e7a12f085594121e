//! The model of a pool is one flag for each granule.

use kvferry_memory::{Allocator, Extent, Extents, footprint};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const GRANULE: u64 = 64;
const GRANULES: usize = 200;

#[derive(Clone, Debug)]
enum Step {
    Allocate(u64),
    Free(prop::sample::Index),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (1..200u64).prop_map(Step::Allocate),
        (1..60 * GRANULE).prop_map(Step::Allocate),
        any::<prop::sample::Index>().prop_map(Step::Free),
    ]
}

fn mark(used: &mut [bool], extents: &Extents, now_used: bool) {
    for extent in extents {
        assert_eq!((extent.offset % GRANULE, extent.length % GRANULE), (0, 0));
        for granule in &mut used[(extent.offset / GRANULE) as usize..][..(extent.length / GRANULE) as usize] {
            assert_ne!(std::mem::replace(granule, now_used), now_used, "two values share a granule");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn it_agrees_with_a_bitmap(steps in vec(step(), 1..150)) {
        let whole = Extent { offset: 0, length: GRANULES as u64 * GRANULE };
        let (mut allocator, mut used, mut live) = (Allocator::default(), [false; GRANULES], Vec::new());
        allocator.free(whole);
        for step in steps {
            let free_bytes = used.iter().filter(|used| !**used).count() as u64 * GRANULE;
            let longest_gap = used.split(|used| *used).map(<[bool]>::len).max().unwrap() as u64 * GRANULE;
            prop_assert_eq!(allocator.free_bytes(), free_bytes);
            match step {
                Step::Allocate(size) => {
                    let extents = allocator.allocate(size);
                    prop_assert_eq!(extents.is_some(), size <= free_bytes, "free space must always be usable");
                    if let Some(extents) = extents {
                        prop_assert_eq!(extents.iter().map(|extent| extent.length).sum::<u64>(), footprint(size));
                        prop_assert_eq!(extents.len() == 1, size <= longest_gap, "it is split only if it must be");
                        mark(&mut used, &extents, true);
                        live.push(extents);
                    }
                }
                Step::Free(which) if !live.is_empty() => {
                    let extents = live.swap_remove(which.index(live.len()));
                    mark(&mut used, &extents, false);
                    extents.into_iter().for_each(|extent| allocator.free(extent));
                }
                Step::Free(_) => {}
            }
        }
        live.into_iter().flatten().for_each(|extent| allocator.free(extent));
        prop_assert_eq!(&allocator.allocate(whole.length).unwrap()[..], &[whole]);
    }
}

#[test]
#[should_panic(expected = "freed twice")]
fn a_double_free_is_caught() {
    let mut allocator = Allocator::default();
    allocator.free(Extent { offset: 0, length: 256 });
    allocator.free(Extent { offset: 128, length: 64 });
}
