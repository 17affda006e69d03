//! A receiving link of an OpenMAMA program, and all that is sent on it.

use std::sync::Arc;

use super::envelope::{Carrier, Envelope, Kind, MAX_TOPIC_LEN, count_unfit, refuse};
use super::exchange::Exchange;
use super::fields::FieldList;
use super::mailbox::{Command, LinkHandle, count_dropped_request};
use super::request::{ASK_INBOX, Call, Content, Request, Source};
use super::sender::{reply_prefix, reply_subject};
use super::snapshots::Snapshots;
use super::subscriptions::Subscriptions;
use crate::broker::options::{Images, Options};
use crate::broker::{Client, Delivery, DeliveryKind, Message, RECAP_PREFIX, Refusal, Session, Tag};
use crate::clock::{self, Millis};
use crate::market::Encoding;
use crate::market::binary::topic::from_subject;
use crate::subject;

/// The address that replies are sent to where it says nothing: they are routed by their inbox.
const ANY_ADDRESS: &[u8] = b"MAMA/tickwell";
const TOPICS: u8 = 0;
const MARKET_DATA: u8 = 1;
/// The broker's recap requests that are passed on before other links and connections have a turn.
const RECAPS_PER_TURN: usize = 256;

pub struct Receiver {
    exchange: Arc<Exchange>,
    pub link: LinkHandle,
    pub address: Vec<u8>,
    /// For market data, which may be conflated.
    options: Options,
    /// Basic topics, replies, relayed sources, and the requests that a publisher hears.
    topics: Option<Session>,
    reply_prefix: Vec<u8>,
    /// The sources that this link's program publishes.
    listening: Vec<Listening>,
    /// It is the stock bridge's single link, whose program may turn out to be a publisher.
    is_single: bool,
    is_unidentified: bool,
    subscriptions: Option<Subscriptions>,
    snapshots: Snapshots,
    /// Whether `topics` goes first next time, so that neither session starves the other.
    topics_first: bool,
}

struct Listening {
    source: Source,
    /// The source's wanted subjects below this index have yet to be asked of this publisher.
    unasked: usize,
    /// It has answered for this subject already.
    answered: Option<Vec<u8>>,
}

impl Receiver {
    /// The tags of the link's sessions begin with its number, in eight little-endian bytes.
    pub fn new(
        exchange: Arc<Exchange>,
        link: LinkHandle,
        address: &[u8],
        options: Options,
    ) -> Self {
        Self {
            exchange,
            snapshots: Snapshots::new(link.connection()),
            link,
            address: address.to_vec(),
            options,
            topics: None,
            reply_prefix: reply_prefix(address),
            listening: Vec::new(),
            is_single: false,
            is_unidentified: false,
            subscriptions: None,
            topics_first: false,
        }
    }

    fn tag(&self, session: u8) -> Tag {
        [&self.link.number.to_le_bytes()[..], &[session]].concat().into()
    }

    fn open(&self, session: u8, options: Options, client: &mut Client) -> Result<Session, Refusal> {
        // Every program reads qpidmsg, and omnm's own reader garbles most books.
        let options = Options { format: Some(Encoding::Qpidmsg), ..options };
        client.open(self.tag(session), &subject::text(&self.address), Some(options), None)
    }

    /// Ends the link's sessions.
    pub fn close(&mut self, client: &mut Client) {
        self.topics = None;
        self.subscriptions = None;
        for session in [TOPICS, MARKET_DATA] {
            client.unsubscribe(&self.tag(session));
        }
    }

    /// Has the messages of a pattern passed on as they are.
    pub fn follow(&mut self, pattern: &[u8], client: &mut Client) -> Result<(), Refusal> {
        let session = match self.topics.take() {
            Some(session) => session,
            None => self.open(TOPICS, Options::default(), client)?,
        };
        client.follow(self.topics.insert(session), pattern)
    }

    pub fn follow_if_allowed(
        &mut self,
        pattern: &[u8],
        client: &mut Client,
    ) -> Result<(), Refusal> {
        if self.may_hear(pattern) { self.follow(pattern, client) } else { Ok(()) }
    }

    /// Has the replies to the program's own requests passed on.
    pub fn follow_replies(&mut self, client: &mut Client) -> Result<(), Refusal> {
        self.follow_if_allowed(&[&self.reply_prefix[..], b">"].concat(), client)
    }

    /// Ends whatever the link gets of this subject or pattern.
    pub fn leave(&mut self, pattern: &[u8], client: &mut Client) {
        if let Some(subscriptions) = &mut self.subscriptions {
            subscriptions.leave(pattern, client);
        }
        if let Some(topics) = &self.topics {
            client.subscribing(clock::now(), |edit| edit.unfollow(topics, pattern));
        }
    }

    fn may_hear(&self, pattern: &[u8]) -> bool {
        self.link.connection().account.rights.load().may_hear(pattern)
    }

    /// Offers the link's program the symbols that nobody publishes, until it shows what it is.
    pub fn put_on_trial(&mut self) {
        self.is_single = true;
        self.is_unidentified = true;
        self.exchange.add_unidentified(&self.link);
    }

    /// Has this link hear a source's requests: the broker's own, and those that are relayed.
    pub fn listen(&mut self, source: Source, client: &mut Client) -> Result<(), Refusal> {
        if !self.listening.iter().any(|listening| listening.source == source) {
            self.follow(&[RECAP_PREFIX, &source.pattern()].concat(), client)?;
            self.follow_if_allowed(source.subject(), client)?;
            self.exchange.name_source(source.prefix());
            self.exchange.add_listener(&source, &self.link)?;
            self.listening.push(Listening { source, unasked: usize::MAX, answered: None });
        }
        Ok(())
    }

    pub fn stop_listening(&mut self, source: &Source, client: &mut Client) {
        self.listening.retain(|listening| listening.source != *source);
        self.leave(&[RECAP_PREFIX, &source.pattern()].concat(), client);
        self.leave(source.subject(), client);
        self.exchange.remove_listener(&self.link, |other| other == source);
    }

    /// Returns false if the command was a request that was turned away.
    pub fn obey(
        &mut self,
        command: Command,
        client: &mut Client,
        carrier: &mut impl Carrier,
    ) -> bool {
        match command {
            Command::Retire => self.close(client),
            Command::Listen { source, subject } => match self.listen(source.clone(), client) {
                Ok(()) => {
                    if let Some(listening) = self.listening.last_mut() {
                        listening.answered = Some(subject);
                    }
                }
                Err(_) => self.stop_listening(&source, client),
            },
            Command::Ask(_) | Command::Serve(_) if carrier.is_full() => {
                count_dropped_request(self.link.connection());
                return false;
            }
            Command::Ask(request) => self.ask(&request, carrier),
            Command::Serve(call) => {
                self.note_request(&call.request);
                if let Err(refusal) = self.serve(&call, client) {
                    if let Some(inbox) = &call.inbox {
                        refuse(inbox, &call.request.subject, &refusal, carrier);
                    }
                    return false;
                }
            }
        }
        true
    }

    /// A program that asks for market data is a subscriber. Publishers fetch dictionaries too, so
    /// that only starts the trial afresh, and no program is asked its own question.
    fn note_request(&mut self, request: &Request) {
        if std::mem::take(&mut self.is_unidentified) {
            self.exchange.remove_unidentified(&self.link);
            if request.content == Content::Dictionary {
                self.put_on_trial();
            }
        }
    }

    fn serve(&mut self, call: &Call, client: &mut Client) -> Result<(), Refusal> {
        let request = &call.request;
        if let Some(payload) = &call.to_relay {
            return self.relay(call, payload, client);
        }
        if request.is_for_one_image() {
            let Some(inbox) = &call.inbox else { return Ok(()) };
            return self.snapshots.request(request, inbox, &self.exchange, self.link.connection());
        }
        let subscriptions = match self.subscriptions.take() {
            Some(subscriptions) => subscriptions,
            None => {
                let options = Options { images: Some(Images::ThenDeltas), ..self.options.clone() };
                let session = self.open(MARKET_DATA, options, client)?;
                Subscriptions::new(
                    session,
                    self.exchange.clone(),
                    self.link.mailbox.connection.clone(),
                )
            }
        };
        self.subscriptions.insert(subscriptions).request(call, client)
    }

    fn relay(&mut self, call: &Call, payload: &[u8], client: &mut Client) -> Result<(), Refusal> {
        let request = &call.request;
        if !request.is_for_one_image() {
            self.follow(&request.subject, client)?;
        } else if !self.may_hear(&request.subject) {
            return Err(Refusal::NotPermitted);
        }
        // Only now, so that no update can come before the link follows the subject.
        let Some(inbox) = &call.inbox else { return Ok(()) };
        let reply = &reply_subject(&self.address, inbox);
        let message = Message { reply, ..Message::new(request.source.subject(), payload) };
        client.batch(clock::now(), |batch| batch.publish(message))
    }

    fn ask(&self, request: &Request, carrier: &mut impl Carrier) {
        let inbox = &[ASK_INBOX, &from_subject(&request.subject)].concat();
        if inbox.len() > MAX_TOPIC_LEN {
            return count_unfit(self.link.connection(), &request.subject);
        }
        // The address comes back with the reply, and shows which single link's program answered.
        let reply_to = if self.is_unidentified { &self.address } else { ANY_ADDRESS };
        let envelope =
            Envelope { topic: &request.topic(), kind: Kind::Request { inbox, reply_to } };
        carrier.send(envelope, |out| request.write(out));
    }

    /// Whether [`Self::fill`] will have work that nothing announces.
    pub fn is_waiting(&self) -> bool {
        self.snapshots.is_waiting()
            || self.subscriptions.as_ref().is_some_and(Subscriptions::is_waiting)
    }

    /// Sends what there is room for. Returns whether there may be more.
    pub fn fill(&mut self, carrier: &mut impl Carrier, now: Millis) -> bool {
        let mut has_more =
            self.snapshots.fill(&self.exchange, self.link.connection(), carrier, now);
        has_more |= self.ask_for_wanted(carrier);
        self.topics_first = !self.topics_first;
        if self.topics_first {
            has_more |= self.fill_topics(carrier, now);
        }
        if let Some(subscriptions) = &mut self.subscriptions {
            has_more |= subscriptions.fill(carrier, now);
        }
        if !self.topics_first {
            has_more |= self.fill_topics(carrier, now);
        }
        has_more
    }

    /// A publisher that has just started knows no symbol, so it is asked for all that are wanted.
    fn ask_for_wanted(&mut self, carrier: &mut impl Carrier) -> bool {
        let Some(listening) = self.listening.iter_mut().find(|listening| listening.unasked > 0)
        else {
            return false;
        };
        if carrier.has_room() {
            let Listening { source, unasked, answered } = listening;
            let mut requests = self.exchange.next_wanted(source, unasked, &self.link);
            requests.retain(|request| Some(&request.subject) != answered.as_ref());
            for request in &requests {
                self.ask(request, carrier);
            }
        }
        true
    }

    fn fill_topics(&self, carrier: &mut impl Carrier, now: Millis) -> bool {
        let Some(session) = &self.topics else { return false };
        let mut recaps = Vec::new();
        let has_more = !carrier.has_room()
            || session.pull(now, |Delivery { kind, message, .. }| {
                match message.subject.strip_prefix(RECAP_PREFIX) {
                    Some(subject) if !self.listening.is_empty() => recaps.push(subject.to_vec()),
                    _ if matches!(kind, DeliveryKind::Event(_)) => {}
                    _ => self.pass_on(message, carrier),
                }
                recaps.len() < RECAPS_PER_TURN && carrier.has_room()
            });
        for subject in recaps {
            let mut sources = self.listening.iter().map(|listening| &listening.source);
            if let Some(source) = sources.find(|source| source.has(&subject)) {
                self.exchange.ask(source, &subject, Content::Fields);
            }
        }
        has_more
    }

    fn pass_on(&self, message: Message<'_>, carrier: &mut impl Carrier) {
        let Message { subject, reply, payload, .. } = message;
        let fits = |list: &FieldList| list.fits_one_message() && reply.len() <= MAX_TOPIC_LEN;
        let Some(list) = FieldList::check(payload).filter(fits) else {
            return count_unfit(self.link.connection(), subject);
        };
        if let Some(name) = subject.strip_prefix(&self.reply_prefix[..]) {
            let inbox = &[b"_INBOX.", &*from_subject(name)].concat();
            return Envelope { topic: inbox, kind: Kind::Reply { inbox } }.send(
                &list,
                &[],
                carrier,
            );
        }
        let kind = match reply {
            [] => Kind::Publish,
            inbox => Kind::Request { inbox, reply_to: ANY_ADDRESS },
        };
        Envelope { topic: &from_subject(subject), kind }.send(&list, &[], carrier);
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if self.is_unidentified {
            self.exchange.remove_unidentified(&self.link);
        }
        // A single link is made a listener by the exchange, and may not have heard of that yet.
        if self.is_single || !self.listening.is_empty() {
            self.exchange.remove_listener(&self.link, |_| true);
        }
    }
}

/// The options that a program may choose for its market data.
pub fn conflation(text: &str) -> Result<Options, Refusal> {
    if text.is_empty() {
        return Ok(Options::default());
    }
    let address = format!("{text}.");
    let (options, rest) = Options::parse(&address).map_err(Refusal::BadRequest)?;
    if !rest.is_empty() || options != (Options { conflate: options.conflate, ..Options::default() })
    {
        return Err(Refusal::BadRequest("OpenMAMA's options are conflate and interval".into()));
    }
    Ok(options)
}
