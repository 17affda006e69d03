//! The entries that are not on disk yet. Routers add to it and never wait.
//!
//! Readers look here too, so a question sees everything that was published before it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::entry::{Entry, Kind};
use crate::clock::Micros;

const CHUNK_BYTES: usize = 64 << 10;
/// The writer is woken each time this much has come.
const WAKE_BYTES: usize = 512 << 10;
/// What is kept after it was written, so that a reader who has caught up needs no disk.
const KEPT_BYTES: usize = 512 << 10;
const SPARE_CHUNKS: usize = 32;

/// Consecutive entries.
#[derive(Clone)]
pub struct Chunk {
    /// The number after its last entry's.
    pub end: u64,
    pub bytes: Arc<Vec<u8>>,
}

/// The queue at one moment.
pub struct Tail {
    /// The number of its first entry.
    pub first: u64,
    pub chunks: Vec<Chunk>,
    /// Every later entry has this time or a later one.
    pub now: Micros,
    /// Changes have been left out from this time on.
    pub stopped_at: Option<Micros>,
}

pub struct Queue {
    /// Bytes past which it stops.
    limit: usize,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    open: Vec<u8>,
    full: VecDeque<Chunk>,
    full_bytes: usize,
    spare: Vec<Vec<u8>>,
    first: u64,
    next: u64,
    /// The time of the last entry, and the least that the next may have.
    last_time: Micros,
    least_time: Micros,
    stopped_at: Option<Micros>,
    /// Bytes that the writer has not been woken for.
    unannounced: usize,
}

impl Queue {
    /// It takes nothing until [`Self::resume`].
    pub fn new(limit: usize, next: u64, least_time: Micros) -> Self {
        let stopped_at = Some(least_time);
        let state = State { first: next, next, least_time, stopped_at, ..State::default() };
        Self { limit, state: Mutex::new(state), has_work: Condvar::new() }
    }

    /// Adds an entry. A subject's entries must be added under the lock that guards its image.
    #[inline]
    pub fn push(&self, entry: Entry<'_>) {
        self.push_to(&mut self.state.lock(), entry);
    }

    #[inline(always)]
    fn push_to(&self, state: &mut State, entry: Entry<'_>) {
        let time = entry.time.max(state.least_time);
        if state.open.len() + entry.len() > state.open.capacity()
            && !self.make_room(state, entry.len(), time)
        {
            return;
        }
        Entry { number: state.next, time, ..entry }.put(&mut state.open);
        state.next += 1;
        state.last_time = time;
        state.least_time = time;
    }

    /// Begins another chunk, unless the queue is stopped or full. A stopped one has no open chunk.
    #[cold]
    fn make_room(&self, state: &mut State, len: usize, time: Micros) -> bool {
        if state.stopped_at.is_some() {
            return false;
        }
        state.close_chunk();
        if state.unannounced >= WAKE_BYTES {
            self.has_work.notify_one();
        }
        if state.full_bytes > self.limit {
            state.stopped_at = Some(time);
            return false;
        }
        let spare = (len <= CHUNK_BYTES).then(|| state.spare.pop()).flatten();
        state.open = spare.unwrap_or_else(|| Vec::with_capacity(len.max(CHUNK_BYTES)));
        true
    }

    /// Adds [`Kind::Whole`]. Every later entry has a later time, so a time says which side it is on.
    pub(super) fn push_whole(&self, time: Micros) {
        let state = &mut *self.state.lock();
        self.push_to(state, Entry { time, ..Entry::new(Kind::Whole, &[], &[]) });
        state.least_time += 1;
    }

    pub(super) fn tail(&self, now: Micros) -> Tail {
        let state = &mut *self.state.lock();
        state.least_time = state.least_time.max(now).max(state.last_time + 1);
        let mut chunks = Vec::from_iter(state.full.iter().cloned());
        if !state.open.is_empty() {
            chunks.push(Chunk { end: state.next, bytes: Arc::new(state.open.clone()) });
        }
        let State { first, least_time, stopped_at, .. } = *state;
        Tail { first, chunks, now: least_time, stopped_at }
    }

    /// Lets go of most entries before `number`, which readers now find on disk.
    pub(super) fn release(&self, number: u64) {
        let state = &mut *self.state.lock();
        while state.full_bytes > KEPT_BYTES.min(self.limit / 2)
            && let Some(chunk) = state.full.pop_front_if(|chunk| chunk.end <= number)
        {
            state.first = chunk.end;
            state.full_bytes -= chunk.bytes.capacity();
            if let Some(mut bytes) = Arc::into_inner(chunk.bytes)
                && bytes.capacity() == CHUNK_BYTES
                && state.spare.len() < SPARE_CHUNKS
            {
                bytes.clear();
                state.spare.push(bytes);
            }
        }
    }

    /// Drops what it has, and takes no more. The numbers jump, which is how readers see the hole.
    pub(super) fn abandon(&self) {
        let state = &mut *self.state.lock();
        state.stopped_at.get_or_insert(state.least_time);
        state.open = Vec::new();
        let dropped = std::mem::take(&mut state.full);
        state.full_bytes = 0;
        state.next += 1;
        state.first = state.next;
        drop(dropped);
    }

    /// Takes entries again. Returns the number and the least time of the first.
    pub(super) fn resume(&self, now: Micros) -> (u64, Micros) {
        let state = &mut *self.state.lock();
        debug_assert!(state.stopped_at.is_some() && state.first == state.next);
        state.stopped_at = None;
        state.least_time = state.least_time.max(now);
        (state.next, state.least_time)
    }

    /// Returns once much has come, or after [`Self::wake`], or after `most`.
    pub(super) fn wait(&self, most: Duration) {
        let mut state = self.state.lock();
        if state.unannounced < WAKE_BYTES {
            self.has_work.wait_for(&mut state, most);
        }
        state.unannounced = 0;
    }

    pub(super) fn wake(&self) {
        self.state.lock().unannounced = WAKE_BYTES;
        self.has_work.notify_one();
    }
}

impl State {
    fn close_chunk(&mut self) {
        let bytes = std::mem::take(&mut self.open);
        if !bytes.is_empty() {
            self.full_bytes += bytes.capacity();
            self.unannounced += bytes.capacity();
            self.full.push_back(Chunk { end: self.next, bytes: Arc::new(bytes) });
        }
    }
}
