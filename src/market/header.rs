//! The reserved fields that say what a message is and where it stands in its sequence.

use std::hash::BuildHasher;

use super::DecodeError;
use super::field::{Field, Fields, Key, Type, put};
use super::known;

/// A numeric code whose values have names, and that is read from either.
macro_rules! named_code {
    ($(#[$doc:meta])* $code:ident { $($name:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $code(pub u8);

        impl $code {
            $(pub const $name: Self = Self($value);)*

            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }

            #[inline]
            pub fn read(field: &Field<'_>) -> Option<Self> {
                if field.kind != Type::STRING {
                    return field.whole().map(Self);
                }
                $(if field.bytes == stringify!($name).as_bytes() {
                    return Some(Self::$name);
                })*
                Self::read_any_case(field.bytes)
            }

            #[cold]
            fn read_any_case(text: &[u8]) -> Option<Self> {
                let is_it = |name: &str| name.as_bytes().eq_ignore_ascii_case(text);
                [$(Self::$name),*].into_iter().find(|code| code.name().is_some_and(is_it))
            }
        }
    };
}

named_code! {
    /// `MdMsgType`.
    MsgType {
        QUOTE = 13, BOOK_UPDATE = 17, TRADE = 14, UPDATE = 0, INITIAL = 1, CANCEL = 2, ERROR = 3,
        CORRECTION = 4, CLOSING = 5, RECAP = 6, DELETE = 7, EXPIRE = 8, SNAPSHOT = 9,
        PREOPENING = 12, ORDER = 15, BOOK_INITIAL = 16, BOOK_CLEAR = 18, BOOK_RECAP = 19,
        BOOK_SNAPSHOT = 20, NOT_PERMISSIONED = 21, NOT_FOUND = 22, END_OF_INITIALS = 23,
        WOMBAT_REQUEST = 24, WOMBAT_CALC = 25, SEC_STATUS = 26, DDICT_SNAPSHOT = 50, MISC = 100,
        TIBRV = 101, FEATURE_SET = 150, SYNC_REQUEST = 170, REFRESH = 171, WORLD_VIEW = 172,
        NEWS_QUERY = 173, NULL = 175, ENTITLEMENTS_REFRESH = 176, UNKNOWN = 199,
    }
}

named_code! {
    /// `MdMsgStatus`.
    Status {
        OK = 0, LINE_DOWN = 1, NO_SUBSCRIBERS = 2, BAD_SYMBOL = 3, EXPIRED = 4, TIMEOUT = 5,
        MISC = 6, STALE = 7, PLATFORM_STATUS = 8, NOT_ENTITLED = 9, NOT_FOUND = 10,
        POSSIBLY_STALE = 11, NOT_PERMISSIONED = 12, TOPIC_CHANGE = 13, BANDWIDTH_EXCEEDED = 14,
        DUPLICATE = 15, UNKNOWN = 99,
    }
}

impl MsgType {
    pub fn is_book(self) -> bool {
        (Self::BOOK_INITIAL.0..=Self::BOOK_SNAPSHOT.0).contains(&self.0)
    }

    /// Whether a message of this type holds an instrument's whole state.
    pub fn is_image(self) -> bool {
        matches!(self, Self::INITIAL | Self::SNAPSHOT | Self::RECAP | Self::DDICT_SNAPSHOT)
            || matches!(self, Self::BOOK_INITIAL | Self::BOOK_SNAPSHOT | Self::BOOK_RECAP)
    }
}

impl Status {
    pub fn is_stale(self) -> bool {
        matches!(self, Self::STALE | Self::POSSIBLY_STALE | Self::LINE_DOWN)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub msg_type: Option<MsgType>,
    pub status: Option<Status>,
    pub seq: Option<u64>,
    /// Zero is none.
    pub sender: u64,
    /// How many of the publisher's messages this one stands for.
    pub count: u32,
    /// This is part `part` of `parts`, counted from 1.
    pub part: u16,
    pub parts: u16,
}

impl Default for Header {
    fn default() -> Self {
        Self { msg_type: None, status: None, seq: None, sender: 0, count: 1, part: 1, parts: 1 }
    }
}

impl Header {
    #[inline(always)]
    pub fn read(fields: Fields<'_>) -> Result<Self, DecodeError> {
        let mut header = Self::default();
        for field in fields {
            if field.key.id <= known::SENDER_ID && field.kind != Type::NULL {
                header.take(&field).map_err(DecodeError::BadHeaderField)?;
            }
        }
        Ok(header)
    }

    #[inline(always)]
    fn take(&mut self, field: &Field<'_>) -> Result<(), &'static str> {
        match field.key.id {
            known::MSG_TYPE => self.msg_type = MsgType::read(field),
            known::MSG_STATUS => self.status = Status::read(field),
            known::SEQ_NUM => {
                // Some feeds write the unsigned number into a signed 32-bit field.
                let signed = || field.small_whole::<i32>().map(|seq| u64::from(seq as u32));
                self.seq = Some(field.whole().or_else(signed).ok_or("MdSeqNum")?);
            }
            known::SENDER_ID => {
                let hashed = || foldhash::fast::FixedState::with_seed(0).hash_one(field.bytes);
                self.sender = field.whole().unwrap_or_else(hashed);
            }
            known::CONFLATE_COUNT => {
                self.count = field.small_whole::<u32>().ok_or("wConflateCount")?.max(1);
            }
            known::MSG_NUM => self.part = field.small_whole::<u16>().ok_or("MdMsgNum")?.max(1),
            known::MSG_TOTAL => self.parts = field.small_whole::<u16>().ok_or("MdMsgTotal")?.max(1),
            _ => {}
        }
        Ok(())
    }

    pub fn is_last_part(&self) -> bool {
        self.part >= self.parts
    }
}

/// The header of a message that the broker makes from stored fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub msg_type: Option<MsgType>,
    /// `None` leaves the stored status.
    pub status: Option<Status>,
    pub seq: Option<u64>,
    pub count: Option<u32>,
}

impl Stamp {
    /// Appends `fields` to `out` with this header in place of theirs, keeping their order.
    #[inline]
    pub fn apply<'a>(&self, fields: impl Iterator<Item = Field<'a>>, out: &mut Vec<u8>) {
        let mut seen = 0_u8;
        for field in fields {
            let id = field.key.id;
            let replaced = known::PER_MESSAGE.contains(&id)
                || (id == known::MSG_STATUS && self.status.is_some());
            if !replaced {
                crate::short::append(out, field.packed);
            } else if seen & (1 << id) == 0 {
                self.put(if field.key.is_spelt_out() { Key::known(id) } else { field.key }, out);
                seen |= 1 << id;
            }
        }
        for id in [known::MSG_TYPE, known::MSG_STATUS, known::SEQ_NUM, known::CONFLATE_COUNT] {
            if seen & (1 << id) == 0 {
                self.put(Key::known(id), out);
            }
        }
    }

    fn put(&self, key: Key, out: &mut Vec<u8>) {
        let (value, usual) = match key.id {
            known::MSG_TYPE => (self.msg_type.map(|code| code.0.into()), (Type::U8, 1)),
            known::MSG_STATUS => (self.status.map(|code| code.0.into()), (Type::U8, 1)),
            known::SEQ_NUM => (self.seq, (Type::U32, 4)),
            known::CONFLATE_COUNT => (self.count.map(u64::from), (Type::U16, 2)),
            _ => return,
        };
        if let Some(value) = value {
            let (kind, width) = if value >> (8 * usual.1) == 0 { usual } else { (Type::U64, 8) };
            put(out, key, kind, &value.to_le_bytes()[..width]);
        }
    }
}
