//! What the broker asks of a VPN's link to other nodes, and what only that link asks of the broker.

use std::sync::Arc;

use super::access::Account;
use super::headers::Instructions;
use super::record::Message;
use super::report::{EventReport, Health, InstanceReport};
use super::router::{LockedImage, ReplyPath, Router};
use crate::cache::{Effect, Image, Problem, Reason, Source};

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

/// A peer's image, and what it takes to bring it up to date.
pub struct Adoption<'a> {
    pub cache_number: usize,
    pub image: Image,
    /// The messages since, each with its publisher. Plain subscribers have had them already.
    pub later: Vec<(u64, Message<'a>)>,
    /// Whether `later` is known to begin just where the image ends.
    pub continuous: bool,
}

impl Adoption<'_> {
    /// Puts the image in place of one that is suspect or absent, and tells those who hold it.
    pub fn carry_out(self, router: &mut Router<'_>) -> Result<(), Problem> {
        let Self { cache_number, mut image, later, continuous } = self;
        let cache = &router.routing.shared.caches.all[cache_number];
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
            let source = Source { publisher, now: router.now() };
            let version = Instructions::read(headers, true).map_or(2, |i| i.payload_version);
            let (read, decision) =
                cache.read(subject, payload, version, &mut router.scratch.packed);
            let outcome = locked.apply(slot, &read, decision, source, &mut router.scratch.spare);
            slot = outcome.slot.filter(|_| outcome.effect != Effect::Removed);
        }
        let Some(slot) = slot else { return Ok(()) };
        if !continuous {
            locked.change(slot, |image| image.suspect(Reason::BusLoss));
        }
        // A new image says in its headers that it is suspect, so that is no event.
        let before = before.unwrap_or_else(|| locked.image(slot)?.suspicion());
        router.tell(LockedImage { cache_number, locked: &mut locked, slot }, Effect::Begun, before);
        Ok(())
    }
}
