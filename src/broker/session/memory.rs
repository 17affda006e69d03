//! `max_buffer_memory`: what all sessions hold in memory together.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::settings::MIB;

/// Sessions are charged in units, so that most messages touch no shared counter.
const UNIT: u64 = 4096;
/// Bytes that may wait for the spill thread, over all sessions, before publishers wait for it too.
const MAX_UNWRITTEN: u64 = 24 * MIB;

#[derive(Debug, Default)]
pub struct Memory {
    pub limit: u64,
    used: AtomicU64,
    unwritten: AtomicU64,
    holders: AtomicU64,
}

/// One session's part of the totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    used: u64,
    unwritten: u64,
}

impl Charge {
    pub fn has_unwritten(&self) -> bool {
        self.unwritten > 0
    }
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Sessions spill early from here on, which leaves room for what waits to be written.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.used() > self.limit / 2
    }

    /// What a session with this buffer size may keep just now.
    #[inline]
    pub fn allowance(&self, buffer: u64) -> u64 {
        if !self.is_short() {
            return buffer;
        }
        buffer.min(self.limit / 2 / self.holders.load(Relaxed).max(1))
    }

    /// Whether writing can no longer be put off in the hope that readers catch up.
    pub fn must_write(&self) -> bool {
        self.unwritten.load(Relaxed) > self.max_unwritten() * 3 / 4
    }

    /// Whether publishers must wait for the spill thread.
    pub fn is_exhausted(&self) -> bool {
        self.unwritten.load(Relaxed) > self.max_unwritten()
    }

    fn max_unwritten(&self) -> u64 {
        MAX_UNWRITTEN.min(self.limit / 4)
    }

    #[inline]
    pub fn settle(&self, charge: &mut Charge, used: u64, unwritten: u64) {
        let new = Charge { used: used / UNIT * UNIT, unwritten: unwritten.next_multiple_of(UNIT) };
        let old = std::mem::replace(charge, new);
        if old != new {
            self.used.fetch_add(new.used.wrapping_sub(old.used), Relaxed);
            self.unwritten.fetch_add(new.unwritten.wrapping_sub(old.unwritten), Relaxed);
            let holders = u64::from(new.used > 0).wrapping_sub(u64::from(old.used > 0));
            self.holders.fetch_add(holders, Relaxed);
        }
    }
}
