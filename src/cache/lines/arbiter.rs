//! One subject's lines: which of their messages to apply, drop or hold. This keeps no image and reads
//! no clock.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::held::{Held, LineId, Ticket};
use crate::cache::sequence::{self, Order};
use crate::clock::Millis;
use crate::market::header::MsgType;

/// Lines that are remembered. The one that has been quiet longest makes way for another.
const MAX_LINES: usize = 8;
/// Messages, and their bytes, that one subject holds. Past either, the gap counts at once.
const MAX_HELD: usize = 65_536;
const MAX_HELD_BYTES: usize = 16 << 20;
/// No line lags this much. One that still sends old numbers then is not a copy of the same feed.
const LONGEST_LAG: Millis = 5000;
/// The numbers after which a line that loses a few messages can send 0 as a number.
const NEAR_THE_WRAP: RangeInclusive<u64> = u32::MAX as u64 - 1024..=u32::MAX as u64;

struct Line {
    id: LineId,
    publisher: u64,
    /// Its own last number.
    last: Option<u64>,
    /// How often the subject had restarted when this line last did.
    restarts: u32,
    heard: Millis,
    /// Its publisher has gone or fallen silent.
    is_lost: bool,
}

/// What the arbiter needs to know of a subject's image.
#[derive(Clone, Copy)]
pub struct Standing {
    pub last: Option<u64>,
    pub awaited_part: u16,
    /// Nothing is wrong with it, though a part may be awaited.
    pub is_good: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Apply,
    /// Another line has supplied it, or has gone further.
    Drop,
    Hold,
    /// It ends the wait of the held messages that it follows, and is applied after them.
    ApplyAfterHeld,
}

#[derive(Default)]
pub struct Arbiter {
    lines: SmallVec<[Line; 2]>,
    restarts: u32,
    /// The line of the last message that was applied, and when that was.
    supplier: Option<(LineId, Millis)>,
    /// The last number of an image that a message removed.
    removed_at: Option<u64>,
    /// The number from which an older image took the subject back, and when.
    taken_back: Option<(u64, Millis)>,
    /// In the order in which they are to be applied.
    held: VecDeque<Held>,
    held_bytes: usize,
    /// A held message is on its way to be judged again, and no other may overtake it.
    is_releasing: bool,
}

fn is_below(seq: Option<u64>, last: Option<u64>) -> bool {
    seq.zip(last).is_some_and(|(seq, last)| sequence::distance(last, seq) < 0)
}

impl Arbiter {
    pub fn is_waiting(&self) -> bool {
        !self.held.is_empty() || self.is_releasing
    }

    pub fn last_heard(&self) -> Millis {
        self.lines.iter().map(|line| line.heard).max().unwrap_or(0)
    }

    /// The lines that are there and number their messages as the subject does.
    fn feeding(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|line| !line.is_lost && line.restarts == self.restarts)
    }

    fn is_supplier(&self, id: LineId) -> bool {
        self.supplier.is_some_and(|(supplier, _)| supplier == id)
    }

    fn since_supplied(&self, now: Millis) -> Millis {
        self.supplier.map_or(0, |(_, at)| now.saturating_sub(at))
    }

    fn find_or_add(&mut self, id: LineId) -> usize {
        self.lines.iter().position(|line| line.id == id).unwrap_or_else(|| {
            if self.lines.len() == MAX_LINES {
                self.lines.sort_by_key(|line| (!line.is_lost, line.heard));
                self.lines.remove(0);
            }
            let restarts = self.restarts;
            self.lines.push(Line {
                id,
                publisher: 0,
                last: None,
                restarts,
                heard: 0,
                is_lost: true,
            });
            self.lines.len() - 1
        })
    }

    /// Notes a message that has just come, and judges it. `ticket` learns where it would wait.
    pub fn hear(&mut self, ticket: &mut Ticket, image: Option<Standing>, wait: Millis) -> Verdict {
        let index = self.find_or_add(ticket.line);
        // A 0 is no number, unless this line has just come round to it.
        let wraps = self.lines[index].last.is_some_and(|last| NEAR_THE_WRAP.contains(&last));
        ticket.header.seq = ticket.header.seq.filter(|&seq| seq != 0 || wraps);
        let header = ticket.header;
        let is_alone = self.feeding().next().is_none();
        let is_too_late_for_a_copy = self.since_supplied(ticket.arrived) > LONGEST_LAG;
        let line = &mut self.lines[index];
        let starts_anew = ticket.is_image
            && header.part == 1
            && matches!(
                header.msg_type,
                Some(MsgType::INITIAL | MsgType::BOOK_INITIAL | MsgType::BOOK_CLEAR)
            );
        let goes_back = is_below(header.seq, line.last);
        let restarts = starts_anew && (goes_back || (is_alone && line.last.is_none()));
        ticket.may_renumber = restarts || goes_back || is_alone || is_too_late_for_a_copy;
        line.last = header.seq.or(line.last);
        line.publisher = ticket.publisher;
        line.heard = ticket.arrived;
        line.is_lost = false;
        ticket.place = line.last;

        let mends = ticket.is_image && header.part == 1 && image.is_some_and(|i| !i.is_good);
        let is_behind = line.restarts != self.restarts;
        if is_behind && restarts {
            line.restarts += 1;
        } else if restarts || (is_behind && mends) {
            self.restarts += 1;
            line.restarts = self.restarts;
            ticket.place = None;
            return self.after_held(ticket);
        }
        if line.restarts != self.restarts {
            return Verdict::Drop;
        }
        // A message with no number of its own stays behind its line's last.
        let is_numbered = header.seq.is_some();
        let is_line_waiting = || self.held.iter().any(|held| held.ticket.line == ticket.line);
        match self.judge(ticket, image, wait) {
            Verdict::Apply if ticket.is_image => self.after_held(ticket),
            Verdict::Apply if !is_numbered && is_line_waiting() => Verdict::Hold,
            verdict => verdict,
        }
    }

    fn after_held(&self, ticket: &Ticket) -> Verdict {
        let follows = |first: &Held| !is_below(ticket.place, first.ticket.place);
        if self.is_releasing || self.held.front().is_some_and(follows) {
            Verdict::ApplyAfterHeld
        } else {
            Verdict::Apply
        }
    }

    /// Judges a message by its number, when it comes and again when it has waited.
    fn judge(&self, ticket: &Ticket, image: Option<Standing>, wait: Millis) -> Verdict {
        let header = &ticket.header;
        let last = image.map_or(self.removed_at, |image| image.last);
        let awaited_part = image.map_or(0, |image| image.awaited_part);
        let is_own = self.is_supplier(ticket.line);
        let apply_if = |is_wanted| if is_wanted { Verdict::Apply } else { Verdict::Drop };
        if ticket.is_image && header.part > 1 {
            // Two lines need not cut an image into the same parts.
            return apply_if(is_own && awaited_part != 0);
        }
        let order = match Order::of(header, last) {
            Order::Unnumbered if header.seq.is_some() && header.seq == last => Order::Repeat,
            Order::Unnumbered if header.seq.is_some() && last.is_some() => Order::Gap,
            order => order,
        };
        if ticket.is_image {
            let is_stuck = awaited_part != 0 && self.since_supplied(ticket.arrived) > wait;
            let is_wanted = image.is_some_and(|image| !image.is_good) || is_stuck;
            let lags = is_below(ticket.place, last) || (order == Order::Repeat && !is_own);
            return apply_if(is_wanted || order == Order::Next || !lags);
        }
        match order {
            Order::Unnumbered => Verdict::Apply,
            Order::Gap if is_below(header.seq, last) => Verdict::Drop,
            Order::Next | Order::Gap if image.is_none() => Verdict::Apply,
            Order::Next if header.part == awaited_part.max(1) => Verdict::Apply,
            Order::Next | Order::Gap => Verdict::Hold,
            // Feeds may send several messages under one number, and those are the supplier's.
            Order::Repeat if header.part == 1 => apply_if(is_own),
            Order::Repeat if awaited_part != 0 && header.part > awaited_part => Verdict::Hold,
            Order::Repeat => apply_if(header.part == awaited_part),
        }
    }

    /// Judges the message that [`Self::release`] gave. It is not held a second time.
    pub fn judge_again(
        &mut self,
        ticket: &Ticket,
        image: Option<Standing>,
        wait: Millis,
    ) -> Verdict {
        self.is_releasing = false;
        match self.judge(ticket, image, wait) {
            Verdict::Drop if !ticket.is_decided => Verdict::Drop,
            _ => Verdict::Apply,
        }
    }

    /// Whether a dropped message shows that the feed goes on without the subject: it is far too
    /// late for a copy, and no line on another connection stands where the subject does.
    pub fn is_left_behind(&self, ticket: &Ticket, last: Option<u64>) -> bool {
        let vouches =
            |line: &Line| line.publisher != ticket.publisher && !is_below(line.last, last);
        self.since_supplied(ticket.arrived) > LONGEST_LAG
            && ticket.header.seq != last
            && !self.feeding().any(vouches)
    }

    /// Notes a message that was applied, and the last number if it removed the image.
    pub fn supplied(&mut self, ticket: &Ticket, removed_at: Option<u64>) {
        self.supplier = Some((ticket.line, ticket.arrived));
        self.removed_at = removed_at;
    }

    /// Whether a message that is being applied after the number `last` leaves the subject short of
    /// a number that it once had. A lagging line's image does, until that line has caught up.
    pub fn leaves_behind(&mut self, ticket: &Ticket, last: Option<u64>) -> bool {
        let seq = ticket.header.seq;
        if ticket.is_image {
            let is_overdue = |(_, since)| ticket.arrived > since + LONGEST_LAG;
            if ticket.may_renumber || self.taken_back.is_some_and(is_overdue) {
                self.taken_back = None;
            } else if is_below(seq, last) && self.taken_back.is_none() {
                self.taken_back = last.map(|last| (last, ticket.arrived));
            }
        }
        self.taken_back.take_if(|&mut (from, _)| seq.is_some() && !is_below(seq, Some(from)));
        self.taken_back.is_some()
    }

    /// Keeps a message until its turn. Without `has_room`, its turn is now.
    pub fn hold(&mut self, mut message: Held, has_room: bool) {
        let turn = |held: &Held| (held.ticket.place, held.ticket.header.part);
        let (place, part) = turn(&message);
        let is_numbered = message.ticket.header.seq.is_some() && !message.ticket.is_image;
        let goes_first = |held: &Held| {
            let (its_place, its_part) = turn(held);
            held.is_due
                || place.is_none()
                || is_below(its_place, place)
                || (its_place == place && (its_part <= part || !is_numbered))
        };
        let at = self.held.partition_point(goes_first);
        self.held_bytes += message.footprint();
        let is_full = !has_room || self.held.len() >= MAX_HELD || self.held_bytes > MAX_HELD_BYTES;
        if message.ticket.is_decided || is_full {
            message.is_due = true;
            self.held.range_mut(..at).for_each(|held| held.is_due = true);
        }
        self.held.insert(at, message);
    }

    /// The first held message, if it has to wait no longer. It must be judged again before the next.
    pub fn release(&mut self, image: Option<Standing>, now: Millis, wait: Millis) -> Option<Held> {
        let first = self.held.front().filter(|_| !self.is_releasing)?;
        let is_due = first.is_due || now >= first.ticket.arrived + wait;
        if !is_due && self.judge(&first.ticket, image, wait) == Verdict::Hold {
            return None;
        }
        self.held_bytes -= first.footprint();
        self.is_releasing = true;
        let first = self.held.pop_front();
        if self.held.is_empty() {
            self.held = VecDeque::new();
        }
        first
    }

    /// Notes the lines that are gone. `is_lost` is given a publisher and when it was last heard.
    pub fn lose(&mut self, is_lost: impl Fn(u64, Millis) -> bool) {
        self.lines.iter_mut().for_each(|line| line.is_lost |= is_lost(line.publisher, line.heard));
    }

    /// The publisher to rely on: `current` while it feeds the subject, or else another that does.
    pub fn publisher(&self, current: u64) -> u64 {
        let publishers = self.feeding().map(|line| line.publisher);
        publishers.max_by_key(|&publisher| publisher == current).unwrap_or(current)
    }
}
