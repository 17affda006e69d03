//! Moving entries from the queue into segments, and beginning again after a hole.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::entry::Entries;
use super::missed::Missed;
use super::open_segment::OpenSegment;
use super::progress::{Progress, note_unrecorded_run};
use super::queue::Queue;
use super::segment::{End, Head, Rules, Segment};
use super::shared::History;
use super::shelf::{Fault, OpenError, Shelf};
use crate::clock::Micros;
use crate::store::data_dir::create_private_dir;
use crate::store::disk::DiskBudget;

const SECOND: Micros = 1_000_000;
/// How long an entry may wait for its block to fill.
pub const FLUSH_EVERY: Micros = SECOND * 2 / 5;
/// The longest wait before another try, while there is a hole.
const MAX_RETRY_WAIT: Micros = 8 * SECOND;
/// After a crash or damage, numbers go on this much later, beyond any that a lost block had.
const NUMBERS_PAST_A_LOSS: u64 = 1 << 40;
/// A segment that has had changes is finished after this part of the time for which history is kept.
const SEGMENTS_PER_KEEP: Micros = 8;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub keep: Micros,
    pub max_disk: u64,
    /// Bytes that may wait for the writer. Past that there is a hole.
    pub max_waiting: usize,
    pub rules: Rules,
}

/// The cache whose history it is. It adds each checkpoint to the queue under its image's lock.
pub trait Images {
    /// Adds the checkpoints of a few images from the place `from` on, which at first is 0. Returns
    /// where to go on. With `tells_marks`, each suspect one also has its mark told.
    fn add_checkpoints(&self, from: u64, tells_marks: bool, queue: &Queue) -> Option<u64>;

    fn add_checkpoint(&self, subject: &[u8], queue: &Queue);

    /// The same number before a clean shutdown and after it, if the images came back.
    fn digest(&self) -> u64;
}

/// What has been written, and is yet to be synced.
pub struct Written {
    pub files: Vec<Arc<File>>,
    /// A file was made since the last time.
    pub is_folder_changed: bool,
    pub end: End,
}

pub struct Writer {
    pub history: Arc<History>,
    pub(super) folder: PathBuf,
    settings: Settings,
    shelf: Shelf,
    /// `None` while there is a hole.
    open: Option<OpenSegment>,
    opened_at: Micros,
    /// Where the checkpoints with which the open segment begins go on.
    walk: Option<u64>,
    flushed_at: Micros,
    retry_at: Micros,
    retry_wait: Micros,
    /// The digest of the images with which the last run ended cleanly.
    last_images: Option<u64>,
    unsynced: Vec<Arc<File>>,
    is_folder_changed: bool,
}

impl Writer {
    /// Reads what is in `folder`. Nothing is recorded until [`Self::start`].
    pub fn open(
        folder: &Path,
        settings: Settings,
        disk: Arc<DiskBudget>,
    ) -> Result<Self, OpenError> {
        let failed = |cause: io::Error| OpenError { path: folder.to_owned(), cause: cause.into() };
        create_private_dir(folder).map_err(failed)?;
        let progress = Progress::read(folder).unwrap_or_default();
        let shelf = Shelf::open(folder, progress.end, settings.max_disk, disk)?;
        note_unrecorded_run(folder).map_err(failed)?;
        let last = shelf.segments.back();
        let goes_on =
            last.is_some_and(|last| last.end == progress.end && last.head.rules == settings.rules);
        let last_images = progress.images.filter(|_| goes_on);
        let ends = || shelf.segments.iter().map(|segment| segment.end).chain([progress.end]);
        let number = ends().map(|end| end.number).max().unwrap_or(0);
        let time = ends().map(|end| end.time).max().unwrap_or(0);
        let next = number + if last_images.is_some() { 0 } else { NUMBERS_PAST_A_LOSS };
        let history = History {
            queue: Queue::new(settings.max_waiting, next, time),
            missed: Missed::read(folder, time),
            last_run_end: last.map(|_| time),
            segments: ArcSwap::from_pointee(shelf.segments.iter().cloned().collect()),
            keep: settings.keep,
        };
        Ok(Self {
            history: Arc::new(history),
            folder: folder.to_owned(),
            settings,
            shelf,
            open: None,
            opened_at: 0,
            walk: None,
            flushed_at: 0,
            retry_at: 0,
            retry_wait: 0,
            last_images,
            unsynced: Vec::new(),
            is_folder_changed: false,
        })
    }

    /// Records the images that the broker starts with. Nobody may publish meanwhile.
    pub fn start(&mut self, images: &dyn Images, now: Micros) -> Result<(), Fault> {
        let goes_on = self.last_images.is_some_and(|digest| digest == images.digest());
        self.history.missed.end(now);
        if !goes_on {
            self.history.queue.abandon();
        }
        // The images were not kept up while the broker was down, so their marks date from its stop.
        let time = if goes_on { 0 } else { now };
        self.guarded(now, |writer| {
            let (first, start) = writer.history.queue.resume(time);
            writer.begin(first, start, now)?;
            while writer.walk.is_some() {
                writer.add_checkpoints(images, goes_on, time);
                writer.drain(time, false)?;
            }
            writer.drain(now, true)
        })
    }

    /// Whether [`Self::step`] has more to do at once.
    pub fn is_busy(&self) -> bool {
        self.walk.is_some()
    }

    /// Does what is due. An error is the start of a hole, or a failure to end it.
    pub fn step(&mut self, images: &dyn Images, now: Micros) -> Result<(), Fault> {
        self.guarded(now, |writer| {
            let whole = writer.open.as_ref().and_then(|open| open.segment.whole);
            writer.shelf.remove_before(now.saturating_sub(writer.settings.keep), whole)?;
            writer.shelf.take_room(0)?;
            if writer.open.is_none() && now >= writer.retry_at {
                let (first, start) = writer.history.queue.resume(now);
                writer.begin(first, start, now)?;
            }
            writer.add_checkpoints(images, false, now);
            writer.drain(now, now >= writer.flushed_at + FLUSH_EVERY)?;
            for subject in writer.open.as_mut().map(OpenSegment::take_due).unwrap_or_default() {
                images.add_checkpoint(&subject, &writer.history.queue);
            }
            Ok(())
        })
    }

    /// Runs `work`, begins a hole if that fails, and shows readers the result.
    fn guarded(
        &mut self,
        now: Micros,
        work: impl FnOnce(&mut Self) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let result = work(self);
        if result.is_err() {
            self.stop(now);
        }
        self.publish();
        result
    }

    /// Begins a hole.
    pub fn stop(&mut self, now: Micros) {
        let was_whole = self.open.as_ref().is_some_and(|open| open.segment.whole.is_some());
        let is_first_fault = was_whole && now >= self.retry_at + MAX_RETRY_WAIT;
        let longer = (2 * self.retry_wait).clamp(SECOND / 8, MAX_RETRY_WAIT);
        self.retry_wait = if is_first_fault { 0 } else { longer };
        self.retry_at = now + self.retry_wait;
        self.walk = None;
        if let Some(open) = self.open.take() {
            let follows_on = self
                .shelf
                .segments
                .back()
                .is_some_and(|last| last.end.number == open.segment.first);
            let is_of_use =
                was_whole || (follows_on && open.segment.end.number > open.segment.first);
            if is_of_use || self.shelf.remove(&open.segment).is_err() {
                self.shelve(open);
            }
        }
        self.publish();
        self.history.queue.abandon();
    }

    fn shelve(&mut self, open: OpenSegment) {
        self.shelf.segments.push_back(Arc::new(open.segment));
        self.unsynced.push(open.file);
    }

    fn publish(&self) {
        let open = self.open.as_ref().map(|open| Arc::new(open.segment.clone()));
        self.history
            .segments
            .store(Arc::new(self.shelf.segments.iter().cloned().chain(open).collect()));
        if let Some(open) = &self.open {
            self.history.queue.release(open.segment.end.number);
        }
    }

    fn begin(&mut self, first: u64, start: Micros, now: Micros) -> Result<(), Fault> {
        let previous = self.shelf.segments.back().map(|segment| segment.end).unwrap_or_default();
        let head = Head { rules: self.settings.rules, previous };
        self.open = Some(OpenSegment::create(Segment::empty(&self.folder, first, start, head))?);
        self.opened_at = now;
        self.is_folder_changed = true;
        self.walk = Some(0);
        Ok(())
    }

    fn add_checkpoints(&mut self, images: &dyn Images, tells_marks: bool, now: Micros) {
        let Some(from) = self.walk else { return };
        self.walk = images.add_checkpoints(from, tells_marks, &self.history.queue);
        if self.walk.is_none() {
            self.history.queue.push_whole(now);
        }
    }

    /// Takes all that the queue has. With `flushes`, also a block that is not full is written.
    fn drain(&mut self, now: Micros, flushes: bool) -> Result<(), Fault> {
        let tail = self.history.queue.tail(now);
        for chunk in tail.chunks {
            let Some(open) = self.open.as_mut().filter(|open| chunk.end > open.next) else {
                continue;
            };
            open.add(Entries(&chunk.bytes), &mut self.shelf)?;
            if open.is_full(self.shelf.segment_limit()) {
                self.roll(now)?;
            }
        }
        let Some(open) = &mut self.open else { return Ok(()) };
        if let Some(stopped_at) = tail.stopped_at {
            open.flush(stopped_at, &mut self.shelf)?;
            open.finish(&mut self.shelf)?;
            return Err(Fault::TooSlow);
        }
        if flushes {
            open.flush(tail.now, &mut self.shelf)?;
            self.flushed_at = now;
            let lifetime = (self.settings.keep / SEGMENTS_PER_KEEP).max(SECOND);
            if open.has_changes() && now >= self.opened_at + lifetime {
                self.roll(now)?;
            }
        }
        Ok(())
    }

    /// Finishes the open segment, and begins the next.
    fn roll(&mut self, now: Micros) -> Result<(), Fault> {
        let Some(end) = self.finish_segment()? else { return Ok(()) };
        self.begin(end.number, end.time, now)
    }

    fn finish_segment(&mut self) -> Result<Option<End>, Fault> {
        let Some(open) = &mut self.open else { return Ok(None) };
        open.finish(&mut self.shelf)?;
        let end = open.segment.end;
        if let Some(open) = self.open.take() {
            self.shelve(open);
        }
        Ok(Some(end))
    }

    /// Records the rest. Returns whether the history is complete. Nobody may publish any more.
    pub fn close(&mut self, images: &dyn Images, now: Micros) -> Result<bool, Fault> {
        let mut is_complete = false;
        self.guarded(now, |writer| {
            loop {
                writer.drain(now, true)?;
                if writer.walk.is_none() {
                    break;
                }
                writer.add_checkpoints(images, false, now);
            }
            is_complete = writer.finish_segment()?.is_some();
            Ok(())
        })?;
        Ok(is_complete)
    }

    pub fn take_written(&mut self) -> Written {
        let mut files = std::mem::take(&mut self.unsynced);
        files.extend(self.open.as_ref().map(|open| open.file.clone()));
        let last = self.open.as_ref().map(|open| &open.segment).or(self
            .shelf
            .segments
            .back()
            .map(|last| &**last));
        let end = last.map(|segment| segment.end).unwrap_or_default();
        Written { files, is_folder_changed: std::mem::take(&mut self.is_folder_changed), end }
    }

    /// Undoes [`Self::take_written`].
    pub(super) fn put_back(&mut self, mut written: Written) {
        if self.open.is_some() {
            written.files.pop();
        }
        self.unsynced = written.files;
        self.is_folder_changed = written.is_folder_changed;
    }

    /// Whether it is recording, and has every image.
    pub fn is_whole(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.segment.whole.is_some())
    }
}
