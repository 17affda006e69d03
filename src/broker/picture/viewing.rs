//! A change as the holders of views are told it.

use super::change::{Change, Form, Telling};
use super::renderings::Renderings;
use crate::broker::headers;
use crate::broker::options::Images;
use crate::cache::{Effect, Image, Locked, Outcome};
use crate::market::book::LevelChange;
use crate::market::field::Fields;
use crate::market::table::SavedFields;
use crate::market::view::{Cause, Lens, Readings, Shown, Stored, Transition};

/// What views need to know of a change and the cache does not keep: the image as it was, and what
/// became of each level.
#[derive(Default)]
pub struct Trace {
    /// The image before the change, but for its fields.
    before: Option<Stored<'static>>,
    fields_before: SavedFields,
    levels: Vec<LevelChange>,
    /// An image that the cache keeps unread, as fields, and its number.
    unread: Vec<u8>,
    unread_seq: Option<u64>,
}

impl Trace {
    /// Notes the image in `slot`, which is about to change. [`Self::end`] must follow.
    pub fn begin(&mut self, locked: &mut Locked<'_>, slot: Option<usize>) {
        self.before = None;
        let Some((slot, image)) = slot.and_then(|slot| Some((slot, locked.image(slot)?))) else {
            return;
        };
        let stored = image.read(locked.cache.dictionary(image.subject()), &mut self.unread);
        self.fields_before.save(stored.fields.clone(), |field| stored.is_own(field));
        let Stored { is_book, seq, is_suspect, awaits_part, .. } = stored;
        let fields = Fields::default().into();
        self.before = Some(Stored { fields, is_book, book: None, seq, is_suspect, awaits_part });
        if is_book {
            locked.change(slot, |image| image.book_mut().map(|book| book.record_changes()));
        }
    }

    /// Notes what the change has left.
    pub fn end(&mut self, locked: &mut Locked<'_>, outcome: &Outcome) {
        self.levels.clear();
        let Some((slot, image)) = outcome.slot.and_then(|slot| Some((slot, locked.image(slot)?)))
        else {
            return;
        };
        if image.is_book() {
            let take = |image: &mut Image| image.book_mut().map(|book| book.take_changes());
            self.levels = locked.change(slot, take).unwrap_or_default();
        } else if image.encoding().is_none() {
            let mut packed = Vec::new();
            let stored = image.read(locked.cache.dictionary(image.subject()), &mut packed);
            self.unread_seq = stored.seq;
            self.unread.clear();
            stored.fields.for_each(|field| self.unread.extend_from_slice(field.packed));
        }
    }

    fn transition<'a>(&'a self, change: &Change<'a>) -> Option<Transition<'a>> {
        let cached = change.cached?;
        let before = self.before.clone();
        let before = before.map(|image| Stored { fields: self.fields_before.fields(), ..image });
        let after = cached.image.map(|image| match image.encoding() {
            Some(_) => image.stored(),
            None => Stored {
                fields: Fields::new(&self.unread).into(),
                seq: self.unread_seq,
                ..image.stored()
            },
        });
        let cause = match (cached.outcome.effect, change.decoded) {
            (Effect::Merged, Some(decoded)) => Cause::Merged {
                fields: decoded.fields.clone(),
                header: &decoded.header,
                levels: &self.levels,
            },
            (Effect::Passed | Effect::Withheld, decoded) => {
                Cause::Unapplied { count: decoded.map_or(0, |decoded| decoded.header.count) }
            }
            _ => Cause::Replaced,
        };
        Some(Transition { before, after, cause, dictionary: change.dictionary })
    }
}

/// One change, while it is shown to any number of views. They share what they read of it.
pub struct Viewing<'a> {
    change: &'a Change<'a>,
    /// `None` for a subject that no cache takes.
    transition: Option<Transition<'a>>,
    /// The subject's number, for a lens.
    subject: u64,
    /// What is told to those who are sent no message.
    marks: Telling,
    of_images: Readings<'a>,
    of_message: Readings<'a>,
}

impl<'a> Viewing<'a> {
    pub fn new(change: &'a Change<'a>, trace: &'a Trace) -> Self {
        let transition = trace.transition(change);
        let mut marks = Telling { form: None, ..change.telling(Some(Images::ThenDeltas)) };
        // An image or a DELETE would say so itself, but not to those whose filter leaves it out.
        if let Some((cached, Transition { before, after, .. })) =
            change.cached.zip(transition.as_ref())
        {
            if before.is_none() && after.is_some() {
                marks.turns_suspect = cached.outcome.suspect_after;
            }
            marks.recovers |= cached.outcome.effect == Effect::Removed
                && (cached.outcome.suspect_before.is_some()
                    || before.as_ref().is_some_and(|image| image.is_suspect));
        }
        let position = change.cached.and_then(|cached| cached.position);
        let subject = position.map_or(0, |position| position.0);
        let (of_images, of_message) = Default::default();
        Self { change, transition, subject, marks, of_images, of_message }
    }

    /// What the readers of `lens` are to hear, who take these `images` or none. A lens must be shown
    /// each change once. `made` gets the update, if there is one, and must be cleared before it
    /// makes this view's records.
    #[inline]
    pub fn tell(&self, lens: &Lens, images: Option<Images>, made: &mut Renderings) -> Telling {
        let Some(images) = images else { return self.tell_of_message(lens) };
        let Some(transition) = &self.transition else { return self.marks };
        match lens.show(self.subject, transition, &self.of_images, &mut made.update) {
            Shown::Nothing => self.marks,
            shown => self.tell_shown(shown, images),
        }
    }

    fn tell_shown(&self, shown: Shown, images: Images) -> Telling {
        let form = match shown {
            Shown::Image | Shown::Update if images == Images::Full => Form::Full,
            Shown::Image => Form::Image,
            Shown::Update => Form::Update,
            Shown::Left => Form::Left,
            Shown::Removed | Shown::Nothing => Form::Delete,
        };
        Telling {
            form: Some(form),
            recovers: self.marks.recovers && form != Form::Delete,
            is_new_image: shown == Shown::Image,
            ..self.marks
        }
    }

    fn tell_of_message(&self, lens: &Lens) -> Telling {
        let Change { message, decoded, dictionary, .. } = self.change;
        let is_news = self.change.telling(None).form.is_some();
        let Some(message) = message.filter(|_| is_news) else { return Telling::default() };
        let fields = decoded.map(|decoded| decoded.fields.clone()).unwrap_or_default();
        let header = |name: &str| headers::get_by_identifier(message.headers, name);
        if !lens.view().admits_message(&fields, header, dictionary, &self.of_message) {
            return Telling::default();
        }
        Telling { form: Some(Form::Message), ..Telling::default() }
    }
}
