//! Whose the broker's own reply is. That travels as the request's reply subject, which nobody but
//! this connection hears.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::faults::condition_of;
use super::protocol::Fault;

#[derive(Debug, PartialEq)]
pub enum Asker {
    /// A persistent message, which is settled once it is on disk.
    Delivery {
        link: u64,
        delivery: u32,
    },
    /// The same for the message that commits this transaction.
    Commit(u64),
    Client {
        correlation_id: Vec<u8>,
        reply_to: Vec<u8>,
    },
}

impl Asker {
    pub fn to_subject(&self) -> Vec<u8> {
        match self {
            Self::Delivery { link, delivery } => format!("d{link}.{delivery}").into_bytes(),
            Self::Commit(transaction) => format!("t.{transaction}").into_bytes(),
            Self::Client { correlation_id, reply_to } => {
                [b"c", BASE64_URL_SAFE_NO_PAD.encode(correlation_id).as_bytes(), b".", reply_to]
                    .concat()
            }
        }
    }

    pub fn from_subject(subject: &[u8]) -> Option<Self> {
        let (first, rest) = str::from_utf8(subject).ok()?.split_once('.')?;
        Some(match first.split_at_checked(1)? {
            ("d", link) => {
                Self::Delivery { link: link.parse().ok()?, delivery: rest.parse().ok()? }
            }
            ("t", _) => Self::Commit(rest.parse().ok()?),
            (_, id) => Self::Client {
                correlation_id: BASE64_URL_SAFE_NO_PAD.decode(id).ok()?,
                reply_to: rest.into(),
            },
        })
    }
}

/// What went wrong, if the broker's confirmation of a persistent message says that anything did.
pub fn fault_in(confirmation: &[u8]) -> Option<Fault> {
    let confirmation: serde_json::Value = serde_json::from_slice(confirmation).unwrap_or_default();
    let text = |name: &str| confirmation["error"][name].as_str().unwrap_or_default();
    let fault =
        || Fault::new(condition_of(text("code")), format!("{}: {}", text("code"), text("message")));
    (confirmation["ok"] != true).then(fault)
}
