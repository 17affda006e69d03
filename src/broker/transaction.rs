//! Messages and acknowledgements that take effect together, or not at all.

use std::collections::VecDeque;
use std::sync::Arc;

use super::durable::Answer;
use super::memory::{Charge, Memory};
use super::outbox::Session;
use super::record::{Message, Record};
use super::refusal::Refusal;
use crate::store::journal::Held;

const MAX_BYTES: usize = 32 << 20;
/// A small transaction is taken also when memory is short, so that work can go on.
const ALWAYS_ALLOWED_BYTES: usize = 64 << 10;
/// About what an acknowledgement takes, here and in the journal.
const HELD_BYTES: usize = 128;

/// Dropping it rolls it back: what it has acknowledged comes again.
pub struct Transaction {
    pub(super) records: Vec<u8>,
    pub(super) held: Vec<Held>,
    /// Why it can no longer be committed.
    pub(super) spoiled: Option<Refusal>,
    charge: Charge,
}

/// A transaction whose commit has begun.
pub(super) struct Commit {
    pub work: Transaction,
    pub answer: Arc<Answer>,
    pub stage: Stage,
}

pub(super) enum Stage {
    /// It is tried once more when the journal has tried to free this many bytes.
    NeedsRoom(u64),
    /// It is stored. Subscribers have had its records up to `offset`.
    PassingOn { offset: usize, are_duplicates: VecDeque<bool> },
}

impl Transaction {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self { records: Vec::new(), held: Vec::new(), spoiled: None, charge: Charge::new(memory) }
    }

    /// For a lone persistent message that has to wait. Its connection holds no other.
    pub(super) fn of_records(records: Vec<u8>, memory: &Arc<Memory>) -> Self {
        let mut transaction = Self { records, ..Self::new(memory) };
        transaction.charge.set(transaction.records.len());
        transaction
    }

    pub(super) fn add(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        self.make_room(message.record_len())?;
        Record::live(message).put(&mut self.records);
        Ok(())
    }

    /// Takes over the acknowledgement of a delivery. Returns false if no journal holds the message:
    /// the caller then settles it when the transaction has ended.
    pub fn acknowledge(&mut self, session: &Session, number: u64) -> bool {
        let Some(deliveries) = session.hold(number) else { return false };
        for held in deliveries {
            match self.make_room(HELD_BYTES).and(held) {
                Ok(held) => self.held.push(held),
                Err(refusal) => self.spoiled = Some(refusal),
            }
        }
        true
    }

    fn make_room(&mut self, more: usize) -> Result<(), Refusal> {
        let bytes = self.records.len() + self.held.len() * HELD_BYTES + more;
        if bytes > MAX_BYTES {
            return Err(Refusal::Limit("transaction_size"));
        } else if bytes > ALWAYS_ALLOWED_BYTES && !self.charge.has_room() {
            return Err(Refusal::Limit("max_buffer_memory"));
        }
        self.charge.set(bytes);
        Ok(())
    }
}
