//! Carrying messages between the broker and the bus.

use std::task::Poll;

use async_nats::Subject;
use async_nats::message::OutboundMessage;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};

use super::connection::{CAPACITY, footprint};
use super::link::Link;
use super::patterns::is_internal;
use super::requests::reply_on_bus;
use super::wire::{self, DIRECT, OriginId, Progress, STAMP, Stamp};
use crate::broker::headers::Instructions;
use crate::broker::options::Event;
use crate::broker::{
    Batch, Counter, Delivery, DeliveryKind, EVENT_PREFIX, Message, RECAP_PREFIX, Session,
    is_reserved,
};
use crate::cache::Reason;
use crate::clock::{self, Millis};
use crate::subject;

/// Messages published under one hold of the routes.
const BATCH: usize = 512;
/// Bytes taken from a session at a time.
const PULL_BYTES: usize = 64 << 10;

/// Where a message from the bus came from.
struct Arrival {
    publisher: OriginId,
    place: Option<Progress>,
}

/// From the bus to the broker.
impl Link {
    /// The next message of any lane. The lanes take turns.
    pub(super) fn poll_lanes(
        lanes: &mut [async_nats::Subscriber],
        turn: &mut usize,
        context: &mut std::task::Context<'_>,
    ) -> Poll<(usize, async_nats::Message)> {
        for _ in 0..lanes.len() {
            *turn = (*turn + 1) % lanes.len();
            if let Poll::Ready(Some(message)) = lanes[*turn].poll_next_unpin(context) {
                return Poll::Ready((*turn, message));
            }
        }
        Poll::Pending
    }

    /// Imports every message that reached this node before now. The library keeps no order between
    /// subscriptions, so this is what puts a beat or a request behind the messages that it followed.
    pub(super) async fn catch_up(&mut self) {
        // It must end also while messages come faster than they are taken.
        let received = self.shared.connection.received();
        let most = received.saturating_sub(self.dealt_with).min(CAPACITY as u64);
        for lane in 0..self.lanes.len() {
            for _ in 0..most.div_ceil(BATCH as u64) {
                if self.import(lane, None).await < BATCH {
                    break;
                }
                tokio::task::yield_now().await;
            }
        }
        self.dealt_with = self.dealt_with.max(received);
    }

    /// Imports `first` and what waits behind it in `lane`, up to a batch. Returns how many.
    pub(super) async fn import(
        &mut self,
        lane: usize,
        first: Option<async_nats::Message>,
    ) -> usize {
        // Without this, the runtime's fairness would make a full lane look empty.
        let next = || tokio::task::unconstrained(self.lanes[lane].next()).now_or_never().flatten();
        let mut messages = Vec::from_iter(first);
        messages.extend(std::iter::from_fn(next).take(BATCH));
        self.dealt_with += messages.len() as u64;
        // The library reconnects unseen, so these may lie beyond a gap that nothing else shows.
        if !messages.is_empty() && self.may_have_lost() {
            self.suspend();
        }
        let (now, mut run) = (clock::now(), Vec::with_capacity(messages.len()));
        for message in messages.iter().filter(|message| !is_internal(message.subject.as_bytes())) {
            let Some(arrival) = self.arrival(lane, message) else { continue };
            if let Some((_, origin, number)) = arrival.place
                && !self.ledger.receive(lane, origin, number, now)
            {
                self.publish(&std::mem::take(&mut run), now);
                self.lose_in_lane(lane, now);
            }
            run.push((message, arrival));
        }
        self.publish(&run, now);
        if self.client.must_wait() {
            self.client.wait().await;
        }
        messages.len()
    }

    /// `None` for a message that is not for this VPN.
    fn arrival(&self, lane: usize, message: &async_nats::Message) -> Option<Arrival> {
        let Some(stamp) = message.headers.as_ref().and_then(|headers| headers.get(STAMP)) else {
            return Some(Arrival { publisher: DIRECT, place: None });
        };
        let lane = self.ledger.lane_id(lane);
        let Some(Stamp { space, origin, number }) = Stamp::read(stamp.as_str(), lane) else {
            self.shared.refuse(&message.subject, "its stamp is malformed");
            return None;
        };
        let place = number.map(|number| (lane, origin, number));
        (space == self.shared.space && origin != self.ledger.id)
            .then_some(Arrival { publisher: origin, place })
    }

    fn publish(&mut self, run: &[(&async_nats::Message, Arrival)], now: Millis) {
        if run.is_empty() {
            return;
        }
        let Self { client, shared, instances, .. } = self;
        let is_recovering = instances.iter().any(|instance| instance.recovery.is_some());
        let publish = |batch: &mut Batch<'_, '_>| {
            for (index, &(message, Arrival { publisher, place })) in run.iter().enumerate() {
                batch.expect(|| Some(run.get(index + 1)?.0.subject.as_bytes()));
                let subject = message.subject.as_bytes();
                if !shared.carried.holds(subject) {
                    continue;
                }
                let Some((headers, instructions)) = published_headers(message) else {
                    // A node's answer reaches here when the bus carries its reply subject.
                    if message.headers.as_ref().is_none_or(|map| map.get(wire::NODE).is_none()) {
                        shared.refuse(&message.subject, "its headers are reserved or malformed");
                    }
                    continue;
                };
                // Every node would confirm a persistent message, so none does.
                let reply = message.reply.as_ref().map_or(&[][..], |reply| reply.as_bytes());
                let is_usable = subject::is_literal(reply) && !is_reserved(reply);
                let reply = if is_usable && !instructions.persistent { reply } else { &[] };
                let message =
                    Message { subject, reply, headers: &headers, payload: &message.payload };
                batch.publish_as(publisher);
                if batch.publish(message).is_ok() && is_recovering {
                    remember(shared, instances, message, publisher, place);
                }
            }
        };
        client.batch(now, publish);
        shared.vpn.monitor().add(Counter::BusIn, run.len() as u64);
    }

    /// Passes on another node's event or recap request.
    pub(super) fn import_voice(&mut self, message: &async_nats::Message, now: Millis) {
        let stamp = message.headers.as_ref().and_then(|headers| headers.get(STAMP));
        let stamp = stamp.and_then(|stamp| Stamp::read(stamp.as_str(), 0));
        let Some(stamp) = stamp.filter(|stamp| stamp.space == self.shared.space) else { return };
        let (subject, payload) = (message.subject.as_bytes(), &message.payload[..]);
        if subject.starts_with(EVENT_PREFIX) {
            self.shared.keep_event(payload);
        }
        let publisher_is_gone = || {
            let body = serde_json::from_slice::<serde_json::Value>(payload).unwrap_or_default();
            body["reason"] == Reason::PublisherGone.name()
        };
        let orphan = subject.strip_prefix(RECAP_PREFIX).filter(|_| publisher_is_gone());
        self.client.batch(now, |batch| {
            _ = batch.publish(Message::new(subject, payload));
            if let Some(orphan) = orphan {
                batch.mark_if_from(orphan, stamp.origin, Reason::PublisherGone);
            }
        });
    }
}

/// The header block that a message was published with, if a local client could have sent it.
fn published_headers(message: &async_nats::Message) -> Option<(Vec<u8>, Instructions)> {
    let mut block = message.headers.as_ref().map_or(Some(Vec::new()), wire::published_block)?;
    if let Some(status) = message.status {
        let (first, text) = ("NATS/1.0".len(), message.description.as_deref().unwrap_or_default());
        let line = format!("NATS/1.0 {status} {text}");
        block = [line.trim_end().as_bytes(), block.get(first..).unwrap_or(b"\r\n\r\n")].concat();
    }
    let instructions = Instructions::read(&block, false).ok()?;
    Some((block, instructions))
}

fn remember(
    shared: &super::Shared,
    instances: &mut [super::instance::Instance],
    message: Message<'_>,
    publisher: OriginId,
    place: Option<Progress>,
) {
    let holder = shared.vpn.caches().finder().find(message.subject);
    if let Some(recovery) = holder.and_then(|number| instances[number].recovery.as_mut()) {
        recovery.history.add(message, publisher, place);
    }
}

/// From the broker to the bus.
impl Link {
    /// Sends from the sessions that are ready, as far as the connection has room.
    pub(super) fn export_some(&mut self) {
        let connection = self.client.connection().clone();
        while self.shared.connection.has_room() {
            let Some(session) = connection.next_ready(clock::now()) else { return };
            if self.pull(&session) {
                session.requeue();
            }
        }
    }

    /// Numbers and queues every message that local clients have published until now.
    pub(super) fn export_all(&mut self) {
        let (exports, sent) = (self.exports.clone(), self.exported);
        let waiting = exports.gauges(0).map_or(0, |gauges| gauges.messages);
        while self.pull(&exports) && self.exported - sent <= waiting {}
    }

    /// Returns whether the session may have more.
    fn pull(&mut self, session: &Session) -> bool {
        let (mut out, mut bytes, before) = (Vec::new(), 0, self.exported);
        let is_exports = session.id() == self.exports.id();
        let more = session.pull(clock::now(), |delivery| {
            let Message { subject, headers, payload, .. } = delivery.message;
            let message = match is_exports {
                true => self.export(delivery),
                false => Some(reply_on_bus(&self.shared, text(subject), headers, payload)),
            };
            bytes += message.as_ref().map_or(1, footprint);
            out.extend(message);
            bytes < PULL_BYTES
        });
        if self.exported > before {
            self.shared.vpn.monitor().add(Counter::BusOut, out.len() as u64);
        }
        self.backlog &= more || !is_exports;
        self.shared.connection.send_all(out);
        more
    }

    fn export(&mut self, Delivery { kind, message, .. }: Delivery<'_>) -> Option<OutboundMessage> {
        if let DeliveryKind::Event(event) = kind {
            if let &Event::Loss { dropped } = event {
                self.shared.vpn.monitor().add(Counter::BusUnsent, dropped);
                self.ledger.skip();
            }
            return None;
        }
        self.exported += 1;
        let stamp = if is_reserved(message.subject) {
            // The copy will mend this subject, or else it is asked for again.
            let asked_for = message.subject.strip_prefix(RECAP_PREFIX);
            let holder = asked_for.and_then(|asked| self.shared.vpn.caches().finder().find(asked));
            let is_needless = holder.is_some_and(|n| self.instances[n].recovery.is_some());
            (!is_needless).then(|| self.ledger.bare_stamp())?
        } else if self.shared.carried.holds(message.subject) {
            let (stamp, place) = self.ledger.stamp(message.subject);
            if self.instances.iter().any(|instance| instance.recovery.is_some()) {
                remember(&self.shared, &mut self.instances, message, self.ledger.id, place);
            }
            stamp
        } else {
            return None;
        };
        let mut headers = wire::exact_header_map(message.headers);
        headers.insert(STAMP, stamp);
        Some(OutboundMessage {
            subject: text(message.subject),
            reply: (!message.reply.is_empty()).then(|| text(message.reply)),
            payload: Bytes::copy_from_slice(message.payload),
            headers: Some(headers),
        })
    }
}

fn text(subject: &[u8]) -> Subject {
    Subject::from(&*subject::text(subject))
}
