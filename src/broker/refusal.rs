//! Why the broker will not do what a client asked.

use serde_json::json;

use crate::store::journal::{AppendError, Ended};

/// The connection may go on after any of these.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("not permitted")]
    NotPermitted,
    #[error("the subject is the broker's own")]
    ReservedSubject,
    #[error("Tickwell-* headers are the broker's own")]
    ReservedHeader,
    #[error("invalid subject")]
    BadSubject,
    #[error("malformed headers")]
    BadHeaders,
    #[error("the limit max_subscriptions is reached")]
    TooManySubscriptions,
    /// Any other limit, by the label of its counter.
    #[error("the limit {0} is reached")]
    Limit(&'static str),
    #[error("{0}")]
    BadRequest(String),
    #[error("there is no such {0}")]
    NotFound(&'static str),
    #[error("the durable is in use by another subscriber")]
    InUse,
    #[error("transactions are not supported on replicated subjects")]
    NoTransactions,
    #[error("the audit file cannot be written")]
    Unaudited,
    #[error("{0}")]
    NoHistory(String),
    #[error("more than {0} messages match; ask for a shorter time, or subscribe with from")]
    TooManyMessages(usize),
    #[error(transparent)]
    Store(#[from] AppendError),
}

impl Refusal {
    /// The stable code in `{"error":{"code":…}}`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotPermitted | Self::ReservedSubject | Self::ReservedHeader => "not-permitted",
            Self::BadSubject | Self::BadHeaders | Self::BadRequest(_) | Self::NoTransactions => {
                "bad-request"
            }
            Self::TooManySubscriptions | Self::Limit(_) => "limit",
            Self::NotFound(_) => "not-found",
            Self::InUse => "in-use",
            Self::Unaudited => "unavailable",
            Self::NoHistory(_) => "no-history",
            Self::TooManyMessages(_) => "too-many-messages",
            Self::Store(error) => error.code(),
        }
    }

    /// The label under which it is counted, if it is a limit's.
    pub fn limit(&self) -> Option<&'static str> {
        match self {
            Self::TooManySubscriptions => Some("max_subscriptions"),
            Self::Limit(limit) => Some(limit),
            Self::Store(AppendError::DiskFull) => Some("max_disk"),
            Self::Store(AppendError::Busy) => Some("journal_backlog"),
            Self::Store(AppendError::TooManyIds) => Some("max_ids"),
            _ => None,
        }
    }
}

pub fn error_body(code: &str, message: &str) -> Vec<u8> {
    json!({"error": {"code": code, "message": message}}).to_string().into_bytes()
}

impl From<Refusal> for Ended {
    fn from(refusal: Refusal) -> Self {
        Self::Refused { code: refusal.code(), reason: refusal.to_string() }
    }
}
