//! How a subscriber's picture differs from the cache, beyond what is in its queue.

use std::sync::Arc;

use super::change::Place;
use super::conflate::{Candidate, Conflater, Note};
use super::debts::{Debt, Debts, subjects_in};
use super::delta::Delta;
use super::renderings::{Renderings, Viewed};
use super::sink::Sink;
use crate::broker::options::{Images, Options};
use crate::broker::record::{Kind, Message, Pattern, Record};
use crate::cache::{Cache, Image, Position, Serving};
use crate::clock::Millis;
use crate::market::view::Lens;
use crate::subject;

/// A connection may have 100,000 of these, one for each symbol, so a session on one subject keeps
/// its debt here and needs no table.
pub struct Owed {
    /// Empty for a session that follows single subjects as it goes.
    pub(super) pattern: Pattern,
    pub(super) is_single: bool,
    keeps_picture: bool,
    /// Images before this have been queued. It is `END` once they all have.
    pub(super) cursor: Position,
    /// The cursor has stopped at an image for which there was no room.
    pub(super) cursor_waits: bool,
    /// The images queued, until `end-of-images` is.
    pub(super) joining: Option<u32>,
    pub(super) single_debt: Option<Debt>,
    /// The single subject's updates are being replaced by its image.
    pub(super) single_is_conflated: bool,
    single_spilled_a_mark: bool,
    pub(super) debts: Option<Box<Debts>>,
    pub(super) conflater: Option<Box<Conflater>>,
    /// What makes the updates of its view, and so knows the numbers that its images must have.
    pub lens: Option<Arc<Lens>>,
}

/// An image, while its shard is locked.
#[derive(Clone, Copy)]
pub(super) struct Found<'a> {
    pub cache: &'a Cache,
    pub image: &'a Image,
    pub at: Position,
}

/// What becomes of a change to a subject.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// The subscriber is yet to be sent the subject's first image, which will hold the change.
    InImage,
    /// It is dropped, as earlier ones were, and an image will make up for them all.
    Lost,
}

impl Owed {
    /// With `keeps_picture`, every image of `pattern` is owed.
    pub fn new(pattern: &[u8], keeps_picture: bool) -> Self {
        let is_single = subject::is_literal(pattern);
        let joins = keeps_picture && !pattern.is_empty();
        Self {
            pattern: Pattern::from_slice(pattern),
            is_single,
            keeps_picture,
            cursor: if joins && !is_single { Position::default() } else { Position::END },
            cursor_waits: false,
            joining: joins.then_some(0),
            single_debt: (joins && is_single).then_some(Debt::Join),
            single_is_conflated: false,
            single_spilled_a_mark: false,
            debts: None,
            conflater: None,
            lens: None,
        }
    }

    pub fn pattern(&self) -> &[u8] {
        &self.pattern
    }

    /// Forgets all but the pattern and the lens. With `rejoin`, every image is owed again.
    pub fn reset(&mut self, rejoin: bool) {
        let lens = self.lens.take();
        *self = Self { lens, ..Self::new(&self.pattern, rejoin && self.keeps_picture) };
    }

    /// From now on a loss is made up for. Until now, history has kept the subscriber's picture.
    pub fn keep_picture(&mut self) {
        self.keeps_picture = true;
    }

    /// Whether every change goes straight into the queue.
    #[inline]
    pub fn is_nothing(&self) -> bool {
        !self.has_images_to_send() && self.conflater.is_none()
    }

    /// Whether some image is owed, besides those that a conflater has.
    #[inline]
    pub fn has_images_to_send(&self) -> bool {
        self.joining.is_some()
            || self.single_debt.is_some()
            || self.single_is_conflated
            || self.debts.as_ref().is_some_and(|debts| debts.has_work())
    }

    /// Whether the cursor can move on without room in the queue. It may find no further image, and
    /// `end-of-images` then needs no acknowledgement to come first.
    pub fn seeks_next_image(&self) -> bool {
        self.joining.is_some() && !self.is_single && !self.cursor_waits
    }

    /// Whether some loss has not been made up for yet.
    pub fn has_losses(&self) -> bool {
        matches!(self.single_debt, Some(Debt::Lost { .. }))
            || self.debts.as_ref().is_some_and(|debts| debts.has_losses())
    }

    /// When something that is being conflated is to be sent next.
    pub fn next_turn(&self) -> Option<Millis> {
        self.conflater.as_ref()?.next_turn()
    }

    /// Frees the tables that are empty, and returns the memory that the rest take.
    #[inline]
    pub fn tidy(&mut self) -> usize {
        self.debts.take_if(|debts| debts.is_empty());
        self.conflater.take_if(|conflater| conflater.is_empty());
        self.debts.as_ref().map_or(0, |debts| size_of::<Debts>() + debts.bytes())
            + self.conflater.as_ref().map_or(0, |held| size_of::<Conflater>() + held.bytes())
    }

    pub(super) fn debt(&self, subject: &[u8]) -> Option<Debt> {
        self.single_debt.or_else(|| self.debts.as_ref()?.get(subject))
    }

    pub(super) fn take_debt(&mut self, subject: &[u8]) -> Option<Debt> {
        self.single_debt.take().or_else(|| self.debts.as_mut()?.take(subject))
    }

    pub(super) fn owe(&mut self, subject: &[u8], debt: Debt) {
        if self.is_single {
            self.single_debt = Some(debt.after(self.single_debt));
        } else {
            self.debts.get_or_insert_default().add(subject, debt);
        }
    }

    /// Has the image of a subject sent, before any more of its changes.
    pub fn join(&mut self, subject: &[u8]) {
        self.owe(subject, Debt::Join);
    }

    pub(super) fn gate(&self, subject: &[u8], place: Place) -> Gate {
        let position = match place {
            _ if !self.keeps_picture => return Gate::Open,
            Place::Uncached => return Gate::Open,
            // Subjects that could not be stored are told of when the cursor is through.
            Place::Absent if self.cursor != Position::END => return Gate::InImage,
            Place::Absent => None,
            Place::At(position) if position >= self.cursor => return Gate::InImage,
            Place::At(position) => Some(position),
        };
        let walk = self.debts.as_ref().and_then(|debts| debts.walk);
        match self.debt(subject) {
            Some(Debt::Join) => Gate::InImage,
            Some(Debt::Lost { .. }) => Gate::Lost,
            _ if position.zip(walk).is_some_and(|(position, walk)| position >= walk) => Gate::Lost,
            Some(Debt::Unstored) | None => Gate::Open,
        }
    }

    /// Queues a record, or else owes its subject.
    #[inline(always)]
    pub(super) fn put(
        &mut self,
        record: Record<'_>,
        persistent: bool,
        sink: &mut impl Sink,
    ) -> bool {
        let accepted = sink.put(record, persistent);
        if !accepted {
            self.lose(record.message.subject, record.kind, sink.has_memory());
        }
        accepted
    }

    /// Notes that a record of this kind was dropped.
    #[cold]
    pub fn lose(&mut self, subject: &[u8], kind: Kind, has_memory: bool) {
        if !self.keeps_picture {
        } else if self.is_single {
            self.owe(subject, Debt::Lost { mark_untold: kind == Kind::Mark });
        } else {
            let by_name = has_memory || self.pattern.is_empty();
            self.debts.get_or_insert_default().lose(subject, kind, by_name);
        }
    }

    pub fn lose_records(&mut self, records: &[u8], has_memory: bool) {
        if self.keeps_picture {
            subjects_in(records).for_each(|(subject, kind)| self.lose(subject, kind, has_memory));
        }
    }

    /// Notes that a session on one subject has lost some records, perhaps with a mark among them.
    pub fn lose_single(&mut self, with_mark: bool) {
        self.lose(&[], if with_mark { Kind::Mark } else { Kind::Live }, true);
    }

    pub fn note_spilled(&mut self, records: &[u8], has_memory: bool) {
        if !self.keeps_picture {
        } else if self.is_single {
            self.single_spilled_a_mark |= subjects_in(records).any(|(_, kind)| kind == Kind::Mark);
        } else {
            let by_name = has_memory || self.pattern.is_empty();
            self.debts.get_or_insert_default().note_spilled(records, by_name);
        }
    }

    /// Notes that some of what was spilled has been dropped.
    pub fn lose_spilled(&mut self) {
        if self.is_single {
            self.lose_single(self.single_spilled_a_mark);
        } else if let Some(debts) = &mut self.debts {
            debts.lose_spilled();
        }
    }

    pub fn forget_spilled(&mut self) {
        self.single_spilled_a_mark = false;
        if let Some(debts) = &mut self.debts {
            debts.forget_spilled();
        }
    }

    /// Holds an update back, unless it is to be sent now.
    pub(super) fn hold(&mut self, update: &Candidate<'_>, interval: u64) -> bool {
        let needs_notes = update.update.viewed.is_some();
        let avoids_table =
            self.is_single && self.conflater.is_none() && update.image.is_some() && !needs_notes;
        let takes_image = !update.has_memory || (update.needs_image && interval == 0);
        if avoids_table && (self.single_is_conflated || (update.is_behind && takes_image)) {
            self.single_is_conflated = true;
            return true;
        }
        let may_hold = update.is_behind || interval > 0 || self.conflater.is_some();
        may_hold && self.conflater.get_or_insert_default().hold(update, interval)
    }

    pub(super) fn awaits_image(&self, subject: &[u8], at: Position) -> bool {
        self.single_is_conflated
            || self.conflater.as_ref().is_some_and(|held| held.awaits_image(subject, at))
    }

    pub(super) fn forget_conflated(&mut self, subject: &[u8], at: Option<Position>) {
        self.single_is_conflated = false;
        if let Some(conflater) = &mut self.conflater {
            conflater.forget(subject, at);
        }
    }

    pub(super) fn add_note(&mut self, at: Position, note: Note) {
        if let Some(conflater) = &mut self.conflater {
            conflater.add_note(at, note);
        }
    }

    pub(super) fn take_note(&mut self, at: Position) -> Note {
        self.conflater.as_mut().map(|held| held.take_note(at)).unwrap_or_default()
    }

    /// The record that makes the subscriber's picture of a subject equal to its image. There is
    /// none if its filter leaves the subject out, and it is known not to hold it.
    pub(super) fn catch_up<'a>(
        &mut self,
        found: Found<'a>,
        is_repeat: bool,
        options: &Options,
        made: &'a mut Renderings,
    ) -> Option<Record<'a>> {
        if !options.is_normal() {
            let as_recap = is_repeat && options.images != Some(Images::Full);
            let how = Serving { format: options.format, as_recap };
            return Some(made.image(found.cache, found.image, how));
        }
        let note = self.take_note(found.at);
        self.catch_up_with(
            found,
            Note { is_absent: note.is_absent || !is_repeat, ..note },
            options,
            made,
        )
    }

    /// [`Self::catch_up`] for a subscriber with a view.
    pub(super) fn catch_up_with<'a>(
        &self,
        Found { cache, image, at }: Found<'a>,
        note: Note,
        options: &Options,
        made: &'a mut Renderings,
    ) -> Option<Record<'a>> {
        let view = options.view.as_deref()?;
        let format = options.format;
        let dictionary = cache.dictionary(image.subject());
        if !image.is_in(view, dictionary) {
            return (!note.is_absent).then(|| made.left(image, format, dictionary));
        }
        let lens = self.lens.as_deref().map(|lens| (lens, at));
        let cause = note.cause.filter(|_| options.images == Some(Images::Full));
        Some(made.viewed_image(Viewed { view, format, lens, cause }, dictionary, image))
    }

    /// Queues the subject's merged delta, so that nothing that follows it overtakes it.
    pub(super) fn release_delta(&mut self, subject: &[u8], sink: &mut impl Sink) {
        if let Some(delta) = self.conflater.as_mut().and_then(|held| held.take_delta(subject)) {
            self.put_delta(subject, *delta, sink);
        }
    }

    pub(super) fn put_delta(&mut self, subject: &[u8], mut delta: Delta, sink: &mut impl Sink) {
        if matches!(self.debt(subject), Some(Debt::Lost { .. })) {
            return sink.turn_away(1);
        }
        let payload = delta.encode(sink.options().format);
        let message = Message { headers: &delta.headers, ..Message::new(subject, &payload) };
        self.put(Record::live(message), false, sink);
    }
}
