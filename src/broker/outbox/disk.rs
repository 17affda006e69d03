//! Moving one backlog's overflow to disk and back. This runs on the spill thread, and holds the
//! outbox's lock only between its reads and writes.

use std::io;

use serde_json::json;

use super::sessions::{BacklogId, Sessions};
use super::turns::SHARED;
use crate::broker::backlog::{Backlog, Body, Urgency};
use crate::broker::memory::Memory;
use crate::broker::monitor::Counter;
use crate::broker::record::{Kind, Record};
use crate::store::spill::{Block, SpillStore};

/// Blocks read for one backlog at a time, so that one fast reader does not keep the thread.
const READS_AT_ONCE: usize = 32;

/// A way to lock an outbox's sessions for a moment.
pub trait Lock {
    fn with<T>(&self, change: impl FnOnce(&mut Sessions) -> T) -> T;
}

pub struct DiskWork<'a, L> {
    pub outbox: &'a L,
    pub id: BacklogId,
    pub memory: &'a Memory,
    pub store: &'a mut SpillStore,
}

impl<L: Lock> DiskWork<'_, L> {
    pub fn run(mut self) {
        self.write_overflow();
        self.read_back();
        self.outbox.with(|sessions| {
            if let Some(backlog) = sessions.backlog(self.id) {
                backlog.wants_more &= next_to_read(backlog, self.memory).is_some();
                backlog.is_being_served = false;
            }
            sessions.settle(self.id);
        });
    }

    fn with_backlog<T>(&self, change: impl FnOnce(&mut Backlog) -> T) -> Option<T> {
        self.outbox.with(|sessions| sessions.backlog(self.id).map(change))
    }

    fn write_overflow(&mut self) {
        let due = self.with_backlog(|backlog| {
            if backlog.requested.take() == Some(Urgency::Soon) {
                backlog.queue.forget_reads();
            }
            backlog.is_being_served = true;
            let allowance = self.memory.allowance(backlog.rules.buffer);
            let chunks =
                backlog.queue.due_for_disk(allowance.max(backlog.queue.read_back_in_front()));
            (chunks, backlog.region.clone(), backlog.queue.on_disk, backlog.rules.segment)
        });
        let Some((chunks, mut region, mut on_disk, segment_size)) = due else { return };
        let segment_size = segment_size.min(self.store.budget().segment_limit());
        let mut block = Vec::new();
        for (chunk, body) in chunks {
            let Body::Memory { tag, bytes } = body else { continue };
            block.clear();
            Record::marker(Kind::Tag, &tag).put(&mut block);
            block.extend_from_slice(&bytes);
            let written = self.store.write(&mut region, on_disk, segment_size, &block);
            on_disk += block.len() as u64;
            let is_wanted = self.outbox.with(|sessions| {
                sessions.backlog(self.id)?.region = region.clone();
                match written {
                    Ok(block) => note_written(sessions, self.id, chunk, &bytes, block),
                    Err(error) => note_failure(sessions, self.id, chunk, &error),
                }
                wake(sessions, self.id);
                Some(())
            });
            if is_wanted.is_none() {
                return;
            }
        }
    }

    fn read_back(&mut self) {
        for _ in 0..READS_AT_ONCE {
            let next = self.with_backlog(|backlog| next_to_read(backlog, self.memory));
            let Some((chunk, block)) = next.flatten() else { return };
            let read = self.store.read(&block);
            self.outbox.with(|sessions| {
                match (read, sessions.backlog(self.id)) {
                    (Ok(bytes), Some(backlog)) => backlog.queue.was_read(chunk, bytes),
                    (Err(error), Some(_)) => note_failure(sessions, self.id, chunk, &error),
                    (_, None) => return,
                }
                wake(sessions, self.id);
            });
        }
    }
}

fn next_to_read(backlog: &Backlog, memory: &Memory) -> Option<(u64, Block)> {
    backlog.queue.to_read(backlog.read_ahead(memory)).filter(|_| backlog.wants_more)
}

fn wake(sessions: &mut Sessions, id: BacklogId) {
    sessions.settle(id);
    sessions.ready.push(if let BacklogId::Own(key) = id { key.slot } else { SHARED });
}

fn note_written(sessions: &mut Sessions, id: BacklogId, chunk: u64, records: &[u8], block: Block) {
    let (slot, has_memory) = (sessions.slot_of(id), sessions.has_memory());
    let Some(backlog) = sessions.backlog(id) else { return };
    let Some(messages) = backlog.queue.written(chunk, records.len(), block) else { return };
    let was_spilling = std::mem::replace(&mut backlog.is_spilling, true);
    sessions.subscriber.shared.monitor.add(Counter::Spilled, messages);
    if id != BacklogId::Shared {
        sessions.slab[slot].owed.note_spilled(records, has_memory);
    }
    if !was_spilling {
        sessions.subscriber.raise_state("spill", "started", sessions.slab.get(slot));
    }
}

fn note_failure(sessions: &mut Sessions, id: BacklogId, chunk: u64, error: &io::Error) {
    let subscriber = &sessions.subscriber;
    let monitor = &subscriber.shared.monitor;
    let describe = |detail| subscriber.describe(sessions.slab.get(sessions.slot_of(id)), detail);
    let is_full = error.kind() == io::ErrorKind::StorageFull;
    monitor.add(Counter::SpillErrors, 1);
    if is_full {
        monitor.limit("max_disk", || describe(json!({})));
    } else {
        monitor.raise("disk", || describe(json!({"error": error.to_string()})));
    }
    if let Some(dropped) = sessions.backlog(id).and_then(|backlog| backlog.queue.drop_chunk(chunk))
    {
        sessions.note_dropped(id, &dropped, if is_full { "disk-full" } else { "disk-error" });
    }
}

/// Gives up about `bytes` of a backlog's disk, oldest first, for durable data.
pub fn shed(sessions: &mut Sessions, id: BacklogId, bytes: u64) {
    let Some(backlog) = sessions.backlog(id) else { return };
    let keep = backlog.queue.on_disk.saturating_sub(bytes.max(backlog.rules.segment));
    while let Some(backlog) = sessions.backlog(id).filter(|backlog| backlog.queue.on_disk > keep)
        && let Some(oldest) = backlog.queue.oldest_on_disk()
        && let Some(dropped) = backlog.queue.drop_chunk(oldest)
    {
        sessions.note_dropped(id, &dropped, "disk-full");
    }
    wake(sessions, id);
}
