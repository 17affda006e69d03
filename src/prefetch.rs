//! Fetching memory into the processor's cache while other work goes on.
//!
//! A desk has more images, routes and sessions than that cache holds, so nearly every message would
//! otherwise wait for memory several times in a row. An address here need not be valid.

pub const LINE: usize = 64;

/// Asks for `lines` cache lines from `address`.
#[inline(always)]
pub fn prefetch(address: usize, lines: usize) {
    (0..lines).for_each(|line| prefetch_line(address.wrapping_add(line * LINE)));
}

/// Asks for the whole of a value.
#[inline(always)]
pub fn prefetch_value<T>(value: *const T) {
    let straddles = align_of::<T>() < LINE;
    prefetch(value.addr(), size_of::<T>().div_ceil(LINE) + usize::from(straddles));
}

/// This saves a tenth to a fifth of the CPU time in the benchmark's quote and watchlist cases.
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
