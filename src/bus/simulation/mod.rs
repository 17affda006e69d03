//! A seeded simulation of several nodes on a bus, with no sockets and no real clock.
//!
//! The nodes are real brokers with real links. For some seconds, feeds publish, move and double
//! while nodes are cut off, paused and restarted, and operators delete. Then the faults end and the
//! feeds fall quiet, and the [`checker`] holds every image that is called `ok` to the truth. Last,
//! the feeds answer the recap requests, and every subject must be `ok` again.
//!
//! `TICKWELL_SEEDS` sets the number of seeds, and `TICKWELL_FIRST_SEED` the first. With
//! `TICKWELL_TRACE` set, each event is printed.

mod checker;
mod feed;
mod node;
mod server;

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::Value;

use self::checker::Checker;
use self::feed::{Entry, Feed, Instrument};
use self::node::Node;
use self::server::{Fault, MAX_PAYLOAD, Server};
use super::clocks::Stalls;
use super::ledger::SILENCE;
use crate::broker::Message;
use crate::clock::{MILLISECOND, Nanos};
use crate::settings;

const SECOND: Nanos = 1000 * MILLISECOND;
const SUBJECTS: [&str; 4] = ["md.A", "md.B", "md.C", "md.D"];
/// Once the bus is whole, a loss is found within this time.
const NOTICE: Nanos = 500 * MILLISECOND;

/// What ends a fault.
#[derive(Clone, Copy, Debug)]
enum Repair {
    Mend,
    Resume,
    Start,
}

/// What the seeds have exercised.
#[derive(Debug, Default)]
struct Tally {
    ok: u64,
    suspect: u64,
    copied: u64,
}

struct World {
    seed: u64,
    random: Rng,
    /// The true time, which no node knows.
    now: Nanos,
    server: Server,
    nodes: Vec<Node>,
    feeds: Vec<Feed>,
    checker: Checker,
    repairs: Vec<(Nanos, usize, Repair)>,
    last_kill: Nanos,
    last_publish: Nanos,
    answers_recaps: bool,
    is_traced: bool,
    /// What each node held of each subject when that was last traced.
    traced: BTreeMap<(usize, &'static str), String>,
}

impl World {
    fn new(seed: u64, folder: &std::path::Path) -> Self {
        let mut random = Rng::with_seed(seed);
        let is_arbitrated = seed % 4 == 3;
        let count = random.usize(2..=3);
        let settings = settings::Cache {
            stop_on_lost_message: random.u8(..4) > 0,
            arbitrate: is_arbitrated,
            ..Default::default()
        };
        let nodes =
            (0..count).map(|number| Node::new(number, settings.clone(), folder, random.fork()));
        let nodes = nodes.collect();
        let mut feed = |id, subjects: &[&str]| Feed {
            id,
            entry: Entry::Node(random.usize(..count)),
            moves: 0,
            instruments: subjects
                .iter()
                .map(|&s| Instrument { subject: s.into(), ..Default::default() })
                .collect(),
            is_numbered: is_arbitrated || random.bool(),
            base: if is_arbitrated { 0 } else { id * 100_000 },
            owed: Default::default(),
            must_start_afresh: false,
        };
        // The last two both publish the last subject.
        let feeds = vec![feed(1, &SUBJECTS[..2]), feed(2, &SUBJECTS[2..]), feed(3, &SUBJECTS[3..])];
        let mut checker = Checker::default();
        checker.is_arbitrated = is_arbitrated;
        Self {
            seed,
            server: Server::new(count, random.fork()),
            random,
            now: 0,
            nodes,
            feeds,
            checker,
            repairs: (0..count).map(|node| (0, node, Repair::Start)).collect(),
            last_kill: 0,
            last_publish: 0,
            answers_recaps: true,
            is_traced: std::env::var_os("TICKWELL_TRACE").is_some(),
            traced: BTreeMap::new(),
        }
    }

    fn trace(&self, event: std::fmt::Arguments<'_>) {
        if self.is_traced {
            eprintln!("{:9.3} ms: {event}", self.now as f64 / MILLISECOND as f64);
        }
    }

    fn trace_images(&mut self) {
        for node in 0..self.nodes.len() {
            for subject in SUBJECTS {
                let held = format!("{:?}", self.nodes[node].held(subject, self.now));
                if self.traced.insert((node, subject), held.clone()).as_ref() != Some(&held) {
                    self.trace(format_args!("node {node} holds {subject} {held}"));
                }
            }
        }
    }

    fn run_for(&mut self, time: Nanos) {
        let end = self.now + time;
        while self.now < end {
            let next = self.server.next_arrival(self.now).unwrap_or(end);
            self.now = next.min(end).min(self.now + Stalls::PULSE);
            while let Some(due) = self.repairs.iter().position(|&(due, ..)| due <= self.now) {
                let (_, node, repair) = self.repairs.remove(due);
                self.repair(node, repair);
            }
            self.server.run(self.now);
            for (number, node) in self.nodes.iter_mut().enumerate() {
                for (feed, subject) in node.run(&mut self.server, self.now) {
                    // A feed that has moved hears nothing on the connection that it left behind.
                    if self.feeds[feed].entry == Entry::Node(number) {
                        self.feeds[feed].note_asked(&subject);
                    }
                }
            }
            for subject in self.server.recap_requests.drain(..) {
                let direct = self.feeds.iter_mut().filter(|feed| feed.entry == Entry::Bus);
                direct.for_each(|feed| feed.note_asked(&subject));
            }
            (0..self.feeds.len()).for_each(|feed| self.send_owed(feed));
            if self.is_traced {
                self.trace_images();
            }
        }
    }

    fn send_owed(&mut self, feed: usize) {
        if !self.can_publish(feed) {
            return;
        }
        if std::mem::take(&mut self.feeds[feed].must_start_afresh) {
            self.feeds[feed].owe_all();
        } else if !self.answers_recaps {
            return;
        }
        while let Some(instrument) = self.feeds[feed].owed.pop_first() {
            self.publish(feed, instrument, &self.feeds[feed].recap(instrument));
        }
    }

    fn repair(&mut self, node: usize, repair: Repair) {
        self.trace(format_args!("{repair:?} node {node}"));
        match repair {
            Repair::Mend => self.server.set_fault(node, Fault::None),
            Repair::Resume => self.nodes[node].is_paused = false,
            Repair::Start => {
                self.nodes[node].start(self.now);
                for feed in
                    (0..self.feeds.len()).filter(|&f| self.feeds[f].entry == Entry::Node(node))
                {
                    self.nodes[node].attach(feed, self.now);
                }
            }
        }
    }

    fn can_publish(&self, feed: usize) -> bool {
        match self.feeds[feed].entry {
            Entry::Node(node) => self.nodes[node].is_up(),
            Entry::Bus => true,
        }
    }

    fn publish(&mut self, feed: usize, instrument: usize, message: &Value) {
        // No two events are at the same instant.
        self.now += 1000;
        self.last_publish = self.now;
        let Feed { entry, instruments, .. } = &self.feeds[feed];
        let subject = &instruments[instrument].subject;
        self.trace(format_args!(
            "feed {feed} at {entry:?}: {subject} {:.150}",
            message.to_string()
        ));
        self.checker.note_published(
            subject,
            message,
            &self.feeds[feed].state(instrument),
            self.now,
        );
        let payload = message.to_string();
        match *entry {
            Entry::Node(node) => self.nodes[node].publish(feed, subject, payload, self.now),
            Entry::Bus => self.server.publish(
                None,
                Message::new(subject.as_bytes(), payload.as_bytes()),
                self.now,
            ),
        }
    }

    fn trade(&mut self) {
        let feed = self.random.usize(..self.feeds.len());
        if !self.can_publish(feed) {
            return;
        }
        let instrument = self.random.usize(..self.feeds[feed].instruments.len());
        let is_plain = !self.checker.is_arbitrated;
        let mut message = match self.random.u8(..40) {
            0 if is_plain => self.feeds[feed].delete(instrument),
            draw => self.feeds[feed].advance(instrument, draw < 12),
        };
        if is_plain && self.feeds[feed].entry != Entry::Bus && self.random.u8(..80) == 0 {
            message["text"] = "x".repeat(MAX_PAYLOAD).into();
        }
        self.publish(feed, instrument, &message);
    }

    /// Two lines send the same messages, so a subject is quiet only when both have sent them all.
    fn let_lagging_line_catch_up(&mut self) {
        let lines = [(1, 1), (2, 0)];
        let number = |world: &Self, (feed, instrument): (usize, usize)| {
            world.feeds[feed].instruments[instrument].number
        };
        let highest = number(self, lines[0]).max(number(self, lines[1]));
        for (feed, instrument) in lines {
            while self.checker.is_arbitrated && number(self, (feed, instrument)) < highest {
                let message = self.feeds[feed].advance(instrument, false);
                self.publish(feed, instrument, &message);
            }
        }
    }

    fn move_feed(&mut self) {
        let feed = self.random.usize(..self.feeds.len());
        let to = match self.random.usize(..self.nodes.len() + usize::from(feed == 0)) {
            node if node < self.nodes.len() => Entry::Node(node),
            _ => Entry::Bus,
        };
        let from = std::mem::replace(&mut self.feeds[feed].entry, to);
        // Its old node does not always notice that it has gone.
        let says_goodbye = self.random.bool();
        self.trace(format_args!(
            "feed {feed} moves from {from:?} to {to:?}, goodbye {says_goodbye}"
        ));
        if let (Entry::Node(node), true) = (from, says_goodbye) {
            self.nodes[node].detach(feed, self.now);
        }
        if let Entry::Node(node) = to {
            self.nodes[node].attach(feed, self.now);
        }
        self.feeds[feed].moves += 1;
        if self.random.bool() {
            self.feeds[feed].owe_all();
        }
    }

    fn break_something(&mut self) {
        let node = self.random.usize(..self.nodes.len());
        if self.repairs.iter().any(|&(_, broken, _)| broken == node) {
            return;
        }
        let longest = [200 * MILLISECOND, SECOND, 4 * SECOND][self.random.usize(..3)];
        let until = self.now + self.random.u64(60 * MILLISECOND..longest);
        let draw = self.random.usize(..8);
        let repair = match draw {
            0..4 => {
                let fault = [Fault::Cut, Fault::Cut, Fault::Dead, Fault::Deaf][draw];
                self.trace(format_args!("{fault:?} node {node}"));
                self.server.set_fault(node, fault);
                Repair::Mend
            }
            4 | 5 => {
                self.trace(format_args!("pause node {node}"));
                self.nodes[node].is_paused = true;
                if self.random.u8(..3) == 0 {
                    self.server.close(node);
                }
                Repair::Resume
            }
            _ => {
                self.stop(node, draw == 6);
                Repair::Start
            }
        };
        self.repairs.push((until, node, repair));
    }

    fn stop(&mut self, node: usize, is_clean: bool) {
        self.trace(format_args!("stop node {node}, clean {is_clean}"));
        self.nodes[node].stop(is_clean, &mut self.server, self.now);
        self.last_kill = self.now;
        // What a feed gave only to a node that is lost, nobody can miss. So, as the manual asks,
        // a feed sends its images again unless the others had reason to expect more from that node.
        for feed in &mut self.feeds {
            let is_doubled = feed.id > 1;
            feed.must_start_afresh |=
                feed.entry == Entry::Node(node) || feed.moves > 1 || is_doubled;
        }
    }

    fn delete(&mut self) {
        let node = self.random.usize(..self.nodes.len());
        let pattern =
            *self.random.choice(SUBJECTS.iter().chain(&["md.>"]).collect::<Vec<_>>()).unwrap();
        if self.nodes[node].is_up() && !self.nodes[node].is_paused {
            self.trace(format_args!("delete {pattern} on node {node}"));
            self.nodes[node].delete(pattern, self.now);
            for subject in SUBJECTS.into_iter().filter(|&s| pattern == "md.>" || s == pattern) {
                self.checker.note_deleted(subject, self.now);
            }
        }
    }

    /// Returns whether every node holds every live subject, and no suspect image.
    fn check(&mut self, tally: &mut Tally) -> bool {
        let mut is_all_ok = true;
        for (number, node) in self.nodes.iter().enumerate() {
            for subject in SUBJECTS {
                let held = node.held(subject, self.now);
                let is_ok = held.as_ref().map(|held| held.is_ok);
                tally.ok += u64::from(is_ok == Some(true));
                tally.suspect += u64::from(is_ok == Some(false));
                is_all_ok &= is_ok.unwrap_or(!self.checker.is_live(subject));
                if let Err(wrong) = self.checker.check(subject, held) {
                    panic!(
                        "seed {}, at {} ms: on node {number}, {wrong}",
                        self.seed,
                        self.now / MILLISECOND
                    );
                }
            }
        }
        is_all_ok
    }

    fn simulate(&mut self, tally: &mut Tally) {
        self.run_for(self.random.clone().u64(1..800 * MILLISECOND));
        for _ in 0..self.random.u32(10..250) {
            let longest = [50_000, 3 * MILLISECOND, 120 * MILLISECOND][self.random.usize(..3)];
            let pause = self.random.u64(1..longest);
            self.run_for(pause);
            match self.random.u8(..100) {
                0..5 => self.break_something(),
                5..12 => self.move_feed(),
                12 => self.delete(),
                13..16 => self.nodes.iter_mut().for_each(|node| node.save(self.now)),
                // Slow answers keep a fault's traces from being wiped away.
                16..19 => self.answers_recaps = self.random.u8(..3) == 0,
                _ => self.trade(),
            }
        }

        self.answers_recaps = false;
        let last_repair = self.repairs.iter().map(|&(due, ..)| due).max().unwrap_or(0);
        self.run_for(last_repair.saturating_sub(self.now) + 1);
        self.let_lagging_line_catch_up();
        let silent_at = if self.last_kill == 0 { 0 } else { self.last_kill + SILENCE };
        // A node sends nothing for a moment after it has connected.
        self.run_for(silent_at.saturating_sub(self.now).max(NOTICE) + NOTICE);
        for _ in 0..6 {
            self.check(tally);
            self.run_for(200 * MILLISECOND);
        }

        self.trace(format_args!("recaps are answered"));
        self.answers_recaps = true;
        for round in 0.. {
            self.run_for(NOTICE);
            if self.now > self.last_publish + NOTICE / 2 && self.check(&mut Tally::default()) {
                break;
            }
            assert!(round < 60, "seed {}: not every subject is ok again", self.seed);
            // A reader's `$GET` of a subject that has no image asks for one.
            let subject = SUBJECTS.into_iter().filter(|subject| self.checker.is_live(subject));
            subject.for_each(|subject| {
                self.nodes[round % self.nodes.len()].ask_if_absent(subject, self.now)
            });
        }
        tally.copied += self.nodes.iter().map(Node::images_copied).sum::<u64>();
    }
}

#[test]
fn whoever_calls_a_quiet_subject_ok_holds_its_last_image_and_recaps_mend_the_rest() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = setting("TICKWELL_FIRST_SEED", 0);
    let seeds = setting("TICKWELL_SEEDS", 40);
    let mut tally = Tally::default();
    for seed in first..first + seeds {
        let folder = tempfile::tempdir().unwrap();
        World::new(seed, folder.path()).simulate(&mut tally);
    }
    eprintln!("{seeds} seeds: {tally:?}");
    assert!(seeds < 20 || (tally.ok > tally.suspect / 2 && tally.suspect > 0 && tally.copied > 0));
}

/// Each needs several faults at once, and lies beyond the seeds that run by default.
#[test]
fn rare_coincidences_leave_no_wrong_image_ok() {
    let coincidences = [
        (355, "an image waits in a paused node while its subject is deleted"),
        (1415, "a doubted image waits for another line"),
        (2229, "a copy knows less of a subject's order than the node that takes it"),
        (8467, "a page is taken while a message waits for another line"),
        (14_870, "two publishers cross while a page is taken"),
        (21_439, "an update from before a restart follows on from a saved image"),
    ];
    for (seed, coincidence) in coincidences {
        eprintln!("{coincidence}");
        let folder = tempfile::tempdir().unwrap();
        let mut tally = Tally::default();
        World::new(seed, folder.path()).simulate(&mut tally);
        assert!(tally.ok + tally.suspect > 0, "the checker saw no image");
    }
}
