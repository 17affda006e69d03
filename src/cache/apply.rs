//! Carrying out a plug-in's decision.

use std::ops::Range;

use super::image::{Image, Layout, Order, Reason};
use super::plugin::{Decision, Decoded, Message};
use super::{Cache, Locked};
use crate::clock::Millis;
use crate::market::book::{Book, BookError};
use crate::market::field::Fields;
use crate::market::header::{Header, MsgType, Status};
use crate::market::merge::{self, Merged, merge, merge_owned, overwrite_in_order};
use crate::market::{DecodeError, Encoding, MAX_PACKED_LEN, known};

/// Top-level fields in one image.
pub const MAX_FIELDS: usize = 16_384;

#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The connection that published.
    pub publisher: u64,
    pub now: Millis,
}

/// What a message did to its subject's image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It is the new image, or the first part of it.
    Stored,
    Merged,
    /// It began an image without looking like one, so subscribers get the image in its place.
    Begun,
    Removed,
    /// It is no update, and left the image as it was.
    Passed,
    /// It was not applied, so it must not reach those who keep a picture.
    Withheld,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("the payload is unreadable: {0}")]
    Unreadable(DecodeError),
    #[error("messages of this type are not cached")]
    Discarded,
    #[error("the plug-in refused the message")]
    Refused,
    #[error("an update came before any image")]
    NoImage,
    #[error("the update is not for this kind of image")]
    WrongKind,
    #[error("the update's Payload-Version is not the image's")]
    PayloadVersion,
    #[error("a book update repeats the last MdSeqNum")]
    Repeated,
    #[error("a part came out of turn")]
    PartOutOfTurn,
    #[error("the book cannot be applied: {0}")]
    Book(BookError),
    #[error("an entry has a size but no wEntryAction, which makes it a delete")]
    ImpliedDelete,
    #[error("the image would have more than {MAX_FIELDS} fields or {MAX_PACKED_LEN} bytes")]
    MaxFields,
    #[error("the cache holds max_subjects")]
    MaxSubjects,
    #[error("the cache holds max_memory")]
    MaxMemory,
}

impl Problem {
    /// Why an image is suspect after a message was withheld for this.
    fn reason(self) -> Option<Reason> {
        match self {
            Self::Repeated | Self::NoImage => None,
            Self::PayloadVersion => Some(Reason::PayloadVersion),
            Self::PartOutOfTurn => Some(Reason::Incomplete),
            Self::MaxSubjects | Self::MaxMemory => Some(Reason::NoRoom),
            _ => Some(Reason::NotApplied),
        }
    }

    /// The name of the limit that was met, if that is the problem.
    pub fn limit(self) -> Option<&'static str> {
        Some(match self {
            Self::MaxSubjects => "max_subjects",
            Self::MaxMemory => "max_memory",
            Self::MaxFields | Self::Unreadable(DecodeError::TooLarge) => "image_fields",
            Self::Unreadable(DecodeError::TooDeep) => "nesting",
            Self::Unreadable(DecodeError::TooManyNames | DecodeError::NameTooLong) => "field_names",
            Self::Book(BookError::TooManyLevels) => "book_levels",
            Self::Book(BookError::TooManyEntries | BookError::PositionTooFar) => "book_entries",
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub effect: Effect,
    /// Where the image is, or was until it was removed.
    pub slot: Option<usize>,
    pub suspect_before: Option<Reason>,
    pub suspect_after: Option<Reason>,
    pub problem: Option<Problem>,
    /// The message's number did not move the sequence on.
    pub repeats: bool,
}

impl Outcome {
    pub fn new(effect: Effect, slot: Option<usize>, suspect_before: Option<Reason>) -> Self {
        Self { effect, slot, suspect_before, suspect_after: None, problem: None, repeats: false }
    }
}

impl Locked<'_> {
    /// Applies `message` to the image in `slot`. `spare` is scratch space.
    #[inline]
    pub fn apply(
        &mut self,
        slot: Option<usize>,
        message: &Message<'_>,
        decision: Decision,
        source: Source,
        spare: &mut Vec<u8>,
    ) -> Outcome {
        let before = slot.and_then(|slot| self.shard.images[slot].suspicion());
        let outcome = Outcome::new(Effect::Withheld, slot, before);
        let mut work = Work { cache: self.cache, message, spare, outcome };
        let result = self.carry_out(decision, &mut work);
        let mut outcome = work.outcome;
        match result {
            Ok(effect) => outcome.effect = effect,
            Err(problem) => outcome.problem = Some(problem),
        }
        let Some(slot) = outcome.slot.filter(|_| outcome.effect != Effect::Removed) else {
            return outcome;
        };
        if let Some(reason) = result.err().and_then(Problem::reason) {
            self.change(slot, |image| image.suspect(reason));
        }
        let image = &mut self.shard.images[slot];
        if message.decoded.is_ok() || outcome.effect == Effect::Stored {
            image.updated = source.now;
        }
        if !matches!(outcome.effect, Effect::Passed | Effect::Withheld) {
            image.publisher = source.publisher;
        }
        outcome.suspect_after = image.suspicion();
        outcome
    }

    #[inline]
    fn carry_out(&mut self, decision: Decision, work: &mut Work<'_>) -> Result<Effect, Problem> {
        let message = work.message;
        let unreadable = |otherwise| match message.decoded {
            Err(Some(error)) => Problem::Unreadable(error),
            _ => otherwise,
        };
        match (decision, &message.decoded, work.outcome.slot) {
            (Decision::Merge, Ok(update), Some(slot)) => {
                self.change(slot, |image| work.update(image, update))
            }
            (Decision::Merge, Ok(update), None) => {
                let is_book = update.header.msg_type.is_some_and(MsgType::is_book);
                if is_book || !self.cache.settings.cache_update_before_initial {
                    return Err(Problem::NoImage);
                }
                let mut image = work.new_image(update, None)?;
                (image.msg_type, image.mark) = (Some(MsgType::INITIAL), Some(Reason::NoInitial));
                work.outcome.slot = Some(self.put(None, image)?);
                Ok(Effect::Begun)
            }
            (Decision::Store, Ok(part), slot) if part.header.part > 1 => {
                self.change(slot.ok_or(Problem::NoImage)?, |image| work.add_part(image, part))
            }
            (Decision::Store, decoded, slot) => {
                let image = match decoded {
                    Ok(decoded) => work.new_image(decoded, slot.and_then(|s| self.image(s)))?,
                    Err(_) => work.image_holding(message.payload)?,
                };
                let had_book = slot.and_then(|slot| self.image(slot)).is_some_and(Image::is_book);
                let speaks_for_itself = match message.type_code() {
                    Some(MsgType::BOOK_CLEAR) => had_book,
                    msg_type => decoded.is_err() || msg_type.is_some_and(MsgType::is_image),
                };
                work.outcome.slot = Some(self.put(slot, image)?);
                Ok(if speaks_for_itself { Effect::Stored } else { Effect::Begun })
            }
            (Decision::Remove, _, Some(slot)) => {
                self.remove(slot);
                Ok(Effect::Removed)
            }
            (Decision::Remove, _, None) => Ok(Effect::Withheld),
            (Decision::Discard, Ok(other), Some(slot)) => {
                work.outcome.problem = Some(Problem::Discarded);
                self.change(slot, |image| work.pass(image, &other.header));
                Ok(Effect::Passed)
            }
            (Decision::Discard, ..) => {
                work.outcome.problem = Some(unreadable(Problem::Discarded));
                Ok(Effect::Withheld)
            }
            (Decision::Merge | Decision::DiscardAndMarkSuspect, ..) => {
                Err(unreadable(Problem::Refused))
            }
        }
    }
}

/// One message on its way into an image.
struct Work<'a> {
    cache: &'a Cache,
    message: &'a Message<'a>,
    spare: &'a mut Vec<u8>,
    outcome: Outcome,
}

/// The fields of a book message that are not its levels.
pub(super) fn without_levels(fields: Fields<'_>, out: &mut Vec<u8>) {
    let kept = fields.filter(|field| !known::BOOK_CONTENT.contains(&field.key.id));
    kept.for_each(|field| out.extend_from_slice(field.packed));
}

impl Work<'_> {
    fn image_holding(&self, content: &[u8]) -> Result<Image, Problem> {
        let content = self.cache.pools.filled(content)?;
        Ok(Image::new(self.message.subject, content, self.message.version))
    }

    fn new_image(&mut self, decoded: &Decoded<'_>, old: Option<&Image>) -> Result<Image, Problem> {
        let Decoded { encoding, fields, header } = decoded;
        let (count, has_duplicates) = merge::count(fields.clone());
        if count > MAX_FIELDS {
            return Err(Problem::MaxFields);
        }
        let mut image = if header.msg_type == Some(MsgType::BOOK_CLEAR) {
            self.cleared_book(fields.clone(), old)?
        } else {
            let mut image = self.image_holding(fields.as_bytes())?;
            (image.msg_type, image.layout) = (header.msg_type, Layout::fresh(has_duplicates));
            if header.msg_type.is_some_and(MsgType::is_book) {
                (image.book, image.levels_as_published) = (Some(Box::default()), true);
                self.apply_levels(&mut image, decoded, true);
            }
            image
        };
        (image.encoding, image.seq, image.sender) = (Some(*encoding), header.seq, header.sender);
        note_status_and_part(&mut image, header);
        Ok(image)
    }

    /// An empty book that keeps the old one's other fields, such as its symbol.
    fn cleared_book(&self, fields: Fields<'_>, old: Option<&Image>) -> Result<Image, Problem> {
        let (mut kept, mut new) = (Vec::new(), Vec::new());
        let old = old.filter(|old| old.is_book()).map_or(&[][..], |old| old.content.bytes());
        without_levels(Fields::new(old), &mut new);
        let lasting = Fields::new(&new).filter(|field| field.key.id != known::MSG_STATUS);
        lasting.for_each(|field| kept.extend_from_slice(field.packed));
        new.clear();
        without_levels(fields, &mut new);
        merge_owned(&mut kept, Fields::new(&new), false);
        let mut image = self.image_holding(&kept)?;
        (image.msg_type, image.book) = (Some(MsgType::BOOK_INITIAL), Some(Box::default()));
        Ok(image)
    }

    fn add_part(&mut self, image: &mut Image, part: &Decoded<'_>) -> Result<Effect, Problem> {
        if image.awaited_part != part.header.part || image.msg_type != part.header.msg_type {
            return Err(Problem::PartOutOfTurn);
        }
        self.merge_content(image, part, true)?;
        image.seq = part.header.seq.or(image.seq);
        note_status_and_part(image, &part.header);
        Ok(Effect::Merged)
    }

    #[inline]
    fn update(&mut self, image: &mut Image, update: &Decoded<'_>) -> Result<Effect, Problem> {
        let header = &update.header;
        let is_book_update = header.msg_type.is_some_and(MsgType::is_book);
        if image.version != self.message.version {
            return Err(Problem::PayloadVersion);
        }
        if image.encoding.is_none() || (is_book_update && !image.is_book()) {
            return Err(Problem::WrongKind);
        }
        let continues = header.part > 1 && header.part == image.awaited_part;
        let order = self.check_order(image, header);
        if order == Order::Repeat && is_book_update && !continues {
            return Err(Problem::Repeated);
        }
        if !continues && (header.part > 1 || image.awaited_part != 0) {
            image.suspect(Reason::Incomplete);
        }
        if order == Order::Next && image.mark.is_some_and(Reason::is_doubt) {
            image.mark = None;
        }
        self.outcome.repeats = matches!(order, Order::Repeat | Order::Unnumbered);
        advance(image, header, order);
        if header.sender != 0 {
            image.sender = header.sender;
        }
        note_status_and_part(image, header);
        image.msg_type =
            Some(if image.is_book() { MsgType::BOOK_INITIAL } else { MsgType::INITIAL });
        self.merge_content(image, update, false)?;
        Ok(Effect::Merged)
    }

    /// A message that is not cached still has its place in the sequence.
    fn pass(&self, image: &mut Image, header: &Header) {
        if self.check_order(image, header) == Order::Next {
            image.seq = header.seq;
        }
        if header.status.is_some_and(Status::is_stale) {
            image.suspect(Reason::StaleStatus);
        }
    }

    #[inline]
    fn check_order(&self, image: &mut Image, header: &Header) -> Order {
        if header.sender != image.sender && header.sender != 0 && image.sender != 0 {
            image.suspect(Reason::SenderChanged);
        }
        match image.order_of(header) {
            Order::Repeat | Order::Gap if !self.cache.settings.check_sequence => Order::Unnumbered,
            Order::Gap => {
                image.suspect(Reason::Gap);
                Order::Gap
            }
            order => order,
        }
    }

    #[inline]
    fn merge_content(
        &mut self,
        image: &mut Image,
        decoded: &Decoded<'_>,
        is_image: bool,
    ) -> Result<(), Problem> {
        if !image.is_book() {
            return self.merge_fields(image, decoded.fields.clone());
        }
        // The update that took a book past `max_memory` cannot be undone, so it is the last.
        if image.mark == Some(Reason::NoRoom) {
            return Err(Problem::MaxMemory);
        }
        if image.levels_as_published {
            self.spare.clear();
            without_levels(Fields::new(image.content.bytes()), self.spare);
            self.cache.pools.refill(&mut image.content, self.spare)?;
            image.levels_as_published = false;
            image.layout = Layout::fresh(image.layout == Layout::Unordered);
        }
        self.merge_fields(image, decoded.fields.clone())?;
        if decoded.header.msg_type.is_some_and(MsgType::is_book) {
            let before = image.footprint();
            self.apply_levels(image, decoded, is_image);
            let growth = image.footprint().saturating_sub(before);
            if growth > 0 && !self.cache.has_room_for(growth) {
                (image.mark, self.outcome.problem) =
                    (Some(Reason::NoRoom), Some(Problem::MaxMemory));
            }
        }
        Ok(())
    }

    #[inline]
    fn merge_fields(&mut self, image: &mut Image, delta: Fields<'_>) -> Result<(), Problem> {
        let skipped = if image.is_book() { known::BOOK_CONTENT } else { 0..0 };
        let from = match image.layout {
            Layout::OrderedFrom(from) if !self.cache.settings.merge_submessages => from.into(),
            _ => return self.merge_any(image, delta, skipped),
        };
        let (buffer, len) = image.content.parts_mut();
        for from in [from, 0] {
            if let Some(first) =
                overwrite_in_order(buffer, len, from, delta.clone(), skipped.clone())
            {
                if from == 0 {
                    image.layout = Layout::OrderedFrom(first.try_into().unwrap_or(0));
                }
                return Ok(());
            }
        }
        // A new field is rare, and leaves the quick way open. Another order is the feed's habit.
        let before = Fields::new(image.content.bytes()).count();
        let merged = self.merge_any(image, delta, skipped);
        image.layout = Layout::fresh(Fields::new(image.content.bytes()).count() == before);
        merged
    }

    #[inline(never)]
    fn merge_any(
        &mut self,
        image: &mut Image,
        delta: Fields<'_>,
        skipped: Range<u16>,
    ) -> Result<(), Problem> {
        let Cache { settings, pools, .. } = self.cache;
        let recursive = settings.merge_submessages;
        let merged = merge(image.content.bytes_mut(), delta, skipped, recursive, self.spare);
        let Merged::Rebuilt { fields } = merged else { return Ok(()) };
        let (len, capacity) = (self.spare.len(), image.content.capacity());
        if fields > MAX_FIELDS || len > MAX_PACKED_LEN {
            return Err(Problem::MaxFields);
        }
        if len > capacity && !self.cache.has_room_for(pools.capacity_for(len) - capacity) {
            return Err(Problem::MaxMemory);
        }
        pools.refill(&mut image.content, self.spare)
    }

    /// A book that stops at a bad level stays so, as it does in a subscriber, and is suspect.
    #[inline]
    fn apply_levels(&mut self, image: &mut Image, decoded: &Decoded<'_>, is_image: bool) {
        let book: &mut Book = image.book.get_or_insert_default();
        match book.apply(decoded.fields.clone(), is_image) {
            Ok(applied) if applied.implied_delete && decoded.encoding == Encoding::Json => {
                self.outcome.problem = Some(Problem::ImpliedDelete);
            }
            Ok(_) => {}
            Err(error) => {
                self.outcome.problem = Some(Problem::Book(error));
                image.suspect(Reason::NotApplied);
            }
        }
    }
}

/// A 0 that is not the wrap's is no number, and leaves the last one standing.
#[inline]
fn advance(image: &mut Image, header: &Header, order: Order) {
    if order == Order::Next || header.seq.is_some_and(|seq| seq != 0) {
        image.seq = header.seq;
    }
}

#[inline]
fn note_status_and_part(image: &mut Image, header: &Header) {
    if header.status.is_some_and(Status::is_stale) {
        image.suspect(Reason::StaleStatus);
    }
    image.awaited_part = if header.is_last_part() { 0 } else { header.part + 1 };
}
