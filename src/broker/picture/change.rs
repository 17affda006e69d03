//! A change to one subject, as offered to the sessions that look inside messages.

use std::ops::Range;
use std::sync::Arc;

use crate::broker::headers;
use crate::broker::options::Images;
use crate::broker::record::{Kind, Message, Record};
use crate::cache::{Cache, Decoded, Effect, Image, Outcome, Position, Reason, Serving};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::{MsgType, Stamp, Status};
use crate::store::journal;

pub struct Change<'a> {
    pub subject: &'a [u8],
    /// `None` when the broker made the change itself.
    pub message: Option<Message<'a>>,
    pub decoded: Option<&'a Decoded<'a>>,
    pub dictionary: &'a Arc<Dictionary>,
    pub persistent: bool,
    /// The journal's last position when the message came.
    pub journal_position: journal::Position,
    pub cached: Option<Cached<'a>>,
    pub now: Millis,
}

/// What the cache made of it. The shard stays locked while sessions look.
#[derive(Clone, Copy)]
pub struct Cached<'a> {
    pub cache: &'a Cache,
    pub outcome: &'a Outcome,
    pub position: Option<Position>,
    pub image: Option<&'a Image>,
    /// The encoding of the image, also if it has just been removed.
    pub encoding: Option<Encoding>,
}

/// Where a change's subject is in the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// No cache takes the subject.
    Uncached,
    /// Its cache has no image of it.
    Absent,
    At(Position),
}

/// The message that stands for a change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The published one, converted if need be.
    Message,
    Image,
    /// The published DELETE, or else one that the broker makes.
    Delete,
}

/// What a subscriber that is up to date hears of a change, in this order.
#[derive(Clone, Copy)]
pub struct Telling {
    pub turns_suspect: Option<Reason>,
    pub form: Option<Form>,
    pub recovers: bool,
}

impl Change<'_> {
    #[inline]
    pub fn msg_type(&self) -> Option<MsgType> {
        self.decoded?.header.msg_type
    }

    #[inline]
    pub fn effect(&self) -> Option<Effect> {
        self.cached.map(|cached| cached.outcome.effect)
    }

    #[inline]
    pub fn place(&self) -> Place {
        self.cached
            .map_or(Place::Uncached, |cached| cached.position.map_or(Place::Absent, Place::At))
    }

    /// What a subscriber that takes these `images`, or none, is to hear.
    #[inline]
    pub fn telling(&self, images: Option<Images>) -> Telling {
        let (Some(Cached { outcome, .. }), Some(images)) = (self.cached, images) else {
            let was_held = self.cached.is_some_and(|cached| cached.outcome.was_held);
            let form = self.message.filter(|_| !was_held).map(|_| Form::Message);
            return Telling { turns_suspect: None, form, recovers: false };
        };
        let form = match outcome.effect {
            Effect::Withheld => None,
            Effect::Removed => Some(Form::Delete),
            Effect::Begun => Some(Form::Image),
            Effect::Stored | Effect::Merged if images == Images::Full => Some(Form::Image),
            Effect::Stored | Effect::Merged | Effect::Passed => Some(Form::Message),
        };
        let was_suspect = outcome.suspect_before.is_some();
        Telling {
            turns_suspect: outcome.suspect_after.filter(|_| !was_suspect),
            form,
            recovers: was_suspect && outcome.suspect_after.is_none() && form != Some(Form::Delete),
        }
    }
}

/// The payloads made for one change, so that each is made once however many sessions want it.
#[derive(Default)]
pub struct Renderings {
    made: Vec<(Form, Option<Encoding>, Range<usize>)>,
    pub payloads: Vec<u8>,
    pub packed: Vec<u8>,
    pub headers: Vec<u8>,
    /// Bytes of payload made so far, as a measure of the time taken. Whoever reads it resets it.
    pub bytes_made: usize,
}

impl Renderings {
    #[inline]
    pub fn clear(&mut self) {
        self.made.clear();
        self.payloads.clear();
        self.headers.clear();
    }

    /// The record of an image that no change is about.
    pub fn image<'a>(&'a mut self, cache: &Cache, image: &'a Image, how: Serving) -> Record<'a> {
        self.clear();
        headers::describe(&mut self.headers, image);
        image.serve(how, cache.dictionary(image.subject()), &mut self.packed, &mut self.payloads);
        self.bytes_made += self.payloads.len();
        let message =
            Message { headers: &self.headers, ..Message::new(image.subject(), &self.payloads) };
        Record { kind: Kind::Image, message }
    }

    /// The record of a DELETE that no change is about.
    pub fn delete<'a>(
        &'a mut self,
        subject: &'a [u8],
        format: Option<Encoding>,
        dictionary: &Dictionary,
    ) -> Record<'a> {
        self.clear();
        put_delete(None, format, dictionary, &mut self.payloads);
        Record { kind: Kind::Delete, message: Message::new(subject, &self.payloads) }
    }

    /// The record that stands for `change`.
    #[inline]
    pub fn record<'a>(
        &'a mut self,
        change: &Change<'a>,
        form: Form,
        format: Option<Encoding>,
    ) -> Record<'a> {
        let published = change.message.unwrap_or(Message::new(change.subject, &[]));
        let converts = change.decoded.is_some_and(|d| format.is_some_and(|f| f != d.encoding));
        match form {
            Form::Message if !converts => Record::live(published),
            Form::Message => {
                let payload = self.payload(change, form, format);
                Record::live(Message { payload: &self.payloads[payload], ..published })
            }
            Form::Delete if change.msg_type() == Some(MsgType::DELETE) => {
                let converted = converts.then(|| self.payload(change, Form::Message, format));
                let payload = converted.map_or(published.payload, |range| &self.payloads[range]);
                Record { kind: Kind::Delete, message: Message { payload, ..published } }
            }
            Form::Delete => {
                let payload = self.payload(change, form, format);
                let message = Message::new(change.subject, &self.payloads[payload]);
                Record { kind: Kind::Delete, message }
            }
            Form::Image => {
                let payload = self.payload(change, form, format);
                let bare = Message::new(change.subject, &self.payloads[payload]);
                Record { kind: Kind::Image, message: Message { headers: &self.headers, ..bare } }
            }
        }
    }

    /// Where in `payloads` the one of this form is. It is made if no session has wanted it yet.
    #[inline(never)]
    fn payload(
        &mut self,
        change: &Change<'_>,
        form: Form,
        format: Option<Encoding>,
    ) -> Range<usize> {
        if let Some(made) = self.made.iter().find(|made| (made.0, made.1) == (form, format)) {
            return made.2.clone();
        }
        let start = self.payloads.len();
        self.render(change, form, format);
        let range = start..self.payloads.len();
        self.bytes_made += range.len();
        self.made.push((form, format, range.clone()));
        range
    }

    fn render(&mut self, change: &Change<'_>, form: Form, format: Option<Encoding>) {
        let out = &mut self.payloads;
        let dictionary = change.dictionary;
        match (form, change.cached, change.decoded, format) {
            (Form::Message, _, Some(decoded), Some(format)) => {
                format.encode(decoded.fields.clone(), dictionary, out);
            }
            (Form::Image, Some(Cached { image: Some(image), .. }), ..) => {
                self.headers.clear();
                headers::describe(&mut self.headers, image);
                image.serve(Serving { format, as_recap: false }, dictionary, &mut self.packed, out);
            }
            (_, cached, decoded, _) => {
                let format = format.or(cached.and_then(|cached| cached.encoding));
                put_delete(decoded.and_then(|d| d.header.seq), format, dictionary, out);
            }
        }
    }
}

/// Appends the payload of a DELETE that the broker makes.
fn put_delete(
    seq: Option<u64>,
    format: Option<Encoding>,
    dictionary: &Dictionary,
    out: &mut Vec<u8>,
) {
    let mut packed = Vec::new();
    let stamp =
        Stamp { msg_type: Some(MsgType::DELETE), status: Some(Status::OK), seq, count: None };
    stamp.apply(Fields::default(), &mut packed);
    format.unwrap_or(Encoding::Json).encode(Fields::new(&packed), dictionary, out);
}
