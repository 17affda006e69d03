//! Gives space back: removes acknowledged segments, and rewrites those that a few messages pin.
//!
//! It goes by the catalog as saved. Going by newer acknowledgements would, after a crash, make
//! the removed messages look lost.

use std::io;
use std::time::{Duration, Instant};

use super::Position;
use super::catalog::Catalog;
use super::feed::Place;
use super::log::{Log, Segment, file_name};
use super::record::{self, HEADER_SIZE, Record, SEAL_SIZE};

pub const REWRITE_NAME: &str = "rewrite.tmp";

/// How long a segment stays sparse before it is rewritten. One that a subscriber is working
/// through has usually gone by then.
pub const PATIENCE: Duration = Duration::from_millis(500);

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
pub enum Outcome {
    Done,
    /// A sparse segment is waiting out [`PATIENCE`].
    Later,
    /// One segment was dealt with, so places in the log may have moved, and there may be more.
    Again,
}

/// About the size that `segment` would have if it were rewritten, or `None` if nothing is needed.
fn needed(segment: &Segment, saved: &Catalog) -> Option<u64> {
    let shares = segment.shares.iter().filter_map(|(id, share)| {
        let missing = saved.durables.get(id)?.acks.missing_in(share.numbers.clone());
        Some((share.bytes * missing.min(share.count)).div_ceil(share.count))
    });
    Some(shares.sum::<u64>())
        .filter(|&bytes| bytes > 0)
        .map(|bytes| bytes + (HEADER_SIZE + SEAL_SIZE) as u64)
}

/// A segment being put together from what is still needed of others.
struct Rewrite {
    bytes: Vec<u8>,
    segment: Segment,
    last: Position,
}

impl Log {
    pub fn reclaim(
        &mut self,
        saved: &Catalog,
        urgency: Urgency,
        now: Instant,
    ) -> io::Result<Outcome> {
        let is_routine = urgency == Urgency::Routine;
        let tail = self.segments.keys().next_back().copied().filter(|&key| self.is_tail(key));
        let (mut finished, mut sparse, mut outcome) = (Vec::new(), None, Outcome::Done);
        for (&key, segment) in &mut self.segments {
            let needed = needed(segment, saved);
            let is_sparse = needed.is_none_or(|bytes| {
                segment.damaged_at.is_empty() && bytes * 16 <= segment.size * urgency.thresholds().0
            });
            // A trickle of messages is not worth a new file each.
            let is_small_tail = tail == Some(key) && segment.size < self.segment_size / 128;
            if !is_sparse || (is_routine && is_small_tail) {
                continue;
            }
            let must_wait = is_routine && (needed.is_some() || tail == Some(key));
            if must_wait && now < *segment.sparse_since.get_or_insert(now) + PATIENCE {
                outcome = Outcome::Later;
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
        let Some(key) = sparse else { return Ok(outcome) };
        self.compact(key, saved, urgency)?;
        Ok(Outcome::Again)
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
    fn compact(&mut self, key: Position, saved: &Catalog, urgency: Urgency) -> io::Result<()> {
        let size = self.segments[&key].size;
        let before = self.segments.range(..key).next_back();
        let before = before.filter(|(_, before)| {
            before.damaged_at.is_empty() && before.size <= self.segment_size / 8
        });
        let target = before.map_or(key, |(&before, _)| before);

        let Some(alone) = self.gather(&[key], saved)? else { return Ok(()) };
        if alone.bytes.len() as u64 * 16 > size * urgency.thresholds().1 {
            // Others had acknowledged messages that are still needed. Now the estimate knows.
            *self.resize(key, size) = Segment { size, ..alone.segment };
            return Ok(());
        }
        let rewrite = if target == key { Some(alone) } else { self.gather(&[target, key], saved)? };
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
    fn gather(&mut self, keys: &[Position], saved: &Catalog) -> io::Result<Option<Rewrite>> {
        let mut rewrite = Rewrite { bytes: Vec::new(), segment: Segment::default(), last: 0 };
        record::put_header(&mut rewrite.bytes, record::MAGIC);
        let salt = self.salt;
        for &segment in keys {
            self.scan(Place { segment, offset: 0 }, |record| {
                rewrite.keep(record, saved, salt);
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
    fn keep(&mut self, record: &Record, saved: &Catalog, salt: u32) {
        self.last = record.position;
        let waiting = record.addresses().filter(|(id, number)| {
            saved.durables.get(id).is_some_and(|durable| !durable.acks.contains(*number))
        });
        let waiting: Vec<_> = waiting.collect();
        if waiting.is_empty() {
            return;
        }
        let start = self.bytes.len();
        record::put(&mut self.bytes, record.position, record.time_ms, &waiting, record.body);
        record::finish(&mut self.bytes[start..], salt);
        Record::parse(&self.bytes[start..]).inspect(|kept| self.segment.note(kept));
    }
}
