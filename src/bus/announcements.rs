//! Events and recap requests, which every node's clients hear from every other node.

use std::collections::VecDeque;

use serde::Deserialize;
use serde_json::json;

use super::cluster::Cluster;
use super::patterns::Carried;
use super::stamp::{self, Stamp};
use crate::broker::parcel::{ItemKind, Parcel};
use crate::broker::{Batch, EVENT_PREFIX, Message, RECAP_PREFIX};
use crate::cache::Reason;
use crate::clock::{MILLISECOND, Nanos};
use crate::subject;

/// Bytes in another node's event that is kept for reports.
const MAX_KEPT_EVENT: usize = 8 << 10;
/// The reasons of a recap request that mean that the asking node has lost its publisher.
const PUBLISHER_LOST: [Reason; 2] = [Reason::PublisherGone, Reason::PublisherSilent];
/// Two publishers that answer one request at once, on two nodes, would leave its subject in doubt
/// again. So each node passes such a request on after its own multiple of this.
const STAGGER: Nanos = 100 * MILLISECOND;
const STAGGER_STEPS: usize = 8;
const MAX_STAGGERED: usize = 20_000;
const MAX_BODY: usize = 64 << 10;

#[derive(Default, Deserialize)]
struct RecapRequest<'a> {
    reason: &'a str,
}

/// Why a recap is asked for, if it is one of `reasons`.
fn asked_for(message: &Message<'_>, reasons: &[Reason]) -> Option<Reason> {
    let request: RecapRequest<'_> = serde_json::from_slice(message.payload).unwrap_or_default();
    reasons.iter().copied().find(|reason| reason.name() == request.reason)
}

/// The subjects of those that concern a node.
pub fn patterns(carried: &Carried) -> Vec<String> {
    let recaps = carried.lanes.iter().map(|lane| format!("{}{lane}", subject::text(RECAP_PREFIX)));
    recaps.chain([format!("{}>", subject::text(EVENT_PREFIX))]).collect()
}

/// Queues one of this node's for the bus, unless it would be of no use there.
pub fn send(message: Message<'_>, cluster: &Cluster) {
    if let Some(asked) = message.subject.strip_prefix(RECAP_PREFIX) {
        // Every request is repeated when the instance serves again, unless a copy has met it.
        let holder = cluster.vpn.caches().finder().find(asked);
        let is_repeated = !cluster.is_on_the_bus
            || holder.is_some_and(|number| cluster.instances[number].recovery.is_some());
        if is_repeated && asked_for(&message, &PUBLISHER_LOST).is_none() {
            return;
        }
    }
    if cluster.shared.admission.load().check(&message).is_ok() {
        cluster.shared.send(Parcel::of(ItemKind::Announcement, message), cluster.vpn.monitor());
    }
}

/// Passes on those of the other nodes.
#[derive(Default)]
pub struct Announcements {
    /// The subjects of staggered recap requests, and when each is due.
    staggered: VecDeque<(Nanos, Box<[u8]>)>,
}

impl Announcements {
    pub fn take(
        &mut self,
        message: Message<'_>,
        cluster: &Cluster,
        batch: &mut Batch<'_, '_>,
        now: Nanos,
    ) {
        let Message { subject, headers, payload, .. } = message;
        let mut scratch = Vec::new();
        let stamp =
            stamp::unwrap(headers, &mut scratch).stamp.and_then(|text| Stamp::read(text, 0));
        let Some(stamp) = stamp.filter(|stamp| stamp.space == cluster.shared.space) else { return };
        if payload.len() > MAX_BODY || !subject::is_literal(subject) {
            return;
        } else if subject.starts_with(EVENT_PREFIX) {
            if payload.len() <= MAX_KEPT_EVENT
                && let Ok(event) = serde_json::from_slice(payload)
            {
                cluster.vpn.monitor().keep_heard(event);
            }
        } else if asked_for(&message, &[Reason::OrderUnknown]).is_some() {
            return self.stagger(subject, cluster, now);
        }
        _ = batch.publish(Message::new(subject, payload));
        if let Some(orphan) = subject.strip_prefix(RECAP_PREFIX)
            && let Some(reason) = asked_for(&message, &PUBLISHER_LOST)
        {
            batch.mark_if_from(orphan, stamp.origin, reason);
        }
    }

    fn stagger(&mut self, subject: &[u8], cluster: &Cluster, now: Nanos) {
        if self.staggered.len() == MAX_STAGGERED {
            return cluster.vpn.monitor().limit("recap_requests", || json!({}));
        }
        let ahead = cluster.ledger.origins.range(..cluster.ledger.id);
        let rank = ahead.filter(|(_, origin)| !origin.silent).count() % STAGGER_STEPS;
        self.staggered.push_back((now + STAGGER * (rank as u64 + 1), subject.into()));
    }

    pub fn has_due(&self, now: Nanos) -> bool {
        self.staggered.front().is_some_and(|&(due, _)| due <= now)
    }

    /// Passes on some of the staggered requests that are due.
    pub fn release(&mut self, batch: &mut Batch<'_, '_>, now: Nanos) {
        for _ in 0..256 {
            let Some((_, request)) = self.staggered.pop_front_if(|(due, _)| *due <= now) else {
                return;
            };
            let asked = subject::text(&request[RECAP_PREFIX.len()..]);
            let body = json!({"subject": asked, "reason": Reason::OrderUnknown.name()});
            _ = batch.publish(Message::new(&request, body.to_string().as_bytes()));
        }
    }
}
