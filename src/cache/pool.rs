//! The buffers that images live in: five pooled sizes, and a mapping of its own for anything larger.

use std::collections::BTreeMap;

use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;

use super::Problem;
use crate::market::table::Shape;

/// Bytes that each pool keeps for reuse. The rest goes back to the allocator, for other sizes.
const KEPT_BYTES: usize = 8 << 20;
const PAGE: usize = 4096;
/// About what the kernel keeps for an image that has a mapping of its own, in bytes.
const MAPPING_COST: u64 = 200;
/// The largest size that is ever suggested for a pool.
const LARGEST_SUGGESTED: u64 = 256 << 10;

pub struct Pools {
    sizes: [usize; 5],
    free: [Mutex<Vec<Box<[u8]>>>; 5],
}

enum Memory {
    Pooled(Box<[u8]>),
    /// Unmapping is what returns it to the system at once.
    Alone(Box<MmapMut>),
}

pub struct Buffer {
    memory: Memory,
    len: u32,
    /// With none, it holds a plain list or a payload. This lies here to fill what would be padding.
    pub shape: Option<Shape>,
}

impl Pools {
    pub fn new(sizes: [u64; 5]) -> Self {
        Self { sizes: sizes.map(|size| size as usize), free: Default::default() }
    }

    pub fn sizes(&self) -> [u64; 5] {
        self.sizes.map(|size| size as u64)
    }

    /// The size of the buffer that `len` bytes get.
    pub fn capacity_for(&self, len: usize) -> usize {
        self.sizes.into_iter().find(|&size| size >= len).unwrap_or(len.next_multiple_of(PAGE))
    }

    /// Rounds an image's size up for a histogram, by 32 bytes or a sixteenth at most, and never
    /// past the buffer that it gets now.
    pub fn size_class(&self, len: usize) -> u64 {
        let rounded = len.max(1).next_multiple_of((len.next_power_of_two() / 32).max(32));
        rounded.min(self.capacity_for(len)) as u64
    }

    /// A buffer of `len` bytes, which the caller fills.
    pub(super) fn take(&self, len: usize) -> Result<Buffer, Problem> {
        let memory = match self.sizes.iter().position(|&size| size >= len) {
            Some(pool) => {
                let reused = self.free[pool].lock().pop();
                Memory::Pooled(reused.unwrap_or_else(|| vec![0; self.sizes[pool]].into()))
            }
            None => {
                // Every page is about to be written, and one call is cheaper than a fault for each.
                let mapped = MmapOptions::new().len(self.capacity_for(len)).populate().map_anon();
                Memory::Alone(Box::new(mapped.or(Err(Problem::MaxMemory))?))
            }
        };
        Ok(Buffer { memory, len: len as u32, shape: None })
    }

    /// Changes the length of `buffer` and keeps its start, moving to a size that fits better.
    pub(super) fn resize(&self, buffer: &mut Buffer, len: usize) -> Result<(), Problem> {
        // An image on the border between two sizes stays in the larger.
        let capacity = buffer.capacity();
        if self.capacity_for(len) == capacity || (capacity / 2..=capacity).contains(&len) {
            buffer.len = len as u32;
            return Ok(());
        }
        let mut moved = self.take(len)?;
        let kept = len.min(buffer.bytes().len());
        moved.shape = buffer.shape;
        moved.bytes_mut()[..kept].copy_from_slice(&buffer.bytes()[..kept]);
        self.release(std::mem::replace(buffer, moved));
        Ok(())
    }

    pub(super) fn release(&self, buffer: Buffer) {
        if let Memory::Pooled(memory) = buffer.memory
            && let Some(pool) = self.sizes.iter().position(|&size| size == memory.len())
        {
            let mut free = self.free[pool].lock();
            if (free.len() + 1) * memory.len() <= KEPT_BYTES {
                free.push(memory);
            }
        }
    }
}

impl Buffer {
    #[inline]
    fn whole(&self) -> &[u8] {
        match &self.memory {
            Memory::Pooled(memory) => memory,
            Memory::Alone(memory) => memory,
        }
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.whole().len()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.whole()[..self.len as usize]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let (whole, len) = self.parts_mut();
        &mut whole[..*len as usize]
    }

    /// All the memory, and how much of it is used.
    #[inline]
    pub fn parts_mut(&mut self) -> (&mut [u8], &mut u32) {
        match &mut self.memory {
            Memory::Pooled(memory) => (memory, &mut self.len),
            Memory::Alone(memory) => (memory, &mut self.len),
        }
    }
}

/// The five sizes that waste least on `histogram`, which counts images by size class, and the bytes
/// that the buffers would then take.
pub fn best_sizes(histogram: &BTreeMap<u64, u64>) -> Option<([u64; 5], u64)> {
    let classes: Vec<(u64, u64)> =
        histogram.range(..=LARGEST_SUGGESTED).map(|(&size, &count)| (size, count)).collect();
    // `best[n]` is the least memory for the first n classes with the pools so far, and their sizes.
    let mut best = vec![(u64::MAX, Vec::new()); classes.len() + 1];
    best[0].0 = 0;
    for _ in 0..5 {
        for end in (1..=classes.len()).rev() {
            let (size, mut images) = (classes[end - 1].0, 0);
            for start in (0..end).rev() {
                images += classes[start].1;
                let bytes = best[start].0.saturating_add(images * size);
                if bytes < best[end].0 {
                    best[end] = (bytes, [&best[start].1[..], &[size]].concat());
                }
            }
        }
    }
    // The largest images may be better off with pages of their own than with a pool.
    let with_the_rest = best.into_iter().filter_map(|(bytes, mut sizes)| {
        let largest = *sizes.last()?;
        let rest = histogram.range(largest + 1..);
        // A pool that is left over must not take in images that were counted as alone.
        while sizes.len() < 5 {
            let spare = sizes.last()? * 2;
            if rest.clone().next().is_some_and(|(&size, _)| size <= spare) {
                return None;
            }
            sizes.push(spare);
        }
        let alone: u64 =
            rest.clone().map(|(size, images)| size.next_multiple_of(PAGE as u64) * images).sum();
        let mappings: u64 = rest.map(|(_, images)| images * MAPPING_COST).sum();
        Some((sizes.try_into().ok()?, bytes + alone, mappings))
    });
    let (sizes, bytes, _) =
        with_the_rest.rev().min_by_key(|&(_, bytes, mappings)| bytes + mappings)?;
    Some((sizes, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_moves_between_sizes_and_beyond_them() {
        let pools = Pools::new([16, 32, 64, 128, 256]);
        let mut buffer = pools.take(20).unwrap();
        buffer.bytes_mut().fill(7);
        for (len, capacity) in [(33, 64), (32, 64), (257, PAGE), (10, 16)] {
            pools.resize(&mut buffer, len).unwrap();
            assert_eq!((buffer.bytes().len(), buffer.capacity()), (len, capacity));
            assert_eq!(buffer.bytes()[..10], [7; 10]);
        }
        assert_eq!(pools.free[1].lock().len(), 1);
    }

    #[test]
    fn suggested_sizes_follow_the_crowds() {
        let crowds = [(64, 900), (96, 1), (128, 900), (512, 900), (1024, 900), (4096, 900)];
        assert_eq!(best_sizes(&crowds.into()), Some(([64, 128, 512, 1024, 4096], 5_241_728)));
        assert_eq!(best_sizes(&[(96, 3)].into()), Some(([96, 192, 384, 768, 1536], 288)));
        assert_eq!(best_sizes(&BTreeMap::new()), None);
    }

    #[test]
    fn suggested_sizes_take_what_is_said_and_never_more_than_the_present_ones() {
        let mut random = fastrand::Rng::with_seed(7);
        let now = Pools::new([100, 330, 660, 1460, 4400]);
        for _ in 0..200 {
            let mut histogram = BTreeMap::new();
            for _ in 0..random.usize(1..9) {
                let most = 1 << random.u32(6..17);
                histogram.insert(now.size_class(random.usize(1..most)), random.u64(1..1000));
            }
            let held = |pools: &Pools| -> u64 {
                histogram
                    .iter()
                    .map(|(&size, images)| pools.capacity_for(size as usize) as u64 * images)
                    .sum()
            };
            let (sizes, bytes) = best_sizes(&histogram).unwrap();
            let mappings: u64 =
                histogram.range(4401..).map(|(_, images)| images * MAPPING_COST).sum();
            assert!(
                bytes == held(&Pools::new(sizes)) && bytes <= held(&now) + mappings,
                "{histogram:?}"
            );
        }
    }
}
