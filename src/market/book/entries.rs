//! The orders at one price.

use slab::Slab;
use smallvec::SmallVec;

use super::message::EntryFields;
use super::queue::{BLANK, Queue, Slot};
use super::{BookError, MAX_ENTRIES, MAX_PADDING};
use crate::market::field::{Key, Type, put, put_with};
use crate::market::known;
use crate::market::value::Number;

/// Up to this many entries, searching them beats keeping an index.
const INDEX_FROM: usize = 16;

type Id = SmallVec<[u8; 16]>;

#[derive(Debug)]
struct Entry {
    id: Id,
    size: Number,
    /// Packed time, status and reason, as far as they were given.
    details: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct Entries {
    slots: Slab<Entry>,
    queue: Queue,
    /// Each id's slot, once there have been more than [`INDEX_FROM`] entries.
    index: Option<foldhash::HashMap<Id, Slot>>,
    heap_bytes: usize,
}

impl Entry {
    fn heap_bytes(&self) -> usize {
        self.details.capacity() + if self.id.spilled() { 2 * self.id.len() } else { 0 }
    }

    fn set_details(&mut self, fields: &EntryFields<'_>) {
        self.details.clear();
        fields.put_details(&mut self.details);
    }
}

impl Entries {
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// Whether there is neither an entry nor a blank.
    pub fn is_empty(&self) -> bool {
        self.queue.len() == 0
    }

    pub fn footprint(&self) -> usize {
        size_of::<Self>()
            + self.slots.capacity() * size_of::<Entry>()
            + self.queue.heap_bytes()
            + self.index.as_ref().map_or(0, |index| index.capacity()) * size_of::<(Id, Slot)>()
            + self.heap_bytes
    }

    fn find(&self, id: &[u8]) -> Option<Slot> {
        match &self.index {
            Some(index) => index.get(id).copied(),
            None => self.slots.iter().find(|(_, entry)| *entry.id == *id).map(|(at, _)| at as Slot),
        }
    }

    /// Adds or updates an entry, and returns the size that it had.
    pub fn set(
        &mut self,
        id: &[u8],
        size: Number,
        fields: &EntryFields<'_>,
    ) -> Result<Number, BookError> {
        let Some(slot) = self.find(id) else {
            let mut entry = Entry { id: id.into(), size, details: Vec::new() };
            entry.set_details(fields);
            return self.insert(entry, fields.position).map(|()| Number::ZERO);
        };
        let entry = &mut self.slots[slot as usize];
        self.heap_bytes -= entry.heap_bytes();
        entry.set_details(fields);
        self.heap_bytes += entry.heap_bytes();
        if fields.action == Some(b'U') && fields.position != 0 {
            self.queue.shift(slot, fields.position - 1);
        }
        Ok(std::mem::replace(&mut entry.size, size))
    }

    /// Inserts at `position`, counted from 1, or at the end for 0.
    fn insert(&mut self, entry: Entry, position: usize) -> Result<(), BookError> {
        let len = self.queue.len();
        let at = position.checked_sub(1).unwrap_or(len);
        if at > len + MAX_PADDING {
            return Err(BookError::PositionTooFar);
        }
        if len.max(at) >= MAX_ENTRIES {
            return Err(BookError::TooManyEntries);
        }
        self.heap_bytes += entry.heap_bytes();
        let slot = self.slots.insert(entry) as Slot;
        self.queue.place(slot, at);
        if let Some(index) = &mut self.index {
            index.insert(self.slots[slot as usize].id.clone(), slot);
        } else if self.slots.len() > INDEX_FROM {
            let ids = self.slots.iter().map(|(at, entry)| (entry.id.clone(), at as Slot));
            self.index = Some(ids.collect());
        }
        Ok(())
    }

    /// Removes an entry, and returns the size that it had.
    pub fn remove(&mut self, id: &[u8]) -> Option<Number> {
        let slot = match &mut self.index {
            Some(index) => index.remove(id)?,
            None => self.find(id)?,
        };
        self.queue.remove(slot);
        let entry = self.slots.remove(slot as usize);
        self.heap_bytes -= entry.heap_bytes();
        Some(entry.size)
    }

    /// Appends the entries in order. One that follows blanks carries its position, which makes
    /// the reader pad in the same way.
    pub fn write(&self, out: &mut Vec<u8>) {
        let mut after_blank = false;
        for (slot, position) in self.queue.iter().zip(1_i32..) {
            if slot == BLANK {
                after_blank = true;
                continue;
            }
            let entry = &self.slots[slot as usize];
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
