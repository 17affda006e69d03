//! What has become of each of a durable's messages: waiting, handed out, or acknowledged.

use std::collections::BTreeMap;
use std::ops::Range;

use super::agenda::Agenda;
use super::catalog::Entry;
use super::member::{MemberId, Receipt};
use super::numbers::Numbers;
use super::sizes::MeanSize;
use super::types::DurableId;
use crate::clock::Millis;

/// How far past the last sent message the catalog allows members to go. After a crash that many
/// may be flagged without having been sent; in return, sending waits for no sync.
pub const SEND_ALLOWANCE: u64 = 65_536;
/// Messages of one durable whose failures are counted. Past this, the newest one's are forgotten.
const MAX_FAILING: usize = 65_536;

/// A message that has been handed out.
pub struct Out {
    /// `None` while a transaction holds it, or while it is moved to the dead letters.
    pub holder: Option<MemberId>,
    pub ticket: u64,
    pub time_ms: Millis,
    /// When it comes again unless it is acknowledged.
    pub due_ms: Option<Millis>,
    pub max_deliveries: Option<u32>,
    /// Losses that its acknowledgement settles too.
    pub covers: Vec<Range<u64>>,
}

pub struct Progress {
    pub id: DurableId,
    pub entry: Entry,
    pub out: BTreeMap<u64, Out>,
    /// No message from this number on has been handed out since the journal was opened.
    pub reach: u64,
    /// The catalog on disk admits that messages below this number may have been sent.
    pub may_send_below: u64,
    /// When the oldest unacknowledged message was appended, or the one before it.
    pub oldest_ms: Option<Millis>,
    /// Of the messages that were stored since the backlog was last empty. After a restart it begins
    /// with the first that is sent.
    pub sizes: MeanSize,
    is_changed: bool,
}

impl Progress {
    pub fn new(id: DurableId, entry: Entry) -> Self {
        Self {
            id,
            entry,
            out: BTreeMap::new(),
            reach: 0,
            may_send_below: 0,
            oldest_ms: None,
            sizes: MeanSize::default(),
            is_changed: false,
        }
    }

    pub fn backlog(&self) -> u64 {
        self.entry.acks.missing_in(0..self.entry.stored)
    }

    pub fn has_fewer_than(&self, messages: u64) -> bool {
        // Counting takes time, and is needed only when acknowledgements have left gaps.
        self.entry.stored.saturating_sub(self.floor()) < messages || self.backlog() < messages
    }

    /// The number of the oldest unacknowledged message.
    pub fn floor(&self) -> u64 {
        self.entry.acks.next_missing(0)
    }

    pub fn mark_changed(&mut self, agenda: &mut Agenda) {
        if !std::mem::replace(&mut self.is_changed, true) {
            agenda.changed.push(self.id);
            agenda.save_soon();
        }
    }

    /// The delivery that `receipt` names, if it is the message's latest and is not settled.
    pub fn current(&mut self, receipt: Receipt) -> Option<&mut Out> {
        self.out.get_mut(&receipt.number).filter(|out| out.ticket == receipt.ticket)
    }

    pub fn is_repeat(&self, number: u64) -> bool {
        number < self.entry.sent || self.entry.seen.contains(number)
    }

    pub fn failures(&self, number: u64) -> u32 {
        self.entry.failures.get(&number).copied().unwrap_or(0)
    }

    /// Counts a delivery against a message, and says how many have.
    pub fn count_failure(&mut self, number: u64) -> u32 {
        let failures = self.failures(number).saturating_add(1);
        self.entry.failures.insert(number, failures);
        if self.entry.failures.len() > MAX_FAILING {
            self.entry.failures.pop_last();
        }
        failures
    }

    /// Ends a message, whoever holds it. Returns false if it had ended before.
    pub fn finish(&mut self, number: u64, time_ms: Option<Millis>, agenda: &mut Agenda) -> bool {
        let out = self.out.remove(&number);
        if out.is_none() && self.entry.acks.contains(number) {
            return false;
        }
        let time_ms = time_ms.or(out.as_ref().map(|out| out.time_ms));
        for lost in out.into_iter().flat_map(|out| out.covers) {
            self.entry.acks.insert(lost);
        }
        if time_ms > self.oldest_ms && self.floor() == number {
            self.oldest_ms = time_ms;
        }
        self.entry.acks.insert_one(number);
        self.entry.failures.remove(&number);
        self.mark_changed(agenda);
        agenda.has_released = true;
        true
    }

    /// The entry to save. With `is_in_use` it allows more to be sent, and otherwise says exactly
    /// what has been. An allowance that it lowers is withdrawn at once.
    pub fn snapshot(&mut self, is_in_use: bool) -> Entry {
        self.is_changed = false;
        let floor = self.floor();
        if self.entry.seen.end() <= floor {
            self.entry.seen = Numbers::default();
        } else {
            // Whether an acknowledged message was seen does not matter, and runs are short to save.
            self.entry.seen.insert(0..floor);
        }
        let mut entry = self.entry.clone();
        if is_in_use {
            entry.sent = entry.sent.max(self.reach).max(floor).saturating_add(SEND_ALLOWANCE);
        } else {
            self.out.keys().for_each(|&number| entry.seen.insert_one(number));
        }
        self.may_send_below = self.may_send_below.min(entry.sent);
        entry
    }
}
