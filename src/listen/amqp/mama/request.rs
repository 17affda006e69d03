//! The requests that a subscriber sends on `_MD.<source>`, and that the broker sends to publishers.

use super::address::{DICTIONARY_REQUESTS, REQUESTS};
use super::envelope::MAX_TOPIC_LEN;
use super::fields::FieldList;
use crate::market::binary::amqp::Put;
use crate::market::binary::topic;
use crate::market::{
    self,
    dictionary::Dictionary,
    field::{Fields, Type},
};

pub const SUBSCRIPTION_TYPE: u16 = 60;
pub const PURPOSE: u16 = 61;
pub const SYMBOL: u16 = 71;

/// The broker's inbox for a request is this and the topic, so a reply needs no record to be placed.
pub const ASK_INBOX: &[u8] = b"_INBOX.tickwell.";
const DICTIONARY_SYMBOL: &[u8] = b"DATA_DICT";

/// What is subscribed to. A publisher labels its image by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Fields = 0,
    Book = 2,
    Dictionary = 4,
    /// A group or a symbol list, which only a publisher can answer.
    Other = -1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Subscribe = 0,
    Snapshot = 1,
    /// A reminder of interest, which needs no answer.
    Refresh = 4,
    Dictionary = 5,
    Recap = 10,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The subject on which a publisher listens for this request, such as `_MD.NYSE`.
    pub desk: Vec<u8>,
    /// Such as `NYSE.IBM`.
    pub subject: Vec<u8>,
    pub content: Content,
    pub purpose: Purpose,
}

impl Request {
    /// `None` if this is some other message.
    pub fn read(topic: &[u8], payload: &[u8], dictionary: &Dictionary) -> Option<Self> {
        if topic.starts_with(DICTIONARY_REQUESTS) {
            let desk =
                topic::to_subject(topic.strip_suffix(DICTIONARY_SYMBOL)?.strip_suffix(b".")?)
                    .into();
            let subject = topic::to_subject(topic).into();
            return Some(Self {
                desk,
                subject,
                content: Content::Dictionary,
                purpose: Purpose::Dictionary,
            });
        }
        let mut packed = Vec::new();
        market::decode(payload, dictionary, &mut packed).ok()?;
        let field = |fid| Fields::new(&packed).find(|field| dictionary.fid(field.key) == fid);
        let number = |fid| field(fid)?.whole::<i64>();
        let symbol = field(SYMBOL)
            .filter(|symbol| symbol.kind == Type::STRING && symbol.bytes.len() <= MAX_TOPIC_LEN)?
            .bytes;
        Some(Self {
            desk: topic::to_subject(topic).into(),
            subject: topic::to_subject(&[topic.strip_prefix(REQUESTS)?, symbol].join(&b'.')).into(),
            content: match number(SUBSCRIPTION_TYPE).unwrap_or(0) {
                0 => Content::Fields,
                2 => Content::Book,
                _ => Content::Other,
            },
            purpose: match number(PURPOSE)? {
                0 => Purpose::Subscribe,
                1 => Purpose::Snapshot,
                2..=4 => Purpose::Refresh,
                7..=10 | 12 => Purpose::Recap,
                _ => return None,
            },
        })
    }

    pub fn to_publisher(desk: &[u8], subject: &[u8], content: Content, purpose: Purpose) -> Self {
        let is_dictionary = desk.starts_with(DICTIONARY_REQUESTS);
        let (content, purpose) = if is_dictionary {
            (Content::Dictionary, Purpose::Dictionary)
        } else {
            (content, purpose)
        };
        Self { desk: desk.to_vec(), subject: subject.to_vec(), content, purpose }
    }

    /// The topic that the request goes on.
    pub fn topic(&self) -> Vec<u8> {
        topic::from_subject(if self.content == Content::Dictionary {
            &self.subject
        } else {
            &self.desk
        })
        .into()
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let topic = topic::from_subject(&self.subject);
        let source_len = topic::from_subject(source_of(&self.desk)).len();
        let symbol = topic.get(source_len + 1..).unwrap_or_default();
        let stamps = [
            (SYMBOL, Put::String(symbol)),
            (SUBSCRIPTION_TYPE, Put::Int(self.content as i32)),
            (PURPOSE, Put::Int(self.purpose as i32)),
        ];
        FieldList::EMPTY.write(&stamps, out);
    }
}

/// What the subjects of a desk begin with: `NYSE` for `_MD.NYSE`, and `_MDDD.WOMBAT` for itself.
pub fn source_of(desk: &[u8]) -> &[u8] {
    desk.strip_prefix(REQUESTS).unwrap_or(desk)
}
