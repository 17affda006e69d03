//! Two lines: several publishers send the same messages under the same numbers, and the cache applies
//! the first copy of each.
//!
//! A message that skips numbers is held. The broker takes it back with [`Locked::release`] when the
//! numbers have come or the wait is over, and passes it through [`Locked::arbitrate`] once more.

mod arbiter;
mod held;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};

use self::arbiter::{Arbiter, Standing, Verdict};
use self::held::LineId;
pub use self::held::{Envelope, Held, Ticket};
use super::sequence::{self, Order};
use super::{Cache, Decision, Effect, Image, Locked, Message, Outcome, Reason, SHARDS, Source};
use crate::clock::{Millis, millis};

/// How long a removed subject's lines are remembered, so that a lagging one cannot bring it back.
const REMEMBERED: Millis = 10_000;

/// The lines of one shard's subjects.
#[derive(Default)]
pub(super) struct Lines {
    arbiters: HashMap<Box<[u8]>, Arbiter>,
    /// The subjects that may hold messages.
    waiting: HashSet<Box<[u8]>>,
    /// The subjects that may have no image, oldest first.
    emptied: VecDeque<Box<[u8]>>,
}

/// How a message comes to be judged.
#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    /// `connection` is its line, unless it names a sender.
    New {
        connection: u64,
        envelope: Envelope<'a>,
        /// Why it cannot leave its subject good, whenever it is applied.
        doubt: Option<Reason>,
    },
    Released(&'a Ticket),
}

/// What one subject's arbiter adds to its cache's memory, without the held messages.
fn footprint(subject: &[u8]) -> u64 {
    (2 * size_of::<Arbiter>() + subject.len()) as u64
}

fn standing(image: &Image) -> Standing {
    let is_good = image.marks.first().is_none();
    Standing { last: image.seq(), awaited_part: image.awaited_part, is_good }
}

impl Lines {
    pub fn note_removed(&mut self, subject: &[u8]) {
        if !self.arbiters.is_empty() && self.arbiters.contains_key(subject) {
            self.emptied.push_back(subject.into());
        }
    }
}

impl Locked<'_> {
    /// [`Self::apply`] for a cache that arbitrates. Call [`Self::release`] if the outcome says so.
    #[inline(never)]
    pub fn arbitrate(
        &mut self,
        slot: Option<usize>,
        (message, decision): (&Message<'_>, Decision),
        source: Source,
        arrival: Arrival<'_>,
        spare: &mut Vec<u8>,
    ) -> Outcome {
        let cache = self.cache;
        let subject = message.subject;
        let image = slot.and_then(|slot| self.image(slot));
        let suspicion = image.and_then(Image::suspicion);
        let image = image.map(standing);
        let is_image = decision == Decision::Store;
        let (Ok(decoded), true) = (&message.decoded, self.keep_lines(subject, image, is_image))
        else {
            return self.apply(slot, message, decision, source, spare);
        };
        let lines = &mut self.shard.lines;
        let arbiter = lines.arbiters.get_mut(subject).expect("its lines are kept");
        let wait = millis(cache.settings.arbitrate_wait);
        let mut outcome = Outcome::new(Effect::Withheld, slot, suspicion);
        outcome.suspect_after = suspicion;
        let (ticket, verdict) = match arrival {
            Arrival::Released(ticket) => (*ticket, arbiter.judge_again(ticket, image, wait)),
            Arrival::New { connection, envelope, doubt } => {
                let mut ticket = Ticket {
                    line: match decoded.header.sender {
                        0 => LineId::Connection(connection),
                        sender => LineId::Sender(sender),
                    },
                    publisher: source.publisher,
                    arrived: source.now,
                    header: decoded.header,
                    is_image,
                    place: None,
                    is_decided: false,
                    may_renumber: false,
                    doubt,
                };
                let verdict = arbiter.hear(&mut ticket, image, wait);
                if matches!(verdict, Verdict::Hold | Verdict::ApplyAfterHeld) {
                    ticket.is_decided = verdict == Verdict::ApplyAfterHeld;
                    let held = Held::new(ticket, message.version, envelope, message.payload);
                    let has_room = cache.has_room_for(held.footprint());
                    cache.bytes.fetch_add(held.footprint() as u64, Relaxed);
                    arbiter.hold(held, has_room);
                    if !lines.waiting.contains(subject) {
                        lines.waiting.insert(subject.into());
                    }
                }
                (ticket, verdict)
            }
        };
        let has_held = arbiter.is_waiting();
        let last = image.and_then(|image| image.last);
        match (verdict, slot) {
            (Verdict::Apply, _) => {
                let is_removal = decision == Decision::Remove;
                let removed_at = ticket.header.seq.or(last).filter(|_| is_removal);
                arbiter.supplied(&ticket, removed_at);
                let is_behind = arbiter.leaves_behind(&ticket, last);
                let publisher = arbiter.publisher(ticket.publisher);
                let source = Source { publisher, now: ticket.arrived };
                // By itself, a 0 that skips numbers at the wrap would be taken for no number.
                let skips_to_zero = ticket.header.seq == Some(0)
                    && !is_image
                    && Order::of(&ticket.header, last) != Order::Next;
                if let Some(slot) = slot.filter(|_| skips_to_zero && last != Some(0)) {
                    self.change(slot, |image| {
                        image.suspect(Reason::Gap);
                        image.set_seq(Some(0));
                    });
                }
                outcome = self.apply(slot, message, decision, source, spare);
                outcome.suspect_before = suspicion;
                if let Some(reason) = ticket.doubt.or(is_behind.then_some(Reason::OlderImage)) {
                    self.doubt(&mut outcome, reason);
                }
            }
            (Verdict::Drop, Some(slot)) if arbiter.is_left_behind(&ticket, last) => {
                self.change(slot, |image| image.suspect(Reason::Gap));
                outcome.suspect_after = suspicion.or(Some(Reason::Gap));
            }
            (Verdict::Drop, _) => outcome.is_copy = true,
            (Verdict::Hold | Verdict::ApplyAfterHeld, _) => {}
        }
        outcome.has_held = has_held;
        outcome.was_held = matches!(arrival, Arrival::Released(_));
        outcome
    }

    /// Whether the image in `slot` has come as far as a message's number.
    pub fn has_reached(&self, slot: Option<usize>, message: &Message<'_>) -> bool {
        let (Some(image), Ok(message)) = (slot.and_then(|slot| self.image(slot)), &message.decoded)
        else {
            return false;
        };
        let numbers = image.seq().zip(message.header.seq.filter(|&seq| seq != 0));
        image.awaited_part == 0
            && numbers.is_some_and(|(last, seq)| sequence::distance(last, seq) <= 0)
    }

    /// Whether the subject has an arbiter, which it gets with its image.
    fn keep_lines(&mut self, subject: &[u8], image: Option<Standing>, is_image: bool) -> bool {
        let lines = &mut self.shard.lines;
        if lines.arbiters.contains_key(subject) {
            return true;
        }
        let has_room = self.cache.has_room_for(footprint(subject) as usize);
        if image.is_none() && !(is_image && has_room) {
            return false;
        }
        self.cache.bytes.fetch_add(footprint(subject), Relaxed);
        lines.arbiters.insert(subject.into(), Arbiter::default());
        if image.is_none() {
            // The image may yet be refused.
            lines.emptied.push_back(subject.into());
        }
        true
    }

    /// The subject's next held message that has to wait no longer. No other comes until this one has
    /// been through [`Self::arbitrate`].
    pub fn release(&mut self, subject: &[u8], slot: Option<usize>, now: Millis) -> Option<Held> {
        let image = slot.and_then(|slot| self.image(slot)).map(standing);
        let wait = millis(self.cache.settings.arbitrate_wait);
        let held = self.shard.lines.arbiters.get_mut(subject)?.release(image, now, wait)?;
        self.cache.bytes.fetch_sub(held.footprint() as u64, Relaxed);
        Some(held)
    }

    /// Notes the lines whose publishers have gone: `is_lost` is given a publisher and when it was
    /// last heard. If another line feeds the subject, the image takes that one for its publisher,
    /// so it is not among those that the loss makes suspect.
    pub fn lose_lines(&mut self, slot: usize, is_lost: impl Fn(u64, Millis) -> bool) {
        let shard = &mut *self.shard;
        if self.cache.settings.arbitrate
            && let Some(image) = shard.images.get_mut(slot)
            && let Some(arbiter) = shard.lines.arbiters.get_mut(image.subject())
        {
            arbiter.lose(is_lost);
            image.publisher = arbiter.publisher(image.publisher);
        }
    }

    /// Forgets the lines of subjects that have had no image for a while.
    fn forget_lines(&mut self, now: Millis) {
        /// Subjects looked at under one hold of the lock.
        const AT_ONCE: usize = 1024;
        let cache = self.cache;
        let shard = &mut *self.shard;
        for _ in 0..shard.lines.emptied.len().min(AT_ONCE) {
            let Some(subject) = shard.lines.emptied.pop_front() else { break };
            let Some(arbiter) = shard.lines.arbiters.get(&subject) else { continue };
            let holds = |&slot: &u32| *shard.images[slot as usize].subject() == *subject;
            if shard.index.find(cache.hash(&subject), holds).is_some() {
                continue;
            }
            if arbiter.is_waiting() || now < arbiter.last_heard() + REMEMBERED {
                shard.lines.emptied.push_back(subject);
            } else {
                shard.lines.arbiters.remove(&subject);
                cache.bytes.fetch_sub(footprint(&subject), Relaxed);
            }
        }
    }
}

impl Cache {
    /// The subjects that hold messages, whose wait may be over. Call it every now and then.
    pub fn waiting_subjects(&self, now: Millis) -> Vec<Box<[u8]>> {
        let mut subjects = Vec::new();
        for shard in (0..SHARDS).filter(|_| self.settings.arbitrate) {
            let mut locked = self.lock_shard(shard);
            locked.forget_lines(now);
            let Lines { arbiters, waiting, .. } = &mut locked.shard.lines;
            waiting.retain(|subject| arbiters.get(subject).is_some_and(Arbiter::is_waiting));
            subjects.extend(waiting.iter().cloned());
        }
        subjects
    }
}
