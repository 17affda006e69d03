//! What the broker asks of a VPN's link to other nodes, and what only that link asks of the broker.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::access::Account;
use super::durable::Answer;
use super::headers::Instructions;
use super::order::{Head, Order, Published, Verdict};
use super::outbound::Carrier;
use super::record::Message;
use super::report::{BusState, Health, InstanceReport};
use super::router::{LockedImage, ReplyPath, Router, ordering};
use crate::cache::{Decision, Effect, Image, Problem, Reason, Source};
use crate::clock::Nanos;

pub trait Remote: Carrier {
    /// Offers a local client's `$GET` or `$CACHE` request. Returns true if the link will see to the
    /// replies. It runs on a routing thread with the routes locked, so it may only queue the work.
    fn take_request(
        &self,
        request: &Message<'_>,
        account: &Arc<Account>,
        reply: &ReplyPath,
    ) -> bool;

    /// Has `answer` wait for the other nodes that take `subject` to say how many of their durables
    /// have stored its message. Returns the number of that question, unless there is nobody to ask.
    fn ask_peers(&self, subject: &[u8], answer: &Arc<Answer>) -> Option<u64>;

    /// Joins a queue group on the bus, until what this returns is dropped. `None` if the bus carries
    /// nothing of `pattern`.
    fn join_group(&self, pattern: &[u8], group: &[u8]) -> Option<Box<dyn Send + Sync>>;

    /// Returns once the bus knows of the groups that have been joined, or does not say so in time.
    fn groups_joined(&self) -> BoxFuture<'_, ()>;

    /// A local client has subscribed to recap requests, so its disconnection would matter.
    fn note_recap_listener(&self);

    /// Has the other nodes remove the images of `patterns` from before `now`. It waits for the disk.
    fn share_deletion(&self, patterns: &[String], now: Nanos);

    fn health(&self) -> Health;

    fn state(&self) -> BusState;

    /// Every instance that is known, this node's included.
    fn instances(&self) -> Vec<InstanceReport>;
}

/// Who published a message that the bus carries, and when.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// What images remember: another node, or a connection to this one.
    pub publisher: u64,
    /// The connection, on whichever node.
    pub line: u64,
    pub published: Published,
}

/// A peer's image, and what it takes to bring it up to date.
pub struct Adoption<'a> {
    pub cache_number: usize,
    pub image: Image,
    pub head: Head,
    /// The peer may have missed messages until then.
    pub blind_until: Nanos,
    /// The messages since, or `None` for one that could not be carried or read. Plain subscribers
    /// have had them already.
    pub later: Vec<(Arrival, Option<Message<'a>>)>,
    /// Whether `later` is known to begin just where the image ends.
    pub is_continuous: bool,
}

impl Adoption<'_> {
    /// Puts the image in place of one that is suspect or absent, and tells those who hold it.
    pub fn carry_out(self, router: &mut Router<'_>, order: &Order) -> Result<(), Problem> {
        let Self { cache_number, image, mut head, blind_until, later, mut is_continuous } = self;
        let cache = &router.routing.shared.caches.all[cache_number];
        let subject = image.subject().to_vec();
        let (mut locked, slot) = cache.lock(&subject);
        let before = slot.and_then(|slot| locked.image(slot)).map(Image::suspicion);
        if before == Some(None) {
            return Ok(());
        }
        router.trace_replacement(&subject, &mut locked, slot);
        let mut slot = Some(locked.put(slot, image)?);
        let peers_head = head;
        for (Arrival { publisher, published, .. }, message) in later {
            let Some(Message { headers, payload, .. }) = message else {
                is_continuous = false;
                continue;
            };
            let source = Source { publisher, now: router.now() };
            let scratch = &mut *router.scratch;
            let version = Instructions::read(headers, true).map_or(2, |i| i.payload_version);
            let (read, decision) = cache.read(&subject, payload, version, &mut scratch.packed);
            if cache.settings.arbitrate && locked.has_reached(slot, &read) {
                // An update is another line's copy. An image may instead have restarted the numbers.
                is_continuous &= decision == Decision::Merge;
                continue;
            }
            let verdict = match ordering::shape(cache, &read, decision) {
                Some(_) if order.was_deleted_since(&subject, &published) => Verdict::Superseded,
                Some(shape) => order.place(&subject, &mut head, (&published, shape), blind_until),
                None => Verdict::InOrder,
            };
            let outcome = ordering::obey(verdict, decision, (&mut locked, slot), |locked| {
                locked.apply(slot, &read, decision, source, &mut scratch.spare)
            });
            slot = outcome.slot.filter(|_| outcome.effect != Effect::Removed);
        }
        let image = slot.and_then(|slot| locked.image(slot));
        let is_good = image.is_some_and(|image| image.suspicion().is_none());
        let seq = image.and_then(Image::seq);
        order.with_head(&subject, |own| {
            if own.is_ahead_of(&head) {
                // This node has had a later image, from a node that the peer did not hear in time.
                is_continuous = false;
                return;
            }
            // The peer may have held a message back for another line, and so left it out.
            is_continuous &= !peers_head.is_numbered_above(seq) && !own.is_numbered_above(seq);
            if !is_good || !is_continuous {
                head.remember(own);
            }
            *own = head;
        });
        let Some(slot) = slot else { return Ok(()) };
        if !is_continuous {
            locked.change(slot, |image| image.suspect(Reason::BusLoss));
        }
        // A new image says in its headers that it is suspect, so that is no event.
        let before = before.unwrap_or_else(|| locked.image(slot)?.suspicion());
        router.tell(LockedImage { cache_number, locked: &mut locked, slot }, Effect::Begun, before);
        Ok(())
    }
}
