//! One subject space, with its own caches, durables, connections and statistics.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::audit::Audit;
use super::backlog::Rules;
use super::chores::{Chores, Departure, step_through};
use super::connection::Connection;
use super::durable::Durables;
use super::history::{Checkpoints, Readers, Replay};
use super::memory::Memory;
use super::monitor::Monitor;
use super::outbox::Touched;
use super::record::Message;
use super::refusal::Refusal;
use super::remote::Remote;
use super::report::{EventReport, Health};
use super::reserved::EVENT_PREFIX;
use super::router::{LockedImage, Recaps, Router, Routes, Routing};
use super::shared::Shared;
use super::spiller::Spiller;
use super::work::Work;
use crate::cache::{Cache, Caches, Image, Pools, Position, Reason};
use crate::clock::{self, Millis};
use crate::settings::{self, Limits, Settings};
use crate::store::audit::AuditFile;
use crate::store::disk::DiskBudget;
use crate::store::history::History;
use crate::store::journal::OpenError;
use crate::subject;

/// What all VPNs of a node share.
pub struct Resources {
    pub node_name: String,
    pub limits: Limits,
    pub started: Millis,
    pub pools: Arc<Pools>,
    pub memory: Arc<Memory>,
    pub disk: Arc<DiskBudget>,
    pub spiller: Arc<Spiller>,
    pub(super) history_readers: Readers,
    pub audit_file: Option<Arc<AuditFile>>,
    /// Where clients reach this node, as the other nodes tell theirs.
    pub advertise: Option<String>,
    /// Cancelled when the node is to send its clients elsewhere.
    pub draining: CancellationToken,
    pub stopping: AtomicBool,
}

impl Resources {
    pub fn new(settings: &Settings) -> Arc<Self> {
        Arc::new(Self {
            node_name: settings.name.clone(),
            limits: settings.limits.clone(),
            started: clock::now(),
            pools: Arc::new(Pools::new(settings.buffer_sizes)),
            memory: Arc::new(Memory::new(settings.limits.max_buffer_memory)),
            disk: Arc::new(DiskBudget::new(settings.data_dir.clone(), settings.limits.max_disk)),
            spiller: Arc::default(),
            history_readers: Readers::default(),
            audit_file: settings.audit_file.as_ref().map(|_| Arc::default()),
            advertise: settings.advertise.clone(),
            draining: CancellationToken::new(),
            stopping: AtomicBool::new(false),
        })
    }
}

pub struct Vpn {
    pub name: String,
    pub resources: Arc<Resources>,
    pub remote: OnceLock<Arc<dyn Remote>>,
    pub audit: Option<Audit>,
    pub(super) rules: Arc<Rules>,
    pub(super) routing: Arc<Routing>,
    pub durables: Arc<Durables>,
    pub(super) chores: Chores,
    /// Subscriptions that begin in history, until the upkeep has started them.
    pub(super) new_replays: Mutex<Vec<Replay>>,
    pub(super) connections: Mutex<BTreeMap<u64, Arc<Connection>>>,
    cache_named_sources: bool,
    /// The addresses of the nodes that clients may move to.
    neighbours: Mutex<Vec<String>>,
    /// Rises when those change, and when the node begins to drain.
    news: AtomicU64,
}

impl Vpn {
    pub fn open(
        name: &str,
        settings: &settings::Vpn,
        caches: Caches,
        journal_dir: &Path,
        resources: Arc<Resources>,
    ) -> Result<Arc<Self>, OpenError> {
        let shared = Shared::new(caches, resources.memory.clone(), &resources.node_name);
        let rules = Rules::new(settings.flow.clone());
        Ok(Arc::new(Self {
            name: name.into(),
            remote: OnceLock::new(),
            audit: resources.audit_file.clone().map(|file| Audit {
                file,
                node: resources.node_name.clone(),
                vpn: name.into(),
            }),
            durables: Durables::open(
                journal_dir,
                &settings.durables,
                resources.disk.clone(),
                &shared,
            )?,
            routing: Arc::new(Routing {
                shared,
                routes: RwLock::new(Routes::new(rules.run)),
                recaps: Recaps::default(),
                run_size: rules.run,
                carrier: OnceLock::new(),
            }),
            rules,
            resources,
            chores: Chores::default(),
            new_replays: Mutex::default(),
            connections: Mutex::default(),
            cache_named_sources: settings.cache_named_sources,
            neighbours: Mutex::default(),
            news: AtomicU64::new(0),
        }))
    }

    #[inline]
    pub fn caches(&self) -> &Caches {
        &self.routing.shared.caches
    }

    #[inline]
    pub fn monitor(&self) -> &Monitor {
        &self.routing.shared.monitor
    }

    pub fn history_of(&self, cache_number: usize) -> Option<&Arc<History>> {
        self.routing.shared.history_of(cache_number)
    }

    /// Records a cache's changes from now on. Returns its images, for the history's writer.
    pub fn keep_history(&self, cache_number: usize, history: Arc<History>) -> Checkpoints {
        _ = self.routing.shared.histories[cache_number].set(history);
        Checkpoints { shared: self.routing.shared.clone(), cache_number }
    }

    pub fn flow(&self) -> &settings::Flow {
        &self.rules.flow
    }

    /// Has `remote` carry messages to and from other nodes from now on.
    pub fn join_bus(&self, remote: Arc<dyn Remote>) {
        _ = self.routing.carrier.set(remote.clone());
        _ = self.remote.set(remote);
    }

    pub fn neighbours(&self) -> Vec<String> {
        self.neighbours.lock().clone()
    }

    pub fn set_neighbours(&self, addresses: Vec<String>) {
        let before = std::mem::replace(&mut *self.neighbours.lock(), addresses.clone());
        if before != addresses {
            self.spread_news();
        }
    }

    /// A number that changes whenever clients should be told afresh where they can connect.
    #[inline]
    pub fn news(&self) -> u64 {
        self.news.load(Relaxed)
    }

    pub fn spread_news(&self) {
        self.news.fetch_add(1, Relaxed);
        self.connections().iter().for_each(|connection| connection.outbox.wake());
    }

    pub fn has_connection(&self, id: u64) -> bool {
        self.connections.lock().contains_key(&id)
    }

    pub fn health(&self) -> Health {
        if self.resources.draining.is_cancelled() {
            return Health::Draining;
        }
        self.remote.get().map_or(Health::Serving, |remote| remote.health())
    }

    /// Whether a cache was left unconfigured, so that OpenMAMA's sources are cached as they are named.
    pub fn caches_named_sources(&self) -> bool {
        self.cache_named_sources
    }

    /// Has the first cache hold `pattern` too, from now on and after a restart.
    pub fn cache_pattern(&self, pattern: &str) -> Result<(), Refusal> {
        if !subject::is_pattern(pattern.as_bytes()) {
            return Err(Refusal::BadSubject);
        }
        if !self.caches().add_pattern(pattern) {
            self.monitor().limit("cached_sources", || json!({"pattern": pattern}));
            return Err(Refusal::Limit("cached_sources"));
        }
        Ok(())
    }

    pub(super) fn connections(&self) -> Vec<Arc<Connection>> {
        self.connections.lock().values().cloned().collect()
    }

    /// Lets the broker itself route something.
    pub fn maintain<T>(&self, now: Millis, act: impl FnOnce(&mut Router<'_>) -> T) -> T {
        self.act_on(&self.routing.routes.read(), now, act)
    }

    /// As [`Self::maintain`], while no client is in the middle of publishing.
    pub fn without_publishers<T>(&self, act: impl FnOnce(&mut Router<'_>) -> T) -> T {
        self.act_on(&self.routing.routes.write(), clock::now(), act)
    }

    fn act_on<T>(&self, routes: &Routes, now: Millis, act: impl FnOnce(&mut Router<'_>) -> T) -> T {
        let mut touched = Touched::by_broker();
        touched.now = now;
        self.routing.run(routes, touched, act).0
    }

    /// Has every suspect subject's publisher asked for a recap now, however often it was before.
    pub fn ask_afresh(&self, now: Millis) {
        self.routing.recaps.listener_arrived(now);
    }

    /// Marks the images of a publisher that has gone. It takes a moment at most: what is left of a
    /// large cache is marked right afterwards, in the background. No lock may be held.
    pub fn publisher_departed(&self, departure: Departure, now: Millis) {
        self.publishers_departed([departure], now);
    }

    /// As [`Self::publisher_departed`], in one walk for them all.
    pub fn publishers_departed(
        &self,
        departures: impl IntoIterator<Item = Departure>,
        now: Millis,
    ) {
        if self.resources.stopping.load(Relaxed) {
            return;
        }
        departures.into_iter().for_each(|departure| self.chores.mark(departure));
        if self.chores.mark_some(&self.routing, now) {
            self.routing.shared.has_chores.notify_one();
        }
    }

    /// Passes each image that `wanted` picks to `act`, and returns how many there were. This walks
    /// every cache, so it is not for a thread that routes.
    pub fn act_on_images(
        &self,
        wanted: impl Fn(&Cache, &Image) -> bool,
        mut act: impl FnMut(&mut Router<'_>, LockedImage<'_, '_>),
    ) -> u64 {
        let mut position = Some(Position::default());
        let mut count = 0;
        while let Some(from) = position {
            let work = &mut Work::default();
            position = step_through(&self.routing, from, clock::now(), work, |router, at| {
                if at.locked.image(at.slot).is_some_and(|image| wanted(at.locked.cache, image)) {
                    count += 1;
                    act(router, at);
                }
            });
        }
        count
    }

    /// Marks suspect each image that `wanted` picks, as [`Self::act_on_images`] finds them.
    pub fn mark_suspect(&self, reason: Reason, wanted: impl Fn(&Cache, &Image) -> bool) -> u64 {
        self.act_on_images(wanted, |router, image| router.mark(image, reason))
    }

    /// Marks suspect the images that rely on a publisher that `is_lost`, as [`Self::mark_suspect`] does.
    pub fn lose_publishers(&self, reason: Reason, is_lost: impl Fn(u64) -> bool) -> u64 {
        let mut marked = 0;
        let may_rely =
            |cache: &Cache, image: &Image| cache.settings.arbitrate || is_lost(image.publisher);
        self.act_on_images(may_rely, |router, at| {
            at.locked.lose_lines(at.slot, |publisher, _| is_lost(publisher));
            if at.locked.image(at.slot).is_some_and(|image| is_lost(image.publisher)) {
                marked += 1;
                router.mark(at, reason);
            }
        });
        marked
    }

    /// Removes each image that `wanted` picks, as [`Self::act_on_images`] finds them.
    pub fn remove_images(&self, wanted: impl Fn(&Cache, &Image) -> bool) -> u64 {
        self.act_on_images(wanted, |router, image| router.remove(image))
    }

    /// Appends the records of the images that `wanted` picks, from `from` until there are about
    /// `bytes`. Returns how many, and where to go on.
    pub fn export(
        &self,
        from: Position,
        bytes: usize,
        wanted: impl Fn(&Cache, &Image) -> bool,
        records: &mut Vec<u8>,
    ) -> (u64, Option<Position>) {
        let mut count = 0;
        let mut packed = Vec::new();
        let next = self.caches().walk(from, |cache, image| {
            if wanted(cache, image) {
                image.save(cache.dictionary(image.subject()), &mut packed, records);
                count += 1;
            }
            records.len() < bytes
        });
        (count, next)
    }

    /// Logs the events that have been raised, and publishes them on `$EVENT.<kind>`.
    pub fn publish_events(&self, now: Millis) {
        for event in self.monitor().take_unsent(now) {
            self.log(&event);
            let subject = [EVENT_PREFIX, event.kind.as_bytes()].concat();
            let body = json!(*event).to_string();
            self.maintain(now, |router| router.announce(Message::new(&subject, body.as_bytes())));
        }
    }

    /// JSON escapes whatever users' text could do to a log line.
    fn log(&self, EventReport { kind, total, detail, .. }: &EventReport) {
        let vpn = &self.name;
        match &**kind {
            "audit" | "bus" | "replication"
                if ["connected", "moved", "ready"].iter().any(|good| detail["state"] == *good) =>
            {
                tracing::info!(vpn, total, "{kind}: {detail}")
            }
            "plugin" => tracing::warn!(vpn, total, "Mama Logs: {detail}"),
            "ok" | "spill" | "admin" | "cleared" | "instance" => {
                tracing::info!(vpn, total, "{kind}: {detail}")
            }
            _ => tracing::warn!(vpn, total, "{kind}: {detail}"),
        }
    }

    /// Syncs and closes the journal. This waits for the disk.
    pub fn close(&self) {
        self.durables.journal.close();
    }
}
