//! The AMQP message around an OpenMAMA payload. The broker builds each afresh: a foreign one could
//! stop the program's receiving thread for good, and the program's own holds its password.

use super::address;
use crate::listen::amqp::protocol::{Condition, Fault, Message, put_properties};
use crate::listen::amqp::reply_url::ReplyUrl;
use crate::listen::mama::{Envelope, Kind, MAX_TOPIC_LEN};
use crate::market::binary::amqp::{
    Item, Put, Reader, code, put_counted, put_descriptor, put_sized, section,
};

/// How the stock bridge ends the envelope of a published message: the application properties
/// `{"MAMAT": 0}`, and the start of the amqp-value.
const PUBLISHED: &[u8] = b"\0\x53\x74\xd1\0\0\0\x0d\0\0\0\x02\xa1\x05MAMAT\x50\0\0\x53\x77";
const EMPTY_HEADER: &[u8] = b"\0\x53\x70\x45";

/// `None` for a message that is not OpenMAMA's.
pub fn read<'a>(message: &Message<'a>) -> Option<Result<Envelope<'a>, Fault>> {
    let property =
        |name: &[u8]| message.properties().find(|(key, _)| *key == name).map(|(_, value)| value);
    let text = |name| property(name)?.bytes();
    let number = property(b"MAMAT")?;
    let kind = match number.unsigned().or_else(|| number.signed()?.try_into().ok()) {
        Some(0) => Some(Kind::Publish),
        Some(1) => text(b"MAMAI")
            .filter(|inbox| inbox.len() <= MAX_TOPIC_LEN)
            .zip(text(b"MAMAR"))
            .map(|(inbox, url)| Kind::Request { inbox, reply_to: address::in_url(url) }),
        Some(2) => message.subject.map(|inbox| Kind::Reply { inbox }),
        _ => None,
    };
    let envelope = message.subject.zip(kind).map(|(topic, kind)| Envelope { topic, kind });
    let expected = "an OpenMAMA message needs a subject, and MAMAT 0, 2, or 1 with MAMAI and MAMAR";
    Some(envelope.ok_or_else(|| Fault::new(Condition::InvalidField, expected)))
}

/// The topic and the fields of a qpidmsg that is published exactly as the stock bridge does it, and is
/// no request. That is nearly all that it sends, and needs none of the general reading of sections.
#[inline]
pub fn read_published(bytes: &[u8]) -> Option<(&[u8], Item<'_>)> {
    let mut sections = Reader(bytes.strip_prefix(EMPTY_HEADER).unwrap_or(bytes));
    let (section::PROPERTIES, properties) = sections.composite().ok()? else { return None };
    let mut values = Reader(sections.0.strip_prefix(PUBLISHED)?);
    let list = values.item().ok().filter(|list| list.is_list() && values.0.is_empty())?;
    // Four properties: no id, no user, an address, and the topic.
    let mut properties = Reader(match (properties.code, properties.body) {
        (code::LIST8, [4, code::NULL, code::NULL, rest @ ..])
        | (code::LIST32, [0, 0, 0, 4, code::NULL, code::NULL, rest @ ..]) => rest,
        _ => return None,
    });
    properties.item().ok()?;
    let topic = properties.item().ok()?.bytes()?;
    (!topic.starts_with(b"_MD")).then_some((topic, list))
}

/// Starts a message in `out`. Its list of fields must follow.
#[inline]
pub fn write(Envelope { topic, kind }: Envelope<'_>, reply_url: &ReplyUrl, out: &mut Vec<u8>) {
    // The program looks the keys up in this order, and never backwards.
    let of_kind = |number| (&b"MAMAT"[..], Put::Ubyte(number));
    match kind {
        Kind::Publish => {
            put_subject(out, topic);
            return out.extend_from_slice(PUBLISHED);
        }
        Kind::Request { inbox, reply_to } => {
            let url = reply_url.of(reply_to);
            put_subject(out, topic);
            put_properties(
                out,
                [of_kind(1), (b"MAMAI", Put::String(inbox)), (b"MAMAR", Put::String(&url))],
            );
        }
        Kind::Reply { inbox } | Kind::Image { inbox } => {
            let from = &topic[..topic.len().min(MAX_TOPIC_LEN)];
            put_subject(out, inbox);
            put_properties(out, [of_kind(2), (b"MAMAS", Put::String(from))]);
        }
    }
    put_descriptor(out, section::VALUE);
}

/// Writes the properties section, in which the subject is the fourth field.
#[inline]
fn put_subject(out: &mut Vec<u8>, subject: &[u8]) {
    out.extend_from_slice(&[code::DESCRIBED, code::ULONG_SMALL, section::PROPERTIES, code::LIST32]);
    put_counted(out, |out| {
        out.extend_from_slice(&[code::NULL; 3]);
        put_sized(out, code::STRING8, &[subject]);
        4
    });
}

/// Whatever the quick way reads, the general way reads the same.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    use crate::listen::amqp::protocol::Body;

    if let Some((topic, list)) = read_published(bytes) {
        let message = Message::read(bytes).unwrap();
        assert_eq!(read(&message).unwrap().unwrap(), Envelope { topic, kind: Kind::Publish });
        assert_eq!(message.body, Body::List(list));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn published() -> Vec<u8> {
        let properties = b"\0\x53\x73\xc0\x0e\x04\x40\x40\xa1\x02to\xa1\x05A.IBM";
        [EMPTY_HEADER, properties, PUBLISHED, b"\x45"].concat()
    }

    #[test]
    fn the_stock_bridges_envelope_is_read_the_quick_way() {
        assert_eq!(read_published(&published()).unwrap().0, b"A.IBM");
    }

    proptest! {
        #![proptest_config(crate::seeded(4096))]
        #[test]
        fn the_quick_way_agrees_with_the_general_one(place: prop::sample::Index, byte: u8) {
            let mut bytes = published();
            *place.get_mut(&mut bytes) = byte;
            fuzz(&bytes);
        }
    }
}
