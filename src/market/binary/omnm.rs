//! omnm, version 1, as a little-endian 64-bit machine writes it.
//!
//! ```text
//! payload  'O' | version: u8 | count of bytes to skip: u8 | field*
//! field    type: u8 | fid: u16 | name and NUL | value
//! STRING   bytes and NUL
//! PRICE    24 bytes: hints at 0, f64 at 8
//! TIME     40 bytes: hints at 0, seconds: i64 at 8, nanoseconds: u32 at 16, precision at 20
//! OPAQUE, MSG, vector      length in bytes: u32 | the bytes, a payload, or values back to back
//! ```

use super::{label, until_nul};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields, Key, Type, put, put_with};
use crate::market::value::{Price, Time, Value};
use crate::market::{DecodeError, MAX_DEPTH};

const HEADER: [u8; 3] = [b'O', 1, 0];
const PRICE_LEN: usize = 24;
const TIME_LEN: usize = 40;

type Result<T> = std::result::Result<T, DecodeError>;

pub fn decode(payload: &[u8], dictionary: &Dictionary, out: &mut Vec<u8>) -> Result<()> {
    Decoder { rest: payload, origin: payload.as_ptr().addr(), dictionary }.message(0, out)
}

struct Decoder<'a> {
    rest: &'a [u8],
    /// Where the outermost payload starts, for the offsets in errors.
    origin: usize,
    dictionary: &'a Dictionary,
}

impl<'a> Decoder<'a> {
    #[cold]
    fn malformed(&self, what: &'static str) -> DecodeError {
        DecodeError::Malformed { what, at: self.rest.as_ptr().addr() - self.origin }
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or_else(|| self.malformed("a field is cut short"))
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    #[inline(always)]
    fn text(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == 0).unwrap_or(self.rest.len());
        Ok(&self.take(length + 1)?[..length])
    }

    fn message(mut self, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let [b'O', 1, skipped] = self.array()? else {
            return Err(self.malformed("not omnm of version 1"));
        };
        self.take(skipped.into())?;
        while !self.rest.is_empty() {
            let [kind, low, high] = self.array()?;
            let key =
                self.dictionary.start_field(u16::from_le_bytes([low, high]), self.text()?, out)?;
            self.value(Type(kind), key, depth, out)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn value(&mut self, kind: Type, key: Key, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        match kind {
            Type::BOOL | Type::CHAR | Type::I8 | Type::U8 => put(out, key, kind, self.take(1)?),
            Type::I16 | Type::U16 => put(out, key, kind, self.take(2)?),
            Type::I32 | Type::U32 | Type::F32 => put(out, key, kind, self.take(4)?),
            Type::I64 | Type::U64 | Type::F64 => put(out, key, kind, self.take(8)?),
            Type::STRING => put(out, key, kind, self.text()?),
            Type::PRICE => {
                let [hints, ..] = self.array::<8>()?;
                Price { value: f64::from_le_bytes(self.array()?), hints }.put(out, key);
                self.take(PRICE_LEN - 16)?;
            }
            Type::TIME => {
                let [hints, ..] = self.array::<8>()?;
                let (seconds, nanoseconds) =
                    (i64::from_le_bytes(self.array()?), u32::from_le_bytes(self.array()?));
                Time { seconds, nanoseconds, hints, precision: self.take(TIME_LEN - 20)?[0] }
                    .put(out, key);
            }
            _ => self.sized(kind, key, depth, out)?,
        }
        Ok(())
    }

    fn sized(&mut self, kind: Type, key: Key, depth: usize, out: &mut Vec<u8>) -> Result<()> {
        let element = kind.element();
        if element.is_none() && !matches!(kind, Type::OPAQUE | Type::MSG) {
            return Err(self.malformed("an unknown field type"));
        }
        let length = u32::from_le_bytes(self.array()?);
        let mut inner = Self { rest: self.take(length as usize)?, ..*self };
        match element {
            None if kind == Type::OPAQUE => put(out, key, kind, inner.rest),
            _ if depth == MAX_DEPTH => return Err(DecodeError::TooDeep),
            None => put_with(out, key, kind, |out| inner.message(depth + 1, out))?,
            Some(element) => put_with(out, key, kind, |out| -> Result<()> {
                while !inner.rest.is_empty() {
                    inner.value(element, Key::NONE, depth + 1, out)?;
                }
                Ok(())
            })?,
        }
        Ok(())
    }
}

/// Writes fields that all have MAMA types.
pub(super) fn encode(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    out.extend(HEADER);
    for field in fields {
        let (fid, name) = label(&field, dictionary);
        out.push(field.kind.0);
        out.extend(fid.to_le_bytes());
        put_text(name, out);
        put_value(&field, dictionary, out);
    }
}

fn put_value(field: &Field<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    match field.value() {
        Value::String(text) => put_text(until_nul(text), out),
        Value::Opaque(bytes) => put_sized(out, |out| out.extend_from_slice(bytes)),
        Value::Message(fields) => put_sized(out, |out| encode(fields, dictionary, out)),
        Value::Vector(elements) => {
            put_sized(out, |out| elements.for_each(|element| put_value(&element, dictionary, out)))
        }
        Value::Price(price) => {
            let mut bytes = [0; PRICE_LEN];
            bytes[0] = price.hints;
            bytes[8..16].copy_from_slice(&price.value.to_le_bytes());
            out.extend(bytes);
        }
        Value::Time(time) => {
            let mut bytes = [0; TIME_LEN];
            bytes[0] = time.hints;
            bytes[8..16].copy_from_slice(&time.seconds.to_le_bytes());
            bytes[16..20].copy_from_slice(&time.nanoseconds.to_le_bytes());
            bytes[20] = time.precision;
            out.extend(bytes);
        }
        _ => out.extend_from_slice(field.bytes),
    }
}

fn put_text(text: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(text);
    out.push(0);
}

fn put_sized(out: &mut Vec<u8>, content: impl FnOnce(&mut Vec<u8>)) {
    out.extend([0; 4]);
    let start = out.len();
    content(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_le_bytes());
}
