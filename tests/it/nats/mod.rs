//! The core NATS protocol.

mod differential;
mod leniency;

use serde_json::json;

use crate::support::{Broker, Client, Frame, wait_until};

fn subjects(client: &mut Client) -> Vec<(String, String)> {
    client.drain().into_iter().map(|message| (message.sid, message.subject)).collect()
}

#[test]
fn a_plain_subscriber_gets_each_message_byte_for_byte_and_nothing_else() {
    let broker = Broker::start("");
    let (mut subscriber, mut publisher) = (broker.client(), broker.client());
    subscriber.subscribe(">");
    let large = vec![b'\n'; 3 << 20];
    let payloads: [&[u8]; 4] =
        [b"", b"{ \"MdMsgType\" : \"QUOTE\" }", b"{\xff\r\nPING\r\n", &large];
    for payload in payloads {
        publisher.publish_with("md.X", Some("back"), &[("A", "b")], payload);
    }
    publisher.request("$GET.md.X", "");
    for payload in payloads {
        let message = subscriber.message();
        assert_eq!((message.reply.as_deref(), message.header("A")), (Some("back"), Some("b")));
        assert!(message.payload == payload);
    }
    broker.wait_for_log("Mama Logs");
    assert!(subscriber.drain().is_empty());
}

#[test]
fn a_command_may_arrive_a_byte_at_a_time() {
    let broker = Broker::start("");
    let mut client = broker.client();
    client.socket().set_nodelay(true).unwrap();
    b"sub a.*  7\r\npub\ta.b 5\r\nhello\r\n".iter().for_each(|&byte| client.send([byte]));
    let message = client.message();
    assert_eq!((&*message.sid, message.text()), ("7", "hello"));
}

#[test]
fn an_unsubscribe_counts_from_the_start() {
    let broker = Broker::start("");
    let mut client = broker.client();
    client.send("SUB a 1\r\nSUB $SUB.live.a 2\r\nPUB a 0\r\n\r\nUNSUB 1 3\r\nUNSUB 2 3\r\n");
    (0..10).for_each(|_| client.publish("a", ""));
    let got = subjects(&mut client);
    assert_eq!(["1", "2"].map(|sid| got.iter().filter(|(other, _)| other == sid).count()), [3, 3]);
    client.send("SUB b 1\r\nPUB b 0\r\n\r\nUNSUB 1\r\nPUB b 0\r\n\r\n");
    assert_eq!(subjects(&mut client), [("1".into(), "b".into())]);
}

#[test]
fn a_queue_group_shares_messages_across_patterns() {
    let broker = Broker::start("");
    let mut client = broker.client();
    client.send("SUB a.* q 1\r\nSUB a.b q 2\r\nSUB a.b other 3\r\n");
    (0..200).for_each(|_| client.publish("a.b", ""));
    let got = subjects(&mut client);
    let [one, two, other] =
        ["1", "2", "3"].map(|sid| got.iter().filter(|got| got.0 == sid).count());
    assert!(one > 0 && two > 0);
    assert_eq!((one + two, other), (200, 200));
}

#[test]
fn no_echo_hides_a_connections_own_messages_even_from_requests() {
    let broker = Broker::start("");
    let options = json!({"verbose": false, "echo": false, "headers": true, "no_responders": true});
    let (mut quiet, mut other) = (Client::connect_with(broker.nats(), options), broker.client());
    quiet.subscribe("a");
    assert_eq!(quiet.request("a", "").status, Some(503));
    other.publish("a", "theirs");
    assert_eq!(quiet.message().text(), "theirs");
}

#[test]
fn verbose_acknowledges_each_command() {
    let broker = Broker::start("");
    let mut client = Client::open(broker.nats());
    client.send("CONNECT {\"verbose\":true}\r\nSUB a 1\r\nPUB b 0\r\n\r\nUNSUB 1\r\nPING\r\n");
    (0..4).for_each(|_| assert!(matches!(client.frame(), Frame::Ok)));
    assert!(matches!(client.frame(), Frame::Pong));
}

#[test]
fn a_bad_frame_costs_only_its_own_connection() {
    let broker = Broker::start("limits.max_payload = 100");
    let mut bystander = broker.client();
    bystander.subscribe("a");
    let long = format!("SUB {} 1\r\n", "a".repeat(5000));
    let frames = [
        ("PUB a 101\r\n", "Maximum Payload Violation"),
        ("PUB a 1\r\ntoo long\r\n", "Parser Error"),
        ("HELLO\r\n", "Unknown Protocol Operation"),
        (&long, "Maximum Control Line Exceeded"),
    ];
    for (frame, error) in frames {
        let mut client = broker.client();
        client.send(format!("PUB a 2\r\nok\r\n{frame}"));
        assert!(client.error().contains(error), "{error}");
        client.wait_until_closed();
        assert_eq!(bystander.message().text(), "ok");
    }
}

#[test]
fn a_refusal_leaves_the_connection_open() {
    let broker = Broker::start("limits.max_subscriptions = 1");
    let mut client = broker.client();
    client.subscribe(">");
    let refused: [&[u8]; 5] = [
        b"PUB a..b 0\r\n\r\n",
        b"PUB a.* 0\r\n\r\n",
        b"PUB \xff 0\r\n\r\n",
        b"HPUB a 4 4\r\njunk\r\n",
        b"SUB b 99\r\n",
    ];
    for command in refused {
        client.send(command);
        assert!(client.error().contains("Permissions Violation"));
    }
    assert!(client.drain().is_empty());
}

#[test]
fn a_closed_connection_leaves_nothing_behind() {
    let broker = Broker::start("");
    let (mut watcher, mut client) = (broker.client(), broker.client());
    client.send("SUB a 1\r\nSUB $SUB.image,interval=1h.md.> 2\r\n");
    client.flush();
    let mut subscriptions =
        || watcher.request("$TICKWELL.stats", "").json()["subscriptions"].as_u64().unwrap();
    let before = subscriptions();
    drop(client);
    wait_until("its subscriptions end", || subscriptions() == before - 2);
}
