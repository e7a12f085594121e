//! The copying loop that suits this CPU.
//!
//! Bulk stores bypass the caches, which spares reading what is about to be overwritten. `memcpy` does that only for
//! many megabytes at once, and on AMD both it and the kernel's copy fall to a fifth of their speed when the
//! destination lies 16 bytes further into its page than the source, as numpy's arrays do.
#![allow(unsafe_code)]

pub(crate) use cpu::{copy, fence};

/// Starts loading the cache line at `address`, if there is one.
#[inline]
pub fn prefetch(address: usize) {
    let address = std::ptr::without_provenance::<i8>(address);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch changes nothing that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address, std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

#[cfg(target_arch = "x86_64")]
mod cpu {
    use std::arch::x86_64::*;
    use std::sync::LazyLock;

    const LINE_BYTES: usize = 64;
    /// Intel's prefetcher follows each page by itself, so a core reads faster from several at once. On AMD four ways
    /// run at a third of one's speed.
    const WAYS: usize = 4;
    /// Shorter ways would mostly share their pages.
    const LEAST_WAY_BYTES: usize = 3 << 10;
    const AHEAD_BYTES: usize = 4 * LINE_BYTES;

    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers ask for it")]
        // SAFETY: every x86-64 CPU has it.
        let vendor = unsafe { __cpuid(0) }.ebx.to_le_bytes();
        vendor == *b"Genu"
    });

    /// # Safety
    /// Both ranges must be mapped, and the destination free to be written. [`fence`] must follow.
    pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, length: usize, is_bulk: bool) {
        if !is_x86_feature_detected!("avx2") || (!is_bulk && *IS_INTEL) {
            // SAFETY: the caller's promise.
            return unsafe { from.copy_to(to, length) };
        }
        // Only whole lines are streamed, since a part of one would be written to memory by itself.
        let head = to.align_offset(LINE_BYTES).min(length);
        let end = length - (length - head) % LINE_BYTES;
        let way = (end - head) / (WAYS * LINE_BYTES) * LINE_BYTES;
        let way = if way >= LEAST_WAY_BYTES && *IS_INTEL { way } else { 0 };
        let rest = head + WAYS * way;
        // SAFETY: every offset is within `length`, `to` is aligned from `head` on, and the CPU has AVX2.
        unsafe {
            from.copy_to(to, head);
            copy_lines::<WAYS>(from.add(head), to.add(head), way, is_bulk);
            copy_lines::<1>(from.add(rest), to.add(rest), end - rest, is_bulk);
            from.add(end).copy_to(to.add(end), length - end);
        }
    }

    /// # Safety
    /// As for [`copy`] of `COUNT` times `way` bytes. `to` and `way` are multiples of a line.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_lines<const COUNT: usize>(from: *const u8, to: *mut u8, way: usize, is_bulk: bool) {
        for line in (0..way).step_by(LINE_BYTES) {
            for at in (0..COUNT).map(|number| number * way + line) {
                super::prefetch(from.addr() + at + AHEAD_BYTES);
                // SAFETY: the caller's promise.
                unsafe {
                    let (from, to) = (from.add(at).cast::<__m256i>(), to.add(at).cast::<__m256i>());
                    let line = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
                    for (half, bytes) in line.into_iter().enumerate() {
                        match is_bulk {
                            true => _mm256_stream_si256(to.add(half), bytes),
                            false => _mm256_store_si256(to.add(half), bytes),
                        }
                    }
                }
            }
        }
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

    pub(crate) fn fence() {}
}
