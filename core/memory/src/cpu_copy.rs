//! The copying loop that suits this CPU.
//!
//! Bulk stores bypass the caches, which spares reading what is about to be overwritten. `memcpy` does that only for
//! many megabytes at once, and on AMD both it and the kernel's copy fall to a fifth of their speed when the
//! destination lies 16 bytes further into its page than the source, as numpy's arrays do.
#![allow(unsafe_code)]

pub(crate) use cpu::{copy, fence, prefetch};

#[cfg(target_arch = "x86_64")]
mod cpu {
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    const LINE_BYTES: usize = 64;
    /// Intel's prefetcher follows each page by itself, so a core reads faster from several at once.
    const WAYS: usize = 4;
    /// Shorter ways would mostly share their pages.
    const LEAST_WAY_BYTES: usize = 3 << 10;
    const AHEAD_BYTES: usize = 4 * LINE_BYTES;

    static GAINS_FROM_WAYS: LazyLock<bool> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers ask for it")]
        // SAFETY: every x86-64 CPU has it.
        let vendor = unsafe { __cpuid(0) }.ebx.to_le_bytes();
        vendor == *b"Genu" && is_x86_feature_detected!("avx2")
    });

    /// # Safety
    /// Both ranges must be mapped, and the destination free to be written. [`fence`] must follow.
    pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize, is_bulk: bool) {
        // Only whole lines are streamed, since a part of one would be written to memory by itself.
        let head = to.align_offset(LINE_BYTES).min(length);
        let end = length - (length - head) % LINE_BYTES;
        let way = (end - head) / (WAYS * LINE_BYTES) * LINE_BYTES;
        let way = if is_bulk && way >= LEAST_WAY_BYTES && *GAINS_FROM_WAYS { way } else { 0 };
        // SAFETY: every offset is below `length`, `to` is aligned from `head` on, and ways are taken only with AVX2.
        unsafe {
            from.copy_to(to, head);
            if way > 0 {
                stream_side_by_side(from.add(head), to.add(head), way);
            }
            for at in (head + WAYS * way..end).step_by(LINE_BYTES) {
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

    /// # Safety
    /// As for [`copy`] of [`WAYS`] times `way` bytes. `to` and `way` are multiples of a line.
    #[target_feature(enable = "avx2")]
    unsafe fn stream_side_by_side(from: *const u8, to: *mut u8, way: usize) {
        for line in (0..way).step_by(LINE_BYTES) {
            for at in (0..WAYS).map(|number| number * way + line) {
                prefetch(from.wrapping_add(at + AHEAD_BYTES));
                // SAFETY: the caller's promise.
                unsafe {
                    let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
                    let (first, second) = (_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1)));
                    _mm256_stream_si256(to, first);
                    _mm256_stream_si256(to.add(1), second);
                }
            }
        }
    }

    /// Starts loading a line. Any address will do.
    pub(crate) fn prefetch(at: *const u8) {
        // SAFETY: every x86-64 CPU has it, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
    }

    /// Makes streamed stores visible before any that follow.
    pub(crate) fn fence() {
        // SAFETY: every x86-64 CPU has it.
        unsafe { _mm_sfence() }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod cpu {
    /// # Safety
    /// Both ranges must be mapped, and the destination free to be written.
    pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize, _is_bulk: bool) {
        // SAFETY: the caller's promise.
        unsafe { from.copy_to(to, length) }
    }

    pub(crate) fn prefetch(_at: *const u8) {}

    pub(crate) fn fence() {}
}
