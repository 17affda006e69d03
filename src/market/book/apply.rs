//! Applying a message to a book as OpenMAMDA's listener does, quirks included: a late joiner must
//! end up with the book that an early one built from the same messages.

use std::collections::btree_map::Entry as Slot;

use super::changes::{Action, EntryChange, LevelChange};
use super::message::{BookFields, EntryFields, LevelFields};
use super::{Book, BookError, Level, MAX_LEVELS, Side, price_key, round_price};
use crate::market::field::{Field, Fields, Key, put};
use crate::market::known;
use crate::market::value::Number;

/// `wBookType` values: levels exist only through their entries, and entries are ignored.
const BY_ENTRY: i64 = 1;
const BY_LEVEL: i64 = 2;

/// What a message held that is legal but probably not meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// An entry had a size but no action, which makes it a delete.
    pub implied_delete: bool,
}

/// The reading state of one message.
struct Pass<'a> {
    book_type: i64,
    book_time: Option<Field<'a>>,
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
    pub fn apply(&mut self, message: Fields<'_>, is_image: bool) -> Result<Applied, BookError> {
        let fields = BookFields::read(message.clone());
        let mut pass = Pass {
            book_type: fields.book_type,
            book_time: fields.time(),
            level: LevelFields::default(),
            entry: EntryFields::default(),
            applied: Applied::default(),
            entry_changes: self.changes.as_ref().map(|_| Vec::new()),
        };
        for market in fields.market_orders.iter().flatten().flat_map(|f| f.messages().take(1)) {
            pass.level.read(market, &mut pass.entry)?;
            self.apply_market_level(&mut pass)?;
            pass.level = LevelFields::default();
        }
        let levels = &fields.levels;
        if levels.count == Some(0) {
            return Ok(pass.applied);
        }
        if levels.is_flat() && !is_image {
            pass.level.read(message, &mut pass.entry)?;
            self.apply_level(&mut pass)?;
        }
        levels.for_each(known::NUMBERED_LEVELS, |level| {
            // In the numbered form, a level's fields are the defaults of the next.
            if levels.vector.is_some() {
                pass.level = LevelFields::default();
            }
            pass.level.read(level, &mut pass.entry)?;
            self.apply_level(&mut pass)
        })?;
        Ok(pass.applied)
    }

    fn apply_level(&mut self, pass: &mut Pass<'_>) -> Result<(), BookError> {
        let full = self.levels[0].len() + self.levels[1].len() >= MAX_LEVELS;
        let price = round_price(pass.level.price);
        let side = pass.side()?;
        let mut before = None;
        let mut slot = match self.levels[side as usize].entry(price_key(price)) {
            Slot::Occupied(slot) => {
                before = self.changes.as_ref().map(|_| slot.get().summary());
                self.bytes -= slot.get().footprint();
                slot
            }
            Slot::Vacant(_) if !pass.may_create_level() => return Ok(()),
            Slot::Vacant(_) if full => return Err(BookError::TooManyLevels),
            Slot::Vacant(slot) => slot.insert_entry(Level::new(price)),
        };
        let kept = pass.update(slot.get_mut());
        if let Some(changes) = &mut self.changes {
            let after = (kept != Ok(false)).then(|| slot.get());
            changes.push(LevelChange::new(side, false, before, after, pass.take_entry_changes()));
        }
        if kept == Ok(false) {
            slot.remove();
        } else {
            self.bytes += slot.get().footprint();
        }
        kept.map(drop)
    }

    fn apply_market_level(&mut self, pass: &mut Pass<'_>) -> Result<(), BookError> {
        let side = pass.side()?;
        let slot = &mut self.market_orders[side as usize];
        let before = slot.as_ref().map(Level::summary);
        self.bytes -= slot.as_ref().map_or(0, Level::footprint);
        let mut level = slot.take().unwrap_or_else(|| Level::new(0.0));
        level.price = pass.level.price;
        let kept = pass.update(&mut level);
        if kept != Ok(false) {
            self.bytes += slot.insert(level).footprint();
        }
        if let Some(changes) = &mut self.changes {
            let entries = pass.take_entry_changes();
            changes.push(LevelChange::new(side, true, before, slot.as_ref(), entries));
        }
        kept.map(drop)
    }
}

/// A level while its entries are applied.
struct Sizing {
    /// The level's size by its last entry, for a message without `wPlSize`.
    derived: Option<Number>,
    emptied: bool,
}

impl Pass<'_> {
    fn side(&self) -> Result<Side, BookError> {
        match self.level.side {
            b'B' => Ok(Side::Bid),
            b'A' => Ok(Side::Ask),
            _ => Err(BookError::BadSide),
        }
    }

    #[cold]
    fn record_entry(&mut self, id: &[u8], action: Action, entry: &EntryFields<'_>) {
        let moves = action == Action::Add || entry.action == Some(b'U');
        let mut change = EntryChange {
            id: id.into(),
            action,
            size: entry.size.unwrap_or(Number::ZERO),
            position: if moves { entry.position } else { 0 },
            details: Vec::new(),
        };
        entry.put_details(&mut change.details);
        self.entry_changes.get_or_insert_default().push(change);
    }

    fn take_entry_changes(&mut self) -> Vec<EntryChange> {
        self.entry_changes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn may_create_level(&self) -> bool {
        self.level.action != b'D' && !(self.book_type == BY_ENTRY && self.entry.is_delete())
    }

    /// Applies the current level's fields, and says whether the level is still there.
    fn update(&mut self, level: &mut Level) -> Result<bool, BookError> {
        let mut sizing = Sizing { derived: None, emptied: false };
        if self.book_type != BY_LEVEL && self.level.entries.count != Some(0) {
            self.apply_entries(level, &mut sizing)?;
        }
        if self.level.action == b'D' || sizing.emptied {
            return Ok(false);
        }
        level.size = at_least_zero(self.level.size.or(sizing.derived).unwrap_or(Number::ZERO));
        level.hints = self.level.hints.or(level.hints);
        let entries = level.entries.as_ref().map_or(0, |entries| entries.count());
        level.num_entries =
            if self.book_type == BY_ENTRY { entries as u32 } else { self.level.num_entries };
        if let Some(time) = self.level.time.or(self.book_time) {
            level.time.clear();
            put(&mut level.time, Key::known(known::PL_TIME), time.kind, time.bytes);
        }
        // A level of size 0 is only hidden, which matters while it has entries to show again.
        let has_places = level.entries.as_ref().is_some_and(|entries| !entries.is_empty());
        Ok(level.size != Number::ZERO || has_places)
    }

    fn apply_entries(&mut self, level: &mut Level, sizing: &mut Sizing) -> Result<(), BookError> {
        if self.level.entries.is_flat() {
            return match self.entry.id {
                Some(_) => self.apply_entry(level, sizing),
                None => Ok(()),
            };
        }
        self.level.entries.clone().for_each(known::NUMBERED_ENTRIES, |entry| {
            self.entry.read(entry)?;
            self.apply_entry(level, sizing)
        })
    }

    fn apply_entry(&mut self, level: &mut Level, sizing: &mut Sizing) -> Result<(), BookError> {
        let mut entry = std::mem::take(&mut self.entry);
        let Some(id) = entry.id.filter(|id| !id.is_empty()) else { return Ok(()) };
        let size = entry.size.unwrap_or(Number::ZERO);
        let entries = level.entries.get_or_insert_default();
        if !entry.is_delete() {
            entry.time = entry.time.or(self.level.time);
            let count = entries.count();
            let previous = entries.set(id, size, &entry)?;
            if self.entry_changes.is_some() {
                let action = if entries.count() > count { Action::Add } else { Action::Update };
                self.record_entry(id, action, &entry);
            }
            sizing.derived = Some(level.size.adjusted(size, previous));
            return Ok(());
        }
        self.applied.implied_delete |= entry.action.is_none() && size.to_f64() != 0.0;
        match entries.remove(id) {
            Some(previous) => {
                if self.entry_changes.is_some() {
                    self.record_entry(id, Action::Delete, &EntryFields::default());
                }
                sizing.derived = Some(level.size.adjusted(size, previous));
                sizing.emptied |= self.book_type == BY_ENTRY && entries.count() == 0;
                level.size = at_least_zero(level.size.adjusted(Number::ZERO, size));
            }
            None if self.book_type == BY_ENTRY => sizing.derived = Some(level.size),
            None => {}
        }
        Ok(())
    }
}

fn at_least_zero(size: Number) -> Number {
    if size.to_f64() < 1e-11 { Number::ZERO } else { size }
}
