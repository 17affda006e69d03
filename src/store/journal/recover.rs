//! Opening a journal: one pass over its segments, which cuts a torn tail and notes damage.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::catalog::Catalog;
use super::copies::Copies;
use super::durable::Durable;
use super::folder::{File, Folder};
use super::ids::{IdLimits, Ids};
use super::intake::Intake;
use super::log::{Log, file_name, key_of};
use super::reclaim::REWRITE_NAME;
use super::record::{Item, Record, Scanner};
use super::state::State;
use super::types::{DurableId, OpenError, Position};
use crate::clock::Millis;
use crate::store::disk::DiskBudget;

pub struct Recovered {
    pub log: Log,
    pub copies: Copies,
    pub saved: Catalog,
    pub state: State,
}

pub fn recover(
    folder: Box<dyn Folder>,
    segment_size: u64,
    budget: Arc<DiskBudget>,
    id_limits: IdLimits,
    now: Millis,
) -> Result<Recovered, OpenError> {
    let failed = |error| OpenError::Io(folder.path(""), error);
    // A killed process may have left names that the disk does not have yet.
    let names = folder.sync().and_then(|()| folder.list()).map_err(failed)?;
    let mut keys: Vec<_> = names.iter().filter_map(|name| key_of(name)).collect();
    keys.sort_unstable();
    let (copies, saved) = Copies::load(&*folder, !keys.is_empty())?;
    let saved = match saved {
        Some(saved) => saved,
        None => {
            let random = getrandom::u32();
            let random = random.map_err(|error| failed(io::Error::other(error.to_string())))?;
            // Never 0, which would let a run of zeros pass for records. Always of ten digits, so that
            // the catalog's size, and with it a seeded simulation, does not depend on it.
            Catalog { salt: random | 1 << 31, ..Catalog::default() }
        }
    };

    let mut log = Log::new(folder, saved.salt, segment_size, budget);
    let mut replay = Replay::new(&saved, Ids::new(id_limits), now);
    for &key in &keys {
        replay.segment(&mut log, key, keys.last() == Some(&key))?;
    }
    // Whether or not a rewrite was cut short, the segments that it came from are all there.
    log.folder.remove(REWRITE_NAME).ok();
    let mut state = replay.finish(log.budget.clone());
    state.intake.last_appended = state.last_synced.max(keys.last().copied().unwrap_or_default());
    state.agenda.must_save |= copies.is_behind();
    Ok(Recovered { log, copies, saved, state })
}

struct Replay<'a> {
    saved: &'a Catalog,
    /// Each durable, with the value that `unattributed` had at its last message.
    durables: HashMap<DurableId, (Durable, u64)>,
    ids: Ids,
    now: Millis,
    last: Position,
    follows_damage: bool,
    /// How many damaged messages are newer than the catalog. A durable's next message shows
    /// whether they were its own. If it has none, it must be told that they may have been.
    unattributed: u64,
}

impl<'a> Replay<'a> {
    fn new(saved: &'a Catalog, ids: Ids, now: Millis) -> Self {
        let durables = saved.durables.iter();
        let durables = durables.map(|(&id, entry)| (id, (Durable::new(id, entry.clone()), 0)));
        Self {
            saved,
            durables: durables.collect(),
            ids,
            now,
            last: 0,
            follows_damage: false,
            unattributed: 0,
        }
    }

    fn segment(&mut self, log: &mut Log, key: Position, is_newest: bool) -> Result<(), OpenError> {
        let path = log.folder.path(&file_name(key));
        let failed = |error| OpenError::Io(path.clone(), error);
        let file = log.folder.open(&file_name(key)).map_err(failed)?;
        if is_newest {
            // What is about to be served must not vanish in a later power cut.
            file.sync().map_err(failed)?;
        }
        let mut size = file.size().map_err(failed)?;
        let version = Scanner::new(&*file, log.salt, 0, size).version().map_err(failed)?;
        OpenError::unless_known(version, path.clone())?;
        if is_newest && let Some(offset) = self.torn_from(&*file, key, size).map_err(failed)? {
            tracing::info!(file = ?path, offset, "cut off a write that was never confirmed");
            file.truncate(offset).and_then(|()| file.sync()).map_err(failed)?;
            size = offset;
        }
        log.resize(key, size);
        let mut scanner = Scanner::new(&*file, log.salt, 0, size);
        while let Some(item) = scanner.next().map_err(failed)? {
            match item {
                Item::Record(record) if self.record(&record) => {
                    log.segments.entry(key).or_default().note(&record);
                }
                Item::Record(_) => {}
                Item::Bad(offset) => {
                    log.note_damage(key, offset);
                    self.follows_damage = true;
                }
            }
        }
        Ok(())
    }

    /// Where the newest segment's torn write begins, or the transaction that it leaves unfinished.
    /// Bad bytes that the catalog or a seal vouches for were synced once, so they are damage.
    fn torn_from(&self, file: &dyn File, key: Position, size: u64) -> io::Result<Option<u64>> {
        let salt = self.saved.salt;
        let mut scanner = Scanner::new(file, salt, 0, size);
        let mut last = self.last;
        let mut unfinished_from = None;
        loop {
            let start = scanner.offset();
            let is_in_catalog = self.saved.position >= key.max(last.saturating_add(1));
            match scanner.next()? {
                Some(Item::Record(record)) => {
                    last = last.max(record.head.position);
                    unfinished_from =
                        unfinished_from.or(Some(start)).filter(|_| record.head.continues);
                }
                Some(Item::Bad(offset)) if is_in_catalog || has_seal(file, salt, offset, size)? => {
                    unfinished_from = None;
                }
                Some(Item::Bad(offset)) => return Ok(unfinished_from.or(Some(offset))),
                None => return Ok(unfinished_from.filter(|_| !is_in_catalog)),
            }
        }
    }

    /// Takes in a record, and says whether it is new. An old one is in a segment that was merged
    /// into the one before it and not yet removed.
    fn record(&mut self, record: &Record) -> bool {
        let head = &record.head;
        if head.position <= self.last {
            return false;
        }
        if std::mem::take(&mut self.follows_damage) {
            let before = head.position - u64::from(!record.is_seal());
            self.unattributed += before.saturating_sub(self.last.max(self.saved.position));
        }
        self.last = head.position;
        if let Some(id) = head.id {
            self.ids.insert(id, head.time_ms, self.now);
        }
        for (id, number) in record.addresses() {
            let Some((durable, accounted)) = self.durables.get_mut(&id) else { continue };
            *accounted = self.unattributed;
            let progress = &mut durable.progress;
            progress.entry.stored = progress.entry.stored.max(number.saturating_add(1));
            if progress.oldest_ms.is_none() && !progress.entry.acks.contains(number) {
                progress.oldest_ms = Some(head.time_ms);
            }
        }
        for (id, number) in record.settled() {
            if let Some((durable, _)) = self.durables.get_mut(&id) {
                durable.progress.entry.acks.insert_one(number);
                durable.progress.entry.failures.remove(&number);
            }
        }
        true
    }

    fn finish(self, budget: Arc<DiskBudget>) -> State {
        let mut state = State::new(Intake::new(self.ids, budget));
        state.next_id = self.saved.next_id;
        state.last_synced = self.last.max(self.saved.position);
        let mut is_stale = state.last_synced > self.saved.settled;
        for (id, (mut durable, accounted)) in self.durables {
            let entry = &mut durable.progress.entry;
            entry.stored = entry.stored.saturating_add(self.unattributed - accounted);
            // Messages yet to come were not sent, whatever the last subscriber was allowed.
            is_stale |= entry.sent > entry.stored;
            entry.sent = entry.sent.min(entry.stored);
            if entry.definition.lifetime.is_unlimited() {
                state.by_name.insert(entry.definition.name.clone(), id);
                durable.is_saved = true;
                state.durables.insert(id, durable);
            } else {
                is_stale = true;
            }
        }
        if is_stale {
            self.saved.durables.keys().for_each(|&id| state.mark_changed(id));
            state.agenda.must_save = true;
            state.agenda.has_released = true;
        }
        state
    }
}

fn has_seal(file: &dyn File, salt: u32, offset: u64, end: u64) -> io::Result<bool> {
    let mut scanner = Scanner::new(file, salt, offset, end);
    while let Some(item) = scanner.next()? {
        if matches!(item, Item::Record(record) if record.is_seal()) {
            return Ok(true);
        }
    }
    Ok(false)
}
