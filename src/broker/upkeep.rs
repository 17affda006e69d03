//! What the broker does as time passes, and not because a message came.

use std::time::Duration;

use serde_json::json;

use super::access::EVENT_PREFIX;
use super::batch::Batch;
use super::ingest::Place;
use super::monitor::Raised;
use super::recap::Asked;
use super::record::Message;
use super::report::EventReport;
use super::{Broker, Vpn};
use crate::cache::{Cache, Position, Reason};
use crate::clock::{self, Millis, millis};

const TICK: Duration = Duration::from_millis(50);
/// Steps of the caches looked at in one tick: all of a small cache, and a million images in a second.
const STEPS_PER_TICK: usize = 128;

impl Broker {
    /// Runs until it is dropped.
    pub async fn keep_up(&self) {
        let mut positions = vec![Position::default(); self.vpns().count()];
        loop {
            tokio::time::sleep(TICK).await;
            for (vpn, position) in self.vpns().zip(&mut positions) {
                vpn.tick(position, clock::now());
            }
            self.share_out();
        }
    }

    /// Takes back memory and disk from sessions that had them before they became scarce.
    fn share_out(&self) {
        let (excess, short) =
            (self.resources.disk.take_spill_excess(), self.resources.memory.is_short());
        if excess == 0 && !short {
            return;
        }
        let sessions: Vec<_> = self.vpns().flat_map(|vpn| vpn.sessions()).collect();
        sessions.iter().for_each(|session| session.rebalance());
        if excess > 0 {
            let largest = sessions.iter().max_by_key(|session| session.gauges(0).disk_bytes);
            largest.into_iter().for_each(|session| session.shed(excess));
        }
    }
}

impl Vpn {
    pub(super) fn tick(&self, position: &mut Position, now: Millis) {
        self.expire_recaps(now);
        self.remove_spent();
        self.sweep(position, now);
        self.publish_events(now);
    }

    fn sweep(&self, position: &mut Position, now: Millis) {
        let heard = self.routes.read().subscriptions.has_name(b"$RECAP");
        let has_work = |cache: &Cache| {
            let ages = !(cache.settings.stale_after.is_zero() && cache.settings.lifetime.is_zero());
            (ages && cache.subjects() > 0) || (heard && cache.suspects() > 0)
        };
        for _ in (0..STEPS_PER_TICK).filter(|_| self.caches().all.iter().any(has_work)) {
            let next = self.step_through(*position, now, |batch, place| {
                batch.age(Place { locked: place.locked, ..place });
                if heard {
                    batch.ask_again(place);
                }
            });
            *position = next.unwrap_or_default();
            if next.is_none() {
                break;
            }
        }
    }

    pub fn publish_events(&self, now: Millis) {
        for event in self.monitor().take_unsent(now) {
            self.log(&event);
            let subject = [EVENT_PREFIX, event.kind.as_bytes()].concat();
            let body = json!(EventReport::new(self, event)).to_string();
            self.maintain(now, |batch| batch.announce(Message::new(&subject, body.as_bytes())));
        }
    }

    /// JSON escapes whatever users' text could do to a log line.
    fn log(&self, Raised { kind, total, detail, .. }: &Raised) {
        let vpn = &self.name;
        match *kind {
            "bus" if detail["state"] == "connected" => tracing::info!(vpn, total, "bus: {detail}"),
            "plugin" => tracing::warn!(vpn, total, "Mama Logs: {detail}"),
            "ok" | "spill" | "admin" | "instance" => tracing::info!(vpn, total, "{kind}: {detail}"),
            _ => tracing::warn!(vpn, total, "{kind}: {detail}"),
        }
    }
}

impl Batch<'_> {
    /// Applies `lifetime` and `stale_after`.
    pub(super) fn age(&mut self, place: Place<'_, '_>) {
        let Some(image) = place.locked.image(place.slot) else { return };
        let (settings, age) =
            (&place.locked.cache.settings, self.outlet.now.saturating_sub(image.updated));
        let is_past = |limit: Duration| !limit.is_zero() && age >= millis(limit);
        if is_past(settings.lifetime) {
            self.remove(place);
        } else if image.suspicion().is_none() && is_past(settings.stale_after) {
            self.mark(place, Reason::Silence);
        }
    }

    fn ask_again(&mut self, Place { locked, slot, .. }: Place<'_, '_>) {
        let (recaps, now) = (&self.outlet.vpn.recaps, self.outlet.now);
        let Some(image) = locked.image(slot) else { return };
        let Some(reason) = image.suspicion().filter(|_| recaps.is_due(image, now)) else { return };
        if matches!(
            self.ask_for_recap(image.subject(), reason.name()),
            Asked::Now | Asked::NobodyListens
        ) {
            locked.note_asked(slot, now, true);
        }
    }
}
