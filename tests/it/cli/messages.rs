//! `pub`, `sub`, `get` and `bench`, and how they connect.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use super::{assert_says, feed_user, json_lines};
use crate::support::{Broker, NatsServer, Process, run, tickwell, wait_until};

const IMAGE: &str = r#"{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":1.5}"#;

fn subscriber(broker: &Broker, args: &[&str]) -> Process {
    let process = Process::spawn(&mut broker.command(&[&["sub"], args].concat()));
    wait_until("the start event", || process.stdout().contains("start"));
    process
}

#[test]
fn pub_sends_its_argument_or_its_input_as_it_is() {
    let broker = Broker::start("");
    let mut listener = broker.client();
    listener.subscribe(">");
    broker.run(&["pub", "a.b", "one", "-H", "Key: a:b"]).success();
    Process::spawn_with_input(&mut broker.command(&["pub", "a.c"]), b"\xff\r\n").finish().success();
    let heard = listener.drain();
    assert_eq!(heard.len(), 2, "{heard:?}");
    assert_eq!((heard[0].text(), heard[0].header("Key")), ("one", Some("a:b")));
    assert_eq!(heard[1].payload, b"\xff\r\n");
}

#[test]
fn pub_ends_on_a_plain_nats_server_with_or_without_a_listener() {
    let server = NatsServer::start();
    run(&["pub", "a", "unheard", "--server", &server.url()]).success();
    let mut listener = server.client();
    listener.subscribe(">");
    run(&["pub", "a", "heard", "--server", &server.url()]).success();
    assert_eq!(listener.message().text(), "heard");
}

#[test]
fn a_refused_publish_is_an_error_even_for_a_user_who_may_hear_nothing() {
    for subscribe in ["['_INBOX.>']", "[]"] {
        let broker = Broker::start(&feed_user(&format!("publish=['md.>']\nsubscribe={subscribe}")));
        let publish = |subject| {
            let mut command = broker.command(&["pub", subject, "x", "--user", "feed"]);
            Process::spawn(command.env("TICKWELL_PASSWORD", "sesame")).finish()
        };
        publish("md.A").success();
        assert_says(&publish("orders").failure(), r#"Violation for Publish to "orders""#);
    }
}

#[test]
fn a_password_is_never_printed() {
    let broker = Broker::start(&feed_user(""));
    let publish =
        |login| run(&["pub", "a", "x", "-s", &format!("nats://{login}@{}", broker.nats())]);
    publish("feed:ses%61me").success();
    let error = publish("feed:hunter2").failure();
    assert_says(&error, "refused the login");
    let mut help = tickwell();
    help.args(["pub", "--help"]).env("TICKWELL_PASSWORD", "hunter2");
    assert!(!(error + &Process::spawn(&mut help).finish().success()).contains("hunter2"));
}

#[test]
fn a_ca_file_is_needed_and_enough_for_tls() {
    let dir = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (cert, key) = (dir.path().join("cert.pem"), dir.path().join("key.pem"));
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let broker = Broker::start(&format!("[tls]\ncert = {cert:?}\nkey = {key:?}"));
    broker.run(&["pub", "a", "x", "--ca", cert.to_str().unwrap()]).success();
    assert_says(&broker.run(&["pub", "a", "x"]).failure(), "cannot connect");
    assert_says(&broker.run(&["pub", "a", "x", "--ca", "absent.pem"]).failure(), "absent.pem");
}

#[test]
fn sub_prints_images_events_and_any_payload_as_json_lines() {
    let broker = Broker::start("");
    let mut feed = broker.client();
    feed.publish("md.A", IMAGE);
    feed.flush();
    let mut late = subscriber(&broker, &["md.>", "--image", "-n", "2"]);
    let mut other = subscriber(&broker, &["x", "--live", "-n", "2"]);
    wait_until("the images", || late.stdout().contains("end-of-images"));
    feed.publish("md.A", "{\n\t\"MdMsgType\":\"QUOTE\",\r\n\"MdSeqNum\":2}");
    feed.publish("x", "a\nb");
    feed.publish("x", b"\xff");
    let mut lines = json_lines(&late.finish().success());
    let time = lines[3].as_object_mut().unwrap().remove("time").unwrap();
    assert!(time.as_str().unwrap().parse::<jiff::Timestamp>().is_ok());
    assert_eq!(lines[1]["headers"]["Tickwell-Cache"], "ok");
    assert_eq!(lines[1]["fields"]["wBidPrice"], 1.5);
    assert_eq!(lines[2], json!({"event": "end-of-images", "images": 1}));
    assert_eq!(
        lines[3],
        json!({"subject": "md.A", "fields": {"MdMsgType": "QUOTE", "MdSeqNum": 2}})
    );
    let lines = json_lines(&other.finish().success());
    assert_eq!(
        lines[1..],
        [
            json!({"subject": "x", "text": "a\nb", "time": lines[1]["time"]}),
            json!({"subject": "x", "base64": "/w==", "time": lines[2]["time"]})
        ]
    );
    assert_eq!(json_lines(&broker.run(&["sub", "md.>", "--snapshot"]).success()).len(), 3);
}

#[test]
fn sub_starts_over_after_a_restart() {
    let mut broker = Broker::start_alone();
    let screen = subscriber(&broker, &["md.>", "--image"]);
    broker.run(&["pub", "md.A", IMAGE]).success();
    broker.restart_on_same_port();
    wait_until("the saved image", || screen.stdout().contains("POSSIBLY_STALE"));
    assert_eq!(screen.stdout().matches(r#""event":"start""#).count(), 2);
    assert_says(&screen.stderr(), "lost the connection");
}

#[test]
fn sub_reports_a_refusal() {
    let broker = Broker::start("");
    let error = broker.run(&["sub", "md.>", "--image", "--durable", "d"]).failure();
    assert_says(&error, "the broker refused");
    assert_says(&broker.run(&["sub", "a", "--durable", "d.e"]).failure(), "no space, dot or comma");
    let broker = Broker::start(&feed_user("subscribe = ['md.>']"));
    let error = broker.run(&["sub", "orders", "--user", "feed", "--password", "sesame"]).failure();
    assert_says(&error, "Permissions Violation");
}

#[test]
fn sub_loses_nothing_to_a_slow_pipe_and_ends_quietly_with_it() {
    const TOTAL: usize = 100_000;
    let broker = Broker::start("");
    let mut command = broker.command(&["sub", "x", "--live", "--text"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_says(&lines.next().unwrap(), "start");
    let mut feed = broker.client();
    feed.send((0..TOTAL).map(|n| format!("PUB x 6\r\n{n:06}\r\n")).collect::<String>());
    feed.flush();
    assert!(lines.take(TOTAL).eq((0..TOTAL).map(|n| format!("x  {n:06}"))));
    // Another test's child holds a copy of the pipe until its exec, so one write may still succeed.
    wait_until("the closed pipe to be noticed", || {
        feed.publish("x", "nobody reads this");
        child.try_wait().unwrap().is_some()
    });
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
}

#[test]
fn a_durable_resumes_after_what_was_printed() {
    let broker = Broker::start("");
    subscriber(&broker, &["orders", "--durable", "desk"]).kill();
    for order in ["one", "two", "three"] {
        let confirmation = broker.run(&["pub", "orders", order, "--persistent"]).success();
        assert_eq!(json_lines(&confirmation), [json!({"ok": true, "durables": 1})]);
    }
    let take = |count| {
        let printed = broker.run(&["sub", "orders", "--durable", "desk", "-n", count]).success();
        json_lines(&printed)[1..].iter().map(|line| line["text"].clone()).collect::<Vec<_>>()
    };
    assert_eq!(take("2"), ["one", "two"]);
    assert_eq!(take("1"), ["three"]);
}

#[test]
fn get_tells_good_missing_and_suspect_by_its_status() {
    let broker = Broker::start("");
    let mut feed = broker.client();
    feed.publish("md.good.A", IMAGE);
    feed.publish("md.gap.A", IMAGE);
    feed.publish("md.gap.A", r#"{"MdMsgType":"QUOTE","MdSeqNum":7}"#);
    feed.flush();
    let get = |args: &[&str]| {
        let finished = broker.run(&[&["get"], args].concat());
        (finished.status.code().unwrap(), json_lines(&finished.stdout).len())
    };
    assert_eq!(broker.run(&["get", "md.good.A"]).success(), format!("{IMAGE}\n"));
    assert_eq!(get(&["md.absent"]), (3, 0));
    assert_eq!(get(&["md.good.A", "--max-age", "1h"]), (0, 1));
    wait_until("the image to age", || get(&["md.good.A", "--max-age", "1ms"]) == (3, 0));
    assert_eq!(get(&["md.gap.A"]), (4, 1));
    assert_eq!(get(&["md.good.*"]), (0, 1));
    assert_eq!(get(&["md.>"]), (4, 2));
    assert_eq!(get(&["md.absent.>"]), (3, 0));
    assert_eq!(get(&["md..A"]), (2, 0));
}

#[test]
fn users_text_does_not_drive_the_terminal() {
    let broker = Broker::start("");
    let mut feed = broker.client();
    let mut live = subscriber(&broker, &["md.>", "--live", "--text", "-n", "1"]);
    let image = json!({"MdMsgType": "INITIAL", "n\u{1b}[2J": "v\u{9b}2J\u{7}"}).to_string();
    feed.publish_with("md.\u{9b}A", None, &[("Key", "\u{1b}[2J")], image);
    feed.flush();
    let shown = [
        live.finish().success(),
        broker.run(&["get", "md.>", "--text"]).success(),
        broker.run(&["get", "md.>", "--json"]).success(),
        broker.run(&["cache", "list", "--text"]).success(),
    ];
    for text in shown {
        assert_says(&text, r"md.\u009bA");
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    }
}

#[test]
fn bench_counts_every_delivery() {
    let broker = Broker::start("");
    let report = broker.run(&["bench", "-n", "10000", "--subs", "3", "--subjects", "7"]).success();
    assert_eq!(json_lines(&report)[0]["delivered"], 30_000);
}

#[test]
fn bench_fails_when_the_broker_goes() {
    let mut broker = Broker::start("");
    let mut listener = broker.client();
    listener.subscribe("bench.>");
    let mut bench = Process::spawn(&mut broker.command(&["bench", "--rate", "100"]));
    listener.message();
    broker.kill();
    assert_says(&bench.finish().failure(), "lost the connection");
}
