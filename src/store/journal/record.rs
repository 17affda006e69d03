//! The bytes of a segment file. Numbers are little-endian.
//!
//! ```text
//! file     "TKWLJRNL" | version u32 | record...
//! record   size u32 | size ^ salt u32 | CRC-32 u32 | content of that size
//! content  position u64 | Unix ms u64 | count u32 | count x (durable u64, number u64) | body
//! ```
//!
//! Each durable numbers its messages from 0, so a gap gives the exact count of a loss. A record for
//! no durable is a *seal*. It is written only after a sync, so bad bytes before one are damage and
//! not a torn write. The salt is random and private, so that a body cannot pass for a record when
//! a scan looks for the end of some damage.

use std::io;

use bytes::{Buf, BufMut};

use super::folder::File;
use super::{DurableId, Position, VERSION};

pub const HEADER_SIZE: usize = 12;
pub const SEAL_SIZE: usize = FRAME_SIZE + FIXED_SIZE;
pub const MAGIC: &[u8; 8] = b"TKWLJRNL";
const FRAME_SIZE: usize = 12;
const FIXED_SIZE: usize = 20;
const ADDRESS_SIZE: usize = 16;
const READ_SIZE: usize = 128 * 1024;

pub fn put_header(out: &mut Vec<u8>, magic: &[u8; 8]) {
    out.put_slice(magic);
    out.put_u32_le(VERSION);
}

/// The format version of a file that starts with `bytes`, if it is of the kind that `magic` names.
pub fn version(bytes: &[u8], magic: &[u8; 8]) -> Option<u32> {
    bytes.strip_prefix(magic)?.try_get_u32_le().ok()
}

/// Adds a record, which [`finish`] must complete before it is written.
pub fn put(
    out: &mut Vec<u8>,
    position: Position,
    time_ms: u64,
    addresses: &[(DurableId, u64)],
    body: &[u8],
) {
    out.put_bytes(0, FRAME_SIZE);
    out.put_u64_le(position);
    out.put_u64_le(time_ms);
    out.put_u32_le(addresses.len() as u32);
    for (durable, number) in addresses {
        out.put_u64_le(durable.0);
        out.put_u64_le(*number);
    }
    out.put_slice(body);
}

/// Gives a record from [`put`] its number for each of its durables.
pub fn number(record: &mut [u8], mut next: impl FnMut(DurableId) -> u64) {
    let (fixed, rest) = record.split_at_mut(SEAL_SIZE);
    let count = (&fixed[SEAL_SIZE - 4..]).get_u32_le() as usize;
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
    put(out, position, 0, &[], &[]);
    finish(&mut out[start..], salt);
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub position: Position,
    pub time_ms: u64,
    addresses: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Record<'a> {
    /// Reads one whole record, without checking its frame.
    pub fn parse(record: &'a [u8]) -> Option<Self> {
        let (mut fixed, rest) = record.get(FRAME_SIZE..)?.split_at_checked(FIXED_SIZE)?;
        let (position, time_ms) = (fixed.get_u64_le(), fixed.get_u64_le());
        let size = (fixed.get_u32_le() as usize).checked_mul(ADDRESS_SIZE)?;
        let (addresses, body) = rest.split_at_checked(size)?;
        Some(Self { position, time_ms, addresses, body })
    }

    /// Each durable that the message is for, with its number there.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = (DurableId, u64)> + use<'a> {
        let addresses = self.addresses.chunks_exact(ADDRESS_SIZE);
        addresses.map(|mut address| (DurableId(address.get_u64_le()), address.get_u64_le()))
    }

    pub fn is_seal(&self) -> bool {
        self.addresses.is_empty()
    }

    pub fn size(&self) -> usize {
        SEAL_SIZE + self.addresses.len() + self.body.len()
    }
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
            let is_good = self.version()? == Some(VERSION);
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
