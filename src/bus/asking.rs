//! Who must answer a `$GET` or `$CACHE` request, and the way back to whoever asked.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::json;

use super::mail::{Asker, Reply, Request, Target};
use super::patterns::overlap;
use super::shared::Shared;
use super::wire::NODE;
use crate::broker::{Message, Vpn, error_body, headers};
use crate::{clock, subject};

/// A node as requests see it.
#[derive(Clone, Copy)]
pub struct Asking<'a> {
    pub vpn: &'a Arc<Vpn>,
    pub shared: &'a Shared,
}

impl Asking<'_> {
    /// The numbers of this node's caches that `target` means.
    pub fn caches_of(self, target: &Target) -> Vec<usize> {
        let is_meant = |cache: &str| match target {
            Target::Cluster(name) => name == cache,
            Target::Node(name) => *name == self.vpn.resources.node_name,
        };
        let caches = self.vpn.caches().all.iter().enumerate();
        caches.filter(|(_, cache)| is_meant(&cache.name)).map(|(number, _)| number).collect()
    }

    pub fn answers_for(self, target: &Target) -> bool {
        let here = self.caches_of(target);
        !here.is_empty()
            && here.into_iter().all(|number| self.shared.answers(number, clock::nanos()))
    }

    /// Whom a `$CACHE` request for `name` and `pattern` must ask.
    pub fn targets(self, name: &str, pattern: &str) -> BTreeSet<Target> {
        let view = self.shared.view.load();
        let own = self.vpn.caches().all.iter();
        let own = own.map(|c| (&c.name, &c.settings.distributed_cache, &c.settings.subjects));
        let peers = view.peers.iter().map(|peer| &peer.standing);
        let clusters = own.chain(peers.map(|s| (&s.cluster, &s.distributed_cache, &s.patterns)));
        let named =
            clusters.filter(|&(cluster, distributed, _)| name == cluster || name == distributed);
        let holding = named.filter(|(.., patterns)| patterns.iter().any(|p| overlap(p, pattern)));
        let mut targets: BTreeSet<_> =
            holding.map(|(name, ..)| Target::Cluster(name.clone())).collect();
        if name == self.vpn.resources.node_name || view.peers.iter().any(|peer| peer.node == name) {
            targets.insert(Target::Node(name.into()));
        }
        targets
    }

    /// Whether a local client's request cannot be answered from this node's caches alone, now.
    pub fn needs_the_bus(self, request: &[u8]) -> bool {
        let Self { vpn, shared } = self;
        if let Some(subject) = request.strip_prefix(b"$GET.") {
            return match vpn.caches().finder().find(subject) {
                Some(number) => {
                    !shared.answers(number, clock::nanos()) && shared.carried.holds(subject)
                }
                None => shared.view.load().cluster_of(subject).is_some(),
            };
        }
        let name = subject::text(request.strip_prefix(b"$CACHE.").unwrap_or_default());
        !self.targets(&name, ">").iter().all(|target| self.answers_for(target))
    }

    /// Queues a request for the task that answers them.
    pub fn post(self, request: Request) {
        self.shared.mail.post(request).into_iter().for_each(|refused| self.turn_away(&refused));
    }

    pub fn turn_away(self, request: &Request) {
        self.vpn.monitor().limit("bus_requests", || json!({}));
        // A client of the bus that floods a node must not fill its memory with refusals.
        if matches!(request.asker, Asker::Client(..)) || self.shared.outgoing.has_room_for_replies()
        {
            self.reply(request, &Reply::error("limit", "the limit bus_requests is reached"));
        }
    }

    pub fn reply(self, request: &Request, Reply { headers, payload }: &Reply) {
        match &request.asker {
            Asker::Client(path, _) => path.send(headers, payload),
            Asker::Bus(to) => {
                self.reply_on_bus(Message { headers, ..Message::new(to.as_bytes(), payload) })
            }
        }
    }

    /// The reply names this node, which also keeps other nodes from caching it.
    pub fn reply_on_bus(self, reply: Message<'_>) {
        let node = self.vpn.resources.node_name.as_bytes();
        let mut headers = Vec::new();
        for (name, value) in headers::lines(reply.headers).filter(|&(name, _)| name != NODE) {
            headers::append(&mut headers, name, value.as_bytes());
        }
        headers::append(&mut headers, NODE, node);
        if headers.len() + reply.payload.len() <= self.shared.admission.load().max_payload {
            return self.shared.outgoing.reply(Message { headers: &headers, ..reply });
        }
        self.vpn.monitor().limit("bus_max_payload", || json!({}));
        headers.clear();
        headers::append(&mut headers, NODE, node);
        let payload = &error_body("too-large", "an image is larger than the bus's max_payload");
        self.shared.outgoing.reply(Message { headers: &headers, payload, ..reply });
    }
}
