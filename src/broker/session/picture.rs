//! Keeping a subscriber's picture equal to the cache: the images that it still has to be sent.
//!
//! A wildcard's images are read at the subscriber's pace by a cursor that walks the cache. Changes
//! ahead of the cursor are skipped, since the image will hold them, and changes behind it are
//! delivered. Any single subject can also be *owed*, which skips its changes in the same way until
//! its image is queued. Both are decided under the subject's shard lock.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::change::{Renderings, put_delete};
use super::conflate::Pending;
use super::{Session, State};
use crate::broker::options::{Event, Images};
use crate::broker::record::{Kind, Message, Record, Records};
use crate::cache::{Cache, Image, Position, Reason, Serving, Step};
use crate::clock::Millis;
use crate::market::Encoding;
use crate::settings::KIB;
use crate::subject;

/// Owed subjects beyond what the caches hold. Past this, the picture starts afresh.
const MAX_OWED_UNCACHED: u64 = 1_000_000;
/// Shard locks taken in one refill, so that a narrow pattern does not hog a thread.
const MAX_STEPS: usize = 256;

/// Why a subject's image is owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debt {
    /// The subscriber has not had it yet.
    Join,
    /// Its updates were conflated away.
    Conflated,
    /// Messages were dropped, and with `mark_untold` a suspect or ok event too.
    Lost { mark_untold: bool },
}

#[derive(Default)]
pub struct Picture {
    pattern: String,
    /// The cursor and the images sent, until the end of the images is queued.
    joining: Option<(Position, u64)>,
    owed: IndexMap<Box<[u8]>, Debt, RandomState>,
    /// The next of `owed` to be served, so that each gets its turn.
    turn: usize,
    /// The subjects with anything on disk, since a block that is lost cannot be asked.
    spilled: IndexSet<Box<[u8]>, RandomState>,
}

impl Picture {
    #[inline]
    pub fn has_reached(&self, position: Position) -> bool {
        self.joining.is_none_or(|(cursor, _)| position < cursor)
    }

    #[inline]
    pub fn debt(&mut self, subject: &[u8]) -> Option<&mut Debt> {
        self.owed.get_mut(subject)
    }

    fn owe_lost(&mut self, subject: &[u8], untold: bool) {
        match self.owed.get_mut(subject) {
            Some(Debt::Join) => {}
            Some(Debt::Lost { mark_untold }) => *mark_untold |= untold,
            _ => _ = self.owed.insert(subject.into(), Debt::Lost { mark_untold: untold }),
        }
    }

    pub fn note_spilled(&mut self, records: &[u8]) {
        for (subject, _) in subjects_in(records) {
            if !self.spilled.contains(subject) {
                self.spilled.insert(subject.into());
            }
        }
    }

    pub fn owe_spilled(&mut self) {
        std::mem::take(&mut self.spilled).iter().for_each(|subject| self.owe_lost(subject, false));
    }

    pub fn forget_spilled(&mut self) {
        self.spilled = IndexSet::default();
    }

    pub fn is_complete(&self) -> bool {
        self.joining.is_none() && self.owed.is_empty()
    }
}

/// The subject of each message and event in a run, and whether it is an event's.
fn subjects_in(records: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    let about_subjects = Records(records).filter(|record| !record.message.subject.is_empty());
    about_subjects.map(|record| (record.message.subject, record.kind == Kind::Event))
}

impl State {
    pub(super) fn has_conflated_image(&mut self, subject: &[u8]) -> bool {
        let pending = self.conflater.as_mut().and_then(|conflater| conflater.pending(subject));
        matches!(pending, Some(Some(Pending::Image)))
            || self.picture.owed.get(subject) == Some(&Debt::Conflated)
    }

    pub(super) fn forget_conflated_image(&mut self, subject: &[u8]) {
        if let Some(slot) = self.conflater.as_mut().and_then(|c| c.pending(subject)) {
            *slot = None;
        }
        if self.picture.owed.get(subject) == Some(&Debt::Conflated) {
            self.picture.owed.swap_remove(subject);
        }
    }
}

impl Session {
    pub(super) fn images(&self) -> Option<Images> {
        self.options.as_ref()?.images
    }

    pub(super) fn format(&self) -> Option<Encoding> {
        self.options.as_ref()?.format
    }

    #[inline]
    pub fn keeps_picture(&self) -> bool {
        self.images().is_some()
    }

    /// Says `start`, and begins to send the images of `pattern` if the session takes images.
    pub fn start(self: &Arc<Self>, pattern: &str) {
        self.edit_now(|state| {
            state.picture.pattern = pattern.to_owned();
            self.start_afresh(state);
        });
    }

    fn start_afresh(&self, state: &mut State) {
        let pattern = std::mem::take(&mut state.picture.pattern);
        state.notify(Event::Start { pattern: pattern.clone().into() });
        let mut picture = Picture::default();
        if self.keeps_picture() && subject::is_literal(pattern.as_bytes()) {
            picture.owed.insert(pattern.as_bytes().into(), Debt::Join);
            picture.joining = Some((Position::END, 0));
        } else if self.keeps_picture() {
            picture.joining = Some((Position::default(), 0));
        }
        state.picture = Picture { pattern, ..picture };
        if let Some(conflater) = &mut state.conflater {
            conflater.clear();
        }
    }

    /// Has the image of one more subject sent, before any of its changes.
    pub fn join(self: &Arc<Self>, subject: &[u8]) {
        self.edit_now(|state| state.picture.owed.insert(subject.into(), Debt::Join));
    }

    /// Sends a subject's image again, as a recap, in order with its changes.
    /// Returns false if the cache has none.
    pub fn resend(self: &Arc<Self>, subject: &[u8]) -> bool {
        let Some(cache) = self.shared().caches.holding(subject) else { return false };
        let (locked, slot) = cache.lock(subject);
        let image = slot.and_then(|slot| locked.image(slot)).filter(|_| self.may_hear(subject));
        let Some(image) = image else { return false };
        self.edit_now(|state| {
            state.forget_conflated_image(subject);
            if state.picture.debt(subject).is_none() {
                let (how, mut made) =
                    (Serving { format: self.format(), as_recap: true }, Renderings::default());
                self.admit(state, &self.tag, made.image(cache, image, how), false);
            }
        });
        true
    }

    /// After a change of rights, the picture of a subscription may be too large or too small.
    pub fn rights_changed(self: &Arc<Self>, pattern: &[u8]) {
        // A durable keeps its backlog for when the right returns.
        if self.options.as_ref().is_some_and(|options| options.durable.is_some()) {
            return self.close(Some(Event::Refused { reason: "the user's rights changed".into() }));
        }
        self.edit_now(|state| match self.images() {
            None | Some(Images::Only) => {}
            Some(_) if state.picture.pattern.as_bytes() == pattern => self.start_afresh(state),
            Some(_) if self.may_hear(pattern) => state.picture.owe_lost(pattern, false),
            Some(_) => {
                let subject = subject::text(pattern).into_owned().into();
                state.notify(Event::Suspect { subject, reason: "not-permitted".into() });
            }
        });
    }

    pub fn may_hear(&self, subject: &[u8]) -> bool {
        self.owner.account.rights.load().may_hear(subject)
    }

    pub(super) fn owe(&self, state: &mut State, subject: &[u8]) {
        if self.keeps_picture() {
            state.picture.owe_lost(subject, false);
        }
    }

    pub(super) fn owe_all_in(&self, state: &mut State, records: &[u8]) {
        if self.keeps_picture() {
            subjects_in(records)
                .for_each(|(subject, event)| state.picture.owe_lost(subject, event));
        }
    }

    pub(super) fn tell_mark(&self, state: &mut State, subject: &[u8], mark: Option<Reason>) {
        let event = mark_event(subject, mark);
        let record = Record { kind: Kind::Event, message: Message::new(subject, &event) };
        if !self.admit(state, &self.tag, record, false) {
            state.queue.note_loss(0);
            state.picture.owe_lost(subject, true);
        }
    }

    /// Whether the reader is near enough to the end of the queue for images to be added.
    pub(super) fn has_room_for_images(&self, state: &State) -> bool {
        let most = if state.conflater.is_some() { 16 * KIB } else { 256 * KIB };
        !state.closed
            && state.queue.on_disk == 0
            && state.queue.bytes() < self.read_ahead().min(most)
    }

    /// Queues conflated messages and images while there is room. No lock may be held.
    pub fn refill(self: &Arc<Self>, now: Millis) {
        let mut made = Renderings::default();
        for _ in 0..MAX_STEPS {
            let (owed, cursor) = {
                let state = &mut *self.state.lock();
                self.release_due(state, now);
                if state.picture.is_complete() || !self.has_room_for_images(state) {
                    return;
                }
                self.next_work(state)
            };
            if let Some(subject) = owed {
                self.pay(&subject, &mut made);
            }
            if let Some(cursor) = cursor {
                self.scan(cursor, &mut made);
            }
        }
    }

    fn release_due(&self, state: &mut State, now: Millis) {
        while self.has_room_for_images(state) {
            match state.conflater.as_mut().and_then(|conflater| conflater.take_due(now)) {
                Some((subject, Pending::Delta(delta))) => self.queue_delta(state, &subject, &delta),
                Some((subject, Pending::Image)) => {
                    state.picture.owed.entry((*subject).into()).or_insert(Debt::Conflated);
                }
                None => return,
            }
        }
    }

    fn next_work(&self, state: &mut State) -> (Option<Box<[u8]>>, Option<Position>) {
        let cached = || self.shared().caches.all.iter().map(Cache::subjects).sum::<u64>();
        let owed = state.picture.owed.len() as u64;
        if owed > MAX_OWED_UNCACHED
            && owed > MAX_OWED_UNCACHED + cached()
            && !state.picture.pattern.is_empty()
        {
            self.start_afresh(state);
        }
        let picture = &mut state.picture;
        picture.turn = if picture.turn + 1 < picture.owed.len() { picture.turn + 1 } else { 0 };
        let subject = picture.owed.get_index(picture.turn).map(|(subject, _)| subject.clone());
        (subject, picture.joining.map(|(cursor, _)| cursor))
    }

    /// Queues an owed subject's image, or a DELETE if it has gone.
    fn pay(&self, subject: &[u8], made: &mut Renderings) {
        let cache = self.shared().caches.holding(subject).filter(|_| self.may_hear(subject));
        let locked = cache.map(|cache| cache.lock(subject));
        let image = locked.as_ref().and_then(|(locked, slot)| locked.image((*slot)?));
        let state = &mut *self.state.lock();
        let (Some(debt), Some(cache)) = (state.picture.owed.swap_remove(subject), cache) else {
            return;
        };
        state.forget_conflated_image(subject);
        let Some(image) = image else {
            if debt != Debt::Join {
                made.clear();
                put_delete(None, self.format(), cache.dictionary(subject), &mut made.payloads);
                state.queue.push(
                    &self.tag,
                    Record::live(Message::new(subject, &made.payloads)),
                    false,
                );
            }
            return;
        };
        let (mark, untold) = (image.suspicion(), debt == Debt::Lost { mark_untold: true });
        let event = mark_event(subject, mark);
        let event = Record { kind: Kind::Event, message: Message::new(subject, &event) };
        if mark.is_some() && matches!(debt, Debt::Lost { .. }) {
            state.queue.push(&self.tag, event, false);
        }
        let as_recap = debt != Debt::Join && self.images() != Some(Images::Full);
        self.queue_image(state, cache, image, as_recap, debt == Debt::Join, made);
        if mark.is_none() && untold {
            state.queue.push(&self.tag, event, false);
        }
    }

    fn queue_image(
        &self,
        state: &mut State,
        cache: &Cache,
        image: &Image,
        as_recap: bool,
        counts: bool,
        made: &mut Renderings,
    ) {
        let record = made.image(cache, image, Serving { format: self.format(), as_recap });
        state.queue.push(&self.tag, record, false);
        if let Some((_, images)) = state.picture.joining.as_mut().filter(|_| counts) {
            *images += 1;
        }
    }

    /// Moves the cursor on by one step at most.
    fn scan(&self, cursor: Position, made: &mut Renderings) {
        let step = self.shared().caches.step(cursor);
        let state = &mut *self.state.lock();
        let Some((_, images)) = state.picture.joining.filter(|&(at, _)| at == cursor) else {
            return;
        };
        let Some(Step { cache_number, locked, slots, mut next }) = step else {
            if !state
                .picture
                .owed
                .get(state.picture.pattern.as_bytes())
                .is_some_and(|&d| d == Debt::Join)
            {
                state.picture.joining = None;
                state.notify(Event::EndOfImages { images });
            }
            return;
        };
        let rights = self.owner.account.rights.load();
        for slot in slots {
            let wanted = |image: &&Image| {
                subject::covers(state.picture.pattern.as_bytes(), image.subject())
                    && rights.may_hear(image.subject())
            };
            let Some(image) = locked.image(slot).filter(wanted) else { continue };
            self.queue_image(state, locked.cache, image, false, true, made);
            if !self.has_room_for_images(state) {
                next = Position::of(cache_number, &locked, slot + 1);
                break;
            }
        }
        if let Some((cursor, _)) = &mut state.picture.joining {
            *cursor = next;
        }
    }
}

fn mark_event(subject: &[u8], mark: Option<Reason>) -> Vec<u8> {
    let subject = subject::text(subject);
    match mark {
        Some(reason) => Event::Suspect { subject, reason: reason.name().into() }.to_json(),
        None => Event::Ok { subject }.to_json(),
    }
}
