//! A member's end of a durable or a queue, whether the journal keeps that or the bus does.

use crate::clock::Millis;
use crate::store::journal::{
    Append, Arrears, DurableId, Held, Next, Outcome, Position, Reader, Receipt,
};

use super::refusal::Refusal;

/// Its methods are called with an outbox locked, and mean what those of [`Reader`] do. Dropping it
/// leaves the durable.
pub trait Feed: Send {
    /// `None` until the durable is safely stored, and then whether this member made it.
    fn start(&self) -> Option<bool>;

    /// `None` until it has started.
    fn durable(&self) -> Option<DurableId>;

    /// Whether it can keep its order with messages that pass it by, through a session's backlog.
    fn has_positions(&self) -> bool;

    /// The subscriber takes no more than this for now, whatever its window allows.
    fn set_credit(&self, _messages: usize) {}

    fn next(&self, up_to: Position, now: Millis) -> Next;

    /// What the durable has waiting, for reports.
    fn arrears(&self) -> Arrears;

    fn mark(&self) -> Position;

    fn is_loading(&self, mark: Position) -> bool;

    fn settle(&self, receipt: Receipt, outcome: Outcome, now: Millis);

    fn take_overdue(&self) -> Vec<Receipt>;

    fn release_all(&self, oldest_counts: bool);

    fn put_back(&self, receipt: Receipt);

    fn pass_over(&self, receipt: Receipt);

    fn hold(&self, receipt: Receipt) -> Result<Held, Refusal>;

    fn add(&self, append: Append<'_>, most: u64, now: Millis) -> bool;

    /// Only one that has positions is given any.
    fn add_dead_letter(&self, _body: &[u8], _now: Millis) {}
}

pub struct JournalFeed {
    pub reader: Reader,
    pub is_new: bool,
}

pub fn delivered_again() -> Refusal {
    Refusal::BadRequest("a message of it has been delivered again".into())
}

impl Feed for JournalFeed {
    fn start(&self) -> Option<bool> {
        self.reader.is_ready().then_some(self.is_new)
    }

    fn durable(&self) -> Option<DurableId> {
        Some(self.reader.durable())
    }

    fn has_positions(&self) -> bool {
        true
    }

    fn next(&self, up_to: Position, now: Millis) -> Next {
        self.reader.next(up_to, now)
    }

    fn arrears(&self) -> Arrears {
        self.reader.arrears()
    }

    fn mark(&self) -> Position {
        self.reader.mark()
    }

    fn is_loading(&self, mark: Position) -> bool {
        self.reader.is_loading(mark)
    }

    fn settle(&self, receipt: Receipt, outcome: Outcome, now: Millis) {
        self.reader.settle(receipt, outcome, now);
    }

    fn take_overdue(&self) -> Vec<Receipt> {
        self.reader.take_overdue()
    }

    fn release_all(&self, oldest_counts: bool) {
        self.reader.release_all(oldest_counts);
    }

    fn put_back(&self, receipt: Receipt) {
        self.reader.put_back(receipt);
    }

    fn pass_over(&self, receipt: Receipt) {
        self.reader.pass_over(receipt);
    }

    fn hold(&self, receipt: Receipt) -> Result<Held, Refusal> {
        self.reader.hold(receipt).ok_or_else(delivered_again)
    }

    fn add(&self, append: Append<'_>, most: u64, now: Millis) -> bool {
        self.reader.add(append, most, now)
    }

    fn add_dead_letter(&self, body: &[u8], now: Millis) {
        self.reader.add_dead_letter(body, now);
    }
}
