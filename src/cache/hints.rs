//! Where images were last found. Hints are read without a lock, so that an image can be on its way
//! from memory while its update is still being read. One may be wrong or absent at any time.
//!
//! ```text
//! hint   tag: 7 bits | slot: 16 bits | cache line where its fields begin: 41 bits
//! ```

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::{Image, SHARDS};
use crate::prefetch::{LINE, prefetch};

/// The hints among which one subject's may be. They share a cache line.
const WAYS: usize = 4;
/// Only the part that the subjects need is ever touched, and so takes memory.
const MAX_SETS: usize = 1 << 20;
const SLOT_SHIFT: u32 = 41;
const TAG_SHIFT: u32 = SLOT_SHIFT + u16::BITS;
/// Cache lines of an image's buffer that are fetched: its index and about 40 fields.
const FETCHED_LINES: usize = 11;

pub struct Hints {
    words: Box<[AtomicU64]>,
    /// Where the first set starts.
    aligned: usize,
    /// One less than the number of sets in use.
    mask: AtomicUsize,
    /// The address of each shard's slot 0.
    first_images: [AtomicUsize; SHARDS],
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Hint(u64);

impl Hint {
    #[inline]
    fn new(hash: u64, slot: u16, image: &Image) -> Self {
        let line = (image.content.bytes().as_ptr().addr() / LINE) as u64 % (1 << SLOT_SHIFT);
        Self(hash >> TAG_SHIFT << TAG_SHIFT | u64::from(slot) << SLOT_SHIFT | line)
    }

    #[inline]
    pub fn slot(self) -> usize {
        ((self.0 >> SLOT_SHIFT) as u16).into()
    }
}

#[inline]
fn is_for(hint: u64, hash: u64) -> bool {
    (hint ^ hash) >> TAG_SHIFT == 0
}

/// The sets that so many subjects need.
fn sets_for(subjects: u64) -> usize {
    (subjects.min(2 * MAX_SETS as u64) as usize * 3 / 4).next_power_of_two().min(MAX_SETS)
}

impl Hints {
    /// More than `subjects` share the hints, and are found more slowly.
    pub fn new(subjects: u64) -> Self {
        let words: Box<[AtomicU64]> = bytemuck::zeroed_slice_box((sets_for(subjects) + 1) * WAYS);
        let aligned = words.as_ptr().align_offset(WAYS * size_of::<AtomicU64>()).min(WAYS);
        let first_images = std::array::from_fn(|_| AtomicUsize::new(0));
        Self { words, aligned, mask: AtomicUsize::new(0), first_images }
    }

    #[inline]
    fn set(&self, hash: u64) -> &[AtomicU64] {
        &self.words[self.aligned + (hash as usize & self.mask.load(Relaxed)) * WAYS..][..WAYS]
    }

    /// Starts to fetch the hint itself.
    #[inline]
    pub fn expect(&self, hash: u64) {
        prefetch(self.set(hash).as_ptr().addr(), 1);
    }

    /// Finds a subject's hint, and starts to fetch what that points to.
    #[inline]
    pub fn follow(&self, hash: u64, shard: usize) -> Hint {
        let hints = self.set(hash).iter().map(|hint| hint.load(Relaxed));
        let pick = |found, hint| std::hint::select_unpredictable(is_for(hint, hash), hint, found);
        let hint = Hint(hints.fold(0, pick));
        let image = self.first_images[shard].load(Relaxed) + hint.slot() * size_of::<Image>();
        prefetch(image, size_of::<Image>().div_ceil(LINE));
        prefetch((hint.0 % (1 << SLOT_SHIFT)) as usize * LINE, FETCHED_LINES);
        hint
    }

    /// Notes where a subject's image was found, unless `followed` said so already.
    #[inline]
    pub fn correct(&self, hash: u64, followed: Hint, slot: usize, image: &Image) {
        let hint = u16::try_from(slot).map_or(followed, |slot| Hint::new(hash, slot, image));
        if hint != followed {
            self.store(hash, hint);
        }
    }

    #[cold]
    fn store(&self, hash: u64, hint: Hint) {
        let set = self.set(hash);
        let own = set.iter().rposition(|old| is_for(old.load(Relaxed), hash));
        let free = || set.iter().position(|old| old.load(Relaxed) == 0);
        set[own.or_else(free).unwrap_or_else(|| fastrand::usize(..WAYS))].store(hint.0, Relaxed);
    }

    /// Notes an image that was added, which makes `subjects` in all. Its shard may have moved.
    pub fn note_added(&self, shard: usize, slot: usize, image: &Image, subjects: u64) {
        let first = std::ptr::from_ref(image).addr() - slot * size_of::<Image>();
        self.first_images[shard].store(first, Relaxed);
        let sets = sets_for(subjects).min(self.words.len() / WAYS - 1);
        if sets - 1 > self.mask.load(Relaxed) {
            self.mask.store(sets - 1, Relaxed);
        }
    }
}
