//! `replay`.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use super::{assert_says, feed_user};
use crate::support::{Broker, Finished, Process, repository, wait_until};

fn feed(lines: usize) -> String {
    (0..lines)
        .map(|n| format!("{{\"subject\":\"x.{n}\",\"fields\":{{ \"n\":{n}.50 }}}}\n"))
        .collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn replay(broker: &Broker, name: &str, content: &[u8], flags: &[&str]) -> Finished {
    let path = broker.dir().join(name);
    std::fs::write(&path, content).unwrap();
    broker.run(&[&["replay", path.to_str().unwrap()], flags].concat())
}

#[test]
fn the_broker_has_every_byte_when_it_exits() {
    let broker = Broker::start("");
    let mut listener = broker.client();
    listener.subscribe(">");
    for content in [feed(5000).into_bytes(), gzip(&feed(5000))] {
        replay(&broker, "feed", &content, &[]).success();
        let heard = listener.drain();
        assert_eq!(heard.len(), 5000);
        for (n, message) in heard.iter().enumerate() {
            assert_eq!(message.subject, format!("x.{n}"));
            assert_eq!(message.text(), format!("{{ \"n\":{n}.50 }}"));
        }
    }
}

#[test]
fn whatever_sub_prints_is_replayed_byte_for_byte() {
    let broker = Broker::start("limits.max_payload = '64KiB'");
    let escaped_at_length = vec![1; 60_000];
    let payloads: [&[u8]; 6] =
        [b"{\"n\":1.50}", b"two\r\nlines", b"", b"[1]", b"Q\0\xff", &escaped_at_length];
    let mut recorder = Process::spawn(&mut broker.command(&["sub", "x", "--live", "-n", "6"]));
    wait_until("the subscription", || recorder.stdout().contains("start"));
    let mut client = broker.client();
    for payload in payloads {
        client.publish("x", payload);
    }
    let recording = recorder.finish().success();
    client.subscribe("x");
    replay(&broker, "recording", recording.as_bytes(), &[]).success();
    let heard = client.drain();
    assert_eq!(Vec::from_iter(heard.iter().map(|message| &message.payload[..])), payloads);
}

#[test]
fn a_bad_line_stops_it_after_the_good_ones() {
    let broker = Broker::start("");
    let mut listener = broker.client();
    listener.subscribe(">");
    let error =
        replay(&broker, "bad.jsonl", (feed(2) + "oops\n" + &feed(1)).as_bytes(), &[]).failure();
    assert_says(&error, "stopped after 2 messages");
    assert_says(&error, "bad.jsonl: line 3: expected");
    assert_eq!(listener.drain().len(), 2);
}

#[test]
fn a_cut_archive_and_an_absent_file_are_errors() {
    let broker = Broker::start("");
    let whole = gzip(&feed(100));
    assert_says(&replay(&broker, "cut.gz", &whole[..whole.len() - 4], &[]).failure(), "cut.gz");
    assert_says(&broker.run(&["replay", "absent.jsonl"]).failure(), "absent.jsonl");
}

#[test]
fn a_refused_last_line_is_an_error() {
    let broker = Broker::start(&feed_user("publish = ['x.>']"));
    let content = feed(100) + r#"{"subject":"y","fields":{}}"#;
    let login = ["--user", "feed", "--password", "sesame"];
    assert_says(&replay(&broker, "feed", content.as_bytes(), &login).failure(), r#"to "y""#);
}

#[test]
fn a_rate_holds_it_back_and_a_lost_broker_is_an_error() {
    let mut broker = Broker::start("");
    let mut listener = broker.client();
    listener.subscribe(">");
    let mut command = broker.command(&["replay", "-", "--rate", "10"]);
    let mut slow = Process::spawn_with_input(&mut command, feed(2000).as_bytes());
    assert_eq!([listener.message().subject, listener.message().subject], ["x.0", "x.1"]);
    assert!(listener.drain().len() < 1000);
    broker.kill();
    assert_says(&slow.finish().failure(), "lost the connection");
}

#[test]
fn a_capture_fills_the_cache() {
    let broker = Broker::start("[cache.test]\nsubjects = ['TEST.>']");
    let capture = std::fs::read(repository("tests/cases/openmama/sample.mplay")).unwrap();
    let mut listener = broker.client();
    listener.subscribe("TEST.>");
    for name in ["SAMPLE.MPLAY", "0955021226.playback", "capture"] {
        replay(&broker, name, &capture, &[]).success();
        assert_eq!(listener.drain().len(), 300);
    }
    Process::spawn_with_input(&mut broker.command(&["replay", "-"]), &capture).finish().success();
    assert_eq!(listener.drain().len(), 300);
    assert_eq!(broker.run(&["get", "TEST.>"]).stdout.lines().count(), 3);
    let error = replay(&broker, "cut.mplay", &capture[..capture.len() - 1], &[]).failure();
    assert_says(&error, "record 300");
}

#[test]
fn what_a_recording_doubts_is_suspect_where_it_is_replayed() {
    let message = |subject: &str, kind: &str| {
        format!(r#"{{"subject":"md.{subject}","fields":{{"MdMsgType":"{kind}"}},"time":1}}"#)
    };
    let event =
        |subject: &str, kind: &str| format!(r#"{{"event":"{kind}","subject":"md.{subject}"}}"#);
    let lines = [
        message("before-a-gap", "INITIAL"),
        message("mended", "INITIAL"),
        r#"{"event":"history-gap"}"#.into(),
        message("good", "INITIAL"),
        message("not-applied", "INITIAL"),
        event("not-applied", "suspect"),
        event("mended", "suspect"),
        message("mended", "RECAP"),
        event("mended", "ok"),
        event("doubted-image", "suspect"),
        message("doubted-image", "INITIAL"),
    ];
    let broker = Broker::start("");
    replay(&broker, "doubts", lines.join("\n").as_bytes(), &["--speed", "1"]).success();
    let state =
        |subject: &str| broker.run(&["get", &format!("md.{subject}")]).status.code().unwrap();
    assert_eq!(["good", "mended"].map(state), [0, 0]);
    assert_eq!(["before-a-gap", "not-applied", "doubted-image"].map(state), [4, 4, 4]);
}

#[test]
fn a_recording_of_binary_messages_keeps_its_doubts_too() {
    let broker = Broker::start("");
    let image = r#"{"subject":"md.X","fields":{"MdMsgType":"INITIAL","wBidPrice":1.5}}"#;
    replay(&broker, "image", image.as_bytes(), &[]).success();
    for format in ["qpidmsg", "omnm"] {
        let recorded = broker.run(&["sub", "md.X", "--snapshot", "--format", format]).success();
        let good = recorded.replace("md.X", &format!("md.{format}"));
        assert!(!good.contains(r#""fields""#), "{good}");
        let doubted = format!("{good}{{\"event\":\"suspect\",\"subject\":\"md.{format}\"}}");
        for (lines, state) in [(good, 0), (doubted, 4)] {
            replay(&broker, "binary", lines.as_bytes(), &[]).success();
            assert_eq!(broker.run(&["get", &format!("md.{format}")]).status.code(), Some(state));
        }
    }
}
