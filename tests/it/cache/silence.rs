//! `publisher_timeout`: a feed handler that stays connected, but no longer runs.

use serde_json::json;

use super::{quality, send};
use crate::support::{Broker, Client, Frame, wait_until};

/// A handler that has sent an image of each subject. It answers no PING until a test reads from it.
fn feed(broker: &Broker, subjects: &[&str]) -> Client {
    let mut feed = broker.client();
    subjects.iter().for_each(|subject| _ = feed.subscribe(&format!("$RECAP.{subject}")));
    subjects.iter().for_each(|subject| send(&mut feed, subject, "INITIAL", 1, json!({})));
    feed.flush();
    feed
}

fn wait_until_missed(client: &mut Client, subject: &str) {
    wait_until("the feed is missed", || quality(client, subject) == "publisher-silent");
}

#[test]
fn the_next_number_or_an_image_ends_the_silence_and_a_pong_does_not() {
    let broker = Broker::start("cache.md.publisher_timeout = '100ms'");
    let mut picture = broker.client();
    picture.subscribe("$SUB.image.md.X");
    picture.messages_until_event("end-of-images");
    let mut feed = feed(&broker, &["md.X"]);
    assert_eq!(picture.message().json()["MdSeqNum"], 1);
    for (msg_type, seq) in [("QUOTE", 2), ("RECAP", 2)] {
        let told = json!({"event": "suspect", "subject": "md.X", "reason": "publisher-silent"});
        assert_eq!(picture.message().json(), told);
        assert_eq!(quality(&mut feed, "md.X"), "publisher-silent");
        send(&mut feed, "md.X", msg_type, seq, json!({}));
        assert_eq!(picture.message().json()["MdMsgType"], msg_type);
        assert_eq!(picture.message().event().as_deref(), Some("ok"));
    }
}

#[test]
fn a_quiet_feed_that_answers_pings_is_not_missed() {
    let broker = Broker::start("cache.md.publisher_timeout = '3s'");
    let mut feed = feed(&broker, &["md.X"]);
    for _ in 0..4 {
        assert_eq!(feed.frame(), Frame::Ping);
        feed.send("PONG\r\n");
    }
    assert_eq!(quality(&mut feed, "md.X"), "ok");
}

#[test]
fn each_cache_has_its_own_timeout_and_only_a_listener_is_timed() {
    let broker = Broker::start(
        "cache.quick = { subjects = ['quick.>'], publisher_timeout = '50ms' }
        cache.later = { subjects = ['later.>'], publisher_timeout = '300ms' }
        cache.slow = { subjects = ['slow.>'], publisher_timeout = '1h' }
        cache.off = { subjects = ['off.>'], publisher_timeout = 0 }",
    );
    let (mut script, mut client) = (broker.client(), broker.client());
    send(&mut script, "quick.script", "INITIAL", 1, json!({}));
    script.flush();
    let _feed = feed(&broker, &["quick.X", "later.X", "slow.X", "off.X"]);
    wait_until_missed(&mut client, "quick.X");
    wait_until_missed(&mut client, "later.X");
    for subject in ["quick.script", "slow.X", "off.X"] {
        assert_eq!(quality(&mut client, subject), "ok", "{subject}");
    }
}

#[test]
fn time_for_which_the_broker_holds_a_feed_does_not_count() {
    let broker = Broker::start(
        "cache.md.publisher_timeout = '200ms'
        [flow]
        max_connection_buffer_size = 1
        max_persistent_store_size = 2000
        publish_wait = '1h'",
    );
    let [mut stalled, mut held, mut client] = [(); 3].map(|()| broker.client());
    stalled.subscribe("$SUB.window=1.load");
    held.subscribe("$RECAP.md.held");
    // One write, so that the broker never waits for this feed.
    let image = "PUB md.held 23\r\n{\"MdMsgType\":\"INITIAL\"}\r\n";
    held.send(image.to_owned() + &format!("PUB load 100\r\n{:100}\r\n", "").repeat(30));
    wait_until("the image", || quality(&mut client, "md.held") != "no-data");
    for subject in ["md.first", "md.second"] {
        let _silent = feed(&broker, &[subject]);
        wait_until_missed(&mut client, subject);
    }
    assert_eq!(quality(&mut client, "md.held"), "ok");
    drop(stalled);
    wait_until_missed(&mut client, "md.held");
}

#[test]
fn a_silent_line_is_no_fault_while_another_feeds_the_subject() {
    let broker = Broker::start("cache.md = { arbitrate = 'sequence', publisher_timeout = '2s' }");
    let _silent = feed(&broker, &["md.X", "md.only"]);
    let mut other = feed(&broker, &["md.X"]);
    wait_until_missed(&mut other, "md.only");
    assert_eq!(quality(&mut other, "md.X"), "ok");
    wait_until_missed(&mut broker.client(), "md.X");
}
