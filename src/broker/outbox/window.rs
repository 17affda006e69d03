//! The messages that a subscriber has been sent and has not acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::broker::options::{AckMode, Acknowledging};
use crate::broker::record::{Message, Record, Records};
use crate::store::journal::Receipt;

/// An estimate of what one unacknowledged message takes in the tree.
const ENTRY_BYTES: usize = 64;

/// Whether a delivery is to be acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    Never,
    /// The acknowledgement of a later message covers it.
    Later,
    /// By passing this number to `Session::acknowledge`.
    By(u64),
}

/// Where a message can be had again.
#[derive(Debug)]
pub enum Origin {
    /// Nowhere.
    Backlog,
    Stored(Receipt),
    Copy(Box<Copy>),
}

/// A durable's message that the journal does not have.
#[derive(Debug)]
pub struct Copy {
    record: Box<[u8]>,
    pub first_number: u64,
    /// The deliveries that counted against it.
    pub failures: u32,
    pub was_seen: bool,
}

impl Copy {
    pub fn new(record: Record<'_>, first_number: u64) -> Box<Self> {
        let mut bytes = Vec::with_capacity(record.message.record_len());
        record.put(&mut bytes);
        Box::new(Self { record: bytes.into(), first_number, failures: 0, was_seen: false })
    }

    pub fn message(&self) -> Message<'_> {
        Records(&self.record).next().expect("it holds one whole record").message
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.record.len()
    }
}

impl Origin {
    fn bytes(&self) -> usize {
        if let Self::Copy(copy) = self { copy.bytes() } else { 0 }
    }
}

#[derive(Debug)]
struct Unacknowledged {
    payload_len: u32,
    origin: Origin,
}

#[derive(Debug)]
pub struct Window {
    limits: Acknowledging,
    batch: u32,
    sent: u64,
    /// The last message that asked for an acknowledgement.
    last_asked: u64,
    /// By number.
    open: BTreeMap<u64, Unacknowledged>,
    open_bytes: u64,
    copied_bytes: usize,
    /// Payload bytes in the connection's shared backlog, for which room is kept.
    pub reserved_bytes: u64,
    /// The largest payload that has been queued, and so may be the next.
    largest_payload: usize,
    /// The next message has been found too large for what room is left.
    is_blocked: bool,
    /// There is no memory to note more messages in.
    pub is_short_of_memory: bool,
    /// A loss has been told since the last message.
    told_loss: bool,
}

impl Window {
    pub fn new(limits: Acknowledging, batch: u32) -> Self {
        Self {
            limits,
            batch,
            sent: 0,
            last_asked: 0,
            open: BTreeMap::new(),
            open_bytes: 0,
            copied_bytes: 0,
            reserved_bytes: 0,
            largest_payload: 0,
            is_blocked: false,
            is_short_of_memory: false,
            told_loss: false,
        }
    }

    pub fn unacknowledged(&self) -> usize {
        self.open.len()
    }

    pub fn bytes(&self) -> usize {
        self.open.len() * ENTRY_BYTES + self.copied_bytes
    }

    /// The number of the last delivery.
    pub fn last_sent(&self) -> u64 {
        self.sent
    }

    /// The number of the oldest delivery that is unacknowledged.
    pub fn oldest(&self) -> Option<u64> {
        self.open.first_key_value().map(|(&number, _)| number)
    }

    /// Whether an acknowledgement has been asked for and is still to come. Only then may the window
    /// close early, since nothing else would open it.
    fn awaits_ack(&self) -> bool {
        self.oldest().is_some_and(|oldest| oldest <= self.last_asked)
    }

    pub fn is_full(&self) -> bool {
        self.is_full_with(0)
    }

    /// Whether it will be full once `queued` more messages have been sent.
    pub fn is_full_with(&self, queued: u64) -> bool {
        let closes_early = self.is_blocked
            || self.is_short_of_memory
            || self.open_bytes >= self.limits.payload_bytes;
        self.open.len() as u64 + queued >= self.limits.messages as u64
            || (closes_early && self.awaits_ack())
    }

    /// Whether a message of this length can be sent after `queued` others, with no acknowledgement.
    pub fn has_room_after(&self, queued: u64, payload_len: usize) -> bool {
        let bytes = self.open_bytes + self.reserved_bytes + payload_len as u64;
        let is_alone = self.open.is_empty() && queued == 0;
        !self.is_full_with(queued) && (bytes <= self.limits.payload_bytes || is_alone)
    }

    /// Whether the next message, which has this length, may be sent now.
    pub fn admits(&mut self, payload_len: usize) -> bool {
        self.is_blocked = self.open_bytes + payload_len as u64 > self.limits.payload_bytes;
        !self.is_full()
    }

    /// One loss is told past a full window. Those that follow it wait, and are told as one.
    pub fn admits_loss(&mut self) -> bool {
        !(std::mem::replace(&mut self.told_loss, true) && self.is_full())
    }

    /// Notes that a message of this length is on its way.
    pub fn expect(&mut self, payload_len: usize) {
        self.largest_payload = self.largest_payload.max(payload_len);
    }

    /// Notes a message. `more` says that another is known to follow at once.
    pub fn send(&mut self, payload_len: usize, origin: Origin, more: bool) -> Ack {
        self.sent += 1;
        self.told_loss = false;
        self.is_blocked = false;
        self.copied_bytes += origin.bytes();
        self.open.insert(self.sent, Unacknowledged { payload_len: payload_len as u32, origin });
        self.open_bytes += payload_len as u64;
        self.expect(payload_len);
        let next_fits = self.open.len() < self.limits.messages
            && self.open_bytes + self.largest_payload as u64 <= self.limits.payload_bytes;
        let ends_batch = self.sent - self.last_asked >= u64::from(self.batch);
        if self.limits.mode == AckMode::DupsOk && more && next_fits && !ends_batch {
            return Ack::Later;
        }
        self.last_asked = self.sent;
        Ack::By(self.sent)
    }

    /// The deliveries that the acknowledgement of `number` is about.
    pub fn covered_by(&self, number: u64) -> RangeInclusive<u64> {
        let covers_earlier = self.limits.mode == AckMode::DupsOk && number <= self.sent;
        if covers_earlier { 0..=number } else { number..=number }
    }

    /// Takes out the deliveries that `number` covers, and passes each with its own number to `each`.
    pub fn remove(&mut self, number: u64, mut each: impl FnMut(u64, Origin)) {
        self.remove_where(self.covered_by(number), |_| true, &mut each);
    }

    /// Takes out the deliveries with these receipts, and returns them with their numbers.
    pub fn remove_receipts(&mut self, receipts: &BTreeSet<Receipt>) -> Vec<(u64, Receipt)> {
        let mut removed = Vec::new();
        let is_one =
            |origin: &Origin| matches!(origin, Origin::Stored(it) if receipts.contains(it));
        self.remove_where(0..=u64::MAX, is_one, &mut |number, origin| {
            if let Origin::Stored(receipt) = origin {
                removed.push((number, receipt));
            }
        });
        removed
    }

    fn remove_where(
        &mut self,
        numbers: RangeInclusive<u64>,
        is_wanted: impl Fn(&Origin) -> bool,
        each: &mut impl FnMut(u64, Origin),
    ) {
        for (number, message) in self.open.extract_if(numbers, |_, it| is_wanted(&it.origin)) {
            self.open_bytes -= u64::from(message.payload_len);
            self.copied_bytes -= message.origin.bytes();
            self.is_blocked = false;
            each(number, message.origin);
        }
        if self.open.is_empty() {
            // An emptied tree keeps a node, and a connection may have 100,000 windows.
            self.open = BTreeMap::new();
        }
    }

    /// Those of these deliveries that the journal holds.
    pub fn receipts(&self, numbers: RangeInclusive<u64>) -> impl Iterator<Item = (u64, Receipt)> {
        self.open.range(numbers).filter_map(|(&number, message)| match message.origin {
            Origin::Stored(receipt) => Some((number, receipt)),
            Origin::Backlog | Origin::Copy(_) => None,
        })
    }

    pub fn has_copy(&self, numbers: RangeInclusive<u64>) -> bool {
        self.open.range(numbers).any(|(_, message)| matches!(message.origin, Origin::Copy(_)))
    }
}
