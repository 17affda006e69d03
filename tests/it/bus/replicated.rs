//! Durables and queues that the bus's JetStream keeps for all nodes.

use std::collections::BTreeSet;

use super::servers::Servers;
use super::*;
use crate::durable::work::{counted, refusal, take, wait_for_report};
use crate::durable::{attach, create, drain, leave, numbers, persist, persist_all};
use crate::support::PERSISTENT;

pub(super) const ORDERS: &str = "replicated = ['orders.>', '$QUEUE.>']";
/// The bus keeps every message at least this long.
const SHORT_WINDOW: &str = "[durables]\nduplicate_window = '100ms'";

pub(super) fn replication(node: &Broker) -> String {
    let stats = node.client().request("$TICKWELL.stats", "").json();
    stats["replication"].as_str().unwrap().into()
}

#[track_caller]
pub(super) fn wait_until_ready(node: &Broker) {
    wait_until("replication to be ready", || replication(node) == "ready");
}

/// Nodes `a`, `b`, … on these servers, with a replica on each, once all are ready.
fn nodes_on<const N: usize>(servers: &Servers, more: &str) -> [Broker; N] {
    let more = format!("replicas = {}\n{more}", servers.all.len());
    let mut names = ["a", "b", "c"].into_iter();
    let start = |()| Broker::start(&node_settings(names.next().unwrap(), &servers.urls(), &more));
    let nodes = [(); N].map(start);
    nodes.iter().for_each(|node| wait_until_serving(node, N));
    nodes.iter().for_each(wait_until_ready);
    nodes
}

/// Calls `case` with one of two nodes that replicate everything. `settings` may open any table.
pub fn with_a_node(settings: &str, case: impl FnOnce(&mut Broker)) {
    let servers = Servers::start(1);
    let more = "replicas = 1\nreplicated = ['news.>', 'orders.>', '$QUEUE.>']";
    let [mut a, _b] = ["a", "b"].map(|name| {
        let settings =
            format!("name = '{name}'\n{settings}\n[bus]\nservers = {:?}\n{more}", servers.urls());
        Broker::start(&settings)
    });
    a.wait_for_log(r#""state":"ready""#);
    case(&mut a);
}

mod as_on_one_node {
    fn run(case: fn(&super::Broker)) {
        super::with_a_node("", |node| case(node));
    }

    crate::work_cases!(run);
}

#[test]
fn orders_that_wait_on_a_killed_node_come_through_another() {
    let servers = Servers::start(3);
    let [mut a, b] = nodes_on(&servers, ORDERS);
    let version = servers.all[0].client().info["version"].take();
    if version.as_str().unwrap().starts_with("2.9.") {
        a.wait_for_log("a nats-server before 2.10.26 can lose confirmed messages");
    }
    let mut subscriber = attach(&a, "durable=d,window=2.orders.>");
    persist_all(&a, "orders.buy", &numbers(0..5));
    assert_eq!([(); 2].map(|()| counted(&subscriber.message())), ["0", "1"]);
    a.kill();

    let mut subscriber = attach(&b, "durable=d,resume.orders.>");
    let got = [(); 5].map(|()| take(&mut subscriber, ""));
    assert_eq!(got, ["0#2", "1#2", "2", "3", "4"]);
    wait_for_report(&b, "d", "backlog", 0);
    assert!(b.run(&["durable", "--text"]).success().contains("orders.> (replicated)"));
}

#[test]
fn workers_on_two_nodes_share_a_queue_and_inherit_from_a_lost_node() {
    let servers = Servers::start(1);
    let [mut a, b] = nodes_on(&servers, ORDERS);
    let mut doomed = attach(&a, "ack=each,window=3.$QUEUE.jobs");
    let mut worker = attach(&b, "ack=each,window=3.$QUEUE.jobs");
    persist_all(&b, "$QUEUE.jobs", &numbers(0..6));
    let held = [(); 3].map(|()| doomed.message().text().to_owned());
    let own = [(); 3].map(|()| take(&mut worker, ""));
    assert_eq!(BTreeSet::from_iter(held.iter().chain(&own)), BTreeSet::from_iter(&numbers(0..6)));
    a.kill();
    assert_eq!([(); 3].map(|()| take(&mut worker, "")), held.map(|text| text + "#2"));
}

#[test]
fn a_subscriber_on_another_node_replaces_the_first_and_an_id_is_known_everywhere() {
    let servers = Servers::start(1);
    let [a, b] = nodes_on(&servers, ORDERS);
    let mut first = attach(&a, "durable=d.orders.>");
    let mut second = attach(&b, "durable=d.orders.>");
    assert_eq!(first.message().event().as_deref(), Some("replaced"));
    let headers = [PERSISTENT[0], ("Nats-Msg-Id", "7")];
    let answers =
        [&a, &b].map(|node| node.client().request_with("orders.buy", &headers, "x").json());
    assert_eq!(answers[0], json!({"ok": true, "durables": 1}));
    assert_eq!(answers[1]["duplicate"], true);
    assert_eq!(drain(&mut second, "orders.end"), ["x"]);

    a.run(&["durable", "delete", "d"]).success();
    assert_eq!(second.message().json()["reason"], "the durable was deleted");
    assert!(refusal(&b, "durable=d,resume.orders.>").contains("no such durable"));
}

#[test]
fn ids_that_race_through_two_nodes_count_once_and_are_known_to_a_new_node() {
    const COUNT: usize = 2000;
    let servers = Servers::start(1);
    let [a, b] = nodes_on(&servers, ORDERS);
    let mut worker = attach(&a, "ack=each.$QUEUE.jobs");
    let count_fresh = |node: &Broker| {
        let mut publisher = node.client();
        publisher.subscribe("answers");
        for id in numbers(0..COUNT as u32) {
            let headers = [PERSISTENT[0], ("Nats-Msg-Id", &id)];
            publisher.publish_with("$QUEUE.jobs", Some("answers"), &headers, &id);
        }
        let answers = Vec::from_iter((0..COUNT).map(|_| publisher.message().json()));
        assert!(answers.iter().all(|answer| answer["ok"] == true), "{answers:?}");
        answers.iter().filter(|answer| answer["duplicate"] != true).count()
    };
    let fresh = std::thread::scope(|scope| {
        let through_a = scope.spawn(|| count_fresh(&a));
        count_fresh(&b) + through_a.join().unwrap()
    });
    assert_eq!(fresh, COUNT);
    persist_all(&b, "$QUEUE.jobs", &["end"]);
    let got = Vec::from_iter((0..=COUNT).map(|_| take(&mut worker, "")));
    assert_eq!((BTreeSet::from_iter(&got).len(), &*got[COUNT]), (COUNT + 1, "end"));
    wait_until("the repeats to be deleted", || {
        servers.stream_of_messages()["state"]["messages"] == COUNT + 1
    });

    let c = start_node("c", &servers.urls()[0], &format!("replicas = 1\n{ORDERS}"));
    wait_until_ready(&c);
    assert_eq!(count_fresh(&c), 0);
}

#[test]
fn a_long_backlog_comes_in_order_and_is_then_deleted_from_the_bus() {
    let servers = Servers::start(1);
    let [a, b] = nodes_on(&servers, &format!("{ORDERS}\n{SHORT_WINDOW}"));
    create(&a, "d", "orders.buy");
    create(&a, "idle", "orders.sell");
    persist_all(&a, "orders.sell", &["kept"]);
    persist_all(&a, "orders.buy", &numbers(0..5000));
    wait_for_report(&b, "d", "backlog", 5000);
    assert_eq!(drain(&mut attach(&b, "durable=d.orders.buy"), "orders.buy"), numbers(0..5000));
    wait_until("the bus to hold one message", || {
        servers.stream_of_messages()["state"]["messages"] == 1
    });
    assert_eq!(take(&mut attach(&b, "durable=idle.orders.sell"), ""), "kept");
}

#[test]
fn a_pattern_that_is_partly_outside_is_refused() {
    let servers = Servers::start(1);
    let [a] = nodes_on(&servers, ORDERS);
    assert!(refusal(&a, "durable=d.>").contains("partly outside bus.replicated"));
    create(&a, "local", "fills.>");
    assert_eq!(persist(&mut a.client(), "fills.1", ""), json!({"ok": true, "durables": 1}));
}

#[test]
fn what_a_node_kept_before_it_replicated_is_not_lost() {
    let servers = Servers::start(1);
    let mut a = start_node("a", &servers.urls()[0], "");
    create(&a, "d", "orders.>");
    persist_all(&a, "orders.buy", &["order"]);
    persist_all(&a, "$QUEUE.jobs", &numbers(0..3));
    a.configure(&node_settings("a", &servers.urls(), &format!("replicas = 1\n{ORDERS}")));
    a.restart();
    let b = start_node("b", &servers.urls()[0], &format!("replicas = 1\n{ORDERS}"));
    let mut worker = attach(&b, "ack=each.$QUEUE.jobs");
    assert_eq!([(); 3].map(|()| take(&mut worker, "")).to_vec(), numbers(0..3));
    assert_eq!(take(&mut attach(&a, "durable=d,resume.orders.>"), ""), "order");
}

/// The error of a persistent publish, which must name `cause` as the node's report does.
#[track_caller]
fn assert_unavailable(node: &Broker, cause: &str) {
    wait_until(cause, || replication(node).contains(cause));
    let error = wait_for("an error with its cause", || {
        let answer = persist(&mut node.client(), "orders.buy", "");
        answer["error"]["message"].as_str().unwrap().contains(cause).then_some(answer)
    });
    assert_eq!(error["error"]["code"], "unavailable");
    assert_eq!(node.metric("tickwell_replication_ready"), 0.0);
}

#[test]
fn a_bus_without_jetstream_or_with_too_few_servers_is_named() {
    let plain = NatsServer::start();
    let node = start_node("a", &plain.url(), ORDERS);
    assert_unavailable(&node, "the bus has no JetStream");
    assert!(refusal(&node, "durable=d.orders.>").contains("no JetStream"));
    for count in [1, 2] {
        let servers = Servers::start(count);
        assert_unavailable(&start_node("a", &servers.urls()[0], ORDERS), "too few servers");
    }
}

#[test]
fn a_bus_without_room_refuses_and_loses_nothing() {
    let servers = Servers::start_with(1, "max_file_store: 1MB");
    let [a] = nodes_on(&servers, &format!("{ORDERS}\n{SHORT_WINDOW}"));
    create(&a, "d", "orders.>");
    let mut publisher = a.client();
    let answers = (0..).map(|_| persist(&mut publisher, "orders.buy", "x".repeat(50_000)));
    let (stored, refused) = answers.enumerate().find(|(_, it)| it["ok"] != true).unwrap();
    assert_eq!(refused["error"]["code"], "disk-full", "{refused}");
    wait_for_report(&a, "d", "backlog", stored as u64);
    let mut subscriber = attach(&a, "durable=d,window=1.orders.>");
    // There is no room for its dead letter either.
    take(&mut subscriber, "+TERM");
    (0..stored).for_each(|_| assert!(take(&mut subscriber, "").starts_with(&"x".repeat(50_000))));
    wait_until("room", || persist(&mut publisher, "orders.buy", "x".repeat(50_000))["ok"] == true);
}

#[test]
fn without_a_quorum_a_publish_is_unavailable_and_its_repeat_is_stored_once() {
    let mut servers = Servers::start(3);
    let [a] = nodes_on(&servers, ORDERS);
    create(&a, "d", "orders.>");
    servers.all[..2].iter_mut().for_each(|server| server.process.kill());
    let publish = || {
        a.client().request_with("orders.buy", &[PERSISTENT[0], ("Nats-Msg-Id", "1")], "x").json()
    };
    assert_eq!(publish()["error"]["code"], "unavailable");
    servers.restart(0);
    wait_until("a confirmation", || publish()["ok"] == true);
    assert_eq!(drain(&mut attach(&a, "durable=d.orders.>"), "orders.end"), ["x"]);
}

#[test]
fn a_stream_that_was_changed_or_deleted_is_noticed() {
    let servers = Servers::start(1);
    let [a] = nodes_on(&servers, ORDERS);
    leave(attach(&a, "durable=d.orders.>"));
    persist_all(&a, "orders.buy", &["doomed"]);
    let mut admin = servers.all[0].client();
    let mut config = servers.stream_of_messages()["config"].take();
    let name = config["name"].as_str().unwrap().to_owned();
    config["max_age"] = 3_600_000_000_000u64.into();
    admin.request(&format!("$JS.API.STREAM.UPDATE.{name}"), config.to_string());
    assert_unavailable(&a, "max_age");

    admin.request(&format!("$JS.API.STREAM.DELETE.{name}"), "");
    wait_until_ready(&a);
    let mut subscriber = attach(&a, "durable=d.orders.>");
    assert_eq!(subscriber.message().event().as_deref(), Some("loss"));
}
