//! Listing sessions, and closing their connections.

use std::collections::BTreeMap;

use super::Admin;
use crate::broker::backlog::Verdict;
use crate::broker::connection::Connection;
use crate::broker::outbox::{Closed, Gauges, SessionState};
use crate::broker::refusal::Refusal;
use crate::broker::report::SessionReport;
use crate::clock::{self, millis};
use crate::subject;

impl Admin {
    /// The slowest first. A user who is no admin sees only its own, and no other's publishers.
    pub fn sessions(&self) -> Vec<SessionReport> {
        let mut connections = self.vpn.connections();
        connections.retain(|each| self.is_admin() || each.account.name == self.account.name);
        let mut waiting = BTreeMap::<u64, Vec<String>>::new();
        for Connection { hello, waiting_for, .. } in connections.iter().map(AsRef::as_ref) {
            let name = if hello.name.is_empty() { &hello.address } else { &hello.name };
            for &session in waiting_for.lock().iter() {
                waiting.entry(session).or_default().push(name.clone());
            }
        }
        let mut reports = Vec::new();
        for connection in &connections {
            let plain_patterns = first_plain_patterns(connection);
            connection.survey(clock::now(), |session, gauges| {
                let mut report = session_report(connection, session, gauges);
                if report.subscription.is_empty() {
                    report.subscription.clone_from(&plain_patterns);
                }
                report.holding_up = waiting.remove(&session.id).unwrap_or_default();
                reports.push(report);
            });
        }
        reports.sort_by_key(|s| (std::cmp::Reverse((s.disk_bytes, s.slow, s.dropped)), s.id));
        reports
    }

    /// Ends the connection that a session belongs to.
    pub fn close_session(&self, id: u64) -> Result<(), Refusal> {
        self.require_admin()?;
        let holder = self.vpn.connections().into_iter().find(|connection| {
            let mut has_it = false;
            connection.survey(clock::now(), |session, _| has_it |= session.id == id);
            has_it
        });
        holder.ok_or(Refusal::NotFound("session"))?.outbox.close(Closed::ByAdmin);
        self.note("close-session", id.into());
        Ok(())
    }
}

fn first_plain_patterns(connection: &Connection) -> String {
    let subscriptions = connection.subscriptions.lock();
    let plain = subscriptions.routes().filter(|subscription| subscription.is_plain);
    let shown = if subscriptions.has_plain() { 4 } else { 0 };
    plain.take(shown).map(|plain| subject::text(&plain.pattern)).collect::<Vec<_>>().join(" ")
}

fn session_report(
    connection: &Connection,
    session: &SessionState,
    gauges: Gauges,
) -> SessionReport {
    let flow = &session.terms.rules.flow;
    SessionReport {
        id: session.id,
        connection: connection.id,
        client: connection.hello.name.clone(),
        user: connection.account.name.clone(),
        address: connection.hello.address.clone(),
        protocol: connection.hello.protocol.into(),
        subscription: session.label(),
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
        holding_up: Vec::new(),
    }
}
