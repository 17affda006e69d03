//! Unmodified OpenMAMA programs from `$OPENMAMA_HOME/bin`, with the manual's `mama.properties`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::{PASSWORD, users};
use crate::support::{Broker, Process, repository, wait_until};

const CACHED: &str = "cache.md.subjects = ['TEST.>']";

struct Site {
    home: PathBuf,
    broker: Broker,
}

impl Site {
    fn start(settings: &str) -> Self {
        let home = std::env::var_os("OPENMAMA_HOME").expect("OPENMAMA_HOME is set");
        let site = Self { home: home.into(), broker: Broker::start(settings) };
        site.connect_as("amqp://");
        site
    }

    /// Sets what precedes the host in the URLs of programs started from now on.
    fn connect_as(&self, start: &str) {
        let sample = std::fs::read_to_string(repository("docs/mama.properties")).unwrap();
        let properties =
            sample.replace("amqp://127.0.0.1:5672", &format!("{start}{}", self.broker.amqp()));
        std::fs::write(self.broker.dir().join("mama.properties"), properties).unwrap();
    }

    fn run(&self, program: &str, arguments: &str) -> Process {
        let mut command = Command::new("stdbuf");
        command.arg("-oL").arg(self.home.join("bin").join(program)).args(["-m", "qpid"]);
        command.args(arguments.split(' ')).current_dir(self.broker.dir());
        Process::spawn(
            command.env("WOMBAT_PATH", ".").env("LD_LIBRARY_PATH", self.home.join("lib")),
        )
    }

    fn replay_capture(&self) -> Process {
        for (from, to) in [
            ("tests/cases/openmama/sample.mplay", "capture"),
            ("src/market/standard.dict", "fields"),
        ] {
            std::fs::copy(repository(from), self.broker.dir().join(to)).unwrap();
        }
        self.run("capturereplayc", "-tport pub -S TEST -f capture -dictionary fields -i 0.3")
    }

    fn publish(&self, messages: impl IntoIterator<Item = (String, Value)>) {
        let mut client = self.broker.client();
        messages
            .into_iter()
            .for_each(|(subject, fields)| client.publish(&subject, fields.to_string()));
        client.flush();
    }
}

/// Standard output with single spaces, once it holds `text` so many times.
#[track_caller]
fn printed(program: &Process, times: usize, text: &str) -> String {
    let output = || program.stdout().split_whitespace().collect::<Vec<_>>().join(" ");
    wait_until(&format!("{text:?}, {times} times"), || output().matches(text).count() >= times);
    output()
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn a_capture_reaches_mamalistenc_and_outlives_its_publisher() {
    let site = Site::start("");
    let mut publisher = site.replay_capture();
    let early = site.run("mamalistenc", "-tport sub -S TEST -s IBM -s VOD.L");
    printed(&early, 1, "TEST.VOD.L Type: INITIAL Status OK");
    let output = printed(&early, 3, "TEST.IBM Type: QUOTE Status OK");
    assert!(!output.contains("STALE"), "{output}");

    publisher.kill();
    printed(&early, 1, "STALE for IBM");
    let late = site.run("mamalistenc", "-tport sub -S TEST -s IBM");
    printed(&late, 1, "TEST.IBM Type: INITIAL Status POSSIBLY_STALE");
    let cached = site.broker.client().request("$GET.TEST.IBM", r#"{"format":"json"}"#).json();
    assert!(cached["MdSeqNum"].as_u64().unwrap() > 3);
    printed(&late, 1, &format!("MdSeqNum | 10 | U32 | {} ", cached["MdSeqNum"]));
    printed(&late, 1, &format!("wBidPrice | 237 | PRICE | {}", cached["wBidPrice"]));
    assert!(!early.stdout().contains("changed to OK"));

    let _restarted = site.replay_capture();
    for listener in [&early, &late] {
        printed(listener, 1, "Quality changed to OK for IBM");
        printed(listener, 1, "TEST.IBM Type: RECAP Status OK");
    }
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn programs_log_in_with_any_scheme_and_address_shape() {
    let site = Site::start(&users());
    site.connect_as(&format!("topic://feed:{PASSWORD}@"));
    let publisher = site.replay_capture();
    wait_until("the publisher's start", || publisher.stderr().contains("Subscribing to"));
    site.connect_as(&format!("amqp://desk:{PASSWORD}@"));
    let listener = site.run("mamalistenc", "-tport basic -S TEST -s IBM -s MSFT");
    printed(&listener, 2, "TEST.IBM Type: QUOTE Status OK");
    printed(&listener, 1, "NOT_PERMISSIONED");
    assert!(!site.broker.log().contains(PASSWORD));
}

/// The books that `bookticker` drew, each under its sequence number.
fn books(output: &str) -> Vec<(&str, &str)> {
    let drawn = output.split("(seq# ").filter_map(|rest| rest.split_once(')'));
    drawn.map(|(seq, rest)| (seq, rest.split("DELTA!!!").next().unwrap())).collect()
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn a_late_bookticker_draws_the_same_book_as_an_early_one() {
    let site = Site::start("");
    std::fs::copy(repository("src/market/standard.dict"), site.broker.dir().join("fields"))
        .unwrap();
    let _publisher = site.run("bookpublisher", "-SP TEST -s IBM -use_dict_file fields");
    let early = site.run("bookticker", "-tport sub -S TEST -s IBM");
    printed(&early, 1, "DELTA!!!");
    let late = site.run("bookticker", "-tport sub -S TEST -s IBM");
    let late = printed(&late, 3, "DELTA!!!");
    let late = books(&late);
    let early = printed(&early, 1, &format!("(seq# {})", late[3].0));
    let sizes_and_prices =
        |book: &str| -> Vec<f64> { book.split(' ').filter_map(|word| word.parse().ok()).collect() };
    // The publisher empties its book now and then.
    assert!(late[..3].iter().any(|(_, book)| sizes_and_prices(book).len() >= 6), "{late:?}");
    for (seq, book) in &late[..3] {
        let (_, same_moment) = books(&early).into_iter().find(|drawn| drawn.0 == *seq).unwrap();

        assert_eq!(sizes_and_prices(book), sizes_and_prices(same_moment));
    }
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn a_json_publisher_feeds_mamalistenc_and_bookticker() {
    let site = Site::start(CACHED);
    let level = |side, price, size| json!({"wPlSide": side, "wPlPrice": price, "wPlSize": size});
    // Too deep for one of the client's messages.
    let levels: Vec<_> = (1..=5000).map(|price| level("B", price, 300)).collect();
    let odd = json!({"MdMsgType": "INITIAL", "wBidPrice": 101, "own": "mine", "none": null, "empty": [], "sub": {}});
    site.publish([
        ("TEST.IBM".into(), odd),
        ("TEST.BOOK".into(), json!({"MdMsgType": "BOOK_INITIAL", "wPriceLevels": levels})),
    ]);
    let quotes = site.run("mamalistenc", "-tport sub -S TEST -s IBM");
    let book = site.run("bookticker", "-tport sub -S TEST -s BOOK");
    printed(&quotes, 1, "wBidPrice | 237 | F64 | 101");
    printed(&quotes, 1, "STRING | mine");
    printed(&book, 1, "RECAP!!!");
    site.publish([
        ("TEST.IBM".into(), json!({"MdMsgType": "QUOTE", "wBidSize": 700})),
        (
            "TEST.BOOK".into(),
            json!({"MdMsgType": "BOOK_UPDATE", "wPriceLevels": [level("A", 6000, 500)]}),
        ),
    ]);
    printed(&quotes, 1, "TEST.IBM Type: QUOTE Status OK");
    printed(&quotes, 1, "wBidSize | 238 | I64 | 700");
    let output = printed(&book, 1, "| A 6000.00 500 1");
    assert!(output.contains("1 300 5000.00 A | A 6000.00 500 1"));
    printed(&book, 2, "1 300 1.00 A");
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn basic_programs_publish_subscribe_and_reply() {
    let site = Site::start("");
    let _publisher = site.run("mamapublisherc", "-tport basic -i 0.1");
    let subscriber = site.run("mamasubscriberc", "-tport basic");
    printed(&subscriber, 3, "MdFeedHost 12 STRING MAMA_TOPIC");
    let inbox = site.run("mamainboxc", "-tport basic");
    printed(&inbox, 1, "Received reply: {{MdMsgType,1,0},{MdMsgStatus,2,0},{MdSeqNum,10,");
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn one_listener_follows_2000_symbols() {
    let site = Site::start(CACHED);
    let symbols: Vec<String> = (0..2000).map(|number| format!("S{number}")).collect();
    let each = |fields: Value| {
        symbols.iter().map(move |symbol| (format!("TEST.{symbol}"), fields.clone()))
    };
    std::fs::write(site.broker.dir().join("symbols"), symbols.join("\n") + "\n").unwrap();
    site.publish(each(json!({"MdMsgType": "INITIAL", "MdSeqNum": 1})));
    let listener = site.run("mamalistenc", "-tport sub -S TEST -f symbols -q");
    printed(&listener, 2000, "Type: INITIAL Status OK");
    site.publish(each(json!({"MdMsgType": "QUOTE", "MdSeqNum": 2})));
    let output = printed(&listener, 2000, "Type: QUOTE Status OK");
    assert_eq!(output.matches("Type:").count(), 4000);
}
