//! A client cannot speak as the broker, nor overhear what the broker says to another.

use super::*;
use crate::support::PERSISTENT;

#[test]
fn not_even_an_admin_publishes_on_the_brokers_subjects() {
    let broker = desk();
    let mut listener = login(&broker, "admin");
    for pattern in ["$SUB.live.orders", "$EVENT.forged", "$RECAP.md.A"] {
        listener.subscribe(pattern);
    }
    listener.messages_until_event("start");
    for subject in ["$SUB.event", "$SUB.live.orders", "$EVENT.forged", "$RECAP.md.A"] {
        let (_, errors) =
            exchange(&mut login(&broker, "admin"), &publication(subject, "", "forged"));
        assert!(errors[0].starts_with("Permissions Violation"), "{errors:?}");
        let login = ("admin", &*password("admin"));
        let told = proton(&broker, login, None, &["send", subject, "forged"]).finish().success();
        assert!(told.starts_with("refused"), "{subject}: {told}");
    }
    listener.publish("orders", "real");
    assert_eq!(listener.message().text(), "real");
    assert_eq!(listener.drain(), []);
}

#[test]
fn no_subscriber_sees_a_clients_tickwell_header() {
    let broker = Broker::start("");
    let mut listener = broker.client();
    listener.subscribe("orders");
    for name in [
        "Tickwell-Cache",
        "tickwell-redelivered",
        "TICKWELL-X",
        " Tickwell-Cache",
        "A: b\nTickwell-Cache",
    ] {
        let mut forger = broker.client();
        forger.publish_with("orders", None, &[("Desk", "rates"), (name, "ok")], "forged");
        exchange(&mut forger, "");
    }
    listener.publish_with("orders", None, &[("About", "Tickwell-Cache: ok")], "real");
    loop {
        let message = listener.message();
        let is_forged = |(name, _): &(String, _)| name.to_lowercase().contains("tickwell-");
        assert!(!message.headers.iter().any(is_forged), "{message:?}");
        if message.text() == "real" {
            break;
        }
    }
}

#[test]
fn replies_go_only_to_the_connection_that_asked_and_are_not_cached() {
    let broker = Broker::start("");
    let (mut listener, mut asker) = (broker.client(), broker.client());
    asker.publish("md.A", image("A"));
    asker.subscribe("md.B");
    listener.subscribe("md.B");
    asker.publish_with("$GET.md.A", Some("md.B"), &[], "");
    asker.publish_with("$CACHE.md", Some("md.B"), &[], r#"{"subject":"md.A"}"#);
    asker.publish_with("orders", Some("md.B"), PERSISTENT, "");
    // An image; an image and the end marker; a confirmation.
    (0..4).for_each(|_| assert_eq!(asker.message().subject, "md.B"));

    assert_eq!(listener.request("$GET.md.B", "").header("Tickwell-Cache"), Some("no-data"));
    assert_eq!(listener.drain(), []);
}

#[test]
fn a_client_cannot_answer_for_the_cache() {
    let broker = desk();
    let mut listener = login(&broker, "trader");
    exchange(&mut listener, "SUB > 1\r\nSUB $GET.> 2\r\nSUB $CACHE.> 3\r\nSUB *.md.A 4\r\n");
    let mut asker = login(&broker, "admin");
    asker.request("$GET.md.A", "");
    asker.request("$CACHE.md", r#"{"subject":"md.>"}"#);
    let (heard, _) = exchange(&mut listener, "");
    assert!(heard.iter().all(|message| message.subject.starts_with("$RECAP.")), "{heard:?}");
}

#[test]
fn an_acknowledgement_counts_only_from_the_connection_that_got_the_message() {
    let broker = Broker::start("");
    let (mut owner, mut other) = (broker.client(), broker.client());
    let sid = owner.subscribe("$SUB.durable=d.orders");
    other.subscribe("$SUB.ack=each.trades");
    owner.messages_until_event("start");
    other.request_with("orders", PERSISTENT, "buy");
    let reply = owner.message().reply.unwrap();
    other.drain();
    exchange(&mut other, &publication(&reply, "", ""));

    owner.unsubscribe(&sid);
    owner.subscribe("$SUB.durable=d.orders");
    owner.messages_until_event("start");
    owner.publish("orders", "later");
    assert_eq!(owner.message().text(), "buy");
}

#[test]
fn a_reply_subject_cannot_make_a_responder_acknowledge() {
    let broker = Broker::start("");
    let (mut owner, mut other) = (broker.client(), broker.client());
    owner.subscribe("$SUB.durable=d.orders");
    owner.subscribe("service");
    owner.messages_until_event("start");
    other.request_with("orders", PERSISTENT, "buy");
    let acknowledgement = owner.message().reply.unwrap();

    exchange(&mut other, &publication("service", &acknowledgement, "answer me"));
    owner.publish("service", "the end");
    assert_eq!(owner.message().reply, None);
}

#[test]
fn recap_requests_take_the_right_to_publish_and_events_take_admin() {
    let broker = desk();
    let names = ["admin", "trader", "reader", "writer", "outsider"];
    let mut listeners = names.map(|name| login(&broker, name));
    for listener in &mut listeners {
        exchange(listener, "SUB $RECAP.> 1\r\nSUB $EVENT.> 2\r\nSUB > 3\r\nSUB *.> 4\r\n");
    }
    let mut feed = login(&broker, "admin");
    for subject in ["md.open.A", "md.closed.A"] {
        feed.publish(subject, image("A"));
        feed.publish(subject, r#"{"MdMsgType":"QUOTE","MdSeqNum":9}"#);
    }
    feed.flush();
    let wanted = ["$RECAP.md.open.A", "$RECAP.md.closed.A", "$EVENT.suspect"];
    let mut heard = names.map(|_| std::collections::BTreeSet::new());
    while !wanted.iter().all(|subject| heard[0].contains(*subject)) {
        heard[0].insert(listeners[0].message().subject);
    }
    for (listener, heard) in listeners.iter_mut().zip(&mut heard) {
        heard.extend(exchange(listener, "").0.into_iter().map(|message| message.subject));
    }
    let table = heard.map(|heard| wanted.map(|subject| heard.contains(subject)));
    assert_eq!(
        table,
        [[true; 3], [true, true, false], [false; 3], [true, false, false], [false; 3]]
    );
}
