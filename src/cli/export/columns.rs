//! One column of a Parquet file: the type that suits its values, and those of one group of rows.

use std::fs::File;

use parquet::basic::{LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::writer::SerializedRowGroupWriter;
use parquet::schema::types::Type;
use serde_json::Value;

/// The narrowest type that holds all the values so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Nothing,
    /// No value yet, but a price is a fraction even where it happens to be whole.
    Price,
    Bool,
    /// From 0 to 2^63 - 1, which the next two both hold.
    Natural,
    Signed,
    Unsigned,
    Double,
    Time,
    /// Strings as they are, and any other value as JSON.
    Text,
}

/// Microseconds since 1970, if it is RFC 3339 with no finer digits.
fn time_of(text: &str) -> Option<i64> {
    let time: jiff::Timestamp = text.parse().ok()?;
    (time.subsec_nanosecond() % 1000 == 0).then(|| time.as_microsecond())
}

impl Kind {
    pub fn for_name(name: &str) -> Self {
        if name.ends_with("Price") { Self::Price } else { Self::Nothing }
    }

    pub fn with(self, value: &Value) -> Self {
        use Kind::*;
        let other = match value {
            _ if self == Text => return Text,
            Value::Null => return self,
            Value::Bool(_) => Bool,
            Value::Number(number) => match (number.as_i64(), number.as_u64()) {
                (Some(_), Some(_)) => Natural,
                (Some(_), None) => Signed,
                (None, Some(_)) => Unsigned,
                (None, None) => Double,
            },
            Value::String(text) if time_of(text).is_some() => Time,
            _ => Text,
        };
        match (self, other) {
            (Price, Natural | Signed | Unsigned) => Double,
            (Nothing | Price, _) | (Natural, Signed | Unsigned) => other,
            (Signed | Unsigned, Natural) => self,
            _ if self == other => self,
            (Natural | Signed | Unsigned | Double, Natural | Signed | Unsigned | Double) => Double,
            _ => Text,
        }
    }
}

enum Values {
    Bools(Vec<bool>),
    Integers(Vec<i64>),
    Doubles(Vec<f64>),
    Texts(Vec<ByteArray>),
}

pub struct Column {
    name: String,
    kind: Kind,
    /// 1 for each row that has a value, and 0 for the others up to the last of those.
    presence: Vec<i16>,
    values: Values,
}

impl Column {
    pub fn new(name: String, kind: Kind) -> Self {
        let values = match kind {
            Kind::Bool => Values::Bools(Vec::new()),
            Kind::Natural | Kind::Signed | Kind::Unsigned | Kind::Time => {
                Values::Integers(Vec::new())
            }
            Kind::Double | Kind::Price => Values::Doubles(Vec::new()),
            Kind::Nothing | Kind::Text => Values::Texts(Vec::new()),
        };
        Self { name, kind, presence: Vec::new(), values }
    }

    pub fn schema(&self) -> Result<Type> {
        let (physical, logical) = match (&self.values, self.kind) {
            (Values::Bools(_), _) => (Physical::BOOLEAN, None),
            (Values::Integers(_), Kind::Time) => {
                (Physical::INT64, Some(LogicalType::timestamp(true, TimeUnit::MICROS)))
            }
            (Values::Integers(_), Kind::Unsigned) => {
                (Physical::INT64, Some(LogicalType::integer(64, false)))
            }
            (Values::Integers(_), _) => (Physical::INT64, None),
            (Values::Doubles(_), _) => (Physical::DOUBLE, None),
            (Values::Texts(_), _) => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
        };
        let builder = Type::primitive_type_builder(&self.name, physical);
        builder.with_repetition(Repetition::OPTIONAL).with_logical_type(logical).build()
    }

    /// Sets the value of a row after those so far, and returns about the memory that it takes.
    pub fn put(&mut self, row: usize, value: &Value) -> usize {
        if value.is_null() {
            return 0;
        }
        self.presence.resize(row, 0);
        self.presence.push(1);
        match &mut self.values {
            Values::Bools(all) => all.extend(value.as_bool()),
            // An unsigned one is stored as the same bits.
            Values::Integers(all) => {
                let number = value.as_i64().or(value.as_u64().map(u64::cast_signed));
                all.extend(number.or_else(|| time_of(value.as_str()?)));
            }
            Values::Doubles(all) => all.extend(value.as_f64()),
            Values::Texts(all) => {
                let text = value.as_str().map_or_else(|| value.to_string(), String::from);
                return size_of::<ByteArray>() + all.push_mut(text.into_bytes().into()).len();
            }
        }
        size_of::<i64>()
    }

    /// Writes its part of a group that has `rows`, and begins the next.
    pub fn write(
        &mut self,
        rows: usize,
        group: &mut SerializedRowGroupWriter<'_, &File>,
    ) -> Result<()> {
        let mut writer =
            group.next_column()?.ok_or(ParquetError::General("a column too many".into()))?;
        self.presence.resize(rows, 0);
        let presence = Some(&self.presence[..]);
        match &self.values {
            Values::Bools(all) => writer.typed::<BoolType>().write_batch(all, presence, None),
            Values::Integers(all) => writer.typed::<Int64Type>().write_batch(all, presence, None),
            Values::Doubles(all) => writer.typed::<DoubleType>().write_batch(all, presence, None),
            Values::Texts(all) => writer.typed::<ByteArrayType>().write_batch(all, presence, None),
        }?;
        *self = Self::new(std::mem::take(&mut self.name), self.kind);
        writer.close()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_column_takes_the_narrowest_type_that_holds_its_values() {
        for (name, values, kind) in [
            ("wBidSize", json!([1, null, 2]), Kind::Natural),
            ("wBidPrice", json!([101, 102]), Kind::Double),
            ("change", json!([1, -2, 3]), Kind::Signed),
            ("MamaSenderId", json!([1, u64::MAX]), Kind::Unsigned),
            ("both", json!([-1, u64::MAX]), Kind::Double),
            ("size", json!([1, 0.5, 2]), Kind::Double),
            ("wSrcTime", json!(["2026-03-02T10:31:05.25Z"]), Kind::Time),
            ("fine", json!(["2026-03-02T10:31:05.000000001Z"]), Kind::Text),
            ("mixed", json!([true, 1]), Kind::Text),
            ("wAskPrice", json!(["market", 1]), Kind::Text),
        ] {
            let values = values.as_array().unwrap().iter();
            assert_eq!(values.fold(Kind::for_name(name), Kind::with), kind, "{name}");
        }
    }
}
