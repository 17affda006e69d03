//! A listener's handle on the broker for one connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::json;

use super::access::Account;
use super::admin::Admin;
use super::audit::Ledger;
use super::batch::{Aftermath, Batch};
use super::chores::Departure;
use super::connection::{Connection, Hello};
use super::durable::TemporaryQueue;
use super::headers::Instructions;
use super::monitor::Counter;
use super::options::Options;
use super::outbox::{Closed, Session};
use super::pause::Pause;
use super::record::{Message, Tag};
use super::refusal::Refusal;
use super::requests::off_routing_threads;
use super::reserved::{QUEUE_PREFIX, TEMPORARY_QUEUE_PREFIX, check_reply, is_queue, is_request};
use super::subscribing::{self, Habits, Subscribing};
use super::transaction::{Commit, Stage, Transaction};
use super::vpn::Vpn;
use crate::cache::Reason;
use crate::clock::{self, Millis};
use crate::settings::Flow;
use crate::store::journal::{DeadReason, Definition};
use crate::subject;

/// Dropping it ends the connection's subscriptions and frees their backlog.
pub struct Client {
    pub vpn: Arc<Vpn>,
    connection: Arc<Connection>,
    aftermath: Aftermath,
    habits: Habits,
}

impl Client {
    pub(super) fn new(vpn: Arc<Vpn>, account: Arc<Account>, hello: Hello) -> Self {
        let connection = Connection::new(
            hello,
            account,
            &vpn.routing.shared,
            &vpn.rules,
            &vpn.resources.spiller,
            vpn.audit.as_ref(),
        );
        let Hello { protocol, address, name, .. } = &connection.hello;
        connection.audit(|ledger| {
            ledger.write("login", json!({"address": address, "protocol": protocol, "client": name}))
        });
        vpn.connections.lock().insert(connection.id, connection.clone());
        vpn.monitor().add(Counter::Connections, 1);
        if connection.account.revoked.load(Relaxed) {
            connection.outbox.close(Closed::Revoked);
        }
        Self { vpn, connection, aftermath: Aftermath::default(), habits: Habits::default() }
    }

    /// A client with every right, for a part of the broker itself.
    pub fn inside(vpn: &Arc<Vpn>, hello: Hello) -> Self {
        Self::new(vpn.clone(), Account::unrestricted(&vpn.name), hello)
    }

    /// Images remember this as their publisher.
    pub fn id(&self) -> u64 {
        self.connection.id
    }

    /// Holds the outbox and the account, for the connection's writer.
    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Publishes what one read brought. Subscriptions cannot change meanwhile, so `publish` must
    /// not use the broker in any other way. Call [`Self::wait`] afterwards if [`Self::must_wait`].
    #[inline]
    pub fn batch<T>(&mut self, now: Millis, publish: impl FnOnce(&mut Batch<'_, '_>) -> T) -> T {
        Batch::run(&self.vpn, &self.connection, &mut self.aftermath, now, publish)
    }

    /// Changes subscriptions. Nobody publishes meanwhile, so `edit` must not use the broker in any
    /// other way, and should end once [`Subscribing::is_enough`].
    pub fn subscribing<T>(
        &mut self,
        now: Millis,
        edit: impl FnOnce(&mut Subscribing<'_>) -> T,
    ) -> T {
        subscribing::edit(&self.vpn, &self.connection, &mut self.habits, now, edit)
    }

    /// One [`Subscribing::open_address`].
    pub fn open_address(&mut self, tag: Tag, address: &[u8]) -> Result<Session, Refusal> {
        self.subscribing(clock::now(), |edit| edit.open_address(tag, address))
    }

    /// One [`Subscribing::open`].
    pub fn open(
        &mut self,
        tag: Tag,
        label: &str,
        options: Option<Options>,
        flow: Option<Flow>,
    ) -> Result<Session, Refusal> {
        self.subscribing(clock::now(), |edit| edit.open(tag, label, options, flow))
    }

    /// One [`Subscribing::follow`].
    pub fn follow(&mut self, session: &Session, pattern: &[u8]) -> Result<(), Refusal> {
        self.subscribing(clock::now(), |edit| edit.follow(session, pattern))
    }

    /// Ends the session with this tag, if there is one.
    pub fn unsubscribe(&mut self, tag: &[u8]) {
        if self.connection.subscriptions.lock().get(tag).is_some() {
            self.subscribing(clock::now(), |edit| edit.unsubscribe(tag, None));
        }
    }

    fn counted<T>(&self, subject: &[u8], result: Result<T, Refusal>) -> Result<T, Refusal> {
        result.inspect_err(|refusal| self.connection.count_refusal(subject, refusal))
    }

    /// Refuses a subject on which everything that the client sends would be refused.
    pub fn check_target(&self, subject: &[u8]) -> Result<(), Refusal> {
        if is_request(subject) {
            return Ok(());
        }
        let checked = self.connection.check_target(subject);
        self.counted(subject, checked.and_then(|()| self.vpn.durables.check_exists(subject)))
    }

    /// Adds a message to a transaction, to be published by [`Batch::commit`].
    pub fn add_to(
        &self,
        transaction: &mut Transaction,
        message: Message<'_>,
    ) -> Result<(), Refusal> {
        let mut add = || {
            self.connection.check_target(message.subject)?;
            let is_stored =
                Instructions::read(message.headers, false)?.persistent || is_queue(message.subject);
            if is_stored && self.vpn.durables.replicas_of(message.subject).is_some() {
                return Err(Refusal::NoTransactions);
            }
            if !message.reply.is_empty() {
                check_reply(message.reply)?;
            }
            if let Some(bus) = self.vpn.remote.get().filter(|bus| bus.carries(message.subject)) {
                bus.admit(&message)?;
            }
            transaction.add(message)
        };
        self.vpn.monitor().add(Counter::MessagesIn, 1);
        self.vpn.monitor().add(Counter::BytesIn, message.payload.len() as u64);
        self.counted(message.subject, add())
    }

    /// `token` tells it from every other queue.
    pub fn make_temporary_queue(&self, token: &str) -> Result<TemporaryQueue, Refusal> {
        let subject = [QUEUE_PREFIX, TEMPORARY_QUEUE_PREFIX, token.as_bytes()].concat();
        let made = match self.connection.account.rights.load().may_hear(&subject) {
            true => {
                self.vpn.durables.make_temporary_queue(subject::text(&subject).into(), self.id())
            }
            false => Err(Refusal::NotPermitted),
        };
        self.counted(&subject, made)
    }

    /// One of the user's durables.
    pub fn find_durable(&self, name: &str) -> Result<Definition, Refusal> {
        self.counted(name.as_bytes(), self.vpn.durables.find(name, &self.connection.account))
    }

    /// Deletes one of the user's durables that nobody is using, and returns once that is on disk.
    pub async fn delete_durable(&self, name: String) -> Result<(), Refusal> {
        let admin = Admin::new(self.vpn.clone(), self.connection.account.clone());
        off_routing_threads(move || admin.unsubscribe(&name)).await
    }

    /// Makes a dead letter of a message that no durable holds.
    pub fn give_up_on(&self, message: Message<'_>, reason: DeadReason) {
        self.vpn.durables.bury(message, reason, clock::now());
    }

    pub fn must_wait(&self) -> bool {
        let Aftermath { slow, journal_is_behind, request, commit, must_yield, .. } =
            &self.aftermath;
        !slow.is_empty()
            || *journal_is_behind
            || request.is_some()
            || commit.is_some()
            || *must_yield
            || self.habits.has_joined_group
            || self.connection.awaits_audit.load(Relaxed)
    }

    /// Waits as long as the last batch has earned, and finishes a long request or a commit. The
    /// connection's writer must run meanwhile. This is not cancel-safe.
    pub async fn wait(&mut self) {
        let began = (self.must_wait() && self.vpn.remote.get().is_some()).then(clock::nanos);
        self.wait_for_others().await;
        while let Some(commit) = &self.aftermath.commit {
            if let Stage::NeedsRoom(bytes) = commit.stage {
                _ = self.vpn.durables.flush(bytes).await;
            }
            self.batch(clock::now(), |batch| batch.continue_commit());
            self.wait_for_others().await;
        }
        if let Some(began) = began {
            self.aftermath.held.note(began, clock::nanos());
        }
    }

    async fn wait_for_others(&mut self) {
        if std::mem::take(&mut self.aftermath.must_yield) {
            tokio::task::yield_now().await;
        }
        if std::mem::take(&mut self.habits.has_joined_group)
            && let Some(bus) = self.vpn.remote.get()
        {
            bus.groups_joined().await;
        }
        if let Some(request) = self.aftermath.request.take() {
            Box::pin(request.finish(&self.vpn, &self.connection)).await;
        }
        if let Some(pause) = self.take_pause() {
            self.aftermath.is_careful =
                Box::pin(pause.run(&self.connection, &self.vpn.rules.flow)).await;
        }
        while self.connection.awaits_audit.load(Relaxed) {
            tokio::time::sleep(Duration::from_millis(10)).await;
            self.connection.audit(|_| {});
        }
        while std::mem::take(&mut self.aftermath.journal_is_behind) {
            tokio::time::sleep(Duration::from_millis(1)).await;
            self.aftermath.journal_is_behind = self.vpn.durables.is_behind();
        }
    }

    /// The wait that the last batch has earned for slow backlogs.
    pub(super) fn take_pause(&mut self) -> Option<Pause> {
        let slow = std::mem::take(&mut self.aftermath.slow);
        (!slow.is_empty()).then(|| Pause::new(slow))
    }

    /// Whether some images rely on it: it has published, and would answer recap requests.
    fn is_feed(&self) -> bool {
        self.aftermath.has_fed && !self.habits.feeds.is_empty() && !self.connection.hello.is_bus
    }

    /// The shortest `publisher_timeout` of any cache that is longer than `waited`, if this is a feed.
    pub fn publisher_timeout_above(&self, waited: Duration) -> Option<Duration> {
        let caches = self.vpn.caches().all.iter().filter(|_| self.is_feed());
        caches.map(|cache| cache.settings.publisher_timeout).filter(|&it| it > waited).min()
    }

    /// Marks its images in the caches whose `publisher_timeout` is `timeout`.
    pub fn fell_silent(&self, timeout: Duration) {
        let now = clock::now();
        for (number, cache) in self.vpn.caches().all.iter().enumerate() {
            if cache.settings.publisher_timeout == timeout {
                let all = self.departure(Reason::PublisherSilent);
                let departure = Departure { cache: Some(number), last_heard: Some(now), ..all };
                self.vpn.publisher_departed(departure, now);
            }
        }
    }

    fn departure(&self, reason: Reason) -> Departure {
        let patterns = self.habits.feeds.clone();
        Departure { publisher: Some(self.id()), patterns, reason, cache: None, last_heard: None }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Durables have all of a stored transaction, so the cache and the subscribers must too.
        let is_stored = |commit: &Commit| matches!(commit.stage, Stage::PassingOn { .. });
        while self.aftermath.commit.as_deref().is_some_and(is_stored) {
            self.batch(clock::now(), |batch| batch.continue_commit());
        }
        let Self { vpn, connection, .. } = &*self;
        vpn.connections.lock().remove(&connection.id);
        connection.audit(Ledger::log_out);
        connection.outbox.clear();
        let subscriptions = std::mem::take(&mut *connection.subscriptions.lock());
        if subscriptions.count() > 0 {
            vpn.chores.remove_routes(subscriptions.into_routes());
            if vpn.chores.remove_some_routes(&vpn.routing) {
                connection.shared.has_chores.notify_one();
            }
        }
        if self.is_feed() {
            vpn.publisher_departed(self.departure(Reason::PublisherGone), clock::now());
        }
        if self.aftermath.has_fed && vpn.caches().all.iter().any(|cache| cache.settings.arbitrate) {
            let as_line =
                Departure { patterns: Vec::new(), ..self.departure(Reason::PublisherGone) };
            vpn.publisher_departed(as_line, clock::now());
        }
    }
}
