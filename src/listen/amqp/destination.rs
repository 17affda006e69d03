//! JMS's topics and queues as subjects, and what a link's capabilities say of them.

use std::borrow::Cow;

use super::protocol::{Condition, Fault, Terminus};
use crate::broker::{QUEUE_PREFIX, TEMPORARY_QUEUE_PREFIX};

/// How the names of the topics that the broker makes up begin.
pub const TEMPORARY_TOPIC_PREFIX: &str = "_INBOX.$TEMP.";

/// A kind of destination, under its number in a message's annotations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Queue = 0,
    Topic = 1,
    TemporaryQueue = 2,
    TemporaryTopic = 3,
}

impl Kind {
    pub fn of_number(number: u64) -> Self {
        match number {
            0 => Self::Queue,
            2 => Self::TemporaryQueue,
            3 => Self::TemporaryTopic,
            _ => Self::Topic,
        }
    }

    /// The kind and the name of the destination that a subject stands for.
    pub fn of_subject(subject: &[u8]) -> (Self, &[u8]) {
        match subject.strip_prefix(QUEUE_PREFIX) {
            Some(name) if name.starts_with(TEMPORARY_QUEUE_PREFIX) => (Self::TemporaryQueue, name),
            Some(name) => (Self::Queue, name),
            None if subject.starts_with(TEMPORARY_TOPIC_PREFIX.as_bytes()) => {
                (Self::TemporaryTopic, subject)
            }
            None => (Self::Topic, subject),
        }
    }

    pub fn is_queue(self) -> bool {
        matches!(self, Self::Queue | Self::TemporaryQueue)
    }

    /// The subject or pattern of the destination with this name. A `$SUB` string stays one.
    pub fn subject(self, name: &[u8]) -> Cow<'_, [u8]> {
        if self.is_queue() && !name.starts_with(crate::broker::options::PREFIX) {
            return [QUEUE_PREFIX, name].concat().into();
        }
        match name.strip_suffix(b"#") {
            Some(start) if start.is_empty() || start.ends_with(b".") => {
                [start, b">"].concat().into()
            }
            _ => name.into(),
        }
    }
}

/// The capabilities that a client asks of the broker's end of a link.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    /// With a kind, the link is a JMS link.
    pub kind: Option<Kind>,
    /// Several links take turns at one subscription.
    pub shared: bool,
    /// The subscription's name is the same for every client id.
    pub global: bool,
}

impl Capabilities {
    /// Clients do not check which capabilities they were given, so an unknown one is a fault.
    pub fn of(terminus: &Terminus) -> Result<Self, Fault> {
        let mut found = Self::default();
        for capability in terminus.capabilities() {
            match capability {
                b"queue" => found.kind = Some(Kind::Queue),
                b"topic" => found.kind = Some(Kind::Topic),
                b"temporary-queue" => found.kind = Some(Kind::TemporaryQueue),
                b"temporary-topic" => found.kind = Some(Kind::TemporaryTopic),
                b"shared" => found.shared = true,
                b"global" => found.global = true,
                other => return Err(unsupported("capability", other)),
            }
        }
        if found.shared {
            found.kind.get_or_insert(Kind::Topic);
        }
        Ok(found)
    }

    /// The subject, pattern or `$SUB` string that a link's address stands for.
    pub fn subject<'a>(&self, address: &'a [u8]) -> Cow<'a, [u8]> {
        self.kind.map_or(address.into(), |kind| kind.subject(address))
    }
}

pub fn unsupported(what: &str, name: &[u8]) -> Fault {
    let name = String::from_utf8_lossy(name);
    Fault::new(Condition::NotImplemented, format!("the {what} {name:?} is not supported"))
}
