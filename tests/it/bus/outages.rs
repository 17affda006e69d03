//! Replicated orders under load, while one node or server after another is killed, paused or cut
//! off. `TICKWELL_ROUNDS` sets how many times.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;
use std::time::Duration;

use super::proxy::Proxy;
use super::replicated::{ORDERS, wait_until_ready};
use super::servers::Servers;
use super::*;
use crate::durable::create;
use crate::durable::work::wait_for_report;
use crate::support::{Frame, Signal, own_host};

const IN_FLIGHT: usize = 20;
/// Workers reject each order whose number is a multiple of this.
const POISON: u64 = 97;
const SUBJECTS: [&str; 2] = ["orders.buy", "$QUEUE.jobs"];

#[derive(Default)]
struct Ledger {
    next: u64,
    unconfirmed: BTreeSet<u64>,
    confirmed: BTreeSet<u64>,
    known_repeats: usize,
    /// Events that no worker should get, such as `loss`.
    alarms: Vec<String>,
    /// How often each order has come without the mark of a repeat, to a worker and as a dead letter.
    delivered: BTreeMap<u64, usize>,
    dead: BTreeMap<u64, usize>,
}

#[derive(Default)]
struct Run {
    ledger: Mutex<Ledger>,
    is_quiet: AtomicBool,
    is_over: AtomicBool,
}

/// A client that does not fail the test when its node goes.
struct Line {
    client: Client,
    socket: TcpStream,
}

impl Line {
    fn open(node: SocketAddr, pattern: &str) -> Option<Self> {
        let client = Client::try_open(node)?;
        let mut line = Self { socket: client.socket().try_clone().unwrap(), client };
        line.send(&format!(
            "CONNECT {{\"verbose\":false,\"headers\":true}}\r\nSUB {pattern} 1\r\n"
        ));
        Some(line)
    }

    fn send(&mut self, text: &str) {
        _ = self.socket.write_all(text.as_bytes());
    }

    /// The messages before the answer to a PING. `None` once the connection has ended.
    fn poll(&mut self) -> Option<Vec<Message>> {
        std::thread::sleep(Duration::from_millis(20));
        self.send("PING\r\n");
        let mut messages = Vec::new();
        loop {
            match self.client.frame() {
                Frame::Message(message) => messages.push(message),
                Frame::Pong => return Some(messages),
                Frame::Closed => return None,
                _ => self.send("PONG\r\n"),
            }
        }
    }
}

impl Run {
    /// Has `talk` converse with a node until it gives up, and then connects again.
    fn keep_talking(
        &self,
        node: SocketAddr,
        pattern: &str,
        mut talk: impl FnMut(&mut Line) -> Option<()>,
    ) {
        while !self.is_over.load(Relaxed) {
            if let Some(mut line) = Line::open(node, pattern) {
                while talk(&mut line).is_some() {
                    if self.is_over.load(Relaxed) {
                        return;
                    }
                }
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// An order that fails is sent again under its id, through whichever node takes it first.
    fn publish(&self, node: SocketAddr) {
        let inbox = format!("_INBOX.{}", fastrand::u64(..));
        let mut in_flight = BTreeSet::new();
        self.keep_talking(node, &format!("{inbox}.*"), |line| {
            let answers = line.poll();
            let mut ledger = self.ledger.lock().unwrap();
            let Some(answers) = answers else {
                ledger.unconfirmed.append(&mut in_flight);
                return None;
            };
            for answer in answers {
                let number = answer.subject[inbox.len() + 1..].parse().unwrap();
                in_flight.remove(&number);
                ledger.known_repeats += usize::from(answer.json()["duplicate"] == true);
                if answer.json()["ok"] == true {
                    ledger.confirmed.insert(number);
                } else {
                    assert_eq!(answer.json()["error"]["code"], "unavailable", "{answer:?}");
                    ledger.unconfirmed.insert(number);
                }
            }
            let mut frames = String::new();
            while in_flight.len() < IN_FLIGHT
                && let Some(number) = ledger.unconfirmed.pop_first().or_else(|| {
                    ledger.next += u64::from(!self.is_quiet.load(Relaxed));
                    Some(ledger.next).filter(|_| !self.is_quiet.load(Relaxed))
                })
            {
                in_flight.insert(number);
                let head = format!(
                    "NATS/1.0\r\nDelivery-Mode: persistent\r\nNats-Msg-Id: {number}\r\n\r\n"
                );
                let (subject, body) = (SUBJECTS[number as usize % 2], format!("{head}{number}"));
                frames += &format!(
                    "HPUB {subject} {inbox}.{number} {} {}\r\n{body}\r\n",
                    head.len(),
                    body.len()
                );
            }
            drop(ledger);
            line.send(&frames);
            Some(())
        });
    }

    fn work(&self, node: SocketAddr, subscription: &str) {
        self.keep_talking(node, subscription, |line| {
            for message in line.poll()? {
                match message.event().as_deref() {
                    None => {}
                    Some("start") => continue,
                    Some("refused") => return None,
                    Some(_) => {
                        self.ledger.lock().unwrap().alarms.push(message.text().into());
                        continue;
                    }
                }
                let number: u64 = message.text().parse().unwrap();
                let is_dead = message.subject == "$QUEUE.dead";
                let mut ledger = self.ledger.lock().unwrap();
                let seen = if is_dead { &mut ledger.dead } else { &mut ledger.delivered };
                *seen.entry(number).or_default() +=
                    usize::from(message.header("Tickwell-Redelivered").is_none());
                drop(ledger);
                let word = if !is_dead && number.is_multiple_of(POISON) { "+TERM" } else { "+ACK" };
                line.send(&format!("PUB {} {}\r\n{word}\r\n", message.reply.unwrap(), word.len()));
            }
            Some(())
        });
    }

    /// Waits until orders are both confirmed and delivered.
    #[track_caller]
    fn wait_for_progress(&self) {
        let counts = || {
            let ledger = self.ledger.lock().unwrap();
            [ledger.confirmed.len(), ledger.delivered.len()]
        };
        let before = counts();
        wait_until("orders to flow", || {
            counts().iter().zip(before).all(|(&now, then)| now > then + 200)
        });
    }
}

#[test]
fn no_confirmed_order_is_lost_or_stored_twice_whatever_fails() {
    let rounds = std::env::var("TICKWELL_ROUNDS").map_or(5, |rounds| rounds.parse().unwrap());
    let mut servers = Servers::start(3);
    let links =
        [(); 2].map(|()| Vec::from_iter(servers.all.iter().map(|it| Proxy::to(it.address))));
    let mut nodes = [0, 1].map(|n| {
        let urls: Vec<_> = links[n].iter().map(Proxy::url).collect();
        let more = format!("{ORDERS}\n[durables]\nduplicate_window = '1h'");
        let settings = node_settings(["a", "b"][n], &urls, &more);
        Broker::start(&format!("listen.nats = '{}:14222'\n{settings}", own_host()))
    });
    nodes.iter().for_each(wait_until_ready);
    create(&nodes[0], "desk", "orders.>");
    let run = &Run::default();
    std::thread::scope(|scope| {
        let _ending = Ending(&run.is_over);
        for node in nodes.iter().map(Broker::nats) {
            scope.spawn(move || run.publish(node));
            for options in [
                "durable=desk,shared,resume.orders.>",
                "ack=each.$QUEUE.jobs",
                "ack=each.$QUEUE.dead",
            ] {
                scope.spawn(move || run.work(node, &format!("$SUB.{options}")));
            }
        }
        let mut random = fastrand::Rng::with_seed(16);
        for round in 0..rounds {
            run.wait_for_progress();
            let (node, server) = (random.usize(..2), random.usize(..3));
            // A pause must last until the others have acted on it.
            let wait_until_missed = |nodes: &[Broker]| {
                wait_until("the node to be missed", || {
                    instances(&nodes[1 - node])[node]["state"] == "silent"
                });
                run.wait_for_progress();
            };
            match round % 5 {
                0 => {
                    nodes[node].kill();
                    run.wait_for_progress();
                    nodes[node].restart();
                }
                1 => {
                    servers.all[server].process.kill();
                    run.wait_for_progress();
                    servers.restart(server);
                }
                2 => {
                    nodes[node].signal(Signal::STOP);
                    wait_until_missed(&nodes);
                    nodes[node].signal(Signal::CONT);
                }
                3 => {
                    servers.all[server].process.signal(Signal::STOP);
                    run.wait_for_progress();
                    run.wait_for_progress();
                    servers.all[server].process.signal(Signal::CONT);
                }
                _ => {
                    links[node].iter().for_each(Proxy::swallow);
                    wait_until_missed(&nodes);
                    links[node].iter().for_each(Proxy::mend);
                }
            }
            nodes.iter().for_each(|node| wait_until_serving(node, 2));
            nodes.iter().for_each(wait_until_ready);
            servers.wait_until_replicas_are_current();
        }
        run.is_quiet.store(true, Relaxed);
        wait_until("the last confirmations", || {
            let ledger = run.ledger.lock().unwrap();
            ledger.confirmed.len() as u64 == ledger.next
        });
        for name in ["desk", "$QUEUE.jobs", "$QUEUE.dead"] {
            wait_for_report(&nodes[0], name, "backlog", 0);
        }
    });
    let Ledger { confirmed, delivered, dead, known_repeats, alarms, .. } =
        &*run.ledger.lock().unwrap();
    let poisoned = confirmed.iter().copied().filter(|number| number.is_multiple_of(POISON));
    let poisoned = BTreeSet::from_iter(poisoned);
    let faults = [(confirmed, delivered), (&poisoned, dead)].map(|(due, seen)| {
        let times = due.iter().map(|number| (*number, seen.get(number)));
        let faults: Vec<_> = times.filter(|(_, fresh)| !matches!(fresh, Some(0 | 1))).collect();
        (faults.len(), faults[..faults.len().min(20)].to_vec(), seen.len().abs_diff(due.len()))
    });
    let stored = wait_for("the repeats to be deleted", || {
        let stored = servers.stream_of_messages()["state"]["messages"].as_u64().unwrap() as usize;
        (stored <= confirmed.len() + poisoned.len()).then_some(stored)
    });
    assert_eq!(
        (faults, alarms.clone(), stored),
        (Default::default(), Vec::new(), confirmed.len() + poisoned.len())
    );
    println!(
        "{rounds} rounds, {} confirmed, {known_repeats} repeats known, {} dead",
        confirmed.len(),
        dead.len()
    );
}
