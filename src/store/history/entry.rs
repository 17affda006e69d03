//! One change to one subject, as it waits in memory and as readers get it.
//!
//! ```text
//! entry   kind: u8 | marks: u8 | subject: u16 | headers: u16 | payload: u32 |
//!         number: u64 | time: u64 | subject, headers and payload
//! ```
//!
//! This form is never written to disk.

use crate::clock::Micros;

const HEAD_LEN: usize = 26;

/// The numbers are stored in files, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A message that became the image.
    Stored = 0,
    /// A message that was merged into the image.
    Merged = 1,
    /// A later part of an image that came in parts.
    Part = 2,
    /// A message that was passed on, and left the image's fields as they were.
    Passed = 3,
    /// The DELETE that stood for a removal.
    Removed = 4,
    /// A saved image, which subscribers got in place of a message.
    Image = 5,
    /// Nothing but the marks changed.
    Mark = 6,
    /// A saved image that no subscriber got. Readers start from it.
    Checkpoint = 7,
    /// Every image has had a checkpoint in this segment.
    Whole = 8,
}

impl Kind {
    #[inline(always)]
    pub(super) fn from_number(number: u8) -> Option<Self> {
        use Kind::*;
        const ALL: [Kind; 9] =
            [Stored, Merged, Part, Passed, Removed, Image, Mark, Checkpoint, Whole];
        ALL.get(usize::from(number)).copied()
    }

    /// Whether subscribers got a message for it.
    pub fn is_message(self) -> bool {
        self as u8 <= Self::Image as u8
    }
}

/// Whether a subject could be trusted around a change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks(pub(super) u8);

impl Marks {
    const WAS_SUSPECT: u8 = 0x80;

    /// `reason` is the number of the cause that stands after the change, or zero.
    #[inline]
    pub fn new(was_suspect: bool, reason: u8) -> Self {
        debug_assert!(reason < Self::WAS_SUSPECT);
        Self(if was_suspect { Self::WAS_SUSPECT | reason } else { reason })
    }

    pub fn was_suspect(self) -> bool {
        self.0 & Self::WAS_SUSPECT != 0
    }

    pub fn reason(self) -> u8 {
        self.0 & !Self::WAS_SUSPECT
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub kind: Kind,
    pub marks: Marks,
    /// Rises by one from entry to entry, and by more across a hole.
    pub number: u64,
    /// Never falls.
    pub time: Micros,
    pub subject: &'a [u8],
    pub headers: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The queue gives it its number, and a time no earlier than the last.
    #[inline]
    pub fn new(kind: Kind, subject: &'a [u8], payload: &'a [u8]) -> Self {
        Self { kind, marks: Marks::default(), number: 0, time: 0, subject, headers: &[], payload }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        HEAD_LEN + self.subject.len() + self.headers.len() + self.payload.len()
    }

    #[inline(always)]
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        let mut head = [0; HEAD_LEN];
        head[0] = self.kind as u8;
        head[1] = self.marks.0;
        head[2..4].copy_from_slice(&(self.subject.len() as u16).to_le_bytes());
        head[4..6].copy_from_slice(&(self.headers.len() as u16).to_le_bytes());
        head[6..10].copy_from_slice(&(self.payload.len() as u32).to_le_bytes());
        head[10..18].copy_from_slice(&self.number.to_le_bytes());
        head[18..].copy_from_slice(&self.time.to_le_bytes());
        out.extend_from_slice(&head);
        crate::short::append(out, self.subject);
        if !self.headers.is_empty() {
            out.extend_from_slice(self.headers);
        }
        out.extend_from_slice(self.payload);
    }
}

/// Iterates over a run of entries.
#[derive(Clone, Debug)]
pub struct Entries<'a>(pub &'a [u8]);

impl<'a> Iterator for Entries<'a> {
    type Item = Entry<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Entry<'a>> {
        let (head, rest) = self.0.split_first_chunk::<HEAD_LEN>()?;
        let short = |at: usize| usize::from(u16::from_le_bytes([head[at], head[at + 1]]));
        let (subject, rest) = rest.split_at_checked(short(2))?;
        let (headers, rest) = rest.split_at_checked(short(4))?;
        let payload_len = u32::from_le_bytes(*head[6..].first_chunk()?);
        let (payload, rest) = rest.split_at_checked(payload_len as usize)?;
        self.0 = rest;
        Some(Entry {
            kind: Kind::from_number(head[0])?,
            marks: Marks(head[1]),
            number: u64::from_le_bytes(*head[10..].first_chunk()?),
            time: u64::from_le_bytes(*head[18..].first_chunk()?),
            subject,
            headers,
            payload,
        })
    }
}
