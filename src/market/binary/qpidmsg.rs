//! qpidmsg, the payload of OpenMAMA's qpid bridge, which is made of AMQP values.
//!
//! ```text
//! payload  'Q' | the sections of an AMQP message, whose amqp-value is a list of fields
//! field    list [ name and NUL: string | fid: ushort | value | extras ]
//! PRICE    double | hints: ubyte
//! TIME     timestamp (seconds << 32 | microseconds) | hints: ubyte | precision: ubyte
//! vector   an array; a PRICE takes two elements and a TIME three, each of eight bytes
//! ```
//!
//! The MAMA type is not sent. It follows from the AMQP type.

use super::amqp::{Item, Malformed, Put, Reader, code, put_counted, put_fixed, put_sized, section};
use super::{label, vector_of};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields, Key, Type, put, put_with};
use crate::market::value::{Price, Time, Value};
use crate::market::{DecodeError, MAX_DEPTH};

/// What precedes the list of fields in a payload: an empty header and empty properties.
pub const PREFIX: &[u8] = b"Q\x00\x53\x70\x45\x00\x53\x73\x45\x00\x53\x77";

/// The list of fields in a payload.
#[inline]
pub fn body(payload: &[u8]) -> Result<Item<'_>, Malformed> {
    if let Some(list) = payload.strip_prefix(PREFIX) {
        return Reader(list).item();
    }
    let mut sections = Reader(payload.strip_prefix(b"Q").ok_or(Malformed)?);
    loop {
        if let (section::VALUE, list) = sections.composite()? {
            return Ok(list);
        }
    }
}

pub fn decode(
    payload: &[u8],
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    let decoder = Decoder { payload, dictionary };
    let list = body(payload).ok().filter(|list| list.is_list());
    decoder.message(
        list.ok_or(DecodeError::Malformed { what: "no whole list of fields", at: 1 })?,
        0,
        out,
    )
}

struct Decoder<'a> {
    payload: &'a [u8],
    dictionary: &'a Dictionary,
}

impl Decoder<'_> {
    #[cold]
    fn malformed(&self, what: &'static str, item: Item) -> DecodeError {
        DecodeError::Malformed {
            what,
            at: item.body.as_ptr().addr().saturating_sub(self.payload.as_ptr().addr()),
        }
    }

    fn message(&self, list: Item, depth: usize, out: &mut Vec<u8>) -> Result<(), DecodeError> {
        let cut_short = |_| self.malformed("a list of fields is cut short", list);
        for field in list.elements().map_err(cut_short)? {
            self.field(field.map_err(cut_short)?, depth, out)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn field(&self, field: Item, depth: usize, out: &mut Vec<u8>) -> Result<(), DecodeError> {
        let bad = || self.malformed("a field is not a name, a fid and a value", field);
        let mut parts = field.elements().map_err(|_| bad())?;
        let mut part = || parts.next()?.ok();
        let name = part().and_then(Item::bytes).ok_or_else(bad)?;
        let fid = part().filter(|fid| fid.code == code::USHORT).ok_or_else(bad)?.bits() as u16;
        let key =
            self.dictionary.start_field(fid, name.strip_suffix(b"\0").unwrap_or(name), out)?;
        let value = part().ok_or_else(bad)?;
        match value.code {
            code::DOUBLE => match part() {
                Some(hints) => price(value, hints).put(out, key),
                None => put(out, key, Type::F64, &value.bits().to_le_bytes()),
            },
            code::TIMESTAMP => {
                let [hints, precision] = [part(), part()].map(|extra| extra.unwrap_or(Item::NULL));
                time(value, hints, precision).ok_or_else(bad)?.put(out, key);
            }
            _ => self.value(value, key, depth, out)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn value(
        &self,
        value: Item,
        key: Key,
        depth: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), DecodeError> {
        if value.is_list() || matches!(value.code, code::ARRAY8 | code::ARRAY32) {
            return self.container(value, key, depth, out);
        }
        let kind =
            type_of(value.code).ok_or_else(|| self.malformed("a value has no MAMA type", value))?;
        let bits =
            value.signed().map_or_else(|| value.bits(), |signed| signed as u64).to_le_bytes();
        match kind {
            Type::STRING | Type::OPAQUE => put(out, key, kind, value.body),
            Type::BOOL => put(out, key, kind, &[u8::from(value.boolean() == Some(true))]),
            Type::CHAR | Type::I8 | Type::U8 => put(out, key, kind, &bits[..1]),
            Type::I16 | Type::U16 => put(out, key, kind, &bits[..2]),
            Type::I32 | Type::U32 | Type::F32 => put(out, key, kind, &bits[..4]),
            _ => put(out, key, kind, &bits),
        }
        Ok(())
    }

    fn container(
        &self,
        value: Item,
        key: Key,
        depth: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), DecodeError> {
        if depth == MAX_DEPTH {
            return Err(DecodeError::TooDeep);
        }
        if value.is_list() {
            return put_with(out, key, Type::MSG, |out| self.message(value, depth + 1, out));
        }
        let bad = || self.malformed("a vector is cut short or has no MAMA type", value);
        // Elements of no width would let a few bytes claim any count.
        let array = value.array().ok().filter(|(_, count, bodies)| *count <= bodies.0.len());
        let (code, count, mut bodies) = array.ok_or_else(bad)?;
        let is_prices = code == code::DOUBLE && holds_prices(bodies.0);
        let element = if is_prices { Type::PRICE } else { type_of(code).ok_or_else(bad)? };
        let mut next = || bodies.body_of(code).map_err(|_| bad());
        put_with(out, key, vector_of(element).ok_or_else(bad)?, |out| {
            for _ in 0..count.div_ceil(elements_per_value(element)) {
                match element {
                    Type::PRICE => price(next()?, next()?).put(out, Key::NONE),
                    Type::TIME => {
                        time(next()?, next()?, next()?).ok_or_else(bad)?.put(out, Key::NONE)
                    }
                    _ => self.value(next()?, Key::NONE, depth + 1, out)?,
                }
            }
            Ok(())
        })
    }
}

#[inline(always)]
pub fn type_of(code: u8) -> Option<Type> {
    Some(match code {
        code::TRUE | code::FALSE | code::BOOLEAN => Type::BOOL,
        code::CHAR => Type::CHAR,
        code::BYTE => Type::I8,
        code::UBYTE => Type::U8,
        code::SHORT => Type::I16,
        code::USHORT => Type::U16,
        code::INT | code::INT_SMALL => Type::I32,
        code::UINT | code::UINT_SMALL | code::UINT_ZERO => Type::U32,
        code::LONG | code::LONG_SMALL => Type::I64,
        code::ULONG | code::ULONG_SMALL | code::ULONG_ZERO => Type::U64,
        code::FLOAT => Type::F32,
        code::DOUBLE => Type::F64,
        code::TIMESTAMP => Type::TIME,
        code::STRING8 | code::STRING32 => Type::STRING,
        code::BINARY8 | code::BINARY32 => Type::OPAQUE,
        code::LIST_EMPTY | code::LIST8 | code::LIST32 => Type::MSG,
        _ => return None,
    })
}

/// The code under which a value takes its full width, as an array's elements do.
fn wide_code(kind: Type) -> u8 {
    match kind {
        Type::BOOL => code::BOOLEAN,
        Type::CHAR => code::CHAR,
        Type::I8 => code::BYTE,
        Type::U8 => code::UBYTE,
        Type::I16 => code::SHORT,
        Type::U16 => code::USHORT,
        Type::I32 => code::INT,
        Type::U32 => code::UINT,
        Type::I64 => code::LONG,
        Type::U64 => code::ULONG,
        Type::F32 => code::FLOAT,
        Type::F64 | Type::PRICE => code::DOUBLE,
        Type::TIME => code::TIMESTAMP,
        Type::STRING => code::STRING32,
        Type::OPAQUE => code::BINARY32,
        _ => code::LIST32,
    }
}

pub fn elements_per_value(kind: Type) -> usize {
    match kind {
        Type::PRICE => 2,
        Type::TIME => 3,
        _ => 1,
    }
}

/// Prices and doubles share an array type, but hints read as doubles near 1e-322, which no feed
/// sends. Either reading is written back as the same bytes.
fn holds_prices(doubles: &[u8]) -> bool {
    let (pairs, odd) = doubles.as_chunks::<16>();
    let hints = || pairs.iter().map(|pair| u128::from_be_bytes(*pair) as u64);
    odd.is_empty() && hints().all(|hints| hints < 0x40) && hints().any(|hints| hints >= 0x20)
}

fn price(value: Item, hints: Item) -> Price {
    Price { value: f64::from_bits(value.bits()), hints: hints.bits() as u8 }
}

fn time(stamp: Item, hints: Item, precision: Item) -> Option<Time> {
    Some(Time {
        seconds: (stamp.bits() >> 32) as i64,
        nanoseconds: (stamp.bits() as u32).checked_mul(1000)?,
        hints: hints.bits() as u8,
        precision: precision.bits() as u8,
    })
}

fn stamp(time: Time) -> u64 {
    (time.seconds.clamp(0, u32::MAX.into()) as u64) << 32 | u64::from(time.nanoseconds / 1000)
}

/// Writes fields that all have MAMA types, byte for byte as OpenMAMA does.
pub(super) fn encode(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    out.extend_from_slice(PREFIX);
    put_message(fields, dictionary, out);
}

fn put_message(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    if fields.as_bytes().is_empty() {
        return out.push(code::LIST_EMPTY);
    }
    out.push(code::LIST32);
    put_fields(fields, dictionary, out);
}

fn put_fields(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    put_counted(out, |out| {
        fields.fold(0, |count, field| {
            let (fid, name) = label(&field, dictionary);
            put_field(out, fid, name, |out| put_value(&field, dictionary, out));
            count + 1
        })
    });
}

/// Writes one field. `value` writes its value and extras, and says how many items that is.
#[inline]
pub fn put_field(
    out: &mut Vec<u8>,
    fid: u16,
    name: &[u8],
    value: impl FnOnce(&mut Vec<u8>) -> usize,
) {
    out.push(code::LIST32);
    put_counted(out, |out| {
        put_sized(out, code::STRING8, &[name, b"\0"]);
        Put::Ushort(fid).write(out);
        2 + value(out)
    });
}

#[inline]
fn put_value(field: &Field<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) -> usize {
    match (field.kind, field.value()) {
        (_, Value::Bool(value)) => Put::Bool(value).write(out),
        (Type::U32, Value::UInt(value)) => Put::Uint(value as u32).write(out),
        (Type::U64, Value::UInt(value)) => Put::Ulong(value).write(out),
        (Type::I32, Value::Int(value @ -128..128)) => out.extend([code::INT_SMALL, value as u8]),
        (Type::I64, Value::Int(value @ -128..128)) => out.extend([code::LONG_SMALL, value as u8]),
        (_, Value::String(bytes)) => Put::String(bytes).write(out),
        (_, Value::Opaque(bytes)) => Put::Binary(bytes).write(out),
        (_, Value::Message(fields)) => put_message(fields, dictionary, out),
        (kind, Value::Vector(elements)) => put_vector(kind, elements, dictionary, out),
        (_, Value::Price(price)) => {
            put_fixed(out, code::DOUBLE, price.value.to_be_bytes());
            out.extend([code::UBYTE, price.hints]);
        }
        (_, Value::Time(time)) => {
            put_fixed(out, code::TIMESTAMP, stamp(time).to_be_bytes());
            out.extend([code::UBYTE, time.hints, code::UBYTE, time.precision]);
        }
        (kind, _) => {
            out.push(wide_code(kind));
            put_element(field, dictionary, out);
        }
    }
    elements_per_value(field.kind)
}

fn put_vector(kind: Type, elements: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    let kind = kind.element().unwrap_or(Type::MSG);
    out.push(code::ARRAY32);
    put_counted(out, |out| {
        out.push(wide_code(kind));
        elements.fold(0, |count, element| {
            put_element(&element, dictionary, out);
            count + elements_per_value(kind)
        })
    });
}

/// Writes a value at its full width, without its code.
fn put_element(field: &Field<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    let mut put_words =
        |words: &[u64]| out.extend(words.iter().flat_map(|word| word.to_be_bytes()));
    match field.value() {
        Value::Price(price) => put_words(&[price.value.to_bits(), price.hints.into()]),
        Value::Time(time) => put_words(&[stamp(time), time.hints.into(), time.precision.into()]),
        Value::Char(byte) => out.extend(i32::from(byte as i8).to_be_bytes()),
        Value::Message(fields) => put_fields(fields, dictionary, out),
        Value::String(bytes) => {
            out.extend((bytes.len() as u32).to_be_bytes());
            out.extend_from_slice(bytes);
        }
        _ => out.extend(field.bytes.iter().rev()),
    }
}
