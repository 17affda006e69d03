//! One way through a durable's messages, with those that have been read ahead.
//!
//! The members without a filter share a lane. Each other member, and each browser, has its own, so
//! what it does not want stays on disk.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::log::Place;
use super::numbers::Numbers;
use super::record::Record;
use super::types::Position;
use crate::clock::Millis;

/// Never used twice in one journal.
pub type LaneId = u64;

/// Whether a member wants the message with this body. It runs on the journal's thread.
pub type Filter = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

#[derive(Clone)]
pub struct Stored {
    pub number: u64,
    pub position: Position,
    pub time_ms: Millis,
    pub expires_ms: Option<Millis>,
    pub body: Bytes,
}

impl Stored {
    /// The body is copied, since a slice would keep a whole read buffer alive.
    pub fn new(number: u64, record: &Record) -> Self {
        Self {
            number,
            position: record.head.position,
            time_ms: record.head.time_ms,
            expires_ms: record.head.expires_ms,
            body: Bytes::copy_from_slice(record.body),
        }
    }

    pub fn cost(&self) -> usize {
        self.body.len() + size_of::<Self>()
    }
}

pub enum Ahead {
    Message(Stored),
    /// The log has none of these. Those that are not acknowledged are lost.
    Missing(Range<u64>),
}

impl Ahead {
    fn number(&self) -> u64 {
        match self {
            Self::Message(message) => message.number,
            Self::Missing(numbers) => numbers.start,
        }
    }

    fn cost(&self) -> usize {
        match self {
            Self::Message(message) => message.cost(),
            Self::Missing(_) => size_of::<Self>(),
        }
    }
}

pub struct Lane {
    pub filter: Option<Filter>,
    /// Its member only looks at the messages.
    pub browses: bool,
    /// In the order of their numbers.
    ahead: VecDeque<Ahead>,
    pub ahead_bytes: usize,
    /// Everything below this number has been passed.
    pub cursor: u64,
    /// Nothing from `cursor` on lies before this.
    pub place: Place,
    /// Nothing from `cursor` on has this position or a lower one.
    pub passed: Position,
    /// Messages below `cursor` that have come back, and must be read again.
    pub again: BTreeSet<u64>,
    /// Whether the journal's thread has been asked to read for it.
    pub is_hungry: bool,
}

impl Lane {
    pub fn new(filter: Option<Filter>, browses: bool, acks: &Numbers) -> Self {
        Self {
            filter,
            browses,
            ahead: VecDeque::new(),
            ahead_bytes: 0,
            cursor: acks.next_missing(0),
            place: Place::default(),
            passed: 0,
            again: BTreeSet::new(),
            is_hungry: false,
        }
    }

    /// What is next, unless something older has yet to be read again.
    pub fn front(&self) -> Option<&Ahead> {
        let front = self.ahead.front()?;
        self.again.first().is_none_or(|&again| again > front.number()).then_some(front)
    }

    /// How many messages can be taken without a read, at most.
    pub fn ready(&self) -> usize {
        match self.again.first() {
            Some(&again) => self.ahead.partition_point(|ahead| ahead.number() < again),
            None => self.ahead.len(),
        }
    }

    pub fn pop(&mut self) -> Option<Ahead> {
        let front = self.ahead.pop_front()?;
        self.ahead_bytes -= front.cost();
        Some(front)
    }

    pub fn needs_reading(&self, stored: u64, limit: usize) -> bool {
        let is_low = self.ahead_bytes < limit / 2;
        match self.again.is_empty() {
            true => is_low && self.cursor < stored,
            false => is_low || self.front().is_none(),
        }
    }

    /// Queues the next message that the log has for this durable, unless it is acknowledged.
    pub fn offer(&mut self, message: Stored, acks: &Numbers) {
        self.give_up_below(message.number, acks);
        self.passed = self.passed.max(message.position);
        if message.number == self.cursor {
            self.cursor = acks.next_missing(self.cursor.saturating_add(1));
            self.push(Ahead::Message(message));
        }
    }

    /// Passes messages that the filter turned down.
    pub fn skip(&mut self, numbers: Range<u64>, acks: &Numbers) {
        self.give_up_below(numbers.start, acks);
        self.cursor = acks.next_missing(self.cursor.max(numbers.end));
    }

    /// Counts as lost whatever is still wanted below `number`.
    pub fn give_up_below(&mut self, number: u64, acks: &Numbers) {
        if number <= self.cursor {
            return;
        }
        match self.ahead.back_mut() {
            Some(Ahead::Missing(before)) if acks.next_missing(before.end) == self.cursor => {
                before.end = number;
            }
            _ => self.push(Ahead::Missing(self.cursor..number)),
        }
        self.cursor = acks.next_missing(number);
    }

    fn push(&mut self, ahead: Ahead) {
        self.ahead_bytes += ahead.cost();
        self.ahead.push_back(ahead);
    }

    /// Notes that a message which was handed out can be taken again.
    pub fn take_back(&mut self, number: u64) {
        let is_ahead = self.ahead.binary_search_by_key(&number, Ahead::number).is_ok();
        if !self.browses && number < self.cursor && !is_ahead {
            self.again.insert(number);
        }
    }

    /// Puts what was read for a number in `again` in its place.
    pub fn restore(&mut self, ahead: Ahead) {
        if let Err(index) = self.ahead.binary_search_by_key(&ahead.number(), Ahead::number) {
            self.ahead_bytes += ahead.cost();
            self.ahead.insert(index, ahead);
        }
    }

    /// Turns the newest messages back into numbers, so that those read again do not pile up on them.
    pub fn shed(&mut self, limit: usize) {
        while self.ahead_bytes > limit
            && self.ahead.len() > 1
            && let Some(last) = self.ahead.pop_back_if(|last| matches!(last, Ahead::Message(_)))
        {
            self.ahead_bytes -= last.cost();
            self.again.insert(last.number());
        }
    }
}
