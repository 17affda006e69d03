//! A field's value, read by its type.
//!
//! ```text
//! BOOL, CHAR, integers, F32, F64   their natural width
//! STRING, OPAQUE, NUMBER           the bytes; a string need not be UTF-8
//! PRICE                            value: f64 | hints: u8
//! TIME                             seconds: i64 | nanoseconds: u32 | hints: u8 | precision: u8
//! ```

use std::borrow::Cow;

use super::decimal;
use super::field::{Field, Fields, Key, Type, put};

#[derive(Clone, Debug)]
pub enum Value<'a> {
    /// JSON's `null`, or bytes that do not fit their type.
    Null,
    Bool(bool),
    Char(u8),
    Int(i64),
    UInt(u64),
    F32(f32),
    F64(f64),
    /// The text of a JSON number.
    Number(&'a [u8]),
    Price(Price),
    Time(Time),
    String(&'a [u8]),
    Opaque(&'a [u8]),
    Message(Fields<'a>),
    Vector(Fields<'a>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Price {
    pub value: f64,
    pub hints: u8,
}

impl Price {
    pub fn put(self, out: &mut Vec<u8>, key: Key) {
        let mut bytes = [self.hints; 9];
        bytes[..8].copy_from_slice(&self.value.to_le_bytes());
        put(out, key, Type::PRICE, &bytes);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time {
    /// Since 1970, UTC.
    pub seconds: i64,
    pub nanoseconds: u32,
    pub hints: u8,
    pub precision: u8,
}

impl Time {
    pub fn put(self, out: &mut Vec<u8>, key: Key) {
        let mut bytes = [0; 14];
        bytes[..8].copy_from_slice(&self.seconds.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.nanoseconds.to_le_bytes());
        bytes[12..].copy_from_slice(&[self.hints, self.precision]);
        put(out, key, Type::TIME, &bytes);
    }
}

/// A number of any type, exact if it is a 64-bit integer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i64),
    /// Only for values above `i64::MAX`.
    UInt(u64),
    Float(f64),
}

impl Number {
    pub const ZERO: Self = Self::Int(0);

    fn unsigned(value: u64) -> Self {
        i64::try_from(value).map_or(Self::UInt(value), Self::Int)
    }

    #[inline(always)]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::UInt(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The value, if it is whole.
    #[inline(always)]
    pub fn to_i128(self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(value.into()),
            Self::UInt(value) => Some(value.into()),
            Self::Float(value) => (value.fract() == 0.0).then_some(value as i128),
        }
    }

    /// `self + plus - minus`, exact while all three are integers.
    pub fn adjusted(self, plus: Self, minus: Self) -> Self {
        if let (Self::Int(a), Self::Int(b), Self::Int(c)) = (self, plus, minus)
            && let Some(sum) = a.checked_add(b).and_then(|sum| sum.checked_sub(c))
        {
            return Self::Int(sum);
        }
        Self::Float(self.to_f64() + plus.to_f64() - minus.to_f64())
    }

    pub fn put(self, out: &mut Vec<u8>, key: Key) {
        match self {
            Self::Int(value) => put(out, key, Type::I64, &value.to_le_bytes()),
            Self::UInt(value) => put(out, key, Type::U64, &value.to_le_bytes()),
            Self::Float(value) => put(out, key, Type::F64, &value.to_le_bytes()),
        }
    }
}

impl<'a> Field<'a> {
    #[inline(always)]
    pub fn value(&self) -> Value<'a> {
        self.checked_value().unwrap_or(Value::Null)
    }

    #[inline(always)]
    fn checked_value(&self) -> Option<Value<'a>> {
        let bytes = self.bytes;
        Some(match self.kind {
            Type::NUMBER => Value::Number(bytes),
            Type::STRING => Value::String(bytes),
            Type::OPAQUE => Value::Opaque(bytes),
            Type::MSG => Value::Message(Fields::new(bytes)),
            Type::BOOL => Value::Bool(*bytes.first()? != 0),
            Type::CHAR => Value::Char(*bytes.first()?),
            Type::I8 => Value::Int(i8::from_le_bytes(*bytes.first_chunk()?).into()),
            Type::I16 => Value::Int(i16::from_le_bytes(*bytes.first_chunk()?).into()),
            Type::I32 => Value::Int(i32::from_le_bytes(*bytes.first_chunk()?).into()),
            Type::I64 => Value::Int(i64::from_le_bytes(*bytes.first_chunk()?)),
            Type::U8 => Value::UInt((*bytes.first()?).into()),
            Type::U16 => Value::UInt(u16::from_le_bytes(*bytes.first_chunk()?).into()),
            Type::U32 => Value::UInt(u32::from_le_bytes(*bytes.first_chunk()?).into()),
            Type::U64 => Value::UInt(u64::from_le_bytes(*bytes.first_chunk()?)),
            Type::F32 => Value::F32(f32::from_le_bytes(*bytes.first_chunk()?)),
            Type::F64 => Value::F64(f64::from_le_bytes(*bytes.first_chunk()?)),
            Type::PRICE => Value::Price(Price {
                value: f64::from_le_bytes(*bytes.first_chunk()?),
                hints: *bytes.get(8)?,
            }),
            Type::TIME => Value::Time(Time {
                precision: *bytes.get(13)?,
                hints: bytes[12],
                nanoseconds: u32::from_le_bytes(*bytes[8..].first_chunk()?),
                seconds: i64::from_le_bytes(*bytes.first_chunk()?),
            }),
            kind if kind.is_vector() => Value::Vector(Fields::new(bytes)),
            _ => return None,
        })
    }

    /// The value of a field of any numeric type, prices included.
    #[inline(always)]
    pub fn number(&self) -> Option<Number> {
        match self.kind {
            Type::NUMBER => decimal::parse(self.packed, self.bytes.len()),
            _ => self.binary_number(),
        }
    }

    #[inline]
    fn binary_number(&self) -> Option<Number> {
        match self.value() {
            Value::Int(value) => Some(Number::Int(value)),
            Value::UInt(value) => Some(Number::unsigned(value)),
            Value::F32(value) => Some(Number::Float(value.into())),
            Value::F64(value) | Value::Price(Price { value, .. }) => Some(Number::Float(value)),
            _ => None,
        }
    }

    /// The value of a numeric field, if it is whole and fits `T`.
    #[inline(always)]
    pub fn whole<T: TryFrom<i128>>(&self) -> Option<T> {
        let value = match self.kind {
            Type::U8 => (*self.bytes.first()?).into(),
            Type::U32 => u32::from_le_bytes(*self.bytes.first_chunk()?).into(),
            _ => self.number()?.to_i128()?,
        };
        value.try_into().ok()
    }

    /// A side, action or reason: a character, a string's first, or a character code.
    #[inline(always)]
    pub fn letter(&self) -> Option<u8> {
        match self.kind {
            Type::CHAR | Type::STRING => self.bytes.first().copied(),
            _ => self.small_whole(),
        }
    }

    /// [`Self::whole`], out of line.
    #[inline(never)]
    pub fn small_whole<T: TryFrom<i128>>(self) -> Option<T> {
        self.whole()
    }

    /// The id of an entry: a string, or the digits of a whole number.
    pub fn entry_id(&self) -> Option<Cow<'a, [u8]>> {
        let are_digits = self.kind == Type::NUMBER && self.bytes.iter().all(u8::is_ascii_digit);
        if self.kind == Type::STRING || are_digits {
            return Some(self.bytes.into());
        }
        Some(self.whole::<i128>()?.to_string().into_bytes().into())
    }

    /// The sub-messages in a vector, or the one that the field itself holds.
    pub fn messages(&self) -> impl Iterator<Item = Fields<'a>> + Clone + use<'a> {
        let list = if self.kind.is_vector() { self.bytes } else { self.packed };
        let messages = Fields::new(list).filter(|element| element.kind == Type::MSG);
        messages.map(|element| Fields::new(element.bytes))
    }
}
