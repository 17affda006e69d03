//! Reports and actions for operators, held to the caller's rights. Those that walk the caches or
//! wait for the disk must be called off the routing threads.

mod connections;
mod events;
mod history;
mod images;
mod needle;
pub(super) mod operations;
mod sessions;
mod stats;

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::events::EventSearch;
pub use self::stats::JOURNAL_COUNTERS;
use super::access::{Account, Grant};
use super::refusal::Refusal;
use super::report::{DurableReport, InstanceReport, Retried};
use super::vpn::Vpn;
use crate::cache::Cache;
use crate::settings::DEFAULT_VPN;
use crate::{clock, subject};

/// One user's view of its VPN.
#[derive(Clone)]
pub struct Admin {
    vpn: Arc<Vpn>,
    account: Arc<Account>,
}

/// The JSON body of a request, which may be left out.
pub fn read_body<T: Default + DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    if body.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body).map_err(|error| Refusal::BadRequest(error.to_string()))
}

impl Admin {
    pub fn new(vpn: Arc<Vpn>, account: Arc<Account>) -> Self {
        Self { vpn, account }
    }

    pub fn is_admin(&self) -> bool {
        self.account.rights.load().admin
    }

    pub fn require_admin(&self) -> Result<(), Refusal> {
        if self.is_admin() { Ok(()) } else { Err(Refusal::NotPermitted) }
    }

    /// Refuses a pattern that is malformed, or of which the user may hear nothing.
    pub(super) fn check_pattern(account: &Account, pattern: &str) -> Result<(), Refusal> {
        match account.rights.load().grant(pattern.as_bytes()) {
            _ if !subject::is_pattern(pattern.as_bytes()) => Err(Refusal::BadSubject),
            Grant::Nothing => Err(Refusal::NotPermitted),
            Grant::All | Grant::Part => Ok(()),
        }
    }

    fn note(&self, action: &str, target: Value) {
        self.audit("admin", json!({"action": action, "target": target}));
        let detail = || json!({"user": self.account.name, "action": action, "target": target});
        self.vpn.monitor().raise("admin", detail);
    }

    pub fn audit(&self, event: &str, detail: Value) {
        if let Some(audit) = &self.vpn.audit {
            audit.write(event, &self.account.name, detail);
        }
    }

    /// Notes a request for images or history that belongs to no connection. It stands for a login
    /// too, and so is refused while the audit file cannot be written.
    pub fn audit_request(&self, kind: &str, pattern: &str) -> Result<(), Refusal> {
        Self::check_pattern(&self.account, pattern)?;
        if self
            .vpn
            .audit
            .as_ref()
            .is_some_and(|audit| audit.file.is_failing() || audit.file.is_full())
        {
            return Err(Refusal::Unaudited);
        }
        self.audit("request", json!({"subject": pattern, "request": kind}));
        Ok(())
    }

    /// A user who is no admin sees only its own durables, and the queues that it may consume.
    pub fn durables(&self) -> Vec<DurableReport> {
        let rights = self.account.rights.load();
        let is_visible = |durable: &DurableReport| match durable.queue {
            true => rights.may_hear(durable.name.as_bytes()),
            false => durable.owner == self.account.name,
        };
        let now = clock::now();
        let all = self.vpn.durables.describe_all().into_iter();
        let all = all.map(|(durable, replicated)| DurableReport::new(durable, replicated, now));
        all.filter(|durable| rights.admin || is_visible(durable)).collect()
    }

    /// Moves dead letters back: all, or those of one durable or queue. Waits for the disk.
    pub fn retry_dead_letters(&self, from: Option<&str>) -> Result<Retried, Refusal> {
        self.require_admin()?;
        let retried = self.vpn.durables.retry(from)?;
        self.note("retry-dead-letters", from.into());
        Ok(retried)
    }

    /// For its owner or an admin. Waits for the disk.
    pub fn delete_durable(&self, name: &str) -> Result<(), Refusal> {
        self.vpn.durables.delete(name, &self.account, false)?;
        self.note("delete-durable", name.into());
        Ok(())
    }

    /// As [`Self::delete_durable`], unless somebody is using it.
    pub fn unsubscribe(&self, name: &str) -> Result<(), Refusal> {
        self.vpn.durables.delete(name, &self.account, true)?;
        self.note("delete-durable", name.into());
        Ok(())
    }

    /// Has the node send its clients elsewhere, and then stop. That concerns every VPN, so it is for
    /// the admins of the default one.
    pub fn drain(&self) -> Result<(), Refusal> {
        self.require_admin()?;
        if self.vpn.name != DEFAULT_VPN {
            return Err(Refusal::NotPermitted);
        }
        self.note("drain", self.vpn.resources.node_name.as_str().into());
        self.vpn.resources.draining.cancel();
        Ok(())
    }

    pub fn instances(&self) -> Vec<InstanceReport> {
        let local = |cache: &Cache| InstanceReport {
            node: self.vpn.resources.node_name.clone(),
            cluster: cache.name.clone(),
            distributed_cache: cache.settings.distributed_cache.clone(),
            state: "serving".into(),
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            last_loss_unix_ms: None,
        };
        match self.vpn.remote.get() {
            Some(remote) => remote.instances(),
            None => self.vpn.caches().all.iter().map(local).collect(),
        }
    }
}
