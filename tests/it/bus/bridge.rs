//! Messages, events and recap requests, both ways.

use super::proxy::Proxy;
use super::*;

#[test]
fn messages_cross_once_and_unchanged_also_where_patterns_overlap() {
    let server = NatsServer::start();
    let settings = r#"subjects = ["md.*.x", "md.a.*", "md.a.x"]"#;
    let [a, b] = start_nodes([(&*server.url(), settings); 2]);
    let mut clients = [a.client(), b.client(), server.client()];
    clients.iter_mut().for_each(|client| _ = client.subscribe("md.>"));
    let headers = [("Z", "1"), ("A", "2"), ("Z", "3"), ("M", "4")];
    for sender in 0..3 {
        let sent = if sender == 2 { &headers[..1] } else { &headers };
        clients[sender].publish("md.b.y", "not carried");
        clients[sender].publish_with("md.a.x", Some("answer.here"), sent, "one");
        clients[sender].publish("md.b.x", "last");
        for (reader, client) in clients.iter_mut().enumerate() {
            if reader == sender {
                assert_eq!(client.message().text(), "not carried");
            }
            let mut one = client.message();
            assert_eq!((one.text(), one.reply.as_deref()), ("one", Some("answer.here")));
            if reader == 2 {
                one.headers.retain(|(name, _)| name == "Z");
                assert_eq!(one.headers[0].1, "1");
            } else {
                assert!(one.headers.iter().map(|(k, v)| (&**k, &**v)).eq(sent.iter().copied()));
            }
            let last = client.message();
            assert_eq!(last.text(), "last");
            assert!(reader == 2 || last.headers.is_empty());
        }
    }
    assert_eq!([counter(&a, "bus_losses"), counter(&b, "bus_losses")], [0, 0]);
}

#[test]
fn recap_requests_events_and_a_publishers_end_reach_the_other_node() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), ""); 2]);
    let (mut feed, mut watcher, mut reader) = (a.client(), a.client(), b.client());
    feed.subscribe("$RECAP.md.>");
    watcher.subscribe("$EVENT.suspect");
    reader.subscribe("$SUB.image.md.X");
    assert_eq!(feed.message().subject, "$RECAP.md.X");
    publish(&mut feed, "md.X", &quote(1));
    wait_for_image(&mut b.client(), "md.X", "ok", Some(1));
    drop(feed);
    let reply = wait_for_image(&mut b.client(), "md.X", "suspect", Some(1));
    assert_eq!(reply.header("Tickwell-Reason"), Some("publisher-disconnected"));
    while watcher.message().json()["node"] != "b" {}
    assert!(a.http_get("/api/v1/events").contains(r#""event":"suspect","node":"b""#));
}

#[test]
fn a_bus_that_is_down_at_start_is_retried_while_local_clients_are_served() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    proxy.cut();
    let node = start_node("a", &proxy.url(), "");
    node.wait_for_log(r#""state":"error""#);
    let (mut local, mut direct) = (node.client(), server.client());
    direct.subscribe("md.>");
    local.publish("md.X", quote(1));
    assert_eq!(local.request("$GET.md.X", "").header("Tickwell-Cache"), Some("ok"));
    proxy.mend();
    assert_eq!(direct.message().text(), quote(1));
}

#[test]
fn what_cannot_be_sent_is_bounded_and_counted() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    proxy.cut();
    let node = start_node("a", &proxy.url(), r#"subjects = ["bulk"]"#);
    let (mut local, payload) = (node.client(), "x".repeat(512 << 10));
    (0..80).for_each(|_| publish(&mut local, "bulk", &payload));
    let dropped = counter(&node, "messages_dropped");
    assert!((16..40).contains(&dropped), "{dropped}");
    proxy.mend();
    wait_until("the rest to be sent", || counter(&node, "bus_messages_out") >= 80 - dropped);
    assert_eq!(counter(&node, "bus_messages_unsent"), dropped);
}

#[test]
fn the_brokers_voice_cannot_be_forged_from_the_bus_nor_an_answer_cached() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), r#"subjects = [">"]"#); 2]);
    let (mut direct, mut reader) = (server.client(), a.client());
    direct.subscribe("md.ANSWER");
    reader.subscribe(">");
    publish(&mut direct, "md.X", &quote(1));
    direct.publish_with("md.FORGED", None, &[("Tickwell-Cache", "ok")], quote(1));
    direct.publish_with("$GET.md.X", Some("md.ANSWER"), &[], "");
    assert_eq!(direct.message().header("Tickwell-Cache"), Some("ok"));
    publish(&mut direct, "md.LAST", &quote(1));
    assert_eq!([reader.message().subject, reader.message().subject], ["md.X", "md.LAST"]);
    wait_for_image(&mut b.client(), "md.LAST", "ok", Some(1));
    assert_eq!(gather(&mut b.client(), "md", "").0.len(), 2);
    assert_eq!(counter(&a, "bus_messages_refused"), 1);
}

#[test]
fn a_vpn_joins_only_through_its_own_table_and_meets_only_its_namesakes() {
    let server = NatsServer::start();
    let url = server.url();
    let users = ["default", "desk", "alone"].map(|vpn| format!("{}vpn = {vpn:?}\n", user(vpn)));
    let users = users.concat();
    let settings = format!("[vpn.alone]\n[vpn.desk.bus]\nservers = [{url:?}]\n{users}");
    let [a, b] = ["a", "b"].map(|name| start_node(name, &url, &settings));
    let login = |node: &Broker, user| Client::login(node.nats(), user, "pw");
    for vpn in ["alone", "desk", "default"] {
        publish(&mut login(&a, vpn), &format!("md.{vpn}"), &quote(1));
    }
    for vpn in ["desk", "default"] {
        wait_for_image(&mut login(&b, vpn), &format!("md.{vpn}"), "ok", Some(1));
    }
    let images = |vpn| gather(&mut login(&b, vpn), "b", "").0.len();
    assert_eq!(["alone", "desk", "default"].map(images), [0, 1, 1]);
}

#[test]
fn it_logs_in_over_tls_and_keeps_the_password_out_of_the_log() {
    let dir = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let [cert, key] = ["cert", "key"].map(|name| dir.path().join(name).display().to_string());
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let tls = ["--tls", "--tlscert", &cert, "--tlskey", &key];
    let server = NatsServer::start_with(&[&tls[..], &["--user", "u", "--pass", "s3cr@t"]].concat());
    let trust = format!("tls_ca = {cert:?}\n");
    let [a, b] = start_nodes([
        (&server.url(), &format!("{trust}user = \"u\"\npassword = \"s3cr@t\"")),
        (&format!("nats://u:s3cr%40t@{}", server.address), &trust),
    ]);
    publish(&mut a.client(), "md.X", &quote(1));
    wait_for_image(&mut b.client(), "md.X", "ok", Some(1));
    let refused = start_node("c", &format!("nats://u:s3cr0t@{}", server.address), &trust);
    refused.wait_for_log("authorization violation");
    assert!(![a.log(), b.log(), refused.log()].concat().contains("s3cr"));
}
