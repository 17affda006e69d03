//! AMQP values as JSON, with a *shape* beside it from which they can be made again exactly.
//!
//! A shape has one byte for each value, in order: its AMQP type. A value that JSON cannot hold,
//! such as a NaN, has `LITERAL` there and then its own encoding.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::Value;

use crate::market::MAX_DEPTH;
use crate::market::binary::amqp::{Item, Put, Reader, code, put_counted, put_fixed};

const LITERAL: u8 = 0xff;

/// Appends a value to `json` and to `shape`. `None` if it is malformed, nested too deep, or holds
/// a map whose keys are not strings.
pub fn to_json(value: Item<'_>, json: &mut Vec<u8>, shape: &mut Vec<u8>) -> Option<()> {
    write_value(value, 0, json, shape)
}

fn write_value(
    value: Item<'_>,
    depth: usize,
    json: &mut Vec<u8>,
    shape: &mut Vec<u8>,
) -> Option<()> {
    if !value.is_map() && !value.is_list() {
        match write_scalar(value, json) {
            Some(kind) => shape.push(kind),
            None => {
                shape.push(LITERAL);
                value.write(shape);
            }
        }
        return Some(());
    }
    if depth == MAX_DEPTH {
        return None;
    }
    let (kind, [open, close]) =
        if value.is_map() { (code::MAP32, *b"{}") } else { (code::LIST32, *b"[]") };
    shape.push(kind);
    json.push(open);
    let start = json.len();
    let mut elements = value.elements().ok()?;
    while let Some(element) = elements.next() {
        let mut element = element.ok()?;
        if json.len() > start {
            json.push(b',');
        }
        if value.is_map() {
            put(string_in(element)?, json);
            json.push(b':');
            element = elements.next()?.ok()?;
        }
        write_value(element, depth + 1, json, shape)?;
    }
    json.push(close);
    Some(())
}

fn string_in(value: Item<'_>) -> Option<&str> {
    str::from_utf8(value.body).ok().filter(|_| matches!(value.code, code::STRING8 | code::STRING32))
}

fn put(value: impl Serialize, json: &mut Vec<u8>) {
    serde_json::to_writer(json, &value).expect("a scalar can be written to memory");
}

/// Writes the nearest thing that JSON has, and returns the type if that loses nothing else.
fn write_scalar(value: Item<'_>, json: &mut Vec<u8>) -> Option<u8> {
    if let Some(number) = value.signed() {
        put(number, json);
        return Some(match value.code {
            code::INT_SMALL => code::INT,
            code::LONG_SMALL => code::LONG,
            other => other,
        });
    }
    if let Some(number) = value.unsigned() {
        put(number, json);
        return Some(match value.code {
            code::UINT_ZERO | code::UINT_SMALL => code::UINT,
            code::ULONG_ZERO | code::ULONG_SMALL => code::ULONG,
            other => other,
        });
    }
    match value.code {
        code::TRUE | code::FALSE | code::BOOLEAN => {
            put(value.boolean(), json);
            Some(code::BOOLEAN)
        }
        code::TIMESTAMP => {
            put(value.bits() as i64, json);
            Some(code::TIMESTAMP)
        }
        code::DOUBLE => {
            let number = f64::from_bits(value.bits());
            put(number, json);
            number.is_finite().then_some(code::DOUBLE)
        }
        code::FLOAT => {
            let number = f32::from_bits(value.bits() as u32);
            let start = json.len();
            put(number, json);
            // It is read back through a double, which rounds a very few floats otherwise.
            let read_back = str::from_utf8(&json[start..]).ok()?.parse::<f64>().ok()?;
            (read_back as f32 == number).then_some(code::FLOAT)
        }
        code::CHAR => {
            let character = char::from_u32(value.bits() as u32);
            put(character, json);
            character.map(|_| code::CHAR)
        }
        code::BINARY8 | code::BINARY32 | code::UUID => {
            put(BASE64_STANDARD.encode(value.body), json);
            (value.code != code::UUID).then_some(code::BINARY8)
        }
        _ => {
            put(value.bytes().map(String::from_utf8_lossy), json);
            if value.is_null() { Some(code::NULL) } else { string_in(value).map(|_| code::STRING8) }
        }
    }
}

/// Appends the value that [`to_json`] was given. `None` if the two do not belong together.
pub fn from_json(json: &[u8], shape: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut shape = Reader(shape);
    restore(&serde_json::from_slice(json).ok()?, &mut shape, out)?;
    shape.0.is_empty().then_some(())
}

fn restore(value: &Value, shape: &mut Reader<'_>, out: &mut Vec<u8>) -> Option<()> {
    let [kind] = shape.take().ok()?;
    match kind {
        LITERAL => shape.item().ok()?.write(out),
        code::NULL => Put::Null.write(out),
        code::BOOLEAN => Put::Bool(value.as_bool()?).write(out),
        code::BYTE => put_fixed(out, kind, (value.as_i64()? as i8).to_be_bytes()),
        code::SHORT => put_fixed(out, kind, (value.as_i64()? as i16).to_be_bytes()),
        code::INT => put_fixed(out, kind, (value.as_i64()? as i32).to_be_bytes()),
        code::LONG | code::TIMESTAMP => put_fixed(out, kind, value.as_i64()?.to_be_bytes()),
        code::UBYTE => Put::Ubyte(value.as_u64()? as u8).write(out),
        code::USHORT => Put::Ushort(value.as_u64()? as u16).write(out),
        code::UINT => Put::Uint(value.as_u64()? as u32).write(out),
        code::ULONG => Put::Ulong(value.as_u64()?).write(out),
        code::FLOAT => put_fixed(out, kind, (value.as_f64()? as f32).to_be_bytes()),
        code::DOUBLE => put_fixed(out, kind, value.as_f64()?.to_be_bytes()),
        code::CHAR => {
            put_fixed(out, kind, u32::from(value.as_str()?.chars().next()?).to_be_bytes())
        }
        code::STRING8 => Put::String(value.as_str()?.as_bytes()).write(out),
        code::BINARY8 => Put::Binary(&BASE64_STANDARD.decode(value.as_str()?).ok()?).write(out),
        code::LIST32 => {
            let elements = value.as_array()?;
            return put_compound(kind, elements.len(), out, |out| {
                elements.iter().try_for_each(|element| restore(element, shape, out))
            });
        }
        code::MAP32 => {
            let entries = value.as_object()?;
            return put_compound(kind, 2 * entries.len(), out, |out| {
                entries.iter().try_for_each(|(key, value)| {
                    Put::String(key.as_bytes()).write(out);
                    restore(value, shape, out)
                })
            });
        }
        _ => return None,
    }
    Some(())
}

fn put_compound(
    kind: u8,
    count: usize,
    out: &mut Vec<u8>,
    content: impl FnOnce(&mut Vec<u8>) -> Option<()>,
) -> Option<()> {
    let mut written = None;
    out.push(kind);
    put_counted(out, |out| {
        written = content(out);
        count
    });
    written
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encoded(value: Put) -> Vec<u8> {
        let mut bytes = Vec::new();
        value.write(&mut bytes);
        bytes
    }

    /// Values in the encoding that `restore` uses, so that equal values have equal bytes.
    fn any_value() -> impl Strategy<Value = Vec<u8>> {
        let fixed = |codes: &'static [u8], width| {
            (prop::sample::select(codes), prop::collection::vec(any::<u8>(), width))
                .prop_map(|(code, body)| [vec![code], body].concat())
        };
        let scalar = prop_oneof![
            fixed(&[code::NULL, code::TRUE, code::FALSE], 0),
            fixed(&[code::BYTE, code::UBYTE], 1),
            fixed(&[code::SHORT, code::USHORT], 2),
            fixed(&[code::INT, code::FLOAT, code::CHAR], 4),
            fixed(&[code::LONG, code::DOUBLE, code::TIMESTAMP], 8),
            fixed(&[code::UUID], 16),
            prop::num::f64::ANY
                .prop_map(|number| [&[code::DOUBLE], &number.to_be_bytes()[..]].concat()),
            any::<u64>().prop_map(|number| encoded(Put::Ulong(number))),
            ".*".prop_map(|text| encoded(Put::String(text.as_bytes()))),
            any::<Vec<u8>>().prop_map(|bytes| encoded(Put::String(&bytes))),
            any::<Vec<u8>>().prop_map(|bytes| encoded(Put::Binary(&bytes))),
        ];
        fn item(bytes: &[u8]) -> Put<'_> {
            Put::Item(Reader(bytes).item().unwrap())
        }
        scalar.prop_recursive(3, 24, 6, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..6).prop_map(|all| {
                    encoded(Put::List(&all.iter().map(|value| item(value)).collect::<Vec<_>>()))
                }),
                prop::collection::btree_map(".{0,4}", inner, 0..6).prop_map(|all| {
                    let entries = all
                        .iter()
                        .flat_map(|(key, value)| [Put::String(key.as_bytes()), item(value)]);
                    encoded(Put::Map(&entries.collect::<Vec<_>>()))
                }),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn every_value_comes_back_exactly(value in any_value()) {
            let (mut json, mut shape, mut again) = (Vec::new(), Vec::new(), Vec::new());
            to_json(Reader(&value).item().unwrap(), &mut json, &mut shape).unwrap();
            from_json(&json, &shape, &mut again).unwrap();
            prop_assert_eq!(again, value);
        }
    }
}
