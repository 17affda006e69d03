//! Market data: fields, dictionaries, merging, the order book and the encodings.
//!
//! Every encoding is read into one packed list of typed fields ([`field`]), and written from it.
//! Images, deltas and sub-messages all have that form, so encodings mix freely and a merge is a
//! copy of bytes.

pub mod binary;
pub mod book;
mod decimal;
pub mod dictionary;
#[allow(dead_code, unused_imports)]
pub mod expression;
pub mod field;
pub mod header;
pub mod json;
pub mod known;
pub mod merge;
pub mod mplay;
pub mod portable;
pub mod table;
pub mod value;
pub mod view;

use dictionary::Dictionary;
use field::Fields;

/// Levels of sub-messages and vectors in one message.
pub const MAX_DEPTH: usize = 32;
/// Bytes in one list of packed fields, whose offsets must fit 31 bits.
pub const MAX_PACKED_LEN: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    Json,
    Qpidmsg,
    Omnm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("not JSON, qpidmsg or omnm")]
    UnknownEncoding,
    #[error("{what} at byte {at}")]
    Malformed { what: &'static str, at: usize },
    #[error("nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("more than {MAX_PACKED_LEN} bytes of fields")]
    TooLarge,
    #[error("a field name is longer than {} bytes", dictionary::MAX_NAME_LEN)]
    NameTooLong,
    #[error("more than {} fields in a dictionary", dictionary::MAX_DECLARED)]
    TooManyNames,
    #[error("{0} is not a whole number")]
    BadHeaderField(&'static str),
}

impl Encoding {
    pub const ALL: [Self; 3] = [Self::Json, Self::Qpidmsg, Self::Omnm];

    #[inline(always)]
    pub fn of(payload: &[u8]) -> Option<Self> {
        match payload.first()? {
            b'{' => Some(Self::Json),
            b'Q' => Some(Self::Qpidmsg),
            b'O' => Some(Self::Omnm),
            _ => payload.trim_ascii_start().starts_with(b"{").then_some(Self::Json),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Qpidmsg => "qpidmsg",
            Self::Omnm => "omnm",
        }
    }

    /// Appends `fields` to `out` as a payload.
    pub fn encode(self, fields: Fields<'_>, dictionary: &Dictionary, out: &mut Vec<u8>) {
        match self {
            Self::Json => json::encode(fields, dictionary, out),
            Self::Qpidmsg => binary::encode_qpidmsg(fields, dictionary, out),
            Self::Omnm => binary::encode_omnm(fields, dictionary, out),
        }
    }
}

/// Replaces the content of `out` with the packed fields of `payload`.
pub fn decode(
    payload: &[u8],
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) -> Result<Encoding, DecodeError> {
    decode_finding_header(payload, dictionary, out).map(|(encoding, _)| encoding)
}

/// [`decode`], which also returns the length of a start of `out` that holds every header field.
#[inline(always)]
pub fn decode_finding_header(
    payload: &[u8],
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) -> Result<(Encoding, usize), DecodeError> {
    let encoding = Encoding::of(payload).ok_or(DecodeError::UnknownEncoding)?;
    let header_len = if encoding == Encoding::Json {
        json::decode(payload, dictionary, out)?
    } else {
        out.clear();
        match encoding {
            Encoding::Qpidmsg => binary::decode_qpidmsg(payload, dictionary, out)?,
            _ => binary::decode_omnm(payload, dictionary, out)?,
        }
        out.len()
    };
    if out.len() > MAX_PACKED_LEN { Err(DecodeError::TooLarge) } else { Ok((encoding, header_len)) }
}

/// Packed fields to and from JSON values, for tests.
#[cfg(test)]
pub mod testing {
    use super::*;

    pub fn pack(json: &serde_json::Value, dictionary: &Dictionary) -> Vec<u8> {
        let mut packed = Vec::new();
        decode(json.to_string().as_bytes(), dictionary, &mut packed).unwrap();
        packed
    }

    pub fn unpack(packed: &[u8], dictionary: &Dictionary) -> serde_json::Value {
        let mut json = Vec::new();
        Encoding::Json.encode(Fields::new(packed), dictionary, &mut json);
        serde_json::from_slice(&json).unwrap()
    }
}
