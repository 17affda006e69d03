//! Routing: a message changes the cache and reaches its sessions, under one hold of its shard's lock.

mod channel;
mod fanout;
mod lines;
pub mod ordering;
mod recaps;
mod recording;
mod reply;
mod routes;
mod subscription;
mod viewers;

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use serde_json::json;

pub use self::fanout::Audience;
pub use self::recaps::{Asked, Recaps};
pub use self::reply::ReplyPath;
pub use self::routes::Routes;
pub use self::subscription::{Group, Subscription, Way};

use self::fanout::Fanout;
use self::lines::Line;
use self::recording::Recorder;
use super::headers::Instructions;
use super::monitor::Counter;
use super::order::{Published, Shape, Verdict};
use super::outbound::Carrier;
use super::outbox::Touched;
use super::picture::{Cached, Change, Renderings, may_conflate};
use super::record::{Message, Record, RunBuffer};
use super::refusal::Refusal;
use super::reserved::RECAP_PREFIX;
use super::shared::Shared;
use crate::cache::{
    Decision, Decoded, Effect, Finder, Image, Locked, Outcome, Position, Problem, Reason,
    SavedImage, Source,
};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::market::dictionary::Dictionary;
use crate::market::header::MsgType;
use crate::{short, subject};

/// A scratch buffer that one large message has grown past this is not kept.
const KEPT_SCRATCH: usize = 1 << 20;

/// What the routers of one VPN work on.
pub struct Routing {
    pub shared: Arc<Shared>,
    /// Each batch holds them for reading, so nobody is publishing while they are locked for writing.
    pub routes: RwLock<Routes>,
    pub recaps: Recaps,
    /// The longest run, in bytes.
    pub run_size: usize,
    pub carrier: OnceLock<Arc<dyn Carrier>>,
}

/// One image's place, with its shard locked.
pub struct LockedImage<'l, 'c> {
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

/// Buffers that a thread reuses from batch to batch.
#[derive(Default)]
pub struct Scratch {
    /// The subject that the audience and the cache were last found for.
    subject: Vec<u8>,
    /// The subject that the wildcards and the cache were last looked up for.
    looked_up: Vec<u8>,
    pub packed: Vec<u8>,
    pub spare: Vec<u8>,
    pub made: Renderings,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<(Scratch, RunBuffer)>>> = const { Cell::new(None) };
}

/// Routes the messages of one read, or the changes of one step of the broker's own work.
pub struct Router<'a> {
    pub(super) routing: &'a Routing,
    pub(super) fanout: Fanout<'a>,
    pub(super) scratch: &'a mut Scratch,
    pub(super) finder: Finder,
    /// The cache that holds the subject that was last routed.
    cache: Option<usize>,
    /// Longer subjects that start with this many bytes of `Scratch::looked_up` match the same.
    deciding_len: usize,
    /// Whom images remember as their publisher.
    source: u64,
    pub(super) line: Line,
    /// When the message at hand was published, if the bus carries it.
    pub(super) published: Option<Published>,
    /// Subjects whose publishers are to be asked for a recap, and why.
    to_ask: Vec<(Box<[u8]>, &'static str)>,
    /// Some message has been shown to a cache.
    pub(super) has_fed: bool,
    recorder: Recorder,
}

impl Routing {
    /// Places a message that the bus carries in the order of its subject, whose shard must be locked.
    #[inline(never)]
    fn judge(
        &self,
        cache: usize,
        subject: &[u8],
        message: &mut Published,
        shape: Option<Shape>,
    ) -> Verdict {
        match (self.carrier.get(), shape) {
            (Some(carrier), Some(shape)) => carrier.order().judge(cache, subject, message, shape),
            _ => Verdict::InOrder,
        }
    }

    /// Runs `act` with a router on `routes`, which the caller has locked. Returns also what the
    /// publisher now owes: its writers are woken when that is dropped.
    #[inline]
    pub fn run<T>(
        &self,
        routes: &Routes,
        touched: Touched,
        act: impl FnOnce(&mut Router<'_>) -> T,
    ) -> (T, Touched) {
        let mut buffers = SCRATCH.take().unwrap_or_default();
        let (scratch, run) = &mut *buffers;
        scratch.subject.clear();
        scratch.looked_up.clear();
        let mut router = Router {
            routing: self,
            source: touched.publisher.connection,
            line: Line::of(touched.publisher.connection),
            published: None,
            fanout: Fanout::new(routes, touched, run, self.run_size),
            scratch,
            finder: self.shared.caches.finder(),
            cache: None,
            deciding_len: 0,
            to_ask: Vec::new(),
            has_fed: false,
            recorder: Recorder::default(),
        };
        let result = act(&mut router);
        let touched = router.finish();
        let (Scratch { packed, spare, made, .. }, run) = &mut *buffers;
        run.keep_at_most(KEPT_SCRATCH);
        let grown = [&*packed, &*spare, &made.payloads, &made.packed];
        if grown.iter().all(|buffer| buffer.capacity() <= KEPT_SCRATCH) {
            SCRATCH.set(Some(buffers));
        }
        (result, touched)
    }
}

impl<'a> Router<'a> {
    fn finish(mut self) -> Touched {
        for (subject, why) in std::mem::take(&mut self.to_ask) {
            self.ask_for_recap(&subject, why);
        }
        self.fanout.finish();
        self.fanout.touched
    }

    pub fn now(&self) -> Millis {
        self.fanout.touched.now
    }

    /// Has images remember `publisher` for the messages that follow, in place of the connection.
    /// They came from the connection `line`, on whichever node.
    pub fn publish_as(&mut self, publisher: u64, line: u64) {
        self.source = publisher;
        self.line.connection = line;
    }

    /// Says which subject is likely to be published next, so that its image and route are found sooner.
    #[inline(always)]
    pub fn expect<'s>(&self, subject: impl FnOnce() -> Option<&'s [u8]>) {
        if let Some(number) = self.cache
            && let Some(subject) = subject()
        {
            self.routing.shared.caches.all[number].expect(subject);
            self.fanout.routes.expect(subject);
        }
    }

    /// Whether [`Self::route`] was last called for this subject.
    #[inline(always)]
    pub(super) fn has_routed(&self, subject: &[u8]) -> bool {
        short::equal(subject, &self.scratch.subject) && !subject.is_empty()
    }

    /// Finds the subscriptions and the cache of a subject that is not the broker's own.
    #[inline(always)]
    pub(super) fn route(&mut self, subject: &[u8]) {
        let (len, last) = (self.deciding_len, &self.scratch.looked_up);
        if len >= last.len().min(subject.len()) || !short::equal(&subject[..len], &last[..len]) {
            self.look_up(subject);
        }
        self.fanout.find_subject(subject);
        self.scratch.subject.clear();
        short::append(&mut self.scratch.subject, subject);
    }

    #[inline(never)]
    fn look_up(&mut self, subject: &[u8]) {
        let for_patterns = self.fanout.find_patterns(subject);
        let (cache, for_cache) = self.finder.find_with_deciding_len(subject);
        self.cache = cache;
        self.deciding_len = for_patterns.max(for_cache);
        self.scratch.looked_up.clear();
        short::append(&mut self.scratch.looked_up, subject);
    }

    /// Gives a message that has been routed to the cache and to its sessions.
    /// Returns false if a session turned a persistent message away.
    #[inline(always)]
    pub(super) fn pass_on(&mut self, message: Message<'_>, instructions: Instructions) -> bool {
        let mut accepted = true;
        if self.cache.is_some() || self.fanout.audience.takes_changes() {
            accepted = self.ingest(&message, instructions);
            if self.line.has_held {
                self.release(message.subject);
            }
        }
        accepted & self.fanout.add_to_run(message, instructions.persistent)
    }

    /// Gives a message to one member of a queue group, as the bus has chosen this node for it.
    /// `publisher` is its connection if that is one of this node's. Returns false if none is left.
    pub fn give_to_group(
        &mut self,
        group: &[u8],
        message: Message<'_>,
        publisher: u64,
        persistent: bool,
    ) -> bool {
        let audience = Audience::of(self.fanout.routes, message.subject);
        let members: Vec<_> =
            audience.group_members().filter(|it| it.group_name() == group).collect();
        let member = fanout::pick(&members, message.subject, publisher);
        member.is_some_and(|member| {
            member.push(Record::live(message), persistent, &mut self.fanout.touched)
        })
    }

    /// Gives a message that has been routed to its sessions alone.
    pub(super) fn pass_on_uncached(&mut self, message: Message<'_>) {
        let cache = self.cache.take();
        self.pass_on(message, Instructions::NONE);
        self.cache = cache;
    }

    /// Publishes on one of the broker's own subjects.
    pub fn announce(&mut self, message: Message<'_>) {
        self.fanout.set_audience(Audience::of_reserved(self.fanout.routes, message.subject));
        self.cache = None;
        self.scratch.subject.clear();
        self.scratch.looked_up.clear();
        self.pass_on(message, Instructions::NONE);
        self.fanout.flush(false);
    }

    #[inline(never)]
    fn ingest(&mut self, message: &Message<'_>, instructions: Instructions) -> bool {
        let Self { routing, fanout, scratch, .. } = self;
        let shared = &*routing.shared;
        let subject = message.subject;
        let now = fanout.touched.now;
        let Some(number) = self.cache else {
            let decoded =
                read_for(&fanout.audience, message, &shared.dictionary, &mut scratch.packed);
            let change =
                change_of(message, instructions, now, &shared.dictionary, decoded.as_ref(), None);
            return fanout.offer(None, &change, &mut scratch.made);
        };
        self.has_fed = true;
        let cache = &shared.caches.all[number];
        let sought = cache.seek(subject);
        if self.published.is_some()
            && let Some(carrier) = routing.carrier.get()
        {
            carrier.order().seek(subject);
        }
        let (read, decision) =
            cache.read(subject, message.payload, instructions.payload_version, &mut scratch.packed);
        let (mut locked, slot) = cache.lock_sought(sought);
        let before = slot.and_then(|slot| Some((slot, locked.image(slot)?)));
        let encoding = before.and_then(|(_, image)| image.encoding());
        if fanout.audience.conflates()
            && let (Some((slot, image)), Ok(decoded)) = (before, &read.decoded)
            && matches!(decision, Decision::Merge | Decision::Discard)
            && !may_conflate(message, decoded, instructions.persistent, false)
        {
            fanout.show_before(
                (cache, image, Position::of(number, &locked, slot)),
                may_conflate(message, decoded, instructions.persistent, true),
                &mut scratch.made,
            );
        }
        if fanout.audience.has_views() {
            fanout.trace().begin(&mut locked, slot);
        }
        let source = Source { publisher: self.source, now };
        let verdict = match &mut self.published {
            Some(published) => {
                routing.judge(number, subject, published, ordering::shape(cache, &read, decision))
            }
            None => Verdict::InOrder,
        };
        let mut outcome = ordering::obey(verdict, decision, (&mut locked, slot), |locked| {
            if cache.settings.arbitrate {
                let arrival = self.line.arrival(message, verdict);
                return locked.arbitrate(
                    slot,
                    (&read, decision),
                    source,
                    arrival,
                    &mut scratch.spare,
                );
            }
            locked.apply(slot, &read, decision, source, &mut scratch.spare)
        });
        self.line.has_held = outcome.has_held;
        let is_routine = outcome.effect == Effect::Merged && outcome.problem.is_none();
        if !is_routine || outcome.suspect_before != outcome.suspect_after {
            fanout.touched.work.add_rendered(message.payload.len());
            if slot.is_none() {
                let msg_type = read.decoded.as_ref().ok().and_then(|read| read.header.msg_type);
                let is_image =
                    decision == Decision::Store || msg_type.is_some_and(MsgType::is_image);
                note_unstored(shared, subject, (decision, is_image), &mut outcome);
            }
            follow_up(routing, fanout, &mut self.to_ask, &mut locked, subject, &outcome);
        }
        if let Some(history) = shared.history_of(number) {
            let cached = cached(number, &locked, &outcome, encoding);
            let decoded = read.decoded.as_ref().ok();
            let change =
                change_of(message, instructions, now, read.dictionary, decoded, Some(cached));
            self.recorder.record(history, &change, Some(decision), &mut scratch.made);
        }
        if !fanout.audience.takes_changes() {
            return true;
        }
        if fanout.audience.has_views() {
            fanout.trace().end(&mut locked, &outcome);
        }
        let read_now;
        let decoded = match &read.decoded {
            Err(None) => {
                read_now = read_for(&fanout.audience, message, read.dictionary, &mut scratch.spare);
                read_now.as_ref()
            }
            decoded => decoded.as_ref().ok(),
        };
        let cached = cached(number, &locked, &outcome, encoding);
        let change = change_of(message, instructions, now, read.dictionary, decoded, Some(cached));
        fanout.offer(None, &change, &mut scratch.made)
    }

    /// Marks an image suspect, and tells those who hold it.
    pub fn mark(&mut self, image: LockedImage<'_, '_>, reason: Reason) {
        let before = image.locked.image(image.slot).and_then(Image::suspicion);
        image.locked.change(image.slot, |image| image.suspect(reason));
        if before.is_none() {
            self.tell(image, Effect::Withheld, before);
        }
    }

    /// Marks a subject's image suspect if its last message came from `publisher`.
    pub fn mark_if_from(&mut self, subject: &[u8], publisher: u64, reason: Reason) {
        let Some(cache_number) = self.finder.find(subject) else { return };
        let (mut locked, slot) = self.routing.shared.caches.all[cache_number].lock(subject);
        if let Some(slot) = slot {
            locked.lose_lines(slot, |other, _| other == publisher);
        }
        let is_theirs =
            |&slot: &usize| locked.image(slot).is_some_and(|i| i.publisher == publisher);
        if let Some(slot) = slot.filter(is_theirs) {
            self.mark(LockedImage { cache_number, locked: &mut locked, slot }, reason);
        }
    }

    /// Marks a subject's image suspect, as a message of it could not cross the bus or be read there.
    /// Returns `published` as the cache has left it.
    pub fn miss(&mut self, subject: &[u8], mut published: Published) -> Published {
        let Some(cache_number) = self.finder.find(subject) else { return published };
        let (mut locked, slot) = self.routing.shared.caches.all[cache_number].lock(subject);
        let shape = Some(Shape { is_whole: false, number: None });
        let verdict = self.routing.judge(cache_number, subject, &mut published, shape);
        if let Some(slot) = slot.filter(|_| verdict != Verdict::Superseded) {
            self.mark(LockedImage { cache_number, locked: &mut locked, slot }, Reason::NotApplied);
        }
        published
    }

    /// Removes an image, and tells those who hold it.
    pub fn remove(&mut self, image: LockedImage<'_, '_>) {
        self.tell(image, Effect::Removed, None);
    }

    /// Removes a subject's image if it has one, and tells those who hold it.
    pub fn remove_subject(&mut self, subject: &[u8]) {
        let Some(cache_number) = self.finder.find(subject) else { return };
        if let (mut locked, Some(slot)) = self.routing.shared.caches.all[cache_number].lock(subject)
        {
            self.remove(LockedImage { cache_number, locked: &mut locked, slot });
        }
    }

    /// Applies `lifetime`, `crossed_after` and `stale_after`.
    pub(super) fn age(&mut self, at: LockedImage<'_, '_>) {
        let Some(image) = at.locked.image(at.slot) else { return };
        let settings = &at.locked.cache.settings;
        let age = self.now().saturating_sub(image.updated);
        let is_past =
            |limit: std::time::Duration| !limit.is_zero() && age >= crate::clock::millis(limit);
        if is_past(settings.lifetime) {
            self.remove(at);
        } else if image.is_crossed_too_long(settings, self.now()) {
            self.mark(at, Reason::Crossed);
        } else if image.suspicion().is_none() && is_past(settings.stale_after) {
            self.mark(at, Reason::Silence);
        }
    }

    /// Carries out and passes on a change that no message made.
    pub(super) fn tell(
        &mut self,
        at: LockedImage<'_, '_>,
        effect: Effect,
        suspect_before: Option<Reason>,
    ) {
        let LockedImage { cache_number, locked, slot } = at;
        let Some(image) = locked.image(slot) else { return };
        let subject = image.subject().to_vec();
        let encoding = image.encoding();
        let suspicion = image.suspicion();
        let audience = Audience::of(self.fanout.routes, &subject);
        // Whoever has put a new image in has traced the old one.
        if audience.has_views() && effect != Effect::Begun {
            self.fanout.trace().begin(locked, Some(slot));
        }
        let mut outcome = Outcome::new(effect, Some(slot), suspect_before);
        match effect {
            Effect::Removed => locked.remove(slot),
            _ => outcome.suspect_after = suspicion,
        }
        if audience.has_views() {
            self.fanout.trace().end(locked, &outcome);
        }
        let Self { routing, fanout, scratch, to_ask, .. } = self;
        if effect == Effect::Begun {
            outcome.suspect_before = routing.shared.unstored.clear(&subject).or(suspect_before);
        }
        fanout.touched.work.add_lookups(32);
        follow_up(routing, fanout, to_ask, locked, &subject, &outcome);
        let change = Change {
            subject: &subject,
            message: None,
            decoded: None,
            dictionary: locked.cache.dictionary(&subject),
            persistent: false,

            cached: Some(cached(cache_number, locked, &outcome, encoding)),
            now: fanout.touched.now,
        };
        if let Some(history) = routing.shared.history_of(cache_number) {
            self.recorder.record(history, &change, None, &mut scratch.made);
        }
        fanout.offer(Some(&audience), &change, &mut scratch.made);
    }

    /// Lets views see the image in `slot` before another is put in its place.
    pub(super) fn trace_replacement(
        &mut self,
        subject: &[u8],
        locked: &mut Locked<'_>,
        slot: Option<usize>,
    ) {
        if Audience::of(self.fanout.routes, subject).has_views() {
            self.fanout.trace().begin(locked, slot);
        }
    }

    /// Puts a saved image into the cache that holds its subject. Returns whether it was taken.
    pub fn import(&mut self, saved: &SavedImage<'_>, how: Import) -> Result<bool, Refusal> {
        let Some(cache_number) = self.finder.find(saved.subject) else { return Ok(false) };
        let cache = &self.routing.shared.caches.all[cache_number];
        let refusal = |problem: Problem| match problem.limit() {
            Some(limit) => Refusal::Limit(limit),
            None => Refusal::BadRequest(problem.to_string()),
        };
        let mut image = saved.rebuild(cache, self.now()).map_err(refusal)?;
        if let Some(reason) = how.mark {
            image.suspect(reason);
        }
        let (mut locked, slot) = cache.lock(saved.subject);
        if slot.is_some() && !how.replace {
            return Ok(false);
        }
        // A new image says in its headers that it is suspect, so that is no event.
        let before = slot.map_or(image.suspicion(), |slot| locked.image(slot)?.suspicion());
        self.trace_replacement(saved.subject, &mut locked, slot);
        let slot = locked.put(slot, image).map_err(refusal)?;
        self.tell(LockedImage { cache_number, locked: &mut locked, slot }, Effect::Begun, before);
        Ok(true)
    }

    /// Publishes on `$RECAP.<subject>`, unless that is pointless or too soon.
    pub fn ask_for_recap(&mut self, subject: &[u8], why: &str) -> Asked {
        let request = [RECAP_PREFIX, subject].concat();
        let listeners = Audience::of_reserved(self.fanout.routes, &request);
        self.fanout.touched.work.add_lookups(8);
        if !listeners.subscriptions().any(|listener| listener.wants(&request, 0)) {
            return Asked::NobodyListens;
        }
        let monitor = &self.routing.shared.monitor;
        let asked = self.routing.recaps.note_request(subject, self.now());
        if asked == Asked::TooMany {
            monitor.limit("recap_requests", || json!({}));
        } else if asked == Asked::Now {
            monitor.add(Counter::RecapRequests, 1);
            let body = json!({"subject": subject::text(subject), "reason": why}).to_string();
            // It is the broker that asks, so no-echo does not hide it from the connection that caused it.
            self.fanout.flush(false);
            let connection = std::mem::take(&mut self.fanout.touched.publisher.connection);
            self.announce(Message::new(&request, body.as_bytes()));
            self.fanout.touched.publisher.connection = connection;
            self.fanout.touched.work.add_lookups(32);
        }
        asked
    }
}

#[inline(always)]
fn change_of<'a>(
    message: &Message<'a>,
    Instructions { persistent, .. }: Instructions,
    now: Millis,
    dictionary: &'a Arc<Dictionary>,
    decoded: Option<&'a Decoded<'a>>,
    cached: Option<Cached<'a>>,
) -> Change<'a> {
    Change {
        subject: message.subject,
        message: Some(*message),
        decoded,
        dictionary,
        persistent,
        cached,
        now,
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

/// Reads a message that no cache has read, if some session converts or conflates it.
fn read_for<'a>(
    audience: &Audience<'_>,
    message: &Message<'_>,
    dictionary: &Dictionary,
    packed: &'a mut Vec<u8>,
) -> Option<Decoded<'a>> {
    let is_wanted = audience.reads_fields();
    is_wanted.then(|| Decoded::read(message.payload, dictionary, packed).ok()).flatten()
}

/// Gives the outcome for a subject that had no image the mark that is kept in place of one.
#[cold]
fn note_unstored(
    shared: &Shared,
    subject: &[u8],
    (decision, is_image): (Decision, bool),
    outcome: &mut Outcome,
) {
    if outcome.slot.is_some() || decision == Decision::Remove {
        outcome.suspect_before = shared.unstored.clear(subject);
        if outcome.slot.is_none() && outcome.suspect_before.is_some() {
            outcome.effect = Effect::Removed;
        }
        return;
    }
    let reason = match outcome.problem {
        Some(Problem::MaxSubjects | Problem::MaxMemory) => Reason::NoRoom,
        None | Some(Problem::NoImage | Problem::Discarded) => return,
        Some(problem) if is_image || problem.limit().is_some() => Reason::NotApplied,
        Some(_) => return,
    };
    outcome.suspect_before = shared.unstored.mark(subject, reason).unwrap_or_else(|_| {
        shared.monitor.limit("unstored_subjects", || json!({"subject": subject::text(subject)}));
        None
    });
    outcome.suspect_after = Some(reason);
}

/// The counters, events, recap requests and waiting replies that a change calls for.
#[cold]
fn follow_up(
    routing: &Routing,
    fanout: &Fanout<'_>,
    to_ask: &mut Vec<(Box<[u8]>, &'static str)>,
    locked: &mut Locked<'_>,
    subject: &[u8],
    outcome: &Outcome,
) {
    let monitor = &routing.shared.monitor;
    let name = subject::text(subject);
    if outcome.is_copy || outcome.problem == Some(Problem::Duplicate) {
        monitor.add(Counter::Duplicates, 1);
    }
    if let Some(problem) = outcome.problem {
        if matches!(outcome.effect, Effect::Withheld | Effect::Passed) {
            monitor.add(Counter::Discarded, 1);
        }
        if matches!(problem, Problem::Unreadable(_)) {
            monitor.add(Counter::Unreadable, 1);
        } else if problem == Problem::NoImage && fanout.routes.has_recap_listeners() {
            to_ask.push((subject.into(), "no-data"));
        }
        let detail = || json!({"subject": name, "problem": problem.to_string()});
        match problem.limit() {
            Some(limit) => monitor.limit(limit, detail),
            None => monitor.raise("plugin", detail),
        }
    }
    let Some(slot) = outcome.slot.filter(|_| outcome.effect != Effect::Removed) else { return };
    let now = fanout.touched.now;
    match (outcome.suspect_before, outcome.suspect_after) {
        // The rest of a message in parts is on its way, and is asked for only if it stays away.
        (None, Some(Reason::Incomplete)) => locked.note_asked(slot, now, false),
        (None, Some(reason)) => {
            monitor.add(Counter::TurnedSuspect, 1);
            monitor.raise("suspect", || json!({"subject": name, "reason": reason.name()}));
            locked.note_asked(slot, now, false);
            to_ask.push((subject.into(), reason.name()));
        }
        (Some(reason), None) if reason != Reason::Incomplete => {
            monitor.raise("ok", || json!({"subject": name}))
        }
        _ => {}
    }
    let is_whole =
        outcome.effect != Effect::Withheld && outcome.suspect_after != Some(Reason::Incomplete);
    if is_whole && routing.recaps.image_arrived(subject) {
        routing.shared.has_chores.notify_one();
    }
}
