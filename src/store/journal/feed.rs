//! A durable's members, their lanes, and whose turn it is.
//!
//! Members take messages when they have room. So that the first to wake does not take a whole burst
//! while the others idle, new messages are set aside in equal parts for those in line.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::lane::{Lane, LaneId};
use super::member::{Member, MemberId, Membership, Role, Subscriber};
use super::numbers::Numbers;
use crate::clock::Millis;

/// How long messages stay set aside for a member that does not come for them.
const TURN_MS: Millis = 20;

#[derive(Default)]
pub struct Feed {
    pub members: HashMap<MemberId, Member>,
    pub lanes: HashMap<LaneId, Lane>,
    /// The lane of the members without a filter, and how many they are.
    common: Option<(LaneId, usize)>,
    /// Those of them that have run out of messages, the longest waiting first.
    line: VecDeque<MemberId>,
    /// The sum of their turns.
    set_aside: usize,
    pub turns_end_ms: Option<Millis>,
    /// Members to be woken by the next deal, whatever it gives them.
    to_wake: Vec<MemberId>,
    /// The members that are not browsers.
    pub takers: usize,
}

impl Feed {
    /// Adds a member, and says which lane it reads.
    pub fn join(
        &mut self,
        id: MemberId,
        subscriber: Arc<dyn Subscriber>,
        terms: Membership,
        acks: &Numbers,
    ) -> LaneId {
        let browses = terms.role == Role::Browses;
        let mut lane = id;
        if !browses && terms.filter.is_none() {
            let (common, users) = self.common.get_or_insert((id, 0));
            *users += 1;
            lane = *common;
        }
        self.lanes.entry(lane).or_insert_with(|| Lane::new(terms.filter.clone(), browses, acks));
        self.takers += usize::from(!browses);
        self.members.insert(id, Member::new(subscriber, terms, lane));
        lane
    }

    pub fn leave(&mut self, id: MemberId) -> Option<Member> {
        let member = self.members.remove(&id)?;
        self.takers -= usize::from(member.terms.role != Role::Browses);
        self.set_aside -= member.turn;
        if member.is_in_line {
            self.line.retain(|&other| other != id);
        }
        match &mut self.common {
            Some((lane, users @ 2..)) if *lane == member.lane => *users -= 1,
            _ => {
                self.common.take_if(|(lane, _)| *lane == member.lane);
                self.lanes.remove(&member.lane);
            }
        }
        Some(member)
    }

    fn is_common(&self, lane: LaneId) -> bool {
        self.common.is_some_and(|(common, _)| common == lane)
    }

    /// Whether the next message of a member's lane is not set aside for others.
    pub fn has_turn(&self, member: &Member, lane: &Lane) -> bool {
        member.turn > 0 || lane.ready() > self.set_aside || !self.is_common(member.lane)
    }

    /// Notes that a member has taken a message.
    pub fn use_turn(&mut self, id: MemberId) {
        let Some(member) = self.members.get_mut(&id) else { return };
        if member.turn > 0 {
            member.turn -= 1;
            self.set_aside -= 1;
        }
        if std::mem::take(&mut member.is_in_line) {
            self.line.retain(|&other| other != id);
        }
    }

    /// Notes that a member found nothing to take.
    pub fn wait(&mut self, id: MemberId) {
        let shared_lane = self.common.filter(|&(_, users)| users > 1).map(|(lane, _)| lane);
        let Some(member) = self.members.get_mut(&id) else { return };
        self.set_aside -= std::mem::take(&mut member.turn);
        if shared_lane != Some(member.lane) {
            self.wake_after_deal(id);
        } else if !std::mem::replace(&mut member.is_in_line, true) {
            self.line.push_back(id);
        }
    }

    pub fn wake_after_deal(&mut self, id: MemberId) {
        if let Some(member) = self.members.get_mut(&id)
            && !std::mem::replace(&mut member.awaits_disk, true)
        {
            self.to_wake.push(id);
        }
    }

    pub fn end_turns(&mut self) {
        self.turns_end_ms = None;
        if std::mem::take(&mut self.set_aside) > 0 {
            self.members.values_mut().for_each(|member| member.turn = 0);
        }
    }

    /// Shares out what is ready among those in line, and adds whom to wake to `woken`.
    pub fn deal(&mut self, now: Millis, woken: &mut Vec<Arc<dyn Subscriber>>) {
        for id in self.to_wake.drain(..) {
            if let Some(member) = self.members.get_mut(&id) {
                member.awaits_disk = false;
                woken.push(member.subscriber.clone());
            }
        }
        let Some((lane, _)) = self.common else { return };
        if self.set_aside == 0 {
            self.turns_end_ms = None;
        }
        let mut spare = self.lanes[&lane].ready().saturating_sub(self.set_aside);
        while spare > 0
            && let Some(id) = self.line.pop_front()
        {
            let member = self.members.get_mut(&id).expect("a member leaves the line as it goes");
            let part = spare.div_ceil(self.line.len() + 1).min(member.terms.window.max(1));
            member.is_in_line = false;
            member.turn += part;
            self.set_aside += part;
            spare -= part;
            woken.push(member.subscriber.clone());
            self.turns_end_ms.get_or_insert(now + TURN_MS);
        }
    }
}
