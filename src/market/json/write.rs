//! Packed fields to JSON.

use std::io::Write;

use base64::Engine;

use super::read::plain_prefix;
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields};
use crate::market::header::{MsgType, Status};
use crate::market::known;
use crate::market::value::{Price, Time, Value};
use crate::short;

pub fn encode(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    separated(b"{}", fields, out, |field, out| {
        short::append(out, dictionary.json_name(field.key));
        if named(&field, out).is_none() {
            value(&field, dictionary, out);
        }
    });
}

/// What stands before a field's value: its name or else its fid, quoted, and a colon.
pub fn member_name(name: &[u8], fid: u16) -> Box<[u8]> {
    let mut text = Vec::new();
    match (name, fid) {
        ([], 1..) => string(itoa::Buffer::new().format(fid).as_bytes(), &mut text),
        _ => string(name, &mut text),
    }
    text.push(b':');
    text.into()
}

#[inline(always)]
fn separated<'a>(
    brackets: &[u8; 2],
    fields: Fields<'a>,
    out: &mut Vec<u8>,
    mut each: impl FnMut(Field<'a>, &mut Vec<u8>),
) {
    out.push(brackets[0]);
    for (index, field) in fields.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        each(field, out);
    }
    out.push(brackets[1]);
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

#[inline(always)]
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
    separated(b"[]", elements, out, |element, out| value(&element, dictionary, out));
}

/// serde_json writes a number that is not finite as `null`.
fn serialize(value: &impl serde::Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a scalar can be written to memory");
}

#[inline]
fn string(text: &[u8], out: &mut Vec<u8>) {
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
