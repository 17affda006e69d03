//! One cache's part in its cluster: when it answers, and from whom it copies.

use std::sync::Arc;

use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::Shared;
use super::copy::Copy;
use super::history::History;
use super::ledger::Ledger;
use super::patterns::overlap;
use super::wire::{OriginId, Standing};
use crate::broker::Counter;
use crate::broker::report::Health;
use crate::cache::{Cache, Image, Reason};
use crate::clock::Millis;

/// Time for new subscriptions to spread through the bus, and for the peers to answer a beat.
pub const SETTLE: Millis = 300;
/// The pause before a peer whose copy failed is tried again. It doubles with each failure.
const RETRY: Millis = 2000;
const MAX_DOUBLINGS: u32 = 5;

/// What an instance holds while it does not answer.
pub struct Recovery {
    pub history: History,
    pub copy: Option<Copy>,
    not_before: Millis,
}

pub struct Instance {
    shared: Arc<Shared>,
    pub number: usize,
    /// The cache's subjects that the bus carries. With none it has no part in any cluster.
    pub patterns: Vec<String>,
    pub lanes: Vec<usize>,
    pub recovery: Option<Recovery>,
    /// It has been on the bus and answered, so a further gap is a loss and not part of its start.
    has_served: bool,
    last_loss: Option<Millis>,
    pub whole_since: Millis,
    /// Peers that are passed over, and until when.
    failed: Vec<(OriginId, Millis)>,
    /// Copies that failed since the last that did not.
    pub failures: u32,
    listening: Option<AbortOnDropHandle<()>>,
}

impl Instance {
    pub fn new(shared: &Arc<Shared>, number: usize, now: Millis) -> Self {
        let patterns = shared.carried.part_of(&shared.vpn.caches().all[number].settings.subjects);
        let lanes = shared.carried.lanes.iter().enumerate();
        let lanes = lanes.filter(|(_, lane)| patterns.iter().any(|own| overlap(own, lane)));
        Self {
            shared: shared.clone(),
            number,
            lanes: lanes.map(|(lane, _)| lane).collect(),
            patterns,
            recovery: None,
            has_served: false,
            last_loss: None,
            whole_since: now,
            failed: Vec::new(),
            failures: 0,
            listening: None,
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.shared.vpn.caches().all[self.number]
    }

    /// Whether an image is one of those that this instance shares with its peers.
    pub fn shares(&self, cache: &Cache, image: &Image) -> bool {
        std::ptr::eq(cache, self.cache()) && self.shared.carried.holds(image.subject())
    }

    pub fn standing(&self) -> Standing {
        let cache = self.cache();
        Standing {
            cluster: cache.name.clone(),
            distributed_cache: cache.settings.distributed_cache.clone(),
            patterns: self.patterns.clone(),
            health: match self.recovery {
                None => Health::Serving,
                Some(_) if self.has_served => Health::Stopped,
                Some(_) => Health::Copying,
            },
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            last_loss: self.last_loss,
            whole_since: self.whole_since,
        }
    }

    fn tell(&self, state: &str, cause: &str) {
        let detail = || json!({"cluster": self.cache().name, "state": state, "cause": cause});
        self.shared.vpn.monitor().raise("instance", detail);
    }

    fn may_copy(&self) -> bool {
        self.cache().settings.stop_on_lost_message || self.last_loss.is_none()
    }

    /// Messages may be missing. With `may_have_peer`, it stops answering to look for one to copy.
    /// [`Self::distrust`] must follow.
    pub fn lose(&mut self, cause: &str, may_have_peer: bool, now: Millis) {
        self.whole_since = now;
        if self.has_served {
            self.last_loss = Some(now);
            self.shared.vpn.monitor().add(Counter::BusLosses, 1);
            self.tell("loss", cause);
        }
        if self.may_copy() && (may_have_peer || !self.has_served) {
            self.stop(cause, now);
        } else if self.recovery.is_some() {
            self.serve(cause, now);
        }
    }

    /// Marks every image suspect. The doubt after a restart stands until there has been a loss.
    pub fn distrust(&self) {
        let is_trusted =
            |image: &Image| image.suspicion().is_none_or(|mark| mark.is_doubt() && self.has_served);
        let wanted = |cache: &Cache, image: &Image| is_trusted(image) && self.shares(cache, image);
        self.shared.vpn.mark_suspect(Reason::BusLoss, wanted);
    }

    fn stop(&mut self, cause: &str, now: Millis) {
        if self.recovery.is_none() {
            self.tell(if self.has_served { "stopped" } else { "copying" }, cause);
        }
        let (history, not_before) = (History::default(), now + SETTLE);
        self.recovery = Some(Recovery { history, copy: None, not_before });
        self.listening = None;
    }

    pub fn serve(&mut self, cause: &str, now: Millis) {
        // A long history takes a while to free.
        let recovery = self.recovery.take();
        tokio::task::spawn_blocking(move || drop(recovery));
        self.has_served = true;
        self.tell("serving", cause);
        self.shared.vpn.ask_afresh(now);
        let Cache { name, settings, .. } = self.cache();
        let mut subjects: Vec<_> = self.patterns.iter().map(|p| format!("$GET.{p}")).collect();
        subjects.extend([name, &settings.distributed_cache].map(|name| format!("$CACHE.{name}")));
        subjects.push(self.shared.internal(format_args!("ask.cluster.{name}.>")));
        self.listening = Some(self.shared.take_requests(subjects));
    }

    /// The serving peer that has been whole the longest, and since when.
    pub fn best_peer(&self, ledger: &Ledger, now: Millis) -> Option<(Millis, OriginId)> {
        let has_failed = |id| self.failed.iter().any(|&(peer, until)| peer == id && now < until);
        let heard = ledger.origins.iter().filter(|&(&id, o)| !o.silent && !has_failed(id));
        let peers = heard.filter_map(|(&id, origin)| {
            let mut instances = origin.beat.as_ref()?.instances.iter();
            let peer = instances.find(|peer| peer.cluster == self.cache().name)?;
            (peer.health == Health::Serving).then_some((peer.whole_since, id))
        });
        peers.min()
    }

    /// Starts a copy when it is time, or answers without one. Only a serving peer is waited for,
    /// so instances that start together cannot wait for each other.
    pub fn choose(&mut self, ledger: &Ledger, now: Millis) {
        let peer = self.best_peer(ledger, now).filter(|_| !self.patterns.is_empty());
        let is_better = |(since, _): (Millis, _)| since.saturating_add(SETTLE) < self.whole_since;
        let should_copy = self.may_copy() && peer.is_some_and(is_better);
        match (&mut self.recovery, peer) {
            (None, _) if should_copy => self.stop("a healthier peer is up", now),
            (None, _) => {}
            (Some(recovery), _) if recovery.copy.is_some() || now < recovery.not_before => {}
            (Some(recovery), Some((whole_since, peer))) => {
                let floor = ledger.progress(&self.lanes);
                recovery.copy = Some(Copy::new(peer, whole_since, floor, now));
            }
            (Some(_), None) => self.serve("no healthy peer", now),
        }
    }

    /// Starts a copy afresh, once the peer too has had time to mark what this node just marked.
    pub fn restart_copy(&mut self, now: Millis) {
        if let Some(recovery) = self.recovery.as_mut().filter(|recovery| recovery.copy.is_some()) {
            (recovery.copy, recovery.not_before) = (None, now + SETTLE);
        }
    }

    pub fn give_up_copy(&mut self, why: &str, now: Millis) {
        let Some(copy) = self.recovery.as_mut().and_then(|r| r.copy.take()) else { return };
        self.failed.retain(|&(_, until)| now < until);
        self.failed.push((copy.peer, now + (RETRY << self.failures.min(MAX_DOUBLINGS))));
        self.failures += 1;
        self.tell("copy-failed", why);
    }
}
