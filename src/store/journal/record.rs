//! The bytes of a segment file. Numbers are little-endian.
//!
//! ```text
//! file     "TKWLJRNL" | version u32 | record...
//! record   size u32 | size ^ salt u32 | CRC-32 u32 | content of that size
//! content  position u64 | Unix ms u64 | count u24 | flags u8 | count x (durable u64, number u64) |
//!          expiry in Unix ms u64, if flagged | id of 12 bytes, if flagged | body
//! ```
//!
//! Each durable numbers its messages from 0, so a gap gives the exact count of a loss. A record for
//! no durable and with no flag is a *seal*. It is written only after a sync, so bad bytes before one
//! are damage and not a torn write. The salt is random and private, so that a body cannot pass for a
//! record when a scan looks for the end of some damage.

use std::io;

use bytes::{Buf, BufMut};

use super::folder::File;
use super::ids::MessageId;
use super::types::{DurableId, Position, VERSION};
use crate::clock::Millis;

pub const HEADER_SIZE: usize = 12;
pub const SEAL_SIZE: usize = FRAME_SIZE + FIXED_SIZE;
/// A record that holds nothing but an id.
pub const ID_RECORD_SIZE: usize = SEAL_SIZE + MessageId::SIZE;
pub const MAGIC: &[u8; 8] = b"TKWLJRNL";
pub const MAX_ADDRESSES: usize = (1 << 24) - 1;
const FRAME_SIZE: usize = 12;
const FIXED_SIZE: usize = 20;
const ADDRESS_SIZE: usize = 16;
const READ_SIZE: usize = 128 * 1024;

/// The next record belongs to the same transaction.
const CONTINUES: u8 = 1;
const HAS_EXPIRY: u8 = 2;
const HAS_ID: u8 = 4;
/// It is no message: its addresses are those that a transaction acknowledges.
const SETTLES: u8 = 8;

/// A durable, and a message's number there.
pub type Address = (DurableId, u64);

pub fn put_header(out: &mut Vec<u8>, magic: &[u8; 8]) {
    out.put_slice(magic);
    out.put_u32_le(VERSION);
}

/// The format version of a file that starts with `bytes`, if it is of the kind that `magic` names.
pub fn version(bytes: &[u8], magic: &[u8; 8]) -> Option<u32> {
    bytes.strip_prefix(magic)?.try_get_u32_le().ok()
}

/// All of a record but its addresses and its body.
#[derive(Clone, Copy, Debug, Default)]
pub struct Head {
    pub position: Position,
    pub time_ms: Millis,
    pub expires_ms: Option<Millis>,
    pub id: Option<MessageId>,
    pub continues: bool,
    pub settles: bool,
}

impl Head {
    pub fn has_expired(&self, now: Millis) -> bool {
        self.expires_ms.is_some_and(|expiry| expiry <= now)
    }

    /// The size of a record with this head.
    pub fn record_size(&self, addresses: usize, body: &[u8]) -> usize {
        let optional = self.expires_ms.map_or(0, |_| 8) + self.id.map_or(0, |_| MessageId::SIZE);
        SEAL_SIZE + addresses * ADDRESS_SIZE + optional + body.len()
    }

    fn flags(&self) -> u8 {
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        flag(self.continues, CONTINUES)
            | flag(self.expires_ms.is_some(), HAS_EXPIRY)
            | flag(self.id.is_some(), HAS_ID)
            | flag(self.settles, SETTLES)
    }
}

/// Adds a record, which [`finish`] must complete before it is written.
pub fn put(out: &mut Vec<u8>, head: &Head, addresses: &[Address], body: &[u8]) {
    debug_assert!(addresses.len() <= MAX_ADDRESSES);
    out.put_bytes(0, FRAME_SIZE);
    out.put_u64_le(head.position);
    out.put_u64_le(head.time_ms);
    out.put_uint_le(addresses.len() as u64, 3);
    out.put_u8(head.flags());
    for (durable, number) in addresses {
        out.put_u64_le(durable.0);
        out.put_u64_le(*number);
    }
    if let Some(expiry) = head.expires_ms {
        out.put_u64_le(expiry);
    }
    if let Some(id) = head.id {
        out.put_slice(&id.0);
    }
    out.put_slice(body);
}

/// Makes a record from [`put`] the last of its transaction.
pub fn end_transaction(record: &mut [u8]) {
    record[SEAL_SIZE - 1] &= !CONTINUES;
}

/// Gives a message from [`put`] its number for each of its durables.
pub fn number(record: &mut [u8], mut next: impl FnMut(DurableId) -> u64) {
    let (fixed, rest) = record.split_at_mut(SEAL_SIZE);
    if fixed[SEAL_SIZE - 1] & SETTLES != 0 {
        return;
    }
    let count = (&fixed[SEAL_SIZE - 4..]).get_uint_le(3) as usize;
    for address in rest.chunks_exact_mut(ADDRESS_SIZE).take(count) {
        let number = next(DurableId((&*address).get_u64_le()));
        address[8..].copy_from_slice(&number.to_le_bytes());
    }
}

pub fn finish(record: &mut [u8], salt: u32) {
    let (mut frame, content) = record.split_at_mut(FRAME_SIZE);
    frame.put_u32_le(content.len() as u32);
    frame.put_u32_le(content.len() as u32 ^ salt);
    frame.put_u32_le(crc32fast::hash(content));
}

pub fn put_seal(out: &mut Vec<u8>, position: Position, salt: u32) {
    let start = out.len();
    put(out, &Head { position, ..Head::default() }, &[], &[]);
    finish(&mut out[start..], salt);
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub head: Head,
    addresses: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Record<'a> {
    /// Reads one whole record, without checking its frame.
    pub fn parse(record: &'a [u8]) -> Option<Self> {
        let (mut fixed, rest) = record.get(FRAME_SIZE..)?.split_at_checked(FIXED_SIZE)?;
        let position = fixed.get_u64_le();
        let time_ms = fixed.get_u64_le();
        let count = fixed.get_uint_le(3) as usize;
        let flags = fixed.get_u8();
        let (addresses, mut body) = rest.split_at_checked(count * ADDRESS_SIZE)?;
        let mut head = Head {
            position,
            time_ms,
            continues: flags & CONTINUES != 0,
            settles: flags & SETTLES != 0,
            ..Head::default()
        };
        if flags & HAS_EXPIRY != 0 {
            head.expires_ms = Some(body.try_get_u64_le().ok()?);
        }
        if flags & HAS_ID != 0 {
            let (id, rest) = body.split_first_chunk()?;
            head.id = Some(MessageId(*id));
            body = rest;
        }
        Some(Self { head, addresses, body })
    }

    /// Each durable that the message is for, with its number there.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = Address> + use<'a> {
        parse_addresses(if self.head.settles { &[] } else { self.addresses })
    }

    /// The messages that a transaction acknowledges.
    pub fn settled(&self) -> impl Iterator<Item = Address> + use<'a> {
        parse_addresses(if self.head.settles { self.addresses } else { &[] })
    }

    pub fn is_seal(&self) -> bool {
        self.addresses.is_empty() && self.head.flags() == 0
    }

    pub fn size(&self) -> usize {
        self.head.record_size(self.addresses.len() / ADDRESS_SIZE, self.body)
    }
}

fn parse_addresses(bytes: &[u8]) -> impl ExactSizeIterator<Item = Address> {
    let addresses = bytes.chunks_exact(ADDRESS_SIZE);
    addresses.map(|mut address| (DurableId(address.get_u64_le()), address.get_u64_le()))
}

pub enum Item<'a> {
    Record(Record<'a>),
    /// Bad bytes, from this offset up to the next item.
    Bad(u64),
}

/// Walks part of a segment file in little memory.
pub struct Scanner<'a> {
    file: &'a dyn File,
    salt: u32,
    offset: u64,
    end: u64,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(file: &'a dyn File, salt: u32, offset: u64, end: u64) -> Self {
        Self { file, salt, offset, end, buffer: Vec::new(), buffer_offset: offset }
    }

    /// Where the next item starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The file's format version, for a scanner at its start.
    pub fn version(&mut self) -> io::Result<Option<u32>> {
        Ok(self.peek(HEADER_SIZE)?.and_then(|header| version(header, MAGIC)))
    }

    pub fn next(&mut self) -> io::Result<Option<Item<'_>>> {
        if self.offset == 0 && self.end > 0 {
            let is_good = matches!(self.version()?, Some(1..=VERSION));
            self.offset = self.end.min(HEADER_SIZE as u64);
            if !is_good {
                return Ok(Some(Item::Bad(0)));
            }
        }
        let start = self.offset;
        if start >= self.end {
            return Ok(None);
        }
        if let Some(size) = self.good_record_size()? {
            self.offset += size as u64;
            let bytes = &self.buffer[(start - self.buffer_offset) as usize..][..size];
            return Ok(Some(Record::parse(bytes).map_or(Item::Bad(start), Item::Record)));
        }
        while self.offset < self.end && self.good_record_size()?.is_none() {
            self.offset += 1;
        }
        Ok(Some(Item::Bad(start)))
    }

    fn good_record_size(&mut self) -> io::Result<Option<usize>> {
        let Some(mut frame) = self.peek(FRAME_SIZE)? else { return Ok(None) };
        let (size, salted, checksum) = (frame.get_u32_le(), frame.get_u32_le(), frame.get_u32_le());
        if size ^ salted != self.salt {
            return Ok(None);
        }
        let record = self.peek(FRAME_SIZE + size as usize)?;
        let is_good = |record: &&[u8]| crc32fast::hash(&record[FRAME_SIZE..]) == checksum;
        Ok(record.filter(is_good).map(<[u8]>::len))
    }

    /// The next `size` bytes, if there are that many.
    fn peek(&mut self, size: usize) -> io::Result<Option<&[u8]>> {
        let left = (self.end - self.offset) as usize;
        if size > left {
            return Ok(None);
        }
        if (self.offset - self.buffer_offset) as usize + size > self.buffer.len() {
            self.buffer.resize(size.max(READ_SIZE).min(left), 0);
            self.buffer_offset = self.offset;
            self.file.read(&mut self.buffer, self.offset)?;
        }
        Ok(Some(&self.buffer[(self.offset - self.buffer_offset) as usize..][..size]))
    }
}
