//! What callers give to the journal and get from it.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::clock::Millis;

/// The format of the segment files and of the catalog. Every file of version 1 is valid in it.
pub const VERSION: u32 = 2;

pub const MAX_DURABLES: usize = 10_000;
pub const MAX_NAME_BYTES: usize = 1024;
/// With this much waiting for the disk, an append is refused.
pub const MAX_PENDING_BYTES: usize = 64 << 20;
/// The durable that takes dead letters. The journal makes it when the first one comes.
pub const DEAD_QUEUE: &str = "$QUEUE.dead";

/// A message's place in the journal's order. The first is 1.
pub type Position = u64;

/// Never used twice, so a new durable does not inherit from a deleted one of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DurableId(pub u64);

/// What ends a durable, apart from deleting it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Lifetime {
    #[default]
    Unlimited,
    UntilRestart,
    /// A restart ends it too.
    UntilLastMember,
}

impl Lifetime {
    pub fn is_unlimited(&self) -> bool {
        *self == Self::Unlimited
    }
}

/// What is fixed when a durable is made. The journal keeps the texts, and reads only the name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub owner: String,
    pub pattern: String,
    /// A JMS selector that its messages match.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    #[serde(default, skip_serializing_if = "Lifetime::is_unlimited")]
    pub lifetime: Lifetime,
}

impl Definition {
    /// A queue belongs to nobody, and is named after its subject.
    pub fn queue(subject: &str, lifetime: Lifetime) -> Self {
        Self { name: subject.into(), pattern: subject.into(), lifetime, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DurableInfo {
    pub id: DurableId,
    pub definition: Definition,
    /// Synced and not acknowledged.
    pub backlog: u64,
    /// When the oldest of those was appended.
    pub oldest_unix_ms: Option<Millis>,
    /// The part of the backlog that members hold.
    pub unacknowledged: usize,
    /// Not counting browsers.
    pub members: usize,
    /// How many of its messages have ever been moved to [`DEAD_QUEUE`].
    pub dead_letters: u64,
}

/// Bad bytes in the middle of a file. It is logged, and the file is kept.
#[derive(Clone, Debug, PartialEq)]
pub struct Damage {
    pub file: PathBuf,
    pub offset: u64,
}

/// Why a message was moved to [`DEAD_QUEUE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadReason {
    MaxDeliveries,
    /// A subscriber said that it can never be handled.
    Rejected,
}

/// A message on its way to [`DEAD_QUEUE`].
pub struct DeadLetter<'a> {
    pub body: &'a [u8],
    /// The name of the durable that it leaves.
    pub from: &'a str,
    pub reason: DeadReason,
}

/// Counts since the journal was opened.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub stored: u64,
    pub syncs: u64,
    /// Appends that got an error, at once or later.
    pub refused: u64,
    pub duplicates: u64,
    pub acknowledged: u64,
    pub redelivered: u64,
    /// Once for each durable that a message expired in.
    pub expired: u64,
    pub dead_letters: u64,
    /// Messages that subscribers were told are lost.
    pub lost: u64,
    pub damaged: u64,
    pub disk_errors: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot open the journal at {0:?}: {1}")]
    Io(PathBuf, io::Error),
    #[error(
        "{0:?} has format version {1}, from a newer Tickwell; this one reads versions up to {VERSION}"
    )]
    NewerFormat(PathBuf, u32),
    #[error(
        "the list of durables is damaged or missing in both {:?} and {:?}; restore a backup, or move their folder away to start without durables",
        .0[0], .0[1]
    )]
    NoCatalog([PathBuf; 2]),
}

impl OpenError {
    pub(super) fn unless_known(version: Option<u32>, file: PathBuf) -> Result<(), Self> {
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
    Exists(DurableId),
    #[error("there are already {MAX_DURABLES} durables and queues")]
    TooMany,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AppendError {
    #[error("no room for persistent messages: max_disk is reached or the disk is full")]
    DiskFull,
    /// Only with [`WhenFull::Wait`]. The number is for `Journal::flush`.
    #[error("no room until acknowledged messages have been cleared away")]
    NeedsRoom(u64),
    #[error("too many persistent messages are waiting for the disk")]
    Busy,
    #[error("durables.max_ids message ids are being remembered")]
    TooManyIds,
    #[error("the message is too large to store")]
    TooLarge,
    #[error("the journal could not be written: {0}")]
    Io(io::ErrorKind),
    /// These three are the bus's, for a replicated message.
    #[error("the bus's JetStream is not available: {0}")]
    Unavailable(String),
    #[error("the bus's JetStream has no room: {0}")]
    BusFull(String),
    #[error("there is no such temporary queue")]
    NoQueue,
    #[error("the broker is shutting down")]
    Closed,
}

impl AppendError {
    /// The stable code that a publisher is given.
    pub fn code(&self) -> &'static str {
        match self {
            Self::DiskFull | Self::NeedsRoom(_) | Self::BusFull(_) => "disk-full",
            Self::Unavailable(_) => "unavailable",
            Self::NoQueue => "not-found",
            Self::Busy | Self::TooManyIds => "busy",
            Self::TooLarge => "too-large",
            Self::Io(_) => "disk-error",
            Self::Closed => "shutting-down",
        }
    }
}

/// What an append does if it does not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    /// Fails with [`AppendError::NeedsRoom`] if some space might be freed.
    Wait,
    Refuse,
    /// For moving a message, whose old copy is about to be freed.
    Exceed,
}

/// The journal just after an append.
#[derive(Clone, Copy, Debug)]
pub struct Appended {
    /// The memory held by appends that have not been answered.
    pub pending_bytes: usize,
}

impl Appended {
    /// Whether so much waits for the disk that publishers should wait too.
    pub fn is_behind(self) -> bool {
        self.pending_bytes > 6 << 20
    }
}

/// What became of an append.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Accepted {
    /// The durables that it is stored for.
    pub durables: usize,
    /// Its id is known, so it is not stored again.
    pub is_duplicate: bool,
}
