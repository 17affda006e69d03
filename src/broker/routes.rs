//! Who is subscribed to what.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::durable::Durable;
use super::is_set;
use super::record::Tag;
use super::session::Session;
use crate::trie::Trie;

pub struct Subscription {
    id: u64,
    pub tag: Tag,
    pub pattern: Box<[u8]>,
    pub group: Option<Box<[u8]>>,
    pub session: Arc<Session>,
    /// The connection whose messages it does not want, or 0.
    pub no_echo_from: u64,
    /// The user may hear only part of the pattern.
    pub restricted: AtomicBool,
    delivered: AtomicU64,
    /// The count of an unsubscribe.
    pub limit: AtomicU64,
}

impl Subscription {
    pub fn new(tag: Tag, pattern: &[u8], session: Arc<Session>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            tag,
            pattern: pattern.into(),
            group: None,
            session,
            no_echo_from: 0,
            restricted: AtomicBool::new(false),
            delivered: AtomicU64::new(0),
            limit: AtomicU64::new(u64::MAX),
        }
    }

    /// Whether each message has to be considered alone.
    #[inline]
    pub fn is_selective(&self) -> bool {
        is_set(&self.restricted) || self.limit.load(Relaxed) != u64::MAX
    }

    pub fn is_spent(&self) -> bool {
        self.delivered.load(Relaxed) >= self.limit.load(Relaxed)
    }

    #[inline]
    pub fn wants(&self, subject: &[u8], publisher: u64) -> bool {
        !self.is_echo(publisher)
            && !self.is_spent()
            && (!is_set(&self.restricted) || self.session.may_hear(subject))
    }

    #[inline]
    pub fn is_echo(&self, publisher: u64) -> bool {
        self.no_echo_from == publisher && publisher != 0
    }

    /// Counts deliveries, and says whether the first is within the limit.
    #[inline]
    pub fn count(&self, messages: u64) -> bool {
        self.delivered.fetch_add(messages, Relaxed) < self.limit.load(Relaxed)
    }
}

type Subscriptions = IndexMap<u64, Arc<Subscription>, RandomState>;

/// The subscriptions to one pattern, by how a message reaches them.
#[derive(Default)]
pub struct Node {
    /// Those that take messages as published, so that a run can be passed on whole.
    pub unread: Subscriptions,
    pub grouped: Subscriptions,
    /// Those whose options depend on what is in a message.
    pub reading: Subscriptions,
}

impl Node {
    fn list_for(&mut self, subscription: &Subscription) -> &mut Subscriptions {
        match &subscription.session.options {
            Some(options) if !options.takes_messages_unread() => &mut self.reading,
            _ if subscription.group.is_some() => &mut self.grouped,
            _ => &mut self.unread,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.unread.values().chain(self.grouped.values()).chain(self.reading.values())
    }
}

#[derive(Default)]
pub struct Routes {
    pub subscriptions: Trie<Node>,
    pub durables: Trie<Vec<Arc<Durable>>>,
}

impl Routes {
    pub fn add(&mut self, subscription: &Arc<Subscription>) {
        let list = self.subscriptions.entry(&subscription.pattern).list_for(subscription);
        list.insert(subscription.id, subscription.clone());
    }

    pub fn remove(&mut self, subscription: &Subscription) {
        self.subscriptions.retain(&subscription.pattern, |node| {
            node.list_for(subscription).swap_remove(&subscription.id);
            node.all().next().is_some()
        });
    }
}
