//! What a name in an expression stands for.

use super::number::Numeric;
use crate::market::field::Field;
use crate::market::header::{MsgType, Status};
use crate::market::known;
use crate::market::value::{Price, Value};

#[derive(Clone, Copy, Debug)]
pub enum Scalar<'a> {
    /// Absent, which makes a comparison unknown.
    Null,
    Bool(bool),
    Number(Numeric),
    Text(&'a [u8]),
    /// Present, but comparable with nothing: a time, bytes, a sub-message or a vector.
    Other,
}

impl<'a> Scalar<'a> {
    /// A market-data field as JSON shows it, so that a test does not depend on the encoding.
    pub fn of_field(field: &Field<'a>) -> Self {
        let name = match field.key.id {
            known::MSG_TYPE => MsgType::read(field).and_then(MsgType::name),
            known::MSG_STATUS => Status::read(field).and_then(Status::name),
            _ => None,
        };
        if let Some(name) = name {
            return Self::Text(name.as_bytes());
        }
        match field.value() {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(value),
            Value::Int(value) => Self::Number(value.into()),
            Value::UInt(value) => Self::Number(value.into()),
            Value::Number(text) => Numeric::parse(text).map_or(Self::Null, Self::Number),
            Value::F32(value) if value.is_finite() => {
                Numeric::parse(value.to_string().as_bytes()).map_or(Self::Null, Self::Number)
            }
            Value::F64(value) | Value::Price(Price { value, .. }) if value.is_finite() => {
                Self::Number(Numeric::decimal(value))
            }
            Value::F32(_) | Value::F64(_) | Value::Price(_) => Self::Null,
            Value::Char(_) | Value::String(_) => Self::Text(field.bytes),
            Value::Time(_) | Value::Opaque(_) | Value::Message(_) | Value::Vector(_) => Self::Other,
        }
    }
}
