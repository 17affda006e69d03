//! Ids that a restart does not bring round again, so that one from an old list names nothing new.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

/// The start of 2026. Counting from it keeps the ids short.
const EPOCH: Duration = Duration::from_secs(1_767_225_600);

/// They begin at the milliseconds since [`EPOCH`]. So two runs share one only if the first made
/// over a thousand a second, on average.
pub struct Ids(LazyLock<AtomicU64>);

impl Ids {
    pub const fn new() -> Self {
        Self(LazyLock::new(|| {
            let passed = (SystemTime::UNIX_EPOCH + EPOCH).elapsed().unwrap_or_default();
            AtomicU64::new(passed.as_millis() as u64 + 1)
        }))
    }

    pub fn next(&self) -> u64 {
        self.0.fetch_add(1, Relaxed)
    }
}
