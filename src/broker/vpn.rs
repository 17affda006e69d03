//! One subject space, with its own caches, durables, clients and statistics.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};

use super::client::Peer;
use super::durable::Durables;
use super::monitor::Monitor;
use super::recap::Recaps;
use super::remote::Remote;
use super::routes::Routes;
use super::session::{Memory, Session, Shared, Sizes, Spiller};
use super::{Account, Client, Hello, Refusal};
use crate::cache::{Caches, Pools};
use crate::clock::{self, Millis};
use crate::market::dictionary::Dictionary;
use crate::settings::{self, Flow, Limits, Settings};
use crate::store::disk::DiskBudget;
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
            stopping: AtomicBool::new(false),
        })
    }
}

pub struct Vpn {
    pub name: String,
    pub resources: Arc<Resources>,
    pub flow: Arc<Flow>,
    pub remote: OnceLock<Arc<dyn Remote>>,
    pub(super) shared: Arc<Shared>,
    pub(super) routes: RwLock<Routes>,
    pub(super) durables: Durables,
    pub(super) recaps: Recaps,
    pub(super) peers: Mutex<BTreeMap<u64, Arc<Peer>>>,
    /// Connections with a subscription that will end by its count.
    pub(super) counting_down: Mutex<BTreeMap<u64, Arc<Peer>>>,
    pub(super) run_size: usize,
    cache_named_sources: bool,
}

impl Vpn {
    pub fn open(
        name: &str,
        settings: &settings::Vpn,
        caches: Caches,
        journal_dir: &Path,
        resources: Arc<Resources>,
    ) -> Result<Arc<Self>, OpenError> {
        let shared = Arc::new(Shared {
            caches,
            monitor: Monitor::default(),
            memory: resources.memory.clone(),
            spiller: resources.spiller.clone(),
            dictionary: Arc::new(Dictionary::standard()),
        });
        let mut routes = Routes::default();
        let durables = Durables::open(journal_dir, resources.disk.clone(), &shared, &mut routes)?;
        Ok(Arc::new(Self {
            name: name.into(),
            resources,
            flow: Arc::new(settings.flow.clone()),
            remote: OnceLock::new(),
            shared,
            routes: RwLock::new(routes),
            durables,
            recaps: Recaps::default(),
            peers: Mutex::default(),
            counting_down: Mutex::default(),
            run_size: Sizes::of(&settings.flow).run,
            cache_named_sources: settings.cache_named_sources,
        }))
    }

    pub fn caches(&self) -> &Caches {
        &self.shared.caches
    }

    pub fn monitor(&self) -> &Monitor {
        &self.shared.monitor
    }

    /// A client with every right, for a part of the broker itself.
    pub fn connect_inside(self: &Arc<Self>, hello: Hello) -> Client {
        Client::new(self.clone(), Account::unrestricted(&self.name), hello)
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
            self.monitor().limit("cached_sources", || serde_json::json!({"pattern": pattern}));
            return Err(Refusal::Limit("cached_sources"));
        }
        Ok(())
    }

    pub(super) fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    pub(super) fn sessions(&self) -> Vec<Arc<Session>> {
        self.peers().iter().flat_map(|peer| peer.sessions()).collect()
    }

    /// Syncs and closes the journal. This waits for the disk.
    pub fn close(&self) {
        self.durables.journal.close();
    }
}
