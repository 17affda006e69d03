//! Work that a client causes and that may be too long to do at once. It is done a little at a time,
//! with no lock held in between.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::monitor::Counter;
use super::outbox::Touched;
use super::picture::Renderings;
use super::router::{LockedImage, Routing, Subscription};
use super::work::Work;
use crate::cache::{Image, Position, Reason, Serving, Step};
use crate::clock::Millis;
use crate::subject;

/// Routes removed under one hold of their lock.
pub const ROUTES_AT_ONCE: usize = 256;

/// A publisher that can no longer be relied on to keep its images right.
pub struct Departure {
    /// Whose images they are, as they remember it. `None` is anyone's.
    pub publisher: Option<u64>,
    /// With none, no image is marked, but the publisher stops counting as a line of any subject.
    pub patterns: Vec<Box<[u8]>>,
    pub reason: Reason,
    /// Only images of the cache with this number.
    pub cache: Option<usize>,
    /// Only images that have had no message after this time.
    pub last_heard: Option<Millis>,
}

impl Departure {
    fn concerns(&self, cache: usize, image: &Image) -> bool {
        !self.patterns.is_empty() && self.ends_line(cache, image.subject(), image.updated)
    }

    /// Whether the publisher no longer feeds a subject on which it was last heard at `heard`.
    fn ends_line(&self, cache: usize, subject: &[u8], heard: Millis) -> bool {
        let covers = |pattern: &[u8]| subject::covers(pattern, subject);
        self.cache.is_none_or(|only| only == cache)
            && self.last_heard.is_none_or(|last| heard <= last)
            && (self.patterns.is_empty() || self.patterns.iter().any(|pattern| covers(pattern)))
    }
}

type Departures = HashMap<Option<u64>, Vec<Departure>>;
type OldRoutes = Box<dyn Iterator<Item = Arc<Subscription>> + Send>;

#[derive(Default)]
pub struct Chores {
    old_routes: Mutex<VecDeque<OldRoutes>>,
    /// They wait for the next walk of the caches, which serves them all.
    departures: Mutex<Departures>,
    walk: Mutex<Option<(Position, Departures)>>,
}

impl Chores {
    /// Their sessions must be gone already, so that nothing more reaches them meanwhile.
    pub fn remove_routes(&self, routes: impl Iterator<Item = Arc<Subscription>> + Send + 'static) {
        self.old_routes.lock().push_back(Box::new(routes));
    }

    pub fn mark(&self, departure: Departure) {
        self.departures.lock().entry(departure.publisher).or_default().push(departure);
    }

    /// Does a turn's worth. Returns whether more could be done at once.
    pub fn do_some(&self, routing: &Routing, now: Millis) -> bool {
        self.mark_some(routing, now) | self.remove_some_routes(routing) | answer_some(routing)
    }

    pub fn remove_some_routes(&self, routing: &Routing) -> bool {
        let mut old = Vec::new();
        {
            let mut lists = self.old_routes.lock();
            while let Some(list) = lists.front_mut().filter(|_| old.len() < ROUTES_AT_ONCE) {
                match list.next() {
                    Some(subscription) => old.push(subscription),
                    None => _ = lists.pop_front(),
                }
            }
        }
        if !old.is_empty() {
            let mut routes = routing.routes.write();
            old.iter().for_each(|subscription| routes.remove(subscription));
        }
        old.len() == ROUTES_AT_ONCE
    }

    pub fn mark_some(&self, routing: &Routing, now: Millis) -> bool {
        let mut walk = self.walk.lock();
        let mut work = Work::default();
        while !work.is_enough() {
            let (from, departures) = match walk.take() {
                Some(walk) => walk,
                None => (Position::default(), std::mem::take(&mut *self.departures.lock())),
            };
            if departures.is_empty() {
                return false;
            }
            let next = step_through(routing, from, now, &mut work, |router, at| {
                if at.locked.cache.settings.arbitrate {
                    let Some(image) = at.locked.image(at.slot) else { return };
                    let subject = image.subject().to_vec();
                    at.locked.lose_lines(at.slot, |publisher, heard| {
                        let mut its = departures.get(&Some(publisher)).into_iter().flatten();
                        its.any(|gone| gone.ends_line(at.cache_number, &subject, heard))
                    });
                }
                let Some(image) = at.locked.image(at.slot) else { return };
                let theirs = [Some(image.publisher), None].map(|whose| departures.get(&whose));
                let mut theirs = theirs.into_iter().flatten().flatten();
                if let Some(gone) = theirs.find(|gone| gone.concerns(at.cache_number, image)) {
                    router.mark(at, gone.reason);
                }
            });
            *walk = next.map(|next| (next, departures));
        }
        true
    }
}

/// Passes the images of one step from `from` to `act`, for as long as one turn lasts, and adds that
/// to `work`. Returns where the next step starts, or `None` at the end.
pub fn step_through(
    routing: &Routing,
    from: Position,
    now: Millis,
    work: &mut Work,
    mut act: impl FnMut(&mut super::router::Router<'_>, LockedImage<'_, '_>),
) -> Option<Position> {
    let mut touched = Touched::by_broker();
    touched.now = now;
    let (next, touched) = routing.run(&routing.routes.read(), touched, |router| {
        let Step { cache_number, mut locked, slots, next } = routing.shared.caches.step(from)?;
        router.fanout.touched.work.add_lookups(8 + slots.len());
        for slot in slots {
            if router.fanout.touched.work.is_enough() {
                return Some(Position::of(cache_number, &locked, slot));
            } else if locked.image(slot).is_some() {
                act(router, LockedImage { cache_number, locked: &mut locked, slot });
            }
        }
        Some(next)
    });
    work.add(touched.work);
    next
}

/// Answers the `$GET`s whose wait for an image is over, as fast as the disk can take the answers.
fn answer_some(routing: &Routing) -> bool {
    let shared = &routing.shared;
    let mut touched = Touched::by_broker();
    let mut made = Renderings::default();
    while !touched.work.is_enough() {
        let has_room = !shared.memory.waits_for_disk();
        let Some(waiter) = has_room.then(|| routing.recaps.next_to_answer()).flatten() else {
            return false;
        };
        let cache = shared.caches.holding(&waiter.subject).filter(|_| waiter.has_image);
        let found = cache.map(|cache| cache.lock(&waiter.subject));
        let image =
            found.as_ref().and_then(|(locked, slot)| Some((locked.cache, locked.image((*slot)?)?)));
        let Some((cache, image)) = image else {
            shared.monitor.add(Counter::CacheMisses, 1);
            waiter.reply.send_no_data(&waiter.subject, &mut touched);
            continue;
        };
        shared.monitor.add(Counter::CacheHits, 1);
        let how = Serving { format: waiter.format, as_recap: false };
        let served = made.image_in(waiter.view.as_deref(), cache, image, how);
        waiter.reply.send_in(served.message.headers, served.message.payload, &mut touched);
        touched.work.add_rendered(std::mem::take(&mut made.bytes_made));
    }
    true
}
