//! `window_bytes`, and the end of a loss.

use serde_json::json;

use super::{acknowledged, stalled};
use crate::cache::send;
use crate::support::{Broker, Client, Message};

const MIB: usize = 1 << 20;

/// The next `count` messages, after which the broker must send no more.
#[track_caller]
fn exactly(client: &mut Client, count: usize) -> Vec<Message> {
    let messages = (0..count).map(|_| client.message()).collect();
    assert_eq!(client.drain().len(), 0);
    messages
}

fn publish(broker: &Broker, sizes: &[usize]) {
    let mut publisher = broker.client();
    sizes.iter().for_each(|&size| publisher.publish("a", vec![b'x'; size]));
    publisher.flush();
}

#[test]
fn window_bytes_limits_what_is_unacknowledged_but_lets_one_message_pass() {
    let broker = Broker::start("");
    let mut client = stalled(&broker, "window_bytes=1KiB.a");
    publish(&broker, &[500, 524, 1, 5000, 1]);
    let mut open = exactly(&mut client, 2);
    // Each message has its own acknowledgement, and the large one waits for all of them.
    for released in [1, 0, 1, 1] {
        client.publish(open.remove(0).reply.as_ref().unwrap(), "");
        open.extend(exactly(&mut client, released));
    }
    assert_eq!(open[0].payload.len(), 1);
}

#[test]
fn dups_ok_keeps_16_mib_open_by_default_and_each_keeps_any_amount() {
    let broker = Broker::start("");
    let [mut dups_ok, mut wider, mut each] =
        ["ack=dups_ok.a", "ack=dups_ok,window_bytes=18MiB.a", "ack=each.a"]
            .map(|options| stalled(&broker, options));
    publish(&broker, &[MIB; 20]);
    exactly(&mut each, 20);
    for (client, window) in [(&mut dups_ok, 16), (&mut wider, 18)] {
        let last = exactly(client, window).pop().unwrap();
        client.publish(&last.reply.expect("it asks before the window is full"), "");
        exactly(client, 20 - window);
    }
}

#[test]
fn a_window_of_no_size_is_refused() {
    let broker = Broker::start("");
    let mut client = broker.client();
    for size in ["0", "-1", "lots", ""] {
        client.subscribe(&format!("$SUB.window_bytes={size}.a"));
        assert_eq!(client.message().event().as_deref(), Some("refused"), "{size}");
    }
}

#[test]
fn mended_follows_the_last_fresh_image_after_a_loss() {
    let broker =
        Broker::start("[flow]\nmax_connection_buffer_size = 4000\nstore_message_to_disk = false");
    let subjects = ["md.A", "md.B", "md.C"];
    let mut slow = stalled(&broker, "image,window=1.md.>");
    let mut feed = broker.client();
    for seq in 1..=200 {
        let msg_type = if seq == 1 { "INITIAL" } else { "TRADE" };
        subjects.iter().for_each(|subject| send(&mut feed, subject, msg_type, seq, json!({})));
    }
    send(&mut feed, "md.C", "DELETE", 201, json!({}));
    feed.flush();

    while acknowledged(&mut slow).event().as_deref() != Some("loss") {}
    let mut fresh = Vec::new();
    loop {
        let message = acknowledged(&mut slow);
        match message.event().as_deref() {
            Some("mended") => break,
            Some(event) => assert_eq!(event, "loss"),
            None => fresh.push((message.subject.clone(), message.json())),
        }
    }
    let last = |subject| &fresh.iter().rfind(|(its, _)| its == subject).unwrap().1;
    assert_eq!([&last("md.A")["MdSeqNum"], &last("md.B")["MdSeqNum"]], [200, 200]);
    assert_eq!(last("md.C")["MdMsgType"], "DELETE");
    assert_eq!(slow.drain(), []);
}
