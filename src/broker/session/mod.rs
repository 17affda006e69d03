//! A session: one subscriber's queue, and everything that happens when that subscriber is slow.
//!
//! Publishers add to it, its connection's writer pulls from it, and the spill thread moves its
//! overflow to disk and back. A cache shard's lock may be held while taking a session's, never the
//! other way round.

mod admit;
mod backoff;
mod change;
mod conflate;
mod memory;
mod picture;
mod pull;
mod queue;
mod spill;
mod window;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde_json::{Value, json};

pub use admit::{Run, Sizes};
pub use backoff::Verdict;
pub use change::{Cached, Change, Renderings};
pub use memory::Memory;
pub use pull::{Delivery, DeliveryKind};
pub use spill::Spiller;
pub use window::Ack;

use self::backoff::Backoff;
use self::conflate::Conflater;
use self::memory::Charge;
use self::picture::Picture;
use self::queue::Queue;
use self::window::Window;
use super::access::Account;
use super::monitor::Monitor;
use super::options::{Event, Options};
use super::outbox::Outbox;
use super::record::Tag;
use crate::cache::Caches;
use crate::clock::{Millis, millis};
use crate::market::dictionary::Dictionary;
use crate::settings::Flow;
use crate::store::journal::Reader;
use crate::store::spill::Segment;

/// What all sessions of a VPN work with.
pub struct Shared {
    pub caches: Caches,
    pub monitor: Monitor,
    pub memory: Arc<Memory>,
    pub spiller: Arc<Spiller>,
    /// Reads messages on subjects that no cache holds.
    pub dictionary: Arc<Dictionary>,
}

/// What all sessions of a connection have in common.
pub struct Owner {
    pub connection: u64,
    /// The client's own name for itself.
    pub name: String,
    pub account: Arc<Account>,
    pub outbox: Outbox,
    pub shared: Arc<Shared>,
}

pub struct Session {
    pub id: u64,
    pub owner: Arc<Owner>,
    /// Its subscription as the client wrote it; empty for a connection's plain subscriptions.
    pub label: String,
    pub tag: Tag,
    /// `None` for plain subscriptions, which are told no events.
    pub options: Option<Options>,
    pub flow: Arc<Flow>,
    sizes: Sizes,
    rights_revision: u64,
    in_outbox: AtomicBool,
    state: Mutex<State>,
}

struct State {
    queue: Queue,
    /// Events that must never be dropped, each with the chunk id that it goes before.
    notices: VecDeque<(u64, Event<'static>)>,
    picture: Picture,
    conflater: Option<Conflater>,
    window: Option<Window>,
    durable: Option<Reader>,
    backoff: Backoff,
    charge: Charge,
    /// The file that spilled chunks are added to.
    segment: Weak<Segment>,
    spill_request: spill::Request,
    /// The reader is short of chunks that are on disk.
    wants_more: bool,
    spilling: bool,
    slowing: bool,
    timer: Option<Millis>,
    /// Deliveries so far, events included, and the count at which an unsubscribe takes effect.
    delivered: u64,
    delivery_limit: u64,
    dropped: u64,
    closed: bool,
}

/// What a publisher owes the sessions that it added to: waking their writers, and perhaps waiting.
#[derive(Default)]
pub struct Touched {
    /// The publishing connection, which never waits for its own sessions.
    pub connection: u64,
    pub never_backs_off: bool,
    to_wake: Vec<Arc<Owner>>,
    pub to_wait_for: indexmap::IndexMap<u64, Arc<Session>, foldhash::fast::RandomState>,
}

impl Touched {
    pub fn by(connection: u64, never_backs_off: bool) -> Self {
        Self { connection, never_backs_off, to_wake: Vec::new(), to_wait_for: Default::default() }
    }
}

impl Drop for Touched {
    fn drop(&mut self) {
        self.to_wake.iter().for_each(|owner| owner.outbox.wake());
    }
}

/// Why a publisher must pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// The subscriber keeps up, but its writer has not had a turn.
    Writer,
    /// The spill thread is behind.
    Disk,
    Backoff(Verdict),
}

/// A session's state, for reports.
#[derive(Clone, Copy, Debug)]
pub struct Gauges {
    pub buffer_bytes: u64,
    pub disk_bytes: u64,
    pub messages: u64,
    pub fill: f64,
    pub is_slow: bool,
    pub verdict: Verdict,
    pub unacknowledged: usize,
    pub dropped: u64,
}

impl Session {
    pub fn new(
        owner: Arc<Owner>,
        flow: Arc<Flow>,
        tag: Tag,
        label: String,
        options: Option<Options>,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let sizes = Sizes::of(&flow);
        let (conflate, ack) = options.as_ref().map_or((None, None), |o| (o.conflate, o.ack));
        let state = State {
            queue: Queue::new(sizes.chunk),
            notices: VecDeque::new(),
            picture: Picture::default(),
            conflater: conflate.map(|interval| Conflater::new(millis(interval))),
            window: ack.map(|(mode, size)| Window::new(mode, size, flow.dups_ok_batch_size)),
            durable: None,
            backoff: Backoff::default(),
            charge: Charge::default(),
            segment: Weak::new(),
            spill_request: spill::Request::None,
            wants_more: false,
            spilling: false,
            slowing: false,
            timer: None,
            delivered: 0,
            delivery_limit: u64::MAX,
            dropped: 0,
            closed: false,
        };
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            rights_revision: owner.account.revision.load(Ordering::Relaxed),
            owner,
            label,
            tag,
            options,
            flow,
            sizes,
            in_outbox: AtomicBool::new(false),
            state: Mutex::new(state),
        })
    }

    fn shared(&self) -> &Shared {
        &self.owner.shared
    }

    /// Changes the state, then sees to everything that follows from a longer or shorter queue.
    #[inline]
    fn edit<T>(
        self: &Arc<Self>,
        touched: &mut Touched,
        now: Millis,
        change: impl FnOnce(&mut State) -> T,
    ) -> Option<T> {
        let mut state = self.state.lock();
        if state.closed {
            return None;
        }
        let result = change(&mut state);
        self.settle(&mut state);
        if state.queue.bytes() > 0 && self.hold_in(&mut state, touched, now, true).is_some() {
            touched.to_wait_for.entry(self.id).or_insert_with(|| self.clone());
        }
        drop(state);
        if self.enter_outbox() {
            touched.to_wake.push(self.owner.clone());
        }
        Some(result)
    }

    /// [`Self::edit`] for those who never wait.
    fn edit_now<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        self.edit(&mut Touched::by(0, true), 0, change)
    }

    fn enter_outbox(self: &Arc<Self>) -> bool {
        let enters = !self.in_outbox.swap(true, Ordering::AcqRel);
        if enters {
            self.owner.outbox.push(self.clone());
        }
        enters
    }

    pub(super) fn left_outbox(&self) {
        self.in_outbox.swap(false, Ordering::AcqRel);
    }

    /// Has the writer pull from this session again.
    pub fn wake(self: &Arc<Self>) {
        self.edit_now(|_| ());
    }

    /// Whether a publisher must still pause. One that is out of patience does not wait for the writer.
    pub fn hold(&self, by: &Touched, now: Millis, patient: bool) -> Option<Hold> {
        self.hold_in(&mut self.state.lock(), by, now, patient)
    }

    #[inline]
    fn hold_in(&self, state: &mut State, by: &Touched, now: Millis, patient: bool) -> Option<Hold> {
        let (queue, memory) = (&state.queue, &self.shared().memory);
        let allowance = memory.allowance(self.sizes.buffer);
        if queue.on_disk == 0 && queue.in_memory <= allowance / 2 {
            return None;
        }
        let reading =
            state.durable.is_none() && !state.window.as_ref().is_some_and(Window::is_full);
        if patient && queue.on_disk == 0 && reading && self.owner.outbox.is_writable() {
            return Some(Hold::Writer);
        }
        if state.charge.has_unwritten() && memory.is_exhausted() {
            return Some(Hold::Disk);
        }
        if by.never_backs_off || by.connection == self.owner.connection {
            return None;
        }
        let verdict = self.verdict(state, now);
        if verdict != Verdict::Go && !std::mem::replace(&mut state.slowing, true) {
            self.shared().monitor.raise("backoff", || self.describe(json!({"state": "on"})));
        }
        (verdict != Verdict::Go).then_some(Hold::Backoff(verdict))
    }

    fn verdict(&self, state: &mut State, now: Millis) -> Verdict {
        match state.conflater {
            Some(_) => Verdict::Go,
            None => state.backoff.verdict(self.sizes.fill(&state.queue), now, &self.flow),
        }
    }

    /// `detail` with what identifies this session, for an event.
    fn describe(&self, mut detail: Value) -> Value {
        detail["session"] = self.id.into();
        detail["connection"] = self.owner.connection.into();
        detail["client"] = self.owner.name.as_str().into();
        detail["subscription"] = self.label.as_str().into();
        detail
    }

    pub fn acknowledge(self: &Arc<Self>, number: u64, touched: &mut Touched) {
        let mut state = self.state.lock();
        let State { window: Some(window), durable, .. } = &mut *state else { return };
        window.acknowledge(number, |position| {
            durable.iter().for_each(|reader| reader.acknowledge(position));
        });
        if self.enter_outbox() {
            touched.to_wake.push(self.owner.clone());
        }
    }

    pub fn attach_durable(self: &Arc<Self>, reader: Reader) {
        self.edit_now(|state| state.durable = Some(reader));
    }

    /// Ends the session after `total` deliveries in all, events included.
    pub fn limit_deliveries(&self, total: u64) {
        self.state.lock().delivery_limit = total;
    }

    /// Whether it has sent all that it ever will.
    pub fn is_spent(&self) -> bool {
        let state = self.state.lock();
        state.delivered >= state.delivery_limit
    }

    /// Drops the backlog and its files. `last_word` is still delivered.
    pub fn close(self: &Arc<Self>, last_word: Option<Event<'static>>) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.closed, true) {
            return;
        }
        state.queue = Queue::new(0);
        state.notices = last_word.into_iter().map(|event| (0, event)).collect();
        (state.picture, state.conflater, state.window) = (Picture::default(), None, None);
        self.owner.outbox.set_timer(self, state.timer.take(), None);
        self.settle(&mut state);
        let (_reader, has_word) = (state.durable.take(), !state.notices.is_empty());
        drop(state);
        if has_word && self.enter_outbox() {
            self.owner.outbox.wake();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    pub fn gauges(&self, now: Millis) -> Gauges {
        let mut state = self.state.lock();
        // Looking must not start a block's clock.
        let backoff = state.backoff;
        let verdict = self.verdict(&mut state, now);
        state.backoff = backoff;
        Gauges {
            buffer_bytes: state.queue.in_memory,
            disk_bytes: state.queue.on_disk,
            messages: state.queue.messages,
            fill: self.sizes.fill(&state.queue),
            is_slow: state.queue.on_disk > 0 || state.queue.in_memory > self.sizes.buffer / 2,
            verdict,
            unacknowledged: state.window.as_ref().map_or(0, Window::unacknowledged),
            dropped: state.dropped,
        }
    }
}

impl State {
    /// Tells the subscriber something, after all that is queued now.
    fn notify(&mut self, event: Event<'static>) {
        let before = self.queue.seal();
        self.notices.push_back((before, event));
    }
}
