mod faults;
mod lines;
mod names;

use std::cell::Cell;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::market::Encoding;

const SUBJECT: &[u8] = b"md.X";

struct Fixture {
    cache: Cache,
    now: Cell<u64>,
}

impl Fixture {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(change: impl FnOnce(&mut settings::Cache)) -> Self {
        let mut settings = settings::Cache::default();
        change(&mut settings);
        Self { cache: Cache::standard(settings), now: Cell::new(1) }
    }

    fn send_bytes(&self, subject: &[u8], payload: &[u8], version: u8) -> Outcome {
        let mut packed = Vec::new();
        let (message, decision) = self.cache.read(subject, payload, version, &mut packed);
        let (mut locked, slot) = self.cache.lock(subject);
        locked.apply(
            slot,
            &message,
            decision,
            Source { publisher: 1, now: self.now.get() },
            &mut Vec::new(),
        )
    }

    fn send(&self, message: Value) -> Outcome {
        self.send_bytes(SUBJECT, message.to_string().as_bytes(), 2)
    }

    fn numbered(&self, msg_type: &str, seq: u64) -> Outcome {
        self.send(json!({"MdMsgType": msg_type, "MdSeqNum": seq}))
    }

    fn payload(&self, format: Encoding) -> Option<Vec<u8>> {
        let (locked, slot) = self.cache.lock(SUBJECT);
        let how = Serving { format: Some(format), as_recap: false };
        let mut out = Vec::new();
        locked.image(slot?)?.serve(how, self.cache.dictionary(SUBJECT), &mut Vec::new(), &mut out);
        Some(out)
    }

    fn served(&self) -> Option<Value> {
        Some(serde_json::from_slice(&self.payload(Encoding::Json)?).unwrap())
    }

    fn reason(&self) -> Option<Reason> {
        let (locked, slot) = self.cache.lock(SUBJECT);
        locked.image(slot.unwrap()).unwrap().suspicion()
    }

    fn mark(&self, reason: Reason) {
        let (mut locked, slot) = self.cache.lock(SUBJECT);
        locked.change(slot.unwrap(), |image| image.suspect(reason));
    }

    fn record(&self) -> Option<Vec<u8>> {
        let ((locked, slot), mut record) = (self.cache.lock(SUBJECT), Vec::new());
        locked.image(slot?)?.save(self.cache.dictionary(SUBJECT), &mut Vec::new(), &mut record);
        Some(record)
    }

    /// A new cache that has read this one's saved image.
    fn restarted(&self) -> Self {
        let next = Self::new();
        for saved in SavedImage::read_all(&self.record().unwrap_or_default()).unwrap() {
            let mut image = saved.rebuild(&next.cache, 1).unwrap();
            image.suspect(Reason::Restart);
            next.cache.lock(SUBJECT).0.put(None, image).unwrap();
        }
        next
    }
}

fn cases(lines: &str) -> impl Iterator<Item = Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap())
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

type Level = (f64, f64, f64, Vec<(String, f64)>);

fn expected_levels(levels: &[&Value], with_entries: bool) -> Vec<Level> {
    let level = |level: &&Value| {
        let entries = list(&level["entries"]).filter(|_| with_entries);
        let mut entries: Vec<_> = entries
            .map(|entry| {
                (entry["id"].as_str().unwrap().to_owned(), entry["size"].as_f64().unwrap())
            })
            .collect();
        // No message can say that a level ends in padding.
        while entries.pop_if(|(id, _)| id.is_empty()).is_some() {}
        let number = |name| level[name].as_f64().unwrap();
        (number("price"), number("size"), number("num_entries"), entries)
    };
    levels.iter().map(level).collect()
}

fn served_levels(levels: &Value, side: &str, with_entries: bool) -> Vec<Level> {
    let level = |level: &Value| {
        let mut entries = Vec::new();
        for entry in list(&level["wPlEntries"]).filter(|_| with_entries) {
            assert_eq!(entry["wEntryAction"], "A");
            if let Some(position) = entry["wEntryPosition"].as_u64() {
                entries.resize(position as usize - 1, (String::new(), 0.0));
            }
            let id = entry["wEntryId"].as_str().unwrap().to_owned();
            entries.push((id, entry["wEntrySize"].as_f64().unwrap()));
        }
        let number = |name| level[name].as_f64().unwrap();
        (number("wPlPrice"), number("wPlSize"), number("wPlNumEntries"), entries)
    };
    let on_side = list(levels).filter(|level| level["wPlSide"] == side);
    on_side.map(level).filter(|level| level.1 != 0.0).collect()
}

#[test]
fn books_equal_openmamdas_before_and_after_a_restart() {
    for case in cases(include_str!("../../../tests/cases/book-cases.jsonl")) {
        let (name, mut expect) = (case["name"].as_str().unwrap(), case["expect"].clone());
        // The one exception: OpenMAMDA ignores a feed without numbers, and Tickwell applies it.
        if name == "no_seqnums_all_updates_ignored" {
            expect["bids"][0] = json!({"price": 10.5, "size": 1, "num_entries": 1});
        }
        let cache = Fixture::new();
        list(&case["messages"]).for_each(|message| _ = cache.send(message.clone()));
        for cache in [cache.restarted(), cache] {
            // An update with no levels has the book served from its state, not as published.
            cache.send(json!({"MdMsgType": "BOOK_UPDATE", "wNumLevels": 0}));
            let (book, entries) = (cache.served().unwrap_or_default(), case["entries"] == true);
            for (side, key) in [("B", "bids"), ("A", "asks")] {
                let expected = expected_levels(&Vec::from_iter(list(&expect[key])), entries);
                assert_eq!(served_levels(&book["wPriceLevels"], side, entries), expected, "{name}");
            }
            if case["market_orders"] == true {
                let expected = expected_levels(&[&expect["bid_market"]], entries);
                assert_eq!(served_levels(&book["wBidMarketOrders"], "B", entries), expected);
                assert_eq!(book["wAskMarketOrders"], expect["ask_market"]);
            }
        }
    }
}

#[test]
fn a_books_json_is_that_of_its_packed_form() {
    let timed = json!({"messages": [{"MdMsgType": "BOOK_RECAP", "wBookTime": "09:30",
        "wPriceLevels": [{"wPlPrice": -1e-7, "wPlSize": 0.25, "wEntryId": "\"é", "wEntryAction": "A",
            "wEntryTime": "09:29", "wEntryReason": 67, "wEntryPosition": 3}]}]});
    for case in cases(include_str!("../../../tests/cases/book-cases.jsonl")).chain([timed]) {
        let cache = Fixture::new();
        list(&case["messages"]).for_each(|message| _ = cache.send(message.clone()));
        let (locked, slot) = cache.cache.lock(SUBJECT);
        let Some(book) = slot.and_then(|slot| locked.image(slot)?.book()) else { continue };
        let dictionary = cache.cache.dictionary(SUBJECT);
        let (mut packed, mut general, mut direct) = (Vec::new(), Vec::new(), Vec::new());
        book.write(&mut packed);
        Encoding::Json.encode(crate::market::field::Fields::new(&packed), dictionary, &mut general);
        book.write_json(&mut Vec::new(), dictionary, &mut direct);
        assert_eq!(String::from_utf8(direct), String::from_utf8(general));
    }
}

#[test]
fn an_image_keeps_its_order_and_values_as_they_grow_through_every_pool() {
    let cache = Fixture::new();
    let mut random = fastrand::Rng::with_seed(2);
    let mut expected = json!({"MdMsgType": "INITIAL"});
    cache.send(expected.clone());
    for step in 0..600 {
        let mut update = json!({"MdMsgType": "QUOTE"});
        for _ in 0..3 {
            let name = format!("f{}", random.u8(..40));
            let longest = if step / 150 % 2 == 0 { 8 } else { step % 150 * 40 + 1 };
            update[&name] = random.alphabetic().to_string().repeat(random.usize(..longest)).into();
            expected[&name] = update[&name].clone();
        }
        assert_eq!(cache.send(update).problem, None);
        if step % 10 == 0 {
            assert_eq!(cache.payload(Encoding::Json).unwrap(), expected.to_string().as_bytes());
        }
    }
    cache.numbered("DELETE", 0);
    assert_eq!(cache.cache.bytes(), 0);
}

#[test]
fn merged_fields_equal_openmamas() {
    for case in cases(include_str!("../../../tests/cases/field-cases.jsonl")) {
        let (cache, mut expect) = (Fixture::new(), case["expect"].clone());
        list(&case["messages"]).for_each(|message| _ = cache.send(message.clone()));
        // The exceptions: a merged image is an INITIAL, and a stale status makes it suspect.
        expect["MdMsgType"] = "INITIAL".into();
        if expect["MdMsgStatus"] == 7 {
            expect["MdMsgStatus"] = "POSSIBLY_STALE".into();
        }
        assert_eq!(cache.served().unwrap(), expect, "{}", case["name"]);
    }
}

#[test]
fn numbers_in_order_keep_a_subject_good() {
    let cache = Fixture::new();
    cache.numbered("RECAP", u64::from(u32::MAX) - 1);
    assert_eq!(cache.served().unwrap()["MdMsgType"], "RECAP");
    for (msg_type, seq) in [("QUOTE", u32::MAX), ("QUOTE", 0), ("TRADE", 1), ("QUOTE", 1)] {
        assert_eq!(cache.numbered(msg_type, seq.into()).suspect_after, None);
    }
    assert_eq!(cache.numbered("MISC", 2).effect, Effect::Passed);
    cache.numbered("QUOTE", 0);
    cache.send(json!({"MdMsgType": "QUOTE"}));
    let outcome = cache.send(json!({"MdMsgType": "QUOTE", "MdSeqNum": 5, "wConflateCount": 3}));
    assert_eq!(outcome.suspect_after, None);
    assert_eq!(cache.served().unwrap(), json!({"MdMsgType": "INITIAL", "MdSeqNum": 5}));
}

#[test]
fn each_fault_marks_the_subject_until_the_next_image() {
    let faults: [(&str, u8, Reason); 8] = [
        (r#"{"MdMsgType":"QUOTE","MdSeqNum":7}"#, 2, Reason::Gap),
        (r#"{"MdMsgType":"QUOTE","MdSeqNum":4}"#, 2, Reason::Gap),
        (r#"{"MdMsgType":"QUOTE","MdSeqNum":6,"MamaSenderId":2}"#, 2, Reason::SenderChanged),
        (r#"{"MdMsgType":"MISC","MdMsgStatus":"STALE"}"#, 2, Reason::StaleStatus),
        (r#"{"MdMsgType":"QUOTE","MdSeqNum":6}"#, 1, Reason::PayloadVersion),
        (r#"{"MdMsgType":"QUOTE","MdSeq"#, 2, Reason::NotApplied),
        (r#"{"MdMsgType":"BOOK_UPDATE","MdSeqNum":6}"#, 2, Reason::NotApplied),
        (
            r#"{"MdMsgType":"RECAP","MdSeqNum":5,"MdMsgNum":1,"MdMsgTotal":2}"#,
            2,
            Reason::Incomplete,
        ),
    ];
    let cache = Fixture::new();
    for (fault, version, reason) in faults {
        let image = json!({"MdMsgType": "INITIAL", "MdSeqNum": 5, "MamaSenderId": 1});
        assert_eq!(cache.send(image).suspect_after, None);
        cache.send_bytes(SUBJECT, fault.as_bytes(), version);
        assert_eq!(cache.numbered("QUOTE", 6).suspect_after, Some(reason), "{fault}");
        assert_eq!(cache.served().unwrap()["MdMsgStatus"], "POSSIBLY_STALE");
        assert_eq!(cache.cache.suspects(), 1);
    }
}

#[test]
fn only_the_next_number_clears_a_restart() {
    let cache = Fixture::new();
    cache.numbered("INITIAL", 5);
    let restarted = cache.restarted();
    assert_eq!(restarted.numbered("QUOTE", 5).suspect_after, Some(Reason::Restart));
    assert_eq!(restarted.numbered("QUOTE", 6).suspect_after, None);
    cache.numbered("QUOTE", 9);
    assert_eq!(cache.restarted().numbered("QUOTE", 10).suspect_after, Some(Reason::Gap));
}

#[test]
fn parts_add_up_to_one_message() {
    let cache = Fixture::new();
    let part = |msg_type, seq, part, price| {
        let level = json!({"wPlPrice": price, "wPlSize": 1});
        cache.send(json!({"MdMsgType": msg_type, "MdSeqNum": seq, "MdMsgNum": part,
            "MdMsgTotal": 2, "wPriceLevels": [level]}))
    };
    assert_eq!(part("BOOK_RECAP", 1, 1, 1).suspect_after, Some(Reason::Incomplete));
    assert_eq!(part("BOOK_RECAP", 1, 2, 2).suspect_after, None);
    part("BOOK_UPDATE", 2, 1, 3);
    assert_eq!(part("BOOK_UPDATE", 2, 2, 4).suspect_after, None);
    let book = cache.served().unwrap();
    assert_eq!((list(&book["wPriceLevels"]).count(), &book["MdMsgNum"]), (4, &Value::Null));
    assert_eq!(part("BOOK_UPDATE", 2, 2, 5).suspect_after, Some(Reason::Incomplete));
}

#[test]
fn settings_change_what_is_merged() {
    let cache = Fixture::new();
    assert_eq!(cache.numbered("QUOTE", 1).problem, Some(Problem::NoImage));
    let cache = Fixture::with(|settings| {
        settings.cache_update_before_initial = true;
        settings.merge_submessages = true;
        settings.merge_sec_status = false;
        settings.check_sequence = false;
    });
    let outcome = cache.send(json!({"MdMsgType": "QUOTE", "sub": {"a": 1}}));
    assert_eq!((outcome.effect, outcome.suspect_after), (Effect::Begun, Some(Reason::NoInitial)));
    cache.send(json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "sub": {"a": 1}}));
    cache.send(json!({"MdMsgType": "SEC_STATUS", "halted": true}));
    cache.send(json!({"MdMsgType": "QUOTE", "MdSeqNum": 9, "sub": {"b": 2}}));
    let expected = json!({"MdMsgType": "INITIAL", "MdSeqNum": 9, "sub": {"a": 1, "b": 2}});
    assert_eq!(cache.served().unwrap(), expected);
}

#[test]
fn a_cleared_book_is_empty_and_not_missing() {
    let cache = Fixture::new();
    cache.numbered("BOOK_CLEAR", 3);
    let empty =
        json!({"MdMsgType": "BOOK_INITIAL", "MdSeqNum": 3, "wNumLevels": 0, "wPriceLevels": []});
    assert_eq!(cache.served().unwrap(), empty);
    assert_eq!(cache.numbered("EXPIRE", 4).effect, Effect::Removed);
    assert_eq!((cache.served(), cache.cache.subjects(), cache.cache.bytes()), (None, 0, 0));
}

#[test]
fn a_full_cache_serves_nothing_wrong_as_good() {
    let cache = Fixture::with(|settings| (settings.max_subjects, settings.max_memory) = (1, 2000));
    cache.numbered("INITIAL", 1);
    let other = cache.send_bytes(b"md.Y", br#"{"MdMsgType":"INITIAL"}"#, 2);
    assert_eq!(other.problem, Some(Problem::MaxSubjects));
    for msg_type in ["QUOTE", "RECAP"] {
        cache.numbered("INITIAL", 1);
        let outcome = cache.send(json!({"MdMsgType": msg_type, "text": "x".repeat(3000)}));
        assert_eq!(
            (outcome.effect, outcome.suspect_after),
            (Effect::Withheld, Some(Reason::NoRoom))
        );
    }
    cache.numbered("BOOK_CLEAR", 1);
    for price in 0..1000 {
        cache.send(json!({"MdMsgType": "BOOK_UPDATE", "wPlPrice": price, "wPlSize": 1}));
    }
    assert!(cache.cache.suspects() == 1 && cache.cache.bytes() < 4000);
}

#[test]
fn a_long_queue_at_one_price_keeps_its_order() {
    let (cache, mut model) = (Fixture::new(), Vec::new());
    cache.numbered("BOOK_CLEAR", 0);
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..2000 {
        let id = format!("order-{}", random.u8(..60));
        let (action, position) = (["A", "U", "D"][random.usize(..3)], random.usize(..=model.len()));
        let position = if random.bool() { 0 } else { position };
        cache.send(json!({"MdMsgType": "BOOK_UPDATE", "wPlSize": u64::MAX, "wEntryId": id,
            "wEntryAction": action, "wEntrySize": 1, "wEntryPosition": position}));
        let known = model.iter().position(|known| *known == id);
        if action == "D" || (action == "U" && position != 0) {
            model.retain(|known| *known != id);
        }
        if action != "D" && (known.is_none() || !model.contains(&id)) {
            model.insert(position.checked_sub(1).unwrap_or(model.len()).min(model.len()), id);
        }
    }
    let level = &cache.served().unwrap()["wPriceLevels"][0];
    let ids: Vec<_> = list(&level["wPlEntries"]).map(|e| e["wEntryId"].as_str().unwrap()).collect();
    assert_eq!(ids, model);
    assert_eq!(level["wPlSize"], u64::MAX);
}

proptest::proptest! {
    #![proptest_config(crate::seeded(512))]
    #[test]
    fn a_damaged_record_is_refused_or_served_whole(at: proptest::sample::Index, byte: u8) {
        static RECORD: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
            let cache = Fixture::new();
            let level = json!({"wPlPrice": 1.5, "wPlSize": 2, "wEntryId": "a", "wEntryAction": "A"});
            cache.send(json!({"MdMsgType": "BOOK_RECAP", "x": [1, "y"], "wPriceLevels": [level]}));
            cache.record().unwrap()
        });
        let mut record = RECORD.clone();
        record[at.index(RECORD.len())] = byte;
        fuzz(&record);
    }
}
