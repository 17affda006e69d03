//! What a VPN knows of its OpenMAMA programs.
//!
//! No lock here is held while calling the broker, so they may be taken inside a batch or a pull.
//! The directory's comes before the publishers'.

mod directory;
mod groups;
mod publishers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use self::directory::{Directory, LinkName};
use self::groups::Groups;
pub use self::groups::Membership;
pub use self::publishers::Held;
use self::publishers::{Full, Publishers};
use super::mailbox::{Command, LinkHandle};
use super::request::{Content, Request, Source};
use crate::broker::{Broker, Connection, Departure, Refusal, Vpn};
use crate::cache::Reason;
use crate::clock::{self, Millis};

/// Past this many, any connection may be one of them.
const MAX_FEEDERS: usize = 4096;
/// Entries of a table that are gone through under one hold of its lock.
const STEP: usize = 256;
/// The missing symbols of a source that unidentified programs are offered each second.
const TRIALS_PER_SOURCE: usize = 3;

/// Each VPN's exchange.
pub struct Exchanges(BTreeMap<String, Arc<Exchange>>);

impl Exchanges {
    pub fn new(broker: &Broker) -> Self {
        Self(broker.vpns().map(|vpn| (vpn.name.clone(), Exchange::new(vpn.clone()))).collect())
    }

    pub fn of(&self, vpn: &Vpn) -> &Arc<Exchange> {
        let exchange = &self.0[&vpn.name];
        // Without it dictionaries are served from the file, and the broker has counted why.
        exchange.caches_dictionaries.call_once(|| _ = vpn.cache_pattern("_MDDD.>"));
        exchange
    }

    /// Runs for as long as the broker does.
    pub async fn keep_up(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let exchanges = self.clone();
            let tick =
                move || exchanges.0.values().for_each(|exchange| exchange.tick(clock::now()));
            if let Err(error) = tokio::task::spawn_blocking(tick).await
                && error.is_panic()
            {
                std::panic::resume_unwind(error.into_panic());
            }
        }
    }
}

pub struct Exchange {
    pub vpn: Arc<Vpn>,
    pub(super) groups: Groups,
    directory: Mutex<Directory>,
    publishers: Mutex<Publishers>,
    /// Saves publishers that lock while nothing is being asked.
    has_asks: AtomicBool,
    /// The connections on which OpenMAMA programs have published. Their images outlast them.
    feeders: Mutex<Vec<u64>>,
    caches_dictionaries: std::sync::Once,
}

/// The cache.
impl Exchange {
    fn new(vpn: Arc<Vpn>) -> Arc<Self> {
        Arc::new(Self {
            groups: Groups::default(),
            directory: Mutex::new(Directory::new(&vpn.resources.memory)),
            publishers: Mutex::default(),
            has_asks: AtomicBool::new(false),
            feeders: Mutex::default(),
            caches_dictionaries: std::sync::Once::new(),
            vpn,
        })
    }

    /// Whether the cache answers for this subject. Otherwise its requests are relayed.
    pub fn serves(&self, subject: &[u8]) -> bool {
        self.is_cached(subject) && !self.groups.is_group(subject)
    }

    pub(super) fn is_cached(&self, subject: &[u8]) -> bool {
        self.vpn.caches().holding(subject).is_some()
    }

    pub(super) fn held(&self, subject: &[u8]) -> Option<Held> {
        let (locked, slot) = self.vpn.caches().holding(subject)?.lock(subject);
        let image = locked.image(slot?)?;
        Some(Held { is_book: image.is_book(), suspicion: image.suspicion() })
    }

    /// Whether naming this source would start its caching.
    pub(super) fn would_cache(&self, source_name: &[u8]) -> bool {
        self.vpn.caches_named_sources()
            && !matches!(source_name, [] | [b'$', ..] | b"_MD" | b"_INBOX")
            && !source_name.starts_with(b"_INBOX.")
            && !self.is_cached(&[source_name, b".*"].concat())
    }

    /// A program has named this source. Past the limit, which the broker counts, it is only relayed.
    pub(super) fn name_source(&self, source_name: &[u8]) {
        if self.would_cache(source_name) {
            _ = self.vpn.cache_pattern(&format!("{}.>", String::from_utf8_lossy(source_name)));
        }
    }
}

/// The stock bridge's links.
impl Exchange {
    pub fn add_link(&self, address: &[u8], link: &LinkHandle) {
        self.directory.lock().add(LinkName::new(link.connection(), address), link.clone());
    }

    pub fn remove_link(&self, address: &[u8], link: &LinkHandle) {
        self.directory.lock().remove(&LinkName::new(link.connection(), address), link);
    }

    /// Sends a command to the links that `from`'s user has at `address`.
    pub fn send_to_link(
        &self,
        from: &Connection,
        address: &[u8],
        is_shared: bool,
        command: Command,
    ) {
        self.directory.lock().send(from, address, is_shared, command, clock::now());
    }

    pub(super) fn add_unidentified(&self, link: &LinkHandle) {
        self.publishers.lock().add_unidentified(link.clone(), clock::now());
    }

    pub(super) fn remove_unidentified(&self, link: &LinkHandle) {
        self.publishers.lock().remove_unidentified(link);
    }

    /// The program whose single link is at `address` has answered for `subject`, so it publishes that
    /// source. Returns the source if the link has gone already, and no other listens for it.
    pub(super) fn identify(
        &self,
        from: &Connection,
        address: &[u8],
        subject: &[u8],
    ) -> Option<Source> {
        // While the directory is locked, a link that is in it has not yet ended its listening.
        let directory = self.directory.lock();
        let links = directory.find(&LinkName::new(from, address));
        self.with_publishers(|publishers| publishers.identify(subject, links)).ok()?
    }
}

/// Publishers.
impl Exchange {
    fn with_publishers<T>(
        &self,
        act: impl FnOnce(&mut Publishers) -> Result<T, Full>,
    ) -> Result<T, Refusal> {
        let mut publishers = self.publishers.lock();
        // Before any publisher is woken, or its answer could pass unnoticed.
        self.has_asks.store(true, Relaxed);
        let result = act(&mut publishers);
        self.has_asks.store(publishers.has_asks(), Relaxed);
        MutexGuard::unlock_fair(publishers);
        result.map_err(|Full(limit)| {
            self.vpn.monitor().limit(limit, || json!({}));
            Refusal::Limit(limit)
        })
    }

    pub(super) fn want(&self, request: &Request) {
        _ = self.with_publishers(|publishers| publishers.want(request));
    }

    pub(super) fn stop_wanting(&self, source: &Source, subject: &[u8]) {
        self.publishers.lock().stop_wanting(source, subject);
    }

    /// Asks the source's publishers for an image. Returns whether an answer may come.
    pub(super) fn ask(&self, source: &Source, subject: &[u8], content: Content) -> bool {
        let held = self.held(subject);
        let ask = |publishers: &mut Publishers| {
            publishers.ask(source, subject, content, held, clock::now())
        };
        !self.groups.is_group(subject) && self.with_publishers(ask) == Ok(true)
    }

    /// The next requests for a listener that has just come, which knows no symbol. `end` starts at
    /// `usize::MAX`, and is 0 once it has been asked for all that are wanted.
    pub(super) fn next_wanted(
        &self,
        source: &Source,
        end: &mut usize,
        link: &LinkHandle,
    ) -> Vec<Request> {
        let now = clock::now();
        let next = self.with_publishers(|publishers| {
            let mut requests = publishers.wanted_below(source, end, STEP);
            requests.retain(|request| link.may_publish(&request.subject));
            for request in &requests {
                // The answer to a request that there is no room to note is cached all the same.
                _ = publishers.expect(request, now);
            }
            Ok(requests)
        });
        next.unwrap_or_default()
    }

    #[inline]
    pub(super) fn note_published(
        &self,
        subject: &[u8],
        connection: u64,
        is_image: impl FnOnce() -> bool,
    ) {
        if self.has_asks.load(Relaxed) {
            _ = self.with_publishers(|publishers| {
                publishers.note_published(subject, connection, is_image, clock::now())
            });
        }
    }

    pub(super) fn add_listener(&self, source: &Source, link: &LinkHandle) -> Result<(), Refusal> {
        self.with_publishers(|publishers| publishers.add_listener(source, link))
    }

    /// Ends a link's listening for the sources that `picks` names.
    pub(super) fn remove_listener(&self, link: &LinkHandle, picks: impl Fn(&Source) -> bool) {
        let abandoned = self.publishers.lock().remove_listener(link, picks);
        self.abandon(&abandoned);
    }

    /// Marks what OpenMAMA programs have fed to these sources, for which nobody listens any more.
    pub(super) fn abandon(&self, sources: &[Source]) {
        if sources.is_empty() {
            return;
        }
        let feeders = self.feeders.lock().clone();
        match feeders.len() < MAX_FEEDERS {
            true => self.mark_gone(sources, feeders.into_iter().map(Some)),
            false => self.mark_gone(sources, [None]),
        }
    }

    pub(super) fn add_feeder(&self, connection: u64) {
        let mut feeders = self.feeders.lock();
        if feeders.len() < MAX_FEEDERS {
            feeders.push(connection);
        }
    }

    /// A publisher's last image may be read after its listening link has gone, and clear the mark.
    pub(super) fn feeder_left(&self, connection: u64) {
        let abandoned = self.publishers.lock().abandoned();
        if !abandoned.is_empty() {
            self.mark_gone(&abandoned, [Some(connection)]);
        }
    }

    fn mark_gone(&self, sources: &[Source], publishers: impl IntoIterator<Item = Option<u64>>) {
        let patterns: Vec<Box<[u8]>> =
            sources.iter().map(|source| source.pattern().into()).collect();
        let departures = publishers.into_iter().map(|publisher| Departure {
            publisher,
            patterns: patterns.clone(),
            reason: Reason::PublisherGone,
            cache: None,
            last_heard: None,
        });
        self.vpn.publishers_departed(departures, clock::now());
    }
}

/// Upkeep, which takes each lock for a step at a time, on a thread that does not route.
impl Exchange {
    fn tick(&self, now: Millis) {
        while self.directory.lock().expire_one(now) {}
        self.groups.expire(now);
        let mut end = usize::MAX;
        while end > 0 {
            _ = self.with_publishers(|publishers| {
                publishers.expire_asks_below(&mut end, STEP, now);
                Ok(())
            });
        }
        let unserved = self.publishers.lock().unserved();
        let on_trial = self.publishers.lock().on_trial(now);
        if !on_trial.is_empty() {
            for request in unserved.iter().flat_map(|source| self.some_missing(source)) {
                _ = self.with_publishers(|publishers| publishers.put(&request, &on_trial, now));
            }
        }
    }

    /// Requests for a few of the source's wanted subjects that have no good image.
    fn some_missing(&self, source: &Source) -> Vec<Request> {
        let mut missing = Vec::new();
        let mut end = usize::MAX;
        while end > 0 && missing.len() < TRIALS_PER_SOURCE {
            let wanted = self.publishers.lock().wanted_below(source, &mut end, STEP);
            let is_missing =
                |request: &Request| !self.held(&request.subject).is_some_and(Held::is_good);
            missing.extend(wanted.into_iter().filter(is_missing));
        }
        missing.truncate(TRIALS_PER_SOURCE);
        missing
    }
}
