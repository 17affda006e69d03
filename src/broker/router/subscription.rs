//! One route: a pattern, and the session that its messages go to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::broker::options::{Images, Options};
use crate::broker::outbox::{Outbox, SessionKey, Touched};
use crate::broker::record::{Pattern, Record, Tag};

/// How a message reaches a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// As it was published, in a run with its neighbours.
    Run,
    /// As it was published, if this member of a queue group is picked.
    Group,
    /// As a change, while its subject's shard is locked.
    Change,
    /// The same, and it may have to see the image before the change.
    Conflated,
    /// Through a channel, with the others that keep the same picture.
    Channel,
    /// Through a lens, with the others that hold the same view.
    View,
    /// The same, and it may have to see the image before the change.
    ConflatedView,
}

impl Way {
    pub const COUNT: usize = 7;

    /// The way for a session with these options. Channels are for wildcards that may all be heard.
    pub fn of(options: &Options, suits_channel: bool) -> Self {
        match options.images {
            _ if options.takes_messages_unread() => Self::Run,
            _ if options.view.is_some() && options.conflate.is_some() => Self::ConflatedView,
            _ if options.view.is_some() => Self::View,
            _ if options.conflate.is_some() => Self::Conflated,
            Some(Images::ThenDeltas | Images::Full) if suits_channel => Self::Channel,
            _ => Self::Change,
        }
    }
}

/// A subscription's queue group.
pub struct Group {
    pub name: Box<[u8]>,
    /// Keeps this node in the group on the bus.
    pub on_the_bus: Option<Box<dyn Send + Sync>>,
}

pub struct Subscription {
    pub outbox: Arc<Outbox>,
    pub session: SessionKey,
    /// Where it is in its node's list. It changes only while the routes are locked for writing.
    pub(super) index: AtomicU32,
    pub tag: Tag,
    pub pattern: Pattern,
    pub group: Option<Box<Group>>,
    /// It is one of those that share the connection's plain session.
    pub is_plain: bool,
    /// It does not want its own connection's messages.
    pub no_echo: bool,
    /// Its session converts or conflates.
    pub reads_fields: bool,
    /// Its session conflates trades too.
    pub latest: bool,
    /// The audit file needs its count, and its session cannot give that.
    pub is_metered: bool,
    /// The user may hear only part of the pattern.
    pub is_restricted: AtomicBool,
    delivered: AtomicU64,
    /// The count of an unsubscribe.
    limit: AtomicU64,
}

impl Subscription {
    pub fn new(outbox: &Arc<Outbox>, session: SessionKey, tag: Tag, pattern: &[u8]) -> Self {
        Self {
            outbox: outbox.clone(),
            session,
            index: AtomicU32::new(0),
            tag,
            pattern: Pattern::from_slice(pattern),
            group: None,
            is_plain: false,
            no_echo: false,
            reads_fields: false,
            latest: false,
            is_metered: false,
            is_restricted: AtomicBool::new(false),
            delivered: AtomicU64::new(0),
            limit: AtomicU64::new(u64::MAX),
        }
    }

    pub fn group_name(&self) -> &[u8] {
        self.group.as_ref().map_or(&[], |group| &group.name)
    }

    pub fn connection(&self) -> u64 {
        self.outbox.subscriber.connection
    }

    /// What tells its records from others in its session's backlog.
    #[inline]
    pub fn tag_in_backlog(&self) -> &[u8] {
        if self.is_plain { &self.tag } else { &[] }
    }

    /// Whether each message has to be considered alone.
    #[inline]
    pub fn is_selective(&self) -> bool {
        self.is_restricted.load(Relaxed) || self.limit.load(Relaxed) != u64::MAX
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.delivered.load(Relaxed) >= self.limit.load(Relaxed)
    }

    /// The messages that were queued for it.
    pub fn delivered(&self) -> u64 {
        self.delivered.load(Relaxed).min(self.limit.load(Relaxed))
    }

    /// Ends it after `total` messages in all. Returns false if it has had them already.
    pub fn limit_deliveries(&self, total: u64) -> bool {
        if !self.is_spent() {
            self.limit.store(total, Relaxed);
        }
        !self.is_spent()
    }

    #[inline]
    pub fn wants(&self, subject: &[u8], publisher: u64) -> bool {
        !self.is_echo(publisher)
            && !self.is_spent()
            && !self.outbox.is_gone()
            && (!self.is_restricted.load(Relaxed) || self.outbox.subscriber.may_hear(subject))
    }

    #[inline]
    pub fn is_echo(&self, publisher: u64) -> bool {
        self.no_echo && self.connection() == publisher
    }

    /// Counts deliveries, and says whether the first is within the limit.
    #[inline]
    pub fn count(&self, messages: u64) -> bool {
        let before = self.delivered.fetch_add(messages, Relaxed);
        let limit = self.limit.load(Relaxed);
        if before < limit && before + messages >= limit {
            self.outbox.note_spent(self.tag.clone());
        }
        before < limit
    }

    /// Delivers one message as it is. Returns false if the session turned it away.
    pub fn push(&self, record: Record<'_>, persistent: bool, touched: &mut Touched) -> bool {
        !self.count(1)
            || self.outbox.push(self.session, self.tag_in_backlog(), record, persistent, touched)
    }
}
