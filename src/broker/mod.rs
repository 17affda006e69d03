//! The broker: subjects, routing, sessions and access, for whichever listener a client came through.
//!
//! A listener logs a user in, gets a [`Client`], publishes through it in [`Batch`]es, and pulls
//! from its connection's [`Outbox`].
//!
//! The modules import one another in this order only, each from those after it: `client`; `batch`,
//! `subscribing`, `upkeep` and `schedule`; `requests`; `admin`; `vpn`; `transaction`; `history`; `connection`, `durable` and `chores`; `audit`;
//! `router`; `outbox`; `picture` and `backlog`; and the rest.
//!
//! Locks are taken in this order: a VPN's routes, a connection's subscriptions, a cache shard, a
//! channel, an outbox.

mod access;
pub mod admin;
pub mod audit;
mod backlog;
mod batch;
mod chores;
mod client;
mod connection;
pub mod dead_letter;
pub mod durable;
pub mod feed;
pub mod headers;
pub mod history;
mod ids;
mod memory;
mod monitor;
pub mod options;
pub mod order;
pub mod original;
mod outbound;
mod outbox;
pub mod parcel;
mod pause;
mod picture;
mod record;
mod refusal;
pub mod remote;
pub mod report;
mod requests;
mod reserved;
mod router;
pub mod schedule;
mod selector;
mod shared;
#[cfg(test)]
mod simulation;
mod spiller;
mod subscribing;
mod subscriptions;
mod transaction;
mod unstored;
mod upkeep;
mod users;
mod vpn;
mod work;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde_json::{Value, json};

pub use access::Account;
pub use batch::Batch;
pub use chores::Departure;
pub use client::Client;
pub use connection::{Connection, Hello};
pub use durable::TemporaryQueue;
pub use memory::{Charge, Memory};
pub use monitor::{Counter, Monitor};
pub use outbound::Carrier;
pub use outbox::{Ack, Closed, Delivery, DeliveryKind, Outbox, Session};
pub use record::{Message, Record, Records, Tag};
pub use refusal::{Refusal, error_body};
pub use remote::Remote;
pub use requests::MAX_IMAGES;
pub use reserved::{
    ACK_PREFIX, EVENT_PREFIX, QUEUE_PREFIX, RECAP_PREFIX, TEMPORARY_QUEUE_PREFIX, is_queue,
    is_request, is_reserved, is_temporary_queue,
};
pub use router::{Import, ReplyPath, Router};
pub use selector::Selector;
pub use transaction::Transaction;
pub use upkeep::Upkeep;
pub use users::{Credentials, LoginRefused, token_digest};
pub use vpn::{Resources, Vpn};

use self::users::Users;
use crate::settings::{DEFAULT_VPN, Limits, Settings};
pub use crate::store::journal::{DEAD_QUEUE, DeadReason, Definition, Outcome, Position};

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
    pub fn new(resources: Arc<Resources>, vpns: Vec<Arc<Vpn>>, settings: &Settings) -> Self {
        let users = Users::new(settings);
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
        self.default_vpn().monitor()
    }

    pub fn default_vpn(&self) -> &Arc<Vpn> {
        &self.vpns[DEFAULT_VPN]
    }

    /// Counts a socket that was just accepted, unless there are too many.
    pub fn take_seat(&self) -> Option<Seat> {
        // Even a refused login would add a line.
        if self.resources.audit_file.as_ref().is_some_and(|file| file.is_full()) {
            self.monitor().limit("audit_backlog", || json!({}));
            return None;
        }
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

    pub fn has_users(&self) -> bool {
        self.users.are_configured()
    }

    /// Whether a client with no credentials is turned away.
    pub fn requires_login(&self) -> bool {
        !self.users.admit_guests()
    }

    /// [`Self::authenticate`], for a protocol that has only a name and a password, or neither.
    pub async fn login(
        &self,
        user: &str,
        password: &str,
        from: &str,
    ) -> Result<Arc<Account>, LoginRefused> {
        self.authenticate(Credentials::password(user, password), from).await
    }

    /// Checks credentials, a password off the routing threads. With no users, anyone is an admin.
    pub async fn authenticate(
        &self,
        credentials: Credentials<'_>,
        from: &str,
    ) -> Result<Arc<Account>, LoginRefused> {
        self.users.check(credentials).await.inspect_err(|refused| {
            let claimed = self.users.claimed_by(credentials);
            let user = claimed.as_ref().map_or("", |account| &account.name);
            let vpn = claimed.as_ref().map_or(self.default_vpn(), |account| self.vpn_of(account));
            self.note_refused_login(
                vpn,
                user,
                json!({"address": from, "credentials": credentials.kind()}),
                *refused,
            );
        })
    }

    fn note_refused_login(&self, vpn: &Vpn, user: &str, mut detail: Value, refused: LoginRefused) {
        detail["reason"] = refused.to_string().into();
        if let Some(audit) = &vpn.audit {
            audit.write("login-refused", user, detail.clone());
        }
        detail["user"] = user.into();
        self.monitor().add(Counter::LoginsRefused, 1);
        self.monitor().raise("login-refused", || detail);
    }

    /// Lets a user in, once the audit file has that.
    pub async fn connect(
        &self,
        account: Arc<Account>,
        hello: Hello,
    ) -> Result<Client, LoginRefused> {
        let vpn = self.vpn_of(&account);
        let Some(file) = &self.resources.audit_file else {
            return Ok(Client::new(vpn.clone(), account, hello));
        };
        let detail = json!({"address": hello.address});
        let client = (!file.is_failing()).then(|| Client::new(vpn.clone(), account.clone(), hello));
        match client {
            Some(client) if file.flush().await => Ok(client),
            _ => {
                self.note_refused_login(vpn, &account.name, detail, LoginRefused::Unaudited);
                Err(LoginRefused::Unaudited)
            }
        }
    }

    /// Takes over a new list of users, and applies it to those who are connected.
    pub fn replace_users(&self, settings: &Settings) -> Result<(), String> {
        if let Some(user) = settings.users.values().find(|user| !self.vpns.contains_key(&user.vpn))
        {
            return Err(format!("the VPN {:?} is new, which takes a restart", user.vpn));
        }
        self.users.replace(settings);
        self.vpns().for_each(|vpn| vpn.durables.find_owners(&self.users));
        self.vpns().for_each(|vpn| subscribing::apply_rights(vpn));
        Ok(())
    }

    /// Ends every connection, without taking that for the loss of its publisher.
    pub fn close_connections(&self) {
        self.resources.stopping.store(true, Relaxed);
        for connection in self.vpns().flat_map(|vpn| vpn.connections()) {
            connection.outbox.close(Closed::Shutdown);
        }
    }

    /// Tells the clients that the node is going, and then ends their connections, a few at a time.
    pub async fn drain(&self) {
        /// For clients that move by themselves once they are told.
        const NOTICE: Duration = Duration::from_millis(500);
        const MOST_TIME: Duration = Duration::from_secs(4);
        const STEP: Duration = Duration::from_millis(50);
        self.vpns().for_each(|vpn| vpn.spread_news());
        tokio::time::sleep(NOTICE).await;
        let mut clients: Vec<_> = self.vpns().flat_map(|vpn| vpn.connections()).collect();
        clients.retain(|connection| !connection.hello.is_bus);
        let steps = MOST_TIME.div_duration_f32(STEP) as usize;
        for some in clients.chunks(clients.len().div_ceil(steps).max(1)) {
            some.iter().for_each(|connection| connection.outbox.close(Closed::Draining));
            tokio::time::sleep(STEP).await;
        }
        // Each listener gives up on its last ones within two seconds.
        while clients.iter().any(|connection| !connection.outbox.is_gone()) {
            tokio::time::sleep(STEP).await;
        }
    }

    /// Does what time calls for, until it is dropped.
    pub async fn keep_up(&self) {
        let vpns: Vec<_> = self.vpns().cloned().collect();
        let each =
            futures_util::future::join_all(vpns.iter().map(|vpn| Upkeep::new(vpn.clone()).run()));
        let clearing = futures_util::future::join_all(vpns.iter().map(schedule::clear_daily));
        let tallying = schedule::tally_hourly(&vpns);
        tokio::join!(each, upkeep::share_out(&self.resources, &vpns), clearing, tallying);
    }
}
