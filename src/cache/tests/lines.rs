//! Two lines that send the same messages under the same numbers.

use std::cell::RefCell;

use super::*;

const WAIT: u64 = 50;
const A: u64 = 1;
const B: u64 = 2;

/// Drives a cache as the broker does. A line is a connection.
struct Desk {
    fixture: Fixture,
    /// The number of each message that a subscriber to images was given.
    heard: RefCell<Vec<u64>>,
}

impl Desk {
    /// Both lines have sent INITIAL `first`.
    fn new(first: u64) -> Self {
        let fixture = Fixture::with(|settings| settings.arbitrate = true);
        let desk = Self { fixture, heard: RefCell::default() };
        desk.send(A, "INITIAL", &[first]);
        desk.send(B, "INITIAL", &[first]);
        assert_eq!(desk.take(), [first]);
        desk
    }

    fn judge(&self, publisher: u64, payload: &[u8], arrival: Arrival<'_>) {
        let Fixture { cache, now } = &self.fixture;
        let mut packed = Vec::new();
        let (message, decision) = cache.read(SUBJECT, payload, 2, &mut packed);
        let (mut locked, slot) = cache.lock(SUBJECT);
        let source = Source { publisher, now: now.get() };
        let outcome =
            locked.arbitrate(slot, (&message, decision), source, arrival, &mut Vec::new());
        if outcome.effect != Effect::Withheld {
            self.heard.borrow_mut().push(message.decoded.unwrap().header.seq.unwrap_or(0));
        }
    }

    fn release(&self) {
        let Fixture { cache, now } = &self.fixture;
        let next = || {
            let (mut locked, slot) = cache.lock(SUBJECT);
            locked.release(SUBJECT, slot, now.get())
        };
        while let Some(held) = next() {
            self.judge(0, &held.payload, Arrival::Released(&held.ticket));
        }
    }

    fn send_json(&self, connection: u64, message: Value) {
        let arrival = Arrival::New { connection, envelope: Envelope::default(), doubt: None };
        self.judge(connection, message.to_string().as_bytes(), arrival);
        self.release();
    }

    fn send(&self, line: u64, msg_type: &str, numbers: &[u64]) {
        for seq in numbers {
            self.send_json(line, json!({"MdMsgType": msg_type, "MdSeqNum": seq}));
        }
    }

    fn pass(&self, time: u64) {
        let Fixture { cache, now } = &self.fixture;
        now.set(now.get() + time);
        if !cache.waiting_subjects(now.get()).is_empty() {
            self.release();
        }
    }

    /// Returns whether the subject is left without a line.
    fn lose(&self, line: u64) -> bool {
        let (mut locked, slot) = self.fixture.cache.lock(SUBJECT);
        locked.lose_lines(slot.unwrap(), |publisher, _| publisher == line);
        locked.image(slot.unwrap()).unwrap().publisher == line
    }

    fn take(&self) -> Vec<u64> {
        self.heard.take()
    }

    #[track_caller]
    fn expect(&self, heard: &[u64], reason: Option<Reason>) {
        assert_eq!((&self.take()[..], self.fixture.reason()), (heard, reason));
    }
}

#[test]
fn a_skip_waits_for_the_other_line_and_then_counts_as_a_gap() {
    let desk = Desk::new(1);
    desk.send(A, "TRADE", &[2, 4, 0, 5]);
    desk.pass(WAIT - 1);
    desk.expect(&[2], None);
    desk.send(B, "TRADE", &[2, 3]);
    desk.expect(&[3, 4, 0, 5], None);
    desk.send(B, "TRADE", &[4, 5, 7]);
    desk.send(A, "TRADE", &[7, 8]);
    desk.pass(WAIT);
    desk.expect(&[7, 8], Some(Reason::Gap));
    desk.send(B, "RECAP", &[8]);
    desk.send(A, "RECAP", &[8]);
    desk.expect(&[8], None);
}

#[test]
fn a_line_is_a_sender_before_it_is_a_connection() {
    let desk = Desk::new(1);
    for (sender, seq) in [(7, 2), (8, 2), (8, 3), (7, 3)] {
        desk.send_json(A, json!({"MdMsgType": "QUOTE", "MdSeqNum": seq, "MamaSenderId": sender}));
    }
    desk.expect(&[2, 3], None);
}

#[test]
fn only_the_supplier_may_send_more_under_one_number() {
    let desk = Desk::new(1);
    desk.send(A, "QUOTE", &[2, 2]);
    desk.send(B, "QUOTE", &[2, 2]);
    desk.send(B, "TRADE", &[3, 3]);
    desk.expect(&[2, 2, 3], None);
}

#[test]
fn a_lagging_lines_image_is_dropped_only_while_the_subject_is_good() {
    let desk = Desk::new(1);
    desk.send(A, "QUOTE", &[2, 3, 4]);
    desk.send(B, "RECAP", &[2, 0]);
    desk.expect(&[2, 3, 4], None);
    desk.fixture.mark(Reason::StaleStatus);
    desk.send(B, "RECAP", &[3]);
    desk.expect(&[3], Some(Reason::OlderImage));
    desk.send(B, "QUOTE", &[4]);
    desk.expect(&[4], None);
}

#[test]
fn an_image_does_not_overtake_the_messages_that_wait() {
    let desk = Desk::new(1);
    desk.send(A, "TRADE", &[3, 4]);
    desk.send(B, "TRADE", &[6]);
    desk.send(A, "RECAP", &[5]);
    desk.expect(&[3, 4, 5, 6], None);
}

#[test]
fn after_a_restart_the_other_line_counts_once_it_has_restarted_too() {
    let desk = Desk::new(10);
    desk.send(A, "INITIAL", &[1]);
    desk.send(B, "QUOTE", &[11, 0]);
    desk.send(B, "RECAP", &[11]);
    desk.pass(WAIT);
    desk.send(A, "QUOTE", &[2]);
    desk.expect(&[1, 2], None);
    desk.send(B, "INITIAL", &[1]);
    desk.send(B, "QUOTE", &[2, 3]);
    desk.expect(&[3], None);
}

#[test]
fn losing_a_line_matters_only_when_no_other_feeds_the_subject() {
    let desk = Desk::new(10);
    assert!(!desk.lose(A));
    assert!(desk.lose(B));
    desk.send(A, "QUOTE", &[11]);
    desk.send(B, "QUOTE", &[11]);
    assert!(!desk.lose(B));
    desk.send(B, "QUOTE", &[12]);
    // A line that has not followed a restart feeds nothing, until it mends the subject.
    desk.send(A, "INITIAL", &[1]);
    assert!(desk.lose(A));
    desk.fixture.mark(Reason::PublisherGone);
    desk.send(B, "RECAP", &[12]);
    desk.send(B, "QUOTE", &[13]);
    desk.expect(&[11, 12, 1, 12, 13], None);
    assert!(desk.lose(B));
    desk.send(3, "INITIAL", &[1]);
    desk.expect(&[1], None);
}

#[test]
fn a_feed_that_goes_on_under_lower_numbers_is_not_taken_for_a_copy_for_ever() {
    let desk = Desk::new(100);
    desk.send(B, "QUOTE", &[1]);
    desk.pass(6000);
    desk.send(B, "QUOTE", &[2]);
    desk.expect(&[], None);
    desk.lose(A);
    desk.send(B, "QUOTE", &[3]);
    desk.expect(&[], Some(Reason::Gap));
    desk.send(B, "RECAP", &[3]);
    desk.send(B, "QUOTE", &[4]);
    desk.expect(&[3, 4], None);
}

#[test]
fn a_lagging_lines_image_mends_a_subject_only_once_that_line_has_caught_up() {
    let desk = Desk::new(1);
    desk.send(A, "QUOTE", &[2, 3, 5]);
    desk.pass(100);
    desk.expect(&[2, 3, 5], Some(Reason::Gap));
    desk.send(B, "RECAP", &[3]);
    desk.send(B, "QUOTE", &[4]);
    desk.expect(&[3, 4], Some(Reason::OlderImage));
    desk.send(B, "QUOTE", &[5]);
    desk.expect(&[5], None);
}

#[test]
fn a_lagging_line_neither_brings_back_nor_removes_a_subject() {
    let desk = Desk::new(1);
    desk.send(A, "DELETE", &[3]);
    desk.send(B, "RECAP", &[1]);
    desk.send(B, "QUOTE", &[2]);
    desk.send(B, "RECAP", &[2]);
    assert_eq!((desk.take(), desk.fixture.served()), (vec![2, 3], None));
    desk.send(A, "INITIAL", &[4]);
    desk.send(B, "DELETE", &[3]);
    desk.expect(&[4], None);
    desk.send(B, "DELETE", &[5]);
    desk.pass(10_000);
    assert_eq!(desk.fixture.cache.bytes(), 0);
}

#[test]
fn the_parts_of_an_update_may_come_from_either_line() {
    let desk = Desk::new(1);
    for (line, seq, part) in [(A, 2, 1), (A, 2, 3), (A, 3, 1), (B, 2, 1), (B, 2, 2), (B, 2, 3)] {
        let parts = if seq == 2 { 3 } else { 1 };
        let name = format!("part{part}");
        desk.send_json(
            line,
            json!({"MdMsgType": "UPDATE", "MdSeqNum": seq, "MdMsgNum": part,
            "MdMsgTotal": parts, name: line}),
        );
    }
    desk.expect(&[2, 2, 2, 3], None);
    let image = desk.fixture.served().unwrap();
    assert_eq!((&image["part2"], &image["part3"]), (&json!(B), &json!(A)));
}

#[test]
fn what_a_subject_holds_is_limited() {
    let desk = Desk::new(1);
    let large = "x".repeat(6 << 20);
    for seq in 3..6 {
        desk.expect(&[], None);
        desk.send_json(A, json!({"MdMsgType": "MISC", "MdSeqNum": seq, "text": large}));
    }
    desk.expect(&[3, 4, 5], Some(Reason::Gap));
}

#[test]
fn lossy_lines_give_every_number_that_either_sent_once_and_in_order() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let first = if seed % 2 == 0 { 1 } else { u64::from(u32::MAX) - 20 };
        let numbers: Vec<u64> = (first + 1..first + 60).map(|seq| seq % (1 << 32)).collect();
        let mut arrivals = Vec::new();
        for line in [A, B] {
            let mut time = 0;
            for (index, &seq) in numbers.iter().enumerate() {
                time = time.max(index as u64 * 3 + random.u64(..WAIT - 10));
                if random.u8(..10) != 0 {
                    arrivals.push((time, index, line, seq));
                }
            }
        }
        arrivals.sort_unstable();
        let desk = Desk::new(first);
        for &(time, _, line, seq) in &arrivals {
            desk.pass(time + 1 - desk.fixture.now.get());
            desk.send(line, "TRADE", &[seq]);
        }
        desk.pass(WAIT);
        let was_sent = |seq: &u64| arrivals.iter().any(|arrival| arrival.3 == *seq);
        let sent: Vec<u64> = numbers.iter().copied().filter(was_sent).collect();
        let gap = (!numbers.starts_with(&sent)).then_some(Reason::Gap);
        assert_eq!((desk.take(), desk.fixture.reason()), (sent, gap), "seed {seed}");
    }
}
