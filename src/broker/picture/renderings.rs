//! The records that stand for images and changes.

use std::ops::Range;

use super::change::{Cached, Change, Form, Telling};
use crate::broker::headers;
use crate::broker::record::{Kind, Message, Record};
use crate::cache::{Cache, Image, Position, Serving};
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::{MsgType, Stamp, Status};
use crate::market::view::{Lens, Update, View};
use crate::store::journal::DurableId;

/// The headers of the DELETE of a subject that no longer matches a filter.
const LEFT_HEADERS: &[u8] = b"NATS/1.0\r\nTickwell-Reason: filter\r\n\r\n";

/// The payloads made for one change, so that each is made once however many sessions want it.
#[derive(Default)]
pub struct Renderings {
    made: Vec<(Form, Option<Encoding>, Range<usize>)>,
    pub payloads: Vec<u8>,
    pub packed: Vec<u8>,
    pub headers: Vec<u8>,
    /// Bytes of payload made so far, as a measure of the time taken. Whoever reads it resets it.
    pub bytes_made: usize,
    /// The change as it is told to the view whose sessions are being offered it.
    pub telling: Telling,
    pub(super) update: Update,
    /// The durables that have been given the change, each through one of its members.
    pub stored_for: Vec<DurableId>,
}

/// How an image is written for a view.
#[derive(Clone, Copy)]
pub(super) struct Viewed<'a> {
    pub view: &'a View,
    pub format: Option<Encoding>,
    /// The lens whose updates are to follow on from it, and the image's place.
    pub lens: Option<(&'a Lens, Position)>,
    /// For `Tickwell-Type`.
    pub cause: Option<MsgType>,
}

impl Renderings {
    #[inline]
    pub fn clear(&mut self) {
        self.made.clear();
        self.stored_for.clear();
        self.payloads.clear();
        self.headers.clear();
    }

    /// The record of an image that no change is about.
    pub fn image<'a>(&'a mut self, cache: &Cache, image: &'a Image, how: Serving) -> Record<'a> {
        self.clear();
        headers::describe(&mut self.headers, image);
        image.serve(how, cache.dictionary(image.subject()), &mut self.packed, &mut self.payloads);
        self.image_record(image)
    }

    /// [`Self::image`] as a view shows it, if there is one. Its filter is not asked.
    pub fn image_in<'a>(
        &'a mut self,
        view: Option<&View>,
        cache: &Cache,
        image: &'a Image,
        how: Serving,
    ) -> Record<'a> {
        let Some(view) = view else { return self.image(cache, image, how) };
        let viewed = Viewed { view, format: how.format, lens: None, cause: None };
        self.viewed_image(viewed, cache.dictionary(image.subject()), image)
    }

    pub(super) fn viewed_image<'a>(
        &'a mut self,
        viewed: Viewed<'_>,
        dictionary: &Dictionary,
        image: &'a Image,
    ) -> Record<'a> {
        self.clear();
        self.write_viewed(viewed, dictionary, image);
        self.image_record(image)
    }

    fn image_record<'a>(&'a mut self, image: &'a Image) -> Record<'a> {
        self.bytes_made += self.payloads.len();
        let bare = Message::new(image.subject(), &self.payloads);
        Record { kind: Kind::Image, message: Message { headers: &self.headers, ..bare } }
    }

    fn write_viewed(&mut self, viewed: Viewed<'_>, dictionary: &Dictionary, image: &Image) {
        self.headers.clear();
        headers::describe(&mut self.headers, image);
        if let Some(name) = viewed.cause.and_then(MsgType::name) {
            headers::append(&mut self.headers, "Tickwell-Type", name.as_bytes());
        }
        let mut unread = Vec::new();
        let mut stored = image.read(dictionary, &mut unread);
        let unread_payload = image.unread_payload().unwrap_or_default();
        let published = image.encoding().or(Encoding::of(unread_payload));
        let has_fields = image.encoding().is_some() || stored.fields.clone().next().is_some();
        let Some(published) = published.filter(|_| has_fields) else {
            return self.payloads.extend_from_slice(unread_payload);
        };
        if let Some((lens, at)) = viewed.lens {
            stored = lens.as_told(at.0, stored);
        }
        self.packed.clear();
        viewed.view.write_image(&stored, dictionary, &mut self.packed);
        let format = viewed.format.unwrap_or(published);
        format.encode(Fields::new(&self.packed), dictionary, &mut self.payloads);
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

    /// [`Self::delete`] for an image that does not match a filter.
    pub(super) fn left<'a>(
        &'a mut self,
        image: &'a Image,
        format: Option<Encoding>,
        dictionary: &Dictionary,
    ) -> Record<'a> {
        let Record { kind, message } =
            self.delete(image.subject(), format.or(image.encoding()), dictionary);
        Record { kind, message: Message { headers: LEFT_HEADERS, ..message } }
    }

    /// The record that stands for `change`, as `view` shows it if there is one.
    #[inline]
    pub fn record<'a>(
        &'a mut self,
        change: &Change<'a>,
        form: Form,
        view: Option<&View>,
        format: Option<Encoding>,
    ) -> Record<'a> {
        let published = change.message.unwrap_or(Message::new(change.subject, &[]));
        let converts = change.decoded.is_some_and(|d| format.is_some_and(|f| f != d.encoding));
        match form {
            Form::Message if !converts => Record::live(published),
            Form::Message => {
                let payload = self.payload(change, form, None, format);
                Record::live(Message { payload: &self.payloads[payload], ..published })
            }
            Form::Delete if view.is_none() && change.msg_type() == Some(MsgType::DELETE) => {
                let converted = converts.then(|| self.payload(change, Form::Message, None, format));
                let payload = converted.map_or(published.payload, |range| &self.payloads[range]);
                Record { kind: Kind::Delete, message: Message { payload, ..published } }
            }
            _ => {
                let payload = self.payload(change, form, view, format);
                let (kind, headers) = match form {
                    Form::Image | Form::Full => (Kind::Image, &self.headers[..]),
                    Form::Left => (Kind::Delete, LEFT_HEADERS),
                    Form::Delete => (Kind::Delete, &[][..]),
                    Form::Message | Form::Update => (Kind::Live, &[][..]),
                };
                let bare = Message::new(change.subject, &self.payloads[payload]);
                Record { kind, message: Message { headers, ..bare } }
            }
        }
    }

    /// Where in `payloads` the one of this form is. It is made if no session has wanted it yet.
    #[inline(never)]
    fn payload(
        &mut self,
        change: &Change<'_>,
        form: Form,
        view: Option<&View>,
        format: Option<Encoding>,
    ) -> Range<usize> {
        if let Some(made) = self.made.iter().find(|made| (made.0, made.1) == (form, format)) {
            return made.2.clone();
        }
        let start = self.payloads.len();
        self.render(change, form, view, format);
        let range = start..self.payloads.len();
        self.bytes_made += range.len();
        self.made.push((form, format, range.clone()));
        range
    }

    fn render(
        &mut self,
        change: &Change<'_>,
        form: Form,
        view: Option<&View>,
        format: Option<Encoding>,
    ) {
        let out = &mut self.payloads;
        let dictionary = change.dictionary;
        match (form, change.cached, change.decoded) {
            (Form::Message, _, Some(decoded)) => {
                format.unwrap_or(decoded.encoding).encode(decoded.fields.clone(), dictionary, out);
            }
            (Form::Update, _, Some(decoded)) => {
                self.packed.clear();
                self.update.write(&mut self.packed);
                let fields = Fields::new(&self.packed);
                format.unwrap_or(decoded.encoding).encode(fields, dictionary, out);
            }
            (Form::Image | Form::Full, Some(Cached { image: Some(image), .. }), _) => {
                if let Some(view) = view {
                    let cause = change.msg_type().filter(|_| form == Form::Full);
                    let viewed = Viewed { view, format, lens: None, cause };
                    return self.write_viewed(viewed, dictionary, image);
                }
                self.headers.clear();
                headers::describe(&mut self.headers, image);
                image.serve(Serving { format, as_recap: false }, dictionary, &mut self.packed, out);
            }
            (_, cached, decoded) => {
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
