//! Locks by which a client tells a pool file's next process which bytes it is writing.
//!
//! They are the kernel's locks on an open file, so they end with the client and work across containers. A lock's position is
//! the generation followed by the bytes' offset. The client locks and then checks the generation, and the next process raises
//! the generation and then lists the locks, so at least one of them sees the other.

use std::os::fd::BorrowedFd;

use kvferry_wire::Range;
use nix::fcntl::{FcntlArg, fcntl};

const OFFSET_BITS: u32 = 44;
pub(super) const MOST_BYTES: u64 = 1 << OFFSET_BITS;
pub(super) const LAST_GENERATION: u64 = (1 << (63 - OFFSET_BITS)) - 2;
/// More extents than this are locked together with the smallest gaps between them.
const MOST_LOCKS: usize = 8;

/// Drop it only once the copy has stopped. A descriptor may have one at a time.
pub struct WriteLock<'a>(BorrowedFd<'a>);

impl<'a> WriteLock<'a> {
    pub(super) fn take(file: BorrowedFd<'a>, generation: u64, extents: &[Range]) -> nix::Result<Self> {
        let guard = Self(file);
        for Range { address, length } in covering(extents) {
            let start = generation.min(LAST_GENERATION) << OFFSET_BITS | address;
            fcntl(file, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK, start, length)))?;
        }
        Ok(guard)
    }
}

impl Drop for WriteLock<'_> {
    fn drop(&mut self) {
        // Giving up all locks needs no memory, and so cannot fail.
        let _ = fcntl(self.0, FcntlArg::F_OFD_SETLK(&lock(libc::F_UNLCK, 0, 0)));
    }
}

/// The ranges that are locked under earlier generations, in order of their offsets.
pub(super) fn held_before(file: BorrowedFd<'_>, generation: u64) -> nix::Result<Vec<Range>> {
    let (mut unsearched, mut held) = (vec![(0, generation << OFFSET_BITS)], Vec::new());
    while let Some((start, end)) = unsearched.pop() {
        let mut found = lock(libc::F_WRLCK, start, end - start);
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut found))?;
        if i32::from(found.l_type) != libc::F_UNLCK {
            let from = start.max(found.l_start as u64);
            let to = if found.l_len == 0 { end } else { end.min((found.l_start + found.l_len) as u64) };
            held.push(Range { address: from % MOST_BYTES, length: to - from });
            unsearched.extend([(start, from), (to, end)].into_iter().filter(|(start, end)| start < end));
        }
    }
    held.sort_unstable_by_key(|range| range.address);
    Ok(held)
}

fn lock(kind: libc::c_int, start: u64, length: u64) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start as _,
        l_len: length as _,
        l_pid: 0,
    }
}

/// A few ranges that cover all the extents.
fn covering(extents: &[Range]) -> Vec<Range> {
    let mut ranges: Vec<_> = extents.iter().copied().filter(|it| it.length > 0).collect();
    ranges.sort_unstable_by_key(|it| it.address);
    let gap = |before: &Range, after: &Range| after.address.saturating_sub(before.address + before.length);
    let mut gaps: Vec<_> = ranges.windows(2).map(|pair| gap(&pair[0], &pair[1])).collect();
    gaps.sort_unstable();
    let closed = gaps.len().checked_sub(MOST_LOCKS).map_or(0, |position| gaps[position]);
    ranges.dedup_by(|next, last| {
        let is_near = gap(last, next) <= closed;
        if is_near {
            last.length = last.length.max(next.address + next.length - last.address);
        }
        is_near
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_ranges_cover_any_extents_and_leave_out_the_largest_gaps() {
        let extents: Vec<_> = (0..100).rev().map(|n| Range { address: n * n * 64, length: 64 }).collect();
        let ranges = covering(&extents);
        assert_eq!(ranges.len(), MOST_LOCKS);
        assert_eq!(ranges[0], Range { address: 0, length: 92 * 92 * 64 + 64 });
        assert!(ranges[1..].iter().eq(extents[..MOST_LOCKS - 1].iter().rev()));
    }
}
