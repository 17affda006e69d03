//! Carrying out a plug-in's decision.

use super::content::Content;
use super::image::{HeldBook, Image};
use super::marks::Reason;
use super::outcome::{Effect, Outcome, Problem};
use super::plugin::{Decision, Decoded, Message};
use super::sequence::{self, Order};
use super::{Cache, Locked};
use crate::clock::Millis;
use crate::market::book::{Applied, BookError};
use crate::market::field::{Field, Fields};
use crate::market::header::{Header, MsgType, Status};
use crate::market::merge::{Rules, merge_into};
use crate::market::{Encoding, known};

#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The connection that published.
    pub publisher: u64,
    pub now: Millis,
}

impl Locked<'_> {
    /// Marks the image that `outcome` has left, if it has left one.
    #[cold]
    pub fn doubt(&mut self, outcome: &mut Outcome, reason: Reason) {
        if let Some(slot) = outcome.slot.filter(|_| outcome.effect != Effect::Removed) {
            outcome.suspect_after = self.change(slot, |image| {
                image.suspect(reason);
                image.suspicion()
            });
        }
    }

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
        let outcome = Outcome::new(Effect::Withheld, slot, None);
        let mut work = Work { cache: self.cache, message, source, spare, outcome };
        if let (Decision::Merge, Ok(update), Some(slot)) = (decision, &message.decoded, slot) {
            self.change(slot, |image| {
                work.outcome.suspect_before = image.suspicion();
                let result = work.update(image, update);
                work.settle(result);
                work.finish(image, result);
            });
            return work.outcome;
        }
        self.apply_other(decision, &mut work);
        work.outcome
    }

    /// Everything but an update of an image.
    #[inline(never)]
    fn apply_other(&mut self, decision: Decision, work: &mut Work<'_>) {
        work.outcome.suspect_before = work.outcome.slot.and_then(|s| self.image(s)?.suspicion());
        let result = self.carry_out(decision, work);
        work.settle(result);
        if let Some(slot) = work.outcome.slot.filter(|_| result != Ok(Effect::Removed)) {
            self.change(slot, |image| work.finish(image, result));
        }
    }

    fn carry_out(&mut self, decision: Decision, work: &mut Work<'_>) -> Result<Effect, Problem> {
        let message = work.message;
        let unreadable = |otherwise| match message.decoded {
            Err(Some(error)) => Problem::Unreadable(error),
            _ => otherwise,
        };
        let is_passed_by = decision == Decision::Discard && message.decoded.is_ok();
        if !matches!(message.version, 1 | 2) && self.cache.reads_fields && !is_passed_by {
            return Err(Problem::UnknownVersion);
        }
        match (decision, &message.decoded, work.outcome.slot) {
            (Decision::Merge, Ok(update), _) => {
                let is_book = update.header.msg_type.is_some_and(MsgType::is_book);
                if is_book || !self.cache.settings.cache_update_before_initial {
                    return Err(Problem::NoImage);
                }
                let mut image = work.new_image(update, None)?;
                image.msg_type = Some(MsgType::INITIAL);
                image.marks = Default::default();
                image.suspect(Reason::NoInitial);
                work.outcome.slot = Some(self.put(None, image)?);
                Ok(Effect::Begun)
            }
            (Decision::Store, Ok(part), slot) if part.header.part > 1 => {
                self.change(slot.ok_or(Problem::NoImage)?, |image| work.add_part(image, part))
            }
            (Decision::Store, decoded, slot) => {
                let old = slot.and_then(|slot| self.image(slot));
                let image = match decoded {
                    Ok(decoded) => work.new_image(decoded, old)?,
                    Err(_) => work.image_of(Content::unread(message.payload, &self.cache.pools)?),
                };
                let speaks_for_itself = match message.type_code() {
                    Some(MsgType::BOOK_CLEAR) => old.is_some_and(Image::is_book),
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
            (Decision::DiscardAndMarkSuspect, Ok(other), slot) if message.msg_type().is_none() => {
                if let Some(slot) = slot {
                    self.change(slot, |image| {
                        image.suspect(Reason::NotApplied);
                        work.pass(image, &other.header);
                    });
                }
                Err(Problem::NoType)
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
    source: Source,
    spare: &'a mut Vec<u8>,
    outcome: Outcome,
}

/// Appends the fields of a book message that are not its levels.
pub(super) fn without_levels<'a>(fields: impl Iterator<Item = Field<'a>>, out: &mut Vec<u8>) {
    let kept = fields.filter(|field| !known::BOOK_CONTENT.contains(&field.key.id));
    kept.for_each(|field| out.extend_from_slice(field.packed));
}

impl Work<'_> {
    #[inline(always)]
    fn settle(&mut self, result: Result<Effect, Problem>) {
        match result {
            Ok(effect) => self.outcome.effect = effect,
            Err(problem) => self.outcome.problem = Some(problem),
        }
    }

    /// Notes the message in the image that is left after it.
    #[inline(always)]
    fn finish(&mut self, image: &mut Image, result: Result<Effect, Problem>) {
        if let Some(reason) = result.err().and_then(Problem::reason) {
            image.suspect(reason);
        }
        if self.message.decoded.is_ok() || self.outcome.effect == Effect::Stored {
            image.updated = self.source.now;
        }
        if !matches!(self.outcome.effect, Effect::Passed | Effect::Withheld) {
            image.publisher = self.source.publisher;
        }
        self.outcome.suspect_after = image.suspicion();
    }

    fn image_of(&self, content: Content) -> Image {
        Image::new(self.message.subject, content, self.message.version)
    }

    fn new_image(&mut self, decoded: &Decoded<'_>, old: Option<&Image>) -> Result<Image, Problem> {
        let Decoded { encoding, fields, header } = decoded;
        let is_clear = header.msg_type == Some(MsgType::BOOK_CLEAR);
        let mut image = if is_clear {
            self.cleared_book(fields.clone(), old)?
        } else {
            self.image_of(Content::of_fields(fields.as_bytes(), &self.cache.pools)?)
        };
        image.msg_type = if is_clear { Some(MsgType::BOOK_INITIAL) } else { header.msg_type };
        image.encoding = Some(*encoding);
        image.set_seq(header.seq);
        image.sender = header.sender;
        if let Some(old) = old {
            image.name_allowance = old.name_allowance;
            if self.is_older(header, old) {
                image.suspect(Reason::OlderImage);
            }
        }
        if header.msg_type.is_some_and(MsgType::is_book) {
            let mut held = HeldBook::new(&self.cache.settings, !is_clear);
            held.crossed_since = old.and_then(|old| old.book.as_ref()?.crossed_since);
            image.book = Some(held);
            let levels = if is_clear { Fields::default() } else { fields.clone() };
            // Readers that follow OpenMAMDA would skip those entries as they were published.
            if self.apply_levels(&mut image, levels, decoded, true).numeric_id {
                self.set_levels_apart(&mut image)?;
            }
        }
        note_status_and_part(&mut image, header);
        Ok(image)
    }

    /// Whether an image was made before a message that `old` already holds.
    fn is_older(&self, header: &Header, old: &Image) -> bool {
        let is_recap = matches!(
            header.msg_type,
            Some(MsgType::RECAP | MsgType::SNAPSHOT | MsgType::BOOK_RECAP | MsgType::BOOK_SNAPSHOT)
        );
        let (Some(last @ 1..), Some(seq @ 1..)) = (old.seq(), header.seq) else { return false };
        is_recap
            && sequence::distance(last, seq) < 0
            && (header.sender == old.sender || self.cache.settings.arbitrate)
            && self.cache.settings.check_sequence
            && !old.marks.allow_renumbering()
    }

    /// The fields of an empty book, which keeps the old one's others, such as its symbol.
    fn cleared_book(&mut self, fields: Fields<'_>, old: Option<&Image>) -> Result<Image, Problem> {
        let mut kept = Vec::new();
        if let Some(old) = old.filter(|old| old.is_book()) {
            without_levels(
                old.fields().filter(|field| field.key.id != known::MSG_STATUS),
                &mut kept,
            );
        }
        self.spare.clear();
        without_levels(fields, self.spare);
        merge_into(&mut kept, Fields::new(self.spare), false, self.message.dictionary);
        Ok(self.image_of(Content::of_fields(&kept, &self.cache.pools)?))
    }

    fn add_part(&mut self, image: &mut Image, part: &Decoded<'_>) -> Result<Effect, Problem> {
        if image.awaited_part != part.header.part || image.msg_type != part.header.msg_type {
            return Err(Problem::PartOutOfTurn);
        }
        note_status_and_part(image, &part.header);
        self.merge_content(image, part, true)?;
        image.set_seq(part.header.seq.or(image.seq()));
        Ok(Effect::Merged)
    }

    #[inline(always)]
    fn update(&mut self, image: &mut Image, update: &Decoded<'_>) -> Result<Effect, Problem> {
        let header = &update.header;
        let is_book_update = header.msg_type.is_some_and(MsgType::is_book);
        if image.version != self.message.version {
            return Err(Problem::PayloadVersion);
        }
        if image.encoding.is_none() || (is_book_update && !image.is_book()) {
            return Err(Problem::WrongKind);
        }
        let order = self.check_order(image, header);
        if (is_book_update || header.msg_type == Some(MsgType::TRADE)) && order != Order::Unnumbered
        {
            self.check_repeat(image, header, order)?;
        }
        if header.part != image.awaited_part.max(1) {
            image.suspect(Reason::Incomplete);
        }
        if order == Order::Next && image.marks.first().is_some() {
            image.marks.followed_on();
        }
        self.outcome.repeats = matches!(order, Order::Repeat | Order::Unnumbered);
        // A 0 that is not the wrap's is no number, and leaves the last one standing.
        if order == Order::Next || header.seq.is_some_and(|seq| seq != 0) {
            image.set_seq(header.seq);
        }
        if header.sender != 0 {
            image.sender = header.sender;
        }
        note_status_and_part(image, header);
        image.msg_type =
            Some(if image.is_book() { MsgType::BOOK_INITIAL } else { MsgType::INITIAL });
        self.merge_content(image, update, false)?;
        Ok(Effect::Merged)
    }

    /// A trade or a book update must not count twice.
    #[inline(always)]
    fn check_repeat(
        &self,
        image: &mut Image,
        header: &Header,
        order: Order,
    ) -> Result<(), Problem> {
        let digest = sequence::digest(&self.cache.hasher, self.message.payload);
        if order == Order::Repeat && header.part == 1 {
            if digest == image.digest {
                return Err(Problem::Duplicate);
            }
            if header.msg_type != Some(MsgType::TRADE) {
                return Err(Problem::Repeated);
            }
        }
        image.digest = digest;
        Ok(())
    }

    /// A message that is not cached still has its place in the sequence.
    fn pass(&self, image: &mut Image, header: &Header) {
        if self.check_order(image, header) == Order::Next {
            image.set_seq(header.seq);
        }
        if header.status.is_some_and(Status::is_stale) {
            image.suspect(Reason::StaleStatus);
        }
    }

    #[inline(always)]
    fn check_order(&self, image: &mut Image, header: &Header) -> Order {
        let changes_sender =
            header.sender != image.sender && header.sender != 0 && image.sender != 0;
        if changes_sender && !self.cache.settings.arbitrate {
            image.suspect(Reason::SenderChanged);
        }
        match Order::of(header, image.seq()) {
            Order::Repeat | Order::Gap if !self.cache.settings.check_sequence => Order::Unnumbered,
            Order::Gap => {
                image.suspect(Reason::Gap);
                Order::Gap
            }
            order => order,
        }
    }

    #[inline(always)]
    fn merge_content(
        &mut self,
        image: &mut Image,
        decoded: &Decoded<'_>,
        is_image: bool,
    ) -> Result<(), Problem> {
        let recursive = self.cache.settings.merge_submessages;
        let Some(held) = &image.book else {
            return self.merge_fields(image, decoded, Rules { skipped: 0..0, recursive });
        };
        if held.is_frozen {
            return Err(Problem::MaxMemory);
        }
        if held.levels_as_published {
            self.set_levels_apart(image)?;
        }
        self.merge_fields(image, decoded, Rules { skipped: known::BOOK_CONTENT, recursive })?;
        if decoded.header.msg_type.is_some_and(MsgType::is_book) {
            let before = image.footprint();
            self.apply_levels(image, decoded.fields.clone(), decoded, is_image);
            let growth = image.footprint().saturating_sub(before);
            if growth > 0 && !self.cache.has_room_for(growth) {
                image.book.iter_mut().for_each(|held| held.is_frozen = true);
                image.suspect(Reason::NoRoom);
                self.outcome.problem = Some(Problem::MaxMemory);
            }
        }
        Ok(())
    }

    /// From now on the levels are served from the book.
    #[cold]
    fn set_levels_apart(&mut self, image: &mut Image) -> Result<(), Problem> {
        self.spare.clear();
        without_levels(image.content.fields(), self.spare);
        image.content.replace(self.spare, self.cache)?;
        image.book.iter_mut().for_each(|held| held.levels_as_published = false);
        Ok(())
    }

    #[inline(always)]
    fn merge_fields(
        &mut self,
        image: &mut Image,
        delta: &Decoded<'_>,
        rules: Rules,
    ) -> Result<(), Problem> {
        if image.content.overwrite(delta.fields.clone(), &rules).is_err() {
            let dictionary = self.message.dictionary;
            image.content.merge(
                delta.fields.clone(),
                &rules,
                dictionary,
                self.cache,
                self.spare,
            )?;
            image.content.teach(dictionary, &mut image.name_allowance, self.cache);
        }
        Ok(())
    }

    /// A book that stops at a bad level stays so, as it does in a subscriber, and is suspect.
    #[inline(always)]
    fn apply_levels(
        &mut self,
        image: &mut Image,
        levels: Fields<'_>,
        decoded: &Decoded<'_>,
        is_image: bool,
    ) -> Applied {
        let Some(book) = image.book_mut() else { return Applied::default() };
        let result = book.apply(levels, is_image);
        if result != Ok(Applied::default()) {
            self.note_book_faults(image, result, decoded.encoding);
        }
        if !self.cache.settings.crossed_after.is_zero() {
            self.check_crossing(image);
        }
        result.unwrap_or_default()
    }

    #[cold]
    fn note_book_faults(
        &mut self,
        image: &mut Image,
        result: Result<Applied, BookError>,
        encoding: Encoding,
    ) {
        let (problem, reason) = match result {
            Err(error) => (Problem::Book(error), Some(Reason::NotApplied)),
            Ok(applied) if applied.lost_precision => {
                (Problem::PricePrecision, Some(Reason::PricePrecision))
            }
            Ok(applied) if applied.implied_delete && encoding == Encoding::Json => {
                (Problem::ImpliedDelete, None)
            }
            Ok(_) => return,
        };
        self.outcome.problem = Some(problem);
        if let Some(reason) = reason {
            image.suspect(reason);
        }
    }

    #[inline(never)]
    fn check_crossing(&self, image: &mut Image) {
        let Some(held) = &mut image.book else { return };
        if held.book.is_crossed() {
            held.crossed_since.get_or_insert(self.source.now);
        } else if held.crossed_since.take().is_some() {
            image.marks.uncrossed();
        }
        if image.is_crossed_too_long(&self.cache.settings, self.source.now) {
            image.suspect(Reason::Crossed);
        }
    }
}

#[inline(always)]
fn note_status_and_part(image: &mut Image, header: &Header) {
    if header.status.is_some_and(Status::is_stale) {
        image.suspect(Reason::StaleStatus);
    }
    image.awaited_part = if header.is_last_part() { 0 } else { header.part + 1 };
}
