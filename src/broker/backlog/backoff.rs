//! How long a publisher waits for a session, as a function of its disk queue's fill and of time.

use std::time::Duration;

use crate::clock::{Millis, millis};
use crate::settings::Flow;

const STEP: f64 = 0.05;
const BLOCK_AT: f64 = 0.95;
const RELEASE_AT: f64 = 0.85;
/// Keeps a fill of exactly 65% on its step, though 0.65 - 0.6 is not exactly 0.05.
const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Go,
    Wait(Duration),
    /// Ask again later.
    Blocked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backoff {
    #[default]
    Stepping,
    BlockedSince(Millis),
    /// A block ran out, so the session slows nobody until it has drained.
    RunOut,
}

impl Backoff {
    /// Must be told whenever the queue shrinks, so that no state outlasts the backlog.
    pub fn observe(&mut self, fill: f64) {
        if fill <= RELEASE_AT + ROUNDING {
            *self = Self::Stepping;
        }
    }

    pub fn verdict(&mut self, fill: f64, now: Millis, flow: &Flow) -> Verdict {
        self.observe(fill);
        let over = fill + ROUNDING - flow.publish_backoff_threshold;
        if *self == Self::Stepping {
            if !flow.enable_publisher_slowdown || fill <= 0.0 || over < 0.0 {
                return Verdict::Go;
            } else if fill + ROUNDING < BLOCK_AT {
                let wait = flow.publish_wait.saturating_mul(1 << (over / STEP) as u32);
                return Verdict::Wait(
                    wait.min(flow.max_publisher_block_time.max(flow.publish_wait)),
                );
            }
            *self = Self::BlockedSince(now);
        }
        if let Self::BlockedSince(since) = *self
            && now < since + millis(flow.max_publisher_block_time)
        {
            return Verdict::Blocked;
        }
        *self = Self::RunOut;
        Verdict::Go
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(ms: u64) -> Verdict {
        Verdict::Wait(Duration::from_millis(ms))
    }

    #[test]
    fn the_wait_doubles_with_each_five_percent() {
        let verdict = |fill| Backoff::default().verdict(fill, 0, &Flow::default());
        let table = [
            (60, 50),
            (64, 50),
            (65, 100),
            (70, 200),
            (75, 400),
            (80, 800),
            (85, 1600),
            (90, 3200),
        ];
        for (percent, ms) in table {
            assert_eq!(verdict(f64::from(percent) / 100.0), wait(ms), "{percent}%");
        }
        assert_eq!((verdict(0.599), verdict(0.95)), (Verdict::Go, Verdict::Blocked));
    }

    #[test]
    fn a_block_lasts_until_85_percent() {
        let (mut backoff, flow) = (Backoff::default(), Flow::default());
        assert_eq!(backoff.verdict(0.95, 0, &flow), Verdict::Blocked);
        assert_eq!(backoff.verdict(0.86, 119_999, &flow), Verdict::Blocked);
        assert_eq!(backoff.verdict(0.85, 119_999, &flow), wait(1600));
    }

    #[test]
    fn after_a_block_runs_out_nobody_waits_until_the_queue_drains() {
        let (mut backoff, flow) = (Backoff::default(), Flow::default());
        backoff.verdict(0.96, 0, &flow);
        assert_eq!(backoff.verdict(0.96, 120_000, &flow), Verdict::Go);
        assert_eq!(backoff.verdict(0.9, 500_000, &flow), Verdict::Go);
        backoff.observe(0.0);
        assert_eq!(backoff.verdict(0.99, 500_000, &flow), Verdict::Blocked);
    }

    #[test]
    fn the_settings_move_the_table() {
        let verdict = |fill, flow: &Flow| Backoff::default().verdict(fill, 0, flow);
        let early = Flow { publish_backoff_threshold: 0.0, ..Flow::default() };
        assert_eq!((verdict(0.0, &early), verdict(0.01, &early)), (Verdict::Go, wait(50)));
        assert_eq!(verdict(0.94, &early), wait(120_000));
        let off = Flow { enable_publisher_slowdown: false, ..Flow::default() };
        assert_eq!(verdict(1.0, &off), Verdict::Go);
    }
}
