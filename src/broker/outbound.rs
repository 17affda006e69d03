//! The messages of one batch that the bus is to carry, each with the time of its publishing.

use super::order::{Evidence, MessageId, Order, Published, Span};
use super::parcel::{Item, ItemKind, Notes, Parcel};
use super::record::Message;
use super::refusal::Refusal;
use crate::clock::{self, MILLISECOND, Nanos};

/// A shorter wait of a publisher is taken for none, as a shorter stall of the node is.
const SHORTEST_HOLD: Nanos = 50 * MILLISECOND;
/// This long after a wait, what a publisher sent during it has been read.
const CATCHING_UP: Nanos = 100 * MILLISECOND;

/// What publishing asks of a VPN's link to other nodes. None of it blocks.
pub trait Carrier: Send + Sync {
    fn order(&self) -> &Order;

    fn carries(&self, subject: &[u8]) -> bool;

    /// Whether the bus now chooses the member of each queue group for the messages that it carries.
    fn serves_groups(&self) -> bool;

    /// Whether a message that is not carried answers a request that came from the bus, and can cross.
    fn owes_reply(&self, message: &Message<'_>) -> bool;

    /// Refuses a message that would not cross intact.
    fn admit(&self, message: &Message<'_>) -> Result<(), Refusal>;

    /// The earliest time at which a message that is read `now` may have reached this machine.
    fn unread_since(&self, now: Nanos) -> Nanos;

    fn send(&self, parcel: Parcel);
}

/// The last time for which the broker did not read a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Held(Span);

impl Held {
    pub fn note(&mut self, from: Nanos, until: Nanos) {
        if until >= from + SHORTEST_HOLD {
            self.0 = Span { earliest: self.unread_since(from), latest: until };
        }
    }

    fn unread_since(self, now: Nanos) -> Nanos {
        if now < self.0.latest + CATCHING_UP { self.0.earliest } else { now }
    }
}

pub struct Outbound<'a> {
    pub carrier: &'a dyn Carrier,
    connection: u64,
    held: Held,
    /// Begun at the first message, so that other batches read no clock.
    parcel: Option<Parcel>,
    /// Rises with each message, so that no two of a batch have the same.
    time: Nanos,
}

impl<'a> Outbound<'a> {
    pub fn new(carrier: &'a dyn Carrier, connection: u64, held: Held) -> Self {
        Self { carrier, connection, held, parcel: None, time: 0 }
    }

    /// When the next message was published.
    #[inline]
    pub fn next_published(&mut self) -> Published {
        let parcel = self.parcel.get_or_insert_with(|| {
            let now = clock::nanos();
            self.time = self.time.max(now);
            Parcel::new(
                self.connection,
                self.carrier.unread_since(now).min(self.held.unread_since(now)),
            )
        });
        self.time += 1;
        Published {
            id: MessageId { origin: self.carrier.order().own, tag: self.time },
            span: Span { earliest: parcel.earliest, latest: self.time },
            evidence: Evidence::Timed { follows: None },
        }
    }

    /// `published` is from [`Self::next_published`], and as the cache has left it.
    #[inline]
    pub fn add(
        &mut self,
        kind: ItemKind,
        message: Message<'_>,
        published: Published,
        notes: Notes,
    ) {
        let follows = match published.evidence {
            Evidence::Timed { follows } => follows,
            Evidence::Prompt | Evidence::Delayed => None,
        };
        if let Some(parcel) = &mut self.parcel {
            parcel.push(Item { kind, message, time: published.id.tag, follows, notes });
        }
    }

    /// Hands what has been added to the link.
    pub fn send(&mut self) {
        self.parcel.take().into_iter().for_each(|parcel| self.carrier.send(parcel));
    }
}
