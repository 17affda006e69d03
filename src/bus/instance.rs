//! One cache's part in its cluster: when it answers, and from whom it copies.

use std::sync::Arc;

use serde_json::json;

use super::copy::Copy;
use super::history::History;
use super::ledger::Ledger;
use super::patterns::overlap;
use super::shared::Shared;
use super::wire::Standing;
use crate::broker::order::OriginId;
use crate::broker::report::Health;
use crate::broker::{Counter, Vpn};
use crate::cache::{Cache, Image, Reason};
use crate::clock::{self, MILLISECOND, Nanos};
use crate::settings::MIB;

/// Time for new subscriptions to spread through the bus, and for the peers to answer a beat.
pub const SETTLE: Nanos = 300 * MILLISECOND;
/// The pause before a peer whose copy failed is tried again. It doubles with each failure.
const RETRY: Nanos = 2000 * MILLISECOND;
const MAX_DOUBLINGS: u32 = 5;
/// Bytes of messages kept while copying, if `max_buffer_memory` has room for them.
const MAX_HISTORY: u64 = 256 * MIB;

/// What an instance holds while it does not answer.
pub struct Recovery {
    pub history: History,
    pub copy: Option<Copy>,
    not_before: Nanos,
}

pub struct Instance {
    vpn: Arc<Vpn>,
    shared: Arc<Shared>,
    pub number: usize,
    /// The cache's subjects that the bus carries. With none it has no part in any cluster.
    pub patterns: Vec<String>,
    pub lanes: Vec<usize>,
    pub recovery: Option<Recovery>,
    /// The bus denies a subscription that it needs, so none of its images can be good.
    pub is_denied: bool,
    /// It has been on the bus and answered, so a further gap is a loss and not part of its start.
    has_served: bool,
    last_loss: Option<Nanos>,
    whole_since: Nanos,
    /// Peers that are passed over, and until when.
    failed: Vec<(OriginId, Nanos)>,
    /// Copies that failed since the last that did not.
    failures: u32,
}

impl Instance {
    pub fn new(vpn: &Arc<Vpn>, shared: &Arc<Shared>, number: usize, now: Nanos) -> Self {
        let patterns = shared.carried.part_of(&vpn.caches().all[number].settings.subjects);
        let lanes = shared.carried.lanes.iter().enumerate();
        let lanes = lanes.filter(|(_, lane)| patterns.iter().any(|own| overlap(own, lane)));
        Self {
            vpn: vpn.clone(),
            shared: shared.clone(),
            number,
            lanes: lanes.map(|(lane, _)| lane).collect(),
            patterns,
            recovery: None,
            is_denied: false,
            has_served: false,
            last_loss: None,
            whole_since: now,
            failed: Vec::new(),
            failures: 0,
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.vpn.caches().all[self.number]
    }

    /// Whether an image is one of those that this instance shares with its peers.
    pub fn shares(&self, cache: &Cache, image: &Image) -> bool {
        std::ptr::eq(cache, self.cache()) && self.shared.carried.holds(image.subject())
    }

    /// Whether it takes requests from the bus, and may be copied.
    pub fn serves_others(&self) -> bool {
        self.has_served && self.recovery.is_none() && !self.is_denied
    }

    pub fn copy(&mut self) -> Option<&mut Copy> {
        self.recovery.as_mut()?.copy.as_mut()
    }

    pub fn footprint(&self) -> usize {
        self.recovery.as_ref().map_or(0, |Recovery { history, copy, .. }| {
            history.footprint() + copy.as_ref().map_or(0, Copy::footprint)
        })
    }

    pub fn standing(&self) -> Standing {
        let cache = self.cache();
        Standing {
            cluster: cache.name.clone(),
            distributed_cache: cache.settings.distributed_cache.clone(),
            patterns: self.patterns.clone(),
            health: match self.recovery {
                None if self.is_denied => Health::Stopped,
                None => Health::Serving,
                Some(_) if self.has_served => Health::Stopped,
                Some(_) => Health::Copying,
            },
            subjects: cache.subjects(),
            suspect: cache.suspects(),
            last_loss: self.last_loss.map(clock::to_millis),
            whole_since: clock::to_millis(self.whole_since),
        }
    }

    fn tell(&self, state: &str, cause: &str) {
        let detail = || json!({"cluster": self.cache().name, "state": state, "cause": cause});
        self.vpn.monitor().raise("instance", detail);
    }

    /// Tells the cache's history whether messages of the bus may be missing just now.
    pub fn tell_history(&self, is_on_the_bus: bool, now: Nanos) {
        let history = self.vpn.history_of(self.number).filter(|_| !self.patterns.is_empty());
        let Some(history) = history else { return };
        // A loss may be found out as late as this.
        let since = self.has_served.then(|| now.saturating_sub(self.shared.timeout) / 1000);
        if is_on_the_bus && self.serves_others() {
            history.missed.end(now / 1000);
        } else if let Some(since) = since.or(history.last_run_end) {
            history.missed.begin(since);
        }
    }

    fn may_copy(&self) -> bool {
        !self.is_denied && (self.cache().settings.stop_on_lost_message || self.last_loss.is_none())
    }

    /// Messages may be missing. With `may_have_peer`, it stops answering to look for one to copy.
    /// [`Self::distrust`] must follow.
    pub fn lose(&mut self, cause: &str, may_have_peer: bool, now: Nanos) {
        self.whole_since = now;
        self.shared
            .order
            .set_blind_until(self.number, if self.is_denied { Nanos::MAX } else { now });
        if self.has_served {
            self.last_loss = Some(now);
            self.vpn.monitor().add(Counter::BusLosses, 1);
            self.tell("loss", cause);
            self.tell_history(false, now);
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
        self.vpn.mark_suspect(Reason::BusLoss, wanted);
    }

    fn stop(&mut self, cause: &str, now: Nanos) {
        if self.recovery.is_none() {
            self.tell(if self.has_served { "stopped" } else { "copying" }, cause);
        }
        let share = self.vpn.resources.memory.limit / 4 / self.vpn.caches().all.len() as u64;
        let history = History::new(MAX_HISTORY.min(share) as usize);
        self.recovery = Some(Recovery { history, copy: None, not_before: now + SETTLE });
    }

    pub fn serve(&mut self, cause: &str, now: Nanos) {
        self.recovery = None;
        self.has_served = true;
        self.tell("serving", cause);
        self.vpn.ask_afresh(clock::to_millis(now));
    }

    /// The serving peer that has been whole the longest, and since when on this node's clock.
    pub fn best_peer(&self, ledger: &Ledger, now: Nanos) -> Option<(Nanos, OriginId)> {
        let has_failed = |id| self.failed.iter().any(|&(peer, until)| peer == id && now < until);
        let heard = ledger.origins.iter().filter(|&(&id, o)| !o.silent && !has_failed(id));
        let peers = heard.filter_map(|(&id, origin)| {
            let mut instances = origin.beat.as_ref()?.instances.iter();
            let peer = instances.find(|peer| peer.cluster == self.cache().name)?;
            let whole_since = origin.clock.estimate(peer.whole_since.saturating_mul(MILLISECOND));
            (peer.health == Health::Serving).then_some((whole_since.min(now), id))
        });
        peers.min()
    }

    /// Starts a copy when it is time, or answers without one. Only a serving peer is waited for,
    /// so instances that start together cannot wait for each other.
    pub fn choose(&mut self, ledger: &Ledger, now: Nanos) {
        let peer = self.best_peer(ledger, now).filter(|_| !self.patterns.is_empty());
        let is_better = |(since, _)| since + SETTLE < self.whole_since;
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
    pub fn restart_copy(&mut self, now: Nanos) {
        if let Some(recovery) = self.recovery.as_mut().filter(|recovery| recovery.copy.is_some()) {
            recovery.copy = None;
            recovery.not_before = now + SETTLE;
        }
    }

    pub fn give_up_copy(&mut self, why: &str, now: Nanos) {
        let Some(copy) = self.recovery.as_mut().and_then(|r| r.copy.take()) else { return };
        self.failed.retain(|&(_, until)| now < until);
        self.failed.push((copy.peer, now + (RETRY << self.failures.min(MAX_DOUBLINGS))));
        self.failures += 1;
        self.tell("copy-failed", why);
    }

    /// Removes the images that the peer must have had and has no more, and answers again.
    pub fn finish_copy(&mut self, now: Nanos) {
        let Some(Recovery { history, copy: Some(copy), .. }) = &self.recovery else { return };
        let was_deleted = |cache: &Cache, image: &Image| {
            image.suspicion().is_some()
                && image.updated >= clock::to_millis(copy.whole_since)
                && self.shares(cache, image)
                && !copy.has_seen(image.subject())
                && history.trail(image.subject()).is_none()
        };
        if self.cache().suspects() > 0 {
            self.vpn.remove_images(was_deleted);
        }
        self.whole_since = copy.whole_since;
        self.failures = 0;
        self.serve("copied from a peer", now);
    }
}
