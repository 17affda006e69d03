//! Slow subscribers: spill, back-off, drops, conflation and acknowledgements.
//!
//! Most stall a subscriber by not acknowledging, which is exact where socket buffers are not.

mod pacing;
mod window;

use std::ops::Range;

use serde_json::Value;

use crate::support::{Broker, Client, Message, PERSISTENT, wait_until};

fn numbered(n: u64) -> String {
    format!("{n:01000}")
}

fn publish(client: &mut Client, numbers: Range<u64>) {
    numbers.for_each(|n| client.publish("a", numbered(n)));
    client.flush();
}

fn stalled(broker: &Broker, options: &str) -> Client {
    let mut client = broker.client();
    client.subscribe(&format!("$SUB.{options}"));
    assert_eq!(client.message().event().as_deref(), Some("start"));
    client
}

fn acknowledged(client: &mut Client) -> Message {
    let message = client.message();
    if let Some(reply) = &message.reply {
        client.publish(reply, "");
    }
    message
}

/// Reads up to message `end`, holding each loss event to its place. Returns the numbers that came.
fn read_until(client: &mut Client, mut next: u64, end: u64) -> Vec<u64> {
    let mut received = Vec::new();
    while next < end {
        let message = acknowledged(client);
        if message.event().is_some() {
            next += message.json()["dropped"].as_u64().unwrap();
        } else {
            assert_eq!(message.text(), numbered(next));
            received.push(next);
            next += 1;
        }
    }
    assert_eq!(next, end);
    received
}

fn stats(broker: &Broker) -> Value {
    broker.client().request("$TICKWELL.stats", "").json()
}

fn spill_files(broker: &Broker) -> Vec<std::path::PathBuf> {
    let files = std::fs::read_dir(broker.data_dir().join("spill")).unwrap();
    files.map(|file| file.unwrap().path()).collect()
}

#[test]
fn a_socket_that_is_not_read_spills_and_loses_nothing() {
    let mut broker = Broker::start("flow.max_connection_buffer_size = \"64KiB\"");
    let [mut slow, mut leaving, mut healthy, mut publisher] = [(); 4].map(|()| broker.client());
    for client in [&mut slow, &mut leaving, &mut healthy] {
        client.subscribe("a");
    }
    publish(&mut publisher, 0..30_000);
    assert_eq!(read_until(&mut healthy, 0, 30_000).len(), 30_000);
    wait_until("the backlog is on disk", || !spill_files(&broker).is_empty());
    drop(leaving);
    assert_eq!(read_until(&mut slow, 0, 30_000).len(), 30_000);
    wait_until("the files are gone", || spill_files(&broker).is_empty());

    publish(&mut publisher, 0..30_000);
    wait_until("the backlog is on disk", || !spill_files(&broker).is_empty());
    broker.kill();
    broker.restart();
    assert_eq!(spill_files(&broker).len(), 0);
}

#[test]
fn a_full_queue_drops_by_its_setting_and_says_where() {
    let small = "[flow]\nmax_connection_buffer_size = 20000\nmax_persistent_store_size = 100000\nenable_publisher_slowdown = false\n";
    for (setting, kept, keeps_last) in [
        ("", 100..130, false),
        ("drop_oldest_message = true", 90..130, true),
        ("store_message_to_disk = false", 15..25, false),
    ] {
        let broker = Broker::start(&format!("{small}{setting}"));
        let mut slow = stalled(&broker, "window=1.a");
        publish(&mut broker.client(), 0..1000);
        let received = read_until(&mut slow, 0, 1000);
        assert!(kept.contains(&received.len()), "{setting}: {}", received.len());
        assert_eq!(received.contains(&999), keeps_last, "{setting}");
        assert_eq!(stats(&broker)["counters"]["messages_dropped"], 1000 - received.len());
        broker.wait_for_log("drop: ");
    }
}

#[test]
fn persistent_messages_pass_the_limit_or_their_publisher_is_told() {
    let tiny = "[flow]\nmax_connection_buffer_size = 1\nmax_persistent_store_size = 5000\nenable_publisher_slowdown = false\n";
    let broker = Broker::start(&format!("{tiny}drop_oldest_message = true"));
    let (mut slow, mut publisher) = (stalled(&broker, "window=1.a"), broker.client());
    for n in (0..200).step_by(2) {
        assert_eq!(publisher.request_with("a", PERSISTENT, numbered(n)).json()["ok"], true);
        publish(&mut publisher, n + 1..n + 2);
    }
    assert_eq!(read_until(&mut slow, 0, 200).iter().filter(|&n| n % 2 == 0).count(), 100);

    let broker = Broker::start(&format!("{tiny}ignore_psq_size_for_persistent_messages = false"));
    let (_slow, mut publisher) = (stalled(&broker, "window=1.a"), broker.client());
    publish(&mut publisher, 0..20);
    assert_eq!(publisher.request_with("a", PERSISTENT, "").json()["error"]["code"], "queue-full");
}

#[test]
fn a_full_disk_and_a_damaged_file_are_losses_that_are_told() {
    let broker =
        Broker::start("limits.max_disk = \"1MiB\"\nflow.max_connection_buffer_size = 10000");
    let (mut slow, mut publisher) = (stalled(&broker, "window=10.a"), broker.client());
    publish(&mut publisher, 0..3000);
    wait_until("the disk refuses", || stats(&broker)["buffer_bytes"].as_u64() < Some(20_000));
    assert!(stats(&broker)["spill_bytes"].as_u64() <= Some(1 << 20));
    assert!((700..1100).contains(&read_until(&mut slow, 0, 3000).len()));

    wait_until("the files are gone", || spill_files(&broker).is_empty());
    publish(&mut publisher, 0..500);
    // Spilled bytes are counted before they are written, and leave memory only afterwards.
    wait_until("the backlog is on disk", || stats(&broker)["buffer_bytes"].as_u64() < Some(20_000));
    assert!(stats(&broker)["spill_bytes"].as_u64() > Some(450_000));
    let last = spill_files(&broker).into_iter().max().unwrap();
    std::fs::write(&last, vec![b'1'; last.metadata().unwrap().len() as usize]).unwrap();
    assert!((300..500).contains(&read_until(&mut slow, 0, 500).len()));
}

#[test]
fn many_stalled_sessions_share_the_memory_limit() {
    let broker = Broker::start("limits.max_buffer_memory = \"2MiB\"");
    let mut slow: Vec<_> = (0..50).map(|_| stalled(&broker, "window=100.a")).collect();
    publish(&mut broker.client(), 0..1000);
    wait_until("memory is within its limit", || {
        stats(&broker)["buffer_bytes"].as_u64() <= Some(2 << 20)
    });
    for client in slow.iter_mut().step_by(10) {
        assert_eq!(read_until(client, 0, 1000).len(), 1000);
    }
}
