//! Applying a message to a book as OpenMAMDA's listener does, quirks included: a late joiner must
//! end up with the book that an early one built from the same messages.

use smallvec::SmallVec;

use super::changes::{Action, EntryChange, LevelChange};
use super::entries::Entry;
use super::level::Rank;
use super::message::{BookFields, Children, EntryFields, EntryId, Form, Kept, LevelFields};
use super::{Book, BookError, Level, MAX_LEVELS, Side, Summary};
use crate::market::field::Fields;
use crate::market::known;
use crate::market::value::Number;

/// `wBookType` values: levels exist only through their entries, and entries are ignored.
const BY_ENTRY: i64 = 1;
const BY_LEVEL: i64 = 2;
/// The part of itself by which rounding may move a price. Less is a double's noise.
const TOLERANCE: f64 = 1e-6;

/// What a message held that OpenMAMDA takes, but probably not as it was meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// An entry had a size but no action, which makes it a delete.
    pub implied_delete: bool,
    /// Rounding moved a price so far that it may now be its neighbour's.
    pub lost_precision: bool,
    /// An entry's id was a number, which the book holds as its digits.
    pub numeric_id: bool,
}

/// The reading state of one message.
struct Pass<'a> {
    book_type: i64,
    book_time: Kept<'a>,
    level: LevelFields<'a>,
    /// Cleared only when an entry is used, so a skipped level's flat entry passes to the next.
    entry: EntryFields<'a>,
    applied: Applied,
    /// What became of the current level's entries, if the book records its changes.
    entry_changes: Option<Vec<EntryChange>>,
}

impl Book {
    /// Applies the levels of an update, or of an image to an empty book.
    /// After an error, the levels before the bad one stay applied.
    #[inline(never)]
    pub fn apply(&mut self, message: Fields<'_>, is_image: bool) -> Result<Applied, BookError> {
        let fields = BookFields::read(message.clone());
        let mut pass = Pass {
            book_type: fields.book_type,
            book_time: fields.time,
            level: LevelFields::default(),
            entry: EntryFields::default(),
            applied: Applied::default(),
            entry_changes: self.changes.as_ref().map(|_| Vec::new()),
        };
        if fields.market_orders != [None, None] {
            self.apply_market_orders(fields.market_orders, &mut pass)?;
        }
        let form = fields.levels.form;
        if fields.levels.count == Some(0) {
            return Ok(pass.applied);
        }
        let mut levels = fields.levels.iter(known::NUMBERED_LEVELS);
        let is_flat_update = matches!(form, Form::Flat) && !is_image;
        let mut next = if is_flat_update { Some(Ok(message)) } else { levels.next() };
        while let Some(level) = next {
            pass.level.read(level?, &mut pass.entry)?;
            self.apply_level(&mut pass)?;
            next = levels.next();
            // In the numbered form, a level's fields are the defaults of the next.
            if next.is_some() && matches!(form, Form::Vector(_)) {
                pass.level = LevelFields::default();
            }
        }
        Ok(pass.applied)
    }

    #[inline(always)]
    fn apply_level(&mut self, pass: &mut Pass<'_>) -> Result<(), BookError> {
        let side = pass.level.side()?;
        let price = self.round(pass.level.price);
        pass.applied.lost_precision |=
            (price - pass.level.price).abs() > pass.level.price.abs() * TOLERANCE;
        let is_full = self.level_count() >= MAX_LEVELS;
        let ladder = &mut self.ladders[side as usize];
        let (place, found) = ladder.find(Rank::of(side, price));
        let mut new = None;
        let before = self.changes.as_ref().and_then(|_| Some(found.as_ref()?.summary()));
        let level = match found {
            Some(level) => level,
            None if !pass.may_create_level() => return Ok(()),
            None if is_full => return Err(BookError::TooManyLevels),
            None => new.insert(Level::new(side, price)),
        };
        self.level_bytes -= level.heap_bytes();
        let kept = pass.update(level);
        let after = (kept != Ok(false)).then_some(&*level);
        self.level_bytes += after.map_or(0, Level::heap_bytes);
        if let Some(changes) = &mut self.changes {
            changes.push(pass.change(side, false, before, after));
        }
        match (new, kept) {
            (Some(_), Ok(false)) => {}
            (Some(level), _) => ladder.insert(place, level),
            (None, Ok(false)) => ladder.remove(place),
            (None, _) => {}
        }
        kept.map(drop)
    }

    #[cold]
    fn apply_market_orders<'a>(
        &mut self,
        vectors: [Option<&'a [u8]>; 2],
        pass: &mut Pass<'a>,
    ) -> Result<(), BookError> {
        for vector in vectors.into_iter().flatten() {
            let first = Children { form: Form::Vector(vector), count: Some(1) };
            for level in first.iter(0..0) {
                pass.level.read(level?, &mut pass.entry)?;
                self.apply_market_level(pass)?;
                pass.level = LevelFields::default();
            }
        }
        Ok(())
    }

    fn apply_market_level(&mut self, pass: &mut Pass<'_>) -> Result<(), BookError> {
        let side = pass.level.side()?;
        let slot = &mut self.market_orders[side as usize];
        let before = slot.as_ref().map(Level::summary);
        let mut level = slot.take().unwrap_or_else(|| Level::new(side, 0.0));
        self.level_bytes -= level.heap_bytes();
        level.rank = Rank::of(side, pass.level.price);
        let kept = pass.update(&mut level);
        if kept != Ok(false) {
            self.level_bytes += slot.insert(level).heap_bytes();
        }
        if let Some(changes) = &mut self.changes {
            changes.push(pass.change(side, true, before, slot.as_ref()));
        }
        kept.map(drop)
    }
}

/// A level while its entries are applied.
#[derive(Default)]
struct Sizing {
    /// The level's size by its last entry, for a message without `wPlSize`.
    derived: Option<Number>,
    emptied: bool,
}

impl Pass<'_> {
    #[cold]
    fn record_entry(&mut self, entry: Entry<'_>, action: Action, position: usize) {
        let Entry { id, size, details } = entry;
        let change = EntryChange { id: id.into(), action, size, position, details: details.into() };
        self.entry_changes.get_or_insert_default().push(change);
    }

    #[cold]
    fn change(
        &mut self,
        side: Side,
        is_market: bool,
        before: Option<Summary>,
        after: Option<&Level>,
    ) -> LevelChange {
        let entries = self.entry_changes.as_mut().map(std::mem::take).unwrap_or_default();
        LevelChange::new(side, is_market, before, after, entries)
    }

    #[inline(always)]
    fn may_create_level(&self) -> bool {
        let is_entry_delete = self.book_type == BY_ENTRY && self.entry.is_delete();
        !self.level.is_delete && !is_entry_delete
    }

    /// Applies the current level's fields, and says whether the level is still there.
    #[inline(always)]
    fn update(&mut self, level: &mut Level) -> Result<bool, BookError> {
        let mut sizing = Sizing::default();
        let has_entries = !matches!(self.level.entries.form, Form::Flat) || self.entry.id.is_some();
        if has_entries && self.book_type != BY_LEVEL && self.level.entries.count != Some(0) {
            self.apply_entries(level, &mut sizing)?;
        }
        if self.level.is_delete || sizing.emptied {
            return Ok(false);
        }
        level.set_size(self.level.size.or(sizing.derived).unwrap_or(Number::ZERO));
        level.hints = self.level.hints.or(level.hints);
        level.num_entries = match self.book_type {
            BY_ENTRY => level.detail.as_ref().map_or(0, |detail| detail.entries.count() as u32),
            _ => self.level.num_entries,
        };
        let is_kept = level.is_visible() || level.has_entries();
        let time = self.level.time.or(self.book_time);
        if time.is_some() && is_kept {
            let kept = &mut level.detail.get_or_insert_default().time;
            kept.clear();
            time.put(known::PL_TIME, kept);
        }
        Ok(is_kept)
    }

    #[inline(never)]
    fn apply_entries(&mut self, level: &mut Level, sizing: &mut Sizing) -> Result<(), BookError> {
        if matches!(self.level.entries.form, Form::Flat) {
            return self.use_entry(level, sizing);
        }
        for entry in self.level.entries.iter(known::NUMBERED_ENTRIES) {
            self.entry.read(entry?)?;
            self.use_entry(level, sizing)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn use_entry(&mut self, level: &mut Level, sizing: &mut Sizing) -> Result<(), BookError> {
        match self.entry.id {
            None | Some(EntryId::Text([])) => {}
            Some(EntryId::Text(id)) => self.apply_entry(id, level, sizing)?,
            Some(EntryId::Number(packed)) => {
                let id = Fields::new(packed).next().and_then(|field| field.entry_id());
                self.applied.numeric_id = true;
                self.apply_entry(&id.ok_or(BookError::BadEntryId)?, level, sizing)?;
            }
        }
        self.entry = EntryFields::default();
        Ok(())
    }

    #[inline]
    fn apply_entry(
        &mut self,
        id: &[u8],
        level: &mut Level,
        sizing: &mut Sizing,
    ) -> Result<(), BookError> {
        let size = self.entry.size.unwrap_or(Number::ZERO);
        let level_size = level.size();
        let entries = &mut level.detail.get_or_insert_default().entries;
        if !self.entry.is_delete() {
            self.entry.time = self.entry.time.or(self.level.time);
            let mut details = SmallVec::<[u8; 64]>::new();
            self.entry.put_details(&mut details);
            let entry = Entry { id, size, details: &details };
            let position = self.entry.position;
            let moves = self.entry.action == Some(b'U');
            let previous = entries.set(entry, position.checked_sub(1), moves)?;
            if self.entry_changes.is_some() {
                let action = if previous.is_some() { Action::Update } else { Action::Add };
                let was_placed = previous.is_none() || moves;
                self.record_entry(entry, action, if was_placed { position } else { 0 });
            }
            sizing.derived = Some(level_size.adjusted(size, previous.unwrap_or(Number::ZERO)));
            return Ok(());
        }
        self.applied.implied_delete |= self.entry.action.is_none() && size.to_f64() != 0.0;
        match entries.remove(id) {
            Some(previous) => {
                if self.entry_changes.is_some() {
                    let gone = Entry { id, size: Number::ZERO, details: &[] };
                    self.record_entry(gone, Action::Delete, 0);
                }
                sizing.derived = Some(level_size.adjusted(size, previous));
                sizing.emptied |= self.book_type == BY_ENTRY && entries.count() == 0;
                level.set_size(level_size.adjusted(Number::ZERO, size));
            }
            None if self.book_type == BY_ENTRY => sizing.derived = Some(level_size),
            None => {}
        }
        Ok(())
    }
}
