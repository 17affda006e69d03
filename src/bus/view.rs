//! The cluster as this node last saw it, for requests and reports.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::Shared;
use super::ledger::{Ledger, SILENCE};
use super::patterns::any_covers;
use super::requests::{self, Request};
use super::wire::Standing;
use crate::broker::report::{EventReport, Health, InstanceReport};
use crate::broker::{Account, Message, Remote, ReplyPath};
use crate::clock;

const KEPT_EVENTS: usize = 256;
const MAX_EVENT_BYTES: usize = 8 << 10;

pub struct Peer {
    pub node: String,
    pub silent: bool,
    pub standing: Standing,
}

#[derive(Default)]
pub struct View {
    pub connected: bool,
    /// In the order of the VPN's caches.
    pub own: Vec<Standing>,
    pub peers: Vec<Peer>,
}

impl View {
    pub fn new(connected: bool, own: Vec<Standing>, name: &str, ledger: &Ledger) -> Self {
        let mut origins: Vec<_> = ledger.origins.values().collect();
        origins.sort_by_key(|origin| origin.heard);
        // A node's latest run takes the place of its earlier ones.
        let latest: BTreeMap<_, _> =
            origins.into_iter().filter_map(|o| Some((&o.beat.as_ref()?.node, o))).collect();
        let mut peers = Vec::new();
        for (node, origin) in latest.into_iter().filter(|(n, o)| !(*n == name && o.silent)) {
            let (silent, standings) = (origin.silent || !connected, origin.beat.iter());
            let standings = standings.flat_map(|beat| beat.instances.iter().cloned());
            peers.extend(standings.map(|standing| Peer { node: node.clone(), silent, standing }));
        }
        Self { connected, own, peers }
    }

    pub fn health(&self) -> Health {
        let any = |health| self.own.iter().any(|own| own.health == health);
        [Health::Stopped, Health::Copying].into_iter().find(|&h| any(h)).unwrap_or(Health::Serving)
    }

    /// A cluster on other nodes that holds `subject`; one that is heard, if there is any.
    pub fn cluster_of(&self, subject: &[u8]) -> Option<&str> {
        let holding = self.peers.iter().filter(|peer| any_covers(&peer.standing.patterns, subject));
        holding.min_by_key(|peer| peer.silent).map(|peer| &*peer.standing.cluster)
    }
}

impl Shared {
    /// Keeps another node's event for the console.
    pub(super) fn keep_event(&self, json: &[u8]) {
        let event = (json.len() <= MAX_EVENT_BYTES).then(|| serde_json::from_slice(json).ok());
        let mut events = self.events.lock();
        events.extend(event.flatten());
        if events.len() > KEPT_EVENTS {
            events.pop_front();
        }
    }

    /// Whether this node's instance of the cache with this number may answer.
    pub(super) fn answers(&self, cache_number: usize) -> bool {
        let view = self.view.load();
        let own = &view.own[cache_number];
        let is_awake = clock::now() < self.last_tick.load(Relaxed) + SILENCE;
        own.patterns.is_empty() || (own.health == Health::Serving && is_awake)
    }
}

/// The broker's hold on the link. It is weak because the link holds the VPN.
pub struct Handle(pub(super) Weak<Shared>);

impl Remote for Handle {
    fn take_request(&self, asked: &Message<'_>, account: &Arc<Account>, to: &ReplyPath) -> bool {
        let Some(shared) = self.0.upgrade() else { return false };
        let is_ours = !asked.reply.is_empty() && requests::needs_the_bus(&shared, asked.subject);
        if is_ours {
            Request::from_client(asked, account, to).queue(&shared);
        }
        is_ours
    }

    fn note_recap_listener(&self) {
        self.0.upgrade().inspect(|shared| shared.publishers_listen.store(true, Relaxed));
    }

    fn health(&self) -> Health {
        self.0.upgrade().map_or(Health::Stopped, |shared| shared.view.load().health())
    }

    fn events(&self) -> Vec<EventReport> {
        let events = self.0.upgrade().map(|shared| shared.events.lock().clone());
        events.unwrap_or_default().into()
    }

    fn instances(&self) -> Vec<InstanceReport> {
        let Some(shared) = self.0.upgrade() else { return Vec::new() };
        let (view, name) = (shared.view.load(), &shared.vpn.resources.node_name);
        let own = view.own.iter().zip(&shared.vpn.caches().all).map(|(own, cache)| {
            let (subjects, suspect) = (cache.subjects(), cache.suspects());
            InstanceReport { subjects, suspect, ..report(name, own, false) }
        });
        let peers = view.peers.iter().map(|peer| report(&peer.node, &peer.standing, peer.silent));
        let mut all: Vec<_> = own.chain(peers).collect();
        all.sort_by(|a, b| (&a.cluster, &a.node).cmp(&(&b.cluster, &b.node)));
        all
    }
}

fn report(node: &str, standing: &Standing, silent: bool) -> InstanceReport {
    let state = match standing.health {
        _ if silent => "silent",
        Health::Serving => "serving",
        Health::Copying => "copying",
        Health::Stopped => "stopped",
    };
    InstanceReport {
        node: node.into(),
        cluster: standing.cluster.clone(),
        distributed_cache: standing.distributed_cache.clone(),
        state: state.into(),
        subjects: standing.subjects,
        suspect: standing.suspect,
        last_loss_unix_ms: standing.last_loss,
    }
}
