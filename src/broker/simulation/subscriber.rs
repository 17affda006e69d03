//! A connection that subscribes to a wildcard or to single symbols, and reads as a NATS writer does.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::checker::Checker;
use super::feed::Feed;
use super::view::View;
use crate::broker::admin::Admin;
use crate::broker::options::{Event, Options};
use crate::broker::outbox::SessionKey;
use crate::broker::{Ack, Client, Delivery, DeliveryKind, Hello, Outcome, Tag, Vpn};
use crate::clock::Millis;

struct Subscription {
    checker: Checker,
    options: Options,
    /// The payload length of each message that is unacknowledged, and its number if it asks.
    unacknowledged: Vec<(usize, Option<(SessionKey, u64)>)>,
    /// A loss has been told since a message last asked.
    follows_loss: bool,
}

impl Subscription {
    fn check_window(&mut self, delivery: &Delivery<'_>) {
        let Some(limits) = self.options.ack else { return };
        if let DeliveryKind::Event(event) = delivery.kind {
            self.follows_loss |= matches!(event, Event::Loss { .. });
            return;
        }
        let open = &mut self.unacknowledged;
        // If the message that was to ask has been dropped, only a further one can open the window.
        let must_go =
            open.is_empty() || (self.follows_loss && open.iter().all(|(_, asks)| asks.is_none()));
        let asks = match delivery.ack {
            Ack::By(number) => Some((delivery.session, number)),
            Ack::Later | Ack::Never => None,
        };
        self.follows_loss &= asks.is_none();
        open.push((delivery.message.payload.len(), asks));
        let bytes = open.iter().map(|&(len, _)| len as u64).sum::<u64>();
        assert!(open.len() <= limits.messages, "{open:?} in {limits:?}");
        assert!(
            bytes <= limits.payload_bytes || (must_go && asks.is_some()),
            "{open:?} in {limits:?}"
        );
    }
}

pub struct Subscriber {
    client: Client,
    subscriptions: BTreeMap<Tag, Subscription>,
    tags_used: u32,
    /// Chooses its views.
    random: Rng,
}

impl Subscriber {
    pub fn new(vpn: &Arc<Vpn>, random: Rng) -> Self {
        Self {
            client: Client::inside(vpn, Hello::default()),
            subscriptions: BTreeMap::new(),
            tags_used: 0,
            random,
        }
    }

    pub fn subscribe(&mut self, kind: &str, pattern: &str, now: Millis, feed: &Feed) {
        let view = View::random(&mut self.random, kind);
        let kind = &format!("{kind}{}", view.options());
        self.tags_used += 1;
        let tag = Tag::from_slice(&self.tags_used.to_be_bytes());
        let text = format!("{kind}.{pattern}");
        let address = format!("$SUB.{text}");
        self.client
            .subscribing(now, |edit| edit.subscribe(tag.clone(), address.as_bytes(), None))
            .unwrap();
        let checker = Checker::new(kind, view, pattern, feed);
        let options = Options::parse(&text).unwrap().0;
        self.subscriptions.insert(
            tag,
            Subscription { checker, options, unacknowledged: Vec::new(), follows_loss: false },
        );
    }

    /// Ends one subscription, whose slot the next one will take while its records still wait.
    pub fn unsubscribe_any(&mut self, random: &mut Rng, now: Millis) {
        if let Some(tag) = random.choice(self.subscriptions.keys()).cloned() {
            self.client.subscribing(now, |edit| edit.unsubscribe(&tag, None));
            self.subscriptions.remove(&tag);
        }
    }

    /// Takes up to `most` deliveries. Returns whether anything happened.
    pub fn read(&mut self, most: usize, now: Millis, feed: &Feed) -> bool {
        let mut taken = 0;
        let more = self.client.connection().outbox.pull_all(now, |delivery| {
            let subscription = self.subscriptions.get_mut(delivery.tag).expect("it is subscribed");
            subscription.checker.take(&delivery, feed);
            subscription.check_window(&delivery);
            taken += 1;
            taken < most
        });
        more || taken > 0
    }

    /// Acknowledges all that has asked, for the subscriptions whose place `picked` accepts.
    /// Returns whether there was anything.
    pub fn acknowledge(&mut self, mut picked: impl FnMut(usize) -> bool) -> bool {
        let mut has_sent = false;
        for (_, subscription) in
            self.subscriptions.values_mut().enumerate().filter(|(n, _)| picked(*n))
        {
            let open = &mut subscription.unacknowledged;
            let covered =
                open.iter().rposition(|(_, asks)| asks.is_some()).map_or(0, |last| last + 1);
            for (session, number) in open.drain(..covered).rev().filter_map(|(_, asks)| asks) {
                self.client.connection().outbox.settle(session, number, Outcome::Done, 0);
                has_sent = true;
            }
        }
        has_sent
    }

    /// Checks each subscription from the one at place `first` on.
    pub fn assert_final(&mut self, first: usize, admin: &Admin, feed: &Feed) {
        for subscription in self.subscriptions.values_mut().skip(first) {
            subscription.checker.assert_final(admin, feed);
        }
    }
}
