use serde_json::json;

use super::{acknowledged, numbered, publish, read_until, stalled, stats};
use crate::cache::send;
use crate::support::{Broker, wait_until};

const SMALL: &str = "[flow]\nmax_connection_buffer_size = 10000\nmax_persistent_store_size = 50000\npublish_wait = \"100us\"\n";

#[test]
fn a_blocked_publisher_loses_nothing_and_others_run_on() {
    let broker = Broker::start(SMALL);
    let (mut slow, mut publisher, mut other) =
        (stalled(&broker, "window=1.a"), broker.client(), broker.client());
    std::thread::scope(|scope| {
        scope.spawn(|| publish(&mut publisher, 0..300));
        wait_until("the publisher is blocked", || {
            let session = other.request("$TICKWELL.sessions", "").json()[0].take();
            session["blocked"] == true && session["holding_up"].as_array().unwrap().len() == 1
        });
        other.subscribe("b");
        other.publish("b", "not held");
        assert_eq!(other.message().text(), "not held");
        assert_eq!(read_until(&mut slow, 0, 300).len(), 300);
    });
    let waits = stats(&broker)["counters"]["publisher_waits"].clone();
    publish(&mut publisher, 0..5);
    assert_eq!(
        stats(&broker)["counters"]["publisher_waits"],
        waits,
        "a drained session slows nobody"
    );
}

#[test]
fn a_block_runs_out_and_then_the_queue_drops() {
    let broker = Broker::start(&format!("{SMALL}max_publisher_block_time = \"100ms\""));
    let mut slow = stalled(&broker, "window=1.a");
    publish(&mut broker.client(), 0..300);
    assert!(read_until(&mut slow, 0, 300).len() < 70);
}

#[test]
fn a_queue_smaller_than_a_message_still_moves() {
    let broker =
        Broker::start("[flow]\nmax_connection_buffer_size = 1\nmax_persistent_store_size = 1");
    let (mut slow, mut publisher) = (stalled(&broker, "window=1.a"), broker.client());
    std::thread::scope(|scope| {
        scope.spawn(|| publish(&mut publisher, 0..20));
        assert_eq!(read_until(&mut slow, 0, 20).len(), 20);
    });
}

#[test]
fn nobody_waits_for_its_own_session_or_a_conflating_one() {
    let broker = Broker::start(SMALL);
    let (_conflating, mut own) =
        (stalled(&broker, "conflate,window=1.a"), stalled(&broker, "window=1.a"));
    publish(&mut own, 0..300);
    assert_eq!(stats(&broker)["counters"]["publisher_waits"], 0);
}

#[test]
fn a_reader_that_keeps_up_loses_nothing_to_a_small_buffer() {
    let broker = Broker::start(
        "[flow]\nmax_connection_buffer_size = \"8KiB\"\nstore_message_to_disk = false",
    );
    let mut client = stalled(&broker, "live.a");
    let burst: String = (0..50).map(|n| format!("PUB a 1000\r\n{}\r\n", numbered(n))).collect();
    client.send(burst);
    assert_eq!(read_until(&mut client, 0, 50).len(), 50);
}

#[test]
fn conflation_merges_quotes_and_never_passes_a_trade() {
    for options in ["image,conflate,window=1", "image,interval=300ms"] {
        let broker = Broker::start("");
        let (mut slow, mut publisher) =
            (stalled(&broker, &format!("{options}.md.X")), broker.client());
        slow.messages_until_event("end-of-images");
        send(&mut publisher, "md.X", "INITIAL", 1, json!({}));
        let first = slow.message();
        let updates = (2..=2000).map(|seq| {
            let msg_type = if seq == 1000 { "TRADE" } else { "QUOTE" };
            let update =
                json!({"MdMsgType": msg_type, "MdSeqNum": seq, format!("f{}", seq % 2): seq})
                    .to_string();
            format!("PUB md.X {}\r\n{update}\r\n", update.len())
        });
        publisher.send(updates.collect::<String>());
        publisher.flush();
        first.reply.iter().for_each(|reply| slow.publish(reply, ""));
        let (mut seq, mut messages) = (1, Vec::new());
        while seq < 2000 {
            let message = acknowledged(&mut slow).json();
            seq += message["wConflateCount"].as_u64().unwrap_or(1);
            assert_eq!(message["MdSeqNum"], seq);
            messages.push(message);
        }
        assert!(messages.contains(&json!({"MdMsgType": "TRADE", "MdSeqNum": 1000, "f0": 1000})));
        assert!(messages.len() < 100, "{options}: {}", messages.len());
        assert_eq!(messages.iter().rev().find_map(|message| message["f1"].as_u64()), Some(1999));
    }
}

#[test]
fn a_burst_that_outruns_the_window_is_conflated() {
    let broker = Broker::start("");
    let mut slow = stalled(&broker, "conflate,window=2.md.X");
    let burst = (1..=100).map(|seq| {
        let update = json!({"MdMsgType": "QUOTE", "MdSeqNum": seq}).to_string();
        format!("PUB md.X {}\r\n{update}\r\n", update.len())
    });
    slow.send(burst.collect::<String>());
    let numbers = [(); 3].map(|()| acknowledged(&mut slow).json()["MdSeqNum"].take());
    assert_eq!(numbers, [1, 2, 100]);
}

#[test]
fn losses_behind_a_full_window_are_told_once_and_then_summed() {
    let flow = "enable_publisher_slowdown = false\ndrop_oldest_message = true";
    let broker = Broker::start(&format!("{SMALL}{flow}"));
    let (mut slow, mut publisher) = (stalled(&broker, "window=1.a"), broker.client());
    publish(&mut publisher, 0..1);
    let first = slow.message();
    (1..300).for_each(|n| publish(&mut publisher, n..n + 1));
    let [loss] = &slow.drain()[..] else { panic!("not one event") };
    slow.publish(first.reply.as_deref().unwrap(), "");
    let next = 1 + loss.json()["dropped"].as_u64().unwrap();
    assert_eq!(read_until(&mut slow, next, 300).last(), Some(&299));
}

#[test]
fn a_window_opens_only_by_its_own_acknowledgements() {
    let broker = Broker::start("");
    let (mut slow, mut publisher) = (stalled(&broker, "window=3.a"), broker.client());
    (0..10).for_each(|_| publisher.publish_with("a", Some("theirs"), &[], ""));
    publisher.flush();
    let messages = slow.drain();
    assert_eq!((messages.len(), messages[0].header("Reply-To")), (3, Some("theirs")));
    let third = messages[2].reply.as_deref().unwrap();
    publisher.publish(third, "");
    publisher.flush();
    assert_eq!(slow.drain().len(), 0);
    (0..2).for_each(|_| slow.publish(third, ""));
    assert_eq!(slow.drain().len(), 1);
}

#[test]
fn dups_ok_asks_at_each_batch_a_full_window_and_the_end() {
    let broker = Broker::start("flow.dups_ok_batch_size = 4");
    let mut client = stalled(&broker, "ack=dups_ok,window=10.a");
    client.send("PUB a 0\r\n\r\n".repeat(13));
    let asking = |messages: &[crate::support::Message]| -> Vec<usize> {
        (1..=messages.len()).filter(|n| messages[n - 1].reply.is_some()).collect()
    };
    let first = client.drain();
    assert_eq!(asking(&first), [4, 8, 10]);
    client.publish(first[7].reply.as_deref().unwrap(), "");
    assert_eq!(asking(&client.drain()), [3]);
}
