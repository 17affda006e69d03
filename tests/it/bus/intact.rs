//! What a node accepts crosses intact, and no message on the bus costs more than its own subject.

use super::*;

const WITH_INBOXES: &str = r#"subjects = ["md.>", "_INBOX.>"]"#;

/// Two nodes that both hold md.S1 and md.S2 at the price 1.
fn start_filled(server: &NatsServer, settings: &str) -> [Broker; 2] {
    let nodes = start_nodes([(&*server.url(), settings); 2]);
    for subject in ["md.S1", "md.S2"] {
        publish(&mut nodes[0].client(), subject, &quote(1));
    }
    wait_for_image(&mut nodes[1].client(), "md.S2", "ok", Some(1));
    nodes
}

/// Once all that `through` has published has arrived, md.S1 is as it was, and nothing was lost.
#[track_caller]
fn assert_unharmed(nodes: &[Broker], through: &mut Client) {
    publish(through, "md.END", &quote(1));
    for node in nodes {
        wait_for_image(&mut node.client(), "md.END", "ok", Some(1));
        let reply = node.client().request("$GET.md.S1", "");
        assert_eq!(reply.header("Tickwell-Cache"), Some("ok"));
        assert_eq!(reply.json()["wBidPrice"], 1);
        assert_eq!(counter(node, "bus_losses"), 0);
    }
}

#[test]
fn unicode_white_space_is_part_of_a_subject() {
    let server = NatsServer::start();
    let nodes = start_filled(&server, "");
    let mut feed = nodes[0].client();
    for subject in ["md.S1\u{a0}", "md.S1\u{2003}x", "md.\u{85}S1", "md.S1\u{3000}"] {
        publish(&mut feed, subject, &recap(7));
        wait_for_image(&mut nodes[1].client(), subject, "ok", Some(7));
    }
    assert_unharmed(&nodes, &mut feed);
}

#[test]
fn what_jetstream_delivers_again_is_not_applied_again() {
    for settings in [WITH_INBOXES, r#"subjects = [">"]"#] {
        let store = tempfile::tempdir().unwrap();
        let server = NatsServer::start_with(&["-js", "-sd", store.path().to_str().unwrap()]);
        let mut reader = server.client();
        let stream = json!({"name": "S", "subjects": ["md.>"], "storage": "memory"});
        assert!(
            reader.request("$JS.API.STREAM.CREATE.S", stream.to_string()).json()["error"].is_null()
        );
        let nodes = start_nodes([(&*server.url(), settings); 2]);
        publish(&mut reader, "md.S1", &recap(8));
        wait_for_image(&mut nodes[0].client(), "md.S1", "ok", Some(8));
        publish(&mut nodes[0].client(), "md.S1", &recap(9));
        wait_for_image(&mut nodes[1].client(), "md.S1", "ok", Some(9));
        publish(&mut nodes[0].client(), "md.S1", &recap(1));
        let consumer =
            json!({"stream_name": "S", "config": {"durable_name": "c", "ack_policy": "explicit"}});
        assert!(reader.request("$JS.API.CONSUMER.DURABLE.CREATE.S.c", consumer.to_string()).json()["error"].is_null());
        reader.subscribe("_INBOX.old");
        reader.publish_with("$JS.API.CONSUMER.MSG.NEXT.S.c", Some("_INBOX.old"), &[], "2");
        assert_eq!([(); 2].map(|()| reader.message().json()["wBidPrice"].clone()), [8, 9]);
        nodes.iter().for_each(|n| wait_until("both", || counter(n, "bus_messages_refused") == 2));
        assert_unharmed(&nodes, &mut nodes[0].client());
    }
}

#[test]
fn a_reply_that_repeats_its_requests_headers_reaches_every_node() {
    let server = NatsServer::start();
    let nodes = start_filled(&server, WITH_INBOXES);
    let mut responder = server.client();
    responder.subscribe("md.ask");
    let mut listeners = nodes.each_ref().map(Broker::client);
    listeners.iter_mut().for_each(|listener| _ = listener.subscribe("*.answer"));
    for reply in ["_INBOX.answer", "md.answer"] {
        listeners[0].publish_with("md.ask", Some(reply), &[("Trace", "1")], "question");
        let request = responder.message();
        let headers: Vec<_> = request.headers.iter().map(|(k, v)| (&**k, &**v)).collect();
        responder.publish_with(reply, None, &headers, "answer");
        for listener in &mut listeners {
            let answer = listener.message();
            assert_eq!(
                (answer.text(), &answer.headers[..]),
                ("answer", &[("Trace".into(), "1".into())][..])
            );
        }
    }
    assert_unharmed(&nodes, &mut responder);
}

#[test]
fn a_message_that_cannot_be_read_costs_only_its_subject() {
    let server = NatsServer::start();
    let nodes = start_filled(&server, "[limits]\nmax_payload = \"64KiB\"");
    let mut direct = server.client();
    let large = "x".repeat(100_000);
    let cases: [(&[u8], &str); 5] = [
        (b"NATS/1.0\r\nDesk: Z\xfcrich\r\n\r\n", &quote(2)),
        (b"not a header block", &quote(2)),
        (b"NATS/1.0\r\nTickwell-Bus: nonsense\r\n\r\n", &quote(2)),
        (b"NATS/1.0\r\nTickwell-Cache: ok\r\n\r\n", &quote(2)),
        (b"NATS/1.0\r\nA: b\r\n\r\n", &large),
    ];
    for (price, (headers, payload)) in (10..).zip(cases) {
        publish(&mut direct, "md.S2", &recap(price));
        nodes
            .iter()
            .for_each(|n| drop(wait_for_image(&mut n.client(), "md.S2", "ok", Some(price))));
        let line = format!("HPUB md.S2 {} {}\r\n", headers.len(), headers.len() + payload.len());
        direct.send([line.as_bytes(), headers, payload.as_bytes(), b"\r\n"].concat());
        nodes
            .iter()
            .for_each(|n| drop(wait_for_image(&mut n.client(), "md.S2", "suspect", Some(price))));
    }
    direct.send(b"PUB md.S1\xfc 2\r\n{}\r\n");
    assert_unharmed(&nodes, &mut direct);
    assert_eq!(counter(&nodes[0], "bus_messages_refused"), 6);
}

#[test]
fn a_message_that_the_bus_would_not_carry_is_refused_to_its_publisher() {
    let server = NatsServer::start();
    let nodes = start_filled(&server, "[cache.md]\nstop_on_lost_message = false");
    let mut feed = nodes[0].client();
    let image =
        |len| json!({"MdMsgType": "RECAP", "wBidPrice": 2, "text": "x".repeat(len)}).to_string();
    feed.publish("md.S2", image(1_500_000));
    assert!(feed.error().contains("bus_max_payload"));
    nodes.iter().for_each(|n| drop(wait_for_image(&mut n.client(), "md.S2", "suspect", Some(1))));
    // A node's own header needs room too.
    feed.publish("md.S2", "x".repeat(1 << 20));
    assert!(feed.error().contains("bus_max_payload"));
    feed.publish_with("md.S2", Some("$JS.ACK.x"), &[], recap(3));
    feed.error();
    let persistent = [("Delivery-Mode", "persistent")];
    assert_eq!(
        feed.request_with("md.S2", &persistent, image(1_500_000)).json()["error"]["code"],
        "limit"
    );
    assert!(feed.error().contains("bus_max_payload"));
    publish(&mut feed, "md.S2", &image(1_040_000));
    wait_for_image(&mut nodes[1].client(), "md.S2", "ok", Some(2));
    assert_unharmed(&nodes, &mut feed);
}

#[test]
fn a_node_whose_subscription_is_denied_calls_nothing_good_until_it_is_granted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let allow = |rights: &str| {
        let users = format!(
            "{{user: a, password: p}}, {{user: b, password: p, permissions: {{{rights}}}}}"
        );
        std::fs::write(&file, format!("authorization {{ users = [{users}] }}")).unwrap();
    };
    allow("");
    let server = NatsServer::start_with(&["-c", file.path().to_str().unwrap()]);
    let url = |user| format!("nats://{user}:p@{}", server.address);
    let [a, b] = start_nodes([(&url("a"), ""), (&url("b"), "")]);
    publish(&mut a.client(), "md.X", &recap(1));
    wait_for_image(&mut b.client(), "md.X", "ok", Some(1));
    allow(r#"subscribe: {deny: ["md.>"]}"#);
    server.process.signal(crate::support::Signal::HUP);
    wait_for_image(&mut b.client(), "md.X", "suspect", Some(1));
    assert_eq!(instances(&b)[1]["state"], "stopped");
    // It would not hear of a later image, so not even its own publisher's is good.
    let mut own = b.client();
    own.publish("md.X", recap(2));
    assert_eq!(own.request("$GET.md.X", "").header("Tickwell-Cache"), Some("suspect"));
    wait_for_image(&mut a.client(), "md.X", "ok", Some(2));
    publish(&mut a.client(), "md.X", &recap(3));
    allow("");
    server.process.signal(crate::support::Signal::HUP);
    wait_for_image(&mut b.client(), "md.X", "ok", Some(3));
}
