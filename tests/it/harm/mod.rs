//! No client harms another. These tests hold the counts; the `harm` benchmarks measure the rest.

mod memory;
mod watchlists;

use serde_json::json;

use crate::support::Client;

fn symbol(number: usize) -> String {
    format!("md.S{number}")
}

/// Publishes one message of about 1 KB on each of the first `symbols` subjects.
fn publish_round(feed: &mut Client, symbols: usize, msg_type: &str, sequence: u64) {
    let fields = json!({"MdMsgType": msg_type, "MdSeqNum": sequence, "Note": "x".repeat(1000)});
    let payload = fields.to_string();
    (0..symbols).for_each(|number| feed.publish(&symbol(number), &payload));
    feed.flush();
}

/// Subscribes to each of the first `symbols` subjects, with its number as the sid.
fn watch(screen: &mut Client, options: &str, symbols: usize) {
    let command = |number| format!("SUB $SUB.{options}.{} {number}\r\n", symbol(number));
    screen.send((0..symbols).map(command).collect::<String>());
}
