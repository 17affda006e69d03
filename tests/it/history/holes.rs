//! What history says when it lacks something.

use std::path::PathBuf;

use super::*;
use crate::support::{PERSISTENT, wait_until};

fn files(broker: &Broker) -> Vec<PathBuf> {
    let all = std::fs::read_dir(broker.data_dir().join("history/md"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let mut segments = Vec::from_iter(all.filter(|path| path.extension().is_some()));
    segments.sort();
    segments
}

/// Text that does not compress.
fn noise(len: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(len).collect()
}

#[test]
fn a_clean_restart_is_no_hole_and_its_marks_are_told() {
    let mut broker = Broker::start(KEEPS);
    let from = option(&now(&mut broker.client()));
    let feed = &mut broker.client();
    (1..=2).for_each(|seq| quote(feed, "md.X", seq));
    feed.flush();
    broker.restart();
    let client = &mut broker.client();
    quote(client, "md.X", 3);
    assert_eq!(outline(&history(client, "md.X", json!({}))), "1 2 suspect 3 ok end-of-history");
    let (_, past) = replay(&broker, &format!("image,from={from}.md.X"), "live");
    assert_eq!(outline(&past), "start end-of-images 1 2 suspect 3 ok live");
    broker.run(&["export", "md.>", broker.dir().join("all.jsonl").to_str().unwrap()]).success();
}

#[test]
fn a_crash_is_a_hole_that_every_answer_across_it_reports() {
    let mut broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    let from = now(client);
    let before = broker.metric("tickwell_history_bytes");
    send(client, "md.X", "INITIAL", 1, json!({"text": noise(2000)}));
    wait_until("it to be written", || broker.metric("tickwell_history_bytes") > before + 1000.0);
    broker.kill();
    broker.restart();
    let client = &mut broker.client();
    send(client, "md.X", "RECAP", 7, json!({}));

    let answer = history(client, "md.X", json!({"from": from}));
    assert_eq!(outline(&answer), "1 history-gap 7 end-of-history");
    let gap = answer[1].json();
    let [start, end] = ["from", "to"].map(|key| gap[key].as_str().unwrap());
    assert!(
        answer[0].header("Tickwell-Time") <= Some(start)
            && Some(end) < answer[2].header("Tickwell-Time")
    );
    let within = jiff::Timestamp::from_microsecond(
        end.parse::<jiff::Timestamp>().unwrap().as_microsecond() - 1,
    );
    assert_eq!(outline(&[at(client, "md.X", &within.unwrap().to_string())]), "no-history");
    assert_eq!(outline(&history(client, "md.X", json!({"last": 1}))), "7 end-of-history");
    let (_, past) = replay(&broker, &format!("image,from={}.md.X", option(&from)), "live");
    assert_eq!(outline(&past), "start end-of-images 1 history-gap start end-of-images 7 live");

    let file = broker.dir().join("all.jsonl");
    assert!(
        broker
            .run(&["export", "md.X", file.to_str().unwrap()])
            .failure()
            .contains("warning: history has a gap")
    );
    assert_eq!(std::fs::read_to_string(file).unwrap().lines().count(), 3);
}

#[test]
fn a_run_with_history_off_is_a_hole() {
    let mut broker = Broker::start(KEEPS);
    for settings in ["", KEEPS] {
        broker.configure(settings);
        broker.restart();
    }
    assert_eq!(
        outline(&history(&mut broker.client(), "md.X", json!({}))),
        "history-gap end-of-history"
    );
}

#[test]
fn a_damaged_block_is_a_hole() {
    let mut broker = Broker::start(KEEPS);
    let client = &mut broker.client();
    let from = option(&now(client));
    (1..=60).for_each(|seq| send(client, "md.X", "RECAP", seq, json!({"text": noise(10_000)})));
    let last = now(client);
    broker.stop();
    let mut bytes = std::fs::read(&files(&broker)[0]).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(&files(&broker)[0], bytes).unwrap();
    broker.restart();
    let client = &mut broker.client();
    let told = outline(&history(client, "md.X", json!({})));
    assert!(
        told.starts_with("1 2 3") && told.contains("history-gap") && told.contains("59 60"),
        "{told}"
    );
    let image = outline(&[at(client, "md.X", &last)]);
    assert!(image == "no-history" || image == "60", "{image}");
    let told = outline(&replay(&broker, &format!("image,from={from}.md.X"), "live").1);
    assert!(told.contains("history-gap start 60 end-of-images"), "{told}");
}

#[test]
fn past_its_limit_the_oldest_goes() {
    let broker = Broker::start(&format!("{KEEPS}history_max_disk = '2MiB'"));
    let client = &mut broker.client();
    let first = now(client);
    for seq in 1..=600 {
        send(client, "md.X", "RECAP", seq, json!({"text": noise(10_000)}));
    }
    wait_until("the oldest to go", || outline(&[at(client, "md.clock", &first)]) == "no-history");
    let bytes: u64 =
        files(&broker).iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
    assert!(bytes <= 2 << 20);
    assert_eq!(outline(&history(client, "md.X", json!({"last": 2}))), "599 600 end-of-history");
}

#[test]
fn it_gives_way_to_the_journal_and_says_so() {
    let broker = Broker::start(&format!("limits.max_disk = '4MiB'\n{KEEPS}"));
    let client = &mut broker.client();
    let from = option(&now(client));
    (1..=100).for_each(|seq| send(client, "md.X", "RECAP", seq, json!({"text": noise(10_000)})));
    let mut slow = broker.client();
    slow.subscribe(&format!("$SUB.image,from={from},window=1.md.X"));
    slow.messages_until_event("end-of-images");
    for _ in 0..68 {
        assert_eq!(
            client.request_with("$QUEUE.jobs", PERSISTENT, noise(50_000)).json()["ok"],
            true
        );
    }
    wait_until("history to stop", || broker.metric("tickwell_history_stopped") == 1.0);
    broker.wait_for_log("history: ");
    send(client, "md.X", "RECAP", 101, json!({}));
    client.flush();
    let mut told = Vec::new();
    while !outline(&told).ends_with("101") {
        let message = told.push_mut(slow.message());
        message.reply.iter().for_each(|reply| slow.publish(reply, ""));
    }
    assert!(outline(&told).ends_with("history-gap live start 101"), "{}", outline(&told));

    broker.run(&["durable", "delete", "$QUEUE.jobs"]).success();
    wait_until("history to go on", || outline(&[at(client, "md.X", "-0s")]) == "101");
}

#[test]
fn format_1_opens() {
    let folder = tempfile::TempDir::new().unwrap();
    let copy = std::process::Command::new("cp")
        .arg("-r")
        .arg(crate::support::repository("tests/fixtures/data-with-history-1"))
        .arg(folder.path().join("data"))
        .status();
    assert!(copy.unwrap().success());
    let broker = Broker::start_in(folder, "[cache.md]\nhistory = '10years'", |_| {});
    let client = &mut broker.client();
    let all = history(client, "md.B", json!({}));
    assert_eq!(outline(&all), "1 2 suspect 4 5 ok suspect end-of-history");
    let book = at(client, "md.B", all[1].header("Tickwell-Time").unwrap()).json();
    assert_eq!(book["wPriceLevels"][0]["wPlSize"], 7);
}
