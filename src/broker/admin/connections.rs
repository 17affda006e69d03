//! Listing connections, and closing them.

use std::sync::Arc;

use super::Admin;
use super::needle::Needle;
use crate::broker::connection::Connection;
use crate::broker::outbox::Closed;
use crate::broker::refusal::Refusal;
use crate::broker::report::ConnectionReport;

impl Admin {
    /// A user who is no admin sees only its own.
    pub(super) fn visible_connections(&self) -> Vec<Arc<Connection>> {
        let mut connections = self.vpn.connections();
        connections.retain(|each| self.is_admin() || each.account.name == self.account.name);
        connections
    }

    /// The oldest first, but for publishers that are waiting, which come before all.
    pub fn connections(&self, contains: Option<&str>) -> Vec<ConnectionReport> {
        let needle = Needle::new(contains);
        let visible = self.visible_connections();
        let found = visible.iter().filter(|connection| is_named_by(&needle, connection));
        let mut reports = Vec::from_iter(found.map(|connection| report(connection)));
        reports.sort_by_key(|report| (report.waiting_for.is_empty(), report.id));
        reports
    }

    pub fn close_connection(&self, id: u64) -> Result<(), Refusal> {
        self.require_admin()?;
        let connection = self.vpn.connections.lock().get(&id).cloned();
        connection.ok_or(Refusal::NotFound("connection"))?.outbox.close(Closed::ByAdmin);
        self.note("close-connection", id.into());
        Ok(())
    }
}

pub(super) fn is_named_by(needle: &Needle, connection: &Connection) -> bool {
    let hello = &connection.hello;
    [&hello.name, &connection.account.name, &hello.address, hello.protocol]
        .iter()
        .any(|text| needle.is_in(text))
        || needle.is_in_number(connection.id)
}

fn report(connection: &Connection) -> ConnectionReport {
    let subscriptions = connection.subscriptions.lock().count() as u64;
    ConnectionReport {
        id: connection.id,
        name: connection.hello.name.clone(),
        user: connection.account.name.clone(),
        address: connection.hello.address.clone(),
        protocol: connection.hello.protocol.into(),
        since_unix_ms: connection.since,
        subscriptions,
        waiting_for: connection.waiting_for.lock().clone(),
    }
}
