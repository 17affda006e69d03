//! A receiving link of an OpenMAMA program, and all that is sent on it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::address::{Address, DICTIONARY_REQUESTS};
use super::envelope::{Envelope, Kind, MAX_TOPIC_LEN, refuse, unfit};
use super::exchange::Exchange;
use super::fields::FieldList;
use super::post::{Command, Mailbox, Name, Post, too_many_requests};
use super::request::{ASK_INBOX, Content, Purpose, Request, source_of};
use super::sender::{reply_prefix, reply_subject};
use super::snapshots::Snapshots;
use super::subscriptions::Subscriptions;
use crate::broker::options::{Images, Options};
use crate::broker::{
    Client, Connection, Delivery, DeliveryKind, Message, RECAP_PREFIX, Refusal, Session,
};
use crate::clock::{self, Millis};
use crate::listen::amqp::outlet::{Outlet, tag};
use crate::listen::amqp::protocol::{Fault, LinkId, Settlement};
use crate::listen::amqp::reply_url::ReplyUrl;
use crate::market::Encoding;
use crate::market::binary::topic::from_subject;
use crate::subject;

const TOPICS: u8 = 0;
const MARKET_DATA: u8 = 1;
pub const SESSIONS_PER_LINK: u8 = 2;

/// What the receiving links of one connection share.
pub struct Transport {
    exchange: Arc<Exchange>,
    mailbox: Arc<Mailbox>,
    reply_url: ReplyUrl,
    /// A program that asks for a subject also opens a link for it, before or after. The subject
    /// must come only once, and in order with its image, so the link that the request names wins.
    requested: HashSet<Vec<u8>>,
    symbol_links: HashMap<Vec<u8>, LinkId>,
    symbols: HashMap<LinkId, Vec<u8>>,
}

impl Transport {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>, reply_url: ReplyUrl) -> Self {
        let (requested, symbol_links, symbols) = Default::default();
        Self {
            exchange,
            mailbox: Mailbox::new(connection),
            reply_url,
            requested,
            symbol_links,
            symbols,
        }
    }

    pub fn take_mail(&self) -> Vec<(LinkId, Command)> {
        self.mailbox.take()
    }

    pub fn forget(&mut self, link: LinkId) {
        self.symbols.remove(&link).map(|subject| self.symbol_links.remove(&subject));
    }

    fn note_requested(&mut self, subject: &[u8], by: LinkId) {
        if self.symbol_links.get(subject) != Some(&by) {
            self.requested.insert(subject.to_vec());
            if let Some(link) = self.symbol_links.remove(subject) {
                Post { mailbox: self.mailbox.clone(), link }.send(Command::Retire);
            }
        }
    }
}

pub struct Receiver {
    exchange: Arc<Exchange>,
    post: Post,
    name: Name,
    /// For market data: a program on a single address may ask for conflation.
    options: Options,
    /// Basic topics, replies, relayed sources, and the requests that a publisher hears.
    topics: Option<Session>,
    reply_prefix: Vec<u8>,
    /// The desks for which this link's program publishes.
    desks: Vec<Vec<u8>>,
    is_stranger: bool,
    subscriptions: Option<Subscriptions>,
    snapshots: Snapshots,
    /// Whether `topics` goes first next time, so that neither session starves the other.
    topics_first: bool,
}

impl Receiver {
    /// `None` if the address is not one of OpenMAMA's.
    pub fn attach(
        link: LinkId,
        address: &[u8],
        transport: &mut Transport,
        client: &mut Client,
    ) -> Option<Result<Self, Fault>> {
        let kind = Address::read(address)?;
        let mut receiver = Self {
            exchange: transport.exchange.clone(),
            post: Post { mailbox: transport.mailbox.clone(), link },
            name: (client.connection().account.name.clone(), address.to_vec()),
            options: Options::default(),
            topics: None,
            reply_prefix: reply_prefix(address),
            desks: Vec::new(),
            is_stranger: false,
            subscriptions: None,
            snapshots: Snapshots::default(),
            topics_first: false,
        };
        Some(receiver.start(kind, transport, client).map(|()| receiver).map_err(Fault::from))
    }

    fn start(
        &mut self,
        kind: Address,
        transport: &mut Transport,
        client: &mut Client,
    ) -> Result<(), Refusal> {
        let replies = [&self.reply_prefix[..], b">"].concat();
        match kind {
            Address::Unused => return Ok(()),
            Address::Requests(desk) => return self.listen(desk, None, client),
            Address::Symbol { request, .. } if transport.requested.contains(&request.subject) => {
                return Ok(());
            }
            Address::Symbol { request, as_topic } => {
                self.follow_if_allowed(&as_topic, client)?;
                transport.symbols.insert(self.post.link, request.subject.clone());
                transport.symbol_links.insert(request.subject.clone(), self.post.link);
                let payload = (!self.exchange.is_cached(&request.subject)).then(Vec::new);
                self.post.send(Command::Serve { request, inbox: None, payload });
                return Ok(());
            }
            Address::Single { options } => {
                self.options = conflation(&options)?;
                self.exchange.add_stranger(self.post.clone(), &self.name.1);
                self.is_stranger = true;
            }
            // This may be a source's link, which its user needs no right to as a topic.
            Address::Topic(topic) => self.follow_if_allowed(&topic, client)?,
            Address::Replies => {}
        }
        self.follow_if_allowed(&replies, client)?;
        self.exchange.directory.lock().add(self.name.clone(), self.post.clone());
        Ok(())
    }

    fn open(&self, number: u8, options: Options, client: &mut Client) -> Result<Session, Refusal> {
        // Every stock client reads qpidmsg, and omnm's own reader garbles most books.
        let options = Options { format: Some(Encoding::Qpidmsg), ..options };
        client.open(tag(self.post.link, number), &subject::text(&self.name.1), Some(options), None)
    }

    fn follow(&mut self, pattern: &[u8], client: &mut Client) -> Result<(), Refusal> {
        let session = self
            .topics
            .clone()
            .map_or_else(|| self.open(TOPICS, Options::default(), client), Ok)?;
        client.follow(self.topics.insert(session), pattern)
    }

    fn follow_if_allowed(&mut self, pattern: &[u8], client: &mut Client) -> Result<(), Refusal> {
        let is_allowed = client.connection().account.rights.load().may_hear(pattern);
        if is_allowed { self.follow(pattern, client) } else { Ok(()) }
    }

    /// Makes this link a publisher's ear: for the broker's requests, and for those that are relayed.
    fn listen(
        &mut self,
        desk: Vec<u8>,
        answered: Option<&[u8]>,
        client: &mut Client,
    ) -> Result<(), Refusal> {
        if self.desks.contains(&desk) {
            return Ok(());
        }
        self.follow(&[RECAP_PREFIX, source_of(&desk), b".>"].concat(), client)?;
        self.follow_if_allowed(&desk, client)?;
        self.exchange.name_source(source_of(&desk));
        if !self.exchange.add_listener(&desk, &self.post, answered) {
            return Err(Refusal::Limit("openmama_sources"));
        }
        self.desks.push(desk);
        Ok(())
    }

    pub fn obey(
        &mut self,
        command: Command,
        transport: &mut Transport,
        client: &mut Client,
        outlet: &mut Outlet<'_>,
    ) {
        match command {
            Command::Retire => {
                (self.topics, self.subscriptions) = (None, None);
                (0..SESSIONS_PER_LINK)
                    .for_each(|number| client.unsubscribe(&tag(self.post.link, number)));
            }
            Command::Listen(answered) => {
                _ = self.listen(answered.desk, Some(&answered.subject), client)
            }
            _ if outlet.backlog.is_full() => too_many_requests(client.connection()),
            Command::Ask(request) => self.ask(&request, transport, outlet),
            Command::Serve { request, inbox, payload } => {
                let stays_stranger = self.is_stranger && request.content == Content::Dictionary;
                if std::mem::take(&mut self.is_stranger) {
                    self.exchange.remove_stranger(&self.post);
                }
                match self.serve(&request, inbox.as_deref(), payload, client, outlet) {
                    Ok(()) if request.purpose == Purpose::Subscribe => {
                        transport.note_requested(&request.subject, self.post.link)
                    }
                    Ok(()) => {}
                    Err(refusal) => inbox
                        .iter()
                        .for_each(|inbox| refuse(inbox, &request.subject, &refusal, outlet)),
                }
                // Publishers fetch dictionaries too, but none is to be asked its own question.
                if stays_stranger {
                    self.exchange.add_stranger(self.post.clone(), &self.name.1);
                    self.is_stranger = true;
                }
            }
        }
    }

    fn serve(
        &mut self,
        request: &Request,
        inbox: Option<&[u8]>,
        relayed: Option<Vec<u8>>,
        client: &mut Client,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Refusal> {
        let is_single_image = matches!(request.purpose, Purpose::Snapshot | Purpose::Dictionary);
        match (relayed, inbox) {
            (Some(payload), _) => {
                if !is_single_image {
                    self.follow(&request.subject, client)?;
                } else if !client.connection().account.rights.load().may_hear(&request.subject) {
                    return Err(Refusal::NotPermitted);
                }
                // Only now, so that no update can come before the link follows the subject.
                let Some(reply) = inbox.map(|inbox| reply_subject(&self.name.1, inbox)) else {
                    return Ok(());
                };
                client.batch(clock::now(), |batch| {
                    batch
                        .publish(Message { reply: &reply, ..Message::new(&request.desk, &payload) })
                })
            }
            (None, Some(inbox)) if is_single_image => {
                self.snapshots.request(request, inbox, &self.exchange, client.connection(), outlet)
            }
            (None, None) if is_single_image => Ok(()),
            (None, _) => {
                let subscriptions = match self.subscriptions.take() {
                    Some(subscriptions) => subscriptions,
                    None => {
                        let options =
                            Options { images: Some(Images::ThenDeltas), ..self.options.clone() };
                        Subscriptions::new(
                            self.open(MARKET_DATA, options, client)?,
                            client.connection().clone(),
                            self.exchange.clone(),
                        )
                    }
                };
                self.subscriptions.insert(subscriptions).request(request, inbox, client)
            }
        }
    }

    fn ask(&self, request: &Request, transport: &Transport, outlet: &mut Outlet<'_>) {
        let (topic, inbox) =
            (request.topic(), [ASK_INBOX, &from_subject(&request.subject)].concat());
        if inbox.len() > MAX_TOPIC_LEN {
            return unfit(&self.post.mailbox.connection, &request.subject);
        }
        // The address comes back with the reply, and shows which program on a single address answered.
        let reply_to =
            transport.reply_url.of(if self.is_stranger { &self.name.1 } else { b"MAMA/tickwell" });
        outlet.send(Settlement::Settled, |out| {
            Envelope { topic: &topic, kind: Kind::Request { inbox: &inbox, reply_to: &reply_to } }
                .write(out);
            request.write(out);
        });
    }

    pub fn is_waiting(&self) -> bool {
        self.snapshots.is_waiting()
            || self.subscriptions.as_ref().is_some_and(Subscriptions::is_waiting)
    }

    /// Sends what there is credit for. Returns whether there may be more.
    pub fn fill(&mut self, transport: &Transport, outlet: &mut Outlet<'_>, now: Millis) -> bool {
        self.snapshots.look_again(&self.exchange, &self.post.mailbox.connection, outlet, now);
        self.topics_first ^= true;
        let more_topics = self.topics_first && self.fill_topics(transport, outlet, now);
        let more_data = self
            .subscriptions
            .as_mut()
            .is_some_and(|subscriptions| subscriptions.fill(outlet, now));
        more_data | more_topics | (!self.topics_first && self.fill_topics(transport, outlet, now))
    }

    fn fill_topics(&self, transport: &Transport, outlet: &mut Outlet<'_>, now: Millis) -> bool {
        let Some(session) = &self.topics else { return false };
        let mut recaps = Vec::new();
        let has_more = !outlet.has_room()
            || session.pull(now, |Delivery { kind, message, .. }| {
                match message.subject.strip_prefix(RECAP_PREFIX) {
                    Some(subject) if !self.desks.is_empty() => recaps.push(subject.to_vec()),
                    _ if matches!(kind, DeliveryKind::Event(_)) => {}
                    _ => self.pass_on(message, transport, outlet),
                }
                outlet.has_room()
            });
        for subject in recaps {
            let desk = self
                .desks
                .iter()
                .find(|desk| subject::covers(&[source_of(desk), b".>"].concat(), &subject));
            let is_other = |desk: &&Vec<u8>| {
                desk.starts_with(DICTIONARY_REQUESTS) && !subject.ends_with(b".DATA_DICT")
            };
            desk.filter(|desk| !is_other(desk))
                .map(|desk| self.exchange.ask(desk, &subject, Content::Fields));
        }
        has_more
    }

    fn pass_on(&self, message: Message<'_>, transport: &Transport, outlet: &mut Outlet<'_>) {
        let inbox = message
            .subject
            .strip_prefix(&self.reply_prefix[..])
            .map(|rest| [b"_INBOX.", &*from_subject(rest)].concat());
        let (topic, reply_to) = (
            from_subject(message.subject),
            (!message.reply.is_empty()).then(|| transport.reply_url.of(b"MAMA/tickwell")),
        );
        let envelope = match (&inbox, &reply_to) {
            (Some(inbox), _) => Envelope { topic: inbox, kind: Kind::Reply { from: inbox } },
            (None, Some(reply_to)) => {
                Envelope { topic: &topic, kind: Kind::Request { inbox: message.reply, reply_to } }
            }
            (None, None) => Envelope { topic: &topic, kind: Kind::Publish },
        };
        let fits =
            |list: &FieldList| list.fits_one_message() && message.reply.len() <= MAX_TOPIC_LEN;
        match FieldList::check(message.payload).filter(fits) {
            Some(list) => envelope.send(&list, &[], outlet),
            None => unfit(&self.post.mailbox.connection, message.subject),
        }
    }
}

/// The options in `tickwell/OPTIONS/%u`.
fn conflation(text: &str) -> Result<Options, Refusal> {
    if text.is_empty() {
        return Ok(Options::default());
    }
    let conflate = Options::parse(&format!("{text}.")).map_err(Refusal::BadRequest)?.0.conflate;
    let expected =
        || Refusal::BadRequest("an OpenMAMA address takes only conflate or interval".into());
    conflate.map(|_| Options { conflate, ..Options::default() }).ok_or_else(expected)
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.exchange.directory.lock().remove(&self.name, &self.post);
        if self.is_stranger {
            self.exchange.remove_stranger(&self.post);
        }
        self.desks.iter().for_each(|desk| self.exchange.remove_listener(desk, &self.post));
    }
}
