//! The broker's hold on the link. All of it runs on the broker's threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;

use super::asking::Asking;
use super::groups::Groups;
use super::mail::Request;
use super::nats::Side;
use super::patterns::any_covers;
use super::shared::Shared;
use super::view::report;
use crate::broker::durable::Answer;
use crate::broker::order::{Deletion, MessageId, Order, Span};
use crate::broker::parcel::Parcel;
use crate::broker::report::{BusState, Health, InstanceReport};
use crate::broker::{Account, Carrier, Counter, Message, Refusal, Remote, ReplyPath, Vpn};
use crate::clock::{self, Nanos};
use crate::subject;

pub struct Handle {
    pub shared: Arc<Shared>,
    /// Weak because the VPN holds this.
    pub vpn: Weak<Vpn>,
    side: Arc<Side>,
    groups: Arc<Groups>,
}

impl Handle {
    /// Also returns the second connection, which does nothing until it is run.
    pub fn new(vpn: &Arc<Vpn>, shared: &Arc<Shared>) -> (Self, Arc<Side>) {
        let vpn = Arc::downgrade(vpn);
        let for_errors = vpn.clone();
        let side = Side::new(shared.inbox("side"), shared.timeout, move |error| {
            let detail = || json!({"state": "error", "connection": "second", "error": error});
            for_errors.upgrade().inspect(|vpn| vpn.monitor().raise("bus", detail));
        });
        (Self { shared: shared.clone(), vpn, side: side.clone(), groups: Arc::default() }, side)
    }

    fn count_unsent(&self) {
        self.vpn.upgrade().inspect(|vpn| vpn.monitor().add(Counter::BusUnsent, 1));
    }
}

impl Carrier for Handle {
    fn order(&self) -> &Order {
        &self.shared.order
    }

    fn carries(&self, subject: &[u8]) -> bool {
        self.shared.carried.holds(subject)
    }

    fn serves_groups(&self) -> bool {
        self.side.server().is_some() && self.shared.view.load().is_on_the_bus
    }

    fn owes_reply(&self, message: &Message<'_>) -> bool {
        self.shared.owes_reply(message.subject)
            && self.admit(message).inspect_err(|_| self.count_unsent()).is_ok()
    }

    fn admit(&self, message: &Message<'_>) -> Result<(), Refusal> {
        self.shared.admission.load().check(message)
    }

    fn unread_since(&self, now: Nanos) -> Nanos {
        self.shared.stalls.lock().unread_since(now)
    }

    fn send(&self, parcel: Parcel) {
        let Some(vpn) = self.vpn.upgrade() else { return };
        let view = self.shared.view.load();
        if !view.is_on_the_bus && !view.peers.is_empty() {
            self.shared.cut_off_publishers.lock().insert(parcel.connection);
        }
        self.shared.send(parcel, vpn.monitor());
    }
}

impl Remote for Handle {
    fn share_deletion(&self, patterns: &[String], now: Nanos) {
        let Some(vpn) = self.vpn.upgrade() else { return };
        let deletion = |(pattern, tag)| {
            let id = MessageId { origin: self.shared.order.own, tag };
            Deletion { id, span: Span { earliest: now, latest: tag }, pattern }
        };
        let carried = self.shared.carried.part_of(patterns).into_iter();
        let deletions = carried.zip(now..).map(deletion).collect();
        let new = self.shared.learn_deletions(deletions, vpn.monitor());
        self.shared.deletions.lock().unsent.extend(new);
        self.shared.outgoing.filled.notify_one();
    }

    fn take_request(&self, asked: &Message<'_>, account: &Arc<Account>, to: &ReplyPath) -> bool {
        let Some(vpn) = self.vpn.upgrade() else { return false };
        let asking = Asking { vpn: &vpn, shared: &self.shared };
        let is_ours = !asked.reply.is_empty() && asking.needs_the_bus(asked.subject);
        if is_ours {
            asking.post(Request::from_client(asked, account, to));
        }
        is_ours
    }

    fn ask_peers(&self, subject: &[u8], answer: &Arc<Answer>) -> Option<u64> {
        let view = self.shared.view.load();
        let nodes =
            view.nodes.values().filter(|node| any_covers(&node.beat.carries, subject)).count();
        let is_heard = nodes > 0 && view.is_on_the_bus && self.carries(subject);
        is_heard.then(|| {
            self.shared.questions.ask(answer, nodes, clock::nanos() + self.shared.timeout / 3)
        })?
    }

    fn join_group(&self, pattern: &[u8], group: &[u8]) -> Option<Box<dyn Send + Sync>> {
        let key = (subject::text(pattern).into(), subject::text(group).into());
        Some(Box::new(self.groups.join(key, &self.side, &self.shared, &self.vpn)?))
    }

    fn groups_joined(&self) -> BoxFuture<'_, ()> {
        let joined = async {
            if self.shared.view.load().is_on_the_bus {
                self.side.connected().await;
                self.side.flush().await;
            }
        };
        tokio::time::timeout(Duration::from_nanos(self.shared.timeout / 3), joined)
            .map(drop)
            .boxed()
    }

    fn note_recap_listener(&self) {
        self.shared.publishers_listen.store(true, Relaxed);
    }

    fn health(&self) -> Health {
        self.shared.view.load().health()
    }

    fn state(&self) -> BusState {
        if self.shared.view.load().is_on_the_bus { BusState::Connected } else { BusState::CutOff }
    }

    fn instances(&self) -> Vec<InstanceReport> {
        let Some(vpn) = self.vpn.upgrade() else { return Vec::new() };
        let view = self.shared.view.load();
        let own = view.own.iter().zip(&vpn.caches().all).map(|(own, cache)| InstanceReport {
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            ..report(&vpn.resources.node_name, &own.standing, None)
        });
        let unheard = if view.is_on_the_bus { "silent" } else { "unknown" };
        let peers = view.peers.iter();
        let peers = peers.map(|p| report(&p.node, &p.standing, p.silent.then_some(unheard)));
        let mut all: Vec<_> = own.chain(peers).collect();
        all.sort_by(|a, b| (&a.cluster, &a.node).cmp(&(&b.cluster, &b.node)));
        all
    }
}
