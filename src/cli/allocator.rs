//! Tuning the C library's allocator for a broker's traffic.

/// glibc gives a heap's free end back to the system once that is a few of our buffers long, and the
/// next read faults it in again. Keeping more saves about a seventh of the CPU time in the
/// benchmark cases `desk-equities` and `desk-watchlists`.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code)]
pub fn keep_freed_memory() {
    const KEPT_PER_HEAP: i32 = 8 << 20;
    // Setting either of the two stops glibc from raising this one by itself, from 128 KiB.
    const MAPPED_ALONE_FROM: i32 = 2 << 20;
    // SAFETY: `mallopt` takes two integers, and is called before any other thread is started.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_PER_HEAP);
        libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_ALONE_FROM);
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn keep_freed_memory() {}
