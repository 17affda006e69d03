//! What a connection's writer waits on: the sessions that have something to send.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Session;
use crate::clock::{self, Millis};

/// Why the broker ends a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Closed {
    #[error("Closed by an admin")]
    ByAdmin,
    #[error("User Authentication Revoked")]
    Revoked,
    #[error("The broker is shutting down")]
    Shutdown,
}

#[derive(Default)]
pub struct Outbox {
    waiting: Mutex<Waiting>,
    notify: Notify,
    writable: AtomicBool,
    closed: OnceLock<Closed>,
    on_close: Notify,
}

#[derive(Default)]
struct Waiting {
    ready: VecDeque<Arc<Session>>,
    /// By time and session id.
    timers: BTreeMap<(Millis, u64), Arc<Session>>,
}

impl Outbox {
    /// Returns when [`Self::next_ready`] may have a session, or after [`Self::wake`]. Cancel-safe.
    pub async fn wait(&self) {
        let first_timer = {
            let waiting = self.waiting.lock();
            if !waiting.ready.is_empty() {
                return;
            }
            waiting.timers.first_key_value().map(|(&(due, _), _)| due)
        };
        let Some(due) = first_timer else { return self.notify.notified().await };
        let time_left = Duration::from_millis(due.saturating_sub(clock::now()));
        _ = tokio::time::timeout(time_left, self.notify.notified()).await;
    }

    /// A session to pull from. It comes up again only when it has more, or is given more.
    pub fn next_ready(&self, now: Millis) -> Option<Arc<Session>> {
        let mut waiting = self.waiting.lock();
        if let Some(timer) = waiting.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            return Some(timer.remove());
        }
        let session = waiting.ready.pop_front()?;
        drop(waiting);
        session.left_outbox();
        Some(session)
    }

    pub fn wake(&self) {
        self.notify.notify_one();
    }

    /// Says whether the writer would send at once if it ran, because its socket is not full.
    /// A publisher then lets it run before a buffer overflows.
    pub fn set_writable(&self, writable: bool) {
        self.writable.store(writable, Relaxed);
    }

    pub fn is_writable(&self) -> bool {
        self.writable.load(Relaxed)
    }

    /// Returns once the broker wants the connection ended.
    pub async fn closed(&self) -> Closed {
        loop {
            let notified = self.on_close.notified();
            if let Some(&reason) = self.closed.get() {
                return reason;
            }
            notified.await;
        }
    }

    pub(super) fn close(&self, reason: Closed) {
        _ = self.closed.set(reason);
        self.on_close.notify_waiters();
    }

    pub(super) fn push(&self, session: Arc<Session>) {
        self.waiting.lock().ready.push_back(session);
    }

    /// Moves a session's timer.
    pub(super) fn set_timer(
        &self,
        session: &Arc<Session>,
        old: Option<Millis>,
        new: Option<Millis>,
    ) {
        let timers = &mut self.waiting.lock().timers;
        old.and_then(|old| timers.remove(&(old, session.id)));
        timers.extend(new.map(|new| ((new, session.id), session.clone())));
    }

    /// Sessions hold their outbox, so it must let go of them.
    pub(super) fn clear(&self) {
        let _sessions = std::mem::take(&mut *self.waiting.lock());
    }
}
