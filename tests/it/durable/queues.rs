//! What one node does for queues and shared durables: refusals, rights, limits and restarts.

use super::work::{counted, refusal, take, wait_for_report};
use super::*;
use crate::support::{passwd, wait_until};

#[test]
fn what_cannot_be_honoured_is_refused() {
    let broker = Broker::start("");
    for (subscription, cause) in [
        ("ack=each,shared.orders", "need a durable or a queue"),
        ("ack=each,ack_wait=1s.orders", "need a durable or a queue"),
        ("resume.orders", "need a durable or a queue"),
        ("durable=d,max_deliveries=0.orders", "a count from 1"),
        ("durable=d,ack_wait=0s.orders", "a time from"),
        ("durable=d.$QUEUE.jobs", "cannot go with a queue"),
        ("image.$QUEUE.jobs", "cannot go with an option that sends images"),
        ("ack=each.$QUEUE.>", "no wildcard"),
        ("ack=each.$QUEUE.$TEMP.gone", "no such temporary queue"),
    ] {
        let reason = refusal(&broker, subscription);
        assert!(reason.contains(cause), "{subscription}: {reason}");
    }
    let mut plain = broker.client();
    plain.send("SUB $QUEUE.jobs 1\r\n");
    assert!(plain.error().contains("a queue is consumed with $SUB.ack=each"));
}

#[test]
fn the_same_options_serve_a_subject_and_two_queues_on_one_connection() {
    let broker = Broker::start("");
    let mut client = broker.client();
    let subjects = ["ticks", "$QUEUE.a", "$QUEUE.b", "tocks"];
    for subject in subjects {
        client.subscribe(&format!("$SUB.ack=each.{subject}"));
        client.messages_until_event("start");
    }
    for (index, subject) in subjects.into_iter().enumerate() {
        client.publish(subject, "");
        let message = client.message();
        assert_eq!((&*message.subject, message.sid), (subject, (index + 1).to_string()));
    }
}

#[test]
fn a_queue_takes_its_own_rights_and_dead_letters_those_of_their_subjects() {
    let password = format!("password = {:?}", passwd("secret"));
    let broker = Broker::start(&format!(
        "[users.anything]\n{password}
        [users.listed]\n{password}\npublish = ['>']\nsubscribe = ['>']
        [users.fx]\n{password}\nsubscribe = ['$QUEUE.dead', '$QUEUE.fx', '_INBOX.>']"
    ));
    let login = |user| Client::login(broker.nats(), user, "secret");
    let mut listed = login("listed");
    listed.send("PUB $QUEUE.fx 0\r\n\r\nSUB $SUB.ack=each.$QUEUE.fx 1\r\n");
    assert!(
        [listed.error(), listed.error()].iter().all(|it| it.starts_with("Permissions Violation"))
    );

    let mut anything = login("anything");
    for queue in ["$QUEUE.rates", "$QUEUE.fx"] {
        anything.subscribe(&format!("$SUB.ack=each.{queue}"));
        anything.messages_until_event("start");
        anything.publish(queue, queue);
        take(&mut anything, "+TERM");
    }
    let mut fx = login("fx");
    fx.subscribe("$SUB.ack=each.$QUEUE.dead");
    fx.messages_until_event("start");
    assert_eq!(take(&mut fx, ""), "$QUEUE.fx");
    let listing = fx.request("$TICKWELL.durables", "").json();
    let names: Vec<_> = listing.as_array().unwrap().iter().map(|each| &each["name"]).collect();
    assert_eq!(names, ["$QUEUE.dead", "$QUEUE.fx"]);
    for (operation, name) in [("retry", ""), ("delete", "$QUEUE.fx")] {
        let answer = fx
            .request(&format!("$TICKWELL.durables.{operation}"), json!({"name": name}).to_string());
        assert_eq!(answer.json()["error"]["code"], "not-permitted");
    }
}

#[test]
fn ids_counts_and_dead_letters_outlive_a_crash() {
    let mut broker = Broker::start("");
    let headers = [PERSISTENT[0], ("Nats-Msg-Id", "7")];
    broker.client().request_with("nobody.listens", &headers, "");
    persist_all(&broker, "$QUEUE.jobs", &["rejected", "failing"]);
    let mut worker = attach(&broker, "ack=each,window=1.$QUEUE.jobs");
    assert_eq!(["+TERM", "-NAK", "-NAK"].map(|word| take(&mut worker, word))[2], "failing#2");
    worker.message();
    leave(worker);
    // Leaving is saved before any later message is confirmed.
    wait_for_report(&broker, "$QUEUE.dead", "backlog", 1);
    persist(&mut broker.client(), "$QUEUE.other", "");
    broker.kill();
    broker.restart();

    assert_eq!(
        broker.client().request_with("nobody.listens", &headers, "").json()["duplicate"],
        true
    );
    assert_eq!(take(&mut attach(&broker, "ack=each.$QUEUE.jobs"), ""), "failing#4");
    assert_eq!(take(&mut attach(&broker, "ack=each.$QUEUE.dead"), ""), "rejected");
}

#[test]
fn an_id_is_forgotten_after_the_window_and_their_number_has_a_limit() {
    let publish = |client: &mut Client, id: &str| {
        client.request_with("orders", &[PERSISTENT[0], ("Nats-Msg-Id", id)], "").json()
    };
    let broker = Broker::start("durables.duplicate_window = '50ms'");
    let mut client = broker.client();
    publish(&mut client, "a");
    wait_until("the id to be new again", || publish(&mut client, "a")["duplicate"].is_null());

    let broker = Broker::start("durables.max_ids = 1");
    let mut client = broker.client();
    let refused =
        (0..=256).map(|id| publish(&mut client, &id.to_string())).find(|it| it["ok"] != true);
    assert_eq!(refused.unwrap()["error"]["code"], "busy");
    assert_eq!(broker.metric(r#"tickwell_limit_refusals_total{limit="max_ids"}"#), 1.0);
}

#[test]
fn a_message_that_finds_the_disk_full_reaches_nobody_and_not_the_cache() {
    let broker = Broker::start("limits.max_disk = '256KiB'");
    create(&broker, "d", "md.>");
    let mut plain = broker.client();
    plain.subscribe("md.>");
    let mut publisher = broker.client();
    let image = |n| json!({"MdMsgType": "INITIAL", "n": n, "pad": "x".repeat(20_000)}).to_string();
    let answers = (0..).map(|n| persist(&mut publisher, "md.X", image(n)));
    let (stored, refused) = answers.enumerate().find(|(_, it)| it["ok"] != true).unwrap();
    assert_eq!(refused["error"]["code"], "disk-full");
    assert_eq!(plain.drain().len(), stored);
    assert_eq!(publisher.request("$GET.md.X", "").json()["n"], stored - 1);

    publisher.publish("$QUEUE.jobs", "x".repeat(100_000));
    assert!(publisher.error().contains("max_disk"));
}

#[test]
fn a_shared_durable_tells_of_passing_messages_that_it_has_no_room_for() {
    let broker = Broker::start(
        "[flow]\nmax_connection_buffer_size = 4096\nmax_persistent_store_size = 4096",
    );
    let mut member = attach(&broker, "durable=d,shared,window=1.ticks");
    let mut publisher = broker.client();
    for _ in 0..20 {
        publisher.publish("ticks", "x".repeat(1000));
        persist(&mut publisher, "sync", "");
    }
    let (mut delivered, mut dropped) = (0, 0);
    while delivered + dropped < 20 {
        let message = member.message();
        match message.event() {
            Some(_) => dropped += message.json()["dropped"].as_u64().unwrap(),
            None => {
                assert_eq!(counted(&message).len(), 1000);
                acknowledge(&mut member, &message);
                delivered += 1;
            }
        }
    }
    assert_eq!((delivered, dropped), (8, 12));
}

#[test]
fn the_commands_publish_to_a_queue_consume_it_and_list_it() {
    let broker = Broker::start("");
    broker.run(&["pub", "--persistent", "$QUEUE.jobs", "print"]).success();
    let listing = broker.run(&["durable", "--text"]).success();
    assert!(listing.contains("$QUEUE.jobs  (queue)"), "{listing}");
    assert!(broker.run(&["sub", "-n", "1", "$QUEUE.jobs"]).success().contains("print"));
    wait_for_report(&broker, "$QUEUE.jobs", "backlog", 0);
    broker.run(&["durable", "delete", "$QUEUE.jobs"]).success();
    assert!(broker.run(&["sub", "--resume", "$QUEUE.jobs"]).failure().contains("no such queue"));
}
