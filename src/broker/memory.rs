//! `max_buffer_memory`: every byte that the node holds for its clients.
//!
//! | Part of the limit | Holds |
//! |---|---|
//! | A half | Queued messages, and up to a quarter of the limit of bytes that cannot be spilled |
//! | A quarter | Overflow that waits for the spill thread |
//! | The rest | What sockets have not taken yet, and the one message by which a queue may overrun |

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::settings::{KIB, MIB};

/// Holders are charged in whole units, so that most messages touch no shared counter.
const UNIT: u64 = 4 * KIB;
/// Bytes that may wait for the spill thread, over all queues, before publishers wait for it too.
const MAX_UNWRITTEN: u64 = 24 * MIB;
/// What any holder may keep in memory however much the others have taken, unless the limit is tiny.
const ASSURED: u64 = 64 * KIB;

#[derive(Debug, Default)]
pub struct Memory {
    pub limit: u64,
    queued: AtomicU64,
    fixed: AtomicU64,
    unwritten: AtomicU64,
    queues: AtomicU64,
}

/// Some holder's part of the totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes of messages in queues, which can be spilled.
    pub queued: u64,
    /// Bytes that have to stay in memory.
    pub fixed: u64,
    /// The part of `queued` that waits for the spill thread.
    pub unwritten: u64,
    /// Queues with something in memory.
    pub queues: u64,
}

impl Memory {
    pub fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    #[inline]
    pub fn used(&self) -> u64 {
        self.queued.load(Relaxed) + self.fixed.load(Relaxed)
    }

    /// Queues spill early from here on, which leaves room for what waits to be written.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.used() > self.limit / 2
    }

    /// Whether one who holds `held` bytes that cannot be spilled may take more of them.
    #[inline]
    fn has_room_beyond(&self, held: u64) -> bool {
        held <= ASSURED.min(self.limit / 256) || self.fixed.load(Relaxed) < self.limit / 4
    }

    /// What a queue with this buffer size may keep just now.
    #[inline]
    pub fn allowance(&self, buffer: u64) -> u64 {
        if !self.is_short() {
            return buffer;
        }
        let for_queues = self.limit / 2 - self.fixed.load(Relaxed).min(self.limit / 4);
        buffer.min(for_queues / self.queues.load(Relaxed).max(1))
    }

    /// Whether writing can no longer be put off in the hope that readers catch up.
    pub fn must_write(&self) -> bool {
        self.unwritten.load(Relaxed) > self.max_unwritten() * 3 / 4
    }

    /// Whether nothing more should be queued until the spill thread has caught up.
    pub fn waits_for_disk(&self) -> bool {
        self.unwritten.load(Relaxed) > self.max_unwritten()
    }

    fn max_unwritten(&self) -> u64 {
        MAX_UNWRITTEN.min(self.limit / 4)
    }

    fn replace(&self, old: Usage, new: Usage) {
        let totals = [
            (&self.queued, old.queued, new.queued),
            (&self.fixed, old.fixed, new.fixed),
            (&self.unwritten, old.unwritten, new.unwritten),
            (&self.queues, old.queues, new.queues),
        ];
        for (total, old, new) in totals {
            if old != new {
                total.fetch_add(new.wrapping_sub(old), Relaxed);
            }
        }
    }
}

/// One holder's memory, which counts against the limit until this is dropped.
#[derive(Debug)]
pub struct Charge {
    memory: Arc<Memory>,
    exact: Usage,
    /// `exact` in whole units, as the totals have it.
    counted: Usage,
}

impl Charge {
    pub fn new(memory: &Arc<Memory>) -> Self {
        Self { memory: memory.clone(), exact: Usage::default(), counted: Usage::default() }
    }

    /// Says how many bytes the holder has now, none of which can be spilled.
    #[inline]
    pub fn set(&mut self, bytes: usize) {
        self.replace(self.exact, Usage { fixed: bytes as u64, ..Usage::default() });
    }

    /// The holder's queues with something in memory.
    pub fn queues(&self) -> u64 {
        self.exact.queues
    }

    /// Says that the holder has taken this many more bytes that cannot be spilled.
    pub fn add(&mut self, bytes: usize) {
        self.set(self.fixed() as usize + bytes);
    }

    /// Gives back bytes that were added.
    pub fn remove(&mut self, bytes: usize) {
        self.set(self.fixed() as usize - bytes);
    }

    /// The holder's bytes that cannot be spilled.
    #[inline]
    pub fn fixed(&self) -> u64 {
        self.exact.fixed
    }

    /// Whether the holder has overflow that the spill thread is too busy for.
    #[inline]
    pub fn waits_for_disk(&self) -> bool {
        self.exact.unwritten > 0 && self.memory.waits_for_disk()
    }

    /// Whether the holder may take more bytes that cannot be spilled.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.memory.has_room_beyond(self.exact.fixed)
    }

    /// Notes that one of the things that the holder has was `old`, and is now `new`.
    #[inline]
    pub fn replace(&mut self, old: Usage, new: Usage) {
        let exact = &mut self.exact;
        exact.queued = exact.queued - old.queued + new.queued;
        exact.fixed = exact.fixed - old.fixed + new.fixed;
        exact.unwritten = exact.unwritten - old.unwritten + new.unwritten;
        exact.queues = exact.queues - old.queues + new.queues;
        let counted = Usage {
            queued: exact.queued.next_multiple_of(UNIT),
            fixed: exact.fixed.next_multiple_of(UNIT),
            unwritten: exact.unwritten.next_multiple_of(UNIT),
            queues: exact.queues,
        };
        if counted != self.counted {
            self.memory.replace(std::mem::replace(&mut self.counted, counted), counted);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.replace(self.counted, Usage::default());
    }
}
