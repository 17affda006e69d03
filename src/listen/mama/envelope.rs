//! What is around an OpenMAMA payload, whichever bridge carries it.

use serde_json::json;

use super::belief::header;
use super::fields::{FieldList, Stamp};
use crate::broker::{Connection, Counter, Refusal};
use crate::market::field::Key;
use crate::market::header::{MsgType, Status};
use crate::market::known;
use crate::subject;

/// OpenMAMA copies topics and inbox names into buffers of this size.
pub const MAX_TOPIC_LEN: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind<'a> {
    Publish,
    /// `reply_to` is the address of the link that the reply is for.
    Request {
        inbox: &'a [u8],
        reply_to: &'a [u8],
    },
    /// A message for this inbox alone.
    Reply {
        inbox: &'a [u8],
    },
    /// The image of a subscription that asked from this inbox. The topic's updates build on it.
    Image {
        inbox: &'a [u8],
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope<'a> {
    /// For a reply, what it is about, as far as that is known.
    pub topic: &'a [u8],
    pub kind: Kind<'a>,
}

/// The way to one link of a program, in its bridge's protocol.
pub trait Carrier {
    /// Whether one more message would go out at once.
    fn has_room(&mut self) -> bool;

    /// Whether so much waits for the program that its further requests must be turned away.
    fn is_full(&self) -> bool;

    /// Sends a message, now or when there is room. `fields` writes its qpidmsg list.
    fn send(&mut self, envelope: Envelope<'_>, fields: impl FnOnce(&mut Vec<u8>));
}

impl Envelope<'_> {
    /// Sends a list that fits one message.
    #[inline]
    pub(super) fn send(self, list: &FieldList, stamps: &[Stamp], carrier: &mut impl Carrier) {
        carrier.send(self, |out| list.write(stamps, out));
    }

    /// Sends an image of `subject`, in parts if it is a deep book. Returns false if the program
    /// could not take it.
    pub(super) fn send_image(
        self,
        image: &FieldList,
        stamps: &[Stamp],
        subject: &[u8],
        connection: &Connection,
        carrier: &mut impl Carrier,
    ) -> bool {
        if image.fits_one_message() {
            self.send(image, stamps, carrier);
            return true;
        }
        let is_book = image.msg_type().is_some_and(MsgType::is_book);
        let Some(cache) = connection.shared.caches.holding(subject).filter(|_| is_book) else {
            return false;
        };
        let level_count_fid = cache.dictionary(subject).fid(Key::known(known::NUM_LEVELS));
        let Some(parts) = image.write_parts(stamps, level_count_fid) else { return false };
        for part in parts {
            carrier.send(self, |out| out.extend(part));
        }
        true
    }
}

/// Answers a request with the error that OpenMAMA reports to its program.
pub fn refuse(inbox: &[u8], subject: &[u8], refusal: &Refusal, carrier: &mut impl Carrier) {
    let stamps = match refusal {
        Refusal::NotPermitted => header(MsgType::NOT_PERMISSIONED, Status::NOT_PERMISSIONED),
        Refusal::BadSubject => header(MsgType::NOT_FOUND, Status::BAD_SYMBOL),
        Refusal::Limit(_) | Refusal::TooManySubscriptions => {
            header(MsgType::MISC, Status::BANDWIDTH_EXCEEDED)
        }
        _ => header(MsgType::NOT_FOUND, Status::NOT_FOUND),
    };
    Envelope { topic: subject, kind: Kind::Reply { inbox } }.send(
        &FieldList::EMPTY,
        &stamps,
        carrier,
    );
}

/// Counts a message that is withheld because OpenMAMA could not read it.
pub fn count_unfit(connection: &Connection, subject: &[u8]) {
    let detail = || json!({"connection": connection.id, "subject": subject::text(subject)});
    connection.shared.monitor.add(Counter::Dropped, 1);
    connection.shared.monitor.limit("openmama_message", detail);
}
