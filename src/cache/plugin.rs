//! Plug-ins decide what a cache does with each message.

use std::borrow::Cow;
use std::sync::Arc;

use super::Cache;
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields};
use crate::market::header::{Header, MsgType};
use crate::market::value::Value;
use crate::market::{self, DecodeError, Encoding};
use crate::settings;

/// Sees each message on a cache's subjects, and decides what becomes of it.
///
/// The cache carries the decision out, and checks sequence numbers, senders and limits itself.
/// Live delivery to plain subscribers is the same whatever is decided.
pub trait Plugin: Send + Sync + 'static {
    /// Runs on the threads that route messages, so it must be quick and must not block.
    fn decide(&self, message: &Message<'_>) -> Decision;

    /// Whether payloads are read as fields. If not, they can only be stored whole or discarded.
    /// This is asked once.
    fn reads_fields(&self) -> bool {
        true
    }
}

/// What a cache does with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// The message replaces the subject's image. One of a book type replaces the book.
    Store,
    /// Its fields are merged into the image. A `BOOK_UPDATE` is applied to the book.
    Merge,
    /// The image is removed.
    Remove,
    /// The image stays as it is.
    Discard,
    /// The image stays as it is, and is suspect until the next one is stored.
    DiscardAndMarkSuspect,
}

/// A published message, as a [`Plugin`] sees it.
pub struct Message<'a> {
    pub(crate) subject: &'a [u8],
    pub(crate) payload: &'a [u8],
    pub(crate) version: u8,
    pub(crate) dictionary: &'a Arc<Dictionary>,
    /// The error is `None` when the plug-in reads no fields.
    pub(crate) decoded: Result<Decoded<'a>, Option<DecodeError>>,
}

#[derive(Clone, Debug)]
pub struct Decoded<'a> {
    pub encoding: Encoding,
    pub fields: Fields<'a>,
    pub header: Header,
}

impl<'a> Decoded<'a> {
    #[inline(always)]
    pub fn read(
        payload: &[u8],
        dictionary: &Dictionary,
        packed: &'a mut Vec<u8>,
    ) -> Result<Self, DecodeError> {
        let (encoding, header_len) = market::decode_finding_header(payload, dictionary, packed)?;
        let header = Header::read(Fields::new(&packed[..header_len]))?;
        Ok(Self { encoding, header, fields: Fields::new(packed) })
    }
}

impl<'a> Message<'a> {
    /// The subject that it was published on.
    pub fn subject(&self) -> &'a str {
        str::from_utf8(self.subject).unwrap_or_default()
    }

    /// The payload as published.
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The header `Payload-Version`: 1 or 2.
    pub fn payload_version(&self) -> u8 {
        self.version
    }

    /// Whether the payload was read as fields, from any of the three encodings.
    pub fn is_readable(&self) -> bool {
        self.decoded.is_ok()
    }

    /// The name of its `MdMsgType`, such as `"QUOTE"`.
    pub fn msg_type(&self) -> Option<&'static str> {
        self.type_code()?.name()
    }

    /// The value of a numeric field or a price.
    pub fn number(&self, name: &str) -> Option<f64> {
        Some(self.field(name)?.number()?.to_f64())
    }

    /// The value of a string field.
    pub fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        match self.field(name)?.value() {
            Value::String(text) => Some(String::from_utf8_lossy(text)),
            _ => None,
        }
    }

    fn field(&self, name: &str) -> Option<Field<'a>> {
        self.dictionary.field_named(self.decoded.as_ref().ok()?.fields.clone(), name)
    }

    pub(crate) fn type_code(&self) -> Option<MsgType> {
        self.decoded.as_ref().ok()?.header.msg_type
    }
}

impl Cache {
    /// Reads a message into `packed` and asks the plug-in about it. This takes no lock.
    #[inline(always)]
    pub fn read<'a>(
        &'a self,
        subject: &'a [u8],
        payload: &'a [u8],
        version: u8,
        packed: &'a mut Vec<u8>,
    ) -> (Message<'a>, Decision) {
        let dictionary = self.dictionary(subject);
        let decoded = match self.reads_fields {
            true => Decoded::read(payload, dictionary, packed).map_err(Some),
            false => Err(None),
        };
        let message = Message { subject, payload, version, dictionary, decoded };
        let decision = self.plugin.decide(&message);
        (message, decision)
    }
}

/// The built-in plug-in that `settings` names.
pub fn built_in(settings: &settings::Cache) -> Option<Arc<dyn Plugin>> {
    match settings.plugin.as_str() {
        "openmama" => Some(Arc::new(OpenMama { merge_sec_status: settings.merge_sec_status })),
        "raw" => Some(Arc::new(Raw)),
        _ => None,
    }
}

/// Goes by OpenMAMA's message types.
struct OpenMama {
    merge_sec_status: bool,
}

impl Plugin for OpenMama {
    fn decide(&self, message: &Message<'_>) -> Decision {
        let Some(msg_type) = message.type_code() else {
            // Fields with no type, or a payload that starts like market data and then goes wrong,
            // may be a lost update.
            return match &message.decoded {
                Ok(decoded) if decoded.fields.as_bytes().is_empty() => Decision::Discard,
                Err(Some(DecodeError::UnknownEncoding)) => Decision::Discard,
                _ => Decision::DiscardAndMarkSuspect,
            };
        };
        match msg_type {
            _ if msg_type.is_book() && message.version == 1 => Decision::DiscardAndMarkSuspect,
            MsgType::UPDATE
            | MsgType::CANCEL
            | MsgType::ERROR
            | MsgType::CORRECTION
            | MsgType::CLOSING
            | MsgType::PREOPENING
            | MsgType::QUOTE
            | MsgType::TRADE
            | MsgType::ORDER
            | MsgType::BOOK_UPDATE => Decision::Merge,
            MsgType::SEC_STATUS if self.merge_sec_status => Decision::Merge,
            MsgType::DELETE | MsgType::EXPIRE => Decision::Remove,
            _ if msg_type.is_image() || msg_type == MsgType::BOOK_CLEAR => Decision::Store,
            _ if msg_type.name().is_none() => Decision::DiscardAndMarkSuspect,
            _ => Decision::Discard,
        }
    }
}

/// Keeps each subject's last message, unread.
struct Raw;

impl Plugin for Raw {
    fn decide(&self, _: &Message<'_>) -> Decision {
        Decision::Store
    }

    fn reads_fields(&self) -> bool {
        false
    }
}
