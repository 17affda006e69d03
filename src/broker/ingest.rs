//! Changing the cache and telling the sessions that depend on it, under one hold of a shard's lock.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::batch::{Batch, Nodes, Outlet};
use super::headers::Instructions;
use super::monitor::Counter;
use super::record::Message;
use super::routes::Node;
use super::session::{Cached, Change, Renderings};
use super::{Refusal, Vpn};
use crate::cache::{
    Cache, Decoded, Effect, Image, Locked, Outcome, Position, Problem, Reason, SavedImage, Source,
    Step,
};
use crate::market::Encoding;
use crate::{clock, subject};

/// One image's place, with its shard locked.
pub struct Place<'l, 'c> {
    pub cache_number: usize,
    pub locked: &'l mut Locked<'c>,
    pub slot: usize,
}

/// How a saved image is put into the cache.
#[derive(Clone, Copy, Debug)]
pub struct Import {
    /// Marks it suspect, unless it already is.
    pub mark: Option<Reason>,
    /// Whether it takes the place of an image that is there.
    pub replace: bool,
}

impl Batch<'_> {
    /// Returns false if a session turned the message away.
    #[inline(never)]
    pub(super) fn ingest(&mut self, message: &Message<'_>, instructions: Instructions) -> bool {
        let Self { outlet, scratch, nodes, .. } = self;
        let (vpn, subject, now) = (outlet.vpn, message.subject, outlet.now);
        let change = |dictionary, cached| Change {
            subject,
            message: Some(*message),
            decoded: None,
            dictionary,
            persistent: instructions.persistent,
            journal_position: 0,
            cached,
            now,
        };
        let Some(number) = self.cache else {
            let change = change(&vpn.shared.dictionary, None);
            return outlet.offer_unread(nodes, change, &mut scratch.packed, &mut scratch.made);
        };
        let cache = &vpn.caches().all[number];
        let (sought, version) = (cache.seek(subject), instructions.payload_version);
        let (read, decision) = cache.read(subject, message.payload, version, &mut scratch.packed);
        let (mut locked, slot) = cache.lock_sought(sought);
        let encoding = slot.and_then(|slot| locked.image(slot)?.encoding());
        let source = Source { publisher: outlet.source, now };
        let outcome = locked.apply(slot, &read, decision, source, &mut scratch.spare);
        let routine = outcome.effect == Effect::Merged && outcome.problem.is_none();
        if !routine || outcome.suspect_before != outcome.suspect_after {
            outlet.follow_up(&mut locked, subject, &outcome, &mut scratch.made);
        }
        if !self.has_readers {
            return true;
        }
        let change = change(read.dictionary, Some(cached(number, &locked, &outcome, encoding)));
        match &read.decoded {
            Err(None) => outlet.offer_unread(nodes, change, &mut scratch.spare, &mut scratch.made),
            decoded => {
                let change = Change { decoded: decoded.as_ref().ok(), ..change };
                outlet.offer(nodes, change, &mut scratch.made)
            }
        }
    }

    /// Marks an image suspect, and tells those who hold it.
    pub fn mark(&mut self, place: Place<'_, '_>, reason: Reason) {
        let before = place.locked.image(place.slot).and_then(Image::suspicion);
        place.locked.change(place.slot, |image| image.suspect(reason));
        if before.is_none() {
            self.tell(place, Effect::Withheld, before);
        }
    }

    /// Removes an image, and tells those who hold it.
    pub fn remove(&mut self, place: Place<'_, '_>) {
        self.tell(place, Effect::Removed, None);
    }

    /// Carries out and passes on a change that no message made.
    pub(super) fn tell(
        &mut self,
        place: Place<'_, '_>,
        effect: Effect,
        suspect_before: Option<Reason>,
    ) {
        let Place { cache_number, locked, slot } = place;
        let Some(image) = locked.image(slot) else { return };
        let (subject, encoding) = (image.subject().to_vec(), image.encoding());
        let mut outcome = Outcome::new(effect, Some(slot), suspect_before);
        match effect {
            Effect::Removed => locked.remove(slot),
            _ => outcome.suspect_after = image.suspicion(),
        }
        let (outlet, made) = (&mut self.outlet, &mut self.scratch.made);
        outlet.follow_up(locked, &subject, &outcome, made);
        let mut nodes = Nodes::new();
        outlet.routes.subscriptions.matches(&subject, &mut |node| nodes.push(node));
        let change = Change {
            subject: &subject,
            message: None,
            decoded: None,
            dictionary: locked.cache.dictionary(&subject),
            persistent: false,
            journal_position: 0,
            cached: Some(cached(cache_number, locked, &outcome, encoding)),
            now: outlet.now,
        };
        outlet.offer(&nodes, change, made);
    }

    /// Puts a saved image into the cache that holds its subject. Returns whether it was taken.
    pub fn import(&mut self, saved: &SavedImage<'_>, how: Import) -> Result<bool, Refusal> {
        let Some(cache_number) = self.finder.find(saved.subject) else { return Ok(false) };
        let (vpn, now) = (self.outlet.vpn, self.outlet.now);
        let cache = &vpn.caches().all[cache_number];
        let refusal = |problem: Problem| match problem.limit() {
            Some(limit) => Refusal::Limit(limit),
            None => Refusal::BadRequest(problem.to_string()),
        };
        let mut image = saved.rebuild(cache, now).map_err(refusal)?;
        how.mark.into_iter().for_each(|reason| image.suspect(reason));
        let (mut locked, slot) = cache.lock(saved.subject);
        if slot.is_some() && !how.replace {
            return Ok(false);
        }
        // A new image says in its headers that it is suspect, so that is no event.
        let before = slot.map_or(image.suspicion(), |slot| locked.image(slot)?.suspicion());
        let slot = locked.put(slot, image).map_err(refusal)?;
        self.tell(Place { cache_number, locked: &mut locked, slot }, Effect::Begun, before);
        Ok(true)
    }
}

fn cached<'a>(
    number: usize,
    locked: &'a Locked<'_>,
    outcome: &'a Outcome,
    encoding: Option<Encoding>,
) -> Cached<'a> {
    Cached {
        cache: locked.cache,
        outcome,
        position: outcome.slot.map(|slot| Position::of(number, locked, slot)),
        image: outcome.slot.and_then(|slot| locked.image(slot)),
        encoding,
    }
}

impl Outlet<'_> {
    /// [`Self::offer`] for a message that no cache has read, which is read only if it has to be.
    fn offer_unread(
        &mut self,
        nodes: &[&Node],
        change: Change<'_>,
        packed: &mut Vec<u8>,
        made: &mut Renderings,
    ) -> bool {
        let mut options =
            nodes.iter().flat_map(|n| n.reading.values()).flat_map(|s| &s.session.options);
        let message = change.message.filter(|_| options.any(|options| options.reads_fields()));
        let decoded =
            message.and_then(|m| Decoded::read(m.payload, change.dictionary, packed).ok());
        self.offer(nodes, Change { decoded: decoded.as_ref(), ..change }, made)
    }

    fn offer(&mut self, nodes: &[&Node], mut change: Change<'_>, made: &mut Renderings) -> bool {
        change.journal_position = self.vpn.durables.last_position.load(Relaxed);
        made.clear();
        let mut accepted = true;
        for subscription in nodes.iter().flat_map(|node| node.reading.values()) {
            if subscription.wants(change.subject, self.touched.connection) {
                accepted &= subscription.session.offer(&change, made, &mut self.touched);
            }
        }
        accepted
    }

    /// The counters, events, recap requests and waiting replies that a change calls for.
    #[cold]
    fn follow_up(
        &mut self,
        locked: &mut Locked<'_>,
        subject: &[u8],
        outcome: &Outcome,
        made: &mut Renderings,
    ) {
        if let Some(problem) = outcome.problem {
            self.report(subject, problem, outcome.effect);
        }
        let Some(slot) = outcome.slot.filter(|_| outcome.effect != Effect::Removed) else { return };
        let (monitor, name) = (self.vpn.monitor(), subject::text(subject));
        match (outcome.suspect_before, outcome.suspect_after) {
            // The rest of a message in parts is on its way, and is asked for only if it stays away.
            (None, Some(Reason::Incomplete)) => locked.note_asked(slot, self.now, false),
            (None, Some(reason)) => {
                monitor.add(Counter::TurnedSuspect, 1);
                monitor.raise("suspect", || json!({"subject": name, "reason": reason.name()}));
                locked.note_asked(slot, self.now, false);
                self.to_ask.push((subject.into(), reason.name()));
            }
            (Some(reason), None) if reason != Reason::Incomplete => {
                monitor.raise("ok", || json!({"subject": name}))
            }
            _ => {}
        }
        if outcome.effect != Effect::Withheld && outcome.suspect_after != Some(Reason::Incomplete) {
            self.answer_waiting(locked, slot, made);
        }
    }

    fn report(&mut self, subject: &[u8], problem: Problem, effect: Effect) {
        let monitor = self.vpn.monitor();
        if matches!(effect, Effect::Withheld | Effect::Passed) {
            monitor.add(Counter::Discarded, 1);
        }
        match problem {
            Problem::Unreadable(_) => monitor.add(Counter::Unreadable, 1),
            Problem::NoImage if self.routes.subscriptions.has_name(b"$RECAP") => {
                self.to_ask.push((subject.into(), "no-data"));
            }
            _ => {}
        }
        let detail = || json!({"subject": subject::text(subject), "problem": problem.to_string()});
        match problem.limit() {
            Some(limit) => monitor.limit(limit, detail),
            None => monitor.raise("plugin", detail),
        }
    }
}

impl Vpn {
    /// Passes the images of one step from `from` to `act`. Returns where the next step starts.
    pub fn step_through(
        &self,
        from: Position,
        now: clock::Millis,
        mut act: impl FnMut(&mut Batch<'_>, Place<'_, '_>),
    ) -> Option<Position> {
        self.maintain(now, |batch| {
            let Step { cache_number, mut locked, slots, next } = self.caches().step(from)?;
            for slot in slots {
                if locked.image(slot).is_some() {
                    act(batch, Place { cache_number, locked: &mut locked, slot });
                }
            }
            Some(next)
        })
    }

    /// Passes each image that `wanted` picks to `act`, and returns how many there were.
    pub fn act_on_images(
        &self,
        wanted: impl Fn(&Cache, &Image) -> bool,
        mut act: impl FnMut(&mut Batch<'_>, Place<'_, '_>),
    ) -> u64 {
        let (mut position, mut count) = (Some(Position::default()), 0);
        while let Some(from) = position {
            position = self.step_through(from, clock::now(), |batch, place| {
                if place
                    .locked
                    .image(place.slot)
                    .is_some_and(|image| wanted(place.locked.cache, image))
                {
                    count += 1;
                    act(batch, place);
                }
            });
        }
        count
    }

    /// Marks suspect each image that `wanted` picks. This walks every cache.
    pub fn mark_suspect(&self, reason: Reason, wanted: impl Fn(&Cache, &Image) -> bool) -> u64 {
        self.act_on_images(wanted, |batch, place| batch.mark(place, reason))
    }

    /// Appends the records of the images that `wanted` picks, from `from` until there are about
    /// `bytes`. Returns how many, and where to go on.
    pub fn export(
        &self,
        from: Position,
        bytes: usize,
        wanted: impl Fn(&Cache, &Image) -> bool,
        records: &mut Vec<u8>,
    ) -> (u64, Option<Position>) {
        let (mut count, mut packed) = (0, Vec::new());
        let next = self.caches().walk(from, |cache, image| {
            if wanted(cache, image) {
                image.save(cache.dictionary(image.subject()), &mut packed, records);
                count += 1;
            }
            records.len() < bytes
        });
        (count, next)
    }
}
