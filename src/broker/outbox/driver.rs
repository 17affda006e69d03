//! The lock around a connection's sessions, and what its writer waits on.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::disk::{DiskWork, Lock, shed};
use super::feed::Passage;
use super::inlet::Inlet;
use super::pull::{Delivery, Stop};
use super::refill::Refill;
use super::session::{SessionKey, SessionState, TableAddress, Terms};
use super::sessions::{BacklogId, Gauges, Publisher, Sessions};
use super::subscriber::Subscriber;
use super::turns::SHARED;
use crate::broker::backlog::{Hold, Rules};
use crate::broker::ids::Ids;
use crate::broker::picture::{Change, Owed, Picture, Place, Renderings, Sink};
use crate::broker::record::{Kind, Record, Records, Run, Tag};
use crate::broker::spiller::Spiller;
use crate::broker::work::Work;
use crate::cache::{Cache, Image, Position};
use crate::clock::{self, Millis};
use crate::store::journal::Outcome;

/// Sessions that a report or a rebalancing looks at under one hold of the lock.
const SESSIONS_AT_ONCE: usize = 1024;

/// Why the broker ends a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Closed {
    #[error("Closed by an admin")]
    ByAdmin,
    #[error("User Authentication Revoked")]
    Revoked,
    #[error("The broker is shutting down")]
    Shutdown,
    /// What the client has already sent is still taken.
    #[error("The broker is draining")]
    Draining,
}

/// Everything that is on its way to one connection.
pub struct Outbox {
    pub(in crate::broker) subscriber: Arc<Subscriber>,
    sessions: Mutex<Sessions>,
    /// A [`TableAddress`], which is read without the lock.
    table_address: AtomicUsize,
    spiller: Arc<Spiller>,
    notify: Notify,
    writable: AtomicBool,
    /// The connection has ended, though its routes may still be there.
    is_gone: AtomicBool,
    closed: OnceLock<Closed>,
    on_close: Notify,
}

/// What a publisher owes the outboxes that it added to: waking their writers, and perhaps waiting.
#[derive(Default)]
pub struct Touched {
    pub publisher: Publisher,
    pub now: Millis,
    pub work: Work,
    /// So much waits for the journal that the publisher must wait too.
    pub journal_is_behind: bool,
    to_wake: Vec<Arc<Outbox>>,
    /// By connection and backlog.
    to_wait_for: IndexMap<(u64, BacklogId), SlowBacklog, RandomState>,
}

/// A backlog that a publisher has to wait for.
pub struct SlowBacklog {
    outbox: Arc<Outbox>,
    backlog: BacklogId,
    /// The session that the publisher added to it for.
    pub session: SessionKey,
}

impl Touched {
    pub fn new(publisher: Publisher, now: Millis) -> Self {
        let (work, to_wake, to_wait_for) = Default::default();
        Self { publisher, now, work, journal_is_behind: false, to_wake, to_wait_for }
    }

    /// For what the broker adds of its own accord, and never waits for.
    pub fn by_broker() -> Self {
        Self::new(Publisher { connection: 0, never_backs_off: true }, 0)
    }

    #[inline]
    pub fn must_wait(&self) -> bool {
        !self.to_wait_for.is_empty()
    }

    pub fn take_slow(&mut self) -> impl Iterator<Item = SlowBacklog> {
        self.to_wait_for.drain(..).map(|(_, slow)| slow)
    }
}

impl Drop for Touched {
    fn drop(&mut self) {
        self.to_wake.iter().for_each(|outbox| outbox.wake());
    }
}

impl SlowBacklog {
    /// Whether the publisher must still pause. One that is out of patience does not wait for the writer.
    pub fn hold(&self, by: Publisher, now: Millis, is_patient: bool) -> Option<Hold> {
        let may_wait_for_writer = is_patient && self.outbox.is_writable();
        self.outbox.sessions.lock().hold((self.backlog, self.session), by, now, may_wait_for_writer)
    }
}

impl Lock for Arc<Outbox> {
    fn with<T>(&self, change: impl FnOnce(&mut Sessions) -> T) -> T {
        let mut sessions = self.sessions.lock();
        let was_idle = sessions.ready.is_empty();
        let result = change(&mut sessions);
        if self.unlock(sessions) && was_idle {
            self.wake();
        }
        result
    }
}

/// For the connection's writer.
impl Outbox {
    /// Returns when something may be ready, or after [`Self::wake`]. Cancel-safe.
    pub async fn wait(&self) {
        let first_timer = {
            let sessions = self.sessions.lock();
            if !sessions.ready.is_empty() {
                return;
            }
            sessions.first_timer()
        };
        let Some(due) = first_timer else { return self.notify.notified().await };
        let time_left = Duration::from_millis(due.saturating_sub(clock::now()));
        _ = tokio::time::timeout(time_left, self.notify.notified()).await;
    }

    pub fn wake(&self) {
        self.notify.notify_one();
    }

    /// Says whether the writer would send at once if it ran, because its socket is not full.
    /// A publisher then lets it run before a buffer overflows.
    pub fn set_writable(&self, writable: bool) {
        self.writable.store(writable, Relaxed);
    }

    #[inline]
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

    /// Passes the deliveries of all sessions to `take`, each session's in order, until it returns
    /// false or none is ready. It runs with the outbox locked, so it must not call the broker.
    ///
    /// Returns whether more may be ready.
    pub fn pull_all(
        self: &Arc<Self>,
        now: Millis,
        mut take: impl FnMut(Delivery<'_>) -> bool,
    ) -> bool {
        let mut work = Work::default();
        while !work.is_enough() {
            let mut sessions = self.sessions.lock();
            let Some(slot) = sessions.next_turn(now) else { return false };
            work.add_deliveries(1);
            let stop = if slot == SHARED {
                let stop = sessions.pull_shared(&mut take);
                if stop == Stop::Satisfied {
                    sessions.ready.push(SHARED);
                }
                self.unlock(sessions);
                stop
            } else {
                let key = SessionKey { id: sessions.slab[slot as usize].id, slot };
                let (stop, has_more) = self.pull_session(sessions, key, now, &mut take, &mut work);
                if has_more {
                    self.sessions.lock().ready.push(slot);
                }
                stop
            };
            if stop == Stop::Satisfied {
                break;
            }
        }
        true
    }

    /// Returns why it stopped, and whether the session may have more at once.
    pub(super) fn pull_session<'a>(
        self: &'a Arc<Self>,
        mut sessions: MutexGuard<'a, Sessions>,
        key: SessionKey,
        now: Millis,
        take: &mut impl FnMut(Delivery<'_>) -> bool,
        work: &mut Work,
    ) -> (Stop, bool) {
        let mut wants_refill = sessions.wants_refill(key, now);
        // The second round is for a session that had no room for images until the first.
        for _ in 0..2 {
            if wants_refill {
                self.unlock(sessions);
                self.refill(key).run(now, work);
                sessions = self.sessions.lock();
            }
            let stop = sessions.pull_session(key, now, take);
            wants_refill = sessions.wants_refill(key, now);
            if stop == Stop::Satisfied || !wants_refill || work.is_enough() {
                self.unlock(sessions);
                return (stop, stop == Stop::Satisfied || wants_refill);
            }
        }
        self.unlock(sessions);
        (Stop::Waiting, true)
    }
}

/// For publishers.
impl Outbox {
    /// Starts to fetch a session from memory, as something is about to be added to it.
    #[inline(always)]
    pub(in crate::broker) fn expect(&self, key: SessionKey) {
        TableAddress(self.table_address.load(Relaxed)).expect(key.slot);
    }

    #[inline(always)]
    fn add<T>(
        self: &Arc<Self>,
        key: SessionKey,
        tag: &[u8],
        touched: &mut Touched,
        change: impl FnOnce(&mut Owed, &mut Inlet<'_>) -> T,
    ) -> Option<T> {
        touched.work.add_deliveries(1);
        let is_writable = self.is_writable();
        let mut sessions = self.sessions.lock();
        let was_idle = sessions.ready.is_empty();
        let (result, grown) = sessions.edit(key, tag, is_writable, change)?;
        if let Some(backlog) = grown
            && sessions.hold((backlog, key), touched.publisher, touched.now, is_writable).is_some()
        {
            let slow = || SlowBacklog { outbox: self.clone(), backlog, session: key };
            touched.to_wait_for.entry((self.subscriber.connection, backlog)).or_insert_with(slow);
        }
        if self.unlock(sessions) && was_idle {
            touched.to_wake.push(self.clone());
        }
        Some(result)
    }

    /// Adds a record for a session that takes messages as they are, under a plain subscription's
    /// `tag` or none. Returns false if it was turned away.
    pub(in crate::broker) fn push(
        self: &Arc<Self>,
        key: SessionKey,
        tag: &[u8],
        record: Record<'_>,
        persistent: bool,
        touched: &mut Touched,
    ) -> bool {
        touched.work.add_copied(record.message.payload.len());
        self.add(key, tag, touched, |_, inlet| inlet.put(record, persistent)).unwrap_or(true)
    }

    /// As [`Self::push`], for a run. For a session that keeps a picture, `places` has each record's.
    #[inline]
    pub(in crate::broker) fn push_run(
        self: &Arc<Self>,
        key: SessionKey,
        tag: &[u8],
        (run, places): (&Run<'_>, &[Place]),
        touched: &mut Touched,
    ) -> bool {
        let mut singly = 0;
        let accepted = self.add(key, tag, touched, |owed, sink| {
            if owed.is_nothing() && sink.put_whole(run) {
                return true;
            }
            singly = run.messages as usize;
            let mut picture = Picture { owed, sink };
            let places = places.iter().copied().chain(std::iter::repeat(Place::Uncached));
            let mut accepted = true;
            for (record, place) in Records(run.records).zip(places) {
                accepted &= picture.offer_record(record, place, run.persistent);
            }
            accepted
        });
        touched.work.add_lookups(singly);
        if singly > 0 || run.shared.is_none() {
            touched.work.add_copied(run.records.len());
        }
        accepted.unwrap_or(true)
    }

    /// Queues what a session should get of `change`. Returns false if that was turned away.
    #[inline]
    pub(in crate::broker) fn offer(
        self: &Arc<Self>,
        key: SessionKey,
        change: &Change<'_>,
        made: &mut Renderings,
        touched: &mut Touched,
    ) -> bool {
        touched.work.add_copied(change.message.map_or(0, |message| message.payload.len()));
        let mut journal_is_behind = false;
        let offered = self.add(key, &[], touched, |owed, sink| {
            if let Some(feed) = sink.stream.feed() {
                // Persistent messages come from the journal.
                let Some(message) = change.message.filter(|_| !change.persistent) else {
                    return true;
                };
                match feed.offer(message, sink.terms, made, change.now) {
                    Passage::Nowhere => return true,
                    Passage::Journal { is_behind } => {
                        journal_is_behind = is_behind;
                        return true;
                    }
                    Passage::Backlog(after) => {
                        sink.put(Record::marker(Kind::Barrier, &after.to_le_bytes()), false);
                    }
                }
            }
            Picture { owed, sink }.offer(change, made)
        });
        touched.journal_is_behind |= journal_is_behind;
        offered.unwrap_or(true)
    }

    /// Shows a session an image that a message is about to change.
    pub(in crate::broker) fn look_before(
        self: &Arc<Self>,
        key: SessionKey,
        (cache, image, at): (&Cache, &Image, Position),
        made: &mut Renderings,
        touched: &mut Touched,
    ) {
        self.add(key, &[], touched, |owed, sink| {
            Picture { owed, sink }.look_before(cache, image, at, made);
        });
    }
}

/// For the rest of the broker.
impl Outbox {
    pub(in crate::broker) fn new(
        subscriber: Subscriber,
        rules: &Arc<Rules>,
        spiller: Arc<Spiller>,
    ) -> Arc<Self> {
        let subscriber = Arc::new(subscriber);
        Arc::new(Self {
            sessions: Mutex::new(Sessions::new(subscriber.clone(), rules)),
            subscriber,
            table_address: AtomicUsize::new(0),
            spiller,
            notify: Notify::new(),
            writable: AtomicBool::new(false),
            is_gone: AtomicBool::new(false),
            closed: OnceLock::new(),
            on_close: Notify::new(),
        })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Sessions> {
        self.sessions.lock()
    }

    /// Passes on what the sessions want of the disk. Returns whether the writer has something to do.
    #[inline(always)]
    fn unlock(self: &Arc<Self>, mut sessions: MutexGuard<'_, Sessions>) -> bool {
        if !sessions.disk_requests.is_empty() {
            self.request_disk_work(&mut sessions);
        }
        !sessions.ready.is_empty()
    }

    #[cold]
    fn request_disk_work(self: &Arc<Self>, sessions: &mut Sessions) {
        for (id, urgency) in sessions.disk_requests.drain(..) {
            let outbox = self.clone();
            self.spiller.request(urgency, move |store| {
                let memory = &outbox.subscriber.shared.memory;
                DiskWork { outbox: &outbox, id, memory, store }.run();
            });
        }
    }

    pub(super) fn refill<'a>(self: &'a Arc<Self>, key: SessionKey) -> Refill<'a, Arc<Self>> {
        Refill::new(self, key, &self.subscriber.shared)
    }

    /// Adds a session. With `shares` it uses the shared backlog, which only [`Self::pull_all`] reads.
    pub(in crate::broker) fn open(
        self: &Arc<Self>,
        tag: Tag,
        terms: Arc<Terms>,
        pattern: &[u8],
        shares: bool,
    ) -> SessionKey {
        static IDS: Ids = Ids::new();
        self.with(|sessions| {
            let key = sessions.open(IDS.next(), tag, terms, pattern, shares);
            let table = TableAddress::of(&sessions.slab[key.slot as usize], key.slot);
            self.table_address.store(table.0, Relaxed);
            key
        })
    }

    /// Drops a session with its backlog.
    pub(in crate::broker) fn remove(self: &Arc<Self>, key: SessionKey) {
        drop(self.with(|sessions| sessions.remove(key)));
    }

    /// Takes the subscriber's word on a delivery.
    pub(in crate::broker) fn settle(
        self: &Arc<Self>,
        key: SessionKey,
        number: u64,
        outcome: Outcome,
        now: Millis,
    ) {
        self.with(|sessions| {
            if let Some(session) = sessions.live(key) {
                session.settle(number, outcome, now);
                sessions.ready.push(key.slot);
            }
        });
    }

    /// Has the writer pull from a session again.
    pub(in crate::broker) fn requeue(self: &Arc<Self>, key: SessionKey) {
        self.with(|sessions| {
            if sessions.get(key).is_some() {
                sessions.ready.push(key.slot);
            }
        });
    }

    /// Notes that a plain subscription has had the count of its unsubscribe.
    pub(in crate::broker) fn note_spent(&self, tag: Tag) {
        self.sessions.lock().note_spent(tag);
    }

    /// Some of the tags of subscriptions that have had their count.
    pub(in crate::broker) fn take_spent(&self) -> Vec<Tag> {
        let spent = &mut self.sessions.lock().spent;
        spent.split_off(spent.len().saturating_sub(SESSIONS_AT_ONCE / 4))
    }

    /// Has the connection ended.
    pub(in crate::broker) fn close(&self, reason: Closed) {
        _ = self.closed.set(reason);
        self.on_close.notify_waiters();
    }

    /// Frees every session, now that the connection has ended.
    pub(in crate::broker) fn clear(&self) {
        self.is_gone.store(true, Relaxed);
        let mut sessions = self.sessions.lock();
        let none = Sessions::new(self.subscriber.clone(), &sessions.shared_backlog.rules);
        let old = std::mem::replace(&mut *sessions, none);
        drop(sessions);
        old.note_end(self.closed.get() == Some(&Closed::ByAdmin));
        old.slab
            .iter()
            .filter_map(|(_, session)| session.stream.replay())
            .for_each(|replay| replay.notify_one());
    }

    #[inline]
    pub(in crate::broker) fn is_gone(&self) -> bool {
        self.is_gone.load(Relaxed)
    }

    /// Passes the slot of each session to `visit`, and lets others have the lock now and then.
    fn for_each_slot(self: &Arc<Self>, mut visit: impl FnMut(&mut Sessions, SessionKey)) {
        let slots = self.sessions.lock().slab.capacity();
        for first in (0..slots).step_by(SESSIONS_AT_ONCE) {
            self.with(|sessions| {
                for slot in first..slots.min(first + SESSIONS_AT_ONCE) {
                    if let Some(&SessionState { id, .. }) = sessions.slab.get(slot) {
                        visit(sessions, SessionKey { id, slot: slot as u32 });
                    }
                }
            });
        }
    }

    /// Shows each session to `visit`, which must not call the broker.
    pub(in crate::broker) fn survey(
        self: &Arc<Self>,
        now: Millis,
        mut visit: impl FnMut(&SessionState, Gauges),
    ) {
        self.for_each_slot(|sessions, key| {
            let session = &sessions.slab[key.slot as usize];
            visit(session, sessions.gauges(session, now));
        });
    }

    /// Spills what is over a share of memory that has shrunk since a backlog was last touched.
    /// Returns the backlog with the most on disk, and how much that is.
    pub(in crate::broker) fn rebalance(self: &Arc<Self>) -> (u64, BacklogId) {
        let mut largest = (0, BacklogId::Shared);
        let mut settle = |sessions: &mut Sessions, id| {
            let Some(backlog) = sessions.backlog(id).filter(|backlog| backlog.queue.bytes() > 0)
            else {
                return;
            };
            if backlog.queue.on_disk > largest.0 {
                largest = (backlog.queue.on_disk, id);
            }
            sessions.settle(id);
        };
        let has_queued = self.with(|sessions| {
            settle(sessions, BacklogId::Shared);
            sessions.has_own_backlogs()
        });
        if has_queued {
            self.for_each_slot(|sessions, key| settle(sessions, BacklogId::Own(key)));
        }
        largest
    }

    /// Gives up about `bytes` of a backlog's disk, oldest first, for durable data.
    pub(in crate::broker) fn shed(self: &Arc<Self>, backlog: BacklogId, bytes: u64) {
        self.with(|sessions| shed(sessions, backlog, bytes));
    }
}
