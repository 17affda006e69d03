//! The headers that a node adds to a message for the other nodes.
//!
//! ```text
//! Tickwell-Bus: <space> <origin> <lane>=<number>... t<time> c<connection> w<wait> f<origin>:<tag> q<question> g1
//! Tickwell-Headers: <the published header block in base64>
//! ```
//!
//! Numbers are hexadecimal. The message was published between `time - wait` and `time` on its
//! node's clock, and after the message that `f` names. `q` and `g` are its [`Notes`]. Version 0.1.0 writes none of the lettered
//! words and skips them when it reads. It keeps neither the order nor the spacing of header lines,
//! so `Tickwell-Headers` comes with any block that has more to it than one plain line.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::broker::headers;
use crate::broker::order::{DIRECT, MessageId, OriginId};
use crate::broker::parcel::Notes;
use crate::clock::Nanos;

const STAMP: &str = "Tickwell-Bus";
const EXACT: &str = "Tickwell-Headers";
const FIRST_LINE: &[u8] = b"NATS/1.0\r\n";
/// How the headers of a message begin when a node wrote them.
const STAMPED: &[u8] = b"NATS/1.0\r\nTickwell-Bus: ";
/// The longest stamp without its lanes' numbers, with the rest of an otherwise empty block.
pub const MAX_LEN: usize = STAMPED.len() + 8 + 17 + 4 * 18 + 35 + 3 + 4;
/// The most that one lane's number adds.
pub const MAX_LANE_LEN: usize = 26;

/// A checksum of a lane's pattern.
pub type LaneId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// A checksum of the VPN's name.
    pub space: u32,
    pub origin: OriginId,
    /// In the reader's lane, if the origin knows of that lane.
    pub number: Option<u64>,
    pub timing: Option<Timing>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    pub time: Nanos,
    pub wait: Nanos,
    pub connection: u64,
    pub follows: Option<MessageId>,
    pub notes: Notes,
}

impl Stamp {
    #[inline]
    pub fn read(mut text: &[u8], lane: LaneId) -> Option<Self> {
        let text = &mut text;
        let space = take_hex(text)?.try_into().ok()?;
        *text = text.strip_prefix(b" ")?;
        let origin = take_hex(text).filter(|&origin| origin > DIRECT)?;
        let mut number = None;
        let mut timing = Timing::default();
        while let Some(word) = text.strip_prefix(b" ") {
            // After the time, `c` and `f` are letters and no longer digits.
            let letter = word.first().filter(|&&letter| letter == b't' || timing.time != 0);
            *text = &word[usize::from(letter.is_some())..];
            let value = take_hex(text);
            match (letter, text.split_first()) {
                (None, Some((b'=', rest))) => {
                    *text = rest;
                    let given = take_hex(text)?;
                    number = number.or((value? == u64::from(lane)).then_some(given));
                }
                (Some(b't'), _) => timing.time = value?,
                (Some(b'c'), _) => timing.connection = value?,
                (Some(b'w'), _) => timing.wait = value?,
                (Some(b'q'), _) => timing.notes.question = value,
                (Some(b'g'), _) => timing.notes.has_served_groups = true,
                (Some(b'f'), Some((b':', rest))) => {
                    *text = rest;
                    timing.follows = Some(MessageId { origin: value?, tag: take_hex(text)? });
                }
                // A later version's word.
                _ => *text = &text[memchr::memchr(b' ', text).unwrap_or(text.len())..],
            }
        }
        let timing = (timing.time != 0).then_some(timing);
        text.is_empty().then_some(Self { space, origin, number, timing })
    }
}

#[inline]
fn take_hex(text: &mut &[u8]) -> Option<u64> {
    const NO_DIGIT: u8 = 16;
    static DIGITS: [u8; 256] = {
        let mut digits = [NO_DIGIT; 256];
        let mut value = 0;
        while value < 16 {
            digits[b"0123456789abcdef"[value] as usize] = value as u8;
            value += 1;
        }
        digits
    };
    let mut value = 0;
    let mut len = 0;
    for &byte in text.iter().take(16) {
        let digit = DIGITS[usize::from(byte)];
        if digit == NO_DIGIT {
            break;
        }
        value = value << 4 | u64::from(digit);
        len += 1;
    }
    *text = &text[len..];
    (len > 0).then_some(value)
}

#[inline]
fn put_hex(before: &[u8], value: u64, out: &mut Vec<u8>) {
    /// The eight digits of `half`, worked out side by side in the bytes of one number.
    fn digits(half: u32) -> u64 {
        const ONES: u64 = 0x0101_0101_0101_0101;
        let mut spread = u64::from(half);
        spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
        spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
        spread = (spread | spread << 4) & (15 * ONES);
        let letters = (spread + 6 * ONES) >> 4 & ONES;
        spread + u64::from(b'0') * ONES + letters * u64::from(b'a' - b'9' - 1)
    }
    let zeros = (value | 1).leading_zeros() / 4;
    let value = value << (4 * zeros);
    let all = u128::from(digits((value >> 32) as u32)) << 64 | u128::from(digits(value as u32));
    out.extend_from_slice(before);
    // Copying all sixteen is quicker than copying a number of them that varies.
    out.extend_from_slice(&all.to_be_bytes());
    out.truncate(out.len() - zeros as usize);
}

/// Writes the header blocks of one node's messages: [`Self::begin`], the numbers, [`Self::end`].
pub struct Stamper {
    block: Vec<u8>,
    /// The part of `block` that is the same for every message.
    fixed_len: usize,
}

impl Stamper {
    pub fn new(space: u32, origin: OriginId) -> Self {
        let mut block = Vec::new();
        put_hex(STAMPED, space.into(), &mut block);
        put_hex(b" ", origin, &mut block);
        Self { fixed_len: block.len(), block }
    }

    #[inline]
    pub fn begin(&mut self) {
        self.block.truncate(self.fixed_len);
    }

    #[inline]
    pub fn number(&mut self, lane: LaneId, number: u64) {
        put_hex(b" ", lane.into(), &mut self.block);
        put_hex(b"=", number, &mut self.block);
    }

    /// Returns the whole block, for a message that was `published` with those headers.
    #[inline]
    pub fn end(&mut self, timing: Option<Timing>, published: &[u8]) -> &[u8] {
        let block = &mut self.block;
        if let Some(Timing { time, wait, connection, follows, notes }) = timing {
            put_hex(b" t", time, block);
            put_hex(b" c", connection, block);
            if wait != 0 {
                put_hex(b" w", wait, block);
            }
            if let Some(MessageId { origin, tag }) = follows {
                put_hex(b" f", origin, block);
                put_hex(b":", tag, block);
            }
            if let Some(question) = notes.question {
                put_hex(b" q", question, block);
            }
            if notes.has_served_groups {
                put_hex(b" g", 1, block);
            }
        }
        block.extend_from_slice(b"\r\n\r\n");
        if !published.is_empty() {
            add_published(published, block);
        }
        block
    }

    /// The last block again, without the published headers.
    pub fn alone(&mut self) -> &[u8] {
        let rest = &self.block[self.fixed_len..];
        self.block.truncate(self.fixed_len + memchr::memchr(b'\r', rest).unwrap_or(rest.len()));
        self.end(None, &[])
    }
}

fn add_published(published: &[u8], block: &mut Vec<u8>) {
    for (name, value) in headers::lines(published) {
        headers::append(block, name, value.as_bytes());
    }
    if !is_plain(published) {
        headers::append(block, EXACT, BASE64_STANDARD.encode(published).as_bytes());
    }
}

/// Whether a block is one line, spelt as [`headers::append`] spells it.
fn is_plain(block: &[u8]) -> bool {
    let mut plain = Vec::new();
    if let Some((name, value)) = headers::lines(block).next() {
        headers::append(&mut plain, name, value.as_bytes());
    }
    plain == block
}

/// The bytes that `published` adds to a stamp's block.
pub fn carried_len(published: &[u8]) -> usize {
    if published.is_empty() {
        return 0;
    }
    let mut block = b"\r\n".to_vec();
    add_published(published, &mut block);
    block.len() - 2
}

/// A header block from the bus, taken apart.
#[derive(Debug, PartialEq, Eq)]
pub struct Unwrapped<'a> {
    pub stamp: Option<&'a [u8]>,
    /// The block as its publisher wrote it. `None` if that cannot be told.
    pub published: Option<&'a [u8]>,
}

#[inline]
pub fn unwrap<'a>(block: &'a [u8], scratch: &'a mut Vec<u8>) -> Unwrapped<'a> {
    let alone = block.strip_prefix(STAMPED).and_then(|rest| rest.strip_suffix(b"\r\n\r\n"));
    match alone.filter(|stamp| memchr::memchr(b'\n', stamp).is_none()) {
        Some(stamp) => Unwrapped { stamp: Some(stamp), published: Some(&[]) },
        None if block.is_empty() => Unwrapped { stamp: None, published: Some(block) },
        None => unwrap_any(block, scratch),
    }
}

fn unwrap_any<'a>(block: &'a [u8], scratch: &'a mut Vec<u8>) -> Unwrapped<'a> {
    let value = |line: &'a [u8], name: &str| {
        Some(line.strip_prefix(name.as_bytes())?.strip_prefix(b":")?.trim_ascii())
    };
    let mut stamp = None;
    let mut exact = None;
    scratch.clear();
    for line in block.split_inclusive(|&byte| byte == b'\n') {
        match (value(line, STAMP), value(line, EXACT)) {
            (Some(text), _) if stamp.is_none() => stamp = Some(text),
            (_, Some(text)) if exact.is_none() => exact = Some(text),
            _ => scratch.extend_from_slice(line),
        }
    }
    if stamp.is_none() {
        return Unwrapped { stamp, published: Some(block) };
    }
    if exact.is_some() || scratch.strip_prefix(FIRST_LINE) == Some(b"\r\n") {
        scratch.clear();
    }
    let is_read = exact.is_none_or(|text| BASE64_STANDARD.decode_vec(text, scratch).is_ok());
    Unwrapped { stamp, published: is_read.then_some(scratch) }
}

/// Any headers that a client may publish cross byte for byte, in the room that was allowed them.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    if let Some(stamp) = unwrap(bytes, &mut Vec::new()).stamp.or(Some(bytes)) {
        assert!(Stamp::read(stamp, 1).is_none_or(|stamp| stamp.origin > DIRECT));
    }
    if headers::Instructions::read(bytes, false).is_ok() {
        let follows = Some(MessageId { origin: u64::MAX, tag: u64::MAX });
        let notes = Notes { question: Some(u64::MAX), has_served_groups: true };
        let timing =
            Timing { time: u64::MAX, wait: u64::MAX, connection: u64::MAX, follows, notes };
        let mut stamper = Stamper::new(u32::MAX, u64::MAX);
        stamper.number(u32::MAX, u64::MAX);
        let block = stamper.end(Some(timing), bytes);
        assert_eq!(block.len(), MAX_LEN + MAX_LANE_LEN + carried_len(bytes));
        let mut scratch = Vec::new();
        let Unwrapped { stamp, published } = unwrap(block, &mut scratch);
        assert_eq!(published, Some(bytes));
        assert_eq!(Stamp::read(stamp.unwrap(), 1).unwrap().timing, Some(timing));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_gives_the_number_in_the_readers_lane() {
        let read = |lane| Stamp::read(b"7 8000000000000001 a=10 c=2 t5 cf x9y", lane).unwrap();
        assert_eq!([10, 12, 13].map(|lane| read(lane).number), [Some(16), Some(2), None]);
        assert_eq!(read(10).timing, Some(Timing { time: 5, connection: 15, ..Timing::default() }));
        assert_eq!(Stamp::read(b"7 8000000000000001 a=10", 10).unwrap().timing, None);
        assert_eq!(Stamp::read(b"7 1 a=10", 10), None);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn numbers_are_written_in_hexadecimal(value: u64, shift in 0..64) {
            let mut written = Vec::new();
            put_hex(b" t", value >> shift, &mut written);
            assert_eq!(written, format!(" t{:x}", value >> shift).as_bytes());
        }

        #[test]
        fn any_input_is_read_or_refused(
            block in "NATS/1.0( 503 x)?(\r\n[aB]: ?[xé ]{0,2}){0,3}\r\n\r\n",
            stamp in "(7 8000000000000001)?(7|1=|f|t|:| ){0,8}",
        ) {
            fuzz(block.as_bytes());
            fuzz(stamp.as_bytes());
        }
    }
}
