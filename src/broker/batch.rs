//! Publishing: the messages of one read from one connection, each checked and then routed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::Guard;

use super::access::Rights;
use super::connection::Connection;
use super::headers::Instructions;
use super::monitor::Counter;
use super::outbound::{Held, Outbound};
use super::outbox::{SessionKey, SlowBacklog, Touched};
use super::parcel::ItemKind;
use super::record::Message;
use super::refusal::Refusal;
use super::remote::Arrival;
use super::requests::{Deferred, Request};
use super::reserved::{ACK_PREFIX, Reserved};
use super::router::{ReplyPath, Router};
use super::vpn::Vpn;
use crate::clock::Millis;
use crate::subject;

/// What a connection's batches have left for it to wait for, and to remember.
#[derive(Default)]
pub struct Aftermath {
    pub slow: Vec<SlowBacklog>,
    pub journal_is_behind: bool,
    pub request: Option<Deferred>,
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
                let carrier = vpn.routing.carrier.get().filter(|_| !connection.hello.is_bus);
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
            || self.aftermath.journal_is_behind
            || self.aftermath.request.is_some()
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
        self.route(message.subject)?;
        self.check_crossing(&message)?;
        if instructions.persistent {
            self.publish_persistent(message, instructions);
            return Ok(());
        }
        if !message.reply.is_empty() && self.connection.no_responders.load(Relaxed) {
            self.check_responders(message);
        }
        self.pass_on(message, instructions);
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
        outbound.add(ItemKind::Refused, Message::new(message.subject, &[]), published);
        Err(refusal)
    }

    /// As [`Router::pass_on`], and to the bus if that carries the message.
    fn pass_on(&mut self, message: Message<'_>, instructions: Instructions) -> bool {
        let mut outbound = self.outbound.as_mut().filter(|to| to.carrier.carries(message.subject));
        if let Some(outbound) = &mut outbound {
            self.router.published = Some(outbound.next_published());
        }
        let accepted = self.router.pass_on(message, instructions);
        if let Some(outbound) = outbound
            && let Some(published) = self.router.published.take()
        {
            outbound.add(ItemKind::Carried, message, published);
        }
        accepted
    }

    fn reply_path(&self, reply: &[u8]) -> ReplyPath {
        self.connection.reply_path(reply, self.router.fanout.routes)
    }

    /// The reply subject is the broker's to answer, so subscribers do not see it.
    fn publish_persistent(&mut self, message: Message<'_>, instructions: Instructions) {
        let reply = self.reply_path(message.reply);
        let message = Message { reply: &[], ..message };
        let turned_away = !self.pass_on(message, instructions);
        let Router { fanout, scratch, .. } = &mut *self.router;
        self.vpn.durables.store(
            message,
            reply,
            turned_away,
            &mut scratch.spare,
            &mut fanout.touched,
        );
        self.aftermath.journal_is_behind = self.vpn.durables.is_behind();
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
            Reserved::Ack(numbers) => self.acknowledge(numbers, message.reply),
            Reserved::Get(_) | Reserved::Cache(_) | Reserved::Admin(_) => {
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
    fn acknowledge(&mut self, numbers: &[u8], reply: &[u8]) -> Result<(), Refusal> {
        let mut numbers =
            subject::tokens(numbers).map(|token| str::from_utf8(token).ok()?.parse::<u64>().ok());
        let mut next = || numbers.next().flatten().ok_or(Refusal::BadSubject);
        let session =
            SessionKey { id: next()?, slot: next()?.try_into().or(Err(Refusal::BadSubject))? };
        self.connection.outbox.acknowledge(session, next()?);
        if !reply.is_empty() {
            self.reply_path(reply).send_in(&[], &[], &mut self.router.fanout.touched);
        }
        Ok(())
    }
}

/// A responder publishes to the reply subject, so it must not be tricked into a request.
fn check_reply(reply: &[u8]) -> Result<(), Refusal> {
    match Reserved::of(reply) {
        Some(_) => Err(Refusal::ReservedSubject),
        None if subject::is_literal(reply) => Ok(()),
        None => Err(Refusal::BadSubject),
    }
}
