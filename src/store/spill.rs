//! The files behind sessions' disk queues.
//!
//! ```text
//! segment   "TWSPILL" | format version: u8 | region...
//! region    block... | room for more of the same queue's
//! ```
//!
//! Short queues share segments, so that files are as few as the bytes need. A queue's regions double
//! in size until it has segments of its own, so one that is stuck keeps few of the shared ones.
//!
//! A queue lives no longer than its connection, so where each block lies and its checksum are kept
//! in memory only, and nothing is synced. Files are opened for each call, so that any number of
//! queues needs one descriptor.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};

use bytes::Bytes;

use super::data_dir::create_private_dir;
use super::disk::{DiskBudget, Use};

const HEADER: &[u8; 8] = b"TWSPILL\x01";
const SMALLEST_REGION: u64 = 1024;

/// Numbered files. Tests put failing ones here.
pub trait Files: Send {
    fn write_at(&mut self, file: u64, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn read_at(&mut self, file: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn remove(&mut self, file: u64);
}

pub struct Folder(PathBuf);

impl Folder {
    /// Makes the folder, without whatever an earlier process left in it.
    pub fn emptied(path: PathBuf) -> io::Result<Self> {
        if path.exists() {
            fs::remove_dir_all(&path)?;
        }
        create_private_dir(&path)?;
        Ok(Self(path))
    }

    fn path(&self, file: u64) -> PathBuf {
        self.0.join(format!("{file:012}.spill"))
    }
}

impl Files for Folder {
    fn write_at(&mut self, file: u64, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut options = File::options();
        if offset == 0 {
            create_private_dir(&self.0)?;
            options.create(true).mode(0o600);
        }
        options.write(true).open(self.path(file))?.write_all_at(bytes, offset)
    }

    fn read_at(&mut self, file: u64, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        File::open(self.path(file))?.read_exact_at(bytes, offset)
    }

    fn remove(&mut self, file: u64) {
        // A file that was never made, or that stays, is gone after the next start.
        _ = fs::remove_file(self.path(file));
    }
}

/// A file, which is deleted once no block of it is held.
#[derive(Debug)]
pub struct Segment {
    file: u64,
    len: AtomicU64,
    /// Where the last region ends.
    reserved: AtomicU64,
    unused: mpsc::Sender<Unused>,
}

/// A file's number and length.
type Unused = (u64, u64);

impl Drop for Segment {
    fn drop(&mut self) {
        _ = self.unused.send((self.file, *self.len.get_mut()));
    }
}

/// Where a queue's next block goes, if it fits.
#[derive(Clone, Debug, Default)]
pub struct Region {
    segment: Weak<Segment>,
    next: u64,
    end: u64,
}

#[derive(Clone, Debug)]
pub struct Block {
    segment: Arc<Segment>,
    offset: u64,
    len: usize,
    checksum: u32,
}

impl Block {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Grows over `next`, if that follows it directly in the same file.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let adjacent = Arc::ptr_eq(&self.segment, &next.segment)
            && self.offset + self.len as u64 == next.offset;
        if adjacent {
            let sum = |block: &Self| {
                crc32fast::Hasher::new_with_initial_len(block.checksum, block.len as u64)
            };
            let mut both = sum(self);
            both.combine(&sum(next));
            (self.len, self.checksum) = (self.len + next.len, both.finalize());
        }
        adjacent
    }
}

/// Does the disk work of all queues, on one thread.
pub struct SpillStore {
    files: Box<dyn Files>,
    budget: Arc<DiskBudget>,
    next_file: u64,
    /// The segment from which short queues get their regions.
    shared: Weak<Segment>,
    unused: (mpsc::Sender<Unused>, mpsc::Receiver<Unused>),
}

impl SpillStore {
    pub fn new(files: Box<dyn Files>, budget: Arc<DiskBudget>) -> Self {
        Self { files, budget, next_file: 0, shared: Weak::new(), unused: mpsc::channel() }
    }

    /// Writes `bytes` as one block of a queue that has `on_disk` bytes written already.
    pub fn write(
        &mut self,
        region: &mut Region,
        on_disk: u64,
        segment_size: u64,
        bytes: &[u8],
    ) -> io::Result<Block> {
        let len = bytes.len() as u64;
        self.delete_unused();
        if !self.budget.has_room(Use::Spill, HEADER.len() as u64 + len) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        // After a failure the region's content is unknown, so the next block starts another.
        let last = std::mem::take(region);
        let (segment, place) = match last.segment.upgrade() {
            Some(segment) if last.next + len <= last.end => (segment, last),
            ended => {
                if let Some(segment) = ended {
                    _ = segment.reserved.compare_exchange(last.end, last.next, Relaxed, Relaxed);
                }
                let wanted = (on_disk + len).max(SMALLEST_REGION);
                self.reserve(wanted, len, segment_size)?
            }
        };
        self.write_at(&segment, place.next, bytes)?;
        *region = Region { next: place.next + len, ..place };
        Ok(Block {
            segment,
            offset: place.next,
            len: bytes.len(),
            checksum: crc32fast::hash(bytes),
        })
    }

    /// A region of about `wanted` bytes, and at least `needed`.
    fn reserve(
        &mut self,
        wanted: u64,
        needed: u64,
        segment_size: u64,
    ) -> io::Result<(Arc<Segment>, Region)> {
        let is_short = wanted < segment_size / 4;
        let has_room = |segment: &Arc<Segment>| segment.reserved.load(Relaxed) < segment_size;
        let segment = match self.shared.upgrade().filter(|shared| is_short && has_room(shared)) {
            Some(shared) => shared,
            None => self.new_segment()?,
        };
        if is_short {
            self.shared = Arc::downgrade(&segment);
        }
        let size = if is_short { wanted } else { segment_size.max(needed) };
        let next = segment.reserved.fetch_add(size, Relaxed);
        let region = Region { segment: Arc::downgrade(&segment), next, end: next + size };
        Ok((segment, region))
    }

    fn new_segment(&mut self) -> io::Result<Arc<Segment>> {
        self.next_file += 1;
        let segment = Arc::new(Segment {
            file: self.next_file,
            len: AtomicU64::new(0),
            reserved: AtomicU64::new(HEADER.len() as u64),
            unused: self.unused.0.clone(),
        });
        self.write_at(&segment, 0, HEADER)?;
        Ok(segment)
    }

    /// The budget is charged for a file's length, the unwritten ends of its regions included.
    fn write_at(&mut self, segment: &Segment, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        self.budget.add(Use::Spill, end.saturating_sub(segment.len.fetch_max(end, Relaxed)));
        self.files.write_at(segment.file, offset, bytes)
    }

    pub fn read(&mut self, block: &Block) -> io::Result<Bytes> {
        let mut bytes = vec![0; block.len];
        self.files.read_at(block.segment.file, block.offset, &mut bytes)?;
        if crc32fast::hash(&bytes) != block.checksum {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a block fails its checksum"));
        }
        Ok(bytes.into())
    }

    pub fn delete_unused(&mut self) {
        for (file, len) in self.unused.1.try_iter() {
            self.files.remove(file);
            self.budget.release(Use::Spill, len);
        }
    }

    pub fn budget(&self) -> &DiskBudget {
        &self.budget
    }
}
