//! Messages lost on the bus.

use super::proxy::Proxy;
use super::*;
use crate::support::Signal;

const KEEP_ANSWERING: &str = "[cache.md]\nstop_on_lost_message = false";

/// Publishes an image of md.X through `from`, and waits until `to` has it.
fn feed(from: &Broker, to: &Broker) -> Client {
    let (mut feed, mut reader) = (from.client(), to.client());
    reader.subscribe("md.X");
    publish(&mut feed, "md.X", &quote(1));
    // A `$GET` ahead of the image would send a recap request of its own across the bus.
    reader.message();
    wait_for_image(&mut to.client(), "md.X", "ok", Some(1));
    feed
}

#[test]
fn a_node_that_is_cut_off_tells_its_subscribers_then_mends_them_from_a_peer() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    let [a, b] = start_nodes([(&server.url(), ""), (&proxy.url(), "")]);
    let (mut feed, mut reader) = (feed(&a, &b), b.client());
    reader.subscribe("$SUB.image.md.>");
    reader.messages_until_event("end-of-images");
    proxy.swallow();
    publish(&mut feed, "md.X", &quote(2));
    assert_eq!(
        reader.message().json(),
        json!({"event": "suspect", "subject": "md.X", "reason": "bus-loss"})
    );
    wait_for_image(&mut b.client(), "md.X", "suspect", Some(1));
    proxy.mend();
    assert_eq!(reader.messages_until_event("ok").last().unwrap().json()["wBidPrice"], 2);
    wait_for_image(&mut b.client(), "md.X", "ok", Some(2));
    b.wait_for_log(r#""state":"stopped""#);
    wait_until("a to hear of the loss", || instances(&a)[1]["last_loss_unix_ms"].is_u64());
}

#[test]
fn the_first_update_after_a_reconnect_comes_behind_the_warning() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    let [a] = start_nodes([(&proxy.url(), "[cache.md]\ncheck_sequence = false")]);
    let (mut feed, mut reader) = (server.client(), a.client());
    reader.subscribe("$SUB.image.md.>");
    reader.messages_until_event("end-of-images");
    publish(&mut feed, "md.X", &quote(1));
    assert_eq!(reader.message().json()["MdSeqNum"], 1);
    proxy.swallow();
    publish(&mut feed, "md.X", &quote(2));
    wait_until("the update to be lost", || proxy.has_swallowed("QUOTE"));
    proxy.mend();
    let first = (3..).find_map(|seq| {
        publish(&mut feed, "md.X", &quote(seq));
        reader.drain().into_iter().next()
    });
    assert_eq!(first.unwrap().json()["event"], "suspect");
}

#[test]
fn without_stop_on_lost_message_it_answers_as_suspect_until_the_recap() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    let [a, b] = start_nodes([(&server.url(), KEEP_ANSWERING), (&proxy.url(), KEEP_ANSWERING)]);
    let mut feed = feed(&a, &b);
    feed.subscribe("$RECAP.md.X");
    proxy.cut();
    wait_for_image(&mut b.client(), "md.X", "suspect", Some(1));
    proxy.mend();
    assert_eq!(feed.message().json()["reason"], "bus-loss");
    wait_for_image(&mut b.client(), "md.X", "suspect", Some(1));
    publish(&mut feed, "md.X", r#"{"MdMsgType":"RECAP","MdSeqNum":5,"wBidPrice":5}"#);
    wait_for_image(&mut b.client(), "md.X", "ok", Some(5));
    assert!(!b.log().contains(r#""state":"stopped""#));
}

#[test]
fn a_quiet_subjects_lost_last_update_is_found_across_a_gap_between_servers() {
    let first = start_server(&[]);
    let route = Proxy::to(first.route_address());
    let second = start_server(&[route.address]);
    let [a, b] = start_nodes([(&first.url(), ""), (&second.url(), "")]);
    let mut feed = feed(&a, &b);
    publish(&mut first.client(), "md.DIRECT", &quote(1));
    wait_for_image(&mut b.client(), "md.DIRECT", "ok", Some(1));
    route.swallow();
    publish(&mut feed, "md.X", r#"{"MdMsgType":"QUOTE","wBidPrice":777}"#);
    wait_until("the update and a beat to be lost", || {
        route.has_swallowed(":777}") && route.has_swallowed(r#""node":"a""#)
    });
    route.mend();
    wait_for_image(&mut b.client(), "md.X", "ok", Some(777));
    assert!(counter(&b, "bus_losses") > 0);
    wait_for_image(&mut b.client(), "md.DIRECT", "suspect", Some(1));
}

#[test]
fn the_subjects_that_a_killed_node_fed_turn_suspect_and_no_others() {
    let server = NatsServer::start();
    let [mut a, b] = start_nodes([(&*server.url(), ""); 2]);
    feed(&a, &b);
    publish(&mut b.client(), "md.OWN", &quote(1));
    a.kill();
    wait_for_image(&mut b.client(), "md.X", "suspect", Some(1));
    wait_for_image(&mut b.client(), "md.OWN", "ok", Some(1));
}

#[test]
fn a_node_that_stops_cleanly_leaves_its_subjects_good() {
    let server = NatsServer::start();
    let [mut a, b] = start_nodes([(&*server.url(), ""); 2]);
    publish(&mut feed(&a, &b), "md.X", &quote(2));
    a.stop();
    wait_until("a to have left", || instances(&b)[0]["state"] == "silent");
    wait_for_image(&mut b.client(), "md.X", "ok", Some(2));
}

#[test]
fn an_image_that_has_grown_too_large_for_the_bus_is_served_only_by_the_nodes() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), ""); 2]);
    let mut feed = feed(&a, &b);
    for (price, field) in [(2, "text"), (3, "more")] {
        let large = json!({"MdMsgType": "QUOTE", "wBidPrice": price, field: "x".repeat(750_000)});
        publish(&mut feed, "md.X", &large.to_string());
    }
    wait_for_image(&mut b.client(), "md.X", "ok", Some(3));
    wait_for("an answer on the bus", || {
        let reply = server.client().request("$GET.md.X", "");
        reply.status.is_none().then(|| assert_eq!(reply.json()["error"]["code"], "too-large"))
    });
}

#[test]
fn a_node_that_the_server_dropped_as_slow_copies_what_it_missed() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "max_payload: 128KB\nmax_pending: 1MB\nwrite_deadline: \"200ms\"")
        .unwrap();
    let server = NatsServer::start_with(&["-c", config.path().to_str().unwrap()]);
    let [a, b] = start_nodes([(&*server.url(), r#"subjects = ["md.>", "bulk"]"#); 2]);
    let (mut feed, payload) = (feed(&a, &b), "x".repeat(100_000));
    b.signal(Signal::STOP);
    wait_until("the server to drop b", || {
        (0..8).for_each(|_| publish(&mut feed, "bulk", &payload));
        server.process.stderr().contains("Slow Consumer")
    });
    publish(&mut feed, "md.X", &quote(2));
    b.signal(Signal::CONT);
    wait_for_image(&mut b.client(), "md.X", "ok", Some(2));
    assert!(counter(&b, "bus_losses") > 0);
}

#[test]
fn a_node_with_a_longer_timeout_waits_longer_for_a_peer() {
    let server = NatsServer::start();
    let url = server.url();
    let [patient, usual, paused] = start_nodes([(&url, "timeout = '5m'"), (&url, ""), (&url, "")]);
    paused.signal(crate::support::Signal::STOP);
    wait_until("the usual timeout", || instances(&usual)[2]["state"] == "silent");
    assert_eq!(instances(&patient)[2]["state"], "serving");
}
