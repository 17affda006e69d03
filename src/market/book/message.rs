//! Reading the levels and entries out of a book message, with OpenMAMDA's defaults.

use std::ops::Range;

use smallvec::{Array, SmallVec};

use super::{BookError, Side};
use crate::market::field::{Field, Fields, Type};
use crate::market::known;
use crate::market::value::Number;

/// A packed field that a book keeps without reading it, or nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kept<'a>(Option<&'a [u8]>);

impl<'a> Kept<'a> {
    #[inline(always)]
    fn new(field: Field<'a>) -> Self {
        Self((field.kind != Type::NULL).then(|| field.unlabelled().packed))
    }

    #[inline(always)]
    pub fn is_some(self) -> bool {
        self.0.is_some()
    }

    #[inline(always)]
    pub fn or(self, other: Self) -> Self {
        Self(self.0.or(other.0))
    }

    /// Appends the field under one of [`known`]'s ids.
    #[inline(always)]
    pub fn put(self, id: u16, out: &mut SmallVec<impl Array<Item = u8>>) {
        if let Some(packed) = self.0 {
            let start = out.len();
            out.extend_from_slice(packed);
            out[start..start + 4].copy_from_slice([id.to_le_bytes(); 2].as_flattened());
        }
    }
}

/// How a message holds its levels, or a level its entries.
#[derive(Clone, Copy, Debug, Default)]
pub enum Form<'a> {
    /// The fields of the only one lie among its parent's.
    #[default]
    Flat,
    /// A list of sub-messages.
    Vector(&'a [u8]),
    /// The older form: each is a field of this parent, under a numbered name.
    Numbered(&'a [u8]),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Children<'a> {
    pub form: Form<'a>,
    /// The count field. One placed before its vector is overridden by it.
    pub count: Option<u32>,
}

/// The sub-messages of a vector, or the one that the field itself holds, as a list.
#[inline(always)]
fn elements<'a>(field: &Field<'a>) -> &'a [u8] {
    match field.kind {
        Type::LIST | Type::VECTOR_MSG => field.bytes,
        Type::NULL => &[],
        kind if kind.is_vector() => field.bytes,
        _ => field.packed,
    }
}

impl<'a> Children<'a> {
    #[inline(always)]
    fn set_vector(&mut self, field: &Field<'a>) {
        *self = Self { form: Form::Vector(elements(field)), count: None };
    }

    fn set_numbered(&mut self, parent: &'a [u8]) {
        if !matches!(self.form, Form::Vector(_)) {
            self.form = Form::Numbered(parent);
        }
    }

    /// Each child's fields. `numbered` are the ids of the numbered form.
    #[inline(always)]
    pub fn iter(&self, numbered: Range<u16>) -> ChildIter<'a> {
        let (list, rest, left) = match self.form {
            Form::Flat => (&[][..], &[][..], 0),
            Form::Vector(list) => (list, &[][..], self.count.unwrap_or(u32::MAX)),
            Form::Numbered(parent) => (&[][..], parent, u32::MAX),
        };
        ChildIter { list: Fields::new(list), rest: Fields::new(rest), numbered, left }
    }
}

pub struct ChildIter<'a> {
    list: Fields<'a>,
    /// In the numbered form, the parent's fields that are yet to be searched.
    rest: Fields<'a>,
    numbered: Range<u16>,
    left: u32,
}

impl<'a> Iterator for ChildIter<'a> {
    type Item = Result<Fields<'a>, BookError>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        loop {
            match self.list.next() {
                Some(child) if child.kind == Type::MSG => {
                    return Some(Ok(Fields::new(child.bytes)));
                }
                Some(_) => return Some(Err(BookError::NotAMessage)),
                None => {
                    let field = self.rest.find(|field| self.numbered.contains(&field.key.id))?;
                    self.list = Fields::new(elements(&field));
                }
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct BookFields<'a> {
    pub book_type: i64,
    pub levels: Children<'a>,
    pub market_orders: [Option<&'a [u8]>; 2],
    /// `wBookTime`, or else `wSrcTime`.
    pub time: Kept<'a>,
}

impl<'a> BookFields<'a> {
    #[inline(always)]
    pub fn read(message: Fields<'a>) -> Self {
        let mut book = Self::default();
        let mut source_time = Kept::default();
        for field in message.clone() {
            match field.key.id {
                ..known::BOOK_TIME => {}
                known::PRICE_LEVELS => book.levels.set_vector(&field),
                known::NUM_LEVELS => book.levels.count = field.small_whole(),
                known::BOOK_TYPE => book.book_type = field.small_whole().unwrap_or(0),
                known::BID_MARKET_ORDERS => book.market_orders[0] = Some(elements(&field)),
                known::ASK_MARKET_ORDERS => book.market_orders[1] = Some(elements(&field)),
                known::BOOK_TIME => book.time = Kept::new(field),
                known::SRC_TIME => source_time = Kept::new(field),
                id if known::NUMBERED_LEVELS.contains(&id) => {
                    book.levels.set_numbered(message.as_bytes());
                }
                _ => {}
            }
        }
        book.time = book.time.or(source_time);
        book
    }
}

#[derive(Debug)]
pub struct LevelFields<'a> {
    pub price: f64,
    pub hints: Option<u8>,
    /// The letter.
    side: u8,
    pub is_delete: bool,
    pub size: Option<Number>,
    pub num_entries: u32,
    pub time: Kept<'a>,
    pub entries: Children<'a>,
}

impl Default for LevelFields<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            price: 0.0,
            hints: None,
            side: b'B',
            is_delete: false,
            size: None,
            num_entries: 1,
            time: Kept::default(),
            entries: Children::default(),
        }
    }
}

impl<'a> LevelFields<'a> {
    /// Reads a level over what is here, and its flat entry's fields over `entry`.
    #[inline(always)]
    pub fn read(
        &mut self,
        level: Fields<'a>,
        entry: &mut EntryFields<'a>,
    ) -> Result<(), BookError> {
        if matches!(self.entries.form, Form::Numbered(_)) {
            self.entries.form = Form::Flat;
        }
        for field in level.clone() {
            match field.key.id {
                known::PL_PRICE => {
                    self.price = finite(&field).ok_or(BookError::BadPrice)?.to_f64();
                    if field.kind == Type::PRICE {
                        self.hints = field.bytes.get(8).copied();
                    }
                }
                known::PL_SIDE => self.side = field.letter().unwrap_or(0),
                known::PL_ACTION => {
                    self.is_delete = action(&field).ok_or(BookError::BadLevelAction)? == b'D';
                }
                known::PL_SIZE => self.size = Some(finite(&field).ok_or(BookError::BadLevelSize)?),
                _ if field.kind == Type::NULL && field.key.id < known::ENTRY_ID => {}
                known::PL_NUM_ENTRIES => {
                    let count = finite(&field).ok_or(BookError::BadNumEntries)?;
                    self.num_entries = count.to_f64() as u32;
                }
                known::PL_NUM_ATTACH => self.entries.count = field.small_whole(),
                known::PL_ENTRIES => self.entries.set_vector(&field),
                known::PL_TIME => self.time = Kept::new(field),
                known::ENTRY_ID..=known::ENTRY_REASON => entry.read(Fields::new(field.packed))?,
                id if known::NUMBERED_ENTRIES.contains(&id) && field.kind != Type::NULL => {
                    self.entries.set_numbered(level.as_bytes());
                }
                _ => {}
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn side(&self) -> Result<Side, BookError> {
        if !matches!(self.side, b'A' | b'B') {
            return Err(BookError::BadSide);
        }
        Ok(std::hint::select_unpredictable(self.side == b'B', Side::Bid, Side::Ask))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum EntryId<'a> {
    Text(&'a [u8]),
    /// A packed field that holds a whole number.
    Number(&'a [u8]),
}

#[derive(Debug, Default)]
pub struct EntryFields<'a> {
    pub id: Option<EntryId<'a>>,
    /// An entry with no action is a delete.
    pub action: Option<u8>,
    pub size: Option<Number>,
    /// From 1; zero is none.
    pub position: usize,
    pub time: Kept<'a>,
    status: Kept<'a>,
    reason: Kept<'a>,
}

impl<'a> EntryFields<'a> {
    #[inline(never)]
    pub fn read(&mut self, entry: Fields<'a>) -> Result<(), BookError> {
        for field in entry {
            match field.key.id {
                known::ENTRY_ACTION => {
                    self.action = Some(action(&field).ok_or(BookError::BadEntryAction)?);
                }
                known::ENTRY_SIZE => {
                    self.size = Some(finite(&field).ok_or(BookError::BadEntrySize)?)
                }
                known::ENTRY_ID if field.kind == Type::STRING => {
                    self.id = Some(EntryId::Text(field.bytes));
                }
                _ if field.kind == Type::NULL => {}
                known::ENTRY_ID => self.id = Some(EntryId::Number(field.packed)),
                known::ENTRY_POSITION => self.position = field.small_whole().unwrap_or(0),
                known::ENTRY_TIME => self.time = Kept::new(field),
                known::ENTRY_STATUS => self.status = Kept::new(field),
                known::ENTRY_REASON => self.reason = Kept::new(field),
                _ => {}
            }
        }
        Ok(())
    }

    /// Appends the time, status and reason, as far as they were given.
    #[inline(always)]
    pub fn put_details(&self, out: &mut SmallVec<impl Array<Item = u8>>) {
        self.time.put(known::ENTRY_TIME, out);
        self.status.put(known::ENTRY_STATUS, out);
        self.reason.put(known::ENTRY_REASON, out);
    }

    #[inline(always)]
    pub fn is_delete(&self) -> bool {
        self.action.is_none_or(|action| action == b'D')
    }
}

/// OpenMAMDA's letters are add, update, delete and unknown. It takes anything else for an add.
#[inline(always)]
fn action(field: &Field<'_>) -> Option<u8> {
    field.letter().filter(|letter| matches!(letter, b'A' | b'U' | b'D' | b'Z'))
}

#[inline(always)]
fn finite(field: &Field<'_>) -> Option<Number> {
    field.number().filter(|number| !matches!(number, Number::Float(value) if !value.is_finite()))
}
