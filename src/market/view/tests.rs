use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::market::Encoding;
use crate::market::book::{Book, LevelChange};
use crate::market::dictionary::Dictionary;
use crate::market::field::Fields;
use crate::market::header::Header;
use crate::market::testing::{pack, unpack};

static DICTIONARY: LazyLock<Dictionary> = LazyLock::new(Dictionary::standard);

fn stored(book: &Book, seq: u64) -> Stored<'_> {
    Stored {
        fields: Fields::default().into(),
        is_book: true,
        book: Some(book),
        seq: Some(seq),
        is_suspect: false,
        awaits_part: false,
    }
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Value {
    let mut packed = Vec::new();
    write(&mut packed);
    unpack(&packed, &DICTIONARY)
}

/// A book that is fed, and a lens on it.
struct Feed {
    book: Book,
    seq: u64,
    lens: Lens,
}

impl Feed {
    fn new(depth: Option<usize>) -> Self {
        let view = Arc::new(View::new(None, depth, None).unwrap());
        Self { book: Book::default(), seq: 1, lens: Lens::new(view, false) }
    }

    fn publish(&mut self, mut message: Value) -> Option<Update> {
        self.seq += 1;
        message["MdMsgType"] = json!("BOOK_UPDATE");
        message["MdSeqNum"] = json!(self.seq);
        let packed = pack(&message, &DICTIONARY);
        let fields = Fields::new(&packed);
        let header = Header::read(fields.clone()).unwrap();
        let levels = apply(&mut self.book, &packed);
        let change = Transition {
            before: Some(Stored { book: None, ..stored(&self.book, self.seq - 1) }),
            after: Some(stored(&self.book, self.seq)),
            cause: Cause::Merged { fields, header: &header, levels: &levels },
            dictionary: &DICTIONARY,
        };
        let mut update = Update::default();
        let shown = self.lens.show(0, &change, &Readings::default(), &mut update);
        (shown == Shown::Update).then_some(update)
    }

    fn image(&self) -> Value {
        let image = self.lens.as_told(0, stored(&self.book, self.seq));
        written(|out| self.lens.view().write_image(&image, &DICTIONARY, out))
    }
}

fn apply(book: &mut Book, packed: &[u8]) -> Vec<LevelChange> {
    book.record_changes();
    book.apply(Fields::new(packed), false).unwrap();
    book.take_changes()
}

/// A subscriber that applies what it is sent by OpenMAMDA's rules.
struct Reader {
    book: Book,
    seq: u64,
}

impl Reader {
    fn take(&mut self, message: &Value) {
        self.seq += message["wConflateCount"].as_u64().unwrap_or(1);
        assert_eq!(message["MdSeqNum"], self.seq, "the numbers are whole");
        apply(&mut self.book, &pack(message, &DICTIONARY));
    }

    fn picture(&self) -> Value {
        written(|out| View::default().write_image(&stored(&self.book, self.seq), &DICTIONARY, out))
    }
}

/// An object with those of `members` that are not null.
fn present(mut members: Value) -> Value {
    members.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    members
}

/// Book updates that are as inconsistent as may be, and leave out what has a default.
fn book_update() -> impl Strategy<Value = Value> {
    let often = |values| prop::option::weighted(0.8, values);
    let position = prop::option::weighted(0.04, 1..5);
    let entry = ("[a-d]", often("[AAUUD]"), 0..4, position).prop_map(|(id, action, size, at)| {
        present(json!({
            "wEntryId": id, "wEntryAction": action, "wEntrySize": size, "wEntryPosition": at,
        }))
    });
    let entries = prop::option::of(prop::collection::vec(entry, 1..4));
    let level = (-1..6, often("[BA]"), often("[AUD]"), prop::option::weighted(0.8, 0..4), entries)
        .prop_map(|(price, side, action, size, entries)| {
            present(json!({
                "wPlPrice": price, "wPlSide": side, "wPlAction": action, "wPlSize": size,
                "wPlEntries": entries,
            }))
        });
    let market_orders = prop::option::weighted(0.1, level.clone());
    (prop::collection::vec(level, 0..4), market_orders, 0..3).prop_map(|(levels, orders, kind)| {
        present(json!({"wBookType": kind, "wBidMarketOrders": orders, "wPriceLevels": levels}))
    })
}

proptest! {
    #![proptest_config(crate::seeded(128))]
    #[test]
    fn updates_and_their_merges_keep_a_reader_equal_to_the_view(
        depth in prop::option::of(1..4_usize),
        groups in prop::collection::vec(prop::collection::vec(book_update(), 1..8), 1..6),
    ) {
        let mut feed = Feed::new(depth);
        let mut prompt = Reader { book: Book::default(), seq: 1 };
        let mut conflating = Reader { book: Book::default(), seq: 1 };
        for group in groups {
            let mut net = Net::default();
            let mut unmerged_len = 0;
            for message in group {
                let before = feed.image();
                if let Some(update) = feed.publish(message) {
                    net.merge(&update, &DICTIONARY);
                    let update = written(|out| update.write(out));
                    unmerged_len += update.to_string().len();
                    prompt.take(&update);
                    let is_needless = feed.image()["wPriceLevels"] == before["wPriceLevels"];
                    prop_assert!(!(depth.is_some() && is_needless));
                }
                prop_assert_eq!(prompt.picture(), feed.image());
            }
            if unmerged_len > 0 {
                let merged = written(|out| net.write(out));
                prop_assert!(merged.to_string().len() <= unmerged_len);
                conflating.take(&merged);
            }
            prop_assert_eq!(conflating.picture(), feed.image());
        }
    }
}

fn bids(action: &str, prices: std::ops::Range<u32>) -> Value {
    let levels = prices.map(|price| json!({"wPlPrice": price, "wPlAction": action, "wPlSize": 1}));
    json!({"wPriceLevels": levels.collect::<Vec<_>>()})
}

#[test]
fn a_level_that_leaves_the_depth_makes_room_for_the_next() {
    let mut feed = Feed::new(Some(2));
    feed.publish(bids("A", 1..5));
    assert!(feed.publish(bids("D", 1..2)).is_none());
    let update = feed.publish(bids("D", 4..5)).unwrap();
    let level = |price: f64, action: &str, size: u32| {
        json!({
            "wPlSide": "B", "wPlPrice": price, "wPlAction": action, "wPlSize": size,
            "wPlNumEntries": size,
        })
    };
    let expected = json!({
        "MdMsgType": "BOOK_UPDATE", "MdSeqNum": 4, "wConflateCount": 2,
        "wPriceLevels": [level(4.0, "D", 0), level(2.0, "A", 1)],
    });
    assert_eq!(written(|out| update.write(out)), expected);
}

#[test]
fn without_memory_an_update_that_would_be_left_out_is_sent_empty() {
    let mut feed = Feed::new(Some(1));
    feed.publish(bids("A", 1..5));
    feed.lens.set_may_grow(false);
    let update = feed.publish(bids("D", 1..2)).unwrap();
    let expected = json!({"MdMsgType": "BOOK_UPDATE", "MdSeqNum": 3, "wPriceLevels": []});
    assert_eq!((written(|out| update.write(out)), feed.lens.bytes()), (expected, 0));
}

#[test]
fn under_a_depth_a_halt_is_news_and_a_time_stamp_is_not() {
    let mut feed = Feed::new(Some(1));
    assert!(feed.publish(json!({"wNumLevels": 0, "wBookTime": "10:00"})).is_none());
    assert!(feed.publish(json!({"wNumLevels": 0, "wSecurityStatus": "Halted"})).is_some());
}

#[test]
fn an_image_is_preferred_once_it_is_smaller() {
    let mut feed = Feed::new(None);
    feed.publish(bids("A", 0..100));
    let mut net = Net::default();
    let first_smaller = (0..100).find(|&price| {
        net.merge(&feed.publish(bids("D", price..price + 1)).unwrap(), &DICTIONARY);
        let image = stored(&feed.book, feed.seq);
        net.exceeds_image(feed.lens.view(), &image, Encoding::Json, &DICTIONARY)
    });
    assert!(first_smaller.is_some_and(|deleted| (50..60).contains(&deleted)), "{first_smaller:?}");
}

#[test]
fn a_filter_with_more_names_than_are_kept_reads_them_all() {
    let names = || (0..100).map(|number| format!("f{number}"));
    let text = format!("{} = 100", names().collect::<Vec<_>>().join("+"));
    let view = View::new(None, None, Some(&text)).unwrap();
    let packed = pack(&names().skip(1).map(|name| (name, 1)).collect(), &DICTIONARY);
    let admits = |header: Option<&'static str>, view: &View| {
        view.admits_message(&Fields::new(&packed), |_| header, &DICTIONARY, &Readings::default())
    };
    assert!(!admits(None, &view));
    let text = text.replacen("f0+", "f0 = 'x' AND 1+", 1);
    assert!(admits(Some("x"), &View::new(None, None, Some(&text)).unwrap()));
}
