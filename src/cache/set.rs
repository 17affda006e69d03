//! A VPN's caches: which one holds a subject, and walking through all their images.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::{Cache, Image, Locked, SHARDS};
use crate::trie::Trie;

/// Slots looked at under one hold of a shard's lock.
const STEP: usize = 512;

/// A place in the order of all slots of all caches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(pub u64);

impl Position {
    /// After every image.
    pub const END: Self = Self(u64::MAX);

    fn new(cache: usize, shard: usize, slot: usize) -> Self {
        Self(((cache * SHARDS + shard) as u64) << 32 | slot as u64)
    }

    /// Before every image of a cache.
    pub fn start_of(cache: usize) -> Self {
        Self::new(cache, 0, 0)
    }

    pub fn of(cache: usize, locked: &Locked<'_>, slot: usize) -> Self {
        Self::new(cache, locked.number, slot)
    }
}

/// Some slots of one shard, locked.
pub struct Step<'a> {
    pub cache_number: usize,
    pub locked: Locked<'a>,
    pub slots: Range<usize>,
    /// Where the next step starts.
    pub next: Position,
}

pub struct Caches {
    pub all: Vec<Cache>,
    /// Indexes into `all`.
    by_pattern: ArcSwap<Trie<usize>>,
    /// The patterns that were added to the first cache while running.
    added: Mutex<Vec<String>>,
    /// Those that the settings have given to each cache since the start. Its lock comes second.
    configured: Mutex<Vec<(usize, String)>>,
}

impl Caches {
    /// Patterns that can be added while running.
    pub const MAX_ADDED: usize = 1024;

    pub fn new(all: Vec<Cache>) -> Self {
        let mut by_pattern = Trie::default();
        for (number, cache) in all.iter().enumerate() {
            for pattern in &cache.settings.subjects {
                *by_pattern.entry(pattern.as_bytes()) = number;
            }
        }
        Self {
            all,
            by_pattern: ArcSwap::from_pointee(by_pattern),
            added: Mutex::default(),
            configured: Mutex::default(),
        }
    }

    /// Has the first cache hold `pattern` too, unless there are too many such patterns.
    pub fn add_pattern(&self, pattern: &str) -> bool {
        let mut added = self.added.lock();
        if added.iter().any(|known| known == pattern) {
            return true;
        }
        if self.all.is_empty() || added.len() >= Self::MAX_ADDED {
            return false;
        }
        let mut by_pattern = Trie::clone(&self.by_pattern.load());
        by_pattern.entry(pattern.as_bytes());
        self.by_pattern.store(Arc::new(by_pattern));
        added.push(pattern.to_owned());
        true
    }

    /// Has a cache hold a pattern that its settings have gained.
    pub fn configure_pattern(&self, number: usize, pattern: &str) {
        let _changing = self.added.lock();
        let mut by_pattern = Trie::clone(&self.by_pattern.load());
        *by_pattern.entry(pattern.as_bytes()) = number;
        self.by_pattern.store(Arc::new(by_pattern));
        self.configured.lock().push((number, pattern.into()));
    }

    /// All that a cache holds now.
    pub fn patterns_of(&self, number: usize) -> Vec<String> {
        let mut patterns = self.all[number].settings.subjects.clone();
        patterns.extend(
            self.configured.lock().iter().filter(|it| it.0 == number).map(|it| it.1.clone()),
        );
        if number == 0 {
            patterns.extend(self.added_patterns());
        }
        patterns
    }

    pub fn added_patterns(&self) -> Vec<String> {
        self.added.lock().clone()
    }

    /// For finding the caches of many subjects.
    pub fn finder(&self) -> Finder {
        Finder(self.by_pattern.load())
    }

    pub fn holding(&self, subject: &[u8]) -> Option<&Cache> {
        self.finder().find(subject).map(|number| &self.all[number])
    }

    /// Locks the next few slots from `from`, or returns `None` at the end.
    pub fn step(&self, from: Position) -> Option<Step<'_>> {
        let (shard, first) = ((from.0 >> 32) as usize, from.0 as u32 as usize);
        let (cache_number, shard) = (shard / SHARDS, shard % SHARDS);
        let locked = self.all.get(cache_number)?.lock_shard(shard);
        let end = locked.shard.images.capacity().min(first + STEP);
        let next = match end == locked.shard.images.capacity() {
            true => Position::new(cache_number, shard + 1, 0),
            false => Position::new(cache_number, shard, end),
        };
        Some(Step { cache_number, locked, slots: first..end, next })
    }

    /// Visits images from `from` until `visit` returns false, and says where to go on.
    /// Publishers are held up for one step at most.
    pub fn walk(
        &self,
        mut from: Position,
        mut visit: impl FnMut(&Cache, &Image) -> bool,
    ) -> Option<Position> {
        loop {
            let Step { cache_number, locked, slots, next } = self.step(from)?;
            for slot in slots {
                if locked.image(slot).is_some_and(|image| !visit(locked.cache, image)) {
                    return Some(Position::of(cache_number, &locked, slot + 1));
                }
            }
            from = next;
        }
    }

    pub fn for_each(&self, mut visit: impl FnMut(&Cache, &Image)) {
        self.walk(Position::default(), |cache, image| {
            visit(cache, image);
            true
        });
    }
}

pub struct Finder(Guard<Arc<Trie<usize>>>);

impl Finder {
    /// The number of the cache that holds `subject`.
    #[inline]
    pub fn find(&self, subject: &[u8]) -> Option<usize> {
        self.find_with_deciding_len(subject).0
    }

    /// Also returns what [`Trie::matches`] does.
    #[inline]
    pub fn find_with_deciding_len(&self, subject: &[u8]) -> (Option<usize>, usize) {
        let mut found = None;
        // An added pattern belongs to cache 0, so a configured one wins over it.
        let len = self.0.matches(subject, &mut |&number| found = found.max(Some(number)));
        (found, len)
    }
}
