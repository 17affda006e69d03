//! Fetching an image into the processor's cache while its update is still being read.

pub const LINE: usize = 64;

/// Asks for `lines` cache lines from `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: usize, lines: usize) {
    (0..lines).for_each(|line| prefetch_line(address + line * LINE));
}

/// With 10,000 subjects nearly every merge would otherwise wait for memory several times in a row.
/// This saves about a tenth of the CPU time in the `quotes` benchmark case.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
#[expect(unsafe_code)]
fn prefetch_line(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: the instruction is part of SSE, which every x86-64 processor has. It is only a hint:
    // it reads nothing that the program can see, and cannot fault whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

#[cfg(not(target_arch = "x86_64"))]
fn prefetch_line(_: usize) {}
