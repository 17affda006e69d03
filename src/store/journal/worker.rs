//! The journal's thread, which does all of its disk work. Each [`Worker::step`] is given the time,
//! so a simulation can drive it without the thread.

use std::io;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::catalog::{Catalog, Copies};
use super::feed::Place;
use super::log::Log;
use super::reclaim::{Outcome, PATIENCE, Urgency};
use super::state::{Batch, Durable, Shared};
use super::{AppendError, Damage, DurableId};

/// How long acknowledgements gather before they are saved, and the pause before a retry.
const SAVE_DELAY: Duration = Duration::from_millis(200);
/// So that many subscribers catching up do not hold confirmations back.
const READS_PER_STEP: usize = 4;
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);

pub type OnSynced<T> = Box<dyn FnMut(Vec<(T, Result<(), AppendError>)>) + Send>;

pub struct Worker<T> {
    pub shared: Arc<Shared>,
    /// Those of the filling batch. Locked only while the state is.
    pub tokens: Arc<Mutex<Vec<T>>>,
    pub on_synced: OnSynced<T>,
    pub on_damage: Box<dyn FnMut(Damage) + Send>,
    pub log: Log,
    pub copies: Copies,
    pub saved: Catalog,
    /// Why a catalog that had to be saved is not. Meanwhile nothing is confirmed.
    pub unsaved: Option<AppendError>,
    pub to_wake: Vec<DurableId>,
    pub chores: Chores,
}

/// Work that is put off. With none of it, and no request, the thread sleeps for good.
#[derive(Default)]
pub struct Chores {
    save_at: Option<Instant>,
    reclaim_at: Option<Instant>,
    reread_at: Option<Instant>,
    failed_reads: Vec<DurableId>,
    /// Nothing can be freed until more is acknowledged.
    is_squeezed_dry: bool,
    error_logged_at: Option<Instant>,
}

impl Chores {
    pub fn at_start(now: Instant) -> Self {
        Self { reclaim_at: Some(now), ..Self::default() }
    }

    pub fn next_at(&self) -> Option<Instant> {
        [self.save_at, self.reclaim_at, self.reread_at].into_iter().flatten().min()
    }
}

fn take_if_due(deadline: &mut Option<Instant>, now: Instant) -> bool {
    deadline.take_if(|at| *at <= now).is_some()
}

impl<T> Worker<T> {
    pub fn run(mut self) {
        while self.step(Instant::now()) {
            let mut state = self.shared.state.lock();
            if state.has_work() || (state.is_dirty && self.chores.save_at.is_none()) {
                continue;
            }
            match self.chores.next_at() {
                Some(deadline) => drop(self.shared.work.wait_until(&mut state, deadline)),
                None => self.shared.work.wait(&mut state),
            }
        }
    }

    /// Does what is due, and says whether the journal is still open.
    pub fn step(&mut self, now: Instant) -> bool {
        let (batch, tokens, must_save, is_closed) = self.take_requests();
        let must_save = must_save || (self.unsaved.is_some() && !tokens.is_empty());
        if take_if_due(&mut self.chores.save_at, now) || must_save {
            self.save(must_save, now);
        }
        if !tokens.is_empty() {
            self.commit(batch, tokens, now);
        }
        if is_closed {
            self.finish(now);
            return false;
        }
        self.read_ahead(now);
        self.wake_readers();
        if take_if_due(&mut self.chores.reclaim_at, now) {
            self.reclaim(Urgency::Routine, now);
        }
        self.report_damage();
        if self.shared.state.lock().is_dirty {
            self.chores.save_at.get_or_insert(now + SAVE_DELAY);
        }
        true
    }

    fn take_requests(&self) -> (Batch, Vec<T>, bool, bool) {
        let mut state = self.shared.state.lock();
        let batch = take(&mut state.batch);
        for &id in &batch.durables {
            state
                .durables
                .entry(id)
                .and_modify(|durable| durable.first_writing = durable.first_queued.take());
        }
        (batch, take(&mut *self.tokens.lock()), take(&mut state.must_save), state.is_closed)
    }

    fn finish(&mut self, now: Instant) {
        let state = self.shared.state.lock();
        let is_stale = state.is_dirty || state.feeds_attached > 0;
        drop(state);
        if is_stale {
            self.save(true, now);
        }
        let closed = self.log.close_tail();
        self.checked("close the journal", closed).ok();
    }

    /// Counts a failure, logs it unless one just was, and puts it as a publisher is told it.
    pub(super) fn checked<R>(
        &mut self,
        action: &str,
        result: io::Result<R>,
    ) -> Result<R, AppendError> {
        result.map_err(|error| {
            self.shared.state.lock().stats.disk_errors += 1;
            if self.chores.error_logged_at.is_none_or(|at| at.elapsed() >= ERROR_LOG_INTERVAL) {
                self.chores.error_logged_at = Some(Instant::now());
                tracing::error!(folder = ?self.log.folder.path(""), %error, "cannot {action}");
            }
            match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => AppendError::DiskFull,
                kind => AppendError::Io(kind),
            }
        })
    }

    fn save(&mut self, is_required: bool, now: Instant) {
        let mut state = self.shared.state.lock();
        let mut catalog = state.snapshot(self.log.salt);
        let has_released = take(&mut state.has_released);
        state.is_dirty = false;
        drop(state);
        self.chores.save_at = None;

        let whole = self.copies.save(&*self.log.folder, &catalog, true);
        if let Err(error) = self.checked("save the durables", whole) {
            let mut state = self.shared.state.lock();
            state.is_dirty = true;
            state.has_released |= has_released;
            drop(state);
            if is_required {
                self.unsaved = Some(error);
            }
            catalog = catalog.within(&self.saved);
            if self.copies.save(&*self.log.folder, &catalog, false).is_err() {
                return;
            }
        } else {
            self.unsaved = None;
        }
        self.adopt(catalog);
        if has_released {
            self.chores.is_squeezed_dry = false;
            self.chores.reclaim_at.get_or_insert(now);
        }
    }

    /// Lets subscribers go as far as a newly saved catalog allows.
    fn adopt(&mut self, catalog: Catalog) {
        let mut state = self.shared.state.lock();
        for (id, entry) in &catalog.durables {
            let Some(durable) = state.durables.get_mut(id) else { continue };
            if !durable.is_saved || durable.may_send_below != entry.sent {
                self.to_wake.push(*id);
            }
            durable.is_saved = true;
            durable.may_send_below = entry.sent;
        }
        self.saved = catalog;
    }

    /// Frees what can be freed, until there `is_enough`.
    pub(super) fn make_room(&mut self, is_enough: impl Fn() -> bool, now: Instant) {
        if self.shared.state.lock().has_released {
            self.save(false, now);
        }
        while !self.chores.is_squeezed_dry && !is_enough() {
            self.chores.is_squeezed_dry = !self.reclaim(Urgency::OutOfSpace, now);
        }
    }

    /// Says whether there may be more to do at once.
    fn reclaim(&mut self, urgency: Urgency, now: Instant) -> bool {
        let outcome = self.log.reclaim(&self.saved, urgency, now);
        let outcome = self.checked("free journal space", outcome);
        if outcome == Ok(Outcome::Again) || outcome.is_err() {
            let mut state = self.shared.state.lock();
            let feeds = state.durables.values_mut().filter_map(|durable| durable.feed.as_mut());
            feeds.for_each(|feed| feed.place = Place::default());
        }
        self.chores.reclaim_at = match outcome {
            Ok(Outcome::Done) => None,
            Ok(Outcome::Again) => Some(now),
            Ok(Outcome::Later) | Err(_) => Some(now + PATIENCE),
        };
        outcome == Ok(Outcome::Again)
    }

    fn read_ahead(&mut self, now: Instant) {
        if take_if_due(&mut self.chores.reread_at, now) {
            self.shared.state.lock().hungry.extend(self.chores.failed_reads.drain(..));
        }
        for _ in 0..READS_PER_STEP {
            let Some(id) = self.shared.state.lock().hungry.pop_front() else { break };
            let result = self.read_for(id);
            if self.checked("read the journal", result).is_err() {
                self.chores.failed_reads.push(id);
                self.chores.reread_at.get_or_insert(now + SAVE_DELAY);
            }
        }
    }

    fn read_for(&mut self, id: DurableId) -> io::Result<()> {
        let state = self.shared.state.lock();
        let Some(Durable { feed: Some(feed), .. }) = state.durables.get(&id) else { return Ok(()) };
        let (serial, cursor, place) = (feed.serial, feed.cursor, feed.place);
        let room = state.read_ahead_limit().saturating_sub(feed.ahead_bytes);
        drop(state);

        let reading = self.log.read(id, cursor, place, room)?;

        let mut state = self.shared.state.lock();
        if let Some(Durable { entry, feed: Some(feed), .. }) = state.durables.get_mut(&id)
            && feed.serial == serial
        {
            reading.messages.into_iter().for_each(|message| feed.offer(message, &entry.acks));
            feed.give_up_below(reading.complete_below.min(entry.stored), &entry.acks);
            (feed.place, feed.is_hungry) = (reading.resume, false);
            state.request_read(id);
            self.to_wake.push(id);
        }
        Ok(())
    }

    fn wake_readers(&mut self) {
        let state = self.shared.state.lock();
        let wake_of = |id| Some(state.durables.get(&id)?.feed.as_ref()?.wake.clone());
        let wakes: Vec<_> = self.to_wake.drain(..).filter_map(wake_of).collect();
        drop(state);
        wakes.into_iter().for_each(|wake| wake());
    }

    pub fn report_damage(&mut self) {
        self.shared.state.lock().stats.damaged += self.log.damage.len() as u64;
        for damage in self.log.damage.drain(..) {
            tracing::error!(file = ?damage.file, offset = damage.offset, "the journal is damaged; the file is kept");
            (self.on_damage)(damage);
        }
    }
}
