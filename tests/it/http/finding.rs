//! Finding a client or an event during an incident.

use super::*;
use crate::access::{http, login, user};
use crate::durable::{attach, persist_all};
use crate::support::{Client, wait_for, wait_until};

fn items(broker: &Broker, path: &str) -> Vec<Value> {
    broker.http_json(&format!("/api/v1/{path}"))["items"].as_array().unwrap().clone()
}

fn column(broker: &Broker, path: &str, name: &str) -> Value {
    items(broker, path).iter().map(|item| item[name].clone()).collect()
}

fn named(broker: &Broker, name: &str) -> Client {
    Client::connect_with(broker.nats(), json!({"name": name}))
}

#[test]
fn connections_and_sessions_are_found_by_any_of_their_names() {
    let broker = Broker::start("");
    let (mut publisher, mut screen, mut other) =
        (named(&broker, "Zürich"), named(&broker, "screen"), named(&broker, "risk"));
    let symbols = Vec::from_iter((10..40).map(|n| format!("md.S{n}")));
    symbols.iter().for_each(|symbol| _ = screen.subscribe(symbol));
    other.subscribe("$SUB.image.fx.>");
    assert_eq!(column(&broker, "connections", "name"), json!(["Zürich", "screen", "risk"]));
    assert_eq!(column(&broker, "connections?contains=Z%C3%9CR", "name"), json!(["Zürich"]));
    let address = publisher.socket().local_addr().unwrap().to_string();
    assert_eq!(
        column(&broker, &format!("connections?contains={address}"), "address"),
        json!([address])
    );
    for symbol in &symbols {
        assert_eq!(
            column(&broker, &format!("sessions?contains={symbol}"), "patterns"),
            json!([30])
        );
    }
    assert_eq!(column(&broker, "sessions?contains=IMAGE", "client"), json!(["risk"]));
    assert_eq!(column(&broker, "sessions?sort=client", "client"), json!(["risk", "screen"]));
    let session = &items(&broker, "sessions?contains=screen")[0]["id"];
    assert_eq!(items(&broker, &format!("sessions/{session}/patterns")), symbols);

    let line = format!("DELETE /api/v1/connections/{}", publisher.info["client_id"]);
    assert_eq!(request(&broker, &line, &[]).status, 204);
    publisher.wait_until_closed();
}

#[test]
fn a_user_who_is_no_admin_finds_only_its_own() {
    let broker =
        Broker::start(&[user("ann", ""), user("bob", ""), user("admin", "admin = true")].concat());
    let (_ann, mut bob) = (login(&broker, "ann"), login(&broker, "bob"));
    bob.subscribe("secret");
    let get = |user, path: &str| {
        serde_json::from_str::<Value>(&http(&broker, user, "GET", &format!("/api/v1/{path}")).1)
            .unwrap()
    };
    assert_eq!(
        [get("ann", "connections")["total"].clone(), get("admin", "connections")["total"].clone()],
        [1, 2]
    );
    assert_eq!(get("ann", "sessions?contains=secret")["total"], 0);
    let session = &get("bob", "sessions")["items"][0]["id"];
    assert_eq!(get("ann", &format!("sessions/{session}/patterns"))["error"]["code"], "not-found");
    assert_eq!(
        http(&broker, "ann", "DELETE", &format!("/api/v1/connections/{}", bob.info["client_id"])).0,
        403
    );
}

#[test]
fn ids_do_not_come_round_again_after_a_restart() {
    let mut broker = Broker::start("");
    let ids = |broker: &Broker| {
        let mut client = broker.client();
        client.subscribe("a");
        let session = items(broker, "sessions").remove(0);
        [session["id"].as_u64().unwrap(), session["connection"].as_u64().unwrap()]
    };
    let before = ids(&broker);
    broker.restart();
    let after = ids(&broker);
    assert!(after[0] > before[0] && after[1] > before[1]);
}

#[test]
fn events_are_found_by_kind_text_and_time() {
    let broker = Broker::start("");
    let mut feed = broker.client();
    for subject in ["md.IBM", "md.MSFT"] {
        feed.publish(subject, quote("INITIAL", 1, 1.0));
        feed.publish(subject, quote("QUOTE", 3, 1.0));
    }
    feed.publish("md.IBM", quote("RECAP", 3, 1.0));
    feed.flush();
    assert_eq!(column(&broker, "events?kind=suspect", "subject"), json!(["md.MSFT", "md.IBM"]));
    assert_eq!(column(&broker, "events?contains=ibm&kind=ok", "event"), json!(["ok"]));
    assert_eq!(column(&broker, "events?contains=msft&kind=ok", "event"), json!([]));
    assert_eq!(column(&broker, "events?contains=subject", "event"), json!([]));
    assert_eq!(column(&broker, "events?until=1", "event"), json!([]));
}

#[test]
fn the_end_of_a_stalled_subscriber_says_who_it_was_and_what_it_never_got() {
    for cause in ["admin", "disconnected", "unsubscribed"] {
        let broker = Broker::start("flow.max_connection_buffer_size = '16KiB'");
        let (mut stalled, mut feed) = (named(&broker, "risk"), broker.client());
        stalled.subscribe("$SUB.window=1.ticks");
        (0..101).for_each(|_| feed.publish("ticks", [b'x'; 5000]));
        feed.flush();
        let session = wait_for("a disk queue", || {
            items(&broker, "sessions").pop().filter(|it| it["disk_bytes"] != 0)
        });
        match cause {
            "admin" => {
                _ = request(&broker, &format!("DELETE /api/v1/sessions/{}", session["id"]), &[])
            }
            "disconnected" => stalled.socket().shutdown(std::net::Shutdown::Both).unwrap(),
            _ => stalled.unsubscribe("1"),
        }
        let event = wait_for("the event", || items(&broker, "events?kind=closed").pop());
        assert_eq!((&event["undelivered"], &event["cause"]), (&json!(100), &json!(cause)));
        for name in ["client", "user", "address", "subscription"] {
            assert_eq!(event[name], session[name]);
        }
        assert_eq!(column(&broker, "events?kind=spill", "state"), json!(["started"]));
    }
}

#[test]
fn an_event_about_plain_subscriptions_names_their_patterns() {
    let broker = Broker::start("flow.max_connection_buffer_size = '16KiB'");
    let (mut stalled, mut feed) = (broker.client(), broker.client());
    stalled.subscribe("ticks.>");
    let event = wait_for("a disk queue", || {
        feed.publish("ticks.a", vec![b'x'; 1 << 20]);
        items(&broker, "events?kind=spill").pop()
    });
    assert_eq!(event["subscription"], "ticks.>");
}

fn a_frozen_durable_subscriber_is_slow(broker: &Broker) {
    let mut frozen = attach(broker, "durable=desk,window=2.orders.>");
    let slow = || broker.http_json("/api/v1/stats")["slow_sessions"].clone();
    persist_all(broker, "orders.new", &[[b'x'; 10_000]; 50]);
    assert_eq!((broker.metric("tickwell_slow_sessions"), slow()), (0.0, json!(0)));
    persist_all(broker, "orders.new", &[[b'x'; 10_000]; 70]);
    wait_until("it to be slow", || slow() == 1);
    assert_eq!(broker.metric("tickwell_slow_sessions"), 1.0);
    wait_until("its backlog", || {
        column(broker, "sessions?contains=desk", "queued_messages") == json!([118])
    });
    for _ in 0..120 {
        let reply = frozen.message().reply.unwrap();
        frozen.publish(&reply, "");
    }
    wait_until("it to keep up", || slow() == 0);
}

#[test]
fn a_durable_subscriber_is_slow_with_over_half_a_buffer_waiting() {
    a_frozen_durable_subscriber_is_slow(&Broker::start(""));
    crate::bus::replicated::with_a_node("", |node| a_frozen_durable_subscriber_is_slow(node));
}

#[test]
fn the_pools_say_what_their_buffers_take_and_advise_nothing_worse() {
    let broker =
        Broker::start("cache.md.plugin = 'raw'\npools.buffer_sizes = [100, 330, 660, 1460, 4400]");
    let mut feed = broker.client();
    for size in [99, 329, 659, 1459, 4399, 5000] {
        feed.publish(&format!("md.{size}"), vec![b'x'; size]);
    }
    feed.flush();
    let report = broker.http_json("/api/v1/pools");
    let pools = report["pools"].as_array().unwrap().iter().chain([&report["larger"]]);
    let held = Vec::from_iter(pools.map(|pool| pool["held_bytes"].as_u64().unwrap()));
    assert_eq!(held, [100, 330, 660, 1460, 4400, 8192]);
    assert!(report["best_bytes"].as_u64().unwrap() <= held.iter().sum(), "{report}");
}
