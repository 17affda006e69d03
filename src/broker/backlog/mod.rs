//! A backlog: a queue with the `[flow]` rules that say when it spills, slows publishers and drops.

mod backoff;
mod queue;

use std::sync::Arc;

pub use self::backoff::Verdict;
pub use self::queue::{Body, Chunk, Counts, Front};

use self::backoff::Backoff;
use self::queue::Queue;
use super::memory::{Memory, Usage};
use crate::clock::Millis;
use crate::settings::{Flow, KIB, MIB};
use crate::store::spill::Region;

/// The `[flow]` settings, and the sizes that follow from them.
#[derive(Debug)]
pub struct Rules {
    pub flow: Flow,
    pub buffer: u64,
    /// The disk queue's limit, if it has one.
    store: Option<u64>,
    /// The unit of spilling and of dropping the oldest.
    pub chunk: usize,
    /// Most bytes that a publisher adds at once, so that it cannot jump the steps of the back-off.
    pub run: usize,
    pub segment: u64,
}

impl Rules {
    pub fn new(flow: Flow) -> Arc<Self> {
        let buffer = flow.max_connection_buffer_size;
        let store = flow.max_persistent_store_size.filter(|_| flow.store_message_to_disk);
        let chunk = match flow.store_message_to_disk {
            true => store.unwrap_or(u64::MAX) / 100,
            false => buffer / 16,
        };
        let chunk = chunk.min(64 * KIB);
        let segment = (store.unwrap_or(u64::MAX) / 16).clamp(16 * KIB, 4 * MIB);
        let run = chunk.min(buffer / 4) as usize;
        Arc::new(Self { flow, buffer, store, chunk: chunk as usize, run, segment })
    }
}

/// How soon the spill thread is to serve a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// After a delay in which the reader may catch up.
    Soon,
    Now,
}

/// Why a publisher must pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// The subscriber keeps up, but its writer has not had a turn.
    Writer,
    /// The spill thread is behind.
    Disk,
    Backoff(Verdict),
}

/// Whether a record may be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Refused,
    /// With `pinned`, it is never dropped to make room.
    Granted {
        pinned: bool,
    },
}

pub struct Backlog {
    pub queue: Queue,
    pub rules: Arc<Rules>,
    pub region: Region,
    /// What the spill thread has been asked and has not begun.
    pub requested: Option<Urgency>,
    /// The spill thread holds ids of this queue's chunks.
    pub is_being_served: bool,
    /// The reader is short of chunks that are on disk.
    pub wants_more: bool,
    /// Whether the events `spill` and `backoff` last said that these are on.
    pub is_spilling: bool,
    pub is_slowing: bool,
    /// As it was last charged.
    pub usage: Usage,
    backoff: Backoff,
}

impl Backlog {
    pub fn new(rules: &Arc<Rules>) -> Self {
        Self {
            queue: Queue::new(rules.chunk),
            rules: rules.clone(),
            region: Region::default(),
            requested: None,
            is_being_served: false,
            wants_more: false,
            is_spilling: false,
            is_slowing: false,
            usage: Usage::default(),
            backoff: Backoff::default(),
        }
    }

    /// Whether a new one would do as well.
    pub fn is_idle(&self) -> bool {
        self.queue.is_clear() && self.requested.is_none() && !self.is_being_served
    }

    /// What counts against the disk queue's limit, whether or not it has been written yet.
    fn overflow(&self) -> u64 {
        self.queue.bytes().saturating_sub(self.rules.buffer).max(self.queue.on_disk)
    }

    /// Of the disk queue, from 0 to 1.
    pub fn fill(&self) -> f64 {
        self.rules.store.map_or(0.0, |store| self.overflow() as f64 / store.max(1) as f64)
    }

    pub fn is_slow(&self) -> bool {
        self.queue.on_disk > 0 || self.queue.in_memory > self.rules.buffer / 2
    }

    /// Bytes to have in memory ahead of the reader.
    pub fn read_ahead(&self, memory: &Memory) -> u64 {
        (memory.allowance(self.rules.buffer) / 2).clamp(1, MIB)
    }

    /// Whether it is so short that no publisher waits for it, and the disk has no part in it.
    #[inline]
    pub fn is_light(&self, memory: &Memory) -> bool {
        self.queue.on_disk == 0 && self.queue.in_memory <= memory.allowance(self.rules.buffer) / 2
    }

    #[inline]
    pub fn has_room_for_all(&self, len: u64, memory: &Memory) -> bool {
        let Self { queue, rules, .. } = self;
        if !rules.flow.store_message_to_disk {
            return queue.bytes() + len <= memory.allowance(rules.buffer);
        }
        rules.store.is_none_or(|store| {
            queue.bytes() + len <= rules.buffer + store && queue.on_disk + len <= store
        })
    }

    /// One message may take a queue past its limit. Otherwise one larger than the limit could
    /// never be sent, and a large one could be dropped before its publisher had been slowed.
    #[inline]
    fn has_room_for_one(&self, len: u64, memory: &Memory) -> bool {
        self.has_room_for_all(len, memory)
            || self.queue.bytes() == 0
            || self.rules.store.is_some_and(|store| self.overflow() < store)
    }

    /// Decides on a record of `len` bytes. Chunks that had to go for it are added to `dropped`.
    #[inline]
    pub fn admit(
        &mut self,
        len: usize,
        persistent: bool,
        memory: &Memory,
        dropped: &mut Vec<Chunk>,
    ) -> Admission {
        let flow = &self.rules.flow;
        let drops_oldest = flow.drop_oldest_message;
        if persistent && flow.ignore_psq_size_for_persistent_messages && flow.store_message_to_disk
        {
            return Admission::Granted { pinned: drops_oldest };
        }
        while !self.has_room_for_one(len as u64, memory) {
            match drops_oldest.then(|| self.queue.oldest_droppable()).flatten() {
                Some(oldest) => dropped.extend(self.queue.drop_chunk(oldest)),
                None => return Admission::Refused,
            }
        }
        Admission::Granted { pinned: false }
    }

    /// The memory that it takes now, and whether it has overflow for the spill thread.
    #[inline]
    pub fn measure(&self, memory: &Memory) -> (Usage, Option<Urgency>) {
        let queue = &self.queue;
        let mut usage = Usage {
            queued: queue.allocated(),
            fixed: queue.index_bytes(),
            unwritten: 0,
            queues: (queue.in_memory > 0).into(),
        };
        let allowance = memory.allowance(self.rules.buffer);
        if queue.in_memory <= allowance || !self.rules.flow.store_message_to_disk {
            return (usage, None);
        }
        usage.unwritten = queue.in_memory.saturating_sub(allowance.max(queue.read_back_in_front()));
        let at_once = usage.unwritten > 0 && memory.must_write();
        (usage, Some(if at_once { Urgency::Now } else { Urgency::Soon }))
    }

    /// Notes that the queue may have shrunk. Returns true if that ends its back-off.
    pub fn stops_slowing(&mut self) -> bool {
        let fill = self.fill();
        self.backoff.observe(fill);
        let is_low =
            fill == 0.0 || fill < self.rules.flow.publish_backoff_threshold.min(0.85) - 0.01;
        is_low && std::mem::take(&mut self.is_slowing)
    }

    /// How long a publisher must wait for it. A block's time runs from the first such answer.
    pub fn verdict(&mut self, now: Millis) -> Verdict {
        let fill = self.fill();
        self.backoff.verdict(fill, now, &self.rules.flow)
    }

    /// [`Self::verdict`] for a report, which starts no block.
    pub fn likely_verdict(&self, now: Millis) -> Verdict {
        { self.backoff }.verdict(self.fill(), now, &self.rules.flow)
    }
}
