//! The data directory: its space, its lock, and files that are not as they were written.

use std::fs;

use super::*;
use crate::support::{Process, wait_until};

fn segments(broker: &Broker) -> Vec<PathBuf> {
    let mut files = tree(&broker.data_dir());
    files.retain(|file| file.extension().is_some_and(|ending| ending == "journal"));
    files
}

fn journal_bytes(broker: &Broker) -> u64 {
    segments(broker).iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}

/// A stopped broker whose durable `d` has three messages, and the one file that holds them.
fn three_stored(stop: fn(&mut Broker)) -> (Broker, PathBuf) {
    let mut broker = Broker::start("");
    create(&broker, "d", "orders");
    create(&broker, "bystander", "trades");
    persist_all(&broker, "orders", &["first", "second", "third"]);
    persist_all(&broker, "trades", &["whole"]);
    stop(&mut broker);
    let [file] = &segments(&broker)[..] else { panic!("expected one segment") };
    let file = file.clone();
    (broker, file)
}

fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

#[test]
fn space_comes_back_although_another_durable_is_forgotten() {
    let mut broker = Broker::start("");
    create(&broker, "forgotten", "rare");
    create(&broker, "busy", "orders");
    for number in numbers(0..10) {
        persist_all(&broker, "rare", &[number]);
        persist_all(&broker, "orders", &vec!["x".repeat(100_000); 20]);
    }
    assert!(journal_bytes(&broker) > 20_000_000);
    assert_eq!(drain(&mut attach(&broker, "durable=busy.orders"), "orders").len(), 200);
    wait_until("the space to come back", || journal_bytes(&broker) < 100_000);
    broker.kill();
    broker.restart();
    assert_eq!(drain(&mut attach(&broker, "durable=forgotten.rare"), "rare"), numbers(0..10));
}

#[test]
fn at_max_disk_publishers_get_an_error_until_the_subscriber_drains() {
    let mut broker = Broker::start("[limits]\nmax_disk = '1MiB'");
    create(&broker, "d", "orders");
    let (mut publisher, payload) = (broker.client(), "x".repeat(50_000));
    let confirmed =
        (0..99).take_while(|_| persist(&mut publisher, "orders", &payload)["ok"] == true);
    assert_eq!(confirmed.count(), 20);
    assert_eq!(persist(&mut publisher, "orders", &payload)["error"]["code"], "disk-full");

    broker.configure("[limits]\nmax_disk = '100KiB'");
    broker.restart();
    assert_eq!(drain(&mut attach(&broker, "durable=d.orders"), "orders").len(), 20);
    persist_all(&broker, "orders", &[payload]);
}

#[test]
fn damage_is_named_kept_and_told_as_a_loss() {
    for stop in [Broker::stop, Broker::kill] {
        let (mut broker, file) = three_stored(stop);
        edit(&file, |bytes| {
            let at = memchr::memmem::find(bytes, b"second").unwrap();
            bytes[at] = b'S';
        });
        broker.restart();
        let name = file.file_name().unwrap().to_str().unwrap();
        assert!(broker.log().lines().any(|line| line.contains(name) && line.contains("offset")));
        let got = drain(&mut attach(&broker, "durable=d.orders"), "orders");
        assert_eq!(got, ["first", r#"{"event":"loss","dropped":1}"#, "third"]);
        assert_eq!(drain(&mut attach(&broker, "durable=bystander.trades"), "trades"), ["whole"]);
        broker.wait_for_log("no longer needed");
        assert!(file.exists());
    }
}

#[test]
fn a_torn_tail_is_cut_off() {
    let (mut broker, file) = three_stored(Broker::kill);
    edit(&file, |bytes| bytes.extend_from_within(12..40));
    broker.restart();
    persist_all(&broker, "orders", &["fourth"]);
    broker.restart();
    let got = drain(&mut attach(&broker, "durable=d.orders"), "orders");
    assert_eq!(got, ["first", "second", "third", "fourth"]);
}

#[test]
fn a_file_of_a_newer_format_stops_the_start_by_name() {
    let (broker, file) = three_stored(Broker::stop);
    edit(&file, |bytes| bytes[8] = 3);
    let error = Process::spawn(&mut broker.serve_command()).finish().failure();
    assert!(error.contains(file.to_str().unwrap()) && error.contains("newer"), "{error}");
}

#[test]
fn a_second_broker_is_kept_out_of_the_data_directory() {
    let (mut broker, _) = three_stored(Broker::kill);
    broker.restart();
    let error = Process::spawn(&mut broker.serve_command()).finish().failure();
    assert!(error.contains("another broker"), "{error}");
    assert_eq!(drain(&mut attach(&broker, "durable=d.orders"), "orders").len(), 3);
}

#[test]
fn a_name_never_becomes_a_path() {
    let mut broker = Broker::start("");
    let absolute = format!("{}/odd", broker.dir().display()).replace('.', "_");
    let names =
        ["odd/name", &absolute, "%2e%2e%2fodd", "odd\\\"é", "Odd", "odd", &"odd".repeat(85)];
    for name in names {
        create(&broker, name, "orders");
    }
    assert_eq!(persist(&mut broker.client(), "orders", "kept")["durables"], names.len());
    broker.restart();
    for name in names {
        assert_eq!(
            drain(&mut attach(&broker, &format!("durable={name}.orders")), "orders"),
            ["kept"]
        );
    }
    let made = tree(broker.dir());
    let is_named =
        |path: &PathBuf| path.strip_prefix(broker.dir()).unwrap().to_str().unwrap().contains("odd");
    assert!(!made.iter().any(is_named), "{made:?}");
}
