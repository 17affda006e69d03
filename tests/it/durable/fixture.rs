//! Data directories that earlier versions wrote, which every later version must open.

use std::process::Command;

use super::*;
use crate::support::{Process, repository};

fn copy(from: &Path, to: &Path) {
    Process::spawn(Command::new("cp").arg("-R").args([from, to])).finish().success();
}

fn write_sample() -> Broker {
    let mut broker = Broker::start("name = 'fixture'");
    let mut subscriber = attach(&broker, "durable=blotter.orders.>");
    persist_all(&broker, "orders.buy", &numbers(0..3));
    let messages = [(); 3].map(|()| subscriber.message());
    acknowledge(&mut subscriber, &messages[1]);
    leave(subscriber);
    let mut feed = broker.client();
    feed.request_with("orders.sell", &[PERSISTENT[0], ("Desk", "rates")], "3");
    feed.publish(
        "md.IBM",
        r#"{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":101.25,"Venue":"X"}"#,
    );
    feed.publish("md.IBM", r#"{"MdMsgType":"QUOTE","MdSeqNum":2,"wBidPrice":101.5}"#);
    let level = json!({"wPlSide": "B", "wPlPrice": 101, "wPlAction": "A", "wPlSize": 5});
    let book = json!({"MdMsgType": "BOOK_INITIAL", "MdSeqNum": 1, "wPriceLevels": [level]});
    feed.publish("md.book.IBM", book.to_string());
    feed.flush();
    broker.stop();
    broker
}

fn check_sample(data_dir: &Path) {
    let dir = tempfile::tempdir().unwrap();
    copy(data_dir, &dir.path().join("data"));
    let broker = Broker::start_in(dir, "", |_| {});

    let mut subscriber = attach(&broker, "durable=blotter.orders.>");
    let messages = [(); 3].map(|()| subscriber.message());
    let got =
        messages.each_ref().map(|message| (&*message.subject, message.text(), is_flagged(message)));
    assert_eq!(
        got,
        [("orders.buy", "0", true), ("orders.buy", "2", true), ("orders.sell", "3", false)]
    );
    assert_eq!(messages[2].header("Desk"), Some("rates"));

    let quote = broker.client().request("$GET.md.IBM", "");
    assert_eq!(quote.header("Tickwell-Cache"), Some("suspect"));
    assert_eq!((&quote.json()["wBidPrice"], &quote.json()["Venue"]), (&json!(101.5), &json!("X")));
    let book = broker.client().request("$GET.md.book.IBM", "").json();
    assert_eq!(book["wPriceLevels"][0]["wPlSize"].as_f64(), Some(5.0));
}

#[test]
fn every_kept_data_directory_opens() {
    let kept: Vec<_> = repository("tests/fixtures/data").read_dir().unwrap().collect();
    assert!(!kept.is_empty());
    kept.into_iter().for_each(|version| check_sample(&version.unwrap().path()));
}

/// With `TICKWELL_KEEP_FIXTURE=tests/fixtures/data/VERSION`, this also keeps the directory there.
#[test]
fn a_copy_of_a_stopped_brokers_directory_is_a_backup() {
    let broker = write_sample();
    check_sample(&broker.data_dir());
    if let Ok(target) = std::env::var("TICKWELL_KEEP_FIXTURE") {
        assert!(!repository(&target).exists(), "a kept directory is never replaced");
        copy(&broker.data_dir(), &repository(&target));
    }
}
