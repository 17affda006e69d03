//! The subjects that are the broker's own.

use super::refusal::Refusal;
use crate::subject;

/// Followed by the subject whose image is wanted.
pub const RECAP_PREFIX: &[u8] = b"$RECAP.";
/// Followed by the kind of event.
pub const EVENT_PREFIX: &[u8] = b"$EVENT.";
/// Followed by three numbers: a session's id, its slot, and a delivery's.
pub const ACK_PREFIX: &[u8] = b"$ACK.";
/// Followed by a queue's name. Clients publish there, but no plain subscriber hears it.
pub const QUEUE_PREFIX: &[u8] = b"$QUEUE.";
/// How the names of the queues that the broker makes up begin.
pub const TEMPORARY_QUEUE_PREFIX: &[u8] = b"$TEMP.";

#[inline]
pub fn is_queue(subject: &[u8]) -> bool {
    subject.starts_with(QUEUE_PREFIX)
}

/// One of the broker's subjects, with what follows its first token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reserved<'a> {
    Get(&'a [u8]),
    Cache(&'a [u8]),
    History(&'a [u8]),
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
            b"HISTORY" => Some(Self::History(rest)),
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

/// Whether a message on `subject` asks something of the broker, which answers on its reply subject.
pub fn is_request(subject: &[u8]) -> bool {
    Reserved::of(subject).is_some_and(|reserved| reserved != Reserved::Announcement)
}

/// A responder publishes to the reply subject, so it must not be tricked into a request.
pub fn check_reply(reply: &[u8]) -> Result<(), Refusal> {
    match Reserved::of(reply) {
        Some(_) => Err(Refusal::ReservedSubject),
        None if subject::is_literal(reply) => Ok(()),
        None => Err(Refusal::BadSubject),
    }
}

pub fn is_temporary_queue(subject: &[u8]) -> bool {
    subject.strip_prefix(QUEUE_PREFIX).is_some_and(|name| name.starts_with(TEMPORARY_QUEUE_PREFIX))
}
