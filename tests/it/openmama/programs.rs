//! Unmodified OpenMAMA programs from `$OPENMAMA_HOME/bin` on this bridge, and on the stock one beside it.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::support::{
    Broker, NatsServer, Process, openmama_bridge, repository, wait_for, wait_until,
};

/// A folder with the manual's `mama.properties`, pointed at some brokers.
struct Site(TempDir);

impl Site {
    fn on(brokers: &[&Broker]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let urls: Vec<_> = brokers.iter().map(|broker| broker.url()).collect();
        let properties = std::fs::read_to_string(repository("docs/mama.properties"))
            .unwrap()
            .replace("nats://127.0.0.1:4222", &urls.join(","))
            .replace("127.0.0.1:5672", &brokers[0].amqp().to_string());
        std::fs::write(folder.path().join("mama.properties"), properties).unwrap();
        for (from, to) in [
            ("tests/cases/openmama/sample.mplay", "capture"),
            ("src/market/standard.dict", "fields"),
        ] {
            std::fs::copy(repository(from), folder.path().join(to)).unwrap();
        }
        Self(folder)
    }

    fn run(&self, bridge: &str, line: &str) -> Process {
        let home = PathBuf::from(std::env::var_os("OPENMAMA_HOME").expect("OPENMAMA_HOME is set"));
        let libraries = [home.join("lib"), openmama_bridge().with_file_name("")];
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut command = Command::new("stdbuf");
        command.arg("-oL").arg(home.join("bin").join(program)).args(["-m", bridge]);
        command.args(arguments.split(' ')).current_dir(self.0.path()).env("WOMBAT_PATH", ".");
        Process::spawn(command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap()))
    }
}

const REPLAY: &str = "capturereplayc -tport pub -S TEST -f capture -dictionary fields -i 0.3 -r";
const LISTEN: &str = "mamalistenc -tport sub -S TEST -s IBM";
const PUBLISH_BOOK: &str = "bookpublisher -SP BOOKS -s IBM -use_dict_file fields";
const DRAW_BOOK: &str = "bookticker -tport sub -S BOOKS -s IBM";
/// A publisher's bridge and a subscriber's.
const PAIRS: [[&str; 2]; 3] =
    [["tickwell", "tickwell"], ["qpid", "tickwell"], ["tickwell", "qpid"]];

/// Standard output with single spaces, once it holds `texts` in this order.
#[track_caller]
fn printed(program: &Process, texts: &[&str]) -> String {
    wait_for(&format!("{texts:?}"), || {
        let output = program.stdout().split_whitespace().collect::<Vec<_>>().join(" ");
        let rest = texts.iter().try_fold(&output[..], |rest, text| Some(rest.split_once(text)?.1));
        rest.is_some().then_some(output.clone())
    })
}

/// The numbers in each whole book that `bookticker` has drawn, under its sequence number.
fn books(ticker: &Process) -> Vec<(String, Vec<f64>)> {
    let output = ticker.stdout();
    let mut drawn: Vec<_> =
        output.split("(seq# ").filter_map(|rest| rest.split_once(')')).collect();
    drawn.pop();
    let numbers =
        |book: &str| book.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let book = |rest: &str| numbers(rest.split("!!!").next().unwrap());
    drawn.into_iter().map(|(seq, rest)| (seq.to_owned(), book(rest))).collect()
}

/// Requires that `ticker` comes to draw the same books as one that starts now.
#[track_caller]
fn agrees_with_a_new_ticker(site: &Site, ticker: &Process) {
    let late = site.run("tickwell", DRAW_BOOK);
    // The publisher empties its book now and then.
    let (seq, book) =
        wait_for("a book", || books(&late).into_iter().skip(1).find(|(_, book)| book.len() >= 6));
    let same_moment =
        wait_for("that book", || books(ticker).into_iter().rfind(|(its, _)| *its == seq));
    assert_eq!(same_moment.1, book);
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn quotes_and_books_cross_between_the_bridges() {
    for [publisher, subscriber] in PAIRS {
        let broker = Broker::start("");
        let site = Site::on(&[&broker]);
        let _publishers = [REPLAY, PUBLISH_BOOK].map(|line| site.run(publisher, line));
        let listener = site.run(subscriber, LISTEN);
        let mamda = site.run(subscriber, "mamdalisten -tport sub -S TEST -s VOD.L");
        let ticker = site.run(subscriber, DRAW_BOOK);
        let quote = "TEST.IBM Type: QUOTE Status OK";
        let output =
            printed(&listener, &["TEST.IBM Type: INITIAL Status OK", "wBidPrice", quote, quote]);
        assert!(!output.contains("STALE"), "{output}");
        printed(&mamda, &["VOD.L", "VOD.L"]);
        printed(&ticker, &["RECAP!!!", "DELTA!!!"]);
        agrees_with_a_new_ticker(&site, &ticker);
    }
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn basic_programs_publish_subscribe_and_reply_between_the_bridges() {
    for [publisher, subscriber] in PAIRS {
        let broker = Broker::start("");
        let site = Site::on(&[&broker]);
        let _publisher = site.run(publisher, "mamapublisherc -tport basic -i 0.1");
        printed(&site.run(subscriber, "mamasubscriberc -tport basic"), &["STRING MAMA_TOPIC"; 3]);
        printed(
            &site.run(subscriber, "mamainboxc -tport basic"),
            &["Received reply: {{MdMsgType,1,0}"],
        );
    }
}

/// Starts publishers and listeners, and requires that they all recover from `failure`.
#[track_caller]
fn recover_from(publishing: &Site, listening: &Site, failure: impl FnOnce()) {
    let _publishers = [REPLAY, PUBLISH_BOOK].map(|line| publishing.run("tickwell", line));
    let listener = listening.run("tickwell", LISTEN);
    let ticker = listening.run("tickwell", DRAW_BOOK);
    printed(&listener, &["Type: QUOTE Status OK"]);
    printed(&ticker, &["DELTA!!!"]);
    failure();
    printed(&listener, &["STALE for IBM", "Type: RECAP Status OK", "Type: QUOTE Status OK"]);
    printed(&listener, &["STALE for IBM", "Quality changed to OK for IBM"]);
    printed(&ticker, &["DELTA!!!", "RECAP!!!", "DELTA!!!"]);
    agrees_with_a_new_ticker(listening, &ticker);
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn programs_outlive_their_broker() {
    let mut broker = Broker::start_alone();
    let site = Site::on(&[&broker]);
    recover_from(&site, &site, || {
        broker.kill();
        broker.restart_on_same_port();
    });
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn programs_outlive_one_node_of_two() {
    for publishers_node in [0, 1] {
        let bus = NatsServer::start();
        let mut nodes = ["a", "b"].map(|name| {
            let cache = "cache.md.subjects = ['TEST.>', 'BOOKS.>']";
            Broker::start(&format!("name = '{name}'\n{cache}\nbus.servers = ['{}']", bus.url()))
        });
        for node in &nodes {
            let instances = || node.client().request("$TICKWELL.instances", "");
            wait_until("both to serve", || instances().text().matches(r#""serving""#).count() == 2);
        }
        let publishing = Site::on(&[&nodes[publishers_node], &nodes[1]]);
        let listening = Site::on(&[&nodes[0], &nodes[1]]);
        recover_from(&publishing, &listening, || nodes[0].kill());
    }
}

#[test]
#[ignore = "needs OPENMAMA_HOME"]
fn a_deep_book_reaches_bookticker() {
    let broker = Broker::start("cache.md.subjects = ['BOOKS.>']");
    let level = |price| json!({"wPlSide": "B", "wPlPrice": price, "wPlSize": 300});
    let levels: Vec<_> = (1..=5000).map(level).collect();
    let mut feed = broker.client();
    feed.publish(
        "BOOKS.IBM",
        json!({"MdMsgType": "BOOK_INITIAL", "wPriceLevels": levels}).to_string(),
    );
    feed.flush();
    let site = Site::on(&[&broker]);
    printed(&site.run("tickwell", DRAW_BOOK), &["RECAP!!!", "300 5000.00", "300 1.00"]);
}
