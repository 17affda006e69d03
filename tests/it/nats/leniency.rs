//! What stock clients rely on nats-server to say or to put up with.

use serde_json::json;

use super::subjects;
use crate::support::{Broker, Client, Frame};

#[test]
fn info_has_every_field_of_the_protocols_page() {
    let broker = Broker::start("name = 'ny'");
    let (_other, mut client) = (broker.client(), broker.client());
    let id = client.info["client_id"].clone();
    let expected = json!({
        "server_id": "ny", "server_name": "ny", "version": env!("CARGO_PKG_VERSION"), "proto": 1,
        "go": "rust", "host": "127.0.0.1", "port": broker.nats().port(), "headers": true,
        "max_payload": 8 << 20, "client_id": id, "client_ip": "127.0.0.1",
        "auth_required": false, "tls_required": false,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&client.info[key], value, "{key}");
    }
    client.subscribe("a");
    assert_eq!(client.request("$TICKWELL.sessions", "").json()[0]["connection"], id);
}

#[test]
fn an_acknowledgement_may_echo_the_brokers_headers() {
    let broker = Broker::start("");
    let mut client = broker.client();
    for subject in ["md.A", "md.B", "md.C"] {
        client.publish(subject, r#"{"MdMsgType":"INITIAL"}"#);
    }
    client.subscribe("$SUB.image,window=1.md.>");
    client.messages_until_event("start");
    for _ in 0..3 {
        let image = client.message();
        let echoed = [("Tickwell-Cache", "ok"), ("Delivery-Mode", "persistent")];
        client.publish_with(&image.reply.unwrap(), None, &echoed, "");
    }
    assert_eq!(client.message().event().as_deref(), Some("end-of-images"));
}

#[test]
fn a_refused_queue_subscription_names_its_queue() {
    let broker = Broker::start("no_auth_user = 'guest'\nusers.guest.deny = ['a']");
    let mut client = broker.client();
    client.send("SUB a q 1\r\n");
    assert_eq!(client.error(), r#"Permissions Violation for Subscription to "a" using queue "q""#);
}

#[test]
fn a_connect_counts_wherever_it_comes() {
    let connect = r#"CONNECT {"verbose":false,"echo":false,"headers":true,"no_responders":true}"#;
    for before in ["", "PING\r\n", "CONNECT {\"verbose\":false}\r\nPUB b 0\r\n\r\n"] {
        // On the same broker, the client before might still count as a responder.
        let broker = Broker::start("");
        let mut client = Client::open(broker.nats());
        client.send(format!("{before}{connect}\r\nSUB a 1\r\nSUB back 2\r\nPUB a back 0\r\n\r\n"));
        let first = std::iter::repeat_with(|| client.frame()).find(|frame| *frame != Frame::Pong);
        let Some(Frame::Message(first)) = first else { panic!("{first:?} after {before:?}") };
        assert_eq!((&*first.sid, first.status), ("2", Some(503)), "after {before:?}");
    }
}

#[test]
fn what_nats_server_puts_up_with_closes_no_connection() {
    let broker = Broker::start("");
    let mut client = Client::open(broker.nats());
    client.send("CONNECT {\"echo\":null,\"verbose\":true,\"verbose\":false,\"Headers\":true}\r\n");
    client.send("+OK\r\nINFO {}\r\nSUB a 1\r\nSUB a 2\r\nUNSUB 1 -1\r\n");
    client.publish_with("a", None, &[("K", "v")], "");
    let Frame::Message(message) = client.frame() else { panic!("no message") };
    assert_eq!((&*message.sid, message.header("K")), ("2", Some("v")));
    assert_eq!(client.drain(), []);
}

#[test]
fn a_subscription_that_has_had_its_count_stays_ended() {
    let broker = Broker::start("");
    let mut client = broker.client();
    client.send("SUB a 1\r\nUNSUB 1 1\r\nPUB a 0\r\n\r\nUNSUB 1 3\r\nPUB a 0\r\n\r\n");
    assert_eq!(subjects(&mut client), [("1".into(), "a".into())]);
}

#[test]
fn a_request_behind_a_members_last_one_finds_no_responders() {
    let broker = Broker::start("");
    let mut client = broker.client();
    client.send("SUB back 1\r\nSUB a q 2\r\nUNSUB 2 1\r\nPUB a back 0\r\n\r\nPUB a back 0\r\n\r\n");
    let got: Vec<_> = client.drain().into_iter().map(|got| (got.sid, got.status)).collect();
    assert_eq!(got, [("2".into(), None), ("1".into(), Some(503))]);
}

#[test]
fn a_command_that_is_held_up_publishes_nothing_of_its_own() {
    let flow = "max_connection_buffer_size = 1, max_persistent_store_size = 4096";
    let broker = Broker::start(&format!("flow = {{ {flow}, max_publisher_block_time = '3s' }}"));
    let (mut stalled, mut listener) = (broker.client(), broker.client());
    stalled.subscribe("$SUB.window=1.a");
    listener.publish("a", "fills the window");
    listener.subscribe(">");
    broker.run(&["pub", "a", &"x".repeat(4000)]).success();
    assert!(broker.metric("tickwell_publisher_wait_seconds_total") > 2.0);
    assert_eq!(subjects(&mut listener), [("1".into(), "a".into())]);
}
