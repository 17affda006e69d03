//! Durable subscriptions and queues. The journal keeps them, or on replicated subjects the bus.
//!
//! A queue is a durable that is named after its subject, belongs to nobody and is always shared.

mod answer;
mod joining;
mod replicas;
mod retry;
mod table;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde_json::json;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use self::answer::confirm;
pub use self::answer::{Answer, Confirmation};
use self::joining::belongs_to;
pub use self::joining::{Joining, Plan};
pub use self::replicas::Replicas;
pub use self::table::Table;
use super::access::Account;
use super::dead_letter;
use super::feed::JournalFeed;
use super::headers::Keeping;
use super::outbox::Session;
use super::record::{Message, Records};
use super::refusal::Refusal;
use super::report::Retried;
use super::reserved::{QUEUE_PREFIX, is_queue, is_temporary_queue};
use super::shared::Shared;
use super::users::Users;
use crate::clock::{Millis, millis};
use crate::settings;
use crate::store::disk::DiskBudget;
use crate::store::journal::{
    Accepted, Append, AppendError, Appended, AttachError, Callbacks, CreateError, Damage,
    DeadReason, Definition, DurableId, DurableInfo, Held, IdLimits, Journal, Lifetime, MessageId,
    OpenError, Role, WhenFull,
};
use crate::subject;

pub struct Durables {
    pub journal: Journal<Confirmation>,
    pub replicas: OnceLock<Arc<dyn Replicas>>,
    /// Its lock comes after the routes', and before an outbox's.
    table: RwLock<Table>,
    /// By their subjects, the connections that made them.
    temporary_queues: Mutex<HashMap<String, u64>>,
}

/// Messages to be stored and deliveries to be acknowledged, all or none.
pub struct Unit<'a> {
    pub records: &'a [u8],
    pub held: &'a mut Vec<Held>,
    pub when_full: WhenFull,
}

/// A queue that only the connection that made it may consume. Dropping it deletes the queue.
pub struct TemporaryQueue {
    durables: Arc<Durables>,
    subject: String,
}

impl Durables {
    pub fn open(
        dir: &Path,
        settings: &settings::Durables,
        budget: Arc<DiskBudget>,
        shared: &Arc<Shared>,
    ) -> Result<Arc<Self>, OpenError> {
        let for_syncs = shared.clone();
        let for_damage = shared.clone();
        let callbacks = Callbacks {
            on_synced: Box::new(move |results| confirm(results, &for_syncs.monitor)),
            on_damage: Box::new(move |Damage { file, offset }| {
                let detail = || json!({"file": file.to_string_lossy(), "offset": offset});
                for_damage.monitor.raise("damage", detail);
            }),
            label_dead: Box::new(dead_letter::label_stored),
        };
        let id_limits = IdLimits {
            window_ms: millis(settings.duplicate_window),
            max_ids: settings.max_ids as usize,
        };
        let journal = Journal::open(dir, budget, id_limits, callbacks)?;
        let mut table = Table::default();
        for DurableInfo { id, definition, .. } in journal.durables() {
            if !is_queue(definition.pattern.as_bytes()) {
                table.add(id, &definition, None);
            }
        }
        Ok(Arc::new(Self {
            journal,
            replicas: OnceLock::new(),
            table: RwLock::new(table),
            temporary_queues: Mutex::default(),
        }))
    }

    /// Finds each durable's owner among the users, at the start and after a reload.
    pub fn find_owners(&self, users: &Users) {
        self.table.write().find_owners(users);
    }

    /// Forgets the durables that the journal has ended by itself.
    pub fn tidy(&self) {
        let ended = self.journal.take_ended();
        if !ended.is_empty() {
            let mut table = self.table.write();
            ended.into_iter().for_each(|id| table.remove(id));
        }
    }

    /// The bus's store, if it is the one that keeps the messages of `subject`.
    #[inline]
    pub fn replicas_of(&self, subject: &[u8]) -> Option<&Arc<dyn Replicas>> {
        self.replicas.get().filter(|replicas| replicas.covers(subject))
    }

    /// Whether so much waits to be stored that publishers should wait too.
    pub fn is_behind(&self) -> bool {
        self.journal.is_behind() || self.replicas.get().is_some_and(|replicas| replicas.is_behind())
    }

    /// Makes `session` a member of its durable or queue, which is made if it is new.
    pub fn attach(&self, session: &Session, pattern: &str) -> Result<(), Refusal> {
        let joining = Joining::of(session, pattern)?;
        let maker = self.temporary_queues.lock().get(pattern).copied();
        if is_temporary_queue(pattern.as_bytes())
            && maker != Some(session.outbox.subscriber.connection)
        {
            return Err(
                maker.map_or(Refusal::NotFound("temporary queue"), |_| Refusal::NotPermitted)
            );
        }
        match self.replicas_for(&joining.wanted)? {
            Some(replicas) => {
                let chooses = is_queue(pattern.as_bytes()) && joining.terms.role != Role::Browses;
                if chooses && session.options().membership.selector.is_some() {
                    let text = "a consumer of a replicated queue cannot have a selector";
                    return Err(Refusal::BadRequest(text.into()));
                }
                session.attach_durable(replicas.attach(joining), None);
            }
            None => while !self.join_journal(&joining, session)? {},
        }
        Ok(())
    }

    /// A durable subscription that this node had before its subjects were replicated stays its own.
    fn replicas_for(&self, wanted: &Definition) -> Result<Option<&Arc<dyn Replicas>>, Refusal> {
        let pattern = wanted.pattern.as_bytes();
        let is_own = !is_queue(pattern) && self.journal.id_of(&wanted.name).is_some();
        let Some(replicas) = self.replicas.get().filter(|_| !is_own) else { return Ok(None) };
        if replicas.covers(pattern) {
            Ok(Some(replicas))
        } else if replicas.overlaps(pattern) {
            Err(Refusal::BadRequest("the pattern is partly outside bus.replicated".into()))
        } else if let Some(known) = replicas.find(&wanted.name) {
            Err(Refusal::BadRequest(format!("the durable has the pattern {}", known.pattern)))
        } else {
            Ok(None)
        }
    }

    /// Returns false if the durable was deleted just then, so that it must be tried again.
    fn join_journal(&self, joining: &Joining, session: &Session) -> Result<bool, Refusal> {
        let known = self.journal.describe(&joining.wanted.name);
        let plan = joining.plan(known.as_ref().map(|known| &known.definition))?;
        let id = match known {
            Some(known) if plan == Plan::Join => known.id,
            Some(known) if known.members > 0 => return Err(Refusal::InUse),
            Some(known) => {
                self.journal.delete(known.id);
                return Ok(false);
            }
            None => {
                let id = self.create(joining.wanted.clone())?;
                if !is_queue(joining.wanted.pattern.as_bytes()) {
                    self.table.write().add(id, &joining.wanted, Some(joining.account.clone()));
                }
                id
            }
        };
        match self.journal.attach(id, joining.terms.clone(), joining.subscriber.clone()) {
            Ok(reader) => {
                let feed = Box::new(JournalFeed { reader, is_new: plan == Plan::Make });
                let selector = self.table.read().selector_of(id);
                session.attach_durable(feed, selector);
                Ok(true)
            }
            Err(AttachError::InUse) => Err(Refusal::InUse),
            Err(AttachError::Gone) => Ok(false),
        }
    }

    fn create(&self, definition: Definition) -> Result<DurableId, Refusal> {
        match self.journal.create(definition) {
            Ok(id) | Err(CreateError::Exists(id)) => Ok(id),
            Err(CreateError::TooMany) => Err(Refusal::Limit("durables")),
            Err(error @ CreateError::BadName) => Err(Refusal::BadRequest(error.to_string())),
        }
    }

    /// The queue of a subject, which is made if it is new.
    fn queue(&self, subject: &[u8]) -> Result<DurableId, Refusal> {
        let subject = subject::text(subject);
        match self.journal.id_of(&subject) {
            Some(id) => Ok(id),
            None if is_temporary_queue(subject.as_bytes()) => {
                Err(Refusal::NotFound("temporary queue"))
            }
            None => self.create(Definition::queue(&subject, Lifetime::Unlimited)),
        }
    }

    /// Refuses the subject of a temporary queue that is known to have gone.
    pub fn check_exists(&self, subject: &[u8]) -> Result<(), Refusal> {
        match self.replicas_of(subject) {
            _ if !is_temporary_queue(subject) => Ok(()),
            Some(replicas) if replicas.has_gone(&subject::text(subject)) => {
                Err(Refusal::NotFound("temporary queue"))
            }
            Some(_) => Ok(()),
            None => self.queue(subject).map(drop),
        }
    }

    /// `subject` must be that of a temporary queue, and new.
    pub fn make_temporary_queue(
        self: &Arc<Self>,
        subject: String,
        connection: u64,
    ) -> Result<TemporaryQueue, Refusal> {
        match self.replicas_of(subject.as_bytes()) {
            Some(replicas) => replicas.make_temporary_queue(&subject),
            None => _ = self.create(Definition::queue(&subject, Lifetime::UntilRestart))?,
        }
        self.temporary_queues.lock().insert(subject.clone(), connection);
        Ok(TemporaryQueue { durables: self.clone(), subject })
    }

    /// A durable that the user may resume or delete.
    pub fn find(&self, name: &str, account: &Account) -> Result<Definition, Refusal> {
        let own = self.journal.describe(name).map(|durable| durable.definition);
        let durable = own.or_else(|| self.replicas.get()?.find(name));
        let durable = durable.ok_or(Refusal::NotFound("durable"))?;
        if !belongs_to(&durable, account) && !account.rights.load().admin {
            return Err(Refusal::NotPermitted);
        }
        Ok(durable)
    }

    /// The journal's, and then the bus's, each with whether it is replicated. This waits for the bus.
    pub fn describe_all(&self) -> Vec<(DurableInfo, bool)> {
        // A queue that the journal has on a replicated subject only passes its messages on.
        let is_own = |durable: &DurableInfo| {
            let name = durable.definition.name.as_bytes();
            !is_queue(name) || self.replicas_of(name).is_none()
        };
        let own =
            self.journal.durables().into_iter().filter(is_own).map(|durable| (durable, false));
        let replicated =
            self.replicas.get().into_iter().flat_map(|replicas| replicas.describe_all());
        own.chain(replicated.map(|durable| (durable, true))).collect()
    }

    /// Removes a durable or a queue with its backlog, and waits until that is stored.
    pub fn delete(
        &self,
        name: &str,
        account: &Account,
        unless_in_use: bool,
    ) -> Result<(), Refusal> {
        self.find(name, account)?;
        let is_replicated_queue =
            is_queue(name.as_bytes()) && self.replicas_of(name.as_bytes()).is_some();
        let Some(own) = self.journal.describe(name).filter(|_| !is_replicated_queue) else {
            return self
                .replicas
                .get()
                .ok_or(Refusal::NotFound("durable"))?
                .delete(name, unless_in_use);
        };
        if unless_in_use && own.members > 0 {
            return Err(Refusal::InUse);
        }
        self.journal.delete(own.id);
        self.tidy();
        let synced = self.flush(0).blocking_recv();
        synced.unwrap_or(Err(AppendError::Closed)).map_err(|error| {
            Refusal::BadRequest(format!(
                "the durable is deleted, but may return after a restart: {error}"
            ))
        })
    }

    /// Answers once all earlier calls are on disk, and `room` bytes are free or no more can be.
    pub fn flush(&self, room: u64) -> oneshot::Receiver<Result<(), AppendError>> {
        let (done, result) = oneshot::channel();
        // A journal that is closed drops the sender, which says as much.
        _ = self.journal.flush(room, Confirmation::Caller(done));
        result
    }

    /// Stores each message for its queue, or if it is persistent for the durables that keep it.
    /// `on_accepted` hears of each in turn, and `answer` of the sync.
    pub fn store(
        &self,
        unit: Unit<'_>,
        now: Millis,
        answer: &Arc<Answer>,
        on_accepted: impl FnMut(Accepted),
    ) -> Result<Appended, Refusal> {
        let mut ids = SmallVec::<[DurableId; 8]>::new();
        let mut messages = SmallVec::<[_; 1]>::new();
        let mut rest = unit.records;
        for record in Records(unit.records) {
            let message = record.message;
            let keeping = Keeping::read(message.headers)?;
            let first = ids.len();
            if is_queue(message.subject) {
                ids.push(self.queue(message.subject)?);
            } else if keeping.persistent {
                self.table.read().keepers_of(&message, &mut |id| ids.push(id));
            }
            let append = Append {
                body: rest.split_off(..message.record_len()).expect("the record was read from it"),
                expires_ms: keeping.expiry(now),
                id: keeping.id.map(|id| MessageId::new(message.subject, id.as_bytes())),
                ..Append::default()
            };
            messages.push((append, first..ids.len()));
        }
        let appends: SmallVec<[_; 1]> = messages
            .into_iter()
            .map(|(append, own)| Append { durables: &ids[own], ..append })
            .collect();
        let token = Confirmation::Publisher(answer.clone());
        Ok(self.journal.commit(&appends, unit.held, unit.when_full, now, token, on_accepted)?)
    }

    /// Tells the durables that would have kept a message that it could not be stored.
    pub fn note_loss(&self, message: &Message<'_>) {
        let mut ids = Vec::new();
        self.table.read().keepers_of(message, &mut |id| ids.push(id));
        self.journal.note_loss(&ids);
    }

    /// Makes a dead letter of a message that no durable holds.
    pub fn bury(&self, message: Message<'_>, reason: DeadReason, now: Millis) {
        self.journal.add_dead_letter(&dead_letter::label(message, "", reason), now);
    }

    /// Moves dead letters back to where they came from: all, or those of one durable or queue.
    /// This waits for the disk.
    pub fn retry(&self, from: Option<&str>) -> Result<Retried, Refusal> {
        match self.replicas.get() {
            Some(replicas) => replicas.retry(from),
            None => retry::move_back(&self.journal, from),
        }
    }
}

impl TemporaryQueue {
    /// Its subject after `$QUEUE.`.
    pub fn name(&self) -> &str {
        &self.subject[QUEUE_PREFIX.len()..]
    }
}

impl Drop for TemporaryQueue {
    fn drop(&mut self) {
        let Self { durables, subject } = self;
        durables.temporary_queues.lock().remove(subject);
        if let Some(id) = durables.journal.id_of(subject) {
            durables.journal.delete(id);
        } else if let Some(replicas) = durables.replicas.get() {
            replicas.delete_soon(subject);
        }
    }
}
