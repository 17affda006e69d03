//! A slow application that joins more bytes of images than its client library would hold for it.

use serde_json::json;

use super::python;
use crate::support::{Broker, Process, repository, wait_until};

/// nats-py drops what is past 128 MiB of waiting messages, and these are 167 MB.
#[test]
fn the_python_example_gets_every_large_book_though_it_acknowledges_slowly() {
    const BOOKS: usize = 1200;
    let broker = Broker::start("");
    let level = json!({"wPlSide": "B", "wPlPrice": 1, "wPlSize": 1});
    let book = json!({"MdMsgType": "BOOK_INITIAL", "MdSeqNum": 1, "wPriceLevels": [level],
        "padding": "x".repeat(139_000)});
    let book = book.to_string();
    let mut feed = broker.client();
    (0..BOOKS).for_each(|n| feed.publish(&format!("md.book.{n}"), &book));
    feed.flush();

    let mut slowly = python("tests/it/clients/acknowledge_slowly.py");
    slowly.arg(repository("examples/late_joiner.py")).args([&broker.url(), "md.>"]);
    let joiner = Process::spawn(&mut slowly);
    wait_until("the images", || joiner.stdout().contains("end-of-images"));
    let output = joiner.stdout();
    let subjects = output.split_whitespace().filter(|word| word.starts_with("md.book."));
    assert_eq!(std::collections::BTreeSet::from_iter(subjects).len(), BOOKS);
    assert_eq!(joiner.stderr(), "");
}
