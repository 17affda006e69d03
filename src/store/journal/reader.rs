//! A member's handle on a durable.

use std::mem::take;
use std::sync::Arc;

use super::agenda::Agenda;
use super::durable::{Durable, Return};
use super::intake::Append;
use super::member::{AttachError, Ended, MemberId, Membership, Next, Outcome, Receipt, Subscriber};
use super::record::Address;
use super::sizes::Arrears;
use super::state::Shared;
use super::types::{DurableId, Lifetime, Position};
use crate::clock::Millis;

/// Dropping it leaves the durable. Once it has [ended](Subscriber::end), it is always caught up and
/// what it settles counts for nothing.
pub struct Reader {
    shared: Arc<Shared>,
    durable: DurableId,
    member: MemberId,
}

impl Reader {
    pub(super) fn attach(
        shared: Arc<Shared>,
        id: DurableId,
        terms: Membership,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Self, AttachError> {
        let (member, replaced) = shared.change(|state| {
            let durable = state.durables.get_mut(&id).ok_or(AttachError::Gone)?;
            let rival = durable.rival_of(terms.role)?;
            let replaced = rival.and_then(|rival| durable.leave(rival, &mut state.agenda));
            state.last_member += 1;
            durable.join(state.last_member, subscriber, terms, &mut state.agenda);
            Ok((state.last_member, replaced))
        })?;
        if let Some(replaced) = replaced {
            replaced.end(Ended::Replaced);
        }
        Ok(Self { shared, durable: id, member })
    }

    fn with<R>(&self, act: impl FnOnce(&mut Durable, &mut Agenda) -> R) -> Option<R> {
        self.shared.change(|state| {
            let durable = state.durables.get_mut(&self.durable).filter(|_| !state.is_closed)?;
            durable.feed.members.contains_key(&self.member).then(|| act(durable, &mut state.agenda))
        })
    }

    pub fn durable(&self) -> DurableId {
        self.durable
    }

    /// Stores a message for this durable alone, unless `most` are waiting there or it does not fit:
    /// a member is then told of the loss. Returns whether the journal is behind.
    pub fn add(&self, append: Append<'_>, most: u64, now: Millis) -> bool {
        self.shared.change(|state| {
            let has_room = |durable: &Durable| durable.progress.has_fewer_than(most);
            let is_stored = state.durables.get(&self.durable).is_some_and(has_room)
                && state.add(Append { durables: &[self.durable], ..append }, now);
            if !is_stored && let Some(durable) = state.durables.get_mut(&self.durable) {
                durable.note_loss(&mut state.agenda);
            }
            state.intake.appended().is_behind()
        })
    }

    /// Stores a dead letter for a message that reached the member past the journal, if there is room.
    pub fn add_dead_letter(&self, body: &[u8], now: Millis) {
        self.shared.change(|state| state.add_dead_letter(body, now));
    }

    /// Whether the durable's creation is synced. If not, the subscriber is woken when it is.
    pub fn is_ready(&self) -> bool {
        let is_ready = self.with(|durable, _| {
            if !durable.is_saved {
                durable.feed.wake_after_deal(self.member);
            }
            durable.is_saved
        });
        is_ready == Some(true)
    }

    /// The next thing to send, if its position is at most `up_to`. After [`Next::Waiting`] or
    /// [`Next::CaughtUp`], the subscriber is woken when there is something for it.
    pub fn next(&self, up_to: Position, now: Millis) -> Next {
        let next = self.with(|durable, agenda| durable.next(self.member, up_to, now, agenda));
        next.unwrap_or(Next::CaughtUp)
    }

    pub fn arrears(&self) -> Arrears {
        let arrears =
            self.with(|durable, _| durable.progress.sizes.weigh(durable.progress.backlog()));
        arrears.unwrap_or_default()
    }

    /// The position of the newest message in the journal, synced or not.
    pub fn mark(&self) -> Position {
        self.shared.state.lock().intake.last_appended
    }

    /// Whether a message at or below `mark` may still come. If so, the subscriber will be woken.
    pub fn is_loading(&self, mark: Position) -> bool {
        let is_loading = self.with(|durable, _| {
            let lane = durable.feed.members[&self.member].lane;
            let is_loading = durable.is_loading(lane, mark);
            if is_loading {
                durable.feed.wake_after_deal(self.member);
            }
            is_loading
        });
        is_loading == Some(true)
    }

    /// The deliveries whose `ack_wait` has run out since the last call. The member no longer holds
    /// them, though [`Outcome::Done`] still counts.
    pub fn take_overdue(&self) -> Vec<Receipt> {
        let overdue = self.with(|durable, _| {
            durable.feed.members.get_mut(&self.member).map(|member| take(&mut member.overdue))
        });
        overdue.flatten().unwrap_or_default()
    }

    pub fn settle(&self, receipt: Receipt, outcome: Outcome, now: Millis) {
        self.with(|durable, agenda| durable.settle(self.member, receipt, outcome, now, agenda));
    }

    /// Gives back all that the member holds, as only fetched ahead.
    pub fn release_all(&self, oldest_counts: bool) {
        let oldest = if oldest_counts { Return::Failed } else { Return::Unseen };
        self.with(|durable, agenda| {
            durable.take_back_all(self.member, [oldest, Return::Unseen], agenda)
        });
    }

    /// Gives back a message that was taken and not sent.
    pub fn put_back(&self, receipt: Receipt) {
        self.with(|durable, agenda| {
            if durable.progress.current(receipt).is_some() {
                durable.take_back(receipt.number, Return::Unseen, agenda);
            }
        });
    }

    /// As [`Self::put_back`], but only a later reader gets it.
    pub fn pass_over(&self, receipt: Receipt) {
        self.with(|durable, agenda| {
            if durable.progress.current(receipt).is_some() {
                durable.put_aside(receipt.number, Return::Unseen, agenda);
            }
        });
    }

    /// Takes a delivery out of the member's hands, for a transaction to acknowledge. `None` if the
    /// member no longer has it.
    pub fn hold(&self, receipt: Receipt) -> Option<Held> {
        let holder = self.with(|durable, _| durable.progress.current(receipt)?.holder.take());
        holder.flatten()?;
        Some(Held {
            shared: Some(self.shared.clone()),
            member: self.member,
            address: (self.durable, receipt.number),
        })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.shared.change(|state| {
            let durable = state.durables.get_mut(&self.durable).filter(|_| !state.is_closed);
            let Some(durable) = durable else { return };
            durable.leave(self.member, &mut state.agenda);
            let lifetime = durable.progress.entry.definition.lifetime;
            if lifetime == Lifetime::UntilLastMember && durable.feed.members.is_empty() {
                drop(state.delete(self.durable));
            }
        });
    }
}

/// A message that a transaction will acknowledge. Dropping it is a failed delivery.
pub struct Held {
    /// `None` once the journal has taken it over.
    shared: Option<Arc<Shared>>,
    member: MemberId,
    pub(super) address: Address,
}

impl Held {
    pub(super) fn disarm(mut self) {
        self.shared = None;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Some(shared) = &self.shared else { return };
        let (id, number) = self.address;
        shared.change(|state| {
            if let Some(durable) = state.durables.get_mut(&id) {
                durable.roll_back(self.member, number, &mut state.agenda);
            }
        });
    }
}
