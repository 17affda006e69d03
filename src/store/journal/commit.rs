//! Group commit: numbers a batch, writes it, and hands it to the members that keep up.

use std::io;
use std::ops::Range;

use foldhash::HashMap;

use super::durable::Return;
use super::intake::Batch;
use super::lane::Stored;
use super::log::{Log, Place};
use super::record::{self, Address, Record};
use super::state::{Shared, State};
use super::types::{Accepted, AppendError, DeadReason};
use crate::clock::Millis;

/// Where each record starts and ends.
fn spans(ends: &[usize]) -> impl Iterator<Item = Range<usize>> {
    let starts = std::iter::once(0).chain(ends.iter().copied());
    starts.zip(ends).map(|(start, &end)| start..end)
}

/// Each record, with where it ends.
fn records(batch: &Batch) -> impl Iterator<Item = (Record<'_>, u64)> {
    let parse =
        |span: Range<usize>| Some((Record::parse(&batch.records[span.clone()])?, span.end as u64));
    spans(&batch.ends).filter_map(parse)
}

/// Writes and syncs a batch, and then makes it visible all at once.
pub fn store(batch: &mut Batch, shared: &Shared, log: &mut Log) -> io::Result<()> {
    // Numbers are given only now, so that a failed write leaves no gap that looks like loss.
    let state = shared.state.lock();
    let stored = |id| Some((id, state.durables.get(&id)?.progress.entry.stored));
    let mut numbers: HashMap<_, _> = batch.durables.iter().copied().filter_map(stored).collect();
    drop(state);
    for span in spans(&batch.ends) {
        let record = &mut batch.records[span];
        record::number(record, |id| {
            let next = numbers.entry(id).or_default();
            std::mem::replace(next, *next + 1)
        });
        record::finish(record, log.salt);
    }
    let Some((first, _)) = records(batch).next() else { return Ok(()) };
    let first = first.head.position;
    let start = log.append(&batch.records, first, first + batch.ends.len() as u64 - 1)?;

    let segment = log.segments.entry(start.segment).or_default();
    records(batch).for_each(|(record, _)| segment.note(&record));
    let state = &mut *shared.state.lock();
    for (record, end) in records(batch) {
        publish(state, &record, Place { offset: start.offset + end, ..start });
    }
    for &((id, number), burial) in &batch.settles {
        let agenda = &mut state.agenda;
        agenda.stats.dead_letters += u64::from(burial.is_some());
        agenda.stats.acknowledged += u64::from(burial.is_none());
        if let Some(durable) = state.durables.get_mut(&id) {
            durable.progress.entry.dead_letters += u64::from(burial.is_some());
            durable.progress.finish(number, None, agenda);
        }
    }
    // Records that hold no message are freed with no further acknowledgement.
    state.agenda.has_released |= !batch.settles.is_empty() || segment.ids > 0;
    state.agenda.stats.syncs += 1;
    state.agenda.save_soon();
    Ok(())
}

/// Makes a synced message visible. A lane that keeps up gets it without a read.
fn publish(state: &mut State, record: &Record, end: Place) {
    let agenda = &mut state.agenda;
    let limit = agenda.read_ahead_limit();
    let mut shared_copy = None;
    for (id, number) in record.addresses() {
        // It was deleted meanwhile, so its messages are free as soon as that is saved.
        let Some(durable) = state.durables.get_mut(&id) else {
            agenda.has_released = true;
            continue;
        };
        let progress = &mut durable.progress;
        if progress.floor() == number {
            progress.oldest_ms = Some(record.head.time_ms);
            progress.sizes = Default::default();
        }
        progress.sizes.add(record.body.len());
        progress.entry.stored = number + 1;
        progress.mark_changed(agenda);
        for lane in durable.feed.lanes.values_mut() {
            if lane.filter.is_none() && lane.cursor == number && lane.ahead_bytes < limit {
                let message = shared_copy.get_or_insert_with(|| Stored::new(number, record));
                lane.offer(Stored { number, ..message.clone() }, &progress.entry.acks);
                lane.place = end;
            }
        }
    }
    state.last_synced = record.head.position;
    agenda.stats.stored += u64::from(record.addresses().len() > 0);
}

/// Takes back what accepting a batch did, and returns the dead letters that must be tried again.
pub fn undo(
    state: &mut State,
    batch: &mut Batch,
    error: &AppendError,
    now: Millis,
) -> Vec<(Address, DeadReason)> {
    let intake = &mut state.intake;
    records(batch).filter_map(|(record, _)| record.head.id).for_each(|id| intake.ids.remove(id));
    // A duplicate must not be confirmed on the word of a first copy that was never stored.
    for answer in batch.answers.iter_mut().chain(&mut intake.batch.answers) {
        if answer.repeats.iter().any(|&id| !intake.ids.contains(id, now)) {
            answer.failure = Some(error.clone());
        }
    }
    for answer in batch.answers.iter_mut().filter(|answer| answer.has_records) {
        answer.failure = Some(error.clone());
    }
    let mut burials = Vec::new();
    for &((id, number), burial) in &batch.settles {
        match (burial, state.durables.get_mut(&id)) {
            (Some(reason), _) => burials.push(((id, number), reason)),
            (None, Some(durable)) => durable.take_back(number, Return::Failed, &mut state.agenda),
            (None, None) => {}
        }
    }
    burials
}

/// Ends a batch, written or not, and gives the answers that callers await.
pub fn conclude(state: &mut State, batch: Batch) -> Vec<Result<Accepted, AppendError>> {
    state.intake.release(&batch);
    for id in batch.durables {
        if let Some(durable) = state.durables.get_mut(&id) {
            durable.first_writing = None;
            durable.request_reads(&mut state.agenda);
            state.agenda.to_deal.push(id);
        }
    }
    let stats = &mut state.agenda.stats;
    let mut results = Vec::with_capacity(batch.answers.len());
    for answer in batch.answers.into_iter().filter(|answer| answer.is_awaited) {
        stats.refused += u64::from(answer.failure.is_some());
        stats.duplicates += answer.repeats.len() as u64;
        results.push(answer.failure.map_or(Ok(answer.accepted), Err));
    }
    results
}
