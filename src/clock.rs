//! The broker's time. Rules take it as an argument; only the edges read it.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Milliseconds since 1970.
pub type Millis = u64;

/// Microseconds since 1970.
pub type Micros = u64;

/// Nanoseconds since 1970.
pub type Nanos = u64;

pub const MILLISECOND: Nanos = 1_000_000;

/// The wall clock at start-up plus steady time since, so that it never jumps yet means the same
/// after a restart.
pub fn nanos() -> Nanos {
    static START: LazyLock<(Instant, Duration)> =
        LazyLock::new(|| (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));
    #[cfg(test)]
    if let Some(pretended) = PRETENDED.get() {
        return pretended;
    }
    (START.1 + START.0.elapsed()).as_nanos() as Nanos
}

/// The same clock as [`nanos`].
pub fn now() -> Millis {
    to_millis(nanos())
}

/// The same clock as [`nanos`].
pub fn micros() -> Micros {
    nanos() / 1000
}

/// Rounded up.
pub fn to_millis(time: Nanos) -> Millis {
    time.div_ceil(MILLISECOND)
}

#[cfg(test)]
thread_local! {
    static PRETENDED: std::cell::Cell<Option<Nanos>> = const { std::cell::Cell::new(None) };
}

/// Stops this thread's clock at `time`, for a simulation.
#[cfg(test)]
pub fn pretend(time: Nanos) {
    PRETENDED.set(Some(time));
}

/// Rounded up, and capped so that adding it to a time cannot overflow.
pub fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).min(1 << 60) as u64
}
