//! A transfer cut into slices, each of which is one work request.

use std::ops;
use std::sync::Arc;

use kvferry_dataplane::Pieces;
use kvferry_wire::limits::{KIB, MIB};
use kvferry_wire::{Range, RemoteMr};

use crate::demand::Demand;
use crate::nic::Request;
use crate::port_set::PortSet;
use crate::ports::Ports;
use crate::progress::Stop;
use crate::ranges::{Finder, Walk};
use crate::regions::MemoryRegion;

/// A chunk is a chain of slices on one rail, with one completion. One more request may follow them.
pub(crate) const CHUNK_SLICES: usize = 63;
/// With smaller chunks their fixed cost shows, and with larger ones the rails finish too unevenly.
const CHUNK_BYTES: ops::RangeInclusive<u64> = 256 * KIB..=MIB;

struct Slice {
    local: u64,
    remote: u64,
    length: u32,
    region: u32,
    mr: u32,
}

pub(crate) struct Plan {
    pub(crate) write: bool,
    slices: Vec<Slice>,
    regions: Vec<Arc<MemoryRegion>>,
    mrs: Vec<Arc<RemoteMr>>,
    chunk_bytes: u64,
}

impl Plan {
    /// Fails if a byte on either side has no key.
    pub(crate) fn new(
        ports: &Ports,
        local: &Pieces<'_>,
        remote: impl Iterator<Item = Range>,
        find_region: impl FnMut(u64) -> Option<Arc<MemoryRegion>>,
        find_mr: impl FnMut(u64) -> Option<Arc<RemoteMr>>,
    ) -> Result<Self, Stop> {
        let (write, bytes) = (!local.is_written(), local.bytes());
        let share = bytes / (2 * ports.all.len() as u64);
        let chunk_bytes = share.clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end());
        let longest = chunk_bytes.min(ports.largest_message);
        let pieces = local.ranges().size_hint().1.max(remote.size_hint().1).unwrap_or(0);
        let mut slices = Vec::with_capacity(pieces.max((bytes / longest) as usize));
        let (mut local, mut remote) = (Walk::new(local.ranges()), Walk::new(remote));
        let (mut regions, mut mrs) = (Finder::new(find_region), Finder::new(find_mr));
        while let Some((here, there)) = local.peek().zip(remote.peek()) {
            let (region, room_here) = regions.at(here.address).ok_or(Stop::Unregistered)?;
            let (mr, room_there) = mrs.at(there.address).ok_or(Stop::Invalidated)?;
            let room_here = room_here.min(regions.found[region as usize].room_on_node(here.address));
            let length = here.length.min(there.length).min(room_here).min(room_there).min(longest);
            slices.push(Slice {
                local: here.address,
                remote: there.address,
                length: length as u32,
                region,
                mr,
            });
            local.step(length);
            remote.step(length);
        }
        Ok(Self { write, slices, regions: regions.found, mrs: mrs.found, chunk_bytes })
    }

    pub(crate) fn len(&self) -> usize {
        self.slices.len()
    }

    pub(crate) fn bytes_of(&self, slices: ops::Range<usize>) -> u64 {
        self.slices[slices].iter().map(|slice| u64::from(slice.length)).sum()
    }

    /// Returns the slices and bytes of the chunk that starts here. A chunk keeps to one GPU, or to host memory,
    /// at each end, and to one NUMA node of a pool, so that one rail is near all of it and one READ flushes it.
    pub(crate) fn chunk(&self, start: usize) -> (ops::Range<usize>, u64) {
        let (first, mut end, mut bytes) = (&self.slices[start], start, 0);
        for slice in self.slices[start..].iter().take(CHUNK_SLICES) {
            if bytes + u64::from(slice.length) > self.chunk_bytes || !self.are_alike(first, slice) {
                break;
            }
            (end, bytes) = (end + 1, bytes + u64::from(slice.length));
        }
        (start..end, bytes)
    }

    /// Returns the numbers of the GPUs that have a slice's memory, here and at the peer. Zero is host memory.
    pub(crate) fn gpus(&self, slice: usize) -> (u8, u8) {
        let Slice { region, mr, .. } = self.slices[slice];
        (self.regions[region as usize].mr.gpu, self.mrs[mr as usize].gpu)
    }

    /// Returns the distances from a slice's memory to our ports, and to the peer's.
    pub(crate) fn distances(&self, slice: usize) -> (&[u8], &[u8]) {
        self.distances_of(&self.slices[slice])
    }

    fn distances_of(&self, slice: &Slice) -> (&[u8], &[u8]) {
        (
            self.regions[slice.region as usize].distances_at(slice.local),
            &self.mrs[slice.mr as usize].distances,
        )
    }

    /// Whether the same rails suit two slices. Other host memory than a pool's suits any.
    fn are_alike(&self, a: &Slice, b: &Slice) -> bool {
        let (here, there) = (&self.regions[b.region as usize], &self.mrs[b.mr as usize]);
        let gpus = (self.regions[a.region as usize].mr.gpu, self.mrs[a.mr as usize].gpu);
        gpus == (here.mr.gpu, there.gpu)
            && ((gpus == (0, 0) && !here.is_interleaved()) || self.distances_of(a) == self.distances_of(b))
    }

    /// Returns the nearest ports of the slices that have a GPU at either end. Each function gives the ports that are
    /// excluded for a GPU at its end.
    pub(crate) fn demands(&self, here: impl Fn(u8) -> PortSet, there: impl Fn(u8) -> PortSet) -> Vec<Demand> {
        let mut demands = Vec::new();
        if self.regions.iter().all(|region| region.mr.gpu == 0) && self.mrs.iter().all(|mr| mr.gpu == 0) {
            return demands;
        }
        let nearest = |mr: &RemoteMr, excluded| (mr.gpu != 0, PortSet::nearest(&mr.distances, excluded));
        let local = Vec::from_iter(self.regions.iter().map(|it| nearest(&it.mr, here(it.mr.gpu))));
        let remote = Vec::from_iter(self.mrs.iter().map(|mr| nearest(mr, there(mr.gpu))));
        for slice in &self.slices {
            let ((is_gpu_here, ours), (is_gpu_there, theirs)) =
                (local[slice.region as usize], remote[slice.mr as usize]);
            if (is_gpu_here || is_gpu_there) && !demands.contains(&Demand { ours, theirs }) {
                demands.push(Demand { ours, theirs });
            }
        }
        demands
    }

    pub(crate) fn requests(
        &self,
        slices: ops::Range<usize>,
        (ours, theirs): (u8, u8),
    ) -> impl Iterator<Item = Request> {
        self.slices[slices].iter().map(move |slice| Request {
            write: self.write,
            local: slice.local,
            remote: slice.remote,
            length: slice.length,
            local_key: self.regions[slice.region as usize].local_keys[usize::from(ours)],
            // The peer's device refuses a key that the peer left out.
            remote_key: *self.mrs[slice.mr as usize].keys.get(usize::from(theirs)).unwrap_or(&0),
        })
    }
}
