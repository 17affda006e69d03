//! Listing sessions, and closing their connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Admin;
use crate::broker::client::Peer;
use crate::broker::report::SessionReport;
use crate::broker::session::Verdict;
use crate::broker::{Closed, Refusal, Session};
use crate::clock::{self, millis};
use crate::subject;

impl Admin {
    /// The slowest first. A user who is no admin sees only its own, and no other's publishers.
    pub fn sessions(&self) -> Vec<SessionReport> {
        let (peers, mut waiting) = (self.vpn.peers(), BTreeMap::<u64, Vec<String>>::new());
        let may_see =
            |peer: &&Arc<Peer>| self.is_admin() || peer.owner.account.name == self.account.name;
        for peer in peers.iter().filter(may_see) {
            let name =
                if peer.owner.name.is_empty() { &peer.hello.address } else { &peer.owner.name };
            peer.waiting_for
                .lock()
                .iter()
                .for_each(|&id| waiting.entry(id).or_default().push(name.clone()));
        }
        let mut reports = Vec::new();
        for peer in peers.iter().filter(may_see) {
            let report = |s: &Arc<Session>| {
                session_report(peer, s, waiting.remove(&s.id).unwrap_or_default())
            };
            reports.extend(peer.sessions().iter().map(report));
        }
        reports.sort_by_key(|s| (std::cmp::Reverse((s.disk_bytes, s.slow, s.dropped)), s.id));
        reports
    }

    /// Ends the connection that a session belongs to.
    pub fn close_session(&self, id: u64) -> Result<(), Refusal> {
        self.require_admin()?;
        let session = self.vpn.sessions().into_iter().find(|session| session.id == id);
        session.ok_or(Refusal::NotFound("session"))?.owner.outbox.close(Closed::ByAdmin);
        self.note("close-session", id.into());
        Ok(())
    }
}

fn session_report(peer: &Peer, session: &Session, holding_up: Vec<String>) -> SessionReport {
    let (gauges, flow) = (session.gauges(clock::now()), &session.flow);
    let mut subscription = session.label.clone();
    if subscription.is_empty() {
        let subscribed = peer.subscribed.lock();
        subscription =
            subscribed.plain_patterns().take(4).map(subject::text).collect::<Vec<_>>().join(" ");
    }
    SessionReport {
        id: session.id,
        connection: peer.id(),
        client: peer.owner.name.clone(),
        user: peer.owner.account.name.clone(),
        address: peer.hello.address.clone(),
        protocol: peer.hello.protocol.into(),
        subscription,
        queued_messages: gauges.messages,
        buffer_bytes: gauges.buffer_bytes,
        buffer_limit: flow.max_connection_buffer_size,
        disk_bytes: gauges.disk_bytes,
        disk_limit: if flow.store_message_to_disk {
            flow.max_persistent_store_size
        } else {
            Some(0)
        },
        fill: gauges.fill,
        wait_ms: if let Verdict::Wait(wait) = gauges.verdict { millis(wait) } else { 0 },
        blocked: gauges.verdict == Verdict::Blocked,
        slow: gauges.is_slow,
        unacknowledged: gauges.unacknowledged as u64,
        dropped: gauges.dropped,
        holding_up,
    }
}
