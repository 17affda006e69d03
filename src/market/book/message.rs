//! Reading the levels and entries out of a book message, with OpenMAMDA's defaults.

use super::BookError;
use crate::market::field::{Field, Fields, Key, Type, put};
use crate::market::known;
use crate::market::value::{Number, Value};

/// Sub-messages in the vector form, or in the older numbered form.
#[derive(Clone, Debug, Default)]
pub struct Children<'a> {
    pub vector: Option<Field<'a>>,
    /// The count field. One placed before its vector is overridden by it.
    pub count: Option<usize>,
    /// The message that holds numbered sub-messages, if it has any.
    pub numbered_in: Option<Fields<'a>>,
}

impl<'a> Children<'a> {
    fn set_vector(&mut self, field: Field<'a>) {
        (self.vector, self.count) = (Some(field), None);
    }

    pub fn is_flat(&self) -> bool {
        self.vector.is_none() && self.numbered_in.is_none()
    }

    pub fn for_each(
        &self,
        numbered: std::ops::Range<u16>,
        each: impl FnMut(Fields<'a>) -> Result<(), BookError>,
    ) -> Result<(), BookError> {
        if let Some(vector) = self.vector {
            return vector.messages().take(self.count.unwrap_or(usize::MAX)).try_for_each(each);
        }
        let fields = self.numbered_in.clone().unwrap_or_default();
        let children = fields.filter(|field| numbered.contains(&field.key.id));
        children.flat_map(|field| field.messages()).try_for_each(each)
    }
}

#[derive(Debug, Default)]
pub struct BookFields<'a> {
    pub book_type: i64,
    pub levels: Children<'a>,
    pub market_orders: [Option<Field<'a>>; 2],
    book_time: Option<Field<'a>>,
    source_time: Option<Field<'a>>,
}

impl<'a> BookFields<'a> {
    #[inline(always)]
    pub fn read(message: Fields<'a>) -> Self {
        let mut book = Self::default();
        for field in message.clone() {
            match field.key.id {
                known::PRICE_LEVELS => book.levels.set_vector(field),
                known::NUM_LEVELS => book.levels.count = field.whole(),
                known::BOOK_TYPE => book.book_type = field.whole().unwrap_or(0),
                known::BID_MARKET_ORDERS => book.market_orders[0] = Some(field),
                known::ASK_MARKET_ORDERS => book.market_orders[1] = Some(field),
                known::BOOK_TIME => book.book_time = Some(field),
                known::SRC_TIME => book.source_time = Some(field),
                id if known::NUMBERED_LEVELS.contains(&id) => {
                    book.levels.numbered_in = Some(message.clone());
                }
                _ => {}
            }
        }
        book
    }

    pub fn time(&self) -> Option<Field<'a>> {
        self.book_time.or(self.source_time)
    }
}

#[derive(Debug)]
pub struct LevelFields<'a> {
    pub price: f64,
    pub hints: Option<u8>,
    pub side: u8,
    pub action: u8,
    pub size: Option<Number>,
    pub num_entries: u32,
    pub time: Option<Field<'a>>,
    pub entries: Children<'a>,
}

impl Default for LevelFields<'_> {
    fn default() -> Self {
        Self {
            price: 0.0,
            hints: None,
            side: b'B',
            action: b'A',
            size: None,
            num_entries: 1,
            time: None,
            entries: Children::default(),
        }
    }
}

impl<'a> LevelFields<'a> {
    /// Reads a level over what is here, and its flat entry's fields over `entry`.
    #[inline]
    pub fn read(
        &mut self,
        level: Fields<'a>,
        entry: &mut EntryFields<'a>,
    ) -> Result<(), BookError> {
        self.entries.numbered_in = None;
        for field in level.clone().filter(|field| field.kind != Type::NULL) {
            match field.key.id {
                known::PL_PRICE => {
                    self.price = finite(&field, "wPlPrice")?.to_f64();
                    if let Value::Price(price) = field.value() {
                        self.hints = Some(price.hints);
                    }
                }
                known::PL_SIDE => self.side = field.letter().unwrap_or(0),
                known::PL_ACTION => self.action = field.letter().unwrap_or(0),
                known::PL_SIZE => self.size = Some(finite(&field, "wPlSize")?),
                known::PL_NUM_ENTRIES => {
                    self.num_entries = finite(&field, "wPlNumEntries")?.to_f64() as u32;
                }
                known::PL_NUM_ATTACH => self.entries.count = field.whole(),
                known::PL_ENTRIES => self.entries.set_vector(field),
                known::PL_TIME => self.time = Some(field),
                id if known::NUMBERED_ENTRIES.contains(&id) => {
                    self.entries.numbered_in = Some(level.clone());
                }
                _ => entry.take(field)?,
            }
        }
        Ok(())
    }
}

#[derive(Debug, Default)]
pub struct EntryFields<'a> {
    pub id: Option<&'a [u8]>,
    /// An entry with no action is a delete.
    pub action: Option<u8>,
    pub size: Option<Number>,
    /// From 1; zero is none.
    pub position: usize,
    pub time: Option<Field<'a>>,
    pub status: Option<Field<'a>>,
    pub reason: Option<Field<'a>>,
}

impl<'a> EntryFields<'a> {
    pub fn read(&mut self, entry: Fields<'a>) -> Result<(), BookError> {
        entry.filter(|field| field.kind != Type::NULL).try_for_each(|field| self.take(field))
    }

    #[inline]
    fn take(&mut self, field: Field<'a>) -> Result<(), BookError> {
        match field.key.id {
            known::ENTRY_ID => self.id = (field.kind == Type::STRING).then_some(field.bytes),
            known::ENTRY_ACTION => self.action = Some(field.letter().unwrap_or(0)),
            known::ENTRY_SIZE => self.size = Some(finite(&field, "wEntrySize")?),
            known::ENTRY_POSITION => self.position = field.whole().unwrap_or(0),
            known::ENTRY_TIME => self.time = Some(field),
            known::ENTRY_STATUS => self.status = Some(field),
            known::ENTRY_REASON => self.reason = Some(field),
            _ => {}
        }
        Ok(())
    }

    /// Appends the time, status and reason, as far as they were given.
    pub fn put_details(&self, out: &mut Vec<u8>) {
        let details = [
            (known::ENTRY_TIME, self.time),
            (known::ENTRY_STATUS, self.status),
            (known::ENTRY_REASON, self.reason),
        ];
        for (id, field) in details {
            if let Some(field) = field {
                put(out, Key::known(id), field.kind, field.bytes);
            }
        }
    }

    pub fn is_delete(&self) -> bool {
        self.action.is_none_or(|action| action == b'D')
    }
}

#[inline(always)]
fn finite(field: &Field<'_>, name: &'static str) -> Result<Number, BookError> {
    field.number().filter(|number| number.to_f64().is_finite()).ok_or(BookError::NotANumber(name))
}
