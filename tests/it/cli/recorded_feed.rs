//! Thirty seconds of two exchanges, against OpenMAMDA's final state and Kraken's own checksums.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::{Value, json};

use super::json_lines;
use crate::history::{at, now_by};
use crate::support::{Broker, Client, Message, shared_data, wait_until};

const CACHE: &str = "[cache.feed]
subjects = ['KRAKEN.>', 'KRAKEN_BOOK.>', 'COINBASE.>', 'COINBASE_BOOK.>']";

fn data(end: &str) -> PathBuf {
    shared_data(&format!("kraken-coinbase.{end}"))
}

/// `7` and `7.0` are one number.
fn floats(value: &Value) -> Value {
    match value {
        Value::Number(number) => json!(number.as_f64()),
        Value::Array(items) => items.iter().map(floats).collect(),
        Value::Object(map) => map.iter().map(|(key, item)| (key.clone(), floats(item))).collect(),
        other => other.clone(),
    }
}

fn levels(message: &Value) -> &[Value] {
    message["wPriceLevels"].as_array().map_or(&[], Vec::as_slice)
}

#[test]
#[ignore = "needs ../shared/data"]
fn replay_leaves_the_cache_as_openmamda_would() {
    let feed = data("feed.jsonl.gz");
    let expected = data("expected.json");
    let expected: Value = serde_json::from_slice(&std::fs::read(expected).unwrap()).unwrap();
    let broker = Broker::start(CACHE);
    broker.run(&["replay", feed.to_str().unwrap()]).success();
    // Its success also says that none is suspect.
    let cached = json_lines(&broker.run(&["get", ">"]).success());
    assert_eq!(cached.len(), 40);
    for image in cached {
        let (subject, fields) = (image["subject"].as_str().unwrap(), &image["fields"]);
        if let Some(book) = expected["books"].get(subject) {
            for (name, side) in [("bids", "B"), ("asks", "A")] {
                let served = levels(fields).iter().filter(|level| level["wPlSide"] == side);
                let served = served.map(|level| {
                    let (price, size) = (&level["wPlPrice"], &level["wPlSize"]);
                    let count = &level["wPlNumEntries"];
                    json!({"price": price, "size": size, "num_entries": count, "entries": []})
                });
                assert_eq!(floats(&served.collect()), floats(&book[name]), "{subject} {name}");
            }
        } else {
            let mut wanted = expected["images"][subject].clone();
            wanted["MdMsgType"] = "INITIAL".into();
            assert_eq!(floats(fields), floats(&wanted), "{subject}");
        }
    }
}

/// A subscriber's own book: sizes by side and by the bits of the price, which is positive.
#[derive(Default)]
struct Book {
    asks: BTreeMap<u64, f64>,
    bids: BTreeMap<u64, f64>,
    number: u64,
}

impl Book {
    fn apply(&mut self, message: &Value) {
        let number = message["MdSeqNum"].as_u64().unwrap();
        match message["MdMsgType"] == "BOOK_UPDATE" {
            true => {
                let count = message["wConflateCount"].as_u64().unwrap_or(1);
                assert_eq!(number, self.number + count, "a gap or a repeat");
            }
            false => *self = Self::default(),
        }
        self.number = number;
        for level in levels(message) {
            let side = if level["wPlSide"] == "A" { &mut self.asks } else { &mut self.bids };
            let price = level["wPlPrice"].as_f64().unwrap().to_bits();
            match level["wPlAction"] == "D" {
                true => side.remove(&price),
                false => side.insert(price, level["wPlSize"].as_f64().unwrap()),
            };
        }
    }

    fn checksum(&self, recorded: &Value) -> u32 {
        let digits = |number: f64, decimals: &str| {
            let decimals = recorded[decimals].as_u64().unwrap() as usize;
            format!("{number:.decimals$}").replace('.', "").trim_start_matches('0').to_owned()
        };
        let best = self.asks.iter().take(10).chain(self.bids.iter().rev().take(10));
        let text = best.map(|(&price, &size)| {
            digits(f64::from_bits(price), "price_decimals") + &digits(size, "size_decimals")
        });
        crc32fast::hash(text.collect::<String>().as_bytes())
    }
}

/// Kraken's checksums by subject and sequence number.
type Checksums = HashMap<(String, u64), Value>;

/// Follows the books until each has its last number, and returns how many checksums it met.
fn follow(joiner: &mut Client, checksums: &Checksums, last: &HashMap<String, u64>) -> usize {
    let (mut books, mut met) = (HashMap::<String, Book>::new(), 0);
    while last.iter().any(|(subject, &end)| books.get(subject).is_none_or(|book| book.number < end))
    {
        let message = joiner.message();
        if let Some(event) = message.event() {
            assert!(event == "start" || event == "end-of-images", "{message:?}");
            continue;
        }
        let book = books.entry(message.subject.clone()).or_default();
        book.apply(&message.json());
        if let Some(recorded) = checksums.get(&(message.subject, book.number)) {
            assert_eq!(book.checksum(recorded), recorded["crc32"], "{recorded}");
            met += 1;
        }
    }
    met
}

/// As [`follow`], for a subscriber with `depth=10`. An update that is left out must have left the
/// best ten levels, and so the checksum, as they were.
fn follow_top(screen: &mut Client, checksums: &Checksums, last: &HashMap<String, u64>) -> usize {
    let end = format!("KRAKEN_BOOK.END{}", screen.info["client_id"]);
    let mut books = HashMap::<String, Book>::new();
    let mut met = 0;
    let mut check = |subject: &String, book: &Book, through: u64| {
        assert!(book.bids.len() <= 10 && book.asks.len() <= 10);
        for number in book.number..=through {
            if let Some(recorded) = checksums.get(&(subject.clone(), number)) {
                assert_eq!(book.checksum(recorded), recorded["crc32"], "{recorded}");
                met += 1;
            }
        }
    };
    let mut messages = screen.messages_until_event("end-of-images");
    screen.publish(&end, r#"{"MdMsgType":"INITIAL"}"#);
    messages.extend(std::iter::repeat_with(|| screen.message()).take_while(|m| m.subject != end));
    let is_book = |subject: &str| subject != "$SUB.event" && !subject.contains(".END");
    for message in messages.iter().filter(|message| is_book(&message.subject)) {
        let fields = message.json();
        if let Some(book) = books.get(&message.subject) {
            check(&message.subject, book, fields["MdSeqNum"].as_u64().unwrap() - 1);
        }
        books.entry(message.subject.clone()).or_default().apply(&fields);
    }
    last.iter().for_each(|(subject, &last)| check(subject, &books[subject], last));
    met
}

/// A feed handler that loses some of what it sends, and keeps books to answer recap requests from.
struct Line {
    client: Client,
    books: HashMap<String, Book>,
    random: fastrand::Rng,
}

impl Line {
    fn new(broker: &Broker, seed: u64) -> Self {
        let mut client = broker.client();
        client.subscribe("$RECAP.KRAKEN_BOOK.>");
        Self { client, books: HashMap::new(), random: fastrand::Rng::with_seed(seed) }
    }

    /// Returns whether the message got through.
    fn send(&mut self, subject: &str, fields: &Value) -> bool {
        self.books.entry(subject.into()).or_default().apply(fields);
        let is_sent = fields["MdMsgType"] != "BOOK_UPDATE" || self.random.u8(..100) != 0;
        if is_sent {
            self.client.publish(subject, fields.to_string());
        }
        is_sent
    }

    fn recap(&mut self, subject: &str) {
        let Some(book) = self.books.get(subject) else { return };
        let side = |(side, levels): (&str, &BTreeMap<u64, f64>)| -> Vec<Value> {
            let level = |(&price, size)| json!({"wPlSide": side, "wPlPrice": f64::from_bits(price), "wPlSize": size});
            levels.iter().map(level).collect()
        };
        let levels = [("B", &book.bids), ("A", &book.asks)].map(side).concat();
        let recap =
            json!({"MdMsgType": "BOOK_RECAP", "MdSeqNum": book.number, "wPriceLevels": levels});
        self.client.publish(subject, recap.to_string());
    }

    fn answer_recaps(&mut self) {
        for request in self.client.drain() {
            self.recap(request.json()["subject"].as_str().unwrap());
        }
    }
}

/// A subscriber that holds each good book to Kraken's checksum, and notes every update's number.
#[derive(Default)]
struct Watcher {
    books: HashMap<String, Book>,
    suspects: HashSet<String>,
    updates: Vec<(String, u64)>,
    checksums_met: usize,
}

impl Watcher {
    fn take(&mut self, message: &Message, checksums: &Checksums) {
        let fields = message.json();
        let is_suspect = |watcher: &Self| watcher.suspects.contains(&message.subject);
        match message.event().as_deref() {
            Some("suspect") => _ = self.suspects.insert(fields["subject"].as_str().unwrap().into()),
            Some("ok") => _ = self.suspects.remove(fields["subject"].as_str().unwrap()),
            Some(event) => assert!(event == "start" || event == "end-of-images", "{message:?}"),
            None => {
                let key = (message.subject.clone(), fields["MdSeqNum"].as_u64().unwrap());
                let is_good = !is_suspect(self);
                let book = self.books.entry(message.subject.clone()).or_default();
                if !is_good {
                    book.number = key.1 - 1;
                }
                book.apply(&fields);
                if let Some(recorded) = checksums.get(&key).filter(|_| is_good) {
                    assert_eq!(book.checksum(recorded), recorded["crc32"], "{recorded}");
                    self.checksums_met += 1;
                }
                if fields["MdMsgType"] == "BOOK_UPDATE" {
                    self.updates.push(key);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs ../shared/data"]
fn two_lossy_lines_of_which_one_is_killed_give_every_number_once() {
    let mut text = String::new();
    let file = std::fs::File::open(data("feed.jsonl.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_string(&mut text).unwrap();
    let feed = json_lines(&text);
    let key = |line: &Value| {
        (line["subject"].as_str().unwrap().to_owned(), line["fields"]["MdSeqNum"].as_u64().unwrap())
    };
    let recorded = json_lines(&std::fs::read_to_string(data("checksums.jsonl")).unwrap());
    let with_key = |one: Value| (key(&feed[one["line"].as_u64().unwrap() as usize - 1]), one);
    let checksums: Checksums = recorded.into_iter().map(with_key).collect();
    let feed: Vec<_> = feed.iter().filter(|line| key(line).0.starts_with("KRAKEN_BOOK.")).collect();

    // The wait outlasts any pause of this test, so that no copy comes too late on a busy machine.
    let broker = Broker::start(&format!("{CACHE}\narbitrate = 'sequence'\narbitrate_wait = '2s'"));
    let mut subscriber = broker.client();
    subscriber.subscribe("$SUB.image.KRAKEN_BOOK.>");
    subscriber.messages_until_event("end-of-images");
    let mut lines = vec![Line::new(&broker, 1), Line::new(&broker, 2)];
    let mut sent = BTreeSet::new();
    let chunks = feed.chunks(20);
    let kill_at = chunks.len() * 3 / 4;
    for (turn, chunk) in chunks.enumerate() {
        if turn == kill_at {
            lines.remove(0);
        }
        // The lines take turns to lead.
        lines.reverse();
        for line in &mut lines {
            for message in chunk {
                let (subject, number) = key(message);
                if line.send(&subject, &message["fields"]) && number > 1 {
                    sent.insert((subject, number));
                }
            }
        }
        lines.iter_mut().for_each(Line::answer_recaps);
    }

    let mut watcher = Watcher::default();
    wait_until("every number has come, and every book is good", || {
        lines[0].answer_recaps();
        subscriber.drain().iter().for_each(|message| watcher.take(message, &checksums));
        watcher.updates.len() >= sent.len() && watcher.suspects.is_empty()
    });
    watcher.updates.sort();
    assert!(watcher.updates.iter().eq(&sent));
    assert!(sent.len() < feed.len() - watcher.books.len(), "no number was lost on both lines");
    assert!(watcher.checksums_met > checksums.len() / 2, "{} were met", watcher.checksums_met);
}

#[test]
#[ignore = "needs ../shared/data"]
fn subscribers_that_join_mid_feed_meet_krakens_checksums() {
    let feed = data("feed.jsonl.gz");
    let recorded = data("checksums.jsonl");
    let mut text = String::new();
    let file = std::fs::File::open(feed).unwrap();
    flate2::read::GzDecoder::new(file).read_to_string(&mut text).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let recorded = json_lines(&std::fs::read_to_string(recorded).unwrap());
    let line_of = |checksum: &Value| checksum["line"].as_u64().unwrap();
    let key = |checksum: &Value| {
        let line: Value = serde_json::from_str(lines[line_of(checksum) as usize - 1]).unwrap();
        (line["subject"].as_str().unwrap().to_owned(), line["fields"]["MdSeqNum"].as_u64().unwrap())
    };
    let checksums: Checksums = recorded.iter().map(|one| (key(one), one.clone())).collect();
    let last_numbers = recorded.iter().map(key).collect();

    let broker = Broker::start(CACHE);
    let mut replay = broker.command(&["replay", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut input = replay.stdin.take().unwrap();
    let mut joiners = Vec::new();
    let mut screens = Vec::new();
    let mut random = fastrand::Rng::with_seed(14);
    // Each joins while the lines before its own are still on their way.
    for (index, line) in lines.iter().enumerate() {
        if index > 10_000 && index % 700 == 0 {
            let mut joiner = broker.client();
            joiner.subscribe("$SUB.image.KRAKEN_BOOK.>");
            joiners.push((index as u64, joiner));
        }
        if random.usize(..lines.len()) < 10 || index == 0 {
            let mut screen = broker.client();
            screen.subscribe("$SUB.image,depth=10.KRAKEN_BOOK.>");
            screens.push(screen);
        }
        writeln!(input, "{line}").unwrap();
    }
    drop(input);
    assert!(replay.wait().unwrap().success());

    assert_eq!(joiners.len(), 6);
    for (joined, mut joiner) in joiners {
        let met = follow(&mut joiner, &checksums, &last_numbers);
        let due = recorded.iter().map(line_of).filter(|&line| line > joined).count();
        assert!(due > 0 && met >= due, "met {met} of {due} after line {joined}");
    }
    assert!(screens.len() > 5);
    let met: Vec<_> =
        screens.iter_mut().map(|one| follow_top(one, &checksums, &last_numbers)).collect();
    assert!(met[0] > checksums.len() / 10 && met.iter().all(|&met| met > 0), "{met:?}");
}

#[test]
#[ignore = "needs ../shared/data"]
fn the_book_at_random_moments_meets_krakens_checksum_also_after_a_restart() {
    let mut text = String::new();
    let file = std::fs::File::open(data("feed.jsonl.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_string(&mut text).unwrap();
    let recorded = json_lines(&std::fs::read_to_string(data("checksums.jsonl")).unwrap());
    let picked = fastrand::Rng::with_seed(18).choose_multiple(recorded, 100);
    let picked: HashMap<_, _> =
        picked.into_iter().map(|one| (one["line"].as_u64().unwrap(), one)).collect();

    let mut broker = Broker::start(&format!("{CACHE}\nhistory = '1h'"));
    let mut feed = broker.client();
    let mut moments = Vec::new();
    let mut published = 0;
    for (number, line) in (1..).zip(json_lines(&text)) {
        let (subject, payload) = (line["subject"].as_str().unwrap(), line["fields"].to_string());
        published += payload.len();
        feed.publish(subject, payload);
        if let Some(recorded) = picked.get(&number) {
            moments.push((subject.to_owned(), now_by(&mut feed, "KRAKEN.clock"), recorded));
        }
    }
    feed.flush();
    assert_eq!(moments.len(), 100);
    for _ in 0..2 {
        let client = &mut broker.client();
        for (subject, time, recorded) in &moments {
            let image = at(client, subject, time);
            let mut book = Book::default();
            book.apply(&image.json());
            assert_eq!(
                (image.header("Tickwell-Cache"), &json!(book.checksum(recorded))),
                (Some("ok"), &recorded["crc32"])
            );
        }
        broker.restart();
    }
    assert!(broker.metric("tickwell_history_bytes") < published as f64 / 2.0);
}
