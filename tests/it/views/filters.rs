//! `where`.

use serde_json::json;

use super::{Market, bodies, filter, outline};

#[test]
fn a_subject_is_in_the_picture_while_its_merged_image_matches() {
    for pattern in ["md.A", "md.>"] {
        let mut market = Market::start("");
        market.send("md.A", "INITIAL", json!({"bid": 1.1, "ask": 1.2}));
        let options = format!("image,{}", filter("ask - bid > 0.1"));
        let (mut client, images) = market.join(&options, pattern);
        assert_eq!(images, []);
        market.send("md.A", "QUOTE", json!({"size": 1}));
        market.send("md.A", "QUOTE", json!({"ask": 1.3}));
        market.send("md.A", "TRADE", json!({"size": 2}));
        market.send("md.A", "QUOTE", json!({"bid": 1.2}));
        market.send("md.A", "RECAP", json!({"bid": 1, "ask": 2}));
        market.send("md.A", "RECAP", json!({"bid": 1}));
        market.send("md.A", "DELETE", json!({}));
        market.send("md.A", "INITIAL", json!({"bid": 1, "ask": 2}));
        market.feed.flush();
        market.broker.run(&["cache", "delete", "md.A"]).success();
        let heard = market.heard(&mut client);
        let kinds = ["INITIAL", "TRADE", "DELETE filter", "INITIAL", "DELETE filter"];
        let expected =
            kinds.iter().chain(&["INITIAL", "DELETE"]).map(|kind| format!("md.A {kind}"));
        assert_eq!(outline(&heard), expected.collect::<Vec<_>>());
        let image =
            json!({"MdMsgType": "INITIAL", "MdSeqNum": 3, "bid": 1.1, "ask": 1.3, "size": 1});
        assert_eq!(heard[0].json(), image);
    }
}

#[test]
fn an_image_in_parts_is_tested_whole() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"b": 1}));
    let (mut client, _) = market.join("image,where=b=1", "md.>");
    for (seq, b, expected) in [(2, 1, "md.A INITIAL"), (3, 2, "md.A DELETE filter"), (4, 3, "")] {
        for (part, name) in [(1, "a"), (2, "b")] {
            let fields = json!({"MdSeqNum": seq, "MdMsgNum": part, "MdMsgTotal": 2, name: b});
            market.send("md.A", "RECAP", fields);
        }
        let expected = ["md.A suspect", expected, "md.A ok"].into_iter().filter(|s| !s.is_empty());
        assert_eq!(outline(&market.heard(&mut client)), expected.collect::<Vec<_>>());
    }
}

#[test]
fn suspicion_is_told_of_subjects_that_are_filtered_out() {
    for pattern in ["md.A", "md.>"] {
        let mut market = Market::start("");
        market.send("md.A", "INITIAL", json!({"a": 0}));
        market.send("md.A", "QUOTE", json!({"MdSeqNum": 5}));
        let (mut client, images) = market.join("image,where=a=1", pattern);
        assert_eq!(outline(&images), ["md.A suspect"]);
        assert_eq!(outline(&market.join("snapshot,where=a=1", pattern).1), ["md.A suspect"]);
        market.send("md.A", "RECAP", json!({"a": 0}));
        market.send("md.A", "QUOTE", json!({"MdSeqNum": 9}));
        market.send("md.A", "DELETE", json!({}));
        assert_eq!(outline(&market.heard(&mut client)), ["md.A ok", "md.A suspect", "md.A ok"]);
    }
}

#[test]
fn without_images_each_message_is_tested_by_its_fields_and_then_its_headers() {
    for subject in ["md.A", "orders.new"] {
        let mut market = Market::start("");
        let options = filter("MdMsgType = 'TRADE' AND size / 2 > 1 OR Order_Desk LIKE 'r%'");
        let (mut client, _) = market.join(&options, subject);
        let rates = [("order-desk", "rates")];
        let cases: [(&[_], _, _); 5] = [
            (&[], r#"{"MdMsgType":14, "size":3}"#, true),
            (&[], r#"{"MdMsgType":14,"size":2}"#, false),
            (&rates, "no fields", true),
            (&rates, r#"{"Order_Desk":"credit"}"#, false),
            (&[], "no fields", false),
        ];
        for (headers, payload, matches) in cases {
            market.feed.publish_with(subject, None, headers, payload);
            let heard = market.heard(&mut client);
            let payloads: Vec<_> = heard.iter().map(|message| message.text()).collect();
            assert_eq!(payloads, Vec::from_iter(matches.then_some(payload)));
        }
    }
}

#[test]
fn a_loss_is_mended_within_the_view() {
    let flow = "[flow]\nstore_message_to_disk = false\nmax_connection_buffer_size = '64KiB'";
    let mut market = Market::start(flow);
    for (subject, keep) in [("md.stays", 1), ("md.leaves", 1), ("md.enters", 0)] {
        market.send(subject, "INITIAL", json!({"keep": keep, "n": 0}));
    }
    let mut client = market.broker.client();
    market.feed.flush();
    client.subscribe("$SUB.image,fields=n,where=keep=1,window=1.md.>");
    let mut picture = std::collections::BTreeMap::new();
    let mut follow_until = |client: &mut crate::support::Client, event: &str| {
        loop {
            let message = client.message();
            message.reply.iter().for_each(|reply| client.publish(reply, ""));
            match (message.event(), message.json()) {
                (Some(heard), _) if heard == event => return,
                (Some(_), _) => {}
                (None, body) if body["MdMsgType"] == "DELETE" => {
                    _ = picture.remove(&message.subject)
                }
                (None, body) => _ = picture.insert(message.subject, body),
            }
        }
    };
    follow_until(&mut client, "end-of-images");
    (1..=5000).for_each(|n| market.send("md.stays", "QUOTE", json!({"n": n})));
    market.send("md.leaves", "QUOTE", json!({"keep": 0}));
    market.send("md.enters", "QUOTE", json!({"keep": 1, "n": 7}));
    market.feed.flush();
    follow_until(&mut client, "mended");
    let expected = json!({
        "md.enters": {"MdMsgType": "INITIAL", "MdSeqNum": 2, "n": 7},
        "md.stays": {"MdMsgType": "INITIAL", "MdSeqNum": 5001, "n": 5000},
    });
    assert_eq!(json!(picture), expected);
}

#[test]
fn many_filters_on_one_pattern_each_get_their_own() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"n": -1}));
    let mut clients: Vec<_> = (0..20)
        .map(|n| market.join(&format!("image,fields=n,where=n={}", n / 2), "md.>").0)
        .collect();
    (0..=10).for_each(|n| market.send("md.A", "QUOTE", json!({"n": n})));
    for (number, client) in clients.iter_mut().enumerate() {
        let heard = market.heard(client);
        assert_eq!(outline(&heard), ["md.A INITIAL", "md.A DELETE filter"]);
        assert_eq!(bodies(&heard)[0]["n"], number / 2);
    }
}
