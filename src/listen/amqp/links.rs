//! A connection's receiving links, each filled from its own sessions as far as its credit goes.

use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::login::{ReplyUrl, random_token};
use super::mama::{self, Exchange, Transport};
use super::ordinary::{self, Asker};
use super::outlet::{Backlog, ENOUGH, Outlet};
use super::protocol::{Attach, Condition, Engine, Fault, LinkId, Settlement};
use crate::broker::{Ack, Client, Connection, Delivery, Message, Session, Tag};
use crate::clock::Millis;
use crate::subject;

/// How often a link is looked at while one of its requests waits for a publisher.
const TICK: Millis = 50;

pub struct Links {
    pub engine: Engine,
    connection: Arc<Connection>,
    transport: Transport,
    /// By serial number, as are the sets below.
    receivers: HashMap<u64, Link>,
    senders: HashMap<u64, LinkId>,
    ready: IndexSet<u64, RandomState>,
    /// They have something to send, and no credit.
    starved: HashSet<u64>,
    waiting: HashSet<u64>,
    next_tick: Millis,
    /// The session of the broker's own replies, while it may hold more.
    replies: Option<Session>,
    /// The link whose backlog holds those replies up.
    replies_wait_for: Option<u64>,
    /// Their sessions have ended, and they have been detached.
    ended: Vec<u64>,
    scratch: Vec<u8>,
}

struct Link {
    id: LinkId,
    backlog: Backlog,
    role: Role,
}

enum Role {
    Ordinary { session: Session, presettled: bool },
    Mama(Box<mama::Receiver>),
}

/// The name of one of a link's sessions. Its start leads back to the link.
pub fn tag(link: LinkId, number: u8) -> Tag {
    [&link.serial.to_le_bytes()[..], &[number]].concat().into()
}

impl Links {
    pub fn new(
        engine: Engine,
        exchange: Arc<Exchange>,
        connection: Arc<Connection>,
        reply_url: ReplyUrl,
    ) -> Self {
        Self {
            engine,
            transport: Transport::new(exchange, connection.clone(), reply_url),
            connection,
            receivers: HashMap::default(),
            senders: HashMap::default(),
            ready: IndexSet::default(),
            starved: HashSet::default(),
            waiting: HashSet::default(),
            next_tick: 0,
            replies: None,
            replies_wait_for: None,
            ended: Vec::new(),
            scratch: Vec::new(),
        }
    }

    pub fn attach_sender(&mut self, id: LinkId, attach: &Attach) {
        self.senders.insert(id.serial, id);
        self.engine.accept(id, attach, attach.target.address);
    }

    pub fn attach(&mut self, id: LinkId, attach: &Attach, client: &mut Client) {
        let made_up = attach.source.dynamic.then(|| format!("_INBOX.{}", random_token()));
        let address =
            made_up.as_deref().map(str::as_bytes).or(attach.source.address).unwrap_or_default();
        let role = match mama::Receiver::attach(id, address, &mut self.transport, client) {
            Some(receiver) => receiver.map(|receiver| Role::Mama(Box::new(receiver))),
            None => open_ordinary(id, address, attach.presettled, client),
        };
        match role {
            Ok(role) => {
                self.engine.accept(id, attach, Some(address));
                self.receivers.insert(id.serial, Link { id, backlog: Backlog::default(), role });
                self.obey(client);
            }
            Err(fault) => {
                close_sessions(id, client);
                self.engine.refuse(id, attach, &fault);
            }
        }
    }

    pub fn remove(&mut self, serial: u64, client: &mut Client) {
        self.senders.remove(&serial);
        self.starved.remove(&serial);
        self.waiting.remove(&serial);
        self.replies_wait_for.take_if(|blocker| *blocker == serial);
        if let Some(link) = self.receivers.remove(&serial) {
            close_sessions(link.id, client);
            self.transport.forget(link.id);
        }
    }

    pub fn wake(&mut self, serial: u64) {
        self.ready.insert(serial);
    }

    pub fn acknowledge(&self, id: LinkId, receipt: u64) {
        if let Some(Link { role: Role::Ordinary { session, .. }, .. }) =
            self.receivers.get(&id.serial)
        {
            session.acknowledge(receipt);
        }
    }

    /// Does what needs the broker, and could not be done where it came up.
    pub fn obey(&mut self, client: &mut Client) {
        std::mem::take(&mut self.ended).into_iter().for_each(|serial| self.remove(serial, client));
        for (id, command) in self.transport.take_mail() {
            let Some(Link { role: Role::Mama(receiver), backlog, .. }) =
                self.receivers.get_mut(&id.serial)
            else {
                continue;
            };
            let mut outlet =
                Outlet { engine: &mut self.engine, link: id, backlog, scratch: &mut self.scratch };
            receiver.obey(command, &mut self.transport, client, &mut outlet);
            self.ready.insert(id.serial);
        }
    }

    /// Whether deliveries would go out at once, if the socket took them.
    pub fn all_have_credit(&self) -> bool {
        self.starved.is_empty()
    }

    /// When [`Self::gather`] has work that nothing will announce.
    pub fn next_turn(&self, now: Millis) -> Option<Millis> {
        let has_replies = self.replies.is_some() && self.replies_wait_for.is_none();
        let is_due = has_replies || !self.ready.is_empty();
        if is_due { Some(now) } else { (!self.waiting.is_empty()).then_some(self.next_tick) }
    }

    /// Fills the engine's output from the links that have something to send, each in its turn.
    pub fn gather(&mut self, now: Millis) {
        while let Some(session) = self.connection.next_ready(now) {
            match session.tag.first_chunk() {
                Some(&serial) => self.wake(u64::from_le_bytes(serial)),
                None => self.replies = Some(session),
            }
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.ready.extend(self.waiting.drain());
        }
        self.pass_replies(now);
        let mut turns = std::mem::take(&mut self.ready).into_iter();
        let mut unfinished = Vec::new();
        while self.engine.out.len() < ENOUGH
            && let Some(serial) = turns.next()
        {
            unfinished.extend(self.fill(serial, now).then_some(serial));
        }
        self.ready.extend(turns.chain(unfinished));
    }

    /// Returns whether the link could send more at once.
    fn fill(&mut self, serial: u64, now: Millis) -> bool {
        let Some(Link { id, backlog, role }) = self.receivers.get_mut(&serial) else {
            return false;
        };
        let mut outlet =
            Outlet { engine: &mut self.engine, link: *id, backlog, scratch: &mut self.scratch };
        outlet.send_backlog();
        let has_more = match role {
            Role::Mama(receiver) => {
                let has_more = receiver.fill(&self.transport, &mut outlet, now);
                self.waiting.extend(receiver.is_waiting().then_some(serial));
                has_more
            }
            Role::Ordinary { session, presettled } => {
                let has_more = !outlet.has_room()
                    || session
                        .pull(now, |delivery| deliver(session, *presettled, delivery, &mut outlet));
                if !has_more && session.is_closed() {
                    outlet.engine.detach(
                        *id,
                        &Fault::new(Condition::Stolen, "the subscription was ended or taken over"),
                    );
                    self.ended.push(serial);
                    self.connection.outbox.wake();
                }
                has_more
            }
        } || !backlog.is_empty();
        self.replies_wait_for.take_if(|blocker| *blocker == serial && !backlog.is_full());
        let has_credit = self.engine.credit(*id) > 0;
        if !(has_more && has_credit) {
            self.engine.ran_dry(*id);
        }
        if has_more && !has_credit {
            self.starved.insert(serial)
        } else {
            self.starved.remove(&serial)
        };
        has_more && has_credit
    }

    /// Passes on the broker's own replies: confirmations, and answers to `$GET` and its like.
    fn pass_replies(&mut self, now: Millis) {
        let Some(session) = self.replies.take_if(|_| self.replies_wait_for.is_none()) else {
            return;
        };
        let has_more = session.pull(now, |Delivery { message, .. }| {
            match Asker::from_subject(message.subject) {
                Some(Asker::Delivery { link, delivery }) => {
                    if let Some(&link) = self.senders.get(&link) {
                        self.engine.settle(
                            link,
                            delivery,
                            ordinary::fault_in(message.payload).as_ref(),
                        );
                    }
                }
                Some(Asker::Client { correlation_id, reply_to }) => {
                    self.pass_reply(Message { subject: &reply_to, ..message }, &correlation_id);
                }
                None => {}
            }
            self.engine.out.len() < ENOUGH && self.replies_wait_for.is_none()
        });
        self.replies = has_more.then_some(session);
    }

    fn pass_reply(&mut self, reply: Message<'_>, correlation_id: &[u8]) {
        let hearer =
            self.receivers.values_mut().find_map(|Link { id, backlog, role }| match role {
                Role::Ordinary { session, presettled }
                    if subject::covers(session.label().as_bytes(), reply.subject) =>
                {
                    Some((*id, backlog, *presettled))
                }
                _ => None,
            });
        let Some((link, backlog, presettled)) = hearer else { return };
        let settlement = if presettled { Settlement::Settled } else { Settlement::Unsettled };
        let mut outlet =
            Outlet { engine: &mut self.engine, link, backlog, scratch: &mut self.scratch };
        outlet.send(settlement, |out| ordinary::write_reply(reply, correlation_id, out));
        self.replies_wait_for = backlog.is_full().then_some(link.serial);
        self.ready.insert(link.serial);
    }
}

fn open_ordinary(
    id: LinkId,
    address: &[u8],
    presettled: bool,
    client: &mut Client,
) -> Result<Role, Fault> {
    let session = client.open_address(tag(id, 0), address)?;
    if presettled && takes_acknowledgements(&session) {
        return Err(Fault::new(
            Condition::InvalidField,
            "ack, window and durable need a link that takes unsettled messages",
        ));
    }
    Ok(Role::Ordinary { session, presettled })
}

pub fn close_sessions(id: LinkId, client: &mut Client) {
    (0..mama::SESSIONS_PER_LINK).for_each(|number| client.unsubscribe(&tag(id, number)));
}

fn takes_acknowledgements(session: &Session) -> bool {
    session.options().ack.is_some()
}

/// Where acknowledgements count, only the messages that need one go unsettled. Elsewhere all do,
/// since clients' examples accept every message, and some fail on one that is settled.
fn deliver(
    session: &Session,
    presettled: bool,
    delivery: Delivery<'_>,
    outlet: &mut Outlet<'_>,
) -> bool {
    let settlement = match delivery.ack {
        Ack::By(receipt) => Settlement::Receipt(receipt),
        _ if presettled || takes_acknowledgements(session) => Settlement::Settled,
        _ => Settlement::Unsettled,
    };
    let repeat = delivery.redelivered.then_some(("Tickwell-Redelivered", "true"));
    outlet.send(settlement, |out| ordinary::write(delivery.message, repeat, out));
    outlet.has_room()
}
