//! JSON to packed fields in one pass.
//!
//! This is the broker's hottest code. A general parser would convert numbers that are only going
//! to be copied, so this one checks them and keeps their text. Strings with escapes are rare, and
//! are left to serde_json.
//!
//! The places in the text and in the output are passed by value, which keeps them in registers.
//! The output is therefore made long enough beforehand, and if it was not, the reading starts again.

use std::borrow::Cow;
use std::cell::RefCell;

use super::names::{self, Context, Guesses};
use crate::market::dictionary::Dictionary;
use crate::market::field::{self, HEAD_LEN, Key, LONG_HEAD_LEN, Type};
use crate::market::{DecodeError, MAX_DEPTH, MAX_PACKED_LEN, known};
use crate::short::Block;

/// The longest string that is read without a loop.
const SHORT_STRING: usize = 2 * Block::LEN;
/// What is looked at to read a short value: a string and its quotes.
const VALUE_WINDOW: usize = SHORT_STRING + 2;
/// What is looked at to read a member: a name whose length is any `u8`, and a short value.
const WINDOW: usize = 256 + VALUE_WINDOW;
/// The output that writing a short value touches.
const ROOM: usize = HEAD_LEN + SHORT_STRING;
/// Bytes that a thread keeps for the next text.
const KEPT: usize = 1 << 20;

thread_local! {
    static OF_THREAD: RefCell<(Guesses, Vec<u8>)> = RefCell::default();
}

/// Replaces the content of `out`. Returns the length of its start that holds all header fields.
#[inline]
pub fn decode(
    json: &[u8],
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) -> Result<usize, DecodeError> {
    if json.len() > MAX_PACKED_LEN {
        return Err(DecodeError::TooLarge);
    }
    OF_THREAD.with_borrow_mut(|(guesses, padded)| {
        if padded.len() <= json.len() + WINDOW || padded.len() > KEPT {
            *padded = vec![0; json.len() + 2 * WINDOW];
        }
        // JSON allows no zero, so that ends every token, whatever an earlier text left after it.
        padded[..json.len()].copy_from_slice(json);
        padded[json.len()] = 0;
        let mut reader = Reader {
            json: padded,
            len: json.len(),
            dictionary,
            guesses,
            last_key: Key::NONE,
            header_len: 0,
            error: None,
        };
        out.resize(json.len() + ROOM, 0);
        loop {
            match (reader.all(out), reader.error) {
                (Some(len), _) => {
                    out.truncate(len);
                    return Ok(reader.header_len);
                }
                (None, Some(error)) => return Err(error),
                (None, None) if out.len() > MAX_PACKED_LEN => return Err(DecodeError::TooLarge),
                (None, None) => out.resize(2 * out.len(), 0),
            }
        }
    })
}

pub fn is_number(text: &[u8]) -> bool {
    matches!(text.first(), Some(b'0'..=b'9' | b'-'))
        && serde_json::from_slice::<serde::de::IgnoredAny>(text).is_ok()
}

/// How far the text has been read, and how far the output is written.
#[derive(Clone, Copy)]
struct Place {
    read: u32,
    written: u32,
}

impl Place {
    #[inline(always)]
    fn after(self, read: usize, written: usize) -> Self {
        Self { read: self.read + read as u32, written: self.written + written as u32 }
    }
}

/// Its methods return `None` after they have set `error`, or when the output is too short.
struct Reader<'a> {
    /// The text, a zero, and at least [`WINDOW`] more bytes.
    json: &'a [u8],
    len: usize,
    dictionary: &'a Dictionary,
    guesses: &'a mut Guesses,
    last_key: Key,
    header_len: usize,
    error: Option<DecodeError>,
}

impl<'a> Reader<'a> {
    #[cold]
    fn fail<T>(&mut self, error: DecodeError) -> Option<T> {
        self.error = Some(error);
        None
    }

    #[cold]
    fn malformed<T>(&mut self, what: &'static str, at: usize) -> Option<T> {
        self.fail(DecodeError::Malformed { what, at })
    }

    /// The next byte that is not white space. `place` moves up to it.
    #[inline(always)]
    fn peek(&self, place: &mut Place) -> u8 {
        loop {
            let byte = self.json[place.read as usize];
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\r' | b'\n') {
                return byte;
            }
            place.read += 1;
        }
    }

    #[inline(always)]
    fn expect(&mut self, mut place: Place, byte: u8, what: &'static str) -> Option<Place> {
        if self.peek(&mut place) == byte {
            Some(place.after(1, 0))
        } else {
            self.malformed(what, place.read as usize)
        }
    }

    /// Returns the length of the output.
    #[inline(always)]
    fn all(&mut self, out: &mut [u8]) -> Option<usize> {
        let start = self.expect(Place { read: 0, written: 0 }, b'{', "expected an object")?;
        let mut end = self.members::<true>(start, out, 0)?;
        self.peek(&mut end);
        if end.read as usize != self.len {
            return self.malformed("text after the object", end.read as usize);
        }
        Some(end.written as usize)
    }

    /// Reads an object, after its opening brace.
    #[inline(always)]
    fn members<const IS_OUTERMOST: bool>(
        &mut self,
        mut place: Place,
        out: &mut [u8],
        depth: usize,
    ) -> Option<Place> {
        if self.peek(&mut place) == b'}' {
            return Some(place.after(1, 0));
        }
        let json = self.json;
        let mut context = Context { dictionary: self.dictionary.serial(), before: self.last_key };
        loop {
            let window: &[u8; WINDOW] = bytes_at(json, place.read);
            let (key, value) = match self.guesses.try_next(context, bytes_at(window, 0)) {
                Some((key, len)) => {
                    place.read += u32::from(len);
                    (key, bytes_at(window, len.into()))
                }
                None => {
                    place = self.name(context, place, out)?;
                    (self.last_key, bytes_at(json, place.read))
                }
            };
            context.before = key;
            let written = place.written as usize;
            let room = out.get_mut(written..written + ROOM)?.as_mut_array()?;
            match put_short_value(value, key, room) {
                Some((read, written)) => place = place.after(read, written),
                None => {
                    self.last_key = key;
                    place = self.value(key, place, out, depth)?;
                    context.before = self.last_key;
                }
            }
            if IS_OUTERMOST && key.id <= known::SENDER_ID {
                self.header_len = place.written as usize;
            }
            if json[place.read as usize] != b',' && self.peek(&mut place) != b',' {
                self.last_key = context.before;
                return self.expect(place, b'}', "expected a comma or the end of the object");
            }
            place.read += 1;
        }
    }

    /// Reads up to a member's value, and leaves its key in `last_key`.
    #[inline(never)]
    fn name(&mut self, context: Context, start: Place, out: &mut [u8]) -> Option<Place> {
        let mut place = self.expect(start, b'"', "expected a field name")?;
        let name = self.string(&mut place)?;
        place = self.expect(place, b':', "expected a colon")?;
        self.peek(&mut place);
        self.last_key = match self.dictionary.find(0, &name) {
            Ok(key) => key,
            Err(error) => return self.fail(error),
        };
        if self.last_key.is_spelt_out() {
            let label = field::label_head(self.last_key, 0, &name);
            return write(place, out, &label, &name);
        }
        let text: &[u8; names::MAX_LEN] = bytes_at(self.json, start.read);
        self.guesses.learn(context, text, (place.read - start.read) as usize, self.last_key);
        Some(place)
    }

    /// Reads an array, after its opening bracket.
    #[inline(never)]
    fn array(&mut self, mut place: Place, out: &mut [u8], depth: usize) -> Option<Place> {
        if self.peek(&mut place) == b']' {
            return Some(place.after(1, 0));
        }
        loop {
            // Levels and entries are arrays of objects, so those take no further call.
            place = if self.peek(&mut place) == b'{' && depth < MAX_DEPTH {
                let inside = place.after(1, LONG_HEAD_LEN);
                let end = self.members::<false>(inside, out, depth + 1)?;
                close(Key::NONE, Type::MSG, place, end, out)?
            } else {
                self.value(Key::NONE, place, out, depth)?
            };
            if self.peek(&mut place) != b',' {
                return self.expect(place, b']', "expected a comma or the end of the array");
            }
            place.read += 1;
        }
    }

    #[inline(never)]
    fn object(&mut self, place: Place, out: &mut [u8], depth: usize) -> Option<Place> {
        self.members::<false>(place, out, depth)
    }

    #[inline(always)]
    fn value(&mut self, key: Key, mut place: Place, out: &mut [u8], depth: usize) -> Option<Place> {
        let first = self.peek(&mut place);
        let inside = place.after(1, LONG_HEAD_LEN);
        match first {
            b'{' | b'[' if depth == MAX_DEPTH => self.fail(DecodeError::TooDeep),
            b'[' => close(key, Type::LIST, place, self.array(inside, out, depth + 1)?, out),
            b'{' => close(key, Type::MSG, place, self.object(inside, out, depth + 1)?, out),
            b'0'..=b'9' | b'-' => self.number(key, place, out),
            _ => self.string_or_word(key, place, out),
        }
    }

    #[inline(never)]
    fn string_or_word(&mut self, key: Key, mut place: Place, out: &mut [u8]) -> Option<Place> {
        let rest = &self.json[place.read as usize..];
        let (len, kind, bytes): (_, _, &[u8]) = match rest {
            [b'"', ..] => {
                place.read += 1;
                let text = self.string(&mut place)?;
                return put(key, Type::STRING, &text, place, out);
            }
            _ if rest.starts_with(b"true") => (4, Type::BOOL, &[1]),
            _ if rest.starts_with(b"false") => (5, Type::BOOL, &[0]),
            _ if rest.starts_with(b"null") => (4, Type::NULL, &[]),
            _ => return self.malformed("expected a value", place.read as usize),
        };
        put(key, kind, bytes, place.after(len, 0), out)
    }

    #[inline(never)]
    fn number(&mut self, key: Key, place: Place, out: &mut [u8]) -> Option<Place> {
        let json = self.json;
        let start = place.read as usize;
        let first = start + usize::from(json[start] == b'-');
        let mut end = if json[first] == b'0' { first + 1 } else { self.digits(first)? };
        if json[end] == b'.' {
            end = self.digits(end + 1)?;
        }
        if matches!(json[end], b'e' | b'E') {
            end = self.digits(end + 1 + usize::from(matches!(json[end + 1], b'+' | b'-')))?;
        }
        put(key, Type::NUMBER, &json[start..end], place.after(end - start, 0), out)
    }

    /// Returns where the digits from `start` end. There must be one.
    #[inline(always)]
    fn digits(&mut self, start: usize) -> Option<usize> {
        let mut end = start;
        loop {
            let count = Block::new(bytes_at(self.json, end as u32)).digits().trailing_ones();
            end += count as usize;
            if count < Block::LEN as u32 {
                return if end > start {
                    Some(end)
                } else {
                    self.malformed("expected a digit", end)
                };
            }
        }
    }

    /// Reads a string, after its opening quote.
    #[inline(always)]
    fn string(&mut self, place: &mut Place) -> Option<Cow<'a, [u8]>> {
        let start = place.read as usize;
        let rest = &self.json[start..];
        let len = plain_prefix(rest);
        if rest[len] == b'"' {
            *place = place.after(len + 1, 0);
            return Some(Cow::Borrowed(&rest[..len]));
        }
        let quoted = serde_json::Deserializer::from_slice(&self.json[start - 1..self.len]);
        let mut strings = quoted.into_iter::<String>();
        let Some(Ok(text)) = strings.next() else { return self.malformed("a bad string", start) };
        *place = place.after(strings.byte_offset() - 1, 0);
        Some(Cow::Owned(text.into_bytes()))
    }
}

#[inline(always)]
fn bytes_at<const N: usize>(text: &[u8], at: u32) -> &[u8; N] {
    text[at as usize..at as usize + N].as_array().expect("the length is right")
}

#[inline(always)]
fn write(place: Place, out: &mut [u8], head: &[u8], bytes: &[u8]) -> Option<Place> {
    let room = out.get_mut(place.written as usize..)?.get_mut(..head.len() + bytes.len())?;
    room[..head.len()].copy_from_slice(head);
    crate::short::copy(&mut room[head.len()..], bytes);
    Some(place.after(0, room.len()))
}

#[inline(always)]
fn put(key: Key, kind: Type, bytes: &[u8], place: Place, out: &mut [u8]) -> Option<Place> {
    if bytes.len() <= field::MAX_SHORT_LEN {
        write(place, out, &field::head(key, kind, bytes.len() as u8), bytes)
    } else {
        write(place, out, &field::long_head(key, kind, bytes.len()), bytes)
    }
}

/// Writes the head of the object or array that lies between `start` and `end`.
#[inline(always)]
fn close(key: Key, kind: Type, start: Place, end: Place, out: &mut [u8]) -> Option<Place> {
    let len = (end.written - start.written) as usize - LONG_HEAD_LEN;
    *out.get_mut(start.written as usize..)?.first_chunk_mut()? = field::long_head(key, kind, len);
    Some(end)
}

/// Writes the value that `json` starts with, if it is a short string with no escape, or a short
/// number with no sign or exponent. Returns how many bytes it read and wrote.
#[inline(always)]
fn put_short_value(
    json: &[u8; VALUE_WINDOW],
    key: Key,
    room: &mut [u8; ROOM],
) -> Option<(usize, usize)> {
    if json[0] == b'"' {
        let text: &[u8; SHORT_STRING] = bytes_at(json, 1);
        let ends = not_plain(bytes_at(text, 0)) | not_plain(bytes_at(text, 16)) << Block::LEN;
        let len = ends.trailing_zeros() as usize;
        if json[1 + len] != b'"' {
            return None;
        }
        room[..HEAD_LEN].copy_from_slice(&field::head(key, Type::STRING, len as u8));
        room[HEAD_LEN..].copy_from_slice(text);
        return Some((len + 2, HEAD_LEN + len));
    }
    let text = bytes_at(json, 0);
    let digits = Block::new(text).digits();
    if digits & 1 == 0 {
        return None;
    }
    let points = Block::new(text).any_of(b".");
    // Adding one carries through the whole part, and so finds the byte after it.
    let point = (digits + 1) & !digits & points & digits >> 1;
    let len = (digits | point).trailing_ones() as usize;
    let has_leading_zero = json[0] == b'0' && digits & 2 != 0;
    // The block must also show a point that follows, and the digit after it.
    if len + 2 > Block::LEN || has_leading_zero || json[len] | 0x20 == b'e' {
        return None;
    }
    room[..HEAD_LEN].copy_from_slice(&field::head(key, Type::NUMBER, len as u8));
    room[HEAD_LEN..][..Block::LEN].copy_from_slice(text);
    Some((len, HEAD_LEN + len))
}

/// One bit for each byte that is a quote, a backslash, or not printable ASCII.
#[inline(always)]
fn not_plain(text: &[u8; Block::LEN]) -> u32 {
    Block::new(text).below_or_any_of(b' ', b"\"\\")
}

/// [`plain_prefix`] of one block.
#[inline(always)]
pub fn plain_len(text: &[u8; Block::LEN]) -> usize {
    (not_plain(text) | 1 << Block::LEN).trailing_zeros() as usize
}

/// The length of the leading run of printable ASCII without a quote or a backslash.
#[inline(always)]
pub fn plain_prefix(text: &[u8]) -> usize {
    let mut len = 0;
    while let Some(block) = text[len..].first_chunk() {
        let plain = plain_len(block);
        len += plain;
        if plain < Block::LEN {
            return len;
        }
    }
    let plain = |byte: &&u8| matches!(**byte, b' '..=0x7f) && !matches!(**byte, b'"' | b'\\');
    len + text[len..].iter().take_while(plain).count()
}
