//! One connection's subscriptions, by the tags that its listener gave them.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::outbox::SessionKey;
use super::record::{Pattern, Tag};
use super::router::Subscription;
use crate::subject;

pub enum Entry {
    /// A plain subscription, or a session on one pattern.
    One(Arc<Subscription>),
    Following(Box<Following>),
}

/// A session that is given its patterns as it goes.
pub struct Following {
    pub tag: Tag,
    pub session: SessionKey,
    pub by_pattern: HashMap<Pattern, Arc<Subscription>>,
}

impl Entry {
    fn tag(&self) -> &[u8] {
        match self {
            Self::One(only) => &only.tag,
            Self::Following(following) => &following.tag,
        }
    }

    /// The session that it has to itself.
    pub fn session(&self) -> Option<SessionKey> {
        match self {
            Self::One(only) => (!only.is_plain).then_some(only.session),
            Self::Following(following) => Some(following.session),
        }
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        let (only, following) = match self {
            Self::One(only) => (Some(only), None),
            Self::Following(following) => (None, Some(following.by_pattern.values())),
        };
        only.into_iter().chain(following.into_iter().flatten())
    }

    /// What it counts for against `max_subscriptions`.
    fn weight(&self) -> usize {
        if let Self::Following(following) = self { following.by_pattern.len().max(1) } else { 1 }
    }
}

/// Its lock comes after the routes'.
#[derive(Default)]
pub struct Subscriptions {
    by_tag: HashTable<Entry>,
    hasher: RandomState,
    count: usize,
    plain: usize,
}

impl Subscriptions {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_plain(&self) -> bool {
        self.plain > 0
    }

    /// What the plain session is called in reports and events.
    pub fn first_plain_patterns(&self) -> String {
        let plain = self.routes().filter(|subscription| subscription.is_plain);
        let first = plain.take(self.plain.min(4)).map(|plain| subject::text(&plain.pattern));
        first.collect::<Vec<_>>().join(" ")
    }

    /// The number of patterns of each session that may have several, by its id.
    pub fn counts(&self, plain: SessionKey) -> HashMap<u64, usize> {
        let following = self.by_tag.iter().filter_map(|entry| match entry {
            Entry::Following(following) => Some((following.session.id, following.by_pattern.len())),
            Entry::One(_) => None,
        });
        following.chain([(plain.id, self.plain)]).collect()
    }

    pub fn get(&self, tag: &[u8]) -> Option<&Entry> {
        self.by_tag.find(self.hasher.hash_one(tag), |entry| entry.tag() == tag)
    }

    /// The tag must not be in use.
    pub fn insert(&mut self, entry: Entry) {
        self.count += entry.weight();
        self.plain += usize::from(entry.session().is_none());
        let hash_of = |entry: &Entry| self.hasher.hash_one(entry.tag());
        self.by_tag.insert_unique(hash_of(&entry), entry, hash_of);
    }

    pub fn remove(&mut self, tag: &[u8]) -> Option<Entry> {
        let found = self.by_tag.find_entry(self.hasher.hash_one(tag), |entry| entry.tag() == tag);
        let (entry, _) = found.ok()?.remove();
        self.count -= entry.weight();
        self.plain -= usize::from(entry.session().is_none());
        Some(entry)
    }

    /// Changes the patterns of a session that follows several.
    pub fn change<T>(&mut self, tag: &[u8], change: impl FnOnce(&mut Following) -> T) -> Option<T> {
        let mut entry = self.remove(tag)?;
        let result = if let Entry::Following(following) = &mut entry {
            Some(change(following))
        } else {
            None
        };
        self.insert(entry);
        result
    }

    pub fn contains(&self, subscription: &Arc<Subscription>) -> bool {
        let known = self.get(&subscription.tag).and_then(|entry| match entry {
            Entry::One(only) => Some(only),
            Entry::Following(following) => following.by_pattern.get(&subscription.pattern),
        });
        known.is_some_and(|known| Arc::ptr_eq(known, subscription))
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.by_tag.iter().flat_map(Entry::routes)
    }

    pub fn into_routes(self) -> impl Iterator<Item = Arc<Subscription>> + Send {
        self.by_tag.into_iter().flat_map(Entry::into_routes)
    }
}

impl Entry {
    pub fn into_routes(self) -> impl Iterator<Item = Arc<Subscription>> + Send {
        let (only, following) = match self {
            Self::One(only) => (Some(only), None),
            Self::Following(following) => (None, Some(following.by_pattern.into_values())),
        };
        only.into_iter().chain(following.into_iter().flatten())
    }
}
