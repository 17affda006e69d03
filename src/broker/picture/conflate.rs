//! What a conflating session holds back: for each subject a merged delta, or a note that its image
//! is to be sent in place of its updates. The note needs next to no memory, so it is also what a
//! subject gets when there is none for a delta.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::delta::{Delta, Update};
use super::slots::Slots;
use crate::cache::Position;
use crate::clock::Millis;
use crate::market::header::MsgType;

/// What an allocation and the counts of an `Arc` add to a subject's length.
const SUBJECT_OVERHEAD: usize = 32;

type SubjectDelta = (Arc<[u8]>, Box<Delta>);

enum Pending {
    Delta(Box<Delta>),
    Image(Position),
}

/// An update that may be held back.
pub struct Candidate<'a> {
    pub subject: &'a [u8],
    pub update: Update<'a>,
    /// The image that the cache merged it into.
    pub image: Option<Position>,
    /// Only that image can stand for it.
    pub needs_image: bool,
    pub is_behind: bool,
    pub has_memory: bool,
    pub now: Millis,
}

/// What a view needs to know of the updates that an image stands for.
#[derive(Clone, Copy, Default)]
pub struct Note {
    /// The type that their merge would have.
    pub cause: Option<MsgType>,
    /// The subject was outside the filter before them, so the subscriber does not hold it.
    pub is_absent: bool,
}

/// The types that a merge may have. It takes the first that it holds.
const CAUSES: [MsgType; 4] =
    [MsgType::TRADE, MsgType::BOOK_UPDATE, MsgType::QUOTE, MsgType::UPDATE];

/// A [`Note`] for each of some images, in a few bits.
#[derive(Default)]
struct Notes {
    by_cause: [Slots; CAUSES.len()],
    absent: Slots,
}

#[derive(Default)]
pub struct Conflater {
    /// A subject with nothing pending was sent less than an interval ago.
    subjects: HashMap<Arc<[u8]>, Option<Pending>>,
    /// Each of `subjects` once, in the order of the time at which it may next be sent.
    turns: VecDeque<(Millis, Arc<[u8]>)>,
    /// What `subjects` has beyond its table.
    heap_bytes: usize,
    /// Images whose turn has come, and where the last one served was.
    due: Slots,
    last_served: Position,
    /// Images with no entry in `subjects`. They share one turn.
    unlisted: Slots,
    unlisted_turn: Millis,
    notes: Option<Box<Notes>>,
}

impl Conflater {
    pub fn is_empty(&self) -> bool {
        self.subjects.is_empty() && self.due.is_empty() && self.unlisted.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.subjects.capacity() * size_of::<(Arc<[u8]>, Option<Pending>)>() * 5 / 4
            + self.turns.capacity() * size_of::<(Millis, Arc<[u8]>)>()
            + self.heap_bytes
            + self.due.bytes()
            + self.unlisted.bytes()
            + self.notes.as_ref().map_or(0, |notes| {
                let by_cause = notes.by_cause.iter().map(Slots::bytes).sum::<usize>();
                size_of::<Notes>() + by_cause + notes.absent.bytes()
            })
    }

    /// Adds to what is noted of an image that is to be sent.
    pub fn add_note(&mut self, image: Position, note: Note) {
        let notes = self.notes.get_or_insert_default();
        if let Some(number) = CAUSES.iter().position(|&cause| Some(cause) == note.cause) {
            notes.by_cause[number].insert(image);
        }
        if note.is_absent {
            notes.absent.insert(image);
        }
    }

    pub fn take_note(&mut self, image: Position) -> Note {
        let Some(notes) = &mut self.notes else { return Note::default() };
        let mut note = Note { cause: None, is_absent: notes.absent.remove(image) };
        for (cause, images) in CAUSES.into_iter().zip(&mut notes.by_cause) {
            if images.remove(image) {
                note.cause.get_or_insert(cause);
            }
        }
        note
    }

    /// Holds an update back, unless it is to be sent now. `interval` is zero without that option.
    pub fn hold(&mut self, candidate: &Candidate<'_>, interval: u64) -> bool {
        let &Candidate { subject, image, is_behind, has_memory, now, .. } = candidate;
        if image.is_some_and(|image| self.due.contains(image) || self.unlisted.contains(image)) {
            return true;
        }
        if !self.subjects.contains_key(subject) {
            if !is_behind && interval == 0 {
                return false;
            }
            if !has_memory || (candidate.needs_image && interval == 0) {
                return image.is_some_and(|image| self.hold_unlisted(image, now + interval));
            }
            let name: Arc<[u8]> = subject.into();
            self.heap_bytes += subject.len() + SUBJECT_OVERHEAD;
            self.turns.push_back((now + interval, name.clone()));
            self.subjects.insert(name, None);
            if !is_behind {
                return false;
            }
        }
        let must_wait = |pending: &&mut Option<_>| is_behind || interval > 0 || pending.is_some();
        let Some(pending) = self.subjects.get_mut(subject).filter(must_wait) else { return false };
        let bytes_before = bytes_of(pending);
        let is_held = add_to(pending, candidate);
        self.heap_bytes = self.heap_bytes - bytes_before + bytes_of(pending);
        is_held
    }

    fn hold_unlisted(&mut self, image: Position, turn: Millis) -> bool {
        if self.unlisted.is_empty() {
            self.unlisted_turn = turn;
        }
        self.unlisted.insert(image);
        true
    }

    /// Takes out a subject's merged delta, ahead of its turn.
    pub fn take_delta(&mut self, subject: &[u8]) -> Option<Box<Delta>> {
        let pending = self.subjects.get_mut(subject)?;
        match pending.take_if(|pending| matches!(pending, Pending::Delta(_)))? {
            Pending::Delta(delta) => {
                self.heap_bytes -= delta.bytes();
                Some(delta)
            }
            Pending::Image(_) => None,
        }
    }

    /// Whether a subject's updates are being replaced by its image.
    pub fn awaits_image(&self, subject: &[u8], image: Position) -> bool {
        self.due.contains(image)
            || self.unlisted.contains(image)
            || matches!(self.subjects.get(subject), Some(Some(Pending::Image(_))))
    }

    /// Drops what is held of a subject, since its image or its DELETE is being sent.
    pub fn forget(&mut self, subject: &[u8], image: Option<Position>) {
        if let Some(pending) = self.subjects.get_mut(subject) {
            self.heap_bytes -= bytes_of(&pending.take());
        }
        if let Some(image) = image {
            self.due.remove(image);
            self.unlisted.remove(image);
            self.take_note(image);
        }
    }

    /// When there is something to send next.
    pub fn next_turn(&self) -> Option<Millis> {
        let listed = self.turns.front().map(|&(due, _)| due);
        let unlisted = (!self.unlisted.is_empty()).then_some(self.unlisted_turn);
        [listed, unlisted, (!self.due.is_empty()).then_some(0)].into_iter().flatten().min()
    }

    /// Gives the next subject its turn, if that has come. Returns `Some(None)` if it had no delta.
    pub fn take_turn(&mut self, now: Millis, interval: u64) -> Option<Option<SubjectDelta>> {
        if self.unlisted_turn <= now {
            self.due.take_from(&mut self.unlisted);
        }
        let (_, subject) = self.turns.pop_front_if(|(due, _)| *due <= now)?;
        let pending = self.subjects.get_mut(&subject).and_then(Option::take);
        self.heap_bytes -= bytes_of(&pending);
        if pending.is_some() && interval > 0 {
            self.turns.push_back((now + interval, subject.clone()));
        } else {
            self.heap_bytes -= subject.len() + SUBJECT_OVERHEAD;
            self.subjects.remove(&subject);
        }
        Some(match pending {
            Some(Pending::Delta(delta)) => Some((subject, delta)),
            Some(Pending::Image(image)) => {
                self.due.insert(image);
                None
            }
            None => None,
        })
    }

    /// The image to send next. Each gets its turn, however busy the others are.
    pub fn next_image(&self) -> Option<Position> {
        self.due.next_from(Position(self.last_served.0 + 1))
    }

    /// Takes an image off the list of those to send. Returns whether it was still on it.
    pub fn take_image(&mut self, image: Position) -> bool {
        self.last_served = image;
        self.due.remove(image)
    }
}

fn bytes_of(pending: &Option<Pending>) -> usize {
    if let Some(Pending::Delta(delta)) = pending { delta.bytes() } else { 0 }
}

/// Returns false if the update cannot be held.
fn add_to(pending: &mut Option<Pending>, candidate: &Candidate<'_>) -> bool {
    let is_costly = candidate.needs_image || !candidate.has_memory;
    match (&mut *pending, candidate.image) {
        (Some(Pending::Image(_)), Some(_)) => {}
        (_, Some(image)) if is_costly => *pending = Some(Pending::Image(image)),
        (Some(Pending::Image(_)), None) => return false,
        _ if is_costly => return false,
        (Some(Pending::Delta(delta)), _) if delta.is_full() => return false,
        (Some(Pending::Delta(delta)), _) => delta.merge(&candidate.update),
        (None, _) => *pending = Some(Pending::Delta(Box::new(Delta::new(&candidate.update)))),
    }
    if let (Some(Pending::Delta(delta)), Some(image)) = (&mut *pending, candidate.image)
        && delta.exceeds_image(&candidate.update)
    {
        *pending = Some(Pending::Image(image));
    }
    true
}
