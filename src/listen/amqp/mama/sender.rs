//! What an OpenMAMA program sends: messages, replies, and requests for market data.

use std::sync::Arc;

use super::address::{DICTIONARY_REQUESTS, REQUESTS, is_single};
use super::envelope::{Envelope, Kind};
use super::exchange::Exchange;
use super::fields::type_of;
use super::post::Command;
use super::request::{ASK_INBOX, Content, Purpose, Request, source_of};
use crate::broker::{Batch, Client, Connection, Message, Refusal};
use crate::market::binary::topic::{from_subject, to_subject};
use crate::market::header::MsgType;
use crate::{clock, subject};

/// A request holds a few short fields. One that is relayed is kept while it crosses the exchange.
const MAX_REQUEST_LEN: usize = 4096;

pub struct Sender {
    exchange: Arc<Exchange>,
    connection: Arc<Connection>,
    has_published: bool,
}

/// Work that may start the caching of a source, which a batch under way would not notice.
pub enum Errand {
    FirstImage {
        subject: Vec<u8>,
        payload: Vec<u8>,
    },
    /// `address` is that of the link that the answer is for, if the request tells.
    Request {
        request: Request,
        inbox: Option<Vec<u8>>,
        address: Option<Vec<u8>>,
        payload: Vec<u8>,
    },
}

/// What the subjects of replies for the link with this address begin with.
pub fn reply_prefix(address: &[u8]) -> Vec<u8> {
    [b"_INBOX.", &*to_subject(address), b"."].concat()
}

pub fn reply_subject(address: &[u8], inbox: &[u8]) -> Vec<u8> {
    [reply_prefix(address), to_subject(inbox.strip_prefix(b"_INBOX.").unwrap_or(inbox)).into()]
        .concat()
}

impl Sender {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>) -> Self {
        Self { exchange, connection, has_published: false }
    }

    /// Takes a message that was sent to `address`. It is routed by its topic alone, since one topic
    /// goes to several addresses.
    pub fn take(
        &mut self,
        batch: &mut Batch<'_, '_>,
        envelope: Envelope<'_>,
        address: &[u8],
        payload: &[u8],
    ) -> Result<Option<Errand>, Refusal> {
        let Envelope { topic, kind } = envelope;
        let is_for_desk = topic.starts_with(REQUESTS) || topic.starts_with(DICTIONARY_REQUESTS);
        let request = (is_for_desk && payload.len() <= MAX_REQUEST_LEN)
            .then(|| Request::read(topic, payload, &self.connection.shared.dictionary))
            .flatten();
        match (kind, request) {
            (Kind::Reply { .. }, _) => self.reply(batch, topic, address, payload)?,
            (Kind::Request { inbox, reply_to }, Some(request)) => {
                let (inbox, address) = (Some(inbox.to_vec()), Some(reply_to.to_vec()));
                return Ok(Some(Errand::Request {
                    request,
                    inbox,
                    address,
                    payload: payload.to_vec(),
                }));
            }
            (Kind::Publish, Some(request)) if request.content != Content::Dictionary => {
                let address = is_single(address).then(|| address.to_vec());
                return Ok(Some(Errand::Request {
                    request,
                    inbox: None,
                    address,
                    payload: payload.to_vec(),
                }));
            }
            (Kind::Request { inbox, reply_to }, None) => {
                batch.publish(Message {
                    reply: &reply_subject(reply_to, inbox),
                    ..Message::new(&to_subject(topic), payload)
                })?;
            }
            (Kind::Publish, _) => {
                let subject = to_subject(topic);
                if self.names_new_source(&subject) && self.is_image(payload) {
                    return Ok(Some(Errand::FirstImage {
                        subject: subject.into(),
                        payload: payload.to_vec(),
                    }));
                }
                self.publish(batch, &subject, payload)?;
            }
        }
        Ok(None)
    }

    fn is_image(&self, payload: &[u8]) -> bool {
        type_of(payload, &self.connection.shared.dictionary).is_some_and(MsgType::is_image)
    }

    fn names_new_source(&self, subject: &[u8]) -> bool {
        self.exchange.would_cache(first_token(subject))
            && subject.contains(&b'.')
            && !self.exchange.is_cached(subject)
    }

    fn publish(
        &mut self,
        batch: &mut Batch<'_, '_>,
        subject: &[u8],
        payload: &[u8],
    ) -> Result<(), Refusal> {
        if !std::mem::replace(&mut self.has_published, true) {
            self.exchange.add_feeder(self.connection.id);
        }
        batch.publish(Message::new(subject, payload))?;
        self.exchange.note_published(subject, self.connection.id, || self.is_image(payload));
        Ok(())
    }

    /// A publisher sends the image that the broker asked for to the broker's inbox alone. It is
    /// published here in that publisher's name, and with its rights.
    fn reply(
        &mut self,
        batch: &mut Batch<'_, '_>,
        inbox: &[u8],
        address: &[u8],
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let Some(subject) = inbox.strip_prefix(ASK_INBOX).map(to_subject) else {
            return batch.publish(Message::new(inbox, payload));
        };
        if self.is_image(payload) {
            self.publish(batch, &subject, payload)?;
            if is_single(address) {
                self.exchange.recognise(&self.connection.account.name, address, &subject);
            }
        }
        Ok(())
    }

    /// The broker counts what it refuses here, and a stock client has no way to be told.
    pub fn run(&mut self, errand: Errand, client: &mut Client) {
        let (rights, now) = (self.connection.account.rights.load_full(), clock::now());
        match errand {
            Errand::FirstImage { subject, payload } => {
                if rights.may_publish(&subject) {
                    self.exchange.name_source(first_token(&subject));
                }
                _ = client.batch(now, |batch| self.publish(batch, &subject, &payload));
            }
            Errand::Request { request, inbox, address, payload } => {
                if rights.may_hear(&request.subject) {
                    self.exchange.name_source(source_of(&request.desk));
                }
                let is_ours = match request.content {
                    Content::Dictionary => true,
                    Content::Other => false,
                    Content::Fields | Content::Book => self.exchange.is_cached(&request.subject),
                };
                if !is_ours && inbox.is_none() {
                    _ = client
                        .batch(now, |batch| batch.publish(Message::new(&request.desk, &payload)));
                }
                if request.purpose != Purpose::Refresh {
                    let shared = [b"MAMA/", &*from_subject(source_of(&request.desk))].concat();
                    let command =
                        Command::Serve { request, inbox, payload: (!is_ours).then_some(payload) };
                    let (to, is_shared) = (address.as_ref().unwrap_or(&shared), address.is_none());
                    self.exchange.directory.lock().send(
                        &self.connection,
                        to,
                        is_shared,
                        command,
                        now,
                    );
                }
            }
        }
    }
}

fn first_token(subject: &[u8]) -> &[u8] {
    subject::tokens(subject).next().unwrap_or_default()
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.has_published {
            self.exchange.feeder_left(self.connection.id);
        }
    }
}
