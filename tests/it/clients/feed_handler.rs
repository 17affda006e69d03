//! The example feed handler, and the manual's page about it.

use serde_json::{Value, json};

use super::python;
use crate::support::{Broker, Client, Process, Signal, repository, wait_until};

const BOOK: &str = "md.DEMO.book.IBM";
const TRADES: &str = "md.DEMO.trades.IBM";

/// A handler that has published the first `orders` lines of the example's input.
fn handler(broker: &Broker, line: &str, orders: usize) -> Process {
    let input = std::fs::read_to_string(repository("examples/orders.txt")).unwrap();
    let input: String = input.split_inclusive('\n').take(orders).collect();
    let mut command = python("examples/feed_handler.py");
    let handler = Process::spawn_with_input(command.args([&broker.url(), line]), input.as_bytes());
    wait_until("the handler", || handler.stdout().contains("the input has ended"));
    handler
}

fn state(client: &mut Client, subject: &str) -> String {
    client.request(&format!("$GET.{subject}"), "").header("Tickwell-Cache").unwrap().to_owned()
}

/// Each level, best bid first: its side, price and size, and each entry's id and size.
fn ladder(client: &mut Client, subject: &str) -> Value {
    let image = client.request(&format!("$GET.{subject}"), "").json();
    let mut levels = image["wPriceLevels"].as_array().unwrap().clone();
    levels.sort_by_key(|level| level["wPlSide"] == "A");
    let row = |level: &Value| {
        let entries = level["wPlEntries"].as_array().unwrap().iter();
        let entries = Value::from_iter(entries.map(|it| json!([it["wEntryId"], it["wEntrySize"]])));
        json!([level["wPlSide"], level["wPlPrice"], level["wPlSize"], entries])
    };
    levels.iter().map(row).collect()
}

#[track_caller]
fn assert_holds_the_whole_input(client: &mut Client) {
    wait_until("good images", || [BOOK, TRADES].iter().all(|it| state(client, it) == "ok"));
    let book =
        json!([["B", 101.25, 400, [["1", 200], ["2", 200]]], ["A", 101.75, 50, [["5", 50]]]]);
    assert_eq!(ladder(client, BOOK), book);
    let trades = client.request(&format!("$GET.{TRADES}"), "").json();
    assert_eq!(json!([trades["wTradePrice"], trades["wTotalVolume"]]), json!([101.5, 500]));
}

#[test]
fn it_builds_a_book_and_mends_it_after_a_delete_and_a_restart() {
    let mut broker = Broker::start_alone();
    let mut feed = handler(&broker, "1", usize::MAX);
    let mut client = broker.client();
    assert_holds_the_whole_input(&mut client);
    assert_eq!(broker.metric("tickwell_recap_requests_total"), 0.0, "the updates alone built it");

    broker.run(&["cache", "delete", ">"]).success();
    assert_holds_the_whole_input(&mut client);
    broker.restart_on_same_port();
    let mut client = broker.client();
    assert_holds_the_whole_input(&mut client);

    feed.kill();
    wait_until("a suspect book", || state(&mut client, BOOK) == "suspect");
}

#[test]
fn a_handler_that_is_stopped_is_missed_and_mends_its_subjects_when_it_goes_on() {
    let broker = Broker::start("cache.md.publisher_timeout = '1s'");
    let feed = handler(&broker, "1", usize::MAX);
    let mut client = broker.client();
    assert_holds_the_whole_input(&mut client);
    feed.signal(Signal::STOP);
    for subject in [BOOK, TRADES] {
        wait_until("the handler is missed", || {
            let image = client.request(&format!("$GET.{subject}"), "");
            image.header("Tickwell-Reason") == Some("publisher-silent")
        });
    }
    feed.signal(Signal::CONT);
    assert_holds_the_whole_input(&mut client);
}

#[test]
fn two_lines_deliver_each_number_once_and_one_may_die() {
    let broker = Broker::start("cache.md.arbitrate = 'sequence'");
    let mut screen = broker.client();
    screen.subscribe(&format!("$SUB.image.{BOOK}"));
    screen.messages_until_event("end-of-images");
    let mut first = handler(&broker, "1", 5);
    let _second = handler(&broker, "2", usize::MAX);
    first.kill();
    wait_until("the first line to go", || broker.metric("tickwell_connections") == 2.0);

    assert_holds_the_whole_input(&mut broker.client());
    let numbers = screen.drain().into_iter().map(|message| message.json()["MdSeqNum"].clone());
    assert_eq!(Value::from_iter(numbers), Value::from_iter(1..=9));
}

#[test]
fn the_manual_s_book_messages_do_what_it_says() {
    let broker = Broker::start("");
    let mut client = broker.client();
    let page = std::fs::read_to_string(repository("docs/feed-handlers.md")).unwrap();
    for block in page.split("```").filter_map(|block| block.strip_prefix("json")) {
        client.publish("md.IBM", block);
    }
    assert_eq!(state(&mut client, "md.IBM"), "ok");
    assert_eq!(
        ladder(&mut client, "md.IBM"),
        json!([["B", 101.25, 400, [["1", 200], ["2", 200]]]])
    );
}
