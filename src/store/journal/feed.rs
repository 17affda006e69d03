//! One attached subscriber's way through a durable: what is read ahead, and what is in flight.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Position;
use super::acks::Acks;
use super::record::Record;

pub type Wake = Arc<dyn Fn() + Send + Sync>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub segment: Position,
    pub offset: u64,
}

#[derive(Clone)]
pub struct Stored {
    pub number: u64,
    pub position: Position,
    pub time_ms: u64,
    pub body: Bytes,
}

impl Stored {
    /// The body is copied, since a slice would keep a whole read buffer alive.
    pub fn new(number: u64, record: &Record) -> Self {
        let body = Bytes::copy_from_slice(record.body);
        Self { number, position: record.position, time_ms: record.time_ms, body }
    }

    pub fn cost(&self) -> usize {
        self.body.len() + size_of::<Self>()
    }
}

pub enum Ahead {
    Message(Stored),
    Lost { first: u64, count: u64 },
}

pub struct InFlight {
    /// What acknowledging it settles: itself, and a loss that was announced just before it. An
    /// event has no acknowledgement, so until then each new subscriber is told of the loss again.
    pub numbers: Range<u64>,
    pub time_ms: u64,
}

pub struct Feed {
    /// Tells this subscriber from one that it took over from.
    pub serial: u64,
    pub wake: Wake,
    pub ahead: VecDeque<Ahead>,
    pub ahead_bytes: usize,
    /// Everything below this number is acknowledged, in flight or read ahead.
    pub cursor: u64,
    /// Nothing from `cursor` on lies before this.
    pub place: Place,
    /// Whether the journal's thread has been asked to read ahead.
    pub is_hungry: bool,
    pub in_flight: BTreeMap<Position, InFlight>,
    pub lost_from: Option<u64>,
}

impl Feed {
    pub fn new(serial: u64, wake: Wake, acks: &Acks) -> Self {
        Self {
            serial,
            wake,
            ahead: VecDeque::new(),
            ahead_bytes: 0,
            cursor: acks.next_missing(0),
            place: Place::default(),
            is_hungry: false,
            in_flight: BTreeMap::new(),
            lost_from: None,
        }
    }

    /// Queues the next message that the log has for this durable, unless it is acknowledged.
    pub fn offer(&mut self, message: Stored, acks: &Acks) {
        self.give_up_below(message.number, acks);
        if message.number == self.cursor {
            self.cursor = acks.next_missing(self.cursor.saturating_add(1));
            self.ahead_bytes += message.cost();
            self.ahead.push_back(Ahead::Message(message));
        }
    }

    /// Counts as lost whatever is still wanted below `number`.
    pub fn give_up_below(&mut self, number: u64, acks: &Acks) {
        if number <= self.cursor {
            return;
        }
        let missing = acks.missing_in(self.cursor..number);
        match self.ahead.back_mut() {
            Some(Ahead::Lost { count, .. }) => *count += missing,
            _ => self.ahead.push_back(Ahead::Lost { first: self.cursor, count: missing }),
        }
        self.cursor = acks.next_missing(number);
    }

    /// The time of the oldest unacknowledged message, if that is in memory.
    pub fn oldest_ms(&self) -> Option<u64> {
        self.in_flight.values().next().map(|sent| sent.time_ms).or_else(|| {
            self.ahead.iter().find_map(|ahead| match ahead {
                Ahead::Message(message) => Some(message.time_ms),
                Ahead::Lost { .. } => None,
            })
        })
    }
}
