//! The broker: subjects, routing, sessions and access, for whichever listener a client came through.
//!
//! A listener logs a user in, gets a [`Client`], publishes through it in [`Batch`]es, and pulls
//! from the sessions that its [`Outbox`] names.
//!
//! Locks are taken in this order: a VPN's routes, a cache shard, a session.

mod access;
pub mod admin;
mod batch;
mod client;
mod durable;
pub mod headers;
mod ingest;
mod monitor;
pub mod options;
pub mod original;
mod outbox;
mod recap;
mod record;
mod remote;
pub mod report;
mod requests;
mod routes;
mod selector;
mod session;
#[cfg(test)]
mod simulation;
mod subscribe;
mod upkeep;
mod vpn;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use serde_json::json;

pub use access::{Account, EVENT_PREFIX, LoginRefused, RECAP_PREFIX};
pub use batch::Batch;
pub use client::{Client, Hello};
pub use ingest::Import;
pub use monitor::{Counter, Monitor};
pub use outbox::{Closed, Outbox};
pub use record::{Message, Tag};
pub use remote::{Adoption, Remote, is_reserved};
pub use requests::{ACK_PREFIX, MAX_IMAGES, ReplyPath, error_body};
pub use selector::Selector;
pub use session::{Ack, Delivery, DeliveryKind, Owner, Session};
pub use vpn::{Resources, Vpn};

use self::access::Users;
use crate::settings::{DEFAULT_VPN, Limits, User};

/// Why the broker will not do what a client asked. The connection may go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("not permitted")]
    NotPermitted,
    #[error("the subject is the broker's own")]
    ReservedSubject,
    #[error("Tickwell-* headers are the broker's own")]
    ReservedHeader,
    #[error("invalid subject")]
    BadSubject,
    #[error("malformed headers")]
    BadHeaders,
    #[error("the limit {0} is reached")]
    Limit(&'static str),
    #[error("{0}")]
    BadRequest(String),
    #[error("there is no such {0}")]
    NotFound(&'static str),
}

impl Refusal {
    /// The stable code in `{"error":{"code":…}}`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotPermitted | Self::ReservedSubject | Self::ReservedHeader => "not-permitted",
            Self::BadSubject | Self::BadHeaders | Self::BadRequest(_) => "bad-request",
            Self::Limit(_) => "limit",
            Self::NotFound(_) => "not-found",
        }
    }
}

pub struct Broker {
    pub resources: Arc<Resources>,
    vpns: BTreeMap<String, Arc<Vpn>>,
    users: Users,
    connections: Arc<AtomicU64>,
}

/// One of `max_connections`, until it is dropped.
pub struct Seat(Arc<AtomicU64>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Broker {
    /// `vpns` must hold the default one, and each that a user names.
    pub fn new(
        resources: Arc<Resources>,
        vpns: Vec<Arc<Vpn>>,
        users: &BTreeMap<String, User>,
    ) -> Self {
        let users = Users::new(users);
        vpns.iter().for_each(|vpn| vpn.durables.find_owners(&users));
        let vpns = vpns.into_iter().map(|vpn| (vpn.name.clone(), vpn)).collect();
        Self { resources, vpns, users, connections: Arc::default() }
    }

    pub fn limits(&self) -> &Limits {
        &self.resources.limits
    }

    pub fn vpns(&self) -> impl Iterator<Item = &Arc<Vpn>> {
        self.vpns.values()
    }

    pub fn vpn_of(&self, account: &Account) -> &Arc<Vpn> {
        &self.vpns[&account.vpn]
    }

    /// Takes what happens before a connection has a VPN.
    pub fn monitor(&self) -> &Monitor {
        self.vpns[DEFAULT_VPN].monitor()
    }

    /// Counts a socket that was just accepted, unless there are too many.
    pub fn take_seat(&self) -> Option<Seat> {
        let seat = Seat(self.connections.clone());
        if self.connections.fetch_add(1, Relaxed) < self.limits().max_connections {
            return Some(seat);
        }
        self.monitor().limit("max_connections", || json!({}));
        None
    }

    pub fn seats_taken(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    pub fn requires_login(&self) -> bool {
        self.users.required()
    }

    /// Checks a password off the routing threads. With no users, anyone is let in as an admin.
    pub async fn login(
        &self,
        user: &str,
        password: &str,
        from: &str,
    ) -> Result<Arc<Account>, LoginRefused> {
        self.users.login(user, password).await.inspect_err(|_| {
            self.monitor().add(Counter::LoginsRefused, 1);
            // The name is left out, as people type passwords into it.
            self.monitor().raise("login-refused", || json!({"address": from}));
        })
    }

    pub fn connect(&self, account: Arc<Account>, hello: Hello) -> Client {
        Client::new(self.vpn_of(&account).clone(), account, hello)
    }

    /// Takes over a new list of users, and applies it to those who are connected.
    pub fn replace_users(&self, users: &BTreeMap<String, User>) -> Result<(), String> {
        if let Some(user) = users.values().find(|user| !self.vpns.contains_key(&user.vpn)) {
            return Err(format!("the VPN {:?} is new, which takes a restart", user.vpn));
        }
        self.users.replace(users);
        self.vpns().for_each(|vpn| vpn.durables.find_owners(&self.users));
        self.vpns().for_each(|vpn| vpn.apply_rights());
        Ok(())
    }

    /// Ends every connection, without taking that for the loss of its publisher.
    pub fn close_connections(&self) {
        self.resources.stopping.store(true, Relaxed);
        for peer in self.vpns().flat_map(|vpn| vpn.peers()) {
            peer.owner.outbox.close(Closed::Shutdown);
        }
    }
}

fn is_set(flag: &AtomicBool) -> bool {
    flag.load(Relaxed)
}
