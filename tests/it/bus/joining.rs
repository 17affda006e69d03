//! A starting instance and its copy.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::*;

const SUBJECTS: u64 = 2000;

/// Updates set 256 fields in turn, so that one that is missed or out of order shows.
fn update(round: u64, numbered: bool) -> String {
    let kind = if round == 1 { "INITIAL" } else { "QUOTE" };
    let mut fields =
        json!({"MdMsgType": kind, "wBidPrice": round, format!("f{}", round % 256): round});
    if numbered {
        fields["MdSeqNum"] = round.into();
    }
    fields.to_string()
}

/// Starts node b while `feed` updates ten of its subjects. Returns b's images, and those of a.
fn join_during(mut feed: Client, a: &Broker, url: &str, numbered: bool) -> [Vec<Message>; 2] {
    (0..SUBJECTS).for_each(|n| feed.publish(&format!("md.{n}"), update(1, numbered)));
    feed.flush();
    let (joined, mut reader) = (AtomicBool::new(false), a.client());
    let (b, rounds) = std::thread::scope(|scope| {
        let feeding = scope.spawn(|| {
            let rounds = (2..8000).take_while(|_| !joined.load(Relaxed)).inspect(|&round| {
                (0..10).for_each(|n| feed.publish(&format!("md.{n}"), update(round, numbered)));
                feed.flush();
                // A nats-server would let the feed outrun a slow node.
                wait_until("a to have the round", || {
                    reader.request("$GET.md.9", "").json()["wBidPrice"] == round
                });
                std::thread::sleep(Duration::from_millis(10));
            });
            rounds.last()
        });
        let b = start_node("b", url, "");
        let copied =
            std::panic::catch_unwind(AssertUnwindSafe(|| b.wait_for_log("copied from a peer")));
        joined.store(true, Relaxed);
        let log = b.log();
        assert!(
            copied.is_ok(),
            "{:#?}",
            Vec::from_iter(log.lines().filter(|l| !l.contains("Mama")))
        );
        (b, feeding.join().unwrap().unwrap())
    });
    publish(&mut feed, "md.END", &quote(1));
    [&b, a].map(|node| {
        wait_for_image(&mut node.client(), "md.END", "ok", Some(1));
        let (mut images, _) = gather(&mut node.client(), "md", "");
        images.sort_by_key(|image| image.header("Tickwell-Subject").map(str::to_owned));
        assert_eq!(images.len() as u64, SUBJECTS + 1);
        assert_eq!(images[0].json()["wBidPrice"], rounds);
        images
    })
}

#[track_caller]
fn assert_same(copied: &[Message], original: &[Message]) {
    for (copied, original) in copied.iter().zip(original) {
        assert_eq!(copied.header("Tickwell-Cache"), Some("ok"), "{copied:?}");
        assert_eq!(copied.json(), original.json());
    }
}

#[test]
fn a_copy_is_exact_for_an_unnumbered_feed_that_enters_through_a_node() {
    let server = NatsServer::start();
    let [a] = start_nodes([(&server.url(), "")]);
    let [copied, original] = join_during(a.client(), &a, &server.url(), false);
    assert_same(&copied, &original);
}

#[test]
fn a_copy_is_exact_for_a_numbered_feed_on_the_bus_itself() {
    let server = NatsServer::start();
    let [a] = start_nodes([(&server.url(), "")]);
    let [copied, original] = join_during(server.client(), &a, &server.url(), true);
    assert_same(&copied, &original);
}

#[test]
fn a_busy_subject_with_no_numbers_at_all_is_suspect_after_a_copy() {
    let server = NatsServer::start();
    let [a] = start_nodes([(&server.url(), "")]);
    let [copied, _] = join_during(server.client(), &a, &server.url(), false);
    let suspect = copied.iter().filter(|image| image.header("Tickwell-Cache") == Some("suspect"));
    assert_eq!(suspect.count(), 10);
}

#[test]
fn a_restarted_instance_takes_over_deletions_and_images_larger_than_the_bus_allows() {
    let server = NatsServer::start();
    let [a, mut b] = start_nodes([(&*server.url(), ""); 2]);
    let mut feed = a.client();
    publish(&mut feed, "md.GONE", &quote(1));
    wait_for_image(&mut b.client(), "md.GONE", "ok", Some(1));
    b.stop();
    publish(&mut feed, "md.GONE", r#"{"MdMsgType":"DELETE"}"#);
    let large = json!({"MdMsgType": "INITIAL", "wBidPrice": 1, "text": "x".repeat(750_000)});
    publish(&mut feed, "md.LARGE", &large.to_string());
    publish(
        &mut feed,
        "md.LARGE",
        &json!({"MdMsgType": "QUOTE", "more": large["text"]}).to_string(),
    );
    b.restart();
    b.wait_for_log("copied from a peer");
    let image = wait_for_image(&mut b.client(), "md.LARGE", "ok", Some(1));
    assert_eq!([&image.json()["text"], &image.json()["more"]], [&large["text"]; 2]);
    wait_for_image(&mut b.client(), "md.GONE", "no-data", None);
}

#[test]
fn instances_that_start_together_all_come_to_serve() {
    let server = NatsServer::start();
    let url = &server.url();
    let nodes = std::thread::scope(|scope| {
        let starting = ["a", "b", "c"].map(|name| scope.spawn(move || start_node(name, url, "")));
        starting.map(|node| node.join().unwrap())
    });
    nodes.iter().for_each(|node| wait_until_serving(node, 3));
}

#[test]
fn a_malformed_or_newer_copy_is_refused_whole() {
    let server = NatsServer::start();
    let record = |subject: &str| {
        let head = [&[subject.len() as u8, 0], subject.as_bytes(), &[0, 0, 2], &[0; 28]].concat();
        [&head[..], &[1, 0, 0, 0], b"x"].concat()
    };
    let (good, torn) = (record("md.X"), [record("md.X"), record("md.Y")[..9].to_vec()].concat());
    for (format, records, outcome) in [
        (2, &good, "not in format 1"),
        (1, &torn, "is malformed"),
        (1, &good, "copied from a peer"),
    ] {
        let (mut peer, origin) = (server.client(), u64::MAX);
        let space = format!("_TICKWELL.{:x}", crc32fast::hash(b"default"));
        peer.subscribe(&format!("{space}.beat"));
        peer.subscribe(&format!("{space}.to.{origin:x}.copy"));
        let node = start_node("a", &server.url(), "");
        let instance = json!({"cluster": "md", "distributed_cache": "default", "health": "serving",
            "patterns": ["md.>"], "subjects": 1, "suspect": 0, "whole_since": 0});
        let mut beats = 1u64..;
        let request = wait_for("a request for a page", || {
            let beat = json!({"origin": origin, "node": "peer", "connection": 1, "number": beats.next(),
                "lanes": [], "sent": [], "backlog": false, "leaving": false,
                "publishers_listen": false, "instances": [instance]});
            peer.publish(&format!("{space}.beat"), beat.to_string());
            peer.drain().into_iter().find(|message| message.subject.ends_with(".copy"))
        });
        let page = json!({"progress": [], "publishers": [1u64 << 63], "checksum": crc32fast::hash(records)});
        let head = format!("{}\n", json!({"format": format, "answer": {"page": page}}));
        let [serial, from] = ["serial", "origin"].map(|key| request.json()[key].as_u64().unwrap());
        let piece = [&serial.to_le_bytes()[..], &[1], head.as_bytes(), records].concat();
        peer.publish(&format!("{space}.to.{from:x}.page"), piece);
        node.wait_for_log(outcome);
        let mark = if outcome == "copied from a peer" { "ok" } else { "no-data" };
        wait_for_image(&mut node.client(), "md.X", mark, None);
    }
}
