//! A connection's receiving links, each filled from its own sessions as far as its credit goes.

use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::asker::{Asker, fault_in};
use super::consumer::{Consumer, Progress};
use super::mama::{StockLink, Transport};
use super::ordinary::CORRELATION_ID;
use super::outlet::{Backlog, ENOUGH, Outlet, tag};
use super::protocol::{Attach, Engine, Fault, Head, LinkId, Outcome, TransactionId};
use super::reply_url::ReplyUrl;
use super::transactions::{Committing, Receipt, Transactions, rolled_back};
use crate::broker::{Charge, Client, Connection, Delivery, Message, Session, headers};
use crate::clock::Millis;
use crate::listen::mama::Exchange;

/// How often a link is looked at while it waits for a publisher, or for memory.
const TICK: Millis = 50;

pub struct Links {
    pub engine: Engine,
    pub transactions: Transactions,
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
    /// What the links' own copies are to be settled with, now that their commits are over.
    concluded: Vec<(Vec<Receipt>, Outcome)>,
    scratch: Vec<u8>,
}

struct Link {
    id: LinkId,
    backlog: Backlog,
    role: Role,
}

enum Role {
    Consumer(Box<Consumer>),
    Mama(Box<StockLink>),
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
            transactions: Transactions::default(),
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
            concluded: Vec::new(),
            scratch: Vec::new(),
        }
    }

    /// Frees all but the engine.
    pub fn into_engine(self) -> Engine {
        self.engine
    }

    pub fn add_sender(&mut self, id: LinkId) {
        self.senders.insert(id.serial, id);
    }

    pub fn add_consumer(&mut self, id: LinkId, consumer: Consumer) {
        self.add_receiver(id, Role::Consumer(Box::new(consumer)));
    }

    fn add_receiver(&mut self, id: LinkId, role: Role) {
        let backlog = Backlog::new(Charge::new(&self.connection.shared.memory));
        self.receivers.insert(id.serial, Link { id, backlog, role });
        self.wake(id.serial);
    }

    /// Accepts a receiving link whose address is one of OpenMAMA's.
    pub fn attach_openmama(
        &mut self,
        id: LinkId,
        attach: &Attach,
        address: &[u8],
        client: &mut Client,
    ) -> Result<(), Fault> {
        let receiver = StockLink::attach(id.serial, address, &mut self.transport, client)
            .expect("the address is OpenMAMA's")?;
        self.engine.accept(id, attach, Some(address));
        self.add_receiver(id, Role::Mama(Box::new(receiver)));
        self.obey(client);
        Ok(())
    }

    fn consumer(receivers: &mut HashMap<u64, Link>, serial: u64) -> Option<&mut Consumer> {
        match &mut receivers.get_mut(&serial)?.role {
            Role::Consumer(consumer) => Some(consumer),
            Role::Mama(_) => None,
        }
    }

    /// The client is ending a link in good order.
    pub fn take_leave(&mut self, serial: u64) {
        if let Some(consumer) = Self::consumer(&mut self.receivers, serial) {
            consumer.leave();
        }
    }

    pub fn take_leave_of_all(&mut self) {
        for link in self.receivers.values() {
            if let Role::Consumer(consumer) = &link.role {
                consumer.leave();
            }
        }
    }

    pub fn remove(&mut self, id: LinkId, client: &mut Client) {
        let serial = id.serial;
        self.senders.remove(&serial);
        self.starved.remove(&serial);
        self.waiting.remove(&serial);
        self.replies_wait_for.take_if(|blocker| *blocker == serial);
        if let Some(Link { role: Role::Mama(mut link), .. }) = self.receivers.remove(&serial) {
            link.close(&mut self.transport, client);
        }
        client.unsubscribe(&tag(id));
        let rolled_back = self.transactions.abandon(serial);
        self.settle_all(rolled_back, Outcome::Failed, client);
    }

    pub fn wake(&mut self, serial: u64) {
        self.ready.insert(serial);
    }

    /// Acts on the client's outcome for a message.
    pub fn settle(
        &mut self,
        id: LinkId,
        receipt: u64,
        outcome: Outcome,
        transaction: Option<TransactionId>,
        client: &mut Client,
    ) {
        let Some(consumer) = Self::consumer(&mut self.receivers, id.serial) else { return };
        self.ready.insert(id.serial);
        let outcome = match transaction.map(|transaction| self.transactions.get_mut(transaction)) {
            Some(Ok(open)) if outcome == Outcome::Accepted => {
                if !consumer.accept_in(&mut open.work, receipt) {
                    open.receipts.push(Receipt { link: id, receipt });
                }
                return;
            }
            // A transaction that has ended cannot be committed any more.
            Some(Err(_)) => Outcome::Failed,
            Some(Ok(_)) | None => outcome,
        };
        if let Err(fault) = consumer.settle(receipt, outcome, client) {
            self.engine.lose(id, fault);
        }
    }

    /// Settles the links' own copies of the messages of a transaction that has ended.
    pub fn settle_all(&mut self, receipts: Vec<Receipt>, outcome: Outcome, client: &mut Client) {
        for Receipt { link, receipt } in receipts {
            self.settle(link, receipt, outcome, None, client);
        }
    }

    /// Does what needs the broker, and could not be done where it came up.
    pub fn obey(&mut self, client: &mut Client) {
        for (receipts, outcome) in std::mem::take(&mut self.concluded) {
            self.settle_all(receipts, outcome, client);
        }
        for (serial, command) in self.transport.mailbox.take() {
            let Some(&mut Link { id, role: Role::Mama(ref mut receiver), ref mut backlog }) =
                self.receivers.get_mut(&serial)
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
        let chores = self.engine.lost.len() + self.concluded.len();
        self.pass_replies(now);
        let mut turns = std::mem::take(&mut self.ready).into_iter();
        let mut unfinished = Vec::new();
        while self.engine.out.len() < ENOUGH
            && let Some(serial) = turns.next()
        {
            unfinished.extend(self.fill(serial, now).then_some(serial));
        }
        self.ready.extend(turns.chain(unfinished));
        // These need the broker, which the connection's task has only between its waits.
        if self.engine.lost.len() + self.concluded.len() > chores {
            self.connection.outbox.wake();
        }
    }

    /// Returns whether the link could send more at once.
    fn fill(&mut self, serial: u64, now: Millis) -> bool {
        let Some(Link { id, backlog, role }) = self.receivers.get_mut(&serial) else {
            return false;
        };
        let mut outlet =
            Outlet { engine: &mut self.engine, link: *id, backlog, scratch: &mut self.scratch };
        outlet.send_backlog();
        let progress = match role {
            Role::Mama(receiver) => {
                let has_more = receiver.fill(&self.transport, &mut outlet, now);
                self.waiting.extend(receiver.is_waiting().then_some(serial));
                if has_more { Progress::More } else { Progress::Dry }
            }
            Role::Consumer(consumer) => consumer.fill(&mut outlet, now),
        };
        let has_more = matches!(progress, Progress::More) || !backlog.is_empty();
        self.replies_wait_for.take_if(|blocker| *blocker == serial && !backlog.is_full());
        let has_credit = self.engine.credit(*id) > 0;
        let is_held = matches!(progress, Progress::Full) || self.engine.is_congested();
        self.waiting.extend(is_held.then_some(serial));
        match progress {
            Progress::Ended(fault) if backlog.is_empty() => self.engine.lose(*id, fault),
            Progress::Loading if has_credit => {}
            _ if has_more && has_credit => {}
            _ => {
                self.engine.ran_dry(*id);
                if let Role::Consumer(consumer) = role {
                    consumer.end_drain();
                }
            }
        }
        if is_held || (has_more && !has_credit) {
            self.starved.insert(serial);
        } else {
            self.starved.remove(&serial);
        }
        has_more && has_credit && !is_held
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
                        let head =
                            Head { link, unsettled: Some(delivery), transaction: None, format: 0 };
                        self.engine.settle(head, fault_in(message.payload).as_ref());
                    }
                }
                Some(Asker::Commit(id)) => {
                    self.conclude(TransactionId(id), fault_in(message.payload))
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

    /// Tells the client how its commit went.
    fn conclude(&mut self, id: TransactionId, fault: Option<Fault>) {
        let Some(Committing { request, receipts }) = self.transactions.committing.remove(&id)
        else {
            return;
        };
        self.engine.settle(request, fault.as_ref().map(rolled_back).as_ref());
        self.concluded
            .push((receipts, if fault.is_some() { Outcome::Failed } else { Outcome::Accepted }));
    }

    fn pass_reply(&mut self, reply: Message<'_>, correlation_id: &[u8]) {
        let hearer =
            self.receivers.values_mut().find_map(|Link { id, backlog, role }| match role {
                Role::Consumer(consumer) if consumer.hears(reply.subject) => {
                    Some((*id, backlog, consumer))
                }
                _ => None,
            });
        let Some((link, backlog, consumer)) = hearer else { return };
        let mut block = reply.headers.to_vec();
        if !correlation_id.is_empty() {
            headers::append(&mut block, CORRELATION_ID, correlation_id);
        }
        let mut outlet =
            Outlet { engine: &mut self.engine, link, backlog, scratch: &mut self.scratch };
        consumer.send_extra(Message { headers: &block, ..reply }, &mut outlet);
        self.replies_wait_for = backlog.is_full().then_some(link.serial);
        self.ready.insert(link.serial);
    }
}
