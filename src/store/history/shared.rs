//! What a history's routers, writer and readers share.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::missed::Missed;
use super::queue::Queue;
use super::segment::Segment;
use super::snapshot::Snapshot;
use crate::clock::Micros;

/// The history of one cache.
pub struct History {
    pub queue: Queue,
    pub missed: Missed,
    /// Where the last run ended, if there was one.
    pub last_run_end: Option<Micros>,
    /// Oldest first.
    pub(super) segments: ArcSwap<Vec<Arc<Segment>>>,
    pub(super) keep: Micros,
}

impl History {
    /// This waits for no disk.
    pub fn snapshot(&self, now: Micros) -> Snapshot {
        // In this order, whatever has left the queue is in the segments.
        let tail = self.queue.tail(now);
        Snapshot {
            tail,
            segments: self.segments.load_full(),
            missed: self.missed.spans(),
            keep: self.keep,
        }
    }

    pub fn disk_bytes(&self) -> u64 {
        self.segments.load().iter().map(|segment| segment.bytes).sum()
    }
}
