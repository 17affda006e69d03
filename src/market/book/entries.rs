//! The queue of orders at one price.

use smallvec::SmallVec;

use super::message::EntryFields;
use super::{BookError, MAX_ENTRIES, MAX_PADDING};
use crate::market::field::{Key, Type, put, put_with};
use crate::market::known;
use crate::market::value::Number;

/// Up to this many places, searching them beats keeping an index.
const INDEX_FROM: usize = 16;

type Id = SmallVec<[u8; 16]>;

#[derive(Debug)]
struct Entry {
    id: Id,
    size: Number,
    /// Packed time, status and reason, as far as they were given.
    details: Vec<u8>,
}

#[derive(Debug)]
enum Place {
    Taken(Entry),
    /// Padding before an entry whose position lay beyond the end.
    Blank,
    /// A removed entry. It holds no position, and saves moving those behind it.
    Gone,
}

#[derive(Debug, Default)]
pub struct Entries {
    places: Vec<Place>,
    /// Empty, or where each id is in `places`.
    index: foldhash::HashMap<Id, usize>,
    taken: usize,
    gone: usize,
    heap_bytes: usize,
}

impl Entry {
    fn heap_bytes(&self) -> usize {
        self.details.capacity() + if self.id.spilled() { 2 * self.id.len() } else { 0 }
    }

    fn set_details(&mut self, fields: &EntryFields<'_>) {
        self.details.clear();
        let details = [
            (known::ENTRY_TIME, fields.time),
            (known::ENTRY_STATUS, fields.status),
            (known::ENTRY_REASON, fields.reason),
        ];
        for (id, field) in details {
            if let Some(field) = field {
                put(&mut self.details, Key::known(id), field.kind, field.bytes);
            }
        }
    }
}

impl Entries {
    pub fn count(&self) -> usize {
        self.taken
    }

    /// Whether there is neither an entry nor a blank.
    pub fn is_empty(&self) -> bool {
        self.places.len() == self.gone
    }

    pub fn footprint(&self) -> usize {
        size_of::<Self>()
            + self.places.capacity() * size_of::<Place>()
            + self.index.capacity() * size_of::<(Id, usize)>()
            + self.heap_bytes
    }

    fn find(&self, id: &[u8]) -> Option<usize> {
        if !self.index.is_empty() {
            return self.index.get(id).copied();
        }
        self.places.iter().position(|place| matches!(place, Place::Taken(e) if *e.id == *id))
    }

    /// Adds or updates an entry, and returns the size that it had.
    pub fn set(
        &mut self,
        id: &[u8],
        size: Number,
        fields: &EntryFields<'_>,
    ) -> Result<Number, BookError> {
        let Some(at) = self.find(id) else {
            let mut entry = Entry { id: id.into(), size, details: Vec::new() };
            entry.set_details(fields);
            return self.insert(entry, fields.position).map(|()| Number::ZERO);
        };
        let Place::Taken(entry) = &mut self.places[at] else { return Ok(Number::ZERO) };
        self.heap_bytes -= entry.heap_bytes();
        entry.set_details(fields);
        self.heap_bytes += entry.heap_bytes();
        let previous = std::mem::replace(&mut entry.size, size);
        if fields.action == Some(b'U') && fields.position != 0 {
            let moved = self.places.remove(at);
            self.rearrange(|places| places.insert((fields.position - 1).min(places.len()), moved));
        }
        Ok(previous)
    }

    /// Inserts at `position`, counted from 1, or at the end for 0.
    fn insert(&mut self, entry: Entry, position: usize) -> Result<(), BookError> {
        let len = self.places.len() - self.gone;
        let at = position.checked_sub(1).unwrap_or(len);
        if at > len + MAX_PADDING {
            return Err(BookError::PositionTooFar);
        }
        if len.max(at) >= MAX_ENTRIES {
            return Err(BookError::TooManyEntries);
        }
        self.taken += 1;
        self.heap_bytes += entry.heap_bytes();
        if at < len {
            self.rearrange(|places| match places[at] {
                Place::Blank => places[at] = Place::Taken(entry),
                _ => places.insert(at, Place::Taken(entry)),
            });
            return Ok(());
        }
        self.places.extend((len..at).map(|_| Place::Blank));
        if !self.index.is_empty() {
            self.index.insert(entry.id.clone(), self.places.len());
        }
        self.places.push(Place::Taken(entry));
        if self.index.is_empty() && self.places.len() > INDEX_FROM {
            self.rearrange(|_| {});
        }
        Ok(())
    }

    /// Removes an entry, and returns the size that it had.
    pub fn remove(&mut self, id: &[u8]) -> Option<Number> {
        let at = self.find(id)?;
        let Place::Taken(entry) = std::mem::replace(&mut self.places[at], Place::Gone) else {
            return None;
        };
        self.index.remove(id);
        (self.taken, self.gone) = (self.taken - 1, self.gone + 1);
        self.heap_bytes -= entry.heap_bytes();
        if self.gone * 2 > self.places.len() {
            self.rearrange(|_| {});
        }
        Some(entry.size)
    }

    /// Closes the gaps, so that `change` can work by position, then makes the index again.
    fn rearrange(&mut self, change: impl FnOnce(&mut Vec<Place>)) {
        self.places.retain(|place| !matches!(place, Place::Gone));
        self.gone = 0;
        change(&mut self.places);
        self.index.clear();
        self.index.shrink_to(2 * self.places.len());
        if self.places.len() > INDEX_FROM {
            for (at, place) in self.places.iter().enumerate() {
                if let Place::Taken(entry) = place {
                    self.index.insert(entry.id.clone(), at);
                }
            }
        }
    }

    /// Appends the entries in order. One that follows blanks carries its position, which makes
    /// the reader pad in the same way.
    pub fn write(&self, out: &mut Vec<u8>) {
        let mut after_blank = false;
        let places = self.places.iter().filter(|place| !matches!(place, Place::Gone));
        for (place, position) in places.zip(1_i32..) {
            let Place::Taken(entry) = place else {
                after_blank = true;
                continue;
            };
            put_with(out, Key::NONE, Type::MSG, |out| {
                put(out, Key::known(known::ENTRY_ID), Type::STRING, &entry.id);
                entry.size.put(out, Key::known(known::ENTRY_SIZE));
                put(out, Key::known(known::ENTRY_ACTION), Type::CHAR, b"A");
                if std::mem::take(&mut after_blank) {
                    let key = Key::known(known::ENTRY_POSITION);
                    put(out, key, Type::I32, &position.to_le_bytes());
                }
                out.extend_from_slice(&entry.details);
            });
        }
    }
}
