//! What an OpenMAMA program sends: messages, replies, and requests for market data.

use std::sync::Arc;

use serde_json::json;

use super::envelope::{Envelope, Kind};
use super::exchange::{Exchange, Membership};
use super::fields::{member_of, type_of};
use super::request::{ASK_INBOX, Call, Content, Purpose, Request, Source};
use crate::broker::{Batch, Client, Connection, Message, Refusal};
use crate::market::binary::topic::to_subject;
use crate::market::header::MsgType;
use crate::{clock, subject};

/// A request holds a few short fields. One that is relayed is kept while it crosses the exchange.
const MAX_REQUEST_LEN: usize = 4096;

pub struct Sender {
    exchange: Arc<Exchange>,
    connection: Arc<Connection>,
    has_published: bool,
    /// The first token of the last subject, and its dot, if naming that source would change nothing.
    settled_source: Vec<u8>,
}

/// Work that cannot be done inside a batch, for [`Sender::finish`].
pub enum Deferred {
    /// It starts the caching of its source, which a batch under way would not notice.
    FirstImage { subject: Vec<u8>, payload: Vec<u8> },
    /// So may a request.
    Request { request: Request, inbox: Option<Vec<u8>>, payload: Vec<u8> },
    /// The cache holds a group's first member as if that were all of it.
    NewGroup { subject: Vec<u8> },
    /// The program that has just answered for this source has stopped listening already.
    Abandoned(Source),
}

/// What the subjects of replies for the link with this address begin with.
pub fn reply_prefix(address: &[u8]) -> Vec<u8> {
    [b"_INBOX.", &*to_subject(address), b"."].concat()
}

pub fn reply_subject(address: &[u8], inbox: &[u8]) -> Vec<u8> {
    let name = inbox.strip_prefix(b"_INBOX.").unwrap_or(inbox);
    [&reply_prefix(address), &*to_subject(name)].concat()
}

impl Sender {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>) -> Self {
        Self { exchange, connection, has_published: false, settled_source: Vec::new() }
    }

    /// Takes a message. `single_link` is the address of the program's one link, if the stock bridge
    /// has shown that it has only one.
    #[inline]
    pub fn take(
        &mut self,
        batch: &mut Batch<'_, '_>,
        Envelope { topic, kind }: Envelope<'_>,
        single_link: Option<&[u8]>,
        payload: &[u8],
    ) -> Result<Option<Deferred>, Refusal> {
        let may_be_request = topic.starts_with(b"_MD") && payload.len() <= MAX_REQUEST_LEN;
        let read_request = || Request::read(topic, payload, &self.connection.shared.dictionary);
        let defer =
            |request, inbox| Deferred::Request { request, inbox, payload: payload.to_vec() };
        match (kind, may_be_request.then(read_request).flatten()) {
            (Kind::Reply { inbox } | Kind::Image { inbox }, _) => {
                self.reply(batch, inbox, single_link, payload)
            }
            (Kind::Request { inbox, .. }, Some(request)) => {
                Ok(Some(defer(request, Some(inbox.to_vec()))))
            }
            (Kind::Publish, Some(request)) if request.content != Content::Dictionary => {
                Ok(Some(defer(request, None)))
            }
            (Kind::Request { inbox, reply_to }, None) => {
                let reply = &reply_subject(reply_to, inbox);
                batch.publish(Message { reply, ..Message::new(&to_subject(topic), payload) })?;
                Ok(None)
            }
            (Kind::Publish, _) => {
                let subject = to_subject(topic);
                if self.names_new_source(&subject) && self.is_image(payload) {
                    let subject = subject.into();
                    return Ok(Some(Deferred::FirstImage { subject, payload: payload.to_vec() }));
                }
                self.publish(batch, &subject, payload)
            }
        }
    }

    fn is_image(&self, payload: &[u8]) -> bool {
        type_of(payload, &self.connection.shared.dictionary).is_some_and(MsgType::is_image)
    }

    #[inline]
    fn names_new_source(&mut self, subject: &[u8]) -> bool {
        if !self.settled_source.is_empty() && subject.starts_with(&self.settled_source) {
            return false;
        }
        let Some(dot) = memchr::memchr(b'.', subject) else { return false };
        if self.exchange.would_cache(&subject[..dot]) {
            return !self.exchange.is_cached(subject);
        }
        subject[..=dot].clone_into(&mut self.settled_source);
        false
    }

    #[inline]
    fn publish(
        &mut self,
        batch: &mut Batch<'_, '_>,
        subject: &[u8],
        payload: &[u8],
    ) -> Result<Option<Deferred>, Refusal> {
        let Self { exchange, connection, .. } = &*self;
        if !self.has_published {
            exchange.add_feeder(connection.id);
        }
        let member = || {
            let may_publish = connection.account.rights.load().may_publish(subject);
            member_of(payload, &connection.shared.dictionary).filter(|_| may_publish)
        };
        let membership = exchange.groups.note_published(subject, member);
        self.has_published = true;
        let message = Message::new(subject, payload);
        if membership != Membership::Single {
            batch.publish_uncached(message)?;
            let is_new = membership == Membership::NewGroup;
            return Ok(is_new.then(|| Deferred::NewGroup { subject: subject.to_vec() }));
        }
        batch.publish(message)?;
        self.exchange.note_published(subject, self.connection.id, || self.is_image(payload));
        Ok(None)
    }

    /// A publisher sends the image that the broker asked for to the broker's inbox alone. It is
    /// published here in that publisher's name, and with its rights.
    fn reply(
        &mut self,
        batch: &mut Batch<'_, '_>,
        inbox: &[u8],
        single_link: Option<&[u8]>,
        payload: &[u8],
    ) -> Result<Option<Deferred>, Refusal> {
        let Some(subject) = inbox.strip_prefix(ASK_INBOX).map(to_subject) else {
            batch.publish(Message::new(inbox, payload))?;
            return Ok(None);
        };
        if !self.is_image(payload) {
            return Ok(None);
        }
        let deferred = self.publish(batch, &subject, payload)?;
        let abandoned = single_link
            .and_then(|address| self.exchange.identify(&self.connection, address, &subject));
        Ok(deferred.or(abandoned.map(Deferred::Abandoned)))
    }

    /// Returns the call that a link of the program must serve, if there is one. The broker counts
    /// what it refuses here.
    pub fn finish(&mut self, deferred: Deferred, client: &mut Client) -> Option<Call> {
        match deferred {
            Deferred::Request { request, inbox, payload } => {
                return self.place(request, inbox, payload, client);
            }
            Deferred::FirstImage { subject, payload } => {
                if self.connection.account.rights.load().may_publish(&subject) {
                    self.exchange.name_source(subject::tokens(&subject).next()?);
                }
                let published =
                    client.batch(clock::now(), |batch| self.publish(batch, &subject, &payload));
                return self.finish(published.ok()??, client);
            }
            Deferred::NewGroup { subject } => {
                self.exchange.vpn.maintain(clock::now(), |router| router.remove_subject(&subject));
            }
            Deferred::Abandoned(source) => self.exchange.abandon(&[source]),
        }
        None
    }

    /// Decides whether the cache or a publisher answers a request.
    fn place(
        &self,
        request: Request,
        inbox: Option<Vec<u8>>,
        payload: Vec<u8>,
        client: &mut Client,
    ) -> Option<Call> {
        let exchange = &self.exchange;
        let now = clock::now();
        if self.connection.account.rights.load().may_hear(&request.subject) {
            exchange.name_source(request.source.prefix());
            if request.content == Content::Members
                && !exchange.groups.note_asked(&request.subject, now)
            {
                exchange.vpn.monitor().limit("openmama_groups", || json!({}));
            }
        }
        let is_relayed = match request.content {
            Content::Dictionary => false,
            Content::Members => true,
            Content::Fields | Content::Book => !exchange.serves(&request.subject),
        };
        if is_relayed && inbox.is_none() {
            let message = Message::new(request.source.subject(), &payload);
            _ = client.batch(now, |batch| batch.publish(message));
        }
        let needs_answer = request.purpose != Purpose::Refresh;
        let to_relay = is_relayed.then_some(payload);
        needs_answer.then_some(Call { request, inbox, to_relay, resumes: false })
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.has_published {
            self.exchange.feeder_left(self.connection.id);
        }
    }
}
