//! An order book, by level and by entry.

mod apply;
mod changes;
mod entries;
mod message;
mod queue;

use std::collections::BTreeMap;

pub use changes::{Action, EntryChange, LevelChange};
use entries::Entries;

use super::field::{Key, Type, put, put_with};
use super::known;
use super::value::{Number, Price};

/// Price levels in one book, both sides together.
pub const MAX_LEVELS: usize = 1_000_000;
/// Entries at one price.
pub const MAX_ENTRIES: usize = 1_000_000;
/// How far `wEntryPosition` may lie beyond a level's last entry.
pub const MAX_PADDING: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BookError {
    #[error("wPlSide is neither B nor A")]
    BadSide,
    #[error("{0} is not a finite number")]
    NotANumber(&'static str),
    #[error("more than {MAX_LEVELS} levels")]
    TooManyLevels,
    #[error("more than {MAX_ENTRIES} entries at one price")]
    TooManyEntries,
    #[error("wEntryPosition is more than {MAX_PADDING} beyond the last entry")]
    PositionTooFar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Bid,
    Ask,
}

/// A level without its time and entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub price: f64,
    /// Present when the price came as a PRICE.
    pub hints: Option<u8>,
    pub size: Number,
    pub num_entries: u32,
}

#[derive(Debug, Default)]
pub struct Book {
    /// By side, then by [`price_key`].
    levels: [BTreeMap<i64, Level>; 2],
    market_orders: [Option<Level>; 2],
    /// The sum of every level's `footprint`.
    bytes: usize,
    /// Present only while a view waits to learn what a message changes.
    changes: Option<Vec<LevelChange>>,
}

#[derive(Debug)]
pub struct Level {
    price: f64,
    /// Present when the price came as a PRICE.
    hints: Option<u8>,
    size: Number,
    num_entries: u32,
    /// A packed `wPlTime`, or nothing.
    time: Vec<u8>,
    entries: Option<Box<Entries>>,
}

/// OpenMAMDA compares prices exactly, after rounding them to eight places.
fn round_price(price: f64) -> f64 {
    let rounded = (price * 1e8 + 0.5).floor() / 1e8;
    if rounded.is_finite() { rounded } else { price }
}

/// An integer that sorts as the price does.
fn price_key(price: f64) -> i64 {
    let bits = price.to_bits() as i64;
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

impl Book {
    /// An estimate of the memory held, in bytes.
    pub fn footprint(&self) -> usize {
        size_of::<Self>() + self.bytes
    }

    /// A side's priced levels, best first, those of size 0 too.
    pub fn levels(&self, side: Side) -> impl Iterator<Item = &Level> {
        let mut levels = self.levels[side as usize].values();
        std::iter::from_fn(
            move || if side == Side::Bid { levels.next_back() } else { levels.next() },
        )
    }

    /// The priced levels of both sides.
    pub fn level_count(&self) -> usize {
        self.levels[0].len() + self.levels[1].len()
    }

    pub fn market_orders(&self, side: Side) -> Option<&Level> {
        self.market_orders[side as usize].as_ref()
    }

    /// Appends the fields from which OpenMAMDA rebuilds this book: bids, then asks, best first.
    pub fn write(&self, out: &mut Vec<u8>) {
        // OpenMAMDA misreads market orders that come after the priced levels.
        let sides = [(Side::Bid, known::BID_MARKET_ORDERS), (Side::Ask, known::ASK_MARKET_ORDERS)];
        for (side, id) in sides {
            if let Some(level) = &self.market_orders[side as usize] {
                put_with(out, Key::known(id), Type::VECTOR_MSG, |out| level.write(side, out));
            }
        }
        let [bids, asks] = &self.levels;
        if bids.is_empty() && asks.is_empty() {
            put(out, Key::known(known::NUM_LEVELS), Type::I32, &[0; 4]);
        }
        put_with(out, Key::known(known::PRICE_LEVELS), Type::VECTOR_MSG, |out| {
            bids.values().rev().for_each(|level| level.write(Side::Bid, out));
            asks.values().for_each(|level| level.write(Side::Ask, out));
        });
    }
}

impl Level {
    fn new(price: f64) -> Self {
        let time = Vec::new();
        Self { price, hints: None, size: Number::ZERO, num_entries: 0, time, entries: None }
    }

    pub fn summary(&self) -> Summary {
        let Self { price, hints, size, num_entries, .. } = *self;
        Summary { price, hints, size, num_entries }
    }

    /// A packed `wPlTime`, or nothing.
    pub fn packed_time(&self) -> &[u8] {
        &self.time
    }

    /// Appends `wPlEntries`, if it has any.
    pub fn write_entries(&self, out: &mut Vec<u8>) {
        if let Some(entries) = self.entries.as_ref().filter(|entries| entries.count() > 0) {
            let key = Key::known(known::PL_ENTRIES);
            put_with(out, key, Type::VECTOR_MSG, |out| entries.write(out));
        }
    }

    /// Tree nodes are about two thirds full.
    fn footprint(&self) -> usize {
        let entries = self.entries.as_ref().map_or(0, |entries| entries.footprint());
        (size_of::<i64>() + size_of::<Self>()) * 3 / 2 + self.time.capacity() + entries
    }

    fn write(&self, side: Side, out: &mut Vec<u8>) {
        put_with(out, Key::NONE, Type::MSG, |out| {
            let side = if side == Side::Bid { b"B" } else { b"A" };
            put(out, Key::known(known::PL_SIDE), Type::CHAR, side);
            let price = Key::known(known::PL_PRICE);
            match self.hints {
                Some(hints) => Price { value: self.price, hints }.put(out, price),
                None => Number::Float(self.price).put(out, price),
            }
            self.size.put(out, Key::known(known::PL_SIZE));
            put(out, Key::known(known::PL_NUM_ENTRIES), Type::U32, &self.num_entries.to_le_bytes());
            out.extend_from_slice(&self.time);
            self.write_entries(out);
        });
    }
}
