//! The last-value cache: each subject's merged image, and whether it can be trusted.
//!
//! A cache is split into shards by subject, each behind its own lock, so that publishers on
//! different subjects run on different cores. The broker holds a shard's lock while it passes a
//! change on, which is what joins an image to the deltas that follow it.

mod apply;
mod content;
mod hints;
mod image;
mod lines;
mod marks;
mod outcome;
mod past;
mod plugin;
mod pool;
mod saved;
pub mod sequence;
mod set;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashTable;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

pub use apply::Source;
pub use image::{Image, Serving, convert};
pub use lines::{Arrival, Envelope, Ticket};
pub use marks::Reason;
pub use outcome::{Effect, Outcome, Problem};
pub use plugin::{Decision, Decoded, Message, Plugin, built_in};
pub use pool::{Pools, best_sizes};
pub use saved::SavedImage;
#[cfg(any(test, fuzzing))]
pub use saved::fuzz;
pub use set::{Caches, Finder, Position, Step};

use self::hints::{Hint, Hints};
use self::lines::Lines;
use crate::market::dictionary::Dictionary;
use crate::{settings, short, subject};

const SHARDS: usize = 64;

/// One cache cluster's images on this node.
pub struct Cache {
    pub name: String,
    pub settings: settings::Cache,
    plugin: Arc<dyn Plugin>,
    reads_fields: bool,
    dictionaries: Dictionaries,
    pools: Arc<Pools>,
    hints: Hints,
    shards: Box<[Mutex<Shard>]>,
    hasher: foldhash::fast::RandomState,
    subjects: AtomicU64,
    suspects: AtomicU64,
    bytes: AtomicU64,
}

#[derive(Clone)]
pub struct Dictionaries {
    pub default: Arc<Dictionary>,
    /// By a subject's first token.
    pub by_source: foldhash::HashMap<Box<[u8]>, Arc<Dictionary>>,
}

/// A subject whose image is on its way from memory.
#[derive(Clone, Copy)]
pub struct Sought<'a> {
    subject: &'a [u8],
    hash: u64,
    hint: Hint,
}

/// The index and the hints use the lowest and highest bits of the same hash.
fn shard_of(hash: u64) -> usize {
    (hash >> 32) as usize % SHARDS
}

/// Aligned so that two shards' locks never share a cache line.
#[derive(Default)]
#[repr(align(64))]
struct Shard {
    /// Slots, by the hash of their subjects.
    index: HashTable<u32>,
    /// An image keeps its slot for life, so a slot number can mark how far a reader has come.
    images: Slab<Image>,
    changes: u64,
    /// Empty unless the cache arbitrates.
    lines: Lines,
}

impl Cache {
    pub fn new(
        name: String,
        settings: settings::Cache,
        plugin: Arc<dyn Plugin>,
        dictionaries: Dictionaries,
        pools: Arc<Pools>,
    ) -> Self {
        Self {
            name,
            hints: Hints::new(settings.max_subjects),
            settings,
            reads_fields: plugin.reads_fields(),
            plugin,
            dictionaries,
            pools,
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            hasher: Default::default(),
            subjects: AtomicU64::new(0),
            suspects: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn dictionary(&self, subject: &[u8]) -> &Arc<Dictionary> {
        let Dictionaries { default, by_source } = &self.dictionaries;
        if by_source.is_empty() {
            return default;
        }
        subject::tokens(subject).next().and_then(|source| by_source.get(source)).unwrap_or(default)
    }

    #[inline(always)]
    fn hash(&self, subject: &[u8]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(subject);
        hasher.finish()
    }

    /// Locks the shard that holds `subject`, and finds the slot of its image.
    pub fn lock(&self, subject: &[u8]) -> (Locked<'_>, Option<usize>) {
        self.lock_sought(self.seek(subject))
    }

    /// Makes a [`Self::seek`] of `subject` a little later quicker.
    #[inline(always)]
    pub fn expect(&self, subject: &[u8]) {
        self.hints.expect(self.hash(subject));
    }

    /// Starts to fetch the image of `subject` from memory, for a [`Self::lock_sought`] soon after.
    #[inline(always)]
    pub fn seek<'a>(&self, subject: &'a [u8]) -> Sought<'a> {
        let hash = self.hash(subject);
        Sought { subject, hash, hint: self.hints.follow(hash, shard_of(hash)) }
    }

    #[inline(always)]
    pub fn lock_sought(&self, sought: Sought<'_>) -> (Locked<'_>, Option<usize>) {
        let Sought { subject, hash, hint } = sought;
        let locked = self.lock_shard(shard_of(hash));
        let Shard { index, images, .. } = &*locked.shard;
        let holds =
            |slot: usize| images.get(slot).is_some_and(|i| short::equal(i.subject(), subject));
        let slot = match holds(hint.slot()) {
            true => Some(hint.slot()),
            false => index.find(hash, |&slot| holds(slot as usize)).map(|&slot| slot as usize),
        };
        if let Some(slot) = slot {
            self.hints.correct(hash, hint, slot, &images[slot]);
        }
        (locked, slot)
    }

    #[inline]
    fn lock_shard(&self, number: usize) -> Locked<'_> {
        Locked { cache: self, number, shard: self.shards[number].lock() }
    }

    pub fn subjects(&self) -> u64 {
        self.subjects.load(Relaxed)
    }

    pub fn suspects(&self) -> u64 {
        self.suspects.load(Relaxed)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// A number that rises whenever an image changes.
    pub fn changes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().changes).sum()
    }

    fn has_room_for(&self, more_bytes: usize) -> bool {
        self.bytes() + more_bytes as u64 <= self.settings.max_memory
    }

    #[inline]
    fn account(&self, before: Tally, after: Tally) {
        if before.bytes != after.bytes {
            self.bytes.fetch_add(after.bytes.wrapping_sub(before.bytes), Relaxed);
        }
        if before.suspects != after.suspects {
            self.suspects.fetch_add(after.suspects.wrapping_sub(before.suspects), Relaxed);
        }
    }
}

/// What one image adds to its cache's totals.
#[derive(Clone, Copy, Default)]
struct Tally {
    bytes: u64,
    suspects: u64,
}

impl Tally {
    #[inline]
    fn of(image: &Image) -> Self {
        Self { bytes: image.footprint() as u64, suspects: image.suspicion().is_some().into() }
    }
}

/// A locked shard.
pub struct Locked<'a> {
    pub cache: &'a Cache,
    number: usize,
    shard: MutexGuard<'a, Shard>,
}

impl Locked<'_> {
    pub fn image(&self, slot: usize) -> Option<&Image> {
        self.shard.images.get(slot)
    }

    /// Changes the image in `slot`, and keeps the cache's totals true.
    #[inline(always)]
    pub fn change<T>(&mut self, slot: usize, change: impl FnOnce(&mut Image) -> T) -> T {
        self.shard.changes += 1;
        let image = &mut self.shard.images[slot];
        let before = Tally::of(image);
        let result = change(image);
        self.cache.account(before, Tally::of(image));
        result
    }

    /// Notes when a recap of the image was asked for, first or `again`.
    pub fn note_asked(&mut self, slot: usize, now: crate::clock::Millis, again: bool) {
        let image = &mut self.shard.images[slot];
        image.asked = now;
        image.times_asked = if again { image.times_asked.saturating_add(1) } else { 0 };
    }

    /// Puts `image` in place of the one in `slot`, or adds it. Returns its slot.
    pub fn put(&mut self, slot: Option<usize>, image: Image) -> Result<usize, Problem> {
        let slot = self.place(slot, image)?;
        let cache = self.cache;
        self.change(slot, |image| {
            if image.encoding.is_some() {
                let dictionary = cache.dictionary(&image.subject);
                image.content.teach(dictionary, &mut image.name_allowance, cache);
            }
        });
        Ok(slot)
    }

    fn place(&mut self, slot: Option<usize>, image: Image) -> Result<usize, Problem> {
        let cache = self.cache;
        let freed = slot.map_or(0, |slot| self.shard.images[slot].footprint());
        let growth = image.footprint().saturating_sub(freed);
        if growth > 0 && !cache.has_room_for(growth) {
            return Err(Problem::MaxMemory);
        }
        if let Some(slot) = slot {
            self.change(slot, |old| std::mem::replace(old, image)).content.release(&cache.pools);
            return Ok(slot);
        }
        let one_more = |count| (count < cache.settings.max_subjects).then_some(count + 1);
        let others = cache
            .subjects
            .fetch_update(Relaxed, Relaxed, one_more)
            .or(Err(Problem::MaxSubjects))?;
        cache.account(Tally::default(), Tally::of(&image));
        let Shard { index, images, changes, .. } = &mut *self.shard;
        *changes += 1;
        let slot = images.insert(image);
        cache.hints.note_added(self.number, slot, &images[slot], others + 1);
        let hash_of = |&slot: &u32| cache.hash(images[slot as usize].subject());
        index.insert_unique(hash_of(&(slot as u32)), slot as u32, hash_of);
        Ok(slot)
    }

    pub fn remove(&mut self, slot: usize) {
        self.shard.changes += 1;
        let image = self.shard.images.remove(slot);
        self.shard.lines.note_removed(image.subject());
        let hash = self.cache.hash(image.subject());
        if let Ok(entry) = self.shard.index.find_entry(hash, |&other| other as usize == slot) {
            entry.remove();
        }
        self.cache.subjects.fetch_sub(1, Relaxed);
        self.cache.account(Tally::of(&image), Tally::default());
        image.content.release(&self.cache.pools);
    }
}

#[cfg(any(test, fuzzing))]
impl Cache {
    /// A cache with a built-in plug-in, the standard dictionary and the default pools.
    pub fn standard(settings: settings::Cache) -> Self {
        let default = Arc::new(Dictionary::standard());
        let dictionaries = Dictionaries { default, by_source: Default::default() };
        let pools = Arc::new(Pools::new(settings::Settings::default().buffer_sizes));
        let plugin = built_in(&settings).expect("the plug-in is built in");
        Self::new("md".into(), settings, plugin, dictionaries, pools)
    }
}
