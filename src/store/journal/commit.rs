//! Group commit: numbers a batch, writes as much of it as fits, and hands it to live subscribers.

use std::time::Instant;

use foldhash::HashMap;

use super::feed::{Place, Stored};
use super::record::{self, HEADER_SIZE, Record, SEAL_SIZE};
use super::state::{Batch, State};
use super::worker::Worker;
use super::{AppendError, Position};
use crate::store::disk::Use;

/// Where each record starts and ends.
fn spans(appends: &[(Position, usize)]) -> impl Iterator<Item = (usize, usize)> {
    let starts = std::iter::once(0).chain(appends.iter().map(|append| append.1));
    starts.zip(appends.iter().map(|append| append.1)).filter(|(start, end)| start < end)
}

impl<T> Worker<T> {
    /// Stores a batch and answers each of its appends.
    pub(super) fn commit(&mut self, mut batch: Batch, tokens: Vec<T>, now: Instant) {
        let (stored_bytes, refusal) = match self.unsaved.clone() {
            Some(error) => (None, error),
            None => match self.store(&mut batch, now) {
                Ok(bytes) => (Some(bytes), AppendError::DiskFull),
                Err(error) => (Some(0), error),
            },
        };
        let mut start = 0;
        let results = tokens.into_iter().zip(&batch.appends).map(|(token, &(_, end))| {
            let has_no_record = std::mem::replace(&mut start, end) == end;
            let is_stored = stored_bytes.is_some_and(|bytes| has_no_record || end <= bytes);
            (token, if is_stored { Ok(()) } else { Err(refusal.clone()) })
        });
        let results: Vec<_> = results.collect();

        let mut state = self.shared.state.lock();
        state.stats.pending_bytes -= batch.cost;
        state.stats.refused += results.iter().filter(|result| result.1.is_err()).count() as u64;
        for &id in &batch.durables {
            state.durables.entry(id).and_modify(|durable| durable.first_writing = None);
            state.request_read(id);
        }
        drop(state);
        self.to_wake.append(&mut batch.durables);
        (self.on_synced)(results);
    }

    /// Syncs as many whole records as there is room for, and says how many bytes they are.
    fn store(&mut self, batch: &mut Batch, now: Instant) -> Result<usize, AppendError> {
        if batch.records.is_empty() {
            return Ok(0);
        }
        let budget = self.log.budget.clone();
        let fits =
            |bytes| budget.has_room(Use::Durable, (bytes + HEADER_SIZE + 2 * SEAL_SIZE) as u64);
        let mut appends = &batch.appends[..];
        if !fits(batch.records.len()) {
            self.make_room(|| fits(batch.records.len()), now);
            appends = &appends[..appends.partition_point(|append| fits(append.1))];
        }
        let size = appends.last().map_or(0, |append| append.1);
        let records = &mut batch.records[..size];
        let Some(&(last, _)) = appends.iter().find(|append| size > 0 && append.1 == size) else {
            return Ok(0);
        };

        // Numbers are given only now, so that a refused message leaves no gap that looks like loss.
        let state = self.shared.state.lock();
        let stored = |id| Some((id, state.durables.get(&id)?.entry.stored));
        let mut numbers: HashMap<_, _> =
            batch.durables.iter().copied().filter_map(stored).collect();
        drop(state);
        for (start, end) in spans(appends) {
            record::number(&mut records[start..end], |id| {
                let next = numbers.entry(id).or_default();
                std::mem::replace(next, *next + 1)
            });
            record::finish(&mut records[start..end], self.log.salt);
        }
        let place = self.log.append(records, appends[0].0, last);
        let place = self.checked("write the journal", place)?;

        let segment = self.log.segments.entry(place.segment).or_default();
        let mut state = self.shared.state.lock();
        for (start, end) in spans(appends) {
            let Some(record) = Record::parse(&records[start..end]) else { continue };
            segment.note(&record);
            state.publish(&record, Place { offset: place.offset + end as u64, ..place });
        }
        state.stats.syncs += 1;
        state.is_dirty = true;
        Ok(size)
    }
}

impl State {
    /// Makes a synced message visible. A subscriber that keeps up gets it without a read.
    fn publish(&mut self, record: &Record, end: Place) {
        let limit = self.read_ahead_limit();
        let mut shared_copy = None;
        for (id, number) in record.addresses() {
            // It was deleted meanwhile, so its messages are free as soon as that is saved.
            let Some(durable) = self.durables.get_mut(&id) else {
                self.has_released = true;
                continue;
            };
            if durable.entry.acks.next_missing(0) == number {
                durable.oldest_ms = Some(record.time_ms);
            }
            durable.entry.stored = number + 1;
            if let Some(feed) = &mut durable.feed
                && feed.cursor == number
                && feed.ahead_bytes < limit
            {
                let message = shared_copy.get_or_insert_with(|| Stored::new(number, record));
                feed.offer(Stored { number, ..message.clone() }, &durable.entry.acks);
                feed.place = end;
            }
        }
        self.last_synced = record.position;
        self.stats.stored += 1;
    }
}
