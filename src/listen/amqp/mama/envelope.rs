//! The AMQP message around an OpenMAMA payload. The broker builds each afresh: a foreign one could
//! stop the client's receiving thread for good, and the client's own holds its password.

use serde_json::json;

use super::address;
use super::fields::{FieldList, Stamp};
use super::picture::header;
use crate::broker::{Connection, Counter, Refusal};
use crate::listen::amqp::outlet::Outlet;
use crate::listen::amqp::protocol::{Condition, Fault, Message, Settlement, put_properties};
use crate::market::binary::amqp::{Put, put_descriptor, section};
use crate::market::field::Key;
use crate::market::header::{MsgType, Status};
use crate::market::known;

/// The client copies subjects and inbox names into buffers of this size.
pub const MAX_TOPIC_LEN: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind<'a> {
    Publish,
    /// `reply_to` is a link address when read, and a whole URL when written.
    Request {
        inbox: &'a [u8],
        reply_to: &'a [u8],
    },
    Reply {
        from: &'a [u8],
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope<'a> {
    /// For a reply, the inbox.
    pub topic: &'a [u8],
    pub kind: Kind<'a>,
}

impl<'a> Envelope<'a> {
    /// `None` for a message that is not OpenMAMA's.
    pub fn read(message: &Message<'a>) -> Option<Result<Self, Fault>> {
        let property = |name: &[u8]| {
            message.properties().find(|(key, _)| *key == name).map(|(_, value)| value)
        };
        let text = |name| property(name)?.bytes();
        let kind = property(b"MAMAT")?;
        let kind = match kind.unsigned().or_else(|| kind.signed()?.try_into().ok()) {
            Some(0) => Some(Kind::Publish),
            Some(1) => text(b"MAMAI")
                .filter(|inbox| inbox.len() <= MAX_TOPIC_LEN)
                .zip(text(b"MAMAR"))
                .map(|(inbox, url)| Kind::Request { inbox, reply_to: address::in_url(url) }),
            Some(2) => Some(Kind::Reply { from: text(b"MAMAS").unwrap_or_default() }),
            _ => None,
        };
        let envelope = message.subject.zip(kind).map(|(topic, kind)| Self { topic, kind });
        let expected =
            "an OpenMAMA message needs a subject, and MAMAT 0, 2, or 1 with MAMAI and MAMAR";
        Some(envelope.ok_or_else(|| Fault::new(Condition::InvalidField, expected)))
    }

    pub fn reply(inbox: &'a [u8], subject: &'a [u8]) -> Self {
        Self {
            topic: inbox,
            kind: Kind::Reply { from: &subject[..subject.len().min(MAX_TOPIC_LEN)] },
        }
    }

    /// Sends a list that fits one message.
    pub fn send(&self, list: &FieldList, stamps: &[Stamp], outlet: &mut Outlet<'_>) {
        outlet.send(Settlement::Settled, |out| {
            self.write(out);
            list.write(stamps, out);
        });
    }

    /// Sends an image, in parts if it is a deep book. Returns false if the client could not take it.
    pub fn send_image(
        &self,
        image: &FieldList,
        stamps: &[Stamp],
        subject: &[u8],
        connection: &Connection,
        outlet: &mut Outlet<'_>,
    ) -> bool {
        if image.fits_one_message() {
            self.send(image, stamps, outlet);
            return true;
        }
        let cache = connection
            .shared
            .caches
            .holding(subject)
            .filter(|_| image.msg_type().is_some_and(MsgType::is_book));
        let level_count_fid =
            cache.map(|cache| cache.dictionary(subject).fid(Key::known(known::NUM_LEVELS)));
        let Some(parts) = level_count_fid.and_then(|fid| image.write_parts(stamps, fid)) else {
            return false;
        };
        for part in parts {
            outlet.send(Settlement::Settled, |out| {
                self.write(out);
                out.extend(part);
            });
        }
        true
    }

    /// Starts a message in `out`. Its list of fields must follow.
    pub fn write(&self, out: &mut Vec<u8>) {
        Put::Composite(
            section::PROPERTIES,
            &[Put::Null, Put::Null, Put::Null, Put::String(self.topic)],
        )
        .write(out);
        // The client looks the keys up in this order, and never backwards.
        let kind = |number| (&b"MAMAT"[..], Put::Ubyte(number));
        match self.kind {
            Kind::Publish => put_properties(out, [kind(0)]),
            Kind::Request { inbox, reply_to } => put_properties(
                out,
                [kind(1), (b"MAMAI", Put::String(inbox)), (b"MAMAR", Put::String(reply_to))],
            ),
            Kind::Reply { from } => put_properties(out, [kind(2), (b"MAMAS", Put::String(from))]),
        }
        put_descriptor(out, section::VALUE);
    }
}

/// Answers a request with the error that the client reports to its application.
pub fn refuse(inbox: &[u8], subject: &[u8], refusal: &Refusal, outlet: &mut Outlet<'_>) {
    let stamps = match refusal {
        Refusal::NotPermitted => header(MsgType::NOT_PERMISSIONED, Status::NOT_PERMISSIONED),
        Refusal::BadSubject => header(MsgType::NOT_FOUND, Status::BAD_SYMBOL),
        Refusal::Limit(_) => header(MsgType::MISC, Status::BANDWIDTH_EXCEEDED),
        _ => header(MsgType::NOT_FOUND, Status::NOT_FOUND),
    };
    Envelope::reply(inbox, subject).send(&FieldList::EMPTY, &stamps, outlet);
}

/// Counts a message that is withheld because a stock client could not read it.
pub fn unfit(connection: &Connection, subject: &[u8]) {
    let detail = || json!({"connection": connection.id, "subject": crate::subject::text(subject)});
    connection.shared.monitor.add(Counter::Dropped, 1);
    connection.shared.monitor.limit("openmama_message", detail);
}
