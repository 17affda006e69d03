//! A subject whose publishers move between nodes, or are on two of them.

use super::proxy::Proxy;
use super::*;
use crate::support::Signal;

/// The mark and the price that a node serves.
fn served(node: &Broker, subject: &str) -> (String, Option<u64>) {
    let reply = node.client().request(&format!("$GET.{subject}"), "");
    let mark = reply.header("Tickwell-Cache").unwrap_or_default().to_owned();
    (mark, reply.json()["wBidPrice"].as_u64())
}

/// Returns once `to` has everything that was published through `from` until now.
fn wait_for_crossing(from: &Broker, to: &Broker) {
    let mut reader = to.client();
    reader.subscribe("md.marker");
    wait_until("a marker to cross", || {
        publish(&mut from.client(), "md.marker", "");
        !reader.drain().is_empty()
    });
}

#[test]
fn a_backlog_does_not_overwrite_what_its_feed_has_since_sent_through_another_node() {
    let server = NatsServer::start();
    let proxy = Proxy::to(server.address);
    let [a, b] = start_nodes([(&proxy.url(), ""), (&server.url(), "")]);
    let mut reader = b.client();
    reader.subscribe("$SUB.image.md.X");
    proxy.cut();
    a.wait_for_log("disconnected");
    publish(&mut a.client(), "md.X", &recap(2));
    // Its publisher has left a node that cannot hear where it went.
    wait_for_image(&mut a.client(), "md.X", "suspect", Some(2));
    publish(&mut b.client(), "md.X", &recap(3));
    proxy.mend();
    wait_for_crossing(&a, &b);
    wait_for_image(&mut a.client(), "md.X", "ok", Some(3));
    assert_eq!(served(&b, "md.X"), ("ok".into(), Some(3)));
    assert!(reader.drain().iter().all(|message| message.json()["wBidPrice"] != 2));
}

#[test]
fn what_a_paused_node_reads_late_is_not_taken_for_the_latest() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), ""); 2]);
    let mut old = a.client();
    let mut feed = b.client();
    a.signal(Signal::STOP);
    old.publish("md.X", recap(2));
    // The length of the pause is the fault under test.
    std::thread::sleep(std::time::Duration::from_millis(150));
    publish(&mut feed, "md.X", &recap(3));
    a.signal(Signal::CONT);
    old.flush();
    wait_for_crossing(&a, &b);
    wait_for_crossing(&b, &a);
    for node in [&a, &b] {
        let (mark, price) = served(node, "md.X");
        assert!(mark == "suspect" || price == Some(3), "{mark} {price:?}");
    }
    feed.subscribe("$RECAP.md.X");
    wait_until("a recap to mend both", || {
        feed.drain().iter().for_each(|_| feed.publish("md.X", recap(3)));
        [&a, &b].iter().all(|node| served(node, "md.X") == ("ok".into(), Some(3)))
    });
}

#[test]
fn a_feed_that_hops_between_nodes_and_the_bus_stays_good() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), ""); 2]);
    let mut feeds = [a.client(), b.client(), server.client()];
    let mut good = 0;
    for price in 1..=60 {
        publish(&mut feeds[price as usize % 3], "md.X", &recap(price));
        for node in [&a, &b] {
            let arrived = || Some(served(node, "md.X")).filter(|(_, held)| *held == Some(price));
            good += u32::from(wait_for("the image", arrived).0 == "ok");
        }
    }
    // A node that a busy machine has just kept waiting cannot tell how old a message is.
    assert!(good > 40, "{good} of 120");
}

#[test]
fn two_publishers_at_once_leave_no_subject_good_with_two_images_and_recaps_settle_it() {
    const SUBJECTS: usize = 200;
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), ""); 2]);
    let mut feeds = [(a.client(), 1), (b.client(), 2)];
    for number in 0..SUBJECTS {
        for (feed, price) in &mut feeds {
            feed.publish(&format!("md.{number}"), recap(*price));
        }
    }
    feeds.iter_mut().for_each(|(feed, _)| feed.flush());
    wait_for_crossing(&a, &b);
    wait_for_crossing(&b, &a);
    let good_prices = |node: &Broker, name| -> std::collections::BTreeMap<_, _> {
        let (images, _) = gather(&mut node.client(), name, "");
        let good = images.iter().filter(|image| image.header("Tickwell-Cache") == Some("ok"));
        let entry = |image: &Message| {
            (
                image.header("Tickwell-Subject").unwrap().to_owned(),
                image.json()["wBidPrice"].clone(),
            )
        };
        good.map(entry).collect()
    };
    let on_b = good_prices(&b, "b");
    for (subject, price) in good_prices(&a, "a") {
        assert!(on_b.get(&subject).is_none_or(|other| *other == price), "{subject} differs");
    }
    feeds.iter_mut().for_each(|(feed, _)| _ = feed.subscribe("$RECAP.md.>"));
    wait_until("both to agree on every subject", || {
        for (feed, price) in &mut feeds {
            for request in feed.drain() {
                feed.publish(&request.subject["$RECAP.".len()..], recap(*price));
            }
        }
        let on_a = good_prices(&a, "a");
        on_a.len() == SUBJECTS && on_a == good_prices(&b, "b")
    });
}
