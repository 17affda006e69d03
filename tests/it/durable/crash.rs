//! SIGKILL at random moments under load. `TICKWELL_KILLS` sets how many times.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::*;
use crate::amqp::start_python;
use crate::support::{Frame, wait_until};

const IN_FLIGHT: usize = 100;

fn kills() -> usize {
    std::env::var("TICKWELL_KILLS").map_or(4, |kills| kills.parse().unwrap())
}

/// Publishes rising numbers until the broker dies, and gives those that it confirmed.
fn publish_until_killed(mut client: Client, next: &mut u64, count: &AtomicUsize) -> Vec<u64> {
    let mut socket = client.socket().try_clone().unwrap();
    let mut publish = || {
        *next += 1;
        let head = "NATS/1.0\r\nDelivery-Mode: persistent\r\n\r\n";
        let body = format!("{head}{next:width$}", width = *next as usize % 2000);
        let frame =
            format!("HPUB orders _INBOX.{next} {} {}\r\n{body}\r\n", head.len(), body.len());
        socket.write_all(frame.as_bytes()).ok();
    };
    (0..IN_FLIGHT).for_each(|_| publish());
    let mut confirmed = Vec::new();
    while let Some(reply) = message_unless_killed(&mut client) {
        assert_eq!(reply.json(), json!({"ok": true, "durables": 2}));
        confirmed.push(reply.subject["_INBOX.".len()..].parse().unwrap());
        count.fetch_add(1, Relaxed);
        publish();
    }
    confirmed
}

fn message_unless_killed(client: &mut Client) -> Option<Message> {
    loop {
        match client.frame() {
            Frame::Message(message) => return Some(message),
            Frame::Closed => return None,
            Frame::Ping => {}
            other => panic!("{other:?}"),
        }
    }
}

/// What one durable's subscribers have had, over all their connections.
#[derive(Default)]
struct Ledger {
    seen: BTreeSet<u64>,
    /// Seen, and no acknowledgement was ever sent.
    unacknowledged: BTreeSet<u64>,
    last_on_connection: u64,
    repeats: usize,
}

impl Ledger {
    fn note(&mut self, number: u64, is_flagged: bool) {
        assert!(number > self.last_on_connection, "{number} is out of order");
        self.last_on_connection = number;
        if !self.seen.insert(number) {
            assert!(is_flagged, "{number} is repeated without a flag");
            self.repeats += 1;
        }
    }

    /// Leaves some messages unacknowledged, so that the broker has gaps to remember.
    fn consume_until_killed(&mut self, mut client: Client, mut random: fastrand::Rng) {
        self.last_on_connection = 0;
        while let Some(message) = message_unless_killed(&mut client) {
            let number = message.text().trim().parse().unwrap_or_else(|_| panic!("{message:?}"));
            let is_new = !self.seen.contains(&number);
            self.note(number, is_flagged(&message));
            if random.u8(0..20) > 0 {
                self.unacknowledged.remove(&number);
                let frame = format!("PUB {} 0\r\n\r\n", message.reply.unwrap());
                client.socket().write_all(frame.as_bytes()).ok();
            } else if is_new {
                self.unacknowledged.insert(number);
            }
        }
    }

    fn finish(&mut self, broker: &Broker, name: &str, confirmed: &[u64]) {
        self.last_on_connection = 0;
        for text in drain(&mut attach(broker, &format!("durable={name}.orders")), "orders") {
            let number = text.trim_matches([' ', '*']).parse().unwrap_or_else(|_| panic!("{text}"));
            self.note(number, text.ends_with('*'));
            self.unacknowledged.remove(&number);
        }
        assert_eq!(
            confirmed.iter().find(|number| !self.seen.contains(number)),
            None,
            "{name} lost it"
        );
        assert_eq!(self.unacknowledged.first(), None, "{name} did not get it again");
    }
}

#[test]
fn no_confirmed_message_is_lost_and_every_repeat_is_flagged() {
    let kills = kills();
    let mut random = fastrand::Rng::with_seed(4);
    let mut broker = Broker::start("");
    create(&broker, "away", "orders");
    let (mut present, mut confirmed, mut next) = (Ledger::default(), Vec::new(), 0);
    for _ in 0..kills {
        let (subscriber, mut publisher) =
            (attach(&broker, "durable=present.orders"), broker.client());
        publisher.subscribe("_INBOX.*");
        let (count, enough, choices) = (AtomicUsize::new(0), random.usize(1..1500), random.fork());
        std::thread::scope(|scope| {
            scope.spawn(|| present.consume_until_killed(subscriber, choices));
            scope.spawn(|| confirmed.extend(publish_until_killed(publisher, &mut next, &count)));
            wait_until("confirmations", || count.load(Relaxed) >= enough);
            // This chooses the moment, also among the saves of acknowledgements. It waits for nothing.
            std::thread::sleep(Duration::from_micros(random.u64(0..300_000)));
            broker.kill();
        });
        broker.restart();
    }
    present.finish(&broker, "present", &confirmed);
    Ledger::default().finish(&broker, "away", &confirmed);
    assert!(present.repeats > 0);
    println!("{kills} kills, {} confirmed, {} flagged repeats", confirmed.len(), present.repeats);
}

/// Publishes orders under their numbers as ids: again those that were not confirmed, then new ones.
#[derive(Default)]
struct Orders {
    next: u64,
    unconfirmed: BTreeSet<u64>,
    duplicates: usize,
}

impl Orders {
    /// Goes on until the broker dies, or `more` new ones and all earlier ones are confirmed.
    fn publish(&mut self, mut client: Client, more: u64) {
        let mut socket = client.socket().try_clone().unwrap();
        let mut publish = |number: u64| {
            let head = format!(
                "NATS/1.0\r\nDelivery-Mode: persistent\r\nContent-Type: text/plain\r\nNats-Msg-Id: {number}\r\n\r\n"
            );
            let body = format!("{head}{number}");
            let frame = format!(
                "HPUB $QUEUE.orders _INBOX.{number} {} {}\r\n{body}\r\n",
                head.len(),
                body.len()
            );
            socket.write_all(frame.as_bytes()).ok();
        };
        self.unconfirmed.iter().for_each(|&number| publish(number));
        let end = self.next.saturating_add(more);
        loop {
            while self.unconfirmed.len() < 4 && self.next < end {
                self.unconfirmed.insert(self.next);
                publish(self.next);
                self.next += 1;
            }
            let reply = (!self.unconfirmed.is_empty()).then(|| message_unless_killed(&mut client));
            let Some(reply) = reply.flatten() else { return };
            assert_eq!(reply.json()["ok"], true);
            self.duplicates += usize::from(reply.json()["duplicate"] == true);
            self.unconfirmed.remove(&reply.subject["_INBOX.".len()..].parse().unwrap());
        }
    }
}

/// How often each number is in a queue.
fn count_in(broker: &Broker, queue: &str) -> BTreeMap<u64, usize> {
    let mut counts = BTreeMap::new();
    for text in drain(&mut attach(broker, &format!("ack=each.{queue}")), queue) {
        *counts.entry(text.trim_end_matches('*').parse().unwrap()).or_default() += 1;
    }
    counts
}

#[test]
fn no_transaction_is_half_done_and_no_id_is_stored_twice() {
    let mut random = fastrand::Rng::with_seed(15);
    let mut broker = Broker::start("durables.duplicate_window = '1h'");
    let mut orders = Orders::default();
    let publisher = |broker: &Broker| {
        let mut client = broker.client();
        client.subscribe("_INBOX.*");
        client
    };
    for _ in 0..kills() {
        let worker = start_python("jms/replay/crash", "work", &broker);
        wait_until("the worker", || worker.stdout().contains("working"));
        let client = publisher(&broker);
        std::thread::scope(|scope| {
            scope.spawn(|| orders.publish(client, u64::MAX));
            wait_until("a commit", || broker.metric("tickwell_durable_acknowledged_total") > 0.0);
            // This chooses the moment. It waits for nothing.
            std::thread::sleep(Duration::from_micros(random.u64(0..100_000)));
            broker.kill();
        });
        broker.restart();
    }
    orders.publish(publisher(&broker), 0);

    let [waiting, fills] = ["$QUEUE.orders", "$QUEUE.fills"].map(|queue| count_in(&broker, queue));
    for number in 0..orders.next {
        let found = [&waiting, &fills].map(|counts| counts.get(&number).copied().unwrap_or(0));
        assert!(matches!(found, [1, 0] | [0, 3]), "order {number} and its fills: {found:?}");
    }
    assert!(!fills.is_empty());
    println!("{} orders, {} filled, {} repeats known", orders.next, fills.len(), orders.duplicates);
}
