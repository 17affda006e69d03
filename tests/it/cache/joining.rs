use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::send;
use crate::support::Broker;

#[test]
fn a_joiner_is_told_everything_in_order() {
    let broker = Broker::start("");
    let mut client = broker.client();
    send(&mut client, "md.X", "INITIAL", 1, json!({"a": 1}));
    client.subscribe("$SUB.image.md.>");
    send(&mut client, "md.no-image", "QUOTE", 1, json!({}));
    client.publish("md.X", "unreadable");
    for (msg_type, seq) in [("QUOTE", 2), ("QUOTE", 4), ("RECAP", 4), ("EXPIRE", 5)] {
        send(&mut client, "md.X", msg_type, seq, json!({}));
    }
    let expected = [
        json!({"event": "start", "pattern": "md.>"}),
        json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "a": 1}),
        json!({"event": "end-of-images", "images": 1}),
        json!({"MdMsgType": "QUOTE", "MdSeqNum": 2}),
        json!({"event": "suspect", "subject": "md.X", "reason": "sequence-gap"}),
        json!({"MdMsgType": "QUOTE", "MdSeqNum": 4}),
        json!({"MdMsgType": "RECAP", "MdSeqNum": 4}),
        json!({"event": "ok", "subject": "md.X"}),
        json!({"MdMsgType": "DELETE", "MdMsgStatus": "OK", "MdSeqNum": 5}),
    ];
    assert_eq!(client.drain().iter().map(|message| message.json()).collect::<Vec<_>>(), expected);
}

#[test]
fn full_merges_for_the_subscriber_and_snapshot_stops() {
    let broker = Broker::start("");
    let mut client = broker.client();
    send(&mut client, "md.X", "INITIAL", 1, json!({"a": 1}));
    let sids = [client.subscribe("$SUB.full.md.X"), client.subscribe("$SUB.snapshot.md.*")];
    send(&mut client, "md.X", "QUOTE", 2, json!({"b": 2}));
    let messages = client.drain();
    let last = |sid: &String| messages.iter().rfind(|message| message.sid == *sid).unwrap().json();
    assert_eq!(last(&sids[0]), json!({"MdMsgType": "INITIAL", "MdSeqNum": 2, "a": 1, "b": 2}));
    assert_eq!(last(&sids[1]), json!({"event": "end-of-images", "images": 1}));
}

#[test]
fn bad_options_are_refused_in_place_of_start() {
    let broker = Broker::start("");
    let mut client = broker.client();
    for subject in
        ["$SUB.imagine.a", "$SUB.window=0.a", "$SUB.image", "$SUB.live.a..b", "$SUB.live.a q"]
    {
        client.subscribe(subject);
        let events: Vec<_> = client.drain().iter().map(|message| message.event()).collect();
        assert_eq!(events, [Some("refused".into())], "{subject}");
    }
}

#[test]
fn joiners_miss_nothing_while_two_publishers_run() {
    const ROUNDS: u64 = 150;
    let broker = Broker::start("flow.max_connection_buffer_size = \"8KiB\"");
    std::thread::scope(|scope| {
        for name in ["a", "b"] {
            let mut publisher = broker.client();
            scope.spawn(move || {
                for (seq, n) in (1..=ROUNDS).flat_map(|seq| (0..100).map(move |n| (seq, n))) {
                    let msg_type = if seq == 1 { "INITIAL" } else { "QUOTE" };
                    send(&mut publisher, &format!("md.{name}.{n}"), msg_type, seq, json!({}));
                }
                publisher.flush();
            });
        }
        for _ in 0..4 {
            let (mut client, mut last) = (broker.client(), BTreeMap::new());
            client.subscribe("$SUB.image.md.>");
            scope.spawn(move || {
                let mut finished = 0;
                while finished < 200 {
                    let message = client.message();
                    let Some(seq) = message.json()["MdSeqNum"].as_u64() else { continue };
                    let expected = (message.json()["MdMsgType"] == "QUOTE").then(|| seq - 1);
                    assert_eq!(last.insert(message.subject, seq), expected);
                    finished += u32::from(seq == ROUNDS);
                }
            });
        }
    });
}

#[test]
fn many_images_pass_a_small_buffer_once_each_and_hold_nobody_up() {
    const IMAGES: usize = 100_000;
    let broker = Broker::start(
        "flow = { max_connection_buffer_size = \"16KiB\", max_persistent_store_size = \"1MiB\" }",
    );
    let (mut publisher, mut slow) = (broker.client(), broker.client());
    let image = json!({"MdMsgType": "INITIAL", "text": "x".repeat(150)}).to_string();
    (0..IMAGES).for_each(|n| publisher.publish(&format!("md.{n}"), &image));
    publisher.flush();
    slow.subscribe("$SUB.image.md.>");
    assert_eq!(slow.message().event().as_deref(), Some("start"));
    (0..1000).for_each(|n| publisher.publish(&format!("md.{n}"), r#"{"MdMsgType":"QUOTE"}"#));
    let counters: Value = publisher.request("$TICKWELL.stats", "").json()["counters"].take();
    assert!(counters["messages_out"].as_u64().unwrap() < IMAGES as u64, "the reader sets the pace");

    let mut seen = BTreeSet::new();
    let end = loop {
        let message = slow.message();
        if message.event().is_some() {
            break message.json();
        } else if message.header("Tickwell-Cache").is_some() {
            assert!(seen.insert(message.subject));
        } else {
            assert!(seen.contains(&message.subject));
        }
    };
    assert_eq!((seen.len(), end), (IMAGES, json!({"event": "end-of-images", "images": IMAGES})));
    assert_eq!(publisher.request("$TICKWELL.stats", "").json()["counters"]["publisher_waits"], 0);
}
