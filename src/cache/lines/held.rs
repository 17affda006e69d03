//! A message that waits for another line to supply those before it.

use crate::cache::Reason;
use crate::clock::Millis;
use crate::market::header::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LineId {
    Sender(u64),
    Connection(u64),
}

/// What a message is judged by.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) line: LineId,
    pub(super) publisher: u64,
    pub(super) arrived: Millis,
    pub(super) header: Header,
    pub(super) is_image: bool,
    /// Its number, or else its line's last. With none it waits behind everything.
    pub(super) place: Option<u64>,
    /// It is applied whatever its number.
    pub(super) is_decided: bool,
    /// If it is an image below the last number, the feed has started its numbers again.
    pub(super) may_renumber: bool,
    pub(super) doubt: Option<Reason>,
}

/// What came with a message, and has to be passed on with it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope<'a> {
    pub reply: &'a [u8],
    pub headers: &'a [u8],
}

pub struct Held {
    pub ticket: Ticket,
    /// It waits no longer, and nor do those before it.
    pub(super) is_due: bool,
    pub version: u8,
    pub reply: Box<[u8]>,
    pub headers: Box<[u8]>,
    pub payload: Box<[u8]>,
}

impl Held {
    pub(super) fn new(ticket: Ticket, version: u8, envelope: Envelope<'_>, payload: &[u8]) -> Self {
        Self {
            ticket,
            is_due: false,
            version,
            reply: envelope.reply.into(),
            headers: envelope.headers.into(),
            payload: payload.into(),
        }
    }

    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + self.reply.len() + self.headers.len() + self.payload.len()
    }
}
