//! The entries of a level that has many, with an index by id.

use std::hash::{BuildHasher, Hasher};

use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use super::entries::Entry;
use super::queue::{BLANK, Queue, Slot};
use super::{BookError, MAX_ENTRIES, MAX_PADDING};
use crate::market::value::Number;
use crate::short;

#[derive(Debug)]
struct Held {
    /// The id, and then the details.
    text: SmallVec<[u8; 48]>,
    id_len: usize,
    size: Number,
}

#[derive(Debug, Default)]
pub struct Indexed {
    slots: Slab<Held>,
    queue: Queue,
    /// Slots, by the hash of their ids.
    index: HashTable<Slot>,
    hasher: foldhash::fast::RandomState,
    /// The sum of every entry's `heap_bytes`.
    spilled_bytes: usize,
}

impl Held {
    #[inline(always)]
    fn entry(&self) -> Entry<'_> {
        let (id, details) = self.text.split_at(self.id_len);
        Entry { id, size: self.size, details }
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

impl Indexed {
    #[inline]
    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// The entries and the blanks.
    #[inline]
    pub fn places(&self) -> usize {
        self.queue.len()
    }

    /// An estimate. It goes by the room for entries, so that most changes leave it as it is.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        /// An entry's share of the index and the queue, which are about half full.
        const BOOKKEEPING: usize = 6 * size_of::<Slot>();
        let blanks = self.queue.len() - self.slots.len();
        size_of::<Self>()
            + self.slots.capacity() * (size_of::<Held>() + BOOKKEEPING)
            + blanks * 2 * size_of::<Slot>()
            + self.spilled_bytes
    }

    /// Each place in order. A blank is `None`.
    pub fn iter(&self) -> impl Iterator<Item = Option<Entry<'_>>> {
        self.queue.iter().map(|slot| (slot != BLANK).then(|| self.slots[slot as usize].entry()))
    }

    /// See [`super::entries::Entries::set`].
    #[inline(never)]
    pub fn set(
        &mut self,
        entry: Entry<'_>,
        at: Option<usize>,
        moves: bool,
    ) -> Result<Option<Number>, BookError> {
        let is_it = |&slot: &Slot| short::equal(self.slots[slot as usize].entry().id, entry.id);
        let Some(&slot) = self.index.find(hash(&self.hasher, entry.id), is_it) else {
            return self.insert(entry, at.unwrap_or(self.queue.len())).map(|()| None);
        };
        let held = &mut self.slots[slot as usize];
        self.spilled_bytes -= held.heap_bytes();
        held.text.truncate(held.id_len);
        held.text.extend_from_slice(entry.details);
        self.spilled_bytes += held.heap_bytes();
        if let Some(at) = at.filter(|_| moves) {
            self.queue.shift(slot, at);
        }
        Ok(Some(std::mem::replace(&mut held.size, entry.size)))
    }

    #[inline(always)]
    fn insert(&mut self, entry: Entry<'_>, at: usize) -> Result<(), BookError> {
        let Self { slots, queue, index, hasher, spilled_bytes } = self;
        if at > queue.len() + MAX_PADDING {
            return Err(BookError::PositionTooFar);
        }
        if queue.len().max(at) >= MAX_ENTRIES {
            return Err(BookError::TooManyEntries);
        }
        let Entry { id, size, details } = entry;
        let mut held = Held { text: SmallVec::from_slice(id), id_len: id.len(), size };
        held.text.extend_from_slice(details);
        *spilled_bytes += held.heap_bytes();
        let slot = slots.insert(held) as Slot;
        queue.place(slot, at);
        let hash_of = |&slot: &Slot| hash(hasher, slots[slot as usize].entry().id);
        index.insert_unique(hash(hasher, id), slot, hash_of);
        Ok(())
    }

    /// Removes an entry, and returns the size that it had.
    #[inline(never)]
    pub fn remove(&mut self, id: &[u8]) -> Option<Number> {
        let is_it = |&slot: &Slot| short::equal(self.slots[slot as usize].entry().id, id);
        let (slot, _) = self.index.find_entry(hash(&self.hasher, id), is_it).ok()?.remove();
        self.queue.remove(slot);
        let held = self.slots.remove(slot as usize);
        self.spilled_bytes -= held.heap_bytes();
        Some(held.size)
    }
}
