//! A message that an ordinary or a JMS client sends, as one of the broker's.

use std::borrow::Cow;

use super::asker::Asker;
use super::claims::ClientId;
use super::destination::Kind;
use super::protocol::{Body, Condition, Fault, Incoming, Message as Sections};
use super::{faults, jms, mama, ordinary};
use crate::broker::{Message, Refusal, headers, is_request, is_reserved};
use crate::clock::Millis;
use crate::market::binary::qpidmsg;
use crate::subject;

/// A buffer that one large message has grown past this is not kept.
const KEPT_BYTES: usize = 64 * 1024;

/// Where a sending link's messages go. With no address, each message names its own.
#[derive(Default)]
pub struct Target {
    pub subject: Option<Box<[u8]>>,
    /// With a kind, the link is a JMS link.
    pub kind: Option<Kind>,
}

pub struct Translator {
    max_payload: usize,
    headers: Vec<u8>,
    payload: Vec<u8>,
}

pub struct Translated<'a> {
    subject: Cow<'a, [u8]>,
    reply: Cow<'a, [u8]>,
    headers: &'a [u8],
    payload: &'a [u8],
    is_jms: bool,
    /// The broker will say when the message is on disk, and it is settled then.
    pub awaits_confirmation: bool,
}

impl Translated<'_> {
    pub fn message(&self) -> Message<'_> {
        Message {
            subject: &self.subject,
            reply: &self.reply,
            headers: self.headers,
            payload: self.payload,
        }
    }

    pub fn fault_for(&self, refusal: Refusal) -> Fault {
        faults::for_link(refusal, self.is_jms)
    }
}

impl Translator {
    pub fn new(max_payload: usize) -> Self {
        Self { max_payload, headers: Vec::new(), payload: Vec::new() }
    }

    /// Frees what a large message took.
    pub fn tidy(&mut self) {
        if self.payload.capacity() > KEPT_BYTES {
            self.payload = Vec::new();
        }
    }

    /// The payload of a message that is not JMS's.
    #[inline]
    pub fn payload_of<'a>(&'a mut self, body: &'a Body) -> Result<&'a [u8], Fault> {
        within(self.max_payload, plain_payload(body, &mut self.payload)?)
    }

    pub fn translate<'a>(
        &'a mut self,
        incoming: &Incoming,
        sections: &'a Sections,
        target: &'a Target,
        client_id: &ClientId,
        now: Millis,
    ) -> Result<Translated<'a>, Fault> {
        let Self { max_payload, headers, payload } = self;
        let own_address =
            || sections.to.map(mama::address_in).or(sections.subject).unwrap_or_default();
        let kind = match target.subject {
            Some(_) => target.kind,
            None => jms::destination_of(sections).or(target.kind),
        };
        let subject = match (&target.subject, kind) {
            (Some(subject), _) => Cow::Borrowed(&**subject),
            (None, Some(kind)) => kind.subject(sections.to.unwrap_or_default()),
            (None, None) => own_address().into(),
        };
        client_id.claims.check_exists(&subject)?;
        headers.clear();
        let (payload, reply) = match kind {
            Some(kind) => {
                jms::read(&incoming.bytes, sections, &client_id.name, now, headers, payload)?;
                // No subscriber could answer on another name, which the original still holds.
                let reply = jms::reply_subject_of(sections, kind);
                (
                    &payload[..],
                    reply.filter(|reply| subject::is_literal(reply) && !is_reserved(reply)),
                )
            }
            None => {
                ordinary::headers_of(sections, headers)?;
                (plain_payload(&sections.body, payload)?, sections.reply_to.map(Cow::Borrowed))
            }
        };
        let payload = within(*max_payload, payload)?;
        let mut reply = reply.unwrap_or_default();
        if !reply.is_empty() && !subject::is_literal(&reply) {
            return Err(Refusal::BadSubject.into());
        }
        let mut awaits_confirmation = false;
        if is_request(&subject) {
            if !reply.is_empty() {
                reply = asker_of(sections, reply.into_owned()).to_subject().into();
            }
        } else if ordinary::is_persistent(headers) {
            // A persistent message's reply subject is the broker's to answer.
            if !reply.is_empty() {
                headers::append(headers, ordinary::REPLY_TO, &std::mem::take(&mut reply));
            }
            let head = incoming.head;
            if let Some(delivery) =
                head.unsettled.filter(|_| head.transaction.is_none() && !is_reserved(&subject))
            {
                reply = Asker::Delivery { link: head.link.serial, delivery }.to_subject().into();
                awaits_confirmation = true;
            }
        }
        Ok(Translated {
            subject,
            reply,
            headers,
            payload,
            is_jms: kind.is_some(),
            awaits_confirmation,
        })
    }
}

fn asker_of(request: &Sections, reply_to: Vec<u8>) -> Asker {
    let id =
        ordinary::text_of(request.correlation_id).or_else(|| ordinary::text_of(request.message_id));
    Asker::Client { correlation_id: id.unwrap_or_default().into(), reply_to }
}

/// A list is the fields of a qpidmsg payload, which is then made whole in `buffer`.
#[inline]
fn plain_payload<'a>(body: &'a Body, buffer: &'a mut Vec<u8>) -> Result<&'a [u8], Fault> {
    match body {
        Body::Bytes(bytes) => Ok(bytes),
        Body::List(list) => {
            qpidmsg::PREFIX.clone_into(buffer);
            list.write(buffer);
            Ok(buffer)
        }
        Body::Value(_) | Body::Sequence => Err(Fault::new(
            Condition::NotImplemented,
            "outside JMS links, a body must be a string, bytes or qpidmsg fields",
        )),
    }
}

#[inline]
fn within(max_payload: usize, payload: &[u8]) -> Result<&[u8], Fault> {
    if payload.len() > max_payload {
        return Err(Fault::new(
            Condition::MessageSize,
            format!("max_payload is {max_payload} bytes"),
        ));
    }
    Ok(payload)
}
