//! Two feed handlers on the same subjects.

use serde_json::json;

use super::{quality, send};
use crate::support::{Broker, Client, wait_until};

fn broker(wait: &str) -> Broker {
    Broker::start(&format!("[cache.md]\narbitrate = 'sequence'\narbitrate_wait = '{wait}'"))
}

/// A line that listens for recap requests, and has sent md.X's first image.
fn line(broker: &Broker) -> Client {
    let mut line = broker.client();
    line.subscribe("$RECAP.md.>");
    send(&mut line, "md.X", "INITIAL", 1, json!({}));
    line.flush();
    line
}

fn trades(line: &mut Client, numbers: &[u64]) {
    numbers.iter().for_each(|&seq| send(line, "md.X", "TRADE", seq, json!({})));
    line.flush();
}

fn subscriber(broker: &Broker, address: &str) -> Client {
    let mut subscriber = broker.client();
    subscriber.subscribe(address);
    if address.starts_with("$SUB") {
        let last = if address.contains("image") { "end-of-images" } else { "start" };
        subscriber.messages_until_event(last);
    }
    subscriber
}

/// The next messages' numbers, and the names of the events among them.
fn next(subscriber: &mut Client, count: usize) -> String {
    let mut describe = || {
        let message = subscriber.message();
        message.event().unwrap_or_else(|| message.json()["MdSeqNum"].to_string())
    };
    (0..count).map(|_| describe()).collect::<Vec<_>>().join(" ")
}

#[test]
fn pictures_get_each_number_once_and_other_subscribers_get_both_lines() {
    let broker = broker("1h");
    let [mut a, mut b] = [line(&broker), line(&broker)];
    let mut pictures = ["$SUB.image.md.>", "$SUB.image.md.X"].map(|to| subscriber(&broker, to));
    let mut others = ["md.>", "$SUB.format=json.md.>"].map(|to| subscriber(&broker, to));
    trades(&mut a, &[2]);
    let third = json!({"MdMsgType": "TRADE", "MdSeqNum": 4}).to_string();
    a.publish_with("md.X", None, &[("Venue", "A")], third);
    a.flush();
    trades(&mut b, &[2, 3, 4, 5]);
    for subscriber in &mut pictures {
        assert_eq!(next(subscriber, 2), "2 3");
        assert_eq!(subscriber.message().header("Venue"), Some("A"));
        assert_eq!(next(subscriber, 1), "5");
    }
    for subscriber in &mut others {
        assert_eq!(next(subscriber, 6), "2 4 2 3 4 5");
    }
    assert_eq!(quality(&mut a, "md.X"), "ok");
    assert_eq!(broker.metric("tickwell_messages_duplicate_total"), 3.0, "of 1, 2 and 4");
}

#[test]
fn a_number_that_no_line_supplies_is_a_gap_once_the_wait_is_over() {
    let broker = broker("20ms");
    let [mut a, mut b] = [line(&broker), line(&broker)];
    let mut picture = subscriber(&broker, "$SUB.image.md.>");
    trades(&mut a, &[3, 4]);
    assert_eq!(next(&mut picture, 3), "suspect 3 4");
    assert_eq!(b.message().json(), json!({"subject": "md.X", "reason": "sequence-gap"}));
    send(&mut b, "md.X", "RECAP", 4, json!({}));
    assert_eq!(next(&mut picture, 2), "4 ok");
}

#[test]
fn only_the_loss_of_the_last_line_makes_a_subject_suspect() {
    let broker = broker("50ms");
    let [mut a, b] = [line(&broker), line(&broker)];
    let mut deaf = broker.client();
    trades(&mut deaf, &[2]);
    trades(&mut a, &[2, 3]);
    send(&mut a, "md.OnlyA", "INITIAL", 1, json!({}));
    a.flush();
    drop((deaf, a));
    let mut client = broker.client();
    wait_until("line A is missed", || quality(&mut client, "md.OnlyA") != "ok");
    assert_eq!(quality(&mut client, "md.X"), "ok");
    drop(b);
    wait_until("line B is missed", || quality(&mut client, "md.X") == "publisher-disconnected");
}

#[test]
fn arbitration_needs_numbers() {
    for setting in ["check_sequence = false", "plugin = 'raw'"] {
        let error = Broker::refusal(&format!("[cache.md]\narbitrate = 'sequence'\n{setting}"));
        assert!(error.contains("cache.md.arbitrate"), "{error}");
    }
}
