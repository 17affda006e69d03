//! What the broker asks of a VPN's link to other nodes, and what only that link asks of the broker.

use std::sync::Arc;

use super::headers::Instructions;
use super::ingest::Place;
use super::report::{EventReport, Health, InstanceReport};
use super::requests::Reserved;
use super::{Account, Batch, Message, ReplyPath, Vpn};
use crate::cache::{Effect, Image, Problem, Reason, Source};
use crate::clock::{self, Millis};

pub trait Remote: Send + Sync {
    /// Offers a local client's `$GET` or `$CACHE` request. Returns true if the link will see to the
    /// replies. It runs on a routing thread with the routes locked, so it may only queue the work.
    fn take_request(
        &self,
        request: &Message<'_>,
        account: &Arc<Account>,
        reply: &ReplyPath,
    ) -> bool;

    /// A local client has subscribed to recap requests, so its disconnection would matter.
    fn note_recap_listener(&self);

    fn health(&self) -> Health;

    /// Every instance that is known, this node's included.
    fn instances(&self) -> Vec<InstanceReport>;

    /// The other nodes' latest events.
    fn events(&self) -> Vec<EventReport>;
}

/// Whether `subject` is one of the broker's own, and so never an ordinary message's.
pub fn is_reserved(subject: &[u8]) -> bool {
    Reserved::of(subject).is_some()
}

/// A peer's image, and what it takes to bring it up to date.
pub struct Adoption<'a> {
    pub cache_number: usize,
    pub image: Image,
    /// The messages since, each with its publisher. Plain subscribers have had them already.
    pub later: Vec<(u64, Message<'a>)>,
    /// Whether `later` is known to begin just where the image ends.
    pub continuous: bool,
}

impl Batch<'_> {
    /// Has images remember `publisher` for the messages that follow, in place of the connection.
    pub fn publish_as(&mut self, publisher: u64) {
        self.outlet.source = publisher;
    }

    /// Puts a peer's image in place of one that is suspect or absent, and tells those who hold it.
    pub fn adopt(&mut self, adoption: Adoption<'_>) -> Result<(), Problem> {
        let Adoption { cache_number, mut image, later, continuous } = adoption;
        let (cache, now) = (&self.outlet.vpn.caches().all[cache_number], self.outlet.now);
        let (mut locked, slot) = cache.lock(image.subject());
        let before = slot.and_then(|slot| locked.image(slot)).map(Image::suspicion);
        if before == Some(None) {
            return Ok(());
        }
        if !continuous {
            image.suspect(Reason::BusLoss);
        }
        let mut slot = Some(locked.put(slot, image)?);
        for (publisher, Message { subject, headers, payload, .. }) in later {
            let version = Instructions::read(headers, true).map_or(2, |i| i.payload_version);
            let (read, decision) = cache.read(subject, payload, version, &mut self.scratch.packed);
            let source = Source { publisher, now };
            let outcome = locked.apply(slot, &read, decision, source, &mut self.scratch.spare);
            slot = outcome.slot.filter(|_| outcome.effect != Effect::Removed);
        }
        let Some(slot) = slot else { return Ok(()) };
        if !continuous {
            locked.change(slot, |image| image.suspect(Reason::BusLoss));
        }
        // A new image says in its headers that it is suspect, so that is no event.
        let before = before.unwrap_or_else(|| locked.image(slot)?.suspicion());
        self.tell(Place { cache_number, locked: &mut locked, slot }, Effect::Begun, before);
        Ok(())
    }

    /// Marks a subject's image suspect if its last message came from `publisher`.
    pub fn mark_if_from(&mut self, subject: &[u8], publisher: u64, reason: Reason) {
        let Some(cache_number) = self.finder.find(subject) else { return };
        let (mut locked, slot) = self.outlet.vpn.caches().all[cache_number].lock(subject);
        let is_theirs =
            |&slot: &usize| locked.image(slot).is_some_and(|i| i.publisher == publisher);
        if let Some(slot) = slot.filter(is_theirs) {
            self.mark(Place { cache_number, locked: &mut locked, slot }, reason);
        }
    }
}

impl Vpn {
    /// Runs `first`, then `act` with its result, and lets no client publish from the start of the
    /// one to the end of the other. `first` may pull from a session, but must not publish.
    pub fn without_publishers<T, U>(
        &self,
        first: impl FnOnce() -> T,
        act: impl FnOnce(T, &mut Batch<'_>) -> U,
    ) -> U {
        let routes = self.routes.write();
        let found = first();
        Batch::run_with(self, &routes, None, &mut Default::default(), clock::now(), |batch| {
            act(found, batch)
        })
    }

    /// Has every suspect subject's publisher asked for a recap now, however often it was before.
    pub fn ask_afresh(&self, now: Millis) {
        self.recaps.listener_arrived(now);
    }
}
