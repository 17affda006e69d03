//! All sessions of one connection, with their backlogs and their turns. This is the state behind
//! an outbox's lock. It reads no clock and does no I/O: it notes what its driver is to do.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::json;
use slab::Slab;

use super::inlet::{Added, Inlet, has_room_for_images};
use super::pull::{Delivery, Pull, Stop};
use super::session::{SessionKey, SessionState, Stream, Terms};
use super::subscriber::Subscriber;
use super::turns::{SHARED, Turns};
use crate::broker::backlog::{Backlog, Body, Chunk, Hold, Rules, Urgency, Verdict};
use crate::broker::memory::{Charge, Usage};
use crate::broker::options::Event;
use crate::broker::picture::{Owed, Sink};
use crate::broker::record::Tag;
use crate::clock::Millis;
use crate::settings::MIB;

/// Sessions that are woken together when the shared backlog has room for images again.
const WOKEN_FOR_ROOM: usize = 256;
/// How long a session waits with its images while the spill thread is behind.
const DISK_PATIENCE: Millis = 5;
/// A connection that holds this much which cannot be spilled has its windows closed early when
/// memory is short. Ordinary use stays far below it.
const GREEDY_BYTES: u64 = 4 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BacklogId {
    Shared,
    Own(SessionKey),
}

/// Who adds to a backlog, as far as that decides whether it has to wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct Publisher {
    /// It never waits for its own sessions. The broker itself is 0.
    pub connection: u64,
    pub never_backs_off: bool,
}

/// A session's state, for reports. One in the shared backlog is shown with all of that.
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

pub struct Sessions {
    pub subscriber: Arc<Subscriber>,
    pub slab: Slab<SessionState>,
    pub shared_backlog: Backlog,
    /// The slot of the session that last added to the shared backlog, which its events name.
    pub last_sharer: u32,
    /// Chunks have been dropped from the shared backlog, none of them after this one.
    shared_lost_until: Option<u64>,
    pub ready: Turns,
    /// They owe images, and the shared backlog is too long for more.
    wanting_room: Turns,
    /// By time and slot.
    timers: BTreeSet<(Millis, u32)>,
    charge: Charge,
    added: Added,
    /// For the driver to pass to the spill thread.
    pub disk_requests: Vec<(BacklogId, Urgency)>,
    /// Subscriptions that have had the count of their unsubscribe.
    pub spent: Vec<Tag>,
}

impl Sessions {
    pub fn new(subscriber: Arc<Subscriber>, rules: &Arc<Rules>) -> Self {
        Self {
            charge: Charge::new(&subscriber.shared.memory),
            subscriber,
            slab: Slab::with_capacity(1),
            shared_backlog: Backlog::new(rules),
            last_sharer: 0,
            shared_lost_until: None,
            ready: Turns::default(),
            wanting_room: Turns::default(),
            timers: BTreeSet::new(),
            added: Added::default(),
            disk_requests: Vec::new(),
            spent: Vec::new(),
        }
    }

    /// Adds a session. With a `pattern` it says `start`, and sends the images if it takes them.
    pub fn open(
        &mut self,
        id: u64,
        tag: Tag,
        terms: Arc<Terms>,
        pattern: &[u8],
        shares: bool,
    ) -> SessionKey {
        let must_start = terms.hears_events && !pattern.is_empty();
        let slot = self.slab.insert(SessionState {
            id,
            tag,
            owed: Owed::new(
                pattern,
                terms.options.images.is_some() && terms.options.from.is_none(),
            ),
            stream: Stream { must_start, uses_shared_backlog: shares, ..Stream::new(&terms) },
            terms,
            charged: 0,
            rights_revision: self.subscriber.rights_revision(),
        }) as u32;
        if must_start {
            self.ready.push(slot);
        }
        SessionKey { id, slot }
    }

    #[inline]
    pub fn get(&self, key: SessionKey) -> Option<&SessionState> {
        self.slab.get(key.slot as usize).filter(|session| session.id == { key.id })
    }

    /// A session that has not been closed.
    #[inline]
    pub fn live(&mut self, key: SessionKey) -> Option<&mut SessionState> {
        let session = self.slab.get_mut(key.slot as usize)?;
        (session.id == { key.id } && !session.stream.is_closed).then_some(session)
    }

    /// Ends a session and returns what it held, to be dropped once the lock is free. It stays in
    /// its slot until [`Self::remove`], and still delivers `last_word`.
    pub fn close(&mut self, key: SessionKey, last_word: Option<Event<'static>>) -> Option<Stream> {
        let session = self.live(key)?;
        let Stream { delivered, events, .. } = session.stream;
        let closed = Stream { is_closed: true, delivered, events, ..Stream::default() };
        let old = std::mem::replace(&mut session.stream, closed);
        old.replay().inspect(|replay| replay.notify_one());
        session.owed.reset(false);
        if let Some(event) = last_word {
            session.stream.notify(event);
            self.ready.push(key.slot);
        }
        if let Some(backlog) = &old.backlog {
            self.charge.replace(backlog.usage, Usage::default());
        }
        if let Some(due) = old.extras.as_ref().and_then(|extras| extras.timer) {
            self.timers.remove(&(due, key.slot));
        }
        self.settle_session(key.slot);
        Some(old)
    }

    pub fn remove(&mut self, key: SessionKey) -> Option<Stream> {
        if let Some(session) = self.get(key).filter(|session| self.is_behind(session)) {
            self.raise_closed(Some(session), session.stream.queued_messages(), "unsubscribed");
        }
        let old = self.close(key, None);
        if self.get(key).is_some() {
            self.slab.remove(key.slot as usize);
        }
        old
    }

    /// Whether ending a session would discard a long backlog. What a durable holds is not lost.
    fn is_behind(&self, session: &SessionState) -> bool {
        let stream = &session.stream;
        (stream.has_shared_records && self.shared_backlog.is_slow())
            || stream.backlog.as_ref().is_some_and(|backlog| backlog.is_slow())
    }

    /// Raises the event for a connection that has ended, if it was behind or an admin closed it.
    pub fn note_end(&self, is_by_admin: bool) {
        let all = || self.slab.iter().map(|(_, session)| session);
        if is_by_admin || all().any(|session| self.is_behind(session)) {
            let worst = all().max_by_key(|session| session.stream.queued_messages());
            let undelivered = all().map(|session| session.stream.queued_messages()).sum();
            self.raise_closed(
                worst,
                undelivered,
                if is_by_admin { "admin" } else { "disconnected" },
            );
        }
    }

    #[cold]
    fn raise_closed(&self, session: Option<&SessionState>, undelivered: u64, cause: &str) {
        let detail = || json!({"undelivered": undelivered, "cause": cause});
        self.subscriber
            .shared
            .monitor
            .raise("closed", || self.subscriber.describe(session, detail()));
    }

    /// Lets `change` add to a session's backlogs, and sees to all that follows from that. Returns
    /// its result, and the backlog that grew.
    #[inline(always)]
    pub fn edit<T>(
        &mut self,
        key: SessionKey,
        tag: &[u8],
        is_writable: bool,
        change: impl FnOnce(&mut Owed, &mut Inlet<'_>) -> T,
    ) -> Option<(T, Option<BacklogId>)> {
        let session = self.slab.get_mut(key.slot as usize)?;
        if session.id != { key.id } || session.stream.is_closed {
            return None;
        }
        let mut inlet = Inlet {
            key,
            terms: &session.terms,
            stream: &mut session.stream,
            shared_backlog: &mut self.shared_backlog,
            subscriber: &self.subscriber,
            charge: &self.charge,
            is_writable,
            tag,
            added: &mut self.added,
        };
        let result = change(&mut session.owed, &mut inlet);
        let to_own = std::mem::take(&mut self.added.to_own);
        let to_shared = std::mem::take(&mut self.added.to_shared);
        let needs_own_turn = to_own || session.needs_own_turn();
        if self.added.has_losses() {
            self.note_losses(key.slot);
        }
        if needs_own_turn {
            self.settle_session(key.slot);
            self.ready.push(key.slot);
        }
        if to_shared {
            self.last_sharer = key.slot;
            self.settle_shared();
            self.ready.push(SHARED);
        }
        let grown =
            if to_own { Some(BacklogId::Own(key)) } else { to_shared.then_some(BacklogId::Shared) };
        Some((result, grown))
    }

    #[cold]
    fn note_losses(&mut self, slot: u32) {
        let Added { refused, dropped_shared, dropped_own, .. } = std::mem::take(&mut self.added);
        let session = &self.slab[slot as usize];
        let own = BacklogId::Own(SessionKey { id: session.id, slot });
        if let Some(messages) = refused {
            self.subscriber.count_drop(Some(session), messages, "queue-full");
        }
        for chunk in dropped_own {
            self.note_dropped(own, &chunk, "queue-full");
        }
        for chunk in dropped_shared {
            self.note_dropped(BacklogId::Shared, &chunk, "queue-full");
        }
    }

    /// Counts a chunk that was dropped from a backlog, and has its subjects mended.
    pub fn note_dropped(&mut self, from: BacklogId, chunk: &Chunk, cause: &str) {
        let slot = self.slot_of(from);
        self.subscriber.count_drop(self.slab.get(slot), chunk.counts.messages, cause);
        let (BacklogId::Own(_), Some(session)) = (from, self.slab.get_mut(slot)) else {
            self.shared_lost_until = Some(self.shared_backlog.queue.open_chunk());
            return;
        };
        session.stream.extras().dropped += chunk.counts.messages;
        match &chunk.body {
            Body::Memory { bytes, .. } => session.owed.lose_records(bytes, self.charge.has_room()),
            Body::Disk(_) => session.owed.lose_spilled(),
        }
    }

    /// The slot of the session that events about a backlog name.
    pub fn slot_of(&self, backlog: BacklogId) -> usize {
        match backlog {
            BacklogId::Shared => self.last_sharer as usize,
            BacklogId::Own(key) => key.slot as usize,
        }
    }

    #[inline]
    pub fn backlog(&mut self, id: BacklogId) -> Option<&mut Backlog> {
        match id {
            BacklogId::Shared => Some(&mut self.shared_backlog),
            BacklogId::Own(key) => self.live(key)?.stream.backlog.as_deref_mut(),
        }
    }

    /// Whether any session may have something in a backlog of its own.
    pub fn has_own_backlogs(&self) -> bool {
        let shared = self.shared_backlog.usage;
        self.charge.queues() > shared.queues || self.charge.fixed() > shared.fixed
    }

    pub fn has_memory(&self) -> bool {
        self.charge.has_room()
    }

    /// Brings the memory totals, the back-off and the spill thread up to date with a backlog.
    pub fn settle(&mut self, id: BacklogId) {
        match id {
            BacklogId::Shared => self.settle_shared(),
            BacklogId::Own(key) if self.get(key).is_some() => self.settle_session(key.slot),
            BacklogId::Own(_) => {}
        }
    }

    #[inline(always)]
    fn settle_shared(&mut self) {
        self.settle_backlog(BacklogId::Shared);
    }

    fn settle_session(&mut self, slot: u32) {
        let id = self.slab[slot as usize].id;
        self.settle_backlog(BacklogId::Own(SessionKey { id, slot }));
        let session = &mut self.slab[slot as usize];
        let bytes = session.tidy().try_into().unwrap_or(u32::MAX);
        let old = std::mem::replace(&mut session.charged, bytes);
        if old != bytes {
            let usage = |bytes: u32| Usage { fixed: bytes.into(), ..Usage::default() };
            self.charge.replace(usage(old), usage(bytes));
        }
        if let Some(window) = &mut session.stream.window {
            window.is_short_of_memory =
                self.charge.fixed() > GREEDY_BYTES && !self.charge.has_room();
        }
    }

    #[inline(always)]
    fn settle_backlog(&mut self, id: BacklogId) {
        let backlog = match id {
            BacklogId::Shared => Some(&mut self.shared_backlog),
            BacklogId::Own(key) => self.slab[key.slot as usize].stream.backlog.as_deref_mut(),
        };
        let Some(backlog) = backlog else { return };
        let (usage, overflow) = backlog.measure(&self.subscriber.shared.memory);
        self.charge.replace(std::mem::replace(&mut backlog.usage, usage), usage);
        let has_been_slow = backlog.is_spilling || backlog.is_slowing;
        if let Some(urgency) = overflow {
            self.request_disk(id, urgency);
        }
        if has_been_slow {
            self.note_recovery(id);
        }
    }

    fn request_disk(&mut self, id: BacklogId, urgency: Urgency) {
        if let Some(backlog) = self.backlog(id).filter(|backlog| backlog.requested < Some(urgency))
        {
            backlog.requested = Some(urgency);
            self.disk_requests.push((id, urgency));
        }
    }

    fn note_recovery(&mut self, id: BacklogId) {
        let slot = self.slot_of(id);
        let Some(backlog) = self.backlog(id) else { return };
        let stops_slowing = backlog.stops_slowing();
        let has_drained = backlog.queue.on_disk == 0 && std::mem::take(&mut backlog.is_spilling);
        if stops_slowing {
            self.subscriber.raise_state("backoff", "off", self.slab.get(slot));
        }
        if has_drained {
            self.subscriber.raise_state("spill", "drained", self.slab.get(slot));
            if id != BacklogId::Shared {
                self.slab[slot].owed.forget_spilled();
            }
        }
    }

    /// Whether a publisher that added to a backlog for `key` must pause. With `may_wait_for_writer`
    /// it also stands back for a writer that would send at once if it ran.
    #[inline]
    pub fn hold(
        &mut self,
        (id, key): (BacklogId, SessionKey),
        by: Publisher,
        now: Millis,
        may_wait_for_writer: bool,
    ) -> Option<Hold> {
        let memory = &self.subscriber.shared.memory;
        let backlog = match id {
            BacklogId::Shared => &self.shared_backlog,
            BacklogId::Own(key) => self.get(key)?.stream.backlog.as_deref()?,
        };
        if backlog.is_light(memory) {
            return None;
        }
        let session = self.get(key)?;
        let stream = &session.stream;
        let is_read = id == BacklogId::Shared || !(stream.is_durable() || stream.is_window_full());
        if may_wait_for_writer && backlog.queue.on_disk == 0 && is_read {
            return Some(Hold::Writer);
        }
        if backlog.usage.unwritten > 0 && memory.waits_for_disk() {
            return Some(Hold::Disk);
        }
        let conflates = session.terms.options.conflate.is_some();
        if by.never_backs_off || by.connection == self.subscriber.connection || conflates {
            return None;
        }
        let backlog = self.backlog(id)?;
        let verdict = Some(backlog.verdict(now)).filter(|&verdict| verdict != Verdict::Go)?;
        if !std::mem::replace(&mut backlog.is_slowing, true) {
            self.subscriber.raise_state("backoff", "on", self.get(key));
        }
        Some(Hold::Backoff(verdict))
    }

    /// Has the upkeep remove a subscription that has had the count of its unsubscribe.
    pub fn note_spent(&mut self, tag: Tag) {
        if self.spent.is_empty() {
            let with_spent = &self.subscriber.shared.with_spent_subscriptions;
            with_spent.lock().insert(self.subscriber.connection);
        }
        self.spent.push(tag);
    }

    pub fn first_timer(&self) -> Option<Millis> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// The slot whose turn it is, which may be [`SHARED`].
    #[inline]
    pub fn next_turn(&mut self, now: Millis) -> Option<u32> {
        while let Some(&(_, slot)) = self.timers.first().filter(|&&(due, _)| due <= now) {
            self.set_timer(slot, None);
            self.ready.push(slot);
        }
        let is_there = |slot: &u32| *slot == SHARED || self.slab.contains(*slot as usize);
        std::iter::from_fn(|| self.ready.pop()).find(is_there)
    }

    fn set_timer(&mut self, slot: u32, due: Option<Millis>) {
        let stream = &mut self.slab[slot as usize].stream;
        let old = stream.extras.as_ref().and_then(|extras| extras.timer);
        if old != due {
            stream.extras().timer = due;
            if let Some(old) = old {
                self.timers.remove(&(old, slot));
            }
            self.timers.extend(due.map(|due| (due, slot)));
        }
    }

    /// Whether a session has images or conflated messages to send, and room for them now. If it
    /// lacks only time or room, it gets a turn when that has come.
    pub fn wants_refill(&mut self, key: SessionKey, now: Millis) -> bool {
        let Some(session) = self
            .live(key)
            .filter(|session| !session.owed.is_nothing() && session.stream.deliveries_left() > 0)
        else {
            return false;
        };
        let turn = session.owed.next_turn();
        let is_due = session.owed.has_images_to_send() || turn.is_some_and(|due| due <= now);
        let waits_for_disk = is_due && self.charge.waits_for_disk();
        let timer = if waits_for_disk { Some(now + DISK_PATIENCE) } else { turn };
        self.set_timer(key.slot, timer.filter(|&due| due > now));
        if !is_due || waits_for_disk {
            return false;
        }
        let session = &mut self.slab[key.slot as usize];
        if session.owed.seeks_next_image() {
            return true;
        }
        let inlet = Inlet {
            key,
            terms: &session.terms,
            stream: &mut session.stream,
            shared_backlog: &mut self.shared_backlog,
            subscriber: &self.subscriber,
            charge: &self.charge,
            is_writable: true,
            tag: &[],
            added: &mut self.added,
        };
        if !inlet.has_room() && inlet.waits_only_for_shared_backlog() {
            self.wanting_room.push(key.slot);
        }
        inlet.has_room()
    }

    /// Delivers what a session has, besides its records in the shared backlog.
    pub fn pull_session(
        &mut self,
        key: SessionKey,
        now: Millis,
        take: &mut impl FnMut(Delivery<'_>) -> bool,
    ) -> Stop {
        let session =
            self.slab.get_mut(key.slot as usize).filter(|session| session.id == { key.id });
        let Some(session) = session else { return Stop::Waiting };
        let stop = Pull::new(&self.subscriber, take).session(key.slot, session, now);
        session.stream.replay().inspect(|replay| replay.notify_one());
        if session.stream.deliveries_left() == 0 {
            let tag = session.tag.clone();
            self.note_spent(tag);
            return stop;
        }
        if !session.stream.is_window_full() {
            self.read_ahead(BacklogId::Own(key));
        }
        self.settle_session(key.slot);
        stop
    }

    pub fn pull_shared(&mut self, take: &mut impl FnMut(Delivery<'_>) -> bool) -> Stop {
        let Self { subscriber, shared_backlog, slab, ready, .. } = self;
        let stop = Pull::new(subscriber, take).shared_backlog(shared_backlog, slab, ready);
        if self.shared_lost_until.is_some() {
            self.find_lost_ends();
        }
        self.read_ahead(BacklogId::Shared);
        self.settle_shared();
        if !self.wanting_room.is_empty()
            && has_room_for_images(&self.shared_backlog, false, &self.subscriber)
        {
            for slot in std::iter::from_fn(|| self.wanting_room.pop()).take(WOKEN_FOR_ROOM) {
                self.ready.push(slot);
            }
            self.ready.push(SHARED);
        }
        stop
    }

    /// Finds the sessions whose last record in the shared backlog was in a chunk that was dropped.
    /// No later record will tell them of it.
    fn find_lost_ends(&mut self) {
        let queue = &self.shared_backlog.queue;
        for (slot, SessionState { stream, .. }) in &mut self.slab {
            if stream.has_shared_records && stream.share.last_chunk < queue.first_chunk() {
                stream.has_shared_records = false;
                if let Some(window) = &mut stream.window {
                    window.reserved_bytes = 0;
                }
                self.ready.push(slot as u32);
            }
        }
        self.shared_lost_until.take_if(|until| *until <= queue.first_chunk());
    }

    fn read_ahead(&mut self, id: BacklogId) {
        if self.backlog(id).is_none_or(|backlog| backlog.queue.on_disk == 0) {
            return;
        }
        let memory = self.subscriber.shared.memory.clone();
        let Some(backlog) = self.backlog(id) else { return };
        if backlog.queue.to_read(backlog.read_ahead(&memory).div_ceil(2)).is_some() {
            backlog.wants_more = true;
            self.request_disk(id, Urgency::Now);
        }
    }

    pub fn gauges(&self, session: &SessionState, now: Millis) -> Gauges {
        let stream = &session.stream;
        let shared = stream.has_shared_records.then_some(&self.shared_backlog);
        let backlogs = || shared.into_iter().chain(stream.backlog.as_deref());
        let fullest = backlogs().max_by(|a, b| a.fill().total_cmp(&b.fill()));
        let slowing = fullest.filter(|_| session.terms.options.conflate.is_none());
        let untold = stream.share.end.messages.saturating_sub(stream.passed.messages);
        let unacknowledged = stream.window.as_ref().map_or(0, |window| window.unacknowledged());
        let arrears = stream.feed().map(|feed| feed.reader.arrears()).unwrap_or_default();
        Gauges {
            buffer_bytes: backlogs().map(|backlog| backlog.queue.in_memory).sum(),
            disk_bytes: backlogs().map(|backlog| backlog.queue.on_disk).sum(),
            messages: stream.queued_messages()
                + arrears.messages.saturating_sub(unacknowledged as u64),
            fill: fullest.map_or(0.0, Backlog::fill),
            is_slow: backlogs().any(Backlog::is_slow)
                || arrears.bytes > session.terms.rules.flow.max_connection_buffer_size / 2,
            verdict: slowing.map_or(Verdict::Go, |backlog| backlog.likely_verdict(now)),
            unacknowledged,
            dropped: stream.extras.as_ref().map_or(0, |extras| extras.dropped)
                + (untold - stream.shared_messages()),
        }
    }
}
