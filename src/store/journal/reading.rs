//! The journal thread's reads: filling lanes, finding expired messages, and moving dead letters.

use std::io;
use std::ops::Range;

use super::durable::Return;
use super::intake::{Append, Unit};
use super::lane::{Ahead, Filter, LaneId, Stored};
use super::log::{Log, Place};
use super::lookup::Lookup;
use super::record::{Address, Record};
use super::state::{Shared, State};
use super::types::{DeadLetter, DeadReason, DurableId, Position, WhenFull};
use crate::clock::Millis;

/// The most messages that one read brings back to a lane.
const MAX_READ_AGAIN: usize = 4096;
/// A segment is searched for expired messages at most this often.
const SWEEP_INTERVAL: Millis = 1000;
/// Expired messages that are ended under one hold of the lock.
const EXPIRED_PER_LOCK: usize = 1024;

/// Makes the body that a dead letter is stored with.
pub type LabelDead = Box<dyn FnMut(DeadLetter<'_>) -> Vec<u8> + Send>;

pub struct Reads<'a> {
    pub shared: &'a Shared,
    pub log: &'a mut Log,
    pub lookup: &'a mut Lookup,
}

/// What a read found for a lane, in order.
enum Found {
    Wanted(Stored),
    Unwanted(Range<u64>),
}

/// Collects messages for a lane until it has no more room.
struct Finds {
    filter: Option<Filter>,
    room: usize,
    found: Vec<Found>,
    last_position: Position,
}

impl Finds {
    fn add(&mut self, number: u64, record: &Record) -> bool {
        self.last_position = record.head.position;
        if self.filter.as_ref().is_none_or(|wants| wants(record.body)) {
            let message = Stored::new(number, record);
            self.room = self.room.saturating_sub(message.cost());
            self.found.push(Found::Wanted(message));
            return self.room > 0;
        }
        match self.found.last_mut() {
            Some(Found::Unwanted(run)) if run.end == number => run.end += 1,
            _ => self.found.push(Found::Unwanted(number..number.saturating_add(1))),
        }
        true
    }
}

impl Reads<'_> {
    /// Reads a lane's next messages: those that came back, or else those from its cursor on.
    pub fn fill(&mut self, id: DurableId, lane_id: LaneId) -> io::Result<()> {
        let state = self.shared.state.lock();
        let lane = state.durables.get(&id).and_then(|durable| durable.feed.lanes.get(&lane_id));
        let Some(lane) = lane else { return Ok(()) };
        let limit = state.agenda.read_ahead_limit();
        let again: Vec<_> = lane.again.iter().copied().take(MAX_READ_AGAIN).collect();
        let room = limit.saturating_sub(lane.ahead_bytes).max(limit / 2);
        let filter = lane.filter.clone();
        let mut finds = Finds { filter, room, found: Vec::new(), last_position: 0 };
        let (cursor, place) = (lane.cursor, lane.place);
        drop(state);

        let add = |number, record: &Record| finds.add(number, record);
        let (reading, fetched) = match again.is_empty() {
            true => (Some(self.lookup.read(self.log, id, cursor, place, add)?), 0),
            false => (None, self.lookup.fetch(self.log, id, &again, add)?),
        };

        let state = &mut *self.shared.state.lock();
        let Some(durable) = state.durables.get_mut(&id) else { return Ok(()) };
        let Some(lane) = durable.feed.lanes.get_mut(&lane_id) else { return Ok(()) };
        let entry = &durable.progress.entry;
        if let Some(reading) = reading {
            for found in finds.found {
                match found {
                    Found::Wanted(message) => lane.offer(message, &entry.acks),
                    Found::Unwanted(numbers) => lane.skip(numbers, &entry.acks),
                }
            }
            lane.give_up_below(reading.complete_below.min(entry.stored), &entry.acks);
            lane.place = reading.resume;
            lane.passed = lane.passed.max(finds.last_position);
        } else {
            let mut found = finds.found.into_iter().peekable();
            for &number in &again[..fetched] {
                lane.again.remove(&number);
                let is_passed =
                    |it: &Found| matches!(it, Found::Unwanted(run) if run.end <= number);
                found.next_if(is_passed);
                match found.next_if(|it| matches!(it, Found::Wanted(it) if it.number == number)) {
                    Some(Found::Wanted(message)) => lane.restore(Ahead::Message(message)),
                    _ if matches!(found.peek(), Some(Found::Unwanted(run)) if run.contains(&number)) =>
                        {}
                    _ => lane.restore(Ahead::Missing(number..number + 1)),
                }
            }
            lane.shed(2 * limit);
        }
        lane.is_hungry = false;
        durable.request_read(lane_id, &mut state.agenda);
        state.agenda.to_deal.push(id);
        Ok(())
    }

    /// Ends the expired messages of one segment, also those that nobody is reading.
    pub fn sweep(&mut self, key: Position, now: Millis) -> io::Result<()> {
        let mut expired = Vec::new();
        let mut next: Option<Millis> = None;
        self.log.scan(Place { segment: key, offset: 0 }, |record, _| {
            if record.head.has_expired(now) {
                expired.extend(record.addresses().map(|address| (address, record.head.time_ms)));
            } else {
                next = next.into_iter().chain(record.head.expires_ms).min();
            }
            true
        })?;
        for chunk in expired.chunks(EXPIRED_PER_LOCK) {
            let state = &mut *self.shared.state.lock();
            for &((id, number), time_ms) in chunk {
                let Some(durable) = state.durables.get_mut(&id) else { continue };
                if durable.progress.out.contains_key(&number) {
                    // It was delivered in time, but may come back.
                    next = Some(now);
                } else if durable.progress.finish(number, Some(time_ms), &mut state.agenda) {
                    state.agenda.stats.expired += 1;
                }
            }
        }
        if let Some(segment) = self.log.segments.get_mut(&key) {
            segment.expires_ms = next.map(|next| next.max(now + SWEEP_INTERVAL));
        }
        Ok(())
    }

    /// Queues the unit that stores a message as a dead letter and ends it where it was.
    pub fn bury(
        &mut self,
        (id, number): Address,
        reason: DeadReason,
        label: &mut LabelDead,
        now: Millis,
    ) -> io::Result<()> {
        let name =
            |state: &State| Some(state.durables.get(&id)?.progress.entry.definition.name.clone());
        let Some(from) = name(&self.shared.state.lock()) else { return Ok(()) };
        let mut body = None;
        self.lookup.fetch(self.log, id, &[number], |_, record| {
            if !record.head.has_expired(now) {
                body = Some(label(DeadLetter { body: record.body, from: &from, reason }));
            }
            false
        })?;

        let state = &mut *self.shared.state.lock();
        if let Some(body) = &body {
            let appends = [Append { durables: &[state.dead_queue()], body, ..Append::default() }];
            let unit = Unit {
                appends: &appends,
                settles: &[(id, number)],
                burial: Some(reason),
                when_full: WhenFull::Exceed,
                is_awaited: false,
            };
            if state.intake.accept(unit, &mut state.durables, false, now, drop).is_ok() {
                return Ok(());
            }
        }
        // The next reader finds it expired or lost, and says so.
        if let Some(durable) = state.durables.get_mut(&id) {
            durable.take_back(number, Return::Seen, &mut state.agenda);
        }
        Ok(())
    }
}
