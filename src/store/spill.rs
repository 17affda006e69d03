//! The files behind sessions' disk queues.
//!
//! ```text
//! segment   "TWSPILL" | format version: u8 | block...
//! ```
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
    unused: mpsc::Sender<Unused>,
}

/// A file's number and length.
type Unused = (u64, u64);

impl Drop for Segment {
    fn drop(&mut self) {
        _ = self.unused.send((self.file, *self.len.get_mut()));
    }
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
    unused: (mpsc::Sender<Unused>, mpsc::Receiver<Unused>),
}

impl SpillStore {
    pub fn new(files: Box<dyn Files>, budget: Arc<DiskBudget>) -> Self {
        Self { files, budget, next_file: 0, unused: mpsc::channel() }
    }

    /// Appends `parts` as one block to a queue's `current` segment, or to a new one if that has
    /// reached `segment_size`.
    pub fn write(
        &mut self,
        current: &mut Weak<Segment>,
        segment_size: u64,
        parts: [&[u8]; 2],
    ) -> io::Result<Block> {
        let len = parts[0].len() + parts[1].len();
        self.delete_unused();
        if !self.budget.has_room(Use::Spill, (HEADER.len() + len) as u64) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        // After a failure the file's end is unknown, so the next block starts another.
        let open = std::mem::take(current).upgrade();
        let segment = match open.filter(|segment| segment.len.load(Relaxed) < segment_size) {
            Some(segment) => segment,
            None => self.new_segment()?,
        };
        let (offset, mut checksum) = (segment.len.load(Relaxed), crc32fast::Hasher::new());
        for part in parts {
            self.append(&segment, part)?;
            checksum.update(part);
        }
        *current = Arc::downgrade(&segment);
        Ok(Block { segment, offset, len, checksum: checksum.finalize() })
    }

    fn new_segment(&mut self) -> io::Result<Arc<Segment>> {
        self.next_file += 1;
        let unused = self.unused.0.clone();
        let segment = Arc::new(Segment { file: self.next_file, len: AtomicU64::new(0), unused });
        self.append(&segment, HEADER)?;
        Ok(segment)
    }

    fn append(&mut self, segment: &Segment, bytes: &[u8]) -> io::Result<()> {
        self.budget.add(Use::Spill, bytes.len() as u64);
        let offset = segment.len.fetch_add(bytes.len() as u64, Relaxed);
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
