//! Fetching many cache lines at once.

use kvferry_memory::prefetch;
use smallvec::SmallVec;

const LINE_BYTES: usize = 64;

/// Cache lines that will soon be used.
///
/// A prefetch that misses the TLB holds up the core until its page is found. Only those that are a few
/// instructions apart share that wait, so the addresses are worked out first and then fetched in one tight loop.
#[derive(Default)]
pub(crate) struct Burst(SmallVec<[usize; 256]>);

impl Burst {
    #[inline]
    pub(crate) fn add<T: ?Sized>(&mut self, item: &T) {
        let start = std::ptr::from_ref(item).addr();
        // How many are added depends only on the size, or the branches would be as hard to predict as addresses.
        for line in 0..size_of_val(item).div_ceil(LINE_BYTES) {
            self.0.push(start + line * LINE_BYTES);
        }
        if align_of_val(item) < size_of_val(item) {
            self.0.push(start + size_of_val(item) - 1);
        }
    }

    #[inline]
    pub(crate) fn fetch(&mut self) {
        self.0.iter().for_each(|line| prefetch(*line));
        self.0.clear();
    }
}
