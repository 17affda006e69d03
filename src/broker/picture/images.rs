//! Sending a subscriber the images that it is owed, as far as its queue has room.
//!
//! An image is read under its shard's lock, which comes before the session's. So the session first
//! names its [`Task`]s, and is then shown the locked shard of each.

use super::change::Place;
use super::debts::Debt;
use super::owed::{Found, Gate, Owed};
use super::renderings::Renderings;
use super::sink::Sink;
use crate::broker::options::{Event, Images};
use crate::broker::record::{Kind, Pattern, Record};
use crate::broker::shared::Shared;
use crate::cache::{Cache, Image, Locked, Position, Step};
use crate::clock::{Millis, millis};
use crate::subject;

/// Owed subjects beyond what the caches hold. Past this, the picture starts afresh.
const MAX_OWED_UNCACHED: u64 = 1_000_000;
/// Conflated subjects that are given their turn at once.
const TURNS_AT_ONCE: usize = 2048;

/// A look into the cache that a session needs.
pub enum Task {
    /// A subject that is owed by name.
    Subject(Pattern),
    /// The first images, from here on.
    Join(Position),
    /// The images again, from here on, after a loss.
    Mend(Position),
    /// The image that stands for conflated updates.
    Conflated(Position),
}

pub struct Serve<'a, S> {
    pub owed: &'a mut Owed,
    pub sink: &'a mut S,
    pub shared: &'a Shared,
    pub made: &'a mut Renderings,
}

impl<S: Sink> Serve<'_, S> {
    /// Queues the conflated deltas whose turn has come, and says what to look at next.
    pub fn tasks(&mut self, now: Millis) -> [Option<Task>; 3] {
        self.release_due(now);
        if self.awaits_lens() {
            return Default::default();
        }
        if !self.sink.has_room() {
            return [
                None,
                self.owed.seeks_next_image().then_some(Task::Join(self.owed.cursor)),
                None,
            ];
        }
        self.start_afresh_if_too_much_is_owed();
        let owed = &mut *self.owed;
        let subject = match owed.single_debt.is_some() || owed.single_is_conflated {
            true => Some(owed.pattern.clone()),
            false => owed.debts.as_mut().and_then(|debts| debts.next_owed()).map(|s| s[..].into()),
        };
        let mend = owed.debts.as_ref().and_then(|debts| debts.walk).map(Task::Mend);
        let join = (owed.joining.is_some() && !owed.is_single).then_some(Task::Join(owed.cursor));
        let conflated = owed.conflater.as_ref().and_then(|conflater| conflater.next_image());
        [subject.map(Task::Subject), mend.or(join), conflated.map(Task::Conflated)]
    }

    /// A session is opened a moment before it is routed, which gives it its lens.
    fn awaits_lens(&self) -> bool {
        let options = self.sink.options();
        options.is_normal() && options.images != Some(Images::Only) && self.owed.lens.is_none()
    }

    fn release_due(&mut self, now: Millis) {
        let interval = self.sink.options().conflate.map_or(0, millis);
        for _ in 0..TURNS_AT_ONCE {
            let conflater = self.owed.conflater.as_mut().filter(|_| self.sink.has_room());
            let Some(turn) = conflater.and_then(|held| held.take_turn(now, interval)) else {
                return;
            };
            if let Some((subject, delta)) = turn {
                self.owed.put_delta(&subject, *delta, self.sink);
            }
        }
    }

    fn start_afresh_if_too_much_is_owed(&mut self) {
        let names = self.owed.debts.as_ref().map_or(0, |debts| debts.names() as u64);
        let cached = || self.shared.caches.all.iter().map(Cache::subjects).sum::<u64>();
        let is_too_much = names > MAX_OWED_UNCACHED && names > MAX_OWED_UNCACHED + cached();
        if is_too_much && !self.owed.pattern.is_empty() {
            self.start_afresh();
        }
    }

    /// Says `start` again, and owes every image.
    pub fn start_afresh(&mut self) {
        let pattern = subject::text(&self.owed.pattern).into_owned().into();
        self.sink.notify(Event::Start { pattern, created: false });
        self.owed.reset(true);
    }

    /// Queues an owed subject's image, or a DELETE if it has gone. `found` is from its cache.
    pub fn subject(&mut self, subject: &[u8], found: Option<&(Locked<'_>, Option<usize>)>) {
        let was_conflated = std::mem::take(&mut self.owed.single_is_conflated);
        let debt = self.owed.take_debt(subject);
        if let Some((locked, slot)) = found.filter(|_| self.sink.may_hear(subject)) {
            let cache = locked.cache;
            let number = self.shared.caches.finder().find(subject);
            let at = number.zip(*slot).map(|(number, slot)| Position::of(number, locked, slot));
            if debt != Some(Debt::Unstored) {
                self.owed.forget_conflated(subject, at);
            }
            let image = slot.and_then(|slot| locked.image(slot));
            match (image.zip(at).map(|(image, at)| Found { cache, image, at }), debt) {
                (Some(_), Some(Debt::Unstored)) => {}
                (Some(found), Some(debt)) => self.pay(found, debt),
                (Some(found), None) if was_conflated => _ = self.put_image(found, true),
                (None, Some(debt)) => self.pay_without_image(cache, subject, debt),
                (_, None) => {}
            }
        }
        if self.owed.is_single && debt == Some(Debt::Join) {
            self.end_images();
        }
    }

    fn pay(&mut self, found: Found<'_>, debt: Debt) {
        let Debt::Lost { mark_untold } = debt else { return self.put_first_image(found) };
        let image = found.image;
        let mark = Record::mark(image.subject(), image.suspicion());
        if image.suspicion().is_some() {
            self.sink.put_paced(mark);
        }
        self.put_image(found, true);
        // An image says for itself that it is good. One that a filter leaves out cannot.
        let dictionary = found.cache.dictionary(image.subject());
        let view = self.sink.options().view.as_deref();
        let is_left_out = view.is_some_and(|view| !image.is_in(view, dictionary));
        if image.suspicion().is_none() && (mark_untold || is_left_out) {
            self.sink.put_paced(mark);
        }
        self.sink.note_mending();
    }

    fn pay_without_image(&mut self, cache: &Cache, subject: &[u8], debt: Debt) {
        if matches!(debt, Debt::Lost { .. }) {
            let format = self.sink.options().format;
            self.sink.put_paced(self.made.delete(subject, format, cache.dictionary(subject)));
            self.sink.note_mending();
        }
        if let Some(reason) = self.shared.unstored.reason(subject) {
            self.sink.put_paced(Record::mark(subject, Some(reason)));
        }
    }

    fn put_first_image(&mut self, found: Found<'_>) {
        if self.put_image(found, false) {
            if let Some(images) = &mut self.owed.joining {
                *images += 1;
            }
        } else if let Some(reason) = found.image.suspicion() {
            // A suspect subject may have been filtered out wrongly.
            self.sink.put_paced(Record::mark(found.image.subject(), Some(reason)));
        }
    }

    /// Returns false if the subscriber's filter leaves nothing to send.
    fn put_image(&mut self, found: Found<'_>, is_repeat: bool) -> bool {
        let record = self.owed.catch_up(found, is_repeat, self.sink.options(), self.made);
        if let Some(record) = record {
            self.sink.put_paced(record);
        }
        record.is_some()
    }

    fn end_images(&mut self) {
        if let Some(images) = self.owed.joining.take() {
            self.sink.notify(Event::EndOfImages { images: images.into() });
        }
    }

    fn is_wanted(&self, image: &Image) -> bool {
        let pattern = &self.owed.pattern;
        (pattern.is_empty() || subject::covers(pattern, image.subject()))
            && self.sink.may_hear(image.subject())
    }

    /// Moves the cursor on from `from`, over at most the slots of `step`. `None` is the end.
    pub fn join(&mut self, from: Position, step: Option<&Step<'_>>) {
        if self.owed.cursor != from || self.owed.joining.is_none() {
            return;
        }
        let Some(step) = step else {
            self.owed.cursor = Position::END;
            for subject in self.shared.unstored.matching(&self.owed.pattern) {
                self.owed.owe(&subject, Debt::Unstored);
            }
            return self.end_images();
        };
        self.owed.cursor = self.walk(step, |serve, image, at| {
            serve.put_first_image(Found { cache: step.locked.cache, image, at });
        });
        self.owed.cursor_waits = self.owed.cursor != step.next;
    }

    /// As [`Self::join`], for the walk that mends a loss.
    pub fn mend(&mut self, from: Position, step: Option<&Step<'_>>) {
        if self.owed.debts.as_ref().is_none_or(|debts| debts.walk != Some(from)) {
            return;
        }
        let next = step.map(|step| {
            self.walk(step, |serve, image, at| {
                let is_owed_by_name =
                    serve.owed.debt(image.subject()).is_some_and(|d| d != Debt::Unstored);
                if at < serve.owed.cursor && !is_owed_by_name {
                    serve.owed.forget_conflated(image.subject(), Some(at));
                    let found = Found { cache: step.locked.cache, image, at };
                    serve.pay(found, Debt::Lost { mark_untold: false });
                }
            })
        });
        let cursor = self.owed.cursor;
        self.owed.debts.get_or_insert_default().walk = next.filter(|&next| next < cursor);
    }

    /// Visits the wanted images of a step while there is room, and says where to go on.
    fn walk(
        &mut self,
        step: &Step<'_>,
        mut visit: impl FnMut(&mut Self, &Image, Position),
    ) -> Position {
        let position = |slot| Position::of(step.cache_number, &step.locked, slot);
        for slot in step.slots.clone() {
            if let Some(image) = step.locked.image(slot).filter(|image| self.is_wanted(image)) {
                if !self.sink.has_room() {
                    return position(slot);
                }
                visit(self, image, position(slot));
            }
        }
        step.next
    }

    /// Queues the image at the start of `step` in place of its conflated updates.
    pub fn conflated(&mut self, at: Position, step: Option<&Step<'_>>) {
        let is_due = self.owed.conflater.as_mut().is_some_and(|held| held.take_image(at));
        let Some(step) = step.filter(|_| is_due) else { return };
        let image = step.locked.image(step.slots.start).filter(|image| self.is_wanted(image));
        let Some(image) = image else { return };
        match self.owed.gate(image.subject(), Place::At(at)) {
            Gate::Open => _ = self.put_image(Found { cache: step.locked.cache, image, at }, true),
            // It may stand for a DELETE, which a walk would not make up for once the image is gone.
            Gate::Lost if self.sink.options().is_normal() => {
                self.owed.lose(image.subject(), Kind::Delete, true);
            }
            Gate::Lost | Gate::InImage => {}
        }
    }

    /// Queues a subject's image again, as a recap, unless that is on its way.
    pub fn resend(&mut self, cache: &Cache, image: &Image, at: Position) {
        let subject = image.subject();
        self.owed.forget_conflated(subject, Some(at));
        let found = Found { cache, image, at };
        if self.owed.gate(subject, Place::At(at)) == Gate::Open
            && let Some(record) = self.owed.catch_up(found, true, self.sink.options(), self.made)
        {
            self.owed.put(record, false, self.sink);
        }
    }
}
