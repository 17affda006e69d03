//! Packed fields with their fids and names spelt out, which is how images are saved and copied.
//! Unlike the three encodings, it keeps every type exactly.
//!
//! ```text
//! field   fid: u16 | name length: u8 | name | type: u8 | length: u32 | value
//! ```

use bytes::Buf;

use super::dictionary::Dictionary;
use super::field::{Fields, Key, Type, put, put_with};
use super::{DecodeError, MAX_DEPTH};

pub fn encode(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    for field in fields {
        let (fid, name) = dictionary.spelling(&field);
        out.extend_from_slice(&fid.to_le_bytes());
        out.push(name.len() as u8);
        out.extend_from_slice(name);
        out.extend_from_slice(&[field.kind.0, 0, 0, 0, 0]);
        let start = out.len();
        if field.kind.holds_fields() {
            encode(Fields::new(field.bytes), dictionary, out);
        } else {
            out.extend_from_slice(field.bytes);
        }
        let len = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    }
}

pub fn decode(bytes: &[u8], dictionary: &Dictionary, out: &mut Vec<u8>) -> Result<(), DecodeError> {
    decode_list(bytes, Type::MSG, 0, dictionary, out)
}

fn decode_list(
    mut bytes: &[u8],
    parent: Type,
    depth: usize,
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) -> Result<(), DecodeError> {
    if depth > MAX_DEPTH {
        return Err(DecodeError::TooDeep);
    }
    let len = bytes.len();
    while !bytes.is_empty() {
        let malformed = DecodeError::Malformed { what: "a bad field", at: len - bytes.len() };
        let (fid, name, kind, value) = split_field(&mut bytes).ok_or(malformed)?;
        let key =
            if parent == Type::MSG { dictionary.start_field(fid, name, out)? } else { Key::NONE };
        // A number's text goes into JSON unread.
        if kind == Type::NUMBER && !super::json::is_number(value) {
            return Err(malformed);
        }
        if kind.holds_fields() {
            put_with(out, key, kind, |out| decode_list(value, kind, depth + 1, dictionary, out))?;
        } else {
            put(out, key, kind, value);
        }
    }
    Ok(())
}

fn split_field<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8], Type, &'a [u8])> {
    let fid = bytes.try_get_u16_le().ok()?;
    let name_len = bytes.try_get_u8().ok()?;
    let name = bytes.split_off(..usize::from(name_len))?;
    let kind = Type(bytes.try_get_u8().ok()?);
    let len = bytes.try_get_u32_le().ok()?;
    Some((fid, name, kind, bytes.split_off(..len as usize)?))
}
