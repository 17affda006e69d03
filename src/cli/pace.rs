//! Sending at a steady rate.

use std::num::NonZeroU64;
use std::time::Duration;

use tokio::time::Instant;

pub struct Pace {
    began: Instant,
    /// Messages a second; `None` is flat out.
    rate: Option<NonZeroU64>,
}

impl Pace {
    pub fn start(rate: Option<NonZeroU64>) -> Self {
        Self { began: Instant::now(), rate }
    }

    /// Waits for the turn of message `number`, counted from 0, and returns when that was.
    /// A late message goes at once, so the rate holds on average.
    pub async fn turn(&self, number: u64) -> Instant {
        let now = Instant::now();
        let Some(rate) = self.rate else { return now };
        let due = self.began + Duration::from_secs_f64(number as f64 / rate.get() as f64);
        if due > now {
            tokio::time::sleep_until(due).await;
        }
        due
    }
}
