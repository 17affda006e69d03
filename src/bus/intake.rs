//! From the bus to the broker: who sent a carried message, when, and whether any before it are lost.

use super::admission::JETSTREAM_REPLY;
use super::cluster::Cluster;
use super::ledger::{Origin, Receipt};
use super::patterns::is_internal;
use super::questions::TOKEN_START;
use super::shared::{inbox, refuse};
use super::stamp::{self, Stamp, Unwrapped};
use super::wire::{NODE, Progress};
use crate::broker::headers::{self, Instructions};
use crate::broker::order::{DIRECT, Evidence, MessageId, Published, Span};
use crate::broker::remote::Arrival;
use crate::broker::{Batch, Message, is_reserved};
use crate::clock::Nanos;
use crate::subject;

/// Messages are missing from this lane. The one that showed it must be offered again.
#[derive(Debug)]
pub struct Gap(pub usize);

/// Takes the carried messages of one batch.
pub struct Intake<'a> {
    pub cluster: &'a mut Cluster,
    is_recovering: bool,
    /// Whatever arrives now reached the bus after this time.
    caught_up_to: Nanos,
    now: Nanos,
    /// Messages published so far.
    pub taken: u64,
}

impl<'a> Intake<'a> {
    pub fn new(cluster: &'a mut Cluster, caught_up_to: Nanos, now: Nanos) -> Self {
        Self { is_recovering: cluster.is_recovering(), cluster, caught_up_to, now, taken: 0 }
    }

    #[inline]
    pub fn take(
        &mut self,
        lane: usize,
        message: Message<'_>,
        batch: &mut Batch<'_, '_>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Gap> {
        let Message { subject, reply, payload, .. } = message;
        if reply.starts_with(JETSTREAM_REPLY) {
            refuse(self.cluster.vpn.monitor(), subject, "JetStream delivered it again");
            return Ok(());
        }
        let Unwrapped { stamp, published } = stamp::unwrap(message.headers, scratch);
        let stamp = stamp.map(|text| Stamp::read(text, self.cluster.ledger.lane_id(lane)));
        let Some((arrival, place)) = self.arrival(lane, stamp.flatten(), payload)? else {
            return Ok(());
        };
        if !self.cluster.shared.carried.holds(subject) {
            return Ok(());
        }
        let read = usable_headers(published);
        let refusal = match read {
            // A node's answer reaches here when the bus carries its reply subject.
            None if headers::get(message.headers, NODE).is_some() => return Ok(()),
            None => "its headers are reserved or malformed",
            Some(_) if stamp == Some(None) => "its stamp is malformed",
            Some(_) if payload.len() as u64 > self.cluster.vpn.resources.limits.max_payload => {
                "it is larger than limits.max_payload"
            }
            Some((headers, instructions)) => {
                let question = stamp
                    .flatten()
                    .and_then(|stamp| Some((stamp.origin, stamp.timing?.notes.question?)));
                let inbox = question
                    .map(|(origin, number)| inbox(origin, format_args!("{TOKEN_START}{number}")));
                let message =
                    Message { subject, reply: usable_reply(reply, instructions), headers, payload };
                self.cluster.shared.owe_reply(&message);
                let confirmed = Message {
                    reply: inbox.as_ref().map_or(message.reply, String::as_bytes),
                    ..message
                };
                if batch.publish_from_bus(confirmed, arrival).is_ok() {
                    self.taken += 1;
                    if self.is_recovering {
                        self.cluster.remember(subject, Some(message), arrival, place);
                    }
                    return Ok(());
                }
                "the broker refused it"
            }
        };
        refuse(self.cluster.vpn.monitor(), subject, refusal);
        self.miss(subject, arrival, place, batch);
        Ok(())
    }

    /// Takes an answer on an inbox that this node listens on.
    pub fn take_reply(
        &mut self,
        message: Message<'_>,
        batch: &mut Batch<'_, '_>,
        scratch: &mut Vec<u8>,
    ) {
        let Cluster { shared, vpn, .. } = &*self.cluster;
        let Unwrapped { stamp, published } = stamp::unwrap(message.headers, scratch);
        // Otherwise a client could have any traffic of the bus brought in, by naming it as its inbox.
        let is_answer = match stamp.and_then(|text| Stamp::read(text, 0)) {
            Some(stamp) => stamp.space == shared.space && stamp.timing.is_none(),
            None => message.subject.starts_with(b"_INBOX."),
        };
        let is_ours = !shared.carried.holds(message.subject)
            && !is_internal(message.subject)
            && vpn.caches().holding(message.subject).is_none()
            && message.payload.len() as u64 <= vpn.resources.limits.max_payload;
        let read = usable_headers(published);
        if let Some((headers, instructions)) = read.filter(|_| is_answer && is_ours) {
            let message =
                Message { reply: usable_reply(message.reply, instructions), headers, ..message };
            shared.owe_reply(&message);
            self.taken += u64::from(batch.publish(message).is_ok());
        }
    }

    /// Takes another node's word that a message, whose subject is the payload, could not cross.
    pub fn take_refusal(
        &mut self,
        notice: Message<'_>,
        batch: &mut Batch<'_, '_>,
    ) -> Result<(), Gap> {
        let subject = notice.payload;
        let Some(lane) = self.cluster.shared.carried.lane_of(subject) else { return Ok(()) };
        let mut scratch = Vec::new();
        let stamp = stamp::unwrap(notice.headers, &mut scratch).stamp;
        let stamp = stamp.and_then(|text| Stamp::read(text, self.cluster.ledger.lane_id(lane)));
        if let Some((arrival, place)) = self.arrival(lane, stamp, &[])? {
            self.miss(subject, arrival, place, batch);
        }
        Ok(())
    }

    /// A message that is not applied costs its subject, and no other.
    fn miss(
        &mut self,
        subject: &[u8],
        arrival: Arrival,
        place: Option<Progress>,
        batch: &mut Batch<'_, '_>,
    ) {
        if subject::is_literal(subject) && self.cluster.shared.carried.holds(subject) {
            batch.miss(subject, arrival.published);
            self.cluster.remember(subject, None, arrival, place);
        }
    }

    /// `None` for a message of another VPN.
    #[inline]
    fn arrival(
        &mut self,
        lane: usize,
        stamp: Option<Stamp>,
        payload: &[u8],
    ) -> Result<Option<(Arrival, Option<Progress>)>, Gap> {
        let Some(stamp) = stamp else { return Ok(Some((self.direct(payload), None))) };
        if stamp.space != self.cluster.shared.space {
            return Ok(None);
        }
        let ledger = &mut self.cluster.ledger;
        let receipt = match stamp.number {
            // The server sends a node none of its own messages.
            _ if stamp.origin == ledger.id => Receipt::Reused,
            Some(number) => ledger.receive(lane, stamp.origin, number, self.now),
            None if ledger.numbers_in(lane, stamp.origin) => Receipt::Reused,
            None => Receipt::Unknown,
        };
        let origin = match receipt {
            Receipt::Gap => return Err(Gap(lane)),
            Receipt::Reused => return Ok(Some((self.direct(payload), None))),
            Receipt::Unknown => None,
            Receipt::Due => ledger.origins.get(&stamp.origin),
        };
        let place = stamp.number.map(|number| (ledger.lane_id(lane), stamp.origin, number));
        let published = published(&stamp, origin, payload, self.caught_up_to, self.now);
        // Connection ids are small, and origins random, so these do not meet.
        let line = stamp.origin ^ stamp.timing.map_or(0, |timing| timing.connection);
        Ok(Some((Arrival { publisher: stamp.origin, line, published }, place)))
    }

    /// For a message from a publisher that is attached straight to a nats-server.
    fn direct(&self, payload: &[u8]) -> Arrival {
        let published = Published {
            id: MessageId { origin: DIRECT, tag: crc32fast::hash(payload).into() },
            span: Span { earliest: self.caught_up_to, latest: self.now },
            evidence: Evidence::Prompt,
        };
        Arrival { publisher: DIRECT, line: DIRECT, published }
    }
}

/// The headers that a message was published with, and what they ask, if a client may send them.
#[inline]
pub fn usable_headers(published: Option<&[u8]>) -> Option<(&[u8], Instructions)> {
    published.and_then(|block| Some((block, Instructions::read(block, false).ok()?)))
}

/// Every node would confirm a persistent message on its reply subject, so none does.
#[inline]
pub fn usable_reply(reply: &[u8], instructions: Instructions) -> &[u8] {
    let is_usable = !reply.is_empty()
        && !instructions.persistent
        && subject::is_literal(reply)
        && !is_reserved(reply);
    if is_usable { reply } else { &[] }
}

/// When a message that came through a node was published. `origin` is that node, if it is known.
#[inline]
fn published(
    stamp: &Stamp,
    origin: Option<&Origin>,
    payload: &[u8],
    caught_up_to: Nanos,
    now: Nanos,
) -> Published {
    let Some(timing) = stamp.timing else {
        let delayed_since = origin.map_or(Some(0), Origin::delayed_since);
        return Published {
            id: MessageId { origin: stamp.origin, tag: crc32fast::hash(payload).into() },
            span: Span { earliest: delayed_since.unwrap_or(now).min(caught_up_to), latest: now },
            evidence: if delayed_since.is_some() { Evidence::Delayed } else { Evidence::Prompt },
        };
    };
    let clock = origin.map(|origin| origin.clock).unwrap_or_default();
    let span = Span {
        earliest: clock.translate(timing.time.saturating_sub(timing.wait), now).earliest,
        latest: clock.translate(timing.time, now).latest,
    };
    let id = MessageId { origin: stamp.origin, tag: timing.time };
    Published { id, span, evidence: Evidence::Timed { follows: timing.follows } }
}
