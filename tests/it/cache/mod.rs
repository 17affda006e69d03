//! The cache as clients see it: requests, recaps, joining and restarts.

mod day;
mod faults;
mod joining;
mod lines;
mod restart;
mod silence;
mod unstored;

use serde_json::{Value, json};

use crate::support::{Broker, Client, Process, wait_until};

pub fn send(client: &mut Client, subject: &str, msg_type: &str, seq: u64, mut fields: Value) {
    fields["MdMsgType"] = msg_type.into();
    fields["MdSeqNum"] = seq.into();
    client.publish(subject, fields.to_string());
}

/// `ok`, `no-data`, or the reason why the image is suspect.
fn quality(client: &mut Client, subject: &str) -> String {
    let reply = client.request(&format!("$GET.{subject}"), "");
    reply.header("Tickwell-Reason").or(reply.header("Tickwell-Cache")).unwrap().into()
}

#[test]
fn a_get_sees_what_its_connection_published_before() {
    let broker = Broker::start("");
    let mut client = broker.client();
    assert_eq!(client.request("$GET.md.X", "").json()["error"]["code"], "no-data");
    client.publish("md.X", r#"{"MdMsgType":9,"MdSeqNum":1,"big":18446744073709551615,"p":1.10}"#);
    let image = r#"{"MdMsgType":"SNAPSHOT","MdSeqNum":1,"big":18446744073709551615,"p":1.10}"#;
    assert_eq!(client.request("$GET.md.X", "").text(), image);
    send(&mut client, "md.X", "TRADE", 3, json!({"p": 2}));
    let reply = client.request("$GET.md.X", r#"{"format":"json","max_age":"1h"}"#);
    assert_eq!(reply.header("Tickwell-Cache"), Some("suspect"));
    let expected = json!({"MdMsgType": "INITIAL", "MdSeqNum": 3, "big": u64::MAX, "p": 2,
        "MdMsgStatus": "POSSIBLY_STALE"});
    assert_eq!(reply.json(), expected);
    wait_until("the image is too old", || {
        client.request("$GET.md.X", r#"{"max_age":"20ms"}"#).header("Tickwell-Cache")
            == Some("no-data")
    });
    for (subject, body) in
        [("$GET.md.*", ""), ("$GET.md.X", "{"), ("$GET.md.X", r#"{"format":"xml"}"#)]
    {
        assert_eq!(client.request(subject, body).json()["error"]["code"], "bad-request");
    }
}

#[test]
fn a_miss_and_a_gap_ask_the_publisher_once() {
    let broker = Broker::start("");
    let (mut publisher, mut client) = (broker.client(), broker.client());
    publisher.subscribe("$RECAP.md.>");
    assert_eq!(quality(&mut client, "md.unanswered"), "no-data");
    assert_eq!(publisher.message().subject, "$RECAP.md.unanswered");

    // One write, so that the image follows the request at once however busy the machine is.
    client.send(
        "SUB back 9\r\nPUB $GET.md.X back 0\r\n\r\nPUB md.X 23\r\n{\"MdMsgType\":\"INITIAL\"}\r\n",
    );
    assert_eq!(client.message().header("Tickwell-Cache"), Some("ok"));
    assert_eq!(publisher.message().subject, "$RECAP.md.X");

    send(&mut publisher, "md.Y", "INITIAL", 1, json!({}));
    (1..500).for_each(|n| send(&mut publisher, "md.Y", "QUOTE", n * 5, json!({})));
    assert!((1..10).contains(&publisher.drain().len()));
    send(&mut publisher, "md.Y", "RECAP", 499 * 5, json!({}));
    assert_eq!(quality(&mut publisher, "md.Y"), "ok");
}

#[test]
fn only_a_publisher_that_listened_for_recaps_is_missed() {
    let broker = Broker::start("");
    let (mut handler, mut script, mut client) = (broker.client(), broker.client(), broker.client());
    handler.subscribe("$RECAP.md.fed.>");
    send(&mut script, "md.fed.other", "INITIAL", 1, json!({}));
    send(&mut handler, "md.fed.X", "INITIAL", 1, json!({}));
    send(&mut handler, "md.unfed", "INITIAL", 1, json!({}));
    script.flush();
    handler.flush();
    drop((script, handler));
    wait_until("the feed is missed", || {
        quality(&mut client, "md.fed.X") == "publisher-disconnected"
    });
    assert_eq!(
        ["md.fed.other", "md.unfed"].map(|subject| quality(&mut client, subject)),
        ["ok"; 2]
    );
    client.subscribe("$RECAP.>");
    assert_eq!(client.message().subject, "$RECAP.md.fed.X");
}

#[test]
fn a_cache_request_names_each_image_and_ends() {
    let broker = Broker::start(
        r#"name = "node"
        cache.quotes.subjects = ["md.>"]
        cache.news = { subjects = ["news.>"], plugin = "raw" }"#,
    );
    let mut client = broker.client();
    send(&mut client, "md.X", "INITIAL", 1, json!({}));
    client.publish("news.today", "old");
    client.publish("news.today", b"\0any bytes");
    client.subscribe("back");
    for (name, expected) in [("default", 2), ("node", 2), ("news", 1)] {
        client.publish_with(&format!("$CACHE.{name}"), Some("back"), &[], r#"{"subject":">"}"#);
        let images: Vec<_> = (0..expected).map(|_| client.message()).collect();
        let news =
            images.iter().find(|image| image.header("Tickwell-Subject") == Some("news.today"));
        assert_eq!(news.unwrap().payload, b"\0any bytes");
        assert_eq!(client.message().json(), json!({"event": "end-of-images", "images": expected}));
    }
    assert_eq!(client.request("$CACHE.other", "").json()["error"]["code"], "not-found");
    (0..32_768).for_each(|n| client.publish(&format!("news.{n}"), ""));
    assert!(client.request("$CACHE.news", r#"{"subject":"news.*"}"#).text().contains("snapshot"));
}

#[test]
fn an_embedded_plug_in_decides_what_is_cached() {
    let example =
        std::path::Path::new(env!("CARGO_BIN_EXE_tickwell")).with_file_name("examples/plugin");
    let printed = Process::spawn(&mut std::process::Command::new(example)).finish().success();
    let lines: Vec<_> = printed.lines().map(|line| line.split_once(' ').unwrap()).collect();
    assert_eq!(lines.iter().map(|line| line.0).collect::<Vec<_>>(), ["ok", "ok", "suspect"]);
    assert_eq!(serde_json::from_str::<Value>(lines[2].1).unwrap()["wBidPrice"], 101);
}

/// A client that follows `md.X`, and has just published its image.
fn follower(broker: &Broker) -> Client {
    let mut client = broker.client();
    client.subscribe("$SUB.image.md.X");
    client.messages_until_event("end-of-images");
    send(&mut client, "md.X", "INITIAL", 1, json!({}));
    client
}

#[test]
fn silence_makes_an_image_suspect_until_its_next_update() {
    let broker = Broker::start("cache.md.stale_after = '200ms'");
    let mut client = follower(&broker);
    client.messages_until_event("suspect");
    send(&mut client, "md.X", "QUOTE", 2, json!({}));
    client.messages_until_event("ok");
    assert_eq!(client.message().json()["reason"], "stale-after");
}

#[test]
fn a_longer_silence_removes_the_image() {
    let broker = Broker::start("cache.md = { stale_after = '50ms', lifetime = '500ms' }");
    let mut client = follower(&broker);
    let messages = std::iter::repeat_with(|| client.message()).filter(|it| it.event().is_none());
    let types: Vec<_> = messages.take(2).map(|it| it.json()["MdMsgType"].take()).collect();
    assert_eq!(types, ["INITIAL", "DELETE"]);
    assert_eq!(quality(&mut client, "md.X"), "no-data");
}
