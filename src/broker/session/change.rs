//! A change to one subject, as offered to the sessions that look inside messages.

use std::sync::Arc;

use super::conflate::{Delta, Pending, Update};
use super::picture::Debt;
use super::{Session, State, Touched};
use crate::broker::headers;
use crate::broker::monitor::Counter;
use crate::broker::options::Images;
use crate::broker::record::{Kind, Message, Record};
use crate::cache::{Cache, Decoded, Effect, Image, Outcome, Position, Problem, Reason, Serving};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::{MsgType, Stamp, Status};
use crate::store::journal;

pub struct Change<'a> {
    pub subject: &'a [u8],
    /// `None` when the broker made the change itself.
    pub message: Option<Message<'a>>,
    pub decoded: Option<&'a Decoded<'a>>,
    pub dictionary: &'a Arc<Dictionary>,
    pub persistent: bool,
    /// The journal's last position when the message came.
    pub journal_position: journal::Position,
    pub cached: Option<Cached<'a>>,
    pub now: Millis,
}

/// What the cache made of it. The shard stays locked while sessions look.
#[derive(Clone, Copy)]
pub struct Cached<'a> {
    pub cache: &'a Cache,
    pub outcome: &'a Outcome,
    pub position: Option<Position>,
    pub image: Option<&'a Image>,
    /// The encoding of the image, also if it has just been removed.
    pub encoding: Option<Encoding>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Message,
    Image,
    Delete,
}

/// The payloads made for one change, so that each is made once however many sessions want it.
#[derive(Default)]
pub struct Renderings {
    made: Vec<(Form, Option<Encoding>, std::ops::Range<usize>)>,
    pub payloads: Vec<u8>,
    pub packed: Vec<u8>,
    pub headers: Vec<u8>,
}

impl Renderings {
    pub fn clear(&mut self) {
        self.made.clear();
        self.payloads.clear();
        self.headers.clear();
    }

    /// The record of an image that no change is about.
    pub fn image<'a>(&'a mut self, cache: &Cache, image: &'a Image, how: Serving) -> Record<'a> {
        self.clear();
        headers::describe(&mut self.headers, image);
        image.serve(how, cache.dictionary(image.subject()), &mut self.packed, &mut self.payloads);
        let message =
            Message { headers: &self.headers, ..Message::new(image.subject(), &self.payloads) };
        Record { kind: Kind::Image, message }
    }

    fn record<'a>(
        &'a mut self,
        change: &Change<'a>,
        form: Form,
        format: Option<Encoding>,
    ) -> Record<'a> {
        let published = change.message.unwrap_or(Message::new(change.subject, &[]));
        let converts = change.decoded.is_some_and(|d| format.is_some_and(|f| f != d.encoding));
        if form == Form::Message && !converts {
            return Record::live(published);
        }
        let made = self.made.iter().find(|made| (made.0, made.1) == (form, format));
        let range = made.map(|made| made.2.clone()).unwrap_or_else(|| {
            let start = self.payloads.len();
            self.render(change, form, format);
            self.made.push((form, format, start..self.payloads.len()));
            start..self.payloads.len()
        });
        let bare = Message::new(change.subject, &self.payloads[range]);
        match form {
            Form::Message => Record::live(Message { payload: bare.payload, ..published }),
            Form::Image => {
                Record { kind: Kind::Image, message: Message { headers: &self.headers, ..bare } }
            }
            Form::Delete => Record::live(bare),
        }
    }

    fn render(&mut self, change: &Change<'_>, form: Form, format: Option<Encoding>) {
        let (out, dictionary) = (&mut self.payloads, change.dictionary);
        match (form, change.cached, change.decoded, format) {
            (Form::Message, _, Some(decoded), Some(format)) => {
                format.encode(decoded.fields.clone(), dictionary, out);
            }
            (Form::Image, Some(Cached { image: Some(image), .. }), ..) => {
                self.headers.clear();
                headers::describe(&mut self.headers, image);
                image.serve(Serving { format, as_recap: false }, dictionary, &mut self.packed, out);
            }
            (_, cached, decoded, _) => {
                let format = format.or(cached.and_then(|cached| cached.encoding));
                put_delete(decoded.and_then(|d| d.header.seq), format, dictionary, out);
            }
        }
    }
}

/// Appends the payload of a DELETE that the broker makes.
pub(super) fn put_delete(
    seq: Option<u64>,
    format: Option<Encoding>,
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) {
    let mut packed = Vec::new();
    let stamp =
        Stamp { msg_type: Some(MsgType::DELETE), status: Some(Status::OK), seq, count: None };
    stamp.apply(Fields::default(), &mut packed);
    format.unwrap_or(Encoding::Json).encode(Fields::new(&packed), dictionary, out);
}

impl Session {
    /// Queues what this subscriber should get of `change`. Returns false if that was turned away.
    pub fn offer(
        self: &Arc<Self>,
        change: &Change<'_>,
        made: &mut Renderings,
        touched: &mut Touched,
    ) -> bool {
        let offered = self.edit(touched, change.now, |state| match change.cached {
            Some(cached) if self.keeps_picture() => {
                self.update_picture(state, change, cached, made)
            }
            _ if change.message.is_none() => true,
            _ if state.durable.is_some() => self.offer_to_durable(state, change, made),
            _ => self.deliver(state, change, Form::Message, made),
        });
        offered.unwrap_or(true)
    }

    /// Persistent messages come from the journal. A barrier keeps the others in order with them.
    fn offer_to_durable(
        &self,
        state: &mut State,
        change: &Change<'_>,
        made: &mut Renderings,
    ) -> bool {
        if change.persistent {
            return true;
        }
        let position = change.journal_position.to_le_bytes();
        self.admit(state, &self.tag, Record::marker(Kind::Barrier, &position), false);
        self.deliver(state, change, Form::Message, made)
    }

    fn update_picture(
        &self,
        state: &mut State,
        change: &Change<'_>,
        cached: Cached<'_>,
        made: &mut Renderings,
    ) -> bool {
        let (outcome, subject) = (cached.outcome, change.subject);
        let form = match outcome.effect {
            Effect::Withheld => None,
            Effect::Removed if change.msg_type() == Some(MsgType::DELETE) => Some(Form::Message),
            Effect::Removed => Some(Form::Delete),
            Effect::Begun => Some(Form::Image),
            Effect::Stored | Effect::Merged if self.images() == Some(Images::Full) => {
                Some(Form::Image)
            }
            Effect::Stored | Effect::Merged | Effect::Passed => Some(Form::Message),
        };
        let no_room = matches!(outcome.problem, Some(Problem::MaxSubjects | Problem::MaxMemory));
        let suspect = outcome.suspect_after.or(no_room.then_some(Reason::NoRoom));
        let mark_changed = outcome.suspect_before.is_some() != suspect.is_some();
        // Whatever happens before a subject's image is sent is in that image.
        if cached.position.is_some_and(|position| !state.picture.has_reached(position)) {
            return true;
        }
        match state.picture.debt(subject) {
            Some(Debt::Join) => return true,
            Some(Debt::Lost { mark_untold }) => {
                *mark_untold |= mark_changed;
                form.iter().for_each(|_| self.turn_away(state));
                return form.is_none();
            }
            Some(Debt::Conflated) | None => {}
        }
        if mark_changed && suspect.is_some() {
            self.release_delta(state, subject);
            self.tell_mark(state, subject, suspect);
        }
        let accepted = form.is_none_or(|form| self.deliver(state, change, form, made));
        if mark_changed && suspect.is_none() && outcome.effect != Effect::Removed {
            self.release_delta(state, subject);
            self.tell_mark(state, subject, None);
        }
        accepted
    }

    fn deliver(
        &self,
        state: &mut State,
        change: &Change<'_>,
        mut form: Form,
        made: &mut Renderings,
    ) -> bool {
        if state.conflater.is_some() {
            if self.hold_back(state, change, form) {
                self.shared().monitor.add(Counter::Conflated, 1);
                return true;
            }
            self.release_delta(state, change.subject);
            let effect = change.cached.map(|cached| cached.outcome.effect);
            // An update that cannot wait must not be applied to a book that is behind.
            let updates_book =
                effect == Some(Effect::Merged) && change.msg_type() == Some(MsgType::BOOK_UPDATE);
            if updates_book && state.has_conflated_image(change.subject) {
                form = Form::Image;
            }
            if form == Form::Image || matches!(effect, Some(Effect::Stored | Effect::Removed)) {
                state.forget_conflated_image(change.subject);
            }
        }
        self.admit(state, &self.tag, made.record(change, form, self.format()), change.persistent)
    }

    /// Folds the change into what is pending for its subject, if it may be and has to be.
    fn hold_back(&self, state: &mut State, change: &Change<'_>, form: Form) -> bool {
        let (Some(message), Some(decoded)) = (change.message, change.decoded) else { return false };
        let merged = change.cached.filter(|cached| cached.outcome.effect == Effect::Merged);
        let image = merged.and_then(|cached| cached.image);
        let as_image = image.is_some_and(|image| form == Form::Image || image.is_book());
        let may_conflate = match decoded.header.msg_type {
            Some(MsgType::UPDATE | MsgType::QUOTE) => {
                as_image || (form == Form::Message && decoded.header.parts == 1)
            }
            Some(MsgType::BOOK_UPDATE) => as_image,
            _ => false,
        };
        if !may_conflate || change.persistent || !message.reply.is_empty() {
            return false;
        }
        if state.picture.debt(change.subject).is_some() {
            return true;
        }
        let behind = self.is_behind(state);
        let conflater = state.conflater.as_mut();
        let Some(slot) = conflater.and_then(|c| c.slot(change.subject, behind, change.now)) else {
            return false;
        };
        let update = Update {
            decoded,
            headers: message.headers,
            dictionary: change.dictionary,
            repeats: merged.is_some_and(|cached| cached.outcome.repeats)
                && decoded.header.seq.is_some(),
            merge_submessages: change.cached.is_some_and(|c| c.cache.settings.merge_submessages),
        };
        match slot {
            _ if as_image => *slot = Some(Pending::Image),
            Some(Pending::Image) => {}
            Some(Pending::Delta(delta)) if delta.is_full() => return false,
            Some(Pending::Delta(delta)) => delta.merge(&update),
            None => *slot = Some(Pending::Delta(Box::new(Delta::new(&update)))),
        }
        true
    }

    fn is_behind(&self, state: &State) -> bool {
        let waiting = state.queue.bytes();
        state.window.as_ref().is_some_and(|window| window.is_full_with(state.queue.messages))
            || waiting > self.sizes.buffer / 4
            || (waiting > 16 * 1024 && !self.owner.outbox.is_writable())
    }

    /// Queues the subject's merged delta, so that nothing that follows it overtakes it.
    pub(super) fn release_delta(&self, state: &mut State, subject: &[u8]) {
        let slot = state.conflater.as_mut().and_then(|conflater| conflater.pending(subject));
        let pending = slot.and_then(|slot| slot.take_if(|p| matches!(p, Pending::Delta(_))));
        if let Some(Pending::Delta(delta)) = pending {
            self.queue_delta(state, subject, &delta);
        }
    }

    pub(super) fn queue_delta(&self, state: &mut State, subject: &[u8], delta: &Delta) {
        if matches!(state.picture.debt(subject), Some(Debt::Lost { .. })) {
            return self.turn_away(state);
        }
        let payload = delta.to_payload(self.format());
        let message = Message { headers: &delta.headers, ..Message::new(subject, &payload) };
        self.admit(state, &self.tag, Record::live(message), false);
    }
}

impl Change<'_> {
    fn msg_type(&self) -> Option<MsgType> {
        self.decoded?.header.msg_type
    }
}
