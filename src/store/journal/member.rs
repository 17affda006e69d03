//! One subscriber of a durable, and the terms on which it takes messages.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::lane::{Filter, LaneId};
use crate::clock::Millis;

/// Never used twice in one journal.
pub type MemberId = u64;

/// How a member stands to the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// The only member. It ends one that was there.
    #[default]
    TakesOver,
    /// The only member. It is refused if there is one.
    Alone,
    Shares,
    /// It gets copies, and changes nothing.
    Browses,
}

impl Role {
    /// The one of `members` that a new member with this role replaces, if it may join at all.
    pub fn rival<T>(
        self,
        mut members: impl Iterator<Item = (T, Self)>,
    ) -> Result<Option<T>, AttachError> {
        match (self, members.find(|(_, role)| *role != Self::Browses)) {
            (_, None) | (Self::Browses, _) | (Self::Shares, Some((_, Self::Shares))) => Ok(None),
            (Self::TakesOver, Some((rival, Self::TakesOver | Self::Alone))) => Ok(Some(rival)),
            _ => Err(AttachError::InUse),
        }
    }
}

#[derive(Clone, Default)]
pub struct Membership {
    pub role: Role,
    pub filter: Option<Filter>,
    /// The most messages that it holds at once.
    pub window: usize,
    pub ack_wait_ms: Option<Millis>,
    pub max_deliveries: Option<u32>,
}

/// The other side of a `Reader`. It is called with no lock of the journal's held, but dropped with
/// one, so it must own nothing whose drop calls the journal.
pub trait Subscriber: Send + Sync {
    /// There may be something to take.
    fn wake(&self);
    /// The reader will give nothing more.
    fn end(&self, why: Ended);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ended {
    Replaced,
    Deleted,
    /// It could not be joined after all, as when it was new and could not be saved.
    Refused {
        code: &'static str,
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachError {
    /// It has a member that the new one cannot be beside.
    InUse,
    Gone,
}

/// Names one delivery of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Receipt {
    pub number: u64,
    pub ticket: u64,
}

/// What a subscriber says of a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// It is to come again, and this delivery counts against it.
    Failed,
    /// The same, once this many milliseconds have passed.
    Postponed(u32),
    /// It is to come again for another message's sake, so this delivery does not count.
    Returned,
    /// It was only fetched ahead. Of a run of these, only the oldest counts.
    Released,
    /// It can never be handled, so it is a dead letter.
    Rejected,
    /// It is still being handled, so the wait for its acknowledgement starts again.
    Working,
}

#[derive(Debug, PartialEq)]
pub struct Taken {
    pub receipt: Receipt,
    pub time_ms: Millis,
    pub body: Bytes,
    /// It may have been seen before.
    pub redelivered: bool,
    /// The earlier deliveries that counted against it.
    pub failures: u32,
    /// The next call with the same `up_to` gives a message too.
    pub more: bool,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    Message(Taken),
    /// This many messages are missing here.
    Lost(u64),
    /// Something at or below `up_to` is not yet synced or read in.
    Waiting,
    /// Nothing at or below `up_to` is left for this member.
    CaughtUp,
}

pub struct Member {
    pub subscriber: Arc<dyn Subscriber>,
    pub terms: Membership,
    pub lane: LaneId,
    /// How many of the shared lane's messages are set aside for it.
    pub turn: usize,
    /// It asked for a message and got none, so it is in the line for a turn.
    pub is_in_line: bool,
    /// It must be woken after the next read or sync, even if that brings it nothing.
    pub awaits_disk: bool,
    /// Losses that it was told since its last message. An event has no acknowledgement, so they
    /// are settled with its next message, and until then each new subscriber is told again.
    pub told: Vec<Range<u64>>,
    /// Messages that could not be stored, and that it has not been told of.
    pub dropped: u64,
    /// Deliveries that were taken from it for being late, and that it has not heard of.
    pub overdue: Vec<Receipt>,
    /// Releasing a delivery with a ticket up to this does not count: one before it has.
    pub released_up_to: u64,
}

impl Member {
    pub fn new(subscriber: Arc<dyn Subscriber>, terms: Membership, lane: LaneId) -> Self {
        Self {
            subscriber,
            terms,
            lane,
            turn: 0,
            is_in_line: false,
            awaits_disk: false,
            told: Vec::new(),
            dropped: 0,
            overdue: Vec::new(),
            released_up_to: 0,
        }
    }
}
