//! A connection that subscribes to a wildcard or to single symbols, and reads as a NATS writer does.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::checker::Checker;
use super::feed::Feed;
use crate::broker::admin::Admin;
use crate::broker::options::Options;
use crate::broker::outbox::SessionKey;
use crate::broker::{Ack, Client, DeliveryKind, Hello, Tag, Vpn};
use crate::clock::Millis;

struct Subscription {
    checker: Checker,
    options: Options,
    /// The payload length of each message that is unacknowledged, and its number if it asks.
    unacknowledged: Vec<(usize, Option<(SessionKey, u64)>)>,
}

pub struct Subscriber {
    client: Client,
    subscriptions: BTreeMap<Tag, Subscription>,
    tags_used: u32,
}

impl Subscriber {
    pub fn new(vpn: &Arc<Vpn>) -> Self {
        Self {
            client: Client::inside(vpn, Hello::default()),
            subscriptions: BTreeMap::new(),
            tags_used: 0,
        }
    }

    pub fn subscribe(&mut self, kind: &str, pattern: &str, now: Millis, feed: &Feed) {
        self.tags_used += 1;
        let tag = Tag::from_slice(&self.tags_used.to_be_bytes());
        let text = format!("{kind}.{pattern}");
        let address = format!("$SUB.{text}");
        self.client
            .subscribing(now, |edit| edit.subscribe(tag.clone(), address.as_bytes(), None))
            .unwrap();
        let checker = Checker::new(kind, pattern, feed);
        let options = Options::parse(&text).unwrap().0;
        self.subscriptions
            .insert(tag, Subscription { checker, options, unacknowledged: Vec::new() });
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
            if let Some(limits) = subscription.options.ack
                && !matches!(delivery.kind, DeliveryKind::Event(_))
            {
                let asks = if let Ack::By(number) = delivery.ack {
                    Some((delivery.session, number))
                } else {
                    None
                };
                let open = &mut subscription.unacknowledged;
                open.push((delivery.message.payload.len(), asks));
                let bytes = open.iter().map(|&(len, _)| len as u64).sum::<u64>();
                assert!(
                    open.len() <= limits.messages
                        && (bytes <= limits.payload_bytes || open.len() == 1)
                );
            }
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
                self.client.connection().outbox.acknowledge(session, number);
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
