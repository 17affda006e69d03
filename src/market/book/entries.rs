//! The orders at one price.

use std::hash::{BuildHasher, Hasher};

use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use super::message::EntryFields;
use super::queue::{BLANK, Queue, Slot};
use super::{BookError, MAX_ENTRIES, MAX_PADDING};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Fields, Key, Type, put, put_with};
use crate::market::value::Number;
use crate::market::{decimal, json, known};
use crate::short;

/// So few entries are found sooner by looking at each than through an index.
const FEW: usize = 8;

#[derive(Debug)]
struct Entry {
    /// The id, and then the packed time, status and reason, as far as they were given.
    text: SmallVec<[u8; 48]>,
    id_len: usize,
    size: Number,
}

#[derive(Debug, Default)]
pub struct Entries {
    slots: Slab<Entry>,
    queue: Queue,
    /// Slots, by the hash of their ids. It stays empty until the queue is longer than [`FEW`].
    index: HashTable<Slot>,
    hasher: foldhash::fast::RandomState,
    /// The sum of every entry's `heap_bytes`.
    spilled_bytes: usize,
}

impl Entry {
    #[inline(always)]
    fn id(&self) -> &[u8] {
        &self.text[..self.id_len]
    }

    fn details(&self) -> &[u8] {
        &self.text[self.id_len..]
    }

    #[inline(always)]
    fn heap_bytes(&self) -> usize {
        if self.text.spilled() { self.text.capacity() } else { 0 }
    }
}

#[inline(always)]
fn hash(hasher: &impl BuildHasher, id: &[u8]) -> u64 {
    let mut hasher = hasher.build_hasher();
    hasher.write(id);
    hasher.finish()
}

impl Entries {
    #[inline]
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// Whether there is neither an entry nor a blank.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.len() == 0
    }

    /// An estimate. It goes by the room for entries, so that most changes leave it as it is.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        /// An entry's share of the index and the queue, which are about half full.
        const BOOKKEEPING: usize = 6 * size_of::<Slot>();
        let blanks = self.queue.len() - self.slots.len();
        self.slots.capacity() * (size_of::<Entry>() + BOOKKEEPING)
            + blanks * 2 * size_of::<Slot>()
            + self.spilled_bytes
    }

    #[inline(always)]
    fn find(&self, id: &[u8]) -> Option<Slot> {
        let is_it = |&slot: &Slot| short::equal(self.slots[slot as usize].id(), id);
        match self.index.is_empty() {
            true if self.slots.is_empty() => None,
            true => self.queue.iter().filter(|&slot| slot != BLANK).find(is_it),
            false => self.index.find(hash(&self.hasher, id), is_it).copied(),
        }
    }

    /// Adds or updates an entry, and returns the size that it had.
    #[inline(always)]
    pub fn set(
        &mut self,
        id: &[u8],
        size: Number,
        fields: &EntryFields<'_>,
    ) -> Result<Option<Number>, BookError> {
        let Some(slot) = self.find(id) else { return self.insert(id, size, fields).map(|()| None) };
        let entry = &mut self.slots[slot as usize];
        self.spilled_bytes -= entry.heap_bytes();
        entry.text.truncate(entry.id_len);
        fields.put_details(&mut entry.text);
        self.spilled_bytes += entry.heap_bytes();
        if fields.action == Some(b'U') && fields.position != 0 {
            self.queue.shift(slot, fields.position - 1);
        }
        Ok(Some(std::mem::replace(&mut entry.size, size)))
    }

    /// Inserts at the entry's position, counted from 1, or at the end for 0.
    #[inline(always)]
    fn insert(
        &mut self,
        id: &[u8],
        size: Number,
        fields: &EntryFields<'_>,
    ) -> Result<(), BookError> {
        let Self { slots, queue, index, hasher, spilled_bytes } = self;
        let at = fields.position.checked_sub(1).unwrap_or(queue.len());
        if at > queue.len() + MAX_PADDING {
            return Err(BookError::PositionTooFar);
        }
        if queue.len().max(at) >= MAX_ENTRIES {
            return Err(BookError::TooManyEntries);
        }
        let mut entry = Entry { text: SmallVec::from_slice(id), id_len: id.len(), size };
        fields.put_details(&mut entry.text);
        *spilled_bytes += entry.heap_bytes();
        let slot = slots.insert(entry) as Slot;
        queue.place(slot, at);
        let hash_of = |&slot: &Slot| hash(hasher, slots[slot as usize].id());
        if !index.is_empty() || (queue.len() > FEW && slots.len() == 1) {
            index.insert_unique(hash_of(&slot), slot, hash_of);
        } else if queue.len() > FEW {
            queue.iter().filter(|&slot| slot != BLANK).for_each(|slot| {
                index.insert_unique(hash_of(&slot), slot, hash_of);
            });
        }
        Ok(())
    }

    /// Removes an entry, and returns the size that it had.
    #[inline(always)]
    pub fn remove(&mut self, id: &[u8]) -> Option<Number> {
        let slot = self.find(id)?;
        if let Ok(indexed) = self.index.find_entry(hash(&self.hasher, id), |&other| other == slot) {
            indexed.remove();
        }
        self.queue.remove(slot);
        let entry = self.slots.remove(slot as usize);
        self.spilled_bytes -= entry.heap_bytes();
        Some(entry.size)
    }

    /// The entries in order. One that follows blanks comes with its position, which makes the
    /// reader pad in the same way.
    fn in_order(&self) -> impl Iterator<Item = (&Entry, Option<i32>)> {
        let mut before = 0;
        self.queue.iter().zip(1..).filter_map(move |(slot, position)| {
            let follows_blank = std::mem::replace(&mut before, slot) == BLANK;
            (slot != BLANK).then(|| (&self.slots[slot as usize], follows_blank.then_some(position)))
        })
    }

    /// Appends the entries as the elements of a vector.
    pub fn write(&self, out: &mut Vec<u8>) {
        for (entry, position) in self.in_order() {
            put_with(out, Key::NONE, Type::MSG, |out| {
                put(out, Key::known(known::ENTRY_ID), Type::STRING, entry.id());
                entry.size.put(out, Key::known(known::ENTRY_SIZE));
                put(out, Key::known(known::ENTRY_ACTION), Type::CHAR, b"A");
                if let Some(position) = position {
                    put(out, Key::known(known::ENTRY_POSITION), Type::I32, &position.to_le_bytes());
                }
                out.extend_from_slice(entry.details());
            });
        }
    }

    /// Appends the JSON array of what [`Self::write`] does.
    pub fn write_json(&self, dictionary: &Dictionary, out: &mut Vec<u8>) {
        let start = out.len();
        for (entry, position) in self.in_order() {
            out.extend_from_slice(br#",{"wEntryId":"#);
            json::string(entry.id(), out);
            out.extend_from_slice(br#","wEntrySize":"#);
            decimal::write(entry.size, out);
            out.extend_from_slice(br#","wEntryAction":"A""#);
            if let Some(position) = position {
                out.extend_from_slice(br#","wEntryPosition":"#);
                decimal::write(Number::Int(position.into()), out);
            }
            json::members(Fields::new(entry.details()), dictionary, out);
            out.push(b'}');
        }
        json::close(b"[]", start, out);
    }
}
