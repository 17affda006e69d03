//! What a node says of the bus and of its peers.

use super::*;
use crate::support::Signal;

/// The states in the `bus` events that the node `a` has raised about `b`.
fn told_of_b(a: &Broker) -> Vec<String> {
    let log = a.log();
    let details = log.lines().filter_map(|line| line.split_once("bus: ")?.1.split_once('}'));
    let details = details.filter_map(|(text, _)| serde_json::from_str(&format!("{text}}}")).ok());
    let of_b = details.filter(|detail: &Value| detail["peer"] == "b");
    of_b.map(|detail| detail["state"].as_str().unwrap().to_owned()).collect()
}

fn bus_state(node: &Broker) -> Value {
    node.http_json("/api/v1/stats")["bus"].clone()
}

#[test]
fn with_the_bus_stopped_a_node_says_that_it_is_cut_off_and_blames_no_peer() {
    let server = NatsServer::start();
    let [a, _b] = start_nodes([(&*server.url(), ""); 2]);
    assert_eq!((bus_state(&a), a.metric("tickwell_bus_connected")), (json!("connected"), 1.0));
    server.process.signal(Signal::STOP);
    a.wait_for_log(r#""cut_off":true"#);
    // A try to connect has run out, so more time has passed than makes a peer silent.
    a.wait_for_log("timed out");
    assert_eq!((bus_state(&a), a.metric("tickwell_bus_connected")), (json!("cut-off"), 0.0));
    assert_eq!(instances(&a)[1]["state"], "unknown");
    assert_eq!(told_of_b(&a), [""; 0]);
    server.process.signal(Signal::CONT);
    wait_until("the bus to be back", || bus_state(&a) == "connected");
    assert_eq!(bus_state(&Broker::start("")), Value::Null);
}

#[test]
fn a_peer_is_silent_when_killed_has_left_when_stopped_and_is_back_after_either() {
    let server = NatsServer::start();
    let [a, mut b] = start_nodes([(&*server.url(), ""); 2]);
    let wait_for_events = |count| wait_until("the events", || told_of_b(&a).len() >= count);
    b.kill();
    wait_for_events(1);
    b.restart();
    wait_for_events(2);
    // This time it is back before it has been missed.
    b.kill();
    b.restart();
    wait_for_events(4);
    b.restart();
    wait_for_events(6);
    assert_eq!(told_of_b(&a), ["silent", "back", "silent", "back", "left", "back"]);
}
