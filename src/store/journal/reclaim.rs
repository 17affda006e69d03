//! Gives space back: removes acknowledged segments, and rewrites those that a few messages pin.
//!
//! It goes by the catalog as saved. Going by newer acknowledgements would, after a crash, make
//! the removed messages look lost.

use std::io;

use super::catalog::Catalog;
use super::log::{Log, Place, Segment, file_name};
use super::record::{self, HEADER_SIZE, Head, ID_RECORD_SIZE, Record, SEAL_SIZE};
use super::types::Position;
use crate::clock::Millis;

pub const REWRITE_NAME: &str = "rewrite.tmp";

/// How long a segment stays sparse before it is rewritten. One that a subscriber is working
/// through has usually gone by then.
pub const PATIENCE: Millis = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Routine,
    /// A publisher is about to be refused.
    OutOfSpace,
}

impl Urgency {
    /// In sixteenths of a segment: how little must seem needed for it to be looked at, and how
    /// little must prove needed for it to be rewritten.
    fn thresholds(self) -> (u64, u64) {
        match self {
            Self::Routine => (8, 12),
            Self::OutOfSpace => (14, 15),
        }
    }
}

#[derive(PartialEq)]
pub enum Reclaimed {
    /// With the time when more may go: a sparse segment has waited enough, or its ids expire.
    Done(Option<Millis>),
    /// One segment was dealt with, so places in the log may have moved, and there may be more.
    Again,
}

/// What decides whether a record is still needed.
#[derive(Clone, Copy)]
pub struct Needs<'a> {
    pub saved: &'a Catalog,
    pub id_window_ms: Millis,
    pub now: Millis,
}

impl Needs<'_> {
    /// When an id that was accepted at `time_ms` expires, if it has not yet.
    fn id_end(&self, time_ms: Millis) -> Option<Millis> {
        Some(time_ms.saturating_add(self.id_window_ms)).filter(|&end| end > self.now)
    }

    /// About the size that `segment` would have if it were rewritten, or `None` if nothing is needed.
    fn bytes_of(&self, segment: &Segment) -> Option<u64> {
        let shares = segment.shares.iter().filter_map(|(id, share)| {
            let missing = self.saved.durables.get(id)?.acks.missing_in(share.numbers.clone());
            Some((share.bytes * missing.min(share.count)).div_ceil(share.count))
        });
        let ids = self.id_end(segment.last_id_ms).map_or(0, |_| segment.ids);
        Some(shares.sum::<u64>() + ids * ID_RECORD_SIZE as u64)
            .filter(|&bytes| bytes > 0)
            .map(|bytes| bytes + (HEADER_SIZE + SEAL_SIZE) as u64)
    }

    /// Whether the catalog has all that the segment's transactions acknowledged.
    fn is_settled(&self, segment: &Segment) -> bool {
        segment.last_settling <= self.saved.settled
    }
}

/// A segment being put together from what is still needed of others.
struct Rewrite {
    bytes: Vec<u8>,
    segment: Segment,
    last: Position,
}

impl Log {
    pub fn reclaim(&mut self, needs: Needs<'_>, urgency: Urgency) -> io::Result<Reclaimed> {
        let is_routine = urgency == Urgency::Routine;
        let tail = self.segments.keys().next_back().copied().filter(|&key| self.is_tail(key));
        let mut finished = Vec::new();
        let mut sparse = None;
        let mut later = Vec::new();
        for (&key, segment) in self.segments.iter_mut().filter(|(_, it)| needs.is_settled(it)) {
            later.extend(needs.id_end(segment.last_id_ms).filter(|_| segment.ids > 0));
            let needed = needs.bytes_of(segment);
            let is_sparse = needed.is_none_or(|bytes| {
                segment.damaged_at.is_empty() && bytes * 16 <= segment.size * urgency.thresholds().0
            });
            // A trickle of messages is not worth a new file each.
            let is_small_tail = tail == Some(key) && segment.size < self.segment_size / 128;
            if !is_sparse || (is_routine && is_small_tail) {
                continue;
            }
            let must_wait = is_routine && (needed.is_some() || tail == Some(key));
            let due = *segment.sparse_since.get_or_insert(needs.now) + PATIENCE;
            if must_wait && needs.now < due {
                later.push(due);
            } else if needed.is_none() {
                finished.push(key);
            } else {
                sparse.get_or_insert(key);
            }
        }
        if tail.is_some_and(|key| finished.contains(&key) || sparse == Some(key)) {
            self.close_tail()?;
        }
        self.remove(&finished)?;
        let Some(key) = sparse else { return Ok(Reclaimed::Done(later.into_iter().min())) };
        self.compact(key, needs, urgency)?;
        Ok(Reclaimed::Again)
    }

    fn remove(&mut self, keys: &[Position]) -> io::Result<()> {
        if !keys.is_empty() {
            // A segment that was merged into another may go only once that one's rename holds.
            self.folder.sync()?;
        }
        for &key in keys {
            let (Some(segment), name) = (self.segments.get(&key), file_name(key)) else { continue };
            if !segment.damaged_at.is_empty() {
                tracing::warn!(file = ?self.folder.path(&name), "a damaged journal file is kept, but no longer needed");
            } else if let Err(error) = self.folder.remove(&name)
                && error.kind() != io::ErrorKind::NotFound
            {
                return Err(error);
            }
            self.resize(key, 0);
            self.segments.remove(&key);
        }
        Ok(())
    }

    /// Rewrites a segment, into the one before it if that is small, so that a forgotten durable
    /// does not leave a file behind for every segment that passes.
    fn compact(&mut self, key: Position, needs: Needs<'_>, urgency: Urgency) -> io::Result<()> {
        let size = self.segments[&key].size;
        let before = self.segments.range(..key).next_back();
        let before = before.filter(|(_, before)| {
            let is_small = before.size <= self.segment_size / 8;
            is_small && before.damaged_at.is_empty() && needs.is_settled(before)
        });
        let target = before.map_or(key, |(&before, _)| before);

        let Some(alone) = self.gather(&[key], needs)? else { return Ok(()) };
        if alone.bytes.len() as u64 * 16 > size * urgency.thresholds().1 {
            // Others had acknowledged messages that are still needed. Now the estimate knows.
            *self.resize(key, size) = Segment { size, ..alone.segment };
            return Ok(());
        }
        let rewrite = if target == key { Some(alone) } else { self.gather(&[target, key], needs)? };
        let Some(Rewrite { bytes, segment, .. }) = rewrite else { return Ok(()) };
        if let Err(error) = self.replace_file(target, &bytes) {
            self.folder.remove(REWRITE_NAME).ok();
            return Err(error);
        }
        *self.resize(key, size) = Segment { size, ..Segment::default() };
        let size = bytes.len() as u64;
        *self.resize(target, size) = Segment { size, ..segment };
        self.folder.sync()
    }

    /// What is still needed of some segments, or `None` if one proves damaged and must be kept.
    fn gather(&mut self, keys: &[Position], needs: Needs<'_>) -> io::Result<Option<Rewrite>> {
        let mut rewrite = Rewrite { bytes: Vec::new(), segment: Segment::default(), last: 0 };
        record::put_header(&mut rewrite.bytes, record::MAGIC);
        let salt = self.salt;
        for &segment in keys {
            self.scan(Place { segment, offset: 0 }, |record, _| {
                rewrite.keep(record, needs, salt);
                true
            })?;
            if !self.segments[&segment].damaged_at.is_empty() {
                return Ok(None);
            }
        }
        record::put_seal(&mut rewrite.bytes, rewrite.last, salt);
        Ok(Some(rewrite))
    }

    fn replace_file(&self, key: Position, bytes: &[u8]) -> io::Result<()> {
        let file = self.folder.create(REWRITE_NAME)?;
        file.truncate(0)?;
        file.write(bytes, 0)?;
        file.sync()?;
        self.folder.rename(REWRITE_NAME, &file_name(key))
    }
}

impl Rewrite {
    fn keep(&mut self, record: &Record, needs: Needs<'_>, salt: u32) {
        self.last = record.head.position;
        let waiting = record.addresses().filter(|(id, number)| {
            needs.saved.durables.get(id).is_some_and(|durable| !durable.acks.contains(*number))
        });
        let waiting: Vec<_> = waiting.collect();
        let id = record.head.id.filter(|_| needs.id_end(record.head.time_ms).is_some());
        // Its transaction is known to be whole.
        let head = Head { id, continues: false, ..record.head };
        let start = self.bytes.len();
        if !waiting.is_empty() {
            record::put(&mut self.bytes, &head, &waiting, record.body);
        } else if id.is_some() {
            record::put(&mut self.bytes, &Head { expires_ms: None, ..head }, &[], &[]);
        } else {
            return;
        }
        record::finish(&mut self.bytes[start..], salt);
        if let Some(kept) = Record::parse(&self.bytes[start..]) {
            self.segment.note(&kept);
        }
    }
}
