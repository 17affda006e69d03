//! What became of a message.

use super::content::MAX_FIELDS;
use super::marks::Reason;
use crate::market::book::BookError;
use crate::market::{DecodeError, MAX_PACKED_LEN};

/// What a message did to its subject's image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It is the new image, or the first part of it.
    Stored,
    Merged,
    /// It began an image without looking like one, so subscribers get the image in its place.
    Begun,
    Removed,
    /// It is no update, and left the image as it was.
    Passed,
    /// It was not applied, so it must not reach those who keep a picture.
    Withheld,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("the payload is unreadable: {0}")]
    Unreadable(DecodeError),
    #[error("messages of this type are not cached")]
    Discarded,
    #[error("the plug-in refused the message")]
    Refused,
    #[error("an update came before any image")]
    NoImage,
    #[error("the update is not for this kind of image")]
    WrongKind,
    #[error("the update's Payload-Version is not the image's")]
    PayloadVersion,
    #[error("Payload-Version is neither 1 nor 2")]
    UnknownVersion,
    #[error("the message has no MdMsgType that OpenMAMA knows")]
    NoType,
    #[error("a duplicate: the message repeats the last MdSeqNum and the last bytes")]
    Duplicate,
    #[error("a book update repeats the last MdSeqNum with other bytes")]
    Repeated,
    #[error("a price has more decimal places than price_decimals")]
    PricePrecision,
    #[error("a part came out of turn")]
    PartOutOfTurn,
    #[error("the book cannot be applied: {0}")]
    Book(BookError),
    #[error("an entry has a size but no wEntryAction, which makes it a delete")]
    ImpliedDelete,
    #[error("the image would have more than {MAX_FIELDS} fields or {MAX_PACKED_LEN} bytes")]
    MaxFields,
    #[error("the cache holds max_subjects")]
    MaxSubjects,
    #[error("the cache holds max_memory")]
    MaxMemory,
}

impl Problem {
    /// Why an image is suspect after a message was withheld for this.
    pub(super) fn reason(self) -> Option<Reason> {
        match self {
            Self::Duplicate | Self::NoImage => None,
            Self::Repeated => Some(Reason::Gap),
            Self::PayloadVersion | Self::UnknownVersion => Some(Reason::PayloadVersion),
            Self::PartOutOfTurn => Some(Reason::Incomplete),
            Self::MaxSubjects | Self::MaxMemory => Some(Reason::NoRoom),
            _ => Some(Reason::NotApplied),
        }
    }

    /// The name of the limit that was met, if that is the problem.
    pub fn limit(self) -> Option<&'static str> {
        Some(match self {
            Self::MaxSubjects => "max_subjects",
            Self::MaxMemory => "max_memory",
            Self::MaxFields | Self::Unreadable(DecodeError::TooLarge) => "image_fields",
            Self::Unreadable(DecodeError::TooDeep) => "nesting",
            Self::Unreadable(DecodeError::NameTooLong) => "field_names",
            Self::Book(BookError::TooManyLevels) => "book_levels",
            Self::Book(BookError::TooManyEntries | BookError::PositionTooFar) => "book_entries",
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub effect: Effect,
    /// Where the image is, or was until it was removed.
    pub slot: Option<usize>,
    pub suspect_before: Option<Reason>,
    pub suspect_after: Option<Reason>,
    pub problem: Option<Problem>,
    /// The message's number did not move the sequence on.
    pub repeats: bool,
    /// It was withheld because another line had supplied it.
    pub is_copy: bool,
    /// It waited for another line, so those who keep no picture have had it already.
    pub was_held: bool,
    /// Its subject holds messages, whose turn may have come.
    pub has_held: bool,
}

impl Outcome {
    pub fn new(effect: Effect, slot: Option<usize>, suspect_before: Option<Reason>) -> Self {
        Self {
            effect,
            slot,
            suspect_before,
            suspect_after: None,
            problem: None,
            repeats: false,
            is_copy: false,
            was_held: false,
            has_held: false,
        }
    }
}
