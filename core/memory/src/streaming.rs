//! The fastest copy between a mapping and a caller's pieces, for pieces that the kernel vouches for.
//!
//! The stores bypass the CPU's caches, which spares reading what is about to be overwritten. `memcpy` does
//! that only for many megabytes at once, and on AMD both it and the kernel's copy fall to a fifth of their
//! speed when the destination lies 16 bytes further into its page than the source, as numpy's arrays do.
#![allow(unsafe_code)]

use std::ptr;

use kvferry_shard::{Piece, Sink, Source};

use crate::Mapping;
use crate::access::{Use, is_accessible};

/// False, with nothing copied, unless all of `from` is ordinary memory that can be read.
pub(crate) fn gather(from: &[Source<'_>], (mapping, into): (&Mapping, Sink<'_>)) -> bool {
    check_flat(mapping, into, from);
    if !is_accessible(from, Use::Read) {
        return false;
    }
    from.iter().fold(into.address(), |at, piece| {
        // SAFETY: both sides were just checked, and their borrows keep them mapped.
        unsafe { copy(piece.address(), at, piece.length(), true) };
        at + piece.length()
    });
    cpu::fence();
    true
}

/// The reverse of [`gather`]. Without `is_bulk`, the bytes stay in the caches for their reader.
pub(crate) fn scatter((mapping, from): (&Mapping, Source<'_>), into: &[Sink<'_>], is_bulk: bool) -> bool {
    check_flat(mapping, from, into);
    if !is_accessible(into, Use::Write) {
        return false;
    }
    into.iter().fold(from.address(), |at, piece| {
        // SAFETY: as in `gather`.
        unsafe { copy(at, piece.address(), piece.length(), is_bulk) };
        at + piece.length()
    });
    cpu::fence();
    true
}

/// The same for memory that is known to be ordinary, such as a pool's own.
pub(crate) fn gather_own(from: &[Source<'_>], into: &mut [u8]) {
    assert_eq!(from.iter().map(Piece::length).sum::<u64>(), into.len() as u64);
    from.iter().fold(Sink::from(into).address(), |at, piece| {
        // SAFETY: the pieces' borrows keep them mapped, and they fit in the slice.
        unsafe { copy(piece.address(), at, piece.length(), false) };
        at + piece.length()
    });
    cpu::fence();
}

fn check_flat<A, B>(mapping: &Mapping, flat: Piece<'_, A>, scattered: &[Piece<'_, B>]) {
    let offset = flat.address().checked_sub(mapping.address());
    assert!(offset.is_some_and(|offset| offset + flat.length() <= mapping.length()));
    assert_eq!(scattered.iter().map(Piece::length).sum::<u64>(), flat.length());
}

/// # Safety
/// Both ranges must be mapped, and the destination free to be written. [`cpu::fence`] must follow.
unsafe fn copy(from: u64, to: u64, length: u64, is_bulk: bool) {
    let (from, to) =
        (ptr::with_exposed_provenance(from as usize), ptr::with_exposed_provenance_mut(to as usize));
    // SAFETY: the caller's promise.
    unsafe { cpu::copy(from, to, length as usize, is_bulk) }
}

#[cfg(target_arch = "x86_64")]
mod cpu {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_store_si128, _mm_stream_si128};

    const LINE_BYTES: usize = 64;

    /// # Safety
    /// As for [`super::copy`].
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, length: usize, is_bulk: bool) {
        // Only whole lines are streamed, since a part of one would be written to memory by itself.
        let head = to.align_offset(LINE_BYTES).min(length);
        let end = length - (length - head) % LINE_BYTES;
        // SAFETY: every offset is below `length`, and `to` is aligned from `head` on.
        unsafe {
            from.copy_to(to, head);
            for at in (head..end).step_by(LINE_BYTES) {
                let (from, to) = (from.add(at).cast::<__m128i>(), to.add(at).cast::<__m128i>());
                let line = [0, 1, 2, 3].map(|quarter| _mm_loadu_si128(from.add(quarter)));
                for (quarter, bytes) in line.into_iter().enumerate() {
                    match is_bulk {
                        true => _mm_stream_si128(to.add(quarter), bytes),
                        false => _mm_store_si128(to.add(quarter), bytes),
                    }
                }
            }
            from.add(end).copy_to(to.add(end), length - end);
        }
    }

    /// Makes streamed stores visible before any that follow.
    pub(super) fn fence() {
        // SAFETY: every x86-64 CPU has it.
        unsafe { _mm_sfence() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod cpu {
    /// # Safety
    /// As for [`super::copy`].
    pub(super) unsafe fn copy(from: *const u8, to: *mut u8, length: usize, _is_bulk: bool) {
        // SAFETY: the caller's promise.
        unsafe { from.copy_to(to, length) }
    }

    pub(super) fn fence() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_arrives_and_nothing_beside_it() {
        let (mapping, pattern) =
            (Mapping::new(4096).unwrap(), (1..=251).cycle().take(400).collect::<Vec<u8>>());
        for (offset, length) in (0..65).flat_map(|offset| (1..200).map(move |length| (offset, length))) {
            let (at, bytes) = (2 * offset as u64, &pattern[offset..offset + length]);
            assert!(gather(&[Source::from(bytes)], (&mapping, mapping.piece(at, length as u64))));
            let mut back = vec![0; 400];
            let sinks = [Sink::from(&mut back[offset..offset + length])];
            assert!(scatter((&mapping, mapping.piece(at, length as u64)), &sinks, length % 2 == 0));
            assert_eq!(&back[offset..offset + length], bytes);
            assert_eq!(back.iter().filter(|byte| **byte != 0).count(), length);
        }
    }

    #[test]
    fn unmapped_and_read_only_memory_is_left_alone() {
        let mapping = Mapping::new(4096).unwrap();
        // SAFETY: only the kernel looks at them.
        let (unmapped, constant) =
            unsafe { (Source::from_raw(8, 4), Sink::from_raw("text".as_ptr() as u64, 4)) };
        assert!(!gather(&[unmapped], (&mapping, mapping.piece(0, 4))));
        assert!(!scatter((&mapping, mapping.piece(0, 4)), &[constant], true));
    }
}
