//! Persistent messages, durable subscriptions and queues, kept through crashes.
//!
//! Each message is stored once, in a log of segment files, with the durables that it is for. The
//! durables and their acknowledgements are in a separate catalog. A queue is a durable whose members
//! share it. One thread reads and writes the files: apart from [`Journal::open`] and
//! [`Journal::close`], no call waits for the disk.
//!
//! | Files | Job |
//! |---|---|
//! | `intake`, `ids`, `commit` | Accepting messages and transactions, and syncing them in batches |
//! | `reader`, `durable`, `progress`, `feed`, `lane`, `member` | Handing messages out and taking them back |
//! | `worker`, `agenda`, `reading`, `lookup`, `reclaim`, `recover` | The thread and its work |
//! | `log`, `record`, `catalog`, `copies`, `numbers`, `folder` | What is on disk |

mod agenda;
mod catalog;
mod commit;
mod copies;
mod durable;
mod feed;
mod folder;
mod ids;
mod intake;
mod lane;
mod log;
mod lookup;
mod member;
mod numbers;
mod progress;
mod reader;
mod reading;
mod reclaim;
mod record;
mod recover;
#[cfg(any(test, fuzzing))]
pub mod simulated;
mod sizes;
mod state;
#[cfg(test)]
mod tests;
mod types;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};

use self::durable::Durable;
pub use self::durable::Return;
use self::folder::{Folder, RealFolder};
pub use self::ids::{IdLimits, Ids, MessageId};
pub use self::intake::Append;
use self::intake::Unit;
pub use self::lane::Filter;
use self::lookup::Lookup;
pub use self::member::{
    AttachError, Ended, Membership, Next, Outcome, Receipt, Role, Subscriber, Taken,
};
pub use self::reader::{Held, Reader};
use self::recover::Recovered;
pub use self::sizes::{Arrears, MeanSize};
use self::state::{Shared, State};
pub use self::types::{
    Accepted, AppendError, Appended, CreateError, DEAD_QUEUE, Damage, DeadLetter, DeadReason,
    Definition, DurableId, DurableInfo, Lifetime, MAX_DURABLES, OpenError, Position, Stats,
    WhenFull,
};
pub use self::worker::{Answers, Callbacks};
use self::worker::{Chores, Worker};
use super::disk::DiskBudget;
use crate::clock::{self, Millis};

const SEGMENT_SIZE: u64 = 8 << 20;

/// `T` is whatever the caller needs in order to answer a publisher.
pub struct Journal<T> {
    shared: Arc<Shared>,
    tokens: Arc<Mutex<Vec<T>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<T: Send + 'static> Journal<T> {
    /// Opens or makes the journal in `dir`.
    pub fn open(
        dir: &Path,
        budget: Arc<DiskBudget>,
        id_limits: IdLimits,
        callbacks: Callbacks<T>,
    ) -> Result<Self, OpenError> {
        let failed = |error| OpenError::Io(dir.to_owned(), error);
        let folder = Box::new(RealFolder::new(dir).map_err(failed)?);
        let (journal, worker) =
            Self::assemble(folder, SEGMENT_SIZE, budget, id_limits, callbacks, clock::now())?;
        let thread = std::thread::Builder::new().name("journal".into()).spawn(|| worker.run());
        *journal.thread.lock() = Some(thread.map_err(failed)?);
        Ok(journal)
    }
}

impl<T> Journal<T> {
    fn assemble(
        folder: Box<dyn Folder>,
        segment_size: u64,
        budget: Arc<DiskBudget>,
        id_limits: IdLimits,
        callbacks: Callbacks<T>,
        now: Millis,
    ) -> Result<(Self, Worker<T>), OpenError> {
        let Recovered { log, copies, saved, state } =
            recover::recover(folder, segment_size, budget, id_limits, now)?;
        let shared = Arc::new(Shared { state: Mutex::new(state), work: Condvar::new() });
        let journal = Self { shared, tokens: Arc::default(), thread: Mutex::new(None) };
        let mut worker = Worker {
            shared: journal.shared.clone(),
            tokens: journal.tokens.clone(),
            callbacks,
            log,
            lookup: Lookup::default(),
            copies,
            saved,
            unsaved: None,
            chores: Chores::at_start(now),
        };
        worker.report_damage();
        Ok((journal, worker))
    }

    /// Stores what was appended, saves the acknowledgements and waits for the thread to end.
    pub fn close(&self) {
        self.shared.change(|state| state.is_closed = true);
        let thread = self.thread.lock().take();
        // A callback may hold the last reference, and a thread cannot wait for itself.
        let thread = thread.filter(|thread| thread.thread().id() != std::thread::current().id());
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the journal's thread had failed");
        }
    }

    pub fn stats(&self) -> Stats {
        self.shared.state.lock().agenda.stats
    }

    /// As [`Appended::is_behind`].
    pub fn is_behind(&self) -> bool {
        self.shared.state.lock().intake.appended().is_behind()
    }

    /// Oldest first.
    pub fn durables(&self) -> Vec<DurableInfo> {
        let mut durables: Vec<_> =
            self.shared.state.lock().durables.values().map(Durable::describe).collect();
        durables.sort_unstable_by_key(|durable| durable.id);
        durables
    }

    pub fn id_of(&self, name: &str) -> Option<DurableId> {
        self.shared.state.lock().by_name.get(name).copied()
    }

    pub fn describe(&self, name: &str) -> Option<DurableInfo> {
        let state = self.shared.state.lock();
        Some(state.durables.get(state.by_name.get(name)?)?.describe())
    }

    /// The durable can be appended to at once. It is synced before any later append is confirmed.
    pub fn create(&self, definition: Definition) -> Result<DurableId, CreateError> {
        self.shared.change(|state| state.create(definition))
    }

    /// Forgets a durable and its backlog. That is synced before any later append is confirmed.
    pub fn delete(&self, id: DurableId) {
        for subscriber in self.shared.change(|state| state.delete(id)) {
            subscriber.end(Ended::Deleted);
        }
    }

    /// The durables that have gone since the last call, for whatever reason.
    pub fn take_ended(&self) -> Vec<DurableId> {
        std::mem::take(&mut self.shared.state.lock().ended)
    }

    /// [`Self::commit`] for one message.
    #[cfg(test)]
    pub fn append(
        &self,
        append: Append<'_>,
        when_full: WhenFull,
        now: Millis,
        token: T,
    ) -> Result<(Accepted, Appended), AppendError> {
        let mut accepted = Accepted::default();
        let note = |this| accepted = this;
        let appended = self.commit(&[append], &mut Vec::new(), when_full, now, token, note)?;
        Ok((accepted, appended))
    }

    /// Queues messages and acknowledgements that a crash leaves all done or all undone. On success
    /// `held` is emptied, and `on_accepted` has heard of each message, with the journal locked.
    /// After an error from here, `token` does not come back.
    pub fn commit(
        &self,
        appends: &[Append<'_>],
        held: &mut Vec<Held>,
        when_full: WhenFull,
        now: Millis,
        token: T,
        on_accepted: impl FnMut(Accepted),
    ) -> Result<Appended, AppendError> {
        let settles: Vec<_> = held.iter().map(|held| held.address).collect();
        let unit = Unit { appends, settles: &settles, burial: None, when_full, is_awaited: true };
        let appended =
            self.shared.change(|state| self.accept(state, unit, now, token, on_accepted))?;
        held.drain(..).for_each(Held::disarm);
        Ok(appended)
    }

    fn accept(
        &self,
        state: &mut State,
        unit: Unit<'_>,
        now: Millis,
        token: T,
        on_accepted: impl FnMut(Accepted),
    ) -> Result<Appended, AppendError> {
        let State { intake, durables, agenda, .. } = state;
        let result = match state.is_closed {
            true => Err(AppendError::Closed),
            false => intake.accept(unit, durables, agenda.has_released, now, on_accepted),
        };
        match result {
            Ok(()) => self.tokens.lock().push(token),
            Err(AppendError::NeedsRoom(_)) => {}
            Err(_) => agenda.stats.refused += 1,
        }
        result.map(|()| intake.appended())
    }

    /// `token` comes back once all earlier calls are synced, and once `room` bytes are free or
    /// nothing more can be freed.
    pub fn flush(&self, room: u64, token: T) -> Result<(), AppendError> {
        let nothing = Unit {
            appends: &[],
            settles: &[],
            burial: None,
            when_full: WhenFull::Exceed,
            is_awaited: true,
        };
        self.shared.change(|state| {
            self.accept(state, nothing, 0, token, drop)?;
            state.intake.batch.wanted_room = state.intake.batch.wanted_room.max(room);
            Ok(())
        })
    }

    /// Stores a dead letter that no durable held, if there is room.
    pub fn add_dead_letter(&self, body: &[u8], now: Millis) {
        self.shared.change(|state| state.add_dead_letter(body, now));
    }

    /// Tells a member of each of `durables` that a message for it could not be stored.
    pub fn note_loss(&self, durables: &[DurableId]) {
        self.shared.change(|state| {
            for id in durables {
                if let Some(durable) = state.durables.get_mut(id) {
                    durable.note_loss(&mut state.agenda);
                }
            }
        });
    }

    /// Adds a member, which starts at the oldest message that is neither acknowledged nor held.
    pub fn attach(
        &self,
        id: DurableId,
        terms: Membership,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Reader, AttachError> {
        Reader::attach(self.shared.clone(), id, terms, subscriber)
    }
}

impl<T> Drop for Journal<T> {
    fn drop(&mut self) {
        self.close();
    }
}
