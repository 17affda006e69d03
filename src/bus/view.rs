//! The cluster as this node last saw it, for requests and reports.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::ledger::Ledger;
use super::patterns::any_covers;
use super::wire::{Beat, Standing};
use crate::broker::order::OriginId;
use crate::broker::report::{Health, InstanceReport};
use crate::clock::Nanos;

pub struct Own {
    pub standing: Standing,
    /// It answers this node's clients, if only with suspect images.
    pub answers: bool,
}

pub struct Peer {
    pub node: String,
    /// It is not heard, which may be because this node is cut off.
    pub silent: bool,
    pub standing: Standing,
}

pub struct Node {
    pub heard: Nanos,
    pub beat: Arc<Beat>,
}

#[derive(Default)]
pub struct View {
    /// The node is connected, and has begun to send.
    pub is_on_the_bus: bool,
    /// In the order of the VPN's caches.
    pub own: Vec<Own>,
    pub peers: Vec<Peer>,
    /// The other nodes that are not silent.
    pub nodes: BTreeMap<OriginId, Node>,
}

impl View {
    pub fn new(is_on_the_bus: bool, own: Vec<Own>, name: &str, ledger: &Ledger) -> Self {
        let mut origins: Vec<_> = ledger.origins.values().collect();
        origins.sort_by_key(|origin| origin.heard);
        // A node's latest run takes the place of its earlier ones.
        let latest: BTreeMap<_, _> =
            origins.into_iter().filter_map(|o| Some((&o.beat.as_ref()?.node, o))).collect();
        let mut peers = Vec::new();
        for (node, origin) in latest.into_iter().filter(|(n, o)| !(*n == name && o.silent)) {
            let silent = origin.silent || !is_on_the_bus;
            let standings = origin.beat.iter().flat_map(|beat| beat.instances.iter().cloned());
            peers.extend(standings.map(|standing| Peer { node: node.clone(), silent, standing }));
        }
        let heard = ledger.origins.iter().filter(|(_, origin)| !origin.silent);
        let nodes = heard.filter_map(|(&id, origin)| {
            Some((id, Node { heard: origin.heard, beat: origin.beat.clone()? }))
        });
        Self { is_on_the_bus, own, peers, nodes: nodes.collect() }
    }

    /// The addresses of the nodes that serve just the cache clusters that this one does.
    pub fn neighbours(&self) -> Vec<String> {
        let own = self
            .own
            .iter()
            .map(|own| &own.standing)
            .filter(|standing| !standing.patterns.is_empty());
        let clusters = BTreeSet::from_iter(own.map(|standing| &standing.cluster));
        let serves_the_same = |beat: &&Beat| {
            beat.instances.iter().all(|instance| instance.health == Health::Serving)
                && BTreeSet::from_iter(beat.instances.iter().map(|instance| &instance.cluster))
                    == clusters
        };
        let beats = self.nodes.values().map(|node| &*node.beat).filter(serves_the_same);
        BTreeSet::from_iter(beats.filter_map(|beat| beat.advertise.clone())).into_iter().collect()
    }

    pub fn health(&self) -> Health {
        let any = |health| self.own.iter().any(|own| own.standing.health == health);
        [Health::Stopped, Health::Copying].into_iter().find(|&h| any(h)).unwrap_or(Health::Serving)
    }

    /// A cluster on other nodes that holds `subject`; one that is heard, if there is any.
    pub fn cluster_of(&self, subject: &[u8]) -> Option<&str> {
        let holding = self.peers.iter().filter(|peer| any_covers(&peer.standing.patterns, subject));
        holding.min_by_key(|peer| peer.silent).map(|peer| &*peer.standing.cluster)
    }
}

/// `unheard` is the state to give in place of the one that the instance last told of.
pub fn report(node: &str, standing: &Standing, unheard: Option<&str>) -> InstanceReport {
    let told = match standing.health {
        Health::Serving => "serving",
        Health::Copying => "copying",
        Health::Stopped => "stopped",
        Health::Draining => "draining",
    };
    InstanceReport {
        node: node.into(),
        cluster: standing.cluster.clone(),
        distributed_cache: standing.distributed_cache.clone(),
        state: unheard.unwrap_or(told).into(),
        subjects: standing.subjects,
        suspect: standing.suspect,
        last_loss_unix_ms: standing.last_loss,
    }
}
