//! `stats`, `cache` and `durable`.

use serde_json::{Value, json};

use super::{assert_says, feed_user, json_lines};
use crate::support::{Broker, wait_for};

#[track_caller]
fn answer(broker: &Broker, args: &[&str]) -> Value {
    serde_json::from_str(&broker.run(args).success()).unwrap()
}

fn with_images(count: usize) -> Broker {
    let broker = Broker::start("name = 'one'");
    let mut feed = broker.client();
    for n in 0..count {
        let image = json!({"MdMsgType": "INITIAL", "MdSeqNum": 1, "wBidSize": n});
        feed.publish(&format!("md.{}.{n:05}", n % 2), image.to_string());
    }
    feed.flush();
    broker
}

#[test]
fn stats_shows_a_stalled_session_and_the_pools() {
    let broker = Broker::start("flow.max_connection_buffer_size = '16KiB'");
    let mut stalled = broker.client();
    stalled.subscribe("$SUB.window=1.md.>");
    let mut feed = broker.client();
    for _ in 0..2000 {
        feed.publish("md.A", json!({"MdMsgType": "INITIAL", "wBidSize": 1}).to_string());
    }
    feed.flush();
    let stats = wait_for("a disk queue", || {
        let all = answer(&broker, &["stats"]);
        (all["stats"]["counters"]["messages_spilled"] != 0).then_some(all)
    });
    assert_ne!(stats["sessions"][0]["disk_bytes"], 0);
    assert_eq!(stats["sessions"][0]["subscription"], "$SUB.window=1.md.>");
    assert_eq!(stats["pools"]["pools"][0]["images"], 1);
    let text = broker.run(&["stats", "--text"]).success();
    for part in ["(1 slow)", "$SUB.window=1.md.>", "buffer_sizes = [", "messages_spilled"] {
        assert_says(&text, part);
    }
}

#[test]
fn the_cache_is_listed_past_one_page_and_deleted_by_pattern() {
    let broker = with_images(10_050);
    let listed = json_lines(&broker.run(&["cache", "list"]).success());
    assert_eq!(listed.len(), 10_050);
    assert!(listed.is_sorted_by(|a, b| a["subject"].as_str() < b["subject"].as_str()));
    assert_eq!(answer(&broker, &["cache", "delete", "md.1.*"]), json!({"deleted": 5025}));
    assert_eq!(broker.run(&["cache", "list", "md.1.*"]).success(), "");
    assert_eq!(answer(&broker, &["cache", "status"])[0]["subjects"], 5025);
    assert_says(&broker.run(&["cache", "status", "--text"]).success(), "5,025");
}

#[test]
fn a_backup_restores_on_another_broker_and_a_damaged_one_changes_nothing() {
    let (source, target) = (with_images(10_000), with_images(1));
    let path = source.dir().join("backup");
    let file = path.to_str().unwrap();
    assert_eq!(answer(&source, &["cache", "backup", file]), json!({"images": 10_000}));
    let whole = std::fs::read(file).unwrap();

    std::fs::write(file, &whole[..whole.len() - 1]).unwrap();
    assert_says(&target.run(&["cache", "restore", file]).failure(), "damaged or cut short");
    assert_eq!(target.run(&["cache", "list"]).success().lines().count(), 1);

    std::fs::write(file, whole).unwrap();
    assert_eq!(
        answer(&target, &["cache", "restore", file]),
        json!({"restored": 9999, "skipped": 1})
    );
    assert_eq!(target.run(&["cache", "list", "--suspect"]).success().lines().count(), 9999);
    let restored = target.run(&["get", "md.1.09999"]);
    assert_eq!(restored.status.code(), Some(4));
    assert_eq!(json_lines(&restored.stdout)[0]["wBidSize"], 9999);
}

#[test]
fn deleting_images_takes_an_admin() {
    let broker = Broker::start(&feed_user(""));
    let refused = broker.run(&["cache", "delete", ">", "--user", "feed", "--password", "sesame"]);
    assert_says(&refused.failure(), "not-permitted");
}

#[test]
fn a_durable_is_listed_and_deleted() {
    let broker = Broker::start("");
    let mut desk = broker.client();
    desk.subscribe("$SUB.durable=desk.orders.>");
    desk.messages_until_event("start");
    broker.run(&["pub", "orders.1", "buy", "--persistent"]).success();
    let listed = &answer(&broker, &["durable"])[0];
    assert_eq!(
        json!([listed["name"], listed["backlog"], listed["connected"]]),
        json!(["desk", 1, true])
    );
    assert_says(&broker.run(&["durable", "list", "--text"]).success(), "orders.>");
    broker.run(&["durable", "delete", "desk"]).success();
    assert_eq!(answer(&broker, &["durable", "list"]), json!([]));
    assert_says(&broker.run(&["durable", "delete", "desk"]).failure(), "not-found");
}
