//! Messages as they wait in a session: in no listener's protocol, and the same in memory and on disk.
//!
//! ```text
//! record   kind: u8 | 0: u8 | subject: u16 | reply: u16 | headers: u16 | payload: u32 | those bytes
//! ```
//!
//! The four numbers are little-endian lengths. The journal stores persistent messages in this form
//! too, so changing it needs a new journal format.

use std::sync::Arc;

pub const HEAD_LEN: usize = 12;

/// A listener's name for a subscription, such as a NATS sid.
pub type Tag = Arc<[u8]>;

/// Parts that are absent are empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    pub subject: &'a [u8],
    pub reply: &'a [u8],
    /// A NATS header block, from `NATS/1.0` to its blank line.
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn new(subject: &'a [u8], payload: &'a [u8]) -> Self {
        Self { subject, payload, ..Self::default() }
    }

    #[inline]
    pub fn record_len(&self) -> usize {
        HEAD_LEN + self.subject.len() + self.reply.len() + self.headers.len() + self.payload.len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A message as published, converted or conflated.
    Live = 0,
    /// An image that the cache served.
    Image = 1,
    Event = 2,
    /// The records that follow are for the subscription named in the payload.
    Tag = 3,
    /// This many messages were dropped here.
    Loss = 4,
    /// A durable's persistent messages up to this position come first.
    Barrier = 5,
}

impl Kind {
    pub fn is_message(self) -> bool {
        matches!(self, Self::Live | Self::Image)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub kind: Kind,
    pub message: Message<'a>,
}

impl<'a> Record<'a> {
    pub fn live(message: Message<'a>) -> Self {
        Self { kind: Kind::Live, message }
    }

    /// A record that is for the session itself, not for the subscriber.
    pub fn marker(kind: Kind, payload: &'a [u8]) -> Self {
        Self { kind, message: Message::new(&[], payload) }
    }

    /// The number in a `Loss` or a `Barrier`.
    pub fn number(&self) -> u64 {
        self.message.payload.first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes))
    }

    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>) {
        let Message { subject, reply, headers, payload } = self.message;
        let lengths = (subject.len() as u64) << 16 | (reply.len() as u64) << 32;
        let mut head = [0; HEAD_LEN];
        let first = self.kind as u64 | lengths | (headers.len() as u64) << 48;
        head[..8].copy_from_slice(&first.to_le_bytes());
        head[8..].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        out.extend_from_slice(&head);
        crate::short::append(out, subject);
        if !(reply.is_empty() && headers.is_empty()) {
            out.extend_from_slice(reply);
            out.extend_from_slice(headers);
        }
        out.extend_from_slice(payload);
    }
}

/// Iterates over a run of records.
#[derive(Clone, Debug)]
pub struct Records<'a>(pub &'a [u8]);

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Record<'a>> {
        const KINDS: [Kind; 6] =
            [Kind::Live, Kind::Image, Kind::Event, Kind::Tag, Kind::Loss, Kind::Barrier];
        let (head, rest) = self.0.split_first_chunk::<HEAD_LEN>()?;
        let short = |at: usize| usize::from(u16::from_le_bytes([head[at], head[at + 1]]));
        let (subject, rest) = rest.split_at_checked(short(2))?;
        let (reply, rest) = rest.split_at_checked(short(4))?;
        let (headers, rest) = rest.split_at_checked(short(6))?;
        let payload_len = u32::from_le_bytes([head[8], head[9], head[10], head[11]]);
        let (payload, rest) = rest.split_at_checked(payload_len as usize)?;
        let kind = *KINDS.get(usize::from(head[0]))?;
        self.0 = rest;
        Some(Record { kind, message: Message { subject, reply, headers, payload } })
    }
}
