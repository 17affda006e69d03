//! One member of a replicated durable on this node: what it has been handed, and what it has said.
//!
//! Its session uses it as a [`Feed`]. The durable's task takes its words to the bus, and brings it
//! the messages that it has won there.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::catalog::Entry;
use super::kept::{self, Kept};
use super::progress::{MemberId, Out};
use crate::broker::feed::Feed;
use crate::broker::{Account, Refusal};
use crate::clock::{self, Millis, Nanos};
use crate::store::journal::{
    Append, Arrears, DurableId, Ended, Held, MeanSize, Membership, Next, Outcome, Position,
    Receipt, Return, Role, Subscriber, Taken,
};

/// Messages that are handed to a member ahead of its taking them.
const MAX_READY: usize = 256;

/// How a durable's task on this node is reached.
pub struct Bell {
    pub entry: Arc<Entry>,
    pub seats: Mutex<Vec<Arc<Seat>>>,
    pub rung: Notify,
    /// Something may have changed on the bus.
    pub has_news: AtomicBool,
    /// This node has the durable's first member, and so stores the messages that are not persistent.
    pub leads: AtomicBool,
    /// About how many of those are waiting.
    pub passing: AtomicU64,
    /// The backlog as it was last counted. Counting takes the bus, so it is done only when a report wants it.
    pub backlog: AtomicU64,
    pub wants_count: AtomicBool,
}

impl Bell {
    pub fn new(entry: Arc<Entry>) -> Arc<Self> {
        let (seats, rung, leads, passing, backlog, wants_count) = Default::default();
        Arc::new(Self {
            entry,
            seats,
            rung,
            has_news: true.into(),
            leads,
            passing,
            backlog,
            wants_count,
        })
    }

    pub fn ring_for_news(&self) {
        self.has_news.store(true, Relaxed);
        self.rung.notify_one();
    }
}

/// What a member says of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Word {
    Done,
    Expired,
    Back(Return),
    Rejected,
}

/// Stores a message that is not persistent, tells the seat if that fails, and returns whether the bus is behind.
pub type StorePassing = Box<dyn Fn(Vec<u8>, Arc<Seat>) -> bool + Send>;

pub struct Seat {
    pub id: MemberId,
    pub terms: Membership,
    /// Nothing is handed to it that this user may not hear.
    pub account: Option<Arc<Account>>,
    pub subscriber: Arc<dyn Subscriber>,
    pub since: Nanos,
    pub bell: OnceLock<Arc<Bell>>,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub made_the_durable: bool,
    pub has_started: bool,
    pub is_leaving: bool,
    ready: VecDeque<(Kept, Out)>,
    taken: BTreeMap<u64, Delivery>,
    /// Only this one can be put back.
    last_taken: Option<(Kept, Out)>,
    /// Not yet on the bus.
    pub words: Vec<(u64, Word)>,
    overdue: Vec<Receipt>,
    /// Messages that are lost, and that it has not been told of.
    pub lost: u64,
    credit: Option<usize>,
    /// Of the messages that it was handed.
    sizes: MeanSize,
    last_ticket: u64,
    /// Releasing a delivery with a ticket up to this does not count: one before it has.
    released_up_to: u64,
    /// It has asked this often whether there is more, and been answered up to there.
    pub asked: u64,
    pub answered: u64,
}

struct Delivery {
    ticket: u64,
    due_ms: Option<Millis>,
}

impl State {
    /// How many more messages it can be handed. What is past its credit it gives back.
    pub fn room(&mut self, window: usize) -> usize {
        let free = window.saturating_sub(self.taken.len()).min(self.credit.unwrap_or(usize::MAX));
        let most = if self.is_leaving { 0 } else { free.min(MAX_READY) };
        while self.ready.len() > most
            && let Some((kept, _)) = self.ready.pop_back()
        {
            self.words.push((kept.seq, Word::Back(Return::Unseen)));
        }
        most - self.ready.len()
    }

    /// Gives back what was not acknowledged in time. Returns whether there was any, and when more may be.
    pub fn give_back_overdue(&mut self, now: Millis) -> (bool, Option<Millis>) {
        let before = self.overdue.len();
        for (seq, late) in
            self.taken.extract_if(.., |_, it| it.due_ms.is_some_and(|due| due <= now))
        {
            self.overdue.push(Receipt { number: seq, ticket: late.ticket });
            self.words.push((seq, Word::Back(Return::Failed)));
        }
        (
            self.overdue.len() > before,
            self.taken.values().filter_map(|delivery| delivery.due_ms).min(),
        )
    }

    /// Keeps the order, in which what has come back goes first.
    pub fn hand(&mut self, kept: Kept, out: Out) {
        self.sizes.add(kept.record.len());
        let place = self.ready.partition_point(|(other, _)| other.seq < kept.seq);
        self.ready.insert(place, (kept, out));
    }

    pub fn ready_len(&self) -> usize {
        self.ready.len()
    }

    /// Another node has taken it for lost, and its messages from it.
    pub fn forget_messages(&mut self) {
        self.ready.clear();
        self.taken.clear();
    }

    /// What it had not taken yet must not overtake a message that comes back.
    fn give_back(&mut self, seq: u64, known: Return) {
        self.words.push((seq, Word::Back(known)));
        self.words
            .extend(self.ready.drain(..).map(|(kept, _)| (kept.seq, Word::Back(Return::Unseen))));
    }

    fn take(&mut self, receipt: Receipt) -> Option<Delivery> {
        self.taken.get(&receipt.number).filter(|delivery| delivery.ticket == receipt.ticket)?;
        self.taken.remove(&receipt.number)
    }
}

impl Seat {
    pub fn new(
        terms: Membership,
        account: Option<Arc<Account>>,
        subscriber: Arc<dyn Subscriber>,
    ) -> Arc<Self> {
        let (bell, state) = Default::default();
        Arc::new(Self {
            id: fastrand::u64(..),
            terms,
            account,
            subscriber,
            since: clock::nanos(),
            bell,
            state,
        })
    }

    pub fn end(&self, why: Ended) {
        self.state.lock().forget_messages();
        self.subscriber.end(why);
    }

    pub fn note_loss(&self) {
        self.state.lock().lost += 1;
        self.subscriber.wake();
    }

    /// As [`Self::note_loss`], while its outbox is locked. The durable's task wakes it.
    pub fn drop_passing(&self) {
        self.change(|state| state.lost += 1);
    }

    /// Changes its state, and has the durable's task look at that.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.ring();
        result
    }

    fn ring(&self) {
        self.bell.get().inspect(|bell| bell.rung.notify_one());
    }
}

pub struct SeatFeed {
    pub seat: Arc<Seat>,
    pub store_passing: StorePassing,
}

impl Drop for SeatFeed {
    fn drop(&mut self) {
        self.seat.change(|state| state.is_leaving = true);
    }
}

impl Feed for SeatFeed {
    fn start(&self) -> Option<bool> {
        let state = self.seat.state.lock();
        state.has_started.then_some(state.made_the_durable)
    }

    fn durable(&self) -> Option<DurableId> {
        self.seat.bell.get().map(|bell| DurableId(bell.entry.id))
    }

    fn has_positions(&self) -> bool {
        false
    }

    fn arrears(&self) -> Arrears {
        let Some(bell) = self.seat.bell.get() else { return Arrears::default() };
        bell.wants_count.store(true, Relaxed);
        self.seat.state.lock().sizes.weigh(bell.backlog.load(Relaxed))
    }

    fn set_credit(&self, messages: usize) {
        if self.seat.state.lock().credit.replace(messages) != Some(messages) {
            self.seat.ring();
        }
    }

    fn next(&self, _: Position, now: Millis) -> Next {
        let state = &mut *self.seat.state.lock();
        if state.lost > 0 {
            return Next::Lost(std::mem::take(&mut state.lost));
        }
        while let Some((kept, out)) = state.ready.pop_front() {
            self.seat.ring();
            if kept.has_expired(now) {
                state.words.push((kept.seq, Word::Expired));
                continue;
            }
            state.last_ticket += 1;
            state.credit = state.credit.map(|credit| credit.saturating_sub(1));
            let taken = Taken {
                receipt: Receipt { number: kept.seq, ticket: state.last_ticket },
                time_ms: kept.time_ms,
                body: kept.record.clone(),
                redelivered: out.was_seen,
                failures: out.failures,
                more: state.credit != Some(0)
                    && state.ready.front().is_some_and(|(next, _)| !next.has_expired(Millis::MAX)),
            };
            if self.seat.terms.role != Role::Browses {
                let due_ms = self.seat.terms.ack_wait_ms.map(|wait| now + wait);
                state.taken.insert(kept.seq, Delivery { ticket: state.last_ticket, due_ms });
                state.last_taken = Some((kept, out));
            }
            return Next::Message(taken);
        }
        Next::CaughtUp
    }

    fn mark(&self) -> Position {
        self.seat.change(|state| {
            state.asked += 1;
            state.asked
        })
    }

    fn is_loading(&self, mark: Position) -> bool {
        self.seat.state.lock().answered < mark
    }

    fn settle(&self, receipt: Receipt, outcome: Outcome, now: Millis) {
        let seq = receipt.number;
        self.seat.change(|state| {
            let Some(mut delivery) = state.take(receipt) else {
                // The work was done, although late.
                let counts = outcome == Outcome::Done && self.seat.terms.role != Role::Browses;
                return state.words.extend(counts.then_some((seq, Word::Done)));
            };
            match outcome {
                Outcome::Done => state.words.push((seq, Word::Done)),
                Outcome::Rejected => state.words.push((seq, Word::Rejected)),
                Outcome::Failed => state.give_back(seq, Return::Failed),
                Outcome::Returned => state.give_back(seq, Return::Seen),
                Outcome::Released => {
                    let counts = receipt.ticket > state.released_up_to
                        && state.taken.range(..seq).next().is_none();
                    if counts {
                        state.released_up_to = state.last_ticket;
                    }
                    state.give_back(seq, if counts { Return::Failed } else { Return::Unseen });
                }
                Outcome::Working | Outcome::Postponed(_) => {
                    let wait = if let Outcome::Postponed(delay) = outcome {
                        Some(delay.into())
                    } else {
                        self.seat.terms.ack_wait_ms
                    };
                    delivery.due_ms = wait.map(|wait| now + wait);
                    state.taken.insert(seq, delivery);
                }
            }
        });
    }

    fn take_overdue(&self) -> Vec<Receipt> {
        std::mem::take(&mut self.seat.state.lock().overdue)
    }

    fn release_all(&self, oldest_counts: bool) {
        self.seat.change(|state| {
            for (index, seq) in std::mem::take(&mut state.taken).into_keys().enumerate() {
                state.give_back(
                    seq,
                    if index == 0 && oldest_counts { Return::Failed } else { Return::Unseen },
                );
            }
            state.is_leaving = true;
        });
    }

    fn put_back(&self, receipt: Receipt) {
        let mut state = self.seat.state.lock();
        if let Some((kept, out)) = state.take(receipt).and(state.last_taken.take()) {
            state.hand(kept, out);
        }
    }

    fn pass_over(&self, receipt: Receipt) {
        self.settle(receipt, Outcome::Done, 0);
    }

    fn hold(&self, receipt: Receipt) -> Result<Held, Refusal> {
        self.settle(receipt, Outcome::Returned, 0);
        Err(Refusal::NoTransactions)
    }

    fn add(&self, append: Append<'_>, most: u64, _: Millis) -> bool {
        let Some(bell) = self.seat.bell.get().filter(|bell| bell.leads.load(Relaxed)) else {
            return false;
        };
        if bell.passing.load(Relaxed) >= most {
            self.seat.drop_passing();
            return false;
        }
        bell.passing.fetch_add(1, Relaxed);
        let mut payload = kept::head(append.expires_ms, Some(bell.entry.id), append.body.len());
        payload.extend_from_slice(append.body);
        (self.store_passing)(payload, self.seat.clone())
    }
}
