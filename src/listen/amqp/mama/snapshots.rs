//! Requests for one image and nothing more: a snapshot, or a dictionary.

use super::envelope::{Envelope, refuse, unfit};
use super::exchange::Exchange;
use super::fields::FieldList;
use super::picture::{header, image_header};
use super::post::too_many_requests;
use super::request::{Content, Request};
use super::{PATIENCE, dictionary};
use crate::broker::{Connection, Counter, Refusal};
use crate::cache::{Reason, Serving};
use crate::clock::{self, Millis};
use crate::listen::amqp::outlet::Outlet;
use crate::market::Encoding;
use crate::market::header::{MsgType, Status};

const MAX_WAITING: usize = 10_000;
/// The least time between two looks for the images that are awaited.
const LOOK_SPACING: Millis = 40;

#[derive(Default)]
pub struct Snapshots {
    waiting: Vec<Waiting>,
    next_look: Millis,
}

struct Waiting {
    request: Request,
    inbox: Vec<u8>,
    until: Millis,
}

impl Snapshots {
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn request(
        &mut self,
        request: &Request,
        inbox: &[u8],
        exchange: &Exchange,
        connection: &Connection,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Refusal> {
        let (now, subject) = (clock::now(), &request.subject);
        // A program cannot start without a dictionary, which holds no market data.
        if request.content != Content::Dictionary
            && !connection.account.rights.load().may_hear(subject)
        {
            connection.shared.monitor.add(Counter::Denied, 1);
            return Err(Refusal::NotPermitted);
        }
        let mut waiting =
            Waiting { request: request.clone(), inbox: inbox.to_vec(), until: now + PATIENCE };
        if exchange.held(subject).is_none() {
            let is_asked = exchange.ask(&request.desk, subject, request.content);
            exchange.vpn.maintain(now, |batch| batch.ask_for_recap(subject, "no-data"));
            if request.content == Content::Dictionary && !is_asked {
                waiting.until = now;
            }
        }
        if waiting.answer(exchange, connection, outlet, now) {
            return Ok(());
        }
        if self.waiting.len() < MAX_WAITING {
            self.waiting.push(waiting);
        } else {
            too_many_requests(connection);
        }
        Ok(())
    }

    pub fn look_again(
        &mut self,
        exchange: &Exchange,
        connection: &Connection,
        outlet: &mut Outlet<'_>,
        now: Millis,
    ) {
        if now >= self.next_look {
            self.next_look = now + LOOK_SPACING;
            self.waiting.retain(|waiting| {
                outlet.backlog.is_full() || !waiting.answer(exchange, connection, outlet, now)
            });
        }
    }
}

impl Waiting {
    /// Returns false if it is still worth waiting.
    fn answer(
        &self,
        exchange: &Exchange,
        connection: &Connection,
        outlet: &mut Outlet<'_>,
        now: Millis,
    ) -> bool {
        let (subject, is_dictionary) =
            (&self.request.subject, self.request.content == Content::Dictionary);
        let may_hear = connection.account.rights.load().may_hear(subject);
        let is_late = now >= self.until || !may_hear;
        let image = may_hear.then(|| served(exchange, subject)).flatten();
        let (payload, suspicion) = match image {
            Some((_, Some(Reason::Incomplete))) | None if !is_late => return false,
            Some(image) => image,
            None if is_dictionary => (dictionary::payload(&exchange.vpn, &self.request.desk), None),
            None => {
                connection.shared.monitor.add(Counter::CacheMisses, 1);
                refuse(&self.inbox, subject, &Refusal::NotFound("image"), outlet);
                return true;
            }
        };
        connection.shared.monitor.add(Counter::CacheHits, 1);
        // The client ignores a dictionary whose status is not OK.
        let header = |list: &FieldList| match is_dictionary {
            true => header(MsgType::INITIAL, Status::OK),
            false => image_header(list, suspicion.is_some(), false),
        };
        let envelope = Envelope::reply(&self.inbox, subject);
        if !FieldList::check(&payload).is_some_and(|list| {
            envelope.send_image(&list, &header(&list), subject, connection, outlet)
        }) {
            unfit(connection, subject);
        }
        true
    }
}

fn served(exchange: &Exchange, subject: &[u8]) -> Option<(Vec<u8>, Option<Reason>)> {
    let cache = exchange.vpn.caches().holding(subject)?;
    let (locked, slot) = cache.lock(subject);
    let (image, mut payload) = (locked.image(slot?)?, Vec::new());
    let how = Serving { format: Some(Encoding::Qpidmsg), as_recap: false };
    image.serve(how, cache.dictionary(subject), &mut Vec::new(), &mut payload);
    Some((payload, image.suspicion()))
}
