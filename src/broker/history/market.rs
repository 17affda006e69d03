//! The images as they were, made by applying recorded changes to caches of their own.

use std::sync::Arc;

use super::TIME_HEADER;
use super::span::Span;
use super::timeline::{Next, Timeline};
use crate::broker::headers::{self, Instructions};
use crate::broker::memory::Charge;
use crate::broker::picture::Renderings;
use crate::broker::refusal::Refusal;
use crate::broker::shared::Shared;
use crate::cache::{
    Cache, Caches, Decision, Effect, Locked, Message, Outcome, Reason, SavedImage, Serving, Source,
};
use crate::market::view::View;
use crate::moment::{self, Moment};
use crate::store::history::{Entry, Hole, Kind, Rules, Wanted};

/// One cache for each history of a span, in the same order.
pub struct Market {
    pub caches: Caches,
}

/// Buffers for applying an entry.
#[derive(Default)]
pub struct Buffers {
    pub packed: Vec<u8>,
    pub spare: Vec<u8>,
}

impl Market {
    /// An empty one, with the rules that held when `span` begins.
    pub fn new(shared: &Shared, span: &Span) -> Self {
        let caches = span.histories.iter().zip(span.snapshots()).map(|(&(number, _), snapshot)| {
            let Rules { reads_fields, merge_submessages, price_decimals } =
                snapshot.rules_at(span.from);
            shared.caches.all[number].for_the_past(reads_fields, merge_submessages, price_decimals)
        });
        Self { caches: Caches::new(caches.collect()) }
    }

    pub fn bytes(&self) -> usize {
        self.caches.all.iter().map(Cache::bytes).sum::<u64>() as usize
    }

    /// Applies some of a timeline of images. Returns whether that was all, or the hole that is in the way.
    pub fn build(&self, timeline: &mut Timeline, buffers: &mut Buffers) -> Result<bool, Hole> {
        let next = timeline.read(|source, entry| {
            let cache = &self.caches.all[source];
            let message = read(cache, &entry, &mut buffers.packed);
            let (mut locked, slot) = cache.lock(entry.subject);
            apply(&mut locked, slot, &entry, message.as_ref(), &mut buffers.spare);
            true
        });
        match next {
            Next::More | Next::Missed(_) => Ok(false),
            Next::Hole(hole) => Err(hole),
            Next::End | Next::CaughtUp => Ok(true),
        }
    }
}

/// The mark that stood after an entry. A cause from a later version is still a cause.
#[inline]
pub fn mark_of(entry: &Entry<'_>) -> Option<Reason> {
    let number = entry.marks.reason();
    (number != 0).then(|| Reason::from_number(number).unwrap_or(Reason::NotApplied))
}

/// An entry's message as `cache` reads it, unless it is a saved image or a mark.
#[inline]
pub fn read<'a>(
    cache: &'a Cache,
    entry: &Entry<'a>,
    packed: &'a mut Vec<u8>,
) -> Option<Message<'a>> {
    let version =
        Instructions::read(entry.headers, true).unwrap_or(Instructions::NONE).payload_version;
    let is_published = entry.kind.is_message() && entry.kind != Kind::Image;
    is_published.then(|| cache.read(entry.subject, entry.payload, version, packed).0)
}

/// What an entry was for its subscribers.
#[inline]
pub fn outcome_of(entry: &Entry<'_>, slot: Option<usize>) -> Outcome {
    let effect = match entry.kind {
        Kind::Stored => Effect::Stored,
        Kind::Merged | Kind::Part => Effect::Merged,
        Kind::Passed => Effect::Passed,
        Kind::Removed => Effect::Removed,
        Kind::Image => Effect::Begun,
        Kind::Mark | Kind::Checkpoint | Kind::Whole => Effect::Withheld,
    };
    // Subscribers hear only whether it had a mark, not which.
    let before = entry.marks.was_suspect().then_some(Reason::NotApplied);
    Outcome { suspect_after: mark_of(entry), ..Outcome::new(effect, slot, before) }
}

/// Makes a change again. `message` is from [`read`]. Returns where the image is, or was.
#[inline]
pub fn apply(
    locked: &mut Locked<'_>,
    mut slot: Option<usize>,
    entry: &Entry<'_>,
    message: Option<&Message<'_>>,
    spare: &mut Vec<u8>,
) -> Option<usize> {
    let source = Source { publisher: 0, now: entry.time / 1000 };
    match (entry.kind, message) {
        (Kind::Removed, _) => return slot.inspect(|&slot| locked.remove(slot)),
        (Kind::Image | Kind::Checkpoint, _) => {
            let saved = SavedImage::read_all(entry.payload).ok().and_then(|mut all| all.pop());
            let saved = saved.filter(|saved| saved.subject == entry.subject);
            match saved.and_then(|saved| saved.rebuild(locked.cache, source.now).ok()) {
                Some(image) => slot = locked.put(slot, image).ok(),
                None => locked.change(slot?, |image| image.suspect(Reason::NotApplied)),
            }
        }
        (kind, Some(message)) => {
            let decision = match kind {
                Kind::Merged => Decision::Merge,
                Kind::Passed => Decision::Discard,
                _ => Decision::Store,
            };
            slot = locked.apply(slot, message, decision, source, spare).slot;
        }
        (_, None) => {}
    }
    locked.change(slot?, |image| image.mark_as_recorded(mark_of(entry)));
    slot
}

/// Counts a reader's bytes against `max_buffer_memory`, and refuses it if there is no room for them.
pub fn hold(charge: &mut Charge, bytes: usize, shared: &Shared) -> Result<(), Refusal> {
    charge.set(bytes);
    if charge.has_room() {
        return Ok(());
    }
    shared.monitor.limit("history_memory", || serde_json::json!({"bytes": bytes}));
    Err(Refusal::Limit("history_memory"))
}

/// One subject's image at one time, while it is being found.
pub struct PastImage {
    subject: Box<[u8]>,
    span: Span,
    timeline: Timeline,
    market: Market,
    buffers: Buffers,
}

impl PastImage {
    pub fn new(shared: &Arc<Shared>, subject: &[u8], at: Moment) -> Result<Self, Refusal> {
        let span = Span::of(shared, subject, at, None)?;
        Ok(Self {
            subject: subject.into(),
            timeline: Timeline::of_images(&span, &Wanted::one(subject)),
            market: Market::new(shared, &span),
            buffers: Buffers::default(),
            span,
        })
    }

    /// Returns whether the image has been found.
    pub fn step(&mut self) -> Result<bool, Refusal> {
        self.market.build(&mut self.timeline, &mut self.buffers).map_err(|hole| {
            let [from, to] = [hole.from, hole.to].map(moment::text);
            Refusal::NoHistory(format!("the image depends on a gap, from {from} to {to}"))
        })
    }

    /// The image as it is served, unless the subject had none.
    pub fn serve(&self, view: Option<&View>, how: Serving) -> Option<Renderings> {
        let (locked, slot) = self.market.caches.all[0].lock(&self.subject);
        let mut made = Renderings::default();
        made.image_in(view, locked.cache, locked.image(slot?)?, how);
        headers::append(&mut made.headers, TIME_HEADER, moment::text(self.span.from).as_bytes());
        Some(made)
    }
}
