//! What all connections of a VPN work with.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::memory::Memory;
use super::monitor::Monitor;
use super::unstored::Unstored;
use crate::cache::Caches;
use crate::market::dictionary::Dictionary;
use crate::store::history::History;

pub struct Shared {
    pub caches: Caches,
    /// One for each cache, set at the start for those that keep history.
    pub(super) histories: Box<[OnceLock<Arc<History>>]>,
    pub(super) unstored: Unstored,
    pub monitor: Monitor,
    pub memory: Arc<Memory>,
    /// Reads messages on subjects that no cache holds.
    pub dictionary: Arc<Dictionary>,
    /// Connections with subscriptions that have had the count of their unsubscribe.
    pub(super) with_spent_subscriptions: Mutex<BTreeSet<u64>>,
    /// Wakes the VPN's upkeep ahead of its next tick.
    pub(super) has_chores: Notify,
}

impl Shared {
    pub(super) fn new(caches: Caches, memory: Arc<Memory>, node: &str) -> Arc<Self> {
        Arc::new(Self {
            histories: caches.all.iter().map(|_| OnceLock::new()).collect(),
            caches,
            unstored: Unstored::default(),
            monitor: Monitor::new(node),
            memory,
            dictionary: Arc::new(Dictionary::standard()),
            with_spent_subscriptions: Mutex::default(),
            has_chores: Notify::new(),
        })
    }

    #[inline]
    pub fn history_of(&self, cache_number: usize) -> Option<&Arc<History>> {
        self.histories[cache_number].get()
    }

    pub fn dictionary_for(&self, subject: &[u8]) -> &Arc<Dictionary> {
        self.caches.holding(subject).map_or(&self.dictionary, |cache| cache.dictionary(subject))
    }
}
