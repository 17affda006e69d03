//! A cache's images, as its history's writer asks for them.

use std::sync::Arc;

use crate::broker::shared::Shared;
use crate::cache::{Cache, Image, Position};
use crate::store::history::{Entry, Images, Kind, Marks, Queue};

/// Bytes of images that are added in one go, which also bounds how long a shard is locked.
const BYTES_AT_ONCE: usize = 128 << 10;

pub struct Checkpoints {
    pub(in crate::broker) shared: Arc<Shared>,
    pub(in crate::broker) cache_number: usize,
}

impl Checkpoints {
    fn cache(&self) -> &Cache {
        &self.shared.caches.all[self.cache_number]
    }

    /// Visits this cache's images as [`crate::cache::Caches::walk`] does.
    fn walk(&self, from: u64, mut visit: impl FnMut(&Image) -> bool) -> Option<u64> {
        let from = Position(from).max(Position::start_of(self.cache_number));
        let next = self
            .shared
            .caches
            .walk(from, |cache, image| std::ptr::eq(cache, self.cache()) && visit(image));
        next.filter(|&next| next < Position::start_of(self.cache_number + 1)).map(|next| next.0)
    }

    /// Returns its length.
    fn add(&self, image: &Image, queue: &Queue, [packed, record]: &mut [Vec<u8>; 2]) -> usize {
        record.clear();
        image.save(self.cache().dictionary(image.subject()), packed, record);
        queue.push(Entry {
            marks: marks_of(image),
            ..Entry::new(Kind::Checkpoint, image.subject(), record)
        });
        record.len()
    }
}

fn marks_of(image: &Image) -> Marks {
    Marks::new(false, image.suspicion().map_or(0, |reason| reason as u8))
}

impl Images for Checkpoints {
    fn add_checkpoints(&self, from: u64, tells_marks: bool, queue: &Queue) -> Option<u64> {
        let mut buffers = Default::default();
        let mut bytes = 0;
        self.walk(from, |image| {
            if tells_marks && image.suspicion().is_some() {
                queue.push(Entry {
                    marks: marks_of(image),
                    ..Entry::new(Kind::Mark, image.subject(), &[])
                });
            }
            bytes += self.add(image, queue, &mut buffers);
            bytes < BYTES_AT_ONCE
        })
    }

    fn add_checkpoint(&self, subject: &[u8], queue: &Queue) {
        let (locked, slot) = self.cache().lock(subject);
        if let Some(image) = slot.and_then(|slot| locked.image(slot)) {
            self.add(image, queue, &mut Default::default());
        }
    }

    fn digest(&self) -> u64 {
        let mut sum = 0_u64;
        self.walk(0, |image| {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(image.subject());
            hasher.update(&image.seq().unwrap_or(0).to_le_bytes());
            sum = sum.wrapping_add(hasher.finalize().into());
            true
        });
        sum
    }
}
