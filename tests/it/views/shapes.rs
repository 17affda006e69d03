//! `normal`, `fields` and `depth`.

use serde_json::json;

use super::{Market, bodies, ladder, levels, outline};

/// One subject, and a wildcard, which take different ways through the broker.
const PATTERNS: [&str; 2] = ["md.A", "md.>"];

#[test]
fn normal_sends_whole_images_applied_updates_and_deletes() {
    for pattern in PATTERNS {
        let mut market = Market::start("");
        let (mut client, _) = market.join("image,normal", pattern);
        market.send("md.A", "QUOTE", json!({"early": 1}));
        market.send("md.A", 6, json!({"a": 1}));
        market.send("md.A", "MISC", json!({"a": 9}));
        market.send("md.A", 13, json!({"b": 2}));
        market.send("md.A", "SNAPSHOT", json!({"c": 3, "MdMsgNum": 1, "MdMsgTotal": 2}));
        let last_part = json!({"d": 4, "MdMsgNum": 2, "MdMsgTotal": 2, "MdSeqNum": 5});
        market.send("md.A", "SNAPSHOT", last_part);
        market.send("md.A", "EXPIRE", json!({}));
        let mut heard = market.heard(&mut client);
        heard.retain(|message| message.event().is_none());
        let expected = [
            json!({"MdMsgType": "INITIAL", "MdSeqNum": 2, "a": 1}),
            json!({"MdMsgType": "QUOTE", "MdSeqNum": 4, "wConflateCount": 2, "b": 2}),
            json!({"MdMsgType": "INITIAL", "MdSeqNum": 5, "c": 3, "d": 4}),
            json!({"MdMsgType": "DELETE", "MdMsgStatus": "OK", "MdSeqNum": 6}),
        ];
        assert_eq!(bodies(&heard), expected);
        assert_eq!(heard[2].header("Tickwell-Cache"), Some("ok"));
    }
}

#[test]
fn normal_gives_a_merged_sub_message_whole() {
    let mut market = Market::start("[cache.md]\nsubjects = ['md.>']\nsubmsg_field_alg = 'merge'");
    market.send("md.A", "INITIAL", json!({"leg": {"a": 1, "b": 1}}));
    let (mut client, _) = market.join("image,normal", "md.>");
    market.send("md.A", "UPDATE", json!({"leg": {"b": 2}}));
    assert_eq!(market.heard(&mut client)[0].json()["leg"], json!({"a": 1, "b": 2}));
}

#[test]
fn normal_spells_a_book_out() {
    let mut market = Market::start("");
    market.send("md.A", "BOOK_RECAP", json!({"wPriceLevel1": {"wPlPrice": 10, "wPlSize": 5}}));
    let (mut client, images) = market.join("image,normal", "md.>");
    let level = json!({
        "wPlSide": "B", "wPlPrice": 10.0, "wPlAction": "A", "wPlSize": 5, "wPlNumEntries": 1,
    });
    let image = json!({"MdMsgType": "BOOK_INITIAL", "MdSeqNum": 1, "wPriceLevels": [level]});
    assert_eq!(bodies(&images), [image]);

    let entry = json!({"wPlPrice": 10, "wEntryId": "x", "wEntrySize": 2, "wEntryAction": "U"});
    market.send("md.A", "BOOK_UPDATE", entry);
    market.send("md.A", "BOOK_UPDATE", levels(&[("A", 11, "U", 1), ("A", 11, "U", 0)]));
    market.send("md.A", "BOOK_CLEAR", json!({}));
    let heard = bodies(&market.heard(&mut client));
    assert_eq!(ladder(&heard[0]), ["B 10 U 7"]);
    let entries = json!([{"wEntryId": "x", "wEntrySize": 2, "wEntryAction": "A"}]);
    assert_eq!(heard[0]["wPriceLevels"][0]["wPlEntries"], entries);
    assert_eq!(ladder(&heard[1]), ["A 11 A 1", "A 11 D 0"]);
    assert_eq!(heard[2], json!({"MdMsgType": "BOOK_INITIAL", "MdSeqNum": 4, "wPriceLevels": []}));
}

#[test]
fn full_names_the_type_of_the_update() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"a": 1, "b": 1, "c": 1}));
    let (mut client, _) = market.join("full,fields=a+b", "md.>");
    market.send("md.A", "QUOTE", json!({"c": 2}));
    market.send("md.A", "TRADE", json!({"b": 2}));
    let heard = market.heard(&mut client);
    assert_eq!(bodies(&heard), [json!({"MdMsgType": "INITIAL", "MdSeqNum": 3, "a": 1, "b": 2})]);
    assert_eq!(heard[0].header("Tickwell-Type"), Some("TRADE"));
}

#[test]
fn fields_leaves_updates_out_and_keeps_the_numbers_whole_for_every_joiner() {
    for pattern in PATTERNS {
        let mut market = Market::start("");
        market.send("md.A", "INITIAL", json!({"wBidPrice": 1, "wBidSize": 1}));
        let options = "image,fields=wBidPrice+not%2Eseen%20yet";
        let early = market.join(options, pattern);
        market.send("md.A", "QUOTE", json!({"wBidSize": 2}));
        let late = market.join(options, pattern);
        market.send("md.A", "QUOTE", json!({"wBidSize": 3}));
        market.send("md.A", "TRADE", json!({"wBidSize": 4, "not.seen yet": 1}));
        for (mut client, images) in [early, late] {
            let seq = images[0].json()["MdSeqNum"].as_u64().unwrap();
            let image = json!({"MdMsgType": "INITIAL", "MdSeqNum": seq, "wBidPrice": 1});
            assert_eq!(bodies(&images), [image]);
            let update = json!({
                "MdMsgType": "TRADE", "MdSeqNum": 4, "wConflateCount": 4 - seq, "not.seen yet": 1,
            });
            assert_eq!(bodies(&market.heard(&mut client)), [update]);
        }
    }
}

#[test]
fn a_book_keeps_its_levels_only_if_they_are_asked_for() {
    let mut market = Market::start("");
    let mut book = levels(&[("B", 10, "A", 1), ("B", 9, "A", 1)]);
    book["wSymbol"] = json!("A");
    market.send("md.A", "BOOK_INITIAL", book);
    for (options, count) in [("", None), ("+wPriceLevels", Some(2)), (",depth=1", Some(1))] {
        let (_, images) = market.join(&format!("snapshot,fields=wSymbol{options}"), "md.>");
        assert_eq!(images[0].json()["wSymbol"], "A");
        assert_eq!(images[0].json()["wPriceLevels"].as_array().map(Vec::len), count);
    }
}

#[test]
fn depth_keeps_the_best_levels() {
    for pattern in PATTERNS {
        let mut market = Market::start("");
        let mut book = levels(&[("B", 11, "A", 0), ("B", 10, "A", 1), ("B", 9, "A", 2)]);
        for level in book["wPriceLevels"].as_array_mut().unwrap() {
            level["wPlEntries"] = json!([{"wEntryId": "x", "wEntryAction": "A"}]);
        }
        market.send("md.A", "BOOK_INITIAL", book);
        let (mut client, images) = market.join("image,depth=1", pattern);
        assert_eq!(ladder(&images[0].json()), ["B 10 A 1"]);
        assert!(!images[0].text().contains("wEntry"));
        market.send("md.A", "BOOK_UPDATE", levels(&[("B", 9, "U", 3)]));
        market.send("md.A", "BOOK_UPDATE", levels(&[("B", 10, "U", 1)]));
        market.send("md.A", "BOOK_UPDATE", levels(&[("B", 10, "D", 0), ("A", 12, "A", 4)]));
        let heard = bodies(&market.heard(&mut client));
        assert_eq!(heard.len(), 1, "{heard:?}");
        assert_eq!(ladder(&heard[0]), ["B 10 D 0", "B 9 A 3", "A 12 A 4"]);
        assert_eq!(heard[0]["wConflateCount"], 3);
    }
}

#[test]
fn a_view_is_converted_and_a_binary_feed_is_viewed() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"wBidPrice": 1.5, "wAskPrice": 2.5, "wBidSize": 1}));
    for (format, first_byte) in [("qpidmsg", b'Q'), ("omnm", b'O')] {
        let options = format!("snapshot,fields=wBidPrice+wAskPrice,format={format}");
        let (_, images) = market.join(&options, "md.A");
        assert_eq!(images[0].payload[0], first_byte);
        market.feed.publish("md.B", &images[0].payload);
        let options = "snapshot,fields=wAskPrice+wBidSize,where=wBidPrice=1%2E5,format=json";
        let expected = json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "wAskPrice": 2.5});
        assert_eq!(bodies(&market.join(options, "md.B").1), [expected]);
    }
}

#[test]
fn a_raw_cache_is_viewed_by_what_its_messages_hold() {
    let mut market = Market::start("[cache.raw]\nsubjects = ['md.>']\nplugin = 'raw'");
    market.feed.publish("md.A", r#"{"a":1,"b":1}"#);
    market.feed.publish("md.B", "not fields");
    let (mut client, images) = market.join("image,fields=a,where=b=1", "md.>");
    assert_eq!(bodies(&images), [json!({"MdMsgType": "INITIAL", "a": 1})]);
    market.feed.publish("md.A", r#"{"a":2,"b":2}"#);
    assert_eq!(outline(&market.heard(&mut client)), ["md.A DELETE filter"]);
}

#[test]
fn a_status_that_came_with_a_suspect_image_is_put_right() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"a": 1}));
    market.feed.flush();
    market.broker.restart();
    market.feed = market.broker.client();
    let (mut client, images) = market.join("image,fields=a", "md.>");
    assert_eq!(images[0].json()["MdMsgStatus"], "POSSIBLY_STALE");
    market.send("md.A", "QUOTE", json!({"b": 1}));
    let heard = market.heard(&mut client);
    assert_eq!(outline(&heard), ["md.A QUOTE", "md.A ok"]);
    assert_eq!(heard[0].json()["MdMsgStatus"], "OK");
}

#[test]
fn a_bad_view_is_refused_with_its_cause() {
    let market = Market::start("");
    let mut client = market.broker.client();
    for (options, cause) in [
        ("normal", "image"),
        ("fields=a", "image"),
        ("live,depth=5", "image"),
        ("image,latest", "conflate"),
        ("image,depth=0", "depth"),
        ("image,depth=x", "depth"),
        ("image,fields=", "empty"),
        ("image,fields=a++b", "empty"),
        ("image,fields=%ff", "UTF-8"),
        ("image,where=a%20>", "character 4"),
        ("image,where=a>1,where=a<5", "twice"),
    ] {
        client.subscribe(&format!("$SUB.{options}.md.>"));
        let event = client.message().json();
        assert_eq!(event["event"], "refused", "{options}");
        assert!(event["reason"].as_str().unwrap().contains(cause), "{options}: {event}");
    }
}
