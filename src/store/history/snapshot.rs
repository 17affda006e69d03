//! A history at one moment: its segments, and the entries that are still in memory.

use std::sync::Arc;

use super::queue::Tail;
use super::segment::{Rules, Segment};
use crate::clock::Micros;

/// Changes are missing from `from` on, up to `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Hole {
    pub from: Micros,
    pub to: Micros,
}

pub struct Snapshot {
    /// Oldest first.
    pub(super) segments: Arc<Vec<Arc<Segment>>>,
    pub(super) tail: Tail,
    pub(super) missed: Arc<Vec<Hole>>,
    /// How long history is kept.
    pub(super) keep: Micros,
}

impl Snapshot {
    /// The latest time that can be asked about. No entry that comes later has it.
    pub fn now(&self) -> Micros {
        self.tail.now - 1
    }

    /// The earliest time that can be asked about.
    pub fn kept_from(&self) -> Option<Micros> {
        let oldest = self.segments.first()?;
        Some(oldest.whole.unwrap_or(oldest.start).max(self.now().saturating_sub(self.keep)))
    }

    /// The spans in which the node may have missed messages of its bus, as far as they reach past `time`.
    pub fn missed_after(&self, time: Micros) -> impl Iterator<Item = Hole> {
        let later = &self.missed[self.missed.partition_point(|span| span.to <= time)..];
        later.iter().map(|span| Hole { from: span.from, to: span.to.min(self.tail.now) })
    }

    /// Whether changes are being left out just now.
    pub fn is_stopped(&self) -> bool {
        self.tail.stopped_at.is_some()
    }

    /// The segment from which the images at `time` are found.
    pub(super) fn base(&self, time: Micros) -> Option<&Arc<Segment>> {
        self.segments.iter().rfind(|segment| segment.whole.is_some_and(|whole| whole <= time))
    }

    /// The rules under which the images at `time` were made.
    pub fn rules_at(&self, time: Micros) -> Rules {
        self.base(time).map(|segment| segment.head.rules).unwrap_or_default()
    }

    /// The first time from `time` on at which all images are known afresh.
    pub fn next_whole(&self, time: Micros) -> Option<Micros> {
        self.segments.iter().filter_map(|segment| segment.whole).find(|&whole| whole >= time)
    }

    /// The hole between segments, or after the last, that `time` lies in.
    pub fn hole_at(&self, time: Micros) -> Option<Hole> {
        let to = self.next_whole(time + 1).unwrap_or(self.tail.now);
        let Some(base) = self.base(time) else {
            return Some(Hole { from: self.kept_from().unwrap_or(time), to });
        };
        let mut end = base.end;
        for segment in self.segments.iter() {
            if segment.first == end.number {
                end = segment.end;
            }
        }
        let reaches_tail = end.number >= self.tail.first;
        let from = if reaches_tail { self.tail.stopped_at? } else { end.time };
        (from <= time).then_some(Hole { from, to })
    }

    /// A time before `time` since which `subject` is in about `blocks` blocks, or fewer.
    pub fn earlier(&self, subject: &[u8], time: Micros, blocks: usize) -> Micros {
        let before = time.saturating_sub(1);
        let Some(segment) = self.base(before) else { return 0 };
        let mut numbers = Vec::new();
        // The cursor that then reads this stretch reports any damage.
        _ = segment.listings(Some(subject), |listing| numbers.extend(listing.blocks()));
        let table =
            if numbers.len() > blocks { segment.table().unwrap_or_default() } else { Vec::new() };
        let starts = numbers.iter().rev().filter_map(|&number| table.get(number));
        let start =
            starts.map(|place| place.extent.first_time).filter(|&start| start <= time).nth(blocks);
        start.unwrap_or(0).saturating_sub(1).max(segment.whole.unwrap_or(0))
    }

    /// About the bytes of the entries from `number` on, if they are all in memory.
    pub(super) fn bytes_in_memory(&self, number: u64) -> Option<usize> {
        let later = self.tail.chunks.iter().filter(|chunk| chunk.end > number);
        (number >= self.tail.first).then(|| later.map(|chunk| chunk.bytes.len()).sum())
    }
}
