//! What is written, and what happens when it cannot be.

use std::os::unix::fs::symlink;

use serde_json::json;

use super::*;
use crate::access::{exchange, http, image, login, password, proton, user};
use crate::support::{Client, Signal, wait_until};

fn desk() -> Broker {
    let ann = user("ann", "subscribe = ['md.open.>', '$QUEUE.jobs', '_INBOX.>']\npublish = []");
    Broker::start(
        &[AUDITED, &ann, &user("admin", "admin = true"), "[cache.md]\nhistory = '1h'"].concat(),
    )
}

fn of_user(lines: &[Value], user: &str) -> Vec<String> {
    let is_kept =
        |line: &&Value| line["user"] == user && !line["subject"].to_string().contains("_INBOX");
    gist(&Vec::from_iter(lines.iter().filter(is_kept).cloned()))
}

#[test]
fn each_step_of_a_connection_has_its_line_and_events_are_no_deliveries() {
    let broker = desk();
    let mut feed = login(&broker, "admin");
    feed.publish("md.open.A", image("A"));
    feed.flush();
    exchange(&mut Client::open(broker.nats()), "CONNECT {\"user\":\"ann\",\"pass\":\"guess\"}\r\n");
    let mut ann = login(&broker, "ann");
    let plain = ann.subscribe("md.>");
    ann.subscribe("$SUB.image.md.open.>");
    ann.subscribe("$SUB.ack=each.$QUEUE.jobs");
    ann.messages_until_event("end-of-images");
    for subject in ["md.open.B", "md.closed.B", "$QUEUE.jobs"] {
        feed.publish(subject, image(subject));
    }
    let delivered = std::iter::repeat_with(|| ann.message()).filter(|got| got.event().is_none());
    assert_eq!(delivered.take(3).count(), 3);
    ann.unsubscribe(&plain);
    ann.request("$GET.md.open.A", "");
    ann.request("$HISTORY.md.open.B", r#"{"last":1}"#);
    assert_eq!(exchange(&mut ann, "SUB md.closed.A 9\r\nPUB md.open.A 0\r\n\r\n").1.len(), 2);
    drop(ann);
    let lines = lines_after(&broker, 1, "logout");
    let expected = [
        "login-refused ann",
        "login ann",
        "subscribe ann md.>",
        "subscribe ann md.open.>",
        "subscribe ann $QUEUE.jobs",
        "unsubscribe ann md.> 1",
        "request ann md.open.A",
        "request ann md.open.B",
        "refused ann md.closed.A",
        "refused ann md.open.A",
        "unsubscribe ann md.open.> 2",
        "unsubscribe ann $QUEUE.jobs 1",
        "logout ann",
    ];
    assert_eq!(of_user(&lines, "ann"), expected);
    assert!(
        lines
            .iter()
            .all(|line| line["time"].as_str().unwrap().ends_with('Z') && line["format"] == 1)
    );
    let text = json!(lines).to_string();
    assert!(!text.contains("guess") && !text.contains(&password("ann")), "{text}");
}

#[test]
fn amqp_and_http_are_accounted_for() {
    let broker = desk();
    let mut receiver = proton(&broker, ("ann", &password("ann")), None, &["receive", "md.open.A"]);
    wait_until("the link", || receiver.stdout().contains("ready"));
    let mut feed = login(&broker, "admin");
    feed.publish("md.open.A", image("the end"));
    receiver.finish().success();
    lines_after(&broker, 1, "logout");
    assert_eq!(http(&broker, "ann", "GET", "/api/v1/images/md.open.A").0, 200);
    assert_eq!(http(&broker, "ann", "DELETE", "/api/v1/images/md.open.A").0, 403);
    assert_eq!(http(&broker, "admin", "DELETE", "/api/v1/images/md.open.A").0, 200);
    let lines = lines_after(&broker, 1, "admin");
    let expected = [
        "login ann",
        "subscribe ann md.open.A",
        "unsubscribe ann md.open.A 1",
        "logout ann",
        "request ann md.open.A",
        "refused ann",
    ];
    assert_eq!(of_user(&lines, "ann"), expected);
    let last = lines.last().unwrap();
    assert_eq!(
        [&last["user"], &last["action"], &last["target"]],
        ["admin", "delete-images", "md.open.A"]
    );
}

#[test]
fn a_flood_is_never_summed_up_and_a_shutdown_ends_every_subscription() {
    let mut broker = Broker::start(AUDITED);
    let mut client = broker.client();
    let commands = (0..3000).map(|n| format!("SUB md.{n} {n}\r\nPUB $EVENT.x 0\r\n\r\n"));
    assert_eq!(exchange(&mut client, &commands.collect::<String>()).1.len(), 3000);
    broker.stop();
    let lines = lines_of(&broker.dir().join("audit.jsonl"));
    let count = |event: &str| lines.iter().filter(|line| line["event"] == event).count();
    assert_eq!(["subscribe", "refused", "unsubscribe", "logout"].map(count), [3000, 3000, 3000, 1]);
}

#[test]
fn while_it_cannot_be_written_nothing_new_begins_and_delivery_goes_on() {
    let broker = Broker::start(AUDITED);
    let (mut subscriber, mut feed) = (broker.client(), broker.client());
    subscriber.subscribe("news");
    let ending = subscriber.subscribe("ending");
    feed.subscribe("$EVENT.audit");
    lines_after(&broker, 3, "subscribe");
    let (path, rotated) = (broker.dir().join("audit.jsonl"), broker.dir().join("audit.1"));
    std::fs::rename(&path, &rotated).unwrap();
    symlink("/dev/full", &path).unwrap();
    broker.signal(Signal::HUP);
    broker.wait_for_log("reloaded the settings");
    subscriber.unsubscribe(&ending);
    assert_eq!(feed.message().json()["state"], "error");
    assert_eq!(broker.metric("tickwell_audit_failing"), 1.0);

    let refusal = exchange(&mut Client::open(broker.nats()), "CONNECT {}\r\n").1;
    assert_eq!(refusal, ["Unavailable: the audit file cannot be written"]);
    assert!(
        exchange(&mut subscriber, "SUB more 9\r\n").1[0]
            .ends_with("the audit file cannot be written")
    );
    assert_eq!(http(&broker, "", "GET", "/api/v1/images/md.A").0, 503);
    feed.publish("news", "still");
    assert_eq!(subscriber.message().text(), "still");

    std::fs::remove_file(&path).unwrap();
    assert_eq!(feed.message().json()["state"], "ready");
    let _admitted = broker.client();
    let kept = ["unsubscribe ending 0", "login-refused", "refused more", "login"];
    assert_eq!(gist(&lines_after(&broker, 1, "login")), kept);
    assert_eq!((lines_of(&rotated).len(), broker.metric("tickwell_audit_failing")), (5, 0.0));
}

#[test]
fn a_file_that_cannot_be_opened_stops_the_start() {
    assert!(Broker::refusal("audit.file = 'no/such/folder/audit.jsonl'").contains("audit.file"));
}
