//! Opening a journal: one pass over its segments, which cuts a torn tail and notes damage.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::catalog::{Catalog, Copies};
use super::folder::{File, Folder};
use super::log::{Log, file_name, key_of};
use super::reclaim::REWRITE_NAME;
use super::record::{Item, Record, Scanner};
use super::state::{Durable, State};
use super::{DurableId, OpenError, Position};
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
    let mut replay = Replay::new(&saved);
    for &key in &keys {
        replay.segment(&mut log, key, keys.last() == Some(&key))?;
    }
    // Whether or not a rewrite was cut short, the segments that it came from are all there.
    log.folder.remove(REWRITE_NAME).ok();
    let mut state = replay.finish();
    state.last_appended = state.last_synced.max(keys.last().copied().unwrap_or_default());
    state.must_save |= copies.is_behind();
    Ok(Recovered { log, copies, saved, state })
}

struct Replay<'a> {
    saved: &'a Catalog,
    /// Each durable, with the value that `unattributed` had at its last message.
    durables: HashMap<DurableId, (Durable, u64)>,
    last: Position,
    follows_damage: bool,
    /// How many damaged messages are newer than the catalog. A durable's next message shows
    /// whether they were its own. If it has none, it must be told that they may have been.
    unattributed: u64,
}

impl<'a> Replay<'a> {
    fn new(saved: &'a Catalog) -> Self {
        let durables = saved.durables.iter().map(|(&id, entry)| {
            (id, (Durable { is_saved: true, ..Durable::new(entry.clone()) }, 0))
        });
        Self {
            saved,
            durables: durables.collect(),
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
        let size = file.size().map_err(failed)?;
        let mut scanner = Scanner::new(&*file, log.salt, 0, size);
        OpenError::unless_known(scanner.version().map_err(failed)?, path.clone())?;
        log.resize(key, size);
        while let Some(item) = scanner.next().map_err(failed)? {
            match item {
                Item::Record(record) if self.record(&record) => {
                    log.segments.entry(key).or_default().note(&record);
                }
                Item::Record(_) => {}
                Item::Bad(offset) => {
                    let is_vouched_for =
                        !is_newest || self.saved.position >= key.max(self.last.saturating_add(1));
                    if is_vouched_for || has_seal(&*file, log.salt, offset, size).map_err(failed)? {
                        log.note_damage(key, offset);
                        self.follows_damage = true;
                        continue;
                    }
                    tracing::info!(file = ?path, offset, "cut off a write that was never confirmed");
                    file.truncate(offset).and_then(|()| file.sync()).map_err(failed)?;
                    log.resize(key, offset);
                    break;
                }
            }
        }
        Ok(())
    }

    /// Takes in a record, and says whether it is a new message. An old one is in a segment that
    /// was merged into the one before it and not yet removed.
    fn record(&mut self, record: &Record) -> bool {
        if record.position <= self.last {
            return false;
        }
        if std::mem::take(&mut self.follows_damage) {
            let before = record.position - u64::from(!record.is_seal());
            self.unattributed += before.saturating_sub(self.last.max(self.saved.position));
        }
        self.last = record.position;
        for (id, number) in record.addresses() {
            let Some((durable, accounted)) = self.durables.get_mut(&id) else { continue };
            *accounted = self.unattributed;
            durable.entry.stored = durable.entry.stored.max(number.saturating_add(1));
            if durable.oldest_ms.is_none() && !durable.entry.acks.contains(number) {
                durable.oldest_ms = Some(record.time_ms);
            }
        }
        true
    }

    fn finish(self) -> State {
        let mut state = State {
            next_id: self.saved.next_id,
            last_synced: self.last.max(self.saved.position),
            must_save: self.last > self.saved.position,
            ..State::default()
        };
        for (id, (mut durable, accounted)) in self.durables {
            let entry = &mut durable.entry;
            entry.stored = entry.stored.saturating_add(self.unattributed - accounted);
            // Messages yet to come were not sent, whatever the last subscriber was allowed.
            state.must_save |= entry.sent > entry.stored;
            entry.sent = entry.sent.min(entry.stored);
            state.durables.insert(id, durable);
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
