//! JSON to packed fields in one pass.
//!
//! This is the broker's hottest code. A general parser would convert numbers that are only going
//! to be copied, so this one checks them and keeps their text. Strings with escapes are rare, and
//! are left to serde_json.

use std::borrow::Cow;
use std::cell::RefCell;

use super::names::{self, Context, Guesses};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Key, Type, put, put_first, put_with};
use crate::market::{DecodeError, MAX_DEPTH};
use crate::short::Block;

type Result<T> = std::result::Result<T, DecodeError>;

/// Zeros after the text, so that whole blocks can be read anywhere in it. JSON allows none.
const PADDING: usize = names::MAX_LEN;
/// Bytes that a thread keeps for the next text.
const KEPT: usize = 1 << 20;

thread_local! {
    static OF_THREAD: RefCell<(Guesses, Vec<u8>)> = RefCell::default();
}

pub fn decode(json: &[u8], dictionary: &Dictionary, out: &mut Vec<u8>) -> Result<()> {
    OF_THREAD.with_borrow_mut(|(guesses, padded)| {
        padded.extend_from_slice(json);
        padded.extend_from_slice(&[0; PADDING]);
        let reader = Reader { json: padded, at: 0, dictionary, guesses, last_key: Key::NONE };
        let result = reader.all(out);
        padded.clear();
        padded.shrink_to(KEPT);
        result
    })
}

pub fn is_number(text: &[u8]) -> bool {
    matches!(text.first(), Some(b'0'..=b'9' | b'-'))
        && serde_json::from_slice::<serde::de::IgnoredAny>(text).is_ok()
}

struct Reader<'a> {
    json: &'a [u8],
    at: usize,
    dictionary: &'a Dictionary,
    guesses: &'a mut Guesses,
    last_key: Key,
}

impl<'a> Reader<'a> {
    #[cold]
    fn malformed(&self, what: &'static str) -> DecodeError {
        DecodeError::Malformed { what, at: self.at }
    }

    /// The next byte that is not white space.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        loop {
            let byte = *self.json.get(self.at)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\r' | b'\n') {
                return Some(byte);
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        if found {
            self.at += 1;
        }
        found
    }

    #[inline(always)]
    fn expect(&mut self, byte: u8, what: &'static str) -> Result<()> {
        if self.eat(byte) { Ok(()) } else { Err(self.malformed(what)) }
    }

    #[inline(always)]
    fn all(mut self, out: &mut Vec<u8>) -> Result<()> {
        self.expect(b'{', "expected an object")?;
        self.object(out, 0)?;
        self.peek();
        let is_all = self.at + PADDING == self.json.len();
        if is_all { Ok(()) } else { Err(self.malformed("text after the object")) }
    }

    #[inline(always)]
    fn ahead(&self, at: usize) -> &'a [u8; PADDING] {
        self.json[at..at + PADDING].try_into().expect("the length is right")
    }

    /// Reads an object's members, after its opening brace.
    fn object(&mut self, out: &mut Vec<u8>, depth: usize) -> Result<()> {
        // Locals stay in registers, so `self` is brought up to date only for the longer ways.
        let (dictionary, mut at) = (self.dictionary.serial(), self.at);
        let mut context = Context { dictionary, before: self.last_key, is_first: true };
        loop {
            let key;
            (key, at) = match self.guesses.try_next(context, self.ahead(at)) {
                Some((key, len)) => (key, at + len),
                None => {
                    (self.at, self.last_key) = (at, context.before);
                    if self.eat(b'}') {
                        return Ok(());
                    }
                    (self.name(context, at)?, self.at)
                }
            };
            (context.before, context.is_first) = (key, false);
            if let Some(len) = put_short_value(self.ahead(at), key, out) {
                at += len;
            } else {
                (self.at, self.last_key) = (at, key);
                self.value(key, out, depth)?;
                (at, context.before) = (self.at, self.last_key);
            }
        }
    }

    /// Reads up to a member's value. The one before it ended at `start`.
    #[inline(never)]
    fn name(&mut self, context: Context, start: usize) -> Result<Key> {
        if !context.is_first {
            self.expect(b',', "expected a comma or the end of the object")?;
        }
        self.expect(b'"', "expected a field name")?;
        let key = self.dictionary.key(0, &self.string()?)?;
        self.expect(b':', "expected a colon")?;
        self.peek();
        self.guesses.learn(context, self.ahead(start), self.at - start, key);
        Ok(key)
    }

    fn array(&mut self, out: &mut Vec<u8>, depth: usize) -> Result<()> {
        if self.eat(b']') {
            return Ok(());
        }
        loop {
            self.value(Key::NONE, out, depth)?;
            if !self.eat(b',') {
                return self.expect(b']', "expected a comma or the end of the array");
            }
        }
    }

    #[inline(never)]
    fn value(&mut self, key: Key, out: &mut Vec<u8>, depth: usize) -> Result<()> {
        match self.peek() {
            Some(b'0'..=b'9' | b'-') => put(out, key, Type::NUMBER, self.number()?),
            Some(b'"') => {
                self.at += 1;
                put(out, key, Type::STRING, &self.string()?);
            }
            _ => self.container_or_word(key, out, depth)?,
        }
        Ok(())
    }

    fn container_or_word(&mut self, key: Key, out: &mut Vec<u8>, depth: usize) -> Result<()> {
        let rest = &self.json[self.at..];
        let (len, kind, bytes): (_, _, &[u8]) = match rest {
            [b'{' | b'[', ..] if depth == MAX_DEPTH => return Err(DecodeError::TooDeep),
            [b'{', ..] => {
                self.at += 1;
                return put_with(out, key, Type::MSG, |out| self.object(out, depth + 1));
            }
            [b'[', ..] => {
                self.at += 1;
                return put_with(out, key, Type::LIST, |out| self.array(out, depth + 1));
            }
            _ if rest.starts_with(b"true") => (4, Type::BOOL, &[1]),
            _ if rest.starts_with(b"false") => (5, Type::BOOL, &[0]),
            _ if rest.starts_with(b"null") => (4, Type::NULL, &[]),
            _ => return Err(self.malformed("expected a value")),
        };
        self.at += len;
        put(out, key, kind, bytes);
        Ok(())
    }

    #[inline(always)]
    fn number(&mut self) -> Result<&'a [u8]> {
        let (json, start) = (self.json, self.at);
        let first = start + usize::from(json[start] == b'-');
        self.at = first;
        if json.get(first) == Some(&b'0') {
            self.at += 1;
        } else {
            self.digits()?;
        }
        if json.get(self.at) == Some(&b'.') {
            self.at += 1;
            self.digits()?;
        }
        if let Some(b'e' | b'E') = json.get(self.at) {
            self.at += 1 + usize::from(matches!(json.get(self.at + 1), Some(b'+' | b'-')));
            self.digits()?;
        }
        Ok(&json[start..self.at])
    }

    #[inline(always)]
    fn digits(&mut self) -> Result<()> {
        let count = self.json[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { Err(self.malformed("expected a digit")) } else { Ok(()) }
    }

    /// Reads a string, after its opening quote.
    #[inline(always)]
    fn string(&mut self) -> Result<Cow<'a, [u8]>> {
        let rest = &self.json[self.at..];
        let len = plain_prefix(rest);
        if rest.get(len) != Some(&b'"') {
            return self.unusual_string().map(|text| Cow::Owned(text.into_bytes()));
        }
        self.at += len + 1;
        Ok(Cow::Borrowed(&rest[..len]))
    }

    #[cold]
    fn unusual_string(&mut self) -> Result<String> {
        let quoted = serde_json::Deserializer::from_slice(&self.json[self.at - 1..]);
        let mut strings = quoted.into_iter::<String>();
        let text = strings.next().and_then(std::result::Result::ok);
        let text = text.ok_or_else(|| self.malformed("a bad string"))?;
        self.at += strings.byte_offset() - 1;
        Ok(text)
    }
}

/// Appends the value that `json` starts with and returns its length, if it is a short string with
/// no escape, or a short number with no sign or exponent.
#[inline(always)]
fn put_short_value(json: &[u8; PADDING], key: Key, out: &mut Vec<u8>) -> Option<usize> {
    if json[0] == b'"' {
        let text = json[1..].first_chunk()?;
        let len = plain_len(text);
        (json[1 + len] == b'"').then(|| put_first(out, key, Type::STRING, text, len))?;
        return Some(len + 2);
    }
    let text = json.first_chunk()?;
    let (digits, points) = (Block::new(text).digits(), Block::new(text).any_of(b"."));
    let len = (!(digits | points) | 1 << Block::LEN).trailing_zeros() as usize;
    let points = points & ((1 << len) - 1);
    let is_number = digits & 1 != 0
        && (json[0] != b'0' || digits & 2 == 0)
        && points & (points.wrapping_sub(1) | !(digits >> 1)) == 0;
    let is_whole = len < Block::LEN && !json[len].eq_ignore_ascii_case(&b'e');
    (is_number && is_whole).then(|| put_first(out, key, Type::NUMBER, text, len))?;
    Some(len)
}

/// [`plain_prefix`] of one block.
#[inline(always)]
pub fn plain_len(text: &[u8; Block::LEN]) -> usize {
    let block = Block::new(text);
    (block.below(b' ') | block.any_of(b"\"\\") | 1 << Block::LEN).trailing_zeros() as usize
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
