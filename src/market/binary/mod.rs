//! OpenMAMA's own forms: the qpidmsg and omnm encodings, and its topics.

pub mod amqp;
mod omnm;
pub mod plain;
pub mod qpidmsg;
#[cfg(test)]
mod tests;
pub mod topic;
mod typing;

use super::dictionary::Dictionary;
use super::field::{Field, Fields, Type};
pub use omnm::decode as decode_omnm;
pub use qpidmsg::decode as decode_qpidmsg;

pub fn encode_qpidmsg(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    typing::with_typed(fields, dictionary, |typed| qpidmsg::encode(typed, dictionary, out));
}

pub fn encode_omnm(fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
    typing::with_typed(fields, dictionary, |typed| omnm::encode(typed, dictionary, out));
}

/// The fid and name to write. Both encodings end a name at a NUL.
#[inline]
fn label<'a>(field: &Field<'a>, dictionary: &'a Dictionary) -> (u16, &'a [u8]) {
    let (fid, name) = dictionary.label(field);
    (fid, until_nul(name))
}

fn until_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

/// The type of a vector of `element`, if there is one.
fn vector_of(element: Type) -> Option<Type> {
    let vector = match element {
        Type::STRING => Type::VECTOR_STRING,
        Type::MSG => Type::VECTOR_MSG,
        Type::TIME => Type::VECTOR_TIME,
        Type::PRICE => Type::VECTOR_PRICE,
        Type(code) => Type(code.checked_add(20)?),
    };
    (vector.element() == Some(element)).then_some(vector)
}

/// Whatever can be read can be written in both encodings, and what is written reads back the same.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    use super::{DecodeError, Encoding, decode};

    static DICTIONARY: std::sync::LazyLock<Dictionary> =
        std::sync::LazyLock::new(Dictionary::standard);
    let rewritten = |payload: &[u8], encoding: Encoding| {
        let (mut packed, mut out) = (Vec::new(), Vec::new());
        decode(payload, &DICTIONARY, &mut packed)?;
        encoding.encode(Fields::new(&packed), &DICTIONARY, &mut out);
        Ok::<_, DecodeError>(out)
    };
    for encoding in [Encoding::Qpidmsg, Encoding::Omnm] {
        let Ok(once) = rewritten(bytes, encoding) else { return };
        // The second writing settles what the first made of names and types that it cannot hold.
        match rewritten(&once, encoding) {
            Ok(twice) => assert_eq!(rewritten(&twice, encoding), Ok(twice)),
            Err(error) => assert_eq!(error, DecodeError::TooDeep),
        }
    }
}
