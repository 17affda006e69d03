//! Handing what waits in backlogs to the listener.

use slab::Slab;

use super::session::{SessionKey, SessionState, TableAddress};
use super::share::{Address, Count};
use super::subscriber::Subscriber;
use super::turns::Turns;
use super::window::{Ack, Copy, Origin};
use crate::broker::backlog::{Backlog, Counts, Front};
use crate::broker::monitor::Counter;
use crate::broker::options::{EVENT_SUBJECT, Event};
use crate::broker::record::{Kind, Message, Record, Records, Tag};
use crate::cache::convert;
use crate::clock::Millis;
use crate::store::journal::{Next, Position};
use crate::subject;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryKind<'a> {
    Live,
    /// Served by the cache. Its headers say whether it is suspect.
    Image,
    /// The message is this event as a NATS client gets it.
    Event(&'a Event<'a>),
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery<'a> {
    pub session: SessionKey,
    pub tag: &'a [u8],
    pub kind: DeliveryKind<'a>,
    pub message: Message<'a>,
    pub ack: Ack,
    /// How often a durable's message has been delivered before. One stands for "perhaps", and for
    /// any number of deliveries that did not count against it.
    pub repeats: u32,
}

/// Why a pull ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The listener has enough for now.
    Satisfied,
    /// Something will wake the session: an acknowledgement, the disk, or a publisher.
    Waiting,
}

/// A pull goes on until it meets a reason to stop.
type Step = Result<(), Stop>;

/// One pull, with the outbox locked.
pub struct Pull<'a, F> {
    subscriber: &'a Subscriber,
    take: &'a mut F,
    rights_revision: u32,
    /// Only a durable's messages need it.
    now: Millis,
    messages: u64,
    bytes: u64,
}

impl<F> Drop for Pull<'_, F> {
    fn drop(&mut self) {
        if self.messages > 0 {
            self.subscriber.shared.monitor.add(Counter::MessagesOut, self.messages);
            self.subscriber.shared.monitor.add(Counter::BytesOut, self.bytes);
        }
    }
}

impl<'a, F: FnMut(Delivery<'_>) -> bool> Pull<'a, F> {
    pub fn new(subscriber: &'a Subscriber, take: &'a mut F) -> Self {
        let rights_revision = subscriber.rights_revision();
        Self { subscriber, take, rights_revision, now: 0, messages: 0, bytes: 0 }
    }

    /// Delivers what a session has, besides its records in the shared backlog.
    pub fn session(&mut self, slot: u32, session: &mut SessionState, now: Millis) -> Stop {
        self.now = now;
        self.own_backlog(slot, session).err().unwrap_or(Stop::Waiting)
    }

    fn own_backlog(&mut self, slot: u32, session: &mut SessionState) -> Step {
        let stream = &session.stream;
        // `start` promises that the durable exists, also after a crash.
        let awaits_journal =
            stream.must_start && stream.feed().is_some_and(|feed| feed.reader.start().is_none());
        if awaits_journal || stream.deliveries_left() == 0 {
            return Ok(());
        }
        self.notices_before_marks(slot, session)?;
        if session.stream.is_durable() {
            self.returned(slot, session)?;
        }
        if session.stream.has_shared_records {
            return Ok(());
        }
        if session.stream.has_untold_shared_loss() {
            self.notices(slot, session)?;
            if !admits_loss(session) {
                return Ok(());
            }
            self.shared_loss(slot, session, session.stream.share.end)?;
        }
        loop {
            let backlog = session.stream.backlog.as_mut();
            let front = backlog.map_or(Front::Empty, |backlog| backlog.queue.front());
            if matches!(front, Front::Lost | Front::Empty) {
                self.notices(slot, session)?;
            }
            match front {
                Front::Lost if admits_loss(session) => {
                    let backlog = session.stream.backlog.as_mut();
                    let dropped = backlog.map_or(0, |backlog| backlog.queue.take_loss());
                    session.stream.passed.messages += dropped;
                    self.loss(slot, session, dropped)?;
                }
                Front::Lost | Front::OnDisk => return Ok(()),
                Front::Empty => {
                    self.mended(slot, session)?;
                    return self.journal(slot, session, Position::MAX);
                }
                Front::Records(tag, bytes) => {
                    let mut chunk = Reading::new(&bytes, &tag);
                    let step = self.own_records(slot, session, &mut chunk);
                    if let Some(backlog) = &mut session.stream.backlog {
                        chunk.finish(backlog);
                    }
                    step?;
                }
            }
        }
    }

    #[inline]
    fn own_records(
        &mut self,
        slot: u32,
        session: &mut SessionState,
        chunk: &mut Reading<'_>,
    ) -> Step {
        let session_tag = session.tag.clone();
        loop {
            if self.is_simple(session) {
                self.simple_records(slot, session, &session_tag, chunk)?;
            }
            let mut rest = chunk.records.clone();
            let Some(record) = rest.next() else { return Ok(()) };
            self.notices_before(slot, session, record.kind)?;
            if record.kind == Kind::Barrier {
                self.journal(slot, session, record.number())?;
            } else if record.kind.is_message() {
                self.mended(slot, session)?;
                let window = session.stream.window.as_mut();
                if !window.is_none_or(|window| window.admits(record.message.payload.len())) {
                    return Err(Stop::Waiting);
                }
            }
            chunk.records = rest;
            match record.kind {
                Kind::Live | Kind::Image | Kind::Delete => {
                    chunk.read.messages += 1;
                    session.stream.passed.messages += 1;
                    let more = session.stream.queued_messages() > chunk.read.messages;
                    let tag = if chunk.tag.is_empty() { &session_tag } else { chunk.tag };
                    self.queued_message(slot, session, tag, record, more)?;
                }
                Kind::Mark => self.mark(slot, session, record)?,
                Kind::Tag => chunk.tag = record.message.payload,
                Kind::Loss => {
                    chunk.read.lost += record.number();
                    session.stream.passed.messages += record.number();
                    self.loss(slot, session, record.number())?;
                }
                Kind::Barrier | Kind::Address => {}
            }
        }
    }

    /// Whether a session's messages need nothing but to be passed on.
    #[inline]
    fn is_simple(&self, session: &SessionState) -> bool {
        let stream = &session.stream;
        stream.window.is_none()
            && !stream.has_notices()
            && stream.deliveries_left() == u64::MAX
            && session.rights_revision == self.rights_revision
    }

    /// Delivers the live messages at the start of a chunk, for a session that is simple.
    #[inline]
    fn simple_records(
        &mut self,
        slot: u32,
        session: &mut SessionState,
        session_tag: &[u8],
        chunk: &mut Reading<'_>,
    ) -> Step {
        let key = SessionKey { id: session.id, slot };
        let mut tag = if chunk.tag.is_empty() { session_tag } else { chunk.tag };
        let mut records = chunk.records.clone();
        let (mut messages, mut bytes, mut wants_more) = (0, 0, true);
        while wants_more {
            let mut rest = records.clone();
            match rest.next() {
                Some(Record { kind: Kind::Live, message }) => {
                    messages += 1;
                    bytes += message.payload.len() as u64;
                    let (kind, ack) = (DeliveryKind::Live, Ack::Never);
                    let delivery = Delivery { session: key, tag, kind, message, ack, repeats: 0 };
                    wants_more = (self.take)(delivery);
                }
                Some(Record { kind: Kind::Tag, message }) if !message.payload.is_empty() => {
                    chunk.tag = message.payload;
                    tag = message.payload;
                }
                _ => break,
            }
            records = rest;
        }
        chunk.records = records;
        chunk.read.messages += messages;
        session.stream.passed.messages += messages;
        session.stream.delivered += messages;
        self.messages += messages;
        self.bytes += bytes;
        if wants_more { Ok(()) } else { Err(Stop::Satisfied) }
    }

    /// Delivers from the shared backlog. Sessions that then have more to do are added to `turns`.
    /// Its own counts of what was dropped are of no use here, since they do not say whose it was.
    pub fn shared_backlog(
        &mut self,
        backlog: &mut Backlog,
        sessions: &mut Slab<SessionState>,
        turns: &mut Turns,
    ) -> Stop {
        loop {
            match backlog.queue.front() {
                Front::Empty | Front::OnDisk => return Stop::Waiting,
                Front::Lost => _ = backlog.queue.take_loss(),
                Front::Records(_, bytes) => {
                    let mut chunk = Reading::new(&bytes, &[]);
                    let step = self.shared_records(sessions, turns, &mut chunk);
                    chunk.finish(backlog);
                    if let Err(stop) = step {
                        return stop;
                    }
                }
            }
        }
    }

    #[inline]
    fn shared_records(
        &mut self,
        sessions: &mut Slab<SessionState>,
        turns: &mut Turns,
        chunk: &mut Reading<'_>,
    ) -> Step {
        loop {
            let mut rest = chunk.records.clone();
            let Some(first) = rest.next() else { return Ok(()) };
            if first.kind == Kind::Loss {
                chunk.read.lost += first.number();
            }
            let address = Address::read(&first).filter(|_| first.kind == Kind::Address);
            let Some((address, record)) = address.and_then(|address| Some((address, rest.next()?)))
            else {
                chunk.records = rest;
                continue;
            };
            let session = sessions.get_mut(address.slot as usize).filter(|session| {
                let stream = &session.stream;
                session.id as u32 == address.low_id
                    && !stream.is_closed
                    && stream.deliveries_left() > 0
            });
            let Some(session) = session else {
                chunk.pass(rest, &record);
                continue;
            };
            if let Some(next) = rest.clone().next().as_ref().and_then(Address::read) {
                TableAddress::of(session, address.slot).expect(next.slot);
            }
            if address.before != session.stream.passed || session.stream.has_notices() {
                turns.push(address.slot);
                self.catch_up(address, session, &record)?;
            }
            chunk.pass(rest, &record);
            let step = self.shared_record(address.slot, session, record);
            // A window has grown, which a turn of the session's own has it charged for.
            if session.needs_own_turn() || session.stream.window.is_some() {
                turns.push(address.slot);
            }
            step?;
        }
    }

    /// Tells a session what has to go before its next record in the shared backlog.
    #[cold]
    fn catch_up(
        &mut self,
        address: Address,
        session: &mut SessionState,
        next: &Record<'_>,
    ) -> Step {
        if address.before != session.stream.passed {
            self.notices(address.slot, session)?;
            self.shared_loss(address.slot, session, address.before)?;
        }
        self.notices_before(address.slot, session, next.kind)?;
        if next.kind.is_message() { self.mended(address.slot, session) } else { Ok(()) }
    }

    #[inline(always)]
    fn shared_record(&mut self, slot: u32, session: &mut SessionState, record: Record<'_>) -> Step {
        let stream = &mut session.stream;
        stream.passed.add(record.kind);
        stream.has_shared_records = stream.passed != stream.share.last_queued;
        let more = stream.shared_messages() > 0;
        if let Some(window) = &mut stream.window {
            let sent = if record.kind.is_message() { record.message.payload.len() } else { 0 };
            window.reserved_bytes = if more { window.reserved_bytes - sent as u64 } else { 0 };
        }
        if !record.kind.is_message() {
            return self.mark(slot, session, record);
        }
        let tag = Tag::from_slice(&session.tag);
        self.queued_message(slot, session, &tag, record, more)
    }

    /// Tells a session that its records in the shared backlog have been lost up to `end`.
    fn shared_loss(&mut self, slot: u32, session: &mut SessionState, end: Count) -> Step {
        let passed = std::mem::replace(&mut session.stream.passed, end);
        let dropped = end.messages - passed.messages;
        session.stream.extras().dropped += dropped;
        if session.stream.extras().mended_after <= end.messages {
            // No fresh image is queued behind this loss.
            session.owed.lose_single(end.marks != passed.marks);
        }
        self.loss(slot, session, dropped)
    }

    /// Delivers again what a durable's subscriber has given back, and the journal does not have.
    fn returned(&mut self, slot: u32, session: &mut SessionState) -> Step {
        while let Some((feed, window)) = session.stream.feed_and_window() {
            feed.clear_overdue(window);
            let Some(copy) = feed.next_returned(window) else {
                return if feed.has_returned() { Err(Stop::Waiting) } else { Ok(()) };
            };
            let repeats = copy.failures.max(copy.was_seen.into());
            let sent = Copy::new(Record::live(copy.message()), 0);
            let record = Record::live(sent.message());
            let ack = window.send(record.message.payload.len(), Origin::Copy(copy), false);
            let tag = session.tag.clone();
            self.message(slot, session, &tag, record, ack, repeats)?;
        }
        Ok(())
    }

    /// Delivers what the journal has for a durable, up to `position`.
    fn journal(&mut self, slot: u32, session: &mut SessionState, position: Position) -> Step {
        while let Some((feed, window)) = session.stream.feed_and_window() {
            if window.is_full() {
                return Err(Stop::Waiting);
            }
            let next = match feed.reader.next(position, self.now) {
                Next::Message(taken) => taken,
                Next::Lost(dropped) => {
                    self.loss(slot, session, dropped)?;
                    continue;
                }
                Next::Waiting => return Err(Stop::Waiting),
                Next::CaughtUp => break,
            };
            let is_allowed = |record: &Record<'_>| self.subscriber.may_hear(record.message.subject);
            let Some(mut record) = Records(&next.body).next().filter(is_allowed) else {
                feed.reader.pass_over(next.receipt);
                self.loss(slot, session, 1)?;
                continue;
            };
            let mut converted = Vec::new();
            if let format @ Some(_) = session.terms.options.format {
                let Message { subject, payload, .. } = record.message;
                let dictionary = self.subscriber.shared.dictionary_for(subject);
                convert(payload, format, dictionary, &mut Vec::new(), &mut converted);
                record.message.payload = &converted;
            }
            let payload_len = record.message.payload.len();
            if !window.admits(payload_len) {
                feed.reader.put_back(next.receipt);
                return Err(Stop::Waiting);
            }
            let ack = window.send(payload_len, Origin::Stored(next.receipt), next.more);
            let tag = session.tag.clone();
            self.message(
                slot,
                session,
                &tag,
                record,
                ack,
                next.failures.max(next.redelivered.into()),
            )?;
        }
        Ok(())
    }

    /// After the user's rights have changed, what is queued may no longer be allowed.
    #[inline]
    fn allows(&self, session: &SessionState, record: &Record<'_>) -> bool {
        session.rights_revision == self.rights_revision
            || self.subscriber.may_hear(record.message.subject)
    }

    #[inline(always)]
    fn queued_message(
        &mut self,
        slot: u32,
        session: &mut SessionState,
        tag: &[u8],
        record: Record<'_>,
        more: bool,
    ) -> Step {
        if !self.allows(session, &record) {
            return Ok(());
        }
        let is_durable = session.stream.is_durable();
        let ack = session.stream.window.as_mut().map_or(Ack::Never, |window| {
            let origin = match is_durable {
                true => Origin::Copy(Copy::new(record, window.last_sent() + 1)),
                false => Origin::Backlog,
            };
            window.send(record.message.payload.len(), origin, more)
        });
        self.message(slot, session, tag, record, ack, 0)
    }

    #[inline(always)]
    fn message(
        &mut self,
        slot: u32,
        session: &mut SessionState,
        tag: &[u8],
        Record { kind, message }: Record<'_>,
        ack: Ack,
        repeats: u32,
    ) -> Step {
        let kind = if kind == Kind::Image { DeliveryKind::Image } else { DeliveryKind::Live };
        self.messages += 1;
        self.bytes += message.payload.len() as u64;
        let key = SessionKey { id: session.id, slot };
        self.give(session, Delivery { session: key, tag, kind, message, ack, repeats })
    }

    fn mark(&mut self, slot: u32, session: &mut SessionState, record: Record<'_>) -> Step {
        if !self.allows(session, &record) {
            return Ok(());
        }
        let Message { subject, payload: reason, .. } = record.message;
        self.event(slot, session, &Event::mark(subject::text(subject), reason))
    }

    fn loss(&mut self, slot: u32, session: &mut SessionState, dropped: u64) -> Step {
        session.stream.awaits_mended = session.terms.options.images.is_some();
        self.event(slot, session, &Event::Loss { dropped })
    }

    /// Tells the events that go before a record of this kind.
    fn notices_before(&mut self, slot: u32, session: &mut SessionState, next: Kind) -> Step {
        match next {
            Kind::Mark | Kind::Tag => self.notices_before_marks(slot, session),
            _ => self.notices(slot, session),
        }
    }

    /// Tells the events whose place has been reached.
    fn notices(&mut self, slot: u32, session: &mut SessionState) -> Step {
        self.notices_while(slot, session, |_| true)
    }

    /// An event's place counts messages only. So `end-of-images` waits for any marks that are next
    /// in the backlog: they may be about subjects that had no image to send. History's ends wait likewise.
    fn notices_before_marks(&mut self, slot: u32, session: &mut SessionState) -> Step {
        self.notices_while(slot, session, |event| {
            !matches!(event, Event::EndOfImages { .. } | Event::EndOfHistory { .. } | Event::Live)
        })
    }

    fn notices_while(
        &mut self,
        slot: u32,
        session: &mut SessionState,
        may_go: impl Fn(&Event<'_>) -> bool,
    ) -> Step {
        if std::mem::take(&mut session.stream.must_start) {
            let pattern = subject::text(session.owed.pattern()).into_owned().into();
            let created =
                session.stream.feed().is_some_and(|feed| feed.reader.start() == Some(true));
            self.event(slot, session, &Event::Start { pattern, created })?;
        }
        let passed = session.stream.passed.messages;
        while let Some(extras) = &mut session.stream.extras
            && let Some((_, event)) =
                extras.notices.pop_front_if(|(after, event)| *after <= passed && may_go(event))
        {
            session.stream.awaits_mended &= !matches!(event, Event::Start { .. });
            self.event(slot, session, &event)?;
        }
        Ok(())
    }

    /// Says `mended` once the last image that makes up for a loss has been delivered.
    #[inline]
    fn mended(&mut self, slot: u32, session: &mut SessionState) -> Step {
        let stream = &mut session.stream;
        if !stream.awaits_mended || session.owed.has_losses() || stream.replay().is_some() {
            return Ok(());
        }
        if stream.passed.messages < stream.extras().mended_after {
            return Ok(());
        }
        stream.awaits_mended = false;
        stream.extras().mended_after = 0;
        self.event(slot, session, &Event::Mended)
    }

    #[inline(never)]
    fn event(&mut self, slot: u32, session: &mut SessionState, event: &Event<'_>) -> Step {
        if !session.terms.hears_events {
            return Ok(());
        }
        session.stream.events = session.stream.events.saturating_add(1);
        let (tag, json) = (session.tag.clone(), event.to_json());
        let delivery = Delivery {
            session: SessionKey { id: session.id, slot },
            tag: &tag,
            kind: DeliveryKind::Event(event),
            message: Message::new(EVENT_SUBJECT, &json),
            ack: Ack::Never,
            repeats: 0,
        };
        self.give(session, delivery)
    }

    #[inline(always)]
    fn give(&mut self, session: &mut SessionState, delivery: Delivery<'_>) -> Step {
        session.stream.delivered += 1;
        let wants_more = (self.take)(delivery);
        if wants_more && session.stream.deliveries_left() > 0 {
            Ok(())
        } else {
            Err(Stop::Satisfied)
        }
    }
}

fn admits_loss(session: &mut SessionState) -> bool {
    session.stream.window.as_mut().is_none_or(|window| window.admits_loss())
}

/// The front chunk of a backlog, while it is being read.
struct Reading<'a> {
    len: usize,
    records: Records<'a>,
    /// The plain subscription that the next record is for.
    tag: &'a [u8],
    read: Counts,
}

impl<'a> Reading<'a> {
    fn new(bytes: &'a [u8], tag: &'a [u8]) -> Self {
        Self { len: bytes.len(), records: Records(bytes), tag, read: Counts::default() }
    }

    #[inline]
    fn pass(&mut self, rest: Records<'a>, record: &Record<'_>) {
        self.records = rest;
        self.read.messages += u64::from(record.kind.is_message());
    }

    fn finish(self, backlog: &mut Backlog) {
        backlog.queue.consume(
            self.len - self.records.0.len(),
            self.read,
            Tag::from_slice(self.tag),
        );
    }
}
