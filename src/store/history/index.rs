//! Which blocks of a segment hold each subject, and its checkpoints.
//!
//! ```text
//! bucket      for each of its subjects: name | id | blocks | checkpoints
//! directory   the offset of each bucket: u64. A subject's is the CRC-32 of its name, modulo their count
//! table       for each block: its offset | its extent, as at the start of the block
//! ```
//!
//! `blocks` and `checkpoints` are lists of rising block numbers, each stored as the step from the last.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::block::Extent;
use super::entry::{Entry, Kind};
use super::frame::{self, Frames};
use super::varint;

const SUBJECTS_PER_BUCKET: usize = 64;
/// A subject is due a checkpoint once finding its image takes this many blocks or bytes. It must
/// also have had as many bytes as its image, so that a large book is not stored over and over.
const DUE_BLOCKS: u32 = 256;
const DUE_BYTES: u32 = 1 << 20;

pub type Name = SmallVec<[u8; 24]>;

#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub offset: u64,
    pub extent: Extent,
}

/// One subject's part of an index.
#[derive(Clone, Copy)]
pub struct Listing<'a> {
    pub name: &'a [u8],
    pub id: u32,
    blocks: &'a [u8],
    checkpoints: &'a [u8],
}

impl<'a> Listing<'a> {
    pub fn blocks(&self) -> impl Iterator<Item = usize> + use<'a> {
        numbers(self.blocks)
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = usize> + use<'a> {
        numbers(self.checkpoints)
    }

    fn put(&self, out: &mut Vec<u8>) {
        varint::put_bytes(self.name, out);
        varint::put(self.id.into(), out);
        varint::put_bytes(self.blocks, out);
        varint::put_bytes(self.checkpoints, out);
    }

    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        Some(Self {
            name: varint::take_bytes(bytes).filter(|name| name.len() <= u16::MAX.into())?,
            id: varint::take(bytes)?.try_into().ok()?,
            blocks: varint::take_bytes(bytes)?,
            checkpoints: varint::take_bytes(bytes)?,
        })
    }
}

fn numbers(mut steps: &[u8]) -> impl Iterator<Item = usize> {
    let mut count = 0_usize;
    std::iter::from_fn(move || {
        count = count.checked_add(varint::take(&mut steps)? as usize)?;
        count.checked_sub(1)
    })
}

/// Rising block numbers.
#[derive(Default)]
struct Blocks {
    steps: Vec<u8>,
    /// One more than the last.
    count: u32,
}

impl Blocks {
    /// Returns false if it was there already.
    #[inline(always)]
    fn add(&mut self, block: u32) -> bool {
        let step = block + 1 - self.count;
        if step > 0 {
            varint::put(step.into(), &mut self.steps);
            self.count = block + 1;
        }
        step > 0
    }
}

#[derive(Default)]
struct Subject {
    name: Name,
    blocks: Blocks,
    /// Since its last checkpoint, and that checkpoint's length.
    blocks_since: u32,
    bytes_since: u32,
    image_len: u32,
    checkpoints: Blocks,
}

/// The index of a segment that is being written, or that was never finished.
#[derive(Default)]
pub struct Index {
    /// By id.
    subjects: Vec<Subject>,
    ids: HashTable<u32>,
    hasher: RandomState,
    pub table: Vec<Place>,
    /// Subjects that have become due a checkpoint.
    pub due: Vec<Name>,
}

impl Index {
    pub fn subject_count(&self) -> usize {
        self.subjects.len()
    }

    #[inline(always)]
    fn find(&self, name: &[u8]) -> Option<u32> {
        let is_it = |&id: &u32| crate::short::equal(&self.subjects[id as usize].name, name);
        self.ids.find(self.hasher.hash_one(name), is_it).copied()
    }

    #[cold]
    fn insert(&mut self, name: &[u8]) -> u32 {
        let Self { subjects, ids, hasher, .. } = self;
        let id = subjects.len() as u32;
        subjects.push(Subject { name: Name::from_slice(name), ..Subject::default() });
        let hash_of = |&id: &u32| hasher.hash_one(&subjects[id as usize].name[..]);
        ids.insert_unique(hash_of(&id), id, hash_of);
        id
    }

    /// Notes an entry of the block that comes next in the table. Returns its subject's id, and
    /// whether that is new.
    #[inline]
    pub fn note(&mut self, entry: &Entry<'_>) -> (u32, bool) {
        let known = self.find(entry.subject);
        let id = known.unwrap_or_else(|| self.insert(entry.subject));
        let block = self.table.len() as u32;
        let subject = &mut self.subjects[id as usize];
        let len = entry.payload.len() as u32;
        subject.blocks_since += u32::from(subject.blocks.add(block));
        subject.bytes_since = subject.bytes_since.saturating_add(len);
        if entry.kind != Kind::Merged || subject.is_due() {
            if matches!(entry.kind, Kind::Checkpoint | Kind::Image | Kind::Stored) {
                subject.image_len = len;
            }
            if matches!(entry.kind, Kind::Checkpoint | Kind::Image | Kind::Removed) {
                subject.checkpoints.add(block);
            } else if subject.is_due() {
                self.due.push(subject.name.clone());
            } else {
                return (id, known.is_none());
            }
            subject.blocks_since = 0;
            subject.bytes_since = 0;
        }
        (id, known.is_none())
    }

    pub fn listing(&self, name: &[u8]) -> Option<Listing<'_>> {
        self.find(name).map(|id| self.listing_of(id))
    }

    pub fn listings(&self) -> impl Iterator<Item = Listing<'_>> {
        (0..self.subjects.len() as u32).map(|id| self.listing_of(id))
    }

    fn listing_of(&self, id: u32) -> Listing<'_> {
        let Subject { name, blocks, checkpoints, .. } = &self.subjects[id as usize];
        Listing { name, id, blocks: &blocks.steps, checkpoints: &checkpoints.steps }
    }

    /// Adds the buckets, the directory and the table. Returns the offsets of the last two.
    pub fn write(&self, frames: &mut Frames) -> (u64, u64) {
        let mut buckets = vec![Vec::new(); self.subjects.len() / SUBJECTS_PER_BUCKET + 1];
        for listing in self.listings() {
            let number = bucket_of(listing.name, buckets.len());
            listing.put(&mut buckets[number]);
        }
        let add_bucket =
            |bucket: Vec<u8>| frames.add(frame::Kind::Bucket, |out| out.extend(bucket));
        let offsets =
            Vec::from_iter(buckets.into_iter().map(add_bucket).flat_map(u64::to_le_bytes));
        let directory = frames.add(frame::Kind::Directory, |out| out.extend(offsets));
        let table = frames.add(frame::Kind::Table, |out| {
            for place in &self.table {
                varint::put(place.offset, out);
                place.extent.put(out);
            }
        });
        (directory, table)
    }
}

impl Subject {
    #[inline(always)]
    fn is_due(&self) -> bool {
        let is_far = self.blocks_since >= DUE_BLOCKS && self.bytes_since >= self.image_len;
        is_far || self.bytes_since >= DUE_BYTES.max(self.image_len.saturating_mul(8))
    }
}

pub fn bucket_of(name: &[u8], buckets: usize) -> usize {
    crc32fast::hash(name) as usize % buckets
}

pub fn read_table(mut bytes: &[u8]) -> Option<Vec<Place>> {
    let mut table = Vec::new();
    while !bytes.is_empty() {
        table.push(Place { offset: varint::take(&mut bytes)?, extent: Extent::take(&mut bytes)? });
    }
    Some(table)
}
