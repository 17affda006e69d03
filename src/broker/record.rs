//! Messages as they wait in a session: in no listener's protocol, and the same in memory and on disk.
//!
//! ```text
//! record   kind: u8 | 0: u8 | subject: u16 | reply: u16 | headers: u16 | payload: u32 | those bytes
//! ```
//!
//! The four numbers are little-endian lengths. The journal stores persistent messages in this form
//! too, so changing it needs a new journal format.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::cache::Reason;

pub const HEAD_LEN: usize = 12;

/// A listener's name for a subscription, such as a NATS sid.
pub type Tag = SmallVec<[u8; 16]>;

/// A subject or a pattern that a subscription keeps. Most need no allocation.
pub type Pattern = SmallVec<[u8; 24]>;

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
    /// The subject has turned suspect, for the reason in the payload; with none, it has recovered.
    Mark = 2,
    /// The records that follow are for the subscription named in the payload.
    Tag = 3,
    /// This many messages were dropped here.
    Loss = 4,
    /// A durable's persistent messages up to this position come first.
    Barrier = 5,
    /// A DELETE, for a session that keeps a picture.
    Delete = 6,
    /// In a queue that several sessions share: whose the next record is.
    Address = 7,
}

impl Kind {
    pub fn is_message(self) -> bool {
        matches!(self, Self::Live | Self::Image | Self::Delete)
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

    /// Says that `subject` has turned suspect for `reason`, or with none that it has recovered.
    pub fn mark(subject: &'a [u8], reason: Option<Reason>) -> Self {
        let reason = reason.map_or("", Reason::name);
        Self { kind: Kind::Mark, message: Message::new(subject, reason.as_bytes()) }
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
        use Kind::*;
        const KINDS: [Kind; 8] = [Live, Image, Mark, Tag, Loss, Barrier, Delete, Address];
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

/// Consecutive records for the same sessions, which each of them takes at once.
pub struct Run<'a> {
    pub records: &'a [u8],
    /// The same bytes, if they are worth sharing among sessions.
    pub shared: Option<&'a Bytes>,
    pub messages: u64,
    pub largest_payload: usize,
    pub persistent: bool,
}

/// A run that is being collected.
#[derive(Default)]
pub struct RunBuffer {
    records: Vec<u8>,
    messages: u64,
    largest_payload: usize,
    /// The length of the last run, which the next is likely to have too.
    usual_len: usize,
}

impl RunBuffer {
    /// A shorter run is copied into each session, which is cheaper than keeping track of it.
    const SHARE_FROM: usize = 4096;
    const MAX_USUAL_LEN: usize = 64 << 10;

    #[inline]
    pub fn len(&self) -> usize {
        self.records.len()
    }

    #[inline(always)]
    pub fn push(&mut self, record: Record<'_>) {
        if self.records.capacity() == 0 {
            self.records.reserve_exact(self.usual_len.max(record.message.record_len()) + 64);
        }
        record.put(&mut self.records);
        self.messages += u64::from(record.kind.is_message());
        self.largest_payload = self.largest_payload.max(record.message.payload.len());
    }

    /// Passes the run to `deliver`, and begins another.
    #[inline]
    pub fn take<T>(&mut self, persistent: bool, deliver: impl FnOnce(&Run<'_>) -> T) -> T {
        let len = self.records.len();
        let shared = (len >= Self::SHARE_FROM && !persistent).then(|| self.take_bytes());
        let result = deliver(&Run {
            records: shared.as_deref().unwrap_or(&self.records),
            shared: shared.as_ref(),
            messages: std::mem::take(&mut self.messages),
            largest_payload: std::mem::take(&mut self.largest_payload),
            persistent,
        });
        self.records.clear();
        self.usual_len = len.next_power_of_two().min(Self::MAX_USUAL_LEN);
        result
    }

    /// Sessions are charged for a shared run's length, so it must not hold much more.
    fn take_bytes(&mut self) -> Bytes {
        if self.records.len() < self.records.capacity() / 4 * 3 {
            return Bytes::copy_from_slice(&self.records);
        }
        std::mem::take(&mut self.records).into()
    }

    /// Frees an empty buffer that has room for more than `bytes`.
    pub fn keep_at_most(&mut self, bytes: usize) {
        debug_assert!(self.records.is_empty());
        if self.records.capacity() > bytes {
            self.records = Vec::new();
        }
    }
}
