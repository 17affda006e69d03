//! Faults of a feed that take the broker's clock, headers, log or counters to see.

use serde_json::json;

use super::{quality, send};
use crate::support::Broker;

#[test]
fn a_quiet_book_turns_suspect_while_it_stays_crossed() {
    let broker = Broker::start("[cache.md]\ncrossed_after = '30ms'");
    let (mut feed, mut picture) = (broker.client(), broker.client());
    picture.subscribe("$SUB.image.md.>");
    let level = |side, price, size| json!({"wPlSide": side, "wPlPrice": price, "wPlSize": size});
    let crossed = json!({"wPriceLevels": [level("B", 11, 1), level("A", 10, 1)]});
    send(&mut feed, "md.X", "BOOK_INITIAL", 1, crossed);
    picture.messages_until_event("suspect");
    assert_eq!(quality(&mut feed, "md.X"), "crossed");
    send(&mut feed, "md.X", "BOOK_UPDATE", 2, json!({"wPriceLevels": [level("B", 11, 0)]}));
    picture.messages_until_event("ok");
}

#[test]
fn a_duplicate_reaches_plain_subscribers_alone_and_is_counted() {
    let broker = Broker::start("");
    let (mut feed, mut picture, mut plain) = (broker.client(), broker.client(), broker.client());
    picture.subscribe("$SUB.image.md.>");
    picture.messages_until_event("end-of-images");
    plain.subscribe("md.>");
    for (msg_type, seq) in [("INITIAL", 1), ("TRADE", 2), ("TRADE", 2), ("TRADE", 3)] {
        send(&mut feed, "md.X", msg_type, seq, json!({}));
    }
    assert_eq!([(); 3].map(|()| picture.message().json()["MdSeqNum"].clone()), [1, 2, 3]);
    assert_eq!([(); 4].map(|()| plain.message().json()["MdSeqNum"].clone()), [1, 2, 2, 3]);
    assert_eq!(broker.metric("tickwell_messages_duplicate_total"), 1.0);
}

#[test]
fn the_log_names_the_setting_that_a_price_is_too_fine_for() {
    let broker = Broker::start("[cache.md]\nprice_decimals = 2");
    let mut feed = broker.client();
    let book = json!({"wPriceLevels": [{"wPlPrice": 1.005, "wPlSize": 1}]});
    send(&mut feed, "md.X", "BOOK_INITIAL", 1, book);
    assert_eq!(quality(&mut feed, "md.X"), "price-precision");
    broker.wait_for_log("more decimal places than price_decimals");
}

#[test]
fn only_payload_versions_1_and_2_are_cached() {
    let broker = Broker::start("");
    let mut feed = broker.client();
    for (version, expected) in [
        ("2", "ok"),
        ("3", "payload-version"),
        ("258", "payload-version"),
        ("two", "payload-version"),
    ] {
        send(&mut feed, "md.X", "INITIAL", 1, json!({}));
        feed.publish_with(
            "md.X",
            None,
            &[("Payload-Version", version)],
            r#"{"MdMsgType":"QUOTE"}"#,
        );
        assert_eq!(quality(&mut feed, "md.X"), expected, "{version}");
    }
}
