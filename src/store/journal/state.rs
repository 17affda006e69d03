//! What routing threads and the journal's thread share. Nothing here touches the disk.

use std::collections::VecDeque;

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use super::catalog::{Catalog, Entry};
use super::feed::Feed;
use super::{DurableId, Position, Stats};

/// How far past its last sent message the catalog allows a subscriber to go. After a crash that
/// many may be flagged without having been sent; in return, sending waits for no sync.
pub const SEND_ALLOWANCE: u64 = 65_536;

/// Read-ahead for all subscribers together, and the least and most for one.
const READ_AHEAD_BYTES: (usize, usize, usize) = (32 << 20, 8 << 10, 1 << 20);

pub struct Shared {
    pub state: Mutex<State>,
    /// Rouses the journal's thread.
    pub work: Condvar,
}

pub struct Durable {
    pub entry: Entry,
    pub is_saved: bool,
    /// The catalog on disk admits that messages below this number may have been sent.
    pub may_send_below: u64,
    /// Its first message in the batch that is filling, and in the one that is being written.
    pub first_queued: Option<Position>,
    pub first_writing: Option<Position>,
    pub last_queued: Position,
    pub oldest_ms: Option<u64>,
    pub feed: Option<Feed>,
}

impl Durable {
    pub fn new(entry: Entry) -> Self {
        Self {
            entry,
            is_saved: false,
            may_send_below: 0,
            first_queued: None,
            first_writing: None,
            last_queued: 0,
            oldest_ms: None,
            feed: None,
        }
    }

    pub fn backlog(&self) -> u64 {
        self.entry.acks.missing_in(0..self.entry.stored)
    }

    pub fn oldest_ms(&self) -> Option<u64> {
        let known = self.feed.as_ref().and_then(Feed::oldest_ms).or(self.oldest_ms);
        known.filter(|_| self.entry.acks.next_missing(0) < self.entry.stored)
    }
}

/// Messages that will share one sync.
#[derive(Default)]
pub struct Batch {
    pub records: Vec<u8>,
    /// Each append's position and where its record ends. One for no durable has no record.
    pub appends: Vec<(Position, usize)>,
    pub durables: Vec<DurableId>,
    /// What it counts for in [`Stats::pending_bytes`].
    pub cost: usize,
}

#[derive(Default)]
pub struct State {
    pub durables: HashMap<DurableId, Durable>,
    pub next_id: u64,
    pub batch: Batch,
    pub last_appended: Position,
    pub last_synced: Position,
    pub hungry: VecDeque<DurableId>,
    pub feeds_made: u64,
    pub feeds_attached: usize,
    /// The catalog must be saved before anything more is confirmed.
    pub must_save: bool,
    /// The catalog should be saved soon.
    pub is_dirty: bool,
    /// Saving it will free messages.
    pub has_released: bool,
    pub is_closed: bool,
    pub stats: Stats,
}

impl State {
    pub fn has_work(&self) -> bool {
        self.must_save
            || self.is_closed
            || !self.batch.appends.is_empty()
            || !self.hungry.is_empty()
    }

    pub fn read_ahead_limit(&self) -> usize {
        let (total, least, most) = READ_AHEAD_BYTES;
        (total / self.feeds_attached.max(1)).clamp(least, most)
    }

    /// Asks for a durable's next messages to be read if it is running low, and says whether it did.
    pub fn request_read(&mut self, id: DurableId) -> bool {
        let low = self.read_ahead_limit() / 2;
        let Some(Durable { entry, feed: Some(feed), .. }) = self.durables.get_mut(&id) else {
            return false;
        };
        let is_due = !feed.is_hungry && feed.cursor < entry.stored && feed.ahead_bytes < low;
        if is_due {
            feed.is_hungry = true;
            self.hungry.push_back(id);
        }
        is_due
    }

    /// Takes a durable's subscriber away. The caller drops it outside the lock, since its `wake`
    /// may own anything.
    #[must_use]
    pub fn detach(&mut self, id: DurableId) -> Option<Feed> {
        let durable = self.durables.get_mut(&id)?;
        durable.oldest_ms = durable.oldest_ms();
        let feed = durable.feed.take()?;
        self.feeds_attached -= 1;
        // Withdraws the allowance, so that what comes while nobody is there is never flagged.
        self.must_save = true;
        Some(feed)
    }

    /// The catalog to save. An allowance that it lowers is withdrawn at once.
    pub fn snapshot(&mut self, salt: u32) -> Catalog {
        let durables = self.durables.iter_mut().map(|(&id, durable)| {
            let mut entry = durable.entry.clone();
            if durable.feed.is_some() && !self.is_closed {
                entry.sent =
                    entry.sent.max(entry.acks.next_missing(0)).saturating_add(SEND_ALLOWANCE);
            }
            durable.may_send_below = durable.may_send_below.min(entry.sent);
            (id, entry)
        });
        Catalog {
            salt,
            next_id: self.next_id,
            position: self.last_synced,
            durables: durables.collect(),
        }
    }
}
