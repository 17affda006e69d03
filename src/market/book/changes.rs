//! What a message did to a book, step by step, with every default and quirk resolved.

use smallvec::SmallVec;

use super::{Book, Level, Side, Summary};
use crate::market::value::Number;

/// One level of a message, as it was applied.
#[derive(Clone, Debug)]
pub struct LevelChange {
    pub side: Side,
    /// These are the side's market orders, and not a priced level.
    pub is_market: bool,
    /// `None` where there was, or is, no such level.
    pub before: Option<Summary>,
    pub after: Option<Summary>,
    /// The level's packed `wPlTime` now, or nothing.
    pub time: SmallVec<[u8; 24]>,
    pub entries: Vec<EntryChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Add,
    Update,
    Delete,
}

#[derive(Clone, Debug)]
pub struct EntryChange {
    pub id: SmallVec<[u8; 16]>,
    pub action: Action,
    pub size: Number,
    /// Where it was put or moved, from 1. Zero is the end for a new entry, and no move for another.
    pub position: usize,
    /// Its packed time, status and reason.
    pub details: Vec<u8>,
}

impl LevelChange {
    pub(super) fn new(
        side: Side,
        is_market: bool,
        before: Option<Summary>,
        after: Option<&Level>,
        entries: Vec<EntryChange>,
    ) -> Self {
        let time = after.map(|level| level.packed_time().into()).unwrap_or_default();
        Self { side, is_market, before, after: after.map(Level::summary), time, entries }
    }
}

impl Book {
    /// Records what is applied from now until [`Self::take_changes`].
    pub fn record_changes(&mut self) {
        self.changes = Some(Vec::new());
    }

    pub fn take_changes(&mut self) -> Vec<LevelChange> {
        self.changes.take().unwrap_or_default()
    }
}
