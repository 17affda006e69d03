//! From the broker to the bus: numbering and stamping what local clients have published.

use serde_json::json;

use super::cluster::Cluster;
use super::inboxes::Listening;
use super::nats::Connection;
use super::stamp::{Stamper, Timing};
use crate::broker::order::{Evidence, MessageId, Published, Span};
use crate::broker::parcel::{Item, ItemKind, Parcel};
use crate::broker::remote::Arrival;
use crate::broker::{Counter, Message};
use crate::clock::Nanos;

pub struct Sender {
    stamper: Stamper,
    /// Where the other nodes are told of a message that could not cross.
    refusals: String,
    /// The queue still holds what was published before this connection was made.
    pub has_backlog: bool,
    pub listening: Listening,
}

impl Sender {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            stamper: Stamper::new(cluster.shared.space, cluster.ledger.id),
            refusals: cluster.shared.internal("refused"),
            has_backlog: true,
            listening: Listening::default(),
        }
    }

    /// Sends from the queue as far as the connection has room.
    pub fn send_some(&mut self, cluster: &mut Cluster, connection: &mut Connection, now: Nanos) {
        let mut numbered = 0;
        while connection.has_room()
            && let Some(sent) = self.send_next(cluster, connection)
        {
            numbered += sent;
        }
        // Its answer shows that what the bus brings from then on is later than these messages.
        if numbered > 0 {
            connection.ping(now);
        }
    }

    /// Numbers every message that local clients have published until now.
    pub fn send_all(&mut self, cluster: &mut Cluster, connection: &mut Connection) {
        for _ in 0..cluster.shared.outgoing.parcels() {
            self.send_next(cluster, connection);
        }
    }

    /// Returns how many messages it numbered, or `None` if the queue is empty.
    fn send_next(&mut self, cluster: &mut Cluster, connection: &mut Connection) -> Option<u64> {
        let next = cluster.shared.outgoing.pop();
        let is_old = |(parcel, _): &(Parcel, _)| parcel.earliest < connection.opened;
        self.has_backlog &= next.as_ref().is_some_and(is_old);
        let (parcel, follows_gap) = next?;
        if follows_gap {
            cluster.ledger.skip();
        }
        let is_recovering = cluster.is_recovering();
        let mut sent = 0;
        for item in parcel.items() {
            if !matches!(item.kind, ItemKind::Request | ItemKind::Announcement)
                && let Some(reply) = cluster.shared.uncarried_reply(&item.message)
            {
                self.listening.listen(reply, connection, item.time.max(connection.caught_up_to));
            }
            match item.kind {
                ItemKind::Listen => {}
                ItemKind::Request => connection.publish(item.message),
                ItemKind::Announcement | ItemKind::Reply => {
                    self.stamper.begin();
                    connection.publish(Message {
                        headers: self.stamper.end(None, item.message.headers),
                        ..item.message
                    });
                    sent += 1;
                }
                ItemKind::Carried | ItemKind::Refused => {
                    sent += u64::from(self.send(item, &parcel, is_recovering, cluster, connection));
                }
            }
        }
        cluster.vpn.monitor().add(Counter::BusOut, sent);
        Some(parcel.numbered)
    }

    /// Returns false if only the notice of a refusal was sent.
    #[inline]
    fn send(
        &mut self,
        item: Item<'_>,
        parcel: &Parcel,
        is_recovering: bool,
        cluster: &mut Cluster,
        connection: &mut Connection,
    ) -> bool {
        let Item { kind, message, time, follows, notes } = item;
        let wait = time - parcel.earliest;
        let timing = Some(Timing { time, wait, connection: parcel.connection, follows, notes });
        self.stamper.begin();
        let place = cluster.ledger.number(message.subject, |lane, n| self.stamper.number(lane, n));
        let headers = self.stamper.end(timing, message.headers);
        let fits = headers.len() + message.payload.len() <= connection.max_payload;
        let is_sent = kind == ItemKind::Carried && fits;
        if is_sent {
            connection.publish(Message { headers, ..message });
        } else {
            let notice = Message::new(self.refusals.as_bytes(), message.subject);
            connection.publish(Message { headers: self.stamper.alone(), ..notice });
            cluster.vpn.monitor().add(Counter::BusUnsent, 1);
        }
        // This server takes less than the one that the message was admitted for.
        if !fits {
            let subject = crate::subject::text(message.subject);
            cluster.vpn.monitor().limit("bus_max_payload", || json!({"subject": subject}));
        }
        if is_recovering {
            let published = Published {
                id: MessageId { origin: cluster.ledger.id, tag: time },
                span: Span { earliest: parcel.earliest, latest: time },
                evidence: Evidence::Timed { follows },
            };
            let arrival =
                Arrival { publisher: parcel.connection, line: parcel.connection, published };
            let applied = (kind == ItemKind::Carried).then_some(message);
            cluster.remember(message.subject, applied, arrival, place);
        }
        is_sent
    }
}
