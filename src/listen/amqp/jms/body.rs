//! The body of a JMS message as a payload that any subscriber can use, and back.
//!
//! A *note* travels with the message, and says how to make the body again:
//!
//! ```text
//! form: u8 | for a form in JSON: the payload's CRC-32, little-endian | its shape
//! ```

use super::values;
use crate::market::binary::amqp::{Item, Put, Reader, code, put_descriptor, section};

/// The forms of a body. The journal stores these numbers.
mod form {
    pub const ABSENT: u8 = 0;
    pub const NULL: u8 = 1;
    pub const TEXT: u8 = 2;
    pub const DATA: u8 = 3;
    pub const BINARY: u8 = 4;
    /// A map or a list, as JSON.
    pub const VALUE: u8 = 5;
    /// One sequence, as a JSON array.
    pub const SEQUENCE: u8 = 6;
    /// Anything else. The payload is the sections themselves.
    pub const ENCODED: u8 = 7;
}

pub fn is_body(section: u8) -> bool {
    matches!(section, section::DATA | section::SEQUENCE | section::VALUE)
}

/// Fills `payload` from a body's sections, and returns the note.
pub fn to_payload(sections: &[(u8, Item<'_>)], payload: &mut Vec<u8>) -> Vec<u8> {
    payload.clear();
    let form = match *sections {
        [] => form::ABSENT,
        [(section::VALUE, value)] if value.is_null() => form::NULL,
        [(section::VALUE, Item { code: code::STRING8 | code::STRING32, body })] => {
            payload.extend_from_slice(body);
            form::TEXT
        }
        [(section::VALUE, Item { code: code::BINARY8 | code::BINARY32, body })] => {
            payload.extend_from_slice(body);
            form::BINARY
        }
        _ if sections.iter().all(|(kind, _)| *kind == section::DATA) => {
            sections.iter().for_each(|(_, data)| payload.extend_from_slice(data.body));
            form::DATA
        }
        _ => return to_json(sections, payload).unwrap_or_else(|| to_encoded(sections, payload)),
    };
    vec![form]
}

fn to_json(sections: &[(u8, Item<'_>)], payload: &mut Vec<u8>) -> Option<Vec<u8>> {
    let &[(kind, value)] = sections else { return None };
    let form = if kind == section::SEQUENCE { form::SEQUENCE } else { form::VALUE };
    let mut note = vec![form, 0, 0, 0, 0];
    values::to_json(value, payload, &mut note)?;
    note[1..5].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    Some(note)
}

fn to_encoded(sections: &[(u8, Item<'_>)], payload: &mut Vec<u8>) -> Vec<u8> {
    payload.clear();
    for &(kind, value) in sections {
        put_descriptor(payload, kind);
        value.write(payload);
    }
    vec![form::ENCODED]
}

/// Appends the body's sections. `None` if the payload is not the one that the note was made for,
/// as when the broker has merged or converted it.
pub fn restore(note: &[u8], payload: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (&form, rest) = note.split_first()?;
    let (kind, value) = match form {
        form::ABSENT => return payload.is_empty().then_some(()),
        form::NULL if payload.is_empty() => (section::VALUE, Put::Null),
        form::TEXT if str::from_utf8(payload).is_ok() => (section::VALUE, Put::String(payload)),
        form::DATA => (section::DATA, Put::Binary(payload)),
        form::BINARY => (section::VALUE, Put::Binary(payload)),
        form::VALUE | form::SEQUENCE => {
            let shape = rest.strip_prefix(&crc32fast::hash(payload).to_le_bytes())?;
            put_descriptor(
                out,
                if form == form::VALUE { section::VALUE } else { section::SEQUENCE },
            );
            return values::from_json(payload, shape, out);
        }
        form::ENCODED => {
            let mut sections = Reader(payload);
            while !sections.0.is_empty() {
                sections.composite().ok().filter(|(kind, _)| is_body(*kind))?;
            }
            out.extend_from_slice(payload);
            return Some(());
        }
        _ => return None,
    };
    put_descriptor(out, kind);
    value.write(out);
    Some(())
}
