//! Whom an outbox is for, as its rules and its events need to know.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::session::SessionState;
use crate::broker::access::Account;
use crate::broker::monitor::Counter;
use crate::broker::shared::Shared;

pub struct Subscriber {
    pub connection: u64,
    /// The client's own name for itself.
    pub name: String,
    pub address: String,
    /// Names the session of the plain subscriptions, unless they are being changed just now.
    pub plain_patterns: Box<dyn Fn() -> Option<String> + Send + Sync>,
    pub account: Arc<Account>,
    pub shared: Arc<Shared>,
}

impl Subscriber {
    pub fn may_hear(&self, subject: &[u8]) -> bool {
        self.account.rights.load().may_hear(subject)
    }

    #[inline]
    pub fn rights_revision(&self) -> u32 {
        self.account.revision.load(Relaxed) as u32
    }

    /// `detail` with what identifies a session, for an event.
    pub fn describe(&self, session: Option<&SessionState>, mut detail: Value) -> Value {
        detail["session"] = session.map_or(0, |session| session.id).into();
        detail["connection"] = self.connection.into();
        detail["client"] = self.name.as_str().into();
        detail["user"] = self.account.name.as_str().into();
        detail["address"] = self.address.as_str().into();
        let label = session.map(SessionState::label).filter(|label| !label.is_empty());
        detail["subscription"] = label.or_else(&self.plain_patterns).unwrap_or_default().into();
        detail
    }

    /// Raises the event that a session's `spill` or `backoff` is now in this state.
    #[cold]
    pub fn raise_state(&self, kind: &'static str, state: &str, session: Option<&SessionState>) {
        self.shared.monitor.raise(kind, || self.describe(session, json!({"state": state})));
    }

    #[cold]
    pub fn count_drop(&self, session: Option<&SessionState>, messages: u64, cause: &str) {
        let detail = || self.describe(session, json!({"dropped": messages, "cause": cause}));
        self.shared.monitor.add(Counter::Dropped, messages);
        self.shared.monitor.raise_many("drop", messages, detail);
    }
}
