//! One price of a book.

use smallvec::SmallVec;

use super::entries::Entries;
use crate::market::dictionary::Dictionary;
use crate::market::field::{Fields, Key, Type, put, put_with};
use crate::market::value::{Number, Price};
use crate::market::{decimal, json, known};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Bid,
    Ask,
}

/// A price as an integer that is lower the better the price is for its side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(i64);

/// Turns the bits of a double into an integer that sorts as it does, and back.
#[inline(always)]
fn sortable(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

impl Side {
    /// What reverses the order of the bids.
    #[inline(always)]
    fn reversal(self) -> i64 {
        if self == Self::Bid { -1 } else { 0 }
    }
}

impl Rank {
    #[inline(always)]
    pub fn of(side: Side, price: f64) -> Self {
        Self(sortable(price.to_bits() as i64) ^ side.reversal())
    }
}

/// A level without its time and entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub price: f64,
    /// Present when the price came as a PRICE.
    pub hints: Option<u8>,
    pub size: Number,
    pub num_entries: u32,
    /// It has an entry, or a blank place for one.
    pub has_entries: bool,
}

/// Which [`Number`] a size is. Holding that apart from its bits keeps levels and entries small.
#[derive(Clone, Copy, Debug)]
pub(super) enum SizeKind {
    Int,
    UInt,
    Float,
}

impl SizeKind {
    pub const ALL: [Self; 3] = [Self::Int, Self::UInt, Self::Float];

    #[inline(always)]
    pub fn split(size: Number) -> (Self, u64) {
        match size {
            Number::Int(value) => (Self::Int, value as u64),
            Number::UInt(value) => (Self::UInt, value),
            Number::Float(value) => (Self::Float, value.to_bits()),
        }
    }

    #[inline(always)]
    pub fn join(self, bits: u64) -> Number {
        match self {
            Self::Int => Number::Int(bits as i64),
            Self::UInt => Number::UInt(bits),
            Self::Float => Number::Float(f64::from_bits(bits)),
        }
    }
}

#[derive(Debug)]
pub struct Level {
    pub(super) rank: Rank,
    side: Side,
    size_bits: u64,
    size_kind: SizeKind,
    pub(super) hints: Option<u8>,
    pub(super) num_entries: u32,
    pub(super) detail: Option<Box<Detail>>,
}

const _: () = assert!(size_of::<Level>() <= 32);

/// What a feed of prices and sizes alone does without.
#[derive(Debug, Default)]
pub(super) struct Detail {
    /// A packed `wPlTime`, or nothing.
    pub time: SmallVec<[u8; 40]>,
    pub entries: Entries,
}

impl Level {
    #[inline(always)]
    pub(super) fn new(side: Side, price: f64) -> Self {
        Self {
            rank: Rank::of(side, price),
            side,
            size_bits: 0,
            size_kind: SizeKind::Int,
            hints: None,
            num_entries: 0,
            detail: None,
        }
    }

    #[inline(always)]
    pub fn price(&self) -> f64 {
        f64::from_bits(sortable(self.rank.0 ^ self.side.reversal()) as u64)
    }

    #[inline(always)]
    pub fn size(&self) -> Number {
        self.size_kind.join(self.size_bits)
    }

    /// OpenMAMDA takes a size below 1e-11 for 0.
    #[inline(always)]
    pub(super) fn set_size(&mut self, size: Number) {
        (self.size_kind, self.size_bits) = SizeKind::split(match size {
            Number::Int(value) => Number::Int(value.max(0)),
            Number::Float(..1e-11) => Number::ZERO,
            size => size,
        });
    }

    /// A level of size 0 is hidden, and is kept only while it has entries to show again.
    #[inline(always)]
    pub fn is_visible(&self) -> bool {
        self.size_bits != 0
    }

    /// Whether it has an entry, or a blank place for one.
    #[inline(always)]
    pub(super) fn has_entries(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| !detail.entries.is_empty())
    }

    pub fn summary(&self) -> Summary {
        Summary {
            price: self.price(),
            hints: self.hints,
            size: self.size(),
            num_entries: self.num_entries,
            has_entries: self.has_entries(),
        }
    }

    /// A packed `wPlTime`, or nothing.
    pub fn packed_time(&self) -> &[u8] {
        self.detail.as_ref().map_or(&[], |detail| &detail.time)
    }

    #[inline(always)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.detail.as_ref().map_or(0, |detail| {
            size_of::<Detail>() + detail.time.capacity() + detail.entries.heap_bytes()
        })
    }

    fn entries(&self) -> Option<&Entries> {
        self.detail.as_ref().map(|detail| &detail.entries).filter(|entries| entries.count() > 0)
    }

    /// Appends `wPlEntries`, if it has any.
    pub fn write_entries(&self, out: &mut Vec<u8>) {
        if let Some(entries) = self.entries() {
            put_with(out, Key::known(known::PL_ENTRIES), Type::VECTOR_MSG, |out| {
                entries.write(out)
            });
        }
    }

    /// Appends the level as an element of a vector.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_with(out, Key::NONE, Type::MSG, |out| {
            let side = if self.side == Side::Bid { b"B" } else { b"A" };
            put(out, Key::known(known::PL_SIDE), Type::CHAR, side);
            let price = Key::known(known::PL_PRICE);
            match self.hints {
                Some(hints) => Price { value: self.price(), hints }.put(out, price),
                None => Number::Float(self.price()).put(out, price),
            }
            self.size().put(out, Key::known(known::PL_SIZE));
            put(out, Key::known(known::PL_NUM_ENTRIES), Type::U32, &self.num_entries.to_le_bytes());
            out.extend_from_slice(self.packed_time());
            self.write_entries(out);
        });
    }

    /// Appends a comma, and the JSON of what [`Self::write`] does.
    #[inline(always)]
    pub(super) fn write_json(&self, dictionary: &Dictionary, out: &mut Vec<u8>) {
        out.extend_from_slice(match self.side {
            Side::Bid => br#",{"wPlSide":"B","wPlPrice":"#,
            Side::Ask => br#",{"wPlSide":"A","wPlPrice":"#,
        });
        decimal::write(Number::Float(self.price()), out);
        out.extend_from_slice(br#","wPlSize":"#);
        decimal::write(self.size(), out);
        out.extend_from_slice(br#","wPlNumEntries":"#);
        decimal::write(Number::Int(self.num_entries.into()), out);
        json::members(Fields::new(self.packed_time()), dictionary, out);
        if let Some(entries) = self.entries() {
            out.extend_from_slice(br#","wPlEntries":"#);
            entries.write_json(dictionary, out);
        }
        out.push(b'}');
    }
}
