//! The caches that kvferry's is compared with.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Cache;
use super::trace::Trace;

/// It keeps the blocks of the greatest worth.
struct Ideal {
    room: usize,
    /// What a block is worth after each use in the trace, for the uses that are yet to come.
    worths: std::vec::IntoIter<usize>,
    held: BTreeSet<(usize, u32)>,
    worth_of: Vec<Option<usize>>,
}

pub(super) fn lru(trace: &Trace, room: u32) -> impl Cache {
    Ideal::new(trace, room, (0..trace.blocks().len()).collect())
}

/// Bélády's: it evicts the block whose next use is furthest off.
pub(super) fn clairvoyant(trace: &Trace, room: u32) -> impl Cache {
    let mut next_use = vec![0; trace.distinct() as usize];
    let backwards = (1..).zip(trace.blocks().iter().rev());
    let mut worths: Vec<_> = backwards
        .map(|(from_end, block)| std::mem::replace(&mut next_use[*block as usize], from_end))
        .collect();
    worths.reverse();
    Ideal::new(trace, room, worths)
}

impl Ideal {
    fn new(trace: &Trace, room: u32, worths: Vec<usize>) -> Self {
        let worth_of = vec![None; trace.distinct() as usize];
        Self { room: room as usize, worths: worths.into_iter(), held: BTreeSet::new(), worth_of }
    }
}

impl Cache for Ideal {
    fn request(&mut self, blocks: &[u32]) -> Result<usize> {
        let hits = blocks.iter().take_while(|block| self.worth_of[**block as usize].is_some()).count();
        for (&block, worth) in blocks.iter().zip(&mut self.worths) {
            if let Some(before) = self.worth_of[block as usize].replace(worth) {
                self.held.remove(&(before, block));
            }
            self.held.insert((worth, block));
        }
        for _ in self.room..self.held.len() {
            self.held.pop_first().into_iter().for_each(|(_, block)| self.worth_of[block as usize] = None);
        }
        Ok(hits)
    }
}
