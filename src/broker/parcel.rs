//! What one batch has for the other nodes, on its way to the bus.
//!
//! ```text
//! kind: u8 | flags: u8 | subject: u16 | reply: u16 | headers: u16 | payload: u32 | time: u64 |
//! if it follows one: origin: u64, tag: u64 | if it has one: question: u64 | the bytes whose lengths were given
//! ```

use bytes::{Buf, BufMut};

use super::order::MessageId;
use super::record::Message;
use crate::clock::Nanos;

const HEAD_LEN: usize = 20;
const FOLLOWS: u8 = 1;
const HAS_QUESTION: u8 = 2;
const HAS_SERVED_GROUPS: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemKind {
    /// A client's message.
    Carried,
    /// A client's message on this subject was refused, so the subject's image lacks it.
    Refused,
    /// An event or a recap request.
    Announcement,
    /// A request to another node.
    Request,
    /// A client's answer to a request that came from the bus, on a subject that is not carried.
    Reply,
    /// Nothing is sent, but answers to this message's reply subject are to be listened for.
    Listen,
}

/// What the other nodes are told with a carried message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// They are to say, under this number, how many of their durables have stored it.
    pub question: Option<u64>,
    /// This node's queue groups have had it, so no member anywhere gets it from the bus.
    pub has_served_groups: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Item<'a> {
    pub kind: ItemKind,
    pub message: Message<'a>,
    /// It was published no later than this.
    pub time: Nanos,
    pub follows: Option<MessageId>,
    pub notes: Notes,
}

#[derive(Debug, Default)]
pub struct Parcel {
    /// The connection that published.
    pub connection: u64,
    /// Nothing in it was published before this.
    pub earliest: Nanos,
    /// The items that the other nodes count.
    pub numbered: u64,
    bytes: Vec<u8>,
}

impl Parcel {
    pub fn new(connection: u64, earliest: Nanos) -> Self {
        Self { connection, earliest, ..Self::default() }
    }

    /// For a message of the broker's own, which has no place in any order.
    pub fn of(kind: ItemKind, message: Message<'_>) -> Self {
        let mut parcel = Self::default();
        parcel.push(Item { kind, message, time: 0, follows: None, notes: Notes::default() });
        parcel
    }

    #[inline]
    pub fn push(&mut self, item: Item<'_>) {
        let Message { subject, reply, headers, payload } = item.message;
        let mut head = [0; HEAD_LEN];
        let mut rest = &mut head[..];
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        let flags = flag(item.follows.is_some(), FOLLOWS)
            | flag(item.notes.question.is_some(), HAS_QUESTION)
            | flag(item.notes.has_served_groups, HAS_SERVED_GROUPS);
        rest.put_slice(&[item.kind as u8, flags]);
        for part in [subject, reply, headers] {
            rest.put_u16_le(part.len() as u16);
        }
        rest.put_u32_le(payload.len() as u32);
        rest.put_u64_le(item.time);
        self.bytes.extend_from_slice(&head);
        if let Some(MessageId { origin, tag }) = item.follows {
            self.bytes.put_u64_le(origin);
            self.bytes.put_u64_le(tag);
        }
        if let Some(question) = item.notes.question {
            self.bytes.put_u64_le(question);
        }
        for part in [subject, reply, headers, payload] {
            self.bytes.extend_from_slice(part);
        }
        self.numbered += u64::from(matches!(item.kind, ItemKind::Carried | ItemKind::Refused));
    }

    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        use ItemKind::{Announcement, Carried, Listen, Refused, Reply, Request};
        let mut bytes = &self.bytes[..];
        std::iter::from_fn(move || {
            let mut head = bytes.split_off(..HEAD_LEN)?;
            let kind = [Carried, Refused, Announcement, Request, Reply, Listen]
                [usize::from(head.get_u8())];
            let flags = head.get_u8();
            let follows = (flags & FOLLOWS != 0)
                .then(|| MessageId { origin: bytes.get_u64_le(), tag: bytes.get_u64_le() });
            let notes = Notes {
                question: (flags & HAS_QUESTION != 0).then(|| bytes.get_u64_le()),
                has_served_groups: flags & HAS_SERVED_GROUPS != 0,
            };
            let message = Message {
                subject: bytes.split_off(..usize::from(head.get_u16_le()))?,
                reply: bytes.split_off(..usize::from(head.get_u16_le()))?,
                headers: bytes.split_off(..usize::from(head.get_u16_le()))?,
                payload: bytes.split_off(..head.get_u32_le() as usize)?,
            };
            Some(Item { kind, message, time: head.get_u64_le(), follows, notes })
        })
    }

    /// Gives back the room that it will not use, before it waits in a queue.
    pub fn seal(&mut self) {
        self.bytes.shrink_to_fit();
    }

    pub fn footprint(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity()
    }
}
