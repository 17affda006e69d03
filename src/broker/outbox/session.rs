//! A session's state. Its connection's outbox owns it, and it has no lock of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::Notify;

use super::feed::DurableFeed;
use super::share::{Count, Share};
use super::window::Window;
use crate::broker::backlog::{Backlog, Rules};
use crate::broker::options::{Event, Options};
use crate::broker::picture::Owed;
use crate::broker::record::Tag;
use crate::clock::Millis;
use crate::prefetch::prefetch_value;
use crate::store::journal::Outcome;
use crate::subject;

/// Names a session within its connection. A slot is used again, and an id never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(Rust, packed(4))]
pub struct SessionKey {
    pub id: u64,
    pub slot: u32,
}

/// What a session was opened with, besides its pattern. Sessions with the same share one.
#[derive(Debug)]
pub struct Terms {
    /// The session's name in reports, as far as its pattern: `$SUB.image.`, say.
    pub prefix: String,
    pub options: Options,
    /// Plain subscriptions are told none.
    pub hears_events: bool,
    pub rules: Arc<Rules>,
}

impl Terms {
    pub fn plain(rules: &Arc<Rules>) -> Arc<Self> {
        Self::new(String::new(), None, rules)
    }

    pub fn new(prefix: String, options: Option<Options>, rules: &Arc<Rules>) -> Arc<Self> {
        let hears_events = options.is_some();
        let options = options.unwrap_or_default();
        Arc::new(Self { prefix, options, hears_events, rules: rules.clone() })
    }

    pub fn label(&self, pattern: &[u8]) -> String {
        format!("{}{}", self.prefix, subject::text(pattern))
    }
}

/// Something that collects records for a session before it passes them on.
pub trait Upstream: Send + Sync {
    /// Passes on what it has. This is called before an image is queued, with its shard locked.
    fn flush(&self);
}

pub struct SessionState {
    pub id: u64,
    pub tag: Tag,
    pub terms: Arc<Terms>,
    pub owed: Owed,
    pub stream: Stream,
    /// The bytes that it was last charged, besides its backlog's.
    pub charged: u32,
    /// The low half of the revision of the user's rights that it began under.
    pub rights_revision: u32,
}

/// What is on its way to a session's subscriber: first its part of the shared backlog, then its own.
#[derive(Default)]
pub struct Stream {
    /// Records that were queued or dropped, and those that were since delivered or told as lost.
    /// Marks are counted in the shared backlog only.
    pub entered: Count,
    pub passed: Count,
    pub share: Share,
    pub uses_shared_backlog: bool,
    pub has_shared_records: bool,
    pub backlog: Option<Box<Backlog>>,
    pub window: Option<Box<Window>>,
    pub extras: Option<Box<Extras>>,
    /// Deliveries so far, events included.
    pub delivered: u64,
    pub events: u32,
    pub must_start: bool,
    /// It has been told of a loss, and not yet that it is mended.
    pub awaits_mended: bool,
    pub is_closed: bool,
}

/// What most sessions, most of the time, have none of.
#[derive(Default)]
pub struct Extras {
    /// Events that are never dropped, each with the number of messages that go before it.
    pub notices: VecDeque<(u64, Event<'static>)>,
    /// The number of messages that go before `mended`.
    pub mended_after: u64,
    pub dropped: u64,
    /// The count at which an unsubscribe takes effect.
    pub delivery_limit: Option<u64>,
    pub timer: Option<Millis>,
    pub upstream: Option<Arc<dyn Upstream>>,
    pub durable: Option<Box<DurableFeed>>,
    /// Until the session is live, history fills it. This tells that there may be room for more.
    pub replay: Option<Arc<Notify>>,
}

impl Extras {
    fn is_empty(&self) -> bool {
        self.notices.is_empty()
            && (self.mended_after, self.dropped) == (0, 0)
            && self.delivery_limit.is_none()
            && self.timer.is_none()
            && self.upstream.is_none()
            && self.durable.is_none()
            && self.replay.is_none()
    }
}

impl Stream {
    pub fn new(terms: &Terms) -> Self {
        let window = |limits| Box::new(Window::new(limits, terms.rules.flow.dups_ok_batch_size));
        Self { window: terms.options.ack.map(window), ..Self::default() }
    }

    pub fn feed(&self) -> Option<&DurableFeed> {
        self.extras.as_ref()?.durable.as_deref()
    }

    /// A durable's session always has a window.
    pub fn feed_and_window(&mut self) -> Option<(&mut DurableFeed, &mut Window)> {
        self.extras.as_mut()?.durable.as_deref_mut().zip(self.window.as_deref_mut())
    }

    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Tells the subscriber something, after all the messages that are queued now.
    pub fn notify(&mut self, event: Event<'static>) {
        let after = self.entered.messages;
        let notices = &mut self.extras().notices;
        notices.reserve_exact(usize::from(notices.is_empty()));
        notices.push_back((after, event));
    }

    /// Whether some event is due, or will be, that is not in a backlog.
    #[inline]
    pub fn has_notices(&self) -> bool {
        self.must_start
            || self.awaits_mended
            || self.extras.as_ref().is_some_and(|extras| !extras.notices.is_empty())
    }

    #[inline]
    pub fn deliveries_left(&self) -> u64 {
        let limit = self.extras.as_ref().and_then(|extras| extras.delivery_limit);
        limit.map_or(u64::MAX, |limit| limit.saturating_sub(self.delivered))
    }

    pub fn replay(&self) -> Option<&Arc<Notify>> {
        self.extras.as_ref()?.replay.as_ref()
    }

    pub fn is_durable(&self) -> bool {
        self.feed().is_some()
    }

    /// Its own backlog, unless that has nothing for the subscriber.
    #[inline]
    pub fn busy_backlog(&self) -> Option<&Backlog> {
        self.backlog.as_deref().filter(|backlog| !backlog.queue.is_clear())
    }

    /// At most how many of its messages are in the shared backlog.
    #[inline]
    pub fn shared_messages(&self) -> u64 {
        match self.has_shared_records {
            true => self.share.last_queued.messages - self.passed.messages,
            false => 0,
        }
    }

    pub fn queued_messages(&self) -> u64 {
        self.shared_messages() + self.backlog.as_ref().map_or(0, |own| own.queue.messages)
    }

    /// Whether records that were meant for the shared backlog are neither there nor told as lost.
    #[inline]
    pub fn has_untold_shared_loss(&self) -> bool {
        let Count { messages, marks } = self.share.end;
        !self.has_shared_records && (self.passed.messages < messages || self.passed.marks != marks)
    }

    pub fn is_window_full(&self) -> bool {
        self.window.as_ref().is_some_and(|window| window.is_full())
    }
}

/// Where a connection's table of sessions was last seen. It serves only to fetch them ahead, so it
/// may be out of date.
#[derive(Clone, Copy)]
pub struct TableAddress(pub usize);

impl TableAddress {
    #[inline(always)]
    pub fn of(session: &SessionState, slot: u32) -> Self {
        Self(std::ptr::from_ref(session).addr() - slot as usize * size_of::<SessionState>())
    }

    /// Starts to fetch the session in `slot` from memory.
    #[inline(always)]
    pub fn expect(self, slot: u32) {
        let first = std::ptr::without_provenance::<SessionState>(self.0);
        prefetch_value(first.wrapping_add(slot as usize));
    }
}

impl SessionState {
    pub fn label(&self) -> String {
        self.terms.label(self.owed.pattern())
    }

    /// Takes the subscriber's word on a delivery. Without a durable, any word acknowledges it.
    pub fn settle(&mut self, number: u64, outcome: Outcome, now: Millis) {
        if let Some((feed, window)) = self.stream.feed_and_window() {
            feed.settle(window, (number, outcome), &self.terms.options, now);
        } else if let Some(window) = &mut self.stream.window {
            window.remove(number, |_, _| {});
        }
    }

    /// Whether it has anything to do that a pull of the shared backlog does not see to.
    #[inline]
    pub fn needs_own_turn(&self) -> bool {
        let stream = &self.stream;
        stream.has_notices()
            || !self.owed.is_nothing()
            || stream.has_untold_shared_loss()
            || (!stream.has_shared_records && stream.busy_backlog().is_some())
            || stream.deliveries_left() == 0
    }

    /// Frees what is empty, and returns the memory that the rest takes beyond its backlog's.
    #[inline]
    pub fn tidy(&mut self) -> usize {
        let stream = &mut self.stream;
        stream.extras.take_if(|extras| extras.is_empty());
        let mut bytes = self.owed.tidy()
            + stream.window.as_ref().map_or(0, |window| window.bytes())
            + stream.feed().map_or(0, DurableFeed::bytes);
        if stream.uses_shared_backlog {
            stream.backlog.take_if(|backlog| backlog.is_idle());
            bytes += stream.backlog.as_ref().map_or(0, |_| size_of::<Backlog>());
        }
        bytes
    }
}
