//! Durable subscriptions and queues, on top of the journal.
//!
//! A queue is a durable that is named after its subject, belongs to nobody and is always shared.

mod answer;
mod member;
mod retry;
mod table;

use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use serde_json::json;
use smallvec::SmallVec;
use tokio::sync::oneshot;

pub use self::answer::Answer;
use self::answer::{Confirmation, confirm};
use self::table::Table;
use super::access::Account;
use super::dead_letter;
use super::headers::Keeping;
use super::options::Options;
use super::outbox::Session;
use super::record::{Message, Records};
use super::refusal::Refusal;
use super::report::Retried;
use super::reserved::{QUEUE_PREFIX, TEMPORARY_QUEUE_PREFIX, is_queue};
use super::selector::Selector;
use super::shared::Shared;
use super::users::Users;
use crate::clock::{Millis, millis};
use crate::settings;
use crate::store::disk::DiskBudget;
use crate::store::journal::{
    Accepted, Append, AppendError, Appended, AttachError, Callbacks, CreateError, Damage,
    DeadReason, Definition, DurableId, DurableInfo, Held, IdLimits, Journal, Lifetime, MessageId,
    OpenError, WhenFull,
};
use crate::subject;

pub struct Durables {
    pub journal: Journal<Confirmation>,
    /// Its lock comes after the routes', and before an outbox's.
    table: RwLock<Table>,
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
    id: DurableId,
    subject: String,
}

/// The durable that a session is about to join.
struct Found {
    id: DurableId,
    selector: Option<Selector>,
    is_new: bool,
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
        Ok(Arc::new(Self { journal, table: RwLock::new(table) }))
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

    /// Makes `session` a member of its durable or queue, which is made if it is new.
    pub fn attach(&self, session: &Session, pattern: &str) -> Result<(), Refusal> {
        let subscriber = &session.outbox.subscriber;
        let options = session.options();
        loop {
            let Found { id, selector, is_new } = match is_queue(pattern.as_bytes()) {
                true => self.queue_to_consume(pattern, options, subscriber.connection)?,
                false => self.subscription(pattern, options, &subscriber.account)?,
            };
            match self.journal.attach(id, member::terms_of(session), member::listener_for(session))
            {
                Ok(reader) => {
                    session.attach_durable(reader, selector, is_new);
                    return Ok(());
                }
                Err(AttachError::InUse) => return Err(Refusal::InUse),
                // It was deleted just now, and the next round makes it afresh.
                Err(AttachError::Gone) => {}
            }
        }
    }

    fn queue_to_consume(
        &self,
        subject: &str,
        options: &Options,
        connection: u64,
    ) -> Result<Found, Refusal> {
        let known = self.journal.id_of(subject);
        let maker = known.and_then(|id| self.table.read().maker_of(id));
        if maker.is_some_and(|maker| maker != connection) {
            return Err(Refusal::NotPermitted);
        }
        let id = match known {
            Some(id) => id,
            None if options.membership.resume => return Err(Refusal::NotFound("queue")),
            None => self.queue(subject.as_bytes())?,
        };
        Ok(Found { id, selector: None, is_new: known.is_none() })
    }

    fn subscription(
        &self,
        pattern: &str,
        options: &Options,
        account: &Arc<Account>,
    ) -> Result<Found, Refusal> {
        let terms = &options.membership;
        let name = options.durable.clone().unwrap_or_default();
        if is_queue(name.as_bytes()) {
            return Err(Refusal::BadRequest("a durable's name cannot start with $QUEUE.".into()));
        }
        let wanted = Definition {
            name,
            owner: account.name.clone(),
            pattern: pattern.into(),
            selector: terms.selector.as_ref().map(|selector| selector.text().into()),
            lifetime: if terms.temporary { Lifetime::UntilLastMember } else { Lifetime::Unlimited },
        };
        if let Some(DurableInfo { id, definition, members, .. }) =
            self.journal.describe(&wanted.name)
        {
            if !belongs_to(&definition, account) {
                return Err(Refusal::BadRequest("the durable belongs to another user".into()));
            }
            match difference(&definition, &wanted, terms.redefines) {
                None => {
                    return Ok(Found {
                        id,
                        selector: self.table.read().selector_of(id),
                        is_new: false,
                    });
                }
                Some(_) if terms.redefines && members > 0 => return Err(Refusal::InUse),
                Some(_) if terms.redefines => self.journal.delete(id),
                Some(difference) => return Err(Refusal::BadRequest(difference)),
            }
        } else if terms.resume {
            return Err(Refusal::NotFound("durable"));
        }
        let id = self.create(wanted.clone())?;
        self.table.write().add(id, &wanted, Some(account.clone()));
        Ok(Found { id, selector: terms.selector.clone(), is_new: true })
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
            None if is_temporary(subject.as_bytes()) => Err(Refusal::NotFound("temporary queue")),
            None => self.create(Definition::queue(&subject, Lifetime::Unlimited)),
        }
    }

    /// Refuses the subject of a temporary queue that has gone.
    pub fn check_exists(&self, subject: &[u8]) -> Result<(), Refusal> {
        if is_temporary(subject) { self.queue(subject).map(drop) } else { Ok(()) }
    }

    /// `subject` must be that of a temporary queue, and new.
    pub fn make_temporary_queue(
        self: &Arc<Self>,
        subject: String,
        connection: u64,
    ) -> Result<TemporaryQueue, Refusal> {
        let id = self.create(Definition::queue(&subject, Lifetime::UntilRestart))?;
        self.table.write().add_temporary_queue(id, connection);
        Ok(TemporaryQueue { durables: self.clone(), id, subject })
    }

    /// A durable that the user may resume or delete.
    pub fn find(&self, name: &str, account: &Account) -> Result<DurableInfo, Refusal> {
        let durable = self.journal.describe(name).ok_or(Refusal::NotFound("durable"))?;
        if !belongs_to(&durable.definition, account) && !account.rights.load().admin {
            return Err(Refusal::NotPermitted);
        }
        Ok(durable)
    }

    /// Removes a durable or a queue with its backlog, and waits until that is on disk.
    pub fn delete(&self, name: &str, account: &Account) -> Result<(), Refusal> {
        self.journal.delete(self.find(name, account)?.id);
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
        retry::move_back(&self.journal, from)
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
        self.durables.journal.delete(self.id);
    }
}

fn is_temporary(subject: &[u8]) -> bool {
    subject.strip_prefix(QUEUE_PREFIX).is_some_and(|name| name.starts_with(TEMPORARY_QUEUE_PREFIX))
}

/// Why a subscriber that wants `wanted` cannot have `known`. Unless it `is_exact`, one that names
/// no selector takes the durable's.
fn difference(known: &Definition, wanted: &Definition, is_exact: bool) -> Option<String> {
    if known.pattern != wanted.pattern {
        return Some(format!("the durable has the pattern {}", known.pattern));
    }
    let names_selector = is_exact || wanted.selector.is_some();
    (names_selector && known.selector != wanted.selector).then(|| match &known.selector {
        Some(selector) => format!("the durable has the selector {selector}"),
        None => "the durable has no selector".into(),
    })
}

/// One that was made while there were no users is any admin's, and with no users all are anyone's.
fn belongs_to(durable: &Definition, account: &Account) -> bool {
    durable.owner == account.name
        || account.name.is_empty()
        || (durable.owner.is_empty() && account.rights.load().admin)
}
