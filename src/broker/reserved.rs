//! The subjects that are the broker's own.

use crate::subject;

/// Followed by the subject whose image is wanted.
pub const RECAP_PREFIX: &[u8] = b"$RECAP.";
/// Followed by the kind of event.
pub const EVENT_PREFIX: &[u8] = b"$EVENT.";
/// Followed by three numbers: a session's id, its slot, and a delivery's.
pub const ACK_PREFIX: &[u8] = b"$ACK.";

/// One of the broker's subjects, with what follows its first token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserved<'a> {
    Get(&'a [u8]),
    Cache(&'a [u8]),
    Ack(&'a [u8]),
    Admin(&'a [u8]),
    /// Only the broker publishes there.
    Announcement,
}

impl<'a> Reserved<'a> {
    #[inline]
    pub fn of(subject: &'a [u8]) -> Option<Self> {
        let name = subject::tokens(subject.strip_prefix(b"$")?).next()?;
        let rest = subject.get(name.len() + 2..).unwrap_or_default();
        match name {
            b"GET" => Some(Self::Get(rest)),
            b"CACHE" => Some(Self::Cache(rest)),
            b"ACK" => Some(Self::Ack(rest)),
            b"TICKWELL" => Some(Self::Admin(rest)),
            b"SUB" | b"EVENT" | b"RECAP" => Some(Self::Announcement),
            _ => None,
        }
    }
}

/// Whether `subject` is one of the broker's own, and so never an ordinary message's.
pub fn is_reserved(subject: &[u8]) -> bool {
    Reserved::of(subject).is_some()
}
