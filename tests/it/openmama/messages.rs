//! What the bridge carries while it is connected.

use super::host::{Host, INBOX};
use super::*;
use crate::support::{Broker, passwd, wait_until};

#[test]
fn a_subscription_gets_its_image_once_it_is_active_and_then_each_update() {
    let broker = Broker::start(CACHED);
    let mut feed = broker.client();
    publish(&mut feed, "IBM", "INITIAL", 1);
    publish(&mut feed, "IBM", "QUOTE", 2);
    let mut host = Host::start(&broker.url(), &[]);
    assert!(host.has_printed("property extends_base_bridge true"));
    host.follow(0, 0, "IBM");
    let image = host.message(INBOX);
    assert_eq!((image.header(), &image.fields[&BID]), ([INITIAL, OK, 2], &json!(2.0)));
    assert!(host.has_printed("active 0"));
    publish(&mut feed, "IBM", "QUOTE", 3);
    assert_eq!(host.message(0).header(), [QUOTE, OK, 3]);

    publish(&mut feed, "IBM", "QUOTE", 5);
    assert_eq!(host.message(0).header()[..2], [MISC, POSSIBLY_STALE]);
    assert_eq!(host.message(0).header(), [QUOTE, STALE, 5]);
    publish(&mut feed, "IBM", "RECAP", 5);
    assert_eq!(host.message(0).header(), [RECAP, OK, 5]);
    host.finish();
}

#[test]
fn every_subscription_to_a_symbol_gets_it_and_the_last_one_ends_it_at_the_broker() {
    let broker = Broker::start(CACHED);
    let mut feed = broker.client();
    publish(&mut feed, "IBM", "INITIAL", 1);
    let mut host = Host::start(&broker.url(), &[]);
    let before = broker.metric("tickwell_subscriptions");
    host.follow(0, 0, "IBM");
    host.message(INBOX);
    host.follow(1, 0, "IBM");
    for id in [0, 1] {
        assert_eq!(host.message(id).header(), [INITIAL, OK, 1]);
    }
    host.run("destroy 0");
    host.line("destroyed 0");
    publish(&mut feed, "IBM", "QUOTE", 2);
    assert_eq!(host.message(1).header(), [QUOTE, OK, 2]);
    assert!(!host.has_printed("message 0"));

    publish(&mut feed, "MSFT", "INITIAL", 1);
    host.follow(2, 0, "MSFT");
    host.message(INBOX + 2);
    let followed = broker.metric("tickwell_subscriptions");
    host.run("destroy 1");
    wait_until("the symbol's end", || broker.metric("tickwell_subscriptions") < followed);
    for id in [2, INBOX, INBOX + 1, INBOX + 2] {
        host.run(&format!("destroy {id}"));
    }
    wait_until("the link's end", || broker.metric("tickwell_subscriptions") == before);
}

#[test]
fn snapshots_dictionaries_and_unknown_symbols_are_answered() {
    let broker = Broker::start(CACHED);
    publish(&mut broker.client(), "IBM", "INITIAL", 7);
    let mut host = Host::start(&broker.url(), &[]);
    host.ask(0, 0, "IBM", 0, 1);
    assert_eq!(host.message(INBOX).header(), [INITIAL, OK, 7]);
    host.run("subscribe 1 0 basic _INBOX.dictionary -");
    host.run("send _MDDD WOMBAT DATA_DICT 1 {}");
    let dictionary = host.message(1);
    assert_eq!((dictionary.header(), &dictionary.fields[&BID]), ([INITIAL, OK, 0], &json!(0.0)));
    host.follow(2, 0, "UNKNOWN");
    assert_eq!(host.message(INBOX + 2).header(), [22, 10, 0]);
}

#[test]
fn a_subscription_that_wants_no_initial_gets_the_updates() {
    let broker = Broker::start(CACHED);
    let mut feed = broker.client();
    publish(&mut feed, "IBM", "INITIAL", 1);
    let mut host = Host::start(&broker.url(), &[]);
    host.run("subscribe 0 0 data TEST IBM");
    host.run(r#"send _MD TEST IBM - {"MdSubscSymbol":"IBM","MdSubscMsgType":0}"#);
    host.flush();
    publish(&mut feed, "IBM", "QUOTE", 2);
    assert_eq!(host.message(0).header(), [QUOTE, OK, 2]);
}

#[test]
fn a_publisher_is_asked_for_what_is_wanted_and_is_missed_when_it_goes() {
    let broker = Broker::start("");
    let mut publisher = Host::start(&broker.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    let mut host = Host::start(&broker.url(), &[]);
    host.follow(0, 0, "VOD.L");
    let request = publisher.message(0);
    assert_eq!((&request.fields[&71], &request.fields[&61]), (&json!("VOD.L"), &json!(0)));
    publisher.run(&format!("reply {} {}", request.inbox, market("INITIAL", 1)));
    publisher.run(&format!("send - TEST VOD.L - {}", market("QUOTE", 2)));
    publisher.finish();
    assert_eq!(host.message(INBOX).header(), [INITIAL, OK, 1]);
    assert_eq!(host.message(0).header(), [QUOTE, OK, 2]);
    assert_eq!(host.message(0).header()[..2], [MISC, POSSIBLY_STALE]);
}

#[test]
fn the_members_of_a_group_stay_apart() {
    let broker = Broker::start(CACHED);
    let mut publisher = Host::start(&broker.url(), &[]);
    publisher.run("subscribe 0 0 basic _MD.TEST -");
    publisher.flush();
    let mut host = Host::start(&broker.url(), &[]);
    host.run("subscribe 0 0 group TEST CHAIN");
    host.ask(0, 0, "CHAIN", 1, 0);
    assert_eq!(publisher.message(0).fields[&60], 1);
    let messages = [("INITIAL", "A", 1), ("INITIAL", "B", 1), ("QUOTE", "A", 2), ("QUOTE", "B", 2)];
    for (kind, member, seq) in messages {
        let fields = json!({"MdMsgType": kind, "MdSeqNum": seq, "wIssueSymbol": member});
        publisher.run(&format!("send - TEST CHAIN - {fields}"));
        let received = host.message(0);
        assert_eq!((&received.fields[&305], received.header()[2]), (&json!(member), seq));
    }
    let cached = broker.client().request("$GET.TEST.CHAIN", "");
    assert_eq!(cached.header("Tickwell-Cache"), Some("no-data"));
}

#[test]
fn basic_topics_wildcards_and_inboxes_cross_to_nats_and_back() {
    let broker = Broker::start("");
    let mut nats = broker.client();
    let mut host = Host::start(&broker.url(), &[]);
    host.run("subscribe 0 0 basic news.eu -");
    host.run("subscribe 1 0 wildcard news.* -");
    host.flush();
    nats.publish("news.eu", "not a payload");
    nats.publish("news.a%20b", r#"{"wBidPrice":1}"#);
    nats.subscribe("answers");
    nats.publish_with("news.eu", Some("answers"), &[], r#"{"wBidPrice":2}"#);
    assert_eq!([host.message(1).topic, host.message(1).topic], ["news.a b", "news.eu"]);
    let request = host.message(0);
    assert_eq!(request.fields[&BID], 2.0);
    host.run(&format!("reply {} pong", request.inbox));
    assert_eq!(nats.message().text(), "pong");

    nats.subscribe("service");
    nats.flush();
    host.run("subscribe 2 0 basic _INBOX.mine -");
    host.run("send - - service 2 ping");
    let request = nats.message();
    assert_eq!(request.text(), "ping");
    nats.publish(&request.reply.unwrap(), r#"{"wBidPrice":3}"#);
    assert_eq!(host.message(2).fields[&BID], 3.0);
}

#[test]
fn a_slow_queues_backlog_waits_at_the_broker_and_holds_up_no_other_queue() {
    const COUNT: u64 = 20_000;
    let broker = Broker::start(CACHED);
    let mut feed = broker.client();
    let mut host = Host::start(&broker.url(), &[]);
    for (id, symbol) in ["SLOW", "QUICK"].into_iter().enumerate() {
        publish(&mut feed, symbol, "INITIAL", 1);
        host.follow(id, id, symbol);
        host.message(INBOX + id);
    }
    host.run("pause 0");
    for seq in 2..COUNT {
        feed.publish("TEST.SLOW", market("QUOTE", seq));
    }
    publish(&mut feed, "QUICK", "QUOTE", 2);
    assert_eq!(host.message(1).header(), [QUOTE, OK, 2]);
    // A link's credit is a mebibyte, of which a message takes at least 256 bytes.
    assert!(broker.metric("tickwell_messages_out_total") < 4200.0);
    host.run("resume 0");
    for seq in 2..COUNT {
        assert_eq!(host.message(0).header(), [QUOTE, OK, seq]);
    }
}

#[test]
fn the_options_conflate_or_are_refused() {
    let broker = Broker::start(CACHED);
    let mut feed = broker.client();
    publish(&mut feed, "IBM", "INITIAL", 1);
    let mut host = Host::start(&broker.url(), &[("options", "interval=200ms")]);
    host.follow(0, 0, "IBM");
    host.message(INBOX);
    for seq in 2..=500 {
        feed.publish("TEST.IBM", market("QUOTE", seq));
    }
    let count = std::iter::repeat_with(|| host.message(0).header()).position(|h| h[2] == 500);
    assert!(count < Some(400));

    for options in ["conflait", "conflate,durable=a", "conflate,window=9", "conflate.x"] {
        let (host, status) = Host::try_start(&broker.url(), &[("options", options)]);
        assert!(status != 0 && host.has_printed("Invalid Options"), "{:?}", host.unread);
    }
}

#[test]
fn what_is_too_large_or_not_permitted_is_refused() {
    let password = passwd("secret");
    let broker = Broker::start(&format!(
        "limits.max_payload = '4KiB'
         users.desk = {{ password = {password:?}, subscribe = ['TEST.IBM'], publish = ['news'] }}"
    ));
    let mut host = Host::start(&broker.url(), &[("user", "desk"), ("password", "secret")]);
    host.follow(0, 0, "SECRET");
    assert_eq!(host.message(INBOX).header(), [21, 12, 0]);
    host.run("subscribe 1 0 basic gossip -");
    assert_eq!(host.line("error 1 "), "4001");
    assert!(host.line("log 3 ").contains("gossip"));
    host.run("send - - orders - {}");
    assert!(host.line("log 3 ").contains(r#"Refused "orders": not permitted"#));
    assert_ne!(host.try_run(&format!("send - - news - {}", "x".repeat(4097))), 0);
    host.flush();
    assert!(!host.has_printed("disconnect"));
}

#[test]
fn the_audit_file_counts_what_each_symbol_delivers() {
    let broker = Broker::start(&format!("{}{CACHED}", crate::audit::AUDITED));
    let mut feed = broker.client();
    publish(&mut feed, "IBM", "INITIAL", 1);
    let mut host = Host::start(&broker.url(), &[]);
    host.follow(0, 0, "IBM");
    host.message(INBOX);
    publish(&mut feed, "IBM", "QUOTE", 2);
    host.message(0);
    host.finish();
    let mut lines = crate::audit::gist(&crate::audit::lines_after(&broker, 1, "logout"));
    lines.retain(|line| line.contains("TEST.IBM"));
    assert_eq!(lines, ["subscribe TEST.IBM", "unsubscribe TEST.IBM 2"]);
}
