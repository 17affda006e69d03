//! Subjects whose image a limit keeps out of the cache.

use serde_json::{Value, json};

use super::send;
use crate::support::{Broker, Client};

/// The next event or message, as its kind, subject and reason.
fn next(subscriber: &mut Client) -> String {
    let message = subscriber.message();
    let body = message.json();
    let words = [&body["event"], &body["MdMsgType"], &body["subject"], &body["reason"]];
    words.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
}

fn subscriber(broker: &Broker, pattern: &str) -> Client {
    let mut subscriber = broker.client();
    subscriber.subscribe(&format!("$SUB.image.{pattern}"));
    subscriber
}

/// Subscribers that were there, and those that join, hear of the refusal and of its end.
fn refuse_and_store(setting: &str, msg_type: &str, fields: Value, limit: &str, reason: &str) {
    let broker = Broker::start(setting);
    let mut feed = broker.client();
    send(&mut feed, "md.other.A", "INITIAL", 1, json!({}));
    let mut subscribers = Vec::from(["md.*", "md.X"].map(|pattern| subscriber(&broker, pattern)));
    subscribers.iter_mut().for_each(|early| _ = early.messages_until_event("end-of-images"));
    send(&mut feed, "md.X", msg_type, 1, fields);
    feed.flush();
    let told = format!("suspect md.X {reason}");
    subscribers.iter_mut().for_each(|early| assert_eq!(next(early), told, "{limit}"));
    assert_eq!(broker.metric(&format!("tickwell_limit_refusals_total{{limit=\"{limit}\"}}")), 1.0);
    for pattern in ["md.*", "md.X"] {
        let mut late = subscriber(&broker, pattern);
        let heard = [(); 3].map(|()| next(&mut late));
        assert!(heard.contains(&told) && heard.contains(&"end-of-images".into()), "{heard:?}");
        subscribers.push(late);
    }

    send(&mut feed, "md.X", "QUOTE", 2, json!({}));
    send(&mut feed, "md.other.A", "DELETE", 2, json!({}));
    send(&mut feed, "md.X", "RECAP", 2, json!({}));
    for subscriber in &mut subscribers {
        assert_eq!([(); 2].map(|()| next(subscriber)), ["RECAP", "ok md.X"], "{limit}");
    }
}

#[test]
fn a_subject_that_finds_the_cache_full_is_suspect_until_it_is_stored() {
    let large = json!({"text": "x".repeat(100_000)});
    for (setting, limit) in
        [("max_subjects = 1", "max_subjects"), ("max_memory = 50000", "max_memory")]
    {
        let setting = format!("cache.md.{setting}");
        refuse_and_store(&setting, "INITIAL", large.clone(), limit, "cache-full");
    }
}

#[test]
fn a_subject_whose_image_is_past_a_fixed_limit_is_suspect_until_one_is_stored() {
    let many = Value::from_iter((0..16_385).map(|n| (format!("f{n}"), n)));
    let deep = (0..40).fold(json!({}), |inner, _| json!({"inner": inner}));
    let long = json!({"n".repeat(300): 1});
    for (fields, limit) in [(many, "image_fields"), (deep, "nesting"), (long, "field_names")] {
        refuse_and_store("", "INITIAL", fields, limit, "not-applied");
    }
}
