//! A durable subscription whose subscriber comes and goes. The journal is the real one, with its own
//! thread, so nothing else in the simulation depends on what happens here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::broker::options::Event;
use crate::broker::{Ack, Client, DeliveryKind, Hello, Message, Outcome, Tag, Vpn};
use crate::clock::Millis;

const ADDRESS: &[u8] = b"$SUB.durable=desk,window=4.orders.>";
const PERSISTENT: &[u8] = b"NATS/1.0\r\nDelivery-Mode: persistent\r\n\r\n";
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Orders {
    random: Rng,
    subscriber: Option<Client>,
    /// Orders are numbered from 0.
    published: u64,
    delivered: u64,
}

impl Orders {
    /// Returns once the durable exists.
    pub fn new(random: Rng, vpn: &Arc<Vpn>, now: Millis) -> Self {
        let mut orders = Self { random, subscriber: None, published: 0, delivered: 0 };
        let deadline = Instant::now() + PATIENCE;
        while !orders.read(vpn, now, true) {
            assert!(Instant::now() < deadline, "the durable does not start");
            std::thread::yield_now();
        }
        orders
    }

    pub fn step(&mut self, vpn: &Arc<Vpn>, now: Millis) {
        match self.random.u8(..10) {
            0 => self.disconnect(),
            1..5 => {
                let number = self.published.to_string();
                let order = Message {
                    headers: PERSISTENT,
                    ..Message::new(b"orders.new", number.as_bytes())
                };
                Client::inside(vpn, Hello::default())
                    .batch(now, |batch| batch.publish(order))
                    .unwrap();
                self.published += 1;
            }
            dice => _ = self.read(vpn, now, dice > 6),
        }
    }

    pub fn disconnect(&mut self) {
        self.subscriber = None;
    }

    /// Returns whether `start` came.
    fn read(&mut self, vpn: &Arc<Vpn>, now: Millis, acknowledges: bool) -> bool {
        let client = self.subscriber.get_or_insert_with(|| {
            let mut client = Client::inside(vpn, Hello::default());
            client
                .subscribing(now, |edit| edit.subscribe(Tag::from_slice(b"1"), ADDRESS, None))
                .unwrap();
            client
        });
        let outbox = &client.connection().outbox;
        let mut has_started = false;
        let mut acks = Vec::new();
        outbox.pull_all(now, |delivery| {
            if let DeliveryKind::Event(event) = delivery.kind {
                assert!(matches!(event, Event::Start { .. }), "{event:?}");
                has_started = true;
                return true;
            }
            let number: u64 = str::from_utf8(delivery.message.payload).unwrap().parse().unwrap();
            assert!(number <= self.delivered, "order {number} overtook {}", self.delivered);
            assert!(
                number == self.delivered || delivery.repeats > 0,
                "order {number} came again unflagged"
            );
            self.delivered = self.delivered.max(number + 1);
            let Ack::By(receipt) = delivery.ack else { panic!("order {number} asks for nothing") };
            acks.push((delivery.session, receipt));
            true
        });
        for (session, receipt) in acks.into_iter().filter(|_| acknowledges) {
            outbox.settle(session, receipt, Outcome::Done, now);
        }
        has_started
    }

    /// Every order must arrive in the end. Returns how many there were.
    pub fn assert_final(&mut self, vpn: &Arc<Vpn>, now: Millis) -> u64 {
        self.disconnect();
        let deadline = Instant::now() + PATIENCE;
        while self.delivered < self.published {
            assert!(Instant::now() < deadline, "order {} never came", self.delivered);
            self.read(vpn, now, true);
            std::thread::yield_now();
        }
        self.disconnect();
        self.published
    }
}
