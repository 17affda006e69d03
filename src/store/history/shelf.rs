//! The finished segments of a history, and the room that they leave for the next.

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::frame::ReadError;
use super::segment::{End, Segment};
use crate::clock::Micros;
use crate::store::disk::{DiskBudget, Use};

#[derive(Debug, thiserror::Error)]
#[error("cannot open the history in {path:?}: {cause}")]
pub struct OpenError {
    pub(super) path: PathBuf,
    pub(super) cause: ReadError,
}

/// Why a hole began.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the disk is too slow for the feed")]
    TooSlow,
    #[error("there is no room within history_max_disk, max_disk or the file system")]
    NoRoom,
    #[error("the disk failed: {0}")]
    Io(#[from] io::Error),
}

pub struct Shelf {
    /// Oldest first.
    pub segments: VecDeque<Arc<Segment>>,
    /// Of those and of the open segment.
    bytes: u64,
    max_bytes: u64,
    disk: Arc<DiskBudget>,
}

impl Shelf {
    /// `last_end` is how far the last run is known to have come.
    pub fn open(
        folder: &Path,
        last_end: End,
        max_bytes: u64,
        disk: Arc<DiskBudget>,
    ) -> Result<Self, OpenError> {
        let failed = |cause: io::Error| OpenError { path: folder.to_owned(), cause: cause.into() };
        let mut segments = Vec::new();
        for file in std::fs::read_dir(folder).map_err(failed)? {
            let file = file.map_err(failed)?;
            if let Some(segment) = Segment::open(folder, &file.file_name().to_string_lossy()) {
                segments.push(segment.map_err(|cause| OpenError { path: file.path(), cause })?);
            }
        }
        segments.sort_by_key(|segment| segment.first);
        let mut known_end = last_end;
        for segment in segments.iter_mut().rev() {
            if segment.end.number == known_end.number {
                segment.end.time = segment.end.time.max(known_end.time);
            }
            known_end = segment.head.previous;
        }
        let bytes = segments.iter().map(|segment| segment.bytes).sum();
        disk.add(Use::History, bytes);
        Ok(Self { segments: segments.into_iter().map(Arc::new).collect(), bytes, max_bytes, disk })
    }

    /// The size at which a segment is finished, so that space comes back in small steps.
    pub fn segment_limit(&self) -> u64 {
        (self.max_bytes / 8).min(self.disk.segment_limit())
    }

    /// Counts `bytes` more as used, after removing the oldest segments if need be.
    pub fn take_room(&mut self, bytes: u64) -> Result<(), Fault> {
        let excess = self.disk.take_history_excess(bytes);
        let most = self.max_bytes.min((self.bytes + bytes).saturating_sub(excess));
        while self.bytes + bytes > most {
            if self.segments.is_empty() {
                return Err(Fault::NoRoom);
            }
            self.remove_oldest()?;
        }
        // A file system that something else has filled is no reason to destroy what is kept.
        if bytes > 0 && !self.disk.has_room(Use::History, bytes) {
            return Err(Fault::NoRoom);
        }
        self.bytes += bytes;
        self.disk.add(Use::History, bytes);
        Ok(())
    }

    /// Removes the segments that no question about `time` or later needs. The open segment is
    /// whole from `open_whole` on.
    pub fn remove_before(&mut self, time: Micros, open_whole: Option<Micros>) -> io::Result<()> {
        let mut wholes =
            self.segments.iter().map(|segment| segment.whole).chain([open_whole]).enumerate();
        let base =
            wholes.by_ref().filter(|(_, whole)| whole.is_some_and(|whole| whole <= time)).last();
        (0..base.map_or(0, |(index, _)| index)).try_for_each(|_| self.remove_oldest())
    }

    fn remove_oldest(&mut self) -> io::Result<()> {
        if let Some(oldest) = self.segments.front().cloned() {
            self.remove(&oldest)?;
            self.segments.pop_front();
        }
        Ok(())
    }

    pub fn remove(&mut self, segment: &Segment) -> io::Result<()> {
        match std::fs::remove_file(&segment.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        self.bytes -= segment.bytes;
        self.disk.release(Use::History, segment.bytes);
        Ok(())
    }
}
