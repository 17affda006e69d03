//! Persistent messages and the durable subscriptions that keep them, on top of the journal.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use serde_json::json;
use smallvec::SmallVec;

use super::access::Users;
use super::batch::Batch;
use super::headers::Instructions;
use super::options::Event;
use super::record::{Message, Record};
use super::requests::ReplyPath;
use super::routes::Routes;
use super::session::{Session, Shared, Touched};
use super::{Account, Refusal, Vpn};
use crate::store::disk::DiskBudget;
use crate::store::journal::{AppendError, CreateError, Damage, DurableId, Journal, OpenError};

/// With this much waiting for the journal, publishers of persistent messages wait too.
const HOLD_FROM_BYTES: usize = 6 << 20;

pub struct Durable {
    id: DurableId,
    owner: String,
    /// The owner's, as last known. Nothing is kept for it that it may not hear.
    account: ArcSwapOption<Account>,
    pattern: String,
    subscriber: Mutex<Weak<Session>>,
}

/// Who is waiting for a sync.
pub enum Confirmation {
    Publisher { reply: ReplyPath, durables: usize, turned_away: bool },
    Caller(mpsc::Sender<Result<(), AppendError>>),
}

pub struct Durables {
    pub journal: Journal<Confirmation>,
    pub last_position: AtomicU64,
    /// Locked only while the routes are, for writing, or alone.
    by_name: Mutex<BTreeMap<String, Arc<Durable>>>,
}

fn confirm(results: Vec<(Confirmation, Result<(), AppendError>)>, shared: &Shared) {
    let mut touched = Touched::by(0, true);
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
        routes: &mut Routes,
    ) -> Result<Self, OpenError> {
        let (for_syncs, for_damage) = (shared.clone(), shared.clone());
        let on_damage = move |Damage { file, offset }| {
            for_damage
                .monitor
                .raise("damage", || json!({"file": file.to_string_lossy(), "offset": offset}));
        };
        let journal =
            Journal::open(dir, budget, move |results| confirm(results, &for_syncs), on_damage)?;
        let durables =
            Self { journal, last_position: AtomicU64::new(0), by_name: Mutex::default() };
        for known in durables.journal.durables() {
            durables.register(known.id, known.name, known.owner, known.pattern, routes);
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
        routes: &mut Routes,
    ) -> Arc<Durable> {
        let (account, subscriber) = Default::default();
        let durable = Arc::new(Durable { id, owner, account, pattern, subscriber });
        routes.durables.entry(durable.pattern.as_bytes()).push(durable.clone());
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
        self.last_position.fetch_max(self.journal.append(ids, body, now, to)?, Relaxed);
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
            self.by_name.lock().get(name).and_then(|durable| durable.subscriber.lock().upgrade());
        subscriber.is_some_and(|session| !session.is_closed())
    }

    /// Makes `session` the subscriber of a durable, which is created if it is new.
    pub fn attach(
        &self,
        name: &str,
        pattern: &str,
        session: &Arc<Session>,
        routes: &mut Routes,
    ) -> Result<(), Refusal> {
        let user = &session.owner.account.name;
        let known = self.by_name.lock().get(name).cloned();
        let durable = match known {
            Some(durable) if !durable.belongs_to(&session.owner.account) => {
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
                let durable = self.register(id, name.into(), user.clone(), pattern.into(), routes);
                durable.account.store(Some(session.owner.account.clone()));
                durable
            }
        };
        let subscriber = Arc::downgrade(session);
        let replaced = std::mem::replace(&mut *durable.subscriber.lock(), subscriber.clone());
        replaced.upgrade().iter().for_each(|replaced| replaced.close(Some(Event::Replaced)));
        let wake = move || subscriber.upgrade().iter().for_each(Session::wake);
        session.attach_durable(self.journal.attach(durable.id, Arc::new(wake)));
        Ok(())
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

impl Vpn {
    /// Removes a durable and its backlog, and waits until that is on disk.
    pub(super) fn delete_durable(&self, name: &str, account: &Account) -> Result<(), Refusal> {
        let (done, synced) = mpsc::channel();
        {
            let (mut routes, mut by_name) = (self.routes.write(), self.durables.by_name.lock());
            let durable = by_name.get(name).ok_or(Refusal::NotFound("durable"))?.clone();
            if !durable.belongs_to(account) && !account.rights.load().admin {
                return Err(Refusal::NotPermitted);
            }
            by_name.remove(name);
            routes.durables.retain(durable.pattern.as_bytes(), |durables| {
                durables.retain(|other| other.id != durable.id);
                !durables.is_empty()
            });
            let deleted = Event::Refused { reason: "the durable was deleted".into() };
            durable.subscriber.lock().upgrade().iter().for_each(|s| s.close(Some(deleted.clone())));
            self.durables.journal.delete(durable.id);
            _ = self.durables.append(&[], &[], 0, Confirmation::Caller(done));
        }
        synced.recv().unwrap_or(Err(AppendError::Closed)).map_err(|error| {
            Refusal::BadRequest(format!(
                "the durable is deleted, but may return after a restart: {error}"
            ))
        })
    }
}

impl Batch<'_> {
    /// The publisher of a persistent message waits for an answer, also when it is refused.
    pub(super) fn answer_if_persistent(&mut self, message: Message<'_>, refusal: &Refusal) {
        if Instructions::read(message.headers, true).is_ok_and(|asked| asked.persistent) {
            let reply = self.reply_path(message.reply);
            reply.send_error(refusal.code(), &refusal.to_string(), &mut self.outlet.touched);
        }
    }

    /// The reply subject is the broker's to answer, so subscribers do not see it.
    pub(super) fn publish_persistent(&mut self, message: Message<'_>, instructions: Instructions) {
        let (reply, message) = (self.reply_path(message.reply), Message { reply: &[], ..message });
        let turned_away = !self.pass_on(message, instructions);
        let (vpn, mut ids) = (self.outlet.vpn, SmallVec::<[DurableId; 8]>::new());
        self.outlet.routes.durables.matches(message.subject, &mut |durables| {
            ids.extend(durables.iter().filter(|d| d.keeps(message.subject)).map(|d| d.id));
        });
        let body = &mut self.scratch.spare;
        body.clear();
        Record::live(message).put(body);
        let confirmation =
            Confirmation::Publisher { reply: reply.clone(), durables: ids.len(), turned_away };
        if let Err(error) = vpn.durables.append(&ids, body, self.outlet.now, confirmation) {
            refuse(&reply, &error, &vpn.shared, &mut self.outlet.touched);
        }
        self.pause.journal = vpn.durables.is_behind();
    }
}
