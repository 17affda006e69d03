//! The messages that a subscriber has been sent and has not acknowledged.

use std::collections::BTreeMap;

use crate::broker::options::AckMode;
use crate::store::journal::Position;

/// Whether a delivery is to be acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    Never,
    /// The acknowledgement of a later message covers it.
    Later,
    /// By passing this number to `Session::acknowledge`.
    By(u64),
}

#[derive(Debug)]
pub struct Window {
    mode: AckMode,
    size: usize,
    batch: u32,
    since_asking: u32,
    sent: u64,
    /// A loss has been told since the last message.
    told_loss: bool,
    /// By number, with each persistent message's place in the journal.
    open: BTreeMap<u64, Option<Position>>,
}

impl Window {
    pub fn new(mode: AckMode, size: usize, batch: u32) -> Self {
        Self {
            mode,
            size,
            batch,
            since_asking: 0,
            sent: 0,
            told_loss: false,
            open: BTreeMap::new(),
        }
    }

    pub fn unacknowledged(&self) -> usize {
        self.open.len()
    }

    pub fn is_full(&self) -> bool {
        self.is_full_with(0)
    }

    pub fn is_full_with(&self, more: u64) -> bool {
        self.open.len() as u64 + more >= self.size as u64
    }

    /// One loss is told past a full window. Those that follow it wait, and are told as one.
    pub fn admits_loss(&mut self) -> bool {
        !(std::mem::replace(&mut self.told_loss, true) && self.is_full())
    }

    /// Notes a message. `more` says that another is known to follow at once.
    pub fn send(&mut self, position: Option<Position>, more: bool) -> Ack {
        self.sent += 1;
        self.told_loss = false;
        self.since_asking += 1;
        self.open.insert(self.sent, position);
        if self.mode == AckMode::DupsOk && self.since_asking < self.batch && more && !self.is_full()
        {
            return Ack::Later;
        }
        self.since_asking = 0;
        Ack::By(self.sent)
    }

    /// Takes an acknowledgement, and passes each persistent message that it covers to `done`.
    pub fn acknowledge(&mut self, number: u64, done: impl FnMut(Position)) {
        let first = if self.mode == AckMode::DupsOk && number <= self.sent { 0 } else { number };
        let covered = self.open.extract_if(first..=number, |_, _| true);
        covered.filter_map(|(_, position)| position).for_each(done);
    }
}
