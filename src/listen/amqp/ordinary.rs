//! Messages of ordinary AMQP clients, to and from the broker's.
//!
//! Application properties are headers, and so are the standard properties that have no better place.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::protocol::{Condition, Fault, Message as Sections, put_properties};
use crate::broker::{Message, headers};
use crate::market::binary::amqp::{Item, Put, code, put_descriptor, section};

const MESSAGE_ID: &str = "Message-Id";
const CORRELATION_ID: &str = "Correlation-Id";
const CONTENT_TYPE: &str = "Content-Type";
const DELIVERY_MODE: &str = "Delivery-Mode";
pub const REPLY_TO: &str = "Reply-To";

/// A scalar as the text of a header.
fn text_of(item: Item<'_>) -> Option<Cow<'_, [u8]>> {
    let text = match item.code {
        code::BINARY8 | code::BINARY32 | code::UUID => {
            item.body.iter().map(|byte| format!("{byte:02x}")).collect()
        }
        code::FLOAT => f32::from_bits(item.bits() as u32).to_string(),
        code::DOUBLE => f64::from_bits(item.bits()).to_string(),
        code::TIMESTAMP => (item.bits() as i64).to_string(),
        _ if item.bytes().is_some() => return Some(item.body.into()),
        _ => (item.unsigned().map(|number| number.to_string()))
            .or(item.signed().map(|number| number.to_string()))
            .or(item.boolean().map(|flag| flag.to_string()))?,
    };
    Some(text.into_bytes().into())
}

/// Writes the header block of a client's message.
pub fn headers_of(message: &Sections, block: &mut Vec<u8>) -> Result<(), Fault> {
    let standard = [
        (MESSAGE_ID, message.message_id),
        (CORRELATION_ID, message.correlation_id),
        (CONTENT_TYPE, message.content_type),
    ];
    let standard = standard.map(|(name, value)| (name.as_bytes(), value));
    for (name, value) in
        standard.into_iter().chain(message.properties()).filter(|(_, value)| !value.is_null())
    {
        let name = str::from_utf8(name).ok().filter(|name| !name.contains([':', '\r', '\n']));
        let value = text_of(value).filter(|text| memchr::memchr2(b'\r', b'\n', text).is_none());
        let expected =
            "a property must be one line of text, a number or a boolean, with no colon in its name";
        let (name, value) =
            name.zip(value).ok_or_else(|| Fault::new(Condition::InvalidField, expected))?;
        headers::append(block, name, &value);
    }
    if message.durable {
        headers::append(block, DELIVERY_MODE, b"persistent");
    }
    Ok(())
}

pub fn is_persistent(block: &[u8]) -> bool {
    headers::Instructions::read(block, true).is_ok_and(|asked| asked.persistent)
}

/// Writes a delivery for a client. `extra` is a header that the listener adds.
pub fn write(message: Message<'_>, extra: Option<(&str, &str)>, out: &mut Vec<u8>) {
    let lines = || headers::lines(message.headers).chain(extra);
    let header = |wanted: &str| {
        lines().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    };
    let text = |name| header(name).map_or(Put::Null, |value| Put::String(value.as_bytes()));
    if is_persistent(message.headers) {
        Put::Composite(section::HEADER, &[Put::Bool(true)]).write(out);
    }
    let reply_to =
        if message.reply.is_empty() { text(REPLY_TO) } else { Put::String(message.reply) };
    let content_type =
        header(CONTENT_TYPE).filter(|value| value.is_ascii()).map_or(Put::Null, Put::Symbol);
    // Clients decode strings strictly, and a subject need not be UTF-8.
    let subject = String::from_utf8_lossy(message.subject);
    let subject = Put::String(subject.as_bytes());
    let standard = [
        text(MESSAGE_ID),
        Put::Null,
        subject,
        subject,
        reply_to,
        text(CORRELATION_ID),
        content_type,
    ];
    Put::Composite(section::PROPERTIES, &standard).write(out);

    let placed = [MESSAGE_ID, CORRELATION_ID, CONTENT_TYPE, DELIVERY_MODE, REPLY_TO];
    let mut others: Vec<_> = lines()
        .filter(|(name, _)| !placed.iter().any(|other| name.eq_ignore_ascii_case(other)))
        .collect();
    // A map may not repeat a key, so the first value stands.
    others.sort_by_key(|(name, _)| *name);
    others.dedup_by_key(|(name, _)| *name);
    if !others.is_empty() {
        put_properties(
            out,
            others.iter().map(|(name, value)| (name.as_bytes(), Put::String(value.as_bytes()))),
        );
    }
    put_descriptor(out, section::DATA);
    Put::Binary(message.payload).write(out);
}

/// Whose the broker's own reply is. It travels as the request's reply subject, which nobody but
/// this connection hears.
#[derive(Debug, PartialEq)]
pub enum Asker {
    /// A persistent message, which is settled once it is on disk.
    Delivery {
        link: u64,
        delivery: u32,
    },
    Client {
        correlation_id: Vec<u8>,
        reply_to: Vec<u8>,
    },
}

impl Asker {
    /// The asker of a request that the broker answers, if `subject` is one.
    pub fn of_request(subject: &[u8], message: &Sections) -> Option<Self> {
        let is_request = ["$GET.", "$CACHE.", "$TICKWELL."]
            .iter()
            .any(|prefix| subject.starts_with(prefix.as_bytes()));
        let reply_to = message.reply_to.filter(|_| is_request)?.to_vec();
        let id = text_of(message.correlation_id).or_else(|| text_of(message.message_id));
        Some(Self::Client { correlation_id: id.unwrap_or_default().into(), reply_to })
    }

    pub fn to_subject(&self) -> Vec<u8> {
        match self {
            Self::Delivery { link, delivery } => format!("d{link}.{delivery}").into_bytes(),
            Self::Client { correlation_id, reply_to } => {
                [b"c", BASE64_URL_SAFE_NO_PAD.encode(correlation_id).as_bytes(), b".", reply_to]
                    .concat()
            }
        }
    }

    pub fn from_subject(subject: &[u8]) -> Option<Self> {
        let (first, rest) = str::from_utf8(subject).ok()?.split_once('.')?;
        Some(match first.split_at_checked(1)? {
            ("d", link) => {
                Self::Delivery { link: link.parse().ok()?, delivery: rest.parse().ok()? }
            }
            (_, id) => Self::Client {
                correlation_id: BASE64_URL_SAFE_NO_PAD.decode(id).ok()?,
                reply_to: rest.into(),
            },
        })
    }
}

/// Writes the broker's reply for the client that asked.
pub fn write_reply(reply: Message<'_>, correlation_id: &[u8], out: &mut Vec<u8>) {
    let id = str::from_utf8(correlation_id).ok().filter(|id| !id.is_empty());
    write(reply, id.map(|id| (CORRELATION_ID, id)), out);
}

/// What went wrong, if the broker's confirmation of a persistent message says that anything did.
pub fn fault_in(confirmation: &[u8]) -> Option<Fault> {
    let confirmation: serde_json::Value = serde_json::from_slice(confirmation).unwrap_or_default();
    let text = |name: &str| confirmation["error"][name].as_str().unwrap_or_default();
    let fault =
        || Fault::new(Condition::ResourceLimit, format!("{}: {}", text("code"), text("message")));
    (confirmation["ok"] != true).then(fault)
}
