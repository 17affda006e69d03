//! Gives MAMA types to values that came as JSON.
//!
//! A value takes the dictionary's type if that holds it exactly, and else the nearest type that
//! does: dictionaries declare sizes as integers, and feeds send fractions. Fields that came with a
//! fid already have the type that their publisher chose.

use std::cell::RefCell;

use base64::Engine;

use super::vector_of;
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields, Key, Type, put, put_label, put_with};
use crate::market::header::{MsgType, Status};
use crate::market::value::{Number, Price, Time};
use crate::market::{json, known};

const PRICE_IS_VALID: u8 = 0x20;
const PRICE_IS_WHOLE: u8 = 16;
const HAS_DATE_AND_TIME: u8 = 3;
/// The most scratch memory that a thread keeps between messages.
const KEPT_BYTES: usize = 1 << 20;

thread_local! {
    static TYPED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub fn with_typed(fields: Fields<'_>, dictionary: &Dictionary, write: impl FnOnce(Fields<'_>)) {
    TYPED.with_borrow_mut(|typed| {
        message(fields, dictionary, typed);
        write(Fields::new(typed));
        typed.clear();
        typed.shrink_to(KEPT_BYTES);
    });
}

fn message(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    let mut lacks_count = None;
    for field in fields.clone() {
        let Field { key, kind, bytes, .. } = field;
        let is_known = key.id < known::BOOK_CONTENT.end;
        // To the broker, a null among the fields that it reads is an absent field.
        if kind == Type::NULL && is_known {
            continue;
        }
        put_label(out, &field);
        match kind {
            _ if holds_levels_or_entries(&field, dictionary)
                && field.messages().next().is_some() =>
            {
                messages(key, field.messages(), dictionary, out)
            }
            // OpenMAMA has no empty vector of messages. An empty book is a count of 0.
            _ if holds_levels_or_entries(&field, dictionary) => {
                if key.id == known::PRICE_LEVELS
                    && *lacks_count.get_or_insert_with(|| fields.get(known::NUM_LEVELS).is_none())
                {
                    put(out, Key::known(known::NUM_LEVELS), Type::I32, &[0; 4]);
                }
            }
            Type::MSG => {
                put_with(out, key, kind, |out| message(Fields::new(bytes), dictionary, out))
            }
            Type::VECTOR_MSG => messages(key, field.messages(), dictionary, out),
            Type::LIST => list(&field.unlabelled(), dictionary, out),
            _ => {
                // The book writes its own counts and sizes as I64, by name.
                let untyped =
                    matches!(kind, Type::NUMBER | Type::STRING) || (is_known && kind == Type::I64);
                let by_name = untyped && dictionary.spelling(&field).0 == 0;
                let declared = by_name.then(|| dictionary.declared_type(key)).flatten();
                scalar(&field.unlabelled(), declared, out);
            }
        }
    }
}

/// OpenMAMDA reads these only as vectors, although dictionaries declare some as single messages.
fn holds_levels_or_entries(field: &Field<'_>, dictionary: &Dictionary) -> bool {
    let ids = [
        known::PRICE_LEVELS,
        known::PL_ENTRIES,
        known::BID_MARKET_ORDERS,
        known::ASK_MARKET_ORDERS,
    ];
    ids.contains(&field.key.id)
        && matches!(field.kind, Type::MSG | Type::VECTOR_MSG | Type::LIST)
        && dictionary.spelling(field).0 == 0
}

fn messages<'a>(
    key: Key,
    messages: impl Iterator<Item = Fields<'a>>,
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) {
    put_with(out, key, Type::VECTOR_MSG, |out| {
        for fields in messages {
            put_with(out, Key::NONE, Type::MSG, |out| message(fields, dictionary, out));
        }
    });
}

fn scalar(field: &Field<'_>, declared: Option<Type>, out: &mut Vec<u8>) {
    let code = match (field.key.id, field.kind) {
        (known::MSG_TYPE, Type::STRING) => MsgType::read(field).map(|code| code.0),
        (known::MSG_STATUS, Type::STRING) => Status::read(field).map(|code| code.0),
        _ => None,
    };
    if let Some(code) = code {
        return put(out, field.key, Type::U8, &[code]);
    }
    // OpenMAMDA skips an entry whose id is no string.
    if field.key.id == known::ENTRY_ID
        && field.kind == Type::NUMBER
        && let Some(id) = field.entry_id()
    {
        return put(out, field.key, Type::STRING, &id);
    }
    // OpenMAMDA reads a level's price as 0 if it has an integer type.
    let is_level_price = field.key.id == known::PL_PRICE
        && field.kind != Type::PRICE
        && declared != Some(Type::PRICE);
    let wanted = if is_level_price { Some(Type::F64) } else { declared };
    let nearest: &[Type] = match field.kind {
        Type::NUMBER if is_integer(field) => &[Type::I64, Type::U64],
        Type::NUMBER | Type::NULL => &[Type::F64],
        _ => &[],
    };
    if !wanted.iter().chain(nearest).any(|&kind| put_as(kind, field, out).is_some()) {
        out.extend_from_slice(field.packed);
    }
}

fn is_integer(field: &Field<'_>) -> bool {
    matches!(field.number(), Some(Number::Int(_) | Number::UInt(_)))
}

/// A vector has one type, so an array whose elements have none in common goes as its JSON text.
fn list(field: &Field<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    let elements = Fields::new(field.bytes);
    if !field.bytes.is_empty() && elements.clone().all(|element| element.kind == Type::MSG) {
        return messages(field.key, field.messages(), dictionary, out);
    }
    // The library reads an empty vector only if it is of numbers.
    let declared = dictionary
        .declared_type(field.key)
        .and_then(Type::element)
        .filter(|_| !field.bytes.is_empty());
    let nearest = [Type::I64, Type::U64, Type::F64, Type::STRING, Type::BOOL];
    let start = out.len();
    for (kind, vector) in
        declared.into_iter().chain(nearest).filter_map(|kind| Some((kind, vector_of(kind)?)))
    {
        if put_with(out, field.key, vector, |out| {
            elements.clone().all(|element| put_as(kind, &element, out).is_some())
        }) {
            return;
        }
        out.truncate(start);
    }
    let (mut nameless, mut text) = (Vec::new(), Vec::new());
    put(&mut nameless, Key::NONE, Type::LIST, field.bytes);
    json::encode(Fields::new(&nameless), dictionary, &mut text);
    put(out, field.key, Type::STRING, &text[r#"{"":"#.len()..text.len() - "}".len()]);
}

/// Writes the field with the type `kind`, or nothing if that would change its value.
fn put_as(kind: Type, field: &Field<'_>, out: &mut Vec<u8>) -> Option<()> {
    let key = field.key;
    match (field.kind, kind) {
        (Type::STRING, Type::STRING) | (Type::BOOL, Type::BOOL) => {
            out.extend_from_slice(field.packed)
        }
        // The way back is exact: JSON writes a number that is not finite as null.
        (Type::NULL, Type::F64) => put(out, key, kind, &f64::NAN.to_le_bytes()),
        (Type::STRING, Type::CHAR) => {
            let letter: char = str::from_utf8(field.bytes).ok()?.parse().ok()?;
            put(out, key, kind, &[letter.try_into().ok()?]);
        }
        (Type::STRING, Type::TIME) => time(field.bytes)?.put(out, key),
        (Type::STRING, Type::OPAQUE) => {
            put(out, key, kind, &base64::prelude::BASE64_STANDARD.decode(field.bytes).ok()?)
        }
        (_, Type::I8) => put(out, key, kind, &field.whole::<i8>()?.to_le_bytes()),
        (_, Type::U8) => put(out, key, kind, &field.whole::<u8>()?.to_le_bytes()),
        (_, Type::I16) => put(out, key, kind, &field.whole::<i16>()?.to_le_bytes()),
        (_, Type::U16) => put(out, key, kind, &field.whole::<u16>()?.to_le_bytes()),
        (_, Type::I32) => put(out, key, kind, &field.whole::<i32>()?.to_le_bytes()),
        (_, Type::U32) => put(out, key, kind, &field.whole::<u32>()?.to_le_bytes()),
        (_, Type::I64) => put(out, key, kind, &field.whole::<i64>()?.to_le_bytes()),
        (_, Type::U64) => put(out, key, kind, &field.whole::<u64>()?.to_le_bytes()),
        (_, Type::F64) => put(out, key, kind, &float(field)?.to_le_bytes()),
        (_, Type::F32) => {
            let value = float(field).filter(|&value| f64::from(value as f32) == value)?;
            put(out, key, kind, &(value as f32).to_le_bytes());
        }
        (_, Type::PRICE) => {
            Price { value: float(field)?, hints: PRICE_IS_VALID | price_precision(field) }
                .put(out, key)
        }
        _ => return None,
    }
    Some(())
}

fn float(field: &Field<'_>) -> Option<f64> {
    let number = field.number()?;
    let value = number.to_f64();
    (matches!(number, Number::Float(_)) || number.to_i128() == Some(value as i128)).then_some(value)
}

/// The decimal places that the publisher wrote, or 0 for unknown.
fn price_precision(field: &Field<'_>) -> u8 {
    if is_integer(field) {
        return PRICE_IS_WHOLE;
    }
    let has_exponent = field.bytes.iter().any(u8::is_ascii_alphabetic);
    Some(decimal_places(field.bytes)).filter(|&places| places < 16 && !has_exponent).unwrap_or(0)
        as u8
}

fn decimal_places(text: &[u8]) -> usize {
    text.iter()
        .skip_while(|&&byte| byte != b'.')
        .skip(1)
        .take_while(|byte| byte.is_ascii_digit())
        .count()
}

/// An RFC 3339 time that both encodings can hold: from 1970 to 2106, in whole microseconds.
fn time(text: &[u8]) -> Option<Time> {
    let instant: jiff::Timestamp = str::from_utf8(text).ok()?.parse().ok()?;
    let seconds = u32::try_from(instant.as_second()).ok()?.into();
    let nanoseconds = u32::try_from(instant.subsec_nanosecond())
        .ok()
        .filter(|nanos| nanos.is_multiple_of(1000))?;
    let precision = match decimal_places(text) {
        places @ 0..=3 => places as u8,
        _ => 6,
    };
    Some(Time { seconds, nanoseconds, hints: HAS_DATE_AND_TIME, precision })
}
