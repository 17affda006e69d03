//! A session's end of its durable or queue: what becomes of the messages that it is sent.
//!
//! The journal has the persistent ones. Others reach a lone subscriber through its own backlog, under
//! the `[flow]` rules, and the window keeps a copy in case one is asked for again. Only where that
//! would not do, as among several members, do they go through the journal as well.

use std::collections::{BTreeMap, BTreeSet};

use super::session::Terms;
use super::window::{Copy, Origin, Window};
use crate::broker::dead_letter;
use crate::broker::feed::{Feed, delivered_again};
use crate::broker::headers::Keeping;
use crate::broker::options::{MAX_WINDOW, Options};
use crate::broker::picture::Renderings;
use crate::broker::record::{Message, Record};
use crate::broker::refusal::Refusal;
use crate::broker::selector::Selector;
use crate::clock::Millis;
use crate::store::journal::{Append, DeadReason, Held, Outcome, Position, Receipt, Role};

pub struct DurableFeed {
    pub reader: Box<dyn Feed>,
    /// The durable's. The journal has only messages that match it.
    selector: Option<Selector>,
    /// Copies that the subscriber has asked for again, by the number of their first delivery.
    returned: BTreeMap<u64, Box<Copy>>,
    returned_bytes: usize,
    /// Releasing a copy with a number up to this does not count: one before it has.
    released_up_to: u64,
    /// Deliveries that ran out of time, by their numbers. An acknowledgement of one still counts.
    late: BTreeMap<u64, Receipt>,
    has_deadlines: bool,
}

/// Where a message that is not persistent goes.
pub enum Passage {
    Nowhere,
    /// Through the session's backlog, after the journal's messages up to this position.
    Backlog(Position),
    Journal {
        is_behind: bool,
    },
}

impl DurableFeed {
    pub fn new(reader: Box<dyn Feed>, selector: Option<Selector>, options: &Options) -> Self {
        Self {
            reader,
            selector,
            returned: BTreeMap::new(),
            returned_bytes: 0,
            released_up_to: 0,
            late: BTreeMap::new(),
            has_deadlines: options.membership.ack_wait.is_some(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.returned_bytes + self.late.len() * size_of::<(u64, Receipt)>()
    }

    /// Decides on a message that is not persistent, and stores it if it takes the journal.
    pub fn offer(
        &self,
        message: Message<'_>,
        terms: &Terms,
        made: &mut Renderings,
        now: Millis,
    ) -> Passage {
        let Some(durable) = self.reader.durable() else { return Passage::Nowhere };
        if made.stored_for.contains(&durable)
            || self.selector.as_ref().is_some_and(|selector| !selector.matches(&message))
        {
            return Passage::Nowhere;
        }
        let membership = &terms.options.membership;
        let expires_ms =
            Keeping::read(message.headers).ok().and_then(|keeping| keeping.expiry(now));
        let is_plain = membership.role != Role::Shares
            && membership.ack_wait.is_none()
            && expires_ms.is_none();
        if is_plain && self.reader.has_positions() {
            return Passage::Backlog(self.reader.mark());
        }
        made.stored_for.push(durable);
        let mut body = Vec::with_capacity(message.record_len());
        Record::live(message).put(&mut body);
        // The durable's backlog stands in for a disk queue, and takes that queue's limit.
        let flow = &terms.rules.flow;
        let disk =
            if flow.store_message_to_disk { flow.max_persistent_store_size } else { Some(0) };
        let room = disk.map_or(u64::MAX, |disk| disk + flow.max_connection_buffer_size);
        let append = Append { body: &body, expires_ms, ..Append::default() };
        Passage::Journal { is_behind: self.reader.add(append, room / body.len() as u64, now) }
    }

    /// Acts on the subscriber's word on delivery `number`. With `dups_ok` that is about the
    /// deliveries before it too, but counts against none of them.
    pub fn settle(
        &mut self,
        window: &mut Window,
        (number, outcome): (u64, Outcome),
        options: &Options,
        now: Millis,
    ) {
        if let Outcome::Working | Outcome::Postponed(_) = outcome
            && self.prolong(window, (number, outcome), now)
        {
            return;
        }
        if outcome == Outcome::Done && !self.late.is_empty() {
            for (_, receipt) in self.late.extract_if(window.covered_by(number), |_, _| true) {
                self.reader.settle(receipt, Outcome::Done, now);
            }
        }
        let last_sent = window.last_sent();
        let is_oldest = window.oldest() == Some(number);
        window.remove(number, |this, origin| {
            let outcome = match outcome {
                Outcome::Done | Outcome::Rejected if this < number => Outcome::Done,
                _ if this < number => Outcome::Returned,
                outcome => outcome,
            };
            match origin {
                Origin::Stored(receipt) => self.reader.settle(receipt, outcome, now),
                Origin::Copy(copy) if outcome == Outcome::Released => {
                    let counts = is_oldest && this > self.released_up_to;
                    if counts {
                        self.released_up_to = last_sent;
                    }
                    self.settle_copy(
                        copy,
                        if counts { Outcome::Failed } else { outcome },
                        options,
                        now,
                    );
                }
                Origin::Copy(copy) => self.settle_copy(copy, outcome, options, now),
                Origin::Backlog => {}
            }
        });
    }

    /// Moves deadlines. Returns false if the message is to come again at once, as a copy has none.
    fn prolong(&mut self, window: &Window, (number, outcome): (u64, Outcome), now: Millis) -> bool {
        let mut is_stored = false;
        for (this, receipt) in window.receipts(window.covered_by(number)) {
            self.reader.settle(
                receipt,
                if this == number { outcome } else { Outcome::Working },
                now,
            );
            is_stored |= this == number;
        }
        self.has_deadlines |= is_stored;
        is_stored || outcome == Outcome::Working
    }

    fn settle_copy(
        &mut self,
        mut copy: Box<Copy>,
        outcome: Outcome,
        options: &Options,
        now: Millis,
    ) {
        copy.failures += u32::from(matches!(outcome, Outcome::Failed | Outcome::Postponed(_)));
        copy.was_seen |= outcome != Outcome::Released;
        let is_spent = options.membership.max_deliveries.is_some_and(|most| copy.failures >= most);
        let reason = match outcome {
            Outcome::Done => return,
            Outcome::Rejected => DeadReason::Rejected,
            _ if is_spent => DeadReason::MaxDeliveries,
            _ => return self.keep_returned(copy),
        };
        let from = options.durable.as_deref().unwrap_or_default();
        self.reader.add_dead_letter(&dead_letter::label(copy.message(), from, reason), now);
    }

    fn keep_returned(&mut self, copy: Box<Copy>) {
        self.returned_bytes += copy.bytes();
        self.returned.insert(copy.first_number, copy);
    }

    /// The oldest copy that is to be sent again, if the window has room for it.
    pub fn next_returned(&mut self, window: &mut Window) -> Option<Box<Copy>> {
        let oldest = self.returned.first_entry()?;
        let copy = window.admits(oldest.get().message().payload.len()).then(|| oldest.remove())?;
        self.returned_bytes -= copy.bytes();
        Some(copy)
    }

    pub fn has_returned(&self) -> bool {
        !self.returned.is_empty()
    }

    /// Frees the window's room of the deliveries that the journal has taken back for being late.
    pub fn clear_overdue(&mut self, window: &mut Window) {
        if !self.has_deadlines {
            return;
        }
        let overdue = BTreeSet::from_iter(self.reader.take_overdue());
        if !overdue.is_empty() {
            self.late.extend(window.remove_receipts(&overdue));
        }
        while self.late.len() > MAX_WINDOW {
            self.late.pop_first();
        }
    }

    /// Takes the deliveries that `number` covers out of the session's hands, for a transaction. `None`
    /// if one of them is a copy.
    pub fn hold(&mut self, window: &mut Window, number: u64) -> Option<Vec<Result<Held, Refusal>>> {
        if window.has_copy(window.covered_by(number)) {
            return None;
        }
        let mut held = Vec::from_iter(self.late.remove(&number).map(|_| Err(delivered_again())));
        window.remove(number, |_, origin| {
            if let Origin::Stored(receipt) = origin {
                held.push(self.reader.hold(receipt));
            }
        });
        Some(held)
    }
}
