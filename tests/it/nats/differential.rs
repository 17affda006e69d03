//! Random legal exchanges, which Tickwell and a real nats-server must answer alike.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use fastrand::Rng;

use crate::support::{Broker, Client, Frame, Message, NatsServer};

const SEEDS: u64 = 200;
const ROUNDS: usize = 8;
const CONNECTIONS: usize = 2;

/// Writes the commands of one connection.
struct Author {
    random: Rng,
    /// The first token of every subject, which keeps each seed's subscriptions apart.
    root: String,
    number: usize,
    takes_headers: bool,
}

impl Author {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn inbox(&self) -> String {
        format!("_INBOX.{}.{}", self.root, self.number)
    }

    fn opening(&mut self) -> String {
        let before = self.pick(&["", "", "PING\r\n"]);
        let verbose = self.pick(&["true", "false", "null"]);
        let echo = self.pick(&["true", "false", "null", "true,\"echo\":false"]);
        let headers = self.takes_headers;
        let no_responders = headers && self.random.bool();
        format!(
            "{before}CONNECT {{\"verbose\":{verbose},\"echo\":{echo},\"headers\":{headers},\
             \"no_responders\":{no_responders},\"protocol\":1}}\r\nSUB {} inbox\r\n",
            self.inbox()
        )
    }

    fn subject(&mut self, tokens: &[&str], last: &[&str]) -> String {
        let middle =
            if self.random.bool() { format!(".{}", self.pick(tokens)) } else { String::new() };
        let last = self.pick(last);
        format!("{}{middle}.{last}", self.root)
    }

    fn command(&mut self) -> String {
        let blank = self.pick(&[" ", " ", "  ", "\t"]);
        let sid = self.random.u8(1..5);
        match self.random.u8(..12) {
            0..3 => {
                let pattern = self.subject(&["a", "b", "*"], &["a", "b", "*", ">"]);
                // A group has one member, as servers choose among several at random.
                let group = if self.random.bool() {
                    format!("q{}-{sid}", self.number)
                } else {
                    String::new()
                };
                format!("{}{blank}{pattern} {group}{blank}{sid}\r\n", self.pick(&["SUB", "sub"]))
            }
            3..5 => format!(
                "UNSUB{blank}{sid}{}\r\n",
                self.pick(&["", " -1", " 0", " 1", " 2", " 3", " 6"])
            ),
            5 => self.pick(&["PING\r\n", "ping\r\n", "PONG\r\n", "+OK\r\n", "INFO {}\r\n"]).into(),
            _ => self.publication(blank),
        }
    }

    fn publication(&mut self, blank: &str) -> String {
        let subject = self.subject(&["a", "b"], &["a", "b"]);
        let reply = if self.random.bool() { self.inbox() } else { String::new() };
        let payload = self.pick(&["", "x", "\r\nPING\r\n", "é"]).repeat(self.random.usize(..40));
        if !self.takes_headers || self.random.bool() {
            return format!("PUB{blank}{subject} {reply}{blank}{}\r\n{payload}\r\n", payload.len());
        }
        let headers = self.pick(&[
            "NATS/1.0\r\n\r\n",
            "NATS/1.0\r\nA: b\r\nA: c\r\n\r\n",
            "NATS/1.0 404 Gone\r\n\r\n",
        ]);
        let total = headers.len() + payload.len();
        format!("HPUB {subject} {reply}{blank}{} {total}\r\n{headers}{payload}\r\n", headers.len())
    }
}

/// What a connection was sent. Only the order within a subscription is promised.
#[derive(Debug, Default, PartialEq)]
struct Heard {
    by_sid: BTreeMap<String, Vec<Message>>,
    oks: usize,
}

/// Sends `commands`, and reads until the server has answered them all.
fn exchange(client: &mut Client, commands: &[String]) -> Heard {
    let pings = commands.iter().filter(|command| command.to_uppercase().starts_with("PING"));
    let mut pongs_due = 1 + pings.count();
    client.send(commands.concat() + "PING\r\n");
    let mut heard = Heard::default();
    while pongs_due > 0 {
        match client.frame() {
            Frame::Message(mut message) => {
                // Newer versions of nats-server name the subject that had no responders.
                message.headers.retain(|(name, _)| name != "Nats-Subject");
                heard.by_sid.entry(message.sid.clone()).or_default().push(message);
            }
            Frame::Ok => heard.oks += 1,
            Frame::Pong => pongs_due -= 1,
            Frame::Ping | Frame::Info(_) => {}
            other => panic!("{other:?} after {commands:?}"),
        }
    }
    heard
}

fn open(address: SocketAddr) -> [Client; CONNECTIONS] {
    std::array::from_fn(|_| Client::open(address))
}

#[test]
fn both_servers_answer_random_exchanges_alike() {
    let (broker, peer) = (Broker::start(""), NatsServer::start());
    let mut messages = 0;
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let mut authors: [_; CONNECTIONS] = std::array::from_fn(|number| Author {
            takes_headers: random.u8(..4) > 0,
            random: random.fork(),
            root: format!("s{seed}"),
            number,
        });
        let (mut ours, mut theirs) = (open(broker.nats()), open(peer.address));
        let mut script = String::new();
        for round in 0..ROUNDS * CONNECTIONS {
            let (number, author) = (round % CONNECTIONS, &mut authors[round % CONNECTIONS]);
            let commands: Vec<_> = match round < CONNECTIONS {
                true => vec![author.opening()],
                false => (0..random.usize(..12)).map(|_| author.command()).collect(),
            };
            script += &format!("{number}: {commands:?}\n");
            let heard = exchange(&mut ours[number], &commands);
            assert_eq!(heard, exchange(&mut theirs[number], &commands), "seed {seed}:\n{script}");
            messages += heard.by_sid.values().flatten().count();
        }
    }
    assert!(messages > 10 * SEEDS as usize, "only {messages} messages were compared");
}
