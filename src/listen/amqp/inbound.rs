//! What a client sends: its frames become events, and its messages are published in batches.

use std::sync::Arc;

use super::claims::ClientId;
use super::links::Links;
use super::mama;
use super::nodes::Nodes;
use super::protocol::{
    Body, Condition, Engine, Event, Fault, Incoming, Message as Sections, TransactionId,
};
use super::stream::End;
use super::translator::Translator;
use super::{coordinator, faults};
use crate::broker::{Batch, Client, Connection};
use crate::clock::{self, Millis};
use crate::listen::mama::{Envelope, Exchange, Kind};

pub struct Inbound {
    connection: Arc<Connection>,
    pub nodes: Nodes,
    translator: Translator,
    mama: mama::StockSender,
}

/// What became of a message that was not refused.
enum Taken {
    Done,
    /// The broker will confirm it.
    Unconfirmed,
    Errand(Box<mama::Deferred>),
}

impl Inbound {
    pub fn new(exchange: Arc<Exchange>, client: &Client, client_id: ClientId) -> Self {
        let connection = client.connection().clone();
        Self {
            nodes: Nodes::new(client_id),
            translator: Translator::new(client.vpn.resources.limits.max_payload as usize),
            mama: mama::StockSender::new(exchange, connection.clone()),
            connection,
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
        while !input.is_empty() && !client.must_wait() && self.nodes.to_delete.is_none() {
            let before = input.len();
            let now = clock::now();
            let errand = client.batch(now, |batch| {
                self.publish_run(batch, now, &mut links.engine, input, &mut events)
            });
            if let Some(errand) = errand.map_err(End::Protocol)? {
                self.mama.finish(*errand, client);
            }
            events.drain(..).try_for_each(|event| self.on_event(event, client, links))?;
            if input.len() == before {
                break;
            }
        }
        self.translator.tidy();
        Ok(())
    }

    /// Publishes messages up to the first thing that cannot be done inside a batch: an errand, a
    /// part of a transaction, or the `events` of a frame of another kind.
    fn publish_run<'a>(
        &mut self,
        batch: &mut Batch<'_, '_>,
        now: Millis,
        engine: &mut Engine,
        input: &mut &'a [u8],
        events: &mut Vec<Event<'a>>,
    ) -> Result<Option<Box<mama::Deferred>>, Fault> {
        while events.is_empty() && !batch.must_wait() && engine.receive(input, events)? {
            let Some(Event::Message(incoming)) = events.last() else { continue };
            let head = incoming.head;
            let Some(taken) = self.take(batch, now, incoming).transpose() else { break };
            events.clear();
            if !matches!(taken, Ok(Taken::Unconfirmed)) {
                engine.settle(head, taken.as_ref().err());
            }
            if let Ok(Taken::Errand(errand)) = taken {
                return Ok(Some(errand));
            }
        }
        Ok(None)
    }

    /// `None` leaves a message that has to do with a transaction.
    fn take(
        &mut self,
        batch: &mut Batch<'_, '_>,
        now: Millis,
        incoming: &Incoming,
    ) -> Result<Option<Taken>, Fault> {
        let Self { connection, nodes, translator, mama } = self;
        let target = nodes.targets.get(&incoming.head.link.serial);
        let Some(target) = target.filter(|_| incoming.head.transaction.is_none()) else {
            return Ok(None);
        };
        let count = |fault| faults::count(connection, fault);
        if target.kind.is_none()
            && incoming.head.format == 0
            && let Some((topic, fields)) = mama::read_published(&incoming.bytes)
        {
            let body = Body::List(fields);
            let payload = translator.payload_of(&body).map_err(count)?;
            let errand = mama.take(batch, Envelope { topic, kind: Kind::Publish }, &[], payload)?;
            return Ok(Some(errand.map_or(Taken::Done, Taken::Errand)));
        }
        let sections = sections_of(incoming).map_err(count)?;
        if target.kind.is_none()
            && let Some(envelope) = mama::read_envelope(&sections)
        {
            let payload = translator.payload_of(&sections.body).map_err(count)?;
            let address =
                sections.to.map(mama::address_in).or(target.subject.as_deref()).unwrap_or_default();
            let errand = mama.take(batch, envelope.map_err(count)?, address, payload)?;
            return Ok(Some(errand.map_or(Taken::Done, Taken::Errand)));
        }
        let translated = translator
            .translate(incoming, &sections, target, &nodes.client_id, now)
            .map_err(count)?;
        batch.publish(translated.message()).map_err(|refusal| translated.fault_for(refusal))?;
        Ok(Some(if translated.awaits_confirmation { Taken::Unconfirmed } else { Taken::Done }))
    }

    /// Adds a message to its transaction, which can no longer be committed if that fails.
    fn take_in(
        &mut self,
        id: TransactionId,
        incoming: &Incoming,
        client: &mut Client,
        links: &mut Links,
    ) -> Result<(), Fault> {
        let Self { connection, nodes, translator, .. } = self;
        let count = |fault| faults::count(connection, fault);
        let open = links.transactions.get_mut(id).map_err(count)?;
        let mut add = || {
            let sections = sections_of(incoming).map_err(count)?;
            let target = &nodes.targets[&incoming.head.link.serial];
            let translated =
                translator.translate(incoming, &sections, target, &nodes.client_id, clock::now());
            let translated = translated.map_err(count)?;
            client
                .add_to(&mut open.work, translated.message())
                .map_err(|refusal| translated.fault_for(refusal))
        };
        add().inspect_err(|fault| _ = open.refused.get_or_insert_with(|| fault.clone()))
    }

    fn on_event(
        &mut self,
        event: Event<'_>,
        client: &mut Client,
        links: &mut Links,
    ) -> Result<(), End> {
        match event {
            Event::Attach(link, attach) => self.nodes.attach(link, &attach, links, client),
            Event::Credit(link) => self.nodes.on_credit(link, links, client),
            Event::Settled { link, receipt, outcome, transaction } => {
                links.settle(link, receipt, outcome, transaction, client)
            }
            Event::Message(incoming) => match incoming.head.transaction {
                Some(id) if self.nodes.targets.contains_key(&incoming.head.link.serial) => {
                    let taken = self.take_in(id, &incoming, client, links);
                    links.engine.settle(incoming.head, taken.as_ref().err());
                }
                _ => coordinator::obey(&incoming, links, client),
            },
            Event::Detached { link, closed } => self.nodes.detach(link, closed, links, client),
            Event::Ended(link) => {
                links.take_leave(link.serial);
                self.nodes.remove(link, links, client);
            }
            Event::Oversize(head, fault) => {
                let fault = faults::count(&self.connection, fault);
                if let Some(open) =
                    head.transaction.and_then(|id| links.transactions.get_mut(id).ok())
                {
                    open.refused.get_or_insert(fault);
                }
                self.nodes.remove(head.link, links, client);
            }
            Event::Closed => {
                links.take_leave_of_all();
                return Err(End::Closed);
            }
        }
        Ok(())
    }
}

#[inline]
fn sections_of<'a>(incoming: &'a Incoming) -> Result<Sections<'a>, Fault> {
    if incoming.head.format != 0 {
        let text = format!("the message-format {} is not supported", incoming.head.format);
        return Err(Fault::new(Condition::NotImplemented, text));
    }
    Ok(Sections::read(&incoming.bytes)?)
}
