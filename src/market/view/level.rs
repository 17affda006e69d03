//! Levels and their changes in the vector form, with every default spelt out.

use crate::market::book::{Action, EntryChange, Level, LevelChange, Side, Summary};
use crate::market::field::{Key, Type, put, put_with};
use crate::market::known;
use crate::market::value::{Number, Price};

pub const SIDES: [Side; 2] = [Side::Bid, Side::Ask];

pub fn market_orders_key(side: Side) -> Key {
    Key::known(if side == Side::Bid { known::BID_MARKET_ORDERS } else { known::ASK_MARKET_ORDERS })
}

fn put_action(id: u16, action: Action, out: &mut Vec<u8>) {
    let letter = match action {
        Action::Add => b"A",
        Action::Update => b"U",
        Action::Delete => b"D",
    };
    put(out, Key::known(id), Type::CHAR, letter);
}

fn put_summary(side: Side, action: Action, level: Summary, out: &mut Vec<u8>) {
    put(out, Key::known(known::PL_SIDE), Type::CHAR, if side == Side::Bid { b"B" } else { b"A" });
    match level.hints {
        Some(hints) => Price { value: level.price, hints }.put(out, Key::known(known::PL_PRICE)),
        None => Number::Float(level.price).put(out, Key::known(known::PL_PRICE)),
    }
    put_action(known::PL_ACTION, action, out);
    level.size.put(out, Key::known(known::PL_SIZE));
    put(out, Key::known(known::PL_NUM_ENTRIES), Type::U32, &level.num_entries.to_le_bytes());
}

/// Appends a level of an image as a vector's element. `in_detail` adds its time and entries.
pub fn put_level(side: Side, level: &Level, in_detail: bool, out: &mut Vec<u8>) {
    put_with(out, Key::NONE, Type::MSG, |out| {
        put_summary(side, Action::Add, level.summary(), out);
        if in_detail {
            out.extend_from_slice(level.packed_time());
            level.write_entries(out);
        }
    });
}

/// Appends a level of an update as a vector's element.
pub fn put_change(change: &LevelChange, out: &mut Vec<u8>) {
    let (action, level) = match (change.before, change.after) {
        (None, None) => return,
        (None, Some(level)) => (Action::Add, level),
        (Some(_), Some(level)) => (Action::Update, level),
        (Some(old), None) => {
            (Action::Delete, Summary { size: Number::ZERO, num_entries: 0, ..old })
        }
    };
    put_with(out, Key::NONE, Type::MSG, |out| {
        put_summary(change.side, action, level, out);
        out.extend_from_slice(&change.time);
        if action != Action::Delete && !change.entries.is_empty() {
            put_with(out, Key::known(known::PL_ENTRIES), Type::VECTOR_MSG, |out| {
                change.entries.iter().for_each(|entry| put_entry(entry, out));
            });
        }
    });
}

fn put_entry(entry: &EntryChange, out: &mut Vec<u8>) {
    put_with(out, Key::NONE, Type::MSG, |out| {
        put(out, Key::known(known::ENTRY_ID), Type::STRING, &entry.id);
        entry.size.put(out, Key::known(known::ENTRY_SIZE));
        put_action(known::ENTRY_ACTION, entry.action, out);
        if let Ok(position @ 1..) = i32::try_from(entry.position) {
            put(out, Key::known(known::ENTRY_POSITION), Type::I32, &position.to_le_bytes());
        }
        out.extend_from_slice(&entry.details);
    });
}
