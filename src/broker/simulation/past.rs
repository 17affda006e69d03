//! A node's history in real files, its writer, and the subscriptions that are still reading it.

use std::sync::Arc;

use fastrand::Rng;
use tempfile::TempDir;

use crate::broker::Vpn;
use crate::broker::history::{Checkpoints, Progress, Replay};
use crate::clock::{self, Millis};
use crate::store::disk::DiskBudget;
use crate::store::history::{Rules, Settings, Writer};

pub struct Past {
    writer: Writer,
    images: Checkpoints,
    replays: Vec<Replay>,
    began: Millis,
    _folder: TempDir,
}

impl Past {
    pub fn start(vpn: &Vpn) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let rules = Rules { reads_fields: true, merge_submessages: false, price_decimals: 8 };
        // A segment lasts an eighth of `keep`, so a run has several.
        let settings =
            Settings { keep: 8_000_000, max_disk: u64::MAX, max_waiting: 128 << 20, rules };
        let disk = Arc::new(DiskBudget::new(folder.path().into(), Some(100 << 20)));
        let mut writer = Writer::open(folder.path(), settings, disk).unwrap();
        let images = vpn.keep_history(0, writer.history.clone());
        writer.start(&images, clock::micros()).unwrap();
        Self { writer, images, replays: Vec::new(), began: clock::now(), _folder: folder }
    }

    /// The options `kind`, mostly with a random time to begin from if they take images.
    pub fn vary(past: Option<&Self>, kind: &str, random: &mut Rng) -> String {
        match past.filter(|_| !kind.starts_with("live") && random.u8(..4) > 0) {
            Some(past) => format!("{kind},from={}", random.u64(past.began..=clock::now())),
            None => kind.into(),
        }
    }

    /// Lets the writer or a reader take a step, perhaps. Returns how many have gone live.
    pub fn step(&mut self, vpn: &Vpn, random: &mut Rng) -> u64 {
        self.replays.append(&mut vpn.new_replays.lock());
        if random.u8(..8) == 0 {
            self.writer.step(&self.images, clock::micros()).unwrap();
        }
        let Some(index) = random.choice(0..self.replays.len()) else { return 0 };
        let is_done = self.replays[index].step(&vpn.routing) == Progress::Done;
        if is_done {
            self.replays.swap_remove(index);
        }
        is_done.into()
    }

    /// Lets each reader take a step. Returns whether any could.
    pub fn step_all(&mut self, vpn: &Vpn, caught_up: &mut u64) -> bool {
        self.replays.append(&mut vpn.new_replays.lock());
        let mut is_busy = false;
        self.replays.retain_mut(|replay| {
            let progress = replay.step(&vpn.routing);
            is_busy |= progress != Progress::WaitsForRoom;
            *caught_up += u64::from(progress == Progress::Done);
            progress != Progress::Done
        });
        is_busy
    }
}
