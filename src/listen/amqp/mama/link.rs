//! A receiving link of the stock bridge.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::address::Address;
use super::early::Early;
use super::envelope;
use crate::broker::options::Options;
use crate::broker::{Client, Connection, Refusal};
use crate::clock::{self, Millis};
use crate::listen::amqp::outlet::Outlet;
use crate::listen::amqp::protocol::{Fault, Settlement};
use crate::listen::amqp::reply_url::ReplyUrl;
use crate::listen::mama::{
    Call, Carrier, Command, Envelope, Exchange, LinkHandle, Mailbox, Purpose, Receiver, conflation,
};
use crate::market::binary::topic::from_subject;

/// What the receiving links of one connection share. They are known by their serial numbers.
pub struct Transport {
    exchange: Arc<Exchange>,
    pub mailbox: Arc<Mailbox>,
    reply_url: ReplyUrl,
    /// A program that asks for a subject also opens a link for it, before or after. The subject
    /// must come only once, and in order with its image, so the link that the request names wins.
    requested: HashSet<Vec<u8>>,
    symbol_links: HashMap<Vec<u8>, u64>,
    symbols: HashMap<u64, Vec<u8>>,
}

impl Transport {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>, reply_url: ReplyUrl) -> Self {
        Self {
            exchange,
            mailbox: Mailbox::new(connection),
            reply_url,
            requested: HashSet::default(),
            symbol_links: HashMap::default(),
            symbols: HashMap::default(),
        }
    }

    fn handle(&self, number: u64) -> LinkHandle {
        LinkHandle { mailbox: self.mailbox.clone(), number }
    }

    fn note_requested(&mut self, subject: Vec<u8>, by: u64) {
        if self.symbol_links.get(&subject) != Some(&by) {
            if let Some(link) = self.symbol_links.remove(&subject) {
                self.handle(link).send(Command::Retire);
            }
            self.requested.insert(subject);
        }
    }
}

pub struct StockLink {
    receiver: Receiver,
    exchange: Arc<Exchange>,
    early: Early,
}

impl StockLink {
    /// `None` if the address is not one of OpenMAMA's.
    pub fn attach(
        serial: u64,
        address: &[u8],
        transport: &mut Transport,
        client: &mut Client,
    ) -> Option<Result<Self, Fault>> {
        let kind = Address::read(address)?;
        let options = match &kind {
            Address::Single { options } => conflation(options),
            _ => Ok(Options::default()),
        };
        let started = options.and_then(|options| {
            let exchange = transport.exchange.clone();
            let receiver =
                Receiver::new(exchange.clone(), transport.handle(serial), address, options);
            let mut link =
                Self { early: Early::new(receiver.link.connection()), receiver, exchange };
            link.start(kind, transport, client).inspect_err(|_| link.close(transport, client))?;
            Ok(link)
        });
        Some(started.map_err(Fault::from))
    }

    fn start(
        &mut self,
        kind: Address,
        transport: &mut Transport,
        client: &mut Client,
    ) -> Result<(), Refusal> {
        let receiver = &mut self.receiver;
        match kind {
            Address::Unused => return Ok(()),
            Address::Requests(source) => return receiver.listen(source, client),
            Address::Symbol { request, .. } if transport.requested.contains(&request.subject) => {
                return Ok(());
            }
            Address::Symbol { request, as_topic } => {
                receiver.follow_if_allowed(&as_topic, client)?;
                transport.symbols.insert(receiver.link.number, request.subject.clone());
                transport.symbol_links.insert(request.subject.clone(), receiver.link.number);
                let to_relay = (!self.exchange.serves(&request.subject)).then(Vec::new);
                receiver.link.send(Command::Serve(Call {
                    request,
                    inbox: None,
                    to_relay,
                    resumes: false,
                }));
                return Ok(());
            }
            Address::Single { .. } => receiver.put_on_trial(),
            // This may be a source's link, which its user needs no right to as a topic.
            Address::Topic(topic) => receiver.follow_if_allowed(&topic, client)?,
            Address::Replies => {}
        }
        receiver.follow_replies(client)?;
        self.exchange.add_link(&receiver.address, &receiver.link);
        Ok(())
    }

    pub fn close(&mut self, transport: &mut Transport, client: &mut Client) {
        self.receiver.close(client);
        if let Some(subject) = transport.symbols.remove(&self.receiver.link.number) {
            transport.symbol_links.remove(&subject);
        }
    }

    pub fn obey(
        &mut self,
        command: Command,
        transport: &mut Transport,
        client: &mut Client,
        outlet: &mut Outlet<'_>,
    ) {
        let mut subscribed_to = None;
        if let Command::Serve(Call { request, inbox, .. }) = &command
            && request.purpose == Purpose::Subscribe
        {
            if let Some(inbox) = inbox {
                self.early.note_request(&from_subject(&request.subject), inbox, clock::now());
            }
            subscribed_to = Some(request.subject.clone());
        }
        let mut carrier =
            StockCarrier { outlet, early: &mut self.early, reply_url: &transport.reply_url };
        let is_served = self.receiver.obey(command, client, &mut carrier);
        if let Some(subject) = subscribed_to.filter(|_| is_served) {
            transport.note_requested(subject, self.receiver.link.number);
        }
    }

    /// Whether [`Self::fill`] will have work that nothing announces.
    pub fn is_waiting(&self) -> bool {
        self.receiver.is_waiting() || !self.early.is_idle()
    }

    /// Sends what there is credit for. Returns whether there may be more.
    pub fn fill(&mut self, transport: &Transport, outlet: &mut Outlet<'_>, now: Millis) -> bool {
        self.early.release(now, |message| {
            outlet.send(Settlement::Settled, |out| out.extend_from_slice(message));
        });
        let mut carrier =
            StockCarrier { outlet, early: &mut self.early, reply_url: &transport.reply_url };
        // What is held up by early answers goes on at the tick that releases them.
        self.receiver.fill(&mut carrier, now) && self.early.has_room()
    }
}

impl Drop for StockLink {
    fn drop(&mut self) {
        self.exchange.remove_link(&self.receiver.address, &self.receiver.link);
    }
}

struct StockCarrier<'a, 'o> {
    outlet: &'a mut Outlet<'o>,
    early: &'a mut Early,
    reply_url: &'a ReplyUrl,
}

impl Carrier for StockCarrier<'_, '_> {
    #[inline]
    fn has_room(&mut self) -> bool {
        self.early.has_room() && self.outlet.has_room()
    }

    fn is_full(&self) -> bool {
        self.outlet.backlog.is_full()
    }

    #[inline]
    fn send(&mut self, envelope: Envelope<'_>, fields: impl FnOnce(&mut Vec<u8>)) {
        let write = |out: &mut Vec<u8>| {
            envelope::write(envelope, self.reply_url, out);
            fields(out);
        };
        match self.early.due(envelope) {
            None => self.outlet.send(Settlement::Settled, write),
            Some(due) => {
                let mut message = Vec::new();
                write(&mut message);
                self.early.hold(due, message);
            }
        }
    }
}
