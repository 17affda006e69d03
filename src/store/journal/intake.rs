//! Accepting messages into the batch that will be written next.
//!
//! Whatever can be refused is refused here, before the caller passes the message on to anyone. So
//! the space for a record is reserved at once, and only a failing disk turns it down later.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::durable::Durable;
use super::ids::{Ids, MessageId};
use super::record::{self, Address, HEADER_SIZE, Head, MAX_ADDRESSES, SEAL_SIZE};
use super::types::{
    Accepted, AppendError, Appended, DeadReason, DurableId, MAX_PENDING_BYTES, Position, WhenFull,
};
use crate::clock::Millis;
use crate::store::disk::{DiskBudget, Use};

const MAX_BODY_BYTES: usize = 2 << 30;
/// What a batch may add to its records: a new file's header, and seals.
const BATCH_OVERHEAD: usize = HEADER_SIZE + 2 * SEAL_SIZE;
/// About the memory of an answer that is awaited.
const ANSWER_COST: usize = 192;
/// How long the file system's word on its free space is trusted.
const FREE_SPACE_MS: Millis = 10;

/// A message to be stored.
#[derive(Clone, Copy, Default)]
pub struct Append<'a> {
    /// Each at most once. Those that no longer exist are left out.
    pub durables: &'a [DurableId],
    pub body: &'a [u8],
    pub expires_ms: Option<Millis>,
    pub id: Option<MessageId>,
}

impl Append<'_> {
    fn head(&self) -> Head {
        Head { expires_ms: self.expires_ms, id: self.id, ..Head::default() }
    }

    /// The size of its record, at most.
    fn size(&self) -> usize {
        match (self.durables.len(), self.id) {
            (0, None) => 0,
            (0, Some(_)) => record::ID_RECORD_SIZE,
            (count, _) => self.head().record_size(count, self.body),
        }
    }
}

/// Messages and acknowledgements that take effect together or not at all.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    pub appends: &'a [Append<'a>],
    /// Messages that are out, and that no member holds.
    pub settles: &'a [Address],
    /// Set if the unit moves a message to the dead letters.
    pub burial: Option<DeadReason>,
    pub when_full: WhenFull,
    /// A token waits for its answer.
    pub is_awaited: bool,
}

/// What must be done for one unit once its batch is synced, or has failed.
pub struct Answer {
    pub accepted: Accepted,
    /// Its success rests on the batch being written.
    pub has_records: bool,
    /// The ids of its duplicates. Their first copies may fail yet.
    pub repeats: SmallVec<[MessageId; 1]>,
    pub failure: Option<AppendError>,
    pub is_awaited: bool,
}

/// Units that will share one sync.
#[derive(Default)]
pub struct Batch {
    pub records: Vec<u8>,
    /// Where each record ends.
    pub ends: Vec<usize>,
    pub answers: Vec<Answer>,
    pub durables: Vec<DurableId>,
    /// What its units settle, each with the reason if it is a dead letter.
    pub settles: Vec<(Address, Option<DeadReason>)>,
    /// Disk space that is counted as used until the batch has been written.
    pub reserved: u64,
    /// What it counts for in [`Intake::pending_bytes`].
    pub cost: usize,
    /// Someone waits for this much disk space to be freed.
    pub wanted_room: u64,
    /// Why it is not to be written at all.
    pub failure: Option<io::ErrorKind>,
}

impl Batch {
    /// Makes the whole batch fail if it has a message for `durable`, which could not be made.
    pub fn fail_if_for(&mut self, durable: DurableId, kind: io::ErrorKind) {
        if self.durables.contains(&durable) {
            self.failure = Some(kind);
        }
    }
}

pub struct Intake {
    pub batch: Batch,
    pub ids: Ids,
    pub last_appended: Position,
    /// The memory held by this batch and the one that is being written.
    pub pending_bytes: usize,
    /// The space that those two have reserved.
    reserved: u64,
    /// Nothing can be freed until more is acknowledged.
    pub is_squeezed_dry: bool,
    /// The catalog cannot be saved for lack of space, so no message could be confirmed.
    pub is_catalog_full: bool,
    budget: Arc<DiskBudget>,
    /// The file system's room for durable data, less what has been reserved since it was asked.
    free_bytes: u64,
    free_asked_ms: Millis,
}

impl Intake {
    pub fn new(ids: Ids, budget: Arc<DiskBudget>) -> Self {
        Self {
            batch: Batch::default(),
            ids,
            last_appended: 0,
            pending_bytes: 0,
            reserved: 0,
            is_squeezed_dry: false,
            is_catalog_full: false,
            budget,
            free_bytes: 0,
            free_asked_ms: 0,
        }
    }

    /// Adds a unit to the batch, and tells `on_accepted` what became of each of its messages.
    /// `has_released` says that acknowledgements have come since space was last freed.
    pub fn accept(
        &mut self,
        unit: Unit<'_>,
        durables: &mut HashMap<DurableId, Durable>,
        has_released: bool,
        now: Millis,
        mut on_accepted: impl FnMut(Accepted),
    ) -> Result<(), AppendError> {
        self.admit(unit, has_released, now)?;
        let records_before = self.batch.ends.len();
        let bytes_before = self.batch.records.len();
        let mut answer = Answer {
            accepted: Accepted::default(),
            has_records: false,
            repeats: SmallVec::new(),
            failure: None,
            is_awaited: unit.is_awaited,
        };
        for append in unit.appends {
            let repeated = append.id.filter(|&id| self.ids.contains(id, now));
            answer.repeats.extend(repeated);
            let accepted = match repeated {
                Some(_) => Accepted { durables: 0, is_duplicate: true },
                None => Accepted { durables: self.put(append, durables, now), is_duplicate: false },
            };
            answer.accepted.durables += accepted.durables;
            on_accepted(accepted);
        }
        answer.accepted.is_duplicate = unit.appends.len() == 1 && answer.repeats.len() == 1;
        if !unit.settles.is_empty() {
            self.put_record(Head { settles: true, ..Head::default() }, unit.settles, &[], now);
            self.batch.settles.extend(unit.settles.iter().map(|&address| (address, unit.burial)));
        }
        let batch = &mut self.batch;
        answer.has_records = batch.ends.len() > records_before;
        if answer.has_records {
            let last_start = batch.ends.iter().rev().nth(1).copied().unwrap_or(0);
            record::end_transaction(&mut batch.records[last_start..]);
        }
        batch.answers.push(answer);
        let cost = batch.records.len() - bytes_before + ANSWER_COST;
        batch.cost += cost;
        self.pending_bytes += cost;
        Ok(())
    }

    /// Checks every limit, and reserves the unit's space.
    fn admit(
        &mut self,
        unit: Unit<'_>,
        has_released: bool,
        now: Millis,
    ) -> Result<(), AppendError> {
        if unit.settles.len() > MAX_ADDRESSES {
            return Err(AppendError::TooLarge);
        }
        let mut size = 0;
        for append in unit.appends {
            match append.id {
                _ if append.body.len() > MAX_BODY_BYTES => return Err(AppendError::TooLarge),
                Some(id) if self.ids.contains(id, now) => {}
                Some(id) if !self.ids.has_room_for(id, now) => return Err(AppendError::TooManyIds),
                _ => size += append.size(),
            }
        }
        if self.pending_bytes >= MAX_PENDING_BYTES && unit.when_full != WhenFull::Exceed {
            return Err(AppendError::Busy);
        }
        // Acknowledgements alone are never refused, or a full disk could not be drained.
        let when_full = if size == 0 { WhenFull::Exceed } else { unit.when_full };
        if !unit.settles.is_empty() {
            size += Head::default().record_size(unit.settles.len(), &[]);
        }
        if size > 0 && self.batch.records.is_empty() {
            size += BATCH_OVERHEAD;
        }
        let size = size as u64;
        match when_full {
            WhenFull::Exceed => self.budget.add(Use::Durable, size),
            _ if self.reserve(size, now) => {}
            WhenFull::Wait if has_released || !self.is_squeezed_dry => {
                return Err(AppendError::NeedsRoom(size + BATCH_OVERHEAD as u64));
            }
            _ => return Err(AppendError::DiskFull),
        }
        self.batch.reserved += size;
        self.reserved += size;
        Ok(())
    }

    fn reserve(&mut self, size: u64, now: Millis) -> bool {
        if self.free_bytes < size || now >= self.free_asked_ms + FREE_SPACE_MS {
            let free = self.budget.free_for_durables(self.reserved + size);
            self.free_bytes = free.saturating_sub(self.reserved);
            self.free_asked_ms = now;
        }
        let fits = !self.is_catalog_full && self.free_bytes >= size && self.budget.reserve(size);
        if fits {
            self.free_bytes -= size;
        }
        fits
    }

    /// Adds a message's record if it needs one, and says how many durables it is for.
    fn put(
        &mut self,
        append: &Append<'_>,
        durables: &mut HashMap<DurableId, Durable>,
        now: Millis,
    ) -> usize {
        let mut addresses = SmallVec::<[Address; 8]>::new();
        for &id in append.durables {
            let Some(durable) = durables.get_mut(&id) else { continue };
            addresses.push((id, 0));
            if durable.first_queued.is_none() {
                durable.first_queued = Some(self.last_appended + 1);
                self.batch.durables.push(id);
            }
        }
        if let Some(id) = append.id {
            self.ids.insert(id, now, now);
        }
        if !addresses.is_empty() {
            self.put_record(append.head(), &addresses, append.body, now);
        } else if append.id.is_some() {
            self.put_record(Head { id: append.id, ..Head::default() }, &[], &[], now);
        }
        addresses.len()
    }

    fn put_record(&mut self, head: Head, addresses: &[Address], body: &[u8], now: Millis) {
        self.last_appended += 1;
        let head = Head { position: self.last_appended, time_ms: now, continues: true, ..head };
        record::put(&mut self.batch.records, &head, addresses, body);
        self.batch.ends.push(self.batch.records.len());
    }

    pub fn appended(&self) -> Appended {
        Appended { pending_bytes: self.pending_bytes }
    }

    /// Gives back what a batch held, now that it has been written or has failed.
    pub fn release(&mut self, batch: &Batch) {
        self.pending_bytes -= batch.cost;
        self.reserved -= batch.reserved;
        self.budget.release(Use::Durable, batch.reserved);
    }
}
