//! About 128 KiB of entries, compressed together. It is read without any other block.
//!
//! ```text
//! block    first number | entries | first time | last time - first time | five streams
//! stream   length | zstd frame, behind its own length; or a length of 0 alone
//!
//! heads    for each entry: kind and flags: u8 | subject's id | [time since the last] | [marks: u8]
//! codes    the codes of JSON payloads, as `pieces` makes them
//! text     their text
//! other    headers and other payloads, each behind its length
//! names    the subjects that are new to the segment, in the order of their ids
//! ```
//!
//! Numbers and lengths are varints.

use std::io;

use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::{CParameter, ParamSwitch};

use super::entry::{Entry, Kind, Marks};
use super::pieces::{Cutter, Joiner, MAX_PIECE};
use super::varint;
use crate::clock::Micros;

/// Bytes of entries at which a block is full.
const FULL_BYTES: usize = 128 << 10;
const MAX_STREAM_BYTES: u64 = 1 << 30;
const ZSTD_LEVEL: i32 = 1;
/// For each stream, the bytes that zstd skips in its search for repeats. `pieces` has taken most of
/// those out, and searching less halves zstd's time for a third more disk.
const SKIPS: [u32; 5] = [64, 8, 64, 0, 0];

const KIND: u8 = 0x0f;
const HAS_TIME: u8 = 0x10;
const HAS_MARKS: u8 = 0x20;
const HAS_HEADERS: u8 = 0x40;
const IN_PIECES: u8 = 0x80;

/// The entries that a block holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub first: u64,
    /// The number after its last entry's.
    pub end: u64,
    pub first_time: Micros,
    pub last_time: Micros,
}

impl Extent {
    pub fn put(&self, out: &mut Vec<u8>) {
        let Self { first, end, first_time, last_time } = *self;
        for number in [first, end - first, first_time, last_time - first_time] {
            varint::put(number, out);
        }
    }

    pub fn take(bytes: &mut &[u8]) -> Option<Self> {
        let first = varint::take(bytes)?;
        let end = first.checked_add(varint::take(bytes)?)?;
        let first_time = varint::take(bytes)?;
        let last_time = first_time.checked_add(varint::take(bytes)?)?;
        Some(Self { first, end, first_time, last_time })
    }
}

#[derive(Default)]
struct Streams {
    heads: Vec<u8>,
    codes: Vec<u8>,
    text: Vec<u8>,
    other: Vec<u8>,
    names: Vec<u8>,
}

impl Streams {
    fn all(&mut self) -> [&mut Vec<u8>; 5] {
        [&mut self.heads, &mut self.codes, &mut self.text, &mut self.other, &mut self.names]
    }
}

pub struct Encoder {
    streams: Streams,
    cutter: Cutter,
    compressors: Vec<Compressor<'static>>,
    extent: Extent,
    entry_bytes: usize,
}

fn compressor(skip: u32) -> io::Result<Compressor<'static>> {
    let mut compressor = Compressor::new(ZSTD_LEVEL)?;
    if skip > 0 {
        use CParameter::*;
        // Left to itself, zstd would stop coding the bytes between repeats too.
        for parameter in [
            TargetLength(skip),
            LiteralCompressionMode(ParamSwitch::Enable),
            MinMatch(7),
            HashLog(10),
        ] {
            compressor.set_parameter(parameter)?;
        }
    }
    Ok(compressor)
}

impl Encoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            streams: Streams::default(),
            cutter: Cutter::default(),
            compressors: SKIPS.into_iter().map(compressor).collect::<io::Result<_>>()?,
            extent: Extent::default(),
            entry_bytes: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.entry_bytes == 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.entry_bytes >= FULL_BYTES
    }

    /// `is_new` says that the segment has not had the subject before.
    #[inline]
    pub fn add(&mut self, entry: &Entry<'_>, subject_id: u32, is_new: bool) {
        let Entry { number, time, .. } = *entry;
        if self.is_empty() {
            self.extent = Extent { first: number, end: number, first_time: time, last_time: time };
        }
        debug_assert!(number == self.extent.end && time >= self.extent.last_time);
        let elapsed = time - self.extent.last_time;
        self.extent.end += 1;
        self.extent.last_time = time;
        self.entry_bytes += entry.len();

        let Streams { heads, codes, text, other, names } = &mut self.streams;
        let is_saved_image = matches!(entry.kind, Kind::Image | Kind::Checkpoint);
        let in_pieces = entry.payload.starts_with(b"{") && !is_saved_image;
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        let flags = flag(elapsed != 0, HAS_TIME)
            | flag(entry.marks.0 != 0, HAS_MARKS)
            | flag(!entry.headers.is_empty(), HAS_HEADERS)
            | flag(in_pieces, IN_PIECES);
        heads.push(entry.kind as u8 | flags);
        varint::put(subject_id.into(), heads);
        if elapsed != 0 {
            varint::put(elapsed, heads);
        }
        if entry.marks.0 != 0 {
            heads.push(entry.marks.0);
        }
        if is_new {
            varint::put_bytes(entry.subject, names);
        }
        if !entry.headers.is_empty() {
            varint::put_bytes(entry.headers, other);
        }
        if in_pieces {
            self.cutter.cut(entry.payload, codes, text);
        } else {
            varint::put_bytes(entry.payload, other);
        }
    }

    /// Appends the block to `out`, and begins another.
    pub fn finish(&mut self, out: &mut Vec<u8>) -> io::Result<Extent> {
        self.extent.put(out);
        self.cutter.reset();
        self.entry_bytes = 0;
        for (stream, compressor) in self.streams.all().into_iter().zip(&mut self.compressors) {
            varint::put(stream.len() as u64, out);
            if !stream.is_empty() {
                varint::put_bytes(&compressor.compress(stream)?, out);
            }
            stream.clear();
            stream.shrink_to(2 * FULL_BYTES);
        }
        Ok(self.extent)
    }
}

/// A block whose streams have been decompressed.
pub struct Block {
    pub extent: Extent,
    streams: Streams,
}

impl Block {
    /// `None` means bad input, here and below.
    pub fn read(mut body: &[u8]) -> Option<Self> {
        let extent = Extent::take(&mut body)?;
        let mut streams = Streams::default();
        thread_local! {
            static DECOMPRESSOR: std::cell::RefCell<Decompressor<'static>> = Default::default();
        }
        for stream in streams.all() {
            let len = varint::take(&mut body).filter(|&len| len <= MAX_STREAM_BYTES)? as usize;
            stream.reserve_exact(len + MAX_PIECE);
            if len > 0 {
                let packed = varint::take_bytes(&mut body)?;
                let read =
                    DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress_to_buffer(packed, stream));
                read.ok().filter(|&read| read == len)?;
            }
        }
        streams.text.extend_from_slice(&[0; MAX_PIECE]);
        Some(Self { extent, streams })
    }

    /// The subjects that are new to the segment.
    pub fn new_subjects(&self) -> impl Iterator<Item = &[u8]> {
        let mut names = &self.streams.names[..];
        std::iter::from_fn(move || varint::take_bytes(&mut names))
    }

    /// Passes to `visit` the entries whose subject's id `name_of` has a name for.
    #[inline]
    pub fn for_each<'n>(
        &self,
        mut name_of: impl FnMut(u32) -> Option<&'n [u8]>,
        mut visit: impl FnMut(Entry<'_>),
    ) -> Option<()> {
        let mut heads = &self.streams.heads[..];
        let mut other = &self.streams.other[..];
        let mut joiner = Joiner::new(&self.streams.codes, &self.streams.text);
        let mut joined = Vec::new();
        let mut time = self.extent.first_time;
        for number in self.extent.first..self.extent.end {
            let flags = *heads.split_off_first()?;
            let kind = Kind::from_number(flags & KIND)?;
            let subject = name_of(varint::take(&mut heads)?.try_into().ok()?);
            if flags & HAS_TIME != 0 {
                time = time.checked_add(varint::take(&mut heads)?)?;
            }
            let marks = Marks(if flags & HAS_MARKS != 0 { *heads.split_off_first()? } else { 0 });
            let headers = match flags & HAS_HEADERS {
                0 => &[],
                _ => varint::take_bytes(&mut other)
                    .filter(|headers| headers.len() <= u16::MAX.into())?,
            };
            let payload = if flags & IN_PIECES != 0 {
                joined.clear();
                joiner.join(subject.is_some().then_some(&mut joined))?;
                &joined[..]
            } else {
                varint::take_bytes(&mut other)?
            };
            if let Some(subject) = subject {
                visit(Entry { kind, marks, number, time, subject, headers, payload });
            }
        }
        (heads.is_empty() && time == self.extent.last_time).then_some(())
    }
}
