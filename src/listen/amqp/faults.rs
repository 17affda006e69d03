//! The broker's refusals as AMQP errors, and the counting of the listener's own.

use serde_json::json;

use super::protocol::{Condition, Fault};
use crate::broker::{Connection, Counter, Refusal};

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::new(condition_of(refusal.code()), refusal.to_string())
    }
}

/// The condition for one of the broker's error codes.
pub fn condition_of(code: &str) -> Condition {
    match code {
        "not-permitted" => Condition::Unauthorized,
        "bad-request" => Condition::InvalidField,
        "not-found" => Condition::NotFound,
        "in-use" => Condition::ResourceLocked,
        _ => Condition::ResourceLimit,
    }
}

/// JMS clients make an `InvalidDestinationException` of `amqp:not-found` alone.
pub fn for_link(refusal: Refusal, is_jms: bool) -> Fault {
    match refusal {
        Refusal::BadSubject if is_jms => Fault::new(Condition::NotFound, refusal.to_string()),
        _ => refusal.into(),
    }
}

/// Counts what the listener itself turns away. The broker counts its own refusals.
pub fn count(connection: &Connection, fault: Fault) -> Fault {
    let monitor = &connection.shared.monitor;
    let detail = || json!({"connection": connection.id, "user": connection.account.name, "reason": fault.to_string()});
    match fault.condition {
        Condition::MessageSize => monitor.limit("max_payload", detail),
        Condition::ResourceLimit => monitor.limit("amqp_transactions", detail),
        _ => {
            monitor.add(Counter::Denied, 1);
            monitor.raise("refused", detail);
        }
    }
    fault
}
