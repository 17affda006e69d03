//! The cached subjects that one link follows: an image session's deliveries and events, put in
//! the terms of a stock client.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::PATIENCE;
use super::envelope::{Envelope, Kind, refuse, unfit};
use super::exchange::Exchange;
use super::fields::{self, FieldList};
use super::picture::Picture;
use super::request::{Purpose, Request};
use crate::broker::options::Event;
use crate::broker::{
    Client, Connection, Delivery, DeliveryKind, Message, Refusal, Session, headers,
};
use crate::clock::{self, Millis};
use crate::listen::amqp::outlet::Outlet;
use crate::market::binary::topic::from_subject;
use crate::market::header::MsgType;

/// Unanswered requests for one subject. The client itself sends three.
const MAX_INBOXES: usize = 8;

pub struct Subscriptions {
    session: Session,
    connection: Arc<Connection>,
    exchange: Arc<Exchange>,
    followed: HashMap<Vec<u8>, Followed>,
    /// When the subjects whose requests wait for a publisher stop waiting, earliest first.
    deadlines: VecDeque<(Millis, Vec<u8>)>,
    /// A publisher's image of a suspect subject. Only the event after it says that it is good.
    candidate: Option<(Vec<u8>, Vec<u8>)>,
    /// What to ask of the session once the pull has let go of it.
    to_resend: Vec<Vec<u8>>,
    to_rejoin: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Followed {
    desk: Vec<u8>,
    picture: Picture,
    /// What the broker last said. The picture stays stale until a good image has been sent.
    is_suspect: bool,
    /// The inboxes that await an image, and whether each asked for a recap.
    inboxes: Vec<(Vec<u8>, bool)>,
    deadline: Option<Millis>,
    /// The program asked for no initial.
    skips_initial: bool,
    is_rejoining: bool,
}

impl Subscriptions {
    pub fn new(session: Session, connection: Arc<Connection>, exchange: Arc<Exchange>) -> Self {
        let (followed, deadlines, to_resend, to_rejoin) = Default::default();
        Self {
            session,
            connection,
            exchange,
            followed,
            deadlines,
            candidate: None,
            to_resend,
            to_rejoin,
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// Takes a request to subscribe, or for a recap.
    pub fn request(
        &mut self,
        request: &Request,
        inbox: Option<&[u8]>,
        client: &mut Client,
    ) -> Result<(), Refusal> {
        let (subject, is_recap) = (&request.subject, request.purpose == Purpose::Recap);
        let is_new = !self.followed.contains_key(subject);
        let held = self.exchange.held(subject);
        if is_new {
            // First, so that the request that a miss causes says whether this is a book.
            self.exchange.want(request);
            client
                .follow(&self.session, subject)
                .inspect_err(|_| self.exchange.stop_wanting(&request.desk, subject))?;
            let skips_initial = inbox.is_none() && held.is_some();
            self.followed.insert(
                subject.clone(),
                Followed { desk: request.desk.clone(), skips_initial, ..Followed::default() },
            );
        } else if !client.connection().account.rights.load().may_hear(subject) {
            return Err(Refusal::NotPermitted);
        }
        let is_good = held.is_some_and(|held| held.suspicion.is_none());
        if !is_good {
            self.exchange.ask(&request.desk, subject, request.content);
        }
        let (Some(inbox), Some(followed)) = (inbox, self.followed.get_mut(subject)) else {
            return Ok(());
        };
        followed.inboxes.truncate(MAX_INBOXES - 1);
        followed.inboxes.push((inbox.to_vec(), is_recap));
        // A recap is worth waiting for, since the client has the suspect picture already.
        let is_on_its_way = if is_new {
            held.is_some()
        } else {
            (is_good || !is_recap) && self.session.resend(subject)
        };
        if !is_on_its_way && followed.deadline.is_none() {
            self.deadlines
                .push_back((*followed.deadline.insert(clock::now() + PATIENCE), subject.clone()));
        }
        Ok(())
    }

    /// Sends what there is credit for. Returns whether there may be more.
    pub fn fill(&mut self, outlet: &mut Outlet<'_>, now: Millis) -> bool {
        while let Some((due, subject)) = self.deadlines.pop_front_if(|(due, _)| *due <= now) {
            let Some(followed) =
                self.followed.get_mut(&subject).filter(|followed| followed.deadline == Some(due))
            else {
                continue;
            };
            followed.deadline = None;
            if !self.session.resend(&subject) {
                followed.inboxes.drain(..).for_each(|(inbox, _)| {
                    refuse(&inbox, &subject, &Refusal::NotFound("image"), outlet)
                });
            }
        }
        let session = self.session.clone();
        let has_more = !outlet.has_room()
            || session.pull(now, |delivery| {
                self.take(delivery, outlet);
                outlet.has_room()
            });
        self.to_resend.drain(..).for_each(|subject| _ = session.resend(&subject));
        // A subject whose image has gone is told so by a DELETE that is on its way.
        let still_held =
            self.to_rejoin.drain(..).filter(|subject| self.exchange.held(subject).is_some());
        still_held.for_each(|subject| session.join(&subject));
        has_more
    }

    fn take(&mut self, Delivery { kind, message, .. }: Delivery<'_>, outlet: &mut Outlet<'_>) {
        let candidate = self.candidate.take();
        if let DeliveryKind::Event(event) = kind {
            return self.on_event(event, &candidate, outlet);
        }
        let (Message { subject, payload, .. }, connection) = (message, &*self.connection);
        let Some(followed) = self.followed.get_mut(subject) else { return };
        let is_sent = match FieldList::check(payload) {
            Some(list) if kind == DeliveryKind::Image => {
                followed.is_suspect = headers::get(message.headers, "Tickwell-Cache") != Some("ok");
                followed.send_image(subject, &list, connection, outlet)
            }
            Some(list) if list.msg_type().is_some_and(MsgType::is_image) => {
                let is_whole = list.number(fields::MSG_TOTAL).is_none_or(|parts| parts <= 1);
                self.candidate =
                    (followed.is_suspect && is_whole).then(|| (subject.to_vec(), payload.to_vec()));
                followed.is_suspect || followed.send_image(subject, &list, connection, outlet)
            }
            Some(list) => followed.send_update(subject, &list, outlet),
            None => false,
        };
        if !is_sent {
            unfit(connection, subject);
            followed.doubt(subject, outlet);
            // The cache writes its images afresh, so one may pass where a publisher's bytes did not.
            self.to_resend.extend((kind == DeliveryKind::Live).then(|| subject.to_vec()));
        }
    }

    fn on_event(
        &mut self,
        event: &Event<'_>,
        candidate: &Option<(Vec<u8>, Vec<u8>)>,
        outlet: &mut Outlet<'_>,
    ) {
        match event {
            Event::Suspect { subject, .. } => {
                if let Some(followed) = self.followed.get_mut(subject.as_bytes()) {
                    followed.is_suspect = true;
                    followed.doubt(subject.as_bytes(), outlet);
                }
            }
            Event::Ok { subject } => {
                let subject = subject.as_bytes();
                let Some(followed) =
                    self.followed.get_mut(subject).filter(|followed| followed.is_suspect)
                else {
                    return;
                };
                followed.is_suspect = false;
                let image = candidate
                    .as_ref()
                    .filter(|(its, _)| its == subject)
                    .and_then(|(_, payload)| FieldList::check(payload));
                if !image.is_some_and(|image| {
                    followed.send_image(subject, &image, &self.connection, outlet)
                }) {
                    self.to_resend.push(subject.to_vec());
                }
            }
            // The event does not say whose messages were lost, so every picture is in doubt.
            Event::Loss { .. } => {
                for (subject, followed) in &mut self.followed {
                    followed.doubt(subject, outlet);
                    if !std::mem::replace(&mut followed.is_rejoining, true) {
                        self.to_rejoin.push(subject.clone());
                    }
                }
            }
            _ => {}
        }
    }
}

impl Followed {
    fn doubt(&mut self, subject: &[u8], outlet: &mut Outlet<'_>) {
        if let Some(header) = self.picture.doubt() {
            Envelope { topic: &from_subject(subject), kind: Kind::Publish }.send(
                &FieldList::EMPTY,
                &header,
                outlet,
            );
        }
    }

    /// Returns false if the client could not take it.
    fn send_image(
        &mut self,
        subject: &[u8],
        image: &FieldList,
        connection: &Connection,
        outlet: &mut Outlet<'_>,
    ) -> bool {
        (self.deadline, self.is_rejoining) = (None, false);
        let is_unwanted = std::mem::take(&mut self.skips_initial) && !self.is_suspect;
        if self.inboxes.is_empty() {
            let header = self.picture.image(image, self.is_suspect, self.picture.has_image);
            let envelope = Envelope { topic: &from_subject(subject), kind: Kind::Publish };
            return is_unwanted || envelope.send_image(image, &header, subject, connection, outlet);
        }
        self.inboxes.drain(..).all(|(inbox, is_recap)| {
            let header = self.picture.image(image, self.is_suspect, is_recap);
            Envelope::reply(&inbox, subject).send_image(image, &header, subject, connection, outlet)
        })
    }

    fn send_update(&mut self, subject: &[u8], update: &FieldList, outlet: &mut Outlet<'_>) -> bool {
        if !update.fits_one_message() {
            return false;
        }
        if matches!(update.msg_type(), Some(MsgType::DELETE | MsgType::EXPIRE)) {
            (self.is_suspect, self.is_rejoining) = (false, false);
        }
        self.picture.is_stale |= self.is_suspect;
        let header = self.picture.update(update);
        Envelope { topic: &from_subject(subject), kind: Kind::Publish }
            .send(update, &header, outlet);
        true
    }
}

impl Drop for Subscriptions {
    fn drop(&mut self) {
        self.followed
            .iter()
            .for_each(|(subject, followed)| self.exchange.stop_wanting(&followed.desk, subject));
    }
}
