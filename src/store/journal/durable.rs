//! The rules by which one durable hands messages to its members and takes them back.

use std::mem::take;
use std::sync::Arc;

use super::agenda::Agenda;
use super::catalog::Entry;
use super::feed::Feed;
use super::lane::{Ahead, LaneId, Stored};
use super::member::{
    AttachError, MemberId, Membership, Next, Outcome, Receipt, Role, Subscriber, Taken,
};
use super::progress::{Out, Progress, SEND_ALLOWANCE};
use super::types::{DEAD_QUEUE, DeadReason, DurableId, DurableInfo, Position};
use crate::clock::Millis;

/// Looking for overdue messages passes all that are out, so it is done at most this often.
const OVERDUE_PAUSE: Millis = 20;

/// What is known of a delivery whose message comes back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Return {
    /// The subscriber says that its application never saw it.
    Unseen,
    Seen,
    /// It counts against the message.
    Failed,
}

pub struct Durable {
    pub progress: Progress,
    pub feed: Feed,
    pub is_saved: bool,
    /// Its first message in the batch that is filling, and in the one that is being written.
    pub first_queued: Option<Position>,
    pub first_writing: Option<Position>,
    last_ticket: u64,
    /// No message is overdue before this.
    overdue_ms: Option<Millis>,
    /// Its entry in [`Agenda::timers`].
    pub timer_ms: Option<Millis>,
}

impl Durable {
    pub fn new(id: DurableId, entry: Entry) -> Self {
        Self {
            progress: Progress::new(id, entry),
            feed: Feed::default(),
            is_saved: false,
            first_queued: None,
            first_writing: None,
            last_ticket: 0,
            overdue_ms: None,
            timer_ms: None,
        }
    }

    pub fn describe(&self) -> DurableInfo {
        let progress = &self.progress;
        let floor = progress.floor();
        let read_ahead = self.feed.lanes.values().find_map(|lane| match lane.front()? {
            Ahead::Message(message) if message.number == floor => Some(message.time_ms),
            _ => None,
        });
        let oldest_ms = progress.out.get(&floor).map(|out| out.time_ms).or(read_ahead);
        DurableInfo {
            id: progress.id,
            definition: progress.entry.definition.clone(),
            backlog: progress.backlog(),
            oldest_unix_ms: oldest_ms
                .or(progress.oldest_ms)
                .filter(|_| floor < progress.entry.stored),
            unacknowledged: progress.out.len(),
            members: self.feed.takers,
            dead_letters: progress.entry.dead_letters,
        }
    }

    /// The member that a new one with `role` replaces, if it may join at all.
    pub fn rival_of(&self, role: Role) -> Result<Option<MemberId>, AttachError> {
        role.rival(self.feed.members.iter().map(|(&id, member)| (id, member.terms.role)))
    }

    pub fn join(
        &mut self,
        id: MemberId,
        subscriber: Arc<dyn Subscriber>,
        mut terms: Membership,
        agenda: &mut Agenda,
    ) {
        if self.is_dead_queue() {
            terms.max_deliveries = None;
        }
        let lanes_before = self.feed.lanes.len();
        let takers_before = self.feed.takers;
        let lane = self.feed.join(id, subscriber, terms, &self.progress.entry.acks);
        agenda.lanes += self.feed.lanes.len() - lanes_before;
        if takers_before == 0 && self.feed.takers > 0 {
            self.save_now(agenda);
        }
        self.request_read(lane, agenda);
    }

    /// Takes back all that a member holds, of which only the oldest counts as failed.
    pub fn leave(&mut self, id: MemberId, agenda: &mut Agenda) -> Option<Arc<dyn Subscriber>> {
        let lanes_before = self.feed.lanes.len();
        let member = self.feed.leave(id)?;
        agenda.lanes -= lanes_before - self.feed.lanes.len();
        if member.terms.role != Role::Browses {
            self.take_back_all(id, [Return::Failed, Return::Seen], agenda);
            agenda.to_deal.push(self.progress.id);
            if self.feed.takers == 0 {
                // Withdraws the allowance, so that what comes while nobody is there is never flagged.
                self.save_now(agenda);
            }
        }
        Some(member.subscriber)
    }

    pub fn take_back_all(
        &mut self,
        id: MemberId,
        [oldest, others]: [Return; 2],
        agenda: &mut Agenda,
    ) {
        let held = self.progress.out.iter().filter(|(_, out)| out.holder == Some(id));
        let held: Vec<_> = held.map(|(&number, _)| number).collect();
        for (index, number) in held.into_iter().enumerate() {
            self.take_back(number, if index == 0 { oldest } else { others }, agenda);
        }
    }

    fn is_dead_queue(&self) -> bool {
        self.progress.entry.definition.name == DEAD_QUEUE
    }

    fn save_now(&mut self, agenda: &mut Agenda) {
        self.progress.mark_changed(agenda);
        agenda.must_save = true;
    }

    /// Asks for a lane's next messages to be read if it is running low.
    pub fn request_read(&mut self, id: LaneId, agenda: &mut Agenda) {
        if let Some(lane) = self.feed.lanes.get_mut(&id)
            && !lane.is_hungry
            && lane.needs_reading(self.progress.entry.stored, agenda.read_ahead_limit())
        {
            lane.is_hungry = true;
            agenda.hungry.push_back((self.progress.id, id));
        }
    }

    pub fn request_reads(&mut self, agenda: &mut Agenda) {
        let lanes: smallvec::SmallVec<[LaneId; 4]> = self.feed.lanes.keys().copied().collect();
        lanes.into_iter().for_each(|lane| self.request_read(lane, agenda));
    }

    /// The next thing for a member, if its position is at most `up_to`.
    pub fn next(
        &mut self,
        id: MemberId,
        up_to: Position,
        now: Millis,
        agenda: &mut Agenda,
    ) -> Next {
        let Some(member) = self.feed.members.get_mut(&id) else { return Next::CaughtUp };
        let lane = member.lane;
        let lost = take(&mut member.dropped) + self.clear_front(id, now, agenda);
        let next = if lost > 0 {
            agenda.stats.lost += lost;
            Next::Lost(lost)
        } else if let Some(message) = self.pop(id, up_to, agenda) {
            Next::Message(self.hand_out(id, message, up_to, now, agenda))
        } else {
            self.feed.wait(id);
            if self.is_loading(lane, up_to) { Next::Waiting } else { Next::CaughtUp }
        };
        self.request_read(lane, agenda);
        next
    }

    /// Drops from the front of a member's lane all that cannot be delivered, and says how many of
    /// those messages are lost.
    fn clear_front(&mut self, id: MemberId, now: Millis, agenda: &mut Agenda) -> u64 {
        let Feed { members, lanes, .. } = &mut self.feed;
        let Some(member) = members.get_mut(&id) else { return 0 };
        let Some(lane) = lanes.get_mut(&member.lane) else { return 0 };
        let progress = &mut self.progress;
        let mut lost = 0;
        while let Some(front) = lane.front() {
            match front {
                Ahead::Missing(numbers) => {
                    lost += progress.entry.acks.missing_in(numbers.clone());
                    member.told.push(numbers.clone());
                }
                Ahead::Message(message) => {
                    let is_out = progress.out.contains_key(&message.number);
                    let has_expired = message.expires_ms.is_some_and(|expiry| expiry <= now);
                    if has_expired && !is_out {
                        let is_new = progress.finish(message.number, Some(message.time_ms), agenda);
                        agenda.stats.expired += u64::from(is_new);
                    }
                    let is_free = lane.browses || !is_out;
                    if is_free && !has_expired && !progress.entry.acks.contains(message.number) {
                        break;
                    }
                }
            }
            lane.pop();
        }
        lost
    }

    /// The message that a member would get next, if nothing holds it back but the allowance.
    fn front(&self, id: MemberId, up_to: Position) -> Option<&Stored> {
        let member = self.feed.members.get(&id)?;
        let lane = self.feed.lanes.get(&member.lane)?;
        let Ahead::Message(message) = lane.front()? else { return None };
        (message.position <= up_to && self.feed.has_turn(member, lane)).then_some(message)
    }

    fn pop(&mut self, id: MemberId, up_to: Position, agenda: &mut Agenda) -> Option<Stored> {
        let number = self.front(id, up_to)?.number;
        let member = self.feed.members.get(&id)?;
        let lane = member.lane;
        if member.terms.role != Role::Browses {
            let progress = &mut self.progress;
            let is_allowed = number < progress.may_send_below;
            progress.reach = progress.reach.max(number + u64::from(is_allowed));
            if number.saturating_add(SEND_ALLOWANCE / 2) >= progress.may_send_below {
                self.save_now(agenda);
            }
            if !is_allowed {
                return None;
            }
        }
        self.feed.use_turn(id);
        match self.feed.lanes.get_mut(&lane)?.pop()? {
            Ahead::Message(message) => Some(message),
            Ahead::Missing(_) => unreachable!("the front was a message"),
        }
    }

    fn hand_out(
        &mut self,
        id: MemberId,
        message: Stored,
        up_to: Position,
        now: Millis,
        agenda: &mut Agenda,
    ) -> Taken {
        let Stored { number, time_ms, body, .. } = message;
        if self.progress.sizes.is_unknown() {
            self.progress.sizes.add(body.len());
        }
        let redelivered = self.progress.is_repeat(number);
        self.last_ticket += 1;
        let ticket = self.last_ticket;
        let member = self.feed.members.get_mut(&id).expect("it has just taken the message");
        let covers = take(&mut member.told);
        let Membership { role, ack_wait_ms, max_deliveries, .. } = member.terms;
        if role != Role::Browses {
            let due_ms = ack_wait_ms.map(|wait| now + wait);
            let out = Out { holder: Some(id), ticket, time_ms, due_ms, max_deliveries, covers };
            let before = self.progress.out.insert(number, out);
            debug_assert!(before.is_none(), "a message has one holder at a time");
            agenda.stats.redelivered += u64::from(redelivered);
            if let Some(due_ms) = due_ms {
                self.watch_deadline(due_ms, agenda);
            }
        }
        // Where others take messages too, no next one can be promised.
        let is_sure = |next: &Stored| {
            next.number < self.progress.may_send_below
                && next.expires_ms.is_none()
                && !self.progress.entry.acks.contains(next.number)
                && !self.progress.out.contains_key(&next.number)
        };
        let more = self.feed.takers == 1 && self.front(id, up_to).is_some_and(is_sure);
        let failures = self.progress.failures(number);
        Taken { receipt: Receipt { number, ticket }, time_ms, body, redelivered, failures, more }
    }

    /// Whether a lane may yet get a message at or below `up_to`, once the disk has done its part.
    pub fn is_loading(&self, lane: LaneId, up_to: Position) -> bool {
        let Some(lane) = self.feed.lanes.get(&lane) else { return false };
        if let Some(Ahead::Message(next)) = lane.front() {
            return next.position <= up_to && next.number >= self.progress.may_send_below;
        }
        let is_unread = lane.cursor < self.progress.entry.stored && lane.passed < up_to;
        let unsynced = self.first_writing.or(self.first_queued);
        !lane.again.is_empty() || is_unread || unsynced.is_some_and(|first| first <= up_to)
    }

    pub fn settle(
        &mut self,
        id: MemberId,
        receipt: Receipt,
        outcome: Outcome,
        now: Millis,
        agenda: &mut Agenda,
    ) {
        let Some(member) = self.feed.members.get_mut(&id) else { return };
        if member.terms.role == Role::Browses {
            return;
        }
        let number = receipt.number;
        let Some(out) = self.progress.current(receipt).filter(|out| out.holder == Some(id)) else {
            // The work was done, although late. Only a move that has begun is not called off.
            let is_moving = self.progress.out.get(&number).is_some_and(|out| out.holder.is_none());
            if outcome == Outcome::Done && !is_moving {
                agenda.stats.acknowledged += u64::from(self.progress.finish(number, None, agenda));
            }
            return;
        };
        match outcome {
            Outcome::Done => {
                self.progress.finish(number, None, agenda);
                agenda.stats.acknowledged += 1;
            }
            Outcome::Working => out.due_ms = member.terms.ack_wait_ms.map(|wait| now + wait),
            Outcome::Failed => self.take_back(number, Return::Failed, agenda),
            Outcome::Postponed(delay_ms) => {
                let due_ms = now + Millis::from(delay_ms);
                out.due_ms = Some(due_ms);
                self.watch_deadline(due_ms, agenda);
            }
            Outcome::Returned => self.take_back(number, Return::Seen, agenda),
            Outcome::Released => {
                let mut older = self.progress.out.range(..number).map(|(_, out)| out.holder);
                let counts = receipt.ticket > member.released_up_to
                    && older.all(|holder| holder.is_some_and(|it| it != id));
                if counts {
                    member.released_up_to = self.last_ticket;
                }
                self.take_back(
                    number,
                    if counts { Return::Failed } else { Return::Unseen },
                    agenda,
                );
            }
            Outcome::Rejected => self.bury(number, DeadReason::Rejected, agenda),
        }
    }

    /// Takes back a message that a member had acknowledged in a transaction. That is the delivery
    /// that counts, and not one that the member had fetched ahead and now releases.
    pub fn roll_back(&mut self, id: MemberId, number: u64, agenda: &mut Agenda) {
        if let Some(member) = self.feed.members.get_mut(&id) {
            member.released_up_to = self.last_ticket;
        }
        self.take_back(number, Return::Failed, agenda);
    }

    /// Makes a message that is out available again, or a dead letter if it has failed too often.
    pub fn take_back(&mut self, number: u64, known: Return, agenda: &mut Agenda) {
        let Some(out) = self.progress.out.get(&number) else { return };
        let limit = out.max_deliveries;
        if known == Return::Failed {
            let failures = self.progress.count_failure(number);
            if limit.is_some_and(|limit| failures >= limit) {
                return self.bury(number, DeadReason::MaxDeliveries, agenda);
            }
        }
        self.put_aside(number, known, agenda);
        self.feed.lanes.values_mut().for_each(|lane| lane.take_back(number));
        self.request_reads(agenda);
    }

    /// Ends a delivery, and leaves the message to lanes that have not passed it yet.
    pub fn put_aside(&mut self, number: u64, known: Return, agenda: &mut Agenda) {
        let Some(out) = self.progress.out.remove(&number) else { return };
        if known != Return::Unseen {
            self.progress.entry.seen.insert_one(number);
        }
        if number == self.progress.floor() {
            self.progress.oldest_ms = Some(out.time_ms);
        }
        self.progress.mark_changed(agenda);
    }

    fn bury(&mut self, number: u64, reason: DeadReason, agenda: &mut Agenda) {
        if self.is_dead_queue() {
            return self.put_aside(number, Return::Seen, agenda);
        }
        if let Some(out) = self.progress.out.get_mut(&number) {
            out.holder = None;
            agenda.to_bury.push_back(((self.progress.id, number), reason));
        }
    }

    fn watch_deadline(&mut self, due_ms: Millis, agenda: &mut Agenda) {
        if self.overdue_ms.is_none_or(|known| due_ms < known) {
            self.overdue_ms = Some(due_ms);
            self.set_timer(agenda);
        }
    }

    /// Has a member told that a message could not be stored.
    pub fn note_loss(&mut self, agenda: &mut Agenda) {
        let Some((&first, member)) = self.feed.members.iter_mut().next() else { return };
        member.dropped += 1;
        self.feed.wake_after_deal(first);
        agenda.to_deal.push(self.progress.id);
    }

    /// Ends turns that were not used, and takes back what was not acknowledged in time.
    pub fn on_timer(&mut self, now: Millis, agenda: &mut Agenda) {
        self.timer_ms = None;
        if self.feed.turns_end_ms.is_some_and(|end| end <= now) {
            self.feed.end_turns();
        }
        if self.overdue_ms.take_if(|due| *due <= now).is_some() {
            self.take_back_overdue(now, agenda);
        }
        agenda.to_deal.push(self.progress.id);
    }

    fn take_back_overdue(&mut self, now: Millis, agenda: &mut Agenda) {
        let mut overdue = Vec::new();
        for (&number, out) in &self.progress.out {
            let Some((holder, due)) = out.holder.zip(out.due_ms) else { continue };
            if due <= now {
                overdue.push((holder, Receipt { number, ticket: out.ticket }));
            } else {
                let due = due.max(now + OVERDUE_PAUSE);
                self.overdue_ms = Some(self.overdue_ms.map_or(due, |known| known.min(due)));
            }
        }
        for (holder, receipt) in overdue {
            if let Some(member) = self.feed.members.get_mut(&holder) {
                member.overdue.push(receipt);
            }
            self.feed.wake_after_deal(holder);
            self.take_back(receipt.number, Return::Failed, agenda);
        }
    }

    pub fn set_timer(&mut self, agenda: &mut Agenda) {
        let Some(due) = self.overdue_ms.into_iter().chain(self.feed.turns_end_ms).min() else {
            return;
        };
        if self.timer_ms.is_none_or(|set| due < set) {
            if let Some(set) = self.timer_ms.replace(due) {
                agenda.timers.remove(&(set, self.progress.id));
            }
            agenda.timers.insert((due, self.progress.id));
            agenda.has_new_deadline = true;
        }
    }
}
