//! The keys that were evicted lately, in two bytes each. A later one may take an earlier one's place, which is all
//! the forgetting that is needed. A mistake only misjudges one batch.

const PLACES_PER_KEY: u64 = 8;
const LEAST_PLACES: u64 = 1024;

#[derive(Default)]
pub(super) struct Ghosts(Vec<u16>);

impl Ghosts {
    pub(super) fn has(&self, hash: u64) -> bool {
        let (place, mark) = self.locate(hash);
        self.0.get(place) == Some(&mark)
    }

    pub(super) fn add(&mut self, hash: u64, keys: u64) {
        let wanted = (keys * PLACES_PER_KEY).max(LEAST_PLACES) as usize;
        if self.0.len() < wanted / 2 {
            // The kernel gives zeros page by page, as they are first used.
            self.0 = vec![0; wanted];
        }
        let (place, mark) = self.locate(hash);
        self.0[place] = mark;
    }

    fn locate(&self, hash: u64) -> (usize, u16) {
        (((u128::from(hash) * self.0.len() as u128) >> 64) as usize, (hash as u16).max(1))
    }
}
