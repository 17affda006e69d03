//! The way into a session's backlogs.
//!
//! A session on a single subject uses its connection's shared backlog for whatever can be sent with
//! no further acknowledgement. The rest waits in the session's own, where it holds up no other.

use super::session::{SessionKey, Stream, Terms};
use super::share::{ADDRESS_LEN, Address};
use super::subscriber::Subscriber;
use crate::broker::backlog::{Admission, Backlog, Chunk};
use crate::broker::memory::Charge;
use crate::broker::monitor::Counter;
use crate::broker::options::{Event, Options};
use crate::broker::picture::Sink;
use crate::broker::record::{Record, Run};
use crate::settings::KIB;

/// A conflating session is behind with this much waiting for a full socket, and is given images
/// only below it, so that they are fresh when they are read.
const CONFLATING_BYTES: u64 = 16 * KIB;
/// Any other session is given images while less than this waits.
const IMAGE_BYTES: u64 = 256 * KIB;

pub struct Inlet<'a> {
    pub key: SessionKey,
    pub terms: &'a Terms,
    pub stream: &'a mut Stream,
    pub shared_backlog: &'a mut Backlog,
    pub subscriber: &'a Subscriber,
    pub charge: &'a Charge,
    pub is_writable: bool,
    /// The plain subscription that the records are for.
    pub tag: &'a [u8],
    pub added: &'a mut Added,
}

/// What went through an inlet, for its outbox to follow up.
#[derive(Default)]
pub struct Added {
    pub to_shared: bool,
    pub to_own: bool,
    /// Messages that were turned away, if anything was.
    pub refused: Option<u64>,
    /// Chunks that had to go to make room.
    pub dropped_shared: Vec<Chunk>,
    pub dropped_own: Vec<Chunk>,
}

impl Added {
    #[inline]
    pub fn has_losses(&self) -> bool {
        self.refused.is_some() || !self.dropped_shared.is_empty() || !self.dropped_own.is_empty()
    }
}

impl Inlet<'_> {
    #[inline]
    fn uses_shared_backlog(&self) -> bool {
        self.stream.uses_shared_backlog && self.stream.busy_backlog().is_none()
    }

    #[inline]
    fn goes_to_shared_backlog(&self, record: &Record<'_>) -> bool {
        let window = self.stream.window.as_ref().filter(|_| record.kind.is_message());
        let has_room = window.is_none_or(|window| {
            window.has_room_after(self.stream.shared_messages(), record.message.payload.len())
        });
        has_room && self.uses_shared_backlog()
    }

    /// The backlog whose length says how far behind the session is.
    fn current_backlog(&self) -> Option<&Backlog> {
        if self.uses_shared_backlog() {
            Some(self.shared_backlog)
        } else {
            self.stream.busy_backlog()
        }
    }

    #[inline]
    fn own_backlog(&mut self) -> &mut Backlog {
        self.added.to_own = true;
        self.stream.backlog.get_or_insert_with(|| Box::new(Backlog::new(&self.terms.rules)))
    }

    #[inline(always)]
    fn push_shared(&mut self, record: Record<'_>, pinned: bool) {
        let stream = &mut *self.stream;
        let address =
            Address { slot: self.key.slot, low_id: self.key.id as u32, before: stream.entered };
        self.shared_backlog.queue.push_addressed(&address.to_record(), record, pinned);
        stream.entered.add(record.kind);
        stream.share.end = stream.entered;
        stream.share.last_queued = stream.entered;
        stream.share.last_chunk = self.shared_backlog.queue.open_chunk();
        stream.has_shared_records = true;
        if let Some(window) = stream.window.as_mut().filter(|_| record.kind.is_message()) {
            window.reserved_bytes += record.message.payload.len() as u64;
        }
        self.added.to_shared = true;
    }

    fn push_own(&mut self, record: Record<'_>, pinned: bool) {
        let tag = self.tag;
        self.own_backlog().queue.push(tag, record, pinned);
        self.note_own(record.kind.is_message().into(), record.message.payload.len());
    }

    #[inline]
    fn note_own(&mut self, messages: u64, largest_payload: usize) {
        self.stream.entered.messages += messages;
        if let Some(window) = &mut self.stream.window {
            window.expect(largest_payload);
        }
    }

    #[inline(never)]
    fn put_own(&mut self, record: Record<'_>, persistent: bool) -> bool {
        self.own_backlog();
        let Some(backlog) = &mut self.stream.backlog else { return false };
        let memory = &self.subscriber.shared.memory;
        let len = record.message.record_len();
        match backlog.admit(len, persistent, memory, &mut self.added.dropped_own) {
            Admission::Granted { pinned } => {
                self.push_own(record, pinned);
                true
            }
            Admission::Refused => {
                self.refuse_own(record.kind.is_message().into());
                false
            }
        }
    }

    fn refuse_own(&mut self, messages: u64) {
        self.own_backlog().queue.note_loss(messages);
        self.stream.entered.messages += messages;
        self.stream.extras().dropped += messages;
        *self.added.refused.get_or_insert(0) += messages;
    }

    #[cold]
    fn refuse_shared(&mut self, messages: u64) {
        let entered = &mut self.stream.entered;
        entered.messages += messages;
        entered.marks = entered.marks.wrapping_add((messages == 0).into());
        self.stream.share.end = *entered;
        self.added.to_shared = true;
        *self.added.refused.get_or_insert(0) += messages;
    }

    /// Adds a run at once. Returns false if it has to be added record by record.
    #[inline]
    pub fn put_whole(&mut self, run: &Run<'_>) -> bool {
        if run.persistent || self.stream.uses_shared_backlog {
            return false;
        }
        let (tag, subscriber) = (self.tag, self.subscriber);
        let len = run.records.len() as u64;
        let backlog = self.own_backlog();
        if !backlog.has_room_for_all(len, &subscriber.shared.memory) {
            return false;
        }
        // A backlog is copied together, so that it goes to disk in large blocks.
        let may_share = backlog.queue.on_disk == 0 || len * 2 > backlog.rules.chunk as u64;
        match run.shared.filter(|_| may_share) {
            Some(shared) => backlog.queue.push_shared(tag, shared.clone(), run.messages),
            None => backlog.queue.push_run(tag, run.records, run.messages),
        }
        self.note_own(run.messages, run.largest_payload);
        true
    }

    fn is_window_taken(&self) -> bool {
        let window = self.stream.window.as_ref();
        window.is_some_and(|window| window.is_full_with(self.stream.queued_messages()))
    }

    /// Whether nothing but the length of the shared backlog can keep images from being added.
    pub fn waits_only_for_shared_backlog(&self) -> bool {
        self.uses_shared_backlog() && !self.is_window_taken()
    }
}

/// Whether a backlog is short enough to be given images for a session that `conflates`, or not.
pub fn has_room_for_images(backlog: &Backlog, conflates: bool, subscriber: &Subscriber) -> bool {
    let most = if conflates { CONFLATING_BYTES } else { IMAGE_BYTES };
    backlog.queue.on_disk == 0
        && backlog.queue.bytes() < backlog.read_ahead(&subscriber.shared.memory).min(most)
}

impl Sink for Inlet<'_> {
    #[inline]
    fn options(&self) -> &Options {
        &self.terms.options
    }

    fn may_hear(&self, subject: &[u8]) -> bool {
        self.subscriber.may_hear(subject)
    }

    #[inline(always)]
    fn put(&mut self, record: Record<'_>, persistent: bool) -> bool {
        if !self.goes_to_shared_backlog(&record) {
            return self.put_own(record, persistent);
        }
        let memory = &self.subscriber.shared.memory;
        let len = ADDRESS_LEN + record.message.record_len();
        match self.shared_backlog.admit(len, persistent, memory, &mut self.added.dropped_shared) {
            Admission::Granted { pinned } => {
                self.push_shared(record, pinned);
                true
            }
            Admission::Refused => {
                self.refuse_shared(record.kind.is_message().into());
                false
            }
        }
    }

    fn put_paced(&mut self, record: Record<'_>) {
        if self.goes_to_shared_backlog(&record) {
            self.push_shared(record, false);
        } else {
            self.push_own(record, false);
        }
    }

    fn turn_away(&mut self, messages: u64) {
        if self.uses_shared_backlog() {
            self.refuse_shared(messages);
        } else {
            self.refuse_own(messages);
        }
    }

    fn notify(&mut self, event: Event<'static>) {
        self.stream.notify(event);
    }

    fn note_mending(&mut self) {
        self.stream.extras().mended_after = self.stream.entered.messages;
    }

    fn count_conflated(&mut self) {
        self.subscriber.shared.monitor.add(Counter::Conflated, 1);
    }

    fn is_behind(&self) -> bool {
        let waiting = self.current_backlog().map_or(0, |backlog| backlog.queue.bytes());
        self.is_window_taken()
            || waiting > self.terms.rules.buffer / 4
            || (waiting > CONFLATING_BYTES && !self.is_writable)
    }

    fn has_room(&self) -> bool {
        let conflates = self.terms.options.conflate.is_some();
        let is_short = |backlog| has_room_for_images(backlog, conflates, self.subscriber);
        !self.is_window_taken() && self.current_backlog().is_none_or(is_short)
    }

    fn has_memory(&self) -> bool {
        self.charge.has_room()
    }
}
