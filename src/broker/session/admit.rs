//! Letting messages into a session's queue, and what is dropped when it is full.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;

use super::queue::{Body, Queue};
use super::{Session, State, Touched};
use crate::broker::monitor::Counter;
use crate::broker::record::{Record, Records, Tag};
use crate::clock::Millis;
use crate::settings::{Flow, KIB, MIB};

/// Sizes that follow from the `[flow]` settings.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub buffer: u64,
    /// The disk queue's limit, if it has one.
    store: Option<u64>,
    /// The unit of spilling and of dropping the oldest.
    pub chunk: usize,
    /// Most bytes that a publisher adds at once, so that it cannot jump the steps of the back-off.
    pub run: usize,
    pub segment: u64,
}

impl Sizes {
    pub fn of(flow: &Flow) -> Self {
        let buffer = flow.max_connection_buffer_size;
        let store = flow.max_persistent_store_size.filter(|_| flow.store_message_to_disk);
        let chunk = match flow.store_message_to_disk {
            true => store.unwrap_or(u64::MAX) / 100,
            false => buffer / 16,
        };
        let chunk = chunk.min(64 * KIB);
        let segment = (store.unwrap_or(u64::MAX) / 16).clamp(16 * KIB, 4 * MIB);
        Self { buffer, store, chunk: chunk as usize, run: chunk.min(buffer / 4) as usize, segment }
    }

    /// What counts against the disk queue's limit, whether or not it has been written yet.
    fn overflow(&self, queue: &Queue) -> u64 {
        queue.bytes().saturating_sub(self.buffer).max(queue.on_disk)
    }

    pub fn fill(&self, queue: &Queue) -> f64 {
        self.store.map_or(0.0, |store| self.overflow(queue) as f64 / store.max(1) as f64)
    }
}

/// Consecutive messages for the same subscriptions, as records.
pub struct Run<'a> {
    pub records: &'a [u8],
    /// The same bytes, if they are worth sharing among sessions.
    pub shared: Option<&'a Bytes>,
    pub messages: u64,
    pub persistent: bool,
}

impl Session {
    /// Adds a run. Returns false if any of it was turned away.
    #[inline]
    pub fn push_run(
        self: &Arc<Self>,
        tag: &Tag,
        run: &Run<'_>,
        touched: &mut Touched,
        now: Millis,
    ) -> bool {
        let pushed = self.edit(touched, now, |state| {
            let len = run.records.len() as u64;
            if run.persistent || !self.has_room_for_all(&state.queue, len) {
                let refused =
                    Records(run.records).filter(|&r| !self.admit(state, tag, r, run.persistent));
                return refused.count() == 0;
            }
            // A backlog is copied together, so that it goes to disk in large blocks.
            match run
                .shared
                .filter(|_| state.queue.on_disk == 0 || len * 2 > self.sizes.chunk as u64)
            {
                Some(shared) => state.queue.push_shared(tag, shared.clone(), run.messages),
                None => state.queue.push_run(tag, run.records, run.messages),
            }
            true
        });
        pushed.unwrap_or(true)
    }

    /// Adds one record. Returns false if it was turned away.
    pub fn push(
        self: &Arc<Self>,
        tag: &Tag,
        record: Record<'_>,
        persistent: bool,
        touched: &mut Touched,
        now: Millis,
    ) -> bool {
        self.edit(touched, now, |state| self.admit(state, tag, record, persistent)).unwrap_or(true)
    }

    #[inline]
    fn has_room_for_all(&self, queue: &Queue, len: u64) -> bool {
        if !self.flow.store_message_to_disk {
            return queue.bytes() + len <= self.shared().memory.allowance(self.sizes.buffer);
        }
        self.sizes.store.is_none_or(|store| {
            queue.bytes() + len <= self.sizes.buffer + store && queue.on_disk + len <= store
        })
    }

    /// One message may take a queue past its limit. Otherwise one larger than the limit could
    /// never be sent, and a large one could be dropped before its publisher had been slowed.
    fn has_room_for_one(&self, queue: &Queue, len: u64) -> bool {
        self.has_room_for_all(queue, len)
            || queue.bytes() == 0
            || self.sizes.store.is_some_and(|store| self.sizes.overflow(queue) < store)
    }

    pub(super) fn admit(
        &self,
        state: &mut State,
        tag: &Tag,
        record: Record<'_>,
        persistent: bool,
    ) -> bool {
        let flow = &*self.flow;
        let exempt = persistent
            && flow.ignore_psq_size_for_persistent_messages
            && flow.store_message_to_disk;
        while !exempt && !self.has_room_for_one(&state.queue, record.message.record_len() as u64) {
            match flow.drop_oldest_message.then(|| state.queue.oldest_droppable()).flatten() {
                Some(oldest) => self.drop_chunk(state, oldest, "queue-full"),
                None => {
                    if record.kind.is_message() {
                        self.turn_away(state);
                        self.owe(state, record.message.subject);
                    }
                    return false;
                }
            }
        }
        state.queue.push(tag, record, exempt && flow.drop_oldest_message);
        true
    }

    pub(super) fn turn_away(&self, state: &mut State) {
        state.queue.note_loss(1);
        self.count_drop(state, 1, "queue-full");
    }

    pub(super) fn drop_chunk(&self, state: &mut State, id: u64, cause: &str) {
        let Some(chunk) = state.queue.drop_chunk(id) else { return };
        self.count_drop(state, chunk.counts.messages, cause);
        match &chunk.body {
            Body::Memory { bytes, .. } => self.owe_all_in(state, bytes),
            Body::Disk(_) => state.picture.owe_spilled(),
        }
    }

    fn count_drop(&self, state: &mut State, messages: u64, cause: &str) {
        state.dropped += messages;
        let monitor = &self.shared().monitor;
        monitor.add(Counter::Dropped, messages);
        monitor.raise_many("drop", messages, || {
            self.describe(json!({"dropped": messages, "cause": cause}))
        });
    }

    /// Brings the totals, the back-off and the spill thread up to date with the queue.
    #[inline]
    pub(super) fn settle(self: &Arc<Self>, state: &mut State) {
        let (queue, shared) = (&state.queue, self.shared());
        let allowance = shared.memory.allowance(self.sizes.buffer);
        let overflows = self.flow.store_message_to_disk && queue.in_memory > allowance;
        let kept = || allowance.max(queue.read_back_in_front());
        let unwritten = if overflows { queue.in_memory.saturating_sub(kept()) } else { 0 };
        shared.memory.settle(&mut state.charge, queue.in_memory, unwritten);
        if overflows {
            self.request_spill(state, unwritten > 0 && shared.memory.must_write());
        }
        if state.spilling || state.slowing {
            self.note_recovery(state);
        }
    }

    fn note_recovery(&self, state: &mut State) {
        let (fill, monitor) = (self.sizes.fill(&state.queue), &self.shared().monitor);
        state.backoff.observe(fill);
        if state.slowing
            && (fill == 0.0 || fill < self.flow.publish_backoff_threshold.min(0.85) - 0.01)
        {
            state.slowing = false;
            monitor.raise("backoff", || self.describe(json!({"state": "off"})));
        }
        if state.spilling && state.queue.on_disk == 0 {
            state.spilling = false;
            state.picture.forget_spilled();
            monitor.raise("spill", || self.describe(json!({"state": "drained"})));
        }
    }
}
