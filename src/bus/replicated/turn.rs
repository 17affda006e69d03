//! One change of a durable's progress: what this node's members have said, and what they get next.
//! It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::bank::Bank;
use super::catalog::Entry;
use super::kept::Kept;
use super::progress::{Burials, Member, Out, Progress};
use super::seat::{Seat, Word};
use crate::broker::{DEAD_QUEUE, Refusal, Selector};
use crate::clock::{self, Millis};
use crate::store::journal::{DeadReason, Ended, Return, Role, Stats};

const MAX_MEMBERS: usize = 1024;

/// A seat as it was when the turn began, and what the turn has for it.
pub struct Part {
    pub seat: Arc<Seat>,
    pub words: Vec<(u64, Word)>,
    pub room: usize,
    pub has_started: bool,
    pub is_leaving: bool,
    pub asked: u64,
    pub handed: Vec<u64>,
    pub lost: u64,
    /// It was not a member, and now is.
    pub has_joined: bool,
    pub ended: Option<Ended>,
}

impl Part {
    pub fn of(seat: &Arc<Seat>) -> Self {
        let mut state = seat.state.lock();
        Self {
            seat: seat.clone(),
            room: state.room(seat.terms.window),
            words: state.words.clone(),
            has_started: state.has_started,
            is_leaving: state.is_leaving,
            asked: state.asked,
            handed: Vec::new(),
            lost: 0,
            has_joined: false,
            ended: None,
        }
    }

    fn accepts(&self, kept: &Kept) -> bool {
        self.seat.terms.filter.as_ref().is_none_or(|accepts| accepts(&kept.record))
    }
}

/// The messages that a node has read for one durable.
#[derive(Default)]
pub struct Shelf {
    /// All from the cursor up to the last of them, and some that have come back. `None` is lost.
    pub messages: BTreeMap<u64, Option<Kept>>,
    /// They have come back, and no member here takes them.
    pub unwanted: BTreeSet<u64>,
}

pub struct Turn<'a> {
    pub bank: &'a Bank,
    pub entry: &'a Entry,
    pub selector: Option<&'a Selector>,
    pub progress: Progress,
    pub parts: Vec<Part>,
    pub burials: Burials,
    pub counts: Stats,
    /// The part that is offered the next message.
    pub next_part: usize,
}

impl Turn<'_> {
    pub fn take_words(&mut self) {
        let Self { progress, parts, burials, counts, entry, .. } = self;
        for part in parts {
            let member = part.seat.id;
            for &(seq, word) in &part.words {
                match word {
                    Word::Done => {
                        counts.acknowledged += u64::from(progress.out.remove(&seq).is_some())
                    }
                    Word::Expired => {
                        counts.expired += u64::from(progress.out.remove(&seq).is_some())
                    }
                    Word::Back(known) => progress.take_back(member, seq, known, burials),
                    Word::Rejected if entry.definition.name == DEAD_QUEUE => {
                        progress.take_back(member, seq, Return::Seen, burials)
                    }
                    Word::Rejected if progress.holds(member, seq) => {
                        progress.bury(seq, DeadReason::Rejected, burials)
                    }
                    Word::Rejected => {}
                }
            }
            if part.is_leaving {
                progress.remove_member(member, Return::Failed, burials);
            }
        }
    }

    /// Takes out the members of lost nodes, which is no fault of their messages, and puts in this node's.
    pub fn update_members(&mut self) {
        let lost = self.progress.members.iter().filter(|member| self.bank.is_lost(member.node));
        for id in lost.map(|member| member.id).collect::<Vec<_>>() {
            self.progress.remove_member(id, Return::Seen, &mut self.burials);
        }
        for index in 0..self.parts.len() {
            let part = &self.parts[index];
            if !part.is_leaving && self.progress.member(part.seat.id).is_none() {
                self.join(index);
            }
        }
    }

    fn join(&mut self, index: usize) {
        let Self { progress, bank, .. } = self;
        let part = &mut self.parts[index];
        let Seat { id, terms, since, .. } = &*part.seat;
        // One that has been taken out comes back only if that ends no other.
        let role = if part.has_started && terms.role == Role::TakesOver {
            Role::Alone
        } else {
            terms.role
        };
        match role.rival(progress.members.iter().map(|member| (member.id, member.role))) {
            Ok(_) if progress.members.len() >= MAX_MEMBERS => {
                part.ended = Some(Refusal::Limit("durable_members").into())
            }
            Ok(rival) => {
                rival.into_iter().for_each(|rival| {
                    progress.remove_member(rival, Return::Failed, &mut self.burials)
                });
                let max_deliveries = terms.max_deliveries;
                progress.members.push(Member {
                    id: *id,
                    node: bank.origin(),
                    role: terms.role,
                    max_deliveries,
                    turn: 0,
                });
                part.has_joined = true;
            }
            Err(_) if part.has_started => part.ended = Some(Ended::Replaced),
            // Until then the other may be this very client, on a node that has just died.
            Err(_)
                if progress
                    .members
                    .iter()
                    .any(|member| bank.is_heard_since(member.node, *since)) =>
            {
                part.ended = Some(Refusal::InUse.into());
            }
            Err(_) => {}
        }
    }

    /// Hands out what has come back, and then what is new, as far as members have room. Returns false
    /// if it stopped for want of a message that is not on the shelf.
    pub fn hand_out(&mut self, shelf: &mut Shelf, most_out: usize) -> bool {
        for part in &mut self.parts {
            part.room *= usize::from(self.progress.member(part.seat.id).is_some());
        }
        let now = clock::now();
        let returned = self
            .progress
            .out
            .iter()
            .filter(|(seq, out)| out.holder.is_none() && !shelf.unwanted.contains(seq));
        for seq in returned.map(|(&seq, _)| seq).collect::<Vec<_>>() {
            match shelf.messages.get(&seq) {
                _ if !self.has_room() => return true,
                None => return false,
                Some(None) => {
                    self.progress.out.remove(&seq);
                    self.parts
                        .iter_mut()
                        .find(|part| part.room > 0)
                        .into_iter()
                        .for_each(|part| part.lost += 1);
                }
                Some(Some(kept)) => shelf.unwanted.extend(self.offer(kept, now)),
            }
        }
        // The other nodes' members get their share of a burst.
        let own =
            self.progress.members.iter().filter(|member| member.node == self.bank.origin()).count();
        let ahead = shelf.messages.range(self.progress.cursor..);
        let share = (ahead.clone().count() * own).div_ceil(self.progress.members.len().max(1));
        for kept in ahead.take(share).filter_map(|(_, kept)| kept.as_ref()) {
            if !self.has_room() || self.progress.out.len() >= most_out {
                break;
            }
            self.progress.cursor = kept.seq + 1;
            if self.keeps(kept) {
                self.progress.out.insert(kept.seq, Out::default());
                shelf.unwanted.extend(self.offer(kept, now));
            }
        }
        true
    }

    fn has_room(&self) -> bool {
        self.parts.iter().any(|part| part.room > 0)
    }

    /// Whether a message on the durable's subjects is the durable's. All its members are one user.
    fn keeps(&self, kept: &Kept) -> bool {
        let message = kept.message();
        let account = self.parts.iter().find_map(|part| part.seat.account.as_ref());
        kept.is_for(self.entry.id)
            && self.selector.is_none_or(|selector| selector.matches(&message))
            && (self.entry.is_queue()
                || account.is_none_or(|account| account.rights.load().may_hear(message.subject)))
    }

    /// Hands a message to the next member in turn. Returns its number if none here would ever take it.
    fn offer(&mut self, kept: &Kept, now: Millis) -> Option<u64> {
        if kept.has_expired(now) {
            self.progress.out.remove(&kept.seq);
            self.counts.expired += 1;
            return None;
        }
        let count = self.parts.len();
        let mut in_turn = (0..count).map(|step| (self.next_part + step) % count);
        let Some(index) =
            in_turn.find(|&index| self.parts[index].room > 0 && self.parts[index].accepts(kept))
        else {
            return (!self.parts.iter().any(|part| part.accepts(kept))).then_some(kept.seq);
        };
        let part = &mut self.parts[index];
        part.room -= 1;
        part.handed.push(kept.seq);
        let out = self.progress.out.entry(kept.seq).or_default();
        out.holder = Some(part.seat.id);
        self.counts.redelivered += u64::from(out.was_seen);
        self.progress.last_taker = self.bank.origin();
        self.next_part = index + 1;
        None
    }
}
