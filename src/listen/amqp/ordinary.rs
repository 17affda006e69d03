//! Messages of ordinary AMQP clients, to and from the broker's.
//!
//! Application properties are headers, and so are the standard properties that have no better place.

use std::borrow::Cow;

use super::protocol::{Condition, Fault, Message as Sections, put_properties};
use crate::broker::{Message, headers, original};
use crate::market::binary::amqp::{Item, Put, code, put_descriptor, section};

pub const MESSAGE_ID: &str = "Message-Id";
pub const CORRELATION_ID: &str = "Correlation-Id";
pub const CONTENT_TYPE: &str = "Content-Type";
pub const CONTENT_ENCODING: &str = "Content-Encoding";
pub const DELIVERY_MODE: &str = "Delivery-Mode";
pub const REPLY_TO: &str = "Reply-To";

/// A scalar as the text of a header.
pub fn text_of(item: Item<'_>) -> Option<Cow<'_, [u8]>> {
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

/// The properties of a client's message that become headers, under their names as such.
pub fn header_values<'a>(
    message: &Sections<'a>,
) -> impl Iterator<Item = (&'a [u8], Item<'a>)> + use<'a> {
    let standard = [
        (MESSAGE_ID, message.message_id),
        (CORRELATION_ID, message.correlation_id),
        (CONTENT_TYPE, message.content_type),
        (CONTENT_ENCODING, message.content_encoding),
    ];
    let standard = standard.map(|(name, value)| (name.as_bytes(), value));
    standard.into_iter().chain(message.properties()).filter(|(_, value)| !value.is_null())
}

/// A property as a header's name and value, if a header can hold it.
pub fn as_header<'a>(name: &'a [u8], value: Item<'a>) -> Option<(&'a str, Cow<'a, [u8]>)> {
    let is_name = |name: &&str| {
        !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':')
            && !name.eq_ignore_ascii_case(original::HEADER)
    };
    let is_line = |text: &Cow<[u8]>| {
        memchr::memchr2(b'\r', b'\n', text).is_none() && str::from_utf8(text).is_ok()
    };
    str::from_utf8(name).ok().filter(is_name).zip(text_of(value).filter(is_line))
}

/// Writes the header block of a client's message.
pub fn headers_of(message: &Sections, block: &mut Vec<u8>) -> Result<(), Fault> {
    for (name, value) in header_values(message) {
        let expected = "a property must be one line of text, a number or a boolean, \
            with no colon or space in its name";
        let (name, value) =
            as_header(name, value).ok_or_else(|| Fault::new(Condition::InvalidField, expected))?;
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

/// Writes the header section of a delivery, unless it would hold only defaults.
pub fn put_header(block: &[u8], delivery_count: u32, out: &mut Vec<u8>) {
    let durable = is_persistent(block);
    if durable || delivery_count > 0 {
        let fields =
            [Put::Bool(durable), Put::Null, Put::Null, Put::Null, Put::Uint(delivery_count)];
        Put::Composite(section::HEADER, &fields).write(out);
    }
}

/// Writes a delivery. `delivery_count` is the number of earlier ones that failed.
pub fn write(message: Message<'_>, delivery_count: u32, out: &mut Vec<u8>) {
    let deliveries = (delivery_count > 0).then(|| (u64::from(delivery_count) + 1).to_string());
    let repeat = deliveries
        .as_deref()
        .map(|count| [("Tickwell-Redelivered", "true"), ("Tickwell-Deliveries", count)]);
    let lines = || headers::lines(message.headers).chain(repeat.into_iter().flatten());
    let header = |wanted: &str| {
        lines().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    };
    let text = |name| header(name).map_or(Put::Null, |value| Put::String(value.as_bytes()));
    put_header(message.headers, delivery_count, out);
    let reply_to =
        if message.reply.is_empty() { text(REPLY_TO) } else { Put::String(message.reply) };
    let symbol =
        |name| header(name).filter(|value| value.is_ascii()).map_or(Put::Null, Put::Symbol);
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
        symbol(CONTENT_TYPE),
        symbol(CONTENT_ENCODING),
    ];
    Put::Composite(section::PROPERTIES, &standard).write(out);

    let placed = [
        MESSAGE_ID,
        CORRELATION_ID,
        CONTENT_TYPE,
        CONTENT_ENCODING,
        DELIVERY_MODE,
        REPLY_TO,
        original::HEADER,
    ];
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
