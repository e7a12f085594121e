//! A hash table from tags to items' numbers, which grows by splitting one small segment at a time.
//!
//! A tag is 32 bits of a hash. Its low bits give the place in a segment, where probing is linear, and the
//! bits above them choose the segment.

use super::{Burst, Chunks, NONE};

const PLACES: usize = 4096;
const MOST_LOAD: usize = PLACES / 4 * 3;
/// The bits that a tag has for choosing a segment. They last for three billion items.
const MOST_DEPTH: u32 = u32::BITS - PLACES.ilog2();

#[derive(Clone, Copy)]
struct Place {
    tag: u32,
    item: u32,
}

const EMPTY: Place = Place { tag: 0, item: NONE };

type Segment = [Place; PLACES];

#[derive(Clone, Copy)]
struct Shape {
    load: usize,
    /// How many of the choosing bits its tags have in common.
    depth: u32,
}

#[derive(Default)]
pub(crate) struct Index {
    /// The segment for each value of the choosing bits in use.
    routes: Vec<u32>,
    segments: Chunks<Segment>,
    shapes: Vec<Shape>,
}

impl Index {
    pub(crate) fn want(&self, tag: u32, burst: &mut Burst) {
        if let Some(segment) = self.segment_of(tag) {
            // A probe often runs on into the next cache line.
            let places = &self.segments[segment];
            burst.add(&places[home(tag)].tag);
            burst.add(&places[(home(tag) + 4) % PLACES].tag);
        }
    }

    pub(crate) fn with_tag(&self, tag: u32) -> impl Iterator<Item = u32> {
        let (places, mut at) = (self.segment_of(tag).map(|segment| &self.segments[segment]), home(tag));
        std::iter::from_fn(move || {
            loop {
                let place = Some(places?[at % PLACES]).filter(|place| place.item != NONE)?;
                at += 1;
                if place.tag == tag {
                    return Some(place.item);
                }
            }
        })
    }

    pub(crate) fn insert(&mut self, tag: u32, item: u32) {
        if self.routes.is_empty() {
            let first = self.add_segment(0);
            self.routes.push(first);
        }
        loop {
            let segment = self.segment_of(tag).expect("there is a route");
            if self.shapes[segment as usize].load < MOST_LOAD {
                return self.settle(segment, Place { tag, item });
            }
            self.split(segment, tag);
        }
    }

    pub(crate) fn remove(&mut self, tag: u32, item: u32) {
        let segment = self.segment_of(tag).expect("the item is listed");
        let places = &mut self.segments[segment];
        let mut hole = probe(home(tag)).find(|at| places[*at].item == item).expect("the item is listed");
        // Whatever was pushed past the hole moves back, so no tombstones pile up under eviction.
        for at in probe(hole + 1) {
            let distance_from = |start: usize| at.wrapping_sub(start) % PLACES;
            if places[at].item == NONE {
                break;
            } else if distance_from(home(places[at].tag)) >= distance_from(hole) {
                (places[hole], hole) = (places[at], at);
            }
        }
        places[hole] = EMPTY;
        self.shapes[segment as usize].load -= 1;
    }

    fn segment_of(&self, tag: u32) -> Option<u32> {
        self.routes.get(route(tag) & self.routes.len().wrapping_sub(1)).copied()
    }

    #[cold]
    #[inline(never)]
    fn add_segment(&mut self, depth: u32) -> u32 {
        self.shapes.push(Shape { load: 0, depth });
        self.segments.push([EMPTY; PLACES])
    }

    fn settle(&mut self, segment: u32, place: Place) {
        let places = &mut self.segments[segment];
        let free = probe(home(place.tag)).find(|at| places[*at].item == NONE).expect("no segment is full");
        places[free] = place;
        self.shapes[segment as usize].load += 1;
    }

    /// Parts the segment of `tag` by its next choosing bit. It is apart, so that its caller needs no pages of stack.
    #[cold]
    #[inline(never)]
    fn split(&mut self, old: u32, tag: u32) {
        let depth = self.shapes[old as usize].depth;
        assert!(depth < MOST_DEPTH, "the master cannot index any more items");
        let bit = 1 << depth;
        if bit == self.routes.len() {
            self.routes.extend_from_within(..);
        }
        let new = self.add_segment(depth + 1);
        self.routes[(route(tag) % bit) | bit..].iter_mut().step_by(2 * bit).for_each(|route| *route = new);
        self.shapes[old as usize] = Shape { load: 0, depth: depth + 1 };
        let places = std::mem::replace(&mut self.segments[old], [EMPTY; PLACES]);
        for place in places.into_iter().filter(|place| place.item != NONE) {
            self.settle(if route(place.tag) & bit == 0 { old } else { new }, place);
        }
    }
}

fn home(tag: u32) -> usize {
    tag as usize % PLACES
}

fn route(tag: u32) -> usize {
    tag as usize / PLACES
}

fn probe(start: usize) -> impl Iterator<Item = usize> {
    (start..start + PLACES).map(|at| at % PLACES)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn churn(steps: u32, mut tag: impl FnMut(&mut fastrand::Rng) -> u32) -> Index {
        let (mut index, mut random) = (Index::default(), fastrand::Rng::with_seed(1));
        let (mut listed, mut removed) = (Vec::new(), Vec::new());
        for item in 0..steps {
            listed.push((tag(&mut random), item));
            index.insert(listed[listed.len() - 1].0, item);
            if item % 3 == 0 {
                let (tag, item) = listed.swap_remove(random.usize(..listed.len()));
                index.remove(tag, item);
                removed.push((tag, item));
            }
        }
        let is_found = |&(tag, item): &(u32, u32)| index.with_tag(tag).any(|other| other == item);
        assert!(listed.iter().all(is_found) && !removed.iter().any(is_found));
        assert_eq!(index.shapes.iter().map(|shape| shape.load).sum::<usize>(), listed.len());
        index
    }

    #[test]
    fn it_finds_what_is_listed_through_splits_and_removals() {
        assert_eq!(churn(50_000, |random| random.u32(..)).shapes.len(), 16);
    }

    #[test]
    fn segments_may_split_unevenly() {
        let index = churn(30_000, |random| random.u32(..) & (random.u32(..) | 0xfff));
        assert!(index.shapes.len() < index.routes.len());
    }

    #[test]
    fn tags_may_repeat_and_runs_may_wrap_around() {
        churn(600, |random| random.u32(PLACES as u32 - 40..PLACES as u32 + 40));
    }
}
