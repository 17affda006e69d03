//! What a subscriber is to be sent so that its picture equals the cache. This is a state machine
//! with no lock, clock or queue of its own: it is shown changes, and puts records into a [`Sink`].
//!
//! A wildcard's images are read at the subscriber's pace by a cursor that walks the cache. Changes
//! ahead of the cursor are skipped, since the image will hold them, and changes behind it are
//! delivered. Any single subject can also be *owed*, which skips its changes in the same way until
//! its image is queued. Both are decided under the subject's shard lock.

mod change;
mod conflate;
mod debts;
mod delta;
mod images;
mod normal;
mod owed;
mod renderings;
mod sink;
mod slots;
mod viewing;

pub use self::change::{Cached, Change, Form, Place, may_conflate};
pub use self::images::{Serve, Task};
pub use self::owed::Owed;
pub use self::renderings::Renderings;
pub use self::sink::Sink;
pub use self::viewing::{Trace, Viewing};

use self::change::Telling;
use self::conflate::Candidate;
use self::delta::Update;
use self::owed::{Found, Gate};
use super::options::Images;
use super::record::{Kind, Record};
use crate::cache::{Cache, Effect, Image, Position};
use crate::clock::millis;
use crate::market::header::MsgType;

/// One session's picture, while its sink is at hand.
pub struct Picture<'a, S> {
    pub owed: &'a mut Owed,
    pub sink: &'a mut S,
}

impl<S: Sink> Picture<'_, S> {
    /// Queues what the subscriber should get of `change`. Returns false if that was turned away.
    /// If it has a view, `made` says what that shows of the change.
    #[inline(always)]
    pub fn offer(&mut self, change: &Change<'_>, made: &mut Renderings) -> bool {
        let options = self.sink.options();
        let conflates = options.conflate.is_some();
        let telling =
            if options.view.is_some() { made.telling } else { change.telling(options.images) };
        if conflates || !self.owed.is_nothing() {
            return self.offer_with_care(change, telling, made);
        }
        self.tell(change, telling, made)
    }

    #[inline(always)]
    fn tell(&mut self, change: &Change<'_>, telling: Telling, made: &mut Renderings) -> bool {
        if telling.turns_suspect.is_some() {
            self.put(Record::mark(change.subject, telling.turns_suspect), false);
        }
        let options = self.sink.options();
        let accepted = match telling.form {
            Some(form) => {
                let record = made.record(change, form, options.view.as_deref(), options.format);
                self.put(record, change.persistent)
            }
            None => true,
        };
        if telling.recovers {
            self.put(Record::mark(change.subject, None), false);
        }
        accepted
    }

    #[inline(always)]
    fn put(&mut self, record: Record<'_>, persistent: bool) -> bool {
        self.owed.put(record, persistent, self.sink)
    }

    #[inline(never)]
    fn offer_with_care(
        &mut self,
        change: &Change<'_>,
        mut telling: Telling,
        made: &mut Renderings,
    ) -> bool {
        let subject = change.subject;
        let position = change.cached.and_then(|cached| cached.position);
        let is_normal = self.sink.options().is_normal();
        let conflates = self.sink.options().conflate.is_some();
        if is_normal && conflates && self.owed.gate(subject, change.place()) == Gate::Open {
            return self.conflate_normal(change, telling, made);
        }
        if matches!(change.effect(), Some(Effect::Stored | Effect::Begun | Effect::Removed)) {
            // A DELETE that was being held back is now lost, and no walk of the cache will find it.
            if is_normal && position.is_some_and(|at| self.owed.awaits_image(subject, at)) {
                self.owed.lose(subject, Kind::Delete, true);
            }
            self.owed.release_delta(subject, self.sink);
            self.owed.forget_conflated(subject, position);
        }
        let changes_mark = telling.turns_suspect.is_some() || telling.recovers;
        match self.owed.gate(subject, change.place()) {
            Gate::Open => {}
            Gate::InImage => return true,
            Gate::Lost => {
                if changes_mark {
                    self.owed.lose(subject, Kind::Mark, true);
                } else if matches!(telling.form, Some(Form::Delete | Form::Left)) {
                    self.owed.lose(subject, Kind::Delete, true);
                }
                if telling.form.is_some() {
                    self.sink.turn_away(1);
                }
                return telling.form.is_none();
            }
        }
        if !conflates {
            return self.tell(change, telling, made);
        }
        if let Some(reason) = telling.turns_suspect.take() {
            self.owed.release_delta(subject, self.sink);
            self.put(Record::mark(subject, Some(reason)), false);
        }
        telling.form = telling.form.and_then(|form| self.conflate(change, form));
        if telling.recovers {
            self.owed.release_delta(subject, self.sink);
        }
        self.tell(change, telling, made)
    }

    /// Holds a change back if it may be and has to be. Otherwise says what to send for it now.
    fn conflate(&mut self, change: &Change<'_>, mut form: Form) -> Option<Form> {
        let subject = change.subject;
        let interval = self.sink.options().conflate.map_or(0, millis);
        if self.candidate(change, form).is_some_and(|update| self.owed.hold(&update, interval)) {
            self.sink.count_conflated();
            return None;
        }
        self.owed.release_delta(subject, self.sink);
        let merged = change.cached.filter(|cached| cached.outcome.effect == Effect::Merged);
        if let Some(Cached { position: Some(position), image: Some(image), .. }) = merged {
            // An update that cannot wait must not be applied to an image that is behind.
            let is_beside_book = image.is_book() && change.msg_type() != Some(MsgType::BOOK_UPDATE);
            if !is_beside_book && self.owed.awaits_image(subject, position) {
                form = Form::Image;
            }
            if form == Form::Image {
                self.owed.forget_conflated(subject, Some(position));
            }
        }
        Some(form)
    }

    fn candidate<'c>(&self, change: &'c Change<'c>, form: Form) -> Option<Candidate<'c>> {
        let (message, decoded) = change.message.zip(change.decoded)?;
        let options = self.sink.options();
        let merged = change.cached.filter(|cached| cached.outcome.effect == Effect::Merged);
        // An image would hold the messages that a filter has left out.
        let stand_in = merged.filter(|_| options.view.is_none());
        let image = stand_in.and_then(|cached| cached.image);
        let needs_image = image.is_some_and(|image| form == Form::Image || image.is_book());
        let makes_delta = form == Form::Message
            && decoded.header.parts == 1
            && decoded.header.msg_type != Some(MsgType::BOOK_UPDATE);
        if !change.may_conflate(options.latest) || !(needs_image || makes_delta) {
            return None;
        }
        let update = Update {
            decoded,
            headers: message.headers,
            dictionary: change.dictionary,
            repeats: merged.is_some_and(|cached| cached.outcome.repeats)
                && decoded.header.seq.is_some(),
            merge_submessages: change.cached.is_some_and(|c| c.cache.settings.merge_submessages),
            viewed: None,
        };
        Some(Candidate {
            subject: change.subject,
            update,
            image: stand_in.and_then(|cached| cached.position),
            needs_image,
            is_behind: self.sink.is_behind(),
            has_memory: self.sink.has_memory(),
            now: change.now,
        })
    }

    /// Is shown an image before a message that cannot be conflated changes it. Quotes that are
    /// being replaced by that image have to go ahead of the message, and so does the image.
    pub fn look_before(
        &mut self,
        cache: &Cache,
        image: &Image,
        at: Position,
        made: &mut Renderings,
    ) {
        let subject = image.subject();
        let options = self.sink.options();
        let sends_deltas =
            options.images != Some(Images::Full) && (!image.is_book() || options.is_normal());
        if sends_deltas && self.owed.awaits_image(subject, at) {
            let record = self.owed.catch_up(Found { cache, image, at }, true, options, made);
            self.owed.forget_conflated(subject, Some(at));
            if let Some(record) = record {
                self.offer_record(record, Place::At(at), false);
            }
            made.clear();
        }
    }

    /// [`Self::offer`] for one of the records that stand for a change, made by someone else.
    pub fn offer_record(&mut self, record: Record<'_>, place: Place, persistent: bool) -> bool {
        let subject = record.message.subject;
        match self.owed.gate(subject, place) {
            Gate::Open => self.put(record, persistent),
            Gate::InImage => true,
            Gate::Lost => {
                if matches!(record.kind, Kind::Mark | Kind::Delete) {
                    self.owed.lose(subject, record.kind, true);
                }
                if record.kind.is_message() {
                    self.sink.turn_away(1);
                }
                !record.kind.is_message()
            }
        }
    }
}
