//! `max_disk`: the space that spill queues, journals and history share.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::settings::{GIB, MIB};

/// Who wants space. Spill and history give way, so that durable data finds room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Spill,
    Durable,
    History,
}

#[derive(Debug)]
pub struct DiskBudget {
    dir: PathBuf,
    limit: Option<u64>,
    used: [AtomicU64; 3],
    /// Free space that durable data lately found wanting, for spill to give up and for history.
    shortfall: AtomicU64,
    history_shortfall: AtomicU64,
}

/// A file system's bytes.
#[derive(Clone, Copy)]
struct Space {
    size: u64,
    free: u64,
}

impl DiskBudget {
    pub fn new(dir: PathBuf, limit: Option<u64>) -> Self {
        let (used, shortfall, history_shortfall) = Default::default();
        Self { dir, limit, used, shortfall, history_shortfall }
    }

    /// Whether `bytes` more may be written. This asks the file system, so it is for disk threads.
    pub fn has_room(&self, user: Use, bytes: u64) -> bool {
        let durable = self.used(Use::Durable) + bytes;
        let within_limit = self.limit.is_none_or(|limit| match user {
            Use::Spill => self.total() + bytes <= limit - limit / 10,
            Use::Durable => durable <= limit,
            Use::History => self.history_past_limit(bytes) == 0,
        });
        within_limit && self.space().is_none_or(|space| self.fits(space, user, bytes))
    }

    /// Counts `bytes` of durable data as used, unless that would pass the limit.
    pub fn reserve(&self, bytes: u64) -> bool {
        let limit = self.limit.unwrap_or(u64::MAX);
        let within_limit = |used: u64| Some(used + bytes).filter(|&total| total <= limit);
        self.used[Use::Durable as usize].fetch_update(Relaxed, Relaxed, within_limit).is_ok()
    }

    /// What durable data may still take of the file system, when it is about to take `wanted`.
    pub fn free_for_durables(&self, wanted: u64) -> u64 {
        self.space().map_or(u64::MAX, |space| self.durable_room(space, wanted))
    }

    fn space(&self) -> Option<Space> {
        let disk = rustix::fs::statvfs(&self.dir).ok()?;
        let [size, free] = [disk.f_blocks, disk.f_bavail].map(|n| n.saturating_mul(disk.f_frsize));
        Some(Space { size, free })
    }

    fn fits(&self, space: Space, user: Use, bytes: u64) -> bool {
        match user {
            Use::Spill => space.free >= (space.size / 10).min(GIB) + bytes,
            Use::Durable => self.durable_room(space, bytes) >= bytes,
            Use::History => space.free >= (space.size / 5).min(2 * GIB) + bytes,
        }
    }

    fn durable_room(&self, Space { size, free }: Space, wanted: u64) -> u64 {
        // Spill starts to give way before durable data has to be refused.
        let spare = (size / 20).min(128 * MIB);
        let shortfall = (spare + spare / 2 + wanted).saturating_sub(free);
        self.shortfall.fetch_max(shortfall, Relaxed);
        self.history_shortfall.fetch_max(shortfall, Relaxed);
        free.saturating_sub(spare)
    }

    /// Bytes that spill must give up because durable data has grown into its space.
    pub fn take_spill_excess(&self) -> u64 {
        let past_limit = self.limit.map_or(0, |limit| self.total().saturating_sub(limit));
        past_limit.max(self.shortfall.swap(0, Relaxed)).min(self.used(Use::Spill))
    }

    /// Bytes that history must give up before it takes `wanted` more.
    pub fn take_history_excess(&self, wanted: u64) -> u64 {
        self.history_past_limit(wanted).max(self.history_shortfall.swap(0, Relaxed))
    }

    /// History and durable data leave a quarter of the limit to spill, which never displaces history.
    fn history_past_limit(&self, wanted: u64) -> u64 {
        let both = self.used(Use::History) + self.used(Use::Durable) + wanted;
        self.limit.map_or(0, |limit| both.saturating_sub(limit - limit / 4))
    }

    fn total(&self) -> u64 {
        self.used.iter().map(|used| used.load(Relaxed)).sum()
    }

    /// The largest file that still lets space come back in useful steps.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_limit_spill_gives_way_before_durable_data_is_refused() {
        let budget = DiskBudget::new(PathBuf::new(), None);
        budget.add(Use::Spill, 500);
        let ask = |user, free| {
            (budget.fits(Space { size: 2000, free }, user, 10), budget.take_spill_excess())
        };
        assert_eq!([210, 209].map(|free| ask(Use::Spill, free)), [(true, 0), (false, 0)]);
        let answers = [160, 150, 109].map(|free| ask(Use::Durable, free));
        assert_eq!(answers, [(true, 0), (true, 10), (false, 51)]);
        assert_eq!(budget.take_spill_excess(), 0);
    }
}
