//! One cached subject that a link follows: what its program believes, and the images that it awaits.

use super::belief::Belief;
use super::envelope::{Carrier, Envelope, Kind, refuse};
use super::fields::FieldList;
use super::request::Source;
use crate::broker::{Connection, Refusal};
use crate::clock::Millis;
use crate::market::binary::topic::from_subject;
use crate::market::header::MsgType;

/// Unanswered requests for one subject. OpenMAMA itself sends three.
const MAX_INBOXES: usize = 8;

pub struct Followed {
    pub source: Source,
    belief: Belief,
    /// What the broker last said. The program's picture stays stale until it is sent a good image.
    pub is_suspect: bool,
    /// The program asked for no initial.
    skips_initial: bool,
    /// Boxed, since every update reads the rest, and few subjects await an image.
    awaited: Option<Box<Awaited>>,
}

#[derive(Default)]
struct Awaited {
    inboxes: Vec<Inbox>,
    /// When the program is told that there is no image.
    deadline: Option<Millis>,
}

struct Inbox {
    name: Vec<u8>,
    wants_recap: bool,
}

impl Followed {
    pub fn new(source: Source, belief: Belief, skips_initial: bool) -> Self {
        Self { source, belief, is_suspect: false, skips_initial, awaited: None }
    }

    /// The bytes that its unanswered requests take.
    pub fn awaited_bytes(&self) -> usize {
        let inboxes = self.awaited.iter().flat_map(|awaited| &awaited.inboxes);
        inboxes.map(|inbox| size_of::<Awaited>() + size_of::<Inbox>() + inbox.name.len()).sum()
    }

    /// Has the next image sent to this inbox.
    pub fn await_image(&mut self, inbox: &[u8], wants_recap: bool) {
        let inboxes = &mut self.awaited.get_or_insert_default().inboxes;
        inboxes.retain(|other| other.name != inbox);
        inboxes.truncate(MAX_INBOXES - 1);
        inboxes.push(Inbox { name: inbox.to_vec(), wants_recap });
    }

    /// Returns false if it has a deadline already, which stands.
    pub fn set_deadline(&mut self, deadline: Millis) -> bool {
        let slot = &mut self.awaited.get_or_insert_default().deadline;
        let is_first = slot.is_none();
        slot.get_or_insert(deadline);
        is_first
    }

    /// Clears the deadline if it is this one, and says whether it was.
    pub fn take_deadline(&mut self, due: Millis) -> bool {
        let awaited = self.awaited.as_mut();
        awaited.and_then(|awaited| awaited.deadline.take_if(|deadline| *deadline == due)).is_some()
    }

    pub fn answer_not_found(&mut self, subject: &[u8], carrier: &mut impl Carrier) {
        for inbox in self.awaited.take().into_iter().flat_map(|awaited| awaited.inboxes) {
            refuse(&inbox.name, subject, &Refusal::NotFound("image"), carrier);
        }
    }

    /// Tells the program that its picture may be wrong, unless it knows.
    pub fn doubt(&mut self, subject: &[u8], carrier: &mut impl Carrier) {
        if let Some(stamps) = self.belief.doubt() {
            let envelope = Envelope { topic: &from_subject(subject), kind: Kind::Publish };
            envelope.send(&FieldList::EMPTY, &stamps, carrier);
        }
    }

    /// Returns false if the program could not take it.
    pub fn send_image(
        &mut self,
        subject: &[u8],
        image: &FieldList,
        connection: &Connection,
        carrier: &mut impl Carrier,
    ) -> bool {
        let topic = &from_subject(subject);
        let is_unwanted = std::mem::take(&mut self.skips_initial) && !self.is_suspect;
        let Some(awaited) = self.awaited.take() else {
            let stamps = self.belief.image(image, self.is_suspect, self.belief.has_image);
            let envelope = Envelope { topic, kind: Kind::Publish };
            return is_unwanted
                || envelope.send_image(image, &stamps, subject, connection, carrier);
        };
        awaited.inboxes.iter().all(|Inbox { name, wants_recap }| {
            let stamps = self.belief.image(image, self.is_suspect, *wants_recap);
            let envelope = Envelope { topic, kind: Kind::Image { inbox: name } };
            envelope.send_image(image, &stamps, subject, connection, carrier)
        })
    }

    /// Returns false if the program could not take it.
    #[inline]
    pub fn send_update(
        &mut self,
        subject: &[u8],
        update: &FieldList,
        carrier: &mut impl Carrier,
    ) -> bool {
        if !update.fits_one_message() {
            return false;
        }
        if matches!(update.msg_type(), Some(MsgType::DELETE | MsgType::EXPIRE)) {
            self.is_suspect = false;
        }
        self.belief.is_stale |= self.is_suspect;
        let stamps = self.belief.update(update);
        Envelope { topic: &from_subject(subject), kind: Kind::Publish }
            .send(update, &stamps, carrier);
        true
    }
}
