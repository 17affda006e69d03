//! One subject's image, and the rules of its sequence.

use smallvec::SmallVec;

use super::plugin::Decoded;
use super::pool::{Buffer, Pools};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::book::Book;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::{Header, MsgType, Stamp, Status};

/// Why an image is suspect. The numbers are stored in files, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Gap = 1,
    SenderChanged = 2,
    StaleStatus = 3,
    NotApplied = 4,
    NoRoom = 5,
    Incomplete = 6,
    NoInitial = 7,
    Silence = 8,
    PublisherGone = 9,
    Restart = 10,
    PayloadVersion = 11,
    BusLoss = 12,
}

impl Reason {
    const NAMES: [(Self, &str); 12] = [
        (Self::Gap, "sequence-gap"),
        (Self::SenderChanged, "sender-changed"),
        (Self::StaleStatus, "stale-status"),
        (Self::NotApplied, "not-applied"),
        (Self::NoRoom, "cache-full"),
        (Self::Incomplete, "incomplete"),
        (Self::NoInitial, "no-initial"),
        (Self::Silence, "stale-after"),
        (Self::PublisherGone, "publisher-disconnected"),
        (Self::Restart, "restart"),
        (Self::PayloadVersion, "payload-version"),
        (Self::BusLoss, "bus-loss"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize - 1].1
    }

    pub(super) fn from_number(number: u8) -> Option<Self> {
        Self::NAMES.get(usize::from(number).checked_sub(1)?).map(|&(reason, _)| reason)
    }

    /// Whether nothing is known to be missing, so that the next number in order clears the mark.
    pub fn is_doubt(self) -> bool {
        matches!(self, Self::Restart | Self::Silence)
    }
}

/// Where a message stands against the last one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Next,
    Unnumbered,
    Repeat,
    Gap,
}

/// What is known of where updates find their fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    /// So far they came in the image's order, and none was ahead of this offset.
    OrderedFrom(u16),
    /// They come in another order, or the image has a field twice.
    Unordered,
}

impl Layout {
    pub(super) fn fresh(has_duplicates: bool) -> Self {
        if has_duplicates { Self::Unordered } else { Self::OrderedFrom(0) }
    }
}

/// It fills two cache lines.
#[repr(align(64))]
pub struct Image {
    pub(super) subject: SmallVec<[u8; 24]>,
    /// Packed fields; or, with no `encoding`, a payload that was not read.
    pub(super) content: Buffer,
    pub(super) encoding: Option<Encoding>,
    pub(super) layout: Layout,
    pub(super) book: Option<Box<Book>>,
    /// `content` still holds the book's levels in the form that they were published in.
    pub(super) levels_as_published: bool,
    pub(super) msg_type: Option<MsgType>,
    pub(super) version: u8,
    pub(super) seq: Option<u64>,
    pub(super) sender: u64,
    /// The part that must come next, or zero when the last message is whole.
    pub(super) awaited_part: u16,
    pub(super) mark: Option<Reason>,
    /// When the last message came, and from which connection.
    pub updated: Millis,
    pub publisher: u64,
    /// When a recap was last asked for, and how often since the image turned suspect.
    pub asked: Millis,
    pub times_asked: u8,
}

const _: () = assert!(size_of::<Image>() <= 128);

impl Image {
    pub(super) fn new(subject: &[u8], content: Buffer, version: u8) -> Self {
        Self {
            subject: subject.into(),
            content,
            encoding: None,
            layout: Layout::Unordered,
            book: None,
            levels_as_published: false,
            msg_type: None,
            version,
            seq: None,
            sender: 0,
            awaited_part: 0,
            mark: None,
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

    #[inline]
    pub fn suspicion(&self) -> Option<Reason> {
        self.mark.or((self.awaited_part != 0).then_some(Reason::Incomplete))
    }

    /// Marks the image suspect. The first reason stands, unless it was only a doubt.
    pub fn suspect(&mut self, reason: Reason) {
        if self.mark.is_none_or(|mark| mark.is_doubt() && !reason.is_doubt()) {
            self.mark = Some(reason);
        }
    }

    pub fn is_book(&self) -> bool {
        self.book.is_some()
    }

    pub fn book(&self) -> Option<&Book> {
        self.book.as_deref()
    }

    /// Only for recording what a merge changes.
    pub fn book_mut(&mut self) -> Option<&mut Book> {
        self.book.as_deref_mut()
    }

    /// The packed fields, whose `MdMsgType` and `MdSeqNum` may be old ones. With no
    /// [`Self::encoding`], the payload that was not read.
    pub fn content(&self) -> &[u8] {
        self.content.bytes()
    }

    /// Whether the last message was a part that others must follow.
    pub fn awaits_part(&self) -> bool {
        self.awaited_part != 0
    }

    pub fn seq(&self) -> Option<u64> {
        self.seq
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

    /// An estimate of all the memory held, in bytes.
    #[inline]
    pub fn footprint(&self) -> usize {
        let book = self.book.as_ref().map_or(0, |book| book.footprint());
        size_of::<Self>() + self.subject.len() + self.content.capacity() + book
    }

    /// The address from which the next update will probably be merged.
    #[inline]
    pub(super) fn updated_address(&self) -> usize {
        let from = if let Layout::OrderedFrom(from) = self.layout { from.into() } else { 0 };
        self.content.bytes().as_ptr().addr() + from
    }

    pub(super) fn release(self, pools: &Pools) {
        pools.release(self.content);
    }

    #[inline]
    pub(super) fn order_of(&self, header: &Header) -> Order {
        let (Some(last), Some(seq)) = (self.seq, header.seq) else { return Order::Unnumbered };
        let next = last.wrapping_add(header.count.into());
        if seq == next || (u32::try_from(last).is_ok() && seq == next & u64::from(u32::MAX)) {
            Order::Next
        } else if seq == 0 {
            Order::Unnumbered
        } else if seq == last {
            Order::Repeat
        } else {
            Order::Gap
        }
    }

    /// Appends the stored fields, with the book if there is one.
    pub(super) fn write_fields(&self, stamp: Option<Stamp>, packed: &mut Vec<u8>) {
        match stamp {
            Some(stamp) => stamp.apply(Fields::new(self.content.bytes()), packed),
            None => packed.extend_from_slice(self.content.bytes()),
        }
        if let Some(book) = self.book.as_ref().filter(|_| !self.levels_as_published) {
            book.write(packed);
        }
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
            seq: self.seq,
            count: None,
        };
        packed.clear();
        self.write_fields(Some(stamp), packed);
        how.format.unwrap_or(published).encode(Fields::new(packed), dictionary, out);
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
