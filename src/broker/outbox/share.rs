//! A session's part of the backlog that a connection's sessions on single subjects share.
//!
//! Each record there follows an address, which names its session and counts that session's records
//! so far. A session thus learns exactly what it has lost, even from a block that cannot be read.
//!
//! ```text
//! address   a record's head | slot: u32 | low half of the session's id: u32 | messages: u64 | marks: u32
//! ```

use crate::broker::record::{HEAD_LEN, Kind, Record};

const PAYLOAD_LEN: usize = 20;
pub const ADDRESS_LEN: usize = HEAD_LEN + PAYLOAD_LEN;

/// A number of a session's records. Marks are counted apart, since a loss tells of messages only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub struct Count {
    pub messages: u64,
    /// It wraps.
    pub marks: u32,
}

impl Count {
    #[inline]
    pub fn add(&mut self, kind: Kind) {
        if kind.is_message() {
            self.messages += 1;
        } else {
            self.marks = self.marks.wrapping_add(1);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub slot: u32,
    pub low_id: u32,
    /// The session's records that came before this one, dropped or not.
    pub before: Count,
}

impl Address {
    #[inline(always)]
    pub fn to_record(self) -> [u8; ADDRESS_LEN] {
        let mut bytes = [0; ADDRESS_LEN];
        bytes[0] = Kind::Address as u8;
        bytes[8] = PAYLOAD_LEN as u8;
        bytes[12..16].copy_from_slice(&self.slot.to_le_bytes());
        bytes[16..20].copy_from_slice(&self.low_id.to_le_bytes());
        bytes[20..28].copy_from_slice(&self.before.messages.to_le_bytes());
        bytes[28..32].copy_from_slice(&self.before.marks.to_le_bytes());
        bytes
    }

    #[inline(always)]
    pub fn read(record: &Record<'_>) -> Option<Self> {
        let (slot, rest) = record.message.payload.split_first_chunk()?;
        let (low_id, rest) = rest.split_first_chunk()?;
        let (messages, rest) = rest.split_first_chunk()?;
        let before = Count {
            messages: u64::from_le_bytes(*messages),
            marks: u32::from_le_bytes(*rest.first_chunk()?),
        };
        Some(Self { slot: u32::from_le_bytes(*slot), low_id: u32::from_le_bytes(*low_id), before })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// The session's records up to the last that was meant for the shared backlog.
    pub end: Count,
    /// The same up to the last that did go in, and the chunk that it went into.
    pub last_queued: Count,
    pub last_chunk: u64,
}
