//! The journal's thread, which does all of its disk work. Each [`Worker::step`] is given the time,
//! so a simulation can drive it without the thread.

use std::io;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::catalog::{Catalog, Changes};
use super::commit;
use super::copies::Copies;
use super::intake::Batch;
use super::lane::LaneId;
use super::log::{Log, Place};
use super::lookup::Lookup;
use super::member::Ended;
use super::reading::{LabelDead, Reads};
use super::reclaim::{Needs, PATIENCE, Reclaimed, Urgency};
use super::record::Address;
use super::state::{Shared, State};
use super::types::{Accepted, AppendError, Damage, DeadReason, DurableId};
use crate::clock::{self, Millis};
use crate::store::disk::Use;

/// How long acknowledgements gather before they are saved, and the pause before a retry.
const SAVE_DELAY: Millis = 200;
/// Freeing space and searching for expired messages each wait this long for the work to gather.
const CHORE_PAUSE: Millis = 100;
/// So that many subscribers catching up do not hold confirmations back.
const READS_PER_STEP: usize = 4;
const BURIALS_PER_STEP: usize = 256;
/// No more dead letters join a batch once it holds this much.
const BURIAL_BYTES: usize = 4 << 20;
const ERROR_LOG_INTERVAL: Millis = 10_000;

/// The answers to a batch's appends, each with its caller's token.
pub type Answers<T> = Vec<(T, Result<Accepted, AppendError>)>;

/// How the journal's thread calls its owner. It holds no lock meanwhile.
pub struct Callbacks<T> {
    /// Gets each accepted append's token once, in order.
    pub on_synced: Box<dyn FnMut(Answers<T>) + Send>,
    /// Hears of what recovery finds before the journal is open, and of the rest later.
    pub on_damage: Box<dyn FnMut(Damage) + Send>,
    pub label_dead: LabelDead,
}

pub struct Worker<T> {
    pub shared: Arc<Shared>,
    /// Those of the filling batch. Locked only while the state is.
    pub tokens: Arc<Mutex<Vec<T>>>,
    pub callbacks: Callbacks<T>,
    pub log: Log,
    pub lookup: Lookup,
    pub copies: Copies,
    pub saved: Catalog,
    /// Why a catalog that had to be saved is not. Meanwhile nothing is confirmed.
    pub unsaved: Option<io::ErrorKind>,
    pub chores: Chores,
}

/// Work that is put off. With none of it, and no request, the thread sleeps for good.
#[derive(Default)]
pub struct Chores {
    save_at: Option<Millis>,
    reclaim_at: Option<Millis>,
    sweep_at: Option<Millis>,
    retry_at: Option<Millis>,
    failed_reads: Vec<(DurableId, LaneId)>,
    failed_burials: Vec<(Address, DeadReason)>,
    error_logged_at: Option<Millis>,
}

impl Chores {
    pub fn at_start(now: Millis) -> Self {
        Self { reclaim_at: Some(now), sweep_at: Some(now), ..Self::default() }
    }
}

fn take_if_due(deadline: &mut Option<Millis>, now: Millis) -> bool {
    deadline.take_if(|at| *at <= now).is_some()
}

fn bring_forward(deadline: &mut Option<Millis>, to: Millis) {
    *deadline = Some(deadline.map_or(to, |at| at.min(to)));
}

fn is_lack_of_space(kind: io::ErrorKind) -> bool {
    matches!(kind, io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl<T> Worker<T> {
    pub fn run(mut self) {
        while self.step(clock::now()) {
            let mut state = self.shared.state.lock();
            match self.next_due(&state).map(|due| due.saturating_sub(clock::now())) {
                Some(0) => {}
                Some(wait) => {
                    _ = self.shared.work.wait_for(&mut state, Duration::from_millis(wait))
                }
                None => self.shared.work.wait(&mut state),
            }
        }
    }

    /// When the next step has something to do.
    pub fn next_due(&self, state: &State) -> Option<Millis> {
        let Chores { save_at, reclaim_at, sweep_at, retry_at, .. } = self.chores;
        if state.has_work() || (state.agenda.is_dirty && save_at.is_none()) {
            return Some(0);
        }
        let timer = state.agenda.timers.first().map(|timer| timer.0);
        let ids_end = state.intake.ids.last_end_ms;
        [save_at, reclaim_at, sweep_at, retry_at, timer, ids_end].into_iter().flatten().min()
    }

    /// Does what is due, and says whether the journal is still open.
    pub fn step(&mut self, now: Millis) -> bool {
        self.run_timers(now);
        self.bury(now);
        let (batch, tokens, must_save, is_closed) = self.take_requests();
        let must_save = must_save || (self.unsaved.is_some() && !batch.answers.is_empty());
        if take_if_due(&mut self.chores.save_at, now) || must_save {
            self.save(must_save, now);
        }
        if !batch.answers.is_empty() {
            self.commit(batch, tokens, now);
        }
        if is_closed {
            self.finish(now);
            return false;
        }
        self.read_ahead(now);
        self.deal(now);
        if take_if_due(&mut self.chores.sweep_at, now) {
            self.sweep(now);
        }
        if take_if_due(&mut self.chores.reclaim_at, now) {
            self.reclaim(Urgency::Routine, now);
        }
        self.report_damage();
        if self.shared.state.lock().agenda.is_dirty {
            self.chores.save_at.get_or_insert(now + SAVE_DELAY);
        }
        true
    }

    fn run_timers(&mut self, now: Millis) {
        let state = &mut *self.shared.state.lock();
        let agenda = &mut state.agenda;
        if take_if_due(&mut self.chores.retry_at, now) {
            agenda.hungry.extend(self.chores.failed_reads.drain(..));
            agenda.to_bury.extend(self.chores.failed_burials.drain(..));
        }
        while let Some(&(due, id)) = agenda.timers.first()
            && due <= now
        {
            agenda.timers.pop_first();
            if let Some(durable) = state.durables.get_mut(&id) {
                durable.on_timer(now, agenda);
            }
        }
        state.intake.ids.tidy(now);
    }

    fn take_requests(&self) -> (Batch, Vec<T>, bool, bool) {
        let mut state = self.shared.state.lock();
        let batch = take(&mut state.intake.batch);
        for id in &batch.durables {
            if let Some(durable) = state.durables.get_mut(id) {
                durable.first_writing = durable.first_queued.take();
            }
        }
        (batch, take(&mut *self.tokens.lock()), take(&mut state.agenda.must_save), state.is_closed)
    }

    /// Stores a batch and answers each of its appends.
    fn commit(&mut self, mut batch: Batch, tokens: Vec<T>, now: Millis) {
        let stored = match self.unsaved.or(batch.failure) {
            Some(kind) => Err(kind),
            None => {
                let stored = commit::store(&mut batch, &self.shared, &mut self.log);
                self.checked("write the journal", stored, now)
            }
        };
        let newest = self.log.segments.values().next_back();
        if let Some(expiry) = newest.and_then(|segment| segment.expires_ms) {
            bring_forward(&mut self.chores.sweep_at, expiry.max(now + CHORE_PAUSE));
        }
        let wanted_room = batch.wanted_room;
        let mut state = self.shared.state.lock();
        if let Err(kind) = stored {
            let error = AppendError::Io(kind);
            self.chores.failed_burials.extend(commit::undo(&mut state, &mut batch, &error, now));
            self.chores.retry_at.get_or_insert(now + SAVE_DELAY);
            if self.unsaved.is_some() {
                batch.answers.iter_mut().for_each(|answer| answer.failure = Some(error.clone()));
            }
        }
        let results = commit::conclude(&mut state, batch);
        drop(state);
        if wanted_room > 0 {
            self.make_room(wanted_room, now);
        }
        (self.callbacks.on_synced)(tokens.into_iter().zip(results).collect());
    }

    fn finish(&mut self, now: Millis) {
        let mut state = self.shared.state.lock();
        let in_use = state.durables.iter().filter(|(_, durable)| durable.feed.takers > 0);
        let in_use: Vec<_> = in_use.map(|(&id, _)| id).collect();
        in_use.into_iter().for_each(|id| state.mark_changed(id));
        let is_stale = state.agenda.is_dirty;
        drop(state);
        if is_stale {
            self.save(true, now);
        }
        let closed = self.log.close_tail();
        self.checked("close the journal", closed, now).ok();
    }

    /// Counts a failure, and logs it unless one just was.
    fn checked<R>(
        &mut self,
        action: &str,
        result: io::Result<R>,
        now: Millis,
    ) -> Result<R, io::ErrorKind> {
        result.map_err(|error| {
            self.shared.state.lock().agenda.stats.disk_errors += 1;
            if self.chores.error_logged_at.is_none_or(|at| now >= at + ERROR_LOG_INTERVAL) {
                self.chores.error_logged_at = Some(now);
                tracing::error!(folder = ?self.log.folder.path(""), %error, "cannot {action}");
            }
            error.kind()
        })
    }

    fn save(&mut self, is_required: bool, now: Millis) {
        let mut state = self.shared.state.lock();
        let changes = state.take_changes();
        let has_released = take(&mut state.agenda.has_released);
        drop(state);
        self.chores.save_at = None;

        let ids: Vec<_> = changes.durables.keys().copied().collect();
        let (whole, is_any_saved) = self.write_catalog(changes);
        let whole = self.checked("save the durables", whole, now);
        if whole.is_ok() || is_required {
            self.unsaved = whole.err();
        }
        let mut state = self.shared.state.lock();
        state.intake.is_catalog_full = self.unsaved.is_some_and(is_lack_of_space);
        if is_any_saved {
            ids.iter().for_each(|&id| adopt(&mut state, &self.saved, id));
            if has_released {
                state.intake.is_squeezed_dry = false;
                bring_forward(&mut self.chores.reclaim_at, now + CHORE_PAUSE);
            }
        }
        let Err(kind) = whole else { return };
        state.agenda.has_released |= has_released;
        state.agenda.save_soon();
        let mut orphans = Vec::new();
        for id in ids {
            state.mark_changed(id);
            // Its subscribers would wait for `start` as long as the disk stays as it is.
            if state.durables.get(&id).is_some_and(|durable| !durable.is_saved) {
                orphans.extend(state.delete(id));
                // What was accepted for it must not be confirmed.
                self.unsaved = Some(kind);
                state.intake.batch.fail_if_for(id, kind);
            }
        }
        drop(state);
        let error =
            if is_lack_of_space(kind) { AppendError::DiskFull } else { AppendError::Io(kind) };
        let refused = Ended::Refused { code: error.code(), reason: error.to_string() };
        orphans.into_iter().for_each(|orphan| orphan.end(refused.clone()));
    }

    /// Saves `changes`, or failing that what fits of them. The flag says whether either was done.
    fn write_catalog(&mut self, changes: Changes) -> (io::Result<()>, bool) {
        let appended = self.copies.append(&changes);
        if matches!(appended, Ok(true)) {
            self.saved.apply(changes);
            return (Ok(()), true);
        }
        let mut catalog = self.saved.clone();
        catalog.apply(changes);
        let whole = appended.and_then(|_| self.copies.save(&*self.log.folder, &catalog, true));
        if whole.is_err() {
            catalog = catalog.within(&self.saved);
            if self.copies.save(&*self.log.folder, &catalog, false).is_err() {
                return (whole, false);
            }
        }
        self.saved = catalog;
        (whole, true)
    }

    /// Frees what can be freed, until there is room for `bytes`.
    fn make_room(&mut self, bytes: u64, now: Millis) {
        if self.shared.state.lock().agenda.has_released {
            self.save(false, now);
        }
        while !self.log.budget.has_room(Use::Durable, bytes) {
            if !self.reclaim(Urgency::OutOfSpace, now) {
                self.shared.state.lock().intake.is_squeezed_dry = true;
                return;
            }
        }
    }

    /// Says whether there may be more to do at once.
    fn reclaim(&mut self, urgency: Urgency, now: Millis) -> bool {
        let id_window_ms = self.shared.state.lock().intake.ids.limits.window_ms;
        let outcome = self.log.reclaim(Needs { saved: &self.saved, id_window_ms, now }, urgency);
        let outcome = self.checked("free journal space", outcome, now);
        let has_moved = !matches!(outcome, Ok(Reclaimed::Done(_)));
        self.lookup.forget(&self.log, has_moved);
        if has_moved {
            let mut state = self.shared.state.lock();
            let feeds = state.durables.values_mut().map(|durable| &mut durable.feed);
            for lane in feeds.flat_map(|feed| feed.lanes.values_mut()) {
                lane.place = Place::default();
            }
        }
        self.chores.reclaim_at = match outcome {
            Ok(Reclaimed::Done(later)) if urgency == Urgency::Routine => later,
            Ok(_) => Some(now),
            Err(_) => Some(now + PATIENCE),
        };
        outcome == Ok(Reclaimed::Again)
    }

    fn reads(&mut self) -> Reads<'_> {
        Reads { shared: &self.shared, log: &mut self.log, lookup: &mut self.lookup }
    }

    fn read_ahead(&mut self, now: Millis) {
        for _ in 0..READS_PER_STEP {
            let hungry = self.shared.state.lock().agenda.hungry.pop_front();
            let Some((id, lane)) = hungry else { break };
            let result = self.reads().fill(id, lane);
            if self.checked("read the journal", result, now).is_err() {
                self.chores.failed_reads.push((id, lane));
                self.chores.retry_at.get_or_insert(now + SAVE_DELAY);
            }
        }
    }

    fn bury(&mut self, now: Millis) {
        for _ in 0..BURIALS_PER_STEP {
            let burial = self.shared.state.lock().agenda.to_bury.pop_front();
            let Some((address, reason)) = burial else { break };
            let mut reads =
                Reads { shared: &self.shared, log: &mut self.log, lookup: &mut self.lookup };
            let result = reads.bury(address, reason, &mut self.callbacks.label_dead, now);
            if self.checked("read a dead letter", result, now).is_err() {
                self.chores.failed_burials.push((address, reason));
                self.chores.retry_at.get_or_insert(now + SAVE_DELAY);
            }
            if self.shared.state.lock().intake.batch.cost >= BURIAL_BYTES {
                break;
            }
        }
    }

    /// Sweeps the segment whose turn came first, and plans the next sweep.
    fn sweep(&mut self, now: Millis) {
        let first = |log: &Log| {
            log.segments.iter().filter_map(|(&key, segment)| Some((segment.expires_ms?, key))).min()
        };
        if let Some((_, key)) = first(&self.log).filter(|&(due, _)| due <= now) {
            let result = self.reads().sweep(key, now);
            self.checked("search the journal for expired messages", result, now).ok();
        }
        self.chores.sweep_at = first(&self.log).map(|(due, _)| due.max(now + CHORE_PAUSE));
    }

    fn deal(&mut self, now: Millis) {
        let mut woken = Vec::new();
        let mut guard = self.shared.state.lock();
        let state = &mut *guard;
        for id in take(&mut state.agenda.to_deal) {
            if let Some(durable) = state.durables.get_mut(&id) {
                durable.feed.deal(now, &mut woken);
                durable.set_timer(&mut state.agenda);
            }
        }
        drop(guard);
        woken.into_iter().for_each(|subscriber| subscriber.wake());
    }

    pub fn report_damage(&mut self) {
        self.shared.state.lock().agenda.stats.damaged += self.log.damage.len() as u64;
        for damage in self.log.damage.drain(..) {
            tracing::error!(file = ?damage.file, offset = damage.offset, "the journal is damaged; the file is kept");
            (self.callbacks.on_damage)(damage);
        }
    }
}

/// Lets a durable's members go as far as the newly saved catalog allows.
fn adopt(state: &mut State, saved: &Catalog, id: DurableId) {
    let Some((durable, entry)) = state.durables.get_mut(&id).zip(saved.durables.get(&id)) else {
        return;
    };
    durable.is_saved = true;
    durable.progress.may_send_below = entry.sent;
    if !durable.feed.members.is_empty() {
        state.agenda.to_deal.push(id);
    }
}
