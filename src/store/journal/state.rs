//! What routing threads and the journal's thread share. Nothing here reads or writes a file.

use std::mem::take;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use super::agenda::Agenda;
use super::catalog::{Changes, Entry};
use super::durable::Durable;
use super::intake::{Append, Intake, Unit};
use super::member::{MemberId, Subscriber};
use super::types::{
    CreateError, DEAD_QUEUE, Definition, DurableId, Lifetime, MAX_DURABLES, MAX_NAME_BYTES,
    Position, WhenFull,
};
use crate::clock::Millis;

pub struct Shared {
    pub state: Mutex<State>,
    /// Rouses the journal's thread.
    pub work: Condvar,
}

impl Shared {
    /// Changes the state, and rouses the journal's thread if that gave it something to do.
    pub fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if take(&mut state.agenda.has_new_deadline) || state.has_work() {
            self.work.notify_one();
        }
        result
    }
}

pub struct State {
    pub durables: HashMap<DurableId, Durable>,
    pub by_name: HashMap<String, DurableId>,
    /// Durables that have ended, until `Journal::take_ended` is called.
    pub ended: Vec<DurableId>,
    pub next_id: u64,
    pub last_member: MemberId,
    pub last_synced: Position,
    pub intake: Intake,
    pub agenda: Agenda,
    pub is_closed: bool,
}

impl State {
    pub fn new(intake: Intake) -> Self {
        Self {
            durables: HashMap::default(),
            by_name: HashMap::default(),
            ended: Vec::new(),
            next_id: 0,
            last_member: 0,
            last_synced: 0,
            intake,
            agenda: Agenda::default(),
            is_closed: false,
        }
    }

    pub fn has_work(&self) -> bool {
        self.is_closed || !self.intake.batch.answers.is_empty() || self.agenda.has_work()
    }

    pub fn create(&mut self, definition: Definition) -> Result<DurableId, CreateError> {
        let name = &definition.name;
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(CreateError::BadName);
        } else if let Some(&id) = self.by_name.get(name) {
            return Err(CreateError::Exists(id));
        } else if self.durables.len() >= MAX_DURABLES && name != DEAD_QUEUE {
            return Err(CreateError::TooMany);
        }
        let id = DurableId(self.next_id);
        self.next_id += 1;
        self.by_name.insert(name.clone(), id);
        let mut durable = Durable::new(id, Entry { definition, ..Entry::default() });
        durable.progress.mark_changed(&mut self.agenda);
        self.durables.insert(id, durable);
        self.agenda.must_save = true;
        Ok(id)
    }

    pub fn dead_queue(&mut self) -> DurableId {
        match self.create(Definition::queue(DEAD_QUEUE, Lifetime::Unlimited)) {
            Ok(id) | Err(CreateError::Exists(id)) => id,
            Err(error) => unreachable!("no limit applies to the dead letters: {error}"),
        }
    }

    /// Stores a message whose sync nobody waits for. Returns false if it is refused.
    pub fn add(&mut self, append: Append<'_>, now: Millis) -> bool {
        let unit = Unit {
            appends: &[append],
            settles: &[],
            burial: None,
            when_full: WhenFull::Refuse,
            is_awaited: false,
        };
        let is_accepted = !self.is_closed
            && self.intake.accept(unit, &mut self.durables, false, now, drop).is_ok();
        self.agenda.stats.refused += u64::from(!is_accepted);
        is_accepted
    }

    pub fn add_dead_letter(&mut self, body: &[u8], now: Millis) {
        let append = Append { durables: &[self.dead_queue()], body, ..Append::default() };
        self.agenda.stats.dead_letters += u64::from(self.add(append, now));
    }

    /// Forgets a durable. The caller tells its subscribers, once the lock is released.
    #[must_use]
    pub fn delete(&mut self, id: DurableId) -> Vec<Arc<dyn Subscriber>> {
        let Some(mut durable) = self.durables.remove(&id) else { return Vec::new() };
        let agenda = &mut self.agenda;
        self.by_name.remove(&durable.progress.entry.definition.name);
        self.ended.push(id);
        durable.progress.mark_changed(agenda);
        agenda.must_save = true;
        agenda.has_released = true;
        agenda.lanes -= durable.feed.lanes.len();
        if let Some(due) = durable.timer_ms {
            agenda.timers.remove(&(due, id));
        }
        durable.feed.members.into_values().map(|member| member.subscriber).collect()
    }

    /// Marks a durable's entry as differing from the saved one, also if the durable is gone.
    pub fn mark_changed(&mut self, id: DurableId) {
        match self.durables.get_mut(&id) {
            Some(durable) => durable.progress.mark_changed(&mut self.agenda),
            None => self.agenda.changed.push(id),
        }
        self.agenda.save_soon();
    }

    pub fn take_changes(&mut self) -> Changes {
        self.agenda.is_dirty = false;
        let durables = take(&mut self.agenda.changed).into_iter().map(|id| {
            let entry = self.durables.get_mut(&id).map(|durable| {
                durable.progress.snapshot(durable.feed.takers > 0 && !self.is_closed)
            });
            (id, entry)
        });
        Changes { durables: durables.collect(), next_id: self.next_id, position: self.last_synced }
    }
}
