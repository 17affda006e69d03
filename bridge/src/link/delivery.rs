//! A message from the broker that waits for its queue.

use crate::wire::{MESSAGE_COST, Message};

/// What a delivery is, as its subject tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// A message on a topic. If it has an inbox, it is a request.
    Published,
    /// A message for the inbox that it names.
    Reply,
    /// An image on a topic, which answers the request from its inbox.
    Image,
    /// The broker will not follow the topic. The payload says why.
    Refused,
    /// Not the broker's: the connection was lost at this place.
    Lost,
}

pub struct Delivery {
    pub meaning: Meaning,
    /// The name, the inbox and the payload, in one allocation.
    bytes: Box<[u8]>,
    name_len: usize,
    inbox_len: usize,
}

impl Delivery {
    pub fn new(Message { subject, reply_to, payload, .. }: Message<'_>) -> Self {
        let prefixes = [
            ("$MAMA.reply.", Meaning::Reply),
            ("$MAMA.image.", Meaning::Image),
            ("$MAMA.refused.", Meaning::Refused),
        ];
        let (name, meaning) = prefixes
            .into_iter()
            .find_map(|(prefix, meaning)| Some((subject.strip_prefix(prefix.as_bytes())?, meaning)))
            .unwrap_or((subject, Meaning::Published));
        let bytes = [name, reply_to, payload].concat().into();
        Self { meaning, bytes, name_len: name.len(), inbox_len: reply_to.len() }
    }

    pub fn lost() -> Self {
        Self { meaning: Meaning::Lost, bytes: Box::default(), name_len: 0, inbox_len: 0 }
    }

    pub fn name(&self) -> &[u8] {
        &self.bytes[..self.name_len]
    }

    pub fn inbox(&self) -> &[u8] {
        &self.bytes[self.name_len..][..self.inbox_len]
    }

    pub fn payload(&self) -> &[u8] {
        &self.bytes[self.name_len + self.inbox_len..]
    }

    /// The credit that the broker spent on it.
    pub fn cost(&self) -> usize {
        if self.meaning == Meaning::Lost { 0 } else { MESSAGE_COST + self.payload().len() }
    }
}
