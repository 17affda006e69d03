//! What real feeds get wrong. A message is applied as it was meant, or its subject turns suspect.

use super::*;
use crate::market::book::BookError;

fn book(msg_type: &str, seq: u64, levels: Value) -> Value {
    json!({"MdMsgType": msg_type, "MdSeqNum": seq, "wPriceLevels": levels})
}

fn level(side: &str, price: f64, size: u32) -> Value {
    json!({"wPlSide": side, "wPlPrice": price, "wPlSize": size})
}

#[test]
fn the_reported_faults_end_as_expected() {
    let mut count = 0;
    for case in cases(include_str!("../../../tests/cases/feed-faults.jsonl")) {
        let cache = Fixture::new();
        list(&case["messages"]).for_each(|message| _ = cache.send(message.clone()));
        let expect = &case["expect"];
        assert_eq!(cache.reason().map(Reason::name), expect["reason"].as_str(), "{}", case["name"]);
        if expect["state"] == "ok" {
            let served = cache.served().unwrap();
            let [level] = &served["wPriceLevels"].as_array().unwrap()[..] else {
                panic!("{served}")
            };
            let price = level["wPlPrice"].as_f64().unwrap() as u64;
            assert_eq!(json!([[level["wPlSide"], price, level["wPlSize"]]]), expect["levels"]);
            let ids = list(&level["wPlEntries"]).map(|entry| &entry["wEntryId"]);
            assert!(ids.eq(list(&expect["entries"])));
        }
        count += 1;
    }
    assert_eq!(count, 7);
}

#[test]
fn fields_without_a_known_type_are_not_applied_though_their_number_counts() {
    for msg_type in [Value::Null, "QUOTES".into(), 77.into(), 300.into(), true.into()] {
        let cache = Fixture::new();
        let message = json!({"MdMsgType": msg_type, "MdSeqNum": 2, "wBidPrice": 5});
        assert_eq!(cache.send(message.clone()).slot, None);
        cache.numbered("INITIAL", 1);
        assert_eq!(cache.send(json!({})).suspect_after, None);
        let outcome = cache.send(message);
        assert_eq!((outcome.effect, outcome.problem), (Effect::Withheld, Some(Problem::NoType)));
        assert_eq!(cache.reason(), Some(Reason::NotApplied));
        let served = cache.served().unwrap();
        assert_eq!((&served["MdSeqNum"], &served["wBidPrice"]), (&json!(2), &Value::Null));
    }
}

#[test]
fn a_duplicate_is_withheld_and_is_no_fault() {
    let trade =
        |seq: u64, volume| json!({"MdMsgType": "TRADE", "MdSeqNum": seq, "wTradeVolume": volume});
    let cache = Fixture::new();
    cache.numbered("BOOK_CLEAR", 1);
    for message in [trade(2, 10), book("BOOK_UPDATE", 3, json!([level("B", 1.0, 1)]))] {
        assert_eq!(cache.send(message.clone()).effect, Effect::Merged);
        let again = cache.send(message);
        assert_eq!((again.effect, again.problem), (Effect::Withheld, Some(Problem::Duplicate)));
    }
    for message in [trade(4, 10), trade(4, 20), trade(0, 5), trade(0, 5)] {
        assert_eq!(cache.send(message).effect, Effect::Merged);
    }
    assert_eq!(cache.reason(), None);

    let unchecked = Fixture::with(|settings| settings.check_sequence = false);
    unchecked.numbered("RECAP", 9);
    assert_eq!([(); 2].map(|()| unchecked.send(trade(10, 1)).effect), [Effect::Merged; 2]);
    assert_eq!(unchecked.numbered("RECAP", 3).suspect_after, None);
}

#[test]
fn an_older_image_is_suspect_until_something_follows_on_from_it() {
    let older = Some(Reason::OlderImage);
    let top = u64::from(u32::MAX);
    let cases: [(&[(&str, u64)], _); 12] = [
        (&[("INITIAL", 9), ("RECAP", 5)], older),
        (&[("INITIAL", 9), ("SNAPSHOT", 5), ("QUOTE", 5)], older),
        (&[("BOOK_INITIAL", 9), ("BOOK_SNAPSHOT", 5), ("BOOK_RECAP", 4)], older),
        (&[("INITIAL", 9), ("RECAP", 5), ("QUOTE", 10), ("QUOTE", 11)], older),
        (&[("INITIAL", 2), ("RECAP", top)], older),
        (&[("INITIAL", top), ("RECAP", 2)], None),
        (&[("INITIAL", 9), ("RECAP", 5), ("QUOTE", 6)], None),
        (&[("INITIAL", 9), ("RECAP", 5), ("RECAP", 5)], None),
        (&[("INITIAL", 9), ("RECAP", 0)], None),
        (&[("INITIAL", 9), ("INITIAL", 1)], None),
        (&[("BOOK_RECAP", 9), ("BOOK_INITIAL", 1)], None),
        (&[("BOOK_RECAP", 9), ("BOOK_CLEAR", 1)], None),
    ];
    for (messages, expected) in cases {
        let cache = Fixture::new();
        messages.iter().for_each(|&(msg_type, seq)| _ = cache.numbered(msg_type, seq));
        assert_eq!(cache.reason(), expected, "{messages:?}");
    }
    let cache = Fixture::new();
    for (sender, seq, expected) in [(1, 9, None), (2, 5, None), (2, 4, older)] {
        cache.send(json!({"MdMsgType": "RECAP", "MdSeqNum": seq, "MamaSenderId": sender}));
        assert_eq!(cache.reason(), expected);
    }
}

#[test]
fn any_image_may_restart_the_numbering_after_its_publisher_was_away() {
    for (reason, expected) in [
        (Reason::Restart, None),
        (Reason::Crash, None),
        (Reason::PublisherGone, None),
        (Reason::PublisherSilent, Some(Reason::OlderImage)),
    ] {
        let cache = Fixture::new();
        cache.numbered("INITIAL", 5);
        cache.numbered("QUOTE", 9);
        cache.mark(reason);
        assert_eq!(cache.numbered("RECAP", 1).suspect_after, expected, "{reason:?}");
    }
}

#[test]
fn the_reason_is_the_first_cause_that_still_stands() {
    use Reason::*;
    for (causes, after_next_number) in [
        (&[PublisherSilent][..], None),
        (&[Restart, Silence], None),
        (&[Crash], Some(Crash)),
        (&[PublisherSilent, PublisherGone, Gap], Some(PublisherGone)),
        (&[Gap, Restart], Some(Gap)),
    ] {
        let cache = Fixture::new();
        cache.numbered("INITIAL", 1);
        causes.iter().for_each(|&reason| cache.mark(reason));
        assert_eq!(cache.reason(), Some(causes[0]));
        assert_eq!(cache.restarted().numbered("QUOTE", 2).suspect_after, after_next_number);
        assert_eq!(cache.numbered("QUOTE", 2).suspect_after, after_next_number);
        assert_eq!(cache.numbered("RECAP", 2).suspect_after, None);
    }
}

#[test]
fn a_level_or_entry_that_cannot_mean_what_it_says_is_not_applied() {
    let entry = |entry: Value| json!({"wPlPrice": 1, "wPlEntries": [entry]});
    for (level, error) in [
        (json!({"wPlPrice": null}), BookError::BadPrice),
        (json!({"wPlPrice": 1, "wPlSize": null}), BookError::BadLevelSize),
        (json!({"wPlPrice": 1, "wPlSide": null}), BookError::BadSide),
        (json!({"wPlAction": "d"}), BookError::BadLevelAction),
        (json!({"wPlAction": "Remove"}), BookError::BadLevelAction),
        (json!({"wPlAction": ""}), BookError::BadLevelAction),
        (json!({"wPlAction": 2}), BookError::BadLevelAction),
        (json!([1.5, 10]), BookError::NotAMessage),
        (json!({"wEntryId": "a", "wEntrySize": null}), BookError::BadEntrySize),
        (entry(json!({"wEntryId": "a", "wEntryAction": "add"})), BookError::BadEntryAction),
        (entry(json!({"wEntryId": "a", "wEntryAction": null})), BookError::BadEntryAction),
        (entry(json!({"wEntryId": 1.5, "wEntryAction": "A"})), BookError::BadEntryId),
    ] {
        for msg_type in ["BOOK_UPDATE", "BOOK_RECAP"] {
            let cache = Fixture::new();
            cache.numbered("BOOK_CLEAR", 1);
            let outcome = cache.send(book(msg_type, 2, json!([level])));
            assert_eq!(outcome.problem, Some(Problem::Book(error)), "{level}");
            assert_eq!(outcome.suspect_after, Some(Reason::NotApplied));
        }
    }
}

#[test]
fn a_whole_number_is_the_same_entry_id_as_its_digits() {
    let with_entry = |msg_type, seq, id: Value, action| {
        let entry = json!({"wEntryId": id, "wEntryAction": action, "wEntrySize": 1});
        book(msg_type, seq, json!([{"wPlPrice": 1, "wPlSize": 1, "wPlEntries": [entry]}]))
    };
    let cache = Fixture::new();
    let entries = || cache.served().unwrap()["wPriceLevels"][0]["wPlEntries"].clone();
    cache.send(with_entry("BOOK_INITIAL", 1, u64::MAX.into(), "ADD"));
    assert_eq!(entries()[0]["wEntryId"], "18446744073709551615");
    cache.send(with_entry("BOOK_UPDATE", 2, "18446744073709551615".into(), "DELETE"));
    cache.send(with_entry("BOOK_UPDATE", 3, 7.0.into(), "A"));
    assert_eq!(entries(), json!([{"wEntryId": "7", "wEntrySize": 1, "wEntryAction": "A"}]));
    assert_eq!(cache.reason(), None);
}

#[test]
fn prices_are_kept_to_price_decimals() {
    for (decimals, price, kept, is_good) in [
        (8, 1e15, 1e15, true),
        (8, 123_456_789.01, 123_456_789.01, true),
        (8, 0.1 + 0.2, 0.3, true),
        (8, -0.1 - 0.2, -0.3, true),
        (8, 1e-9, 0.0, false),
        (9, 1.2341e-5, 1.2341e-5, true),
        (18, 1.5e-17, 1.5e-17, true),
        (18, 101.25, 101.25, true),
        (0, 101.25, 101.0, false),
    ] {
        let cache = Fixture::with(|settings| settings.price_decimals = decimals);
        cache.numbered("BOOK_CLEAR", 1);
        let outcome = cache.send(book("BOOK_UPDATE", 2, json!([level("B", price, 1)])));
        assert_eq!(cache.served().unwrap()["wPriceLevels"][0]["wPlPrice"], kept);
        assert_eq!(outcome.suspect_after, (!is_good).then_some(Reason::PricePrecision), "{price}");
        assert_eq!(
            outcome.problem.is_some_and(|p| p.to_string().contains("price_decimals")),
            !is_good
        );
    }
}

#[test]
fn a_book_that_stays_crossed_is_suspect_until_it_no_longer_is() {
    let cache = Fixture::with(|settings| settings.crossed_after = Duration::from_millis(100));
    let at = |now, msg_type, seq, levels| {
        cache.now.set(now);
        cache.send(book(msg_type, seq, levels)).suspect_after
    };
    let crossed = json!([level("B", 11.0, 1), level("A", 10.0, 1)]);
    assert_eq!(at(0, "BOOK_INITIAL", 1, json!([level("B", 10.0, 1), level("A", 10.0, 1)])), None);
    assert_eq!(at(500, "BOOK_UPDATE", 2, crossed.clone()), None);
    assert_eq!(at(599, "BOOK_UPDATE", 3, json!([])), None);
    assert_eq!(at(600, "BOOK_UPDATE", 4, json!([])), Some(Reason::Crossed));
    assert_eq!(at(601, "BOOK_RECAP", 4, crossed.clone()), Some(Reason::Crossed));
    assert_eq!(at(602, "BOOK_UPDATE", 5, json!([level("B", 11.0, 0)])), None);
    assert_eq!(at(603, "BOOK_UPDATE", 6, crossed), None);
    assert_eq!(at(703, "BOOK_UPDATE", 7, json!([])), Some(Reason::Crossed));
    assert_eq!(at(704, "BOOK_UPDATE", 9, json!([])), Some(Reason::Crossed));
    assert_eq!(at(705, "BOOK_UPDATE", 10, json!([level("B", 11.0, 0)])), Some(Reason::Gap));
}

#[test]
fn a_message_of_an_unknown_payload_version_is_not_cached() {
    for msg_type in ["QUOTE", "RECAP", "DELETE"] {
        let cache = Fixture::new();
        cache.numbered("INITIAL", 1);
        let payload = json!({"MdMsgType": msg_type, "MdSeqNum": 2}).to_string();
        assert_eq!(cache.send_bytes(SUBJECT, payload.as_bytes(), 3).effect, Effect::Withheld);
        assert_eq!(cache.reason(), Some(Reason::PayloadVersion));
    }
}
