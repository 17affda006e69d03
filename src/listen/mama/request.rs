//! The requests that a subscriber sends on `_MD.<source>`, and that the broker sends to publishers.

use std::sync::Arc;

use super::envelope::MAX_TOPIC_LEN;
use super::fields::{FieldList, PURPOSE, SUBSCRIPTION_TYPE, SYMBOL};
use crate::clock::Millis;
use crate::market;
use crate::market::binary::amqp::Put;
use crate::market::binary::topic::{from_subject, to_subject};
use crate::market::dictionary::Dictionary;
use crate::market::field::{Fields, Type};

pub const MARKET_DATA_ROOT: &[u8] = b"_MD.";
pub const DICTIONARY_ROOT: &[u8] = b"_MDDD.";
const DICTIONARY_SYMBOL: &[u8] = b".DATA_DICT";

/// The broker's inbox for a request is this and the topic, so a reply needs no record to be placed.
pub const ASK_INBOX: &[u8] = b"_INBOX.tickwell.";

/// How long a request waits for a publisher. The program itself gives up after 10 seconds.
pub const PATIENCE: Millis = 3000;
/// OpenMAMA sends a request before it is ready for the answer, and drops one that comes too soon.
/// It is ready a few microseconds later, or once its thread has the processor again.
pub const READINESS: Millis = 25;

/// A source of market data or of a dictionary, named by the subject on which its publishers listen:
/// `_MD.NYSE`, or `_MDDD.WOMBAT`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source(Arc<[u8]>);

impl Source {
    pub fn new(subject: &[u8]) -> Self {
        Self(subject.into())
    }

    /// The source whose requests go on this topic, if they are requests.
    pub fn of_topic(topic: &[u8]) -> Option<Self> {
        if topic.starts_with(DICTIONARY_ROOT) {
            return Some(Self::new(&to_subject(
                topic.strip_suffix(DICTIONARY_SYMBOL).unwrap_or(topic),
            )));
        }
        topic.starts_with(MARKET_DATA_ROOT).then(|| Self::new(&to_subject(topic)))
    }

    pub fn subject(&self) -> &[u8] {
        &self.0
    }

    /// What its subjects begin with: `NYSE` for `_MD.NYSE`, and `_MDDD.WOMBAT` for itself.
    pub fn prefix(&self) -> &[u8] {
        self.0.strip_prefix(MARKET_DATA_ROOT).unwrap_or(&self.0)
    }

    pub fn pattern(&self) -> Vec<u8> {
        [self.prefix(), b".>"].concat()
    }

    pub fn is_dictionary(&self) -> bool {
        self.0.starts_with(DICTIONARY_ROOT)
    }

    /// Whether its publishers can be asked for `subject`.
    pub fn has(&self, subject: &[u8]) -> bool {
        subject.strip_prefix(self.prefix()).is_some_and(|symbol| match self.is_dictionary() {
            true => symbol == DICTIONARY_SYMBOL,
            false => symbol.starts_with(b"."),
        })
    }
}

/// What is subscribed to. A publisher labels its image by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Fields = 0,
    Book = 2,
    Dictionary = 4,
    /// A group or a symbol list: many members under one subject, which only a publisher can serve.
    Members = -1,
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
    pub source: Source,
    /// Such as `NYSE.IBM`.
    pub subject: Vec<u8>,
    pub content: Content,
    pub purpose: Purpose,
}

/// A program's request, with what the link that serves it needs to know.
#[derive(Clone)]
pub struct Call {
    pub request: Request,
    /// `None` if the program wants no initial.
    pub inbox: Option<Vec<u8>>,
    /// The request as it was sent, where only a publisher can answer it.
    pub to_relay: Option<Vec<u8>>,
    /// The program had this subscription on a connection that was lost, and knows that it is stale.
    pub resumes: bool,
}

impl Call {
    pub fn heap_bytes(&self) -> usize {
        let parts = self.inbox.iter().chain(&self.to_relay).map(Vec::len);
        self.request.heap_bytes() + parts.sum::<usize>()
    }
}

impl Request {
    /// `None` if this is some other message.
    pub fn read(topic: &[u8], payload: &[u8], dictionary: &Dictionary) -> Option<Self> {
        let source = Source::of_topic(topic)?;
        if source.is_dictionary() {
            let subject = to_subject(topic);
            let request = Self::new(&source, &subject, Content::Dictionary, Purpose::Dictionary);
            return topic.ends_with(DICTIONARY_SYMBOL).then_some(request);
        }
        let mut packed = Vec::new();
        market::decode(payload, dictionary, &mut packed).ok()?;
        let field = |fid| Fields::new(&packed).find(|field| dictionary.fid(field.key) == fid);
        let number = |fid| field(fid)?.whole::<i64>();
        let symbol = field(SYMBOL)
            .filter(|symbol| symbol.kind == Type::STRING && symbol.bytes.len() <= MAX_TOPIC_LEN)?;
        let source_name = topic.strip_prefix(MARKET_DATA_ROOT)?;
        Some(Self {
            source,
            subject: to_subject(&[source_name, symbol.bytes].join(&b'.')).into(),
            content: match number(SUBSCRIPTION_TYPE).unwrap_or(0) {
                0 => Content::Fields,
                2 => Content::Book,
                _ => Content::Members,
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

    /// A dictionary's source takes only one kind of request, whatever `content` and `purpose` say.
    pub fn new(source: &Source, subject: &[u8], content: Content, purpose: Purpose) -> Self {
        let (content, purpose) = match source.is_dictionary() {
            true => (Content::Dictionary, Purpose::Dictionary),
            false => (content, purpose),
        };
        Self { source: source.clone(), subject: subject.to_vec(), content, purpose }
    }

    /// Whether one image is all that it asks for.
    pub fn is_for_one_image(&self) -> bool {
        matches!(self.purpose, Purpose::Snapshot | Purpose::Dictionary)
    }

    pub fn heap_bytes(&self) -> usize {
        self.source.subject().len() + self.subject.len()
    }

    /// The topic that the request goes on.
    pub fn topic(&self) -> Vec<u8> {
        let is_dictionary = self.source.is_dictionary();
        from_subject(if is_dictionary { &self.subject } else { self.source.subject() }).into()
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let topic = from_subject(&self.subject);
        let source_len = from_subject(self.source.prefix()).len();
        let symbol = topic.get(source_len + 1..).unwrap_or_default();
        let stamps = [
            (SYMBOL, Put::String(symbol)),
            (SUBSCRIPTION_TYPE, Put::Int(self.content as i32)),
            (PURPOSE, Put::Int(self.purpose as i32)),
        ];
        FieldList::EMPTY.write(&stamps, out);
    }
}
