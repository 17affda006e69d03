//! The broker's time. Rules take it as an argument; only the edges read it.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Milliseconds since 1970.
pub type Millis = u64;

/// The wall clock at start-up plus steady time since, so that it never jumps yet means the same
/// after a restart.
pub fn now() -> Millis {
    static START: LazyLock<(Instant, Millis)> = LazyLock::new(|| {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        (Instant::now(), millis(since_1970))
    });
    START.1 + millis(START.0.elapsed())
}

/// Rounded up, and capped so that adding it to a time cannot overflow.
pub fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).min(1 << 60) as u64
}
