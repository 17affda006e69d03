//! Turning recorded changes into what one subscription is sent for them, by the rules of live ones.

use std::sync::Arc;

use super::TIME_HEADER;
use super::market::{self, Buffers, Market};
use crate::broker::headers;
use crate::broker::options::{Event, Images, Options};
use crate::broker::picture::{Cached, Change, Owed, Picture, Renderings, Sink, Trace, Viewing};
use crate::broker::record::{Message, Record};
use crate::cache::{Cache, Decoded, Image, Position, Serving};
use crate::clock::Micros;
use crate::market::Encoding;
use crate::market::view::Lens;
use crate::moment;
use crate::store::history::{Entry, Kind};

/// Collects records, and gives each message its time.
pub struct Collector {
    /// A reader of history sets its own pace, so these never conflate.
    options: Options,
    pub records: Vec<u8>,
    /// The changes that were told as messages.
    pub messages: u64,
    time: Micros,
    times: moment::Writer,
    headers: Vec<u8>,
}

impl Sink for Collector {
    fn options(&self) -> &Options {
        &self.options
    }

    fn may_hear(&self, _: &[u8]) -> bool {
        true
    }

    #[inline]
    fn put(&mut self, record: Record<'_>, _: bool) -> bool {
        self.messages += u64::from(record.kind.is_message());
        self.put_paced(record);
        true
    }

    #[inline]
    fn put_paced(&mut self, record: Record<'_>) {
        if !record.kind.is_message() {
            return record.put(&mut self.records);
        }
        record.message.headers.clone_into(&mut self.headers);
        // A record's headers must fit 16 bits.
        if self.headers.len() > usize::from(u16::MAX) - 64 {
            self.headers.clear();
        }
        headers::append(&mut self.headers, TIME_HEADER, self.times.write(self.time));
        let message = Message { headers: &self.headers, ..record.message };
        Record { message, ..record }.put(&mut self.records);
    }

    fn turn_away(&mut self, _: u64) {}

    fn notify(&mut self, _: Event<'static>) {}

    fn note_mending(&mut self) {}

    fn count_conflated(&mut self) {}

    fn is_behind(&self) -> bool {
        false
    }

    fn has_room(&self) -> bool {
        true
    }

    fn has_memory(&self) -> bool {
        true
    }
}

pub struct Teller {
    pub out: Collector,
    pub lens: Option<Arc<Lens>>,
    pub buffers: Buffers,
    /// Always nothing.
    owed: Owed,
    made: Renderings,
    trace: Trace,
}

impl Teller {
    pub fn new(options: &Options) -> Self {
        let options = Options { conflate: None, ..options.clone() };
        let (records, times, headers) = Default::default();
        Self {
            lens: options.view.as_ref().map(|view| options.new_lens(view)),
            out: Collector { options, records, messages: 0, time: 0, times, headers },
            buffers: Buffers::default(),
            owed: Owed::new(&[], false),
            made: Renderings::default(),
            trace: Trace::default(),
        }
    }

    /// Whether what is sent for a change depends on the image that it was made to.
    pub fn needs_images(&self) -> bool {
        self.lens.is_some() || self.out.options.images == Some(Images::Full)
    }

    /// Tells a first image, as of `time`. Returns false if the filter leaves it out.
    pub fn tell_image(&mut self, cache: &Cache, image: &Image, time: Micros) -> bool {
        let Options { view, format, .. } = &self.out.options;
        let is_in =
            view.as_ref().is_none_or(|view| image.is_in(view, cache.dictionary(image.subject())));
        self.out.time = time;
        if is_in {
            let how = Serving { format: *format, as_recap: false };
            let record = self.made.image_in(view.as_deref(), cache, image, how);
            self.out.put_paced(record);
        } else if let Some(reason) = image.suspicion() {
            // A suspect subject may have been filtered out wrongly.
            self.out.put_paced(Record::mark(image.subject(), Some(reason)));
        }
        is_in
    }

    /// Tells a change of the cache with this number in `market`, and makes it there if need be.
    #[inline]
    pub fn tell(&mut self, market: &Market, number: usize, entry: &Entry<'_>) {
        let cache = &market.caches.all[number];
        if self.needs_images() || entry.kind == Kind::Image {
            return self.apply_and_tell(cache, number, entry);
        }
        let dictionary = cache.dictionary(entry.subject);
        let converts =
            self.out.options.format.is_some_and(|it| Some(it) != Encoding::of(entry.payload));
        let is_read = converts || entry.kind == Kind::Removed;
        let decoded = is_read
            .then(|| Decoded::read(entry.payload, dictionary, &mut self.buffers.packed).ok())
            .flatten();
        let outcome = market::outcome_of(entry, None);
        let cached =
            Cached { cache, outcome: &outcome, position: None, image: None, encoding: None };
        self.out.time = entry.time;
        self.made.clear();
        let change = change_of(entry, decoded.as_ref(), cached);
        Picture { owed: &mut self.owed, sink: &mut self.out }.offer(&change, &mut self.made);
    }

    fn apply_and_tell(&mut self, cache: &Cache, number: usize, entry: &Entry<'_>) {
        let keeps_image = self.needs_images();
        let Self { out, lens, buffers: Buffers { packed, spare }, owed, made, trace } = self;
        let message = market::read(cache, entry, packed);
        let (mut locked, slot) = cache.lock(entry.subject);
        let encoding = slot.and_then(|slot| locked.image(slot)?.encoding());
        if lens.is_some() {
            trace.begin(&mut locked, slot);
        }
        let slot = market::apply(&mut locked, slot, entry, message.as_ref(), spare);
        let mut outcome = market::outcome_of(entry, slot);
        if lens.is_some() {
            trace.end(&mut locked, &outcome);
        }
        let image = slot.and_then(|slot| locked.image(slot));
        // It differs from the record only if the change could not be made again.
        outcome.suspect_after = image.map_or(outcome.suspect_after, Image::suspicion);
        let position = slot.map(|slot| Position::of(number, &locked, slot));
        let read_now;
        let decoded = match message.as_ref().map(|message| &message.decoded) {
            Some(Err(None)) => {
                read_now = Decoded::read(entry.payload, cache.dictionary(entry.subject), spare);
                read_now.as_ref().ok()
            }
            decoded => decoded.and_then(|decoded| decoded.as_ref().ok()),
        };
        let change = change_of(
            entry,
            decoded,
            Cached { cache, outcome: &outcome, position, image, encoding },
        );
        if let Some(lens) = lens {
            made.telling = Viewing::new(&change, trace).tell(lens, out.options.images, made);
        }
        out.time = entry.time;
        made.clear();
        Picture { owed, sink: out }.offer(&change, made);
        if let Some(slot) = slot.filter(|_| !keeps_image) {
            locked.remove(slot);
        }
    }
}

#[inline]
fn change_of<'a>(
    entry: &Entry<'a>,
    decoded: Option<&'a Decoded<'a>>,
    cached: Cached<'a>,
) -> Change<'a> {
    let Entry { subject, headers, payload, kind, .. } = *entry;
    let is_published = kind.is_message() && kind != Kind::Image;
    Change {
        subject,
        message: is_published.then_some(Message { subject, reply: &[], headers, payload }),
        decoded,
        dictionary: cached.cache.dictionary(subject),
        persistent: false,
        cached: Some(cached),
        now: entry.time / 1000,
    }
}
