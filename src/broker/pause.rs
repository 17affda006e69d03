//! How long a publisher stands back for the backlogs that it has added to.

use std::time::Duration;

use super::backlog::{Hold, Verdict};
use super::connection::Connection;
use super::monitor::Counter;
use super::outbox::SlowBacklog;
use crate::clock::{self, Millis, millis};
use crate::settings::Flow;

/// The longest that a publisher stands back for a writer that should have run by now.
const WRITER_PATIENCE: Millis = 20;
/// A wait is looked at this often, so that it ends soon after its cause.
const LONGEST_NAP: Duration = Duration::from_millis(50);
/// Times that a publisher only lets other tasks run, before it sleeps for a writer.
const YIELDS: u32 = 4;

/// One wait. With several slow backlogs, the longest counts.
pub struct Pause {
    slow: Vec<SlowBacklog>,
    looks: u32,
    has_backed_off: bool,
}

impl Pause {
    pub fn new(slow: Vec<SlowBacklog>) -> Self {
        Self { slow, looks: 0, has_backed_off: false }
    }

    /// How long to sleep before looking again, having `waited` so far, or `None` if the wait is over.
    pub fn next_nap(
        &mut self,
        publisher: &Connection,
        flow: &Flow,
        waited: Duration,
        now: Millis,
    ) -> Option<Duration> {
        let recheck =
            (flow.message_publish_timeout / flow.publish_wait_time_chunks).min(LONGEST_NAP);
        let is_patient = millis(waited) < WRITER_PATIENCE;
        let mut nap = recheck;
        let mut backing_off_for = Vec::new();
        self.looks += 1;
        self.slow.retain(|slow| {
            let wanted = match slow.hold(publisher.as_publisher(), now, is_patient) {
                Some(Hold::Writer) if self.looks <= YIELDS => Duration::ZERO,
                Some(Hold::Writer | Hold::Disk) => Duration::from_millis(1),
                Some(Hold::Backoff(verdict)) => {
                    backing_off_for.push(slow.session.id);
                    match verdict {
                        Verdict::Wait(wait) if wait <= waited => return false,
                        Verdict::Wait(wait) => wait - waited,
                        Verdict::Blocked | Verdict::Go => recheck,
                    }
                }
                None => return false,
            };
            nap = nap.min(wanted);
            true
        });
        self.has_backed_off |= !backing_off_for.is_empty();
        let is_over = self.slow.is_empty();
        *publisher.waiting_for.lock() = if is_over { Vec::new() } else { backing_off_for };
        if is_over && self.has_backed_off {
            publisher.shared.monitor.add(Counter::PublisherWaits, 1);
            publisher.shared.monitor.add(Counter::PublisherWaitMillis, millis(waited));
        }
        (!is_over).then_some(nap)
    }

    /// Waits it out. Returns whether any of it was back-off.
    pub async fn run(mut self, publisher: &Connection, flow: &Flow) -> bool {
        let began = tokio::time::Instant::now();
        while let Some(nap) = self.next_nap(publisher, flow, began.elapsed(), clock::now()) {
            match nap {
                Duration::ZERO => tokio::task::yield_now().await,
                nap => tokio::time::sleep(nap).await,
            }
        }
        self.has_backed_off
    }
}
