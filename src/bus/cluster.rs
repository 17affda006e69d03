//! This node among the others: what it makes of their beats and their silence, and of its own losses.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::instance::Instance;
use super::ledger::{BEAT_INTERVAL, Full, Ledger};
use super::shared::{Shared, refuse};
use super::view::{Own, View};
use super::wire::{Beat, DeletionList, Progress};
use crate::broker::order::{DIRECT, Deletion, DeletionIndex, OriginId, Span};
use crate::broker::remote::Arrival;
use crate::broker::{Message, Vpn};
use crate::cache::Reason;
use crate::clock::{self, Nanos};
use crate::subject;

pub struct Cluster {
    pub vpn: Arc<Vpn>,
    pub shared: Arc<Shared>,
    pub ledger: Ledger,
    /// In the order of the VPN's caches.
    pub instances: Vec<Instance>,
    /// The node is connected, and has begun to send.
    pub is_on_the_bus: bool,
    /// The other nodes should hear from this one without waiting for its next regular beat.
    pub has_news: bool,
    /// A node knows of other deletions than this one does.
    pub deletions_differ: bool,
    /// It has gone through the caches, which may have taken long, since this was last reset.
    pub has_walked: bool,
}

impl Cluster {
    pub fn new(vpn: &Arc<Vpn>, shared: &Arc<Shared>, now: Nanos) -> Self {
        let caches = 0..vpn.caches().all.len();
        let mut cluster = Self {
            vpn: vpn.clone(),
            shared: shared.clone(),
            ledger: Ledger::new(shared.order.own, &shared.carried.lanes),
            instances: caches.map(|number| Instance::new(vpn, shared, number, now)).collect(),
            is_on_the_bus: false,
            has_news: false,
            deletions_differ: false,
            has_walked: false,
        };
        // The node may have ended between a deletion and the next saving of its images.
        let deletions: Vec<_> = shared.deletions.lock().all().cloned().collect();
        cluster.carry_out(&deletions);
        cluster.show();
        cluster
    }

    pub fn is_recovering(&self) -> bool {
        self.instances.iter().any(|instance| instance.recovery.is_some())
    }

    /// Adds a message to the history of its instance, if that is copying.
    pub fn remember(
        &mut self,
        subject: &[u8],
        message: Option<Message<'_>>,
        arrival: Arrival,
        place: Option<Progress>,
    ) {
        let holder = self.vpn.caches().finder().find(subject);
        if let Some(recovery) = holder.and_then(|number| self.instances[number].recovery.as_mut()) {
            recovery.history.add(subject, message, arrival, place);
        }
    }

    /// This node's next beat, but for what only its connection knows.
    pub fn beat(&self, now: Nanos) -> Beat {
        let on_the_bus = self.instances.iter().filter(|instance| !instance.lanes.is_empty());
        Beat {
            origin: self.ledger.id,
            node: self.vpn.resources.node_name.clone(),
            lanes: self.shared.carried.lanes.clone(),
            sent: self.ledger.sent(),
            publishers_listen: self.shared.publishers_listen.load(Relaxed),
            instances: on_the_bus.map(Instance::standing).collect(),
            time: Some(now),
            leads: self.ledger.leads(now),
            deletions: Some(self.shared.deletions.lock().digest()),
            carries: self.shared.carried.patterns.clone(),
            replicates: self.shared.replicates,
            advertise: self
                .vpn
                .resources
                .advertise
                .clone()
                .filter(|_| !self.vpn.resources.draining.is_cancelled()),
            ..Beat::default()
        }
    }

    pub fn hear(&mut self, beat: Beat, now: Nanos) {
        let is_token = |name: &str| subject::is_literal(name.as_bytes()) && !name.contains('.');
        let names_are_tokens =
            is_token(&beat.node) && beat.instances.iter().all(|i| is_token(&i.cluster));
        if beat.origin <= DIRECT || beat.origin == self.ledger.id || !names_are_tokens {
            return refuse(self.vpn.monitor(), b"", "a beat is malformed");
        }
        let Beat { origin, leaving, deletions, .. } = beat;
        let node = beat.node.clone();
        let earlier_runs = self.ledger.end_earlier_runs(&beat);
        for &id in earlier_runs.iter().flatten() {
            self.write_off(id, now);
        }
        let limit = |Full(limit)| self.vpn.monitor().limit(limit, || json!({"peer": node}));
        self.ledger.learn_lanes(&beat.lanes).unwrap_or_else(limit);
        let Ok(found) = self.ledger.hear(beat, now).map_err(limit) else { return };
        self.has_news |= found.wants_beat;
        self.deletions_differ |=
            deletions.is_some_and(|d| d != self.shared.deletions.lock().digest());
        if found.clock_jumped {
            self.lose("clock-jump", now, |_| true);
        }
        for lane in found.lanes_with_loss {
            self.lose_in_lane(lane, now);
        }
        if found.bus_gap {
            self.distrust(DIRECT, Reason::BusLoss, json!({"state": "gap", "peer": node}), now);
        }
        let detail = json!({"state": if leaving { "left" } else { "back" }, "peer": node});
        if found.distrust {
            let reason = if leaving { Reason::PublisherGone } else { Reason::BusLoss };
            self.distrust(origin, reason, detail, now);
        } else if found.is_back || leaving || earlier_runs.is_some() {
            self.vpn.monitor().raise("bus", || detail);
        }
        if found.is_back {
            self.vpn.ask_afresh(clock::to_millis(now));
        }
        self.show();
    }

    pub fn note_silence(&mut self, now: Nanos) {
        for id in self.ledger.expire(self.shared.timeout, now) {
            self.write_off(id, now);
            self.show();
        }
    }

    /// Marks what an origin that has just turned silent was feeding.
    fn write_off(&mut self, id: OriginId, now: Nanos) {
        let origin = &self.ledger.origins[&id];
        let node = origin.beat.as_ref().map(|beat| beat.node.clone());
        // A publisher that has left it since may have given it updates that never got out.
        let heard = origin.heard - BEAT_INTERVAL;
        let Shared { carried, order, .. } = &*self.shared;
        self.vpn.mark_suspect(Reason::BusLoss, |_, image| {
            carried.holds(image.subject())
                && order.with_head(image.subject(), |head| head.was_resumed_since(heard))
        });
        self.distrust(id, Reason::BusLoss, json!({"state": "silent", "peer": node}), now);
    }

    /// Marks the images whose last message came from `publisher`.
    fn distrust(&mut self, publisher: OriginId, reason: Reason, mut detail: Value, now: Nanos) {
        self.has_walked = true;
        detail["suspect"] = self.vpn.lose_publishers(reason, |id| id == publisher).into();
        self.vpn.monitor().raise("bus", || detail);
        self.instances.iter_mut().for_each(|instance| instance.restart_copy(now));
    }

    /// A publisher that leaves a node that is cut off may go on through another, unheard.
    pub fn distrust_departed_publishers(&mut self) {
        let mut publishers = self.shared.cut_off_publishers.lock();
        let departed = publishers.extract_if(.., |&id| !self.vpn.has_connection(id));
        let departed: Vec<_> = departed.collect();
        drop(publishers);
        if !departed.is_empty() {
            self.has_walked = true;
            self.vpn.lose_publishers(Reason::BusLoss, |id| departed.binary_search(&id).is_ok());
        }
    }

    pub fn lose_in_lane(&mut self, lane: usize, now: Nanos) {
        self.lose("gap", now, |instance| instance.lanes.contains(&lane) && !instance.is_denied);
    }

    /// The instances that are hit may have lost messages. Each looks for a peer if it knows of one.
    pub fn lose(&mut self, cause: &str, now: Nanos, is_hit: impl Fn(&Instance) -> bool) {
        let has_peer =
            |instance: &Instance, ledger: &Ledger| instance.best_peer(ledger, now).is_some();
        self.lose_with(cause, now, is_hit, has_peer);
    }

    /// A new connection has missed whatever came before it, and may find a peer.
    pub fn note_connected(&mut self, now: Nanos) {
        self.instances.iter_mut().for_each(|instance| instance.is_denied = false);
        self.ledger.excuse_silence(now);
        self.ledger.excuse_missed_beats();
        self.lose_with("connected", now, |_| true, |_, _| true);
    }

    pub fn note_disconnected(&mut self, now: Nanos) {
        self.is_on_the_bus = false;
        self.lose_with("disconnected", now, |_| true, |_, _| false);
        for instance in self.instances.iter_mut().filter(|instance| instance.recovery.is_some()) {
            instance.serve("disconnected", now);
        }
        self.show();
    }

    fn lose_with(
        &mut self,
        cause: &str,
        now: Nanos,
        is_hit: impl Fn(&Instance) -> bool,
        may_have_peer: impl Fn(&Instance, &Ledger) -> bool,
    ) {
        let hit = self.instances.iter().filter(|i| !i.lanes.is_empty() && is_hit(i));
        let hit: Vec<_> = hit.map(|instance| instance.number).collect();
        if hit.is_empty() {
            return;
        }
        // Nothing is answered here until every image has been marked.
        self.shared.last_run.store(0, Relaxed);
        for &number in &hit {
            let instance = &mut self.instances[number];
            instance.lose(cause, may_have_peer(instance, &self.ledger), now);
        }
        self.show();
        hit.into_iter().for_each(|number| self.instances[number].distrust());
        self.has_news = true;
        self.has_walked = true;
    }

    /// Takes the deletions that another node knows of, and carries out those that are new.
    pub fn take_deletions(&mut self, list: DeletionList, now: Nanos) {
        let DeletionList { origin, mut deletions } = list;
        let clock = self.ledger.clock(origin);
        // Their times would mean nothing yet. The list comes again, as the digests still differ.
        if !clock.is_known() {
            return;
        }
        for Deletion { span, .. } in &mut deletions {
            let earliest = clock.translate(span.earliest, now).earliest;
            *span = Span { earliest, latest: clock.translate(span.latest, now).latest };
        }
        let new = self.shared.learn_deletions(deletions, self.vpn.monitor());
        self.carry_out(&new);
    }

    fn carry_out(&mut self, deletions: &[Deletion]) {
        if deletions.is_empty() {
            return;
        }
        let index = DeletionIndex::new(deletions);
        let Shared { carried, order, .. } = &*self.shared;
        self.has_walked = true;
        self.vpn.remove_images(|_, image| {
            let subject = image.subject();
            carried.holds(subject)
                && index.removes(subject, image.updated, || order.with_head(subject, |head| *head))
        });
    }

    /// Brings what the broker's threads see of the cluster up to date.
    pub fn show(&self) {
        let own = |instance: &Instance| Own {
            standing: instance.standing(),
            answers: instance.recovery.is_none(),
        };
        let own = self.instances.iter().map(own).collect();
        let view = View::new(self.is_on_the_bus, own, &self.vpn.resources.node_name, &self.ledger);
        // A node that is cut off knows nothing new of the others, and its clients need them most.
        if self.is_on_the_bus {
            self.vpn.set_neighbours(view.neighbours());
        }
        self.shared.view.store(Arc::new(view));
        let lanes = self.ledger.most_lanes_of_a_subject();
        let has_old_peer = self.ledger.origins.values().any(|o| !o.silent && o.gives_no_times());
        let admission = self.shared.admission.load();
        if (admission.lanes, admission.has_old_peer) != (lanes, has_old_peer) {
            self.shared.change_admission(|admission| {
                admission.lanes = lanes;
                admission.has_old_peer = has_old_peer;
            });
        }
    }
}
