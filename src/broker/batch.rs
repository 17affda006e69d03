//! Publishing: the messages of one read from one connection, each checked and then routed.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::Guard;
use serde::Deserialize;

use super::access::Rights;
use super::connection::Connection;
use super::durable::{Answer, Replicas, Unit};
use super::headers::Instructions;
use super::monitor::Counter;
use super::outbound::{Held, Outbound};
use super::outbox::{SessionKey, SlowBacklog, Touched};
use super::parcel::{ItemKind, Notes};
use super::record::{Message, Record, Records};
use super::refusal::Refusal;
use super::remote::Arrival;
use super::requests::{Deferred, Request};
use super::reserved::{ACK_PREFIX, Reserved, check_reply, is_queue};
use super::router::{ReplyPath, Router};
use super::transaction::{Commit, Stage, Transaction};
use super::vpn::Vpn;
use crate::clock::Millis;
use crate::store::journal::{Accepted, AppendError, Outcome, WhenFull};
use crate::subject;

/// What a connection's batches have left for it to wait for, and to remember.
#[derive(Default)]
pub struct Aftermath {
    pub slow: Vec<SlowBacklog>,
    pub journal_is_behind: bool,
    pub request: Option<Deferred>,
    pub(super) commit: Option<Box<Commit>>,
    /// It has had its worker for long enough.
    pub must_yield: bool,
    /// It backed off last time, so its next message is passed on alone.
    pub is_careful: bool,
    /// It has published on a cached subject.
    pub has_fed: bool,
    pub held: Held,
}

pub struct Batch<'b, 'r> {
    router: &'b mut Router<'r>,
    vpn: &'b Vpn,
    connection: &'b Connection,
    aftermath: &'b mut Aftermath,
    rights: Guard<Arc<Rights>>,
    /// Is there if the VPN is on a bus, and the connection is not that bus.
    outbound: Option<Outbound<'b>>,
    messages: u64,
    bytes: u64,
}

impl<'r> Deref for Batch<'_, 'r> {
    type Target = Router<'r>;

    fn deref(&self) -> &Self::Target {
        self.router
    }
}

impl DerefMut for Batch<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.router
    }
}

impl Batch<'_, '_> {
    #[inline]
    pub(super) fn run<T>(
        vpn: &Vpn,
        connection: &Connection,
        aftermath: &mut Aftermath,
        now: Millis,
        publish: impl FnOnce(&mut Batch<'_, '_>) -> T,
    ) -> T {
        let touched = Touched::new(connection.as_publisher(), now);
        let (result, mut touched) =
            vpn.routing.run(&vpn.routing.routes.read(), touched, |router| {
                router.fanout.is_careful = aftermath.is_careful;
                let rights = connection.account.rights.load();
                let carrier = router.routing.carrier.get();
                let is_bus = connection.hello.is_bus;
                router.fanout.groups_via =
                    carrier.map(|bus| &**bus).filter(|bus| is_bus || bus.serves_groups());
                let carrier = carrier.filter(|_| !is_bus);
                let outbound =
                    carrier.map(|bus| Outbound::new(&**bus, connection.id, aftermath.held));
                let mut batch = Batch {
                    router,
                    vpn,
                    connection,
                    aftermath,
                    rights,
                    outbound,
                    messages: 0,
                    bytes: 0,
                };
                let result = publish(&mut batch);
                batch.finish();
                result
            });
        aftermath.slow.extend(touched.take_slow());
        aftermath.must_yield |= touched.work.is_enough();
        aftermath.journal_is_behind |= touched.journal_is_behind;
        result
    }

    fn finish(mut self) {
        self.outbound.iter_mut().for_each(Outbound::send);
        self.aftermath.is_careful = self.router.fanout.is_careful;
        self.aftermath.has_fed |= self.router.has_fed;
        if self.messages > 0 {
            self.vpn.monitor().add(Counter::MessagesIn, self.messages);
            self.vpn.monitor().add(Counter::BytesIn, self.bytes);
        }
    }

    /// Whether the batch should end here, so that its connection can wait.
    #[inline]
    pub fn must_wait(&self) -> bool {
        let touched = &self.router.fanout.touched;
        touched.must_wait()
            || touched.work.is_enough()
            || touched.journal_is_behind
            || self.aftermath.request.is_some()
            || self.aftermath.commit.is_some()
    }

    /// Publishes a message, or carries out the request that it is. The listener has checked its size.
    #[inline(always)]
    pub fn publish(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        self.messages += 1;
        self.bytes += message.payload.len() as u64;
        // Most messages need nothing but their route, and no copy of them is made on this way.
        let is_bare =
            message.headers.is_empty() && message.reply.is_empty() && self.outbound.is_none();
        if is_bare && !message.subject.starts_with(b"$") && self.route(message.subject).is_ok() {
            self.router.pass_on(message, Instructions::NONE);
            return Ok(());
        }
        self.publish_any(message)
    }

    /// Publishes a message that the bus has brought.
    #[inline]
    pub fn publish_from_bus(
        &mut self,
        message: Message<'_>,
        arrival: Arrival,
    ) -> Result<(), Refusal> {
        self.router.publish_as(arrival.publisher, arrival.line);
        self.router.published = Some(arrival.published);
        let result = self.publish(message);
        self.router.published = None;
        result
    }

    /// Publishes a message with no headers as if no cache held its subject. Other nodes would cache it,
    /// so they are only told that they have missed something.
    pub fn publish_uncached(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        if message.subject.starts_with(b"$") || self.route(message.subject).is_err() {
            return self.publish(message);
        }
        self.messages += 1;
        self.bytes += message.payload.len() as u64;
        self.router.pass_on_uncached(message);
        if let Some(outbound) =
            self.outbound.as_mut().filter(|to| to.carrier.carries(message.subject))
        {
            let published = outbound.next_published();
            let notice = Message::new(message.subject, &[]);
            outbound.add(ItemKind::Refused, notice, published, Notes::default());
        }
        Ok(())
    }

    /// Checks a subject that is not the broker's own, and finds its subscriptions and its cache.
    #[inline(always)]
    fn route(&mut self, subject: &[u8]) -> Result<(), Refusal> {
        if self.router.has_routed(subject) {
            return Ok(());
        }
        if !subject::is_literal(subject) {
            return Err(Refusal::BadSubject);
        }
        if !self.rights.may_publish(subject) {
            return Err(Refusal::NotPermitted);
        }
        self.router.route(subject);
        Ok(())
    }

    #[inline(never)]
    fn publish_any(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        self.try_publish(message).inspect_err(|refusal| {
            self.connection.count_refusal(message.subject, refusal);
            self.router.fanout.touched.work.add_lookups(16);
            // The publisher of a persistent message waits for an answer, also when it is refused.
            if Instructions::read(message.headers, true).is_ok_and(|asked| asked.persistent) {
                let touched = &mut self.router.fanout.touched;
                let reply = self.connection.reply_path(message.reply, self.router.fanout.routes);
                reply.send_error(refusal.code(), &refusal.to_string(), touched);
            }
        })
    }

    fn try_publish(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        // Some clients answer a message with its own headers, the broker's among them.
        let headers = if message.subject.starts_with(ACK_PREFIX) { &[] } else { message.headers };
        let instructions = Instructions::read(headers, self.connection.hello.is_bus)?;
        if !message.reply.is_empty() {
            check_reply(message.reply)?;
        }
        if let Some(reserved) = Reserved::of(message.subject) {
            return self.publish_reserved(reserved, message);
        }
        if is_queue(message.subject) {
            self.connection.check_target(message.subject)?;
            return self.publish_stored(message, instructions);
        }
        self.route(message.subject)?;
        self.check_crossing(&message)?;
        if instructions.persistent {
            return self.publish_stored(message, instructions);
        }
        if !message.reply.is_empty() && self.connection.no_responders.load(Relaxed) {
            self.check_responders(message);
        }
        self.pass_on(message, instructions, None);
        Ok(())
    }

    /// Refuses a message that the bus should carry and cannot. Every node then lacks it alike.
    #[inline]
    fn check_crossing(&mut self, message: &Message<'_>) -> Result<(), Refusal> {
        let Some(outbound) = &mut self.outbound else { return Ok(()) };
        let refusal = outbound.carrier.admit(message).err();
        let Some(refusal) = refusal.filter(|_| outbound.carrier.carries(message.subject)) else {
            return Ok(());
        };
        let published = self.router.miss(message.subject, outbound.next_published());
        outbound.add(
            ItemKind::Refused,
            Message::new(message.subject, &[]),
            published,
            Notes::default(),
        );
        Err(refusal)
    }

    /// As [`Router::pass_on`], and to the bus if that carries the message, or if it answers a request
    /// that came from there. The other nodes answer `question` with how many durables they have for it.
    fn pass_on(
        &mut self,
        message: Message<'_>,
        instructions: Instructions,
        question: Option<u64>,
    ) -> bool {
        let Some(outbound) = &mut self.outbound else {
            return self.router.pass_on(message, instructions);
        };
        if !outbound.carrier.carries(message.subject) {
            if outbound.carrier.owes_reply(&message) {
                let published = outbound.next_published();
                outbound.add(ItemKind::Reply, message, published, Notes::default());
            }
            return self.router.pass_on(message, instructions);
        }
        let fanout = &self.router.fanout;
        let has_served_groups = fanout.groups_via.is_none() && fanout.audience.has_groups();
        self.router.published = Some(outbound.next_published());
        let accepted = self.router.pass_on(message, instructions);
        if let Some(published) = self.router.published.take() {
            outbound.add(
                ItemKind::Carried,
                message,
                published,
                Notes { question, has_served_groups },
            );
        }
        accepted
    }

    fn reply_path(&self, reply: &[u8]) -> ReplyPath {
        self.connection.reply_path(reply, self.router.fanout.routes)
    }

    /// Publishes a message that is persistent, or for a queue. Subscribers get it only once the
    /// journal has taken it.
    fn publish_stored(
        &mut self,
        mut message: Message<'_>,
        instructions: Instructions,
    ) -> Result<(), Refusal> {
        // A persistent message's reply subject is the broker's to answer, so subscribers do not see it.
        let reply = if instructions.persistent { std::mem::take(&mut message.reply) } else { &[] };
        let answer = Answer::new(self.reply_path(reply));
        let is_bus = self.connection.hello.is_bus;
        let replicas = self.vpn.durables.replicas_of(message.subject).filter(|_| !is_bus);
        if let Some(replicas) = replicas {
            if let Err(refusal) = replicas.admit(&message) {
                return self.refuse_stored(&answer, message.subject, refusal);
            } else if is_queue(message.subject) {
                self.replicate(&**replicas, message, answer);
                return Ok(());
            }
        }
        let may_wait = instructions.persistent && !is_bus && replicas.is_none();
        let when_full = if may_wait { WhenFull::Wait } else { WhenFull::Refuse };
        let Router { fanout, scratch, .. } = &mut *self.router;
        scratch.spare.clear();
        Record::live(message).put(&mut scratch.spare);
        let unit = Unit { records: &scratch.spare, held: &mut Vec::new(), when_full };
        let mut is_duplicate = false;
        let note = |accepted: Accepted| is_duplicate = accepted.is_duplicate;
        match self.vpn.durables.store(unit, fanout.touched.now, &answer, note) {
            Ok(appended) => fanout.touched.journal_is_behind |= appended.is_behind(),
            Err(Refusal::Store(AppendError::NeedsRoom(bytes))) => {
                let work =
                    Transaction::of_records(scratch.spare.clone(), &self.connection.shared.memory);
                self.aftermath.commit =
                    Some(Box::new(Commit { work, answer, stage: Stage::NeedsRoom(bytes) }));
                return Ok(());
            }
            // The other nodes have applied it, so this one's cache must too.
            Err(refusal) if is_bus => {
                self.vpn.durables.note_loss(&message);
                self.connection.count_refusal(message.subject, &refusal);
            }
            Err(refusal) => return self.refuse_stored(&answer, message.subject, refusal),
        }
        if let Some(replicas) = replicas {
            // The journal's memory of ids only spares subscribers a repeat: the first copy may have
            // failed to reach the bus.
            self.replicate(&**replicas, message, answer.clone());
        }
        if !is_duplicate {
            let remote = self
                .vpn
                .remote
                .get()
                .filter(|_| !is_bus && !reply.is_empty() && replicas.is_none());
            let question = remote.and_then(|remote| remote.ask_peers(message.subject, &answer));
            if !is_queue(message.subject) && !self.pass_on(message, instructions, question) {
                answer.turn_away();
            }
        } else if let Some(published) = self.router.published {
            // The node that it came from took it for new.
            self.router.miss(message.subject, published);
        }
        answer.release_in(&mut self.router.fanout.touched);
        Ok(())
    }

    fn replicate(&mut self, replicas: &dyn Replicas, message: Message<'_>, answer: Arc<Answer>) {
        replicas.store(message, answer, self.router.now());
        self.router.fanout.touched.journal_is_behind |= replicas.is_behind();
    }

    /// A publisher that waits for an answer gets the refusal there, and any other as an error.
    fn refuse_stored(
        &mut self,
        answer: &Answer,
        subject: &[u8],
        refusal: Refusal,
    ) -> Result<(), Refusal> {
        if !answer.reply.is_awaited() {
            return Err(refusal);
        }
        self.refuse(answer, subject, &refusal);
        Ok(())
    }

    fn refuse(&mut self, answer: &Answer, subject: &[u8], refusal: &Refusal) {
        self.connection.count_refusal(subject, refusal);
        let touched = &mut self.router.fanout.touched;
        answer.reply.send_error(refusal.code(), &refusal.to_string(), touched);
    }

    /// Commits a transaction, and answers on `reply` as for a persistent message.
    pub fn commit(&mut self, work: Transaction, reply: &[u8]) {
        let answer = Answer::new(self.reply_path(reply));
        match &work.spoiled {
            Some(refusal) => self.refuse(&answer, &[], refusal),
            None => self.store(work, answer, WhenFull::Wait),
        }
    }

    /// Takes the next step of the commit that an earlier batch has left unfinished.
    pub(super) fn continue_commit(&mut self) {
        let Some(commit) = self.aftermath.commit.take() else { return };
        let Commit { work, answer, stage } = *commit;
        match stage {
            Stage::NeedsRoom(_) => self.store(work, answer, WhenFull::Refuse),
            Stage::PassingOn { offset, are_duplicates } => {
                self.pass_on_some(work, answer, offset, are_duplicates)
            }
        }
    }

    fn store(&mut self, mut work: Transaction, answer: Arc<Answer>, when_full: WhenFull) {
        let unit = Unit { records: &work.records, held: &mut work.held, when_full };
        let mut are_duplicates = VecDeque::new();
        let note = |accepted: Accepted| are_duplicates.push_back(accepted.is_duplicate);
        match self.vpn.durables.store(unit, self.router.now(), &answer, note) {
            Ok(appended) => {
                self.router.fanout.touched.journal_is_behind |= appended.is_behind();
                self.pass_on_some(work, answer, 0, are_duplicates);
            }
            Err(Refusal::Store(AppendError::NeedsRoom(bytes))) => {
                self.aftermath.commit =
                    Some(Box::new(Commit { work, answer, stage: Stage::NeedsRoom(bytes) }));
            }
            Err(refusal) => {
                let first = Records(&work.records).next();
                self.refuse(&answer, first.map_or(&[], |record| record.message.subject), &refusal);
            }
        }
    }

    /// Gives subscribers a stored transaction's messages from `offset` on, until it must wait.
    fn pass_on_some(
        &mut self,
        work: Transaction,
        answer: Arc<Answer>,
        offset: usize,
        mut are_duplicates: VecDeque<bool>,
    ) {
        let mut rest = Records(&work.records[offset..]);
        while let Some(Record { message, .. }) = rest.next() {
            if are_duplicates.pop_front() == Some(false) && !is_queue(message.subject) {
                // Its rights were checked when it was sent, and durables already have it.
                self.router.route(message.subject);
                let instructions =
                    Instructions::read(message.headers, true).unwrap_or(Instructions::NONE);
                if self.check_crossing(&message).is_ok() {
                    self.pass_on(message, instructions, None);
                }
            }
            self.router.fanout.touched.work.add_lookups(1);
            if self.must_wait() && !rest.0.is_empty() {
                let stage =
                    Stage::PassingOn { offset: work.records.len() - rest.0.len(), are_duplicates };
                self.aftermath.commit = Some(Box::new(Commit { work, answer, stage }));
                return;
            }
        }
        answer.release_in(&mut self.router.fanout.touched);
    }

    /// Tells a requester that asked to be told when nobody will hear its request.
    fn check_responders(&mut self, request: Message<'_>) {
        // A node cannot tell who listens on the bus.
        if self.outbound.as_ref().is_some_and(|bus| bus.carrier.carries(request.subject)) {
            return;
        }
        let fanout = &mut self.router.fanout;
        if fanout.audience.subscriptions().any(|to| to.is_selective()) {
            // The run may hold the last message that some subscription wants.
            fanout.flush(false);
        }
        if !fanout.audience.subscriptions().any(|to| to.wants(request.subject, self.connection.id))
        {
            fanout.flush(false);
            let reply = self.reply_path(request.reply);
            reply.send_in(b"NATS/1.0 503\r\n\r\n", &[], &mut self.router.fanout.touched);
        }
    }

    fn publish_reserved(
        &mut self,
        reserved: Reserved<'_>,
        message: Message<'_>,
    ) -> Result<(), Refusal> {
        match reserved {
            Reserved::Announcement
                if self.connection.hello.is_bus && subject::is_pattern(message.subject) =>
            {
                self.router.announce(message);
                Ok(())
            }
            Reserved::Announcement => Err(Refusal::ReservedSubject),
            Reserved::Ack(numbers) => self.acknowledge(numbers, message),
            Reserved::Get(_) | Reserved::Cache(_) | Reserved::History(_) | Reserved::Admin(_) => {
                self.router.fanout.flush(false);
                // Another node may be asked, and must have what this client published before.
                self.outbound.iter_mut().for_each(Outbound::send);
                let reply = self.reply_path(message.reply);
                let request =
                    Request { vpn: self.vpn, connection: self.connection, message, reply };
                self.aftermath.request = request.answer(reserved, self.router)?;
                Ok(())
            }
        }
    }

    /// Only the connection's own outbox is searched, so nobody can acknowledge for another.
    fn acknowledge(&mut self, numbers: &[u8], message: Message<'_>) -> Result<(), Refusal> {
        let mut numbers =
            subject::tokens(numbers).map(|token| str::from_utf8(token).ok()?.parse::<u64>().ok());
        let mut next = || numbers.next().flatten().ok_or(Refusal::BadSubject);
        let session =
            SessionKey { id: next()?, slot: next()?.try_into().or(Err(Refusal::BadSubject))? };
        self.connection.outbox.settle(
            session,
            next()?,
            outcome_of(message.payload),
            self.router.now(),
        );
        if !message.reply.is_empty() {
            self.reply_path(message.reply).send_in(&[], &[], &mut self.router.fanout.touched);
        }
        Ok(())
    }
}

/// What the body of an acknowledgement asks for, in JetStream's words.
fn outcome_of(body: &[u8]) -> Outcome {
    #[derive(Deserialize)]
    struct Later {
        /// In nanoseconds.
        delay: f64,
    }
    let (word, rest) = body.split_at(memchr::memchr(b' ', body).unwrap_or(body.len()));
    match word.trim_ascii_end() {
        b"-NAK" => match serde_json::from_slice(rest) {
            Ok(Later { delay }) if delay >= 1e6 => Outcome::Postponed((delay / 1e6) as u32),
            _ => Outcome::Failed,
        },
        b"+WPI" => Outcome::Working,
        b"+TERM" => Outcome::Rejected,
        _ => Outcome::Done,
    }
}
