//! Views in requests, over HTTP and on the command line.

use serde_json::{Value, json};

use super::{Market, bodies, ladder, levels};
use crate::support::{Client, through_websocket};

/// A quote that matches `size > 1`, one that does not, and a book.
fn market() -> Market {
    let mut market = Market::start("");
    market.send("md.A", "RECAP", json!({"wBidPrice": 1.5, "size": 2}));
    market.send("md.B", "INITIAL", json!({"wBidPrice": 2.5, "size": 1}));
    market.send("md.C", "BOOK_RECAP", levels(&[("B", 9, "A", 1), ("B", 10, "A", 1)]));
    market.feed.flush();
    market
}

fn bid_of_a() -> Value {
    json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "wBidPrice": 1.5})
}

#[test]
fn a_websocket_takes_a_view() {
    let market = market();
    let mut page = Client::connect(through_websocket(market.broker.http(), "/ws", &[]));
    page.subscribe("$SUB.image,fields=wBidPrice,where=size%3E1.md.>");
    page.messages_until_event("start");
    assert_eq!(bodies(&page.messages_until_event("end-of-images")), [bid_of_a()]);
}

#[test]
fn get_takes_a_view() {
    let mut market = market();
    let mut get = |subject: &str, body: Value| {
        market.feed.request(&format!("$GET.{subject}"), body.to_string()).json()
    };
    assert_eq!(get("md.A", json!({"normal": true}))["MdMsgType"], "INITIAL");
    assert_eq!(get("md.A", json!({"normal": false}))["MdMsgType"], "RECAP");
    assert_eq!(get("md.A", json!({"fields": ["wBidPrice"]})), bid_of_a());
    assert_eq!(ladder(&get("md.C", json!({"depth": 1}))), ["B 10 A 1"]);
    for bad in [json!({"depth": 0}), json!({"fields": []}), json!({"where": "size > 1"})] {
        assert_eq!(get("md.A", bad.clone())["error"]["code"], "bad-request", "{bad}");
    }
}

#[test]
fn a_get_that_waits_for_its_image_keeps_its_view() {
    let mut market = market();
    market.feed.subscribe("$RECAP.>");
    let mut client = market.broker.client();
    client.subscribe("inbox");
    client.publish_with("$GET.md.D", Some("inbox"), &[], r#"{"fields":["wBidPrice"]}"#);
    assert_eq!(market.feed.message().subject, "$RECAP.md.D");
    market.send("md.D", "RECAP", json!({"wBidPrice": 1.5, "size": 2}));
    assert_eq!(client.message().json(), bid_of_a());
}

#[test]
fn cache_takes_a_filter_and_counts_the_suspect_subjects_that_it_left_out() {
    let mut market = market();
    let mut client = market.broker.client();
    client.subscribe("inbox");
    let body = json!({"subject": "md.>", "where": "size > 1", "fields": ["wBidPrice"]}).to_string();
    let mut end = json!({"event": "end-of-images", "images": 1});
    for _ in 0..2 {
        client.publish_with("$CACHE.md", Some("inbox"), &[], &body);
        let image = client.message();
        assert_eq!((image.header("Tickwell-Subject"), image.json()), (Some("md.A"), bid_of_a()));
        assert_eq!(client.message().json(), end);
        market.send("md.B", "QUOTE", json!({"MdSeqNum": 9}));
        market.feed.flush();
        end["suspect"] = json!(1);
    }
    let refusal = client.request("$CACHE.md", r#"{"where":"size >"}"#);
    assert!(refusal.text().contains("character 7"), "{refusal:?}");
}

#[test]
fn the_limit_of_a_cache_request_counts_only_what_matches() {
    let mut market = market();
    (0..33_000).for_each(|n| market.send(&format!("md.many.{n}"), "INITIAL", json!({})));
    let first = market.feed.request("$CACHE.md", r#"{"where":"size > 1"}"#);
    assert_eq!(first.header("Tickwell-Subject"), Some("md.A"), "{first:?}");
}

#[test]
fn the_http_api_takes_a_view() {
    let broker = market().broker;
    assert_eq!(broker.http_json("/api/v1/images/md.A?fields=wBidPrice,absent"), bid_of_a());
    assert_eq!(broker.http_json("/api/v1/images/md.A?fields=wBidPrice+absent"), bid_of_a());
    assert_eq!(broker.http_json("/api/v1/images/md.A?normal=true")["MdMsgType"], "INITIAL");
    assert_eq!(ladder(&broker.http_json("/api/v1/images/md.C?depth=1")), ["B 10 A 1"]);
    let found = broker.http_json("/api/v1/images?where=size%20%3E%201");
    assert_eq!((&found["total"], &found["items"][0]["subject"]), (&json!(1), &json!("md.A")));
}

#[test]
fn the_commands_encode_a_view() {
    let mut market = market();
    let lines = |args: &[&str]| -> Vec<Value> {
        let output = market.broker.run(args).success();
        let lines = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["event"].is_null()).collect()
    };
    let view =
        ["--fields", "wBidPrice,no such.field", "--where", "size IS NOT NULL AND size > 1.5"];
    let subscriptions = [&["sub", "--snapshot", "md.>"][..], &["sub", "$SUB.snapshot.md.>"]];
    for command in subscriptions.into_iter().chain([&["get", "md.>"][..], &["get", "md.A"]]) {
        let images = lines(&[command, &view].concat());
        assert_eq!(images.iter().map(|line| &line["fields"]).collect::<Vec<_>>(), [&bid_of_a()]);
    }
    assert_eq!(lines(&["get", "md.A", "--fields", "wBidPrice"]), [bid_of_a()]);
    let top = lines(&["sub", "--image", "--depth=1", "--conflate", "--latest", "-n1", "md.C"]);
    assert_eq!(ladder(&top[0]["fields"]), ["B 10 A 1"]);
    assert_eq!(ladder(&lines(&["get", "md.C", "--levels=1"])[0]), ["B 10 A 1"]);
    assert_eq!(ladder(&lines(&["get", "md.C", "--normal", "--depth=1"])[0]).len(), 2);

    market.send("md.B", "QUOTE", json!({"MdSeqNum": 9}));
    market.feed.flush();
    let unsure = market.broker.run(&["get", "md.>", "--where", "size > 1"]);
    assert_eq!(unsure.status.code(), Some(4), "{}", unsure.stderr);
}
