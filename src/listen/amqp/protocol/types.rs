//! The small things that frames, sessions and the listener all speak of.

use crate::market::binary::amqp::{Item, Malformed, Put, code};

/// The descriptors of what is not a performative or a section.
pub mod descriptor {
    pub const ERROR: u8 = 0x1d;
    pub const ACCEPTED: u8 = 0x24;
    pub const REJECTED: u8 = 0x25;
    pub const RELEASED: u8 = 0x26;
    pub const MODIFIED: u8 = 0x27;
    pub const SOURCE: u8 = 0x28;
    pub const TARGET: u8 = 0x29;
    pub const COORDINATOR: u8 = 0x30;
    pub const DECLARE: u8 = 0x31;
    pub const DISCHARGE: u8 = 0x32;
    pub const DECLARED: u8 = 0x33;
    pub const TRANSACTIONAL_STATE: u8 = 0x34;
}

/// Never reused within a connection, although its channel and handle may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId {
    pub(super) channel: u16,
    pub(super) handle: u32,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Settled,
    /// The client settles it, and nothing depends on that.
    Unsettled,
    /// Unsettled, and this number comes back with the client's outcome.
    Receipt(u64),
}

/// What a client did with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accepted,
    /// The message is no good to anybody.
    Rejected,
    /// The client did not act on it.
    Released,
    /// The client tried, and the attempt counts.
    Failed,
    /// It must not come on this link again.
    Undeliverable,
}

impl Outcome {
    /// `None` is no state, or one that is no outcome.
    pub(super) fn read(state: Item) -> Result<Option<Self>, Malformed> {
        if state.is_null() {
            return Ok(None);
        }
        let (descriptor, list) = state.composite()?;
        Ok(match descriptor {
            descriptor::ACCEPTED => Some(Self::Accepted),
            descriptor::REJECTED => Some(Self::Rejected),
            descriptor::RELEASED => Some(Self::Released),
            descriptor::MODIFIED => Some(match list.fields()?.map(flag) {
                [_, true] => Self::Undeliverable,
                [true, false] => Self::Failed,
                [false, false] => Self::Released,
            }),
            _ => None,
        })
    }
}

/// The broker's name for a transaction of one connection. It never gives out 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransactionId(pub u64);

impl TransactionId {
    pub(super) fn read(item: Item) -> Self {
        let bytes = item.bytes().and_then(|bytes| bytes.try_into().ok());
        Self(bytes.map_or(0, u64::from_be_bytes))
    }
}

/// The state of a delivery, as a transfer or a disposition gives it.
#[derive(Clone, Copy, Debug, Default)]
pub struct State {
    pub outcome: Option<Outcome>,
    pub transaction: Option<TransactionId>,
}

impl State {
    #[inline]
    pub(super) fn read(state: Item) -> Result<Self, Malformed> {
        if state.is_null() {
            return Ok(Self::default());
        }
        let (descriptor::TRANSACTIONAL_STATE, list) = state.composite()? else {
            return Ok(Self { outcome: Outcome::read(state)?, transaction: None });
        };
        let [id, outcome] = list.fields()?;
        Ok(Self { outcome: Outcome::read(outcome)?, transaction: Some(TransactionId::read(id)) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Decode,
    Framing,
    IllegalState,
    InvalidField,
    NotFound,
    Unauthorized,
    ResourceLimit,
    ResourceLocked,
    NotImplemented,
    MessageSize,
    Stolen,
    Forced,
    UnattachedHandle,
    UnknownTransaction,
    RolledBack,
}

impl Condition {
    pub fn symbol(self) -> &'static str {
        match self {
            Self::Decode => "amqp:decode-error",
            Self::Framing => "amqp:connection:framing-error",
            Self::IllegalState => "amqp:illegal-state",
            Self::InvalidField => "amqp:invalid-field",
            Self::NotFound => "amqp:not-found",
            Self::Unauthorized => "amqp:unauthorized-access",
            Self::ResourceLimit => "amqp:resource-limit-exceeded",
            Self::ResourceLocked => "amqp:resource-locked",
            Self::NotImplemented => "amqp:not-implemented",
            Self::MessageSize => "amqp:link:message-size-exceeded",
            Self::Stolen => "amqp:link:stolen",
            Self::Forced => "amqp:connection:forced",
            Self::UnattachedHandle => "amqp:session:unattached-handle",
            Self::UnknownTransaction => "amqp:transaction:unknown-id",
            Self::RolledBack => "amqp:transaction:rollback",
        }
    }
}

/// Why a message, a link or a connection was turned away, as the client is told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {description}", condition.symbol())]
pub struct Fault {
    pub condition: Condition,
    pub description: String,
}

impl Fault {
    pub fn new(condition: Condition, description: impl Into<String>) -> Self {
        Self { condition, description: description.into() }
    }

    /// The fields of an AMQP error, short enough for the smallest frame.
    pub(super) fn fields(&self) -> [Put<'_>; 2] {
        let text = &self.description[..self.description.floor_char_boundary(320)];
        [Put::Symbol(self.condition.symbol()), Put::String(text.as_bytes())]
    }
}

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Self::new(Condition::Decode, error.to_string())
    }
}

pub(super) fn optional(item: Item) -> Result<Option<u32>, Malformed> {
    if item.is_null() { Ok(None) } else { required(item).map(Some) }
}

pub(super) fn required(item: Item) -> Result<u32, Malformed> {
    item.unsigned().and_then(|number| number.try_into().ok()).ok_or(Malformed)
}

pub(super) fn flag(item: Item) -> bool {
    item.boolean() == Some(true)
}

/// The symbols of a field that holds none, one, or an array of them.
pub(super) fn symbols(item: Item<'_>) -> impl Iterator<Item = &[u8]> {
    let is_array = matches!(item.code, code::ARRAY8 | code::ARRAY32);
    let array = item.array().ok().filter(|_| is_array);
    let in_array = array.into_iter().flat_map(|(code, count, mut bodies)| {
        (0..count).map_while(move |_| bodies.body_of(code).ok()?.bytes())
    });
    // Some clients send a list where the standard has an array.
    let in_list = item.elements().into_iter().flatten().filter_map(|item| item.ok()?.bytes());
    item.bytes().into_iter().chain(in_array).chain(in_list)
}
