//! The segment that is being written.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use parking_lot::RwLock;

use super::block::Encoder;
use super::entry::{Entries, Kind};
use super::frame::{self, Frames};
use super::index::{Index, Name, Place};
use super::segment::{End, Indexed, Segment};
use super::shelf::{Fault, Shelf};
use crate::clock::Micros;

/// Bytes of entries at which a segment is finished. Starting a replay reads one segment at most.
const FULL_ENTRY_BYTES: u64 = 512 << 20;
/// Subjects beyond those that it began with at which it is finished, since its index is in memory.
const MAX_NEW_SUBJECTS: usize = 250_000;

pub struct OpenSegment {
    /// As far as it is written.
    pub segment: Segment,
    pub file: Arc<File>,
    /// The number of the entry that it takes next.
    pub next: u64,
    index: Arc<RwLock<Index>>,
    encoder: Encoder,
    frames: Frames,
    size: Size,
    /// Its size once it was whole.
    size_when_whole: Option<Size>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    entry_bytes: u64,
    file_bytes: u64,
    subjects: usize,
}

impl OpenSegment {
    pub fn create(mut segment: Segment) -> Result<Self, Fault> {
        let index = Arc::<RwLock<Index>>::default();
        segment.index = Indexed::InMemory(index.clone());
        let encoder = Encoder::new()?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(&segment.path)?;
        let mut frames = Frames::new(segment.first);
        frames.add_json(frame::Kind::Head, &segment.head);
        Ok(Self {
            next: segment.first,
            segment,
            file: Arc::new(file),
            index,
            encoder,
            frames,
            size: Size::default(),
            size_when_whole: None,
        })
    }

    /// Takes those of `entries` that it has not had, and writes each block that they fill.
    pub fn add(&mut self, mut entries: Entries<'_>, shelf: &mut Shelf) -> Result<(), Fault> {
        while !entries.0.is_empty() {
            let mut whole = None;
            let mut index = self.index.write();
            while !self.encoder.is_full() && whole.is_none() {
                let Some(entry) = entries.next() else { break };
                if entry.number == self.next {
                    let (id, is_new) = index.note(&entry);
                    self.encoder.add(&entry, id, is_new);
                    self.next += 1;
                    self.size.entry_bytes += entry.len() as u64;
                    whole = (entry.kind == Kind::Whole).then_some(entry.time);
                }
            }
            self.size.subjects = index.subject_count();
            drop(index);
            if self.encoder.is_full() || whole.is_some() {
                self.write_block(shelf)?;
            }
            if let Some(time) = whole {
                self.segment.whole = whole;
                self.segment.end.time = time + 1;
                self.size_when_whole = Some(self.size);
            }
        }
        Ok(())
    }

    /// Writes the entries so far, which are all the changes before `time`.
    pub fn flush(&mut self, time: Micros, shelf: &mut Shelf) -> Result<(), Fault> {
        self.write_block(shelf)?;
        self.segment.end.time = self.segment.end.time.max(time);
        Ok(())
    }

    fn write_block(&mut self, shelf: &mut Shelf) -> Result<(), Fault> {
        if self.encoder.is_empty() {
            return Ok(());
        }
        let mut finished = Ok(Default::default());
        let offset = self.frames.add(frame::Kind::Block, |out| finished = self.encoder.finish(out));
        let extent = finished?;
        self.write_frames(shelf)?;
        self.index.write().table.push(Place { offset, extent });
        let time = extent.last_time.max(self.segment.end.time);
        self.segment.end = End { number: extent.end, time };
        Ok(())
    }

    fn write_frames(&mut self, shelf: &mut Shelf) -> Result<(), Fault> {
        let bytes = self.frames.bytes.len() as u64;
        shelf.take_room(bytes)?;
        self.segment.bytes += bytes;
        self.size.file_bytes += bytes;
        Ok(self.frames.write_to(&self.file)?)
    }

    /// Writes the last block and the index.
    pub fn finish(&mut self, shelf: &mut Shelf) -> Result<(), Fault> {
        self.write_block(shelf)?;
        let in_file = self.segment.put_ending(&self.index.read(), &mut self.frames);
        self.write_frames(shelf)?;
        self.segment.index = in_file;
        Ok(())
    }

    /// The subjects that have become due a checkpoint.
    pub fn take_due(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.index.write().due)
    }

    /// Whether anything has changed since it became whole.
    pub fn has_changes(&self) -> bool {
        self.size_when_whole.is_some_and(|then| self.size.entry_bytes > then.entry_bytes)
    }

    /// Whether it is large enough, and has had enough to be worth another's first checkpoints.
    pub fn is_full(&self, file_limit: u64) -> bool {
        let Size { entry_bytes, file_bytes, subjects } = self.size;
        self.size_when_whole.is_some_and(|then| {
            entry_bytes >= FULL_ENTRY_BYTES.max(8 * then.entry_bytes)
                || file_bytes >= file_limit.max(2 * then.file_bytes)
                || subjects >= 2 * then.subjects + MAX_NEW_SUBJECTS
        })
    }
}
