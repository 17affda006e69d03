//! One subject space: queue groups, requests and confirmations across nodes.

use super::*;
use crate::durable::{create, numbers, persist};

const JOBS: &str = "subjects = ['md.>', 'jobs.>']";

/// Takes what has come to each member, until there are `count` messages in all.
fn gather_jobs(members: &mut [Client], count: usize) -> Vec<Vec<String>> {
    let mut got = vec![Vec::new(); members.len()];
    wait_until("the jobs", || {
        for (member, own) in members.iter_mut().zip(&mut got) {
            own.extend(member.drain().iter().map(|job| job.text().to_owned()));
        }
        got.iter().flatten().count() >= count
    });
    got
}

#[test]
fn a_queue_group_gets_each_message_once_in_the_whole_cluster() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), JOBS); 2]);
    let mut members = [a.client(), b.client(), server.client()];
    members.iter_mut().for_each(|member| _ = member.subscribe("jobs.* workers"));
    let mut others = [a.client(), b.client()];
    others[0].subscribe("jobs.* auditors");
    others[1].subscribe("jobs.*");

    let publishers = [a.client(), b.client(), server.client()];
    for (mut publisher, first) in publishers.into_iter().zip([1000, 1100, 1200]) {
        numbers(first..first + 100).iter().for_each(|job| publisher.publish("jobs.print", job));
        publisher.flush();
    }
    let sorted = |mut jobs: Vec<String>| {
        jobs.sort();
        jobs
    };
    for jobs in gather_jobs(&mut others, 600) {
        assert_eq!(sorted(jobs), numbers(1000..1300));
    }
    let shares = gather_jobs(&mut members, 300);
    assert!(shares.iter().all(|share| !share.is_empty()));
    assert_eq!(sorted(shares.concat()), numbers(1000..1300));
}

#[test]
fn a_node_leaves_a_group_with_its_last_member_and_serves_it_alone_when_cut_off() {
    let mut server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), JOBS); 2]);
    let [mut stayer, mut leaver] = [a.client(), b.client()];
    stayer.subscribe("jobs.* workers");
    let sid = leaver.subscribe("jobs.* workers");
    leaver.unsubscribe(&sid);
    // Joining waits for the bus, behind the leaving.
    leaver.subscribe("jobs.other others");
    let mut publisher = b.client();
    numbers(0..50).iter().for_each(|job| publisher.publish("jobs.print", job));
    assert_eq!(gather_jobs(std::slice::from_mut(&mut stayer), 50).concat(), numbers(0..50));

    server.process.kill();
    wait_until("the cut", || a.metric("tickwell_bus_connected") == 0.0);
    publish(&mut a.client(), "jobs.print", "local");
    assert_eq!(stayer.message().text(), "local");
}

#[test]
fn a_request_is_answered_from_any_node_though_no_inbox_is_carried() {
    let server = NatsServer::start();
    let [a, b] = start_nodes([(&*server.url(), JOBS); 2]);
    let responders =
        [(b.client(), "jobs.0"), (b.client(), "jobs.1 g"), (server.client(), "jobs.2")];
    for (number, (mut responder, subscription)) in responders.into_iter().enumerate() {
        responder.subscribe(subscription);
        for mut asker in [a.client(), server.client()] {
            let inbox = format!("_INBOX.{}.1", fastrand::u64(..));
            asker.subscribe(&inbox);
            asker.publish_with(&format!("jobs.{number}"), Some(&inbox), &[], "ping");
            let reply = responder.message().reply.unwrap();
            responder.publish_with(&reply, None, &[("Key", "value")], "first");
            responder.publish(&reply, "second");
            let [first, second] = [(); 2].map(|()| asker.message());
            assert_eq!(
                (first.header("Key"), first.text(), second.text()),
                (Some("value"), "first", "second")
            );
        }
    }
}

#[test]
fn naming_a_subject_as_an_inbox_does_not_bring_it_in() {
    let server = NatsServer::start();
    let [a] = start_nodes([(&*server.url(), JOBS)]);
    let mut outside = server.client();
    outside.subscribe("jobs.x");
    let mut asker = a.client();
    asker.subscribe("payroll");
    asker.subscribe("jobs.end");
    asker.publish_with("jobs.x", Some("payroll"), &[], "");
    outside.message();
    outside.publish("payroll", "private");
    outside.publish("jobs.end", "");
    assert_eq!(asker.message().subject, "jobs.end");
}

#[test]
fn a_confirmation_counts_the_durables_of_every_node() {
    let server = NatsServer::start();
    let [a, b, mut c] = start_nodes([(&*server.url(), JOBS); 3]);
    create(&a, "one", "jobs.>");
    create(&c, "two", "jobs.>");
    let mut publisher = b.client();
    // A node that is slow to answer is left out of the count.
    wait_until("both", || {
        persist(&mut publisher, "jobs.x", "") == json!({"ok": true, "durables": 2})
    });
    c.kill();
    wait_until("one", || {
        persist(&mut publisher, "jobs.x", "") == json!({"ok": true, "durables": 1})
    });
}
