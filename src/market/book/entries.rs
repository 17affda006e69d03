//! The orders at one price.

use super::BookError;
use super::indexed::Indexed;
use super::listed::{Listed, Outgrown};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Fields, Key, Type, put, put_with};
use crate::market::value::Number;
use crate::market::{decimal, json, known};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry<'a> {
    pub id: &'a [u8],
    pub size: Number,
    /// The packed time, status and reason, as far as they were given.
    pub details: &'a [u8],
}

/// A level starts with a list, and keeps an index once it has needed one.
#[derive(Debug)]
pub enum Entries {
    Few(Listed),
    Many(Box<Indexed>),
}

impl Default for Entries {
    #[inline]
    fn default() -> Self {
        Self::Few(Listed::default())
    }
}

impl Entries {
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Self::Few(list) => list.count(),
            Self::Many(indexed) => indexed.count(),
        }
    }

    /// Whether there is neither an entry nor a blank.
    #[inline]
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Few(list) => list.count() == 0,
            Self::Many(indexed) => indexed.places() == 0,
        }
    }

    /// An estimate.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Few(list) => list.heap_bytes(),
            Self::Many(indexed) => indexed.heap_bytes(),
        }
    }

    /// Adds or updates an entry, and returns the size that it had. A new one goes to position `at`,
    /// counted from 0, or else to the end. A known one goes there only if it `moves`.
    #[inline(always)]
    pub fn set(
        &mut self,
        entry: Entry<'_>,
        at: Option<usize>,
        moves: bool,
    ) -> Result<Option<Number>, BookError> {
        match self {
            Self::Many(indexed) => indexed.set(entry, at, moves),
            Self::Few(list) => match list.set(entry, at, moves) {
                Ok(previous) => Ok(previous),
                Err(Outgrown) => {
                    let mut indexed = index(list)?;
                    let previous = indexed.set(entry, at, moves);
                    *self = Self::Many(indexed);
                    previous
                }
            },
        }
    }

    /// Removes an entry, and returns the size that it had.
    #[inline(always)]
    pub fn remove(&mut self, id: &[u8]) -> Option<Number> {
        match self {
            Self::Few(list) => list.remove(id),
            Self::Many(indexed) => indexed.remove(id),
        }
    }

    /// The entries in order. One that follows blanks comes with its position, which makes the
    /// reader pad in the same way.
    fn in_order(&self) -> impl Iterator<Item = (Entry<'_>, Option<i32>)> {
        let (few, many) = match self {
            Self::Few(list) => (Some(list.iter().map(Some)), None),
            Self::Many(indexed) => (None, Some(indexed.iter())),
        };
        let places = few.into_iter().flatten().chain(many.into_iter().flatten());
        let mut was_blank = false;
        places.zip(1..).filter_map(move |(entry, position)| {
            let follows_blank = std::mem::replace(&mut was_blank, entry.is_none());
            Some((entry?, follows_blank.then_some(position)))
        })
    }

    /// Appends the entries as the elements of a vector.
    pub fn write(&self, out: &mut Vec<u8>) {
        for (entry, position) in self.in_order() {
            put_with(out, Key::NONE, Type::MSG, |out| {
                put(out, Key::known(known::ENTRY_ID), Type::STRING, entry.id);
                entry.size.put(out, Key::known(known::ENTRY_SIZE));
                put(out, Key::known(known::ENTRY_ACTION), Type::CHAR, b"A");
                if let Some(position) = position {
                    put(out, Key::known(known::ENTRY_POSITION), Type::I32, &position.to_le_bytes());
                }
                out.extend_from_slice(entry.details);
            });
        }
    }

    /// Appends the JSON array of what [`Self::write`] does.
    pub fn write_json(&self, dictionary: &Dictionary, out: &mut Vec<u8>) {
        let start = out.len();
        for (entry, position) in self.in_order() {
            out.extend_from_slice(br#",{"wEntryId":"#);
            json::string(entry.id, out);
            out.extend_from_slice(br#","wEntrySize":"#);
            decimal::write(entry.size, out);
            out.extend_from_slice(br#","wEntryAction":"A""#);
            if let Some(position) = position {
                out.extend_from_slice(br#","wEntryPosition":"#);
                decimal::write(Number::Int(position.into()), out);
            }
            json::members(Fields::new(entry.details), dictionary, out);
            out.push(b'}');
        }
        json::close(b"[]", start, out);
    }
}

#[cold]
fn index(list: &Listed) -> Result<Box<Indexed>, BookError> {
    let mut indexed = Box::<Indexed>::default();
    for entry in list.iter() {
        indexed.set(entry, None, false)?;
    }
    Ok(indexed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_agrees_with_an_index_until_and_after_it_outgrows_itself() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut outgrown = [0; 4];
        for round in 0..200 {
            // By turns the list stays short, or meets many ids, a far position or long details.
            let cause = round % 4;
            let mut entries = Entries::default();
            let mut indexed = Entries::Many(Box::default());
            for step in 0..300 {
                let number = random.usize(..if cause == 1 { 400 } else { 20 });
                let id = format!("{number:0width$}", width = number % 20);
                if random.u8(..4) == 0 {
                    assert_eq!(entries.remove(id.as_bytes()), indexed.remove(id.as_bytes()));
                } else {
                    let is_odd = random.u8(..50) == 0;
                    let beyond = if cause == 2 && is_odd { 3 } else { 0 };
                    let at = random.bool().then(|| random.usize(..=entries.count()) + beyond);
                    let longest = if cause == 3 && is_odd { 300 } else { 40 };
                    let details = &vec![step as u8; random.usize(..longest)];
                    let sizes = [Number::Int(-step), Number::UInt(u64::MAX), Number::Float(0.5)];
                    let entry =
                        Entry { id: id.as_bytes(), size: sizes[random.usize(..3)], details };
                    let moves = random.bool();
                    assert_eq!(entries.set(entry, at, moves), indexed.set(entry, at, moves));
                }
                assert!(entries.in_order().eq(indexed.in_order()), "round {round}, step {step}");
                assert_eq!(entries.count(), indexed.count());
                assert_eq!(entries.is_empty(), indexed.is_empty());
            }
            outgrown[cause] += usize::from(matches!(entries, Entries::Many(_)));
        }
        assert!(outgrown[0] == 0 && outgrown[1..].iter().all(|&rounds| rounds > 0), "{outgrown:?}");
    }
}
