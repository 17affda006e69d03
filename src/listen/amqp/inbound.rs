//! What a client sends: its frames become events, and its messages are published in batches.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use serde_json::json;

use super::connection::End;
use super::links::Links;
use super::mama::{self, Envelope, Exchange};
use super::ordinary::{self, Asker};
use super::protocol::{Attach, Body, Condition, Engine, Event, Fault, LinkId, Message as Sections};
use crate::broker::{Batch, Client, Connection, Counter, Message, Refusal, headers};
use crate::market::binary::qpidmsg;
use crate::{clock, subject};

/// A `$SUB` string is a pattern with options before it.
pub const MAX_ADDRESS_LEN: usize = 2 * subject::MAX_LEN;

pub struct Inbound {
    exchange: Arc<Exchange>,
    connection: Arc<Connection>,
    /// The sending links that have an address. The others' messages each name their own.
    targets: HashMap<LinkId, Box<[u8]>>,
    mama: mama::Sender,
    headers: Vec<u8>,
    payload: Vec<u8>,
}

/// What became of a message that was not refused.
enum Taken {
    Done,
    /// The broker will confirm it.
    Unconfirmed,
    Errand(mama::Errand),
}

impl Inbound {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>) -> Self {
        let mama = mama::Sender::new(exchange.clone(), connection.clone());
        Self {
            exchange,
            connection,
            targets: HashMap::default(),
            mama,
            headers: Vec::new(),
            payload: Vec::new(),
        }
    }

    /// Uses the whole frames in `input`, or as many as the client may send before it must wait.
    pub fn receive(
        &mut self,
        client: &mut Client,
        links: &mut Links,
        input: &mut &[u8],
    ) -> Result<(), End> {
        let mut events = Vec::new();
        while !input.is_empty() && !client.must_wait() {
            let before = input.len();
            let errand = client.batch(clock::now(), |batch| {
                self.publish_run(batch, &mut links.engine, input, &mut events)
            });
            if let Some(errand) = errand.map_err(End::Protocol)? {
                self.mama.run(errand, client);
            }
            events.drain(..).try_for_each(|event| self.on_event(event, client, links))?;
            if input.len() == before {
                break;
            }
        }
        Ok(())
    }

    /// Publishes messages up to the first thing that cannot be done inside a batch: an errand, or
    /// the `events` of a frame of another kind.
    fn publish_run<'a>(
        &mut self,
        batch: &mut Batch<'_, '_>,
        engine: &mut Engine,
        input: &mut &'a [u8],
        events: &mut Vec<Event<'a>>,
    ) -> Result<Option<mama::Errand>, Fault> {
        while events.is_empty() && !batch.must_wait() && engine.receive(input, events)? {
            let is_message = |event: &mut Event| matches!(event, Event::Message { .. });
            let Some(Event::Message { link, unsettled, bytes }) = events.pop_if(is_message) else {
                continue;
            };
            let taken = self.take(batch, link, unsettled, &bytes);
            if let Some(delivery) = unsettled.filter(|_| !matches!(taken, Ok(Taken::Unconfirmed))) {
                engine.settle(link, delivery, taken.as_ref().err());
            }
            if let Ok(Taken::Errand(errand)) = taken {
                return Ok(Some(errand));
            }
        }
        Ok(None)
    }

    fn take(
        &mut self,
        batch: &mut Batch<'_, '_>,
        link: LinkId,
        unsettled: Option<u32>,
        bytes: &[u8],
    ) -> Result<Taken, Fault> {
        let Self { exchange, connection, targets, mama, headers, payload } = self;
        let refuse = |fault| count_refusal(exchange, connection, fault);
        let message = Sections::read(bytes).map_err(|error| refuse(error.into()))?;
        let max_payload = exchange.vpn.resources.limits.max_payload as usize;
        let payload = payload_of(&message.body, max_payload, payload).map_err(refuse)?;
        let target = targets.get(&link).map(|target| &**target);
        if let Some(envelope) = Envelope::read(&message) {
            let address = message.to.map(mama::address_in).or(target).unwrap_or_default();
            let errand = mama.take(batch, envelope.map_err(refuse)?, address, payload)?;
            return Ok(errand.map_or(Taken::Done, Taken::Errand));
        }
        let subject =
            target.or(message.to.map(mama::address_in)).or(message.subject).unwrap_or_default();
        headers.clear();
        ordinary::headers_of(&message, headers).map_err(refuse)?;
        let (mut reply, mut taken) =
            (Cow::Borrowed(message.reply_to.unwrap_or_default()), Taken::Done);
        if !reply.is_empty() && !subject::is_literal(&reply) {
            return Err(refuse(Refusal::BadSubject.into()));
        }
        if let Some(asker) = Asker::of_request(subject, &message) {
            reply = asker.to_subject().into();
        } else if ordinary::is_persistent(headers) {
            // A persistent message's reply subject is the broker's to answer.
            if !reply.is_empty() {
                headers::append(headers, ordinary::REPLY_TO, &std::mem::take(&mut reply));
            }
            if let Some(delivery) = unsettled {
                (reply, taken) = (
                    Asker::Delivery { link: link.serial, delivery }.to_subject().into(),
                    Taken::Unconfirmed,
                );
            }
        }
        batch.publish(Message { subject, reply: &reply, headers, payload })?;
        Ok(taken)
    }

    fn on_event(
        &mut self,
        event: Event<'_>,
        client: &mut Client,
        links: &mut Links,
    ) -> Result<(), End> {
        match event {
            Event::Attach(link, attach) => {
                let checked = check(&attach)
                    .map_err(|fault| count_refusal(&self.exchange, &self.connection, fault));
                match checked {
                    Ok(()) if attach.receives => links.attach(link, &attach, client),
                    Ok(()) => {
                        self.targets.extend(
                            attach
                                .target
                                .address
                                .filter(|to| !to.is_empty())
                                .map(|to| (link, to.into())),
                        );
                        links.attach_sender(link, &attach);
                    }
                    Err(fault) => links.engine.refuse(link, &attach, &fault),
                }
            }
            Event::Credit(link) => links.wake(link.serial),
            Event::Acknowledged { link, receipt } => links.acknowledge(link, receipt),
            Event::Detached(link, fault) => {
                fault.map(|fault| count_refusal(&self.exchange, &self.connection, fault));
                self.targets.remove(&link);
                links.remove(link.serial, client);
            }
            Event::Closed => return Err(End::Closed),
            Event::Message { .. } => {
                unreachable!("a transfer makes no other event, so its batch took it")
            }
        }
        Ok(())
    }
}

fn check(attach: &Attach) -> Result<(), Fault> {
    let node = attach.node();
    if node.foreign || (node.dynamic && !attach.receives) {
        Err(Fault::new(
            Condition::NotImplemented,
            "there are no transactions and no dynamic targets",
        ))
    } else if node.address.is_some_and(|address| address.len() > MAX_ADDRESS_LEN) {
        Err(Fault::new(
            Condition::InvalidField,
            format!("an address may have {MAX_ADDRESS_LEN} bytes"),
        ))
    } else {
        Ok(())
    }
}

/// A list is the fields of a qpidmsg payload, which is then made whole in `buffer`.
fn payload_of<'a>(
    body: &'a Body,
    max_payload: usize,
    buffer: &'a mut Vec<u8>,
) -> Result<&'a [u8], Fault> {
    let payload: &[u8] = match body {
        Body::Bytes(bytes) => bytes,
        Body::List(list) => {
            qpidmsg::PREFIX.clone_into(buffer);
            buffer.shrink_to(list.body.len().max(64 * 1024));
            list.write(buffer);
            buffer
        }
        Body::Other => {
            return Err(Fault::new(
                Condition::NotImplemented,
                "a body must be a string, bytes or qpidmsg fields",
            ));
        }
    };
    match payload.len() <= max_payload {
        true => Ok(payload),
        false => {
            Err(Fault::new(Condition::MessageSize, format!("max_payload is {max_payload} bytes")))
        }
    }
}

/// Counts what the listener itself turns away. The broker counts its own refusals.
fn count_refusal(exchange: &Exchange, connection: &Connection, fault: Fault) -> Fault {
    let monitor = exchange.vpn.monitor();
    let detail = || json!({"connection": connection.id, "user": connection.account.name, "reason": fault.to_string()});
    if fault.condition == Condition::MessageSize {
        monitor.limit("max_payload", detail);
    } else {
        monitor.add(Counter::Denied, 1);
        monitor.raise("refused", detail);
    }
    fault
}
