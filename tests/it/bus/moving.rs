//! Clients that move between nodes, and nodes that move between servers.

use std::time::Duration;

use super::servers::Servers;
use super::*;
use crate::clients::{node, python, rust};
use crate::support::{Frame, Process, Signal, own_host, run};

/// A node that names itself to clients, at an address that it keeps through restarts.
pub fn advertised_node(name: &str, server: &NatsServer, more: &str) -> Broker {
    let address = format!("{}:14222", own_host());
    let settings = node_settings(name, &[server.url()], more);
    Broker::start(&format!("advertise = '{address}'\nlisten.nats = '{address}'\n{settings}"))
}

#[track_caller]
fn next_info(client: &mut Client) -> Value {
    loop {
        match client.frame() {
            Frame::Info(info) => return info,
            Frame::Closed => panic!("no INFO came"),
            _ => {}
        }
    }
}

#[test]
fn clients_are_told_of_the_nodes_that_have_their_caches() {
    let server = NatsServer::start();
    let a = advertised_node("a", &server, "");
    let mut modern = Client::connect_with(a.nats(), json!({"protocol": 1}));
    let mut old = a.client();
    assert_eq!(modern.info["connect_urls"], Value::Null);

    let _unnamed = start_node("unnamed", &server.url(), "");
    let _other = advertised_node("other", &server, "[cache.options]\nsubjects = ['opra.>']");
    let mut b = advertised_node("b", &server, "");
    assert_eq!(next_info(&mut modern)["connect_urls"], json!([b.nats()]));
    assert_eq!(a.client().info["connect_urls"], json!([b.nats()]));
    b.stop();
    assert_eq!(next_info(&mut modern)["connect_urls"], json!([]));
    old.send("PING\r\n");
    assert_eq!(old.frame(), Frame::Pong);
}

#[test]
fn a_draining_node_says_so_closes_its_clients_and_exits() {
    let server = NatsServer::start();
    let [mut a, mut b] = ["a", "b"].map(|name| advertised_node(name, &server, ""));
    wait_until_serving(&b, 2);
    let mut feed = Client::connect_with(a.nats(), json!({"protocol": 1}));
    assert!(a.run(&["drain", "--text"]).success().contains("a is draining"));
    while next_info(&mut feed)["ldm"] != true {}
    feed.publish("md.X", quote(1));
    feed.wait_until_closed();
    a.finish();
    wait_for_image(&mut b.client(), "md.X", "ok", Some(1));
    assert_eq!(counter(&b, "bus_losses"), 0);

    let both = format!("{},{}", a.url(), b.url());
    assert!(run(&["get", "md.X", "--server", &both]).success().contains("wBidPrice"));
    b.signal(Signal::USR2);
    b.finish();
    assert!(run(&["get", "md.X", "--server", &both]).failure().contains(" or "));
}

#[test]
fn only_an_admin_drains_a_node() {
    let broker = Broker::start(&user("screen"));
    let answer = Client::login(broker.nats(), "screen", "pw").request("$TICKWELL.drain", "");
    assert_eq!(answer.json()["error"]["code"], "not-permitted");
}

#[test]
fn stock_clients_with_one_url_carry_on_through_a_restart_of_every_node() {
    let server = NatsServer::start();
    let mut nodes = ["a", "b"].map(|name| advertised_node(name, &server, ""));
    nodes.iter().for_each(|node| wait_until_serving(node, 2));
    let mut feed = server.client();
    publish(
        &mut feed,
        "md.A",
        r#"{"MdMsgType":"INITIAL","MdSeqNum":1,"wBidPrice":0.5,"wAskPrice":0.5}"#,
    );
    let examples =
        [rust("late_joiner"), python("examples/late_joiner.py"), node("examples/late_joiner.mjs")];
    let joiners = examples.map(|mut it| Process::spawn(it.args([&nodes[0].url(), "md.>"])));
    let mut seq = 1;
    // The bid and the ask take turns, so a picture that lacks an update has them too far apart.
    let mut wait_until_all_follow = || {
        let first = seq + 2;
        wait_until("every client to follow the feed", || {
            seq += 1;
            let side = ["wBidPrice", "wAskPrice"][seq % 2];
            let update = json!({"MdMsgType": "QUOTE", "MdSeqNum": seq, side: seq as f64 - 0.5});
            publish(&mut feed, "md.A", &update.to_string());
            joiners
                .iter()
                .all(|joiner| pictures(joiner).last().is_some_and(|it| it[0] > first as f64))
        });
    };
    for next in [0, 1] {
        wait_until_all_follow();
        nodes[next].signal(Signal::USR2);
        nodes[next].finish();
        wait_until_all_follow();
        nodes[next].restart();
        wait_until("its address", || nodes[1 - next].client().info["connect_urls"].is_array());
    }
    for [bid, ask] in joiners.iter().flat_map(pictures) {
        assert!((bid - ask).abs() <= 1.0, "{bid} / {ask}");
    }
}

/// The bids and asks that a late joiner has printed, none of which may be marked.
fn pictures(joiner: &Process) -> Vec<[f64; 2]> {
    let output = joiner.stdout();
    let lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    let prices = lines.filter_map(|line| line.strip_prefix("md.A ")?.split_once(" / "));
    prices.map(|(bid, ask)| [bid, ask].map(|price| price.parse().unwrap())).collect()
}

#[test]
fn a_rolling_restart_of_the_servers_loses_and_repeats_nothing() {
    let mut servers = Servers::start(3);
    let settings = "subjects = ['md.>', 'ticks']";
    let nodes =
        ["a", "b"].map(|name| Broker::start(&node_settings(name, &servers.urls(), settings)));
    nodes.iter().for_each(|node| wait_until_serving(node, 2));
    let mut subscriber = nodes[1].client();
    subscriber.subscribe("ticks");
    let mut feed = nodes[0].client();
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _ending = Ending(&is_over);
        scope.spawn(|| {
            for seq in (1..).take_while(|_| !is_over.load(Relaxed)) {
                feed.publish("md.X", quote(seq));
                feed.publish("ticks", seq.to_string());
                std::thread::sleep(Duration::from_millis(1));
            }
            publish(&mut feed, "ticks", "");
        });
        for n in 0..3 {
            servers.all[n].process.signal(Signal::USR2);
            servers.all[n].process.finish();
            servers.restart(n);
            let routes =
                || servers.all[n].process.stderr().matches("Route connection created").count();
            wait_until("its routes", || routes() >= 2);
        }
    });
    let ticks = std::iter::repeat_with(|| subscriber.message());
    let ticks = ticks.take_while(|tick| !tick.payload.is_empty());
    let last = ticks
        .zip(1..)
        .map(|(tick, seq)| (tick.text() == seq.to_string()).then_some(seq).unwrap())
        .last();
    wait_for_image(&mut subscriber, "md.X", "ok", last);
    for node in &nodes {
        assert!(node.log().contains("moved"));
        assert_eq!(counter(node, "bus_losses"), 0, "{}", node.log());
    }
}
