//! Shared durables, queues, redelivery, dead letters, de-duplication and expiry.
//!
//! Each case takes a broker, so that the cluster's tests can run them on replicated subjects too.

use std::collections::BTreeSet;

use super::*;
use crate::support::wait_until;

/// Makes a test of each case. `$run` calls it with a broker.
#[macro_export]
macro_rules! work_cases {
    ($run:path) => {
        $crate::work_cases!($run;
            members_share_a_durable_and_inherit_what_a_leaver_held,
            a_member_with_a_full_window_holds_up_no_other,
            a_lone_subscriber_and_sharing_ones_do_not_mix,
            resume_needs_the_durable_and_start_says_when_it_was_made,
            a_nak_brings_the_message_again_with_a_count,
            a_late_acknowledgement_brings_the_message_again_unless_work_goes_on,
            too_many_deliveries_or_a_term_make_a_dead_letter,
            leaving_counts_against_the_oldest_message_alone,
            an_admin_moves_dead_letters_back,
            a_repeated_id_reaches_nobody,
            an_expired_message_is_not_delivered,
            a_queue_gives_each_message_to_one_consumer_and_no_plain_subscriber,
            a_queue_gives_up_after_ten_deliveries,
        );
    };
    ($run:path; $($case:ident,)*) => {
        $(#[test]
        fn $case() {
            $run($crate::durable::work::$case);
        })*
    };
}

mod alone {
    fn run(case: fn(&super::Broker)) {
        case(&super::Broker::start(""));
    }

    work_cases!(run);
}

#[track_caller]
pub fn answer(client: &mut Client, message: &Message, word: &str) {
    client.publish(message.reply.as_deref().unwrap(), word);
    client.flush();
}

/// A message's text, with its count of deliveries after a `#` if it is a repeat.
pub fn counted(message: &Message) -> String {
    assert_eq!(is_flagged(message), message.header("Tickwell-Deliveries").is_some(), "{message:?}");
    let count = message.header("Tickwell-Deliveries").map(|count| format!("#{count}"));
    format!("{}{}", message.text(), count.unwrap_or_default())
}

/// Takes the next message, answers it with `word`, and gives it as [`counted`] does.
#[track_caller]
pub fn take(client: &mut Client, word: &str) -> String {
    let message = client.message();
    answer(client, &message, word);
    counted(&message)
}

#[track_caller]
pub fn refusal(broker: &Broker, options_and_pattern: &str) -> String {
    let mut client = broker.client();
    client.subscribe(&format!("$SUB.{options_and_pattern}"));
    let event = client.message().json();
    assert_eq!(event["event"], "refused", "{event}");
    event["reason"].as_str().unwrap().into()
}

/// Waits until a durable's report has this value.
#[track_caller]
pub fn wait_for_report(broker: &Broker, name: &str, key: &str, value: u64) {
    wait_until(&format!("{key} of {name} to be {value}"), || {
        let all = broker.client().request("$TICKWELL.durables", "").json();
        all.as_array().unwrap().iter().any(|each| each["name"] == name && each[key] == value)
    });
}

pub fn members_share_a_durable_and_inherit_what_a_leaver_held(broker: &Broker) {
    let [mut leaver, mut stayer] =
        [(); 2].map(|()| attach(broker, "durable=d,shared,window=2.orders.>"));
    persist_all(broker, "orders.buy", &numbers(0..4));
    let held = [(); 2].map(|()| leaver.message().text().to_owned());
    let own = [(); 2].map(|()| take(&mut stayer, ""));
    assert_eq!(BTreeSet::from_iter(held.iter().chain(&own)), BTreeSet::from_iter(&numbers(0..4)));

    leave(leaver);
    assert_eq!([(); 2].map(|()| take(&mut stayer, "")), held.map(|text| text + "#2"));
    wait_for_report(broker, "d", "backlog", 0);
}

pub fn a_member_with_a_full_window_holds_up_no_other(broker: &Broker) {
    let mut stalled = attach(broker, "durable=d,shared,window=1.orders.>");
    let mut publisher = broker.client();
    persist(&mut publisher, "orders.buy", "first");
    assert_eq!(stalled.message().text(), "first");
    let mut worker = attach(broker, "durable=d,shared,window=1.orders.>");
    persist_all(broker, "orders.buy", &numbers(0..10));
    numbers(10..20).iter().for_each(|text| publisher.publish("orders.buy", text));
    assert_eq!([(); 20].map(|()| take(&mut worker, "")).to_vec(), numbers(0..20));
    assert_eq!(stalled.drain(), []);
}

pub fn a_lone_subscriber_and_sharing_ones_do_not_mix(broker: &Broker) {
    let _lone = attach(broker, "durable=lone.orders.>");
    let _member = attach(broker, "durable=team,shared.orders.>");
    assert!(refusal(broker, "durable=lone,shared.orders.>").contains("in use"));
    assert!(refusal(broker, "durable=team.orders.>").contains("in use"));
}

pub fn resume_needs_the_durable_and_start_says_when_it_was_made(broker: &Broker) {
    assert!(refusal(broker, "durable=d,resume.orders.>").contains("no such durable"));
    assert!(refusal(broker, "ack=each,resume.$QUEUE.jobs").contains("no such queue"));
    let start = |options: &str| {
        let mut client = broker.client();
        client.subscribe(&format!("$SUB.{options}.orders.>"));
        let event = client.message().json();
        leave(client);
        event
    };
    let known = json!({"event": "start", "pattern": "orders.>"});
    assert_eq!(
        start("durable=d"),
        json!({"event": "start", "pattern": "orders.>", "created": true})
    );
    assert_eq!([start("durable=d"), start("durable=d,resume")], [known.clone(), known]);
}

pub fn a_nak_brings_the_message_again_with_a_count(broker: &Broker) {
    let mut subscriber = attach(broker, "durable=d,window=1.orders.>");
    let mut publisher = broker.client();
    persist(&mut publisher, "orders.buy", "kept");
    publisher.publish("orders.buy", "passing");
    let words = ["-NAK", r#"-NAK {"delay":20000000}"#, "+ACK", "-NAK", "-NAK", "anything"];
    assert_eq!(
        words.map(|word| take(&mut subscriber, word)),
        ["kept", "kept#2", "kept#3", "passing", "passing#2", "passing#3"]
    );
    assert_eq!(drain(&mut subscriber, "orders.end"), [""; 0]);
}

pub fn a_late_acknowledgement_brings_the_message_again_unless_work_goes_on(broker: &Broker) {
    let mut forgetful = attach(broker, "durable=quick,window=1,ack_wait=50ms.orders.quick");
    persist(&mut broker.client(), "orders.quick", "a");
    let first = forgetful.message();
    assert_eq!([counted(&forgetful.message()), counted(&forgetful.message())], ["a#2", "a#3"]);
    answer(&mut forgetful, &first, "");
    wait_for_report(broker, "quick", "backlog", 0);

    // The second message's repeats are the clock by which the first outlives its wait.
    let mut busy = attach(broker, "durable=slow,ack_wait=2s.orders.slow");
    persist_all(broker, "orders.slow", &["worked on", "forgotten"]);
    let [worked_on, _] = [(); 2].map(|()| busy.message());
    wait_until("a repeat", || {
        answer(&mut busy, &worked_on, "+WPI");
        let repeats: Vec<_> = busy.drain().iter().map(counted).collect();
        assert!(repeats.iter().all(|repeat| repeat.starts_with("forgotten")), "{repeats:?}");
        !repeats.is_empty()
    });
}

pub fn too_many_deliveries_or_a_term_make_a_dead_letter(broker: &Broker) {
    let mut subscriber = attach(broker, "durable=d,window=1,max_deliveries=2.orders.>");
    let mut dead = attach(broker, "ack=each.$QUEUE.dead");
    let mut publisher = broker.client();
    for headers in [&[PERSISTENT[0], ("Desk", "fx")][..], &[("Desk", "fx")]] {
        for (words, reason) in
            [(&["-NAK", "-NAK"][..], "max-deliveries"), (&["+TERM why"], "rejected")]
        {
            publisher.publish_with("orders.buy", None, headers, reason);
            words.iter().for_each(|word| _ = take(&mut subscriber, word));
            let letter = dead.message();
            let names = ["Tickwell-Dead-Subject", "Tickwell-Dead-Reason", "Desk"];
            assert_eq!(
                names.map(|name| letter.header(name).unwrap()),
                ["orders.buy", reason, "fx"]
            );
            assert_eq!((&*letter.subject, counted(&letter)), ("$QUEUE.dead", reason.into()));
            acknowledge(&mut dead, &letter);
        }
    }
    assert_eq!(drain(&mut subscriber, "orders.end"), [""; 0]);
    assert_eq!(broker.metric("tickwell_dead_letters_total"), 4.0);
}

pub fn leaving_counts_against_the_oldest_message_alone(broker: &Broker) {
    create(broker, "d", "orders.>");
    persist_all(broker, "orders.buy", &["poison", "good"]);
    for expected in [["poison", "good"], ["poison#2", "good#2"], ["poison#3", "good#2"]] {
        let mut subscriber = attach(broker, "durable=d,max_deliveries=3.orders.>");
        assert_eq!([(); 2].map(|()| counted(&subscriber.message())), expected);
        leave(subscriber);
    }
    assert_eq!(take(&mut attach(broker, "ack=each.$QUEUE.dead"), ""), "poison");
    assert_eq!(drain(&mut attach(broker, "durable=d.orders.>"), "orders.end"), ["good*"]);
}

pub fn an_admin_moves_dead_letters_back(broker: &Broker) {
    let places = [("durable=d.orders.>", "orders.buy"), ("ack=each.$QUEUE.jobs", "$QUEUE.jobs")];
    let [mut subscriber, mut worker] = places.map(|(subscription, subject)| {
        let mut client = attach(broker, subscription);
        persist(&mut broker.client(), subject, subject);
        take(&mut client, "+TERM");
        client
    });
    persist(&mut broker.client(), "$QUEUE.dead", "from nowhere");
    wait_for_report(broker, "$QUEUE.dead", "backlog", 3);
    assert_eq!(broker.metric("tickwell_dead_letter_messages"), 3.0);

    let retry = |args: &[&str]| -> Value {
        serde_json::from_str(
            &broker.run(&[&["durable", "retry", "--json"], args].concat()).success(),
        )
        .unwrap()
    };
    assert_eq!(retry(&["$QUEUE.jobs"]), json!({"moved": 1, "left": 0}));
    assert_eq!(take(&mut worker, ""), "$QUEUE.jobs");
    assert_eq!(retry(&[]), json!({"moved": 1, "left": 1}));
    let back = subscriber.message();
    assert_eq!((&*back.subject, back.header("Tickwell-Dead-Reason")), ("orders.buy", None));
    wait_for_report(broker, "$QUEUE.dead", "backlog", 1);
}

pub fn a_repeated_id_reaches_nobody(broker: &Broker) {
    let mut publisher = broker.client();
    let mut publish = |subject, id, text| {
        publisher.request_with(subject, &[PERSISTENT[0], ("Nats-Msg-Id", id)], text).json()
    };
    assert_eq!(publish("orders.buy", "early", "0"), json!({"ok": true, "durables": 0}));
    let mut subscriber = attach(broker, "durable=d.orders.>");
    let mut plain = broker.client();
    plain.subscribe("orders.>");
    let answers = [
        publish("orders.buy", "early", "1"),
        publish("orders.buy", "a", "2"),
        publish("orders.buy", "a", "3"),
        publish("orders.sell", "a", "4"),
    ];
    assert!(answers.iter().all(|answer| answer["ok"] == true));
    assert_eq!(answers.map(|answer| answer["duplicate"] == true), [true, false, true, false]);
    assert_eq!([(); 2].map(|()| plain.message().text().to_owned()), ["2", "4"]);
    assert_eq!(drain(&mut subscriber, "orders.end"), ["2", "4"]);
    assert_eq!(broker.metric("tickwell_persistent_duplicates_total"), 2.0);
}

pub fn an_expired_message_is_not_delivered(broker: &Broker) {
    create(broker, "d", "orders.>");
    let mut publisher = broker.client();
    for subject in ["orders.buy", "$QUEUE.jobs"] {
        let mut publish =
            |ttl| publisher.request_with(subject, &[PERSISTENT[0], ("Nats-TTL", ttl)], ttl).json();
        ["1ms", "3600", "never"].into_iter().for_each(|ttl| assert_eq!(publish(ttl)["ok"], true));
        assert_eq!(publish("soon")["error"]["code"], "bad-request");
    }
    for subscription in ["durable=d.orders.>", "ack=each.$QUEUE.jobs"] {
        let mut subscriber = attach(broker, subscription);
        assert_eq!([(); 2].map(|()| take(&mut subscriber, "")), ["3600", "never"]);
    }
    assert_eq!(broker.metric("tickwell_durable_expired_total"), 2.0);
}

pub fn a_queue_gives_each_message_to_one_consumer_and_no_plain_subscriber(broker: &Broker) {
    let mut bystander = broker.client();
    bystander.subscribe(">");
    persist_all(broker, "$QUEUE.jobs", &numbers(0..2));
    let mut asker = broker.client();
    asker.publish_with("$QUEUE.jobs", Some("_INBOX.result"), &[], "2");
    let mut workers = [(); 3].map(|()| attach(broker, "ack=each,window=1.$QUEUE.jobs"));
    let mut jobs = workers.each_mut().map(Client::message);
    jobs.sort_by(|a, b| a.payload.cmp(&b.payload));
    assert_eq!(jobs.each_ref().map(counted), ["0", "1", "2"]);
    assert_eq!(jobs[2].header("Reply-To"), Some("_INBOX.result"));
    assert_eq!(bystander.drain(), []);
    wait_for_report(broker, "$QUEUE.jobs", "unacknowledged", 3);
    assert_eq!(broker.metric("tickwell_queue_backlog_messages"), 3.0);
}

pub fn a_queue_gives_up_after_ten_deliveries(broker: &Broker) {
    persist(&mut broker.client(), "$QUEUE.jobs", "x");
    let mut worker = attach(broker, "ack=each.$QUEUE.jobs");
    assert_eq!([(); 10].map(|()| take(&mut worker, "-NAK"))[9], "x#10");
    let mut dead = attach(broker, "ack=each.$QUEUE.dead");
    assert_eq!([(); 12].map(|()| take(&mut dead, "-NAK"))[11], "x#12");
    assert_eq!(worker.drain(), []);
}
