//! A connection, as the rest of the broker sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde_json::json;

use super::access::Account;
use super::audit::{Audit, Ledger};
use super::backlog::Rules;
use super::ids::Ids;
use super::monitor::Counter;
use super::outbox::{
    Gauges, Outbox, Publisher, Session, SessionKey, SessionState, Subscriber, Terms,
};
use super::record::Tag;
use super::refusal::Refusal;
use super::reserved::is_reserved;
use super::router::{ReplyPath, Routes, Subscription};
use super::shared::Shared;
use super::spiller::Spiller;
use super::subscriptions::Subscriptions;
use crate::clock::{self, Millis};
use crate::subject;

const MAX_NAME_CHARS: usize = 128;

/// What a connection says about itself.
#[derive(Clone, Debug, Default)]
pub struct Hello {
    /// From [`Connection::next_id`], if the client was told its id before it logged in.
    pub id: Option<u64>,
    pub protocol: &'static str,
    pub address: String,
    pub name: String,
    /// It does not want its own messages.
    pub no_echo: bool,
    /// It wants a 503 status when nobody is subscribed to a request.
    pub no_responders: bool,
    /// The broker's replies reach its plain session under this tag, with no subscription.
    pub reply_tag: Option<Tag>,
    /// It is the bus: it may publish on the broker's own subjects, and is never slowed by back-off.
    pub is_bus: bool,
}

pub struct Connection {
    pub id: u64,
    pub hello: Hello,
    pub(super) since: Millis,
    /// As in `hello`, until the client says otherwise. A subscription keeps the echo that it began with.
    pub no_echo: AtomicBool,
    pub no_responders: AtomicBool,
    pub account: Arc<Account>,
    pub shared: Arc<Shared>,
    pub outbox: Arc<Outbox>,
    /// The broker's own connections have none.
    pub(super) ledger: Option<Box<Ledger>>,
    /// It has added to an audit file that is far behind, and must wait for that.
    pub(super) awaits_audit: AtomicBool,
    /// The session of its plain subscriptions, and of the broker's replies.
    pub(super) plain: SessionKey,
    all_replies: Option<Arc<Subscription>>,
    pub(super) subscriptions: Arc<Mutex<Subscriptions>>,
    /// The plain subscriptions that its user has just lost the right to, for its listener to tell.
    pub(super) withdrawn: Mutex<Vec<Arc<Subscription>>>,
    /// The revision of the account's rights that the subscriptions were checked against.
    pub(super) rights_revision: AtomicU64,
    /// The sessions that it is backing off for.
    pub(super) waiting_for: Mutex<Vec<u64>>,
}

impl Connection {
    pub fn next_id() -> u64 {
        static IDS: Ids = Ids::new();
        IDS.next()
    }

    pub(super) fn new(
        mut hello: Hello,
        account: Arc<Account>,
        shared: &Arc<Shared>,
        rules: &Arc<Rules>,
        spiller: &Arc<Spiller>,
        audit: Option<&Audit>,
    ) -> Arc<Self> {
        let id = hello.id.unwrap_or_else(Self::next_id);
        hello.name = hello.name.chars().take(MAX_NAME_CHARS).collect();
        let subscriptions = Arc::<Mutex<Subscriptions>>::default();
        let for_events = Arc::downgrade(&subscriptions);
        let subscriber = Subscriber {
            connection: id,
            name: hello.name.clone(),
            address: hello.address.clone(),
            // Events are raised with the outbox locked, and this lock comes before that one.
            plain_patterns: Box::new(move || {
                Some(for_events.upgrade()?.try_lock()?.first_plain_patterns())
            }),
            account: account.clone(),
            shared: shared.clone(),
        };
        let outbox = Outbox::new(subscriber, rules, spiller.clone());
        let plain = outbox.open(Tag::new(), Terms::plain(rules), &[], false);
        let all_replies = hello.reply_tag.clone().map(|tag| {
            let mut subscription = Subscription::new(&outbox, plain, tag, b">");
            subscription.is_plain = true;
            Arc::new(subscription)
        });
        Arc::new(Self {
            id,
            ledger: audit
                .filter(|_| !hello.is_bus)
                .map(|audit| Box::new(Ledger::new(audit.clone(), &account.name, id))),
            awaits_audit: AtomicBool::new(false),
            no_echo: hello.no_echo.into(),
            no_responders: hello.no_responders.into(),
            hello,
            rights_revision: AtomicU64::new(account.revision.load(Relaxed)),
            account,
            shared: shared.clone(),
            outbox,
            plain,
            all_replies,
            subscriptions,
            withdrawn: Mutex::default(),
            since: clock::now(),
            waiting_for: Mutex::default(),
        })
    }

    /// A session to pull from, for a listener that pulls them one by one.
    pub fn next_ready(&self, now: Millis) -> Option<Session> {
        Session::next_ready(&self.outbox, now)
    }

    /// Passes the pattern and the queue group of each plain subscription that has lost its right.
    pub fn take_withdrawn(&self, mut tell: impl FnMut(&[u8], Option<&[u8]>)) {
        let withdrawn = std::mem::take(&mut *self.withdrawn.lock());
        for subscription in withdrawn {
            tell(&subscription.pattern, subscription.group.as_ref().map(|group| &*group.name));
        }
    }

    /// Shows `visit` the plain session if it is in use, and the others. It must not call the broker.
    pub(super) fn survey(&self, now: Millis, mut visit: impl FnMut(&SessionState, Gauges)) {
        let has_plain = self.subscriptions.lock().has_plain();
        self.outbox.survey(now, |session, gauges| {
            if session.id != { self.plain.id } || has_plain || gauges.messages > 0 {
                visit(session, gauges);
            }
        });
    }

    pub(super) fn as_publisher(&self) -> Publisher {
        Publisher { connection: self.id, never_backs_off: self.hello.is_bus }
    }

    /// The way by which the broker's own answer on `reply` reaches this connection.
    pub(super) fn reply_path(&self, reply: &[u8], routes: &Routes) -> ReplyPath {
        let mut to = smallvec::SmallVec::new();
        match &self.all_replies {
            _ if reply.is_empty() => {}
            Some(all_replies) => to.push(all_replies.clone()),
            None => routes.matches(reply, |node| {
                let own = node.all().filter(|to| Arc::ptr_eq(&to.outbox, &self.outbox));
                to.extend(own.filter(|to| to.wants(reply, 0)).cloned());
            }),
        }
        ReplyPath::new(reply, to)
    }

    /// Refuses a subject on which it may not publish a message of its own.
    pub(super) fn check_target(&self, subject: &[u8]) -> Result<(), Refusal> {
        if is_reserved(subject) {
            Err(Refusal::ReservedSubject)
        } else if !subject::is_literal(subject) {
            Err(Refusal::BadSubject)
        } else if !self.account.rights.load().may_publish(subject) {
            Err(Refusal::NotPermitted)
        } else {
            Ok(())
        }
    }

    /// Lets `write` add to the audit file, if there is one.
    pub(super) fn audit(&self, write: impl FnOnce(&Ledger)) {
        if let Some(ledger) = &self.ledger {
            write(ledger);
            self.awaits_audit.store(ledger.file().is_full(), Relaxed);
        }
    }

    /// Notes that it has asked for what is cached or kept of `subject`, by a request of this kind.
    pub fn audit_request(&self, kind: &str, subject: &[u8]) {
        self.audit(|ledger| {
            ledger.write("request", json!({"subject": subject::text(subject), "request": kind}))
        });
    }

    /// Counts that something which the connection asked about `subject` was refused.
    pub fn count_refusal(&self, subject: &[u8], refusal: &Refusal) {
        let monitor = &self.shared.monitor;
        let subject = &subject[..subject.len().min(subject::MAX_LEN)];
        let cause = || json!({"subject": subject::text(subject), "reason": refusal.to_string()});
        self.audit(|ledger| ledger.write("refused", cause()));
        let detail = || {
            let mut detail = cause();
            detail["connection"] = self.id.into();
            detail["user"] = self.account.name.as_str().into();
            detail["address"] = self.hello.address.as_str().into();
            detail
        };
        if let Some(limit) = refusal.limit() {
            return monitor.limit(limit, detail);
        }
        monitor.add(Counter::Denied, 1);
        monitor.raise("refused", detail);
    }
}
