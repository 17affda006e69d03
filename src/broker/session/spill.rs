//! The spill thread, which moves sessions' overflow to disk and back.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde_json::json;

use super::queue::Body;
use super::{Session, State};
use crate::broker::monitor::Counter;
use crate::broker::record::{Kind, Record};
use crate::settings::MIB;
use crate::store::spill::SpillStore;

/// How long overflow stays in memory, so that a subscriber's hiccup costs no disk work.
const WRITE_DELAY: Duration = Duration::from_millis(40);
/// How often files that nothing needs are deleted.
const TIDY_EVERY: Duration = Duration::from_millis(250);

/// Whether the spill thread has been asked to serve a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Request {
    None,
    Soon,
    Now,
}

#[derive(Default)]
pub struct Spiller {
    requests: Mutex<Requests>,
    work: Condvar,
}

#[derive(Default)]
struct Requests {
    now: VecDeque<Arc<Session>>,
    soon: VecDeque<(Instant, Arc<Session>)>,
    stopped: bool,
}

impl Spiller {
    /// Serves requests until [`Self::stop`].
    pub fn run(&self, mut store: SpillStore) {
        while let Some(session) = self.next_request(TIDY_EVERY) {
            session.iter().for_each(|session| session.do_disk_work(&mut store));
            store.delete_unused();
        }
        store.delete_unused();
    }

    /// `None` once stopped, and `Some(None)` if there was no request for a while.
    fn next_request(&self, patience: Duration) -> Option<Option<Arc<Session>>> {
        let (mut requests, give_up) = (self.requests.lock(), Instant::now() + patience);
        while !requests.stopped {
            let now = Instant::now();
            let due =
                requests.soon.pop_front_if(|(due, _)| *due <= now).map(|(_, session)| session);
            let session = due.or_else(|| requests.now.pop_front());
            if session.is_some() || now >= give_up {
                return Some(session);
            }
            let wake_at = requests.soon.front().map_or(give_up, |&(due, _)| due);
            self.work.wait_until(&mut requests, wake_at);
        }
        None
    }

    pub fn stop(&self) {
        let mut requests = self.requests.lock();
        let _sessions =
            std::mem::replace(&mut *requests, Requests { stopped: true, ..Default::default() });
        self.work.notify_one();
    }

    /// Serves one request, due or not, on the caller's thread.
    #[cfg(test)]
    pub fn step(&self, store: &mut SpillStore) -> bool {
        let mut requests = self.requests.lock();
        let session = requests.now.pop_front().or_else(|| Some(requests.soon.pop_front()?.1));
        drop(requests);
        session.iter().for_each(|session| session.do_disk_work(store));
        store.delete_unused();
        session.is_some()
    }
}

impl Session {
    pub(super) fn request_spill(self: &Arc<Self>, state: &mut State, at_once: bool) {
        let request = if at_once { Request::Now } else { Request::Soon };
        if state.spill_request >= request {
            return;
        }
        state.spill_request = request;
        let spiller = &self.shared().spiller;
        let mut requests = spiller.requests.lock();
        if at_once {
            requests.now.push_back(self.clone());
        } else {
            requests.soon.push_back((Instant::now() + WRITE_DELAY, self.clone()));
        }
        if at_once || requests.soon.len() == 1 {
            spiller.work.notify_one();
        }
    }

    /// Bytes to have in memory ahead of the reader.
    pub(super) fn read_ahead(&self) -> u64 {
        (self.shared().memory.allowance(self.sizes.buffer) / 2).clamp(1, MIB)
    }

    fn do_disk_work(self: &Arc<Self>, store: &mut SpillStore) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.spill_request, Request::None) == Request::Soon {
            state.queue.forget_reads();
        }
        drop(state);
        self.write_overflow(store);
        self.read_back(store);
    }

    fn write_overflow(self: &Arc<Self>, store: &mut SpillStore) {
        let allowance = self.shared().memory.allowance(self.sizes.buffer);
        let (chunks, mut segment) = {
            let state = &mut *self.state.lock();
            let keep = state.queue.read_back_in_front();
            (state.queue.due_for_disk(allowance.max(keep)), state.segment.clone())
        };
        let segment_size = self.sizes.segment.min(store.budget().segment_limit());
        for (id, body) in chunks {
            let Body::Memory { tag, bytes } = body else { continue };
            let mut head = Vec::new();
            Record::marker(Kind::Tag, &tag).put(&mut head);
            let written = store.write(&mut segment, segment_size, [&head, &bytes]);
            self.state.lock().segment = segment.clone();
            self.edit_now(|state| match written {
                Ok(block) => {
                    if let Some(messages) = state.queue.written(id, bytes.len(), block) {
                        self.note_spilled(state, &bytes, messages);
                    }
                }
                Err(error) => self.lose_to_disk(state, id, &error),
            });
        }
    }

    fn note_spilled(&self, state: &mut State, records: &[u8], messages: u64) {
        let monitor = &self.shared().monitor;
        monitor.add(Counter::Spilled, messages);
        if self.keeps_picture() {
            state.picture.note_spilled(records);
        }
        if !std::mem::replace(&mut state.spilling, true) {
            monitor.raise("spill", || self.describe(json!({"state": "started"})));
        }
    }

    fn read_back(self: &Arc<Self>, store: &mut SpillStore) {
        let wanted = || {
            let state = self.state.lock();
            state.queue.to_read(self.read_ahead()).filter(|_| state.wants_more)
        };
        // Bounded, so that one fast reader does not keep the thread from the others.
        for (id, block) in std::iter::from_fn(wanted).take(32) {
            let read = store.read(&block);
            self.edit_now(|state| match read {
                Ok(bytes) => state.queue.was_read(id, bytes),
                Err(error) => self.lose_to_disk(state, id, &error),
            });
        }
        let mut state = self.state.lock();
        state.wants_more &= state.queue.to_read(self.read_ahead()).is_some();
        self.settle(&mut state);
    }

    fn lose_to_disk(&self, state: &mut State, id: u64, error: &io::Error) {
        let monitor = &self.shared().monitor;
        monitor.add(Counter::SpillErrors, 1);
        let full = error.kind() == io::ErrorKind::StorageFull;
        if full {
            monitor.limit("max_disk", || self.describe(json!({})));
        } else {
            monitor.raise("disk", || self.describe(json!({"error": error.to_string()})));
        }
        self.drop_chunk(state, id, if full { "disk-full" } else { "disk-error" });
    }

    /// Gives up about `bytes` of disk, oldest first, for durable data.
    pub fn shed(self: &Arc<Self>, bytes: u64) {
        self.edit_now(|state| {
            let keep = state.queue.on_disk.saturating_sub(bytes.max(self.sizes.segment));
            while let Some(id) = state.queue.oldest_on_disk().filter(|_| state.queue.on_disk > keep)
            {
                self.drop_chunk(state, id, "disk-full");
            }
        });
    }

    /// Spills what is over a share that has shrunk since the session was last touched.
    pub fn rebalance(self: &Arc<Self>) {
        self.settle(&mut self.state.lock());
    }
}
