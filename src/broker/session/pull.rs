//! Handing a session's queue to its listener.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::queue::{Counts, Front};
use super::window::{Ack, Window};
use super::{Session, State};
use crate::broker::monitor::Counter;
use crate::broker::options::{EVENT_SUBJECT, Event};
use crate::broker::record::{Kind, Message, Record, Records};
use crate::cache::convert;
use crate::clock::Millis;
use crate::store::journal::{Next, Position};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryKind {
    Live,
    /// Served by the cache. Its headers say whether it is suspect.
    Image,
    /// The payload is an [`Event`] as JSON.
    Event,
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery<'a> {
    pub tag: &'a [u8],
    pub kind: DeliveryKind,
    pub message: Message<'a>,
    pub ack: Ack,
    /// A durable's message that may have been delivered before.
    pub redelivered: bool,
}

/// Why a pull ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    /// The listener has enough for now.
    Satisfied,
    /// Something will wake the session: an acknowledgement, the disk, or a publisher.
    Waiting,
}

/// One pull, with the session locked.
struct Pull<'a, F> {
    session: &'a Session,
    take: F,
    /// The user's rights have changed, so what is queued may no longer be allowed.
    recheck_rights: bool,
    /// Deliveries that may still be made.
    left: u64,
    messages: u64,
    bytes: u64,
}

impl Session {
    /// Passes deliveries to `take`, in order, until it returns false or none is ready. It runs
    /// with the session locked, so it must not call the broker.
    ///
    /// Returns whether more may be ready. The listener then pulls again when it can: the session
    /// does not come up in the outbox for that unless it is passed to [`Self::requeue`].
    pub fn pull(self: &Arc<Self>, now: Millis, take: impl FnMut(Delivery<'_>) -> bool) -> bool {
        if self.options.is_some() {
            self.refill(now);
        }
        let state = &mut *self.state.lock();
        let left = state.delivery_limit.saturating_sub(state.delivered);
        let recheck_rights = self.owner.account.revision.load(Relaxed) != self.rights_revision;
        let mut pull = Pull { session: self, take, recheck_rights, left, messages: 0, bytes: 0 };
        let stop = if left == 0 { Stop::Waiting } else { pull.run(state).unwrap_err() };
        state.delivered += left - pull.left;
        if pull.messages > 0 {
            self.shared().monitor.add(Counter::MessagesOut, pull.messages);
            self.shared().monitor.add(Counter::BytesOut, pull.bytes);
        }
        let can_take_more = !state.window.as_ref().is_some_and(Window::is_full);
        if can_take_more && state.queue.to_read(self.read_ahead().div_ceil(2)).is_some() {
            state.wants_more = true;
            self.request_spill(state, true);
        }
        self.settle(state);
        pull.left > 0 && (self.has_refill_waiting(state, now) || stop == Stop::Satisfied)
    }

    /// Puts the session at the back of its outbox, after a pull that left more.
    pub fn requeue(self: &Arc<Self>) {
        self.enter_outbox();
    }

    /// Whether another pull would find images or conflated messages. Sets the timer for later ones.
    fn has_refill_waiting(self: &Arc<Self>, state: &mut State, now: Millis) -> bool {
        if self.options.is_none() {
            return false;
        }
        let turn = state.conflater.as_ref().and_then(|conflater| conflater.next_turn());
        let timer = turn.filter(|&due| due > now);
        if timer != state.timer {
            self.owner.outbox.set_timer(self, std::mem::replace(&mut state.timer, timer), timer);
        }
        let due = turn.is_some() && timer.is_none();
        (due || !state.picture.is_complete()) && self.has_room_for_images(state)
    }
}

impl<F: FnMut(Delivery<'_>) -> bool> Pull<'_, F> {
    fn run(&mut self, state: &mut State) -> Result<std::convert::Infallible, Stop> {
        // `start` promises that the durable exists, also after a crash.
        if state.delivered == 0 && state.durable.as_ref().is_some_and(|reader| !reader.is_ready()) {
            return Err(Stop::Waiting);
        }
        loop {
            let queue = &state.queue;
            if let Some((_, event)) = state.notices.pop_front_if(|(id, _)| queue.has_reached(*id)) {
                self.event(&event.to_json())?;
                continue;
            }
            match state.queue.front() {
                Front::Lost if state.window.as_mut().is_none_or(Window::admits_loss) => {
                    self.loss(state.queue.take_loss())?;
                }
                Front::Lost | Front::OnDisk => return Err(Stop::Waiting),
                Front::Empty => {
                    self.journal(state, Position::MAX)?;
                    return Err(Stop::Waiting);
                }
                Front::Records(tag, bytes) => {
                    let (mut records, mut read) = (Records(&bytes), Counts::default());
                    let mut last_tag = &*tag;
                    let result = self.records(state, &mut records, &mut last_tag, &mut read);
                    let tag = if *last_tag == *tag { tag.clone() } else { last_tag.into() };
                    state.queue.consume(bytes.len() - records.0.len(), read, tag);
                    result?;
                }
            }
        }
    }

    /// Delivers from `records`, and leaves in it those that were not delivered.
    #[inline]
    fn records<'r>(
        &mut self,
        state: &mut State,
        records: &mut Records<'r>,
        tag: &mut &'r [u8],
        read: &mut Counts,
    ) -> Result<(), Stop> {
        loop {
            let mut rest = records.clone();
            let Some(record) = rest.next() else { return Ok(()) };
            if record.kind == Kind::Barrier {
                self.journal(state, record.number())?;
            } else if record.kind.is_message() && state.window.as_ref().is_some_and(Window::is_full)
            {
                return Err(Stop::Waiting);
            }
            *records = rest;
            match record.kind {
                Kind::Live | Kind::Image => {
                    read.messages += 1;
                    if self.allows(&record) {
                        let more = state.queue.messages > read.messages;
                        let ack = state.window.as_mut().map_or(Ack::Never, |w| w.send(None, more));
                        self.message(tag, record, ack, false)?;
                    }
                }
                Kind::Event if self.allows(&record) => self.event(record.message.payload)?,
                Kind::Tag => *tag = record.message.payload,
                Kind::Loss => {
                    read.lost += record.number();
                    self.loss(record.number())?;
                }
                Kind::Event | Kind::Barrier => {}
            }
        }
    }

    /// Delivers a durable's persistent messages up to `position`.
    fn journal(&mut self, state: &mut State, position: Position) -> Result<(), Stop> {
        let State { durable: Some(reader), window: Some(window), .. } = state else {
            return Ok(());
        };
        while !window.is_full() {
            let (position, body, redelivered, more) = match reader.next(position) {
                Next::Message { position, body, redelivered, more } => {
                    (position, body, redelivered, more)
                }
                Next::Lost(dropped) => {
                    self.loss(dropped)?;
                    continue;
                }
                Next::Waiting => break,
                Next::CaughtUp => return Ok(()),
            };
            let (session, mut converted) = (self.session, Vec::new());
            let Some(mut record) =
                Records(&body).next().filter(|r| session.may_hear(r.message.subject))
            else {
                reader.pass_over(position);
                self.loss(1)?;
                continue;
            };
            if session.format().is_some() {
                let Message { subject, payload, .. } = record.message;
                let cache = session.shared().caches.holding(subject);
                let dictionary =
                    cache.map_or(&session.shared().dictionary, |c| c.dictionary(subject));
                convert(payload, session.format(), dictionary, &mut Vec::new(), &mut converted);
                record.message.payload = &converted;
            }
            self.message(&session.tag, record, window.send(Some(position), more), redelivered)?;
        }
        Err(Stop::Waiting)
    }

    #[inline]
    fn allows(&self, record: &Record<'_>) -> bool {
        !self.recheck_rights || self.session.may_hear(record.message.subject)
    }

    #[inline]
    fn message(
        &mut self,
        tag: &[u8],
        record: Record<'_>,
        ack: Ack,
        redelivered: bool,
    ) -> Result<(), Stop> {
        let kind =
            if record.kind == Kind::Image { DeliveryKind::Image } else { DeliveryKind::Live };
        self.messages += 1;
        self.bytes += record.message.payload.len() as u64;
        self.give(Delivery { tag, kind, message: record.message, ack, redelivered })
    }

    fn loss(&mut self, dropped: u64) -> Result<(), Stop> {
        match self.session.options {
            Some(_) => self.event(&Event::Loss { dropped }.to_json()),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn event(&mut self, json: &[u8]) -> Result<(), Stop> {
        let (tag, message) = (&*self.session.tag, Message::new(EVENT_SUBJECT, json));
        self.give(Delivery {
            tag,
            kind: DeliveryKind::Event,
            message,
            ack: Ack::Never,
            redelivered: false,
        })
    }

    #[inline]
    fn give(&mut self, delivery: Delivery<'_>) -> Result<(), Stop> {
        self.left -= 1;
        if (self.take)(delivery) && self.left > 0 { Ok(()) } else { Err(Stop::Satisfied) }
    }
}
