//! A message that a JMS link sends.

use std::borrow::Cow;

use super::{annotation, body};
use crate::broker::headers;
use crate::broker::original::{self, Original};
use crate::clock::Millis;
use crate::listen::amqp::destination::Kind;
use crate::listen::amqp::ordinary;
use crate::listen::amqp::protocol::{Condition, Fault, Message as Sections};
use crate::market::binary::amqp::{Item, Malformed, Reader, section};

/// The kind of destination that a message on a link with no address names, if it is a JMS message.
pub fn destination_of(message: &Sections) -> Option<Kind> {
    message.annotations.get(annotation::DESTINATION).map(kind_in)
}

fn kind_in(annotation: Item) -> Kind {
    Kind::of_number(annotation.bits())
}

/// The subject of its `JMSReplyTo`, which is of the kind `default` unless the message says so.
pub fn reply_subject_of<'a>(message: &Sections<'a>, default: Kind) -> Option<Cow<'a, [u8]>> {
    let kind = message.annotations.get(annotation::REPLY_TO).map_or(default, kind_in);
    message.reply_to.map(|name| kind.subject(name))
}

/// Fills `headers` and `payload` from a message's `bytes`. `now` is the time since the Unix epoch.
pub fn read(
    bytes: &[u8],
    message: &Sections,
    client_id: &[u8],
    now: Millis,
    headers: &mut Vec<u8>,
    payload: &mut Vec<u8>,
) -> Result<(), Fault> {
    let mut original = Original { client_id, ..Original::EMPTY };
    let mut body = Vec::new();
    let mut sections = Reader(bytes);
    while !sections.0.is_empty() {
        match sections.composite()? {
            (section::HEADER, list) => original.header = list,
            (section::MESSAGE_ANNOTATIONS, map) => original.annotations = map,
            (section::PROPERTIES, list) => original.properties = list,
            (section::APPLICATION_PROPERTIES, map) => original.application_properties = map,
            (section::FOOTER, map) => original.footer = map,
            (kind, value) if body::is_body(kind) => body.push((kind, value)),
            _ => {}
        }
    }
    if !original.is_sound() {
        return Err(Malformed.into());
    }
    let is_later = |time: Item| time.bits() as i64 > now as i64;
    let has_delay = |name| original.annotations.get(name).is_some_and(|delay| delay.bits() > 0);
    if original.annotations.get(annotation::DELIVERY_TIME).is_some_and(is_later)
        || has_delay(annotation::DELIVERY_DELAY)
    {
        return Err(Fault::new(Condition::NotImplemented, "a delivery delay is not supported"));
    }
    if let Some(time_to_live) = time_to_live(&original, now) {
        headers::append(headers, "Nats-TTL", format!("{time_to_live}ms").as_bytes());
    }
    // What no header can hold is in the original alone.
    for (name, value) in ordinary::header_values(message) {
        let is_forwarded = original::is_reserved(name) && !name.contains(&b'-');
        if !is_forwarded && let Some((name, value)) = ordinary::as_header(name, value) {
            headers::append(headers, name, &value);
        }
    }
    if message.durable {
        headers::append(headers, ordinary::DELIVERY_MODE, b"persistent");
    }
    let note = body::to_payload(&body, payload);
    Original { body: &note, ..original }.append_to(headers);
    Ok(())
}

/// The header's own figure is preferred, since it does not depend on the client's clock.
fn time_to_live(original: &Original, now: Millis) -> Option<Millis> {
    let in_header = original.header.fields().ok().and_then(|[_, _, ttl]| ttl.unsigned());
    in_header.filter(|&ttl| ttl > 0).or_else(|| {
        let [.., expiry] = original.properties.fields::<9>().ok()?;
        (expiry.bits() > 0).then(|| expiry.bits().saturating_sub(now).max(1))
    })
}
