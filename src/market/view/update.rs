//! An update as a view shows it.

use super::level::{SIDES, market_orders_key, put_change};
use crate::market::book::LevelChange;
use crate::market::field::{Fields, Key, Type, put_with};
use crate::market::header::{MsgType, Stamp};
use crate::market::known;

#[derive(Clone, Debug, Default)]
pub struct Update {
    pub msg_type: Option<MsgType>,
    pub(super) seq: Option<u64>,
    /// How far it moves the reader's number on.
    pub(super) count: u32,
    /// Packed, with neither those above nor a book's levels.
    pub(super) fields: Vec<u8>,
    pub(super) levels: Vec<LevelChange>,
    /// It has `wPriceLevels`, even if that is empty.
    pub(super) has_levels: bool,
}

impl Update {
    /// Appends its packed fields.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_with(self.levels.iter(), out);
    }

    pub(super) fn write_with<'a>(
        &self,
        levels: impl Iterator<Item = &'a LevelChange> + Clone,
        out: &mut Vec<u8>,
    ) {
        let count = Some(self.count).filter(|&count| count > 1);
        Stamp { msg_type: self.msg_type, status: None, seq: self.seq, count }
            .apply(Fields::default(), out);
        out.extend_from_slice(&self.fields);
        for side in SIDES {
            let mut orders =
                levels.clone().filter(|level| level.is_market && level.side == side).peekable();
            if orders.peek().is_some() {
                put_with(out, market_orders_key(side), Type::VECTOR_MSG, |out| {
                    orders.for_each(|level| put_change(level, out));
                });
            }
        }
        if self.has_levels {
            put_with(out, Key::known(known::PRICE_LEVELS), Type::VECTOR_MSG, |out| {
                levels.filter(|level| !level.is_market).for_each(|level| put_change(level, out));
            });
        }
    }
}
