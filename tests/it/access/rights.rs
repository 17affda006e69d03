//! Each way in, against each right and each VPN.

use super::*;
use crate::support::{PERSISTENT, wait_until};

const SUBJECTS: [&str; 2] = ["md.open.A", "md.closed.A"];

/// Who may read and who may publish each of [`SUBJECTS`] in the default VPN.
const USERS: [(&str, [bool; 2], [bool; 2]); 5] = [
    ("admin", [true, true], [true, true]),
    ("trader", [true, true], [true, true]),
    ("reader", [true, false], [false, false]),
    ("writer", [false, false], [true, false]),
    ("outsider", [false, false], [false, false]),
];

/// Publishes an image of each subject, with a price that gives it away.
fn publish_prices(broker: &Broker) {
    let mut feed = login(broker, "admin");
    for subject in SUBJECTS.into_iter().rev() {
        let stored = feed.request_with(subject, PERSISTENT, image(&format!("price of {subject}")));
        assert_eq!(stored.json()["ok"], true);
    }
}

fn prices_in(text: &str) -> [bool; 2] {
    SUBJECTS.map(|subject| text.contains(&format!("price of {subject}")))
}

/// The subjects that a user may not read must not even be named to them.
#[track_caller]
fn check(way: &str, user: &str, may_read: [bool; 2], text: &str) {
    assert_eq!(prices_in(text), may_read, "{user} by {way}: {text}");
    if way.contains(['*', '>']) {
        assert_eq!(
            SUBJECTS.map(|subject| text.contains(subject)),
            may_read,
            "{user} by {way}: {text}"
        );
    }
}

/// Reads until the prices that are due have come, and then whatever else is on its way.
fn listen(client: &mut Client, due: [bool; 2]) -> String {
    let mut text = String::new();
    wait_until("the prices that are due", || {
        text += &format!("{:?}", exchange(client, ""));
        prices_in(&text).into_iter().zip(due).all(|(has, is_due)| has || !is_due)
    });
    text + &format!("{:?}", exchange(client, ""))
}

#[test]
fn subscriptions_deliver_only_what_the_user_may_read() {
    let broker = desk();
    let mut listeners = Vec::new();
    for (user, may_read, _) in USERS {
        let options =
            ["live", "image", "full", "conflate", "interval=1ms", "ack=each", "durable=NAME"];
        let prefixes =
            options.map(|option| format!("$SUB.{option}.")).into_iter().chain([String::new()]);
        let ways = prefixes.flat_map(|prefix| {
            ["md.>", "*.*.A", "md.open.A,md.closed.A"].map(|to| (prefix.clone(), to))
        });
        for (prefix, patterns) in ways {
            let mut client = login(&broker, user);
            for (sid, pattern) in patterns.split(',').enumerate() {
                let prefix = prefix.replace("NAME", &format!("{}-{sid}", listeners.len()));
                exchange(&mut client, &format!("SUB {prefix}{pattern} {sid}\r\n"));
            }
            listeners.push((client, format!("{prefix}{patterns}"), user, may_read));
        }
    }
    publish_prices(&broker);
    for (mut client, way, user, may_read) in listeners {
        check(&way, user, may_read, &listen(&mut client, may_read));
    }
}

#[test]
fn a_queue_groups_message_goes_to_a_member_who_may_read_it() {
    let broker = desk();
    let mut members = ["reader", "trader"].map(|user| login(&broker, user));
    members.iter_mut().for_each(|member| _ = member.subscribe("md.> workers"));
    let mut feed = login(&broker, "admin");
    (0..20).for_each(|_| feed.publish("md.closed.A", ""));
    (0..20).for_each(|_| assert_eq!(members[1].message().subject, "md.closed.A"));
    assert_eq!(members[0].drain(), []);
}

#[test]
fn the_cache_serves_only_what_the_user_may_read() {
    let broker = desk();
    publish_prices(&broker);
    let ask = |subject: &str, body: &str| {
        format!("SUB _INBOX.a 1\r\n{}", publication(subject, "_INBOX.a", body))
    };
    let ways = [
        ("snapshot of >", "SUB $SUB.snapshot.md.> 1\r\n".to_owned()),
        ("image of >", "SUB $SUB.image.> 1\r\n".to_owned()),
        ("$GET", SUBJECTS.map(|subject| ask(&format!("$GET.{subject}"), "")).concat()),
        ("snapshot of > from history", "SUB $SUB.snapshot,from=-0s.md.> 1\r\n".to_owned()),
        ("image of > from history", "SUB $SUB.image,from=earliest.md.> 1\r\n".to_owned()),
        (
            "from",
            SUBJECTS
                .map(|subject| format!("SUB $SUB.image,from=earliest.{subject} {subject}\r\n"))
                .concat(),
        ),
        (
            "$GET at",
            SUBJECTS.map(|subject| ask(&format!("$GET.{subject}"), r#"{"at":"-0s"}"#)).concat(),
        ),
        ("$HISTORY", SUBJECTS.map(|subject| ask(&format!("$HISTORY.{subject}"), "")).concat()),
        ("$CACHE of >", ask("$CACHE.md", r#"{"subject":">"}"#)),
        (
            "$CACHE",
            SUBJECTS
                .map(|subject| ask("$CACHE.default", &json!({"subject": subject}).to_string()))
                .concat(),
        ),
    ];
    for (user, may_read, _) in USERS {
        for (way, commands) in &ways {
            let mut client = login(&broker, user);
            client.send(commands);
            check(way, user, may_read, &listen(&mut client, may_read));
        }
        for path in ["images/SUBJECT", "images/SUBJECT?at=-0s", "history/SUBJECT"] {
            let get = |subject| {
                http(&broker, user, "GET", &format!("/api/v1/{}", path.replace("SUBJECT", subject)))
                    .1
            };
            check(path, user, may_read, &SUBJECTS.map(get).concat());
        }
    }
}

#[test]
fn amqp_links_deliver_only_what_the_user_may_read() {
    let broker = desk();
    let listeners = USERS.map(|(user, ..)| {
        let links =
            ["receive", "md.open.A", "md.closed.A", "md.>", "$SUB.image.md.>", "_INBOX.end"];
        proton(&broker, (user, &password(user)), None, &links)
    });
    wait_until("the receivers", || {
        listeners.iter().all(|listener| listener.stdout().contains("ready"))
    });
    publish_prices(&broker);
    for (listener, (_, may_read, _)) in listeners.iter().zip(USERS) {
        let due = 3 * may_read.into_iter().filter(|&may| may).count();
        wait_until("the prices that are due", || {
            listener.stdout().matches("price of").count() >= due
        });
    }
    for user in ["admin", "outsider"] {
        exchange(&mut login(&broker, user), &publication("_INBOX.end", "", "the end"));
    }
    for (mut listener, (user, may_read, _)) in listeners.into_iter().zip(USERS) {
        check("AMQP", user, may_read, &listener.finish().success());
    }
}

#[test]
fn a_publish_takes_effect_only_where_the_user_may_publish() {
    let broker = desk();
    let mut watcher = login(&broker, "admin");
    watcher.subscribe("md.>");
    for (user, _, may_publish) in USERS {
        for (subject, may_publish) in SUBJECTS.into_iter().zip(may_publish) {
            let mut client = login(&broker, user);
            client.publish(subject, image(user));
            client.publish_with(subject, Some("_INBOX.a"), PERSISTENT, image(user));
            let (_, errors) = exchange(&mut client, "");
            let action = ["send", subject, &image(user)];
            let told = proton(&broker, (user, &password(user)), None, &action).finish().success();

            let is_refused = !may_publish && user != "outsider";
            let refusals = (errors.len() / 2, told.starts_with("refused"));
            assert_eq!(refusals, (usize::from(is_refused), is_refused), "{user} on {subject}");
            let cached = watcher.request(&format!("$GET.{subject}"), "").json()["wSymbol"] == user;
            let effects = (watcher.drain().len(), cached);
            assert_eq!(effects, (3 * usize::from(may_publish), may_publish), "{user} on {subject}");
        }
    }
}

#[test]
fn a_persistent_message_that_is_not_permitted_is_answered_with_an_error() {
    let broker = desk();
    let mut client = login(&broker, "writer");
    client.subscribe("_INBOX.a");
    client.publish_with("md.closed.A", Some("_INBOX.a"), PERSISTENT, "");
    assert!(client.error().starts_with("Permissions Violation"));
    assert_eq!(client.message().json()["error"]["code"], "not-permitted");
}

#[test]
fn a_durable_belongs_to_its_user_and_its_vpn_also_after_a_restart() {
    let mut broker = desk();
    for user in ["trader", "outsider"] {
        let mut client = login(&broker, user);
        client.subscribe("$SUB.durable=d.md.open.>");
        client.messages_until_event("start");
        client.publish("md.A", image(user));
        assert_eq!(client.request_with("md.open.A", PERSISTENT, user).json()["durables"], 1);
    }
    broker.restart();
    for user in ["reader", "admin"] {
        let mut client = login(&broker, user);
        client.subscribe("$SUB.durable=d.md.open.>");
        assert_eq!(client.message().event().as_deref(), Some("refused"), "{user}");
    }
    broker
        .run(&["durable", "delete", "d", "--user", "reader", "--password", &password("reader")])
        .failure();
    for user in ["trader", "outsider"] {
        let mut client = login(&broker, user);
        client.subscribe("$SUB.durable=d.md.open.>");
        client.messages_until_event("start");
        assert_eq!(client.message().text(), user);
        assert_eq!(client.request("$GET.md.A", "").json()["wSymbol"], user);
    }
}

#[test]
fn data_from_before_there_were_vpns_is_the_default_vpns() {
    let mut broker = Broker::start("");
    exchange(&mut broker.client(), &publication("md.A", "", &image("old")));
    broker.configure(&desk_settings());
    broker.restart();
    let symbols = ["trader", "outsider"]
        .map(|user| login(&broker, user).request("$GET.md.A", "").json()["wSymbol"].take());
    assert_eq!(symbols, [json!("old"), Value::Null]);
}
