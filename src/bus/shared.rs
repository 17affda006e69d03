//! What the link shares with the broker's threads and with the tasks that answer requests.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, RwLock};
use serde_json::json;

use super::admission::Admission;
use super::clocks::Stalls;
use super::deletions::Deletions;
use super::inboxes::{Recent, inbox_of, reply_of};
use super::mail::Mail;
use super::outgoing::Outgoing;
use super::patterns::{Carried, INTERNAL, is_internal};
use super::questions::Questions;
use super::view::View;
use super::wire;
use crate::broker::order::{Deletion, Order, OriginId};
use crate::broker::parcel::Parcel;

use crate::broker::{Counter, Message, Monitor, Vpn, is_queue};
use crate::clock::{self, Nanos};
use crate::{settings, subject};

/// Replaces the file of deletions with these bytes.
pub type SaveDeletions = Box<dyn Fn(&[u8]) -> io::Result<()> + Send + Sync>;

/// It does not hold the VPN, as the VPN holds it.
pub struct Shared {
    pub carried: Carried,
    /// Keeps VPNs of different names apart, should they meet in one NATS account.
    pub space: u32,
    /// `bus.timeout`.
    pub timeout: Nanos,
    pub replicates: bool,
    pub order: Order,
    pub questions: Questions,
    /// The inboxes of requests that have come from the bus.
    owed: RwLock<Recent<()>>,
    owes_any: AtomicBool,
    pub admission: ArcSwap<Admission>,
    pub outgoing: Outgoing,
    pub mail: Mail,
    pub view: ArcSwap<View>,
    pub stalls: Mutex<Stalls>,
    pub deletions: Mutex<Deletions>,
    save_deletions: SaveDeletions,

    /// When the link last ran. A node that was frozen must not answer before it has noticed.
    pub last_run: AtomicU64,
    pub publishers_listen: AtomicBool,
    /// The connections that have published since this node was cut off from its peers.
    pub cut_off_publishers: Mutex<BTreeSet<u64>>,
}

impl Shared {
    pub fn new(
        vpn: &Vpn,
        id: OriginId,
        settings: &settings::Bus,
        mail: Mail,
        (deletions, save_deletions): (Deletions, SaveDeletions),
        now: Nanos,
    ) -> Arc<Self> {
        let caches = &vpn.caches().all;
        let max_subjects = caches.iter().map(|cache| cache.settings.max_subjects);
        let order = Order::new(id, caches.len(), max_subjects.fold(0, u64::saturating_add));
        order.set_deletions(deletions.all().cloned().collect());
        let replicated = settings.replicated.iter().filter(|pattern| !is_queue(pattern.as_bytes()));
        Arc::new(Self {
            carried: Carried::new(
                &settings.subjects.iter().chain(replicated).cloned().collect::<Vec<_>>(),
            ),
            timeout: settings.timeout.as_nanos() as Nanos,
            replicates: !settings.replicated.is_empty(),
            questions: Questions::default(),
            owed: RwLock::default(),
            owes_any: AtomicBool::new(false),
            space: wire::checksum(&vpn.name),
            order,
            admission: ArcSwap::default(),
            outgoing: Outgoing::new(&vpn.resources.memory),
            mail,
            view: ArcSwap::default(),
            stalls: Mutex::new(Stalls::new(now)),
            deletions: Mutex::new(deletions),
            save_deletions,

            last_run: AtomicU64::new(now),
            publishers_listen: AtomicBool::new(false),
            cut_off_publishers: Mutex::default(),
        })
    }

    /// One of the nodes' own subjects on the bus.
    pub fn internal(&self, rest: impl std::fmt::Display) -> String {
        format!("{INTERNAL}.{:x}.{rest}", self.space)
    }

    /// Where the answers to this node's requests come.
    pub fn inbox(&self, last_token: impl std::fmt::Display) -> String {
        inbox(self.order.own, last_token)
    }

    /// The reply subject of a message, if the answer has to be brought back specially.
    #[inline]
    pub fn uncarried_reply<'a>(&self, message: &Message<'a>) -> Option<&'a [u8]> {
        if message.reply.is_empty() && message.headers.is_empty() {
            return None;
        }
        reply_of(message).filter(|reply| !self.carried.holds(reply) && !is_internal(reply))
    }

    /// Notes that the answers to a message from the bus are to go there.
    #[inline]
    pub fn owe_reply(&self, message: &Message<'_>) {
        if let Some(reply) = self.uncarried_reply(message) {
            drop(self.owed.write().note(&inbox_of(reply), clock::nanos(), || ()));
            self.owes_any.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn owes_reply(&self, subject: &[u8]) -> bool {
        self.owes_any.load(Relaxed) && self.owed.read().contains(&inbox_of(subject))
    }

    pub fn send(&self, parcel: Parcel, monitor: &Monitor) {
        let dropped = self.outgoing.push(parcel);
        if dropped > 0 {
            monitor.add(Counter::BusUnsent, dropped);
            monitor.add(Counter::Dropped, dropped);
            monitor.raise_many("drop", dropped, || json!({"session": "bus", "dropped": dropped}));
        }
    }

    /// Only the link calls this.
    pub fn change_admission(&self, change: impl FnOnce(&mut Admission)) {
        let mut admission = Admission::clone(&self.admission.load());
        change(&mut admission);
        self.admission.store(Arc::new(admission));
    }

    /// Whether this node's instance of the cache with this number may answer.
    pub fn answers(&self, cache_number: usize, now: Nanos) -> bool {
        let view = self.view.load();
        let own = &view.own[cache_number];
        let is_awake = now < self.last_run.load(Relaxed) + self.timeout;
        own.standing.patterns.is_empty() || (own.answers && is_awake)
    }

    /// Returns those of `deletions` that are new, once they have been saved.
    pub fn learn_deletions(
        &self,
        mut deletions: Vec<Deletion>,
        monitor: &Monitor,
    ) -> Vec<Deletion> {
        let mut known = self.deletions.lock();
        deletions.retain(|deletion| known.add(deletion));
        if deletions.is_empty() {
            return deletions;
        }
        self.order.set_deletions(known.all().cloned().collect());
        if std::mem::take(&mut known.has_overflowed) {
            monitor.limit("bus_deletions", || json!({}));
        }
        if let Err(error) = (self.save_deletions)(&known.write()) {
            monitor.raise("disk", || json!({"error": format!("cannot save deletions: {error}")}));
        }
        deletions
    }
}

/// Where the answers to a node's requests come.
pub fn inbox(origin: OriginId, last_token: impl std::fmt::Display) -> String {
    format!("{INTERNAL}.inbox.{origin:x}.{last_token}")
}

/// Counts something from the bus that is not acted on.
pub fn refuse(monitor: &Monitor, subject: &[u8], reason: &str) {
    monitor.add(Counter::BusRefused, 1);
    let subject = subject::text(&subject[..subject.len().min(subject::MAX_LEN)]);
    monitor.raise("bus", || json!({"state": "refused", "subject": subject, "reason": reason}));
}
