//! A node of version 0.1.0 beside a new one, as during an upgrade.
//!
//! The old node is played by a client of the bus, which writes just what that version writes.

use super::*;

const OLD: u64 = u64::MAX;

struct OldNode {
    client: Client,
    space: u32,
    connection: u64,
    beats: u64,
    sent: u64,
}

impl OldNode {
    fn beside(server: &NatsServer, new: &Broker) -> Self {
        let space = crc32fast::hash(b"default");
        let mut old = Self { client: server.client(), space, connection: 1, beats: 0, sent: 0 };
        wait_until("the old node to be heard", || {
            old.beat();
            instances(new).len() == 2
        });
        old
    }

    fn lane() -> u32 {
        crc32fast::hash(b"md.>")
    }

    fn beat(&mut self) {
        self.beats += 1;
        let instance = json!({"cluster": "md", "distributed_cache": "default", "patterns": ["md.>"],
            "health": "serving", "subjects": 0, "suspect": 0, "last_loss": null, "whole_since": 1u64 << 42});
        let beat = json!({"origin": OLD, "node": "old", "connection": self.connection,
            "number": self.beats, "lanes": ["md.>"], "sent": [[Self::lane(), self.sent]],
            "backlog": false, "leaving": false, "publishers_listen": false, "instances": [instance]});
        publish(&mut self.client, &format!("_TICKWELL.{:x}.beat", self.space), &beat.to_string());
    }

    fn publish(&mut self, subject: &str, more: &[(&str, &str)], payload: &str) {
        self.sent += 1;
        let stamp = format!("{:x} {OLD:x} {:x}={:x}", self.space, Self::lane(), self.sent);
        self.client.publish_with(
            subject,
            None,
            &[more, &[("Tickwell-Bus", &stamp)]].concat(),
            payload,
        );
    }
}

#[test]
fn its_messages_are_applied_and_its_late_ones_are_doubted() {
    let server = NatsServer::start();
    let [new] = start_nodes([(&server.url(), "")]);
    let mut old = OldNode::beside(&server, &new);
    let mut reader = new.client();
    reader.subscribe("md.X");
    // The block `NATS/1.0`, `B: 1`, `A: 2`, whose order its client library does not keep.
    let exact = ("Tickwell-Headers", "TkFUUy8xLjANCkI6IDENCkE6IDINCg0K");
    old.publish("md.X", &[("A", "2"), exact, ("B", "1")], &recap(1));
    assert_eq!(reader.message().headers, [("B".into(), "1".into()), ("A".into(), "2".into())]);
    wait_until("its image to be good", || {
        old.beat();
        old.publish("md.X", &[], &recap(1));
        new.client().request("$GET.md.X", "").header("Tickwell-Cache") == Some("ok")
    });

    // It is cut off, its feed moves here, and then it sends its backlog.
    wait_until("the old node to be silent", || instances(&new)[1]["state"] == "silent");
    publish(&mut new.client(), "md.X", &recap(3));
    old.connection += 1;
    old.publish("md.X", &[], &recap(2));
    while reader.message().json()["wBidPrice"] != 2 {}
    assert_eq!(new.client().request("$GET.md.X", "").header("Tickwell-Cache"), Some("suspect"));
    assert_eq!(counter(&new, "bus_losses"), 0);
}

#[test]
fn it_can_read_what_a_new_node_writes() {
    let server = NatsServer::start();
    let [new] = start_nodes([(&server.url(), "")]);
    let mut old = OldNode::beside(&server, &new);
    let mut feed = new.client();
    // It would take this for md.X.
    feed.publish("md.X\u{a0}", recap(1));
    assert!(feed.error().contains("ubject"));
    old.client.subscribe("md.>");
    feed.publish_with("md.X", None, &[("B", "1"), ("A", "2")], recap(1));
    let message = old.client.message();
    assert_eq!(message.header("Tickwell-Headers"), Some("TkFUUy8xLjANCkI6IDENCkE6IDINCg0K"));
    // It reads two words, and then those that have an equals sign.
    let words: Vec<_> = message.header("Tickwell-Bus").unwrap().split(' ').collect();
    assert_eq!(u32::from_str_radix(words[0], 16), Ok(old.space));
    assert!(u64::from_str_radix(words[1], 16).unwrap() > 1 << 63);
    let numbers: Vec<_> = words.iter().filter(|word| word.contains('=')).collect();
    assert_eq!(numbers, [&format!("{:x}=2", OldNode::lane())]);

    old.client.subscribe(&format!("_TICKWELL.{:x}.beat", old.space));
    let beat = old.client.message().json();
    for key in ["origin", "connection", "number"] {
        assert!(beat[key].is_u64(), "{key}");
    }
    for key in ["backlog", "leaving", "publishers_listen"] {
        assert_eq!(beat[key], false, "{key}");
    }
    assert_eq!([&beat["lanes"], &beat["sent"]], [&json!(["md.>"]), &json!([[OldNode::lane(), 2]])]);

    old.client.subscribe(&format!("_TICKWELL.{:x}.to.{OLD:x}.page", old.space));
    let request = json!({"format": 1, "origin": OLD, "serial": 7, "cluster": "md", "from": 0,
        "lanes": [OldNode::lane()], "floor": []});
    let to = format!("_TICKWELL.{:x}.to.{:x}.copy", old.space, beat["origin"].as_u64().unwrap());
    old.client.publish(&to, request.to_string());
    let piece =
        wait_for("a page", || old.client.drain().into_iter().find(|m| m.subject.ends_with("page")));
    let (head, page) = piece.payload.split_at(9);
    assert_eq!(head, [7, 0, 0, 0, 0, 0, 0, 0, 1]);
    let end = page.iter().position(|&byte| byte == b'\n').unwrap();
    let head: Value = serde_json::from_slice(&page[..end]).unwrap();
    assert_eq!(head["format"], 1);
    assert_eq!(head["answer"]["page"]["publishers"], json!([beat["origin"]]));
    assert_eq!(head["answer"]["page"]["checksum"], crc32fast::hash(&page[end + 1..]));
}
