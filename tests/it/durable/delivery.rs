//! What a durable's publishers and subscribers see.

use super::*;

#[test]
fn a_confirmation_counts_the_matching_durables() {
    let broker = Broker::start("");
    create(&broker, "all", "orders.>");
    create(&broker, "buys", "orders.buy");
    let mut publisher = broker.client();
    for (subject, durables) in [("trades.buy", 0), ("orders.sell", 1), ("orders.buy", 2)] {
        assert_eq!(
            persist(&mut publisher, subject, subject),
            json!({"ok": true, "durables": durables})
        );
    }
    let all = drain(&mut attach(&broker, "durable=all.orders.>"), "orders.end");
    assert_eq!(all, ["orders.sell", "orders.buy"]);
    assert_eq!(
        drain(&mut attach(&broker, "durable=buys.orders.buy"), "orders.buy"),
        ["orders.buy"]
    );
}

#[test]
fn subject_headers_and_payload_come_back_after_a_restart() {
    let mut broker = Broker::start("");
    create(&broker, "d", "orders.>");
    let payload: Vec<u8> = (0..=255).cycle().take(3 << 20).collect();
    let headers = [PERSISTENT[0], ("Desk", "rates")];
    let mut publisher = broker.client();
    assert_eq!(publisher.request_with("orders.large", &headers, &payload).json()["ok"], true);
    assert_eq!(persist(&mut publisher, "orders.empty", "")["ok"], true);
    broker.restart();

    let mut subscriber = attach(&broker, "durable=d.orders.>");
    let (large, empty) = (subscriber.message(), subscriber.message());
    assert_eq!((&*large.subject, large.header("Desk")), ("orders.large", Some("rates")));
    assert!(large.payload == payload && !is_flagged(&large));
    assert_eq!((&*empty.subject, empty.text()), ("orders.empty", ""));
}

#[test]
fn what_was_not_acknowledged_comes_again_flagged_and_in_order() {
    for restarts in [false, true] {
        let mut broker = Broker::start("");
        let mut subscriber = attach(&broker, "durable=d.orders");
        persist_all(&broker, "orders", &numbers(0..6));
        let messages: Vec<_> = (0..6).map(|_| subscriber.message()).collect();
        assert!(!messages.iter().any(is_flagged));
        [4, 0, 2, 4].into_iter().for_each(|index| acknowledge(&mut subscriber, &messages[index]));
        leave(subscriber);
        persist_all(&broker, "orders", &["6"]);
        if restarts {
            broker.restart();
        }
        assert_eq!(
            drain(&mut attach(&broker, "durable=d.orders"), "orders"),
            ["1*", "3*", "5*", "6"]
        );
        broker.restart();
        assert_eq!(drain(&mut attach(&broker, "durable=d.orders"), "orders"), [""; 0]);
    }
}

#[test]
fn a_second_subscriber_takes_over() {
    let broker = Broker::start("");
    create(&broker, "d", "orders");
    persist_all(&broker, "orders", &numbers(0..4));
    let mut first = attach(&broker, "durable=d,window=2.orders");
    let (zero, _one) = (first.message(), first.message());

    let mut second = attach(&broker, "durable=d.orders");
    assert_eq!(first.message().event().as_deref(), Some("replaced"));
    acknowledge(&mut first, &zero);
    assert_eq!(first.drain(), []);
    leave(first);
    assert_eq!(drain(&mut second, "orders"), ["0*", "1*", "2", "3"]);
}

#[test]
fn plain_messages_keep_their_place_while_connected_and_are_not_kept_otherwise() {
    let broker = Broker::start("");
    create(&broker, "d", "orders");
    let mut publisher = broker.client();
    publisher.publish("orders", "missed");
    persist(&mut publisher, "orders", "0");

    let mut subscriber = attach(&broker, "durable=d,window=16.orders");
    for number in 1..500 {
        let headers = if number % 7 < 3 { PERSISTENT } else { &[] };
        publisher.publish_with("orders", None, headers, number.to_string());
    }
    publisher.flush();
    assert_eq!(drain(&mut subscriber, "orders"), numbers(0..500));
}

#[test]
fn a_plain_subscriber_gets_a_persistent_message_but_not_its_reply_subject() {
    let broker = Broker::start("");
    let mut plain = broker.client();
    plain.subscribe("orders");
    assert_eq!(persist(&mut broker.client(), "orders", "buy")["durables"], 0);
    let message = plain.message();
    assert_eq!((message.text(), &message.reply), ("buy", &None));
}

#[test]
fn one_dups_ok_acknowledgement_covers_all_before_it() {
    let mut broker = Broker::start("");
    create(&broker, "d", "orders");
    persist_all(&broker, "orders", &numbers(0..50));
    let mut subscriber = attach(&broker, "durable=d,ack=dups_ok.orders");
    let messages: Vec<_> = (0..50).map(|_| subscriber.message()).collect();
    assert!(messages.iter().filter(|message| message.reply.is_some()).count() < 10);
    acknowledge(&mut subscriber, &messages[49]);
    leave(subscriber);
    broker.restart();
    assert_eq!(drain(&mut attach(&broker, "durable=d.orders"), "orders"), [""; 0]);
}

#[test]
fn no_flow_setting_drops_a_confirmed_message() {
    let broker = Broker::start(
        "[flow]\nmax_connection_buffer_size = '16KiB'\nstore_message_to_disk = false\n\
         drop_oldest_message = true\nignore_psq_size_for_persistent_messages = false",
    );
    let mut stalled = attach(&broker, "durable=d,window=4.orders");
    let payloads: Vec<_> = (0..1000).map(|number| format!("{number:1000}")).collect();
    // Few at a time, as these settings drop the confirmations that overflow too.
    payloads.chunks(50).for_each(|some| persist_all(&broker, "orders", some));
    assert!(drain(&mut stalled, "orders") == payloads);
}

#[test]
fn a_wrong_durable_subscription_is_refused_and_harms_nothing() {
    let broker = Broker::start("");
    let mut owner = attach(&broker, "durable=d.orders");
    let too_long = format!("durable={}.orders", "n".repeat(256));
    let mut client = broker.client();
    for wrong in [
        "durable=d.trades",
        "durable=d.orders queue",
        "durable=.orders",
        "durable.orders",
        &too_long,
    ] {
        client.subscribe(&format!("$SUB.{wrong}"));
        assert_eq!(client.message().event().as_deref(), Some("refused"), "{wrong}");
    }
    for option in ["image", "snapshot", "full", "conflate", "interval=1s"] {
        client.subscribe(&format!("$SUB.durable=e,{option}.orders"));
        assert_eq!(client.message().event().as_deref(), Some("refused"), "{option}");
    }
    persist_all(&broker, "orders", &["kept"]);
    assert_eq!(drain(&mut owner, "orders"), ["kept"]);
}

#[test]
fn a_deleted_durable_stays_deleted_and_its_name_starts_afresh() {
    let mut broker = Broker::start("");
    create(&broker, "d", "orders");
    persist_all(&broker, "orders", &["old"]);
    broker.run(&["durable", "delete", "d"]).success();
    broker.kill();
    broker.restart();
    assert_eq!(persist(&mut broker.client(), "orders", "unwanted")["durables"], 0);
    assert_eq!(drain(&mut attach(&broker, "durable=d.>"), "orders"), [""; 0]);
}
