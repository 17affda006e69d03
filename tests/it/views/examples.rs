//! The examples, against the cache, on a feed that uses every spelling.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};

use super::{Market, levels};
use crate::clients::{node, python, rust};
use crate::support::{Process, wait_until};

const QUOTES: [&str; 3] = ["md.A", "md.B", "md.C"];
const BOOKS: [&str; 3] = ["md.X", "md.Y", "md.Z"];

fn random_quote(random: &mut fastrand::Rng) -> Value {
    let names = ["wBidPrice", "wAskPrice", "wBidSize", "note"];
    let field = |_| (random.choice(names).unwrap().to_owned(), json!(random.u32(1..500)));
    Value::Object((0..2).map(field).collect())
}

/// One level, flat, numbered or in a vector, with some of its fields left to their defaults.
fn random_level(random: &mut fastrand::Rng) -> Value {
    let mut level = json!({
        "wPlPrice": f64::from(random.u32(1..12)) / 4.0, "wPlSide": random.choice(["B", "A"]),
        "wPlAction": random.choice(["A", "U", "U", "D"]), "wPlSize": random.u32(0..5),
        "wEntryId": random.choice(["a", "b"]), "wEntryAction": random.choice(["A", "U", "D"]),
        "wEntrySize": random.u32(1..5),
    });
    level.as_object_mut().unwrap().retain(|name, _| name == "wPlPrice" || random.u32(0..4) > 0);
    [json!({"wPriceLevels": [&level]}), json!({"wPriceLevel1": &level}), level][random.usize(..3)]
        .take()
}

fn send_random(market: &mut Market, random: &mut fastrand::Rng) {
    let is_book = random.bool();
    let subject = random.choice(if is_book { BOOKS } else { QUOTES }).unwrap();
    let make = if is_book { random_level } else { random_quote };
    let (recap, update) = if is_book { (19, 17) } else { (6, 13) };
    let mut fields = make(random);
    match random.u32(0..60) {
        0..3 => market.send(subject, recap, fields),
        3 => market.send(subject, random.choice(["DELETE", "EXPIRE"]), json!({})),
        4 if is_book => market.send(subject, "BOOK_CLEAR", json!({})),
        5..8 => market.send(subject, "MISC", fields),
        8 => *market.numbers.entry(subject.into()).or_default() += 1,
        9 => {
            for part in [1, 2] {
                (fields["MdMsgNum"], fields["MdMsgTotal"]) = (json!(part), json!(2));
                market.send(subject, recap, fields);
                fields = make(random);
                fields["MdSeqNum"] = json!(market.numbers[subject]);
            }
        }
        _ => market.send(subject, update, fields),
    }
}

/// Whether a subject is suspect, its own fields, and the size at each side and price.
type Held = (bool, Value, BTreeMap<String, f64>);

fn own_fields(mut fields: Value) -> Value {
    let is_own =
        |name: &str| name == "note" || name.starts_with("wBid") || name.starts_with("wAsk");
    fields.as_object_mut().unwrap().retain(|name, _| is_own(name));
    fields
}

/// What the cache serves with no view. Each book has been updated, so it is in the vector form.
fn cached(market: &mut Market, subject: &str) -> Option<Held> {
    let reply = market.feed.request(&format!("$GET.{subject}"), "");
    let state = reply.header("Tickwell-Cache").filter(|&state| state != "no-data")?;
    let image = reply.json();
    let levels = image["wPriceLevels"].as_array().into_iter().flatten().map(|level| {
        let place = format!("{} {}", level["wPlSide"], level["wPlPrice"].as_f64().unwrap());
        (place, level["wPlSize"].as_f64().unwrap())
    });
    let book = levels.filter(|&(_, size)| size > 0.0).collect();
    Some((state == "suspect", own_fields(image), book))
}

fn printed(output: &str, subject: &str) -> Option<Held> {
    let line = output.lines().rev().find_map(|line| line.strip_prefix(subject))?;
    let held: Value = serde_json::from_str(Some(line).filter(|&line| line != " deleted")?).unwrap();
    let mut book = BTreeMap::new();
    for side in ["B", "A"] {
        for level in held[side].as_array().unwrap() {
            book.insert(
                format!("{side:?} {}", level[0].as_f64().unwrap()),
                level[1].as_f64().unwrap(),
            );
        }
    }
    Some((held["suspect"] == true, own_fields(held["fields"].clone()), book))
}

fn equals_the_cache(mut example: Command) {
    let mut market = Market::start("");
    let mut random = fastrand::Rng::with_seed(14);
    (0..300).for_each(|_| send_random(&mut market, &mut random));
    market.feed.flush();
    let joiner = Process::spawn(example.args([&market.broker.url(), "md.>", "--json"]));
    wait_until("the images", || joiner.stdout().contains("end-of-images"));
    let mut seen = Vec::new();
    for round in 0..40 {
        (0..50).for_each(|_| send_random(&mut market, &mut random));
        BOOKS.iter().for_each(|book| market.send(book, "BOOK_UPDATE", levels(&[])));
        let marker = format!("md.round.{round}");
        market.send(&marker, "INITIAL", json!({}));
        wait_until("the round's end", || joiner.stdout().contains(&marker));
        let output = joiner.stdout();
        for subject in QUOTES.into_iter().chain(BOOKS) {
            let held = cached(&mut market, subject);
            assert_eq!(printed(&output, subject), held, "{subject} in round {round}");
            seen.push(held.map(|(is_suspect, ..)| is_suspect));
        }
    }
    assert!([None, Some(false), Some(true)].iter().all(|state| seen.contains(state)));
}

#[test]
fn the_rust_example_equals_the_cache() {
    equals_the_cache(rust("late_joiner"));
}

#[test]
fn the_python_example_equals_the_cache() {
    equals_the_cache(python("examples/late_joiner.py"));
}

#[test]
fn the_javascript_example_equals_the_cache() {
    equals_the_cache(node("examples/late_joiner.mjs"));
}

#[test]
fn the_watchlist_shows_quotes_and_books_and_marks_the_suspect() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"wBidPrice": 1, "wAskPrice": 2}));
    market.send(
        "md.X",
        "BOOK_INITIAL",
        levels(&[("B", 9, "A", 1), ("B", 8, "A", 1), ("A", 11, "A", 1)]),
    );
    market.feed.flush();
    let mut command = python("examples/watchlist.py");
    let screen = Process::spawn(command.args([&market.broker.url(), "md.A", "md.X"]));
    let shows =
        |line: &str| wait_until(line, || screen.stdout().lines().any(|shown| shown == line));
    shows("md.A 1 / 2");
    shows("md.X 9.0 / 11.0");
    market.send("md.X", "BOOK_UPDATE", levels(&[("B", 9, "D", 0)]));
    market.send("md.A", "QUOTE", json!({"MdSeqNum": 9, "wAskPrice": 3}));
    shows("md.X 8.0 / 11.0");
    shows("md.A 1 / 3 SUSPECT");
}

#[test]
fn the_scanner_lists_what_matches_and_what_may() {
    let mut market = Market::start("");
    market.send("md.A", "INITIAL", json!({"wBidPrice": 2}));
    market.send("md.B", "INITIAL", json!({"wBidPrice": 1}));
    market.feed.flush();
    let mut command = python("examples/scanner.py");
    let screen = Process::spawn(command.args([&market.broker.url(), "md.>", "wBidPrice > 1.5"]));
    let shows = |line: &str| wait_until(line, || screen.stdout().lines().last() == Some(line));
    shows("matching: md.A; unsure: ");
    market.send("md.A", "QUOTE", json!({"MdSeqNum": 9, "wBidPrice": 1}));
    market.send("md.B", "QUOTE", json!({"wBidPrice": 2}));
    shows("matching: md.B; unsure: md.A");
}
