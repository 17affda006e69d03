//! Finding events among those that are kept.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Admin;
use super::needle::Needle;
use crate::broker::refusal::Refusal;
use crate::broker::report::EventReport;
use crate::clock::Millis;

pub struct EventSearch {
    pub kind: Option<String>,
    pub contains: Option<String>,
    pub until: Option<Millis>,
}

impl Admin {
    /// The latest of this node and of those on its bus, newest first.
    pub fn events(&self, search: &EventSearch) -> Result<Vec<Arc<EventReport>>, Refusal> {
        self.require_admin()?;
        let needle = Needle::new(search.contains.as_deref());
        let mut events = self.vpn.monitor().recent(search.kind.as_deref());
        events.retain(|event| {
            search.until.is_none_or(|until| event.unix_ms <= until)
                && (needle.is_in(&event.kind)
                    || needle.is_in(&event.node)
                    || needle.is_in_json(&event.detail))
        });
        events.sort_by_key(|event| Reverse((event.unix_ms, event.number)));
        Ok(events)
    }
}
