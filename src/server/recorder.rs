//! The thread that writes one cache's history.

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Context;
use parking_lot::Mutex;
use serde_json::json;

use crate::broker::{Counter, Vpn};
use crate::clock;
use crate::settings::MIB;
use crate::store::history::{Fault, Rules, Settings, Stopper, Writer, note_unrecorded_run};
use crate::vitals::Vitals;

/// Bytes of changes that may wait for the disk, unless `max_buffer_memory` is small.
const MAX_WAITING: u64 = 128 * MIB;

/// Dropping it ends the thread, and leaves what a crash would: a hole until the next start.
pub struct Recorder {
    stopper: Arc<Stopper>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Recorder {
    /// One for each cache of `vpn` that keeps history. Its saved images must have been loaded.
    pub fn start_all(vpn: &Arc<Vpn>, folder: &Path, vitals: &Vitals) -> anyhow::Result<Vec<Self>> {
        let mut recorders = Vec::new();
        for (number, cache) in vpn.caches().all.iter().enumerate() {
            let folder = folder.join(&cache.name);
            if cache.settings.history.is_zero() {
                note_unrecorded_run(&folder)
                    .with_context(|| format!("cannot write in {folder:?}"))?;
            } else {
                recorders.push(Self::start(vpn, number, &folder, vitals)?);
            }
        }
        Ok(recorders)
    }

    fn start(
        vpn: &Arc<Vpn>,
        number: usize,
        folder: &Path,
        vitals: &Vitals,
    ) -> anyhow::Result<Self> {
        let cache = &vpn.caches().all[number];
        let settings = Settings {
            keep: cache.settings.history.as_micros() as u64,
            max_disk: cache.settings.history_max_disk,
            max_waiting: MAX_WAITING.min(vpn.resources.memory.limit / 4) as usize,
            rules: Rules {
                reads_fields: cache.reads_fields(),
                merge_submessages: cache.settings.merge_submessages,
                price_decimals: cache.settings.price_decimals,
            },
        };
        let mut writer = Writer::open(folder, settings, vpn.resources.disk.clone())?;
        let images = vpn.keep_history(number, writer.history.clone());
        let (vpn, name) = (vpn.clone(), cache.name.clone());
        let report = move |fault: &Fault| {
            vpn.monitor().add(Counter::HistoryHoles, 1);
            vpn.monitor().raise("history", || json!({"cache": name, "error": fault.to_string()}));
        };
        if let Err(fault) = writer.start(&images, clock::micros()) {
            report(&fault);
        }
        let stopper = Arc::new(Stopper::new(writer.history.clone()));
        let for_thread = stopper.clone();
        let thread =
            vitals.spawn_thread("history", move || writer.run(&images, &for_thread, report))?;
        Ok(Self { stopper, thread: Mutex::new(Some(thread)) })
    }

    /// Records the rest. With `is_clean`, the images have been saved for the last time.
    pub fn stop(&self, is_clean: bool) {
        self.stopper.stop(is_clean);
        // A panic there has been reported as the server's failure.
        _ = self.thread.lock().take().map(JoinHandle::join);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.stop(false);
    }
}
