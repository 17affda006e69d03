//! Requests for one image and nothing more: a snapshot, or a dictionary.

use std::collections::VecDeque;

use super::belief::{header, image_header};
use super::dictionary;
use super::envelope::{Carrier, Envelope, Kind, count_unfit, refuse};
use super::exchange::{Exchange, Held};
use super::fields::FieldList;
use super::mailbox::count_dropped_request;
use super::request::{Content, PATIENCE, READINESS, Request};
use crate::broker::{Charge, Connection, Counter, Refusal};
use crate::cache::{Reason, Serving};
use crate::clock::{self, Millis};
use crate::market::Encoding;
use crate::market::header::{MsgType, Status};

const MAX_WAITING: usize = 10_000;
/// Requests that are looked at before the link's other messages have a turn.
const LOOKS_PER_TURN: usize = 256;

pub struct Snapshots {
    /// By `next_look`. An image is encoded only when the link has room for it.
    waiting: VecDeque<Waiting>,
    charge: Charge,
}

struct Waiting {
    request: Request,
    inbox: Vec<u8>,
    next_look: Millis,
    /// When it stops waiting for a publisher.
    deadline: Millis,
}

impl Snapshots {
    pub fn new(connection: &Connection) -> Self {
        Self { waiting: VecDeque::new(), charge: Charge::new(&connection.shared.memory) }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn request(
        &mut self,
        request: &Request,
        inbox: &[u8],
        exchange: &Exchange,
        connection: &Connection,
    ) -> Result<(), Refusal> {
        let subject = &request.subject;
        let is_dictionary = request.content == Content::Dictionary;
        // A program cannot start without a dictionary, which holds no market data.
        if !is_dictionary && !connection.account.rights.load().may_hear(subject) {
            connection.count_refusal(subject, &Refusal::NotPermitted);
            return Err(Refusal::NotPermitted);
        }
        if self.waiting.len() >= MAX_WAITING || !self.charge.has_room() {
            count_dropped_request(connection);
            return Ok(());
        }
        connection.audit_request(if is_dictionary { "dictionary" } else { "snapshot" }, subject);
        let now = clock::now();
        let mut deadline = now + PATIENCE;
        if exchange.held(subject).is_none() {
            let is_asked = exchange.ask(&request.source, subject, request.content);
            exchange.vpn.maintain(now, |router| router.ask_for_recap(subject, "no-data"));
            if is_dictionary && !is_asked {
                deadline = now;
            }
        }
        let waiting = Waiting {
            request: request.clone(),
            inbox: inbox.to_vec(),
            next_look: now + READINESS,
            deadline,
        };
        self.charge.add(waiting.footprint());
        self.waiting.push_back(waiting);
        Ok(())
    }

    /// Answers the requests that can be answered. Returns whether more are due.
    pub fn fill(
        &mut self,
        exchange: &Exchange,
        connection: &Connection,
        carrier: &mut impl Carrier,
        now: Millis,
    ) -> bool {
        for _ in 0..LOOKS_PER_TURN {
            let is_due = |waiting: &mut Waiting| waiting.next_look <= now && carrier.has_room();
            let Some(waiting) = self.waiting.pop_front_if(is_due) else { break };
            if waiting.answer(exchange, connection, carrier, now) {
                self.charge.remove(waiting.footprint());
            } else {
                self.waiting.push_back(Waiting { next_look: now + READINESS, ..waiting });
            }
        }
        if self.waiting.is_empty() {
            self.waiting.shrink_to_fit();
        }
        self.waiting.front().is_some_and(|waiting| waiting.next_look <= now)
    }
}

impl Waiting {
    fn footprint(&self) -> usize {
        size_of::<Self>() + self.request.heap_bytes() + self.inbox.len()
    }

    /// Returns false if it is still worth waiting.
    fn answer(
        &self,
        exchange: &Exchange,
        connection: &Connection,
        carrier: &mut impl Carrier,
        now: Millis,
    ) -> bool {
        let subject = &self.request.subject;
        let is_dictionary = self.request.content == Content::Dictionary;
        let may_hear = connection.account.rights.load().may_hear(subject);
        let is_late = now >= self.deadline || !may_hear;
        let is_whole = |held: Held| held.suspicion != Some(Reason::Incomplete);
        if !is_late && !exchange.held(subject).is_some_and(is_whole) {
            return false;
        }
        let (payload, is_suspect) = match may_hear.then(|| served(exchange, subject)).flatten() {
            Some(image) => image,
            None if is_dictionary => {
                (dictionary::payload(&exchange.vpn, &self.request.source), false)
            }
            None => {
                connection.shared.monitor.add(Counter::CacheMisses, 1);
                refuse(&self.inbox, subject, &Refusal::NotFound("image"), carrier);
                return true;
            }
        };
        connection.shared.monitor.add(Counter::CacheHits, 1);
        let is_sent = FieldList::check(&payload).is_some_and(|list| {
            // OpenMAMA ignores a dictionary whose status is not OK.
            let stamps = match is_dictionary {
                true => header(MsgType::INITIAL, Status::OK),
                false => image_header(&list, is_suspect, false),
            };
            let envelope = Envelope { topic: subject, kind: Kind::Reply { inbox: &self.inbox } };
            envelope.send_image(&list, &stamps, subject, connection, carrier)
        });
        if !is_sent {
            count_unfit(connection, subject);
        }
        true
    }
}

/// A subject's image as qpidmsg, and whether it is suspect.
fn served(exchange: &Exchange, subject: &[u8]) -> Option<(Vec<u8>, bool)> {
    let cache = exchange.vpn.caches().holding(subject)?;
    let (locked, slot) = cache.lock(subject);
    let image = locked.image(slot?)?;
    let how = Serving { format: Some(Encoding::Qpidmsg), as_recap: false };
    let mut payload = Vec::new();
    image.serve(how, cache.dictionary(subject), &mut Vec::new(), &mut payload);
    Some((payload, image.suspicion().is_some()))
}
