//! The cached subjects that one link follows: an image session's deliveries and events, put in
//! OpenMAMA's terms.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use smallvec::SmallVec;

use super::belief::Belief;
use super::envelope::{Carrier, count_unfit};
use super::exchange::{Exchange, Held};
use super::fields::{self, FieldList};
use super::followed::Followed;
use super::request::{Call, PATIENCE, Purpose};
use crate::broker::options::Event;
use crate::broker::{
    Charge, Client, Connection, Delivery, DeliveryKind, Message, Refusal, Session, headers,
};
use crate::clock::{self, Millis};
use crate::market::header::MsgType;

/// Subjects that are gone through before other links and connections have a turn.
const SUBJECTS_PER_TURN: usize = 256;

/// Most subjects fit inside, which saves each update a cache miss.
type Subject = SmallVec<[u8; 24]>;

pub struct Subscriptions {
    session: Session,
    exchange: Arc<Exchange>,
    connection: Arc<Connection>,
    followed: IndexMap<Subject, Followed, RandomState>,
    /// When the subjects whose requests wait for a publisher stop waiting, earliest first.
    deadlines: VecDeque<(Millis, Subject)>,
    /// A publisher's image of a suspect subject. Only the event after it says that it is good.
    candidate: Option<(Subject, Vec<u8>)>,
    /// The images to ask of the session once the pull has let go of it.
    to_resend: Vec<Subject>,
    /// After a loss: the subjects below this index have yet to be put in doubt.
    undoubted: usize,
    /// The subjects below this index have yet to be joined again.
    unjoined: usize,
    /// For the unanswered requests and the candidate.
    charge: Charge,
}

impl Subscriptions {
    pub fn new(session: Session, exchange: Arc<Exchange>, connection: Arc<Connection>) -> Self {
        Self {
            session,
            exchange,
            followed: IndexMap::default(),
            deadlines: VecDeque::new(),
            candidate: None,
            to_resend: Vec::new(),
            undoubted: 0,
            unjoined: 0,
            charge: Charge::new(&connection.shared.memory),
            connection,
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.deadlines.is_empty()
    }

    /// Takes a request to subscribe, or for a recap.
    pub fn request(&mut self, call: &Call, client: &mut Client) -> Result<(), Refusal> {
        let Call { request, inbox, resumes, .. } = call;
        let subject = &request.subject[..];
        let is_new = !self.followed.contains_key(subject);
        let held = self.exchange.held(subject);
        if is_new {
            // First, so that the request that a miss causes says whether this is a book.
            self.exchange.want(request);
            let followed = client.follow(&self.session, subject);
            followed.inspect_err(|_| self.exchange.stop_wanting(&request.source, subject))?;
            let skips_initial = inbox.is_none() && held.is_some();
            let belief = if *resumes { Belief::after_disconnection() } else { Belief::default() };
            let followed = Followed::new(request.source.clone(), belief, skips_initial);
            self.followed.insert(subject.into(), followed);
        } else if !self.connection.account.rights.load().may_hear(subject) {
            return Err(Refusal::NotPermitted);
        }
        let is_good = held.is_some_and(Held::is_good);
        if !is_good {
            self.exchange.ask(&request.source, subject, request.content);
        }
        let Some(inbox) = inbox else { return Ok(()) };
        let wants_recap = *resumes || request.purpose == Purpose::Recap;
        // With no room to keep the inbox, the image goes on the topic, which OpenMAMA also accepts.
        let has_room = self.charge.has_room();
        let followed = &mut self.followed[subject];
        if has_room {
            charged(followed, &mut self.charge, |followed| {
                followed.await_image(inbox, wants_recap)
            });
        }
        // A recap is worth waiting for, since the program has the suspect picture already.
        let is_on_its_way = match is_new {
            true => held.is_some(),
            false => (is_good || !wants_recap) && self.session.resend(subject),
        };
        // A resumed subscription stays stale for as long as its publisher stays away.
        let deadline = clock::now() + PATIENCE;
        if has_room && !is_on_its_way && !resumes && followed.set_deadline(deadline) {
            self.deadlines.push_back((deadline, subject.into()));
            self.charge.add(size_of::<(Millis, Subject)>() + subject.len());
        }
        Ok(())
    }

    pub fn leave(&mut self, subject: &[u8], client: &mut Client) {
        if let Some(followed) = self.followed.swap_remove(subject) {
            self.charge.remove(followed.awaited_bytes());
            self.exchange.stop_wanting(&followed.source, subject);
            client.subscribing(clock::now(), |edit| edit.unfollow(&self.session, subject));
        }
    }

    /// Sends what there is room for. Returns whether there may be more.
    pub fn fill(&mut self, carrier: &mut impl Carrier, now: Millis) -> bool {
        let has_overdue = self.end_waits(carrier, now);
        if !self.recover_from_loss(carrier) || !carrier.has_room() {
            return true;
        }
        let session = self.session.clone();
        let has_more = session.pull(now, |delivery| {
            self.take(delivery, carrier);
            self.undoubted == 0 && carrier.has_room()
        });
        for subject in self.to_resend.drain(..) {
            session.resend(&subject);
        }
        has_more || has_overdue || self.undoubted > 0
    }

    /// Answers the requests that no publisher has, with the suspect image or with NOT_FOUND.
    /// Returns whether more are due.
    fn end_waits(&mut self, carrier: &mut impl Carrier, now: Millis) -> bool {
        for _ in 0..SUBJECTS_PER_TURN {
            let is_due = |(due, _): &mut (Millis, _)| *due <= now && carrier.has_room();
            let Some((due, subject)) = self.deadlines.pop_front_if(is_due) else { break };
            self.charge.remove(size_of::<(Millis, Subject)>() + subject.len());
            if let Some(followed) = self.followed.get_mut(&subject)
                && followed.take_deadline(due)
                && !self.session.resend(&subject)
            {
                charged(followed, &mut self.charge, |followed| {
                    followed.answer_not_found(&subject, carrier)
                });
            }
        }
        self.deadlines.front().is_some_and(|(due, _)| *due <= now)
    }

    /// A loss does not say whose messages it took, so every picture is put in doubt, and then sent
    /// afresh. Returns whether that is done, and deliveries may go on.
    ///
    /// Both walks go downwards. A removal moves only the last subject, so they miss none.
    fn recover_from_loss(&mut self, carrier: &mut impl Carrier) -> bool {
        for _ in 0..SUBJECTS_PER_TURN {
            if self.undoubted > 0 {
                if !carrier.has_room() {
                    return false;
                }
                self.undoubted -= 1;
                if let Some((subject, followed)) = self.followed.get_index_mut(self.undoubted) {
                    followed.doubt(subject, carrier);
                }
            } else if self.unjoined > 0 {
                self.unjoined -= 1;
                // A subject whose image has gone is told so by a DELETE that is on its way.
                if let Some((subject, _)) = self.followed.get_index(self.unjoined)
                    && self.exchange.held(subject).is_some()
                {
                    self.session.join(subject);
                }
            } else {
                return true;
            }
        }
        false
    }

    #[inline]
    fn take(&mut self, Delivery { kind, message, .. }: Delivery<'_>, carrier: &mut impl Carrier) {
        let candidate = self.candidate.take();
        if let Some((_, payload)) = &candidate {
            self.charge.remove(payload.len());
        }
        if let DeliveryKind::Event(event) = kind {
            return self.on_event(event, candidate, carrier);
        }
        let Message { subject, payload, .. } = message;
        let Some(followed) = self.followed.get_mut(subject) else { return };
        let is_sent = match FieldList::check(payload) {
            None => false,
            Some(list) if kind == DeliveryKind::Image => {
                followed.is_suspect = headers::get(message.headers, "Tickwell-Cache") != Some("ok");
                self.send_image(subject, &list, carrier)
            }
            Some(list) if !list.msg_type().is_some_and(MsgType::is_image) => {
                followed.send_update(subject, &list, carrier)
            }
            Some(list) if !followed.is_suspect => self.send_image(subject, &list, carrier),
            Some(list) => {
                if list.number(fields::MSG_TOTAL).is_none_or(|parts| parts <= 1) {
                    self.charge.add(payload.len());
                    self.candidate = Some((subject.into(), payload.to_vec()));
                }
                true
            }
        };
        if !is_sent {
            count_unfit(&self.connection, subject);
            self.followed[subject].doubt(subject, carrier);
            // The cache writes its images afresh, so one may pass where a publisher's bytes did not.
            if kind == DeliveryKind::Live {
                self.to_resend.push(subject.into());
            }
        }
    }

    fn send_image(
        &mut self,
        subject: &[u8],
        image: &FieldList,
        carrier: &mut impl Carrier,
    ) -> bool {
        charged(&mut self.followed[subject], &mut self.charge, |followed| {
            followed.send_image(subject, image, &self.connection, carrier)
        })
    }

    fn on_event(
        &mut self,
        event: &Event<'_>,
        candidate: Option<(Subject, Vec<u8>)>,
        carrier: &mut impl Carrier,
    ) {
        match event {
            Event::Suspect { subject, .. } => {
                if let Some(followed) = self.followed.get_mut(subject.as_bytes()) {
                    followed.is_suspect = true;
                    followed.doubt(subject.as_bytes(), carrier);
                }
            }
            Event::Ok { subject } => {
                let subject = subject.as_bytes();
                let followed = self.followed.get_mut(subject);
                if !followed.is_some_and(|followed| std::mem::take(&mut followed.is_suspect)) {
                    return;
                }
                let candidate = candidate.filter(|(its_subject, _)| **its_subject == *subject);
                let image = candidate.as_ref().and_then(|(_, payload)| FieldList::check(payload));
                if !image.is_some_and(|image| self.send_image(subject, &image, carrier)) {
                    self.to_resend.push(subject.into());
                }
            }
            Event::Loss { .. } => {
                self.undoubted = self.followed.len();
                self.unjoined = self.followed.len();
            }
            _ => {}
        }
    }
}

/// Runs a change to a subject's unanswered requests, and keeps their charge right.
fn charged<T>(
    followed: &mut Followed,
    charge: &mut Charge,
    change: impl FnOnce(&mut Followed) -> T,
) -> T {
    charge.remove(followed.awaited_bytes());
    let result = change(followed);
    charge.add(followed.awaited_bytes());
    result
}

impl Drop for Subscriptions {
    fn drop(&mut self) {
        let followed = std::mem::take(&mut self.followed);
        let exchange = self.exchange.clone();
        let is_long = followed.len() > SUBJECTS_PER_TURN;
        let forget = move || {
            for (subject, followed) in followed {
                exchange.stop_wanting(&followed.source, &subject);
            }
        };
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if is_long => drop(runtime.spawn_blocking(forget)),
            _ => forget(),
        }
    }
}
