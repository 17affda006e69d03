//! The two loops of a history. One writes, and the other syncs, so that a slow sync makes no hole.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::TrySendError::{Disconnected, Full};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::progress::Progress;
use super::shared::History;
use super::shelf::Fault;
use super::writer::{FLUSH_EVERY, Images, Writer, Written};
use crate::clock::{self, Micros};

/// The longest that the writer sleeps.
const TICK: Duration = Duration::from_millis(100);

/// Ends a [`Writer::run`].
pub struct Stopper {
    history: Arc<History>,
    is_clean: OnceLock<bool>,
}

impl Stopper {
    pub fn new(history: Arc<History>) -> Self {
        Self { history, is_clean: OnceLock::new() }
    }

    /// With `is_clean`, the images have been saved and nobody publishes any more.
    pub fn stop(&self, is_clean: bool) {
        _ = self.is_clean.set(is_clean);
        self.history.queue.wake();
    }
}

impl Writer {
    /// Writes until it is stopped. `report` hears of each hole as it begins.
    pub fn run(mut self, images: &dyn Images, stopper: &Stopper, report: impl Fn(&Fault) + Sync) {
        let folder = self.folder.clone();
        let history = self.history.clone();
        let has_sync_failed = AtomicBool::new(false);
        let (to_sync, written) = sync_channel(0);
        std::thread::scope(|scope| {
            scope.spawn(|| keep_syncing(written, (&history, &folder), &has_sync_failed, &report));
            self.write_until_stopped(images, stopper, to_sync, &has_sync_failed, &report);
        });
        let is_clean = stopper.is_clean.get() == Some(&true);
        if let Err(fault) = self.close_and_sync(images, is_clean, clock::micros()) {
            report(&fault);
        }
    }

    fn write_until_stopped(
        &mut self,
        images: &dyn Images,
        stopper: &Stopper,
        to_sync: SyncSender<Written>,
        has_sync_failed: &AtomicBool,
        report: impl Fn(&Fault),
    ) {
        let mut synced_at = 0;
        let mut is_failing = false;
        while stopper.is_clean.get().is_none() {
            let now = clock::micros();
            if has_sync_failed.swap(false, SeqCst) {
                self.stop(now);
            }
            match self.step(images, now) {
                Err(fault) if !std::mem::replace(&mut is_failing, true) => report(&fault),
                _ => is_failing &= !self.is_whole(),
            }
            if now >= synced_at + FLUSH_EVERY / 2 {
                match to_sync.try_send(self.take_written()) {
                    Ok(()) => synced_at = now,
                    Err(Full(written) | Disconnected(written)) => self.put_back(written),
                }
            }
            if !self.is_busy() {
                self.history.queue.wait(TICK);
            }
        }
    }

    /// Records the rest, and says on disk how far that goes.
    pub fn close_and_sync(
        mut self,
        images: &dyn Images,
        is_clean: bool,
        now: Micros,
    ) -> Result<(), Fault> {
        let is_complete = self.close(images, now)?;
        let written = self.take_written();
        self.history.missed.save(&self.folder)?;
        sync(&written, &self.folder)?;
        let file = Progress::open(&self.folder)?;
        let images = (is_clean && is_complete).then(|| images.digest());
        Progress { end: written.end, images }.write(&file)?;
        Ok(file.sync_data()?)
    }
}

fn keep_syncing(
    written: Receiver<Written>,
    (history, folder): (&History, &Path),
    has_failed: &AtomicBool,
    report: impl Fn(&Fault),
) {
    let mut synced = None;
    for written in written {
        let is_new = synced.replace(written.end.number) != Some(written.end.number);
        let is_new = is_new || written.is_folder_changed;
        let mut result = history.missed.save(folder);
        if is_new {
            result = result.and_then(|()| sync(&written, folder));
        }
        if let Err(error) = result {
            has_failed.store(true, SeqCst);
            report(&error.into());
        } else if let Ok(file) = Progress::open(folder) {
            // Without it, a hole only starts earlier.
            _ = Progress { end: written.end, images: None }.write(&file);
        }
    }
}

fn sync(written: &Written, folder: &Path) -> io::Result<()> {
    written.files.iter().try_for_each(|file| file.sync_data())?;
    if written.is_folder_changed { File::open(folder)?.sync_all() } else { Ok(()) }
}
