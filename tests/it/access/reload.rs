//! SIGHUP.

use super::*;
use crate::support::{PERSISTENT, Signal};

fn can_log_in(broker: &Broker, user: &str, password: &str) -> bool {
    let connect = format!("CONNECT {}\r\n", json!({"user": user, "pass": password}));
    exchange(&mut Client::open(broker.nats()), &connect).1.is_empty()
}

/// Reloads with `users`, `admin`, and a newcomer who must then be able to log in.
fn reload(broker: &Broker, users: &str) {
    broker.configure(&[users, &user("admin", "admin = true"), &user("newcomer", "")].concat());
    broker.signal(Signal::HUP);
    // New users get in a moment before the new rights reach those who are connected.
    broker.wait_for_log("reloaded the settings");
    assert!(can_log_in(broker, "newcomer", &password("newcomer")));
}

/// `ann` with these rights. Her hash stays the same, as it would in an edited file.
fn ann(rights: &str) -> String {
    static TABLE: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| user("ann", ""));
    format!("{}{rights}\n", *TABLE)
}

fn start() -> Broker {
    Broker::start(&(ann("") + &user("admin", "admin = true")))
}

#[test]
fn a_withdrawn_right_stops_delivery_and_the_rest_goes_on() {
    let broker = start();
    let ways = ["md.>", "md.* queue", "$SUB.live.md.>", "$SUB.image.md.>", "$SUB.durable=d.md.>"];
    let mut clients = ways.map(|way| {
        let mut client = login(&broker, "ann");
        client.subscribe(way);
        client
    });
    reload(&broker, &ann("subscribe = ['md.kept']\npublish = []"));
    // A durable's subscriber is told, and comes back under the new rights.
    clients[4].messages_until_event("refused");
    clients[4].subscribe(ways[4]);
    let mut feed = login(&broker, "admin");
    feed.publish_with("md.withdrawn", None, PERSISTENT, image("withdrawn"));
    feed.publish_with("md.kept", None, PERSISTENT, image("kept"));
    for (client, way) in clients.iter_mut().zip(ways) {
        let first =
            std::iter::repeat_with(|| client.message()).find(|message| message.event().is_none());
        assert_eq!(first.unwrap().subject, "md.kept", "{way}");
    }
    assert_eq!(exchange(&mut clients[0], &publication("md.kept", "", "")).1.len(), 1);
}

#[test]
fn a_plain_subscription_that_loses_its_whole_right_is_told_as_by_nats_server() {
    let broker = start();
    let mut client = login(&broker, "ann");
    client.subscribe("md.kept");
    client.subscribe("orders.> workers");
    reload(&broker, &ann("subscribe = ['md.kept']"));
    assert_eq!(
        client.error(),
        r#"Permissions Violation for Subscription to "orders.>" using queue "workers""#
    );
    client.flush();
}

#[test]
fn an_image_subscriber_starts_afresh_when_a_right_is_withdrawn() {
    let broker = start();
    let mut feed = login(&broker, "admin");
    for subject in ["md.withdrawn", "md.kept"] {
        feed.publish(subject, image(subject));
    }
    feed.flush();
    let mut client = login(&broker, "ann");
    client.subscribe("$SUB.image.md.>");
    client.messages_until_event("end-of-images");
    reload(&broker, &ann("subscribe = ['md.kept']"));
    client.messages_until_event("start");
    let images = client.messages_until_event("end-of-images");
    assert_eq!(Vec::from_iter(images.iter().map(|image| &image.subject)), ["md.kept"]);
}

#[test]
fn a_withdrawn_right_withholds_a_durables_backlog_until_it_is_given_back() {
    let mut broker = start();
    let mut away = login(&broker, "ann");
    away.subscribe("$SUB.durable=d.orders.>");
    away.unsubscribe("1");
    for subject in ["orders.withdrawn", "orders.kept"] {
        assert_eq!(away.request_with(subject, PERSISTENT, "").json()["durables"], 1);
    }
    reload(&broker, &ann("subscribe = ['orders.kept']"));
    let mut back = login(&broker, "ann");
    back.subscribe("$SUB.durable=d.orders.>");
    let first = std::iter::repeat_with(|| back.message()).find(|message| message.event().is_none());
    assert_eq!(first.unwrap().subject, "orders.kept");

    broker.restart();
    let unwanted = login(&broker, "admin").request_with("orders.withdrawn", PERSISTENT, "");
    assert_eq!(unwanted.json()["durables"], 0);
    broker.configure(&ann(""));
    broker.restart();
    let mut back = login(&broker, "ann");
    back.subscribe("$SUB.durable=d.orders.>");
    back.messages_until_event("start");
    assert_eq!(back.message().subject, "orders.withdrawn");
}

#[test]
fn a_user_who_is_removed_or_moved_is_disconnected() {
    for change in [String::new(), ann("vpn = 'other'\n[vpn.other]")] {
        let broker = Broker::start(&(ann("") + &user("admin", "admin = true") + "[vpn.other]"));
        let mut client = login(&broker, "ann");
        reload(&broker, &change);
        client.wait_until_closed();
    }
}

#[test]
fn a_changed_password_takes_effect_on_every_listener() {
    let broker = start();
    assert_eq!(http(&broker, "ann", "GET", "/api/v1/durables").0, 200);
    reload(&broker, &format!("[users.ann]\npassword = '{}'\n", hash("new")));
    assert!(can_log_in(&broker, "ann", "new") && !can_log_in(&broker, "ann", &password("ann")));
    assert_eq!(http(&broker, "ann", "GET", "/api/v1/durables").0, 401);
}

#[test]
fn a_bad_file_leaves_the_old_settings_in_force_and_says_why() {
    let broker = start();
    let mut client = login(&broker, "ann");
    broker.configure(&ann("subscirbe = []"));
    broker.signal(Signal::HUP);
    broker.wait_for_log("subscirbe");
    client.subscribe("orders");
    login(&broker, "admin").publish("orders", "still");
    assert_eq!(client.message().text(), "still");
}

#[test]
fn a_file_that_lost_its_users_does_not_let_everyone_in() {
    let broker = start();
    broker.configure("");
    broker.signal(Signal::HUP);
    broker.wait_for_log("kept the old settings");
    assert!(!can_log_in(&broker, "", "") && can_log_in(&broker, "ann", &password("ann")));
}
