//! Persistent messages and durable subscriptions, kept through crashes.
//!
//! Each message is stored once, in a log of segment files, with the durables that it is for. The
//! durables and their acknowledgements are in a separate catalog. One thread does all the disk
//! work: apart from [`Journal::open`] and [`Journal::close`], no call touches the disk or waits
//! for it. Callbacks run on that thread with no lock held.

mod acks;
mod catalog;
mod commit;
mod feed;
mod folder;
mod log;
mod reader;
mod reclaim;
mod record;
mod recover;
#[cfg(any(test, fuzzing))]
pub mod simulated;
mod state;
#[cfg(test)]
mod tests;
mod worker;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use self::catalog::Entry;
use self::folder::{Folder, RealFolder};
pub use self::reader::{Next, Reader};
use self::recover::Recovered;
use self::state::{Durable, Shared};
use self::worker::{Chores, OnSynced, Worker};
use super::disk::DiskBudget;

/// The format of the segment files and of the catalog.
const VERSION: u32 = 1;
const SEGMENT_SIZE: u64 = 8 << 20;
const MAX_BODY_BYTES: usize = 2 << 30;

pub const MAX_DURABLES: usize = 10_000;
pub const MAX_NAME_BYTES: usize = 255;
/// With this much waiting for the disk, [`Journal::append`] refuses.
pub const MAX_PENDING_BYTES: usize = 64 << 20;

/// A message's place in the journal's order. The first is 1.
pub type Position = u64;

/// Never used twice, so a new durable does not inherit from a deleted one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DurableId(u64);

#[derive(Clone, Debug, PartialEq)]
pub struct DurableInfo {
    pub id: DurableId,
    pub name: String,
    pub owner: String,
    pub pattern: String,
    /// Synced and not acknowledged.
    pub backlog: u64,
    /// When the oldest of those was appended.
    pub oldest_unix_ms: Option<u64>,
}

/// Bad bytes in the middle of a file. It is logged, and the file is kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Damage {
    pub file: PathBuf,
    pub offset: u64,
}

/// Counts since the journal was opened, and one gauge.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub stored: u64,
    pub syncs: u64,
    /// Appends that got an error, at once or later.
    pub refused: u64,
    pub acknowledged: u64,
    pub redelivered: u64,
    /// Messages that subscribers were told are lost.
    pub lost: u64,
    pub damaged: u64,
    pub disk_errors: u64,
    pub pending_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot open the journal at {0:?}: {1}")]
    Io(PathBuf, io::Error),
    #[error(
        "{0:?} has format version {1}, from a newer Tickwell; this one reads version {VERSION}"
    )]
    NewerFormat(PathBuf, u32),
    #[error(
        "the list of durables is damaged or missing in both {:?} and {:?}; restore a backup, or move their folder away to start without durables",
        .0[0], .0[1]
    )]
    NoCatalog([PathBuf; 2]),
}

impl OpenError {
    fn unless_known(version: Option<u32>, file: PathBuf) -> Result<(), Self> {
        version
            .filter(|&version| version > VERSION)
            .map_or(Ok(()), |newer| Err(Self::NewerFormat(file, newer)))
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CreateError {
    #[error("a durable's name must have 1 to {MAX_NAME_BYTES} bytes")]
    BadName,
    #[error("a durable of that name exists")]
    Exists,
    #[error("there are already {MAX_DURABLES} durables")]
    TooMany,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AppendError {
    #[error("no room for persistent messages: max_disk is reached or the disk is full")]
    DiskFull,
    #[error("too many persistent messages are waiting for the disk")]
    Busy,
    #[error("the message is too large to store")]
    TooLarge,
    #[error("the journal could not be written: {0}")]
    Io(io::ErrorKind),
    #[error("the broker is shutting down")]
    Closed,
}

impl AppendError {
    /// The stable code that a publisher is given.
    pub fn code(&self) -> &'static str {
        match self {
            Self::DiskFull => "disk-full",
            Self::Busy => "busy",
            Self::TooLarge => "too-large",
            Self::Io(_) => "disk-error",
            Self::Closed => "shutting-down",
        }
    }
}

/// `T` is whatever the caller needs in order to answer a publisher.
pub struct Journal<T> {
    shared: Arc<Shared>,
    tokens: Arc<Mutex<Vec<T>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<T: Send + 'static> Journal<T> {
    /// Opens or makes the journal in `dir`. `on_synced` gets each accepted append's token once, in
    /// order. `on_damage` hears of what recovery finds before this returns, and of the rest later.
    pub fn open(
        dir: &Path,
        budget: Arc<DiskBudget>,
        on_synced: impl FnMut(Vec<(T, Result<(), AppendError>)>) + Send + 'static,
        on_damage: impl FnMut(Damage) + Send + 'static,
    ) -> Result<Self, OpenError> {
        let failed = |error| OpenError::Io(dir.to_owned(), error);
        let folder = Box::new(RealFolder::new(dir).map_err(failed)?);
        let (journal, worker) =
            Self::assemble(folder, SEGMENT_SIZE, budget, Box::new(on_synced), Box::new(on_damage))?;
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
        on_synced: OnSynced<T>,
        on_damage: Box<dyn FnMut(Damage) + Send>,
    ) -> Result<(Self, Worker<T>), OpenError> {
        let Recovered { log, copies, saved, state } =
            recover::recover(folder, segment_size, budget)?;
        let shared = Arc::new(Shared { state: Mutex::new(state), work: Condvar::new() });
        let journal = Self { shared, tokens: Arc::default(), thread: Mutex::new(None) };
        let mut worker = Worker {
            shared: journal.shared.clone(),
            tokens: journal.tokens.clone(),
            on_synced,
            on_damage,
            log,
            copies,
            saved,
            unsaved: None,
            to_wake: Vec::new(),
            chores: Chores::at_start(Instant::now()),
        };
        worker.report_damage();
        Ok((journal, worker))
    }

    /// Stores what was appended, saves the acknowledgements and waits for the thread to end.
    pub fn close(&self) {
        self.shared.state.lock().is_closed = true;
        self.shared.work.notify_one();
        let thread = self.thread.lock().take();
        // A callback may hold the last reference, and a thread cannot wait for itself.
        let thread = thread.filter(|thread| thread.thread().id() != std::thread::current().id());
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the journal's thread had failed");
        }
    }

    pub fn stats(&self) -> Stats {
        self.shared.state.lock().stats
    }

    /// The memory held by appends that have not been answered.
    pub fn pending_bytes(&self) -> usize {
        self.shared.state.lock().stats.pending_bytes
    }

    /// Oldest first.
    pub fn durables(&self) -> Vec<DurableInfo> {
        let state = self.shared.state.lock();
        let describe = |(&id, durable): (&DurableId, &Durable)| DurableInfo {
            id,
            name: durable.entry.name.clone(),
            owner: durable.entry.owner.clone(),
            pattern: durable.entry.pattern.clone(),
            backlog: durable.backlog(),
            oldest_unix_ms: durable.oldest_ms(),
        };
        let mut durables: Vec<_> = state.durables.iter().map(describe).collect();
        durables.sort_unstable_by_key(|durable| durable.id);
        durables
    }

    /// The durable can be appended to at once. It is synced before any later append is confirmed.
    pub fn create(&self, name: &str, owner: &str, pattern: &str) -> Result<DurableId, CreateError> {
        let mut state = self.shared.state.lock();
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(CreateError::BadName);
        } else if state.durables.values().any(|durable| durable.entry.name == name) {
            return Err(CreateError::Exists);
        } else if state.durables.len() >= MAX_DURABLES {
            return Err(CreateError::TooMany);
        }
        let id = DurableId(state.next_id);
        let entry = Entry {
            name: name.into(),
            owner: owner.into(),
            pattern: pattern.into(),
            ..Entry::default()
        };
        state.next_id += 1;
        state.durables.insert(id, Durable::new(entry));
        state.must_save = true;
        self.shared.work.notify_one();
        Ok(id)
    }

    /// Forgets a durable and its backlog. That is synced before any later append is confirmed.
    pub fn delete(&self, id: DurableId) {
        let mut state = self.shared.state.lock();
        let feed = state.detach(id);
        if state.durables.remove(&id).is_some() {
            (state.must_save, state.has_released) = (true, true);
        }
        drop(state);
        drop(feed);
        self.shared.work.notify_one();
    }

    /// Queues a message for `durables`. After an error from here, `token` does not come back.
    ///
    /// With no durable nothing is written, but the token still comes back in its turn, which also
    /// tells that earlier calls to `create` and `delete` are synced.
    pub fn append(
        &self,
        durables: &[DurableId],
        body: &[u8],
        now_unix_ms: u64,
        token: T,
    ) -> Result<Position, AppendError> {
        let state = &mut *self.shared.state.lock();
        let refusals = [
            (state.is_closed, AppendError::Closed),
            (body.len() > MAX_BODY_BYTES, AppendError::TooLarge),
            (state.stats.pending_bytes >= MAX_PENDING_BYTES, AppendError::Busy),
        ];
        if let Some((_, refusal)) = refusals.into_iter().find(|refusal| refusal.0) {
            state.stats.refused += 1;
            return Err(refusal);
        }
        state.last_appended += 1;
        let (position, batch) = (state.last_appended, &mut state.batch);
        let mut addresses = SmallVec::<[_; 8]>::new();
        for &id in durables {
            let Some(durable) = state.durables.get_mut(&id) else { continue };
            if std::mem::replace(&mut durable.last_queued, position) != position {
                addresses.push((id, 0));
            }
            if durable.first_queued.is_none() {
                durable.first_queued = Some(position);
                batch.durables.push(id);
            }
        }
        let start = batch.records.len();
        if !addresses.is_empty() {
            record::put(&mut batch.records, position, now_unix_ms, &addresses, body);
        }
        batch.appends.push((position, batch.records.len()));
        let cost = batch.records.len() - start + size_of::<(Position, usize, T)>();
        batch.cost += cost;
        state.stats.pending_bytes += cost;
        self.tokens.lock().push(token);
        self.shared.work.notify_one();
        Ok(position)
    }

    /// Starts at the oldest unacknowledged message, taking over from any earlier reader.
    pub fn attach(&self, id: DurableId, wake: Arc<dyn Fn() + Send + Sync>) -> Reader {
        Reader::attach(self.shared.clone(), id, wake)
    }
}

impl<T> Drop for Journal<T> {
    fn drop(&mut self) {
        self.close();
    }
}
