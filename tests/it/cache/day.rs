//! A trading day: `clear_at`, and subjects that are added while the broker runs.

use std::process::Command;

use serde_json::json;

use crate::support::{Broker, Client, Signal, fake_time};

const CLEARED: &str =
    "[cache.md]\nclear_at = '06:00 America/New_York'\n[cache.ref]\nsubjects = 'ref.>'";

fn publish(broker: &Broker, subject: &str) {
    let mut feed = broker.client();
    feed.publish(subject, json!({"MdMsgType": "INITIAL", "MdSeqNum": 1}).to_string());
    feed.flush();
}

fn has(client: &mut Client, subject: &str) -> bool {
    client.request(&format!("$GET.{subject}"), "").header("Tickwell-Cache") != Some("no-data")
}

/// Sets the wall clock of a broker that [`start_at`] made, which then stands still.
fn set_time(dir: &std::path::Path, utc: &str) {
    std::fs::write(dir.join("time.new"), utc).unwrap();
    std::fs::rename(dir.join("time.new"), dir.join("time")).unwrap();
}

fn start_at(utc: &str) -> Broker {
    let dir = tempfile::TempDir::new().unwrap();
    set_time(dir.path(), utc);
    let file = dir.path().join("time");
    let prepare = move |command: &mut Command| {
        fake_time(command).env("FAKETIME_TIMESTAMP_FILE", &file).env("FAKETIME_NO_CACHE", "1");
    };
    Broker::start_in(dir, CLEARED, prepare)
}

#[test]
fn the_images_go_at_the_local_hour_also_on_the_day_that_the_clocks_change() {
    let broker = start_at("2026-03-07 10:00:00");
    publish(&broker, "ref.A");
    let mut subscriber = broker.client();
    subscriber.subscribe("$SUB.image.md.>");
    subscriber.messages_until_event("end-of-images");
    let mut events = broker.client();
    events.subscribe("$EVENT.cleared");
    for six_in_new_york in ["2026-03-07 11:00:01", "2026-03-08 10:00:01"] {
        publish(&broker, "md.A");
        assert_eq!(subscriber.message().json()["MdMsgType"], "INITIAL");
        set_time(broker.dir(), six_in_new_york);
        assert_eq!(subscriber.message().json()["MdMsgType"], "DELETE");
        assert_eq!(events.message().json()["images"], 1);
    }
    assert_eq!(["md.A", "ref.A"].map(|subject| has(&mut subscriber, subject)), [false, true]);
}

#[test]
fn a_node_that_was_down_at_the_hour_starts_without_the_old_images() {
    let mut broker = start_at("2026-03-02 21:00:00");
    publish(&broker, "md.A");
    publish(&broker, "ref.A");
    for (time, is_kept) in [("2026-03-03 10:30:00", true), ("2026-03-03 11:30:00", false)] {
        broker.stop();
        set_time(broker.dir(), time);
        broker.restart();
        assert_eq!(
            ["md.A", "ref.A"].map(|subject| has(&mut broker.client(), subject)),
            [is_kept, true]
        );
    }
}

#[test]
fn sighup_applies_added_subjects_and_the_level_of_the_log() {
    let broker = Broker::start("log.level = 'error'\ncache.md.subjects = 'md.>'");
    let mut subscriber = broker.client();
    subscriber.subscribe("$SUB.image,normal.fx.>");
    subscriber.messages_until_event("end-of-images");
    publish(&broker, "fx.BEFORE");
    broker.configure("log.level = 'info'\ncache.md.subjects = ['md.>', 'fx.>']");
    broker.signal(Signal::HUP);
    broker.wait_for_log("reloaded the settings");
    publish(&broker, "fx.AFTER");
    assert_eq!(subscriber.message().subject, "fx.AFTER");
    assert_eq!(
        ["fx.BEFORE", "fx.AFTER"].map(|subject| has(&mut subscriber, subject)),
        [false, true]
    );
    assert!(!broker.log().contains("take a restart"), "{}", broker.log());
    broker.configure("save_interval = '1s'\ncache.md.subjects = ['md.>', 'fx.>']");
    broker.signal(Signal::HUP);
    broker.wait_for_log("take a restart: save_interval\n");
}
