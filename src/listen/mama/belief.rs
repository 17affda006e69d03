//! What an OpenMAMA program believes about one subject, and the header that keeps that belief true.
//!
//! OpenMAMA judges quality for itself, by types, statuses and numbers:
//! - It drops a message that has no status, and a book update that has no new number.
//! - Any recap restores its quality to OK, even one marked stale. An initial marked stale does not.
//! - Any update with status OK and the next number restores it too, as does any new sender.

use smallvec::SmallVec;

use super::fields::{self, FieldList, Stamp};
use crate::market::binary::amqp::Put;
use crate::market::header::{MsgType, Status};

pub type Stamps = SmallVec<[Stamp<'static>; 4]>;

#[derive(Debug, Default)]
pub struct Belief {
    pub has_image: bool,
    /// The program has been told not to trust its picture. Only a good image ends this.
    pub is_stale: bool,
    /// The last number that the program was sent, and the last that the publisher gave.
    sent_seq: u32,
    published_seq: u32,
    sender: u64,
}

pub fn header(msg_type: MsgType, status: Status) -> Stamps {
    [(fields::MSG_TYPE, Put::Ubyte(msg_type.0)), (fields::MSG_STATUS, Put::Ubyte(status.0))]
        .into_iter()
        .collect()
}

/// The header of an image. `as_recap` says that the program has had one before.
pub fn image_header(image: &FieldList, is_suspect: bool, as_recap: bool) -> Stamps {
    let msg_type = match (image.msg_type().is_some_and(MsgType::is_book), as_recap && !is_suspect) {
        (false, false) => MsgType::INITIAL,
        (false, true) => MsgType::RECAP,
        (true, false) => MsgType::BOOK_INITIAL,
        (true, true) => MsgType::BOOK_RECAP,
    };
    let mut stamps = header(msg_type, if is_suspect { Status::POSSIBLY_STALE } else { Status::OK });
    // Programs read the number without looking whether there is one.
    if image.number(fields::SEQ_NUM).is_none() {
        stamps.push((fields::SEQ_NUM, Put::Uint(0)));
    }
    stamps
}

impl Belief {
    /// That of a program which has lost its connection, and has been told so by its bridge.
    pub fn after_disconnection() -> Self {
        Self { has_image: true, is_stale: true, ..Self::default() }
    }

    pub fn image(&mut self, image: &FieldList, is_suspect: bool, as_recap: bool) -> Stamps {
        let mut stamps = image_header(image, is_suspect, as_recap);
        let sender = image.number(fields::SENDER_ID).unwrap_or(0);
        // A new sender would restore the quality. OpenMAMA takes 0 for none.
        let hides_sender = is_suspect && self.has_image && sender != self.sender;
        if hides_sender {
            stamps.push((fields::SENDER_ID, Put::Ulong(0)));
        }
        self.sender = if hides_sender { 0 } else { sender };
        self.has_image |= image.is_last_part();
        self.is_stale = is_suspect;
        self.published_seq = image.number(fields::SEQ_NUM).unwrap_or(0) as u32;
        self.sent_seq = self.published_seq;
        stamps
    }

    /// The broker vouches that nothing is missing unless it has said so. Where the publisher's
    /// numbers would make the program think otherwise, it gets numbers that follow on.
    #[inline]
    pub fn update(&mut self, update: &FieldList) -> Stamps {
        let mut stamps = Stamps::new();
        let msg_type = update.msg_type();
        if matches!(msg_type, Some(MsgType::DELETE | MsgType::EXPIRE)) {
            *self = Self::default();
        }
        if self.is_stale {
            stamps.push((fields::MSG_STATUS, Put::Ubyte(Status::STALE.0)));
            if update.number(fields::SENDER_ID).is_some_and(|sender| sender != self.sender) {
                stamps.push((fields::SENDER_ID, Put::Ulong(self.sender)));
            }
            return stamps;
        }
        if update.status().is_none() {
            stamps.push((fields::MSG_STATUS, Put::Ubyte(Status::OK.0)));
        }
        if self.has_image {
            let published = update.number(fields::SEQ_NUM).unwrap_or(0) as u32;
            let count = update
                .number(fields::CONFLATE_COUNT)
                .filter(|_| msg_type != Some(MsgType::BOOK_UPDATE));
            let is_repeat = published != 0
                && published == self.published_seq
                && msg_type != Some(MsgType::BOOK_UPDATE);
            if !is_repeat {
                self.sent_seq =
                    self.sent_seq.wrapping_add(count.map_or(1, |count| count as u16).into());
            }
            self.published_seq = published;
            if published != self.sent_seq {
                stamps.push((fields::SEQ_NUM, Put::Uint(self.sent_seq)));
            }
        }
        stamps
    }

    /// The message that tells the program that its picture may be wrong, unless it knows.
    pub fn doubt(&mut self) -> Option<Stamps> {
        if !self.has_image || std::mem::replace(&mut self.is_stale, true) {
            return None;
        }
        let mut stamps = header(MsgType::MISC, Status::POSSIBLY_STALE);
        // With no number it would count as 0, and so as a mere duplicate of an image numbered 0.
        if self.sent_seq == 0 {
            stamps.push((fields::SEQ_NUM, Put::Uint(u32::MAX)));
        }
        Some(stamps)
    }
}
