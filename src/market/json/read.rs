//! JSON to packed fields in one pass.
//!
//! This is the broker's hottest code. A general parser would convert numbers that are only going
//! to be copied, so this one checks them and keeps their text. Strings with escapes are rare, and
//! are left to serde_json.

use std::borrow::Cow;

use super::names::{self, Guesses};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Key, Type, put, put_with};
use crate::market::{DecodeError, MAX_DEPTH};

type Result<T> = std::result::Result<T, DecodeError>;

pub fn decode(json: &[u8], dictionary: &Dictionary, out: &mut Vec<u8>) -> Result<()> {
    names::OF_THREAD.with_borrow_mut(|guesses| {
        let mut reader = Reader { json, at: 0, dictionary, guesses, last_key: Key::NONE };
        reader.expect(b'{', "expected an object")?;
        reader.object(out, 0)?;
        match reader.peek() {
            None => Ok(()),
            Some(_) => Err(reader.malformed("text after the object")),
        }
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

    /// Reads an object's members, after its opening brace.
    fn object(&mut self, out: &mut Vec<u8>, depth: usize) -> Result<()> {
        let (serial, mut first) = (self.dictionary.serial(), true);
        loop {
            let guessed =
                self.guesses.try_next(self.last_key, first, serial, &self.json[self.at..]);
            let key = match guessed {
                Some((key, len)) => {
                    self.at += len;
                    key
                }
                None if self.json.get(self.at) == Some(&b'}') => {
                    self.at += 1;
                    return Ok(());
                }
                None => match self.name(first)? {
                    Some(key) => key,
                    None => return Ok(()),
                },
            };
            (self.last_key, first) = (key, false);
            self.value(key, out, depth)?;
        }
    }

    /// Reads up to the next member's value, or else the end of the object.
    #[inline(never)]
    fn name(&mut self, first: bool) -> Result<Option<Key>> {
        let start = self.at;
        if self.eat(b'}') {
            return Ok(None);
        } else if !first {
            self.expect(b',', "expected a comma or the end of the object")?;
        }
        self.expect(b'"', "expected a field name")?;
        let key = self.dictionary.key(0, &self.string()?)?;
        self.expect(b':', "expected a colon")?;
        let text = &self.json[start..self.at];
        self.guesses.learn(self.last_key, first, self.dictionary.serial(), text, key);
        Ok(Some(key))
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

    #[inline(always)]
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

/// The length of the leading run of printable ASCII without a quote or a backslash.
#[inline(always)]
pub fn plain_prefix(text: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let mut len = 0;
    while let Some(&chunk) = text[len..].first_chunk() {
        // Each subtraction sets a byte's top bit where that byte is special. A borrow can only
        // set further bits above the first, and only the first is used.
        let word = u64::from_le_bytes(chunk);
        let quote = (word ^ (ONES * u64::from(b'"'))).wrapping_sub(ONES);
        let backslash = (word ^ (ONES * u64::from(b'\\'))).wrapping_sub(ONES);
        let control = word.wrapping_sub(ONES * u64::from(b' '));
        let special = (quote | backslash | control | word) & (ONES << 7);
        if special != 0 {
            return len + special.trailing_zeros() as usize / 8;
        }
        len += 8;
    }
    let plain = |byte: &&u8| matches!(**byte, b' '..=0x7f) && !matches!(**byte, b'"' | b'\\');
    len + text[len..].iter().take_while(plain).count()
}
