//! SIGKILL at random moments under load. `TICKWELL_KILLS` sets how many times.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::*;
use crate::support::{Frame, wait_until};

const IN_FLIGHT: usize = 100;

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
    let kills = std::env::var("TICKWELL_KILLS").map_or(4, |kills| kills.parse().unwrap());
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
