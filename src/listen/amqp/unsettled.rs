//! Copies of the messages that a link has sent and its client has not settled, so that they can be
//! sent again. A durable or a queue needs none, since the journal has its messages.

use std::collections::{BTreeMap, BTreeSet};

use crate::broker::{Charge, Message};

/// About what the tables here and in the engine take for each message.
const OVERHEAD: usize = 160;

pub struct Unsettled {
    /// By receipt, which rises with each new message.
    copies: BTreeMap<u64, Copy>,
    /// The receipts of those that wait to be sent again.
    returned: BTreeSet<u64>,
    last_receipt: u64,
    bytes: usize,
    charge: Charge,
}

pub struct Copy {
    bytes: Box<[u8]>,
    /// The lengths of the subject, the reply subject and the headers.
    lengths: [usize; 3],
    /// Deliveries that counted as failed.
    pub failures: u32,
    /// The number by which its session's window knows it.
    pub number: Option<u64>,
}

impl Copy {
    pub fn message(&self) -> Message<'_> {
        let mut payload = &*self.bytes;
        let [subject, reply, headers] = self
            .lengths
            .map(|length| payload.split_off(..length).expect("the parts were copied whole"));
        Message { subject, reply, headers, payload }
    }
}

impl Unsettled {
    pub fn new(charge: Charge) -> Self {
        Self {
            copies: BTreeMap::new(),
            returned: BTreeSet::new(),
            last_receipt: 0,
            bytes: 0,
            charge,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether `max_buffer_memory` has room for more.
    pub fn may_grow(&self) -> bool {
        self.charge.has_room()
    }

    /// Returns the message's receipt.
    pub fn add(&mut self, message: Message<'_>, number: Option<u64>) -> u64 {
        let Message { subject, reply, headers, payload } = message;
        let bytes: Box<[u8]> = [subject, reply, headers, payload].concat().into();
        self.bytes += bytes.len() + OVERHEAD;
        self.charge.set(self.bytes);
        self.last_receipt += 1;
        let lengths = [subject.len(), reply.len(), headers.len()];
        self.copies.insert(self.last_receipt, Copy { bytes, lengths, failures: 0, number });
        self.last_receipt
    }

    pub fn remove(&mut self, receipt: u64) -> Option<Copy> {
        let copy = self.copies.remove(&receipt)?;
        self.bytes -= copy.bytes.len() + OVERHEAD;
        self.charge.set(self.bytes);
        Some(copy)
    }

    /// Drops the older half, but for what the client gave back. Returns the receipt of the first
    /// message that stays.
    pub fn forget_oldest(&mut self) -> u64 {
        let older: Vec<u64> =
            self.copies.keys().copied().take(self.copies.len().div_ceil(2)).collect();
        for &receipt in &older {
            if !self.returned.contains(&receipt) {
                self.remove(receipt);
            }
        }
        older.last().map_or(0, |last| last + 1)
    }

    pub fn is_oldest(&self, receipt: u64) -> bool {
        self.copies.first_key_value().is_some_and(|(&oldest, _)| oldest == receipt)
    }

    pub fn get_mut(&mut self, receipt: u64) -> Option<&mut Copy> {
        self.copies.get_mut(&receipt)
    }

    pub fn give_back(&mut self, receipt: u64) {
        self.returned.insert(receipt);
    }

    pub fn has_returned(&self) -> bool {
        !self.returned.is_empty()
    }

    /// The oldest message that waits to be sent again, and its receipt.
    pub fn next_returned(&mut self) -> Option<(u64, &Copy)> {
        let receipt = self.returned.pop_first()?;
        Some((receipt, &self.copies[&receipt]))
    }
}
