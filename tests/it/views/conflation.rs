//! Conflation with views. A window of one holds the subscriber behind, so no test needs a clock.

use serde_json::{Value, json};

use super::{Market, ladder, levels, outline};
use crate::support::{Client, Message};

/// A subscriber that has not acknowledged the one image, and that image.
fn stalled(market: &mut Market, options: &str) -> (Client, Message) {
    market.feed.flush();
    let mut client = market.broker.client();
    client.subscribe(&format!("$SUB.{options},window=1.md.>"));
    let image = client.messages_until_event("end-of-images").pop().unwrap();
    (client, image)
}

/// Acknowledges `image`, and returns what follows it up to the number `last`.
fn catch_up(
    market: &mut Market,
    (mut client, image): (Client, Message),
    last: u64,
) -> Vec<Message> {
    market.feed.flush();
    let mut heard = vec![image];
    while let Some(message) = heard.last().filter(|message| message.json()["MdSeqNum"] != last) {
        message.reply.iter().for_each(|reply| client.publish(reply, ""));
        heard.push(client.message());
    }
    heard.split_off(1)
}

fn bids(action: &'static str, prices: std::ops::Range<u32>) -> Value {
    levels(&prices.map(|price| ("B", price, action, 1)).collect::<Vec<_>>())
}

#[test]
fn behind_a_full_window_all_quotes_are_one() {
    for options in ["image,conflate", "image,normal,conflate", "image,interval=1ms"] {
        let mut market = Market::start("");
        market.send("md.A", "INITIAL", json!({"n": 0}));
        let client = stalled(&mut market, options);
        for n in 1..=1000 {
            market.send("md.A", "QUOTE", json!({"n": n}));
            market.feed.flush();
        }
        let heard = catch_up(&mut market, client, 1001);
        let merged =
            json!({"MdMsgType": "QUOTE", "MdSeqNum": 1001, "wConflateCount": 1000, "n": 1000});
        assert_eq!(super::bodies(&heard), [merged], "{options}");
    }
}

#[test]
fn a_conflated_book_is_its_net_changes_or_a_smaller_image_and_without_normal_a_recap() {
    let mut market = Market::start("");
    market.send("md.A", "BOOK_INITIAL", bids("A", 1..100));
    let normal = stalled(&mut market, "image,normal,conflate");
    let plain = stalled(&mut market, "image,conflate");
    let later = stalled(&mut market, "image,normal,conflate");
    market.send("md.A", "BOOK_UPDATE", levels(&[("A", 200, "A", 1), ("B", 5, "U", 2)]));
    market.send("md.A", "BOOK_UPDATE", levels(&[("B", 5, "D", 0), ("B", 6, "D", 0)]));
    market.send("md.A", "BOOK_UPDATE", levels(&[("A", 200, "D", 0), ("B", 5, "A", 3)]));
    let net = catch_up(&mut market, normal, 4);
    assert_eq!(outline(&net), ["md.A BOOK_UPDATE"]);
    assert_eq!(ladder(&net[0].json()), ["B 6 D 0", "B 5 U 3"]);
    assert_eq!(net[0].json()["wConflateCount"], 3);
    assert_eq!(outline(&catch_up(&mut market, plain, 4)), ["md.A BOOK_RECAP"]);

    market.send("md.A", "BOOK_UPDATE", bids("D", 2..100));
    let image = catch_up(&mut market, later, 5);
    assert_eq!(outline(&image), ["md.A BOOK_INITIAL"]);
    assert_eq!(ladder(&image[0].json()), ["B 1 A 1"]);
}

#[test]
fn trades_are_merged_only_with_latest() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({}));
    let apart = stalled(&mut market, "image,normal,conflate");
    let merging = ["image,conflate,latest", "image,normal,conflate,latest"];
    let merging = merging.map(|options| stalled(&mut market, options));
    let full = stalled(&mut market, "full,normal,conflate,latest");
    for (msg_type, name) in [("QUOTE", "a"), ("QUOTE", "b"), ("TRADE", "c"), ("QUOTE", "d")] {
        market.send("md.A", msg_type, json!({name: 1}));
    }
    assert_eq!(
        outline(&catch_up(&mut market, apart, 5)),
        ["md.A QUOTE", "md.A TRADE", "md.A QUOTE"]
    );
    let merged = json!({
        "MdMsgType": "TRADE", "MdSeqNum": 5, "wConflateCount": 4, "a": 1, "b": 1, "c": 1, "d": 1,
    });
    for client in merging {
        assert_eq!(super::bodies(&catch_up(&mut market, client, 5)), std::slice::from_ref(&merged));
    }
    let images = catch_up(&mut market, full, 5);
    assert_eq!(outline(&images), ["md.A INITIAL"]);
    assert_eq!(images[0].header("Tickwell-Type"), Some("TRADE"));
}

#[test]
fn latest_sends_one_message_an_interval() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({}));
    let (mut client, _) = market.join("image,normal,interval=1h,latest", "md.>");
    (0..100).for_each(|n| market.send("md.A", ["TRADE", "QUOTE"][n % 2], json!({"n": n})));
    assert_eq!(outline(&market.heard(&mut client)), ["md.A TRADE"]);
}
