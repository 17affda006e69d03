//! One subject's image, and serving it.

use smallvec::SmallVec;

use super::content::Content;
use super::marks::{Marks, Reason};
use super::plugin::Decoded;
use crate::clock::{Millis, millis};
use crate::market::Encoding;
use crate::market::book::Book;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::{MsgType, Stamp, Status};
use crate::market::table::StoredFields;
use crate::market::view::{Stored, View};
use crate::settings;

/// The spellings that a dictionary learns from one subject, so that one cannot fill its table.
const NAMES_PER_SUBJECT: u8 = u8::MAX;

/// A book, and what the cache notes about it.
pub(super) struct HeldBook {
    pub book: Book,
    /// The image's fields still hold the levels in the form that they were published in.
    pub levels_as_published: bool,
    /// An update took it past `max_memory`. That cannot be undone, so it was the last.
    pub is_frozen: bool,
    /// Noted only with `crossed_after`.
    pub crossed_since: Option<Millis>,
}

impl HeldBook {
    pub fn new(settings: &settings::Cache, levels_as_published: bool) -> Box<Self> {
        let book = Book::new(settings.price_decimals);
        Box::new(Self { book, levels_as_published, is_frozen: false, crossed_since: None })
    }
}

/// It fills two cache lines.
#[repr(align(64))]
pub struct Image {
    pub(super) subject: SmallVec<[u8; 24]>,
    /// Fields; or, with no `encoding`, a payload that was not read.
    pub(super) content: Content,
    pub(super) encoding: Option<Encoding>,
    pub(super) book: Option<Box<HeldBook>>,
    pub(super) msg_type: Option<MsgType>,
    pub(super) version: u8,
    /// The last number, if `has_seq`. An `Option` would take eight bytes more.
    seq: u64,
    has_seq: bool,
    pub(super) sender: u64,
    /// Of the last TRADE or BOOK_UPDATE since the image was stored, or zero.
    pub(super) digest: u64,
    /// The part that must come next, or zero when the last message is whole.
    pub(super) awaited_part: u16,
    pub(super) marks: Marks,
    /// How many more spellings the dictionary may learn from this subject.
    pub(super) name_allowance: u8,
    /// When the last message came, and from which connection.
    pub updated: Millis,
    pub publisher: u64,
    /// When a recap was last asked for, and how often since the image turned suspect.
    pub asked: Millis,
    pub times_asked: u8,
}

const _: () = assert!(size_of::<Image>() <= 128);

impl Image {
    pub(super) fn new(subject: &[u8], content: Content, version: u8) -> Self {
        Self {
            subject: subject.into(),
            content,
            encoding: None,
            book: None,
            msg_type: None,
            version,
            seq: 0,
            has_seq: false,
            sender: 0,
            digest: 0,
            awaited_part: 0,
            marks: Marks::default(),
            name_allowance: NAMES_PER_SUBJECT,
            updated: 0,
            publisher: 0,
            asked: 0,
            times_asked: 0,
        }
    }

    #[inline]
    pub fn subject(&self) -> &[u8] {
        &self.subject
    }

    /// The first cause that still stands.
    #[inline]
    pub fn suspicion(&self) -> Option<Reason> {
        self.marks.first().or((self.awaited_part != 0).then_some(Reason::Incomplete))
    }

    /// Adds a cause for which the image is suspect.
    pub fn suspect(&mut self, reason: Reason) {
        self.marks.add(reason);
    }

    #[inline]
    pub fn is_book(&self) -> bool {
        self.book.is_some()
    }

    pub fn book(&self) -> Option<&Book> {
        self.book.as_ref().map(|held| &held.book)
    }

    /// Only for recording what a merge changes.
    pub fn book_mut(&mut self) -> Option<&mut Book> {
        self.book.as_mut().map(|held| &mut held.book)
    }

    /// Whether the book has been crossed for `crossed_after`, and is not marked so yet.
    pub fn is_crossed_too_long(&self, settings: &settings::Cache, now: Millis) -> bool {
        let since = self.book.as_ref().and_then(|held| held.crossed_since);
        since.is_some_and(|since| now >= since + millis(settings.crossed_after))
            && !self.marks.has(Reason::Crossed)
    }

    /// The fields, whose `MdMsgType` and `MdSeqNum` may be old ones. A payload that was not read
    /// has none.
    #[inline]
    pub fn fields(&self) -> StoredFields<'_> {
        if self.encoding.is_some() { self.content.fields() } else { Fields::default().into() }
    }

    /// The image as a view sees it. A payload that was not read has no fields.
    #[inline]
    pub fn stored(&self) -> Stored<'_> {
        Stored {
            fields: self.fields(),
            is_book: self.is_book(),
            book: self.book(),
            seq: self.seq(),
            is_suspect: self.suspicion().is_some(),
            awaits_part: self.awaits_part(),
        }
    }

    /// [`Self::stored`], but a payload that was not read is read now, into `packed`.
    #[inline]
    pub fn read<'a>(&'a self, dictionary: &Dictionary, packed: &'a mut Vec<u8>) -> Stored<'a> {
        match self.unread_payload().map(|payload| Decoded::read(payload, dictionary, packed)) {
            Some(Ok(Decoded { fields, header, .. })) => {
                Stored { fields: fields.into(), seq: header.seq, ..self.stored() }
            }
            _ => self.stored(),
        }
    }

    /// Whether it matches a view's filter, if that has one.
    pub fn is_in(&self, view: &View, dictionary: &Dictionary) -> bool {
        !view.has_filter() || view.admits(&self.read(dictionary, &mut Vec::new()), dictionary)
    }

    /// The payload, if it was not read as fields.
    pub fn unread_payload(&self) -> Option<&[u8]> {
        self.encoding.is_none().then(|| self.content.bytes())
    }

    /// Whether the last message was a part that others must follow.
    pub fn awaits_part(&self) -> bool {
        self.awaited_part != 0
    }

    #[inline]
    pub fn seq(&self) -> Option<u64> {
        self.has_seq.then_some(self.seq)
    }

    #[inline]
    pub(super) fn set_seq(&mut self, seq: Option<u64>) {
        self.has_seq = seq.is_some();
        self.seq = seq.unwrap_or(0);
    }

    pub fn version(&self) -> u8 {
        self.version
    }

    /// The encoding that the image was published in, if it was read.
    pub fn encoding(&self) -> Option<Encoding> {
        self.encoding
    }

    /// Bytes used in the image's buffer.
    pub fn len(&self) -> usize {
        self.content.bytes().len()
    }

    pub fn buffer_size(&self) -> usize {
        self.content.capacity()
    }

    /// An estimate of all the memory held, in bytes.
    #[inline]
    pub fn footprint(&self) -> usize {
        let book = self.book().map_or(0, Book::footprint);
        size_of::<Self>() + self.subject.len() + self.content.capacity() + book
    }

    /// The book, unless the fields hold its levels.
    pub(super) fn book_apart(&self) -> Option<&Book> {
        self.book.as_ref().filter(|held| !held.levels_as_published).map(|held| &held.book)
    }

    /// Appends the image to `out` as a payload. `packed` is scratch space.
    pub fn serve(
        &self,
        how: Serving,
        dictionary: &Dictionary,
        packed: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) {
        let Some(published) = self.encoding else {
            return convert(self.content.bytes(), how.format, dictionary, packed, out);
        };
        let recap = if self.is_book() { MsgType::BOOK_RECAP } else { MsgType::RECAP };
        let stamp = Stamp {
            msg_type: if how.as_recap { Some(recap) } else { self.msg_type },
            status: self.suspicion().map(|_| Status::POSSIBLY_STALE),
            seq: self.seq(),
            count: None,
        };
        packed.clear();
        stamp.apply(self.content.fields(), packed);
        let format = how.format.unwrap_or(published);
        match self.book_apart() {
            Some(book) if format == Encoding::Json => {
                return book.write_json(packed, dictionary, out);
            }
            Some(book) => book.write(packed),
            None => {}
        }
        format.encode(Fields::new(packed), dictionary, out);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Serving {
    /// `None` is as published.
    pub format: Option<Encoding>,
    /// For a subscriber that has had this subject before.
    pub as_recap: bool,
}

/// Appends `payload` to `out` in `format`, or unchanged if it cannot be read.
pub fn convert(
    payload: &[u8],
    format: Option<Encoding>,
    dictionary: &Dictionary,
    packed: &mut Vec<u8>,
    out: &mut Vec<u8>,
) {
    let format = format.filter(|&format| Some(format) != Encoding::of(payload));
    match format.map(|format| (format, Decoded::read(payload, dictionary, packed))) {
        Some((format, Ok(decoded))) => format.encode(decoded.fields, dictionary, out),
        _ => out.extend_from_slice(payload),
    }
}
