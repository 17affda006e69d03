//! Publishing: the messages of one read, routed under one hold of the routes.
//!
//! Consecutive messages for the same subscriptions are collected into a run, which each session
//! then takes under one hold of its lock, and shares with the others if it is long.

use std::cell::Cell;
use std::sync::Arc;

use arc_swap::Guard;
use bytes::Bytes;
use smallvec::SmallVec;

use super::access::Rights;
use super::client::{Pause, Peer};
use super::headers::Instructions;
use super::monitor::Counter;
use super::record::{Message, Record, Records};
use super::requests::Reserved;
use super::routes::{Node, Routes, Subscription};
use super::session::{Renderings, Run, Touched};
use super::{Refusal, Vpn};
use crate::cache::Finder;
use crate::clock::Millis;
use crate::{short, subject};

/// A shorter run is copied into each session, which is cheaper than keeping track of it.
const SHARE_FROM: usize = 4096;
/// A scratch buffer that one large message has grown past this is not kept.
const KEPT_SCRATCH: usize = 1 << 20;

pub(super) type Nodes<'a> = SmallVec<[&'a Node; 4]>;

/// Buffers that a thread reuses from batch to batch.
#[derive(Default)]
pub(super) struct Scratch {
    run: Vec<u8>,
    /// The subject that `Batch::nodes` and `Batch::cache` were found for.
    subject: Vec<u8>,
    pub packed: Vec<u8>,
    pub spare: Vec<u8>,
    pub made: Renderings,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// What is needed to pass a change on to sessions.
pub(super) struct Outlet<'a> {
    pub vpn: &'a Vpn,
    pub routes: &'a Routes,
    pub now: Millis,
    pub touched: Touched,
    /// Whom images remember as their publisher.
    pub source: u64,
    /// Subjects whose publishers are to be asked for a recap, and why.
    pub to_ask: Vec<(Box<[u8]>, &'static str)>,
}

pub struct Batch<'a> {
    pub(super) outlet: Outlet<'a>,
    /// `None` when the broker itself is acting.
    pub(super) peer: Option<&'a Arc<Peer>>,
    pub(super) pause: &'a mut Pause,
    pub(super) scratch: &'a mut Scratch,
    pub(super) finder: Finder,
    pub(super) nodes: Nodes<'a>,
    pub(super) cache: Option<usize>,
    rights: Option<Guard<Arc<Rights>>>,
    /// Longer subjects that start with this many bytes of `Scratch::subject` have the same route.
    deciding_len: usize,
    pub(super) has_readers: bool,
    has_run_takers: bool,
    run_messages: u64,
    messages: u64,
    bytes: u64,
}

impl Vpn {
    /// A batch in which the broker itself acts.
    pub fn maintain<T>(&self, now: Millis, act: impl FnOnce(&mut Batch<'_>) -> T) -> T {
        Batch::run(self, None, &mut Pause::default(), now, act)
    }
}

impl<'a> Batch<'a> {
    #[inline]
    pub(super) fn run<T>(
        vpn: &Vpn,
        peer: Option<&Arc<Peer>>,
        pause: &mut Pause,
        now: Millis,
        publish: impl FnOnce(&mut Batch<'_>) -> T,
    ) -> T {
        Self::run_with(vpn, &vpn.routes.read(), peer, pause, now, publish)
    }

    /// As [`Self::run`], for a caller that has locked the routes.
    #[inline]
    pub(super) fn run_with<T>(
        vpn: &Vpn,
        routes: &Routes,
        peer: Option<&Arc<Peer>>,
        pause: &mut Pause,
        now: Millis,
        publish: impl FnOnce(&mut Batch<'_>) -> T,
    ) -> T {
        let mut scratch = SCRATCH.take().unwrap_or_default();
        scratch.subject.clear();
        scratch.run.reserve_exact(vpn.run_size);
        let touched =
            peer.map_or(Touched::by(0, true), |peer| Touched::by(peer.id(), peer.hello.is_bus));
        let mut batch = Batch {
            outlet: Outlet {
                vpn,
                routes,
                now,
                source: touched.connection,
                touched,
                to_ask: Vec::new(),
            },
            peer,
            pause,
            scratch: &mut scratch,
            finder: vpn.caches().finder(),
            nodes: Nodes::new(),
            cache: None,
            rights: peer.map(|peer| peer.owner.account.rights.load()),
            deciding_len: 0,
            has_readers: false,
            has_run_takers: false,
            run_messages: 0,
            messages: 0,
            bytes: 0,
        };
        let result = publish(&mut batch);
        batch.finish();
        let Scratch { run, packed, spare, made, .. } = &*scratch;
        let buffers = [run, packed, spare, &made.payloads, &made.packed];
        if buffers.iter().all(|buffer| buffer.capacity() <= KEPT_SCRATCH) {
            SCRATCH.set(Some(scratch));
        }
        result
    }

    fn finish(mut self) {
        self.flush(false);
        for (subject, why) in std::mem::take(&mut self.outlet.to_ask) {
            self.ask_for_recap(&subject, why);
        }
        if self.messages > 0 {
            self.outlet.vpn.monitor().add(Counter::MessagesIn, self.messages);
            self.outlet.vpn.monitor().add(Counter::BytesIn, self.bytes);
        }
        self.pause.sessions.extend(self.outlet.touched.to_wait_for.drain(..).map(|(_, s)| s));
    }

    /// Whether the batch should end here, so that its connection can wait.
    #[inline]
    pub fn must_wait(&self) -> bool {
        !self.outlet.touched.to_wait_for.is_empty()
            || self.pause.journal
            || self.pause.request.is_some()
    }

    pub(super) fn is_trusted(&self) -> bool {
        self.peer.is_none_or(|peer| peer.hello.is_bus)
    }

    pub(super) fn may_hear(&self, subject: &[u8]) -> bool {
        self.rights.as_ref().is_none_or(|rights| rights.may_hear(subject))
    }

    /// Says which subject is likely to be published next, so that its image is found sooner.
    #[inline(always)]
    pub fn expect<'s>(&self, subject: impl FnOnce() -> Option<&'s [u8]>) {
        if let Some(number) = self.cache
            && let Some(subject) = subject()
        {
            self.outlet.vpn.caches().all[number].expect(subject);
        }
    }

    /// Publishes a message, or carries out the request that it is. The listener has checked its size.
    #[inline(always)]
    pub fn publish(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        self.messages += 1;
        self.bytes += message.payload.len() as u64;
        // Most messages need nothing but their route, and no copy of them is made on this way.
        let is_bare = message.headers.is_empty() && message.reply.is_empty();
        if is_bare && !message.subject.starts_with(b"$") && self.route(message.subject).is_ok() {
            self.pass_on(message, Instructions::NONE);
            return Ok(());
        }
        self.publish_any(message)
    }

    #[inline(never)]
    fn publish_any(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        self.try_publish(message).inspect_err(|refusal| {
            if let Some(peer) = self.peer {
                self.outlet.vpn.count_refusal(peer, message.subject, refusal);
                self.answer_if_persistent(message, refusal);
            }
        })
    }

    fn try_publish(&mut self, message: Message<'_>) -> Result<(), Refusal> {
        let instructions = Instructions::read(message.headers, self.is_trusted())?;
        if !message.reply.is_empty() {
            check_reply(message.reply)?;
        }
        if let Some(reserved) = Reserved::of(message.subject) {
            return self.request(reserved, message);
        }
        self.route(message.subject)?;
        if instructions.persistent {
            self.publish_persistent(message, instructions);
            return Ok(());
        }
        if !message.reply.is_empty() {
            self.check_responders(message);
        }
        self.pass_on(message, instructions);
        Ok(())
    }

    /// Gives a message to the cache and to the sessions that read it, and adds it to the run.
    /// Returns false if a session turned a persistent message away.
    #[inline(always)]
    pub(super) fn pass_on(&mut self, message: Message<'_>, instructions: Instructions) -> bool {
        let mut accepted = true;
        if self.cache.is_some() || self.has_readers {
            accepted = self.ingest(&message, instructions);
        }
        if self.has_run_takers {
            let size = self.outlet.vpn.run_size;
            if instructions.persistent || self.scratch.run.len() + message.record_len() > size {
                self.flush(false);
            }
            Record::live(message).put(&mut self.scratch.run);
            self.run_messages += 1;
            if instructions.persistent || self.pause.careful || self.scratch.run.len() >= size {
                accepted &= self.flush(instructions.persistent);
            }
        }
        accepted
    }

    /// Checks a subject that is not the broker's own, and finds its subscriptions and its cache.
    #[inline(always)]
    fn route(&mut self, subject: &[u8]) -> Result<(), Refusal> {
        let last = &self.scratch.subject;
        if short::equal(subject, last) && !subject.is_empty() {
            return Ok(());
        }
        if !subject::is_literal(subject) {
            return Err(Refusal::BadSubject);
        }
        if self.rights.as_ref().is_some_and(|rights| !rights.may_publish(subject)) {
            return Err(Refusal::NotPermitted);
        }
        let len = self.deciding_len;
        if len >= last.len().min(subject.len()) || !short::equal(&subject[..len], &last[..len]) {
            self.find_route(subject);
        }
        Ok(())
    }

    #[inline(never)]
    fn find_route(&mut self, subject: &[u8]) {
        // The next subject usually has the same subscribers, and then the run goes on.
        let (subscriptions, mut known, mut same) =
            (&self.outlet.routes.subscriptions, self.nodes.iter(), true);
        let for_nodes = subscriptions.matches(subject, &mut |node| {
            same &= known.next().is_some_and(|known| std::ptr::eq(*known, node))
        });
        if !same || known.next().is_some() {
            let mut nodes = Nodes::new();
            subscriptions.matches(subject, &mut |node| nodes.push(node));
            self.set_nodes(nodes);
        }
        let (cache, for_cache) = self.finder.find_with_deciding_len(subject);
        (self.cache, self.deciding_len) = (cache, for_nodes.max(for_cache));
        self.scratch.subject.clear();
        short::append(&mut self.scratch.subject, subject);
    }

    fn set_nodes(&mut self, nodes: Nodes<'a>) {
        self.flush(false);
        self.has_readers = nodes.iter().any(|node| !node.reading.is_empty());
        self.has_run_takers = nodes.iter().any(|n| !n.unread.is_empty() || !n.grouped.is_empty());
        self.nodes = nodes;
    }

    /// Publishes on one of the broker's own subjects, which a bare wildcard does not match.
    pub fn announce(&mut self, message: Message<'_>) {
        let mut nodes = Nodes::new();
        self.outlet
            .routes
            .subscriptions
            .matches_by_name(message.subject, &mut |node| nodes.push(node));
        self.set_nodes(nodes);
        self.cache = None;
        self.scratch.subject.clear();
        self.pass_on(message, Instructions::NONE);
        self.flush(false);
    }

    /// Hands the run to its sessions. Returns false if one of them turned some of it away.
    pub(super) fn flush(&mut self, persistent: bool) -> bool {
        let messages = std::mem::take(&mut self.run_messages);
        if messages == 0 {
            return true;
        }
        let buffer = &mut self.scratch.run;
        let shared = (buffer.len() >= SHARE_FROM && !persistent).then(|| take_bytes(buffer));
        let records = shared.as_deref().unwrap_or(buffer);
        let run = Run { records, shared: shared.as_ref(), messages, persistent };
        let accepted = self.outlet.deliver(&self.nodes, &run);
        buffer.clear();
        self.pause.careful &= !self.outlet.touched.to_wait_for.is_empty();
        accepted
    }
}

/// Empties `buffer`, copying only if that saves holding on to much unused memory.
fn take_bytes(buffer: &mut Vec<u8>) -> Bytes {
    if buffer.len() < buffer.capacity() / 4 * 3 {
        return Bytes::copy_from_slice(buffer);
    }
    let capacity = buffer.capacity().min(KEPT_SCRATCH);
    std::mem::replace(buffer, Vec::with_capacity(capacity)).into()
}

/// A responder publishes to the reply subject, so it must not be tricked into a request.
fn check_reply(reply: &[u8]) -> Result<(), Refusal> {
    match Reserved::of(reply) {
        Some(_) => Err(Refusal::ReservedSubject),
        None if subject::is_literal(reply) => Ok(()),
        None => Err(Refusal::BadSubject),
    }
}

impl Outlet<'_> {
    fn deliver(&mut self, nodes: &[&Node], run: &Run<'_>) -> bool {
        let (publisher, mut accepted) = (self.touched.connection, true);
        for subscription in nodes.iter().flat_map(|node| node.unread.values()) {
            if subscription.is_selective() {
                for record in Records(run.records) {
                    if subscription.wants(record.message.subject, publisher) {
                        accepted &= self.deliver_one(subscription, record, run.persistent);
                    }
                }
            } else if !subscription.is_echo(publisher) {
                subscription.count(run.messages);
                accepted &= subscription.session.push_run(
                    &subscription.tag,
                    run,
                    &mut self.touched,
                    self.now,
                );
            }
        }
        if nodes.iter().any(|node| !node.grouped.is_empty()) {
            accepted &= self.deliver_to_groups(nodes, run);
        }
        accepted
    }

    /// Each message goes to one member of each queue group.
    fn deliver_to_groups(&mut self, nodes: &[&Node], run: &Run<'_>) -> bool {
        let mut members: SmallVec<[_; 16]> =
            nodes.iter().flat_map(|node| node.grouped.values()).collect();
        members.sort_unstable_by(|a, b| a.group.cmp(&b.group));
        let (publisher, mut accepted) = (self.touched.connection, true);
        for record in Records(run.records) {
            for group in members.chunk_by(|a, b| a.group == b.group) {
                let (before, from) = group.split_at(fastrand::usize(..group.len()));
                let mut in_turn = from.iter().chain(before);
                if let Some(member) = in_turn.find(|m| m.wants(record.message.subject, publisher)) {
                    accepted &= self.deliver_one(member, record, run.persistent);
                }
            }
        }
        accepted
    }

    fn deliver_one(&mut self, to: &Subscription, record: Record<'_>, persistent: bool) -> bool {
        !to.count(1) || to.session.push(&to.tag, record, persistent, &mut self.touched, self.now)
    }
}
