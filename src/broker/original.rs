//! What a JMS message holds beyond a payload and text headers, kept in one more header.
//!
//! ```text
//! Jms-Original: base64 of an AMQP list
//!     version: ubyte | client id: string | body: the listener's own note of its form
//!     header: list | message annotations: map | properties: list | application properties: map | footer: map
//! ```
//!
//! The last five are the values of the message's own sections, or null. The journal stores this
//! header, so a change needs a new version. Any client can forge it: it grants nothing.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;

use super::headers;
use crate::market::binary::amqp::{Item, Put, Reader};

pub const HEADER: &str = "Jms-Original";
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Original<'a> {
    /// That of the connection that sent it.
    pub client_id: &'a [u8],
    pub body: &'a [u8],
    pub header: Item<'a>,
    pub annotations: Item<'a>,
    pub properties: Item<'a>,
    pub application_properties: Item<'a>,
    pub footer: Item<'a>,
}

impl<'a> Original<'a> {
    pub const EMPTY: Self = Self {
        client_id: &[],
        body: &[],
        header: Item::NULL,
        annotations: Item::NULL,
        properties: Item::NULL,
        application_properties: Item::NULL,
        footer: Item::NULL,
    };

    pub fn append_to(&self, block: &mut Vec<u8>) {
        let mut bytes = Vec::with_capacity(512);
        Put::List(&[
            Put::Ubyte(VERSION),
            Put::String(self.client_id),
            Put::Binary(self.body),
            Put::Item(self.header),
            Put::Item(self.annotations),
            Put::Item(self.properties),
            Put::Item(self.application_properties),
            Put::Item(self.footer),
        ])
        .write(&mut bytes);
        headers::append(block, HEADER, BASE64_STANDARD_NO_PAD.encode(bytes).as_bytes());
    }

    /// Reads it from a header block into `buffer`. `None` if it is absent or unsound.
    pub fn find(block: &[u8], buffer: &'a mut Vec<u8>) -> Option<Self> {
        buffer.clear();
        BASE64_STANDARD_NO_PAD.decode_vec(headers::get(block, HEADER)?, buffer).ok()?;
        let [version, client_id, body, sections @ ..] =
            Reader(buffer).item().ok()?.fields::<8>().ok()?;
        let [header, annotations, properties, application_properties, footer] = sections;
        let original = Self {
            client_id: client_id.bytes()?,
            body: body.bytes()?,
            header,
            annotations,
            properties,
            application_properties,
            footer,
        };
        (version.unsigned() == Some(VERSION.into()) && original.is_sound()).then_some(original)
    }

    /// Whether each section is absent, or is of its kind and can be read to its end.
    pub fn is_sound(&self) -> bool {
        let is_whole =
            |section: Item| section.elements().is_ok_and(|mut all| all.all(|item| item.is_ok()));
        let lists = [self.header, self.properties];
        let maps = [self.annotations, self.application_properties, self.footer];
        lists.into_iter().all(|list| list.is_null() || (list.is_list() && is_whole(list)))
            && maps.into_iter().all(|map| map.is_null() || (map.is_map() && is_whole(map)))
    }
}

/// The name of a header as a JMS property, which must be a Java identifier. `None` for a name that
/// would pass for one of the broker's own without being it.
pub fn property_name(header: &str) -> Option<String> {
    let is_genuine = header.as_bytes().get("Tickwell".len()) == Some(&b'-');
    (is_genuine || !is_reserved(header.as_bytes())).then(|| header.replace('-', "_"))
}

/// Whether only the broker may give a message a property of this name.
pub fn is_reserved(property: &[u8]) -> bool {
    let start = property.split_at_checked("Tickwell".len());
    start.is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(b"Tickwell") && matches!(rest.first(), Some(b'-' | b'_'))
    })
}
