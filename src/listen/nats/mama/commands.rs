//! The commands of Tickwell's own bridge, carried out in order.

use std::sync::Arc;

use super::links::Links;
use super::wire::{Subject, Verb};
use crate::broker::{Batch, Client, Connection, Message, Refusal};
use crate::clock;
use crate::listen::mama::{self, Call, Deferred, Envelope, Exchange, Kind, MAX_TOPIC_LEN, Sender};
use crate::listen::nats::parse::{Command, ParseError, Parsed, likely_subject, parse};
use crate::market::binary::topic::from_subject;
use crate::subject;

/// Commands other than publishes that are carried out before other connections have a turn.
const COMMANDS_PER_TURN: usize = 128;

pub struct Commands {
    sender: Sender,
    max_payload: usize,
}

/// Why no more commands were carried out.
#[derive(PartialEq)]
pub enum Pause {
    /// The next one has at least this many bytes, and not all have come.
    Incomplete(usize),
    /// The client must wait, or others must have a turn.
    Turn,
}

impl Commands {
    pub fn new(exchange: Arc<Exchange>, connection: Arc<Connection>) -> Self {
        let max_payload = exchange.vpn.resources.limits.max_payload as usize;
        Self { sender: Sender::new(exchange, connection), max_payload }
    }

    /// Takes commands off `input`.
    pub fn carry_out(
        &mut self,
        input: &mut &[u8],
        links: &mut Links,
        client: &mut Client,
    ) -> Result<Pause, ParseError> {
        for _ in 0..COMMANDS_PER_TURN {
            if client.must_wait() {
                break;
            }
            let (command, len) = match parse(input, self.max_payload)? {
                Parsed::Incomplete(needed) => return Ok(Pause::Incomplete(needed)),
                Parsed::Command(command, len) => (command, len),
            };
            match command {
                Command::Publish(message) => {
                    match Subject::read(message.subject).ok_or(ParseError::Malformed)? {
                        Subject::Link { number, verb, name } => {
                            if let Err(refusal) =
                                self.on_link(number, verb, &name, message, links, client)
                            {
                                refuse(&mut links.out, &name, &refusal);
                            }
                        }
                        Subject::Topic(_) | Subject::Reply { .. } => {
                            let publish = |batch: &mut Batch<'_, '_>| {
                                self.publish_run(batch, input, &mut links.out)
                            };
                            if let Some(deferred) = client.batch(clock::now(), publish) {
                                // A request that is sent as a plain message has no link to be served on.
                                self.sender.finish(deferred, client);
                            }
                            continue;
                        }
                    }
                }
                Command::Ping => links.out.extend_from_slice(b"PONG\r\n"),
                Command::Nothing => {}
                _ => return Err(ParseError::UnknownOperation),
            }
            *input = &input[len..];
        }
        Ok(Pause::Turn)
    }

    /// Publishes the messages and replies at the start of `input`, up to one that leaves work for
    /// after the batch.
    fn publish_run(
        &mut self,
        batch: &mut Batch<'_, '_>,
        input: &mut &[u8],
        out: &mut Vec<u8>,
    ) -> Option<Deferred> {
        while let Ok(Parsed::Command(Command::Publish(message), len)) =
            parse(input, self.max_payload)
        {
            let subject = Subject::read(message.subject)?;
            let envelope = match &subject {
                Subject::Topic(topic) => Envelope { topic, kind: Kind::Publish },
                Subject::Reply { inbox } => Envelope { topic: inbox, kind: Kind::Reply { inbox } },
                Subject::Link { .. } => break,
            };
            *input = &input[len..];
            batch.expect(|| likely_subject(input));
            match self.sender.take(batch, envelope, None, message.payload) {
                Ok(None) => {}
                Ok(deferred) => return deferred,
                Err(refusal) => refuse(out, envelope.topic, &refusal),
            }
            if batch.must_wait() {
                break;
            }
        }
        None
    }

    fn on_link(
        &mut self,
        number: u64,
        verb: Verb,
        topic: &[u8],
        message: Message<'_>,
        links: &mut Links,
        client: &mut Client,
    ) -> Result<(), Refusal> {
        let followed = match verb {
            Verb::Open => return links.open(number),
            Verb::Credit(bytes) => return links.grant(number, bytes),
            Verb::Leave => return links.leave(number, topic, client),
            Verb::Close => {
                links.close(number, client);
                return Ok(());
            }
            Verb::Request | Verb::Resume => {
                if let Some(call) = self.request(number, topic, message, links, client)? {
                    let call = Call { resumes: verb == Verb::Resume, ..call };
                    links.obey(number, mama::Command::Serve(call), client);
                }
                return Ok(());
            }
            Verb::Follow => links.follow(number, topic, client),
            Verb::Match => links.follow_wildcard(number, topic, client),
        };
        followed.inspect_err(|refusal| links.refuse(number, topic, refusal))
    }

    /// Publishes a request, or returns it if it is for the link to serve.
    fn request(
        &mut self,
        number: u64,
        topic: &[u8],
        message: Message<'_>,
        links: &mut Links,
        client: &mut Client,
    ) -> Result<Option<Call>, Refusal> {
        let inbox = &from_subject(message.reply);
        // The bridge's own inboxes hold a topic.
        if inbox.len() > 2 * MAX_TOPIC_LEN {
            return Err(Refusal::BadSubject);
        }
        links.expect_replies(number, client)?;
        let reply_to = &links.address_of(number);
        let kind = if inbox.is_empty() { Kind::Publish } else { Kind::Request { inbox, reply_to } };
        let take = |batch: &mut Batch<'_, '_>| {
            self.sender.take(batch, Envelope { topic, kind }, None, message.payload)
        };
        let deferred = client.batch(clock::now(), take)?;
        Ok(deferred.and_then(|deferred| self.sender.finish(deferred, client)))
    }
}

/// The bridge writes this to OpenMAMA's log.
#[cold]
fn refuse(out: &mut Vec<u8>, topic: &[u8], refusal: &Refusal) {
    let topic =
        subject::text(&topic[..topic.len().min(MAX_TOPIC_LEN)]).replace(char::is_control, "?");
    out.extend_from_slice(format!("-ERR 'Refused \"{topic}\": {refusal}'\r\n").as_bytes());
}
