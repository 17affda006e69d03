//! An image as a record that another process can read: for restarts, backups and copies.
//!
//! ```text
//! subject length: u16 | subject | flags: u8 | encoding: u8 | version: u8 | type: u8 | mark: u8 |
//! awaited part: u16 | seq: u64 | sender: u64 | updated: u64 | length: u32 | content
//! ```
//!
//! Numbers are little-endian. The content is portable fields, or with encoding 0 an unread payload.

use bytes::{Buf, BufMut};

use super::apply::without_levels;
use super::content::Content;
use super::image::{HeldBook, Image};
use super::marks::Reason;
use super::{Cache, Problem};
use crate::clock::Millis;
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::MsgType;
use crate::market::{Encoding, portable};
use crate::subject;

const HAS_TYPE: u8 = 1;
const HAS_SEQ: u8 = 2;
const IS_BOOK: u8 = 4;
const LEVELS_AS_PUBLISHED: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("an image's record is malformed")]
pub struct BadRecord;

impl Image {
    /// Appends the image's record. `packed` is scratch space.
    pub fn save(&self, dictionary: &Dictionary, packed: &mut Vec<u8>, out: &mut Vec<u8>) {
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        out.put_u16_le(self.subject.len() as u16);
        out.put_slice(&self.subject);
        out.put_slice(&[
            flag(self.msg_type.is_some(), HAS_TYPE)
                | flag(self.seq().is_some(), HAS_SEQ)
                | flag(self.is_book(), IS_BOOK)
                | flag(self.is_book() && self.book_apart().is_none(), LEVELS_AS_PUBLISHED),
            self.encoding.map_or(0, |encoding| encoding as u8 + 1),
            self.version,
            self.msg_type.map_or(0, |code| code.0),
            self.marks.most_lasting().map_or(0, |reason| reason as u8),
        ]);
        out.put_u16_le(self.awaited_part);
        for number in [self.seq().unwrap_or(0), self.sender, self.updated] {
            out.put_u64_le(number);
        }
        out.put_u32_le(0);
        let start = out.len();
        if self.encoding.is_some() {
            packed.clear();
            self.fields().for_each(|field| packed.extend_from_slice(field.packed));
            if let Some(book) = self.book_apart() {
                book.write(packed);
            }
            portable::encode(Fields::new(packed), dictionary, out);
        } else {
            out.put_slice(self.content.bytes());
        }
        let len = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&len.to_le_bytes());
    }
}

/// A record, split into its parts.
#[derive(Clone, Debug)]
pub struct SavedImage<'a> {
    pub subject: &'a [u8],
    pub seq: Option<u64>,
    pub sender: u64,
    pub mark: Option<Reason>,
    flags: u8,
    encoding: Option<Encoding>,
    version: u8,
    msg_type: MsgType,
    awaited_part: u16,
    updated: Millis,
    content: &'a [u8],
}

impl<'a> SavedImage<'a> {
    /// Splits a run of records.
    pub fn read_all(mut records: &'a [u8]) -> Result<Vec<Self>, BadRecord> {
        let mut images = Vec::new();
        while !records.is_empty() {
            images.push(Self::read(&mut records).ok_or(BadRecord)?);
        }
        Ok(images)
    }

    fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let subject_len = bytes.try_get_u16_le().ok()?;
        let subject = bytes.split_off(..usize::from(subject_len))?;
        let mut fixed = bytes.split_off(..5 + 2 + 3 * 8 + 4)?;
        let [flags, encoding, version, msg_type, mark] = [(); 5].map(|()| fixed.get_u8());
        let awaited_part = fixed.get_u16_le();
        let [seq, sender, updated] = [(); 3].map(|()| fixed.get_u64_le());
        let content = bytes.split_off(..fixed.get_u32_le() as usize)?;
        let encoding = match encoding.checked_sub(1) {
            Some(number) => Some(*Encoding::ALL.get(usize::from(number))?),
            None => None,
        };
        subject::is_literal(subject).then_some(Self {
            subject,
            seq: (flags & HAS_SEQ != 0).then_some(seq),
            sender,
            // A reason from a later version is still a reason.
            mark: (mark != 0).then(|| Reason::from_number(mark).unwrap_or(Reason::NotApplied)),
            flags,
            encoding,
            version,
            msg_type: MsgType(msg_type),
            awaited_part,
            updated,
            content,
        })
    }

    /// Makes the image again, for `cache`.
    pub fn rebuild(&self, cache: &Cache, now: Millis) -> Result<Image, Problem> {
        let mut image = match self.encoding {
            Some(_) => self.rebuild_fields(cache, now)?,
            None => self.image_of(Content::unread(self.content, &cache.pools)?),
        };
        image.encoding = self.encoding;
        image.msg_type = (self.flags & HAS_TYPE != 0).then_some(self.msg_type);
        image.set_seq(self.seq);
        image.sender = self.sender;
        image.awaited_part = self.awaited_part;
        image.updated = self.updated.min(now);
        Ok(image)
    }

    /// Whether a book is crossed is for this cache's settings to say, so that mark is left out.
    fn image_of(&self, content: Content) -> Image {
        let mut image = Image::new(self.subject, content, self.version);
        if let Some(reason) = self.mark.filter(|&reason| reason != Reason::Crossed) {
            image.suspect(reason);
        }
        image
    }

    fn rebuild_fields(&self, cache: &Cache, now: Millis) -> Result<Image, Problem> {
        let mut list = Vec::new();
        portable::decode(self.content, cache.dictionary(self.subject), &mut list)
            .map_err(Problem::Unreadable)?;
        if self.flags & IS_BOOK == 0 {
            return Ok(self.image_of(Content::of_fields(&list, &cache.pools)?));
        }
        let mut held = HeldBook::new(&cache.settings, self.flags & LEVELS_AS_PUBLISHED != 0);
        let applied = held.book.apply(Fields::new(&list), true);
        if !held.levels_as_published {
            without_levels(Fields::new(&std::mem::take(&mut list)), &mut list);
        }
        let mut image = self.image_of(Content::of_fields(&list, &cache.pools)?);
        match applied {
            Ok(applied) if applied.lost_precision => image.suspect(Reason::PricePrecision),
            Ok(_) => {}
            Err(_) => image.suspect(Reason::NotApplied),
        }
        if !cache.settings.crossed_after.is_zero() && held.book.is_crossed() {
            held.crossed_since = Some(now);
            if self.mark == Some(Reason::Crossed) {
                image.suspect(Reason::Crossed);
            }
        }
        image.book = Some(held);
        Ok(image)
    }
}

/// Whatever is accepted as an image can be served in every encoding.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    static CACHE: std::sync::LazyLock<Cache> =
        std::sync::LazyLock::new(|| Cache::standard(Default::default()));
    for saved in SavedImage::read_all(bytes).unwrap_or_default() {
        let Ok(image) = saved.rebuild(&CACHE, 0) else { continue };
        for format in Encoding::ALL {
            let (how, mut out) = (super::Serving { format: Some(format), as_recap: false }, vec![]);
            image.serve(how, CACHE.dictionary(saved.subject), &mut Vec::new(), &mut out);
            if format == Encoding::Json && image.encoding.is_some() {
                serde_json::from_slice::<serde::de::IgnoredAny>(&out).unwrap();
            }
        }
    }
}
