//! The audit file, and the report that is made from it.

mod file;
mod report;

use std::path::Path;

use serde_json::Value;

use crate::support::{Broker, wait_for};

pub const AUDITED: &str = "audit.file = 'audit.jsonl'\n";

fn lines_of(path: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The lines of the file, once `count` of them are of this event.
#[track_caller]
pub fn lines_after(broker: &Broker, count: usize, event: &str) -> Vec<Value> {
    wait_for(&format!("{count} times {event} in the audit file"), || {
        let lines = lines_of(&broker.dir().join("audit.jsonl"));
        (lines.iter().filter(|line| line["event"] == event).count() >= count).then_some(lines)
    })
}

/// Each line's event, user, subject and count of deliveries, as far as it has them.
pub fn gist(lines: &[Value]) -> Vec<String> {
    let words = |line: &Value| {
        let values = ["event", "user", "subject", "delivered"].map(|name| line.get(name));
        let texts = values.into_iter().flatten().map(|value| value.to_string().replace('"', ""));
        texts.filter(|text| !text.is_empty()).collect::<Vec<_>>().join(" ")
    };
    lines.iter().map(words).collect()
}
