//! A message for a JMS link.

use super::{annotation, body};
use crate::broker::original::{self, Original};
use crate::broker::{Message, headers};
use crate::listen::amqp::destination::Kind;
use crate::listen::amqp::ordinary::{
    self, CONTENT_ENCODING, CONTENT_TYPE, CORRELATION_ID, DELIVERY_MODE, MESSAGE_ID, REPLY_TO,
};
use crate::listen::amqp::protocol::put_properties;
use crate::market::binary::amqp::{Item, Put, code, put_descriptor, section};

const BYTES_MESSAGE: u8 = 3;
const TEXT_MESSAGE: u8 = 5;

/// Writes a delivery. `delivery_count` is the number of earlier ones that failed.
pub fn write(message: Message<'_>, delivery_count: u32, out: &mut Vec<u8>) {
    let start = out.len();
    let mut buffer = Vec::new();
    let original = Original::find(message.headers, &mut buffer);
    if original
        .and_then(|original| write_original(&original, message, delivery_count, out))
        .is_none()
    {
        out.truncate(start);
        write_other(message, delivery_count, out);
    }
}

/// `None` if the payload is no longer the one that was sent.
fn write_original(
    original: &Original,
    message: Message<'_>,
    delivery_count: u32,
    out: &mut Vec<u8>,
) -> Option<()> {
    let header = original.header.fields().unwrap_or([Item::NULL; 3]);
    let [durable, priority, time_to_live] = header.map(Put::Item);
    let header = [durable, priority, time_to_live, Put::Null, Put::Uint(delivery_count)];
    Put::Composite(section::HEADER, &header).write(out);
    put_section(section::MESSAGE_ANNOTATIONS, original.annotations, out);
    put_section(section::PROPERTIES, original.properties, out);

    // A property with one of the broker's names comes from the broker's header, or not at all.
    let added = properties_of(message.headers, |name| original::is_reserved(name.as_bytes()));
    let added = added.iter().map(|(name, value)| (name.as_bytes(), Put::String(value.as_bytes())));
    let sent = original.application_properties.entries();
    let sent = sent.filter(|(name, _)| !original::is_reserved(name));
    let mut properties = sent.map(|(name, value)| (name, Put::Item(value))).chain(added).peekable();
    if properties.peek().is_some() {
        put_properties(out, properties);
    }
    body::restore(original.body, message.payload, out)?;
    put_section(section::FOOTER, original.footer, out);
    Some(())
}

fn put_section(kind: u8, value: Item, out: &mut Vec<u8>) {
    if !value.is_null() {
        put_descriptor(out, kind);
        value.write(out);
    }
}

/// The `wanted` headers, under their names as properties. Of two with one name, the first stands.
fn properties_of(block: &[u8], wanted: impl Fn(&str) -> bool) -> Vec<(String, &str)> {
    let lines = headers::lines(block).filter(|(name, _)| wanted(name));
    let mut properties: Vec<_> =
        lines.filter_map(|(name, value)| Some((original::property_name(name)?, value))).collect();
    properties.sort_by(|(left, _), (right, _)| left.cmp(right));
    properties.dedup_by(|(left, _), (right, _)| left == right);
    properties
}

/// Writes a message that no JMS link sent, or that the broker made.
fn write_other(message: Message<'_>, delivery_count: u32, out: &mut Vec<u8>) {
    let header = |name| headers::get(message.headers, name);
    let text = |name| header(name).map_or(Put::Null, |value| Put::String(value.as_bytes()));
    let symbol =
        |name| header(name).filter(|value| value.is_ascii()).map_or(Put::Null, Put::Symbol);
    ordinary::put_header(message.headers, delivery_count, out);

    let is_text =
        header(CONTENT_ENCODING).is_none() && is_text(message.payload, header(CONTENT_TYPE));
    let (kind, name) = Kind::of_subject(message.subject);
    let reply = Some(message.reply).filter(|reply| !reply.is_empty());
    let reply_to = reply.or(header(REPLY_TO).map(str::as_bytes)).map(Kind::of_subject);
    let message_type = [if is_text { TEXT_MESSAGE } else { BYTES_MESSAGE }];
    let kinds = [kind, reply_to.map_or(kind, |(kind, _)| kind)].map(|kind| [kind as u8]);
    let byte = |body| Put::Item(Item { code: code::BYTE, body });
    let annotations = [
        Put::Symbol(annotation::MESSAGE_TYPE),
        byte(&message_type),
        Put::Symbol(annotation::DESTINATION),
        byte(&kinds[0]),
        Put::Symbol(annotation::REPLY_TO),
        byte(&kinds[1]),
    ];
    put_descriptor(out, section::MESSAGE_ANNOTATIONS);
    Put::Map(&annotations[..if reply_to.is_some() { 6 } else { 4 }]).write(out);

    let standard = [
        text(MESSAGE_ID),
        Put::Null,
        Put::String(name),
        Put::Null,
        reply_to.map_or(Put::Null, |(_, name)| Put::String(name)),
        text(CORRELATION_ID),
        symbol(CONTENT_TYPE),
        symbol(CONTENT_ENCODING),
    ];
    Put::Composite(section::PROPERTIES, &standard).write(out);

    let placed = [MESSAGE_ID, CORRELATION_ID, DELIVERY_MODE, REPLY_TO, original::HEADER];
    let others = properties_of(message.headers, |name| {
        !placed.iter().any(|other| name.eq_ignore_ascii_case(other))
    });
    if !others.is_empty() {
        put_properties(
            out,
            others.iter().map(|(name, value)| (name.as_bytes(), Put::String(value.as_bytes()))),
        );
    }
    put_descriptor(out, if is_text { section::VALUE } else { section::DATA });
    if is_text { Put::String(message.payload) } else { Put::Binary(message.payload) }.write(out);
}

/// Whether a payload is JSON, or other text by its content type.
fn is_text(payload: &[u8], content_type: Option<&str>) -> bool {
    let content_type = content_type.unwrap_or_default().to_ascii_lowercase();
    let is_textual = matches!(payload.trim_ascii_start().first(), Some(b'{' | b'['))
        || content_type.starts_with("text/")
        || content_type.contains("json");
    is_textual && content_type != "application/octet-stream" && str::from_utf8(payload).is_ok()
}
