//! `max_disk`: the space that spill queues and journals share.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::settings::{GIB, MIB};

/// Who wants space. Spill is refused first, so that durable data finds room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Spill,
    Durable,
}

#[derive(Debug)]
pub struct DiskBudget {
    dir: PathBuf,
    limit: Option<u64>,
    used: [AtomicU64; 2],
}

impl DiskBudget {
    pub fn new(dir: PathBuf, limit: Option<u64>) -> Self {
        Self { dir, limit, used: Default::default() }
    }

    /// Whether `bytes` more may be written. This asks the file system, so it is for disk threads.
    pub fn has_room(&self, user: Use, bytes: u64) -> bool {
        let durable = self.used(Use::Durable) + bytes;
        let within_limit = self.limit.is_none_or(|limit| match user {
            Use::Spill => durable + self.used(Use::Spill) <= limit - limit / 10,
            Use::Durable => durable <= limit,
        });
        within_limit && !self.nearly_full(user, bytes)
    }

    fn nearly_full(&self, user: Use, bytes: u64) -> bool {
        rustix::fs::statvfs(&self.dir).is_ok_and(|disk| {
            let size = disk.f_blocks.saturating_mul(disk.f_frsize);
            let spare = match user {
                Use::Spill => (size / 10).min(GIB),
                Use::Durable => (size / 20).min(128 * MIB),
            };
            disk.f_bavail.saturating_mul(disk.f_frsize) < spare + bytes
        })
    }

    /// Bytes that spill must give up because durable data has grown into its space.
    pub fn spill_excess(&self) -> u64 {
        let total = self.used(Use::Spill) + self.used(Use::Durable);
        self.limit.map_or(0, |limit| total.saturating_sub(limit).min(self.used(Use::Spill)))
    }

    /// The largest spill file that still lets space come back in useful steps.
    pub fn segment_limit(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| limit / 32)
    }

    pub fn used(&self, user: Use) -> u64 {
        self.used[user as usize].load(Relaxed)
    }

    pub fn add(&self, user: Use, bytes: u64) {
        self.used[user as usize].fetch_add(bytes, Relaxed);
    }

    pub fn release(&self, user: Use, bytes: u64) {
        self.used[user as usize].fetch_sub(bytes, Relaxed);
    }
}
