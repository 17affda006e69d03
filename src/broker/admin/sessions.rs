//! Listing sessions, and closing their connections.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Admin;
use super::connections::is_named_by;
use super::needle::Needle;
use crate::broker::backlog::Verdict;
use crate::broker::connection::Connection;
use crate::broker::outbox::{Closed, Gauges, SessionState};
use crate::broker::refusal::Refusal;
use crate::broker::report::{SessionOrder, SessionReport};
use crate::broker::router::Subscription;
use crate::clock::{self, millis};
use crate::subject;

impl Admin {
    /// A user who is no admin sees only its own, and no other's publishers.
    pub fn sessions(&self, contains: Option<&str>, order: SessionOrder) -> Vec<SessionReport> {
        let needle = Needle::new(contains);
        let connections = self.visible_connections();
        let mut waiting = BTreeMap::<u64, Vec<String>>::new();
        for Connection { hello, waiting_for, .. } in connections.iter().map(AsRef::as_ref) {
            let name = if hello.name.is_empty() { &hello.address } else { &hello.name };
            for &session in waiting_for.lock().iter() {
                waiting.entry(session).or_default().push(name.clone());
            }
        }
        let mut reports = Vec::new();
        for connection in &connections {
            let is_named = is_named_by(&needle, connection);
            let routes = if is_named { Vec::new() } else { routes_of(connection) };
            let found = routes.iter().filter(|route| needle.is_in(&route.pattern));
            let found_by_pattern = BTreeSet::from_iter(found.map(|route| route.session.id));
            let subscriptions = connection.subscriptions.lock();
            let (plain_patterns, patterns) =
                (subscriptions.first_plain_patterns(), subscriptions.counts(connection.plain));
            drop(subscriptions);
            connection.survey(clock::now(), |session, gauges| {
                if !(is_named
                    || found_by_pattern.contains(&session.id)
                    || needle.is_in_number(session.id)
                    || needle.is_in(session.label()))
                {
                    return;
                }
                let mut report = session_report(connection, session, gauges);
                if report.subscription.is_empty() {
                    report.subscription.clone_from(&plain_patterns);
                }
                report.patterns = patterns.get(&session.id).map_or(1, |&count| count as u64);
                report.holding_up = waiting.remove(&session.id).unwrap_or_default();
                reports.push(report);
            });
        }
        sort(&mut reports, order);
        reports
    }

    fn holder_of(&self, session: u64) -> Result<Arc<Connection>, Refusal> {
        let holder = self.visible_connections().into_iter().find(|connection| {
            let mut has_it = false;
            connection.survey(clock::now(), |each, _| has_it |= each.id == session);
            has_it
        });
        holder.ok_or(Refusal::NotFound("session"))
    }

    /// All that a session is subscribed to, in order.
    pub fn patterns(&self, session: u64) -> Result<Vec<String>, Refusal> {
        let routes = routes_of(&*self.holder_of(session)?);
        let own = routes.iter().filter(|route| { route.session.id } == session);
        let mut patterns = Vec::from_iter(own.map(|route| subject::text(&route.pattern).into()));
        patterns.sort_unstable();
        Ok(patterns)
    }

    /// Ends the connection that a session belongs to.
    pub fn close_session(&self, id: u64) -> Result<(), Refusal> {
        self.require_admin()?;
        self.holder_of(id)?.outbox.close(Closed::ByAdmin);
        self.note("close-session", id.into());
        Ok(())
    }
}

/// A copy, so that the connection can go on subscribing while they are looked through.
fn routes_of(connection: &Connection) -> Vec<Arc<Subscription>> {
    connection.subscriptions.lock().routes().cloned().collect()
}

fn sort(reports: &mut [SessionReport], order: SessionOrder) {
    match order {
        SessionOrder::Slowest => {
            reports.sort_by_key(|it| (Reverse((it.disk_bytes, it.slow, it.dropped)), it.id))
        }
        SessionOrder::Queued => reports.sort_by_key(|it| (Reverse(it.queued_messages), it.id)),
        SessionOrder::Dropped => reports.sort_by_key(|it| (Reverse(it.dropped), it.id)),
        SessionOrder::Client => reports.sort_by(|a, b| (&a.client, a.id).cmp(&(&b.client, b.id))),
        SessionOrder::User => reports.sort_by(|a, b| (&a.user, a.id).cmp(&(&b.user, b.id))),
        SessionOrder::Newest => reports.sort_by_key(|it| Reverse(it.id)),
    }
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
        patterns: 1,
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
