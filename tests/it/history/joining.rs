//! Subscriptions that begin in the past.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;
use crate::support::{Process, wait_until};

#[test]
fn the_images_as_they_were_come_first_then_every_change_then_live_ones() {
    let broker = Broker::start(KEEPS);
    let feed = &mut broker.client();
    (1..=2).for_each(|seq| quote(feed, "md.q.X", seq));
    let from = option(&now(feed));
    quote(feed, "md.q.X", 3);
    quote(feed, "md.q.X", 5);
    broker.run(&["cache", "delete", "md.q.X"]).success();
    quote(feed, "md.q.X", 1);
    feed.flush();
    for (options, pattern, next) in
        [("image", "md.q.>", 2), ("image", "md.q.X", 3), ("full", "md.q.*", 4)]
    {
        let (mut client, past) =
            replay(&broker, &format!("{options},from={from}.{pattern}"), "live");
        let since = String::from_iter((1..next).map(|seq| format!("{seq} ")));
        assert_eq!(outline(&past), format!("start 2 end-of-images 3 suspect 5 DELETE {since}live"));
        assert!(
            past.iter()
                .all(|message| message.event().is_some()
                    || message.header("Tickwell-Time").is_some())
        );
        quote(feed, "md.q.X", next);
        let live = client.message();
        assert_eq!(
            (live.json()["MdSeqNum"].as_u64(), live.header("Tickwell-Time")),
            (Some(next), None)
        );
    }
    let (_, snapshot) = replay(&broker, &format!("snapshot,from={from}.md.q.>"), "end-of-images");
    assert_eq!(outline(&snapshot), "start 2 end-of-images");
}

#[test]
fn those_who_join_under_a_running_feed_find_no_gap_and_no_duplicate() {
    let broker = Broker::start(
        "[cache.a]\nsubjects = ['md.a.>', 'md.clock']\nhistory = '8s'\n[cache.b]\nsubjects = ['md.b.>']\nhistory = '1h'",
    );
    let is_over = &AtomicBool::new(false);
    let subjects = ["md.a.X", "md.b.X"];
    let feed = &mut broker.client();
    subjects.iter().for_each(|subject| quote(feed, subject, 1));
    feed.flush();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // A bound, so that a failure below ends the test.
            for seq in (2..200_000).take_while(|_| !is_over.load(Relaxed)) {
                for subject in subjects {
                    send(
                        feed,
                        subject,
                        "QUOTE",
                        seq,
                        json!({"wBidPrice": seq, "wAskPrice": seq / 7}),
                    );
                }
                if seq % 5 == 0 {
                    feed.flush();
                }
            }
        });
        let mut clock = broker.client();
        let mut from = option(&now(&mut clock));
        for options in [
            "image",
            "image,fields=wAskPrice",
            "full",
            "image,where=wBidPrice>0",
            "image,format=json",
        ] {
            let next_from = option(&now(&mut clock));
            let (mut client, mut messages) =
                replay(&broker, &format!("{options},from={from}.md.*.X"), "live");
            let times = Vec::from_iter(
                messages.iter().filter_map(|message| message.header("Tickwell-Time")),
            );
            assert!(times.is_sorted(), "{options}");
            messages.extend((0..400).map(|_| client.message()));
            for subject in subjects {
                let bodies =
                    messages.iter().filter(|message| message.subject == subject).map(Message::json);
                let numbers =
                    Vec::from_iter(bodies.map(|body| {
                        [&body["MdSeqNum"], &body["wConflateCount"]].map(Value::as_u64)
                    }));
                let follows = |pair: &[[Option<u64>; 2]]| {
                    pair[1][0] == pair[0][0].map(|seq| seq + pair[1][1].unwrap_or(1))
                };
                assert!(
                    numbers.len() > 100 && numbers.windows(2).all(follows),
                    "{options} {subject}: {numbers:?}"
                );
            }
            from = next_from;
        }
        is_over.store(true, Relaxed);
    });
}

#[test]
fn a_reader_that_stalls_holds_little_and_loses_nothing() {
    let broker = Broker::start(KEEPS);
    let feed = &mut broker.client();
    let from = option(&now(feed));
    (1..=300).for_each(|seq| send(feed, "md.X", "RECAP", seq, json!({"text": "x".repeat(50_000)})));
    feed.flush();
    let mut client = broker.client();
    client.subscribe(&format!("$SUB.image,from={from},window=1.md.X"));
    client.messages_until_event("end-of-images");
    for seq in 1..=300 {
        let message = client.message();
        assert_eq!(message.json()["MdSeqNum"], seq);
        if seq % 100 == 1 {
            assert!(broker.metric("tickwell_buffer_memory_bytes") < 2e6);
        }
        client.publish(&message.reply.unwrap(), "");
    }
    assert_eq!(client.message().event().as_deref(), Some("live"));
    assert_eq!(broker.metric("tickwell_messages_spilled_total"), 0.0);

    client.subscribe(&format!("$SUB.image,from={from},window=1.md.>"));
    client.messages_until_event("end-of-images");
    drop(client);
    wait_until("its memory to be freed", || broker.metric("tickwell_buffer_memory_bytes") == 0.0);
}

#[test]
fn sub_takes_a_time_to_begin_from_and_writes_each_lines_time() {
    let broker = Broker::start(KEEPS);
    let feed = &mut broker.client();
    quote(feed, "md.X", 1);
    let from = now(feed);
    quote(feed, "md.X", 2);
    feed.flush();
    let mut sub = Process::spawn(&mut broker.command(&["sub", "--from", &from, "-n", "3", "md.X"]));
    wait_until("it to be live", || sub.stdout().contains(r#""live""#));
    quote(feed, "md.X", 3);
    let printed = sub.finish().success();
    let lines = printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let times = Vec::from_iter(lines.filter_map(|line| line["time"].as_str().map(String::from)));
    assert!(times.len() == 3 && times[0] == from && times.is_sorted(), "{printed}");
}
