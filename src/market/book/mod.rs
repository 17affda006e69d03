//! An order book, by level and by entry.

mod apply;
mod changes;
mod entries;
mod indexed;
mod ladder;
mod level;
mod listed;
mod message;
mod queue;

pub use apply::Applied;
pub use changes::{Action, EntryChange, LevelChange};
use ladder::Ladder;
pub use level::{Level, Side, Summary};

use super::decimal::POWERS_OF_TEN;
use super::dictionary::Dictionary;
use super::field::{Fields, Key, Type, put, put_with};
use super::{json, known};

/// Price levels in one book, both sides together.
pub const MAX_LEVELS: usize = 1_000_000;
/// Entries at one price.
pub const MAX_ENTRIES: usize = 1_000_000;
/// How far `wEntryPosition` may lie beyond a level's last entry.
pub const MAX_PADDING: usize = 1024;
/// The places that OpenMAMDA rounds prices to.
pub const USUAL_PRICE_DECIMALS: u8 = 8;
pub const MAX_PRICE_DECIMALS: u8 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BookError {
    #[error("wPlSide is neither B nor A")]
    BadSide,
    #[error("wPlAction does not begin with A, U, D or Z")]
    BadLevelAction,
    #[error("wEntryAction does not begin with A, U, D or Z")]
    BadEntryAction,
    #[error("wPlPrice is not a finite number")]
    BadPrice,
    #[error("wPlSize is not a finite number")]
    BadLevelSize,
    #[error("wEntrySize is not a finite number")]
    BadEntrySize,
    #[error("wPlNumEntries is not a finite number")]
    BadNumEntries,
    #[error("wEntryId is neither a string nor a whole number")]
    BadEntryId,
    #[error("a level or an entry is not a message")]
    NotAMessage,
    #[error("more than {MAX_LEVELS} levels")]
    TooManyLevels,
    #[error("more than {MAX_ENTRIES} entries at one price")]
    TooManyEntries,
    #[error("wEntryPosition is more than {MAX_PADDING} beyond the last entry")]
    PositionTooFar,
}

#[derive(Debug)]
pub struct Book {
    /// By side.
    ladders: [Ladder; 2],
    market_orders: [Option<Level>; 2],
    /// The steps to which prices are rounded that make up one unit.
    ticks_per_unit: f64,
    /// The sum of every level's `heap_bytes`.
    level_bytes: usize,
    /// Present only while a view waits to learn what a message changes.
    changes: Option<Vec<LevelChange>>,
}

impl Default for Book {
    fn default() -> Self {
        Self::new(USUAL_PRICE_DECIMALS)
    }
}

impl Book {
    /// An empty book whose prices are rounded to `price_decimals` places.
    pub fn new(price_decimals: u8) -> Self {
        Self {
            ladders: Default::default(),
            market_orders: Default::default(),
            ticks_per_unit: POWERS_OF_TEN[usize::from(price_decimals.min(MAX_PRICE_DECIMALS))],
            level_bytes: 0,
            changes: None,
        }
    }

    /// OpenMAMDA compares prices exactly, after rounding them half up.
    #[inline(always)]
    fn round(&self, price: f64) -> f64 {
        /// With more ticks than this, multiplying loses more than rounding would remove.
        const EXACT_TICKS: f64 = (1_u64 << 51) as f64;
        let ticks = price * self.ticks_per_unit + 0.5;
        if (0.0..EXACT_TICKS).contains(&ticks) {
            // Without SSE4.1, `floor` is a call.
            ticks as i64 as f64 / self.ticks_per_unit
        } else if ticks.abs() < EXACT_TICKS {
            ticks.floor() / self.ticks_per_unit
        } else {
            price
        }
    }

    /// An estimate of the memory held, in bytes.
    #[inline]
    pub fn footprint(&self) -> usize {
        let [bids, asks] = &self.ladders;
        size_of::<Self>() + bids.heap_bytes() + asks.heap_bytes() + self.level_bytes
    }

    /// A side's priced levels, best first, those of size 0 too.
    pub fn levels(&self, side: Side) -> impl Iterator<Item = &Level> {
        self.ladders[side as usize].iter()
    }

    /// The priced levels of both sides.
    #[inline]
    pub fn level_count(&self) -> usize {
        self.ladders[0].len() + self.ladders[1].len()
    }

    pub fn market_orders(&self, side: Side) -> Option<&Level> {
        self.market_orders[side as usize].as_ref()
    }

    /// Whether the best bid is above the best ask.
    pub fn is_crossed(&self) -> bool {
        let best = |side| self.levels(side).find(|level| level.is_visible()).map(Level::price);
        best(Side::Bid).zip(best(Side::Ask)).is_some_and(|(bid, ask)| bid > ask)
    }

    /// Appends the fields from which OpenMAMDA rebuilds this book: bids, then asks, best first.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_before_levels(out);
        put_with(out, Key::known(known::PRICE_LEVELS), Type::VECTOR_MSG, |out| {
            self.ladders.iter().flat_map(Ladder::iter).for_each(|level| level.write(out));
        });
    }

    /// Appends a JSON object of the fields in `packed` and those of [`Self::write`]. It skips their
    /// packed form, because a large book is served under its shard's lock.
    pub fn write_json(&self, packed: &mut Vec<u8>, dictionary: &Dictionary, out: &mut Vec<u8>) {
        /// A little more than a level without entries usually takes.
        const LEVEL_LEN: usize = 80;
        self.write_before_levels(packed);
        out.reserve(self.level_count() * LEVEL_LEN);
        let object = out.len();
        json::members(Fields::new(packed), dictionary, out);
        out.extend_from_slice(br#","wPriceLevels":"#);
        let array = out.len();
        let levels = self.ladders.iter().flat_map(Ladder::iter);
        levels.for_each(|level| level.write_json(dictionary, out));
        json::close(b"[]", array, out);
        json::close(b"{}", object, out);
    }

    /// OpenMAMDA misreads market orders that come after the priced levels.
    fn write_before_levels(&self, out: &mut Vec<u8>) {
        let ids = [known::BID_MARKET_ORDERS, known::ASK_MARKET_ORDERS];
        for (level, id) in self.market_orders.iter().zip(ids) {
            if let Some(level) = level {
                put_with(out, Key::known(id), Type::VECTOR_MSG, |out| level.write(out));
            }
        }
        if self.level_count() == 0 {
            put(out, Key::known(known::NUM_LEVELS), Type::I32, &[0; 4]);
        }
    }
}
