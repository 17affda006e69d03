//! Persistent messages and the durable subscriptions that keep them, on top of the journal.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use arc_swap::ArcSwapOption;
use parking_lot::{Mutex, RwLock};
use serde_json::json;
use smallvec::SmallVec;

use super::access::Account;
use super::options::Event;
use super::outbox::{Session, Touched};
use super::record::{Message, Record};
use super::refusal::Refusal;
use super::router::ReplyPath;
use super::shared::Shared;
use super::users::Users;
use crate::store::disk::DiskBudget;
use crate::store::journal::{AppendError, CreateError, Damage, DurableId, Journal, OpenError};
use crate::trie::Trie;

/// With this much waiting for the journal, publishers of persistent messages wait too.
const HOLD_FROM_BYTES: usize = 6 << 20;

pub struct Durable {
    id: DurableId,
    owner: String,
    /// The owner's, as last known. Nothing is kept for it that it may not hear.
    account: ArcSwapOption<Account>,
    pattern: String,
    subscriber: Mutex<Option<Session>>,
}

/// Who is waiting for a sync.
pub enum Confirmation {
    Publisher { reply: ReplyPath, durables: usize, turned_away: bool },
    Caller(mpsc::Sender<Result<(), AppendError>>),
}

pub struct Durables {
    pub journal: Journal<Confirmation>,
    shared: Arc<Shared>,
    /// These two locks come after the routes', in this order, and before an outbox's.
    by_name: Mutex<BTreeMap<String, Arc<Durable>>>,
    by_pattern: RwLock<Trie<Vec<Arc<Durable>>>>,
}

fn confirm(results: Vec<(Confirmation, Result<(), AppendError>)>, shared: &Shared) {
    let mut touched = Touched::by_broker();
    for (confirmation, result) in results {
        match (confirmation, result) {
            (Confirmation::Caller(done), result) => _ = done.send(result),
            (Confirmation::Publisher { reply, .. }, Err(error)) => {
                refuse(&reply, &error, shared, &mut touched)
            }
            (Confirmation::Publisher { reply, turned_away: true, .. }, _) => {
                reply.send_error("queue-full", "a subscriber's queue is full", &mut touched);
            }
            (Confirmation::Publisher { reply, durables, .. }, _) => {
                let body = format!(r#"{{"ok":true,"durables":{durables}}}"#);
                reply.send_in(&[], body.as_bytes(), &mut touched);
            }
        }
    }
}

fn refuse(reply: &ReplyPath, error: &AppendError, shared: &Shared, touched: &mut Touched) {
    match error {
        AppendError::DiskFull => {
            shared.monitor.limit("max_disk", || json!({"refused": "persistent"}))
        }
        _ => shared.monitor.raise("disk", || json!({"error": error.to_string()})),
    }
    reply.send_error(error.code(), &error.to_string(), touched);
}

impl Durables {
    pub fn open(
        dir: &Path,
        budget: Arc<DiskBudget>,
        shared: &Arc<Shared>,
    ) -> Result<Self, OpenError> {
        let (for_syncs, for_damage) = (shared.clone(), shared.clone());
        let on_damage = move |Damage { file, offset }| {
            for_damage
                .monitor
                .raise("damage", || json!({"file": file.to_string_lossy(), "offset": offset}));
        };
        let journal =
            Journal::open(dir, budget, move |results| confirm(results, &for_syncs), on_damage)?;
        let (by_name, by_pattern) = Default::default();
        let durables = Self { journal, shared: shared.clone(), by_name, by_pattern };
        for known in durables.journal.durables() {
            durables.register(known.id, known.name, known.owner, known.pattern);
        }
        // An empty append learns the position that everything recovered comes before.
        _ = durables.append(&[], &[], 0, Confirmation::Caller(mpsc::channel().0));
        Ok(durables)
    }

    fn register(
        &self,
        id: DurableId,
        name: String,
        owner: String,
        pattern: String,
    ) -> Arc<Durable> {
        let (account, subscriber) = Default::default();
        let durable = Arc::new(Durable { id, owner, account, pattern, subscriber });
        self.by_pattern.write().entry(durable.pattern.as_bytes()).push(durable.clone());
        self.by_name.lock().insert(name, durable.clone());
        durable
    }

    fn append(
        &self,
        ids: &[DurableId],
        body: &[u8],
        now: u64,
        to: Confirmation,
    ) -> Result<(), AppendError> {
        self.shared.journal_position.fetch_max(self.journal.append(ids, body, now, to)?, Relaxed);
        Ok(())
    }

    /// Finds each durable's owner among the users, at the start and after a reload.
    pub fn find_owners(&self, users: &Users) {
        for durable in self.by_name.lock().values() {
            if let Some(account) = users.account(&durable.owner) {
                durable.account.store(Some(account));
            }
        }
    }

    pub fn is_behind(&self) -> bool {
        self.journal.pending_bytes() > HOLD_FROM_BYTES
    }

    pub fn is_connected(&self, name: &str) -> bool {
        let subscriber =
            self.by_name.lock().get(name).and_then(|durable| durable.subscriber.lock().clone());
        subscriber.is_some_and(|session| !session.is_closed())
    }

    /// Makes `session` the subscriber of a durable, which is created if it is new.
    pub fn attach(&self, name: &str, pattern: &str, session: &Session) -> Result<(), Refusal> {
        let account = &session.outbox.subscriber.account;
        let user = &account.name;
        let known = self.by_name.lock().get(name).cloned();
        let durable = match known {
            Some(durable) if !durable.belongs_to(account) => {
                return Err(Refusal::BadRequest("the durable belongs to another user".into()));
            }
            Some(durable) if durable.pattern != pattern => {
                return Err(Refusal::BadRequest(format!(
                    "the durable has the pattern {}",
                    durable.pattern
                )));
            }
            Some(durable) => durable,
            None => {
                let id = self.journal.create(name, user, pattern).map_err(|error| match error {
                    CreateError::TooMany => Refusal::Limit("durables"),
                    _ => Refusal::BadRequest(error.to_string()),
                })?;
                let durable = self.register(id, name.into(), user.clone(), pattern.into());
                durable.account.store(Some(account.clone()));
                durable
            }
        };
        let replaced = durable.subscriber.lock().replace(session.clone());
        if let Some(replaced) = replaced {
            replaced.close(Event::Replaced);
        }
        let subscriber = session.clone();
        session.attach_durable(
            self.journal.attach(durable.id, Arc::new(move || subscriber.requeue())),
        );
        Ok(())
    }

    /// Removes a durable and its backlog, and waits until that is on disk.
    pub fn delete(&self, name: &str, account: &Account) -> Result<(), Refusal> {
        let (done, synced) = mpsc::channel();
        {
            let mut by_name = self.by_name.lock();
            let durable = by_name.get(name).ok_or(Refusal::NotFound("durable"))?.clone();
            if !durable.belongs_to(account) && !account.rights.load().admin {
                return Err(Refusal::NotPermitted);
            }
            by_name.remove(name);
            self.by_pattern.write().retain(durable.pattern.as_bytes(), |durables| {
                durables.retain(|other| other.id != durable.id);
                !durables.is_empty()
            });
            if let Some(subscriber) = durable.subscriber.lock().take() {
                subscriber.close(Event::Refused { reason: "the durable was deleted".into() });
            }
            self.journal.delete(durable.id);
            _ = self.append(&[], &[], 0, Confirmation::Caller(done));
        }
        synced.recv().unwrap_or(Err(AppendError::Closed)).map_err(|error| {
            Refusal::BadRequest(format!(
                "the durable is deleted, but may return after a restart: {error}"
            ))
        })
    }

    /// Stores a persistent message for the durables that keep it, and answers on `reply` once it is
    /// synced. `turned_away` says that a session had no room for it. `body` is scratch space.
    pub fn store(
        &self,
        message: Message<'_>,
        reply: ReplyPath,
        turned_away: bool,
        body: &mut Vec<u8>,
        touched: &mut Touched,
    ) {
        let by_pattern = self.by_pattern.read();
        let mut ids = SmallVec::<[DurableId; 8]>::new();
        by_pattern.matches(message.subject, &mut |durables| {
            ids.extend(durables.iter().filter(|d| d.keeps(message.subject)).map(|d| d.id));
        });
        body.clear();
        Record::live(message).put(body);
        let confirmation =
            Confirmation::Publisher { reply: reply.clone(), durables: ids.len(), turned_away };
        if let Err(error) = self.append(&ids, body, touched.now, confirmation) {
            refuse(&reply, &error, &self.shared, touched);
        }
    }
}

impl Durable {
    fn keeps(&self, subject: &[u8]) -> bool {
        self.account.load().as_ref().is_none_or(|owner| owner.rights.load().may_hear(subject))
    }

    /// One that was made while there were no users is any admin's, and with no users all are anyone's.
    fn belongs_to(&self, account: &Account) -> bool {
        self.owner == account.name
            || account.name.is_empty()
            || (self.owner.is_empty() && account.rights.load().admin)
    }
}
