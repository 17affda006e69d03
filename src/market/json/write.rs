//! Packed fields to JSON.

use std::io::Write;

use base64::Engine;
use smallvec::SmallVec;

use super::read::{plain_len, plain_prefix};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields, Type};
use crate::market::header::{MsgType, Status};
use crate::market::known;
use crate::market::value::{Price, Time, Value};
use crate::short::{self, Block};

pub fn encode(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    let start = out.len();
    members(fields, dictionary, out);
    close(b"{}", start, out);
}

/// Appends each field as a member of an object, with a comma before it.
#[inline(always)]
pub fn members(mut fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    while let (from_field, Some(field)) = (fields.as_bytes(), fields.next()) {
        dictionary.put_json_name(&field, out);
        let from_value = &from_field[field.packed.len() - field.bytes.len()..];
        if named(&field, out).or_else(|| short_value(&field, from_value, out)).is_none() {
            value(&field, dictionary, out);
        }
    }
}

/// Closes what was written from `start` on, with a comma before each part.
#[inline(always)]
pub fn close(&[opening, closing]: &[u8; 2], start: usize, out: &mut Vec<u8>) {
    match out.get_mut(start) {
        Some(comma) => *comma = opening,
        None => out.push(opening),
    }
    out.push(closing);
}

/// What stands before a field's value: a comma, its name or else its fid, quoted, and a colon.
pub struct MemberName {
    /// Padded with zeros to at least `USUAL_LEN`.
    text: SmallVec<[u8; Self::USUAL_LEN]>,
    len: usize,
}

impl MemberName {
    const USUAL_LEN: usize = 32;

    pub fn new(name: &[u8], fid: u16) -> Self {
        let mut text = Vec::new();
        Self::write(name, fid, &mut text);
        let len = text.len();
        text.resize(len.max(Self::USUAL_LEN), 0);
        Self { text: SmallVec::from_slice(&text), len }
    }

    pub fn write(name: &[u8], fid: u16, out: &mut Vec<u8>) {
        out.push(b',');
        match (name, fid) {
            ([], 1..) => string(itoa::Buffer::new().format(fid).as_bytes(), out),
            _ => string(name, out),
        }
        out.push(b':');
    }

    #[inline(always)]
    pub fn put(&self, out: &mut Vec<u8>) {
        match self.text.as_array::<{ Self::USUAL_LEN }>() {
            Some(text) => short::append_first(out, text, self.len),
            None => out.extend_from_slice(&self.text),
        }
    }
}

/// Writes a short number or plain string. `from_value` is the list from the field's value on.
#[inline(always)]
fn short_value(field: &Field<'_>, from_value: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (text, len) = (from_value.first_chunk()?, field.bytes.len());
    match field.kind {
        Type::NUMBER if len <= Block::LEN => short::append_first(out, text, len),
        Type::STRING if len <= plain_len(text) => {
            out.push(b'"');
            short::append_first(out, text, len);
            out.push(b'"');
        }
        _ => return None,
    }
    Some(())
}

/// Writes a type or status as its name, and a side or action as its letter.
#[inline(always)]
fn named(field: &Field<'_>, out: &mut Vec<u8>) -> Option<()> {
    match field.key.id {
        known::MSG_TYPE => string(MsgType::read(field)?.name()?.as_bytes(), out),
        known::MSG_STATUS => string(Status::read(field)?.name()?.as_bytes(), out),
        known::PL_SIDE | known::PL_ACTION | known::ENTRY_ACTION | known::ENTRY_REASON => {
            string(&[field.whole().filter(u8::is_ascii_alphabetic)?], out);
        }
        _ => return None,
    }
    Some(())
}

#[inline(never)]
fn value(field: &Field<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    match field.value() {
        Value::Number(text) => short::append(out, text),
        Value::String(text) => string(text, out),
        Value::Null => out.extend_from_slice(b"null"),
        Value::Bool(value) => serialize(&value, out),
        Value::Char(byte) => serialize(&char::from(byte), out),
        Value::Int(value) => serialize(&value, out),
        Value::UInt(value) => serialize(&value, out),
        Value::F32(value) => serialize(&value, out),
        Value::F64(value) | Value::Price(Price { value, .. }) => serialize(&value, out),
        Value::Time(value) => time(value, out),
        Value::Opaque(bytes) => serialize(&base64::prelude::BASE64_STANDARD.encode(bytes), out),
        Value::Message(fields) => encode(fields, dictionary, out),
        Value::Vector(elements) => vector(elements, dictionary, out),
    }
}

fn vector(elements: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    let start = out.len();
    for element in elements {
        out.push(b',');
        value(&element, dictionary, out);
    }
    close(b"[]", start, out);
}

/// serde_json writes a number that is not finite as `null`.
fn serialize(value: &impl serde::Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a scalar can be written to memory");
}

#[inline]
pub fn string(text: &[u8], out: &mut Vec<u8>) {
    if plain_prefix(text) < text.len() {
        return serialize(&String::from_utf8_lossy(text), out);
    }
    out.push(b'"');
    short::append(out, text);
    out.push(b'"');
}

/// RFC 3339, with the decimals that the precision names unless that would hide some.
fn time(time: Time, out: &mut Vec<u8>) {
    let nanoseconds = i32::try_from(time.nanoseconds).unwrap_or(i32::MAX);
    let Ok(instant) = jiff::Timestamp::new(time.seconds, nanoseconds) else {
        return out.extend_from_slice(b"null");
    };
    let hidden = 9_u32.checked_sub(time.precision.into());
    let written = match hidden.filter(|&places| time.nanoseconds.is_multiple_of(10_u32.pow(places)))
    {
        Some(_) => write!(out, "\"{instant:.places$}\"", places = time.precision.into()),
        None => write!(out, "\"{instant}\""),
    };
    written.expect("text can be written to memory");
}
