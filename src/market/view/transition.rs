//! An image, and a change to one, as a view sees them.

use crate::market::book::{Book, LevelChange};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Field, Fields};
use crate::market::header::{Header, MsgType};
use crate::market::known;
use crate::market::table::StoredFields;

/// An image as the cache holds it.
#[derive(Clone)]
pub struct Stored<'a> {
    /// Those that describe a message, or a book's levels, are out of date here.
    pub fields: StoredFields<'a>,
    pub is_book: bool,
    /// `None` also for a book as it was before a change, whose levels are not kept.
    pub book: Option<&'a Book>,
    pub seq: Option<u64>,
    pub is_suspect: bool,
    /// A message in parts has begun and not ended.
    pub awaits_part: bool,
}

impl<'a> Stored<'a> {
    /// Its field that `other` replaces.
    pub(super) fn find_same(
        &self,
        other: &Field<'_>,
        dictionary: &Dictionary,
    ) -> Option<Field<'a>> {
        if dictionary.declares(other.key) {
            return self.fields.get(other.key.id);
        }
        let (fid, name) = dictionary.spelling(other);
        let is_same = |field: &Field<'_>| match dictionary.spelling(field) {
            (its_fid, _) if fid != 0 && its_fid != 0 => its_fid == fid,
            (_, its_name) => its_name == name,
        };
        self.fields.clone().filter(is_same).last()
    }

    /// Whether a field belongs to the instrument, and neither to one message nor to the levels.
    pub fn is_own(&self, field: &Field<'_>) -> bool {
        let is_of_levels = self.is_book && known::BOOK_CONTENT.contains(&field.key.id);
        !is_of_levels && !known::PER_MESSAGE.contains(&field.key.id)
    }

    pub fn msg_type(&self) -> MsgType {
        if self.is_book { MsgType::BOOK_INITIAL } else { MsgType::INITIAL }
    }
}

pub enum Cause<'a> {
    /// An update was merged into the image, and did `levels` to its book.
    Merged { fields: Fields<'a>, header: &'a Header, levels: &'a [LevelChange] },
    /// The image is a new one, or there is none any more.
    Replaced,
    /// Nothing was applied, though a message that stands for `count` may have moved the number on.
    Unapplied { count: u32 },
}

pub struct Transition<'a> {
    pub before: Option<Stored<'a>>,
    pub after: Option<Stored<'a>>,
    pub cause: Cause<'a>,
    pub dictionary: &'a Dictionary,
}

impl Transition<'_> {
    /// How far the change moved the image's number on.
    pub(super) fn count(&self) -> u32 {
        let seq_of = |image: &Option<Stored<'_>>| image.as_ref().and_then(|image| image.seq);
        match self.cause {
            _ if seq_of(&self.before) == seq_of(&self.after) => 0,
            Cause::Merged { header, .. } => header.count,
            Cause::Unapplied { count } => count,
            Cause::Replaced => 0,
        }
    }
}
