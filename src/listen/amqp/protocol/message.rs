//! The sections of a message, as far as the broker has a use for them.

use std::borrow::Cow;

use super::types::{TransactionId, descriptor, flag};
use crate::market::binary::amqp::{
    Item, Malformed, Put, Reader, code, put_counted, put_descriptor, section,
};

#[derive(Debug, PartialEq)]
pub enum Body<'a> {
    /// Data sections, or a string or binary value. An absent or null body is empty.
    Bytes(Cow<'a, [u8]>),
    List(Item<'a>),
    /// Any other value.
    Value(Item<'a>),
    Sequence,
}

pub struct Message<'a> {
    pub durable: bool,
    pub message_id: Item<'a>,
    pub to: Option<&'a [u8]>,
    pub subject: Option<&'a [u8]>,
    pub reply_to: Option<&'a [u8]>,
    pub correlation_id: Item<'a>,
    pub content_type: Item<'a>,
    pub content_encoding: Item<'a>,
    /// The message annotations: a map, or null.
    pub annotations: Item<'a>,
    /// A map whose entries have all been checked, or null.
    properties: Item<'a>,
    pub body: Body<'a>,
}

impl<'a> Message<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (mut sections, mut durable, mut standard) = (Reader(bytes), false, [Item::NULL; 8]);
        let mut annotations = Item::NULL;
        let (mut properties, mut body) = (Item::NULL, None);
        while !sections.0.is_empty() {
            match sections.composite()? {
                (section::HEADER, list) => durable = list.fields::<1>()?[0].boolean() == Some(true),
                (section::MESSAGE_ANNOTATIONS, map) => annotations = map,
                (section::PROPERTIES, list) => standard = list.fields()?,
                (section::APPLICATION_PROPERTIES, map) if !map.is_null() => {
                    map.elements()?.try_for_each(|item| item.map(drop))?;
                    properties = map;
                }
                (section::DATA, data) => match (&mut body, data.bytes().ok_or(Malformed)?) {
                    (Some(Body::Bytes(earlier)), more) => earlier.to_mut().extend_from_slice(more),
                    (_, first) => body = Some(Body::Bytes(first.into())),
                },
                (section::VALUE, list) if list.is_list() => body = Some(Body::List(list)),
                (section::VALUE, value) if !value.is_null() => {
                    body = Some(
                        value.bytes().map_or(Body::Value(value), |bytes| Body::Bytes(bytes.into())),
                    );
                }
                (section::SEQUENCE, _) => body = Some(Body::Sequence),
                _ => {}
            }
        }
        let [message_id, _, to, subject, reply_to, correlation_id, content_type, content_encoding] =
            standard;
        let [to, subject, reply_to] = [to, subject, reply_to].map(Item::bytes);
        let body = body.unwrap_or(Body::Bytes(Cow::default()));
        Ok(Self {
            durable,
            message_id,
            to,
            subject,
            reply_to,
            correlation_id,
            content_type,
            content_encoding,
            annotations,
            properties,
            body,
        })
    }

    /// The application properties.
    pub fn properties(&self) -> impl Iterator<Item = (&'a [u8], Item<'a>)> + use<'a> {
        self.properties.entries()
    }
}

/// What a message to the transaction coordinator asks for.
#[derive(Debug, PartialEq, Eq)]
pub enum Control {
    /// With a global id, the transaction would be part of a distributed one.
    Declare {
        has_global_id: bool,
    },
    Discharge {
        id: TransactionId,
        fail: bool,
    },
}

impl Control {
    pub fn read(message: &Message) -> Result<Self, Malformed> {
        let Body::Value(value) = message.body else { return Err(Malformed) };
        let (descriptor, list) = value.composite()?;
        let [id, fail] = list.fields()?;
        match descriptor {
            descriptor::DECLARE => Ok(Self::Declare { has_global_id: !id.is_null() }),
            descriptor::DISCHARGE => {
                Ok(Self::Discharge { id: TransactionId::read(id), fail: flag(fail) })
            }
            _ => Err(Malformed),
        }
    }
}

/// Writes a section of application properties.
pub fn put_properties<'a>(
    out: &mut Vec<u8>,
    properties: impl IntoIterator<Item = (&'a [u8], Put<'a>)>,
) {
    put_descriptor(out, section::APPLICATION_PROPERTIES);
    out.push(code::MAP32);
    put_counted(out, |out| {
        properties.into_iter().fold(0, |count, (key, value)| {
            Put::String(key).write(out);
            value.write(out);
            count + 2
        })
    });
}
